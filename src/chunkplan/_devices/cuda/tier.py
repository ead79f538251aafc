"""The cache's tier on a GPU: copies of held chunks, and chunks that have never left it."""

from __future__ import annotations

import math
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Chunk, Remote
from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.stream import Stream
from chunkplan._devices.device import Report, Retry
from chunkplan._grid import Shape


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
