"""A table of objects as arrays, and what is worked out from one of its columns.

Nothing here knows of Qt. The functions go over every row, so the GUI thread calls none of them.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.objects.tiling import common_voxel_size
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import short_unit
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.markers import FIRST_SHADE, LAST_SHADE, NO_VALUE
from chunkplan._viewer.objects.jobs import Ticket

if TYPE_CHECKING:
    import pandas

STATUS = "status"
_MAX_BINS = 48
_MIN_BINS = 8
# A few giants must not leave all others one colour.
_COLOUR_PERCENTILES = (2, 98)


class Status(enum.IntEnum):
    """How much of an object its row describes."""

    WHOLE = 0
    CUT = 1
    """It reaches the edge of what was measured."""
    UNKNOWN = 2
    """Only the pass over the volume will tell what it is part of, or whether it stays."""


class Name(NamedTuple):
    """What tells one object from all others. IDs start again at each time point."""

    t: int
    label: int


@dataclass(frozen=True, eq=False)
class ObjectTable:
    """The columns of `measure`, by time point and then by ID. Part of a volume has a `STATUS`."""

    columns: Mapping[str, NDArray[Any]]
    labels: Pipeline
    """The frozen pipeline whose voxels are its IDs."""
    skipped_passes: tuple[Stage, ...] = ()
    """The passes without which its IDs are provisional."""
    stage: Stage | None = None
    """The stage that gave provisional IDs. One with other chunks would cut other objects."""
    note: str = ""

    def __len__(self) -> int:
        return len(self.columns["label"])

    @property
    def is_superseded(self) -> bool:
        """Whether its IDs are no longer those on screen: a census has come, or has gone."""
        if not self.skipped_passes:
            return self.labels.awaits_census
        return not all(each.is_pending for each in self.skipped_passes)

    @cached_property
    def partial_count(self) -> int:
        """The number of rows that are not `Status.WHOLE`."""
        return int(np.count_nonzero(self.columns.get(STATUS, 0)))

    def stage_for(self, level: int, box: Box) -> Stage:
        """Return a stage that has its IDs, and that starts no pass over the volume."""
        if self.stage is not None and not level:
            return self.stage
        return self.labels.stage_for(level, box, provisional=True)[0]

    def read(self, level: int, box: Box, ticket: Ticket) -> NDArray[Any]:
        return ticket.read(self.labels.engine.backend, self.stage_for(level, box), box)

    @property
    def spatial_letters(self) -> list[str]:
        return [letter for letter in self.labels.info().axes if letter in "zyx"]

    def rows_at(self, t: int) -> slice:
        if "t" not in self.columns:
            return slice(0, len(self))
        return slice(*np.searchsorted(self.columns["t"], [t, t + 1]).tolist())

    def rows_of(self, t: int, ids: NDArray[Any]) -> NDArray[np.intp]:
        """Return the row of each ID at a time point, or -1 if it has none."""
        rows = self.rows_at(t)
        known = self.columns["label"][rows]
        if not len(known):
            return np.full(ids.shape, -1)
        found = np.minimum(np.searchsorted(known, ids), len(known) - 1)
        return np.where(known[found] == ids, found + rows.start, -1)

    def row_of(self, name: Name) -> int | None:
        row = int(self.rows_of(name.t, np.array([name.label], self.columns["label"].dtype))[0])
        return None if row < 0 else row

    def name_of(self, row: int) -> Name:
        t = int(self.columns["t"][row]) if "t" in self.columns else 0
        return Name(t, int(self.columns["label"][row]))

    def bounds_of(self, row: int) -> dict[str, tuple[int, int]]:
        """Return the start and the stop of an object on each axis, time included."""
        bounds = {
            letter: (
                int(self.columns[f"start-{letter}"][row]),
                int(self.columns[f"stop-{letter}"][row]),
            )
            for letter in self.spatial_letters
        }
        if "t" in self.columns:
            t = self.name_of(row).t
            bounds["t"] = (t, t + 1)
        return bounds

    def centres_of(self, rows: Any) -> dict[str, NDArray[Any]]:
        """Return the centroids of some rows in voxels, by the letter of the axis."""
        info = self.labels.info()
        return {
            letter: (self.columns[f"centroid-{letter}"][rows] - offset) / size
            for letter, offset, size in zip(info.axes, info.offset, info.voxel_size, strict=True)
            if letter in "zyx"
        }

    def rows_touching(self, box: Box) -> NDArray[np.intp]:
        """Return the rows of the objects whose bounds overlap a box."""
        overlaps = np.full(len(self), box.size > 0)
        for letter, start, stop in zip(self.labels.info().axes, box.start, box.stop, strict=True):
            if letter == "t":
                overlaps &= (start <= self.columns["t"]) & (self.columns["t"] < stop)
            elif letter in "zyx":
                overlaps &= self.columns[f"start-{letter}"] < stop
                overlaps &= self.columns[f"stop-{letter}"] > start
        return np.flatnonzero(overlaps)

    def text(self, row: int, column: str) -> str:
        value = self.columns[column][row]
        if column == STATUS:
            return Status(value).name.lower()
        if column in ("label", "t"):
            return str(value)
        return f"{value:,}" if value.dtype.kind in "iu" else number_text(value)

    def unit(self, column: str) -> str:
        """Return a column's unit, or nothing if it is not known."""
        info = self.labels.info()
        kind, _, letter = column.partition("-")
        if kind in ("num_pixels", "start", "stop"):
            return "px"
        if kind == "centroid":
            return _unit_of(info, [info.axes.index(letter)])
        if kind != "area":
            return ""
        unit = _unit_of(info, [info.axes.index(each) for each in self.spatial_letters])
        return unit and unit + {2: "²", 3: "³"}.get(len(self.spatial_letters), "")

    def frame(self) -> pandas.DataFrame:
        """Return it to be saved. Provisional IDs must not pass for those of an export."""
        import pandas

        columns = dict(self.columns)
        if STATUS in columns:
            columns[STATUS] = np.array([each.name.lower() for each in Status], object)[
                columns[STATUS]
            ]
        names = {"label": "provisional_label"} if self.skipped_passes else {}
        return pandas.DataFrame({names.get(k, k): v for k, v in columns.items()}, copy=False)


