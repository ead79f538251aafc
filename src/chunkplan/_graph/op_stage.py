"""A stage of consecutive ops that share one padded read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import CPU, Array, device_of
from chunkplan._digest import digest
from chunkplan._graph.blocks import gather, pad_all
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import OpGroup
from chunkplan._graph.stage import Lookup, Resources, Stage
from chunkplan._graph.step import Step, block_work_bytes, most_input_chunks, total_halo
from chunkplan._grid import Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import grow, intersect, whole

# Built-in ops batch until a call works on about this much memory. On the CPU that hides
# Python's share and stays in cache; on a GPU it hides the launches and copies.
_CPU_CALL_BYTES = 2 * 2**20
_GPU_CALL_BYTES = 256 * 2**20
_MOST_BUILT_IN_BLOCKS = 128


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
        self._halo, self._regrid = total_halo(steps), steps[0].regrid
        self._unprepared = [step.program for step in steps if isinstance(step, Chain)]
        self._is_built_in = len(self._unprepared) == len(steps)
        self._can_use_gpu = any(step.can_use_gpu for step in steps)
        self.name, self.lineage, self.cost = group.name, group.lineage, group.cost
        self.slots, self.slot_key = group.slots, group.slot_key
        self.level, self.inputs = upstream.level, (upstream,)
        self.grid = ChunkGrid(steps[-1].gives.shape, chunks)
        self.axes, self.dtype = steps[-1].gives.axes, steps[-1].gives.dtype
        self.work_bytes = block_work_bytes(steps, chunks)
        self.most_inputs = most_input_chunks(steps, chunks, upstream.grid)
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
        box = Box(start, stop)
        if self._regrid.changes_grid:
            box = intersect(self._regrid.source_box(box), whole(self.inputs[0].grid.shape))
        return (box,)

    def preparation(self) -> Callable[[], None] | None:
        programs, self._unprepared = self._unprepared, []
        if not programs or (
            self._choice.is_settled and all(map(self._choice.so_far.is_ready, programs))
        ):
            return None

        def prepare() -> None:
            for program in programs:
                self._choice.wait().prepare(program)

        return prepare

    def run(self, chunks: Sequence[Index], lookup: Lookup) -> list[NDArray[Any]]:
        kept = [self.grid.box(chunk) for chunk in chunks]
        # A chunk at the volume's edge is padded to full size so that it batches with the rest.
        is_padded = len(chunks) > 1 or self._group.needs_full_blocks
        boxes = list(map(self.grid.cell, chunks)) if is_padded else list(kept)
        boxes += boxes[-1:] * (self._bucket(len(boxes)) - len(boxes))
        blocks = self._compute(boxes, lookup)
        if boxes == kept[:1] and isinstance(self._steps[-1], Chain) and _is_all_of_its_base(blocks):
            return [blocks[0]]
        return [blocks[i][whole(box.shape).slices].copy() for i, box in enumerate(kept)]

    def call_bytes(self, blocks: int) -> int:
        return self._bucket(blocks) * self.work_bytes

    def _bucket(self, blocks: int) -> int:
        return min((size for size in self._group.buckets if size >= blocks), default=blocks)

    def _compute(self, boxes: Sequence[Box], lookup: Lookup) -> NDArray[Any]:
        """The result for boxes of one shape."""
        device = self._choice.wait() if self._can_use_gpu else CPU
        boxes = [grow(box, self._halo) for box in boxes]
        blocks: Array = self._gather(list(map(self._regrid.source_box, boxes)), lookup)
        with device.session():
            for step in self._steps:
                where = device if step.can_use_gpu else CPU
                boxes = [grow(box, tuple(-halo for halo in step.halo)) for box in boxes]
                blocks = where.take(blocks)
                blocks = step.run(blocks, boxes, where)
                if step is self._steps[-1]:
                    break
                if not isinstance(step, Chain):
                    # The op may still own what it returned, and the next one may write to it.
                    blocks = device_of(blocks).xp.array(blocks, order="C")
                # Each op sees the borders of its own input, as it would on the whole array.
                pad_all(blocks, boxes, self.grid.shape, self._group.padding)
            result: NDArray[Any] = CPU.take(blocks)
        return result

    def _gather(self, boxes: Sequence[Box], lookup: Lookup) -> NDArray[Any]:
        (upstream,) = self.inputs
        blocks = np.empty((len(boxes), *boxes[0].shape), upstream.dtype)
        for i, box in enumerate(boxes):
            gather(blocks[i], box, upstream, lookup)
        pad_all(blocks, boxes, upstream.grid.shape, self._group.padding)
        return blocks


def _is_all_of_its_base(array: NDArray[Any]) -> bool:
    """Whether holding it holds no other memory."""
    return array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
