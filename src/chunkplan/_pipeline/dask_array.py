"""A pipeline's level as a dask array."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import Changed
from chunkplan._graph.source import source_checks
from chunkplan._grid import Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.binding import BasePipeline
from chunkplan._pipeline.window import Window, split_key
from chunkplan._pipeline.worker import Found, Payload, Place, key_of, make_room_for_dask

_BLOCK_BYTES = 32 * 2**20
_MAX_BLOCK_BYTES = 256 * 2**20
# dask lists the size of every block along each axis.
_MAX_BLOCKS_PER_AXIS = 2**16

display_slicer: ContextVar[Callable[[Window[Any]], Any] | None] = ContextVar("slicer", default=None)
"""Set while a viewer slices for display. It gives a stand-in for a window, or None."""
_payloads: weakref.WeakKeyDictionary[BasePipeline, weakref.ref[Payload[BasePipeline]]] = (
    weakref.WeakKeyDictionary()
)


class LazyArray(da.Array):
    """A dask array whose basic slices build no task per chunk, and compute as one request.

    Everything else is ordinary dask, over blocks that are each one request.
    """

    window: Window[Any]
    block_shape: Shape
    original_name: str | None = None

    def __getitem__(self, key: Any) -> Any:
        if not self.is_unchanged:
            return super().__getitem__(key)
        window = self.window.narrowed(key)
        if window is None:
            # Ordinary dask computes whole blocks, so they are first cut down to the planes asked.
            basic, rest = split_key(key, self.shape)
            return da.Array.__getitem__(self if basic is None else self[basic], rest)
        slicer = display_slicer.get()
        stand_in = None if slicer is None else slicer(window)
        return _over(window, self.block_shape) if stand_in is None else stand_in

    def copy(self) -> Any:
        return _over(self.window, self.block_shape) if self.is_unchanged else super().copy()

    def compute(self, **kwargs: Any) -> Any:
        if not self.is_unchanged or kwargs.get("scheduler") is not None or _has_cluster():
            return super().compute(**kwargs)
        array = np.asarray(self.window)
        return array if array.ndim else array[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None, **kwargs: Any) -> Any:
        """Read it in this process. A viewer converts what it shows, and must not use a cluster."""
        if not self.is_unchanged:
            return super().__array__(dtype, copy, **kwargs)
        return np.asarray(self.window, dtype)

    @property
    def is_unchanged(self) -> bool:
        """Whether nothing was assigned to it, which replaces its graph and its name in place."""
        return bool(self.name == self.original_name)


class _Unsent:
    """A pipeline in a graph. It becomes a `Payload` only if the graph leaves this process."""

    def __init__(self, pipeline: BasePipeline) -> None:
        self._pipeline = pipeline

    def opened(self) -> BasePipeline:
        return self._pipeline

    def __dask_tokenize__(self) -> object:
        return key_of(self._pipeline)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickler keeps its payload alive, and so writes one for all slices of a pipeline.
        known = _payloads.get(self._pipeline)
        payload = (known and known()) or Payload(self._pipeline)
        _payloads[self._pipeline] = weakref.ref(payload)
        return operator.getitem, ((payload,), 0)


class _ReadySummaries:
    """If a graph leaves this process, it becomes a list of the summaries that are ready by then."""

    def __init__(self, pipeline: BasePipeline, level: int) -> None:
        self._pipeline = pipeline
        self._level = level

    def __dask_tokenize__(self) -> object:
        return key_of(self._pipeline), self._level

    def __reduce__(self) -> tuple[Any, ...]:
        stage, box = self._pipeline.fresh().stage_for(self._level, None)
        places = Place.all_of(stage).items()
        ready = [Found.of(place, each) for place, each in places if not each.is_pending]
        try:
            for check in source_checks(stage, box, asks_servers=True) if ready else ():
                check()
        except Changed:
            # Workers open the source anew, and these are not of what they will read.
            ready = []
        return list, (ready,)


def _has_cluster() -> bool:
    """Whether dask would compute through a client of distributed."""
    client = getattr(sys.modules.get("distributed"), "Client", None)
    return client is not None and isinstance(getattr(get_scheduler(), "__self__", None), client)


def lazy_array(
    pipeline: BasePipeline, level: int, blocks: Shape, dtype: np.dtype[Any]
) -> LazyArray:
    """Return a whole level as a dask array, with blocks of the shape `blocks`."""
    picks = tuple(map(range, pipeline.info(level).shape))
    return _over(Window(pipeline, level, dtype, picks), blocks)


def batch_blocks(pipeline: BasePipeline, level: int) -> Shape:
    """Return a block shape of many chunks. dask asks for one a thread, too few to fill a batch."""
    stage, _ = pipeline.stage_for(level, None)
    axes = spatial_axes(pipeline.info(level).axes)
    return grown_blocks(pipeline, level, stage.grid.chunks, axes)


def grown_blocks(pipeline: BasePipeline, level: int, start: Shape, axes: Sequence[int]) -> Shape:
    """Double the shape `start` along `axes`, until it is worth a task and can fill a batch."""
    # Pooling fills no batch, and its stages would be laid out for every level at each edit.
    stage, _ = pipeline.stage_for(pipeline.node.true_level(level), None)
    box = whole(pipeline.node.info(level).shape)
    for_batch = stage.dtype.itemsize * max(
        each.work.batch * math.prod(each.grid.chunks)
        for each in stage.upstream
        if each.inputs or each is stage
    )
    wanted = min(max(_BLOCK_BYTES, for_batch), _MAX_BLOCK_BYTES)
    blocks = list(map(min, start, box.shape))
    while math.prod(blocks) * stage.dtype.itemsize < wanted:
        if not (growing := [axis for axis in axes if blocks[axis] < box.shape[axis]]):
            break
        axis = min(growing, key=blocks.__getitem__)
        blocks[axis] = min(2 * blocks[axis], box.shape[axis])
    return tuple(blocks)


def _over(window: Window[Any], blocks: Shape) -> LazyArray:
    pipeline = window.pipeline
    chunks = tuple(
        _block_sizes(pick, side)
        for pick, side in zip(window.picks, blocks, strict=True)
        if isinstance(pick, range)
    )
    # All slices share one key for the pipeline, so that a worker is sent it once.
    key = f"pipeline-{key_of(pipeline)}"
    name = f"chunkplan-{digest(key, window.level, window.picks, window.dtype, blocks)}"
    read = partial(_read, window.level, window.dtype, window.picks)
    axes = tuple(range(window.ndim))
    shared: dict[str, Any] = {key: _Unsent(pipeline)}
    if pipeline.stage_for(pipeline.node.true_level(window.level), None)[0].passes:
        # One task makes the passes, or each worker would go over the volume for its first block.
        passes_key = f"passes-{digest(key, window.level)}"
        ready = _ReadySummaries(pipeline, window.level)
        shared[passes_key] = Task(passes_key, _summaries, window.level, TaskRef(key), ready)
    arguments = [each for own in shared for each in (TaskRef(own), None)]
    reads = blockwise(read, name, axes, ArraySliceDep(chunks), axes, *arguments, numblocks={})
    layers = {own: MaterializedLayer({own: each}) for own, each in shared.items()}
    needs = {own: {key} - {own} for own in shared}
    graph = HighLevelGraph(layers | {name: reads}, needs | {name: set(shared)})
    array = LazyArray(graph, name, chunks, meta=np.empty((0,) * window.ndim, window.dtype))
    array.window = window
    array.block_shape = blocks
    array.original_name = array.name
    return array


def _read(
    level: int,
    dtype: np.dtype[Any],
    picks: tuple[range | int, ...],
    key: tuple[slice, ...],
    pipeline: _Unsent | Payload[BasePipeline],
    summaries: Sequence[Found] = (),
) -> NDArray[Any]:
    try:
        opened = pipeline.opened().fresh()
        for each in summaries:
            each.give_to(opened.stage_for(level, None)[0])
        return np.asarray(Window(opened, level, dtype, picks)[key])
    finally:
        make_room_for_dask()


def _summaries(
    level: int, pipeline: _Unsent | Payload[BasePipeline], ready: Iterable[Found]
) -> list[Found]:
    """Make the passes that are not ready, and return what all have found, for other processes."""
    if isinstance(pipeline, _Unsent):
        return []
    opened = pipeline.opened().fresh()
    stage = opened.stage_for(level, None)[0]
    for each in ready:
        each.give_to(stage)
    try:
        opened.engine.backend.summarise(stage.passes, Tier.READ, lambda: None)
    finally:
        make_room_for_dask()
    return [Found.of(*each) for each in Place.all_of(stage).items()]


def _block_sizes(pick: range, side: int) -> Shape:
    """Cut a range where the whole array's blocks meet, or at every so many of those places."""
    side *= max(1, -(-len(pick) // (side * _MAX_BLOCKS_PER_AXIS)))
    first = min(len(pick), side - pick.start % side)
    full, last = divmod(len(pick) - first, side)
    return (first, *(side,) * full, *([last] if last else []))
