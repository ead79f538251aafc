"""Decide whether an export starts, resumes, is done already or is refused."""

from __future__ import annotations

import functools
import hashlib
import heapq
import json
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import ExportError, InputError, Occupied
from chunkplan._export import destination, tiff
from chunkplan._export.layout import Layout, chosen, cropped, restored
from chunkplan._export.options import TIFF, Options
from chunkplan._export.provenance import (
    Fingerprint,
    fingerprint,
    input_paths,
    our_version,
    sources_as_version_1,
)
from chunkplan._export.receipts import Receipts
from chunkplan._export.store import PooledSource, Pooling, array_metadata, store_at, stored_axes
from chunkplan._export.stream import Feed, Round
from chunkplan._export.verify import recheck
from chunkplan._export.workspace import Journal, Runner, Unfinished, Workspace
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.source import StyledChannel
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, as_box
from chunkplan._grid.box import points, whole
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline import recipe
from chunkplan._pipeline.display import ops_of, styled_channels
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe import recorded
from chunkplan._pipeline.worker import reopened
from chunkplan._secrets import redacted

# --- What an export records of how it was made, finished or not.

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


# --- Compute parts of an export again, and compare them with what is written.

_MAX_SHARDS = 4
_SHARDS_PER_SAMPLE = 4
# A network's floats may depend this much on the size of its batch.
_ROUNDING = 1e-5
# Chunks are drawn this many times over, since one of a single value shows no seam.
_DRAWS = 8
_CORRECTED = (
    *(ops.LaplacianOfGaussian, ops.GradientMagnitude, ops.Invert, ops.LocalMaxima, ops.Model),
    *(ops.Median, ops.Erode, ops.Dilate, ops.Open, ops.Close, ops.TopHat),
)


def sample_of(journal: Journal) -> list[Index]:
    """Of the finished shards of level 0: the fullest, which says most, and some others."""
    first = journal.rounds[0]
    draw = random.Random(0)
    intact = 0
    fullest: list[tuple[int, Index]] = []
    drawn: list[tuple[float, Index]] = []
    for shard, size_bytes in journal.finished(first):
        if first.bytes_on_disk(shard) == size_bytes:
            intact += 1
            fullest = heapq.nlargest(1, [*fullest, (size_bytes, shard)], key=lambda each: each[0])
            drawn = heapq.nlargest(_MAX_SHARDS - 1, [*drawn, (draw.random(), shard)])
    count = min(_MAX_SHARDS, math.ceil(intact / _SHARDS_PER_SAMPLE))
    sample = dict.fromkeys([shard for _, shard in (*fullest, *drawn)][:count])
    # A damaged shard says nothing of the pipeline.
    arrays = store_at(first.folder, first.layout, 1)
    return [shard for shard in sample if arrays.is_readable(first.levels, shard)]


def is_corrected(feed: Feed) -> bool:
    """Whether 0.1.0 may have given another result."""
    nodes = (each for each in feed.pipeline.node.upstream if isinstance(each, OpNode))
    if any(isinstance(op, _CORRECTED) for each in nodes for op in each.group.ops):
        return True
    info = feed.stage.info
    has_wide_means = info.kind == "image" and info.dtype.name in ("int64", "uint64")
    return has_wide_means or any(each.level for each in feed.stage.upstream)


def with_flat_chunks(journal: Journal, check_cancelled: Callable[[], None]) -> Iterator[Index]:
    """Of the finished shards of level 0. 0.1.0 took a source that had gone for its fill value."""
    first = journal.rounds[0]
    info = first.layout.levels[0].info
    grid = ChunkGrid(info.shape, info.chunks)
    arrays = store_at(first.folder, first.layout, 1)
    for shard, size_bytes in journal.finished(first):
        check_cancelled()
        boxes = map(grid.box, points(grid.covering(first.box(shard))))
        # A damaged shard is written again in any case.
        with suppress(ExportError):
            is_whole = first.bytes_on_disk(shard) == size_bytes
            if is_whole and any(_is_flat(arrays.read(0, box)) for box in boxes):
                yield shard


def _is_flat(voxels: NDArray[Any]) -> bool:
    return bool((voxels == voxels.flat[0]).all() or np.isnan(voxels).all())


def are_reproduced(feed: Feed, first: Round, shards: Iterable[Index]) -> bool:
    arrays = store_at(first.folder, first.layout, feed.threads)
    for box in map(first.box, shards):
        try:
            written = arrays.read(0, box)
        except ExportError:
            return False
        if not is_close(written, feed.read(box)):
            return False
    return True


def is_close(written: NDArray[Any], again: NDArray[Any]) -> bool:
    if np.array_equal(written, again, equal_nan=written.dtype.kind in "fc"):
        return True
    if written.dtype.kind not in "fc":
        return False
    peak = np.abs(written).max(initial=0, where=np.isfinite(written))
    return bool(np.allclose(written, again, 0, _ROUNDING * float(peak), equal_nan=True))


