"""Translate between pipelines and napari's layers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pint
from napari.layers import Labels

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
from chunkplan._viewer import napari_private
from chunkplan._viewer.frame import Frame
from chunkplan._viewer.napari_private import Layer, as_pyramid
from chunkplan._viewer.notices import plain
from chunkplan._viewer.target import is_matched

# --- Which channels get a layer of their own, and in what colour.

# With more, the channels are a slider.
MAX_CHANNEL_LAYERS = 16
_COLOURS = ("magenta", "green", "cyan", "yellow", "red", "blue")
_PER_AXIS = ("shape", "chunks", "axes", "voxel_size", "offset", "units")


def layer_channels(info: ArrayInfo, splits: bool) -> list[int | None]:
    """What each layer of a result shows. None is all of it."""
    count = channel_count(info)
    if splits and 1 < count <= MAX_CHANNEL_LAYERS and len(info.shape) > 2 and not is_rgb(info):
        return list(range(count))
    return [None]


def as_shown(info: ArrayInfo, channel: int | None) -> ArrayInfo:
    """A channel's layer has no channel axis."""
    if channel is None:
        return info
    at = info.axes.index("c")
    values: dict[str, Any] = {name: getattr(info, name) for name in _PER_AXIS}
    return replace(info, **{name: each[:at] + each[at + 1 :] for name, each in values.items()})


def layer_info(info: ArrayInfo, splits: bool) -> ArrayInfo:
    """A result, with the axes that each of its layers has."""
    return as_shown(info, layer_channels(info, splits)[0])


def channel_of(pipeline: Pipeline, number: int) -> Channel:
    """The source's name and colour, if the ops keep its channels; or a field's component."""
    if is_matched(pipeline.node):
        letters = [letter for letter in pipeline.info().axes if letter in "zyx"]
        return Channel(f"{letters[number]} shift")
    known = known_channels(pipeline.info())
    return Channel._make(known[number]) if known else Channel()


def window_of(pipeline: Pipeline, channel: int | None) -> tuple[float, float] | None:
    """The contrast that the source's file asks for. None stands for all channels, as of RGB."""
    channels = styled_channels(pipeline)
    chosen = channels[:3] if channel is None else channels[channel : channel + 1]
    windows = [each.window for each in chosen if each.window]
    if not windows or len(windows) < len(chosen):
        return None
    return min(low for low, _ in windows), max(high for _, high in windows)


def is_active(channels: Sequence[Channel], number: int | None) -> bool:
    """False for a channel that its file has switched off, unless it has done so for all."""
    flags = [getattr(each, "is_active", True) for each in channels]
    return number is None or not any(flags) or flags[number]


def channel_title(channel: Channel, number: int, whole: str) -> str:
    return f"{plain(channel.name or f'channel {number}')} of {whole}"


def colouring(channel: Channel, number: int, count: int) -> dict[str, Any]:
    colour = channel.color
    if count == 1:
        return {} if colour in (None, "#ffffff", "#000000") else {"colormap": colour}
    if colour in (None, "#000000"):
        colour = _COLOURS[number % len(_COLOURS)]
    return {"colormap": "gray" if colour == "#ffffff" else colour, "blending": "additive"}


# --- Set an image layer's contrast from real values, until the user takes over.

# A few hot voxels must not darken everything else.
_PERCENTILES = (0.3, 99.7)
_MAX_SAMPLES = 50_000


