"""Tie a pipeline to its inputs, and to what the names among them mean just now."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from chunkplan._errors import ChunkplanError, InputError
from chunkplan._graph.extend import extended
from chunkplan._graph.node import Node, Settings, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_checks import check_settings
from chunkplan._graph.source import Source
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline.datasets import Datasets
from chunkplan._pipeline.derived import Derived, Named, name_in
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.outline import Outline

if TYPE_CHECKING:
    from chunkplan._pipeline.engine import Engine
    from chunkplan._pipeline.pipeline import Pipeline


class Meaning(NamedTuple):
    pipeline: Pipeline
    path: tuple[str, ...]
    """The names through which it is read, ending in its own."""


@dataclass(frozen=True)
class Bound:
    node: Node
    names: Mapping[tuple[Datasets, str], Meaning]
    """Every name that it reads, directly or not."""
    outline: Outline

    @property
    def is_current(self) -> bool:
        return all(names.get(name) is was.pipeline for (names, name), was in self.names.items())

    def path_to(self, names: Datasets, name: str) -> tuple[str, ...] | None:
        meaning = self.names.get((names, name))
        return None if meaning is None else meaning.path


class _Input(NamedTuple):
    """Like `Bound`, for what may be a plain source."""

    node: Node
    names: Mapping[tuple[Datasets, str], Meaning]
    outline: Source | Outline


class Inputs:
    """Opens each of a pipeline's targets once. An edit takes them over, and keeps their chunks."""

    def __init__(self, engine: Engine, before: Inputs | None = None) -> None:
        self.engine = engine
        self._opened: dict[object, tuple[object, Source]] = {}
        self._before = {} if before is None else before._opened

    def open(self, target: Any) -> Source | Pipeline:
        if isinstance(target, Source) or _is_pipeline(target):
            return target
        if (name := name_in(target)) is not None:
            return Named(name, self.engine._datasets)
        if (key := _key(target)) not in self._opened:
            # With the target, so that its id stays its own.
            self._opened[key] = self._before.get(key) or (target, open_source(target))
        return self._opened[key][1]

    def known(self, target: Any) -> Source | None:
        """What it was opened as, if it has been."""
        return self._opened.get(_key(target), (None, None))[1]

    def settle(self) -> None:
        """Let go of what only the pipeline before the edit had."""
        self._before = {}


def _key(target: Any) -> object:
    return os.fspath(target) if isinstance(target, str | os.PathLike) else id(target)


def bind(
    source: Source | Pipeline,
    ops: Sequence[Op],
    chunks: int | Sequence[int] | None,
    settings: Settings,
    inputs: Inputs,
    name: str | None,
) -> Bound:
    first = _bound(source, inputs.engine)
    axes, names = first.node.info(0).axes, dict(first.names)
    if chunks is not None:
        sides = whole_per_axis(chunks, axes, 1, "chunks")
        settings = replace(settings, chunks=dict(zip(axes, sides, strict=True)))
    others: dict[int, dict[str, Node]] = {}
    outlines: dict[tuple[int, str], Source | Outline] = {}
    for position, op in enumerate(ops):
        check_settings(op)
        for field, value in op:
            # A pipeline that the op reads for itself counts too, in its key.
            if _is_pipeline(value) or (field in op._inputs and value is not None):
                other = _other(op, field, inputs)
                others.setdefault(id(op), {})[field] = other.node
                outlines[position, field] = other.outline
                names.update(other.names)
    node = extended(first.node, ops, replace(settings, others=others))
    # An op that does not suit the source fails here, not at the first read.
    node.info(0)
    outline = Outline(first.outline, tuple(ops), outlines, chunks, settings.padding, name)
    return Bound(node, names, outline)


def _is_pipeline(value: object) -> TypeGuard[Pipeline]:
    from chunkplan._pipeline.pipeline import Pipeline

    return isinstance(value, Pipeline)


def _other(op: Op, field: str, inputs: Inputs) -> Bound | _Input:
    try:
        return _bound(inputs.open(getattr(op, field)), inputs.engine)
    except ChunkplanError as error:
        raise InputError(f"{op.name}'s {field}: {error}") from error


def _bound(source: Source | Pipeline, engine: Engine) -> Bound | _Input:
    if not isinstance(source, Source):
        return source._bound
    if not isinstance(source, Derived):
        return _Input(SourceNode(source), {}, source)
    if not isinstance(meant := source._in(engine), str):
        return meant._bound
    bound = (pipeline := engine._datasets[meant])._bound
    names = {key: Meaning(was.pipeline, (meant, *was.path)) for key, was in bound.names.items()}
    return replace(bound, names=names | {(engine._datasets, meant): Meaning(pipeline, (meant,))})
