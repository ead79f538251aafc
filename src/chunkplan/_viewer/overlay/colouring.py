"""Draw sets of chunks in colour: tinted rectangles in 2D, boxes in 3D.

A `Scene` says what to draw, and `draw` turns it into arrays for a napari layer, off the GUI thread.
2D is a raster because vispy links a mesh's shaders anew, for 20 ms, whenever its data change.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import ArrayInfo, Box, ChunkSet, Shape
from chunkplan._grid.box import intersect


class Style(NamedTuple):
    """How a chunk is drawn. With a `fill_opacity` of 0, what is under it stays."""

    label: str
    colour: str
    fill_opacity: float
    line_opacity: float
    line_width: int = 1


# Okabe and Ito's palette, which stays distinct with colour blindness. Least urgent first.
STATES = (
    Style("held", "#009E73", 0.05, 0.75),
    Style("prefetched", "#CC79A7", 0.08, 0.8),
    Style("to compute", "#56B4E9", 0.22, 0.8),
    Style("running", "#F0E442", 0.35, 0.95),
    Style("failed", "#D55E00", 0.45, 1.0),
)
# Mostly Paul Tol's colours, ordered so that those of successive calls differ most.
_CALL_COLOURS = "4477AA EE6677 228833 CCBB44 AA3377 66CCEE EE7733 44AA99 7766DD BBCC33 FFAABB"
STYLES = (
    *STATES,
    Style("held in this plane", "#009E73", 0.45, 0.9),
    Style("in other planes", "#9999AA", 0.25, 0.6),
    Style("no call yet", "#999999", 0.02, 0.5),
    Style("read by the selection", "#E69F00", 0.25, 1.0, line_width=2),
    Style("selected", "#FFFFFF", 0, 1.0, line_width=2),
    Style("region", "#FFFFFF", 0, 1.0),
    *(Style("call", f"#{colour}", 0.4, 0.9) for colour in _CALL_COLOURS.split()),
)
# A style is passed around as its index.
HELD, PREFETCHED, TO_COMPUTE, RUNNING, FAILED = range(len(STATES))
COVERED, ELSEWHERE, NO_CALL, READ, SELECTED, REGION, *CALLS = range(len(STATES), len(STYLES))

# A drawing holds shades: one for each part of each style, and one that is clear.
FILL, LINE, FACE = range(3)
CLEAR = 1
SHADE_LIMITS = (0, 2 * (1 + 3 * len(STYLES)))
# In 3D one looks through many faces at once, so each has this share of the fill's opacity.
_FACE_OPACITY = 1 / 8

_LINE_PIXELS = 1.25
# A view is taken to span this until the canvas says otherwise.
_NOMINAL_PIXELS = 700
# A raster reaches this many lines' widths past the view at least, and moves in such steps.
_MARGIN_LINES = 128
# However far one zooms out, a cell does not vanish.
_MIN_CELL_LINES = 3
# Chunks that would be narrower or more numerous than this, in 2D or 3D, are merged into cells.
_MIN_CELL_PIXELS = {2: 12, 3: 90}
_MAX_CELLS = {2: 1500, 3: 500}


def shade(style: int, part: int) -> int:
    """Return the value that `colour_table` colours so. It lies in the middle of its band."""
    return CLEAR + 2 * (1 + 3 * style + part)


def colour_table() -> NDArray[Any]:
    """Return RGBA colours for equal bands of `SHADE_LIMITS`."""
    table = [[0.0] * 4]
    for style in STYLES:
        colour = [byte / 255 for byte in bytes.fromhex(style.colour[1:])]
        opacities = (style.fill_opacity, style.line_opacity, style.fill_opacity * _FACE_OPACITY)
        table += [[*colour, opacity] for opacity in opacities]
    return np.array(table)


class Lattice(NamedTuple):
    """Where a stage's chunks lie, for each axis of the result, in its level-0 voxels."""

    stage_axes: tuple[int | None, ...]
    """The stage's own number for each axis, or None if it lacks that axis."""
    sides: tuple[float, ...]

    @classmethod
    def of(cls, stage: ArrayInfo, chunks: Shape, level: ArrayInfo, finest: ArrayInfo) -> Lattice:
        """Lay out a stage. `level` is the result at the level that the stage serves."""

        def side(axis: int, own: int | None) -> float:
            if own is None:
                return finest.shape[axis]
            # The last voxel of a coarser grid may overhang the level.
            ratio = level.voxel_size[axis] / stage.voxel_size[own]
            length = level.shape[axis] * ratio
            if abs(length - stage.shape[own]) > max(ratio, 1):
                # A field may have other units, or no calibration.
                length = stage.shape[own]
            return chunks[own] * finest.shape[axis] / length

        axes = [stage.axes.index(each) if each in stage.axes else None for each in finest.axes]
        return cls(tuple(axes), tuple(side(axis, own) for axis, own in enumerate(axes)))

    def projected(self, chunks: ChunkSet, axes: Sequence[int]) -> ChunkSet:
        """Return the chunks as they are seen along every axis but `axes`."""
        own = [self.stage_axes[axis] for axis in axes]
        spans = {
            Box(
                [0 if axis is None else span.start[axis] for axis in own],
                [1 if axis is None else span.stop[axis] for axis in own],
            )
            for span in chunks.spans()
        }
        return ChunkSet.of_spans(spans)


