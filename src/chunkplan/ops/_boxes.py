"""The sides of the box that an op works over."""

from __future__ import annotations

from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, Site
from chunkplan._graph.sizes import BoxSize, in_voxels, short_unit
from chunkplan._grid import Shape
from chunkplan.ops._fields import PerPlane


class BoxOp(KernelOp):
    """An op over a box around each voxel.

    Parameters
    ----------
    size : int, str or tuple
        The box's side in level-0 voxels (``3``, ``(1, 5, 5)``) or physical (``"1 um"``). A side
        that comes to no whole number of voxels is taken to the nearest odd one. A physical size
        that comes to one voxel on every axis is refused.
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
    what = f"{name}'s size"
    if any(isinstance(each, str) for each in (size if isinstance(size, tuple) else (size,))):
        finest = Site(site.finest, site.finest, site.padding)
        _check_spans_voxels(size, finest, what, per_plane=per_plane)
    return _whole(in_voxels(size, site, what, per_plane=per_plane, untouched=1), site)


def _whole(sides: tuple[float, ...], site: Site) -> Shape:
    # Along an axis of one voxel, edge padding would only repeat that voxel.
    lengths = [2 if site.padding == "zero" else length for length in site.info.shape]
    return tuple(
        1 if length == 1 else int(side) if side >= 1 and side % 1 == 0 else 2 * int(side / 2) + 1
        for side, length in zip(sides, lengths, strict=True)
    )


def _check_spans_voxels(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> None:
    info = site.info
    if max(_whole(in_voxels(size, site, what, per_plane=per_plane, untouched=1), site)) > 1:
        return
    letters = "yx" if per_plane else "zyx"
    axes = [i for i, letter in enumerate(info.axes) if letter in letters and info.shape[i] > 1]
    if axes:
        voxel = " x ".join(f"{info.voxel_size[axis]:g}" for axis in axes)
        unit = short_unit(info.units[axes[-1]]) or ""
        raise InputError(
            f"{what} {size!r} comes to one voxel, of {voxel} {unit}, so its box holds no "
            "neighbour: give a size of at least two voxels, such as 3"
        )


def cut_sides(sides: Shape, site: Site) -> Shape:
    """Less what lies further out in the padding than any voxel needs to see all of its axis."""
    beyond = 1 if site.padding == "zero" else -1
    return tuple(min(s, 2 * n + beyond) for s, n in zip(sides, site.info.shape, strict=True))


def unshrunk_sides(size: BoxSize, site: Site, what: str, *, per_plane: bool) -> Shape:
    """As many voxels at every level as at level 0, but no more than the level has."""
    finest = Site(site.finest, site.finest, site.padding)
    sides = in_voxels(size, finest, what, per_plane=per_plane, untouched=1)
    return tuple(map(min, (max(round(side), 1) for side in sides), site.info.shape))
