"""The napari window of the commands `view` and `demo`.

Qt is imported inside the functions, so that `check_display` can say why it does not load.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari

from chunkplan._errors import ChunkplanError, describe
from chunkplan._grid import Box
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.preferences import viewer_engine
from chunkplan.ops import Gaussian
from chunkplan.ops._nuclei import FindNuclei

DEMO_LOOK = {"blending": "additive", "colormap": "magenta", "opacity": 0.6}
DEMO_MAGNIFICATION = 0.8
"""Screen pixels for each level-0 voxel, which is close enough to see nuclei."""
# Each of the Gaussian's chunks makes 16 of the network's blocks ready at once.
_DEMO_CHUNKS = (1, 256, 256)
# This is one batch of blocks. The rest is left to be seen filling in.
_HEAD_START_SIDE = 512
_MAX_JUMPS = 5
_WINDOW_PIXELS = (1440, 900)
_POLL_MILLISECONDS = 5
# A new window lays itself out, and resizes its canvas, over several turns of the event loop.
_LAYOUT_MILLISECONDS = 200
# It takes a turn each to lay the window out, to choose a level, and to paint what is held of it.
_FIRST_TURNS = 3


class App:
    """A napari window with one pipeline and the widget in it."""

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
        self.viewer.window.resize(*_WINDOW_PIXELS)
        is_result = bool(pipeline.ops) or pipeline.source is not pipeline.root
        if is_result:
            self._views = [open_view(pipeline, self.viewer, **look)]
        else:
            file = OpenFile(pipeline.root, labels_of(pipeline.root), pipeline.engine)
            self._views = file.show_in(self.viewer)
        self.view = self._views[0]
        self.viewer.reset_view()
        if zoom is not None:
            self.viewer.scene.camera.zoom = zoom
        # A draw tells the engine what to compute, and it does that while the dock is built.
        for _ in range(_FIRST_TURNS):
            pause(_POLL_MILLISECONDS)
        if under is not None:
            # This comes after the result's first paint, which a second layer would delay.
            self._views.append(open_view(under, self.viewer))
            self.viewer.layers.move(self.viewer.layers.index(self._views[-1].layers[0]), 0)
            self.viewer.layers.selection.active = self.view.layers[0]
        self.widget = add_widget(self.viewer)
        self.view.overlay = is_result
        if zoom is None:
            pause(_LAYOUT_MILLISECONDS)
            self.viewer.reset_view()

    def run(self) -> None:
        napari.run()

    def settle(self) -> None:
        """Run the event loop until all that is on screen is computed and drawn."""
        wait_until(lambda: all(view.done for view in self._views))
        pause(_LAYOUT_MILLISECONDS)

    def screenshot(self, path: Path) -> None:
        try:
            self.viewer.screenshot(str(path), canvas_only=False, flash=False)
        except (OSError, ValueError) as error:
            raise ChunkplanError(f"cannot write {path}: {describe(error)}") from error

    def close(self) -> None:
        """Close the window, and raise if what it showed had failed."""
        screens = [each.screen for view in self._views for each in view.live_layers.all]
        failures = [
            each.problem or (each.viewport.frame.failure if each.viewport else None)
            for each in screens
        ]
        self.viewer.close()
        for failure in filter(None, failures):
            raise failure


def check_display() -> None:
    """Raise if there is no display or no Qt. Qt would abort, with no word of what to do."""
    displays = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, displays)):
        raise ChunkplanError("there is no display; put `xvfb-run -a` before the command")
    try:
        import qtpy.QtWidgets  # noqa: F401
    except ImportError as error:
        raise ChunkplanError(
            f"Qt does not load ({error}); install napari-chunkplan with its extra 'qt'"
        ) from error


def add_widget(viewer: napari.Viewer) -> Any:
    """Return the viewer's Workbench, which is added if it is not there."""
    return viewer.window.add_plugin_dock_widget("napari-chunkplan", "Workbench")[1]


def pause(milliseconds: int) -> None:
    """Run the event loop for a time."""
    from qtpy.QtCore import QEventLoop, QTimer

    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def wait_until(condition: Callable[[], bool]) -> None:
    pause(_POLL_MILLISECONDS)
    while not condition():
        pause(_POLL_MILLISECONDS)


def demo_pipelines() -> tuple[Pipeline, Pipeline]:
    """Return a terabyte of nuclei, and a network's chance that each of its voxels is in one."""
    cells = Pipeline("synthetic://cells", engine=viewer_engine())
    nuclei = Pipeline(cells.source, [Gaussian(1), FindNuclei()], _DEMO_CHUNKS, engine=cells.engine)
    return cells.named("cells"), nuclei.named("nuclei")


def open_demo() -> App:
    """Open the demo. Its kernels compile, and its middle is computed, while the window is built."""
    spares_interpreter.set()
    cells, nuclei = demo_pipelines()
    z, y, x = ((side - 1) // 2 for side in nuclei.info().shape)
    half = _HEAD_START_SIDE // 2
    nuclei.request(0, Box((z, y + 1 - half, x + 1 - half), (z + 1, y + 1 + half, x + 1 + half)))
    return App(nuclei, DEMO_MAGNIFICATION / nuclei.info().voxel_size[-1], under=cells, **DEMO_LOOK)


def tour(app: App, screenshot: Path) -> None:
    """Pan as a user would, and then jump in z and take a picture while that is being computed."""

    def shows_work() -> bool:
        snapshot = app.view.inspector.snapshot
        stage = snapshot.painted.plan if snapshot and snapshot.painted else None
        return bool(stage and stage.running and 0 < len(stage.held) < len(stage.compute))

    camera = app.viewer.scene.camera
    app.widget.tabs.setCurrentIndex(2)
    app.settle()
    for _ in range(10):
        camera.center = (*camera.center[:-1], camera.center[-1] + 150 / camera.zoom)
        pause(milliseconds=40)
    for _ in range(_MAX_JUMPS):
        app.settle()
        app.viewer.dims.set_current_step(0, app.viewer.dims.current_step[0] + 40)
        wait_until(lambda: app.view.done or shows_work())
        if not app.view.done:
            break
    app.screenshot(screenshot)
    app.settle()
