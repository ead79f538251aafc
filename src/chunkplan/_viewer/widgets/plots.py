"""The plots of the Batches tab, which take their values from a snapshot, and Measure's histogram.

pyqtgraph is slow to import, and takes the Qt binding that is loaded already. So a tab imports
this module only when it is first shown.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyqtgraph as pg
from napari.utils.theme import get_theme
from qtpy.QtCore import Qt
from qtpy.QtGui import QFontInfo
from qtpy.QtWidgets import QGraphicsGridLayout, QSizePolicy, QWidget

from chunkplan._pipeline.backend import INTERVAL_SECONDS, INTERVALS_KEPT, Cost, TimedCall, Times
from chunkplan._viewer.markers import colours
from chunkplan._viewer.objects.table import Histogram, number_text
from chunkplan._viewer.snapshot import PlanSnapshot
from chunkplan._viewer.widgets.parts import (
    add,
    brief_duration,
    changing_label,
    column_in,
    plain_label,
    row,
)
from chunkplan._wording import size_text

_TICK_FONT_SHARE = 0.87
_AXIS_WIDTH_EMS = {"left": 5.6, "right": 7.0}
_AXIS_CELLS = {"left": (0, 0), "right": (0, 2), "bottom": (1, 1)}
# Okabe and Ito's blues and oranges, whichever stand out more from the theme's background.
_DARK_THEME_COLOURS = ("#56B4E9", "#E69F00")
_LIGHT_THEME_COLOURS = ("#0072B2", "#D55E00")

# A quantity, a batch size, a time in seconds, a value and its unit.
CsvRow = tuple[str, int | None, float | None, float, str]


class Plot(QWidget):
    """A small bar plot under a heading. It takes no input, so the tab scrolls over it.

    It is built from a ViewBox and axes, since a PlotItem brings menus that take long to make.
    """

    name: ClassVar[str]
    """Its name in the CSV file."""
    title: ClassVar[str]
    meaning: ClassVar[str]
    height_lines: ClassVar[float] = 4.6
    sides: ClassVar[tuple[str, ...]] = ("left", "bottom")

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip(self.meaning)
        self.caption = changing_label()
        self.caption.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.view = pg.GraphicsView(useOpenGL=False)
        self.view.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.view.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.view.setStyleSheet("padding: 0;")
        self.box = pg.ViewBox(enableMouse=False, enableMenu=False, defaultPadding=0)
        self.box.disableAutoRange()
        self.axes = {side: pg.AxisItem(side, maxTickLength=3) for side in self.sides}
        self.scales: dict[str, Scale] = {}
        self._grid: QGraphicsGridLayout = self.view.centralLayout
        self._grid.setSpacing(0)
        self._grid.addItem(self.box, 0, 1)
        for side, axis in self.axes.items():
            axis.setStyle(hideOverlappingLabels=False, tickAlpha=255, autoExpandTextSpace=False)
            self._grid.addItem(axis, *_AXIS_CELLS[side])
        self.column = column_in(self, spacing=0)
        add(
            self.column, row(plain_label(self.title, bold=True), self.caption, stretch=1), self.view
        )
        self._add_items()
        self.draw(None)

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> Any:
        """Return what to plot, as a value that is false before the first call.

        It touches no widget, and nor does `csv_rows`, so any thread may call them.
        """
        raise NotImplementedError

    def csv_rows(self, values: Any) -> Iterable[CsvRow]:
        return ()

    def draw(self, values: Any) -> None:
        for item in self.box.addedItems:
            item.setVisible(bool(values))
        self.caption.setText(self._draw(values) if values else self._clear())

    def restyle(self, theme_id: str) -> None:
        """Follow one of napari's themes, and the widget's font."""
        self.ensurePolished()
        theme = get_theme(theme_id)
        wanted = (theme.background, theme.foreground, theme.secondary, theme.text)
        background, track, line, text = (each.as_hex(format="long") for each in wanted)
        font = self.font()
        em = round(_TICK_FONT_SHARE * QFontInfo(font).pixelSize())
        font.setPixelSize(em)
        line_pixels = round(1.3 * em)
        self.view.setFixedHeight(round(self.height_lines * line_pixels))
        self.view.setBackground(background)
        # Labels at the ends of an axis overhang it.
        top, right = (line_pixels // 2, 2 * em) if "bottom" in self.axes else (1, 0)
        self._grid.setContentsMargins(0 if "left" in self.axes else em // 2, top, right, 0)
        for side, axis in self.axes.items():
            # The right side only names values.
            pen = pg.mkPen(None if side == "right" else line)
            axis.setPen(pen)
            axis.setTickPen(pen)
            axis.setTextPen(text)
            axis.setTickFont(font)
            if side == "bottom":
                axis.setHeight(line_pixels + 5)
            else:
                axis.setWidth(_AXIS_WIDTH_EMS[side] * em)
        data, accent = _DARK_THEME_COLOURS if theme.type == "dark" else _LIGHT_THEME_COLOURS
        self._recolour(data, accent, track)

    def _add_items(self) -> None:
        self.bars = pg.BarGraphItem(x0=[0], height=[0], width=1, pen=pg.mkPen(None))
        self.box.addItem(self.bars)

    def _recolour(self, data: str, accent: str, track: str) -> None:
        self.bars.setOpts(brush=data)

    def _draw(self, values: Any) -> str:
        """Plot the values, and return the caption."""
        raise NotImplementedError

    def _clear(self) -> str:
        self._set_scales(**dict.fromkeys(self.sides, Scale(0, 1)))
        return "no calls yet"

    def _set_scales(self, **scales: Scale) -> None:
        ranges = {}
        for side, scale in scales.items():
            if scale == (old := self.scales.get(side)):
                continue
            self.scales[side] = scale
            if side in self.axes:
                self.axes[side].setRange(scale.low, scale.high)
                self.axes[side].setTicks([list(scale.ticks)])
            if old is None or old[:2] != scale[:2]:
                ranges["xRange" if side == "bottom" else "yRange"] = scale[:2]
        if ranges:
            self.box.setRange(**ranges, padding=0)


class SizesPlot(Plot):
    name = "batch_sizes"
    title = "Calls by batch size"
    meaning = "How many calls (up) had each number of blocks (across)"

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> dict[int, int]:
        return snapshot.stats[stage].batch_sizes

    def csv_rows(self, values: dict[int, int]) -> Iterable[CsvRow]:
        return [("calls", size, None, calls, "calls") for size, calls in values.items()]

    def _draw(self, values: dict[int, int]) -> str:
        across = _batch_size_scale(max(values))
        up = scale_from_zero(max(values.values()), _count_text, steps=2)
        self._set_scales(bottom=across, left=up)
        # A rare size among thousands of calls must still show.
        heights = np.maximum(list(values.values()), up.high / 30)
        width = max(0.8, across.high / 100)
        self.bars.setOpts(x0=np.subtract(list(values), width / 2), height=heights, width=width)
        return f"mode {max(values, key=values.__getitem__)}"


class SplitPlot(Plot):
    name = "time_split"
    title = "Time of an average call"
    meaning = (
        "Queue: ready, and waiting for its turn or for a compile\n"
        "Input: reading, gathering and uploading\n"
        "Compute: the ops themselves\n"
        "Output: downloading, and cutting into chunks"
    )
    height_lines = 4.2
    sides = ("left", "right")
    _ROWS = (3, 2, 1, 0)

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> Times | None:
        stats = snapshot.stats[stage]
        return Times(*(total / stats.calls for total in stats.times)) if stats.calls else None

    def csv_rows(self, values: Times) -> Iterable[CsvRow]:
        return [(phase, None, None, each, "s/call") for phase, each in values._asdict().items()]

    def _draw(self, values: Times) -> str:
        self._label([brief_duration(seconds) for seconds in values])
        widths = np.divide(values, max(*values, 1e-12))
        self.bars.setOpts(x0=0, y=self._ROWS, width=widths, height=0.7)
        return ""

    def _clear(self) -> str:
        self._label([""] * len(self._ROWS))
        return "no calls yet"

    def _label(self, times: list[str]) -> None:
        left = Scale(-0.5, 3.5, tuple(zip(self._ROWS, Times._fields, strict=True)))
        right = Scale(-0.5, 3.5, tuple(zip(self._ROWS, times, strict=True)))
        self._set_scales(left=left, right=right, bottom=Scale(0, 1))

    def _recolour(self, data: str, accent: str, track: str) -> None:
        # Waiting is not work.
        self.bars.setOpts(brushes=[accent, data, data, data])


class ThroughputPlot(Plot):
    name = "throughput"
    title = "Blocks per second"
    meaning = "Throughput in each half second, up to the pipeline's latest call"

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> dict[float, float]:
        """Return blocks per second, by the start of each interval in seconds.

        Time 0 is the latest work of any stage, so the stages line up and stand still at rest.
        """
        if not (blocks := snapshot.stats[stage].blocks_by_interval):
            return {}
        stages = snapshot.stats.values()
        end = 1 + max(max(each.blocks_by_interval) for each in stages if each.blocks_by_interval)
        return {
            (number - end) * INTERVAL_SECONDS: blocks.get(number, 0.0) / INTERVAL_SECONDS
            for number in range(max(min(blocks), end - INTERVALS_KEPT), end)
        }

    def csv_rows(self, values: dict[float, float]) -> Iterable[CsvRow]:
        return [("rate", None, start, rate, "blocks/s") for start, rate in values.items()]

    def _draw(self, values: dict[float, float]) -> str:
        peak = max(values.values())
        span = next((seconds for seconds in (15, 30) if seconds >= -min(values)), 60)
        ticks = [(tick, f"\N{MINUS SIGN}{-tick} s") for tick in range(-span, 0, span // 3)]
        up = scale_from_zero(peak, _count_text, steps=2, min_step=0.01)
        self._set_scales(bottom=Scale(-span, 0, (*ticks, (0, "latest"))), left=up)
        self.bars.setOpts(x0=list(values), height=list(values.values()), width=INTERVAL_SECONDS)
        return f"peak {peak:,.0f}" if peak >= 10 else f"peak {peak:.2g}"


class _CallTimes(NamedTuple):
    calls: tuple[TimedCall, ...]
    cost: Cost | None
    origin: str
    """Whether the cost is "declared" or "fitted"."""


class CostPlot(Plot):
    name = "call_time"
    title = "Call time by batch size"
    meaning = (
        "Each dot is a recent call, on the latest call's device and shape of block.\n"
        "The line starts at the overhead, which a call pays once however many blocks it has."
    )
    height_lines = 5.4

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> _CallTimes | None:
        stats = snapshot.stats[stage]
        cost = None if stats.cost is None else Cost(*stats.cost)
        origin = "declared" if stats.is_cost_declared else "fitted"
        return _CallTimes(stats.recent_calls, cost, origin) if stats.calls else None

    def csv_rows(self, values: _CallTimes) -> Iterator[CsvRow]:
        for call in values.calls:
            yield "call", call.size, None, call.seconds, "s"
        if values.cost is not None:
            yield f"{values.origin}_overhead", None, None, values.cost.overhead, "s/call"
            yield f"{values.origin}_per_block", None, None, values.cost.per_block, "s/block"

    def _add_items(self) -> None:
        # Each dot is a line of no length with round ends, far quicker to update than a scatter.
        self.dots = pg.PlotCurveItem(connect="pairs", antialias=True)
        self.line = pg.PlotCurveItem(antialias=True)
        self.box.addItem(self.dots)
        self.box.addItem(self.line)
        self.formula = changing_label()
        self.column.addWidget(self.formula)

    def _draw(self, values: _CallTimes) -> str:
        sizes, seconds = np.reshape(values.calls, (-1, 2)).T
        across = _batch_size_scale(int(sizes.max(initial=1)))
        ends = [0.0, sizes.max(initial=1)] if values.cost else []
        fitted = [values.cost.of(size) for size in ends] if values.cost else []
        longest = max([seconds.max(initial=0), *fitted])
        up = scale_from_zero(1.04 * longest, _time_text, min_step=1e-6)
        self._set_scales(bottom=across, left=up)
        nudges = np.tile([0, across.high / 1e4], len(sizes))
        self.dots.setData(sizes.repeat(2) + nudges, seconds.repeat(2), connect="pairs")
        self.line.setData(np.array(ends), np.array(fitted))
        if values.cost is None:
            self.formula.setText("A fit needs calls of different sizes")
            return ""
        overhead, per_block = map(brief_duration, values.cost)
        self.formula.setText(f"{overhead} overhead + {per_block} per block")
        return values.origin

    def _clear(self) -> str:
        self.formula.setText("")
        return super()._clear()

    def _recolour(self, data: str, accent: str, track: str) -> None:
        pen = pg.mkPen(f"{data}B0", width=5)
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
        self.dots.setPen(pen)
        self.line.setPen(accent, width=1.5)


class CachePlot(Plot):
    name = "cache"
    title = "Cache"
    meaning = (
        "The chunks held for all layers, against the memory budget.\n"
        "The paler part reaches the peak, which counts running calls too."
    )
    height_lines = 1.2
    sides = ("right",)

    def values_of(self, snapshot: PlanSnapshot, stage: str) -> tuple[int, int, int]:
        return snapshot.engine.held_bytes, snapshot.engine.peak_bytes, snapshot.engine.budget_bytes

    def _draw(self, values: tuple[int, int, int]) -> str:
        held, peak, budget = values
        tick = (0.5, f"peak {min(peak / budget, 9.99):.0%}")
        self._set_scales(bottom=Scale(0, 1), right=Scale(0, 1, (tick,)))
        self.bars.setOpts(x0=0, height=1, width=[1, min(peak / budget, 1), min(held / budget, 1)])
        return f"{size_text(held)} of {size_text(budget)} held"

    def _recolour(self, data: str, accent: str, track: str) -> None:
        self.bars.setOpts(brushes=[track, f"{data}55", data])


PLOTS = (SizesPlot, SplitPlot, ThroughputPlot, CostPlot, CachePlot)


class HistogramPlot(Plot):
    """It draws a histogram, and whether the objects are coloured. The bars are then the legend."""

    title = "Histogram"
    meaning = "How many objects (up) have each value (across). Cut and unknown ones do not count"
    height_lines = 5.6
    _colour = "#000000"

    def _draw(self, values: tuple[Histogram, bool]) -> str:
        histogram, is_coloured = values
        edges = histogram.edges
        up = scale_from_zero(histogram.counts.max(), _count_text, steps=2)
        self._set_scales(bottom=_scale_over(edges[0], edges[-1]), left=up)
        # One giant among thousands of objects must still show.
        heights = np.where(histogram.counts, np.maximum(histogram.counts, up.high / 30), 0)
        shades = (255 * colours()[histogram.bin_shades]).round().astype(int).tolist()
        brushes = [*map(tuple, shades)] if is_coloured else [self._colour] * len(shades)
        self.bars.setOpts(x0=edges[:-1], width=np.diff(edges), height=heights, brushes=brushes)
        unit = histogram.table.unit(histogram.column)
        return f"median {number_text(histogram.median)} {unit}".strip()

    def _clear(self) -> str:
        super()._clear()
        return "no whole objects"

    def _recolour(self, data: str, accent: str, track: str) -> None:
        self._colour = data


class Scale(NamedTuple):
    """An axis. It ends on round numbers, so that it seldom changes and is seldom laid out again."""

    low: float
    high: float
    ticks: tuple[tuple[float, str], ...] = ()


def scale_from_zero(
    largest: float, text: Callable[[float], str], *, steps: int = 3, min_step: float = 1.0
) -> Scale:
    """Reach `largest` in at most `steps` steps of 1, 2 or 5 times a power of ten."""
    wanted = max(largest / steps, min_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    values = [step * number for number in range(max(math.ceil(largest / step), 1) + 1)]
    return Scale(0, values[-1], tuple((value, text(value) if value else "0") for value in values))


def _scale_over(low: float, high: float) -> Scale:
    """Return an axis between two values, with a few round ones marked."""
    step = scale_from_zero(high - low, str, steps=4, min_step=0).ticks[1][0]
    values = [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
    is_brief = max(-low, high) < 1000 * step
    return Scale(low, high, tuple((v, _count_text(v) if is_brief else f"{v:.10g}") for v in values))


def _batch_size_scale(largest: int) -> Scale:
    """Return an axis that ends at a power of two, which is what batches tend to be."""
    top = 1 << max(largest - 1, 3).bit_length()
    ticks = sorted({1, *range(max(top // 8, 1), top + 1, max(top // 8, 1))})
    ticks = ticks if top < 128 else ticks[::2]
    return Scale(0, top + max(0.6, top / 40), tuple((tick, str(tick)) for tick in ticks))


def _count_text(count: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"


def _time_text(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.999 * size:
            return f"{seconds / size:g} {unit}"
    return f"{seconds * 1e6:g} µs"
