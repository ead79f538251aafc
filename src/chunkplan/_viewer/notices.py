"""Notifications, and the note in a corner of the canvas.

Both quote names from files, which Qt must not take for markup.
"""

from __future__ import annotations

from collections.abc import Callable

from napari.utils import notifications
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QWidget

from chunkplan._viewer.napari_private import Viewer, canvas_widget, weakly

_BADGE_STYLE = "background: #3a3a20; color: #f0e442; padding: 2px 6px; border-radius: 3px;"
_BADGE_MARGIN_PIXELS = 6


def show_error(message: str) -> None:
    notifications.show_error(plain(message))


def show_warning(message: str) -> None:
    notifications.show_warning(plain(message))


def show_info(message: str) -> None:
    notifications.show_info(plain(message))


def ask(message: str, answer: str, on_answer: Callable[..., None], *arguments: object) -> None:
    """Show a warning with one button, which calls a method if the method's object still lives."""
    actions = [(answer, weakly(on_answer, *arguments))]
    notice = notifications.Notification(plain(message), "warning", actions)
    notifications.notification_manager.dispatch(notice)


def plain(text: str) -> str:
    """Escape text for a widget of napari's that guesses the format. No tag starts with a joiner."""
    return text.replace("<", "<\N{WORD JOINER}").replace("&lt;", "&\N{WORD JOINER}lt;")


class Badge(QLabel):
    """The notes in the corner of a canvas, from all of its views."""

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self._notes: dict[int, list[str]] = {}
        self.setStyleSheet(_BADGE_STYLE)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.move(_BADGE_MARGIN_PIXELS, _BADGE_MARGIN_PIXELS)

    def set_notes(self, owner: object, notes: list[str]) -> None:
        self._notes[id(owner)] = notes
        self._notes = {key: each for key, each in self._notes.items() if each}
        self.setText("\n".join(sorted({note for each in self._notes.values() for note in each})))
        self.adjustSize()
        self.setVisible(bool(self._notes))


def badge_of(viewer: Viewer) -> Badge | None:
    """Return the viewer's badge, or None once its window has gone."""
    if (canvas := canvas_widget(viewer)) is None:
        return None
    return canvas.findChild(Badge) or Badge(canvas)
