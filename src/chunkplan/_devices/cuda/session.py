"""One call on a GPU: uploads, launches and a download, all on one stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Borders, Chunk, Gathering, Piece, is_on_gpu, on_host
from chunkplan._devices.buffers import is_pinned
from chunkplan._devices.cuda.device import gpus_have
from chunkplan._devices.cuda.script import Script
from chunkplan._devices.cuda.stream import ALIGNMENT, Stream, aligned
from chunkplan._devices.cuda.tables import GatherTable, Place
from chunkplan._devices.cuda.tier import Bus, Copy, ResultSlab, Slab, Tier
from chunkplan._devices.device import Buffer, Session
from chunkplan._devices.host import HostSession
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import slices_within
from chunkplan._kernels.cuda_blocks import GATHER
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program

_Writer: TypeAlias = Callable[[Script], None]

# A piece goes up whole, for later calls too, unless it is this large and a call reads under this
# share of it, as it does of a neighbour for its halo.
_LARGE_PIECE_BYTES = 2**20
_THIN_SHARE = 8


class Limits(NamedTuple):
    tier_bytes: int
    call_bytes: int
    """For a call's blocks, if its size is ours to choose, and as much again for its upload."""


class CudaSession(Session):
    def __init__(self, bus: Bus, stream: Stream, tier: Tier, limits: Limits) -> None:
        self.device = self._cuda = bus.cuda
        self.report = stream.report
        self.buffers = bus.buffers
        self._xp = bus.cuda.xp
        self._bus = bus
        self._stream = stream
        self._tier = tier
        self._limits = limits
        self.new_slabs: list[Slab] = []
        """For the tier, once the stream has finished them."""
        self._new_copies: dict[int, tuple[Chunk, Copy]] = {}
        """What those hold, by the chunk's id."""
        self._in_use: list[object] = []
        """What kernels read by address. No pool would wait for them before reusing it."""

    @property
    def host(self) -> HostSession:
        return HostSession(self.report, self.buffers)

    def take(self, blocks: Array | Gathering) -> Array:
        if isinstance(blocks, Gathering):
            return self._play(blocks, blocks.dtype, lambda script: None)
        if not _can_upload(blocks):
            return self._xp.asarray(blocks)
        uploaded = self._uploaded(blocks)
        if is_pinned(blocks):
            # It was not staged, and an op that returned it may write to it again.
            self._stream.wait()
        self._bus.count(up=blocks.nbytes)
        return uploaded

    def read(self, blocks: Array | Gathering) -> Array:
        if isinstance(blocks, Gathering) and (shared := self._shared(blocks)) is not None:
            return shared
        return self.take(blocks)

    def table(self, words: NDArray[Any]) -> Array:
        return self._uploaded(words)

    def to_host(self, blocks: Array | Gathering) -> NDArray[Any]:
        if not is_on_gpu(blocks):
            return self.host.to_host(blocks)
        batch = self._xp.ascontiguousarray(blocks)
        return self._bus.download(self._stream, batch[None], [batch.shape])[0]

    def run(
        self,
        program: Program,
        blocks: Array | Gathering,
        borders: Borders,
        others: Sequence[Gathering] = (),
    ) -> Array:
        dtype, *dtypes = program.dtypes
        arrays = list(map(self._xp.ascontiguousarray, map(self.read, others), dtypes))

        def write(script: Script) -> None:
            for array in arrays:
                script.bind(array)
            self._cuda.add_passes(script, program, borders)

        # With no pass, the result would be the tier's own copy.
        if isinstance(blocks, Gathering) and program.passes:
            blocks = blocks if (shared := self._shared(blocks)) is None else shared
        if not isinstance(blocks, Gathering) or blocks.dtype.itemsize != dtype.itemsize:
            # Voxels cross the bus as they are stored, and are widened here.
            blocks = self._xp.ascontiguousarray(self.take(blocks), dtype)
        return self._play(blocks, dtype, write)

    def pad(self, blocks: Array, borders: Borders) -> None:
        self._play(blocks, blocks.dtype, lambda script: self._cuda.add_padding(script, borders))

    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        blocks = self._xp.ascontiguousarray(blocks)
        if not stays or blocks.nbytes > self._limits.tier_bytes:
            return self._bus.download(self._stream, blocks, shapes)
        blocks = blocks if is_ours else blocks.copy()
        chunks: Sequence[Chunk]
        if to_host:
            slab = Slab(blocks)
            chunks = self._bus.download(self._stream, blocks, shapes)
        else:
            slab = ResultSlab(blocks, shapes, self._bus)
            chunks = slab.make_chunks()
        self._note(slab, chunks, slab.note_blocks(chunks))
        return chunks

    def _play(self, blocks: Array | Gathering, dtype: DType, write: _Writer) -> Array:
        """Run what `write` adds to the blocks' script, after gathering them if need be."""
        script = Script(Buffer(blocks.shape, dtype))
        given = {}
        if isinstance(blocks, Gathering):
            start = time.perf_counter()
            copies = GatherTable(blocks)
            self.report.input_seconds += time.perf_counter() - start
            words, geometry = copies.launch(self.places(copies.pieces, copies.read_boxes, dtype))
            script.add(self._cuda.hand_written(GATHER), geometry, words, (0,))
        else:
            given[0] = blocks
        write(script)
        table = self.table(script.all_words()) if script.size else None
        return script.play(self._xp, table, given)

    def _shared(self, gathering: Gathering) -> Array:
        """The tier's own copy, not to be written to, if one piece is exactly the batch."""
        piece = gathering.lone_piece()
        if piece is None or piece.box != gathering.boxes[0]:
            return None
        (copy,) = self._find([piece])
        if copy is None:
            (copy,) = self._upload_whole([piece])
        if copy.shape != piece.box.shape or copy.address % ALIGNMENT:
            return None
        return copy.as_array(gathering.dtype).reshape(gathering.shape)

    def places(
        self, pieces: Sequence[Piece], read_boxes: Callable[[], Sequence[Box]], dtype: DType
    ) -> list[Place]:
        """Where this call's kernels find each piece, of which they read only `read_boxes`."""
        copies = dict(enumerate(self._find(pieces)))
        missing = [number for number, copy in copies.items() if copy is None]
        sizes = {number: pieces[number].chunk.nbytes for number in missing}
        room = min(self._limits)
        places: dict[int, Place] = {}
        if sum(sizes.values()) > room or max(sizes.values(), default=0) >= _LARGE_PIECE_BYTES:
            boxes = read_boxes()
            missing = [
                number
                for number, size in sizes.items()
                if size < _LARGE_PIECE_BYTES
                or boxes[number].size * dtype.itemsize * _THIN_SHARE >= size
            ]
            if sum(sizes[number] for number in missing) > room:
                missing = []
            in_part = sorted(sizes.keys() - missing)
            parts = self._parts([(pieces[number], boxes[number]) for number in in_part])
            places.update(zip(in_part, parts, strict=True))
        uploaded = self._upload_whole([pieces[number] for number in missing])
        copies.update(zip(missing, uploaded, strict=True))
        return [
            places[number] if copy is None else Place(copy.address, box.start, copy.shape)
            for (number, copy), (box, _) in zip(copies.items(), pieces, strict=True)
        ]

    def _find(self, pieces: Sequence[Piece]) -> list[Copy | None]:
        chunks = [piece.chunk for piece in pieces]
        copies = self._tier.find(chunks)
        self._in_use.append(copies)
        new = self._new_copies
        return [
            new[id(chunk)][1] if id(chunk) in new else copy
            for chunk, copy in zip(chunks, copies, strict=True)
        ]

    def _upload_whole(self, pieces: Sequence[Piece]) -> list[Copy]:
        """A pinned piece gets a slab of its own. The rest are packed into one."""
        arrays = [on_host(piece.chunk) for piece in pieces]
        are_pinned = list(map(is_pinned, arrays))
        groups = [[number] for number, pinned in enumerate(are_pinned) if pinned]
        if not all(are_pinned):
            groups.append([number for number, pinned in enumerate(are_pinned) if not pinned])
        copies: dict[int, Copy] = {}
        for group in groups:
            memory, offsets = self._upload_together([arrays[number] for number in group])
            slab = Slab(memory)
            for number, offset in zip(group, offsets, strict=True):
                copies[number] = slab.note(pieces[number].chunk, offset, pieces[number].box.shape)
            self._note(slab, [pieces[i].chunk for i in group], [copies[i] for i in group])
        return [copies[number] for number in range(len(pieces))]

    def _parts(self, wanted: Sequence[tuple[Piece, Box]]) -> list[Place]:
        """Only these boxes of the pieces cross the bus, and the tier does not keep them."""
        places: dict[int, Place] = {}
        packed: dict[int, NDArray[Any]] = {}
        for number, (piece, box) in enumerate(wanted):
            array = on_host(piece.chunk)
            if is_pinned(array):
                # With unified addressing a kernel reads pinned memory at its address on the host.
                places[number] = Place(array.ctypes.data, piece.box.start, piece.box.shape)
                self._in_use.append(array)
                self._bus.count(up=box.size * array.itemsize)
            else:
                packed[number] = array[slices_within(box, piece.box)]
        if packed:
            memory, offsets = self._upload_together(list(packed.values()))
            self._in_use.append(memory)
            for number, offset in zip(packed, offsets, strict=True):
                box = wanted[number][1]
                places[number] = Place(memory.data.ptr + offset, box.start, box.shape)
        return [places[number] for number in range(len(wanted))]

    def _upload_together(self, arrays: Sequence[NDArray[Any]]) -> tuple[Array, list[int]]:
        """One allocation, and the offset in it of each array."""
        *offsets, size = accumulate((aligned(each.nbytes) for each in arrays), initial=0)
        memory = self._xp.empty(size, np.uint8)
        self._stream.upload(memory, list(zip(offsets, arrays, strict=True)))
        self._bus.count(up=sum(each.nbytes for each in arrays))
        return memory, offsets

    def _uploaded(self, array: NDArray[Any]) -> Array:
        target = self._xp.empty(array.shape, array.dtype)
        self._stream.upload(target, [(0, array)])
        return target

    def _note(self, slab: Slab, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        self.new_slabs.append(slab)
        self._new_copies.update(zip(map(id, chunks), zip(chunks, copies, strict=True), strict=True))


def _can_upload(array: object) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    return array.size > 0 and array.dtype.isnative and gpus_have(array.dtype)
