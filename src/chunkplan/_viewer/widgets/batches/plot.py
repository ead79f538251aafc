"""A small pyqtgraph plot under a heading. It takes no input, so the tab scrolls over it."""

from __future__ import annotations

from typing import Any, ClassVar

# pyqtgraph takes the binding that is loaded already, so only the panel may import this module.
import pyqtgraph as pg
from qtpy.QtCore import Qt
from qtpy.QtGui import QFontInfo
from qtpy.QtWidgets import QGraphicsGridLayout, QHBoxLayout, QSizePolicy, QWidget

from chunkplan._viewer.widgets.batches.colours import Colours
from chunkplan._viewer.widgets.batches.scales import Scale
from chunkplan._viewer.widgets.parts import changing_label, column_in, plain_label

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
        self._shown, self._style = (values,), style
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
        font, em = self.font(), round(_TICK_FONT_SHARE * font_pixels)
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
