"""Tell whether a finished export is whole, and is what its pipeline gives now."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from chunkplan._errors import ExportError
from chunkplan._export import tiff
from chunkplan._export.feed import Feed
from chunkplan._export.layout import Layout, restored
from chunkplan._export.pooling import PooledSource, Pooling
from chunkplan._export.rechecks import are_reproduced, is_close
from chunkplan._export.store import array_metadata, store_at, stored_axes
from chunkplan._export.stream import Round
from chunkplan._export.values import TIFF
from chunkplan._grid import ArrayInfo
from chunkplan._grid.box import points

KEY = "contents"
_VERSION = 1


def contents_of(
    folder: Path, layout: Layout, surroundings: str, served: dict[str, str] | None
) -> dict[str, Any]:
    """What an export records, so that it can be checked without computing it again."""
    return {
        "version": _VERSION,
        "layout": layout.choices(),
        "checksums": layout.has_checksums,
        "sizes": _sizes_digest(folder, layout),
        "surroundings": surroundings,
        "served": served,
    }


def contents_in(record: dict[str, Any]) -> dict[str, Any]:
    """Empty for an export that has none that this release can read."""
    contents = record.get(KEY)
    return contents if isinstance(contents, dict) and contents.get("version") == _VERSION else {}


def layout_in(folder: Path, contents: dict[str, Any], info: ArrayInfo, usual: Layout) -> Layout:
    if not contents:
        # 0.1.0 recorded none, and chose thinner chunks for a source of planes.
        choices = [
            each | _stored_sides(folder / str(number), info)
            for number, each in enumerate(usual.choices())
        ]
        return restored(info, usual.version, choices, has_checksums=False)
    return restored(info, usual.version, contents["layout"], has_checksums=contents["checksums"])


def _stored_sides(array: Path, info: ArrayInfo) -> dict[str, Any]:
    """Empty if they cannot be read."""
    try:
        if (array / ".zarray").exists():
            chunks = shards = json.loads((array / ".zarray").read_bytes())["chunks"]
        else:
            stored = json.loads((array / "zarr.json").read_bytes())
            chunks = stored["codecs"][0]["configuration"]["chunk_shape"]
            shards = stored["chunk_grid"]["configuration"]["chunk_shape"]
        picks = list(map(stored_axes(info.axes).index, info.axes))
        return {"chunks": [chunks[i] for i in picks], "shards": [shards[i] for i in picks]}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def has_all_files(folder: Path, layout: Layout, contents: dict[str, Any]) -> bool:
    if layout.version == TIFF:
        return tiff.has_all_pages(folder, layout)
    name = ".zarray" if layout.version == "0.4" else "zarr.json"
    for number in range(len(layout.levels)):
        try:
            stored = json.loads((folder / str(number) / name).read_bytes())
        except (OSError, ValueError):
            return False
        if stored != array_metadata(layout, number):
            return False
    if layout.version == "0.4" and not (folder / ".zgroup").is_file():
        return False
    return not contents or contents["sizes"] == _sizes_digest(folder, layout)


def is_readable(feed: Feed, folder: Path, layout: Layout) -> bool:
    """Reading a chunk checks its checksum."""
    arrays = store_at(folder, layout, feed.threads)
    for levels in layout.rounds:
        for shard in points(Round(folder, layout, levels).span):
            feed.check_stopped()
            if not arrays.is_readable(levels, shard):
                return False
    return True


def is_reproduced(feed: Feed, folder: Path, layout: Layout) -> bool:
    """It computes all of it again."""
    first = Round(folder, layout, layout.rounds[0])
    if not are_reproduced(feed, first, points(first.span)):
        return False
    arrays = store_at(folder, layout, feed.threads)
    pooling = Pooling(feed.pipeline.engine._resources, layout.levels[0].info.dtype)
    for number, level in list(enumerate(layout.levels))[1:]:
        source = PooledSource(arrays, layout, number, pooling)
        for box in map(
            level.grid.box, points(Round(folder, layout, range(number, number + 1)).span)
        ):
            feed.check_stopped()
            try:
                if not is_close(arrays.read(number, box), source.pooled(box)):
                    return False
            except ExportError:
                return False
    return True


def _sizes_digest(folder: Path, layout: Layout) -> str:
    """An absent shard reads as zeros, so only this shows that one has gone."""
    sizes = hashlib.sha256()
    for levels in layout.rounds:
        round_ = Round(folder, layout, levels)
        for shard in points(round_.span):
            sizes.update(round_.bytes_on_disk(shard).to_bytes(8, "little"))
    return sizes.hexdigest()
