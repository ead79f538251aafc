"""`Pipeline`, how it is bound to a graph of nodes, and how it is built again from its spec."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, get_args

from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import Changed, ChunkError, ChunkplanError, InputError
from chunkplan._graph.geometry import tile_for
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.keys import Content, content_of, is_built_in, keyed_by, retire
from chunkplan._graph.node import Node, Settings, SourceNode
from chunkplan._graph.op import Op, check_is_op, check_settings
from chunkplan._graph.op_node import BlocksNode, OpNode, extended
from chunkplan._graph.plan import Explanation, Plan, explain
from chunkplan._graph.source import Selection, Source, checked_level, source_checks
from chunkplan._graph.stage import Stage
from chunkplan._graph.warp import WarpNode
from chunkplan._grid import ArrayInfo, Box, BoxLike, Shape, as_box
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline.backend import Request, StageStats
from chunkplan._pipeline.engine import Datasets, Engine, default_engine
from chunkplan._pipeline.open import Derived, Named, Reopener, Result, name_in, renewed
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.reducer import Reducer
from chunkplan._pipeline.spec import Chain, Entry, Image
from chunkplan._public import Public

if TYPE_CHECKING:
    import dask.array

_T = TypeVar("_T")


class Pipeline(Public):
    """Ops applied lazily to a source. To edit one, make another.

    It changes only when a name that it reads, as ``dataset://name``, is given to another pipeline,
    or when a value that the code of one of its ops reads does. Each read looks at those again.

    Parameters
    ----------
    src : Source, Pipeline or anything that `open` takes
    ops : sequence of Op, default ()
    chunks : int or tuple of int, optional
        The chunk shape of the ops' stages, in voxels. By default it follows each request.
    padding : {"edge", "zero"}, default "edge"
        What each op sees beyond the volume's borders.
    name : str, optional
        Other pipelines of the engine can read it as ``dataset://name``. It replaces any earlier
        one of that name, and names the layer that `show` adds.
    engine : Engine, optional
        By default the engine of `src` if that is a pipeline, else one that is shared.
    """

    __all__ = (
        "engine",
        "explain",
        "info",
        "load",
        "name",
        "num_levels",
        "ops",
        "plan",
        "read",
        "reduce",
        "request",
        "save",
        "source",
        "stats",
        "to_dask",
    )

    last_bound: Bound
    """Its latest binding, which may be out of date."""
    _snapshot: Pipeline | None
    _successor: tuple[Bound, Pipeline] | None
    """The pipeline that reads in its place since a source changed, and for which binding."""

    def __init__(
        self,
        src: Any,
        ops: Iterable[Op] = (),
        chunks: int | Sequence[int] | None = None,
        padding: Padding = "edge",
        name: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        if padding not in get_args(Padding):
            raise InputError(f"padding must be 'edge' or 'zero', not {padding!r}")
        if isinstance(ops, Op | str) or not isinstance(ops, Iterable):
            raise InputError(f"ops must be a list of ops, not {ops!r}")
        if engine is not None and not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r}")
        if name is not None and not isinstance(name, str):
            raise InputError(f"name must be text, not {name!r}")
        self._engine: Engine = engine or (
            src.engine if isinstance(src, Pipeline) else default_engine()
        )
        self.chunks = tuple(chunks) if isinstance(chunks, list) else chunks
        self.padding = padding
        self._name = name
        self.set_up(src, ops, Inputs(self._engine))
        if name:
            self._engine.datasets.publish(name, self)

    @property
    def source(self) -> Source | Pipeline:
        """The source or pipeline that the ops are applied to."""
        return self._source

    @property
    def ops(self) -> tuple[Op, ...]:
        """Its ops, first to last."""
        return self._ops

    @property
    def name(self) -> str | None:
        """The name that follows ``dataset://`` for it, or None."""
        return self._name

    @property
    def engine(self) -> Engine:
        """The engine that computes and holds its chunks."""
        return self._engine

    @property
    def num_levels(self) -> int:
        """The number of levels: the stored ones, then subsampled ones until a plane is small."""
        return self.node.num_levels

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe the result at a level; 0 is full resolution."""
        return self.node.result_info(checked_level(level, self.num_levels))

    def plan(self, level: int = 0, box: BoxLike = None) -> Plan:
        """Return what `read` would take, stage by stage. It reads and computes nothing."""
        frozen = self.fresh().current()
        stage, region = frozen.stage_for(level, box)
        return self._engine.backend.plan(stage, region, frozen.node.names)

    def request(self, level: int = 0, box: BoxLike = None) -> Request:
        """Start a `read`, and return at once. The request has `result`, `done` and `cancel`."""
        return self._on_one_version(lambda now: now.start_read(level, box, asks_servers=True))

    def read(self, level: int = 0, box: BoxLike = None) -> NDArray[Any]:
        """Compute a box of the result, and wait for it.

        Parameters
        ----------
        level : int, default 0
            0 is full resolution.
        box : slices or Box, optional
            In voxels of the level; by default all of it. An int keeps its axis, and nothing may
            lie outside the volume.

        Returns
        -------
        numpy.ndarray
            Of the box's shape. It is the caller's own, and outside the engine's budget.

        Raises
        ------
        ChunkplanError
            If a chunk fails. The others are finished first, so another try computes only that.
        """
        return self._on_one_version(
            lambda now: now.start_read(level, box, asks_servers=True).wait()
        )

    def reduce(
        self,
        level: int = 0,
        box: BoxLike = None,
        reduction: str = "sum",
        *,
        bins: int | None = None,
        range: tuple[float, float] | None = None,  # noqa: A002
    ) -> Any:
        """Reduce `box` to a number or a histogram, in bounded memory.

        Sums are exact and rounded once, as by `math.fsum`, so no chunking, order or device changes
        them. NaN acts as in NumPy. The reduction is fused onto the last ops unless their result is
        held already, and fused calls are not in `stats`.

        Parameters
        ----------
        level, box
            As for `read`.
        reduction : {"sum", "min", "max", "mean", "count_nonzero", "histogram"}, default "sum"
        bins : int, default 256
        range : (float, float), optional
            For a histogram, as in `numpy.histogram`. By default a first pass finds that of the
            finite voxels.

        Returns
        -------
        int, float or (counts, edges)
        """

        def reduced(now: Pipeline) -> Any:
            for check in source_checks(*now.stage_for(level, box), asks_servers=True):
                check()
            return now.reducer(level, box).named(reduction, bins, range)

        return self._on_one_version(reduced)

    def explain(self, level: int = 0) -> Explanation:
        """Return the dispatches that the ops run as, and why each starts. It compiles nothing."""
        device = self._engine.backend.resources.device.so_far
        return explain(self.node, checked_level(level, self.num_levels), device)

    def to_dask(self, level: int = 0) -> dask.array.Array:
        """Return a level as a dask array. Slicing it is free, and computing a slice is one read."""
        from chunkplan._pipeline.dask_array import batch_blocks, lazy_array

        frozen = self.fresh().current()
        level = checked_level(level, frozen.num_levels)
        return lazy_array(frozen, level, batch_blocks(frozen, level), frozen.info(level).dtype)

    def stats(self) -> dict[str, StageStats]:
        """Return batch statistics by stage name, first to output."""
        node = self.node
        own = self._engine.backend.stage_stats(node.names)
        pooled = self._engine.backend.stage_stats(node.pyramid_names)
        return own | {name: stats for name, stats in pooled.items() if stats.blocks}

    def save(self, path: str | os.PathLike[str], *, with_source: bool = True) -> None:
        """Write it as a YAML recipe. If that fails, an earlier file of that name is left whole.

        Parameters
        ----------
        path : str or path
            Files near it are named by relative paths, so their folder can be moved.
        with_source : bool, default True
            With False, `source` is left out, to be given to `load`.

        Raises
        ------
        ChunkplanError
            If an op is not installed by name, an image is only in memory or a URL may be secret.
        """
        from chunkplan._pipeline import recipe

        recipe.save(path, self, with_source=with_source)

    @staticmethod
    def load(
        path: str | os.PathLike[str], engine: Engine | None = None, *, source: Any = None
    ) -> Pipeline:
        """Read a recipe. It is data: no code is run from it.

        Parameters
        ----------
        path : str or path
        engine : Engine, optional
            By default the engine of `source` if that is a pipeline, else one that is shared.
        source : Source, Pipeline or anything that `open` takes, optional
            It takes the place of the file that the recipe's source is from, wherever that is
            read. The choice of channel and the ops stay.
        """
        from chunkplan._pipeline import recipe

        return recipe.read(path).pipeline(engine, source)

    def __repr__(self) -> str:
        node = self.last_bound.node
        info = node.info(0)
        stages = " -> ".join(node.names.values())
        return f"<Pipeline {stages}: {info.shape} {info.dtype}>"

    # The members below are for the rest of this package.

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

    def frozen(self) -> Pipeline:
        """Return it as it is now. The result follows no later change of a name or an op's key."""
        if self.is_frozen or not (self.bound.names or self.last_bound.parts.has_own_code):
            return self
        snapshot = self._snapshot
        if snapshot is None or snapshot.last_bound is not self.last_bound:
            snapshot = self._snapshot = self._frozen_at(self.last_bound)
        return snapshot

    def fresh(self) -> Pipeline:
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

    def current(self) -> Pipeline:
        """Return this frozen pipeline, or a reopened one if a source has proved to have changed."""
        if (ended := self.node.ended) is None:
            return self
        bound, successor = self._successor or (None, self)
        if bound is not self.bound or successor.node.ended is not None:
            successor = reopened(self)
            self._successor = (self.bound, successor)
        old = self.info()
        new = successor.info()
        if (old.shape, old.dtype, old.axes) != (new.shape, new.dtype, new.axes):
            raise Changed(ended.ending)
        return successor.fresh()

    def start_read(self, level: int, box: BoxLike, *, asks_servers: bool = False) -> Request:
        """Start a read, which fails if a source is no longer the version that was opened."""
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

    def stage_for(self, level: int, box: BoxLike) -> tuple[Stage, Box]:
        """Return the last stage of a read, and the read's box."""
        node = self.node
        info = node.info(level := checked_level(level, node.num_levels))
        region = as_box(box, info.shape)
        stage = node.stage(level, tile_for(info, region.shape), self._engine.backend.resources)
        return stage, region

    def reducer(self, level: int, box: BoxLike) -> Reducer:
        frozen = self.fresh()
        level = checked_level(level, frozen.num_levels)
        return Reducer(frozen, level, as_box(box, frozen.info(level).shape))

    def on_source(self, root: Source) -> Pipeline:
        """Return the same ops over another first source."""
        source = self._source
        if isinstance(source, Derived):
            meant = source.in_engine(self._engine)
            source = self._engine.datasets[meant] if isinstance(meant, str) else meant
        return self.with_ops(
            self._ops, source.on_source(root) if isinstance(source, Pipeline) else root
        )

    def with_ops(self, ops: Iterable[Op], source: Source | Pipeline | None = None) -> Pipeline:
        """Return an edited pipeline. It has the same name, but is not yet read by that name."""
        edited = self._copy()
        edited.set_up(source or self._source, ops, self.inputs.for_edit())
        return edited

    def named(self, name: str | None) -> Pipeline:
        """Name a new pipeline for display, without replacing any other, and return it."""
        self._name = name
        self.last_bound = replace(self.last_bound, spec=self.last_bound.spec.changed(name=name))
        return self

    def set_up(self, src: Any, ops: Iterable[Op], inputs: Inputs) -> None:
        """Give a new pipeline its source and ops, and bind it."""
        self._source: Source | Pipeline = inputs.open(src)
        self._ops = tuple(ops)
        self.inputs = inputs
        for op in self._ops:
            check_is_op(op)
        self._loaded_ops = list(self._ops)
        self._device = ""
        self.is_frozen = False
        self._snapshot = None
        self._successor = None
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

    def _on_one_version(self, read: Callable[[Pipeline], _T]) -> _T:
        """Run `read`. If a source proves to have changed, run it again with no old chunk."""
        now = self.fresh().current()
        try:
            return read(now)
        except ChunkError:
            if now.node.ended is None:
                raise
        return read(self.fresh().current())


