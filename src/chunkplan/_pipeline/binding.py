"""Tie a pipeline to its inputs, and to what the names among them mean just now."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._errors import ChunkplanError, InputError
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.keys import Content, content_of, is_built_in, keyed_by, retire
from chunkplan._graph.node import Node, Settings, SourceNode
from chunkplan._graph.op import Op, check_settings
from chunkplan._graph.op_node import extended
from chunkplan._graph.source import Source
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline.engine import Datasets
from chunkplan._pipeline.open import Derived, Named, name_in
from chunkplan._pipeline.open import open as open_source

if TYPE_CHECKING:
    from chunkplan._pipeline.engine import Engine
    from chunkplan._pipeline.pipeline import Pipeline

# --- What a pipeline is made of, with every name and further input resolved.


@dataclass(frozen=True, eq=False)
class Outline:
    source: Source | Outline
    ops: tuple[Op, ...]
    others: Mapping[tuple[int, str], Source | Outline]
    """The fields that are images, by the position of their op and their name."""
    chunks: int | Sequence[int] | None
    padding: Padding
    name: str | None

    @cached_property
    def tiling(self) -> str:
        """A key for the chunk shapes that were asked for, which a lineage leaves out."""
        inputs = (self.source, *self.others.values())
        return digest(self.chunks, [each.tiling for each in inputs if isinstance(each, Outline)])


# --- Tie a pipeline to its inputs, and to what the names among them mean just now.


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
    parts: _Parts

    @property
    def is_current(self) -> bool:
        return all(names.get(name) is was.pipeline for (names, name), was in self.names.items())

    def path_to(self, names: Datasets, name: str) -> tuple[str, ...] | None:
        meaning = self.names.get((names, name))
        return None if meaning is None else meaning.path

    def rekeyed(self, done: dict[int, Bound]) -> Bound:
        """With its ops hashed again; itself if none has changed. `done` is by the old one's id."""
        if not self.parts.has_own_code:
            return self
        if id(self) not in done:
            now = self.parts.again(done)
            done[id(self)] = self if now is None else replace(self, node=now.node(), parts=now)
        return done[id(self)]


class _Input(NamedTuple):
    """Like `Bound`, for what may be a plain source."""

    node: Node
    names: Mapping[tuple[Datasets, str], Meaning]
    outline: Source | Outline


class _Parts:
    """What a pipeline's node is made from, with the hash of each op."""

    def __init__(
        self,
        first: Bound | _Input,
        ops: Sequence[Op],
        others: Sequence[Mapping[str, Bound | _Input]],
        settings: Settings,
        before: _Parts | None = None,
    ) -> None:
        """`others` has each op's fields that are images. Built-in ops hash as they did `before`."""
        self._first = first
        self._ops = [op.op_as_now() if isinstance(op, FormulaOp) else op for op in ops]
        self._others = others
        self._settings = settings
        are_own = [not is_built_in(type(op)) for op in ops]
        self.contents: list[Content] = [
            content_of(op, others[at]) if before is None or are_own[at] else before.contents[at]
            for at, op in enumerate(self._ops)
        ]
        self.inputs = [first, *(each for fields in others for each in fields.values())]
        self.has_own_code: bool = any(are_own) or any(
            isinstance(each, Bound) and each.parts.has_own_code for each in self.inputs
        )

    def node(self) -> Node:
        ids = list(map(id, self._ops))
        others = {
            key: {name: each.node for name, each in fields.items()}
            for key, fields in zip(ids, self._others, strict=True)
            if fields
        }
        with keyed_by(dict(zip(ids, self.contents, strict=True))):
            node = extended(self._first.node, self._ops, replace(self._settings, others=others))
        # An op that does not suit the source fails here, not at the first read.
        node.info(0)
        return node

    def again(self, done: dict[int, Bound]) -> _Parts | None:
        """None if nothing has changed."""

        def rekeyed(each: Bound | _Input) -> Bound | _Input:
            return each.rekeyed(done) if isinstance(each, Bound) else each

        others = [{name: rekeyed(each) for name, each in fields.items()} for fields in self._others]
        now = _Parts(rekeyed(self._first), self._ops, others, self._settings, self)
        pairs = zip(self.contents, now.contents, strict=True)
        changed = [old for old, new in pairs if old.local != new.local]
        for each in changed:
            retire(each)
        return now if changed or any(map(operator.is_not, now.inputs, self.inputs)) else None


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
            return Named(name, self.engine.datasets)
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
    axes = first.node.info(0).axes
    names = dict(first.names)
    if chunks is not None:
        sides = whole_per_axis(chunks, axes, 1, "chunks")
        settings = replace(settings, chunks=dict(zip(axes, sides, strict=True)))
    others: list[dict[str, Bound | _Input]] = [{} for _ in ops]
    outlines: dict[tuple[int, str], Source | Outline] = {}
    for position, op in enumerate(ops):
        check_settings(op)
        for field, value in op:
            # A pipeline that the op reads for itself counts too, in its key.
            if _is_pipeline(value) or (field in op.op_inputs and value is not None):
                other = _other(op, field, inputs)
                others[position][field] = other
                outlines[position, field] = other.outline
                names.update(other.names)
    parts = _Parts(first, ops, others, settings)
    outline = Outline(first.outline, tuple(ops), outlines, chunks, settings.padding, name)
    return Bound(parts.node(), names, outline, parts)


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
        return source.bound
    if not isinstance(source, Derived):
        return _Input(SourceNode(source), {}, source)
    if not isinstance(meant := source.in_engine(engine), str):
        return meant.bound
    bound = (pipeline := engine.datasets[meant]).bound
    names = {key: Meaning(was.pipeline, (meant, *was.path)) for key, was in bound.names.items()}
    return replace(bound, names=names | {(engine.datasets, meant): Meaning(pipeline, (meant,))})
