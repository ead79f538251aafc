"""How a result's channels are to be shown, on screen and by the readers of an export."""

from __future__ import annotations

from chunkplan import ops
from chunkplan._formats.metadata import RGB
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source, StyledChannel
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count, known_channels
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.spec import Chain, Image

# After any other op, a window that suited the source may show nothing.
_KEEPS_VALUES = (
    *(ops.SelectChannel, ops.Downsample, ops.Warp, ops.Mask, ops.Gaussian, ops.UnsharpMask),
    *(ops.Mean, ops.Median, ops.Erode, ops.Dilate, ops.Open, ops.Close),
)


def is_rgb(info: ArrayInfo) -> bool:
    """Whether the last axis is three or four channels."""
    return len(info.shape) > 2 and info.axes[-1] == "c" and info.shape[-1] in (3, 4)


def is_colour(source: Source) -> bool:
    """Whether a source is a colour image. Three classes or dyes have names, or are not bytes."""
    info = source.info()
    is_unnamed = (
        not source.channels and info.dtype.name == "uint8" and source.format != "ilastik HDF5"
    )
    return is_rgb(info) and (is_unnamed or source.channels[:3] == RGB[:3])


def ops_of(pipeline: Pipeline) -> list[Op]:
    """Return the ops that a result has been through, from its first source on."""
    image: Image | None = pipeline.spec
    found = list[Op]()
    while isinstance(image, Chain):
        found[:0] = [entry.op for entry in image.entries if entry.op is not None]
        image = image.source
    return found


def styled_channels(pipeline: Pipeline) -> tuple[StyledChannel, ...]:
    """Return the channels of a result. They keep their style only if the ops keep the values."""
    info = pipeline.info()
    root = pipeline.root
    channels = known_channels(info)
    keeps_values = info.kind == "image" and all(
        isinstance(op, _KEEPS_VALUES) or (isinstance(op, ops.Cast) and op.dtype.startswith("float"))
        for op in ops_of(pipeline)
    )
    if not channels and is_colour(root) and channel_count(info) == channel_count(root.info()):
        channels = RGB[: channel_count(info)]
    if channels[:3] == RGB[:3] and info.kind == "image":
        has_bytes = (root.info() if keeps_values else info).dtype.name == "uint8"
        window = (0.0, 255.0) if has_bytes else None
        # Readers add channels up, and an opaque alpha would turn everything white.
        usual = [StyledChannel(*each, window, each != RGB[3]) for each in channels]
    else:
        usual = [StyledChannel(*each) for each in channels]
    return tuple(
        own if keeps_values and isinstance(own, StyledChannel) else plain
        for own, plain in zip(channels, usual, strict=True)
    )
