"""Decide what the overlay shows. It runs off the GUI thread."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.plan import StagePlan
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.chunk_facts import Painted
from chunkplan._viewer.overlay import looks
from chunkplan._viewer.overlay.cells import Lattice, Marks
from chunkplan._viewer.overlay.colouring import CallColours, Colouring, by_state, coverage
from chunkplan._viewer.overlay.drawing import Drawing, Scene, Sheet, draw

if TYPE_CHECKING:
    from chunkplan._viewer.survey import Wish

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
        wish: Wish,
        reads: Sequence[StagePlan],
    ) -> tuple[Painted | None, Drawing]:
        """`view` is what is on screen, in level-0 voxels. `reads` are the selection's."""
        finest, driver = pipeline.info(), pipeline.engine._driver
        corners = np.array([view.start, view.stop])
        marks: list[Marks] = []
        painted = None
        if wish.colouring is Colouring.COVERAGE:
            output = pipeline._node
            named = (n for n in output.upstream if output.names[n.lineage] == wish.stage_name)
            marks += coverage(next(named, output), finest, view, canvas.axes, driver)
        elif shown is not None:
            stage, plan = shown
            lattice = Lattice.of(stage.info, plan.chunks, level, finest)
            painted = Painted(stage, plan, lattice, view)
            colour = self._calls.of if wish.colouring is Colouring.CALL else by_state
            marks.append(Marks(lattice, colour(stage, plan, driver)))
        if (pick := wish.selected) is not None:
            # Choosing a stage further up shows what the chunk takes of that one.
            keys = {each._key for each in reads if each.name == wish.stage_name}
            keys = keys or {each.key for each in pick.stage.inputs}
            for each in (each for each in reads if each._key in keys):
                lattice = Lattice.of(each._info, each.chunks, level, finest)
                marks.append(Marks(lattice, ((looks.READ, each.asked),)))
            own = ChunkSet.of_indices([pick.index])
            marks.append(Marks(pick.lattice, ((looks.SELECTED, own),)))
        sheet = _sheet(canvas, finest, corners[:, canvas.axes])
        if self._last is not None and self._last.scene.sheet.serves(sheet, corners[:, canvas.axes]):
            sheet = self._last.scene.sheet
        scene = Scene(sheet, tuple(marks), wish.region.box if wish.region else None)
        if self._last is None or self._last.scene != scene:
            self._last = draw(scene)
        return painted, self._last


def _sheet(canvas: Canvas, finest: ArrayInfo, view: NDArray[Any]) -> Sheet:
    sizes = np.take(finest.voxel_size, canvas.axes)
    nominal = max((sizes * (view[1] - view[0])).max(), sizes.max()) / _NOMINAL_PIXELS / sizes
    scale = tuple(map(canvas.voxels_per_pixel.get, canvas.axes, nominal.tolist()))
    return Sheet.under(view, canvas.axes, tuple(finest.shape[a] for a in canvas.axes), scale)
