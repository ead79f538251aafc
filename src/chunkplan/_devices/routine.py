"""Work that has hand-written kernels on each device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.device import Device
from chunkplan._kernels import cache


class Routine(ABC):
    variant: Hashable
    """All that its kernels depend on, besides its class."""

    def kernels(self, device: Device) -> Any:
        """They are compiled or loaded the first time."""
        if isinstance(device, Cuda):
            return cache.kernel_for(self._key(device), lambda: self._cuda_kernels(device))
        return cache.kernel_for(self._key(device), self._cpu_kernels)

    def is_ready(self, device: Device) -> bool:
        return cache.ready(self._key(device)) is not None

    def claim_compile_seconds(self, device: Device) -> float:
        return cache.claim_seconds(self._key(device))

    @abstractmethod
    def _cpu_kernels(self) -> Any: ...

    @abstractmethod
    def _cuda_kernels(self, cuda: Cuda) -> Any: ...

    def _key(self, device: Device) -> Hashable:
        return device, type(self), self.variant
