"""What every device offers, and the batches of blocks that a device is given.

A `Device` compiles kernels. A `Session` is one call's use of it. A call hands its session a
`Gathering`, a batch that is still to be assembled from held pieces, so that a GPU can assemble it
from the pieces that it has already.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkplan._devices.buffers import BufferPool
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import grow_all, intersect, slices_within, whole
from chunkplan._kernels import cache
from chunkplan._kernels.program import Program, Template

_MAX_LAYOUTS_PER_PROGRAM = 64

Array: TypeAlias = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""
Padding: TypeAlias = Literal["edge", "zero"]
_Empty: TypeAlias = Callable[[Shape, np.dtype[Any]], NDArray[Any]]
_T = TypeVar("_T")


class Retry(Exception):
    """A call failed through no fault of its blocks, and something has changed so that it won't."""


@dataclass(slots=True)
class Report:
    """Where a call ran and how long its parts took. It is filled in as the call runs."""

    device: str = "cpu"
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """The time for which the call's own thread had a core."""
    input_seconds: float = 0.0
    output_seconds: float = 0.0
    setup_seconds: float = 0.0
    """The wait for a device or a compile, which is no part of the call's cost."""
    compile_seconds: float = 0.0
    """What its kernels took to build, on whichever thread. Only their first call reports it."""


class Device(ABC):
    """The CPU or one GPU, which all the engines of a process share."""

    name: str
    xp: Any
    """The array module: numpy or cupy."""

    def is_ready(self, program: Program) -> bool:
        """Return whether running a program would compile or load nothing. It never waits."""
        return all(map(cache.ready, self.kernel_keys(program)))

    def claim_compile_seconds(self, program: Program) -> float:
        """Return the time that a program's kernels took to build, to the first caller only."""
        return sum(map(cache.claim_seconds, self.kernel_keys(program)))

    @abstractmethod
    def kernel_keys(self, program: Program) -> Iterable[Hashable]:
        """Return the keys of a program's kernels in the kernel cache."""

    @abstractmethod
    def prepare(self, program: Program) -> None:
        """Compile or load a program's kernels."""

    @abstractmethod
    def shared_calls(self, template: Template) -> str:
        """Describe how a template's shareable helpers are emitted here. It never waits."""

    @abstractmethod
    def run(self, program: Program, blocks: Array) -> Array:
        """Return the result, less the halo, for a batch of blocks that lie inside the volume."""

    def _layout(self, program: Program, shape: Shape, work_out: Callable[[], _T]) -> _T:
        """Return what this device works out once for each shape of a program's batches."""
        known: _T | None = program.launches.get((self, shape))
        if known is None:
            if len(program.launches) >= _MAX_LAYOUTS_PER_PROGRAM:
                program.launches.clear()
            known = program.launches[self, shape] = work_out()
        return known


