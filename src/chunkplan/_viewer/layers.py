"""Translate between pipelines and napari's layers: data, channels, contrast and placement."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pint
from napari.layers import Image, Labels

from chunkplan._errors import InputError
from chunkplan._formats.metadata import axes_named
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Channel, Source
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import channel_count, known_channels, spatial_axes
from chunkplan._pipeline.dask_array import LazyArray, grown_blocks, lazy_array
from chunkplan._pipeline.display import is_rgb, styled_channels
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._secrets import redacted
from chunkplan._viewer.frame import Frame
from chunkplan._viewer.napari_private import Layer, as_pyramid, install_guards
from chunkplan._viewer.notices import plain
from chunkplan._viewer.sampling import is_matched

Placement: TypeAlias = dict[str, Any]
"""The arguments that say where a layer lies in the viewer's world."""
PLACEMENT = ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")
# With more, the channels are a slider.
MAX_CHANNEL_LAYERS = 16
_COLOURS = ("magenta", "green", "cyan", "yellow", "red", "blue")
_MIN_BLOCK_SIDE = 256
_UNIT_NAME = re.compile(r"(?:1/)?[A-Za-z_µμÅ\N{ANGSTROM SIGN}åö°]{1,40}")
# A few hot voxels must not darken everything else.
_CONTRAST_PERCENTILES = (0.3, 99.7)
_MAX_CONTRAST_SAMPLES = 50_000


class Crop(NamedTuple):
    """One box of one level."""

    level: int
    box: Box


# From a pipeline to a layer


def new_layer(
    pipeline: Pipeline, channel: int | None, changes: dict[str, Any], part: Crop | None = None
) -> Layer:
    """Return a layer that is hidden, since showing it would block until a view has hooked it."""
    cls = Image if layer_type(pipeline.info()) == "image" else Labels
    arguments = layer_arguments(pipeline, channel) | changes | {"visible": False}
    return cls(layer_data(pipeline, channel, part), **arguments)


def layer_type(info: ArrayInfo) -> str:
    return "image" if info.kind == "image" or is_rgb(info) else "labels"


def layer_data(
    pipeline: Pipeline, channel: int | None = None, part: Crop | None = None
) -> Sequence[LazyArray]:
    """Return a dask array for each level, or for `part` alone."""
    pipeline = pipeline.frozen()
    info = pipeline.info()
    if len(info.shape) < 2 or info.dtype.kind == "c":
        raise InputError(f"napari cannot show {info.dtype} voxels of shape {info.shape}")
    levels = range(pipeline.num_levels) if part is None else [part.level]
    arrays = [_level_data(pipeline, level) for level in levels]
    if part is not None or channel is not None:
        key: list[slice | int] = [*part.box.slices] if part else [slice(None)] * len(info.shape)
        if channel is not None:
            key[info.axes.index("c")] = channel
        arrays = [array[tuple(key)] for array in arrays]
    install_guards()
    return as_pyramid(arrays)


def _level_data(pipeline: Pipeline, level: int) -> LazyArray:
    # napari widens its view to whole dask blocks, so these grow in depth, not in width.
    info = pipeline.info(level)
    spatial = spatial_axes(info.axes)
    blocks = tuple(
        _MIN_BLOCK_SIDE if axis in spatial[-2:] else side for axis, side in enumerate(info.chunks)
    )
    # Labels would wrap bool data in an ordinary dask array, which blocks.
    dtype = np.dtype(np.uint8) if info.dtype == bool else info.dtype
    return lazy_array(pipeline, level, grown_blocks(pipeline, level, blocks, spatial[:-2]), dtype)


def layer_arguments(pipeline: Pipeline, channel: int | None = None) -> dict[str, Any]:
    """Return all but the data and the visibility. With these, the constructor reads nothing."""
    info = pipeline.info() if channel is None else _without_channel_axis(pipeline.info())
    arguments: dict[str, Any] = {
        "name": layer_name(pipeline, channel, default_name(pipeline)),
        "multiscale": True,
        "cache": False,
        **own_placement(info),
    }
    if layer_type(info) == "image":
        limits = (0, 1) if info.kind == "mask" else _dtype_limits(pipeline.root.info().dtype)
        arguments["contrast_limits"] = _stored_limits(pipeline, channel) or limits
        arguments["rgb"] = is_rgb(info)
        if channel is not None:
            count = channel_count(pipeline.info())
            arguments |= colouring(_channel_of(pipeline, channel), channel, count)
    return arguments