def verify_chunks(feed: Feed, first: Round, count: int) -> list[str]:
    """Under another chunking. It returns what could not be checked, and raises on a difference."""
    arrays = store_at(first.folder, first.layout, feed.threads)
    info = first.layout.levels[0].info
    grid = ChunkGrid(info.shape, info.chunks)
    span = grid.covering(whole(info.shape))
    drawn = random.Random(0).sample(range(span.size), min(_DRAWS * count, span.size))
    boxes = [grid.box(tuple(map(int, np.unravel_index(each, span.shape)))) for each in drawn]

    def is_flat(number: int) -> bool:
        feed.check_stopped()
        return _is_flat(arrays.read(0, boxes[number]))

    unchecked: list[str] = []
    for number in sorted(range(len(boxes)), key=is_flat)[:count]:
        feed.check_stopped()
        box = boxes[number]
        found = recheck(feed.pipeline, feed.level, feed.placed(box), arrays.read(0, box))
        if not found.ok:
            raise ExportError(f"a written chunk failed its check. {found}")
        unchecked += found.unchecked
    return list(dict.fromkeys(unchecked))


# --- Tell whether a finished export is whole, and is what its pipeline gives now.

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
    pooling = Pooling(feed.pipeline.engine.backend.resources, layout.levels[0].info.dtype)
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


# --- What an export finds at its destination, and so whether it starts, resumes or is refused.

_RECEIPTS_SAMPLED = 32
_NOT_REPRODUCED = "its shards are not what the pipeline gives now: the source or an op has changed"
_DAMAGED = "it is damaged or incomplete"


@dataclass(frozen=True)
class Situation:
    feed: Feed
    runner: Runner
    print_: Fingerprint
    key: dict[str, Any]
    layout: Layout
    resumed: Unfinished | None
    warnings: tuple[str, ...]
    is_done: bool = False
    """This very export is the destination already."""
    spares_workspace: bool = False
    """An unfinished export of something else lies beside it."""


def checked_workspace(path: Path, pipeline: Pipeline, options: Options) -> Workspace:
    """It refuses a place that this export may not take, even with `overwrite`."""
    workspace = Workspace(path)
    inputs = input_paths(pipeline, but=path.parent.parent if options.image_levels else None)
    for folder in (path, workspace.folder):
        destination.check_apart(folder, inputs)
    if options.version == TIFF:
        tiff.check_is_no_plane(path, pipeline)
    destination.export_at(path, replaces_any_file=options.replaces_any_file)
    workspace.check_is_ours()
    return workspace


def assess(
    pipeline: Pipeline,
    workspace: Workspace,
    options: Options,
    start: Callable[[Pipeline], tuple[Feed, Runner]],
    check_cancelled: Callable[[], None],
    is_thorough: bool,
) -> Situation:
    """It writes nothing. Unless it `is_thorough`, checks that go over the volume take a sample."""
    path = workspace.destination
    warnings = list[str]()
    earlier = destination.export_at(path, replaces_any_file=options.replaces_any_file)
    state = None
    try:
        state = workspace.unfinished()
    except Occupied:
        if not options.overwrite:
            raise
    print_ = fingerprint(pipeline, check_cancelled)
    keys = [each for each in (earlier and earlier.get("key"), state and state.key) if each]
    # Held chunks may be of a source as it was before, and have no receipts.
    if (
        print_.is_stale
        or print_.unchecked
        or pipeline.node.ended is not None
        or (state and print_.has_own_ops and state.surroundings != print_.surroundings)
        or any(each.get("sources") != print_.sources for each in keys)
    ):
        pipeline = reopened(pipeline)
        print_ = fingerprint(pipeline, check_cancelled) if print_.is_stale else print_
    box = as_box(options.box, pipeline.info(options.level).shape)
    infos = (pipeline.info(), pipeline.info(options.level))
    info = cropped(options.calibration.applied(infos, has_chunks=True)[1], box)
    key = key_of(pipeline, print_, options, box)
    is_tiff = options.version == TIFF
    if is_tiff:
        options = tiff.with_tiles(options, info, channels_of(pipeline, box), pipeline.root)
    feed, runner = start(pipeline)
    layout = chosen(info, options, feed.stage.grid.chunks, feed.backend.settings.budget_bytes)
    fresh = Situation(feed, runner, print_, key, layout, None, ())
    # A run may have been killed after its export had become the destination.
    was_committed = state is not None and not workspace.image(state).exists()
    if state is not None and not workspace.has_shards(state):
        state = None
    if earlier is not None and (was_committed or not options.overwrite):
        surroundings = contents_in(earlier).get("surroundings", "")
        why = difference(print_.comparable(earlier.get("key") or {}, surroundings), key)
        why = why or _fault_in_finished(path, earlier, info, fresh, is_thorough)
        if why is None:
            # A TIFF's shards outlive its commit for a moment.
            is_other = state is not None and not (is_tiff and state.key == key)
            return replace(fresh, is_done=True, spares_workspace=is_other)
        if not options.overwrite:
            destination.check_has_no_labels(path)
            raise Occupied(f"{path} already holds an export, but {why}; overwrite to replace it")
    destination.check_has_no_labels(path)
    if is_tiff and path.exists() and not os.access(path, os.W_OK):
        raise ExportError(f"{path} is read-only")
    if earlier is not None:
        warnings.append("An export of this name exists. It is replaced only by a finished one.")
    if state is None:
        return replace(fresh, warnings=tuple(warnings))
    stored = print_.comparable(state.key, state.surroundings)
    is_other = state.version == 1 and stored.get("sources") != print_.sources
    if is_other and stored.get("sources") == sources_as_version_1(pipeline, check_cancelled):
        stored = stored | {"sources": print_.sources}
    why = difference(stored, key)
    if why is None:
        kept = restored(info, options.version, state.layout, has_checksums=state.version > 1)
        resumed = replace(fresh, layout=kept, resumed=state, warnings=tuple(warnings))
        why, doubt = _check_unfinished(workspace, state, resumed, is_thorough)
        if why is None and doubt is None:
            return resumed
        if why is None:
            warnings.append(f"Its finished shards are computed again, as {doubt}.")
            return replace(fresh, warnings=tuple(warnings))
    if not options.overwrite:
        raise Occupied(
            f"{workspace.folder} holds an unfinished export, but {why}; overwrite to start afresh"
        )
    warnings.append(f"The unfinished export that is there is discarded, as {why}.")
    return replace(fresh, warnings=tuple(warnings))


