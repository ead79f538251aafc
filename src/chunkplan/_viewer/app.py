"""A napari window for the command line, and the sample data."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import napari
import numpy as np
from qtpy.QtCore import QTimer

from chunkplan._errors import ChunkplanError, describe
from chunkplan._graph.source import Source
from chunkplan._grid import Box
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import View
from chunkplan.ops import BlockMatch, Gaussian, Warp
from chunkplan.ops._nuclei import FindNuclei

# --- A napari window with one pipeline in it, for the command line.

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
        is_result = bool(pipeline.ops) or pipeline.source is not pipeline.root
        if is_result:
            self._views = [open_view(pipeline, self.viewer, **look)]
        else:
            file = OpenFile(pipeline.root, labels_of(pipeline.root), pipeline.engine)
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
            for screen in (each.screen for view in self._views for each in view.panes.all)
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


# --- Pipelines as sample data.

LayerData: TypeAlias = tuple[Any, dict[str, Any], str]


def sample(
    looks: Mapping[Pipeline, dict[str, Any]], present: Callable[[list[View], Viewer], None]
) -> list[LayerData]:
    """napari builds a sample's layers itself, so views take those over just afterwards."""
    viewer = napari.current_viewer()
    by_snapshot = {each.frozen(): each for each in looks}

    def take_over() -> None:
        views = []
        for layer in list(viewer.layers):
            if (snapshot := layers.pipeline_of(layer)) in by_snapshot:
                views.append(View(pipeline := by_snapshot[snapshot], viewer, layer))
                layer.visible = looks[pipeline].get("visible", True)
        if len(views) == len(looks):
            add_widget(viewer).choose(views[-1].layers[0])
            present(views, viewer)

    if viewer is not None:
        QTimer.singleShot(0, take_over)
    return [
        (layers.layer_data(each), layers.layer_arguments(each) | own | {"visible": False}, "image")
        for each, own in looks.items()
    ]


# --- The demo: a terabyte of nuclei, smoothed and then found by a small network.

# Screen pixels per level-0 voxel: close enough to see nuclei.
_MAGNIFICATION = 0.8
# One batch of blocks. The rest is left to be seen filling in.
_HEAD_START_SIDE = 512
_MAX_JUMPS = 5
# The Gaussian's. Each makes 16 of the network's blocks ready at once.
_CHUNKS = (1, 256, 256)
_NUCLEI_LOOK = {"blending": "additive", "colormap": "magenta", "opacity": 0.6}


def demo_pipelines() -> tuple[Pipeline, Pipeline]:
    """The volume, and the chance that each of its voxels is in a nucleus."""
    source = open_source("synthetic://cells")
    cells = Pipeline(source, engine=viewer_engine())
    nuclei = Pipeline(source, [Gaussian(1), FindNuclei()], _CHUNKS, engine=cells.engine)
    return cells.named("cells"), nuclei.named("nuclei")


def open_demo() -> App:
    """Kernels are loaded or compiled, and the middle is computed, while napari builds a window."""
    spares_interpreter.set()
    cells, pipeline = demo_pipelines()
    z, y, x = ((side - 1) // 2 for side in pipeline.info().shape)
    half = _HEAD_START_SIDE // 2
    pipeline.request(0, Box((z, y + 1 - half, x + 1 - half), (z + 1, y + 1 + half, x + 1 + half)))
    return App(pipeline, _zoom(pipeline), under=cells, **_NUCLEI_LOOK)


def _zoom(pipeline: Pipeline) -> float:
    return _MAGNIFICATION / pipeline.info().voxel_size[-1]


def tour(app: App, screenshot: Path) -> None:
    """Pan as a user would, and then jump in z and take a picture while that is being computed."""
    app.widget.tabs.setCurrentIndex(2)
    app.settle()
    for _ in range(10):
        app.pan(pixels=150)
        pause(milliseconds=40)
    for _ in range(_MAX_JUMPS):
        app.settle()
        app.viewer.dims.set_current_step(0, app.viewer.dims.current_step[0] + 40)
        wait_until(lambda: app.view.done or _shows_work(app.view))
        if not app.view.done:
            break
    app.screenshot(screenshot)
    app.settle()


def _shows_work(view: View) -> bool:
    snapshot = view.inspector.snapshot
    stage = snapshot.painted.plan if snapshot and snapshot.painted else None
    return stage is not None and bool(stage.running) and 0 < len(stage.held) < len(stage.compute)


def open_sample() -> list[LayerData]:
    cells, nuclei = demo_pipelines()
    return sample({cells: {}, nuclei: _NUCLEI_LOOK}, _present)


def _present(views: list[View], viewer: Viewer) -> None:
    views[-1].overlay = True
    viewer.scene.camera.zoom = _zoom(views[-1].pipeline)


# --- The second sample: a terabyte of nuclei and a deformed copy, registered as the user pans.

# In voxels: the distance between the deformation's nodes, and its most along z, y and x.
_SPACING = (256, 128, 128)
_AMPLITUDES = (1, 5, 5)
# Small, so that little beyond the screen is matched.
_REGISTRATION_CHUNKS = (1, 120, 120)
# Screen pixels per level-0 voxel: close enough to see that the two are apart.
_REGISTRATION_MAGNIFICATION = 1.6


def deformation(cells: Source) -> Source:
    info = cells.info()
    z, y, x = np.ogrid[
        tuple(slice(n // step + 1) for n, step in zip(info.shape, _SPACING, strict=True))
    ]
    phases = (0.5 * x + 0.4 * y + z, 0.8 * x + 0.3 * y + 0.5 * z, 0.7 * y - 0.4 * x + 0.3 * z)
    nodes = np.array([a * np.sin(p) for a, p in zip(_AMPLITUDES, phases, strict=True)], np.float32)
    return open_source(nodes, "czyx", np.multiply(info.voxel_size, _SPACING).tolist(), info.units)


def open_registration_sample() -> list[LayerData]:
    cells = open_source("synthetic://cells")
    names = viewer_engine().datasets
    fixed = Pipeline(cells, name=names.unused("nuclei"))
    moving = Pipeline(cells, [Warp(deformation(cells))], name=names.unused("deformed"))
    match = BlockMatch(f"dataset://{fixed.name}", window=(8, 24, 24), search=(2, 6, 6))
    field = Pipeline(f"dataset://{moving.name}", [match]).named("matched blocks")
    registered = Pipeline(f"dataset://{moving.name}", [Warp(field)], _REGISTRATION_CHUNKS).named(
        "registered"
    )
    looks: dict[Pipeline, dict[str, Any]] = {
        fixed: {"blending": "additive", "colormap": "magenta"},
        moving: {"blending": "additive", "colormap": "green", "visible": False},
        registered: {"blending": "additive", "colormap": "green"},
    }
    return sample(looks, _registration_demo_present)


def _registration_demo_present(views: list[View], viewer: Viewer) -> None:
    registered = views[-1]
    registered.inspector.look(stage_name=BlockMatch.name)
    registered.overlay = registered.vectors = True
    viewer.scene.camera.zoom = (
        _REGISTRATION_MAGNIFICATION / registered.pipeline.info().voxel_size[-1]
    )
