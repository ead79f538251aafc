"""The plots of the Batches tab."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt
from qtpy.QtGui import QFontInfo
from qtpy.QtWidgets import QGraphicsGridLayout, QHBoxLayout, QSizePolicy, QWidget

from chunkplan._pipeline.backend import INTERVAL_SECONDS, Times
from chunkplan._viewer.widgets.batches_tab import (
    CacheUse,
    CallCosts,
    Colours,
    brief_duration,
    interval_edges,
)
from chunkplan._viewer.widgets.parts import changing_label, column_in, plain_label
from chunkplan._wording import size_text

# --- Axes that end on round numbers. They seldom change, and so are seldom laid out again.


class Scale(NamedTuple):
    low: float
    high: float
    ticks: tuple[tuple[float, str], ...] = ()


def from_zero(
    most: float, text: Callable[[float], str], *, steps: int = 3, least_step: float = 1.0
) -> Scale:
    """It reaches `most` in at most `steps` steps of 1, 2 or 5 times a power of ten."""
    wanted = max(most / steps, least_step)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    values = [step * number for number in range(max(math.ceil(most / step), 1) + 1)]
    return Scale(0, values[-1], tuple((value, text(value) if value else "0") for value in values))


def batch_sizes(largest: int) -> Scale:
    """Marked at powers of two, which is what batches tend to be."""
    top = 1 << max(largest - 1, 3).bit_length()
    marks = sorted({1, *range(max(top // 8, 1), top + 1, max(top // 8, 1))})
    marks = marks if top < 128 else marks[::2]
    return Scale(0, top + max(0.6, top / 40), tuple((mark, str(mark)) for mark in marks))


def recent_seconds(seconds: float) -> Scale:
    span = next((each for each in (15, 30) if each >= seconds), 60)
    marks = [(mark, f"\N{MINUS SIGN}{-mark} s") for mark in range(-span, 0, span // 3)]
    return Scale(-span, 0, (*marks, (0, "latest")))


def short_count(count: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"


def short_time(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.999 * size:
            return f"{seconds / size:g} {unit}"
    return f"{seconds * 1e6:g} µs"


# --- A small pyqtgraph plot under a heading. It takes no input, so the tab scrolls over it.

# pyqtgraph takes the binding that is loaded already, so only the panel may import this module.


_TICK_FONT_SHARE = 0.87
_SIDE_EMS = {"left": 5.6, "right": 7.0}
_CELLS = {"left": (0, 0), "right": (0, 2), "bottom": (1, 1)}


class Plot(QWidget):
    """Built from a ViewBox and axes, since a PlotItem brings menus that take long to make."""

    title: ClassVar[str]
    meaning: ClassVar[str]
    lines: ClassVar[float]
    """Its height, in lines of tick labels."""
    sides: ClassVar[tuple[str, ...]] = ("left", "bottom")
    empty_text: ClassVar[str] = "no calls yet"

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
            axis.setTicks([])
            self._grid.addItem(axis, *_CELLS[side])
        heading = QHBoxLayout()
        heading.addWidget(plain_label(self.title, bold=True))
        heading.addWidget(self.caption, stretch=1)
        self.column = column_in(self, spacing=0)
        self.column.addLayout(heading)
        self.column.addWidget(self.view)
        self._shown: tuple[Any] | None = None
        self._style: tuple[Colours, int] | None = None

    def catch_up(self, values: Any, colours: Colours) -> bool:
        """False if it shows these already."""
        style = (colours, QFontInfo(self.font()).pixelSize())
        if (values,) == self._shown and style == self._style:
            return False
        if style != self._style:
            self._restyle(*style)
        if (values,) != self._shown:
            for item in self.box.addedItems:
                item.setVisible(bool(values))
            self.caption.setText(self._draw(values) if values else self._clear())
        self._shown = (values,)
        self._style = style
        return True

    def _draw(self, values: Any) -> str:
        """Returns the caption."""
        raise NotImplementedError

    def _recolour(self, colours: Colours) -> None:
        raise NotImplementedError

    def _clear(self) -> str:
        self._set_scales(**dict.fromkeys(self.sides, Scale(0, 1)))
        return self.empty_text

    def _add(self, item: Any) -> Any:
        self.box.addItem(item)
        return item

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

    def _restyle(self, colours: Colours, font_pixels: int) -> None:
        font = self.font()
        em = round(_TICK_FONT_SHARE * font_pixels)
        font.setPixelSize(em)
        line = round(1.3 * em)
        self.view.setFixedHeight(round(self.lines * line))
        self.view.setBackground(colours.background)
        # Labels at the ends of an axis overhang it.
        top, right = (line // 2, 2 * em) if "bottom" in self.axes else (1, 0)
        self._grid.setContentsMargins(0 if "left" in self.axes else em // 2, top, right, 0)
        for side, axis in self.axes.items():
            # The right side only names values.
            pen = pg.mkPen(None if side == "right" else colours.axis)
            axis.setPen(pen)
            axis.setTickPen(pen)
            axis.setTextPen(colours.text)
            axis.setTickFont(font)
            if side == "bottom":
                axis.setHeight(line + 5)
            else:
                axis.setWidth(_SIDE_EMS[side] * em)
        self._recolour(colours)


# --- The five plots.


class SizesPlot(Plot):
    title = "Calls by batch size"
    meaning = "How many calls (up) had each number of blocks (across)"
    lines = 4.6

    def __init__(self) -> None:
        super().__init__()
        self.bars = self._add(pg.BarGraphItem(x=[0], height=[0], width=1, pen=pg.mkPen(None)))

    def _draw(self, values: dict[int, int]) -> str:
        across = batch_sizes(max(values))
        up = from_zero(max(values.values()), short_count, steps=2)
        self._set_scales(bottom=across, left=up)
        # A rare size among thousands of calls must still show.
        heights = np.maximum(list(values.values()), up.high / 30)
        self.bars.setOpts(x=list(values), height=heights, width=max(0.8, across.high / 100))
        return f"mode {max(values, key=values.__getitem__)}"

    def _recolour(self, colours: Colours) -> None:
        self.bars.setOpts(brush=colours.data)


class SplitPlot(Plot):
    title = "Time of an average call"
    meaning = (
        "Queue: ready, and waiting for its turn or for a compile\n"
        "Input: reading, gathering and uploading\n"
        "Compute: the ops themselves\n"
        "Output: downloading, and cutting into chunks"
    )
    lines = 4.2
    sides = ("left", "right")
    _ROWS = (3, 2, 1, 0)

    def __init__(self) -> None:
        super().__init__()
        self.bars = self._add(
            pg.BarGraphItem(x0=0, y=self._ROWS, width=[0] * 4, height=0.7, pen=pg.mkPen(None))
        )

    def _draw(self, values: Times) -> str:
        self._label([brief_duration(seconds) for seconds in values])
        self.bars.setOpts(width=np.divide(values, max(*values, 1e-12)))
        return ""

    def _clear(self) -> str:
        self._label([""] * len(self._ROWS))
        return self.empty_text

    def _label(self, times: list[str]) -> None:
        left, right = (
            Scale(-0.5, 3.5, tuple(zip(self._ROWS, texts, strict=True)))
            for texts in (Times._fields, times)
        )
        self._set_scales(left=left, right=right, bottom=Scale(0, 1))

    def _recolour(self, colours: Colours) -> None:
        # Waiting is not work.
        self.bars.setOpts(brushes=[colours.accent, *[colours.data] * 3])


class ThroughputPlot(Plot):
    title = "Blocks per second"
    meaning = "Throughput in each half second, up to the pipeline's latest call"
    lines = 4.6

    def __init__(self) -> None:
        super().__init__()
        self.bars = self._add(pg.BarGraphItem(x0=[0], height=[0], width=1, pen=pg.mkPen(None)))

    def _draw(self, values: tuple[float, ...]) -> str:
        edges = interval_edges(len(values))
        peak = max(values)
        up = from_zero(peak, short_count, steps=2, least_step=0.01)
        self._set_scales(bottom=recent_seconds(-edges[0]), left=up)
        self.bars.setOpts(x0=edges[:-1], height=values, width=INTERVAL_SECONDS)
        return f"peak {peak:,.0f}" if peak >= 10 else f"peak {peak:.2g}"

    def _recolour(self, colours: Colours) -> None:
        self.bars.setOpts(brush=colours.data)


class CostPlot(Plot):
    title = "Call time by batch size"
    meaning = (
        "Each dot is a recent call, on the latest call's device and shape of block.\n"
        "The line starts at the overhead, which a call pays once however many blocks it has."
    )
    lines = 5.4

    def __init__(self) -> None:
        super().__init__()
        # Each dot is a line of no length with round ends, far quicker to update than a scatter.
        self.dots = self._add(pg.PlotCurveItem(connect="pairs", antialias=True))
        self.line = self._add(pg.PlotCurveItem(antialias=True))
        self.formula = changing_label()
        self.column.addWidget(self.formula)

    def _draw(self, values: CallCosts) -> str:
        sizes, seconds = np.reshape(values.calls, (-1, 2)).T
        across = batch_sizes(int(sizes.max(initial=1)))
        ends = [0.0, sizes.max(initial=1)] if values.cost else []
        fitted = [values.cost.of(size) for size in ends] if values.cost else []
        most = max([seconds.max(initial=0), *fitted])
        up = from_zero(1.04 * most, short_time, least_step=1e-6)
        self._set_scales(bottom=across, left=up)
        nudges = np.tile([0, across.high / 1e4], len(sizes))
        self.dots.setData(sizes.repeat(2) + nudges, seconds.repeat(2), connect="pairs")
        self.line.setData(np.array(ends), np.array(fitted))
        if values.cost is None:
            self.formula.setText("A fit needs calls of different sizes")
            return ""
        overhead, per_block = map(brief_duration, values.cost)
        self.formula.setText(f"{overhead} overhead + {per_block} per block")
        return "declared" if values.is_declared else "fitted"

    def _clear(self) -> str:
        self.formula.setText("")
        return super()._clear()

    def _recolour(self, colours: Colours) -> None:
        pen = pg.mkPen(f"{colours.data}B0", width=5)
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
        self.dots.setPen(pen)
        self.line.setPen(colours.accent, width=1.5)


class CachePlot(Plot):
    title = "Cache"
    meaning = (
        "The chunks held for all layers, against the memory budget.\n"
        "The paler part reaches the peak, which counts running calls too."
    )
    lines = 1.2
    sides = ("right",)
    empty_text = ""

    def __init__(self) -> None:
        super().__init__()
        self.bars = self._add(
            pg.BarGraphItem(x0=0, y0=0, width=[0] * 3, height=1, pen=pg.mkPen(None))
        )

    def _draw(self, values: CacheUse) -> str:
        held, peak, budget = values
        mark = (0.5, f"peak {min(peak / budget, 9.99):.0%}")
        self._set_scales(bottom=Scale(0, 1), right=Scale(0, 1, (mark,)))
        self.bars.setOpts(width=[1, min(peak / budget, 1), min(held / budget, 1)])
        return f"{size_text(held)} of {size_text(budget)} held"

    def _recolour(self, colours: Colours) -> None:
        self.bars.setOpts(brushes=[colours.track, f"{colours.data}55", colours.data])
