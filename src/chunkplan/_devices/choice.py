"""Choose an engine's device, and where each stage runs after a fault."""

from __future__ import annotations

import importlib.util
import logging
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cpu import CPU, HostSession
from chunkplan._devices.cuda_device import cuda_device, is_out_of_memory
from chunkplan._devices.cuda_session import Gpu
from chunkplan._devices.device import Array, Device, Report, Retry, Session, is_on_gpu
from chunkplan._errors import ChunkplanError, DeviceError, InputError, describe
from chunkplan._grid import Shape

_log = logging.getLogger("chunkplan")
_T = TypeVar("_T")


class DeviceChoice:
    """An engine's device and buffer pool, chosen by "auto", "cpu", "cuda" or "cuda:N".

    Probing a GPU takes seconds, so "auto" does it on a thread, and only `wait` blocks.
    """

    def __init__(self, wanted: str, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._settled = threading.Event()
        self._summary = "looking for a GPU"
        self.buffers = BufferPool(budget_bytes)
        self.gpu: Gpu | None = None
        """The engine's share of a GPU. It stays set after that GPU is lost."""
        self.notices: tuple[str, ...] = ()
        self._noticed: dict[str, object] = {}
        match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(wanted).lower())
        if match is None:
            raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {wanted!r}")
        self.is_automatic = match[0] == "auto"
        if match[0] == "cpu":
            self._settle("CPU")
        elif not self.is_automatic:
            self._use_gpu(int(match[1] or 0))
        elif _has_cupy():
            threading.Thread(target=self._prefer_gpu, name="chunkplan-probe", daemon=True).start()
        else:
            self._settle("CPU (CuPy is not installed)")

    @property
    def so_far(self) -> Device:
        """The device, with no wait: the CPU until the probe ends, and once the GPU is lost."""
        gpu = self.gpu
        return CPU if gpu is None or gpu.cuda.loss is not None else gpu.cuda

    @property
    def summary(self) -> str:
        is_lost = self.gpu is not None and self.gpu.cuda.loss is not None
        return "CPU (the GPU was lost)" if is_lost else self._summary

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    def wait(self) -> Device:
        self._settled.wait()
        return self.so_far

    def empty(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        """Return an array to decode into, which a GPU can upload with no copy. It never waits."""
        return self.buffers.empty(shape, dtype)

    def notify(self, subject: str, notice: str) -> None:
        """Tell the user, once for each subject."""
        mine = object()
        if self._noticed.setdefault(subject, mine) is mine:
            self.notices += (notice,)
            _log.warning("%s", notice)

    def set_budget(self, budget_bytes: int) -> None:
        self.wait()
        self.buffers.set_budget(budget_bytes)
        if self.gpu is not None:
            with suppress(Retry):
                self.gpu.set_budget(budget_bytes)

    def trim(self) -> None:
        """Free what an idle engine has no use for. Unpinning waits for the GPU's kernels."""
        self.buffers.trim()
        if self.gpu is not None:
            self.gpu.cache.drop_dead()

    def free(self) -> None:
        """Give back idle buffers and the GPU's memory. Held chunks move to the host."""
        if self.gpu is not None:
            # A lost GPU's chunks are computed again when they are next needed.
            with suppress(Retry):
                self.gpu.cache.evict_down_to(0)
            self.gpu.cuda.give_back()
        self.buffers.shrink(0)

    def close(self) -> None:
        self.buffers.set_budget(0)
        if self.gpu is not None:
            self.gpu.close()

    def _prefer_gpu(self) -> None:
        try:
            self._use_gpu(0)
        except DeviceError as error:
            self.notify("probe", f"{error}; computing on the CPU. `chunkplan doctor` says more")
            self._settle("CPU (CUDA does not work)")

    def _use_gpu(self, number: int) -> None:
        if not _has_cupy():
            raise DeviceError("CUDA needs CuPy: install the extra 'cuda12' or 'cuda13'")
        try:
            gpu = Gpu(cuda_device(number), self.buffers, self._budget_bytes)
            gpu.probe()
        except (Exception, SystemExit) as error:
            raise DeviceError(f"CUDA does not work: {describe(error)}") from error
        self.buffers.pin = gpu.cuda.pinned
        self.gpu = gpu
        self._settle(f"{gpu.cuda.model} ({gpu.cuda.name})")

    def _settle(self, summary: str) -> None:
        self._summary = summary
        _log.info("computing on %s", summary)
        self._settled.set()


def device_of(array: Array) -> Device:
    return cuda_device(array.device.id) if is_on_gpu(array) else CPU


def _has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


class Placement:
    """Where one stage's calls run, and what changes when they fail on a GPU.

    Out of memory, a stage evicts, halves its batch, runs alone, and then leaves the GPU.
    """

    def __init__(self, choice: DeviceChoice, name: str, *, can_use_gpu: bool) -> None:
        self._choice = choice
        self._name = name
        self._stays_on_cpu = not can_use_gpu
        self.max_blocks: int | None = None
        self.runs_alone = False

    @property
    def device(self) -> Device:
        """Where the stage's next call would run, as far as is known. It never waits."""
        return CPU if self._stays_on_cpu else self._choice.so_far

    @property
    def is_settled(self) -> bool:
        return self._stays_on_cpu or self._choice.is_settled

    def wait(self) -> Device:
        return CPU if self._stays_on_cpu else self._choice.wait()

    def max_batch(self, work_bytes: int) -> int:
        """Return the largest batch of blocks of this size that the GPU should be given."""
        gpu = self._choice.gpu
        return 1 if gpu is None else max(1, gpu.max_call_bytes // work_bytes)

    def run(
        self, work: Callable[[Session], _T], report: Report, halved: int | None, *, is_alone: bool
    ) -> _T:
        """Run a call's work in a session. After a fault of the GPU, adapt and raise `Retry`.

        `halved` is the batch size to try next, or None if there is no smaller one.
        """
        start = time.perf_counter()
        device = self.wait()
        gpu = self._choice.gpu
        report.device = device.name
        report.setup_seconds += time.perf_counter() - start
        if gpu is None or device is CPU:
            self._mention_loss()
            return work(HostSession(report, self._choice.buffers))
        for has_evicted in (False, True):
            try:
                return gpu.run(work, report)
            except Retry:
                raise
            except Exception as error:
                is_out = is_out_of_memory(error)
                cause = describe(error)
                if not (is_out or self._moves_after(error, gpu)):
                    raise
                _clear_frames(error)
            if not is_out:
                raise Retry
            if has_evicted or not gpu.cache.held_bytes:
                break
            gpu.cache.evict_down_to(0)
        if halved is not None:
            self.max_blocks = min(halved, self.max_blocks or halved)
        elif not is_alone:
            self.runs_alone = True
        else:
            self._move_to_cpu(f"the GPU has too little memory for one block ({cause})")
        raise Retry

    def _moves_after(self, error: Exception, gpu: Gpu) -> bool:
        """Move to the CPU if an error calls for that, and return whether it did."""
        if gpu.cuda.is_lost_after(error):
            self._mention_loss()
            gpu.close()
            return True
        # An op's own errors have been wrapped by now, and would be the same on the CPU.
        if self._choice.is_automatic and not isinstance(error, ChunkplanError):
            self._move_to_cpu(f"it failed on the GPU ({describe(error)})")
            return True
        return False

    def _mention_loss(self) -> None:
        if (gpu := self._choice.gpu) is not None and (loss := gpu.cuda.loss) is not None:
            self._choice.notify("loss", f"the GPU was lost ({loss}); the CPU has taken over")

    def _move_to_cpu(self, why: str) -> None:
        self._stays_on_cpu = True
        self.max_blocks = None
        self.runs_alone = False
        self._choice.notify(f"stage {self._name}", f"{self._name} now runs on the CPU: {why}")


class Placements:
    """One `Placement` for each stage key, since equal stages of any pipelines share their jobs."""

    def __init__(self, choice: DeviceChoice) -> None:
        self._choice = choice
        self._known: weakref.WeakValueDictionary[str, Placement] = weakref.WeakValueDictionary()

    def of(self, stage_key: str, name: str, *, can_use_gpu: bool) -> Placement:
        new = Placement(self._choice, name, can_use_gpu=can_use_gpu)
        return self._known.setdefault(stage_key, new)


def _clear_frames(error: BaseException | None) -> None:
    """Free a failed call's arrays, which its frames hold and whose memory the next try needs."""
    for _ in range(8):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