def _unit_of(info: ArrayInfo, axes: list[int]) -> str:
    units = [info.units[axis] for axis in axes]
    if not any(units):
        return "px" if all(info.voxel_size[axis] == 1 for axis in axes) else ""
    if len(set(units)) > 1 and not all(map(short_unit, units)):
        return ""
    unit = units[0] if len(axes) == 1 else common_voxel_size(info)[1]
    return (short_unit(unit) or unit or "").replace("um", "µm")


def number_text(value: float) -> str:
    """Return a number with about five digits, and all of those before the point."""
    if not math.isfinite(value) or not 1e-3 <= abs(value) < 1e12:
        return f"{value:.4g}"
    return f"{value:,.{1 if abs(value) >= 1000 else 2 if abs(value) >= 1 else 4}f}"


class Order(NamedTuple):
    """A table's rows, sorted by a column."""

    table: ObjectTable
    rows: NDArray[np.intp]
    """The row at each position."""
    positions: NDArray[np.intp]
    """The position of each row."""


def order_by(table: ObjectTable, column: str, *, is_descending: bool) -> Order:
    """Sort a table. Ties keep their order, and NaN comes last, either way."""
    values = table.columns[column]
    if is_descending:
        values = -values if values.dtype.kind == "f" else ~values
    rows = np.argsort(values, kind="stable")
    positions = np.empty_like(rows)
    positions[rows] = np.arange(len(rows))
    return Order(table, rows, positions)


@dataclass(frozen=True, eq=False)
class Histogram:
    """How the values of a column spread, over the objects that are whole."""

    table: ObjectTable
    column: str
    counts: NDArray[Any]
    edges: NDArray[Any]
    median: float
    bin_shades: NDArray[np.uint8]
    row_shades: NDArray[np.uint8]


def histogram_of(table: ObjectTable, column: str) -> Histogram:
    values = table.columns[column].astype(float)
    is_counted = np.isfinite(values)
    if STATUS in table.columns:
        is_counted &= table.columns[STATUS] == Status.WHOLE
    counted = values[is_counted]
    row_shades = np.full(len(table), NO_VALUE, np.uint8)
    if not len(counted):
        nothing = np.empty(0, np.uint8)
        return Histogram(table, column, nothing, nothing, math.nan, nothing, row_shades)
    edges = _edges(counted, is_whole=table.columns[column].dtype.kind in "iu")
    low, median, high = np.percentile(counted, [_COLOUR_PERCENTILES[0], 50, _COLOUR_PERCENTILES[1]])
    if low == high:
        low = edges[0]
        high = edges[-1]

    def shades(some: NDArray[Any]) -> NDArray[np.uint8]:
        return np.asarray(np.interp(some, (low, high), (FIRST_SHADE, LAST_SHADE)) + 0.5, np.uint8)

    row_shades[is_counted] = shades(counted)
    bins = np.minimum(np.searchsorted(edges, counted, "right") - 1, len(edges) - 2)
    counts = np.bincount(bins, minlength=len(edges) - 1)
    middles = (edges[:-1] + edges[1:]) / 2
    return Histogram(table, column, counts, edges, median, shades(middles), row_shades)


def _edges(values: NDArray[Any], *, is_whole: bool) -> NDArray[Any]:
    low = float(values.min())
    high = float(values.max())
    count = min(max(round(2 * math.sqrt(len(values))), _MIN_BINS), _MAX_BINS)
    if is_whole and max(-low, high) < 2**50:
        # Each bin must hold as many whole numbers as the next.
        width = math.ceil((high - low + 1) / count)
        return low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1)
    margin = max(abs(low) / 100, 0.5) if high - low <= 1e-9 * abs(low) else 0
    return np.linspace(low - margin, high + margin, count + 1)
