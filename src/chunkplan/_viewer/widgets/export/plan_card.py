"""What an export would do, and the button that starts it."""

from __future__ import annotations

import html

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QPushButton

from chunkplan._errors import describe
from chunkplan._export.values import Outline
from chunkplan._viewer.export.order import Order
from chunkplan._viewer.widgets.parts import Card, changing_label, error_label, show_message

_IN_THE_WAY = "There is already an export of this name. Choose another name, or replace it."
# It reads on both of napari's themes.
_AMBER = "#c8860a"


class PlanCard(Card):
    """The tab gives `start_button` its place."""

    def __init__(self) -> None:
        super().__init__()
        self.note, self.rows, self.warnings = (changing_label(wraps=True) for _ in range(3))
        self.error, self.start_button = error_label(), QPushButton("Export")
        self.rows.setTextFormat(Qt.TextFormat.RichText)
        self.warnings.setStyleSheet(f"color: {_AMBER};")
        for widget in (self.note, self.error, self.warnings, self.rows):
            self.body.addWidget(widget)

    def tell(self, note: str) -> None:
        """With nothing to start. With no note either, the card is hidden."""
        for label in (self.rows, self.warnings, self.error):
            show_message(label, "")
        show_message(self.note, note)
        self.start_button.setText("Export")
        self.start_button.setEnabled(False)
        self.setVisible(bool(note))

    def refuse(self, error: Exception) -> None:
        self.tell("")
        show_message(self.error, describe(error))
        self.show()

    def offer(self, order: Order, outline: Outline) -> None:
        self.tell("")
        cells = (
            f"<tr><td style='white-space: nowrap'>{html.escape(label)}&nbsp;&nbsp;</td>"
            f"<td>{html.escape(text)}</td></tr>"
            for label, text in outline.rows
        )
        self.rows.setText(f"<table>{''.join(cells)}</table>")
        self.rows.show()
        replaces = order.options.overwrite
        warnings = outline.warnings or [_IN_THE_WAY] * replaces
        show_message(self.warnings, "\n".join(warnings))
        verb = "Resume" if outline.is_resumed else "Export"
        self.start_button.setText("Replace" if replaces else verb)
        self.start_button.setEnabled(True)
        self.show()