class Session(ABC):
    """One call's use of a device, on the thread that runs the call."""

    device: Device
    report: Report
    buffers: BufferPool

    @property
    @abstractmethod
    def host(self) -> Session:
        """The same call's session on the CPU, for a step that runs there."""

    def empty(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        """Return an array on the host, from the engine's pool."""
        return self.buffers.empty(shape, dtype)

    @abstractmethod
    def take(self, blocks: Array | Gathering) -> Array:
        """Return the blocks on this device, copied only if they are elsewhere."""

    @abstractmethod
    def read(self, blocks: Array | Gathering) -> Array:
        """Do as `take`, or return a view of a held piece, which must not be written to."""

    @abstractmethod
    def table(self, words: NDArray[Any]) -> Array:
        """Return a kernel's small table on this device."""

    @abstractmethod
    def to_host(self, blocks: Array | Gathering) -> NDArray[Any]: ...

    @abstractmethod
    def run(
        self,
        program: Program,
        blocks: Array | Gathering,
        borders: Borders,
        others: Sequence[Gathering] = (),
    ) -> Array:
        """Return the result for the boxes of `borders`, from blocks that have their margins."""

    @abstractmethod
    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        """Return the first blocks, cropped to `shapes`, as chunks.

        `is_ours` says that no op may still own `blocks`. `stays` says that the next stage will
        want them on this device, and `to_host` that something will want them on the host.
        """

    @abstractmethod
    def pad(self, blocks: Array, borders: Borders) -> None:
        """Overwrite the part of each contiguous block that is outside the volume."""


class Remote(ABC):
    """A chunk that was left on the GPU that computed it."""

    nbytes: int
    host: NDArray[Any] | None
    """Its voxels on the host, or None until something has needed them there."""

    @property
    @abstractmethod
    def is_lost(self) -> bool: ...

    @abstractmethod
    def fetch(self) -> NDArray[Any]:
        """Wait for its voxels on the host. Raises `Retry` if its GPU is lost."""


Chunk: TypeAlias = NDArray[Any] | Remote


def on_host(chunk: Chunk) -> NDArray[Any]:
    return chunk if isinstance(chunk, np.ndarray) else chunk.fetch()


def is_on_gpu(array: Array) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


class Piece(NamedTuple):
    """The held voxels of a box. A GPU knows its copy of them by the identity of `chunk`."""

    box: Box
    chunk: Chunk


Pieces: TypeAlias = Callable[[Box], Sequence[Piece]]
"""Gives disjoint pieces that cover a box inside the volume. They may overhang the box."""


@dataclass(frozen=True)
class Borders:
    """Where a batch's boxes, all of one shape, lie in a volume."""

    boxes: Sequence[Box]
    volume: Shape
    padding: Padding

    def margin(self, shape: Shape) -> Shape:
        """Return what blocks of this shape, centred on the boxes, have on each side of them."""
        return tuple((a - b) // 2 for a, b in zip(shape, self.boxes[0].shape, strict=True))

    def pad(self, blocks: NDArray[Any]) -> None:
        """Overwrite the part of each block that is outside the volume."""
        for i, box in enumerate(grow_all(self.boxes, self.margin(blocks.shape[1:]))):
            if min(box.start) < 0 or any(map(operator.gt, box.stop, self.volume)):
                _pad(blocks[i], box, self.volume, self.padding)


@dataclass(frozen=True)
class Gathering:
    """A batch of blocks, one for each box, that is still to be assembled from pieces."""

    boxes: Sequence[Box]
    volume: Shape
    pieces: Pieces
    padding: Padding
    shape: Shape
    """The shape of the batch. It may leave out an axis on which the boxes have one voxel."""
    dtype: np.dtype[Any]
    needed: Sequence[Box] | None = None
    """The corner of each box that is read, if not all of it is. The rest holds anything."""

    @classmethod
    def of_corners(
        cls,
        needed: Sequence[Box],
        volume: Shape,
        pieces: Pieces,
        padding: Padding,
        dtype: np.dtype[Any],
        spare: Shape,
    ) -> Gathering:
        """Put boxes of any shapes in the corners of blocks that exceed them all by `spare`."""
        largest = map(max, zip(*(box.shape for box in needed), strict=True))
        shape = tuple(map(int.__add__, largest, spare))
        boxes = [Box(box.start, list(map(int.__add__, box.start, shape))) for box in needed]
        return cls(boxes, volume, pieces, padding, (len(boxes), *shape), dtype, needed)

    def reshape(self, shape: Shape) -> Gathering:
        return replace(self, shape=shape)

    def lone_piece(self) -> Piece | None:
        """Return the piece that holds the whole batch, if that is one block and one does."""
        box = self.boxes[0]
        if len(self.boxes) > 1 or intersect(box, whole(self.volume)) != box:
            return None
        if self.needed is not None and self.needed[0] != box:
            return None
        pieces = self.pieces(box)
        return pieces[0] if len(pieces) == 1 else None

    def view(self) -> NDArray[Any] | None:
        """Return the batch as a read-only view with contiguous rows, if one piece holds it."""
        if (piece := self.lone_piece()) is None:
            return None
        view = on_host(piece.chunk)[slices_within(self.boxes[0], piece.box)].reshape(self.shape)
        view.flags.writeable = False
        is_plain = view.dtype == self.dtype and view.flags.aligned
        return view if is_plain and view.strides[-1] == view.itemsize else None

    def on_host(self, empty: _Empty = np.empty) -> NDArray[Any]:
        """Assemble and pad the batch on the host, in an array from `empty`."""
        blocks = empty((len(self.boxes), *self.boxes[0].shape), self.dtype)
        volume = whole(self.volume)
        for block, box, needed in zip(blocks, self.boxes, self.needed or self.boxes, strict=True):
            inside = intersect(needed, volume)
            for held, chunk in self.pieces(inside):
                if held == box:
                    block[...] = on_host(chunk)
                else:
                    part = intersect(held, inside)
                    block[slices_within(part, box)] = on_host(chunk)[slices_within(part, held)]
            if inside != box:
                _pad(block, box, self.volume, self.padding)
        return blocks.reshape(self.shape)


def cut_out(
    blocks: NDArray[Any], shapes: Sequence[Shape], empty: _Empty = np.empty
) -> list[NDArray[Any]]:
    """Copy the corner of each block that is its chunk into an array of its own."""
    chunks = [empty(shape, blocks.dtype) for shape in shapes]
    for chunk, block in zip(chunks, blocks, strict=False):
        chunk[...] = block if chunk.shape == block.shape else block[tuple(map(slice, chunk.shape))]
    return chunks


def _pad(block: NDArray[Any], box: Box, shape: Shape, padding: Padding) -> None:
    for axis, (start, stop, length) in enumerate(zip(box.start, box.stop, shape, strict=True)):
        if start >= 0 and stop <= length:
            continue
        before = (slice(None),) * axis
        first = -start
        last = length - start - 1
        if start < 0:
            edge = block[(*before, slice(first, first + 1))]
            block[(*before, slice(None, first))] = edge if padding == "edge" else 0
        if stop > length:
            edge = block[(*before, slice(last, last + 1))]
            block[(*before, slice(last + 1, None))] = edge if padding == "edge" else 0
