"""The CPU as a device. Its kernels release the GIL, so the engine's workers use every core."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.device import (
    Array,
    Borders,
    Chunk,
    Device,
    Gathering,
    Report,
    Session,
    cut_out,
    is_on_gpu,
)
from chunkplan._grid import Shape
from chunkplan._kernels import cache
from chunkplan._kernels.cpu import shortcuts
from chunkplan._kernels.cpu.build import build, sweep
from chunkplan._kernels.cpu.tiling import LINE_BYTES, MAX_LANES, Tiling, packed_slots
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program, Template

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel


class Cpu(Device):
    """Runs all of a program's passes over a batch in one native call."""

    name = "cpu"
    xp = np

    def kernel_keys(self, program: Program) -> Iterator[Hashable]:
        return ((self, each.template.key) for each in program.passes)

    def prepare(self, program: Program) -> None:
        sweep()
        for each in program.passes:
            self._kernel(each.template)

    def shared_calls(self, template: Template) -> str:
        return "inline, as always on the CPU"

    def work_bytes(self, program: Program, result: Shape) -> int:
        """Return the most that `run` takes for one block, besides its inputs and its result.

        The inputs must have the program's dtypes and adjacent columns, or they are copied too.
        """
        total = Tiling(program, (1, *result)).offsets[-1] + LINE_BYTES
        if result[-1] < MAX_LANES:
            for buffer, dtype in enumerate(program.dtypes[: program.inputs]):
                voxels = math.prod(program.shape_of(buffer, result)) + _slack(program)
                total += voxels * dtype.itemsize
        return total

    def run(
        self,
        program: Program,
        blocks: Array,
        borders: Borders | None = None,
        others: Sequence[Array] = (),
        out: NDArray[Any] | None = None,
    ) -> Array:
        """Run a program on blocks of any size, which may be views. `out` must not overlap them."""
        layout = _program_layout(program)
        if layout.voxels_to_shortcut <= 0:
            layout.voxels_to_shortcut = math.inf
            layout.shortcut = shortcuts.shortcut(program, self._run)
        layout.voxels_to_shortcut -= blocks.size
        return self._run(layout.shortcut or program, blocks, borders, others, out)

    def _run(
        self,
        program: Program,
        blocks: Array,
        borders: Borders | None = None,
        others: Sequence[Array] = (),
        out: NDArray[Any] | None = None,
    ) -> Array:
        inputs = list(map(_readable, (blocks, *others), program.dtypes))
        result = (len(blocks), *program.result_shape(blocks.shape[1:]))
        if not program.passes and out is None:
            return np.ascontiguousarray(inputs[-1])
        out = _target(program, result, out)
        if not program.passes:
            out[...] = inputs[-1]
            return out
        if (fill := program.passes[-1].fill) is not None:
            out[...] = fill
        if 0 in result:
            return out
        launch = self._launch(program, result, inputs, out)
        if launch.overreads:
            inputs = [_with_slack(each, _slack(program)) for each in inputs]
            launch = self._launch(program, result, inputs, out)
        scratch = np.empty(launch.offsets[-1] + LINE_BYTES, np.uint8)
        start = -(-address(scratch) // LINE_BYTES) * LINE_BYTES
        between = [start + offset for offset in launch.offsets[:-1]]
        addresses = np.array([*map(address, inputs), *between, address(out)], np.int64)
        table = _table(borders) if borders is not None and program.padded else None
        # The kernel keeps its place in the plan, and other threads may be following the same one.
        plan = launch.plan.copy()
        sweep().run(address(plan), address(addresses), 0 if table is None else address(table), 0)
        return out

    def _launch(
        self, program: Program, result: Shape, inputs: Sequence[NDArray[Any]], out: NDArray[Any]
    ) -> _BatchLayout:
        strides = [each.strides for each in inputs]
        target = (out.strides[0], *[0] * (len(result) - 1)) if program.bins else out.strides

        def work_out() -> _BatchLayout:
            kernels = [self._kernel(each.template) for each in program.passes]
            entries = [kernel.address for kernel in kernels]
            slots = _program_layout(program).slots
            tiling = Tiling(program, result)
            plan, overreads = tiling.plan(strides, target, entries, list(map(address, slots)))
            return _BatchLayout(plan, tiling.offsets, overreads, slots, kernels)

        return self._layout(program, sum(strides, (*result, *target)), work_out)

    def _kernel(self, template: Template) -> Kernel:
        return cache.kernel_for((self, template.key), lambda: build(template))


CPU = Cpu()


class HostSession(Session):
    """One call on the CPU."""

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


class _BatchLayout(NamedTuple):
    """What is worked out once for a batch's shape and its arrays' strides."""

    plan: NDArray[np.int64]
    offsets: Sequence[int]
    """Where each buffer starts in scratch memory, and where the last one ends."""
    overreads: bool
    slots: Sequence[NDArray[np.int64]]
    kernels: Sequence[Kernel]
    """These and the slots are kept alive here, since the plan holds their addresses."""


@dataclass
class _ProgramLayout:
    """What is worked out once for a program."""

    slots: Sequence[NDArray[np.int64]]
    voxels_to_shortcut: float
    """The voxels to run before a shortcut is sought. It is infinite if none will be."""
    shortcut: Program | None = None


def address(array: Array) -> int:
    return int(array.ctypes.data)


def _program_layout(program: Program) -> _ProgramLayout:
    layout: _ProgramLayout | None = program.launches.get(CPU)
    if layout is None:
        wait = shortcuts.MIN_VOXELS if shortcuts.is_pointwise(program) else math.inf
        layout = program.launches[CPU] = _ProgramLayout(
            list(map(packed_slots, program.passes)), wait
        )
    return layout


def _has_adjacent_columns(array: NDArray[Any]) -> bool:
    return array.strides[-1] == array.itemsize or array.shape[-1] == 1 or not array.size


def _readable(given: Array, dtype: DType) -> NDArray[Any]:
    array = np.asarray(given)
    if array.dtype == dtype and _has_adjacent_columns(array):
        return array
    return np.ascontiguousarray(array, dtype)


def _target(program: Program, result: Shape, out: NDArray[Any] | None) -> NDArray[Any]:
    shape = (result[0], program.bins) if program.bins else result
    dtype = program.dtypes[-1]
    if out is None:
        return np.empty(shape, dtype)
    if (out.shape, out.dtype) != (shape, dtype):
        raise ValueError(f"the result is {dtype} {shape}, but out is {out.dtype} {out.shape}")
    if not (out.flags.writeable and _has_adjacent_columns(out)):
        raise ValueError("out must be writable, with adjacent columns")
    return out


def _table(borders: Borders) -> NDArray[np.int64]:
    words = [borders.padding == "zero", 1, *borders.volume]
    for box in borders.boxes:
        words += [0, *box.start]
    return np.array(words, np.int64)


def _slack(program: Program) -> int:
    """Return how many voxels a vector that is longer than its row may read past that row."""
    return MAX_LANES * program.factors[-1]


def _with_slack(array: NDArray[Any], slack: int) -> NDArray[Any]:
    copy = np.empty(array.size + slack, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return copy


def _is_all_of_its_base(array: NDArray[Any]) -> bool:
    """Return whether holding an array holds no other memory."""
    return array.base is None or getattr(array.base, "nbytes", None) == array.nbytes
