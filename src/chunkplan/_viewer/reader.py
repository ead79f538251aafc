"""The reader behind File > Open and drag and drop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtWidgets import QProgressDialog

from chunkplan._errors import Cancelled
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.stored import SeveralImages
from chunkplan._graph.cancel import cancel_check
from chunkplan._graph.source import Source
from chunkplan._pipeline.open import open_with
from chunkplan._viewer.files import Labelling, OpenFile, labels_of
from chunkplan._viewer.napari_private import all_viewers
from chunkplan._viewer.widgets.chooser import choose
from chunkplan._viewer.widgets.parts import main_window, plain_label

_POLL_MILLISECONDS = 10
_DIALOG_AFTER_MILLISECONDS = 400
_NO_LAYERS = [(None,)]


def get_reader(path: str | Sequence[str]) -> Callable[[Any], list[Any]]:
    """Nothing is looked at yet, as even a folder may be slow to answer."""
    return read_layers


def read_layers(path: str | Sequence[str]) -> list[Any]:
    viewers = all_viewers()
    if not viewers:
        return OpenFile(*_opened(path)).layer_data_for(viewers)
    made = [layer for file in open_files(path) for layer in file.layer_data_for(viewers)]
    return made or _NO_LAYERS


def open_files(target: str | Sequence[str]) -> list[OpenFile]:
    """The image, or those that the user chooses from a container. The window stays alive."""
    try:
        return [OpenFile(*_while_waiting(target))]
    except SeveralImages as error:
        chosen = choose(error.members)
    except Cancelled:
        return []
    return [file for member in chosen for file in open_files(member.target)]


def _opened(target: str | Sequence[str]) -> tuple[Source, list[Labelling]]:
    source = open_with(target, Overrides())
    return source, labels_of(source)


def _while_waiting(target: str | Sequence[str]) -> tuple[Source, list[Labelling]]:
    """Open on another thread, under a local event loop: napari wants its layers returned."""
    result: Future[tuple[Source, list[Labelling]]] = Future()
    is_unwanted = threading.Event()

    def work() -> None:
        cancel_check.set(is_unwanted.is_set)
        try:
            result.set_result(_opened(target))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="chunkplan-opener", daemon=True).start()
    dialog = _busy_dialog(target if isinstance(target, str) else target[0])
    loop, poll = QEventLoop(), QTimer()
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
    label = plain_label(f"Opening {name}")
    label.setWordWrap(True)
    dialog.setLabel(label)
    dialog.setWindowTitle("Chunkplan")
    dialog.setWindowModality(Qt.WindowModality.WindowModal)
    dialog.setMinimumDuration(_DIALOG_AFTER_MILLISECONDS)
    dialog.setValue(0)
    return dialog
