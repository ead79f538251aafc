"""Ops that change the grid. Each starts a stage."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.detail import Detail
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.per_channel import channel_index
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.sizes import BoxSize
from chunkplan._grid.info import Kind
from chunkplan._kernels.algebra import cast
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.library.pooling import pooled
from chunkplan.ops._boxes import unshrunk_sides
from chunkplan.ops._fields import PerPlane
from chunkplan.ops._hints import Hint, Usual


class SelectChannel(KernelOp):
    """One channel, by name or index, with the channel axis dropped. The others are not read."""

    name = "select_channel"
    _chooses_voxels = _changes_grid = _takes_complex = True

    channel: Annotated[Annotated[int, Field(ge=0)] | str, Hint.CHANNEL] = Field(
        examples=[0], kw_only=False, description="Its name, or its index counted from 0"
    )

    def _image(self, source: Image, site: Site) -> Image:
        return source

    def _detail(self, given: Detail, site: Site) -> Detail:
        return given

    def _regrid(self, site: Site) -> Regrid:
        axes = site.info.axes
        if "c" not in axes or len(axes) == 1:
            raise InputError(
                f"{self.name} needs a channel axis and another, but the axes are {''.join(axes)}"
            )
        index = channel_index(self.channel, site.info)
        return Regrid((1,) * (len(axes) - 1), (axes.index("c"), range(index, index + 1)))


class Downsample(KernelOp):
    """Make voxels larger: the mean of each box for an image, the mode for labels and masks.

    The least label wins a tie. A last box that overhangs the volume is padded, as for any op.

    Parameters
    ----------
    factor : int, str or tuple
        The box's side in voxels (``2``, ``(1, 4, 4)``), or the voxel size to come nearest to
        (``"1 um"``). Every level shrinks by the same factor.
    per_plane : bool, default False
        Leave z alone.
    """

    name = "downsample"
    _changes_grid = _pools = _keeps_range = True
    _is_linear = True

    factor: Annotated[BoxSize, Usual(1, 16)] = Field(
        description="Voxels per new voxel (2, or 1, 4, 4 per axis), or its size (1 um)",
        examples=[2],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def _image(self, source: Image, site: Site) -> Image:
        by_mode = site.info.kind != "image"
        image = pooled(source, self._regrid(site).factors, by_mode=by_mode)
        if image is source and not by_mode:
            return combined(cast, source, real_for(source.dtype))
        return image

    def _detail(self, given: Detail, site: Site) -> Detail | None:
        return super()._detail(given, site) if site.info.kind == "image" else None

    def _kind(self, site: Site) -> Kind:
        return site.info.kind

    def _keeps_dtype(self, site: Site) -> bool:
        return site.info.kind != "image"

    def _regrid(self, site: Site) -> Regrid:
        what = f"{self.name}'s factor"
        return Regrid(unshrunk_sides(self.factor, site, what, per_plane=self.per_plane))
