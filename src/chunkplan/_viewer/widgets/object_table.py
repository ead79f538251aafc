"""The table of the Measure tab. It reads only the cells that are on screen, from arrays."""

from __future__ import annotations

from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, QObject, Qt, Signal
from qtpy.QtGui import QColor, QKeyEvent
from qtpy.QtWidgets import QHeaderView, QSizePolicy, QTableView

from chunkplan._viewer.objects.table import STATUS, ObjectTable, Order
from chunkplan._viewer.widgets.parts import tip

_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
# It reads on both of napari's themes.
_PARTIAL_COLOUR = QColor("#8c8c8c")
_CELL_MARGIN_PIXELS = 12
_ARROW_PIXELS = 10
_SAMPLED_ROWS = 6
_MIN_ROWS_SHOWN = 6
_MEANINGS = {
    "label": "The object's ID, which starts again at each time point",
    STATUS: "Cut: it reaches the edge of what was measured. Unknown: only the whole volume can "
    "tell its size, or whether it stays. Either row describes only a part",
    "t": "The time point",
    "num_pixels": "The number of voxels",
    "area": "The area, or in 3D the volume",
    "centroid": "The mean position",
    "start": "The first voxel",
    "stop": "The voxel after the last",
}


class ObjectModel(QAbstractTableModel):
    """An `ObjectTable` in some order. A *position* is a row as it is shown."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.table: ObjectTable | None = None
        self.order: Order | None = None
        self.names: list[str] = []
        self._count = 0

    def show(self, table: ObjectTable | None, order: Order | None) -> None:
        if table is not self.table:
            self.beginResetModel()
            self.table = table
            self.order = order
            self.names = [] if table is None else list(table.columns)
            self._count = 0 if table is None else len(table)
            self.endResetModel()
        else:
            self.order = order
            self.dataChanged.emit(
                self.index(0, 0), self.index(self._count - 1, len(self.names) - 1)
            )

    def row_at(self, position: int) -> int:
        return position if self.order is None else int(self.order.rows[position])

    def position_of(self, row: int) -> int:
        return row if self.order is None else int(self.order.positions[row])

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return 0 if parent is not None and parent.isValid() else self._count

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return 0 if parent is not None and parent.isValid() else len(self.names)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if (table := self.table) is None:
            return None
        if role == Qt.ItemDataRole.DisplayRole:
            return table.text(self.row_at(index.row()), self.names[index.column()])
        if role == Qt.ItemDataRole.TextAlignmentRole:
            return _RIGHT
        if role == Qt.ItemDataRole.ForegroundRole and STATUS in table.columns:
            return _PARTIAL_COLOUR if table.columns[STATUS][self.row_at(index.row())] else None
        return None

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> Any:
        if self.table is None or orientation != Qt.Orientation.Horizontal:
            return None
        name = self.names[section]
        if role == Qt.ItemDataRole.DisplayRole:
            is_provisional = name == "label" and self.table.skipped_passes
            return f"{name}\n{'provisional' if is_provisional else self.table.unit(name)}"
        if role == Qt.ItemDataRole.ToolTipRole:
            return tip(name, _MEANINGS.get(name.partition("-")[0]), "Click to sort")
        return None


class ObjectTableView(QTableView):
    """Shows an `ObjectModel`. It sorts and selects nothing itself, but says what the user wants."""

    row_chosen = Signal(int)
    column_chosen = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.objects = ObjectModel(self)
        self.header = QHeaderView(Qt.Orientation.Horizontal)
        self._rows = QHeaderView(Qt.Orientation.Vertical)
        self._selected: int | None = None
        self._widths: dict[str, int] = {}
        self.setHorizontalHeader(self.header)
        self.setVerticalHeader(self._rows)
        self.setModel(self.objects)
        self._rows.hide()
        self._rows.setMinimumSectionSize(1)
        self._rows.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.header.setSectionsClickable(True)
        self.header.setSortIndicatorShown(True)
        self.header.sectionClicked.connect(self._on_header_clicked)
        self.header.sectionResized.connect(self._on_resized)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.setAutoScroll(False)
        self.setTabKeyNavigation(False)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.setMinimumHeight((_MIN_ROWS_SHOWN + 3) * self.fontMetrics().height())
        self.setStyleSheet("QTableView, QHeaderView { padding: 0; outline: 0; }")
        self.pressed.connect(self._choose)

    def show_table(
        self, table: ObjectTable | None, order: Order | None, selected: int | None
    ) -> None:
        """Show a table in an order, with a row selected. It does little if nothing is new."""
        model = self.objects
        is_new = table is not model.table
        is_reordered = order is not model.order
        if is_new or is_reordered:
            across = self.horizontalScrollBar()
            assert across is not None
            scrolled = across.value()
            model.show(table, order)
            if is_new and table is not None:
                self._fit(table)
                self.updateGeometries()
                across.setValue(scrolled)
            self.scrollToTop()
        if is_new or is_reordered or selected != self._selected:
            self._selected = selected
            self._select(
                None if selected is None else model.position_of(selected),
                is_new or not is_reordered,
            )

    def show_sorting(self, column: str | None, *, is_descending: bool) -> None:
        names = self.objects.names
        order = Qt.SortOrder.DescendingOrder if is_descending else Qt.SortOrder.AscendingOrder
        self.header.setSortIndicator(names.index(column) if column in names else -1, order)

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        before = self.currentIndex().row()
        super().keyPressEvent(event)
        if (index := self.currentIndex()).isValid():
            self.scrollTo(index)
            if index.row() != before:
                self._choose(index)

    def keyboardSearch(self, search: str | None) -> None:
        """Qt would read every row for a letter that is typed."""

    def sizeHintForColumn(self, column: int) -> int:
        return 0 if self.objects.table is None else self._width_of(self.objects.table, column)

    def _select(self, position: int | None, scrolls: bool) -> None:
        if position is None:
            self.clearSelection()
            return
        index = self.objects.index(position, max(self.columnAt(0), 0))
        if self.currentIndex().row() != position or not self.selectedIndexes():
            self.setCurrentIndex(index)
        down = self.rowViewportPosition(position)
        viewport = self.viewport()
        if (
            scrolls
            and viewport is not None
            and not 0 <= down < viewport.height() - self.rowHeight(0)
        ):
            self.scrollTo(index, QTableView.ScrollHint.PositionAtCenter)

    def _fit(self, table: ObjectTable) -> None:
        height = self.fontMetrics().height() + 3
        if height != self._rows.defaultSectionSize():
            self._rows.setDefaultSectionSize(height)
        for column, name in enumerate(self.objects.names):
            # Columns only widen, so that they stand still while the table follows a pan.
            width = max(self._width_of(table, column), self._widths.get(name, 0))
            self.setColumnWidth(column, width)

    def _width_of(self, table: ObjectTable, column: int) -> int:
        name = self.objects.names[column]
        rows = {(len(table) - 1) * each // (_SAMPLED_ROWS - 1) for each in range(_SAMPLED_ROWS)}
        cells = [table.text(row, name) + "0" for row in rows] if len(table) else []
        heading = self.objects.headerData(column, Qt.Orientation.Horizontal).splitlines()
        advance = self.fontMetrics().horizontalAdvance
        widest = max([*map(advance, cells), *(advance(line) + _ARROW_PIXELS for line in heading)])
        return int(widest) + _CELL_MARGIN_PIXELS

    def _on_resized(self, column: int, _: int, width: int) -> None:
        if column < len(self.objects.names):
            self._widths[self.objects.names[column]] = width

    def _on_header_clicked(self, column: int) -> None:
        self.column_chosen.emit(self.objects.names[column])

    def _choose(self, index: QModelIndex) -> None:
        self.row_chosen.emit(self.objects.row_at(index.row()))
