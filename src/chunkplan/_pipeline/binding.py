"""Binding: tie a pipeline's ops to its inputs, and to what the names among them mean just now.

`BasePipeline` does that, and starts reads of the graph that results. It is all that an engine,
`open`, dask arrays and recipes know of a pipeline, and the public `Pipeline` is built on those.
`Builder` goes the other way, from the spec of a binding to a pipeline.
"""

from __future__ import annotations

import math
import operator
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import ChunkplanError, InputError, SourceError
from chunkplan._graph.geometry import tile_for
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.keys import Content, content_of, is_built_in, keyed_by, retire
from chunkplan._graph.node import Node, Settings, SourceNode
from chunkplan._graph.objects.provisional import awaiting_census, provisional_stage
from chunkplan._graph.op import Op, check_is_op, check_settings
from chunkplan._graph.op_node import BlocksNode, extended
from chunkplan._graph.source import Allocator, Pace, Source, checked_level, source_checks
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, BoxLike, Shape, as_box
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline.backend import Backend, Request
from chunkplan._pipeline.spec import Chain, Entry, Image

SCHEME = "dataset://"
# The objects of a zoomed-out plane with more voxels at level 0 are not followed into other planes.
_MAX_DEEP_PLANE_VOXELS = 2**23

listeners: list[Callable[[], None]] = []
"""These are called after a name has been given to a pipeline, on the thread that did it."""
read_guards: list[Callable[[BasePipeline], None]] = []
"""These are called before a read that would first take a census. They may raise, to refuse it."""
_of_all_engines: weakref.WeakValueDictionary[int, Datasets] = weakref.WeakValueDictionary()


class EngineLike(Protocol):
    """The two parts of an `Engine` that a pipeline is bound to."""

    backend: Backend
    datasets: Datasets


