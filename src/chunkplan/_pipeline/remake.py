"""How to make a pipeline or a source again, from its parts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from chunkplan._devices import Padding
from chunkplan._errors import SourceError
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.rearranged import Rearranged
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.op import Op
from chunkplan._graph.source import Channel, Selection, Source
from chunkplan._graph.versions import Version
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.derived import Derived, Result
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.outline import Outline
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted

Parts: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments. The images among those are to be made again first."""

SAME_FILES = "workers need the same files at the same paths as the client"


class _Said(NamedTuple):
    """What a source says of itself, the user's overrides included."""

    plain_infos: tuple[ArrayInfo, ...]
    infos: tuple[ArrayInfo, ...]
    channels: tuple[Channel, ...]
    forbidden_is_empty: bool
    token: str | None
    """Given if the new source has to stand for the very same voxels."""


def parts_of(thing: object, engine: Engine, *, is_twin: bool) -> Parts | None:
    """None for what is no image, and for a twin of voxels that only this process has.

    A twin keeps each source's token, and fails if the files differ. Otherwise sources are as
    their files are now, and share no chunk with the old ones.
    """
    if isinstance(thing, Pipeline):
        return _itself, (thing._bound.outline,)
    if isinstance(thing, Outline):
        ops = _filled(thing.ops, dict.fromkeys(thing.others))
        settings = (thing.chunks, thing.padding, thing.name)
        images = (thing.source, *thing.others.values())
        return _pipeline, (engine, ops, tuple(thing.others), *settings, *images)
    if not isinstance(thing, Source):
        return None
    if isinstance(thing, Derived):
        return Result, (thing._reader, thing._name, thing._channels)
    if (origin := thing._origin) is None or origin.target is None:
        return None if is_twin else (_renewed, ([thing],))
    token = thing._token if is_twin else None
    said = _Said(origin.infos, thing._infos, thing._channels, thing._forbidden_is_empty, token)
    if isinstance(origin.target, Selection):
        return _selected, (said, *origin.target)
    return _stored, (said, origin.target)


def _itself(pipeline: Pipeline) -> Pipeline:
    return pipeline


def _filled(ops: Sequence[Op], fields: dict[tuple[int, str], Any]) -> list[Op]:
    filled = list(ops)
    for (position, name), value in fields.items():
        filled[position] = filled[position].model_copy(update={name: value})
    return filled


def _pipeline(
    engine: Engine,
    ops: Sequence[Op],
    fields: Sequence[tuple[int, str]],
    chunks: int | Sequence[int] | None,
    padding: Padding,
    name: str | None,
    source: Source | Pipeline,
    *others: Source | Pipeline,
) -> Pipeline:
    ops = _filled(ops, dict(zip(fields, others, strict=True)))
    return Pipeline(source, ops, chunks, padding, engine=engine)._called(name)


def _renewed(boxed: list[Source]) -> Source:
    """It comes in a list, so as not to be taken for a part that is made again first."""
    source = copy.copy(boxed[0])
    source._token = fresh_token()
    source._version = source._version and Version()
    return source


def _selected(said: _Said, whole: Source, axes: tuple[str, ...], channel: int | None) -> Source:
    return _described(Rearranged(whole, axes, channel or 0, said.plain_infos[0]), said)


def _stored(said: _Said, target: str | tuple[str, ...]) -> Source:
    try:
        source = open_with(target, Overrides())
    except SourceError as error:
        if said.token is None:
            raise
        raise SourceError(f"on a worker, {error}; {SAME_FILES}") from error
    found, wanted = _summary(source._infos), _summary(said.infos)
    if said.token is not None and found != wanted:
        place = redacted(target if isinstance(target, str) else target[0], is_address=True)
        raise SourceError(f"on a worker, {place} is {found}, not {wanted}; {SAME_FILES}")
    return _described(source, said)


def _summary(infos: Sequence[ArrayInfo]) -> str:
    return f"{infos[0].dtype} of shape {', '.join(str(info.shape) for info in infos)}"


def _described(source: Source, said: _Said) -> Source:
    overrides = Overrides.between(said.plain_infos, said.infos)
    is_as_before = said.token is not None or source._infos == said.plain_infos
    source = copy.copy(source if is_as_before else overrides.over(source))
    if is_as_before:
        channels = Overrides.channels_left(source._channels, source.info(), said.infos[0])
        source._infos, source._channels = said.infos, said.channels if said.token else channels
    source._forbidden_is_empty, source._token = said.forbidden_is_empty, said.token or fresh_token()
    return source
