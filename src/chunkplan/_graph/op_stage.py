"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Array, Device, device_of
from chunkplan._graph.blocks import gather, pad, reaches_outside
from chunkplan._graph.group import OpGroup
from chunkplan._graph.keys import digest
from chunkplan._graph.op import KernelOp
from chunkplan._graph.stage import Lookup, Resources, Stage
from chunkplan._graph.step import Step
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, whole

# Built-in ops batch until a call works on about this much memory. On the CPU that hides
# Python's share and stays in cache; on a GPU it hides the launches and copies.
_CPU_CALL_BYTES = 2 * 2**20
_GPU_CALL_BYTES = 256 * 2**20
_MOST_BUILT_IN_BLOCKS = 128


def total_halo(steps: Sequence[Step]) -> Shape:
    return tuple(map(sum, zip(*(step.halo for step in steps), strict=True)))


def block_work_bytes(steps: Sequence[Step], chunks: Shape) -> int:
    shape = grow(whole(chunks), total_halo(steps)).shape
    most = 0
    for step in steps:
        most, shape = max(most, step.work_bytes(shape)), step.inner(shape)
    return most


def most_input_chunks(steps: Sequence[Step], chunks: Shape, upstream: Stage) -> int:
    """How many of `upstream`'s chunks one block can touch, wherever it lies."""
    extent, grid = grow(whole(chunks), total_halo(steps)).shape, upstream.grid
    return math.prod(
        min((side + chunk - 2) // chunk + 1, -(-length // chunk))
        for side, chunk, length in zip(extent, grid.chunks, grid.shape, strict=True)
    )


class OpStage(Stage):
    def __init__(
        self,
        group: OpGroup,
        steps: Sequence[Step],
        upstream: Stage,
        chunks: Shape,
        resources: Resources,
    ) -> None:
        self._group, self._steps, self._choice = group, tuple(steps), resources.device
        self._halo = total_halo(steps)
        self._is_built_in = all(isinstance(step.op, KernelOp) for step in steps)
        self._can_use_gpu = any(step.op.device == "any" for step in steps)
        self.name, self.lineage, self.cost = group.name, group.lineage, group.cost
        self.slots, self.slot_key = group.slots, group.slot_key
        self.level, self.inputs = upstream.level, (upstream,)
        self.grid = ChunkGrid(upstream.grid.shape, chunks)
        self.dtype = steps[-1].gives.dtype
        self.work_bytes = block_work_bytes(steps, chunks)
        self.most_inputs = most_input_chunks(steps, chunks, upstream)
        self.key = digest(upstream.key, group.lineage, self.level, chunks)

    @property
    def batch(self) -> int:
        if self._group.batch is not None or not self._is_built_in:
            return self._group.batch or 1
        call_bytes = _GPU_CALL_BYTES if self._choice.is_gpu else _CPU_CALL_BYTES
        return max(1, min(call_bytes // self.work_bytes, _MOST_BUILT_IN_BLOCKS))

    def reads(self, chunk: Index) -> tuple[Box, ...]:
        start, stop = [], []
        for i, side, halo, length in zip(
            chunk, self.grid.chunks, self._halo, self.grid.shape, strict=True
        ):
            low, high = i * side - halo, (i + 1) * side + halo
            start.append(low if low > 0 else 0)
            stop.append(high if high < length else length)
        return (Box(start, stop),)

    def run(self, chunks: Sequence[Index], lookup: Lookup) -> list[NDArray[Any]]:
        kept = [self.grid.box(chunk) for chunk in chunks]
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = len(chunks) > 1 or self._group.needs_full_blocks
        boxes = [
            grow(box, self._halo) for box in (map(self.grid.cell, chunks) if is_padded else kept)
        ]
        boxes += boxes[-1:] * (self._bucket(len(boxes)) - len(boxes))
        device = self._choice.wait() if self._can_use_gpu else CPU
        with device.session():
            blocks = CPU.take(self._apply(boxes, lookup, device))
        return [blocks[(i, *map(slice, box.shape))].copy() for i, box in enumerate(kept)]

    def call_bytes(self, blocks: int) -> int:
        return self._bucket(blocks) * self.work_bytes

    def _bucket(self, blocks: int) -> int:
        return min((size for size in self._group.buckets if size >= blocks), default=blocks)

    def _gather(self, boxes: Sequence[Box], lookup: Lookup) -> NDArray[Any]:
        blocks = np.empty((len(boxes), *boxes[0].shape), self.inputs[0].dtype)
        for i, box in enumerate(boxes):
            gather(blocks[i], box, self.inputs[0], lookup)
        self._pad(blocks, boxes)
        return blocks

    def _apply(self, boxes: list[Box], lookup: Lookup, device: Device) -> Array:
        blocks = self._gather(boxes, lookup)
        for step in self._steps:
            where = device if step.op.device == "any" else CPU
            blocks = step.run(where.take(blocks), boxes, where)
            if step is self._steps[-1]:
                break
            boxes = [grow(box, tuple(-halo for halo in step.halo)) for box in boxes]
            if not isinstance(step.op, KernelOp):
                # The op may still own what it returned, and the next one may write to it.
                blocks = device_of(blocks).xp.array(blocks, order="C")
            # Each op sees the borders of its own input, as it would on the whole array.
            self._pad(blocks, boxes)
        return blocks

    def _pad(self, blocks: Array, boxes: Sequence[Box]) -> None:
        for i, box in enumerate(boxes):
            if reaches_outside(box, self.grid.shape):
                pad(blocks[i], box, self.grid.shape, self._group.padding)
