"""The colours and the points of the objects in view, which are worked out off the GUI thread.

napari's own maps from an ID to a colour are slow with many IDs, and are compiled on the GUI thread.
So the labels on screen are painted here, and shown as an image over them.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QObject

from chunkplan._grid import Box
from chunkplan._viewer.markers import (
    CLEAR,
    NO_VALUE,
    PLAIN,
    REST_SECONDS,
    SELECTED,
    SELECTED_RIM,
    Dots,
    DotsLayer,
    Raster,
    RasterLayer,
    is_quick,
    thinned,
)
from chunkplan._viewer.napari_private import Layer, canvas_widget
from chunkplan._viewer.objects.jobs import Latest, Ticket
from chunkplan._viewer.objects.table import Histogram, Name, ObjectTable
from chunkplan._viewer.sight import Sight, Site, ends_of

_MAX_RASTER_PIXELS = 2**24


class Style(NamedTuple):
    """Which marks are wanted."""

    is_coloured: bool
    shows_points: bool
    selected: Name | None


class Marks:
    """The colours, the highlight and the points on the canvas. In 3D, points show all three."""

    def __init__(self, owner: QObject, on_done: Callable[[], None]) -> None:
        self.raster = Latest[Raster | None](owner, on_done)
        self.dots = Latest[Dots](owner, on_done)
        self.jobs: list[Latest[Any]] = [self.raster, self.dots]
        self.is_waiting = False
        """Whether there are points to place once the view is still."""
        self._sight: Sight | None = None
        self._moved_at = 0.0
        self._companions: tuple[RasterLayer, DotsLayer] | None = None

    @property
    def layers(self) -> list[Layer]:
        return [each.layer for each in self._companions or () if each.layer is not None]

    def take_removals(self) -> list[bool]:
        """Return whether the user has just removed the raster's layer, and that of the points."""
        if self._companions is None:
            return [False, False]
        removals = [each.was_removed for each in self._companions]
        for each in self._companions:
            if each.was_removed:
                each.remove()
        return removals

    def follow(
        self,
        site: Site | None,
        sight: Sight | None,
        table: ObjectTable | None,
        histogram: Histogram | None,
        style: Style,
    ) -> None:
        """Draw what has been worked out, and start on what has not."""
        if self._companions is not None and self._companions[0].site != site:
            self._remove()
        self.is_waiting = False
        if site is None or sight is None:
            return
        if sight != self._sight:
            self._sight = sight
            self._moved_at = time.monotonic()
        if self._companions is None:
            below = RasterLayer(site, "colours")
            self._companions = (below, DotsLayer(site, "points", below))
        raster_layer, dots_layer = self._companions
        is_coloured, shows_points, selected = style
        is_flat = len(sight.displayed) == 2
        wants_raster = is_flat and (is_coloured or selected is not None)
        shows_all = shows_points or (is_coloured and not is_flat)
        wants_dots = shows_all or (selected is not None and not is_flat)
        colouring = histogram if is_coloured else None
        is_ready = not is_coloured or (colouring is not None and colouring.table is table)

        picture = picture_of(site, sight) if wants_raster else None
        if picture is None or table is None:
            self.raster.clear()
        elif is_ready:
            paint = partial(raster_of, table, picture, colouring, selected)
            self.raster.want((sight.plane, table, picture, colouring, selected), paint)
        if not wants_dots or table is None:
            self.dots.clear()
        elif not is_quick(self.dots.value) and time.monotonic() - self._moved_at < REST_SECONDS:
            self.is_waiting = True
        elif is_ready:
            place = partial(dots_of, table, sight, colouring, selected, shows_all)
            self.dots.want((sight, table, colouring, selected, shows_all), lambda _: place())

        # After a pan the last raster is still right where it lies, but not in another plane.
        is_in_plane = self.raster.value is not None and self.raster.value_key[0] == sight.plane
        raster = self.raster.value if is_in_plane else None
        raster_layer.draw(raster) if wants_raster else raster_layer.remove()
        dots_layer.draw(self.dots.value) if wants_dots else dots_layer.remove()

    def close(self) -> None:
        """Remove the layers, unless their window has gone."""
        if self._companions and canvas_widget(self._companions[0].site.viewer) is not None:
            with suppress(RuntimeError):
                self._remove()

    def _remove(self) -> None:
        companions = self._companions or ()
        self._companions = None
        for job in self.jobs:
            job.clear()
        for each in companions:
            each.remove()


class Picture(NamedTuple):
    """The plane that a layer shows: a box of one of its levels."""

    level: int
    sight: Sight
    """In voxels of that level."""


