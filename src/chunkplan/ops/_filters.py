"""Filters over a neighbourhood, with `scipy.ndimage`'s conventions."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chunkplan._devices import Array, device_of
from chunkplan._errors import InputError
from chunkplan._graph.op import KernelOp
from chunkplan._graph.sizes import Size, in_voxels
from chunkplan._grid import ArrayInfo


class Gaussian(KernelOp):
    """Smooth the spatial axes, like `scipy.ndimage.gaussian_filter`.

    The result is float32, or float64 from float64.

    Parameters
    ----------
    sigma : float, str or tuple
        The standard deviation in level-0 voxels (``2``, ``(1, 2, 2)``) or physical
        (``"0.5 um"``). An axis with 0 is left alone.
    truncate : float, default 4.0
        The filter's radius, in standard deviations.
    """

    name = "gaussian"

    sigma: Size = Field(
        description="Width in voxels (2, or 1, 2, 2 per axis) or physical (0.5 um)",
        examples=[2.0],
        kw_only=False,
    )
    truncate: float = Field(
        default=4.0,
        kw_only=False,
        gt=0,
        allow_inf_nan=False,
        description="Radius, in standard deviations",
    )

    @property
    def halo(self) -> int | tuple[int, ...]:
        if isinstance(self.sigma, tuple):
            return tuple(map(self._radius, self.sigma))
        return self._radius(self.sigma)

    def apply(self, block: Array) -> Array:
        device, real = device_of(block), _real(block.dtype)
        sigmas = self.sigma if isinstance(self.sigma, tuple) else (self.sigma,) * min(block.ndim, 3)
        for axis, sigma in enumerate(sigmas, block.ndim - len(sigmas)):
            if radius := self._radius(sigma):
                block = device.smooth(block, axis, _weights(float(sigma), radius, real))
        return block.astype(real, copy=False)

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        return replace(info, dtype=_real(info.dtype), kind="image")

    def _at_level(self, info: ArrayInfo, finest: ArrayInfo, padding: str) -> Self:
        sigma = in_voxels(self.sigma, info, finest, f"{self.name}'s sigma")
        if padding == "edge":
            # Along an axis of one voxel every tap would read that voxel.
            sigma = tuple(
                each * (length > 1) for each, length in zip(sigma, info.shape, strict=True)
            )
        return self.model_copy(update={"sigma": sigma})

    def _radius(self, sigma: float | str) -> int:
        if isinstance(sigma, str):
            raise InputError(f"a sigma of {sigma!r} has no size in voxels outside a pipeline")
        return int(self.truncate * sigma + 0.5)


def _real(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        raise InputError(f"a filter needs real voxels, not {dtype}")
    return np.dtype(np.float64 if dtype.kind == "f" and dtype.itemsize >= 8 else np.float32)


@functools.lru_cache(maxsize=256)
def _weights(sigma: float, radius: int, real: np.dtype[Any]) -> NDArray[Any]:
    half = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    weights: NDArray[Any] = (half / (2 * half.sum() - half[0])).astype(real)
    return weights
