"""One op at one level: run it on a batch, and hold it to its contract."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkplan._devices import Array, Device
from chunkplan._errors import Cancelled, ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.op import KernelOp, Op
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.info import whole_per_axis

_MOST_HALO = 2**20


@dataclass(frozen=True)
class Step:
    op: Op
    halo: Shape
    takes: ArrayInfo
    gives: ArrayInfo

    @classmethod
    def of(cls, op: Op, info: ArrayInfo, finest: ArrayInfo, padding: str) -> Step:
        try:
            op = op._at_level(info, finest, padding)
            halo = whole_per_axis(op.halo, info.axes, 0, f"{op.name}'s halo")
            if max(halo) > _MOST_HALO:
                raise InputError(f"{op.name}'s halo is over {_MOST_HALO:,} voxels")
            gives = op.output_info(info)
        except ChunkplanError:
            raise
        except Exception as error:
            raise InputError(f"{op.name} cannot take this input: {describe(error)}") from error
        if not isinstance(gives, ArrayInfo):
            raise InputError(f"{op.name}'s output_info returned {gives!r}, not an ArrayInfo")
        if (gives.shape, gives.axes) != (info.shape, info.axes):
            raise InputError(
                f"{op.name}'s output_info changes the shape or axes, which is not supported"
            )
        return cls(op, halo, info, replace(gives, chunks=info.chunks))

    def inner(self, shape: Shape) -> Shape:
        """A block's shape less the halo."""
        return tuple(side - 2 * halo for side, halo in zip(shape, self.halo, strict=True))

    def work_bytes(self, shape: Shape) -> int:
        """Room for a block of `shape`, its result and one temporary."""
        voxels = result_voxels = math.prod(shape)
        if isinstance(self.op, KernelOp) and any(self.halo):
            # A separable filter's first pass already drops the halo of one axis.
            axis = next(axis for axis, halo in enumerate(self.halo) if halo)
            result_voxels = voxels // shape[axis] * self.inner(shape)[axis]
        return voxels * self.takes.dtype.itemsize + 2 * result_voxels * self.gives.dtype.itemsize

    def run(self, blocks: Array, boxes: Sequence[Box], device: Device) -> Array:
        """The op's result for each block, less the halo."""
        try:
            result = self.op.apply_batch(blocks, boxes)
            if isinstance(result, list | tuple):
                result = device.xp.stack([device.take(each) for each in result])
            result = device.take(result)
        except Cancelled:
            raise
        except Exception as error:
            raise ChunkError(f"{self.op.name} raised {describe(error)}") from error
        return self._as_declared(self._without_halo(result, blocks.shape))

    def _without_halo(self, result: Array, given: Shape) -> Array:
        count, shape = given[0], given[1:]
        inner = self.inner(shape)
        if result.shape == (count, *inner):
            return result
        if result.shape == given:
            crop = (slice(halo, halo + side) for halo, side in zip(self.halo, inner, strict=True))
            return result[(slice(None), *crop)]
        if result.shape[:1] != (count,):
            raise ChunkError(
                f"{self.op.name} returned shape {result.shape} for a batch of shape {given}"
            )
        allowed = f"{shape} or, less the halo, {inner}" if inner != shape else f"{shape}"
        raise ChunkError(
            f"{self.op.name} returned shape {result.shape[1:]} for a block; expected {allowed}"
        )

    def _as_declared(self, result: Array) -> Array:
        declared: np.dtype[Any] = self.gives.dtype
        if result.dtype == declared:
            return result
        if result.dtype.kind in "biuf" or result.dtype.kind == declared.kind:
            with np.errstate(invalid="ignore"):
                cast = result.astype(declared)
            # Rounding to a narrower float is expected; truncating or wrapping is not.
            if declared.kind in "fc" or bool((cast == result).all()):
                return cast
        raise ChunkError(
            f"{self.op.name} returned {result.dtype} values that {declared} cannot hold; "
            "declare the result's dtype in output_info"
        )
