"""A napari window with one pipeline in it, for the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import napari

from chunkplan._errors import ChunkplanError, describe
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.napari_private import Viewer

if TYPE_CHECKING:
    from chunkplan._viewer.view import View

_WINDOW = (1440, 900)
_POLL_MILLISECONDS = 5
# A new window lays itself out, and resizes its canvas, over several turns of the event loop.
_LAYOUT_MILLISECONDS = 200
# Of the event loop: to lay the window out, to choose a level, and to paint what is held of it.
_FIRST_TURNS = 3


def add_widget(viewer: Viewer) -> Any:
    return viewer.window.add_plugin_dock_widget("napari-chunkplan", "Workbench")[1]


class App:
    def __init__(
        self,
        pipeline: Pipeline,
        zoom: float | None = None,
        under: Pipeline | None = None,
        **look: Any,
    ) -> None:
        """With no `zoom`, the whole plane is in view. A result with that `look` lies on `under`."""
        check_display()
        from chunkplan._viewer.files import OpenFile, labels_of
        from chunkplan._viewer.layers import own_placement
        from chunkplan._viewer.view import open_view

        # The first use of a unit has pint read all of its own, which would freeze a window.
        own_placement(pipeline.info())
        self.viewer = napari.Viewer(title="napari-chunkplan")
        self.viewer.window.resize(*_WINDOW)
        is_result = bool(pipeline.ops) or pipeline.source is not pipeline._root
        if is_result:
            self._views = [open_view(pipeline, self.viewer, **look)]
        else:
            file = OpenFile(pipeline._root, labels_of(pipeline._root), pipeline.engine)
            self._views = file.show_in(self.viewer)
        self.view = self._views[0]
        self._aim(zoom)
        # A draw tells the engine what to compute, and it does that while the dock is built.
        for _ in range(_FIRST_TURNS):
            pause(_POLL_MILLISECONDS)
        if under is not None:
            self._put_under(open_view(under, self.viewer))
        self.widget = add_widget(self.viewer)
        self.view.overlay = is_result
        if zoom is None:
            pause(_LAYOUT_MILLISECONDS)
            self._aim(zoom)

    def _put_under(self, view: View) -> None:
        """Only once the result is painted, which a second layer would delay."""
        self._views.append(view)
        layers = self.viewer.layers
        layers.move(layers.index(view.layers[0]), 0)
        layers.selection.active = self.view.layers[0]

    def _aim(self, zoom: float | None) -> None:
        self.viewer.reset_view()
        if zoom is not None:
            self.viewer.scene.camera.zoom = zoom

    def run(self) -> None:
        napari.run()

    def settle(self) -> None:
        wait_until(lambda: all(view.done for view in self._views))
        pause(_LAYOUT_MILLISECONDS)

    def pan(self, pixels: float) -> None:
        camera = self.viewer.scene.camera
        camera.center = (*camera.center[:-1], camera.center[-1] + pixels / camera.zoom)

    def screenshot(self, path: Path) -> None:
        try:
            self.viewer.screenshot(str(path), canvas_only=False, flash=False)
        except (OSError, ValueError) as error:
            raise ChunkplanError(f"cannot write {path}: {describe(error)}") from error

    def close(self) -> None:
        """Close the window, and raise if what it showed had failed."""
        failures = [
            screen.problem or (screen.target.frame.failure if screen.target else None)
            for screen in (each.screen for view in self._views for each in view._panes.all)
        ]
        self.viewer.close()
        for failure in filter(None, failures):
            raise failure


def pause(milliseconds: int) -> None:
    from qtpy.QtCore import QEventLoop, QTimer

    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def wait_until(condition: Callable[[], bool]) -> None:
    pause(_POLL_MILLISECONDS)
    while not condition():
        pause(_POLL_MILLISECONDS)


def check_display() -> None:
    """Qt would abort the process, with no word of what to do."""
    displays = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, displays)):
        raise ChunkplanError("there is no display; put `xvfb-run -a` before the command")
    try:
        import qtpy.QtWidgets  # noqa: F401
    except ImportError as error:
        raise ChunkplanError(
            f"Qt does not load ({error}); install napari-chunkplan with its extra 'qt'"
        ) from error
