"""The demo: a terabyte of nuclei, smoothed and then found by a small network."""

from __future__ import annotations

from pathlib import Path

from chunkplan._grid import Box
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.app import App, pause, wait_until
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.samples import LayerData, sample
from chunkplan._viewer.view import View
from chunkplan.ops import Gaussian
from chunkplan.ops._nuclei import FindNuclei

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
    return cells._called("cells"), nuclei._called("nuclei")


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
    survey = view._inspector.survey
    stage = survey.painted.plan if survey and survey.painted else None
    return stage is not None and bool(stage.running) and 0 < len(stage.held) < len(stage.compute)


def open_sample() -> list[LayerData]:
    cells, nuclei = demo_pipelines()
    return sample({cells: {}, nuclei: _NUCLEI_LOOK}, _present)


def _present(views: list[View], viewer: Viewer) -> None:
    views[-1].overlay = True
    viewer.scene.camera.zoom = _zoom(views[-1].pipeline)
