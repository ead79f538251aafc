"""An op that the compiler cannot see inside: run it on a batch, and hold it to its contract."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkplan._devices import Array, Gathering, Session, gpus_have
from chunkplan._errors import Cancelled, ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.kernel_op import Site
from chunkplan._graph.op import Op
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.step import Step, check_halo
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import grow, whole
from chunkplan._grid.info import whole_per_axis


class OpaqueStep(Step):
    def __init__(self, op: Op, site: Site) -> None:
        info = site.info
        try:
            self.op = op = op._at_level(info, site.finest, site.padding)
            self.halo = whole_per_axis(op.halo, info.axes, 0, f"{op.name}'s halo")
            gives = op.output_info(info)
        except ChunkplanError:
            raise
        except Exception as error:
            raise InputError(f"{op.name} cannot take this input: {describe(error)}") from error
        check_halo(self.halo, op.name)
        if not isinstance(gives, ArrayInfo):
            raise InputError(f"{op.name}'s output_info returned {gives!r}, not an ArrayInfo")
        if (gives.shape, gives.axes) != (info.shape, info.axes):
            raise InputError(
                f"{op.name}'s output_info changes the shape or axes, which is not supported"
            )
        self._takes, self.gives = info.dtype, replace(gives, chunks=info.chunks)
        self.regrid = Regrid((1,) * len(info.shape))
        self.can_use_gpu = op.device == "any" and gpus_have(info.dtype) and gpus_have(gives.dtype)

    def work_bytes(self, result: Shape) -> int:
        """Room for the block, its result and one temporary."""
        voxels = grow(whole(result), self.halo).size
        return voxels * (self._takes.itemsize + 2 * self.gives.dtype.itemsize)

    def run(self, blocks: Array | Gathering, boxes: Sequence[Box], session: Session) -> Array:
        blocks, boxes = session.take(blocks), [grow(box, self.halo) for box in boxes]
        try:
            result = self.op.apply_batch(blocks, boxes)
            if isinstance(result, list | tuple):
                result = session.device.xp.stack([session.take(each) for each in result])
            result = session.take(result)
        except Cancelled:
            raise
        except Exception as error:
            raise ChunkError(f"{self.op.name} raised {describe(error)}") from error
        return self._as_declared(self._without_halo(result, blocks.shape))

    def _without_halo(self, result: Array, given: Shape) -> Array:
        count, shape = given[0], given[1:]
        inner = grow(whole(shape), tuple(-halo for halo in self.halo)).shape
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
            f"declare the result's dtype {self.op._declares_dtype}"
        )
