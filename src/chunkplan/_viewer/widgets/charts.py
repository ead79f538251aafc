"""The two small charts of a stage."""

from __future__ import annotations

from collections.abc import Sequence

from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent
from qtpy.QtWidgets import QWidget

from chunkplan._viewer.overlay.looks import LOOKS

_TRACK = QColor(128, 128, 128, 70)
_LEAST_BINS = 4


class StateBar(QWidget):
    """The share of a stage's chunks in each state."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Sequence[int] = ()
        self.setFixedHeight(7)

    def set_counts(self, counts: Sequence[int]) -> None:
        if counts != self.counts:
            self.counts = counts
            self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter = QPainter(self)
        painter.fillRect(self.rect(), _TRACK)
        left = 0.0
        for look, count in zip(LOOKS, self.counts, strict=False):
            width = self.width() * count / max(sum(self.counts), 1)
            painter.fillRect(QRectF(left, 0, width, self.height()), QColor(look.colour))
            left += width


class BatchHistogram(QWidget):
    """Calls by batch size, in bins that end at 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.setFixedSize(98, 46)

    def set_sizes(self, sizes: dict[int, int]) -> None:
        if sizes != self.sizes:
            self.sizes = sizes
            lines = (f"{calls:,} × batch of {size}" for size, calls in sizes.items())
            self.setToolTip("\n".join(["Calls by batch size", *lines]))
            self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        bins = [0] * max(_LEAST_BINS, (max(self.sizes, default=1) - 1).bit_length() + 1)
        for size, calls in self.sizes.items():
            bins[(size - 1).bit_length()] += calls
        painter, font = QPainter(self), self.font()
        font.setPixelSize(9)
        painter.setFont(font)
        ink = self.palette().windowText().color()
        painter.setPen(ink)
        width, floor = self.width() / len(bins), self.height() - 12
        for i, calls in enumerate(bins):
            height = max(2.0, floor * calls / max(bins)) if calls else 1.0
            bar = QRectF(i * width + 1, floor - height, width - 2, height)
            painter.fillRect(bar, ink if calls else _TRACK)
            if len(bins) <= 6 or (len(bins) - i) % 2:
                label = QRectF((i - 0.5) * width, floor, 2 * width, 12)
                painter.drawText(label, Qt.AlignmentFlag.AlignCenter, str(2**i))