def default_name(pipeline: Pipeline) -> str:
    return redacted(pipeline.name or f"{pipeline.root.name} result", is_address=True)


def layer_name(pipeline: Pipeline, channel: int | None, title: str) -> str:
    if channel is None:
        return title
    return channel_title(_channel_of(pipeline, channel), channel, title)


def is_in_same_place(a: ArrayInfo, b: ArrayInfo) -> bool:
    names = ("shape", "axes", "voxel_size", "offset", "units")
    return all(getattr(a, name) == getattr(b, name) for name in names)


def fits_same_layers(a: Pipeline, b: Pipeline) -> bool:
    """Return whether two pipelines can take turns in the same layers."""
    return (
        layer_type(a.info()) == layer_type(b.info())
        and is_in_same_place(a.info(), b.info())
        and a.num_levels == b.num_levels
        and all(a.info(level).shape == b.info(level).shape for level in range(a.num_levels))
    )


# From a layer to a pipeline


def windows_of(layer: Layer) -> list[Window[Pipeline]]:
    """Return what each level of a layer shows of a pipeline. An ordinary layer has none."""
    levels = list(layer.data) if getattr(layer, "multiscale", False) else []
    is_ours = all(isinstance(level, LazyArray) and level.is_unchanged for level in levels)
    return [level.window for level in levels] if is_ours else []


def outline_of(layer: Layer) -> object:
    """Return a value that is equal for layers that show the same part of the same pipeline."""
    return [(window.pipeline, window.level, window.picks) for window in windows_of(layer)]


def pipeline_of(layer: Layer) -> Pipeline | None:
    """Return the pipeline whose levels are exactly this layer's data."""
    if not (windows := windows_of(layer)):
        return None
    pipeline = windows[0].pipeline
    expected = [(pipeline, i, pipeline.info(i).shape) for i in range(pipeline.num_levels)]
    found = [(window.pipeline, window.level, window.shape) for window in windows]
    return pipeline if found == expected else None


def source_of(layer: Layer) -> Source:
    """Return the data of an Image or Labels layer as a source, with the layer's calibration."""
    data = list(layer.data) if layer.multiscale else layer.data
    shown = pipeline_of(layer)
    if shown is not None and not shown.ops and isinstance(shown.source, Source):
        data = shown.source
        own = own_placement(data.info())
        own["units"] = map(shown_unit, own["units"])
        if all(tuple(getattr(layer, name)) == tuple(values) for name, values in own.items()):
            return data
    colours = ("c",) if getattr(layer, "rgb", False) else ()
    axes = axes_named(layer.axis_labels, layer.ndim)
    if colours and "c" in axes:
        axes = tuple("t" if letter == "c" else letter for letter in axes)
    units = [None if unit == "pixel" else unit for unit in map(str, layer.units)]
    # A Labels layer shows masks too, whose objects would all be one label.
    is_mask = any(window.pipeline.info().kind == "mask" for window in windows_of(layer))
    is_mask = is_mask or _has_booleans(layer)
    overrides = Overrides(
        axes=(*axes, *colours),
        voxel_size=(*np.abs(layer.scale), *[1.0] * len(colours)),
        units=(*units, *[None] * len(colours)),
        offset=(*layer.translate, *[0.0] * len(colours)),
        kind=("mask" if is_mask else "label") if isinstance(layer, Labels) else "image",
    )
    return open_with(data, overrides)


def _has_booleans(layer: Layer) -> bool:
    """Return whether a layer is napari's view of booleans as bytes, with no other ID painted in."""
    finest = layer.data[0] if layer.multiscale else layer.data
    base = finest.base if isinstance(finest, np.ndarray) else None
    is_view = isinstance(layer, Labels) and isinstance(base, np.ndarray) and base.dtype == bool
    return bool(is_view and finest.max(initial=0) <= 1)


# Channels


def layer_channels(info: ArrayInfo, splits: bool) -> list[int | None]:
    """Return the channel that each layer of a result shows. None stands for all of them."""
    count = channel_count(info)
    if splits and 1 < count <= MAX_CHANNEL_LAYERS and len(info.shape) > 2 and not is_rgb(info):
        return list(range(count))
    return [None]


def layer_info(info: ArrayInfo, splits: bool) -> ArrayInfo:
    """Return a result's info with the axes that each of its layers has."""
    return info if layer_channels(info, splits) == [None] else _without_channel_axis(info)


