"""Which channels get a layer of their own, and in what colour."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from chunkplan._graph.source import Channel
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count, known_channels
from chunkplan._pipeline.display import is_rgb, styled_channels
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.arrows import is_matched
from chunkplan._viewer.notices import plain

# With more, the channels are a slider.
MOST_CHANNEL_LAYERS = 16
_COLOURS = ("magenta", "green", "cyan", "yellow", "red", "blue")
_PER_AXIS = ("shape", "chunks", "axes", "voxel_size", "offset", "units")


def layer_channels(info: ArrayInfo, splits: bool) -> list[int | None]:
    """What each layer of a result shows. None is all of it."""
    count = channel_count(info)
    if splits and 1 < count <= MOST_CHANNEL_LAYERS and len(info.shape) > 2 and not is_rgb(info):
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
    if is_matched(pipeline._node):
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
