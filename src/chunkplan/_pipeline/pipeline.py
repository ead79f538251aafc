"""A source and the ops to apply to it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import Changed, ChunkError, InputError
from chunkplan._graph.explain import Explanation, explain
from chunkplan._graph.geometry import tile_for
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op import Op, check_is_op
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import Source, checked_level
from chunkplan._graph.source_stage import source_checks
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, BoxLike, as_box
from chunkplan._pipeline.backend import Request, StageStats
from chunkplan._pipeline.binding import Bound, Inputs, bind
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import Derived, Named
from chunkplan._pipeline.reducer import Reducer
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
        self._set_up(src, ops, Inputs(self._engine))
        if name:
            self._engine.datasets.publish(name, self)

    @property
    def source(self) -> Source | Pipeline:
        """What the ops are applied to."""
        return self._source

    @property
    def ops(self) -> tuple[Op, ...]:
        """First to last."""
        return self._ops

    @property
    def name(self) -> str | None:
        """What follows ``dataset://`` for it, if anything."""
        return self._name

    @property
    def engine(self) -> Engine:
        """What computes and holds its chunks."""
        return self._engine

    @property
    def num_levels(self) -> int:
        """The source's stored levels, and then subsampled ones until a plane is small."""
        return self.node.num_levels

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe the result at a level; 0 is full resolution."""
        return self.node.result_info(checked_level(level, self.num_levels))

    def plan(self, level: int = 0, box: BoxLike = None) -> Plan:
        """What `read` would take, stage by stage. It reads and computes nothing."""
        frozen = self._latest()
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
        """The dispatches that the ops run as, and why each starts. It compiles nothing."""
        device = self._engine.backend.resources.device.so_far
        return explain(self.node, checked_level(level, self.num_levels), device)

    def to_dask(self, level: int = 0) -> dask.array.Array:
        """A level as a dask array. Slicing it is free, and computing a slice is one read."""
        from chunkplan._pipeline.dask_array import batch_blocks, lazy_array

        frozen = self._latest()
        level = checked_level(level, frozen.num_levels)
        return lazy_array(frozen, level, batch_blocks(frozen, level), frozen.info(level).dtype)

    def stats(self) -> dict[str, StageStats]:
        """Batch statistics by stage name, first to output."""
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

    def _set_up(self, src: Any, ops: Iterable[Op], inputs: Inputs) -> None:
        self._source: Source | Pipeline = inputs.open(src)
        self._ops = tuple(ops)
        self.inputs = inputs
        for op in self._ops:
            check_is_op(op)
        self._loaded_ops = list(self._ops)
        self._device = ""
        self.is_frozen = False
        self._snapshot: Pipeline | None = None
        self._successor: tuple[Bound, Pipeline] | None = None
        """What reads in its place since a source changed, for as long as it is bound so."""
        self.last_bound = self._bind()
        inputs.settle()

    def _bind(self) -> Bound:
        if isinstance(self._source, Named):
            self._source = Named(self._source.name, self._engine.datasets)
        if self._device != (device := self._engine.backend.settings.wanted_device):
            self._loaded_ops = [op.op_loaded(device) for op in self._loaded_ops]
            self._device = device
        settings = Settings(None, self.padding, self._engine.backend.settings.fuses)
        ops = self._loaded_ops
        return bind(self._source, ops, self.chunks, settings, self.inputs, self._name)

    @property
    def bound(self) -> Bound:
        """With what its names mean now. It raises if the ops do not suit that."""
        is_stale = self.last_bound.names and not self.last_bound.is_current
        if (
            is_stale or self._device != self._engine.backend.settings.wanted_device
        ) and not self.is_frozen:
            self.last_bound = self._bind()
        return self.last_bound

    @property
    def node(self) -> Node:
        return self.bound.node

    def frozen(self) -> Pipeline:
        """As it is now, whatever happens to its names or its keys."""
        if self.is_frozen or not (self.bound.names or self.last_bound.parts.has_own_code):
            return self
        frozen = self._snapshot
        if frozen is None or frozen.last_bound is not self.last_bound:
            frozen = copy.copy(self)
            frozen.is_frozen = True
            frozen._snapshot = None
            self._snapshot = frozen
        return frozen

    def fresh(self) -> Pipeline:
        """Frozen, after its ops are hashed again. That reads every array that they refer to."""
        if not self.is_frozen:
            bound = self.bound
            if (rekeyed := bound.rekeyed({})) is not bound:
                self.last_bound = rekeyed
            return self.frozen()
        latest = self._snapshot or self
        if (rekeyed := latest.last_bound.rekeyed({})) is not latest.last_bound:
            latest = copy.copy(self)
            latest.last_bound = rekeyed
            latest._snapshot = None
            self._snapshot = latest
        return latest

    def _latest(self) -> Pipeline:
        """Fresh, and with its sources opened again if one has proved to have changed."""
        now = self.fresh()
        if (ended := now.node.ended) is None:
            return now
        bound, successor = now._successor or (None, now)
        if bound is not now.bound or successor.node.ended is not None:
            from chunkplan._pipeline.worker import reopened

            successor = reopened(now)
            now._successor = now.bound, successor
        old = now.info()
        new = successor.info()
        if (old.shape, old.dtype, old.axes) != (new.shape, new.dtype, new.axes):
            raise Changed(ended.ending)
        return successor.fresh()

    def _on_one_version(self, read: Callable[[Pipeline], _T]) -> _T:
        """If a source proves to have changed, it starts again with none of the old chunks."""
        now = self._latest()
        try:
            return read(now)
        except ChunkError:
            if now.node.ended is None:
                raise
        return read(self._latest())

    def start_read(self, level: int, box: BoxLike, *, asks_servers: bool = False) -> Request:
        """It fails if a source is no longer the version that was opened."""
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
        node = self.node
        info = node.info(level := checked_level(level, node.num_levels))
        region = as_box(box, info.shape)
        return node.stage(
            level, tile_for(info, region.shape), self._engine.backend.resources
        ), region

    def reducer(self, level: int, box: BoxLike) -> Reducer:
        frozen = self.fresh()
        level = checked_level(level, frozen.num_levels)
        return Reducer(frozen, level, as_box(box, frozen.info(level).shape))

    @property
    def root(self) -> Source:
        """The first stored source."""
        return self.node.root_at(0)[0].source

    def on_source(self, root: Source) -> Pipeline:
        """The same ops over another first source."""
        source = self._source
        if isinstance(source, Derived):
            meant = source.in_engine(self._engine)
            source = self._engine.datasets[meant] if isinstance(meant, str) else meant
        return self.with_ops(
            self._ops, source.on_source(root) if isinstance(source, Pipeline) else root
        )

    def with_ops(self, ops: Iterable[Op], source: Source | Pipeline | None = None) -> Pipeline:
        """An edit. It has the same name, but is not yet read by it."""
        edited = copy.copy(self)
        edited._set_up(source or self._source, ops, Inputs(self._engine, self.inputs))
        return edited

    def named(self, name: str | None) -> Pipeline:
        """Name a new pipeline for display, without replacing any other."""
        self._name = name
        bound = self.last_bound
        self.last_bound = replace(bound, outline=replace(bound.outline, name=name))
        return self