def is_active(channels: Sequence[Channel], number: int | None) -> bool:
    """Return False for a channel that its file has switched off, unless it has done so for all."""
    flags = [getattr(each, "is_active", True) for each in channels]
    return number is None or not any(flags) or flags[number]


def channel_title(channel: Channel, number: int, whole: str) -> str:
    return f"{plain(channel.name or f'channel {number}')} of {whole}"


def colouring(channel: Channel, number: int, count: int) -> dict[str, Any]:
    """Return the arguments that colour the layer of one of `count` channels."""
    colour = channel.color
    if count == 1:
        return {} if colour in (None, "#ffffff", "#000000") else {"colormap": colour}
    if colour in (None, "#000000"):
        colour = _COLOURS[number % len(_COLOURS)]
    return {"colormap": "gray" if colour == "#ffffff" else colour, "blending": "additive"}


def _without_channel_axis(info: ArrayInfo) -> ArrayInfo:
    at = info.axes.index("c")
    names = ("shape", "chunks", "axes", "voxel_size", "offset", "units")
    values: dict[str, Any] = {name: getattr(info, name) for name in names}
    return replace(info, **{name: each[:at] + each[at + 1 :] for name, each in values.items()})


def _channel_of(pipeline: Pipeline, number: int) -> Channel:
    """Return the source's name and colour if the ops keep its channels, or a field's component."""
    if is_matched(pipeline.node):
        letters = [letter for letter in pipeline.info().axes if letter in "zyx"]
        return Channel(f"{letters[number]} shift")
    known = known_channels(pipeline.info())
    return Channel._make(known[number]) if known else Channel()


# Contrast


class AutoContrast:
    """Sets an image layer's contrast from real values, until the user sets it.

    The limits follow the first view, and then only widen, once for each finer level: coarse levels
    average bright details away, so limits taken from them alone would saturate. Where a slider
    steps through the channels, each has limits of its own. Limits that the source's file stores
    are used instead, while the ops keep its values.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._limits = tuple(layer.contrast_limits)
        self._settled_level: int | None = None
        self._last_seen: tuple[int, int, bool] | None = None
        self._channel: int | None = None

    @property
    def is_in_charge(self) -> bool:
        return tuple(self._layer.contrast_limits) == self._limits

    def update(self, frame: Frame, is_complete: bool) -> None:
        if not self.is_in_charge:
            return
        axes = frame.stage.axes
        dtype = frame.pixels.dtype
        if "c" in axes and self._channel != (channel := frame.box.start[axes.index("c")]):
            self._channel = channel
            self._settled_level = None
        if self._settled_level is None:
            if stored := _stored_limits(frame.pipeline, None if self._layer.rgb else self._channel):
                self._set(stored, _dtype_limits(dtype))
                self._settled_level = 0
                return
        elif frame.level >= self._settled_level or not is_complete:
            return
        seen = (id(frame), len(frame.samples), is_complete)
        if not frame.samples or seen == self._last_seen:
            return
        self._last_seen = seen
        values = np.concatenate(list(frame.samples.values()))
        values = values[:: len(values) // _MAX_CONTRAST_SAMPLES + 1].astype(float)
        values = values[np.isfinite(values)]
        if not len(values) or values.min() == values.max():
            return
        extremes = (values.min(), values.max())
        low, high = np.percentile(values, _CONTRAST_PERCENTILES)
        if low == high:
            low, high = extremes
        if self._settled_level is not None:
            low = min(low, self._limits[0])
            high = max(high, self._limits[1])
        is_bytes = dtype.kind in "iu" and dtype.itemsize == 1
        self._set((low, high), _dtype_limits(dtype) if is_bytes else extremes)
        if is_complete:
            self._settled_level = frame.level

    def _set(self, limits: tuple[float, float], extremes: tuple[float, float]) -> None:
        self._layer.contrast_limits_range = (min(*limits, *extremes), max(*limits, *extremes))
        self._layer.contrast_limits = limits
        self._limits = tuple(self._layer.contrast_limits)


def _dtype_limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return contrast limits for voxels of which none has been read."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return 0.0, 1.0


def _stored_limits(pipeline: Pipeline, channel: int | None) -> tuple[float, float] | None:
    """Return the contrast limits that the source's file asks for, of a channel or of RGB."""
    channels = styled_channels(pipeline)
    chosen = channels[:3] if channel is None else channels[channel : channel + 1]
    windows = [each.window for each in chosen if each.window]
    if not windows or len(windows) < len(chosen):
        return None
    return min(low for low, _ in windows), max(high for _, high in windows)


