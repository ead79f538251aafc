"""The CPU. Its kernels release the GIL, so the engine's workers use every core."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from chunkplan._devices.device import Array, Device, Launch
from chunkplan._kernels import cache
from chunkplan._kernels.cpu.build import build, hand_written
from chunkplan._kernels.cpu.render import MOST_LANES, lanes_for, numba_source
from chunkplan._kernels.layout import COLUMNS, PLANES, Sweep
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel


class Cpu(Device):
    name = "cpu"
    xp = np
    _interleaves = True

    def session(self) -> AbstractContextManager[object]:
        return nullcontext()

    def take(self, array: Array) -> Array:
        return array.get() if is_on_gpu(array) else np.asarray(array)

    def is_ready(self, program: Program) -> bool:
        return all(cache.ready(each.template.key) for each in program.passes)

    def prepare(self, program: Program) -> None:
        hand_written("sweep")
        for each in program.passes:
            _kernel(each.template)

    def shared_calls(self, template: Template) -> str:
        return "inline, as always on the CPU"

    def _launch_for(self, program: Program, sweep: Sweep) -> Launch:
        passes = [program.passes[number] for number in sweep.numbers]
        pairs = zip(passes, sweep.frames, strict=True)
        turns = np.array([(_kernel(p.template).address, address(frame)) for p, frame in pairs])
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


def _kernel(template: Template) -> Kernel:
    return cache.kernel_for(template.key, lambda: build(numba_source(template)))


def address(array: Array) -> int:
    return int(array.ctypes.data)


def _with_slack(array: Array, slack: int) -> Array:
    copy = np.empty(array.size + slack, array.dtype)[: array.size].reshape(array.shape)
    copy[...] = array
    return copy


def is_on_gpu(array: Array) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


CPU = Cpu()
