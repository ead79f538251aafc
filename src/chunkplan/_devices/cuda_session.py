"""A GPU as one engine has it: the chunks kept there, and the calls that run there."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.buffers import BufferPool, is_pinned
from chunkplan._devices.cpu import HostSession
from chunkplan._devices.cuda_device import (
    ALIGNMENT,
    Cuda,
    GatherTable,
    Place,
    Script,
    Stream,
    aligned,
    gpus_have,
)
from chunkplan._devices.device import (
    Array,
    Borders,
    Buffer,
    Chunk,
    Gathering,
    Piece,
    Remote,
    Report,
    Retry,
    Session,
    is_on_gpu,
    on_host,
)
from chunkplan._errors import DeviceError
from chunkplan._grid import Box, Shape
from chunkplan._grid.box import slices_within
from chunkplan._kernels.cuda.blocks import GATHER
from chunkplan._kernels.ir import UINT8, DType, Node, apply
from chunkplan._kernels.program import Image, Program, combined

# --- The cache's tier on a GPU: copies of held chunks, and chunks that have never left it.


class Bus:
    """One engine's way to a GPU: its pinned buffers, and the voxels that have crossed."""

    def __init__(self, cuda: Cuda, buffers: BufferPool, max_staging_bytes: int) -> None:
        self.cuda = cuda
        self.buffers = buffers
        self.max_staging_bytes = max_staging_bytes
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self._lock = threading.Lock()

    def stream(self, report: Report) -> AbstractContextManager[Stream]:
        return self.cuda.stream(self.buffers, self.max_staging_bytes, report)

    def count(self, *, up: int = 0, down: int = 0) -> None:
        with self._lock:
            self.uploaded_bytes += up
            self.downloaded_bytes += down

    def download(
        self, stream: Stream, blocks: Array, shapes: Sequence[Shape]
    ) -> list[NDArray[Any]]:
        chunks = stream.download(blocks, shapes)
        self.count(down=sum(chunk.nbytes for chunk in chunks))
        return chunks


class Slab:
    """One allocation, with a large piece, several small ones or a result. It is evicted whole."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.contents: list[tuple[weakref.ref[Chunk], int, Shape]] = []
        """Each chunk, its offset in bytes, and the shape of the array whose corner it is."""

    def note(self, chunk: Chunk, offset: int, shape: Shape) -> Copy:
        self.contents.append((weakref.ref(chunk), offset, shape))
        return Copy(self, offset, shape)

    def note_blocks(self, chunks: Sequence[Chunk]) -> list[Copy]:
        """For a slab that is a batch, with a chunk in the corner of each of its first blocks."""
        block_bytes = self.memory.nbytes // self.memory.shape[0]
        shape = self.memory.shape[1:]
        return [self.note(chunk, i * block_bytes, shape) for i, chunk in enumerate(chunks)]

    def spill(self) -> None:
        """Make sure that its chunks can do without it."""


class Copy(NamedTuple):
    """Where a chunk is on the device."""

    slab: Slab
    offset: int
    shape: Shape

    @property
    def address(self) -> int:
        return int(self.slab.memory.data.ptr) + self.offset

    def as_array(self, dtype: np.dtype[Any]) -> Array:
        stop = self.offset + math.prod(self.shape) * dtype.itemsize
        return self.slab.memory.reshape(-1).view(np.uint8)[self.offset : stop].view(dtype)


class ResultSlab(Slab):
    """Results that were not downloaded. The first that is needed on the host brings the rest."""

    def __init__(self, memory: Array, shapes: Sequence[Shape], bus: Bus) -> None:
        super().__init__(memory)
        self.bus = bus
        self._shapes = shapes
        self._lock = threading.Lock()

    def make_chunks(self) -> list[Chunk]:
        size = self.memory.dtype.itemsize
        return [_OnGpu(self, size * math.prod(each)) for each in self._shapes]

    def spill(self) -> None:
        cuda = self.bus.cuda
        with self._lock:
            chunks = [ref() for ref, _, _ in self.contents]
            if not any(isinstance(each, _OnGpu) and each.host is None for each in chunks):
                return
            if cuda.loss is not None:
                raise Retry
            try:
                with self.bus.stream(Report()) as stream:
                    arrays = self.bus.download(stream, self.memory, self._shapes)
            except Exception as error:
                if cuda.is_lost_after(error):
                    raise Retry from None
                raise
            for chunk, array in zip(chunks, arrays, strict=True):
                if isinstance(chunk, _OnGpu):
                    array.flags.writeable = False
                    chunk.host = array
                    chunk.slab = None


class _OnGpu(Remote):
    def __init__(self, slab: ResultSlab, nbytes: int) -> None:
        self.slab: ResultSlab | None = slab
        """None once it is on the host."""
        self.host = None
        self.nbytes = nbytes

    @property
    def is_lost(self) -> bool:
        slab = self.slab
        return slab is not None and slab.bus.cuda.loss is not None

    def fetch(self) -> NDArray[Any]:
        if (slab := self.slab) is not None:
            slab.spill()
        assert self.host is not None
        return self.host


class Tier:
    """Keeps the most recently used slabs. A slab enters only once its stream has finished it.

    A chunk is known by its identity, so a copy cannot outlast the chunk and go stale.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._slabs: OrderedDict[Slab, set[int]] = OrderedDict()
        """With the ids of the chunks that are found in each. None of these sets is empty."""
        self._copies: dict[int, tuple[weakref.ref[Chunk], Copy]] = {}
        self._died: deque[int] = deque()
        """Ids, noted without the lock, since a chunk can die inside a garbage collection."""
        self._lock = threading.Lock()

    def find(self, chunks: Sequence[Chunk]) -> list[Copy | None]:
        with self._lock:
            copies = list(map(self._copy_of, chunks))
            for slab in {copy.slab for copy in copies if copy is not None}:
                self._slabs.move_to_end(slab)
        return copies

    def add(self, slab: Slab) -> None:
        note_death = self._died.append
        with self._lock:
            keys = set()
            for ref, offset, shape in slab.contents:
                # Calls that start together may each upload the same chunks.
                if (chunk := ref()) is None or self._copy_of(chunk) is not None:
                    continue
                key = id(chunk)
                self._forget_if_dead(key)
                watcher = weakref.ref(chunk, lambda _, key=key: note_death(key))  # type: ignore[misc]
                self._copies[key] = (watcher, Copy(slab, offset, shape))
                keys.add(key)
            if keys:
                self._slabs[slab] = keys
                self.held_bytes += slab.memory.nbytes

    def drop_dead(self) -> None:
        """Free the slabs whose chunks have all died."""
        with self._lock:
            while self._died:
                self._forget_if_dead(self._died.popleft())

    def evict_down_to(self, held_bytes: int, *, spills: bool = True) -> None:
        self.drop_dead()
        while True:
            with self._lock:
                if self.held_bytes <= held_bytes:
                    return
                slab, keys = self._slabs.popitem(last=False)
                self.held_bytes -= slab.memory.nbytes
                for key in keys:
                    del self._copies[key]
            if spills:
                slab.spill()

    def _copy_of(self, chunk: Chunk) -> Copy | None:
        known = self._copies.get(id(chunk))
        return known[1] if known is not None and known[0]() is chunk else None

    def _forget_if_dead(self, key: int) -> None:
        if key not in self._copies or self._copies[key][0]() is not None:
            return
        slab = self._copies.pop(key)[1].slab
        self._slabs[slab].remove(key)
        if not self._slabs[slab]:
            del self._slabs[slab]
            self.held_bytes -= slab.memory.nbytes