# Placement


def own_placement(info: ArrayInfo, ndim: int | None = None) -> Placement:
    """Return the placement that a volume's own calibration gives its first `ndim` axes."""
    ndim = ndim or len(info.shape) - is_rgb(info)
    return {
        "scale": info.voxel_size[:ndim],
        "translate": info.offset[:ndim],
        "units": [_safe_unit(unit) for unit in info.units[:ndim]],
        "axis_labels": info.axes[:ndim],
    }


def placement_of(layer: Layer) -> Placement:
    """Return the arguments that put another layer exactly where this one is."""
    placement = {name: getattr(layer, name) for name in PLACEMENT}
    return placement | {"affine": layer.affine.affine_matrix}


def resampled(placement: Placement, origin: Any, step: Any) -> Placement:
    """Return the placement of a layer whose voxel *i* lies at ``origin + i * step`` of another."""
    linear = placement["rotate"] @ _shear_matrix(placement["shear"], len(step))
    return placement | {
        "translate": placement["translate"] + linear @ (origin * placement["scale"]),
        "scale": placement["scale"] * step,
    }


def regridded(placement: Placement, old: ArrayInfo, new: ArrayInfo) -> Placement:
    """Return the placement that lays `new` over `old`, the same volume on another grid."""
    if (old.axes, old.voxel_size, old.offset) == (new.axes, new.voxel_size, new.offset):
        return placement
    before, after = (info.axes[: len(info.axes) - is_rgb(info)] for info in (old, new))
    common = [letter for letter in after if letter in before]
    theirs, ours = ([axes.index(letter) for letter in common] for axes in (before, after))
    origin = np.zeros(len(before))
    step = np.ones(len(before))
    sizes = np.take(old.voxel_size, theirs)
    origin[theirs] = (np.take(new.offset, ours) - np.take(old.offset, theirs)) / sizes
    step[theirs] = np.take(new.voxel_size, ours) / sizes
    moved = resampled(placement, origin, step)
    result: Placement = {name: list(values) for name, values in own_placement(new).items()}
    for name, values in result.items():
        for source, target in zip(theirs, ours, strict=True):
            values[target] = moved[name][source]
    moved["shear"] = _shear_matrix(moved["shear"], len(before))
    for name, extra in (("rotate", []), ("shear", []), ("affine", [-1])):
        result[name] = np.eye(len(after) + len(extra))
        rows = ours + extra
        source_rows = theirs + extra
        result[name][np.ix_(rows, rows)] = moved[name][np.ix_(source_rows, source_rows)]
    return result


def axis_aligned(placement: Placement) -> tuple[Any, Any] | None:
    """Return a placement as a scale and a translation, or None if it turns, shears or mirrors."""
    affine = placement["affine"]
    scale = placement["scale"]
    linear = affine[:-1, :-1] @ placement["rotate"] @ _shear_matrix(placement["shear"], len(scale))
    stretch = np.diag(linear)
    if not np.allclose(linear, np.diag(stretch), atol=1e-12) or (stretch * scale <= 0).any():
        return None
    return stretch * scale, affine[:-1, :-1] @ placement["translate"] + affine[:-1, -1]


def take_units(layer: Layer, units: Sequence[Any]) -> None:
    """Give a layer the units of its replacement, since napari warns while any two disagree."""
    own = [*layer.units]
    shared = min(len(own), len(units))
    if own[-shared:] != [*units[-shared:]]:
        layer.units = [*own[:-shared], *units[-shared:]]


def shown_unit(name: str | None) -> Any:
    """Return a unit as a layer has it."""
    return pint.get_application_registry().Unit(_safe_unit(name))


def _safe_unit(name: str | None) -> str:
    # pint works out any arithmetic in a unit, which for 9**9**9 does not end.
    if not _UNIT_NAME.fullmatch(name := (name or "").strip()):
        return "pixel"
    try:
        pint.get_application_registry().Unit(name)
    except Exception:  # pint's parser raises many types
        return "pixel"
    return name


def _shear_matrix(shear: Any, ndim: int) -> Any:
    # napari gives a shear as a matrix, or as the values above its diagonal.
    if np.ndim(shear) == 2:
        return shear
    matrix = np.eye(ndim)
    matrix[np.triu_indices(ndim, 1)] = shear
    return matrix
