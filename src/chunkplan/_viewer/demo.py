"""The demo: a terabyte of nuclei, smoothed and then flattened by a batched op."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from chunkplan._devices import Padding
from chunkplan._graph.op import Op
from chunkplan._grid import ArrayInfo, Box
from chunkplan._kernels.cache import spares_interpreter
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.app import App, pause, wait_until
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.samples import LayerData, sample
from chunkplan._viewer.view import View
from chunkplan.ops import Gaussian

# Screen pixels per level-0 voxel: close enough to see nuclei.
_MAGNIFICATION = 0.8
# One batch of blocks. The rest is left to be seen filling in.
_HEAD_START_SIDE = 512
_MOST_JUMPS = 5


class RemoveBackground(Op):
    """Subtract, plane by plane, whatever is wider than a nucleus."""

    name = "remove_background"
    batch = 16
    slots = 2
    block = (1, 128, 128)

    radius: int = Field(default=16, ge=1, description="Half the widest object, in level-0 voxels")

    @property
    def halo(self) -> tuple[int, int, int]:
        return (0, 2 * self.radius, 2 * self.radius)

    def apply_batch(self, blocks: Any, boxes: Sequence[Box]) -> Any:
        from scipy import ndimage

        if not self.radius:
            return blocks
        side = 2 * self.radius + 1
        return ndimage.white_tophat(blocks, size=(1, 1, side, side))

    def _at_level(self, info: ArrayInfo, finest: ArrayInfo, padding: Padding) -> Self:
        radius = round(self.radius * finest.voxel_size[-1] / info.voxel_size[-1])
        # Where a nucleus is a voxel or so, it cannot be told from the background.
        return self.model_copy(update={"radius": radius if radius > 1 or info == finest else 0})


def demo_pipeline() -> Pipeline:
    chain = [Gaussian(1.5), RemoveBackground()]
    return Pipeline("synthetic://cells", chain, engine=viewer_engine())._called("nuclei")


def open_demo() -> App:
    """Kernels are loaded or compiled, and the middle is computed, while napari builds a window."""
    spares_interpreter.set()
    pipeline = demo_pipeline()
    z, y, x = ((side - 1) // 2 for side in pipeline.info().shape)
    half = _HEAD_START_SIDE // 2
    pipeline.request(0, Box((z, y + 1 - half, x + 1 - half), (z + 1, y + 1 + half, x + 1 + half)))
    return App(pipeline, _zoom(pipeline))


def _zoom(pipeline: Pipeline) -> float:
    return _MAGNIFICATION / pipeline.info().voxel_size[-1]


def tour(app: App, screenshot: Path) -> None:
    """Pan as a user would, and then jump in z and take a picture while that is being computed."""
    app.widget.tabs.setCurrentIndex(1)
    app.settle()
    for _ in range(10):
        app.pan(pixels=150)
        pause(milliseconds=40)
    for _ in range(_MOST_JUMPS):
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
    return sample({demo_pipeline(): {}}, _present)


def _present(views: list[View], viewer: Viewer) -> None:
    views[0].overlay = True
    viewer.scene.camera.zoom = _zoom(views[0].pipeline)
