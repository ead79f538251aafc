"""Where a stage's calls run, and what changes when they fail on a GPU."""

from __future__ import annotations

import time
import traceback
import weakref
from collections.abc import Callable
from typing import TypeVar

from chunkplan._devices.choice import DeviceChoice
from chunkplan._devices.cpu import CPU
from chunkplan._devices.cuda.device import is_out_of_memory
from chunkplan._devices.cuda.gpu import Gpu
from chunkplan._devices.device import Device, Report, Retry, Session
from chunkplan._devices.host import HostSession
from chunkplan._errors import ChunkplanError, describe

_T = TypeVar("_T")


class Placement:
    """Out of memory, a stage evicts, halves its batch, runs alone, and then leaves the GPU."""

    def __init__(self, choice: DeviceChoice, name: str, *, can_use_gpu: bool) -> None:
        self._choice, self._name = choice, name
        self._stays_on_cpu = not can_use_gpu
        self.most_blocks: int | None = None
        self.runs_alone = False

    @property
    def device(self) -> Device:
        """As far as is known. It never waits."""
        return CPU if self._stays_on_cpu else self._choice.so_far

    @property
    def is_settled(self) -> bool:
        return self._stays_on_cpu or self._choice.is_settled

    def wait(self) -> Device:
        return CPU if self._stays_on_cpu else self._choice.wait()

    def most_at(self, work_bytes: int) -> int:
        """The largest batch of blocks of this size that the GPU should be given."""
        gpu = self._choice.gpu
        return 1 if gpu is None else max(1, gpu.call_bytes // work_bytes)

    def run(
        self, work: Callable[[Session], _T], report: Report, halved: int | None, *, is_alone: bool
    ) -> _T:
        """`halved` is the batch size to try next, or None if there is no smaller one."""
        start = time.perf_counter()
        device, gpu = self.wait(), self._choice.gpu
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
                is_short, cause = is_out_of_memory(error), describe(error)
                if not (is_short or self._moves_after(error, gpu)):
                    raise
                _let_go_of_frames(error)
            if not is_short:
                raise Retry
            if has_evicted or not gpu.evict_all():
                break
        if halved is not None:
            self.most_blocks = min(halved, self.most_blocks or halved)
        elif not is_alone:
            self.runs_alone = True
        else:
            self._move_to_cpu(f"the GPU has too little memory for one block ({cause})")
        raise Retry

    def _moves_after(self, error: Exception, gpu: Gpu) -> bool:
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
        self._stays_on_cpu, self.most_blocks, self.runs_alone = True, None, False
        self._choice.notify(f"stage {self._name}", f"{self._name} now runs on the CPU: {why}")


class Placements:
    """Equal stages of different pipelines share their jobs, and so must share a placement."""

    def __init__(self, choice: DeviceChoice) -> None:
        self._choice = choice
        self._known: weakref.WeakValueDictionary[str, Placement] = weakref.WeakValueDictionary()

    def of(self, stage_key: str, name: str, *, can_use_gpu: bool) -> Placement:
        new = Placement(self._choice, name, can_use_gpu=can_use_gpu)
        return self._known.setdefault(stage_key, new)


def _let_go_of_frames(error: BaseException | None) -> None:
    """They hold the failed call's arrays, whose memory the next try needs."""
    for _ in range(8):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
