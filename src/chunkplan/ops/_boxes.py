"""The sides of the box that an op works over."""

from __future__ import annotations

from pydantic import Field

from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.sizes import BoxSize, in_voxels
from chunkplan._grid import Shape
from chunkplan.ops._fields import PerPlane


class BoxOp(KernelOp):
    """An op over a box around each voxel.

    Parameters
    ----------
    size : int, str or tuple
        The box's side in level-0 voxels (``3``, ``(1, 5, 5)``) or physical (``"1 um"``). A side
        that comes to no whole number of voxels is taken to the nearest odd one.
    per_plane : bool, default False
        Leave z alone.
    """

    name = "op"

    size: BoxSize = Field(
        description="The box's side in voxels (3, or 1, 5, 5 per axis) or physical (1 um)",
        examples=[3],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def _sizes(self, site: Site) -> Shape:
        return box_sides(self.size, site, self.name, per_plane=self.per_plane)


def box_sides(size: BoxSize, site: Site, name: str, *, per_plane: bool) -> Shape:
    sides = in_voxels(size, site, f"{name}'s size", per_plane=per_plane, untouched=1)
    # Along an axis of one voxel, edge padding would only repeat that voxel.
    lengths = [2 if site.padding == "zero" else length for length in site.info.shape]
    return tuple(
        1 if length == 1 else int(side) if side >= 1 and side % 1 == 0 else 2 * int(side / 2) + 1
        for side, length in zip(sides, lengths, strict=True)
    )


def unshrunk_sides(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> Shape:
    """As many voxels at every level as at level 0, but no more than the level has."""
    finest = Site(site.finest, site.finest, site.padding)
    sides = in_voxels(size, finest, what, per_plane=per_plane, untouched=1)
    return tuple(map(min, (max(round(side), 1) for side in sides), site.info.shape))
