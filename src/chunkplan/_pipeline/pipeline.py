"""A source and the ops to apply to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, get_args

from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import InputError
from chunkplan._graph.explain import Explanation, explain
from chunkplan._graph.node import Node, Settings, SourceNode, extended
from chunkplan._graph.op import Op
from chunkplan._graph.plan import Plan, plan_read
from chunkplan._graph.source import Source, checked_level
from chunkplan._graph.stage import Stage
from chunkplan._graph.tiling import tile_for
from chunkplan._grid import ArrayInfo, Box, BoxLike, as_box
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.reducer import Reducer
from chunkplan._pipeline.request import Mosaic, Request
from chunkplan._schedule.stats import StageStats

if TYPE_CHECKING:
    import dask.array


class Pipeline:
    """Ops applied lazily to a source. It never changes: to edit one, make another.

    Parameters
    ----------
    src : Source, Pipeline or anything that `open` takes
    ops : sequence of Op
    chunks : int or tuple of int, optional
        The chunk shape of the ops' stages. By default it follows each request.
    padding : {"edge", "zero"}, default "edge"
        What each op sees beyond the volume's borders.
    name : str, optional
        Names the layer that `show` adds.
    engine : Engine, optional
        By default the engine of `src` if that is a pipeline, else one that is shared.
    """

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
        self._source: Source | Pipeline
        if isinstance(src, Pipeline):
            self._source, first, engine = src, src._node, engine or src.engine
        else:
            self._source = open_source(src)
            first = SourceNode(self._source)
        axes, sides = first.info(0).axes, None
        if chunks is not None:
            sides = dict(zip(axes, whole_per_axis(chunks, axes, 1, "chunks"), strict=True))
        self._ops, self._name = tuple(ops), name
        self._engine: Engine = engine or default_engine()
        self._settings = Settings(sides, padding, self._engine._fuses)
        self._node: Node = extended(first, self._ops, self._settings)
        # An op that does not suit the source fails here, not at the first read.
        self._node.info(0)

    @property
    def source(self) -> Source | Pipeline:
        """What the ops are applied to."""
        return self._source

    @property
    def ops(self) -> tuple[Op, ...]:
        return self._ops

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def num_levels(self) -> int:
        """The source's stored levels, and then subsampled ones until a plane is small."""
        return self._node.num_levels

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe the result at a level."""
        return self._node.info(checked_level(level, self.num_levels))

    def plan(self, level: int = 0, box: BoxLike = None) -> Plan:
        """What reading `box` would take. It reads and computes nothing."""
        stage, region = self._stage_for(level, box)
        with self._engine._driver.inspect() as state:
            return plan_read(stage, region, state)

    def request(self, level: int = 0, box: BoxLike = None) -> Request:
        """Start reading `box`, and return at once."""
        stage, region = self._stage_for(level, box)
        return Request(self._engine._driver, stage, region, Mosaic(stage, region))

    def read(self, level: int = 0, box: BoxLike = None) -> NDArray[Any]:
        """Compute `box`: slices or a `Box` in voxels of the level, or None for all of it."""
        return self.request(level, box)._wait()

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

        Sums are exact and rounded once, so no chunking, order or device changes them.

        Parameters
        ----------
        reduction : {"sum", "min", "max", "mean", "count_nonzero", "histogram"}
        bins : int, default 256
        range : (float, float), optional
            For a histogram, as in `numpy.histogram`. By default that of the finite voxels.

        Returns
        -------
        int, float or (counts, edges)
        """
        return self._reducer(level, box).named(reduction, bins, range)

    def explain(self, level: int = 0) -> Explanation:
        """The dispatches that the ops run as, and why each starts. It compiles nothing."""
        device = self._engine._resources.device.so_far
        return explain(self._node, checked_level(level, self.num_levels), device)

    def to_dask(self, level: int = 0) -> dask.array.Array:
        """A level as a dask array. Slicing it is free, and computing a slice is one read."""
        from chunkplan._pipeline.dask_array import batch_blocks, lazy_array

        level = checked_level(level, self.num_levels)
        return lazy_array(self, level, batch_blocks(self, level), self.info(level).dtype)

    def stats(self) -> dict[str, StageStats]:
        """Batch statistics by stage name, first to output."""
        with self._engine._driver.inspect() as state:
            return {node.name: state.stats(node.lineage) for node in self._node.upstream}

    def __repr__(self) -> str:
        info = self.info()
        stages = " -> ".join(node.name for node in self._node.upstream)
        return f"<Pipeline {stages}: {info.shape} {info.dtype}>"

    def _stage_for(self, level: int, box: BoxLike) -> tuple[Stage, Box]:
        level = checked_level(level, self.num_levels)
        info = self._node.info(level)
        region = as_box(box, info.shape)
        tile = tile_for(info, region.shape)
        return self._node.stage(level, tile, self._engine._resources), region

    def _reducer(self, level: int, box: BoxLike) -> Reducer:
        level = checked_level(level, self.num_levels)
        return Reducer(self, level, as_box(box, self.info(level).shape))

    @property
    def _root(self) -> Source:
        return self._source._root if isinstance(self._source, Pipeline) else self._source

    def _on(self, root: Source) -> Pipeline:
        """The same ops over another source."""
        source = self._source._on(root) if isinstance(self._source, Pipeline) else root
        return self._with_ops(self._ops, source)

    def _with_ops(self, ops: Iterable[Op], source: Source | Pipeline | None = None) -> Pipeline:
        sides, padding = self._settings.chunks, self._settings.padding
        chunks = None if sides is None else tuple(sides.values())
        return Pipeline(source or self._source, ops, chunks, padding, self._name, self._engine)