class Builder:
    """Makes the pipelines of a spec on an engine, each image once. It publishes no name.

    A recipe and `reopened` each extend it, to say how their sources are opened.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._built: dict[int, tuple[Image, Source | Pipeline]] = {}
        """By id. The image is kept, so that no other gets its id."""

    def image(self, image: Image) -> Source | Pipeline:
        if id(image) not in self._built:
            self._built[id(image)] = (image, self._new(image))
        return self._built[id(image)][1]

    def pipeline(self, chain: Chain) -> Pipeline:
        assert chain.source is not None
        source = self.image(chain.source)
        ops = [self.op(entry) for entry in chain.entries if entry.is_enabled]
        return self._joined(chain, source, ops).named(chain.name)

    def op(self, entry: Entry) -> Op:
        return entry.made({name: self.image(each) for name, each in entry.inputs.items()})

    def _new(self, image: Image) -> Source | Pipeline:
        if isinstance(image, Chain):
            return self.pipeline(image)
        assert isinstance(image, Source)
        return image

    def _joined(self, chain: Chain, source: Source | Pipeline, ops: Sequence[Op]) -> Pipeline:
        return Pipeline(source, ops, chain.chunks, chain.padding, engine=self.engine)


def reopened(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with every source opened anew, so that no held chunk is used.

    It keeps its engine, its ops and what its names mean now.
    """
    return _Reopening(pipeline.engine).pipeline(pipeline.spec)