class BasePipeline:
    """Ops on a source, with the graph that computes them. `Pipeline` describes the arguments."""

    last_bound: Bound
    """Its latest binding, which may be out of date."""
    _snapshot: Self | None

    def __init__(
        self,
        src: Any,
        ops: Iterable[Op],
        inputs: Inputs,
        chunks: int | Sequence[int] | None = None,
        padding: Padding = "edge",
        name: str | None = None,
    ) -> None:
        self._engine = inputs.engine
        self.chunks = tuple(chunks) if isinstance(chunks, list) else chunks
        self.padding = padding
        self._name = name
        self.set_up(src, ops, inputs)

    @property
    def engine(self) -> EngineLike:
        return self._engine

    @property
    def source(self) -> Source | Self:
        """The source or pipeline that the ops are applied to."""
        return cast("Source | Self", self._source)

    @property
    def ops(self) -> tuple[Op, ...]:
        """Its ops, first to last."""
        return self._ops

    @property
    def name(self) -> str | None:
        """The name that follows ``dataset://`` for it, or None."""
        return self._name

    @property
    def num_levels(self) -> int:
        """The number of levels: the stored ones, then subsampled ones until a plane is small."""
        return self.node.num_levels

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe the result at a level; 0 is full resolution."""
        return self.node.result_info(checked_level(level, self.num_levels))

    def __repr__(self) -> str:
        node = self.last_bound.node
        info = node.info(0)
        stages = " -> ".join(node.names.values())
        return f"<Pipeline {stages}: {info.shape} {info.dtype}>"

    @property
    def bound(self) -> Bound:
        """Its binding to what its names mean now. This raises if the ops do not suit that."""
        is_stale = self.last_bound.names and not self.last_bound.is_current
        has_moved = self._device != self._engine.backend.settings.wanted_device
        if (is_stale or has_moved) and not self.is_frozen:
            self.last_bound = self._bind()
        return self.last_bound

    @property
    def spec(self) -> Chain:
        return self.bound.spec

    @property
    def node(self) -> Node:
        return self.bound.node

    @property
    def root(self) -> Source:
        """The first stored source."""
        return self.node.root_at(0)[0].source

    def frozen(self) -> Self:
        """Return it as it is now. The result follows no later change of a name or an op's key."""
        if self.is_frozen or not (self.bound.names or self.last_bound.parts.has_own_code):
            return self
        snapshot = self._snapshot
        if snapshot is None or snapshot.last_bound is not self.last_bound:
            snapshot = self._snapshot = self._frozen_at(self.last_bound)
        return snapshot

    def fresh(self) -> Self:
        """Hash its ops again, which reads every array that they refer to, and return it frozen."""
        if not self.is_frozen:
            bound = self.bound
            if (rekeyed := bound.rekeyed({})) is not bound:
                self.last_bound = rekeyed
            return self.frozen()
        latest = self._snapshot or self
        if (rekeyed := latest.last_bound.rekeyed({})) is not latest.last_bound:
            latest = self._snapshot = self._frozen_at(rekeyed)
        return latest

    def start_read(self, level: int, box: BoxLike, *, asks_servers: bool = False) -> Request:
        """Start a read, which fails if a source is no longer the version that was opened."""
        for guard in read_guards if self.awaits_census else ():
            guard(self)
        stage, region = self.stage_for(level, box)
        checks = source_checks(stage, region, asks_servers=asks_servers)
        # The workers need not wait for them.
        request = self._engine.backend.read(stage, region)
        try:
            for check in checks:
                check()
        except BaseException:
            request.cancel()
            raise
        return request

    def stage_for(
        self, level: int, box: BoxLike, *, provisional: bool = False
    ) -> tuple[Stage, Box]:
        """Return the last stage of a read, and the read's box.

        A `provisional` stage is for the screen. It needs no census that has not been taken.
        """
        node = self.node
        info = node.info(level := checked_level(level, node.num_levels))
        region = as_box(box, info.shape)
        tile = tile_for(info, region.shape)
        resources = self._engine.backend.resources
        if not provisional:
            return node.stage(level, tile, resources), region
        sides = zip(region.shape, node.info(0).shape, info.shape, strict=True)
        voxels = math.prod(side * finest / length for side, finest, length in sides if side > 1)
        is_deep = not level or voxels <= _MAX_DEEP_PLANE_VOXELS
        return provisional_stage(node, level, tile, resources, is_deep=is_deep), region

    @property
    def awaits_census(self) -> bool:
        """Whether an exact read would first take a pass over the volume, to find its objects."""
        return bool(awaiting_census(self.node, self._engine.backend.resources))

    def with_ops(self, ops: Iterable[Op], source: Source | BasePipeline | None = None) -> Self:
        """Return an edited pipeline. It has the same name, but is not yet read by that name."""
        edited = self._copy()
        edited.set_up(source or self._source, ops, self.inputs.for_edit())
        return edited

    def named(self, name: str | None) -> Self:
        """Name a new pipeline for display, without replacing any other, and return it."""
        self._name = name
        self.last_bound = replace(self.last_bound, spec=self.last_bound.spec.changed(name=name))
        return self

    def set_up(self, src: Any, ops: Iterable[Op], inputs: Inputs) -> None:
        """Give a new pipeline its source and ops, and bind it."""
        self._source: Source | BasePipeline = inputs.open(src)
        self._ops = tuple(ops)
        self.inputs = inputs
        for op in self._ops:
            check_is_op(op)
        self._loaded_ops = list(self._ops)
        self._device = ""
        self.is_frozen = False
        self._snapshot = None
        self.last_bound = self._bind()
        inputs.settle()

    def _bind(self) -> Bound:
        engine = self._engine
        if isinstance(self._source, Named):
            self._source = Named(self._source.name, engine.datasets)
        if self._device != (device := engine.backend.settings.wanted_device):
            self._loaded_ops = [op.op_loaded(device) for op in self._loaded_ops]
            self._device = device
        first = _bound(self._source, engine)
        sides = None
        if self.chunks is not None:
            axes = first.node.info(0).axes
            sides = dict(zip(axes, whole_per_axis(self.chunks, axes, 1, "chunks"), strict=True))
        others = [_further_inputs(op, self.inputs) for op in self._loaded_ops]
        settings = Settings(sides, self.padding, engine.backend.settings.fuses)
        entries = tuple(
            Entry.of(op, {name: each.spec for name, each in inputs.items()}, op=loaded)
            for op, loaded, inputs in zip(self._ops, self._loaded_ops, others, strict=True)
        )
        spec = Chain.model_construct(
            entries=entries, chunks=self.chunks, padding=self.padding, name=self._name, sides=sides
        )
        return _Parts(first, self._loaded_ops, others, settings).bound(spec)

    def _copy(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **attributes)
        return twin

    def _frozen_at(self, bound: Bound) -> Self:
        return self._copy(last_bound=bound, is_frozen=True, _snapshot=None)


