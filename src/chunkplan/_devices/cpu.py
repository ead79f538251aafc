"""The CPU. Its kernels release the GIL, so the engine's workers use every core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from chunkplan._devices.blocks import Array, Borders
from chunkplan._devices.device import Buffer, Device
from chunkplan._devices.pages import empty_to_keep
from chunkplan._kernels import cache
from chunkplan._kernels.cpu.build import build, hand_written
from chunkplan._kernels.cpu.render import MOST_LANES, lanes_for, numba_source
from chunkplan._kernels.layout import COLUMNS, PLANES, Sweep, lay_out
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel

_Launch: TypeAlias = Callable[[list[Array]], None]
"""Runs a sweep, given all of a program's buffers."""


class Cpu(Device):
    name = "cpu"
    xp = np

    def prepare(self, program: Program) -> None:
        hand_written("sweep")
        for each in program.passes:
            self._kernel(each.template)

    def shared_calls(self, template: Template) -> str:
        return "inline, as always on the CPU"

    def run(
        self,
        program: Program,
        blocks: Array,
        borders: Borders | None = None,
        others: Sequence[Array] = (),
    ) -> Array:
        def launches() -> list[tuple[Sweep, _Launch]]:
            sweeps = lay_out(program, blocks.shape, interleaves=True)
            return [(sweep, self._launch_for(program, sweep)) for sweep in sweeps]

        buffers: list[Array] = list(map(np.ascontiguousarray, (blocks, *others), program.dtypes))
        for sweep, launch in self._laid_out(program, blocks.shape, launches):
            for number, shape in zip(sweep.numbers, sweep.shapes, strict=True):
                dtype, fill = program.dtypes[len(buffers)], program.passes[number].fill
                if fill is None and number == len(program.passes) - 1:
                    buffers.append(empty_to_keep(shape, dtype))
                else:
                    buffers.append(Buffer(shape, dtype, fill).allocate(np))
            launch(buffers)
            for buffer in range(1, len(buffers)):
                is_new = buffer - program.inputs in sweep.numbers
                if borders is not None and is_new and buffer in program.padded:
                    borders.pad(buffers[buffer])
                if program.last_readers.get(buffer, -1) in sweep.numbers:
                    buffers[buffer] = None
        return buffers[-1]

    def _launch_for(self, program: Program, sweep: Sweep) -> _Launch:
        passes = [program.passes[number] for number in sweep.numbers]
        pairs = zip(passes, sweep.frames, strict=True)
        turns = np.array([(self._kernel(p.template).address, address(f)) for p, f in pairs])
        run, planes = hand_written("sweep").run, int(sweep.frames[0][PLANES])
        # A vector that is longer than its row reads past it, and so maybe past the buffer.
        overread = {
            buffer
            for each, frame in zip(passes, sweep.frames, strict=True)
            for buffer in each.buffers
            if frame[COLUMNS] < lanes_for(each.template)
        }
        slack = MOST_LANES * program.factors[-1]

        def launch(buffers: list[Array]) -> None:
            for buffer in overread:
                buffers[buffer] = _with_slack(buffers[buffer], slack)
            addresses = np.array([0 if each is None else address(each) for each in buffers])
            run(address(turns), address(addresses), len(turns), planes)

        return launch

    def _kernel(self, template: Template) -> Kernel:
        return cache.kernel_for(self._key(template), lambda: build(numba_source(template)))


CPU = Cpu()


def address(array: Array) -> int:
    return int(array.ctypes.data)


def _with_slack(array: Array, slack: int) -> Array:
    copy = np.empty(array.size + slack, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return copy