class _Reopening(Builder):
    def _new(self, image: Image) -> Source | Pipeline:
        if not isinstance(image, Source):
            return super()._new(image)
        if isinstance(image, Derived):
            return Result(self.pipeline(image.reader.spec), image.name, image.channels)
        if (target := image.origin and image.origin.target) is None:
            return renewed(image)
        if isinstance(target, Selection):
            whole = self.image(target.source)
            assert isinstance(whole, Source)
            target = target._replace(source=whole)
        return Reopener.of(image).open(target)


# Binding ties a pipeline to its inputs, and to what the names among them mean just now.


class Inputs:
    """Opens each of a pipeline's targets once. An edit takes them over, and keeps their chunks."""

    def __init__(
        self, engine: Engine, before: Mapping[object, tuple[object, Source]] | None = None
    ) -> None:
        self.engine = engine
        self._opened: dict[object, tuple[object, Source]] = {}
        """Each source is kept with its target, so that no other gets that target's id."""
        self._before = before or {}

    def open(self, target: Any) -> Source | Pipeline:
        if isinstance(target, Source | Pipeline):
            return target
        if (name := name_in(target)) is not None:
            return Named(name, self.engine.datasets)
        if (key := _key(target)) not in self._opened:
            self._opened[key] = self._before.get(key) or (target, open_source(target))
        return self._opened[key][1]

    def known(self, target: Any) -> Source | None:
        """Return what a target was opened as, or None if it has not been opened."""
        return self._opened.get(_key(target), (None, None))[1]

    def for_edit(self) -> Inputs:
        return Inputs(self.engine, self._opened)

    def settle(self) -> None:
        """Let go of what only the pipeline before the edit had."""
        self._before = {}


def _key(target: Any) -> object:
    return os.fspath(target) if isinstance(target, str | os.PathLike) else id(target)


class Meaning(NamedTuple):
    """The pipeline that a name stood for when it was bound."""

    pipeline: Pipeline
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

    def path_to(self, names: Datasets, name: str) -> tuple[str, ...] | None:
        """Return the names through which it reads `name`, or None if it does not read that."""
        meaning = self.names.get((names, name))
        return None if meaning is None else meaning.path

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
        if isinstance(value, Pipeline) or (name in op.op_inputs and value is not None):
            try:
                others[name] = _bound(inputs.open(value), inputs.engine)
            except ChunkplanError as error:
                raise InputError(f"{op.name}'s {name}: {error}") from error
    return others


def _bound(source: Source | Pipeline, engine: Engine) -> Bound | _BoundSource:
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
        if isinstance(last, OpNode | WarpNode):
            grid = last.info(0).chunks if isinstance(last, BlocksNode) else None
            grids[:0] = [grid] * len(last.group.ops)
        last = last.inputs[0]
    return grids
