"""The five plots."""

from __future__ import annotations

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt

from chunkplan._schedule.stats import INTERVAL_SECONDS, Times
from chunkplan._viewer.widgets.batches import scales
from chunkplan._viewer.widgets.batches.colours import Colours
from chunkplan._viewer.widgets.batches.figures import brief_duration
from chunkplan._viewer.widgets.batches.plot import Plot
from chunkplan._viewer.widgets.batches.scales import Scale
from chunkplan._viewer.widgets.batches.series import CacheUse, CallCosts, interval_edges
from chunkplan._viewer.widgets.parts import changing_label
from chunkplan._wording import size_text


class SizesPlot(Plot):
    title = "Calls by batch size"
    meaning = "How many calls (up) had each number of blocks (across)"
    lines = 4.6

    def __init__(self) -> None:
        super().__init__()
        self.bars = self._add(pg.BarGraphItem(x=[0], height=[0], width=1, pen=pg.mkPen(None)))

    def _draw(self, values: dict[int, int]) -> str:
        across = scales.batch_sizes(max(values))
        up = scales.from_zero(max(values.values()), scales.short_count, steps=2)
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
        edges, peak = interval_edges(len(values)), max(values)
        up = scales.from_zero(peak, scales.short_count, steps=2, least_step=0.01)
        self._set_scales(bottom=scales.recent_seconds(-edges[0]), left=up)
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
        across = scales.batch_sizes(int(sizes.max(initial=1)))
        ends = [0.0, sizes.max(initial=1)] if values.cost else []
        fitted = [values.cost.of(size) for size in ends] if values.cost else []
        most = max([seconds.max(initial=0), *fitted])
        up = scales.from_zero(1.04 * most, scales.short_time, least_step=1e-6)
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