class Marks(NamedTuple):
    """Chunks of one stage, by style. Where they lie behind one another, a later style shows."""

    lattice: Lattice
    chunks: Sequence[tuple[int, ChunkSet]]


class Canvas(NamedTuple):
    """The displayed axes, and the zoom on those of them where it is known."""

    axes: tuple[int, ...]
    voxels_per_pixel: Mapping[int, float]


@dataclass(frozen=True)
class Area:
    """The part of a layer that is drawn on. Each field has an entry for each displayed axis."""

    axes: tuple[int, ...]
    layer_shape: Shape
    voxels_per_pixel: tuple[float, ...]
    origin: tuple[float, ...]
    step: tuple[float, ...]
    """A position in the drawing, times this, plus `origin`, is in the layer's voxels."""
    size: Shape
    """The shape of the raster, or in 3D of the layer."""

    @classmethod
    def around(cls, view: Box, canvas: Canvas, finest: ArrayInfo, last: Area | None) -> Area:
        """Return an area that covers `view`: the `last` if it does, since moving one is slow."""
        axes = canvas.axes
        shape = tuple(finest.shape[axis] for axis in axes)
        corners = np.take([view.start, view.stop], axes, axis=1)
        sizes = np.take(finest.voxel_size, axes)
        width = max((sizes * (corners[1] - corners[0])).max(), sizes.max())
        scale = tuple(map(canvas.voxels_per_pixel.get, axes, width / _NOMINAL_PIXELS / sizes))
        if len(axes) > 2:
            return cls(axes, shape, scale, (0.0,) * 3, (1.0,) * 3, shape)
        last_voxel = np.array(shape) - 1
        # A whole number of pixels spans the image, so that its border is drawn and not overshot.
        count = np.maximum(last_voxel // (_LINE_PIXELS * np.array(scale)), 1)
        step = np.maximum(last_voxel, 1e-3) / count
        ends = corners / shape * count
        start, stop = np.clip((ends // _MARGIN_LINES + [[-1], [2]]) * _MARGIN_LINES, 0, count)
        origin = (start + 0.5) * step
        size = (stop - start).astype(int)
        area = cls(axes, shape, scale, *(tuple(each.tolist()) for each in (origin, step, size)))
        if last is None or replace(area, origin=last.origin, size=last.size) != last:
            return area
        margin = _MARGIN_LINES / 2 * step
        near, far = np.clip(corners + np.array([-margin, margin]), 0, last_voxel)
        low, high = last.bounds
        return last if (low <= near + 1e-6).all() and (high >= far - 1e-6).all() else area

    @property
    def bounds(self) -> NDArray[Any]:
        """The low and the high corner, in the layer's voxels."""
        ends = np.array([np.zeros(len(self.axes)), self.size]) - 0.5
        return np.asarray(self.origin + ends * self.step)


class Patch(NamedTuple):
    """Cells of one style, as their low and high corners in the layer's voxels."""

    style: int
    low: NDArray[Any]
    high: NDArray[Any]


class Scene(NamedTuple):
    """All that decides how the overlay looks: marks from back to front, and a box to outline."""

    area: Area
    marks: Sequence[Marks]
    region: Box | None = None

    def patches(self) -> Iterator[Patch]:
        area = self.area
        patches: list[Patch] = []
        for marks in self.marks:
            patches += cells(marks, area.axes, area.voxels_per_pixel, area.bounds)
        if self.region is not None:
            ends = np.take([self.region.start, self.region.stop], area.axes, axis=1) - 0.5
            patches.append(Patch(REGION, ends[:1], ends[1:]))
        # Voxel centres bound the layer's extent, which the overlay must not change.
        last = np.array(area.layer_shape) - 1
        return (Patch(style, low.clip(0, last), high.clip(0, last)) for style, low, high in patches)


class Drawing(NamedTuple):
    """A scene as a raster of shades; or in 3D as vertices, faces and the vertices' shades."""

    scene: Scene
    data: tuple[NDArray[Any], ...]


def draw(scene: Scene) -> Drawing:
    return Drawing(scene, (_raster(scene),) if len(scene.area.axes) == 2 else _mesh(scene))


def cells(
    marks: Marks, axes: Sequence[int], voxels_per_pixel: Sequence[float], within: NDArray[Any]
) -> Iterator[Patch]:
    """Yield the cells that show `marks`, between the low and the high corner of `within`."""
    chunk = np.take(marks.lattice.sides, axes)
    first, last = (within // chunk).astype(int)
    window = Box(first.tolist(), (last + 1).tolist())
    shown: list[tuple[int, ChunkSet]] = []
    for style, chunks in reversed(marks.chunks):
        flat = marks.lattice.projected(chunks, axes)
        flat = ChunkSet.of_spans(intersect(span, window) for span in flat.spans())
        for _, in_front in shown:
            flat = flat.without(in_front)
        if flat:
            shown.append((style, flat))
    chunk_pixels = chunk / voxels_per_pixel
    merged = np.ceil(_MIN_CELL_PIXELS[len(axes)] / chunk_pixels).astype(int)
    while sum(len(flat) for _, flat in shown) / merged.prod(dtype=float) > _MAX_CELLS[len(axes)]:
        merged[np.argmin(merged * chunk_pixels)] *= 2
    for style, flat in reversed(shown):
        corners = np.concatenate([_cut(span, merged) for span in flat.spans()])
        yield Patch(style, *(corners.transpose(2, 0, 1) * chunk - 0.5))


def _cut(span: Box, cell_shape: NDArray[Any]) -> NDArray[Any]:
    """Cut a span into cells. The result is in chunks, by cell, axis, and start or stop."""
    along = [
        itertools.pairwise([start, *range((start // step + 1) * step, stop, step), stop])
        for start, stop, step in zip(span.start, span.stop, cell_shape.tolist(), strict=True)
    ]
    return np.array(list(itertools.product(*along)))


def _raster(scene: Scene) -> NDArray[Any]:
    area = scene.area
    raster = np.full(area.size, CLEAR, np.uint8)
    first = np.divide(area.origin, area.step) - 0.5
    for style, low, high in scene.patches():
        width = STYLES[style].line_width
        line = shade(style, LINE)
        fill = shade(style, FILL)
        start = np.rint(low / area.step - first)
        stop = np.rint(high / area.step - first)
        start = np.minimum(start, stop - _MIN_CELL_LINES)
        stop = np.where(low == 0, np.maximum(stop, _MIN_CELL_LINES - first), stop)
        corners = np.maximum(np.hstack([start, stop]), -width).astype(int)
        for top, left, bottom, right in corners[(stop > 0).all(axis=1)].tolist():
            inside = np.s_[
                top + width : max(bottom - width, 0), left + width : max(right - width, 0)
            ]
            under = fill if STYLES[style].fill_opacity else raster[inside].copy()
            raster[max(top, 0) : bottom, max(left, 0) : right] = line
            raster[inside] = under
    return raster


def _mesh(scene: Scene) -> tuple[NDArray[Any], ...]:
    parts = [(CLEAR, np.zeros((1, 4, 3)))]
    line = _LINE_PIXELS * np.array(scene.area.voxels_per_pixel)
    for style, low, high in scene.patches():
        width = np.minimum(line * STYLES[style].line_width, (high - low) / 2)
        for a, b, across in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            for side in (low, high):
                start = low.copy()
                start[:, across] = side[:, across]
                if STYLES[style].fill_opacity:
                    parts.append((shade(style, FACE), _rectangles(start, high, a, b)))
                # A thin strip lies inside each edge, so that neighbours' outlines do not overlap.
                for is_thin in np.eye(3, dtype=bool)[[a, b]]:
                    near = _rectangles(start, np.where(is_thin, start + width, high), a, b)
                    far = _rectangles(np.where(is_thin, high - width, start), high, a, b)
                    parts += [(shade(style, LINE), near), (shade(style, LINE), far)]
    vertices = np.concatenate([quads for _, quads in parts]).reshape(-1, 3)
    shades = np.concatenate([np.full(4 * len(quads), value, np.float32) for value, quads in parts])
    faces = np.arange(0, len(vertices), 4)[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    return vertices, faces.reshape(-1, 3), shades


def _rectangles(low: NDArray[Any], high: NDArray[Any], a: int, b: int) -> NDArray[Any]:
    """Return corners from `low` to `high` on the axes `a` and `b`, and at `low` on the third."""
    corners = np.repeat(low[:, None], 4, axis=1)
    corners[:, 1:3, a] = high[:, None, a]
    corners[:, 2:, b] = high[:, None, b]
    return corners
