"""The launches that turn a batch into its result, as a value."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from chunkplan._devices.blocks import Array
from chunkplan._devices.cuda.tables import Words
from chunkplan._devices.device import Buffer
from chunkplan._grid import Shape
from chunkplan._kernels.cuda.arguments import launch_geometry as launch_geometry
from chunkplan._kernels.cuda.groups import WARP


class Kernel(Protocol):
    def launch(self, grid: Shape, block: Shape, words: Array, *buffers: Array) -> None: ...


class _Launch(NamedTuple):
    kernel: Kernel
    grid: Shape
    block: Shape
    words: range
    buffers: tuple[int, ...]


class Script:
    """Its words are the tables of all of its launches, which go to the device in one upload."""

    def __init__(self, given: Buffer) -> None:
        self.buffers = [given]
        """The last is the result."""
        self.bound: dict[int, Array] = {}
        """The buffers that exist already."""
        self.launches: list[_Launch] = []
        self._words: list[Words] = []
        self.size = 0
        """How many words it has."""

    def bind(self, array: Array) -> None:
        self.bound[len(self.buffers)] = array
        self.buffers.append(Buffer(array.shape, array.dtype))

    def add_by_rows(self, kernel: Kernel, table: Words, shape: Shape, buffer: int) -> None:
        """One warp takes a whole row, since finding the row is most of the work."""
        geometry = launch_geometry(shape[0], math.prod(shape[1:-1]), min(shape[-1], WARP))
        self.add(kernel, geometry, table, (buffer,))

    def all_words(self) -> Words:
        return np.concatenate([np.zeros(0, np.int64), *self._words])

    def play(self, xp: Any, words: Array, given: dict[int, Array]) -> Array:
        """Launch it on the current stream. Buffers that are not given live only while needed."""
        arrays = self.bound | given
        if not self.size:
            words = xp.empty(0, np.int64)
        last_uses = {buffer: launch for launch in self.launches for buffer in launch.buffers}
        for launch in self.launches:
            for number in launch.buffers:
                if number not in arrays:
                    arrays[number] = self.buffers[number].allocate(xp)
            own = words[launch.words.start : launch.words.stop]
            launch.kernel.launch(launch.grid, launch.block, own, *map(arrays.get, launch.buffers))
            for number in launch.buffers:
                if last_uses[number] is launch and number + 1 < len(self.buffers):
                    arrays.pop(number, None)
        return arrays[len(self.buffers) - 1]

    def add(
        self, kernel: Kernel, geometry: tuple[Shape, Shape], words: Words, buffers: tuple[int, ...]
    ) -> None:
        place = range(self.size, self.size + len(words))
        self.launches.append(_Launch(kernel, *geometry, place, buffers))
        self._words.append(words)
        self.size = place.stop
