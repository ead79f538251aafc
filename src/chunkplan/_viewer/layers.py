"""Translate between pipelines and napari's layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pint
from napari.layers import Labels

from chunkplan._errors import InputError
from chunkplan._formats.metadata import axes_named
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.dask_array import LazyArray, grown_blocks, lazy_array
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.contrast import first_guess
from chunkplan._viewer.napari_private import Layer, as_pyramid

_LEAST_BLOCK_SIDE = 256


def source_of(layer: Layer) -> Source:
    """An Image or Labels layer's data, with its calibration."""
    target = list(layer.data) if layer.multiscale else layer.data
    if (
        (shown := pipeline_of(layer)) is not None
        and not shown.ops
        and isinstance(shown.source, Source)
    ):
        target = shown.source
        if _is_placed_as(layer, target.info()):
            return target
    colours = ("c",) if getattr(layer, "rgb", False) else ()
    axes = axes_named(layer.axis_labels, layer.ndim)
    if colours and "c" in axes:
        axes = tuple("t" if letter == "c" else letter for letter in axes)
    units = [None if unit == "pixel" else unit for unit in map(str, layer.units)]
    overrides = Overrides(
        axes=(*axes, *colours),
        voxel_size=(*np.abs(layer.scale), *[1.0] * len(colours)),
        units=(*units, *[None] * len(colours)),
        offset=(*layer.translate, *[0.0] * len(colours)),
        kind="label" if isinstance(layer, Labels) else "image",
    )
    return open_with(target, overrides)


def _is_placed_as(layer: Layer, info: ArrayInfo) -> bool:
    own = own_placement(info)
    own["units"] = map(pint.get_application_registry().Unit, own["units"])
    return all(tuple(getattr(layer, name)) == tuple(values) for name, values in own.items())


def pipeline_of(layer: Layer) -> Pipeline | None:
    """The pipeline whose levels are exactly this layer's data."""
    levels = list(layer.data) if getattr(layer, "multiscale", False) else []
    if not levels or not all(isinstance(a, LazyArray) and a._is_unchanged for a in levels):
        return None
    pipeline: Pipeline = levels[0]._window.pipeline
    expected = [(pipeline, i, pipeline.info(i).shape) for i in range(pipeline.num_levels)]
    found = [(array._window.pipeline, array._window.level, array.shape) for array in levels]
    return pipeline if found == expected else None


def is_rgb(info: ArrayInfo) -> bool:
    return len(info.shape) > 2 and info.axes[-1] == "c" and info.shape[-1] in (3, 4)


def layer_type(info: ArrayInfo) -> str:
    return "image" if info.kind == "image" or is_rgb(info) else "labels"


def position(info: ArrayInfo) -> object:
    """Equal for results that lie in the same place."""
    return info.shape, info.axes, info.voxel_size, info.offset, info.units


def outline(pipeline: Pipeline) -> object:
    """Equal for pipelines that can take turns in one layer."""
    info = pipeline.info()
    shapes = [pipeline.info(level).shape for level in range(pipeline.num_levels)]
    return layer_type(info), position(info), shapes


def default_name(pipeline: Pipeline) -> str:
    return pipeline.name or f"{pipeline._root._name} result"


def own_placement(info: ArrayInfo, ndim: int | None = None) -> dict[str, Any]:
    ndim = ndim or len(info.shape) - is_rgb(info)
    return {
        "scale": info.voxel_size[:ndim],
        "translate": info.offset[:ndim],
        "units": [_unit(unit) for unit in info.units[:ndim]],
        "axis_labels": info.axes[:ndim],
    }


def layer_arguments(pipeline: Pipeline) -> dict[str, Any]:
    """For a layer whose constructor reads nothing."""
    info = pipeline.info()
    arguments: dict[str, Any] = {
        "name": default_name(pipeline),
        "multiscale": True,
        "visible": False,
        "cache": False,
        "projection_mode": "none",
        **own_placement(info),
    }
    if layer_type(info) == "image":
        limits = (0, 1) if info.kind == "mask" else first_guess(pipeline._root.info().dtype)
        arguments |= {"rgb": is_rgb(info), "contrast_limits": limits}
    return arguments


def layer_data(pipeline: Pipeline) -> Sequence[LazyArray]:
    pipeline = pipeline._frozen()
    info = pipeline.info()
    if len(info.shape) < 2 or info.dtype.kind == "c":
        raise InputError(f"napari cannot show {info.dtype} voxels of shape {info.shape}")
    levels: Sequence[LazyArray] = as_pyramid(
        [_level_data(pipeline, level) for level in range(pipeline.num_levels)]
    )
    return levels


def _level_data(pipeline: Pipeline, level: int) -> LazyArray:
    """napari widens its view to whole dask blocks, so these grow in depth, not in width."""
    info = pipeline.info(level)
    spatial = spatial_axes(info.axes)
    blocks = tuple(
        _LEAST_BLOCK_SIDE if axis in spatial[-2:] else side for axis, side in enumerate(info.chunks)
    )
    # Labels would wrap bool data in an ordinary dask array, which blocks.
    dtype = np.dtype(np.uint8) if info.dtype == bool else info.dtype
    return lazy_array(pipeline, level, grown_blocks(pipeline, level, blocks, spatial[:-2]), dtype)


def _unit(name: str | None) -> str:
    try:
        pint.get_application_registry().Unit(name or "pixel")
    except Exception:  # pint's parser raises many types
        return "pixel"
    return name or "pixel"
