"""One call on the CPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Borders, Chunk, Gathering, cut_out, is_on_gpu
from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cpu import CPU
from chunkplan._devices.device import Report, Session
from chunkplan._grid import Shape
from chunkplan._kernels.program import Program


class HostSession(Session):
    device = CPU

    def __init__(self, report: Report, buffers: BufferPool | None = None) -> None:
        self.report = report
        self.buffers = buffers or BufferPool(0)

    @property
    def host(self) -> HostSession:
        return self

    def take(self, blocks: Array | Gathering) -> Array:
        return self.to_host(blocks)

    def read(self, blocks: Array | Gathering) -> Array:
        if isinstance(blocks, Gathering) and (view := blocks.view()) is not None:
            return view
        return self.to_host(blocks)

    def table(self, words: NDArray[Any]) -> Array:
        return words

    def to_host(self, blocks: Array | Gathering) -> NDArray[Any]:
        if not isinstance(blocks, Gathering):
            return np.asarray(blocks.get() if is_on_gpu(blocks) else blocks)
        start = time.perf_counter()
        gathered = blocks.on_host(self.buffers.empty)
        self.report.input_seconds += time.perf_counter() - start
        return gathered

    def run(
        self,
        program: Program,
        blocks: Array | Gathering,
        borders: Borders,
        others: Sequence[Gathering] = (),
    ) -> Array:
        blocks = self.read(blocks)
        shape = (len(blocks), *program.result_shape(blocks.shape[1:]))
        out = None if program.bins else self.empty(shape, program.dtypes[-1])
        return CPU.run(program, blocks, borders, list(map(self.read, others)), out)

    def pad(self, blocks: Array, borders: Borders) -> None:
        borders.pad(blocks)

    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        if is_ours and blocks.shape == (1, *shapes[0]) and _is_all_of_its_base(blocks):
            return [blocks[0]]
        start = time.perf_counter()
        chunks = cut_out(blocks, shapes, self.buffers.empty)
        self.report.output_seconds += time.perf_counter() - start
        return chunks


def _is_all_of_its_base(array: NDArray[Any]) -> bool:
    """Whether holding it holds no other memory."""
    return array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
