"""Translate between pipelines and napari's layers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pint
from napari.layers import Labels

from chunkplan._errors import InputError
from chunkplan._formats.metadata import axes_named
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline.dask_array import LazyArray, grown_blocks, lazy_array
from chunkplan._pipeline.display import is_rgb
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._secrets import redacted
from chunkplan._viewer import pyramids
from chunkplan._viewer.channels import as_shown, channel_of, channel_title, colouring, window_of
from chunkplan._viewer.contrast import first_guess
from chunkplan._viewer.napari_private import Layer, as_pyramid

_LEAST_BLOCK_SIDE = 256
_UNIT_NAME = re.compile(r"(?:1/)?[A-Za-z_µμÅ\N{ANGSTROM SIGN}åö°]{1,40}")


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
    own["units"] = map(shown_unit, own["units"])
    return all(tuple(getattr(layer, name)) == tuple(values) for name, values in own.items())


def pipeline_of(layer: Layer) -> Pipeline | None:
    """The pipeline whose levels are exactly this layer's data."""
    windows = windows_of(layer)
    if not windows:
        return None
    pipeline = windows[0].pipeline
    expected = [(pipeline, i, pipeline.info(i).shape) for i in range(pipeline.num_levels)]
    found = [(window.pipeline, window.level, window.shape) for window in windows]
    return pipeline if found == expected else None


def windows_of(layer: Layer) -> list[Window]:
    """What each level shows of a pipeline. An ordinary layer has none."""
    levels = list(layer.data) if getattr(layer, "multiscale", False) else []
    is_ours = all(isinstance(level, LazyArray) and level._is_unchanged for level in levels)
    return [level._window for level in levels] if is_ours else []


def outline_of(layer: Layer) -> object:
    """Equal for layers that show the same."""
    return [(window.pipeline, window.level, window.picks) for window in windows_of(layer)]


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
    return redacted(pipeline.name or f"{pipeline._root._name} result", is_address=True)


def own_placement(info: ArrayInfo, ndim: int | None = None) -> dict[str, Any]:
    ndim = ndim or len(info.shape) - is_rgb(info)
    return {
        "scale": info.voxel_size[:ndim],
        "translate": info.offset[:ndim],
        "units": [_unit(unit) for unit in info.units[:ndim]],
        "axis_labels": info.axes[:ndim],
    }


def layer_arguments(pipeline: Pipeline, channel: int | None = None) -> dict[str, Any]:
    """For a layer whose constructor reads nothing."""
    info = as_shown(pipeline.info(), channel)
    arguments: dict[str, Any] = {
        "name": layer_name(pipeline, channel, default_name(pipeline)),
        "multiscale": True,
        "visible": False,
        "cache": False,
        **own_placement(info),
    }
    if layer_type(info) == "image":
        limits = (0, 1) if info.kind == "mask" else first_guess(pipeline._root.info().dtype)
        limits = window_of(pipeline, channel) or limits
        arguments |= {"rgb": is_rgb(info), "contrast_limits": limits}
        if channel is not None:
            count = channel_count(pipeline.info())
            arguments |= colouring(channel_of(pipeline, channel), channel, count)
    return arguments


def layer_name(pipeline: Pipeline, channel: int | None, title: str) -> str:
    if channel is None:
        return title
    return channel_title(channel_of(pipeline, channel), channel, title)


def layer_data(
    pipeline: Pipeline, channel: int | None = None, part: tuple[int, Box] | None = None
) -> Sequence[LazyArray]:
    """Every level whole, or with `part` just one box of one level."""
    pipeline = pipeline._frozen()
    info = pipeline.info()
    if len(info.shape) < 2 or info.dtype.kind == "c":
        raise InputError(f"napari cannot show {info.dtype} voxels of shape {info.shape}")
    levels = range(pipeline.num_levels) if part is None else part[:1]
    arrays = [_level_data(pipeline, level) for level in levels]
    if part is not None or channel is not None:
        key: list[slice | int] = [*part[1].slices] if part else [slice(None)] * len(info.shape)
        if channel is not None:
            key[info.axes.index("c")] = channel
        arrays = [array[tuple(key)] for array in arrays]
    pyramids.install_guards()
    pyramid: Sequence[LazyArray] = as_pyramid(arrays)
    return pyramid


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


def shown_unit(name: str | None) -> Any:
    """As a layer has it."""
    return pint.get_application_registry().Unit(_unit(name))


def _unit(name: str | None) -> str:
    # pint works out any arithmetic in a unit, which for 9**9**9 does not end.
    if not _UNIT_NAME.fullmatch(name := (name or "").strip()):
        return "pixel"
    try:
        pint.get_application_registry().Unit(name)
    except Exception:  # pint's parser raises many types
        return "pixel"
    return name
