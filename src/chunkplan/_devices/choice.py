"""Choose the device that an engine computes on."""

from __future__ import annotations

import importlib.util
import logging
import re
import sys
import threading
from contextlib import suppress
from typing import Any

from numpy.typing import DTypeLike, NDArray

from chunkplan._devices.blocks import Array, is_on_gpu
from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cpu import CPU
from chunkplan._devices.cuda.device import cuda_device
from chunkplan._devices.cuda.gpu import Gpu
from chunkplan._devices.device import Device, Retry
from chunkplan._errors import DeviceError, InputError, describe
from chunkplan._grid import Shape

_log = logging.getLogger("chunkplan")


class DeviceChoice:
    """The device for "auto", "cpu", "cuda" or "cuda:N".

    Probing a GPU takes seconds, so "auto" does it on a thread, and only `wait` blocks.
    """

    def __init__(self, wanted: str, budget_bytes: int) -> None:
        self._budget_bytes, self._settled = budget_bytes, threading.Event()
        self._summary = "looking for a GPU"
        self.buffers = BufferPool(budget_bytes)
        self.gpu: Gpu | None = None
        """It stays set after the device is lost."""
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
        """The CPU until the probe has finished, and again once the GPU is lost."""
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
        """An array to decode into, from which a GPU can upload with no copy. It never waits."""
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
            self.gpu.tier.drop_dead()

    def free(self) -> None:
        """Give back idle buffers and the GPU's memory. Held chunks move to the host."""
        if self.gpu is not None:
            # A lost GPU's chunks are computed again when they are next needed.
            with suppress(Retry):
                self.gpu.evict_all()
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