P = TypeVar("P", bound=BasePipeline)
"""`Pipeline`, in code that lies below it and gives back what it was given."""


class Builder(Generic[P]):
    """Makes the pipelines of a spec on an engine, each image once. It publishes no name.

    `make` is the class `Pipeline`, which lies above this module. A recipe and `reopened` each
    extend the builder, to say how their sources are opened.
    """

    def __init__(self, make: Callable[..., P], engine: EngineLike) -> None:
        self.make = make
        self.engine = engine
        self._built: dict[int, tuple[Image, Source | P]] = {}
        """By id. The image is kept, so that no other gets its id."""

    def image(self, image: Image) -> Source | P:
        if id(image) not in self._built:
            self._built[id(image)] = (image, self._new(image))
        return self._built[id(image)][1]

    def pipeline(self, chain: Chain) -> P:
        assert chain.source is not None
        source = self.image(chain.source)
        ops = [self.op(entry) for entry in chain.entries if entry.is_enabled]
        return self._joined(chain, source, ops).named(chain.name)

    def op(self, entry: Entry) -> Op:
        return entry.made({name: self.image(each) for name, each in entry.inputs.items()})

    def _new(self, image: Image) -> Source | P:
        if isinstance(image, Chain):
            return self.pipeline(image)
        assert isinstance(image, Source)
        return image

    def _joined(self, chain: Chain, source: Source | P, ops: Sequence[Op]) -> P:
        return self.make(source, ops, chain.chunks, chain.padding, engine=self.engine)


class Inputs:
    """Opens each of a pipeline's targets once. An edit takes them over, and keeps their chunks."""

    def __init__(
        self,
        engine: EngineLike,
        open_source: Callable[[Any], Source],
        before: Mapping[object, tuple[object, Source]] | None = None,
    ) -> None:
        self.engine = engine
        self._open_source = open_source
        self._opened: dict[object, tuple[object, Source]] = {}
        """Each source is kept with its target, so that no other gets that target's id."""
        self._before = before or {}

    def open(self, target: Any) -> Source | BasePipeline:
        if isinstance(target, Source | BasePipeline):
            return target
        if (name := name_in(target)) is not None:
            return Named(name, self.engine.datasets)
        if (key := _key(target)) not in self._opened:
            self._opened[key] = self._before.get(key) or (target, self._open_source(target))
        return self._opened[key][1]

    def known(self, target: Any) -> Source | None:
        """Return what a target was opened as, or None if it has not been opened."""
        return self._opened.get(_key(target), (None, None))[1]

    def for_edit(self) -> Inputs:
        return Inputs(self.engine, self._open_source, self._opened)

    def settle(self) -> None:
        """Let go of what only the pipeline before the edit had."""
        self._before = {}


def _key(target: Any) -> object:
    return os.fspath(target) if isinstance(target, str | os.PathLike) else id(target)


class Meaning(NamedTuple):
    """The pipeline that a name stood for when it was bound."""

    pipeline: BasePipeline
    path: tuple[str, ...]
    """The names through which it is read, ending in its own."""


