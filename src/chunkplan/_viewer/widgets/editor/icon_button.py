"""A small button with a drawn glyph."""

from __future__ import annotations

from qtpy.QtCore import QPointF, Qt
from qtpy.QtGui import QPainter, QPainterPath, QPaintEvent, QPalette, QPen
from qtpy.QtWidgets import (
    QPushButton,
)

_SIDE, _GLYPH_SIDE = 22, 16
# Strokes in a square of _GLYPH_SIDE. Two numbers are a line's end, and six a cubic curve.
_GLYPHS: dict[str, list[list[tuple[float, ...]]]] = {
    "up": [[(4, 10), (8, 6), (12, 10)]],
    "down": [[(4, 6), (8, 10), (12, 6)]],
    "cross": [[(4.5, 4.5), (11.5, 11.5)], [(11.5, 4.5), (4.5, 11.5)]],
    "eye": [
        [(1.5, 8), (5, 2.5, 11, 2.5, 14.5, 8), (11, 13.5, 5, 13.5, 1.5, 8)],
        [(6.5, 8), (6.5, 6, 9.5, 6, 9.5, 8), (9.5, 10, 6.5, 10, 6.5, 8)],
    ],
    "undo": [[(6, 3), (3, 6), (6, 9)], [(3, 6), (9, 6), (14.5, 6, 14.5, 13, 9, 13), (6, 13)]],
    "redo": [[(10, 3), (13, 6), (10, 9)], [(13, 6), (7, 6), (1.5, 6, 1.5, 13, 7, 13), (10, 13)]],
}
FLAT = "QPushButton:!hover:!checked, QPushButton:disabled { background: transparent; border: 0; }"


class IconButton(QPushButton):
    """Drawn in the colour of text, and so in step with the theme."""

    def __init__(self, glyph: str, tip: str) -> None:
        super().__init__()
        self._path = QPainterPath()
        for (x, y), *rest in _GLYPHS[glyph]:
            self._path.moveTo(x, y)
            for each in rest:
                (self._path.lineTo if len(each) == 2 else self._path.cubicTo)(*each)
        self.setFixedSize(_SIDE, _SIDE)
        self.setStyleSheet(FLAT)
        self.setToolTip(tip)
        self.setAccessibleName(tip)
        # A click leaves the focus with the tab, which then still hears Ctrl+Z if the card goes.
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        super().paintEvent(event)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        colour = self.palette().color(QPalette.ColorGroup.Active, QPalette.ColorRole.ButtonText)
        colour.setAlphaF(0.9 if self.isEnabled() else 0.25)
        painter.setPen(QPen(colour, 1.4, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
        if self.hasFocus():
            painter.drawRoundedRect(self.rect().adjusted(1, 1, -1, -1), 3, 3)
        painter.translate(QPointF(1, 1) * ((_SIDE - _GLYPH_SIDE) / 2))
        painter.drawPath(self._path)
