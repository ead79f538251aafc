"""Draw marked chunks, off the GUI thread: tinted rectangles in 2D, boxes in 3D."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.plan import StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Shape
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.overlay import colouring
from chunkplan._viewer.overlay.colouring import (
    CLEAR,
    FACE,
    FILL,
    LINE,
    LOOKS,
    REGION,
    CallColours,
    Colouring,
    Lattice,
    Marks,
    Painted,
    Patch,
    by_state,
    cells,
    coverage,
    shade,
)

if TYPE_CHECKING:
    from chunkplan._viewer.snapshot import PlanOptions

# --- Draw marked chunks: tinted rectangles in 2D, boxes in 3D.
#
# 2D is a raster because vispy links a mesh's shaders anew, for 20 ms, whenever its data change.

_LINE_PIXELS = 1.25
# A raster reaches this many lines' widths past the view at least, and moves in such steps.
_MARGIN_LINES = 128
# However far one zooms out, a cell does not vanish.
_MIN_CELL_LINES = 3


@dataclass(frozen=True)
class Sheet:
    """What is drawn on. All is per displayed axis."""

    axes: tuple[int, ...]
    shape: Shape
    """Of the layer."""
    voxels_per_pixel: tuple[float, ...]
    origin: tuple[float, ...]
    step: tuple[float, ...]
    """A position in the data, times this, plus `origin`, is in the layer's voxels."""
    size: Shape
    """Of a raster; of the layer in 3D."""

    @classmethod
    def under(
        cls, view: NDArray[Any], axes: tuple[int, ...], shape: Shape, scale: tuple[float, ...]
    ) -> Sheet:
        """`view` is the low and the high corner of what is on screen, in the layer's voxels."""
        if len(axes) > 2:
            return cls(axes, shape, scale, (0.0,) * 3, (1.0,) * 3, shape)
        last_voxel = np.array(shape) - 1
        # A whole number of pixels spans the image, so that its border is drawn and not overshot.
        count = np.maximum(last_voxel // (_LINE_PIXELS * np.array(scale)), 1)
        step = np.maximum(last_voxel, 1e-3) / count
        ends = view / shape * count
        first, last = np.clip((ends // _MARGIN_LINES + [[-1], [2]]) * _MARGIN_LINES, 0, count)
        origin = (first + 0.5) * step
        size = (last - first).astype(int)
        return cls(axes, shape, scale, *(tuple(each.tolist()) for each in (origin, step, size)))

    def serves(self, wanted: Sheet, view: NDArray[Any]) -> bool:
        """Whether it can stay in place of another. Moving it costs far more than colouring it."""
        if replace(wanted, origin=self.origin, size=self.size) != self:
            return False
        low, high = self.bounds
        margin = _MARGIN_LINES / 2 * np.array(self.step)
        near, far = np.clip(view + np.array([-margin, margin]), 0, np.array(self.shape) - 1)
        return bool((low <= near + 1e-6).all() and (high >= far - 1e-6).all())

    @property
    def bounds(self) -> NDArray[Any]:
        ends = np.array([np.zeros(len(self.axes)), self.size]) - 0.5
        bounds: NDArray[Any] = self.origin + ends * self.step
        return bounds


@dataclass(frozen=True)
class Scene:
    """Equal to another if it would look the same."""

    sheet: Sheet
    marks: tuple[Marks, ...]
    """Back to front."""
    region: Box | None = None
    """In the layer's voxels."""

    def patches(self) -> Iterator[Patch]:
        sheet = self.sheet
        found = [
            patch
            for marks in self.marks
            for patch in cells(marks, sheet.axes, sheet.voxels_per_pixel, sheet.bounds)
        ]
        if self.region is not None:
            ends = np.take([self.region.start, self.region.stop], sheet.axes, axis=1) - 0.5
            found.append(Patch(REGION, ends[:1], ends[1:]))
        # Voxel centres bound the layer's extent, which the overlay must not change.
        last = np.array(sheet.shape) - 1
        return (Patch(look, low.clip(0, last), high.clip(0, last)) for look, low, high in found)


@dataclass(frozen=True)
class Drawing:
    scene: Scene
    data: tuple[NDArray[Any], ...] = field(compare=False)
    """A raster of shades; or vertices, faces and the vertices' shades."""


def draw(scene: Scene) -> Drawing:
    return Drawing(scene, (_raster(scene),) if len(scene.sheet.axes) == 2 else _mesh(scene))


def _raster(scene: Scene) -> NDArray[Any]:
    sheet = scene.sheet
    raster = np.full(sheet.size, CLEAR, np.uint8)
    first = np.divide(sheet.origin, sheet.step) - 0.5
    for look, low, high in scene.patches():
        width = LOOKS[look].lines
        line = shade(look, LINE)
        fill = shade(look, FILL)
        start = np.rint(low / sheet.step - first)
        stop = np.rint(high / sheet.step - first)
        start = np.minimum(start, stop - _MIN_CELL_LINES)
        stop = np.where(low == 0, np.maximum(stop, _MIN_CELL_LINES - first), stop)
        corners = np.maximum(np.hstack([start, stop]), -width).astype(int)
        for top, left, bottom, right in corners[(stop > 0).all(axis=1)].tolist():
            inside = np.s_[
                top + width : max(bottom - width, 0), left + width : max(right - width, 0)
            ]
            under = fill if LOOKS[look].fill_opacity else raster[inside].copy()
            raster[max(top, 0) : bottom, max(left, 0) : right] = line
            raster[inside] = under
    return raster


def _mesh(scene: Scene) -> tuple[NDArray[Any], ...]:
    parts = [(CLEAR, np.zeros((1, 4, 3)))]
    line = _LINE_PIXELS * np.array(scene.sheet.voxels_per_pixel)
    for look, low, high in scene.patches():
        width = np.minimum(line * LOOKS[look].lines, (high - low) / 2)
        for a, b, across in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            for side in (low, high):
                start = low.copy()
                start[:, across] = side[:, across]
                if LOOKS[look].fill_opacity:
                    parts.append((shade(look, FACE), _rectangles(start, high, a, b)))
                parts.append((shade(look, LINE), _outlines(start, high, width, a, b)))
    vertices = np.concatenate([quads for _, quads in parts]).reshape(-1, 3)
    shades = np.concatenate([np.full(4 * len(quads), value, np.float32) for value, quads in parts])
    faces = np.arange(0, len(vertices), 4)[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    return vertices, faces.reshape(-1, 3), shades


def _rectangles(low: NDArray[Any], high: NDArray[Any], a: int, b: int) -> NDArray[Any]:
    """From `low` to `high` on the axes `a` and `b`, and at `low` on the third."""
    corners = np.repeat(low[:, None], 4, axis=1)
    corners[:, 1:3, a] = high[:, None, a]
    corners[:, 2:, b] = high[:, None, b]
    return corners


def _outlines(
    low: NDArray[Any], high: NDArray[Any], width: NDArray[Any], a: int, b: int
) -> NDArray[Any]:
    """A thin strip inside each edge, so that neighbours' outlines do not overlap."""
    strips = []
    for axis in (a, b):
        near_high = high.copy()
        far_low = low.copy()
        near_high[:, axis] = low[:, axis] + width[:, axis]
        far_low[:, axis] = high[:, axis] - width[:, axis]
        strips += [_rectangles(low, near_high, a, b), _rectangles(far_low, high, a, b)]
    return np.concatenate(strips)


# --- Decide what the overlay shows. It runs off the GUI thread.

# What a view is taken to span until the canvas says.
_NOMINAL_PIXELS = 700


@dataclass(frozen=True)
class Canvas:
    axes: tuple[int, ...]
    voxels_per_pixel: Mapping[int, float]


class Painter:
    def __init__(self) -> None:
        self._calls = CallColours()
        self._last: Drawing | None = None

    def paint(
        self,
        canvas: Canvas,
        pipeline: Pipeline,
        view: Box,
        level: ArrayInfo,
        shown: tuple[Stage, StagePlan] | None,
        plan_options: PlanOptions,
        reads: Sequence[StagePlan],
    ) -> tuple[Painted | None, Drawing]:
        """`view` is what is on screen, in level-0 voxels. `reads` are the selection's."""
        finest = pipeline.info()
        backend = pipeline.engine.backend
        corners = np.array([view.start, view.stop])
        marks: list[Marks] = []
        painted = None
        if plan_options.colouring is Colouring.COVERAGE:
            output = pipeline.node
            named = (
                n for n in output.upstream if output.names[n.lineage] == plan_options.stage_name
            )
            marks += coverage(next(named, output), finest, view, canvas.axes, backend)
        elif shown is not None:
            stage, plan = shown
            lattice = Lattice.of(stage.info, plan.chunks, level, finest)
            painted = Painted(stage, plan, lattice, view)
            colour = self._calls.of if plan_options.colouring is Colouring.CALL else by_state
            marks.append(Marks(lattice, colour(stage, plan, backend)))
        if (pick := plan_options.selected) is not None:
            # Choosing a stage further up shows what the chunk takes of that one.
            keys = {each.key for each in reads if each.name == plan_options.stage_name}
            keys = keys or {each.key for each in pick.stage.inputs}
            for each in (each for each in reads if each.key in keys):
                lattice = Lattice.of(each.info, each.chunks, level, finest)
                marks.append(Marks(lattice, ((colouring.READ, each.asked),)))
            own = ChunkSet.of_indices([pick.index])
            marks.append(Marks(pick.lattice, ((colouring.SELECTED, own),)))
        sheet = _sheet(canvas, finest, corners[:, canvas.axes])
        if self._last is not None and self._last.scene.sheet.serves(sheet, corners[:, canvas.axes]):
            sheet = self._last.scene.sheet
        scene = Scene(sheet, tuple(marks), plan_options.region.box if plan_options.region else None)
        if self._last is None or self._last.scene != scene:
            self._last = draw(scene)
        return painted, self._last


def _sheet(canvas: Canvas, finest: ArrayInfo, view: NDArray[Any]) -> Sheet:
    sizes = np.take(finest.voxel_size, canvas.axes)
    nominal = max((sizes * (view[1] - view[0])).max(), sizes.max()) / _NOMINAL_PIXELS / sizes
    scale = tuple(map(canvas.voxels_per_pixel.get, canvas.axes, nominal.tolist()))
    return Sheet.under(view, canvas.axes, tuple(finest.shape[a] for a in canvas.axes), scale)
