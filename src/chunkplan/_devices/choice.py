"""Choose the device that an engine computes on."""

from __future__ import annotations

import importlib.util
import logging
import re
import sys
import threading

from chunkplan._devices.cpu import CPU, is_on_gpu
from chunkplan._devices.cuda import cuda_device
from chunkplan._devices.device import Array, Device
from chunkplan._errors import DeviceError, InputError, describe

_log = logging.getLogger("chunkplan")


class DeviceChoice:
    """The device for "auto", "cpu", "cuda" or "cuda:N".

    Probing a GPU takes seconds, so "auto" does it on a thread, and only `wait` blocks.
    """

    def __init__(self, wanted: str) -> None:
        self._device: Device = CPU
        self._settled = threading.Event()
        self.summary = "looking for a GPU"
        match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(wanted).lower())
        if match is None:
            raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {wanted!r}")
        if match[0] == "cpu":
            self._settle(CPU, "CPU")
        elif match[0] != "auto":
            self._use_gpu(int(match[1] or 0))
        elif _has_cupy():
            threading.Thread(target=self._prefer_gpu, name="chunkplan-probe", daemon=True).start()
        else:
            self._settle(CPU, "CPU (CuPy is not installed)")

    @property
    def is_gpu(self) -> bool:
        """False until the probe has finished."""
        return self._device is not CPU

    @property
    def so_far(self) -> Device:
        """The CPU until the probe has finished."""
        return self._device

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    def wait(self) -> Device:
        self._settled.wait()
        return self._device

    def _prefer_gpu(self) -> None:
        try:
            self._use_gpu(0)
        except DeviceError as error:
            _log.warning("%s; computing on the CPU", error)
            self._settle(CPU, f"CPU ({error})")

    def _use_gpu(self, number: int) -> None:
        if not _has_cupy():
            raise DeviceError("CUDA needs CuPy: install the extra 'cuda12' or 'cuda13'")
        try:
            device = cuda_device(number)
            model = device.probe()
        except Exception as error:
            raise DeviceError(f"CUDA does not work: {describe(error)}") from error
        self._settle(device, f"{model} ({device.name})")

    def _settle(self, device: Device, summary: str) -> None:
        self._device, self.summary = device, summary
        _log.info("computing on %s", summary)
        self._settled.set()


def device_of(array: Array) -> Device:
    return cuda_device(array.device.id) if is_on_gpu(array) else CPU


def _has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None
