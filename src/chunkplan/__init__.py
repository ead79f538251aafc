"""Process huge volumes interactively: only what is on screen is computed, in batches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chunkplan import ops
from chunkplan._current_frames import guard_current_frames
from chunkplan._errors import Cancelled, ChunkplanError
from chunkplan._export.job import export
from chunkplan._export.table import measure
from chunkplan._export.verify import verify
from chunkplan._graph.kernel_op import kernel
from chunkplan._graph.op import Op, cancelled
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo, Box
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open  # noqa: A004
from chunkplan._pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from napari.components import ViewerModel

    from chunkplan._viewer.view import View

__all__ = [
    "ArrayInfo",
    "Box",
    "Cancelled",
    "ChunkplanError",
    "Engine",
    "Op",
    "Pipeline",
    "Source",
    "cancelled",
    "export",
    "kernel",
    "measure",
    "open",
    "ops",
    "show",
    "verify",
]

# On import, because that is all that a dask client, scheduler and worker have in common.
guard_current_frames()


def __dir__() -> list[str]:
    return __all__


def show(pipeline: Pipeline, viewer: ViewerModel | None = None) -> View:
    """Add a pipeline to napari as a layer that computes only what is on screen.

    Parameters
    ----------
    pipeline : Pipeline
    viewer : napari.Viewer, optional
        By default the current viewer, or a new one.

    Returns
    -------
    View
        With `layers`, `pipeline` (settable), `plan`, `done` and `overlay` (settable).
    """
    from chunkplan._viewer.view import open_view

    return open_view(pipeline, viewer)