# --- One call on a GPU: uploads, launches and a download, all on one stream.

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


# --- A GPU as one engine has it: its share of the memory, and the calls that it runs there.

_T = TypeVar("_T")

STREAMS = 3
"""Calls at once: one can upload and one download while the third computes."""

# Of the memory that is free at the start. The rest is left to the window and to users' ops.
_TIER_SHARE = 3
_CALL_SHARE = 12
_POOL_SHARE = 3
# Of the engine's budget, for each stream.
_STAGING_SHARE = 16


class Gpu:
    def __init__(self, cuda: Cuda, buffers: BufferPool, budget_bytes: int) -> None:
        self.cuda = cuda
        self._budget_bytes = budget_bytes
        self.bus = Bus(cuda, buffers, budget_bytes // _STAGING_SHARE)
        self.tier = Tier()
        self._free_bytes = self._usable_bytes = cuda.free_bytes()
        self._is_closed = False

    @property
    def held_bytes(self) -> int:
        return self.tier.held_bytes

    @property
    def call_bytes(self) -> int:
        """What a call should keep to, if its size is ours to choose."""
        return self._usable_bytes // _CALL_SHARE

    def probe(self) -> None:
        """Run real kernels, since a device can be present while compiling fails."""
        source = Image(UINT8)
        voxels = np.arange(1, 4, dtype=np.uint8)
        program = Program(source, combined(_square, source), (1,))
        boxes = [Box((-1,), (4,))]
        pieces = [Piece(Box((0,), (3,)), voxels)]
        gathering = Gathering(boxes, (3,), lambda _: pieces, "zero", (1, 5), UINT8)

        def squares(session: Session) -> object:
            blocks = session.run(program, gathering, borders := Borders(boxes, (3,), "edge"))
            session.pad(blocks, borders)
            return session.to_host(blocks).tolist()

        if self.run(squares, Report()) != [[1, 1, 4, 9, 9]]:
            raise DeviceError("a test kernel gave a wrong result")
        self.bus = Bus(self.cuda, self.bus.buffers, self.bus.max_staging_bytes)
        self.tier = Tier()

    def run(self, work: Callable[[Session], _T], report: Report) -> _T:
        with self.bus.stream(report) as stream:
            pool = self.cuda.xp.get_default_memory_pool()
            self._usable_bytes = min(self._free_bytes, pool.get_limit() or self._free_bytes)
            # Neither the window nor another library can take memory that lies idle in the pool.
            if pool.free_bytes() > self._free_bytes // _POOL_SHARE:
                pool.free_all_blocks()
            tier_bytes = min(self._budget_bytes, self._usable_bytes // _TIER_SHARE)
            limits = Limits(tier_bytes, self.call_bytes)
            session = CudaSession(self.bus, stream, self.tier, limits)
            result = work(session)
        while session.new_slabs:
            self.tier.add(session.new_slabs.pop(0))
        del session
        if self._is_closed:
            self.close()
        self.tier.evict_down_to(tier_bytes)
        self.bus.buffers.expire()
        return result

    def set_budget(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.bus.max_staging_bytes = budget_bytes // _STAGING_SHARE
        self.tier.evict_down_to(budget_bytes)

    def evict_all(self) -> bool:
        """False if nothing was held."""
        had_some = self.held_bytes > 0
        self.tier.evict_down_to(0)
        return had_some

    def close(self) -> None:
        self._is_closed = True
        self.tier.evict_down_to(0, spills=False)
        self.cuda.give_back()


def _square(x: Node) -> Node:
    return apply("mul", x, x)