def picture_of(site: Site, sight: Sight) -> Picture | None:
    """Return what a layer shows, if that is a plane."""
    if len(sight.displayed) != 2 or not site.layer.visible:
        return None
    if site.live_layers is None:
        return Picture(0, sight)
    viewport = site.live_layers.live_of(site.layer).screen.viewport
    if viewport is None:
        return None
    frame = viewport.frame
    ends = ends_of(frame.box, frame.stage.axes)
    # With async slicing, the frame may still be that of other axes.
    if any(stop - start > 1 for a, (start, stop) in ends.items() if a not in sight.displayed):
        return None
    return Picture(frame.level, Sight(ends, sight.displayed))


def raster_of(
    table: ObjectTable,
    picture: Picture,
    colouring: Histogram | None,
    selected: Name | None,
    ticket: Ticket,
) -> Raster | None:
    """Paint the objects of a picture in the shades of a column, and outline the selected one."""
    labels = table.labels
    finest = labels.info()
    info = labels.info(picture.level)
    letters = picture.sight.displayed
    if not set(letters) <= set(info.axes):
        return None
    step = np.divide(finest.shape, info.shape)
    box = picture.sight.box_in(info)
    if colouring is None and selected is not None:
        box = _around_rows(table, [table.row_of(selected)], box, step)
    elif picture.level:
        # A coarse level of a mask's labels is made from all the voxels under it.
        box = _around_rows(table, slice(None), box, step)
    if not 0 < box.size <= _MAX_RASTER_PIXELS:
        return None
    ids = table.read(picture.level, box, ticket)
    shades = np.full(box.shape, CLEAR, np.uint8)
    times = np.zeros((1,) * ids.ndim, int)
    if "t" in info.axes:
        times = np.ogrid[box.slices][info.axes.index("t")]
    if colouring is not None:
        for t in times.ravel().tolist():
            is_inside = (ids != 0) & (times == t)
            # The row -1 is that of an object that the table lacks.
            known = np.append(colouring.row_shades, NO_VALUE)
            shades[is_inside] = known[table.rows_of(t, ids[is_inside])]
    axes = [info.axes.index(letter) for letter in letters]
    shape = [box.shape[axis] for axis in axes]
    plane = shades.reshape(shape)
    if selected is not None:
        is_own = ((ids == selected.label) & (times == selected.t)).reshape(shape)
        plane[is_own] = SELECTED
        plane[_rim(is_own)] = SELECTED_RIM
    origin = np.multiply(box.start, step) + (step - 1) / 2
    return Raster(plane, letters, origin[axes], step[axes])


def _around_rows(table: ObjectTable, rows: Any, box: Box, step: NDArray[Any]) -> Box:
    """Return the part of a level's box that some rows' objects lie in, with room for a rim."""
    start = list(box.start)
    stop = list(box.stop if len(table) else box.start)
    for axis, letter in enumerate(table.labels.info().axes):
        if letter in "zyx" and len(table):
            low = table.columns[f"start-{letter}"][rows].min() / step[axis]
            high = table.columns[f"stop-{letter}"][rows].max() / step[axis]
            start[axis] = max(start[axis], int(low) - 2)
            stop[axis] = max(min(stop[axis], int(high) + 3), start[axis])
    return Box(start, stop)


def _rim(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels just outside a mask."""
    padded = np.pad(mask, 1)
    beside = padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    rim: NDArray[np.bool_] = beside & ~mask
    return rim


def dots_of(
    table: ObjectTable,
    sight: Sight,
    colouring: Histogram | None,
    selected: Name | None,
    shows_all: bool,
) -> Dots:
    """Return a point for each object in sight, or only for the selected one.

    It lies at the centroid, but in the plane on screen, so that every plane of an object shows it.
    """
    rows = table.rows_touching(sight.box_in(table.labels.info()))
    own = None if selected is None else table.row_of(selected)
    last = rows[rows == own]
    others = rows[rows != own] if shows_all else rows[:0]
    shown = np.concatenate([others[thinned(len(others))], last])
    shades = colouring.row_shades[shown] if colouring else np.full(len(shown), PLAIN, np.uint8)
    shades[shown == own] = SELECTED
    positions = table.centres_of(shown)
    if "t" in table.columns:
        positions["t"] = table.columns["t"][shown]
    for letter, (start, _) in sight.ends.items():
        if letter not in sight.displayed:
            positions[letter] = np.full(len(shown), start)
    return Dots(positions, shades, len(others) + len(last))
