"""Make a pipeline again, in this process or on a worker's shared engine."""

from __future__ import annotations

import copy
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._errors import SourceError
from chunkplan._formats.overrides import Overrides, Rearranged
from chunkplan._graph.keys import fresh_token
from chunkplan._graph.op import Op
from chunkplan._graph.source import Channel, Selection, Source, Version
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.binding import Outline
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import memory_limit, resident_bytes, trim
from chunkplan._pipeline.open import Derived, Result, open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted

# --- How to make a pipeline or a source again, from its parts.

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
        return _itself, (thing.bound.outline,)
    if isinstance(thing, Outline):
        ops = _filled(thing.ops, dict.fromkeys(thing.others))
        settings = (thing.chunks, thing.padding, thing.name)
        images = (thing.source, *thing.others.values())
        return _pipeline, (engine, ops, tuple(thing.others), *settings, *images)
    if not isinstance(thing, Source):
        return None
    if isinstance(thing, Derived):
        return Result, (thing.reader, thing.name, thing.channels)
    if (origin := thing.origin) is None or origin.target is None:
        return None if is_twin else (_renewed, ([thing],))
    token = thing.token if is_twin else None
    said = _Said(origin.infos, thing.infos, thing.channels, thing.forbidden_is_empty, token)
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
    return Pipeline(source, ops, chunks, padding, engine=engine).named(name)


def _renewed(boxed: list[Source]) -> Source:
    """It comes in a list, so as not to be taken for a part that is made again first."""
    source = copy.copy(boxed[0])
    source.token = fresh_token()
    source.version = source.version and Version()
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
    found = _summary(source.infos)
    wanted = _summary(said.infos)
    if said.token is not None and found != wanted:
        place = redacted(target if isinstance(target, str) else target[0], is_address=True)
        raise SourceError(f"on a worker, {place} is {found}, not {wanted}; {SAME_FILES}")
    return _described(source, said)


def _summary(infos: Sequence[ArrayInfo]) -> str:
    return f"{infos[0].dtype} of shape {', '.join(str(info.shape) for info in infos)}"


def _described(source: Source, said: _Said) -> Source:
    overrides = Overrides.between(said.plain_infos, said.infos)
    is_as_before = said.token is not None or source.infos == said.plain_infos
    source = copy.copy(source if is_as_before else overrides.over(source))
    if is_as_before:
        channels = Overrides.channels_left(source.channels, source.info(), said.infos[0])
        source.infos = said.infos
        source.channels = said.channels if said.token else channels
    source.forbidden_is_empty = said.forbidden_is_empty
    source.token = said.token or fresh_token()
    return source


# --- The one engine that all tasks in a worker's process share, and the pipelines open on it.

_PIPELINES_KEPT = 4
# dask spills a worker's results from 60% of its limit, pauses it at 80% and kills it at 95%.
_SHARE_OF_LIMIT = 0.5
_CROWDED_SHARE = 0.7


class Wishes(NamedTuple):
    """What a client's engine asks of a worker's."""

    device: str
    budget_bytes: int
    fuses: bool

    @classmethod
    def of(cls, engine: Engine) -> Wishes:
        # dask-cuda makes each worker's own GPU its first.
        device = engine.backend.settings.wanted_device.partition(":")[0]
        return cls(device, engine.backend.resources.budget_bytes, engine.backend.settings.fuses)


class _Process:
    def __init__(self) -> None:
        # A pipeline may hold another's dask array, and open that while it is being built.
        self.lock = threading.RLock()
        self.engine: Engine | None = None
        self.pipelines: dict[str, Pipeline] = {}
        """All are on `engine`. The one that was used last comes last."""
        self.threads = 1
        self.limit_bytes = 0
        """As a task last saw them: the engine's own threads cannot ask dask."""


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


def worker_threads() -> int:
    """The threads of the dask worker that runs this task; 1 outside one."""
    worker = _dask_worker()
    return 1 if worker is None else int(worker.state.nthreads)


