"""A GPU as one engine has it: the calls that run there, and the chunks that are kept there."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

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
from chunkplan._kernels.ir import UINT8, DType, apply
from chunkplan._kernels.program import Image, Program, combined

STREAMS = 3
"""The most calls at once: one can upload and one download while the third computes."""

# Shares of the memory that is free at the start. The rest is left to the window and to users' ops.
_CACHE_SHARE = 3
_CALL_SHARE = 12
_POOL_SHARE = 3
# The share of the engine's budget that each stream may stage.
_STAGING_SHARE = 16
# A piece goes up whole, for later calls too, unless it is this large and a call reads under this
# share of it, as it does of a neighbour for its halo.
_LARGE_PIECE_BYTES = 2**20
_THIN_SHARE = 8

_T = TypeVar("_T")


class Gpu:
    """One engine's share of a GPU: its cache there, and the limits on its memory."""

    def __init__(self, cuda: Cuda, buffers: BufferPool, budget_bytes: int) -> None:
        self.cuda = cuda
        self.bus = Bus(cuda, buffers, budget_bytes // _STAGING_SHARE)
        self.cache = GpuCache()
        self._budget_bytes = budget_bytes
        self._free_bytes = self._usable_bytes = cuda.free_bytes()
        self._is_closed = False

    @property
    def max_cache_bytes(self) -> int:
        return min(self._budget_bytes, self._usable_bytes // _CACHE_SHARE)

    @property
    def max_call_bytes(self) -> int:
        """The limit on a call's blocks, if its size is ours to choose, and on its upload."""
        return self._usable_bytes // _CALL_SHARE

    def probe(self) -> None:
        """Run real kernels, since a device can be present while compiling fails."""
        source = Image(UINT8)
        voxels = np.arange(1, 4, dtype=np.uint8)
        program = Program(source, combined(lambda x: apply("mul", x, x), source), (1,))
        boxes = [Box((-1,), (4,))]
        pieces = [Piece(Box((0,), (3,)), voxels)]
        gathering = Gathering(boxes, (3,), lambda _: pieces, "zero", (1, 5), UINT8)

        def squares(session: Session) -> object:
            borders = Borders(boxes, (3,), "edge")
            blocks = session.run(program, gathering, borders)
            session.pad(blocks, borders)
            return session.to_host(blocks).tolist()

        if self.run(squares, Report()) != [[1, 1, 4, 9, 9]]:
            raise DeviceError("a test kernel gave a wrong result")
        self.bus = Bus(self.cuda, self.bus.buffers, self.bus.max_staging_bytes)
        self.cache = GpuCache()

    def run(self, work: Callable[[Session], _T], report: Report) -> _T:
        """Run a call's work on a stream of its own, and cache what it uploaded or left here."""
        with self.bus.stream(report) as stream:
            pool = self.cuda.xp.get_default_memory_pool()
            self._usable_bytes = min(self._free_bytes, pool.get_limit() or self._free_bytes)
            # Neither the window nor another library can take memory that lies idle in the pool.
            if pool.free_bytes() > self._free_bytes // _POOL_SHARE:
                pool.free_all_blocks()
            session = CudaSession(self, stream)
            result = work(session)
        self.cache.add(session.new_copies.values())
        del session
        if self._is_closed:
            self.close()
        self.cache.evict_down_to(self.max_cache_bytes)
        self.bus.buffers.expire()
        return result

    def set_budget(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.bus.max_staging_bytes = budget_bytes // _STAGING_SHARE
        self.cache.evict_down_to(budget_bytes)

    def close(self) -> None:
        self._is_closed = True
        self.cache.evict_down_to(0, spills=False)
        self.cuda.give_back()


class CudaSession(Session):
    """One call on a GPU: uploads, launches and a download, all on one stream."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self.device = self._cuda = gpu.cuda
        self.report = stream.report
        self.buffers = gpu.bus.buffers
        self.new_copies: dict[int, tuple[Chunk, Copy]] = {}
        """What it has put on the GPU, by the chunk's id. The cache gets these when it ends."""
        self._gpu = gpu
        self._xp = gpu.cuda.xp
        self._bus = gpu.bus
        self._stream = stream
        self._in_use: list[object] = []
        """What kernels read by address. No pool would wait for them before reusing it."""

    @property
    def host(self) -> HostSession:
        return HostSession(self.report, self.buffers)

    def take(self, blocks: Array | Gathering) -> Array:
        if isinstance(blocks, Gathering):
            return self._script(blocks, blocks.dtype).run(self.table)
        if not _can_upload(blocks):
            return self._xp.asarray(blocks)
        uploaded = self.table(blocks)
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
        target = self._xp.empty(words.shape, words.dtype)
        self._stream.upload(target, [(0, words)])
        return target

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
        # With no pass, the result would be the cache's own copy.
        if isinstance(blocks, Gathering) and program.passes:
            blocks = blocks if (shared := self._shared(blocks)) is None else shared
        if not isinstance(blocks, Gathering) or blocks.dtype.itemsize != dtype.itemsize:
            # Voxels cross the bus as they are stored, and are widened here.
            blocks = self._xp.ascontiguousarray(self.take(blocks), dtype)
        script = self._script(blocks, dtype)
        for array in arrays:
            script.add_array(array)
        self._cuda.add_passes(script, program, borders)
        return script.run(self.table)

    def pad(self, blocks: Array, borders: Borders) -> None:
        script = self._script(blocks, blocks.dtype)
        self._cuda.add_padding(script, borders)
        script.run(self.table)

    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        blocks = self._xp.ascontiguousarray(blocks)
        if not stays or blocks.nbytes > self._gpu.max_cache_bytes:
            return self._bus.download(self._stream, blocks, shapes)
        blocks = blocks if is_ours else blocks.copy()
        chunks: Sequence[Chunk]
        if to_host:
            slab = Slab(blocks)
            chunks = self._bus.download(self._stream, blocks, shapes)
        else:
            slab = ResultSlab(blocks, shapes, self._bus)
            chunks = slab.make_chunks()
        block_bytes = blocks.nbytes // blocks.shape[0]
        for number, chunk in enumerate(chunks):
            self.new_copies[id(chunk)] = (chunk, Copy(slab, number * block_bytes, blocks.shape[1:]))
        return chunks

    def _script(self, blocks: Array | Gathering, dtype: DType) -> Script:
        """Begin a script whose first buffer is the blocks, which it gathers if need be."""
        script = Script(self._xp)
        if not isinstance(blocks, Gathering):
            script.add_array(blocks)
            return script
        start = time.perf_counter()
        table = GatherTable(blocks)
        self.report.input_seconds += time.perf_counter() - start
        words, geometry = table.launch(self.places(table.pieces, table.read_boxes, dtype))
        script.add_buffer(blocks.shape, dtype)
        script.add_launch(partial(self._cuda.hand_written(GATHER), *geometry), words, [0])
        return script

    def _shared(self, gathering: Gathering) -> Array:
        """Return the cache's own copy, not to be written to, if one piece is exactly the batch."""
        piece = gathering.lone_piece()
        if piece is None or piece.box != gathering.boxes[0]:
            return None
        (copy,) = self._find([piece])
        if copy is None:
            (copy,) = self._upload_whole([piece])
        if copy.shape != piece.box.shape or copy.address % ALIGNMENT:
            return None
        stop = copy.offset + piece.box.size * gathering.dtype.itemsize
        data = copy.slab.memory.reshape(-1).view(np.uint8)[copy.offset : stop]
        return data.view(gathering.dtype).reshape(gathering.shape)

    def places(
        self, pieces: Sequence[Piece], read_boxes: Callable[[], Sequence[Box]], dtype: DType
    ) -> list[Place]:
        """Upload what is missing of the pieces' `read_boxes`, and return where each piece is."""
        copies = dict(enumerate(self._find(pieces)))
        missing = [number for number, copy in copies.items() if copy is None]
        sizes = {number: pieces[number].chunk.nbytes for number in missing}
        room = min(self._gpu.max_cache_bytes, self._gpu.max_call_bytes)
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
            parts = self._upload_parts([(pieces[number], boxes[number]) for number in in_part])
            places.update(zip(in_part, parts, strict=True))
        uploaded = self._upload_whole([pieces[number] for number in missing])
        copies.update(zip(missing, uploaded, strict=True))
        return [
            places[number] if copy is None else Place(copy.address, box.start, copy.shape)
            for (number, copy), (box, _) in zip(copies.items(), pieces, strict=True)
        ]

    def _find(self, pieces: Sequence[Piece]) -> list[Copy | None]:
        chunks = [piece.chunk for piece in pieces]
        copies = self._gpu.cache.find(chunks)
        self._in_use.append(copies)
        new = self.new_copies
        return [
            new[id(chunk)][1] if id(chunk) in new else copy
            for chunk, copy in zip(chunks, copies, strict=True)
        ]

    def _upload_whole(self, pieces: Sequence[Piece]) -> list[Copy]:
        """Upload each pinned piece to a slab of its own, and the rest packed into one."""
        arrays = [on_host(piece.chunk) for piece in pieces]
        are_pinned = list(map(is_pinned, arrays))
        groups = [[number] for number, pinned in enumerate(are_pinned) if pinned]
        if not all(are_pinned):
            groups.append([number for number, pinned in enumerate(are_pinned) if not pinned])
        for group in groups:
            memory, offsets = self._upload_together([arrays[number] for number in group])
            slab = Slab(memory)
            for number, offset in zip(group, offsets, strict=True):
                box, chunk = pieces[number]
                self.new_copies[id(chunk)] = (chunk, Copy(slab, offset, box.shape))
        return [self.new_copies[id(piece.chunk)][1] for piece in pieces]

    def _upload_parts(self, wanted: Sequence[tuple[Piece, Box]]) -> list[Place]:
        """Send only these boxes of the pieces across the bus, and keep them out of the cache."""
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
        """Upload arrays into one allocation, and return that and the offset of each."""
        *offsets, size = accumulate((aligned(each.nbytes) for each in arrays), initial=0)
        memory = self._xp.empty(size, np.uint8)
        self._stream.upload(memory, list(zip(offsets, arrays, strict=True)))
        self._bus.count(up=sum(each.nbytes for each in arrays))
        return memory, offsets


def _can_upload(array: object) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    return array.size > 0 and array.dtype.isnative and gpus_have(array.dtype)


class Bus:
    """One engine's way to a GPU: its pinned buffers, and the voxels that have crossed.

    Slabs refer to this rather than to the `Gpu`, so that no cycle keeps a dropped engine's memory.
    """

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


class GpuCache:
    """Keeps the most recently used slabs: copies of held chunks, and chunks that never left.

    A slab enters only once its stream has finished it. A chunk is known by its identity, so a copy
    cannot outlast the chunk and go stale.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._slabs: OrderedDict[Slab, set[int]] = OrderedDict()
        """The ids of the chunks that are found in each slab. None of these sets is empty."""
        self._copies: dict[int, tuple[weakref.ref[Chunk], Copy]] = {}
        self._died: deque[int] = deque()
        """The ids of dead chunks. They are noted with no lock, as inside a garbage collection."""
        self._lock = threading.Lock()

    def find(self, chunks: Sequence[Chunk]) -> list[Copy | None]:
        with self._lock:
            copies = list(map(self._copy_of, chunks))
            for slab in {copy.slab for copy in copies if copy is not None}:
                self._slabs.move_to_end(slab)
        return copies

    def add(self, copies: Iterable[tuple[Chunk, Copy]]) -> None:
        note_death = self._died.append
        with self._lock:
            for chunk, copy in copies:
                # Calls that start together may each upload the same chunks.
                if self._copy_of(chunk) is not None:
                    continue
                key = id(chunk)
                self._forget_if_dead(key)
                watcher = weakref.ref(chunk, lambda _, key=key: note_death(key))  # type: ignore[misc]
                self._copies[key] = (watcher, copy)
                if copy.slab not in self._slabs:
                    self._slabs[copy.slab] = set()
                    self.held_bytes += copy.slab.memory.nbytes
                self._slabs[copy.slab].add(key)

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


class Slab:
    """One allocation, with a large piece, several small ones or a result. It is evicted whole."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory

    def spill(self) -> None:
        """Make sure that the slab's chunks are on the host."""


class Copy(NamedTuple):
    """Where a chunk is on the GPU: in the corner of an array of `shape`, `offset` bytes in."""

    slab: Slab
    offset: int
    shape: Shape

    @property
    def address(self) -> int:
        return int(self.slab.memory.data.ptr) + self.offset


class ResultSlab(Slab):
    """Results that were not downloaded. The first that is needed on the host brings the rest."""

    def __init__(self, memory: Array, shapes: Sequence[Shape], bus: Bus) -> None:
        super().__init__(memory)
        self.bus = bus
        self._shapes = shapes
        self._chunks: list[weakref.ref[_OnGpu]] = []
        self._lock = threading.Lock()

    def make_chunks(self) -> Sequence[Chunk]:
        size = self.memory.dtype.itemsize
        chunks = [_OnGpu(self, size * math.prod(each)) for each in self._shapes]
        self._chunks = list(map(weakref.ref, chunks))
        return chunks

    def spill(self) -> None:
        cuda = self.bus.cuda
        with self._lock:
            chunks = [ref() for ref in self._chunks]
            if not any(each is not None and each.host is None for each in chunks):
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
                if chunk is not None:
                    array.flags.writeable = False
                    chunk.host = array
                    chunk.slab = None


class _OnGpu(Remote):
    def __init__(self, slab: ResultSlab, nbytes: int) -> None:
        self.slab: ResultSlab | None = slab
        """The slab that holds it, until it is on the host."""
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
