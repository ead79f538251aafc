"""How the first op of a stage may change the grid."""

from __future__ import annotations

from dataclasses import dataclass, replace

from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import whole

_PER_AXIS = ("shape", "chunks", "axes", "voxel_size", "offset", "units")


@dataclass(frozen=True)
class Regrid:
    factors: Shape
    """The input's voxels per voxel of the result, on each axis of the result."""
    dropped: tuple[int, int] | None = None
    """An axis of the input that the result lacks, and the position that it takes on it."""

    @property
    def changes_grid(self) -> bool:
        return self.dropped is not None or max(self.factors) > 1

    def source_box(self, box: Box) -> Box:
        """The part of the input that `box` of the result is made from; it may overhang."""
        if not self.changes_grid:
            return box
        start, stop = (list(map(int.__mul__, end, self.factors)) for end in (box.start, box.stop))
        if self.dropped is not None:
            axis, position = self.dropped
            start.insert(axis, position)
            stop.insert(axis, position + 1)
        return Box(start, stop)

    def source_shape(self, shape: Shape) -> Shape:
        return self.source_box(whole(shape)).shape

    def result_info(self, info: ArrayInfo) -> ArrayInfo:
        fields = {name: list(getattr(info, name)) for name in _PER_AXIS}
        if self.dropped is not None:
            for values in fields.values():
                del values[self.dropped[0]]
        for axis, factor in enumerate(self.factors):
            fields["shape"][axis] = -(-fields["shape"][axis] // factor)
            fields["offset"][axis] += fields["voxel_size"][axis] * (factor - 1) / 2
            fields["voxel_size"][axis] *= factor
        return replace(info, **fields)  # type: ignore[arg-type]
