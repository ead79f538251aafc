"""Ops that the compiler can see inside: the built-in ones, and those made by `kernel`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from chunkplan._devices import Array, Padding, device_of
from chunkplan._errors import InputError
from chunkplan._graph.detail import Detail, detail_after
from chunkplan._graph.op import Op
from chunkplan._graph.per_channel import channel_ops, given_per_channel, merged
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.step import check_real
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.info import Kind, default_axes, unchecked_replace, value_range
from chunkplan._grid.value_range import UNIT, UNKNOWN, Basis, ValueRange, stored_range
from chunkplan._kernels.image import Image
from chunkplan._kernels.ir import FLOAT32, FLOAT64, UINT8, DType
from chunkplan._kernels.program import Program

_CONTRACT = ("apply", "apply_at", "apply_batch", "output_info", "halo")


@dataclass(frozen=True)
class Site:
    """Where an op is applied: its input at this level and at level 0, and the padding."""

    info: ArrayInfo
    finest: ArrayInfo
    padding: Padding
    others: tuple[Image, ...] = ()
    """The op's further inputs, if it is being compiled."""


class KernelOp(Op):
    name = "op"
    device = "any"
    _chooses_voxels: ClassVar[bool] = False
    """Its results are voxels of its input, so they keep their dtype and their kind."""
    _keeps_range: ClassVar[bool] = False
    """Black and white stay the values that they were, as under smoothing."""
    _is_difference: ClassVar[bool] = False
    """Its results are differences of voxels, which may be small and of either sign."""
    _changes_grid: ClassVar[bool] = False
    _takes_complex: ClassVar[bool] = False
    _pools: ClassVar[bool] = False
    """Each voxel of its result is made from many, so a halo on that result would be dear."""
    _is_pointwise: ClassVar[bool] = False
    """Whatever its parameters are."""
    _is_linear: ClassVar[bool] = False
    """Its result on averaged voxels is about the average of its result."""
    _reach: ClassVar[Shape | None] = None
    """Its halo on the last axes, if no parameter changes that."""

    def _image(self, source: Image, site: Site) -> Image:
        raise NotImplementedError

    def _kind(self, site: Site) -> Kind:
        return site.info.kind if self._chooses_voxels else "image"

    def _keeps_dtype(self, site: Site) -> bool:
        """Even one that kernels lack. It must hold each value, or fusion would skip a rounding."""
        return self._chooses_voxels

    def _compiles_for(self, kind: Kind) -> bool:
        """If not, it has a `_step` for such an input."""
        return True

    def _range(self, given: ValueRange, dtype: DType) -> ValueRange:
        """That of its result, which has `dtype`."""
        if self._is_difference and (self._keeps_range or given[:2] == (0, 1)):
            return given.at_most(Basis.WIDTH)
        if self._chooses_voxels or self._keeps_range:
            return given
        return given.after_any_code if dtype.kind == "f" else stored_range(dtype)

    def _misfits(self, source: Image, site: Site) -> tuple[Image, str] | None:
        """A mask of the voxels for which it must fail, and the message."""
        return None

    def _detail(self, given: Detail, site: Site) -> Detail | None:
        """That of its result at a coarse level, or None if it needs a finer one."""
        return detail_after(
            given,
            is_pointwise=self._is_pointwise,
            is_linear=self._is_linear,
            any_level=self.any_level,
        )

    def _regrid(self, site: Site) -> Regrid:
        return Regrid((1,) * len(site.info.shape))

    def _neighbour_read(self, source: Image) -> str | None:
        """The file and line of the read, if a user wrote it."""
        return None

    def _applied(self, source: Image, site: Site) -> tuple[Image, ArrayInfo]:
        info = site.info
        if not self._takes_complex:
            check_real(info, self.name)
        if self._inputs and not site.others:
            site = replace(site, others=(source,) * len(self._inputs))
        ops = channel_ops(self, info)
        image = (
            merged([op._image(source, site) for op in ops], source)
            if ops
            else self._image(source, site)
        )
        kind = self._kind(site)
        if self._changes_grid:
            info = self._regrid(site).result_info(info)
        dtype = info.dtype if self._keeps_dtype(site) else image.dtype
        given = value_range(site.info)
        own = UNIT if kind == "mask" else (ops[0] if ops else self)._range(given, dtype)
        if ops and kind != "mask" and any(op._range(given, dtype) != own for op in ops):
            own = UNKNOWN
        if (dtype, kind, own) != (info.dtype, info.kind, info._range):
            info = unchecked_replace(info, dtype=dtype, kind=kind, _range=own)
        return image, info

    # The engine compiles the op, and needs the rest only for a subclass that overrides some of it.

    @property
    def halo(self) -> int | Shape:
        # No channel's number changes it.
        one = {name: next(iter(each.values()), 0) for name, each in given_per_channel(self).items()}
        op = self.model_copy(update=one)
        halo = op._alone(self._site_for(FLOAT32, self._usual_ndim()))[0].halo
        return halo[0] if len(set(halo)) == 1 and "_site" not in vars(self) else halo

    def apply(self, block: Array, *_: Any, **others: Any) -> Array:
        """The result for one block, less the halo."""
        if given_per_channel(self):
            raise InputError(f"{self.name} cannot tell a block's channels; use a Pipeline")
        program, info = self._alone(self._site_for(block.dtype, block.ndim))
        if self._changes_grid or self._inputs or min(program.result_shape(block.shape)) < 1:
            raise InputError(f"{self.name} cannot take this block alone; use a Pipeline")
        return device_of(block).run(program, block[None])[0].astype(info.dtype, copy=False)

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        return self._applied(Image(stored_as(info.dtype)), Site(info, info, "edge"))[1]

    def _at_level(self, info: ArrayInfo, finest: ArrayInfo, padding: Padding) -> Self:
        placed = self.model_copy()
        vars(placed)["_site"] = Site(info, finest, padding)
        return placed

    def _usual_ndim(self) -> int:
        return max((len(value) for _, value in self if isinstance(value, tuple)), default=3)

    def _site_for(self, dtype: DType, ndim: int) -> Site:
        site: Site | None = vars(self).get("_site")
        if site is not None:
            return replace(site, info=replace(site.info, dtype=dtype, kind="image"))
        # With no bounds, so that no axis is taken for too short to filter.
        ones, zeros = (1,) * ndim, (0.0,) * ndim
        axes, units = default_axes(ndim), (None,) * ndim
        info = ArrayInfo((2**40,) * ndim, dtype, ones, axes, ones, zeros, units)
        return Site(info, info, "edge")

    def _alone(self, site: Site) -> tuple[Program, ArrayInfo]:
        source = Image(stored_as(site.info.dtype))
        if self._changes_grid:
            return Program(source, source, (1,) * len(site.info.shape)), site.info
        image, info = self._applied(source, site)
        return Program(source, image, (1,) * len(info.shape)), info


def is_compiled(op: Any) -> bool:
    """False for a subclass that has changed what the op does."""
    if not isinstance(op, KernelOp):
        return False
    return all(getattr(type(op), name) is getattr(KernelOp, name) for name in _CONTRACT)


def stored_as(dtype: DType) -> DType:
    """Kernels have no bool, half or extended voxels."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return FLOAT32 if dtype.itemsize < 4 else FLOAT64
    return UINT8 if dtype.kind == "b" else np.dtype(dtype).newbyteorder("=")
