"""What an export records of how it was made, finished or not."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

from chunkplan._errors import InputError
from chunkplan._export.provenance.fingerprint import Fingerprint, our_version
from chunkplan._export.values import Options
from chunkplan._graph.op import Op
from chunkplan._graph.source import StyledChannel
from chunkplan._grid import Box
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline import recipe
from chunkplan._pipeline.display import ops_of, styled_channels
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe import recorded

# The folders of an absolute path in a sentence.
_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^'"\n]*[/\\])""")
_REASONS = {
    "sources": "its source is another, or has changed since",
    "recipe": "its recipe is another",
    "level": "it is of another level",
    "box": "it is of another box",
    "calibration": "it has another calibration",
    "image": "its image has other levels or another calibration now",
    "version": "it is another version of OME-Zarr",
    "levels": "it has other levels",
    "chunks": "it has other chunks",
    "shards": "it has other shards",
}


def key_of(pipeline: Pipeline, print_: Fingerprint, options: Options, box: Box) -> dict[str, Any]:
    """Equal, also after a trip through JSON, only for exports whose shards may be mixed."""
    axes = pipeline.info(options.level).axes
    key: dict[str, Any] = {
        "sources": print_.sources,
        "recipe": print_.recipe,
        "level": int(options.level),
        "box": [box.start, box.stop],
        "version": options.version,
        "levels": options.levels and int(options.levels),
    }
    for name, sides in (("chunks", options.chunks), ("shards", options.shards)):
        key[name] = None if sides is None else whole_per_axis(sides, axes, 1, name)
    if options.calibration.given:
        key["calibration"] = options.calibration.given
    if options.image_levels:
        key["image"] = [[i.shape, i.voxel_size, i.offset, i.units] for i in options.image_levels]
    return dict(json.loads(json.dumps(key)))


def difference(earlier: Any, key: dict[str, Any]) -> str | None:
    earlier = earlier if isinstance(earlier, dict) else {}
    return next((why for name, why in _REASONS.items() if earlier.get(name) != key.get(name)), None)


def record_of(
    pipeline: Pipeline, key: dict[str, Any], levels: int, destination: Path
) -> dict[str, Any]:
    """With as much of the recipe as can be written, and why the rest is left out.

    Exports are passed on, so it has no absolute path. Relative ones start beside the export.
    """
    text = left_out = None
    as_text = functools.partial(recipe.as_text, pipeline, folder=destination.parent, is_shared=True)
    try:
        text = as_text()
    except InputError as error:
        left_out = recipe.why_source_unsaveable(pipeline) or str(error)
        try:
            text = as_text(with_source=False)
        except InputError as worse:
            left_out = str(worse)
    return {
        "version": recorded.VERSION,
        "release": our_version(),
        "recipe": text,
        "left_out": left_out and _FOLDERS.sub("", left_out),
        "ops": list(map(_summary, ops_of(pipeline))),
        "levels": levels,
        "key": key,
    }


def channels_of(pipeline: Pipeline, box: Box) -> tuple[StyledChannel, ...]:
    """Those of the first source, if the ops keep them."""
    axes = pipeline.info().axes
    channels = styled_channels(pipeline)
    return channels[box.slices[axes.index("c")]] if "c" in axes else channels


def _summary(op: Op) -> str:
    """For people, where there is no recipe. Text is left out, as it may be secret."""
    values = (f"{name}={value if _is_numeric(value) else '...'}" for name, value in op)
    return f"{op.name}({', '.join(values)})"


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)
