"""A pipeline's level as a dask array."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.blockwise import blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import TaskRef
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._grid import Shape
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.binding import BasePipeline
from chunkplan._pipeline.window import Window, split_key
from chunkplan._pipeline.worker import Payload, key_of, make_room_for_dask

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
    stage, box = pipeline.stage_for(level, None)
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
    axes = range(window.ndim)
    reads = blockwise(
        read,
        name,
        tuple(axes),
        TaskRef(key),
        None,
        ArraySliceDep(chunks),
        tuple(axes),
        numblocks={},
    )
    layers = {key: MaterializedLayer({key: _Unsent(pipeline)}), name: reads}
    graph = HighLevelGraph(layers, {key: set(), name: {key}})
    array = LazyArray(graph, name, chunks, meta=np.empty((0,) * window.ndim, window.dtype))
    array.window = window
    array.block_shape = blocks
    array.original_name = array.name
    return array


def _read(
    level: int,
    dtype: np.dtype[Any],
    picks: tuple[range | int, ...],
    pipeline: _Unsent | Payload[BasePipeline],
    key: tuple[slice, ...],
) -> NDArray[Any]:
    try:
        return np.asarray(Window(pipeline.opened(), level, dtype, picks)[key])
    finally:
        make_room_for_dask()


def _block_sizes(pick: range, side: int) -> Shape:
    """Cut a range where the whole array's blocks meet, or at every so many of those places."""
    side *= max(1, -(-len(pick) // (side * _MAX_BLOCKS_PER_AXIS)))
    first = min(len(pick), side - pick.start % side)
    full, last = divmod(len(pick) - first, side)
    return (first, *(side,) * full, *([last] if last else []))