def first_guess(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Limits for a source of `dtype` before any of it has been read."""
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return 0.0, 1.0


class AutoContrast:
    """Follows the first view, then only widens, once for each finer level.

    Coarse levels average bright details away, so limits taken from them alone would saturate.
    Where a slider steps through the channels, each has limits of its own. A window that the
    source's file gives is used instead, while the ops keep its values.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._set = tuple(layer.contrast_limits)
        self._settled_level: int | None = None
        self._last_seen: tuple[int, int, bool] | None = None
        self._channel: int | None = None

    @property
    def is_in_charge(self) -> bool:
        return tuple(self._layer.contrast_limits) == self._set

    def update(self, frame: Frame, is_complete: bool) -> None:
        if not self.is_in_charge:
            return
        axes = frame.stage.axes
        if "c" in axes and self._channel != (channel := frame.box.start[axes.index("c")]):
            self._channel = channel
            self._settled_level = None
        if self._settled_level is None:
            window = window_of(frame.window.pipeline, None if self._layer.rgb else self._channel)
            if window is not None:
                self._use(window, first_guess(frame.pixels.dtype))
                self._settled_level = 0
        if not frame.samples:
            return
        if self._settled_level is not None and (
            frame.level >= self._settled_level or not is_complete
        ):
            return
        seen = self._last_seen
        self._last_seen = (id(frame), len(frame.samples), is_complete)
        if seen == self._last_seen:
            return
        values = np.concatenate(list(frame.samples.values()))
        values = values[:: len(values) // _MAX_SAMPLES + 1].astype(float)
        values = values[np.isfinite(values)]
        if not len(values) or values.min() == values.max():
            return
        low, high = np.percentile(values, _PERCENTILES)
        least = values.min()
        most = values.max()
        if low == high:
            low = least
            high = most
        if self._settled_level is not None:
            low = min(low, self._set[0])
            high = max(high, self._set[1])
        if frame.pixels.dtype.kind in "iu" and frame.pixels.dtype.itemsize == 1:
            least, most = first_guess(frame.pixels.dtype)
        self._use((low, high), (least, most))
        if is_complete:
            self._settled_level = frame.level

    def _use(self, limits: tuple[float, float], extremes: tuple[float, float]) -> None:
        self._layer.contrast_limits_range = (min(*limits, *extremes), max(*limits, *extremes))
        self._layer.contrast_limits = limits
        self._set = tuple(self._layer.contrast_limits)


# --- Translate between pipelines and napari's layers.

_MIN_BLOCK_SIDE = 256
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
    is_ours = all(isinstance(level, LazyArray) and level.is_unchanged for level in levels)
    return [level.window for level in levels] if is_ours else []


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
    return redacted(pipeline.name or f"{pipeline.root.name} result", is_address=True)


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
        limits = (0, 1) if info.kind == "mask" else first_guess(pipeline.root.info().dtype)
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
    pipeline = pipeline.frozen()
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
    napari_private.install_guards()
    pyramid: Sequence[LazyArray] = as_pyramid(arrays)
    return pyramid


def _level_data(pipeline: Pipeline, level: int) -> LazyArray:
    """napari widens its view to whole dask blocks, so these grow in depth, not in width."""
    info = pipeline.info(level)
    spatial = spatial_axes(info.axes)
    blocks = tuple(
        _MIN_BLOCK_SIDE if axis in spatial[-2:] else side for axis, side in enumerate(info.chunks)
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


# --- Where a layer lies in the viewer's world.

Placement: TypeAlias = dict[str, Any]
PLACEMENT = ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")


def placement_of(layer: Layer) -> Placement:
    """The arguments that put another layer exactly where this one is."""
    placement = {name: getattr(layer, name) for name in PLACEMENT}
    return placement | {"affine": layer.affine.affine_matrix}


def take_units(layer: Layer, units: Sequence[Any]) -> None:
    """For a layer about to be replaced: napari warns while any two disagree, by their last axes."""
    own = [*layer.units]
    shared = min(len(own), len(units))
    if own[-shared:] != [*units[-shared:]]:
        layer.units = [*own[:-shared], *units[-shared:]]


def resampled(placement: Placement, origin: Any, step: Any) -> Placement:
    """For a layer whose voxel *i* lies at ``origin + i * step`` in the voxels of another."""
    linear = placement["rotate"] @ _shear_matrix(placement["shear"], len(step))
    return placement | {
        "translate": placement["translate"] + linear @ (origin * placement["scale"]),
        "scale": placement["scale"] * step,
    }


def axis_aligned(placement: Placement) -> tuple[Any, Any] | None:
    """The scale and the translation that say all of it. None if it turns, shears or mirrors."""
    affine = placement["affine"]
    scale = placement["scale"]
    linear = affine[:-1, :-1] @ placement["rotate"] @ _shear_matrix(placement["shear"], len(scale))
    stretch = np.diag(linear)
    if not np.allclose(linear, np.diag(stretch), atol=1e-12) or (stretch * scale <= 0).any():
        return None
    return stretch * scale, affine[:-1, :-1] @ placement["translate"] + affine[:-1, -1]


def regridded(placement: Placement, old: ArrayInfo, new: ArrayInfo) -> Placement:
    """For a layer of `new`, to lie over one of `old`: the same volume, on another grid."""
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


def _shear_matrix(shear: Any, ndim: int) -> Any:
    """napari gives a shear as a matrix, or as the values above its diagonal."""
    if np.ndim(shear) == 2:
        return shear
    matrix = np.eye(ndim)
    matrix[np.triu_indices(ndim, 1)] = shear
    return matrix
