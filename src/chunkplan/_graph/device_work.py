"""Work whose calls run on the engine's device, in batches that suit it."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence

from chunkplan._devices import CPU, Chunk, Device, Session
from chunkplan._devices.routine import Routine
from chunkplan._digest import digest
from chunkplan._graph.work import Batch, GpuUse, Resources, Work

# The working memory of a built-in op's call until its cost is known, and on the CPU at most.
_FIRST_CPU_CALL_BYTES = 2 * 2**20
_FIRST_GPU_CALL_BYTES = 128 * 2**20
_MAX_CPU_CALL_BYTES = 64 * 2**20
# Cutting chunks this large out of a batch costs the CPU more than a call of their own.
_LONE_CPU_CHUNK_BYTES = 2 * 2**20
_MAX_BLOCKS = 128


def device_key(key: str, resources: Resources) -> str:
    """Devices round differently, so their chunks must never pass for each other."""
    return digest(key, resources.epoch) if resources.epoch else key


class DeviceWork(Work):
    max_blocks: int | None = None
    """In a call, as its op declares it."""
    chunk_bytes: int

    def __init__(self, key: str, name: str, resources: Resources, on_gpu: Sequence[bool]) -> None:
        """The key and the name are its stage's. `on_gpu` says which steps a GPU can run."""
        self.epoch = resources.epoch
        self._on_gpu = on_gpu
        self._was_offered = False
        self._placement = resources.placements.of(key, name, can_use_gpu=any(on_gpu))

    @property
    def device(self) -> Device:
        return self._placement.device

    @property
    def batch(self) -> int:
        most = self.max_blocks or 1
        if self.chooses_batch and self.device is CPU:
            if self.chunk_bytes >= _LONE_CPU_CHUNK_BYTES:
                return 1
            most = max(1, min(_MAX_CPU_CALL_BYTES // self.block_bytes, _MAX_BLOCKS))
        elif self.chooses_batch:
            most = min(self._placement.most_at(self.block_bytes), _MAX_BLOCKS)
        return min(most, self._placement.most_blocks or most)

    @property
    def first_batch(self) -> int:
        call_bytes = _FIRST_CPU_CALL_BYTES if self.device is CPU else _FIRST_GPU_CALL_BYTES
        return max(1, call_bytes // self.block_bytes)

    @property
    def gpu_use(self) -> GpuUse:
        if self.device is CPU:
            return GpuUse.NONE
        if self._placement.runs_alone:
            return GpuUse.ALONE
        return GpuUse.WHOLLY if all(self._on_gpu) else GpuUse.PARTLY

    def gathers_on_gpu(self, input_key: str) -> bool:
        return self._on_gpu[0] and self.device is not CPU

    def preparation(self) -> Callable[[], None] | None:
        was_offered, self._was_offered = self._was_offered, True
        if was_offered or (self._placement.is_settled and self._is_ready(self.device)):
            return None
        return lambda: self._prepare(self._placement.wait())

    def run(self, batch: Batch) -> Sequence[Chunk]:
        def work(session: Session) -> Sequence[Chunk]:
            start = time.perf_counter()
            if not self._is_ready(session.device):
                self._prepare(session.device)
            batch.report.setup_seconds += time.perf_counter() - start
            batch.report.compile_seconds += self._claim_compile_seconds(session.device)
            return self._chunks(batch, session)

        halved = batch.size // 2 if batch.size > min(self.buckets, default=1) else None
        is_alone = batch.gpu_use is GpuUse.ALONE
        return self._placement.run(work, batch.report, halved, is_alone=is_alone)

    @abstractmethod
    def _is_ready(self, device: Device) -> bool: ...

    @abstractmethod
    def _prepare(self, device: Device) -> None: ...

    @abstractmethod
    def _claim_compile_seconds(self, device: Device) -> float: ...

    @abstractmethod
    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]: ...


class RoutineWork(DeviceWork):
    """Work that is one routine, with kernels of its own."""

    _routine: Routine

    def _is_ready(self, device: Device) -> bool:
        return self._routine.is_ready(device)

    def _prepare(self, device: Device) -> None:
        self._routine.kernels(device)

    def _claim_compile_seconds(self, device: Device) -> float:
        return self._routine.claim_compile_seconds(device)
