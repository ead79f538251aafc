"""One call on a GPU: an upload, launches and a download, all on one stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.blocks import Array, Borders, Chunk, Gathering, is_on_gpu, on_host
from chunkplan._devices.cuda.conduit import Conduit
from chunkplan._devices.cuda.device import gpus_have
from chunkplan._devices.cuda.script import Script
from chunkplan._devices.cuda.tables import GatherTable
from chunkplan._devices.cuda.tier import ResultSlab, Slab, Tier, download
from chunkplan._devices.device import Buffer, Report, Session
from chunkplan._devices.host import HostSession
from chunkplan._grid import Shape
from chunkplan._kernels.cuda_blocks import GATHER
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program

_Writer: TypeAlias = Callable[[Script], None]

# The widest voxel.
_ALIGNMENT = 16


class Limits(NamedTuple):
    tier_bytes: int
    call_bytes: int
    """For a call's blocks, if its size is ours to choose, and as much again for its upload."""


class CudaSession(Session):
    def __init__(self, conduit: Conduit, tier: Tier, limits: Limits, report: Report) -> None:
        self.device = self._cuda = tier.cuda
        self.report, self._host, self._xp = report, HostSession(report), tier.cuda.xp
        self._conduit, self._tier = conduit, tier
        self._limits = limits
        self.new_slabs: list[Slab] = []
        """For the tier, once the stream has finished them."""
        self._read: list[Slab] = []
        """The pool would hand out a freed slab without waiting for this stream."""

    def take(self, blocks: Array | Gathering) -> Array:
        if isinstance(blocks, Gathering) or _can_upload(blocks):
            return self._play(blocks, blocks.dtype, lambda script: None)
        return self._xp.asarray(blocks)

    def to_host(self, blocks: Array | Gathering) -> NDArray[Any]:
        if not is_on_gpu(blocks):
            return self._host.to_host(blocks)
        batch = self._xp.ascontiguousarray(blocks)
        self._tier.traffic.add(down=batch.nbytes)
        return self._conduit.download(batch, batch.shape[0], np.copy)

    def run(
        self,
        program: Program,
        blocks: Array | Gathering,
        borders: Borders,
        others: Sequence[Gathering] = (),
    ) -> Array:
        dtype, *dtypes = program.dtypes
        arrays = list(map(self._xp.ascontiguousarray, map(self.take, others), dtypes))

        def write(script: Script) -> None:
            for array in arrays:
                script.bind(array)
            self._cuda.add_passes(script, program, borders)

        # Voxels cross the bus as they are stored, and are widened here.
        if is_on_gpu(blocks) or blocks.dtype.itemsize != dtype.itemsize:
            blocks = self._xp.ascontiguousarray(self.take(blocks), dtype)
        return self._play(blocks, dtype, write)

    def pad(self, blocks: Array, borders: Borders) -> None:
        self._play(blocks, blocks.dtype, lambda script: self._cuda.add_padding(script, borders))

    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        blocks = self._xp.ascontiguousarray(blocks)
        if not stays or blocks.nbytes > self._limits.tier_bytes:
            return download(self._conduit, blocks, shapes, self._tier.traffic)
        blocks = blocks if is_ours else blocks.copy()
        chunks: Sequence[Chunk]
        if to_host:
            slab, chunks = Slab(blocks), download(self._conduit, blocks, shapes, self._tier.traffic)
            slab.note_blocks(chunks)
        else:
            slab = ResultSlab(blocks, shapes, self._tier)
            chunks = slab.make_chunks()
        self.new_slabs.append(slab)
        return chunks

    def _play(self, blocks: Array | Gathering, dtype: DType, write: _Writer) -> Array:
        """Bring the blocks here, as `dtype`, and run what `write` adds to their script."""
        script = Script(Buffer(blocks.shape, dtype))
        if isinstance(blocks, Gathering):
            if (words := self._upload_for_gathering(blocks, script, write)) is not None:
                return script.play(self._xp, words, {})
            blocks = self._host.to_host(blocks)
        write(script)
        if is_on_gpu(blocks):
            words = self._upload(self._allocate(0, script), [], script) if script.size else None
        else:
            memory = self._allocate(_aligned(blocks.nbytes), script)
            words = self._upload(memory, [(0, blocks)], script)
            blocks = memory[: blocks.nbytes].view(dtype).reshape(blocks.shape)
        return script.play(self._xp, words, {0: blocks})

    def _upload_for_gathering(self, gathering: Gathering, script: Script, write: _Writer) -> Array:
        """Send the pieces that are not here yet, whole. None if they are too large."""
        start = time.perf_counter()
        table = GatherTable(gathering)
        chunks = {number: piece.chunk for number, piece in enumerate(table.pieces)}
        places, slabs = self._tier.find(chunks)
        if sent := {key: at for slab in self.new_slabs for _, key, at in slab.places}:
            places |= {i: sent[id(chunk)] for i, chunk in chunks.items() if id(chunk) in sent}
        missing = [number for number in chunks if number not in places]
        *offsets, size = accumulate((_aligned(chunks[i].nbytes) for i in missing), initial=0)
        if size > min(self._limits.tier_bytes, self._limits.call_bytes):
            return None
        self._read += slabs
        if missing:
            slab, parts = Slab(self._xp.empty(size, np.uint8)), []
            for i, offset in zip(missing, offsets, strict=True):
                parts.append((offset, on_host(chunks[i])))
                places[i] = slab.note(chunks[i], offset, table.pieces[i].box.shape)
            self.new_slabs.append(slab)
            self._tier.traffic.add(up=sum(part.nbytes for _, part in parts))
            self._conduit.upload(slab.memory, parts)
        words, geometry = table.launch([places[i] for i in chunks])
        script.add(self._cuda.hand_written(GATHER), geometry, words, (0,))
        write(script)
        self.report.input_seconds += time.perf_counter() - start
        return self._upload(self._allocate(0, script), [], script)

    def _allocate(self, voxel_bytes: int, script: Script) -> Array:
        return self._xp.empty(voxel_bytes + 8 * script.size, np.uint8)

    def _upload(self, memory: Array, parts: list[tuple[int, Array]], script: Script) -> Array:
        """One copy takes the voxels and, at the end of `memory`, the words that it returns."""
        end = memory.nbytes - 8 * script.size
        self._tier.traffic.add(up=sum(part.nbytes for _, part in parts))
        self._conduit.upload(memory, [*parts, (end, script.all_words())])
        return memory[end:].view(np.int64) if script.size else None


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _can_upload(array: object) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    return array.size > 0 and array.dtype.isnative and gpus_have(array.dtype)
