"""The reader behind File > Open and drag and drop."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import napari
from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtWidgets import (
    QAbstractItemView,
    QDialog,
    QDialogButtonBox,
    QLineEdit,
    QListWidget,
    QProgressDialog,
    QVBoxLayout,
)

from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.op import cancel_check
from chunkplan._graph.source import Member, Source
from chunkplan._pipeline.open import open_with
from chunkplan._secrets import redacted
from chunkplan._viewer import layers
from chunkplan._viewer.app import add_widget
from chunkplan._viewer.files import Labelling, OpenFile, labels_of
from chunkplan._viewer.napari_private import Viewer, all_viewers
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.draft import is_recipe, open_recipe
from chunkplan._viewer.widgets.parts import main_window, plain_label

# --- Choose among the images of a container.

_SIZE = (460, 380)


class Chooser(QDialog):
    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(main_window())
        self.setWindowTitle("Choose an image")
        self.resize(*_SIZE)
        self.filter = QLineEdit()
        self.list = QListWidget()
        self.filter.setPlaceholderText("Filter")
        self._texts = [f"{each.name}    {each.detail}".strip() for each in members]
        self.list.addItems(self._texts)
        self.list.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.list.setCurrentRow(0)
        kinds = QDialogButtonBox.StandardButton
        self.buttons = QDialogButtonBox(kinds.Open | kinds.Cancel)
        column = QVBoxLayout(self)
        heading = plain_label(f"It holds {len(members):,} images. Choose one or more.")
        for widget in (heading, self.filter, self.list, self.buttons):
            column.addWidget(widget)
        self.filter.textChanged.connect(self._narrow)
        self.list.itemDoubleClicked.connect(self.accept)
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)

    @property
    def rows(self) -> list[int]:
        selected = (index.row() for index in self.list.selectedIndexes())
        return sorted(row for row in selected if not self.list.isRowHidden(row))

    def _narrow(self, wanted: str) -> None:
        shown = [wanted.lower() in text.lower() for text in self._texts]
        for row, is_shown in enumerate(shown):
            self.list.setRowHidden(row, not is_shown)
        if any(shown) and not self.rows:
            self.list.setCurrentRow(shown.index(True))


def choose(members: Sequence[Member]) -> list[Member]:
    """None of them, if the user cancels."""
    dialog = Chooser(members)
    rows = dialog.rows if dialog.exec() else []
    dialog.deleteLater()
    return [members[row] for row in rows]


def choose_files(paths: Sequence[Path]) -> list[Member]:
    folder = os.path.commonpath(paths)
    return choose([Member(path.relative_to(folder).as_posix(), str(path)) for path in paths])


# --- The reader behind File > Open and drag and drop.

_POLL_MILLISECONDS = 10
_DIALOG_AFTER_MILLISECONDS = 400
_NO_LAYERS = [(None,)]
_T = TypeVar("_T")


def get_reader(path: str | Sequence[str]) -> Callable[[Any], list[Any]]:
    """Nothing is looked at yet, as even a folder may be slow to answer."""
    return read_layers


def read_layers(path: str | Sequence[str]) -> list[Any]:
    viewers = all_viewers()
    if isinstance(path, str) and is_recipe(path):
        return _read_recipe(path, napari.current_viewer())
    if not viewers:
        return OpenFile(*_opened(path)).layer_data_for(viewers)
    made = [layer for file in open_files(path) for layer in file.layer_data_for(viewers)]
    return made or _NO_LAYERS


def open_files(target: str | Sequence[str]) -> list[OpenFile]:
    """The image, or those that the user chooses from a container. The window stays alive."""
    name = target if isinstance(target, str) else target[0]
    try:
        opened = _while_waiting(name, functools.partial(_opened, target))
        return [OpenFile(*opened, show_singly=show_singly)]
    except SeveralImages as error:
        chosen = choose(error.members)
    except Cancelled:
        return []
    return [file for member in chosen for file in open_files(member.target)]


def show_target(target: str, viewer: Viewer) -> None:
    """An image or a recipe, and a plane of it, whatever else is open."""
    if is_recipe(target):
        views = list(filter(None, [_show_recipe(target, viewer)]))
    else:
        views = [view for file in open_files(target) for view in file.show_in(viewer)]
    if views:
        low, high = views[0].layers[0].extent.world
        dims = viewer.dims
        for axis, (first, last) in enumerate(zip(low, high, strict=True), dims.ndim - len(low)):
            if axis not in dims.displayed and not first <= dims.point[axis] <= last:
                dims.set_point(axis, (first + last) / 2)


def show_singly(stack: Source, viewer: Viewer) -> None:
    """Those of its files that the user chooses."""
    for member in choose_files(stack.files.paths):
        try:
            show_target(member.target, viewer)
        except ChunkplanError as error:
            show_error(str(error))


def _show_recipe(path: str, viewer: Viewer) -> View | None:
    """On its own source. None if the user cancels."""
    try:
        opened = _while_waiting(path, functools.partial(open_recipe, path, viewer_engine()))
    except Cancelled:
        return None
    return opened.show(viewer)


def _read_recipe(path: str, viewer: Viewer | None) -> list[Any]:
    if viewer is None:
        pipeline = open_recipe(path, viewer_engine()).pipeline
        arguments = layers.layer_arguments(pipeline) | {"visible": True}
        return [(layers.layer_data(pipeline), arguments, layers.layer_type(pipeline.info()))]
    if (view := _show_recipe(path, viewer)) is not None:
        add_widget(viewer).choose(view.layers[0])
    return _NO_LAYERS


def _opened(target: str | Sequence[str]) -> tuple[Source, list[Labelling]]:
    source = open_with(target, Overrides())
    return source, labels_of(source)


def _while_waiting(name: str, opened: Callable[[], _T]) -> _T:
    """Open on another thread, under a local event loop: napari wants its layers returned."""
    result: Future[_T] = Future()
    is_unwanted = threading.Event()

    def work() -> None:
        cancel_check.set(is_unwanted.is_set)
        try:
            result.set_result(opened())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="chunkplan-opener", daemon=True).start()
    dialog = _busy_dialog(name)
    loop = QEventLoop()
    poll = QTimer()
    dialog.canceled.connect(loop.quit)
    dialog.rejected.connect(loop.quit)
    poll.timeout.connect(lambda: loop.quit() if result.done() else None)
    poll.start(_POLL_MILLISECONDS)
    loop.exec()
    poll.stop()
    dialog.reset()
    dialog.deleteLater()
    if not result.done():
        is_unwanted.set()
        raise Cancelled
    return result.result()


def _busy_dialog(name: str) -> QProgressDialog:
    dialog = QProgressDialog("", "Cancel", 0, 0, main_window())
    label = plain_label(f"Opening {redacted(name, is_address=True)}")
    label.setWordWrap(True)
    dialog.setLabel(label)
    dialog.setWindowTitle("Chunkplan")
    dialog.setWindowModality(Qt.WindowModality.WindowModal)
    dialog.setMinimumDuration(_DIALOG_AFTER_MILLISECONDS)
    dialog.setValue(0)
    return dialog
