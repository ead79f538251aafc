"""Notifications, and the note in a corner of the canvas."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from napari.utils import notifications
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QWidget

from chunkplan._viewer.napari_private import Viewer, canvas_widget

# --- Notifications. They quote names from files, which Qt must not take for markup.


def show_error(message: str) -> None:
    notifications.show_error(plain(message))


def show_warning(message: str) -> None:
    notifications.show_warning(plain(message))


def show_info(message: str) -> None:
    notifications.show_info(plain(message))


def ask(message: str, answer: str, on_answer: Callable[..., None], *arguments: object) -> None:
    """`on_answer` is a method. napari keeps its notifications, which must not keep its object."""
    method = weakref.WeakMethod(on_answer)

    def answered(_: object) -> None:
        if (alive := method()) is not None:
            alive(*arguments)

    actions = [(answer, answered)]
    notice = notifications.Notification(plain(message), "warning", actions)
    notifications.notification_manager.dispatch(notice)


def plain(text: str) -> str:
    """For a widget of napari's, which guesses the format. No tag starts with a joiner."""
    return text.replace("<", "<\N{WORD JOINER}").replace("&lt;", "&\N{WORD JOINER}lt;")


# --- A note in a corner of the canvas, for when the picture is not the finished result.

_STYLE = "background: #3a3a20; color: #f0e442; padding: 2px 6px; border-radius: 3px;"
_MARGIN = 6
_PREVIEW = "Preview at a coarser level"
_VEILED = "Dimmed: not computed"
_PAUSED = "Paused"


class Badge(QLabel):
    """One for each canvas, shared by its views."""

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self._notes: dict[int, list[str]] = {}
        self.setStyleSheet(_STYLE)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.move(_MARGIN, _MARGIN)

    def set_notes(self, owner: object, notes: list[str]) -> None:
        self._notes[id(owner)] = notes
        self._notes = {key: each for key, each in self._notes.items() if each}
        self.setText("\n".join(sorted({note for each in self._notes.values() for note in each})))
        self.adjustSize()
        self.setVisible(bool(self._notes))


class Notes:
    """One view's part of the badge."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self._shown = list[str]()

    def show(
        self,
        *,
        is_preview: bool = False,
        is_veiled: bool = False,
        is_paused: bool = False,
        with_seams: Sequence[str] = (),
    ) -> None:
        notes = [_PREVIEW] * is_preview + [_VEILED] * is_veiled + [_PAUSED] * is_paused
        notes += (f"Seams: {name} depends on where its blocks meet" for name in with_seams)
        if notes != self._shown and (badge := badge_of(self._viewer)) is not None:
            self._shown = notes
            badge.set_notes(self, notes)

    def forget(self) -> None:
        """The window has gone."""
        self._shown = []


def badge_of(viewer: Viewer) -> Badge | None:
    if (canvas := canvas_widget(viewer)) is None:
        return None
    return canvas.findChild(Badge) or Badge(canvas)