@dataclass(frozen=True)
class Bound:
    """A pipeline at one moment: its spec, and the graph that computes it."""

    spec: Chain
    node: Node
    names: Mapping[tuple[Datasets, str], Meaning]
    """Every name that it reads, directly or not."""
    parts: _Parts

    @property
    def is_current(self) -> bool:
        """Whether every name still means what it did."""
        return all(names.get(name) is was.pipeline for (names, name), was in self.names.items())

    def rekeyed(self, done: dict[int, Bound]) -> Bound:
        """Hash its ops again, and return itself if none has changed.

        `done` holds the results for shared inputs, by the id of the old binding.
        """
        if not self.parts.has_own_code:
            return self
        if id(self) not in done:
            parts = self.parts.rehashed(done)
            new = self if parts is None else replace(parts.bound(self.spec), names=self.names)
            done[id(self)] = new
        return done[id(self)]


class _BoundSource(NamedTuple):
    spec: Source
    node: Node
    names: Mapping[tuple[Datasets, str], Meaning] = {}


class _Parts:
    """What a pipeline's node is made from, with the hash of each op."""

    def __init__(
        self,
        first: Bound | _BoundSource,
        ops: Sequence[Op],
        others: Sequence[Mapping[str, Bound | _BoundSource]],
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

    def bound(self, spec: Chain) -> Bound:
        """Make the nodes, and fill in `spec` with the specs of the inputs."""
        node = self._node()
        grids = _blended_grids(self._first.node, node)
        entries = tuple(
            entry.changed(inputs={name: each.spec for name, each in others.items()}, blocks=grid)
            for entry, others, grid in zip(spec.entries, self._others, grids, strict=True)
        )
        names = {key: meaning for each in self.inputs for key, meaning in each.names.items()}
        return Bound(spec.changed(source=self._first.spec, entries=entries), node, names, self)

    def _node(self) -> Node:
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

    def rehashed(self, done: dict[int, Bound]) -> _Parts | None:
        """Return these parts with every op hashed again, or None if nothing has changed."""

        def rekeyed(each: Bound | _BoundSource) -> Bound | _BoundSource:
            return each.rekeyed(done) if isinstance(each, Bound) else each

        others = [{name: rekeyed(each) for name, each in fields.items()} for fields in self._others]
        now = _Parts(rekeyed(self._first), self._ops, others, self._settings, self)
        pairs = zip(self.contents, now.contents, strict=True)
        changed = [old for old, new in pairs if old.local != new.local]
        for each in changed:
            retire(each)
        return now if changed or any(map(operator.is_not, now.inputs, self.inputs)) else None


def _further_inputs(op: Op, inputs: Inputs) -> dict[str, Bound | _BoundSource]:
    check_settings(op)
    others = {}
    for name, value in op:
        # A pipeline that the op reads for itself counts too, in its key.
        if isinstance(value, BasePipeline) or (name in op.op_inputs and value is not None):
            try:
                others[name] = _bound(inputs.open(value), inputs.engine)
            except ChunkplanError as error:
                raise InputError(f"{op.name}'s {name}: {error}") from error
    return others


def _bound(source: Source | BasePipeline, engine: EngineLike) -> Bound | _BoundSource:
    if not isinstance(source, Source):
        return source.bound
    if not isinstance(source, Derived):
        return _BoundSource(source, SourceNode(source))
    if not isinstance(meant := source.in_engine(engine), str):
        return meant.bound
    bound = (pipeline := engine.datasets[meant]).bound
    names = {key: Meaning(was.pipeline, (meant, *was.path)) for key, was in bound.names.items()}
    return replace(bound, names=names | {(engine.datasets, meant): Meaning(pipeline, (meant,))})


def _blended_grids(first: Node, last: Node) -> list[Shape | None]:
    """Return, for each op between two nodes, the grid of its stage if that blends its blocks."""
    grids: list[Shape | None] = []
    while last is not first:
        grid = last.info(0).chunks if isinstance(last, BlocksNode) else None
        grids[:0] = [grid] * len(last.ops)
        last = last.inputs[0]
    return grids


# Names, and the sources that are pipelines.


class Datasets:
    """The names under which an engine's pipelines can be read, as ``dataset://name``."""

    def __init__(self) -> None:
        self.changes = 0
        self._named: weakref.WeakValueDictionary[str, BasePipeline] = weakref.WeakValueDictionary()
        self._kept: dict[str, BasePipeline] = {}
        """A name keeps its pipeline alive, until a view that showed it lets go."""
        self._lock = threading.RLock()

    def get(self, name: str) -> BasePipeline | None:
        return self._named.get(name)

    def __getitem__(self, name: str) -> BasePipeline:
        if (pipeline := self.get(name)) is not None:
            return pipeline
        known = f"it has {', '.join(map(repr, self._named))}" if self._named else "it has none"
        elsewhere = "; another engine has one" * (latest_with(name) is not None)
        raise InputError(f"this engine has no pipeline named {name!r} ({known}){elsewhere}")

    def items(self) -> list[tuple[str, BasePipeline]]:
        with self._lock:
            return list(self._named.items())

    def check(self, name: str, pipeline: BasePipeline) -> None:
        """Refuse to give a pipeline a name that it reads."""
        if (meaning := pipeline.bound.names.get((self, name))) is not None:
            steps = " -> ".join(SCHEME + each for each in (name, *meaning.path))
            raise InputError(f"the pipeline {name!r} would read itself, in the cycle {steps}")

    def publish(self, name: str, pipeline: BasePipeline) -> None:
        with self._lock:
            self.check(name, pipeline)
            self._named[name] = self._kept[name] = pipeline
            self.changes += 1
        _of_all_engines.pop(id(self), None)
        _of_all_engines[id(self)] = self
        for listener in list(listeners):
            listener()

    def let_go(self, pipeline: BasePipeline) -> None:
        """Stop keeping a pipeline alive. Its names then last only while something else has it."""
        with self._lock:
            self._kept = {name: each for name, each in self._kept.items() if each is not pipeline}

    def unused(self, name: str) -> str:
        """Return `name`, with a number after it if it is taken."""
        candidates = (f"{name} {number}" if number > 1 else name for number in range(1, 2**31))
        return next(each for each in candidates if self.get(each) is None)

    def close(self) -> None:
        _of_all_engines.pop(id(self), None)
        self._kept = {}


def latest_with(name: str) -> Datasets | None:
    """Return the names of the open engine that has this one, and that named anything last."""
    return next((each for each in list(_of_all_engines.values())[::-1] if each.get(name)), None)


def name_in(target: object) -> str | None:
    """Return the name in ``dataset://name``, or None for any other target."""
    text = target.lstrip() if isinstance(target, str) else ""
    return text[len(SCHEME) :] if text.lower().startswith(SCHEME) else None


class Derived(Source):
    """A source that is a pipeline's result.

    A pipeline that reads it takes over its stages. As a plain source it is read through an engine.
    """

    pace = Pace(slots=None)
    reader: BasePipeline
    """The frozen pipeline through which it is read as a plain source."""

    def _describe(self, pipeline: BasePipeline) -> None:
        levels = range(min(pipeline.root.num_levels, pipeline.num_levels))
        self.infos = tuple(map(pipeline.info, levels))
        self.storage = (None,) * len(levels)
        self.token = f"{self.format} {pipeline.node.lineage}"

    @abstractmethod
    def in_engine(self, engine: EngineLike) -> BasePipeline | str:
        """Return what it is in an engine: a pipeline, or the name of one."""

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        arrays = []
        for region in regions:
            box = Box([axis.start for axis in region], [axis.stop for axis in region])
            steps = tuple(slice(None, None, axis.step) for axis in region)
            arrays.append(self.reader.fresh().start_read(level, box).wait()[steps].copy())
        return arrays


class Named(Derived):
    """The source ``dataset://name``. Read as a plain source, it is what the name meant at first."""

    format = "pipeline"

    def __init__(self, name: str, names: Datasets | None = None) -> None:
        """Look the name up in `names`, or by default in any engine."""
        self.name = name
        if (names := names or latest_with(name)) is None:
            raise SourceError(f"no engine has a pipeline named {name!r}")
        self.reader = names[name].frozen()
        self._describe(self.reader)

    def in_engine(self, engine: EngineLike) -> str:
        return self.name
