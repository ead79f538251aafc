"""What a layer holds, as something to export."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chunkplan._export.job import Export
from chunkplan._export.values import Options
from chunkplan._graph.source import Source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.inputs import engine_of
from chunkplan._viewer.napari_private import Layer

_MOVED = (
    "The layer is moved, scaled or turned in a way that is not stored, "
    "so the result will open in another place."
)


@dataclass(frozen=True)
class Order:
    """An export is spent once it is cancelled, so each try is made from this."""

    pipeline: Pipeline
    path: Path
    options: Options
    warnings: tuple[str, ...] = ()
    """About the layer, which the export knows nothing of."""

    def export(self, *, is_background: bool = True) -> Export:
        return Export(self.pipeline, self.path, self.options, is_background=is_background)

    def replacing(self) -> Order:
        return replace(self, options=replace(self.options, overwrite=True))


def order_for(layer: Layer, path: Path) -> Order:
    """Just what the layer holds, which may be one channel of a result, or a close-up."""
    windows, whole = layers.windows_of(layer), layers.pipeline_of(layer)
    # A file's layer is saved with the calibration that it has now, as an ordinary layer is.
    if not windows or (whole and not whole.ops and isinstance(whole.source, Source)):
        pipeline, options = pipeline_from(layer), Options()
    else:
        pipeline = windows[0].pipeline
        options = Options(windows[0].level, None if whole else windows[0].box)
    return Order(pipeline, path, options, placement_warnings(layer, pipeline))


def pipeline_from(layer: Layer) -> Pipeline:
    """Of a layer that is no result."""
    return Pipeline(layers.source_of(layer), engine=engine_of(layer))


def placement_warnings(layer: Layer, pipeline: Pipeline) -> tuple[str, ...]:
    """OME-Zarr holds the pipeline's voxel size and offset, and no other transform."""
    info, windows = pipeline.info(), layers.windows_of(layer)
    picks = windows[0].picks if windows else tuple(map(range, info.shape))
    axes = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)][: layer.ndim]
    if any(picks[axis] != range(info.shape[axis]) for axis in axes):
        # A close-up is put in place by its view.
        return ()
    corners = [np.zeros(layer.ndim), *np.diag(np.take(info.shape, axes))]
    stored = np.take(info.offset, axes) + np.take(info.voxel_size, axes) * corners
    shown = np.array([layer.data_to_world(corner) for corner in corners])
    voxels_apart = np.abs(shown - stored) / np.take(info.voxel_size, axes)
    return (_MOVED,) if voxels_apart.max() > 0.5 else ()
