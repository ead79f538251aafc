"""How a box of an op's result maps to the box of an input that it is made from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import known_channels

PER_AXIS = ("shape", "chunks", "axes", "voxel_size", "offset", "units")


@dataclass(frozen=True)
class Regrid:
    factors: Shape
    """The input's voxels per voxel of the result, on each axis of the result."""
    dropped: tuple[int, range] | None = None
    """An axis of the input that the result lacks, and what every box reads of it."""
    added: int | None = None
    """An axis of the result that the input lacks. Each chunk has all of it."""
    margins: tuple[Shape, Shape] | None = None
    """What is read besides, before and after, on each axis of the input."""

    @property
    def changes_grid(self) -> bool:
        return self.dropped is not None or self.added is not None or max(self.factors) > 1

    @cached_property
    def is_identity(self) -> bool:
        return not self.changes_grid and self.margins is None

    @property
    def result_axes(self) -> list[int | None]:
        """The one that each axis of the input runs along."""
        axes: list[int | None] = [i for i in range(len(self.factors)) if i != self.added]
        if self.dropped is not None:
            axes.insert(self.dropped[0], None)
        return axes

    def with_margins(self, before: Shape, after: Shape) -> Regrid:
        return replace(self, margins=(before, after))

    def input_box(self, box: Box) -> Box:
        """The part of the input that `box` of the result is made from; it may overhang."""
        if self.is_identity:
            return box
        start, stop = (list(map(int.__mul__, end, self.factors)) for end in (box.start, box.stop))
        if self.added is not None:
            del start[self.added], stop[self.added]
        if self.dropped is not None:
            axis, positions = self.dropped
            start.insert(axis, positions.start)
            stop.insert(axis, positions.stop)
        if self.margins is None:
            return Box(start, stop)
        before, after = self.margins
        return Box(list(map(int.__sub__, start, before)), list(map(int.__add__, stop, after)))

    def source_shape(self, shape: Shape) -> Shape:
        return self.input_box(whole(shape)).shape

    def source_tile(self, tile: Shape, within: Shape | None = None) -> Shape:
        """What a tile covers of the input, with no margins."""
        sides = (self if self.margins is None else replace(self, margins=None)).source_shape(tile)
        return tuple(map(min, sides, within or sides))

    def spanning(self, chunks: Shape, shape: Shape) -> Shape:
        """These chunks of the result, but whole on the added axis."""
        return tuple(shape[i] if i == self.added else side for i, side in enumerate(chunks))

    def result_info(self, info: ArrayInfo, channels: int = 1) -> ArrayInfo:
        """`channels` is the length of the added axis."""
        fields = {name: list(getattr(info, name)) for name in PER_AXIS}
        for values, new in zip(fields.values(), (channels, channels, "c", 1, 0, None), strict=True):
            if self.dropped is not None:
                del values[self.dropped[0]]
            if self.added is not None:
                values.insert(self.added, new)
        for axis, factor in enumerate(self.factors):
            fields["shape"][axis] = -(-fields["shape"][axis] // factor)
            fields["offset"][axis] += fields["voxel_size"][axis] * (factor - 1) / 2
            fields["voxel_size"][axis] *= factor
        kept = known_channels(info)
        if self.dropped is not None:
            kept = tuple(kept[i] for i in self.dropped[1] if kept and self.added is None)
        return replace(info, _channels=kept, **fields)  # type: ignore[arg-type]


def channel_place(axes: tuple[str, ...]) -> int:
    """Where it is, or else first: napari lines layers up by their last axes."""
    return axes.index("c") if "c" in axes else 0


def with_channels(info: ArrayInfo, count: int | None, factors: Shape | None = None) -> Regrid:
    """All of the input's channels make `count`, or with None a result that has no such axis.

    `factors` has one for each axis of the input.
    """
    kept, dropped = list(factors or (1,) * len(info.axes)), None
    axis = channel_place(info.axes)
    if "c" in info.axes:
        dropped = (axis, range(info.shape[axis]))
        del kept[axis]
    if count is None:
        return Regrid(tuple(kept), dropped)
    return Regrid((*kept[:axis], 1, *kept[axis:]), dropped, axis)
