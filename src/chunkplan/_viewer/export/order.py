"""What a layer holds, as something to export."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chunkplan._errors import ExportError
from chunkplan._export.job import Export
from chunkplan._export.values import Options
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.inputs import engine_of
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.placement import axis_aligned, placement_of


@dataclass(frozen=True)
class Order:
    """An export is spent once it is cancelled, so each try is made from this."""

    pipeline: Pipeline
    path: Path
    options: Options

    def export(self, *, is_background: bool = True) -> Export:
        return Export(self.pipeline, self.path, self.options, is_background=is_background)

    def replacing(self, *, any_file: bool = False) -> Order:
        options = replace(self.options, overwrite=True, replaces_any_file=any_file)
        return replace(self, options=options)


def order_for(layer: Layer, path: Path) -> Order:
    """Just what the layer holds, which may be one channel of a result, or a close-up."""
    windows, whole = layers.windows_of(layer), layers.pipeline_of(layer)
    # A file's layer is saved with the calibration that it has now, as an ordinary layer is.
    if not windows or (whole and not whole.ops and isinstance(whole.source, Source)):
        pipeline, options = pipeline_from(layer), Options()
    else:
        pipeline = windows[0].pipeline
        options = Options(windows[0].level, None if whole else windows[0].box)
    return Order(pipeline, path, replace(options, calibration=calibration_of([layer], pipeline)))


def pipeline_from(layer: Layer) -> Pipeline:
    """Of a layer that is no result."""
    return Pipeline(layers.source_of(layer), engine=engine_of(layer))


def calibration_of(shown: Sequence[Layer], pipeline: Pipeline) -> Overrides:
    """Wherever the layers of a pipeline lie otherwise than it says, they have been corrected."""
    first, *others = (_calibration(layer, pipeline) for layer in shown)
    if any(each != first for each in others):
        raise ExportError(
            "The channels' layers differ in scale, place or units, and an export has one of each. "
            "Make them alike, or save each with File > Save Selected Layers."
        )
    return first


def _calibration(layer: Layer, pipeline: Pipeline) -> Overrides:
    if (aligned := axis_aligned(placement_of(layer))) is None:
        raise ExportError(
            "The layer is rotated, sheared or mirrored, which an export cannot store. "
            "Undo that, or resample the layer with the op Warp."
        )
    scale, translate = aligned
    info = pipeline.info()
    axes = list(range(layer.ndim))
    if (windows := layers.windows_of(layer)) and windows[0].pipeline is pipeline:
        window = windows[0]
        axes = [axis for axis, pick in enumerate(window.picks) if isinstance(pick, range)]
        axes = axes[: layer.ndim]
        # A close-up is a box of some level, which its view has put in place.
        step = np.divide(info.shape, window.pipeline.info(window.level).shape)[axes]
        scale = scale / step
        translate = translate - (np.take(window.box.start, axes) * step + (step - 1) / 2) * scale
    sizes, offsets, units = list(info.voxel_size), list(info.offset), list(info.units)
    for axis, size, offset, unit in zip(axes, scale, translate, layer.units, strict=True):
        if not math.isclose(size, sizes[axis]):
            sizes[axis] = float(size)
        if not math.isclose(offset, offsets[axis], rel_tol=1e-12, abs_tol=1e-6 * size):
            offsets[axis] = float(offset)
        if unit != layers.shown_unit(units[axis]):
            units[axis] = None if str(unit) == "pixel" else str(unit)
    corrected = replace(info, voxel_size=tuple(sizes), offset=tuple(offsets), units=tuple(units))
    labelled = dict(enumerate(info.axes)) | dict(zip(axes, layer.axis_labels, strict=True))
    letters = tuple(label.lower() for label in labelled.values())
    # Any other label is only for show. Channels have been treated as such, and stay so.
    if len(set(letters) & set("tczyx")) == len(letters) and all(
        (old == "c") == (new == "c") for old, new in zip(info.axes, letters, strict=True)
    ):
        corrected = replace(corrected, axes=letters)
    return Overrides.between([info], [corrected])