def worker_engine(wishes: Wishes) -> Engine:
    """Set up as the latest caller wishes, as far as the worker allows."""
    with _process.lock:
        if (worker := _dask_worker()) is not None:
            # A cluster of threads has all its workers in one process.
            live = [w for w in list(worker._instances) if w.status.name in ("running", "paused")]
            _process.threads = sum(each.state.nthreads for each in {worker, *live})
            _process.limit_bytes = worker.memory_manager.memory_limit or 0
        device, budget_bytes, fuses = wishes
        # dask may have been given no limit, or one that overlooks the job's.
        limit_bytes = min(_process.limit_bytes or math.inf, _own_limit_bytes())
        budget_bytes = min(budget_bytes, int(limit_bytes * _SHARE_OF_LIMIT))
        engine = _process.engine
        threads = _process.threads
        if (
            engine is None
            or engine.backend.settings.is_closed
            or (engine.backend.settings.workers, engine.backend.settings.fuses) != (threads, fuses)
        ):
            # The old one is not closed: running tasks finish on it, and then it is collected.
            engine = _process.engine = Engine(device, budget_bytes, threads, fuse=fuses)
            _process.pipelines.clear()
        elif Wishes.of(engine) != (device, budget_bytes, fuses):
            engine.backend.configure(device, budget_bytes)
        return engine


def kept_pipeline(key: str, wishes: Wishes, build: Callable[[Engine], Pipeline]) -> Pipeline:
    with _process.lock:
        engine = worker_engine(wishes)
        kept = _process.pipelines
        pipeline = kept[key] = kept.pop(key) if key in kept else build(engine)
        if len(kept) > _PIPELINES_KEPT:
            del kept[next(iter(kept))]
        return pipeline


def make_room_for_dask() -> None:
    """After each task. dask cannot spill held chunks, so a worker that it paused would stay so."""
    engine = _process.engine
    most_bytes = _CROWDED_SHARE * _process.limit_bytes
    if engine is not None and 0 < most_bytes < resident_bytes():
        trim()
        if most_bytes < resident_bytes():
            engine.backend.clear()
            trim()


@functools.cache
def _own_limit_bytes() -> int:
    return memory_limit().bytes


def _dask_worker() -> Any:
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.get_worker()
    except ValueError:
        return None


# --- Send a pipeline to another process, or open it anew in this one.


class Payload:
    """A pipeline as it is now, which plain pickle can carry to a worker.

    Raises
    ------
    InputError
        If an op or a source cannot travel.
    """

    __slots__ = ("__weakref__", "_content", "_key", "_wishes")

    def __init__(self, pipeline: Pipeline) -> None:
        from chunkplan._pipeline.packing import packed

        pipeline = pipeline.fresh()
        self._key = key_of(pipeline)
        self._wishes = Wishes.of(pipeline.engine)
        self._content = packed(pipeline)

    def opened(self) -> Pipeline:
        """On this process's worker engine. The latest few are built only once."""
        from chunkplan._pipeline.packing import unpacked

        return kept_pipeline(self._key, self._wishes, lambda on: unpacked(self._content, on))

    def __dask_tokenize__(self) -> object:
        return self._key, *self._wishes

    def __sizeof__(self) -> int:
        """dask goes by it when it weighs moving a payload between workers."""
        return object.__sizeof__(self) + len(self._content)


def key_of(pipeline: Pipeline) -> str:
    """Equal for pipelines that compute the same chunks."""
    bound = pipeline.bound
    return digest(bound.node.lineage, bound.outline.tiling)


def reopened(pipeline: Pipeline) -> Pipeline:
    """With every source opened anew, so that no held chunk or old metadata is used.

    It keeps its engine, its ops and what its names mean now, and publishes no name.
    """
    made: dict[int, tuple[object, Any]] = {}

    def again(thing: object) -> Any:
        if id(thing) not in made:
            if (parts := parts_of(thing, pipeline.engine, is_twin=False)) is None:
                return thing
            # With the thing, so that its id stays its own.
            made[id(thing)] = thing, parts[0](*map(again, parts[1]))
        return made[id(thing)][1]

    result: Pipeline = again(pipeline)
    return result