def _doubt(now: Situation, *, has_surroundings: bool, has_receipts: bool) -> str | None:
    """What may have changed with no trace since shards were written."""
    vouched = set(map(redacted, Receipts(now.feed.pipeline).sources)) if has_receipts else ()
    if unchecked := [name for name in now.print_.unchecked if name not in vouched]:
        return f"changes to {', '.join(unchecked)} cannot be ruled out"
    return None if has_surroundings else "the code of its ops, or what that refers to, has changed"


def _check_unfinished(
    workspace: Workspace, state: Unfinished, now: Situation, is_thorough: bool
) -> tuple[str | None, str | None]:
    """What shows that it is of something else, or else why its shards cannot be vouched for."""
    image = workspace.image(state)
    receipts = Receipts(now.feed.pipeline)
    count = None if is_thorough else _RECEIPTS_SAMPLED
    if (key := receipts.first_changed(image, now.feed.check_stopped, count)) is not None:
        return f"{key} has changed on the server", None
    is_upgrade = state.version == 1 and not now.print_.has_own_ops
    doubt = _doubt(
        now,
        has_surroundings=is_upgrade or state.surroundings == now.print_.surroundings,
        has_receipts=receipts.are_complete(image),
    )
    if doubt is None and not is_upgrade:
        return None, None
    if is_upgrade and (doubt is not None or is_corrected(now.feed)):
        return None, doubt or "0.1.0 began it, and its results have been corrected since"
    with workspace.journal(state, now.layout) as journal:
        shards = sample_of(journal)
        if is_upgrade and is_thorough:
            shards += with_flat_chunks(journal, now.feed.check_stopped)
    if now.runner.call(are_reproduced, journal.rounds[0], list(dict.fromkeys(shards))):
        return None, doubt
    return (None, "0.1.0 wrote some of them wrongly") if is_upgrade else (_NOT_REPRODUCED, None)


def _fault_in_finished(
    path: Path, earlier: dict[str, Any], info: ArrayInfo, now: Situation, is_thorough: bool
) -> str | None:
    contents = contents_in(earlier)
    layout = layout_in(path, contents, info, now.layout)
    if not has_all_files(path, layout, contents):
        return _DAMAGED if contents else "it is of an earlier release, and cannot be checked"
    if not is_thorough:
        return None
    feed = now.feed
    served = contents.get("served")
    has_receipts = served is not None and Receipts(feed.pipeline).match(served, feed.check_stopped)
    if not is_readable(feed, path, layout):
        return _DAMAGED
    has_surroundings = contents.get("surroundings") == now.print_.surroundings
    doubt = _doubt(now, has_surroundings=has_surroundings, has_receipts=has_receipts)
    if layout.has_checksums and doubt is None:
        return None
    return None if now.runner.call(is_reproduced, path, layout) else _NOT_REPRODUCED
