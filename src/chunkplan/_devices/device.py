"""What every device does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from chunkplan._grid import Shape
from chunkplan._kernels.layout import Sweep, lay_out
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template

Array: TypeAlias = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""
Launch: TypeAlias = Callable[[list[Array]], None]
"""Runs a sweep, given all of a program's buffers."""

_MOST_SHAPES_KEPT = 64


class Device(ABC):
    name: str
    xp: Any
    """The array module: numpy or cupy."""
    _interleaves: bool

    @abstractmethod
    def session(self) -> AbstractContextManager[object]:
        """Entered around each call, on the thread that runs it."""

    @abstractmethod
    def take(self, array: Array) -> Array:
        """The array on this device, copied only if it is elsewhere."""

    @abstractmethod
    def is_ready(self, program: Program) -> bool:
        """Whether running it would compile or load nothing. It never waits."""

    @abstractmethod
    def prepare(self, program: Program) -> None:
        """Compile or load its kernels."""

    @abstractmethod
    def shared_calls(self, template: Template) -> str:
        """How a template's shareable helpers are emitted here. It never waits."""

    @abstractmethod
    def _launch_for(self, program: Program, sweep: Sweep) -> Launch: ...

    def run(
        self, program: Program, blocks: Array, pad: Callable[[Array, Shape], None] | None = None
    ) -> Array:
        """The result for a batch of blocks, less the halo.

        `pad` is given each buffer whose borders matter, and its margin.
        """
        buffers = [self.xp.ascontiguousarray(blocks, program.dtypes[0])]
        for sweep, launch in self._launches(program, blocks.shape):
            for number, shape in zip(sweep.numbers, sweep.shapes, strict=True):
                buffers.append(self._target(program, number, shape))
            launch(buffers)
            for buffer in range(1, len(buffers)):
                if pad is not None and buffer - 1 in sweep.numbers and buffer in program.padded:
                    pad(buffers[buffer], program.margins[buffer])
                if program.last_readers.get(buffer, -1) in sweep.numbers:
                    buffers[buffer] = None
        return buffers[-1]

    def _target(self, program: Program, number: int, shape: Shape) -> Array:
        root = program.passes[number].template.root
        if root.op != "accumulate":
            return self.xp.empty(shape, root.dtype)
        return self.xp.full(shape, 0 if root.detail == "add" else np.iinfo(np.int64).min, np.int64)

    def _launches(self, program: Program, given: Shape) -> list[tuple[Sweep, Launch]]:
        launches: list[tuple[Sweep, Launch]] | None = program.launches.get((self, given))
        if launches is None:
            sweeps = lay_out(program, given, interleaves=self._interleaves)
            launches = [(sweep, self._launch_for(program, sweep)) for sweep in sweeps]
            if len(program.launches) >= _MOST_SHAPES_KEPT:
                program.launches.clear()
            program.launches[self, given] = launches
        return launches
