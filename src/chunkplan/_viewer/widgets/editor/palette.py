"""The list of ops to add, by family, with a line to search it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from qtpy.QtCore import QEvent, QObject, QSize, Qt, Signal
from qtpy.QtGui import QColor, QFont, QFontMetrics, QKeyEvent, QPalette
from qtpy.QtWidgets import (
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QWidget,
)

from chunkplan._graph.op import Op
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._viewer.widgets.editor import families
from chunkplan._viewer.widgets.editor.families import Entry, summary_of, title_of
from chunkplan._viewer.widgets.editor.history_keys import leave_history_to_tab
from chunkplan._viewer.widgets.parts import column_in, tip

_LEAST_HEIGHT = 130
_INDENT, _GAP = 10, 8
_ASIDE = Qt.ItemDataRole.UserRole
_CURRENT = QColor(128, 128, 128, 90)


class Palette(QWidget):
    chosen = Signal(object)
    """With the op's class."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[type[Op]] = []
        self._entries = families.entries(all_ops().values())
        self._rows: list[Entry | None] = []
        """None for a heading."""
        self.search, self.list = QLineEdit(), QListWidget()
        self.search.setPlaceholderText("Add an op: search, or click below")
        self.search.setToolTip("By name or purpose, such as blur or background. Enter adds it")
        leave_history_to_tab(self.search)
        self.search.installEventFilter(self)
        self.list.setItemDelegate(_Rows(self.list))
        self.list.setMouseTracking(True)
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.list.setMinimumHeight(_LEAST_HEIGHT)
        self.list.setStyleSheet("QListView { background: rgba(128, 128, 128, 30); }")
        column = column_in(self, spacing=2)
        column.addWidget(self.search)
        column.addWidget(self.list)
        self.search.textChanged.connect(self._list_ops)
        self.list.itemClicked.connect(self._on_click)
        if (viewport := self.list.viewport()) is not None:
            viewport.installEventFilter(self)
        self._list_ops()

    def offer(self, classes: Iterable[type[Op]]) -> None:
        """Ops from a script can be added again, once a pipeline has shown them."""
        known = {entry.cls for entry in self._entries}
        if new := [cls for cls in classes if cls not in known]:
            self._seen += new
            self._entries = families.entries(all_ops().values(), self._seen)
            self._list_ops()

    def eventFilter(self, part: QObject | None, event: QEvent | None) -> bool:
        if event is not None and event.type() == QEvent.Type.MouseButtonDblClick:
            # The first click has added the op, and its card has pushed the list down.
            return part is not self.search
        if not isinstance(event, QKeyEvent) or event.type() != QEvent.Type.KeyPress:
            return False
        row, key = self.list.currentRow(), event.key()
        if key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._add(row)
        elif key == Qt.Key.Key_Escape:
            self.search.clear()
        elif key in (Qt.Key.Key_Down, Qt.Key.Key_Up):
            rows = range(row + 1, len(self._rows)) if key == Qt.Key.Key_Down else range(row)[::-1]
            self.list.setCurrentRow(next((each for each in rows if self._rows[each]), row))
        else:
            return False
        return True

    def _list_ops(self) -> None:
        text, family = self.search.text().strip(), None
        self.list.clear()
        self._rows = []
        for entry in families.search(self._entries, text):
            if not text and entry.family != family:
                self._append(family := entry.family, None)
            self._append(title_of(entry.cls), entry)
        if not self._rows:
            self._append("No op matches", None)
        elif text:
            self.list.setCurrentRow(0)

    def _append(self, title: str, entry: Entry | None) -> None:
        item = QListWidgetItem(title, self.list)
        self._rows.append(entry)
        if entry is None:
            item.setFlags(Qt.ItemFlag.NoItemFlags)
        else:
            item.setData(_ASIDE, summary_of(entry.cls))
            item.setToolTip(tip(f"{title} ({entry.family})", summary_of(entry.cls)))

    def _on_click(self, item: QListWidgetItem) -> None:
        self._add(self.list.row(item))

    def _add(self, row: int) -> None:
        if row >= 0 and (entry := self._rows[row]) is not None:
            self.search.clear()
            self.list.setCurrentRow(-1)
            self.chosen.emit(entry.cls)


class _Rows(QStyledItemDelegate):
    """A name, and as much of its summary as fits."""

    def sizeHint(self, option: Any, index: Any) -> QSize:
        return QSize(0, option.fontMetrics.height() + 5)

    def paint(self, painter: Any, option: Any, index: Any) -> None:
        is_op = bool(index.flags() & Qt.ItemFlag.ItemIsEnabled)
        states = QStyle.StateFlag.State_Selected | QStyle.StateFlag.State_MouseOver
        if is_op and option.state & states:
            painter.fillRect(option.rect, _CURRENT)
        font = QFont(option.font)
        font.setBold(not is_op)
        metrics, room = QFontMetrics(font), option.rect.adjusted(3 + _INDENT * is_op, 0, -3, 0)
        colour = option.palette.color(QPalette.ColorGroup.Active, QPalette.ColorRole.Text)
        painter.save()
        painter.setFont(font)
        for text, opacity in ((index.data(), 1.0), (index.data(_ASIDE) or "", 0.55)):
            shown = metrics.elidedText(text, Qt.TextElideMode.ElideRight, room.width())
            colour.setAlphaF(opacity if option.widget.isEnabled() else opacity / 2)
            painter.setPen(colour)
            painter.drawText(room, Qt.AlignmentFlag.AlignVCenter, shown)
            room.setLeft(room.left() + metrics.horizontalAdvance(shown) + _GAP)
        painter.restore()
