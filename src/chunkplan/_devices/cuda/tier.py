"""The cache's tier on a GPU: copies of held chunks, and chunks that have never left it."""

from __future__ import annotations

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Chunk, Remote, cut_out
from chunkplan._devices.cuda.conduit import Conduit
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.tables import Place
from chunkplan._devices.device import Report, Retry
from chunkplan._grid import Shape


class Traffic:
    """The voxels that have crossed the bus."""

    def __init__(self) -> None:
        self.uploaded_bytes = self.downloaded_bytes = 0
        self._lock = threading.Lock()

    def add(self, *, up: int = 0, down: int = 0) -> None:
        with self._lock:
            self.uploaded_bytes += up
            self.downloaded_bytes += down


class Slab:
    """One allocation with the chunks of one upload, or of one result. It is evicted whole."""

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.places: list[tuple[weakref.ref[Chunk], int, Place]] = []
        """Each chunk, its id, and where it is."""

    def note(self, chunk: Chunk, offset: int, shape: Shape) -> Place:
        place = Place(self.memory.data.ptr + offset, shape)
        self.places.append((weakref.ref(chunk), id(chunk), place))
        return place

    def note_blocks(self, chunks: Sequence[Chunk]) -> None:
        """For a slab that is a batch, with a chunk in the corner of each of its first blocks."""
        block_bytes, block = self.memory.nbytes // self.memory.shape[0], self.memory.shape[1:]
        for i, chunk in enumerate(chunks):
            self.note(chunk, i * block_bytes, block)

    def spill(self) -> None:
        """Make sure that its chunks can do without it."""


class ResultSlab(Slab):
    """Results that were not downloaded. The first that is needed on the host brings the rest."""

    def __init__(self, memory: Array, shapes: Sequence[Shape], tier: Tier) -> None:
        super().__init__(memory)
        # Not the tier itself: a cycle would keep the memory of a dropped engine.
        self.cuda, self._traffic, self._pinned = tier.cuda, tier.traffic, tier.most_pinned_bytes
        self._shapes, self._lock = shapes, threading.Lock()

    def make_chunks(self) -> list[Chunk]:
        size = self.memory.dtype.itemsize
        chunks: list[Chunk] = [_OnGpu(self, size * math.prod(each)) for each in self._shapes]
        self.note_blocks(chunks)
        return chunks

    def spill(self) -> None:
        with self._lock:
            chunks = [ref() for ref, _, _ in self.places]
            if not any(isinstance(each, _OnGpu) and each.host is None for each in chunks):
                return
            if self.cuda.loss is not None:
                raise Retry
            try:
                with self.cuda.conduit(self._pinned, Report()) as conduit:
                    arrays = download(conduit, self.memory, self._shapes, self._traffic)
            except Exception as error:
                if self.cuda.is_lost_after(error):
                    raise Retry from None
                raise
            for chunk, array in zip(chunks, arrays, strict=True):
                if isinstance(chunk, _OnGpu):
                    array.flags.writeable = False
                    chunk.host, chunk.slab = array, None


class _OnGpu(Remote):
    def __init__(self, slab: ResultSlab, nbytes: int) -> None:
        self.slab: ResultSlab | None = slab
        """None once it is on the host."""
        self.host, self.nbytes = None, nbytes

    @property
    def is_lost(self) -> bool:
        slab = self.slab
        return slab is not None and slab.cuda.loss is not None

    def fetch(self) -> NDArray[Any]:
        if (slab := self.slab) is not None:
            slab.spill()
        assert self.host is not None
        return self.host


def download(
    conduit: Conduit, blocks: Array, shapes: Sequence[Shape], traffic: Traffic
) -> list[NDArray[Any]]:
    traffic.add(down=blocks.nbytes // blocks.shape[0] * len(shapes))
    return conduit.download(blocks, len(shapes), lambda landed: cut_out(landed, shapes))


class Tier:
    """Keeps the most recently used slabs. A slab enters only once its stream has finished it.

    A chunk is known by its identity, so a copy cannot outlast the chunk and go stale.
    """

    def __init__(self, cuda: Cuda, most_pinned_bytes: int) -> None:
        self.cuda, self.most_pinned_bytes, self.traffic = cuda, most_pinned_bytes, Traffic()
        self.held_bytes = 0
        self._slabs: OrderedDict[Slab, None] = OrderedDict()
        self._places: dict[int, tuple[weakref.ref[Chunk], Slab, Place]] = {}
        self._lock = threading.Lock()

    def find(self, chunks: Mapping[int, Chunk]) -> tuple[dict[int, Place], list[Slab]]:
        """The addresses of those that are here, and the slabs to keep while they are read."""
        addresses, slabs = {}, {}
        with self._lock:
            for index, chunk in chunks.items():
                if self._has(chunk, id(chunk)):
                    _, slab, addresses[index] = self._places[id(chunk)]
                    slabs[slab] = True
            for slab in slabs:
                self._slabs.move_to_end(slab)
        return addresses, list(slabs)

    def add(self, slab: Slab) -> None:
        with self._lock:
            # Calls that start together may each upload the same chunks.
            if all(self._has(ref(), key) for ref, key, _ in slab.places):
                return
            self._slabs[slab] = None
            self.held_bytes += slab.memory.nbytes
            self._places.update((key, (ref, slab, at)) for ref, key, at in slab.places)

    def _has(self, chunk: Chunk | None, key: int) -> bool:
        return key in self._places and self._places[key][0]() is chunk

    def evict_down_to(self, held_bytes: int, *, spills: bool = True) -> None:
        while True:
            with self._lock:
                if self.held_bytes <= held_bytes:
                    return
                slab, _ = self._slabs.popitem(last=False)
                self.held_bytes -= slab.memory.nbytes
                for _, key, _ in slab.places:
                    if key in self._places and self._places[key][1] is slab:
                        del self._places[key]
            if spills:
                slab.spill()
