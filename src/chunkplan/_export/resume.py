"""Decide whether an export starts, resumes, is done already or is refused.

An export has a *key*, and only shards of one key may be mixed. Where a key cannot show every
change, shards are computed again and compared.

Of a folder of chunks, a key covers only the span that the box and its passes are made from. That
span depends on the memory budget too, so the key records it, and is later compared over the very
same files.
"""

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
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import ExportError, InputError, Occupied
from chunkplan._export import destination, version1
from chunkplan._export.inputs import FolderSpan, folder_spans
from chunkplan._export.layout import Layout, Writer, choose_layout, stored_info
from chunkplan._export.ome_tiff import with_tiles
from chunkplan._export.ome_zarr import stored_sides
from chunkplan._export.options import TIFF, Options
from chunkplan._export.provenance import (
    Fingerprint,
    fingerprint,
    hashed,
    our_version,
)
from chunkplan._export.stream import LocalRunner, PooledSource, Pooling, ResultReader, open_writer
from chunkplan._export.verify import is_flat
from chunkplan._export.workspace import Journal, ReadLog, Unfinished, Workspace, served_sources
from chunkplan._formats import recorded
from chunkplan._graph.kernel_op import left_to_data
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source, StyledChannel
from chunkplan._grid import Box, Index, as_box
from chunkplan._grid.box import points, whole
from chunkplan._grid.info import whole_per_axis
from chunkplan._pipeline import recipe
from chunkplan._pipeline.display import ops_of, styled_channels
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._secrets import redacted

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
_NOT_REPRODUCED = "its shards are not what the pipeline gives now: the source or an op has changed"
_DAMAGED = "it is damaged or incomplete"
_CONTENTS_VERSION = 1
_FOLDER_ID_DIGITS = 16
MAX_READS_SAMPLED = 32
"""A plan asks servers about only this many of the chunks that they sent."""
_MAX_SHARDS_SAMPLED = 4
_SHARDS_PER_SAMPLE = 4
# A network's floats may depend this much on the size of its batch.
_ROUNDING = 1e-5
# The folders of an absolute path in a sentence.
_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^'"\n]*[/\\])""")


@dataclass(frozen=True)
class Decision:
    """What an export is to do, and all that it needs for that."""

    runner: LocalRunner
    fingerprint: Fingerprint
    spans: dict[Path, FolderSpan]
    """The chunk files that the fingerprint covers."""
    key: dict[str, Any]
    layout: Layout
    resumed: Unfinished | None = None
    """The unfinished export to carry on with. With None it starts afresh."""
    warnings: tuple[str, ...] = ()
    is_done: bool = False
    """Whether this very export is the destination already."""
    keeps_workspace: bool = False
    """Whether an unfinished export of something else lies beside that one."""

    def with_warning(self, text: str) -> Decision:
        return replace(self, warnings=(*self.warnings, text))


def decide(
    pipeline: Pipeline,
    workspace: Workspace,
    options: Options,
    make_runner: Callable[[Pipeline], LocalRunner],
    check_cancelled: Callable[[], None],
    *,
    is_thorough: bool,
) -> Decision:
    """Look at the destination and the workspace, and write nothing. A refusal raises `Occupied`.

    Unless it `is_thorough`, checks that go over the whole volume take a sample.
    """
    path = workspace.destination
    earlier = destination.export_at(path, replaces_any_file=options.replaces_any_file)
    state = None
    with suppress(Occupied) if options.overwrite else nullcontext():
        state = workspace.unfinished()
    pipeline, now, spans = _up_to_date(pipeline, options, earlier, state, check_cancelled)
    fresh = _fresh_start(pipeline, now, spans, options, make_runner)
    # A run may have been killed after its export had become the destination.
    was_committed = state is not None and not workspace.image(state).exists()
    if state is not None and not workspace.has_shards(state):
        state = None

    if earlier is not None and (was_committed or not options.overwrite):
        why = _fault_in_finished(path, earlier, fresh, is_thorough)
        if why is None:
            # A TIFF's shards outlive its commit for a moment.
            is_ours = state is None or (
                options.version == TIFF and not _difference(state.key, fresh)
            )
            return replace(fresh, is_done=True, keeps_workspace=not is_ours)
        if not options.overwrite:
            destination.check_has_no_labels(path)
            raise Occupied(f"{path} already holds an export, but {why}; overwrite to replace it")

    destination.check_has_no_labels(path)
    if options.version == TIFF and path.exists() and not os.access(path, os.W_OK):
        raise ExportError(f"{path} is read-only")
    if earlier is not None:
        fresh = fresh.with_warning(
            "An export of this name exists. It is replaced only by a finished one."
        )
    if state is None:
        return fresh
    return _resume_or_restart(workspace, state, fresh, options.overwrite, is_thorough)


def _up_to_date(
    pipeline: Pipeline,
    options: Options,
    earlier: dict[str, Any] | None,
    state: Unfinished | None,
    check_cancelled: Callable[[], None],
) -> tuple[Pipeline, Fingerprint, dict[Path, FolderSpan]]:
    """Open the sources again if held chunks may be of an older version, or are in no read log."""
    spans = folder_spans(pipeline, options.level, options.box)
    now = fingerprint(pipeline, check_cancelled, spans)
    keys = [each for each in (earlier and earlier.get("key"), state and state.key) if each]
    if (
        now.is_stale
        or now.unchecked
        or pipeline.node.ended is not None
        or (state and now.has_own_ops and state.surroundings != now.surroundings)
        or any(each.get("sources") != now.sources for each in keys)
    ):
        pipeline = reopened(pipeline)
        if now.is_stale:
            spans = folder_spans(pipeline, options.level, options.box)
            now = fingerprint(pipeline, check_cancelled, spans)
    return pipeline, now, spans


def _fresh_start(
    pipeline: Pipeline,
    now: Fingerprint,
    spans: dict[Path, FolderSpan],
    options: Options,
    make_runner: Callable[[Pipeline], LocalRunner],
) -> Decision:
    box = as_box(options.box, pipeline.info(options.level).shape)
    infos = (pipeline.info(), pipeline.info(options.level))
    info = stored_info(options.calibration.applied(infos, has_chunks=True)[1], box)
    key = _key_of(pipeline, now, spans, options, box)
    if options.version == TIFF:
        options = with_tiles(options, info, channels_of(pipeline, box), pipeline.root)
    runner = make_runner(pipeline)
    budget_bytes = runner.reader.backend.settings.budget_bytes
    layout = choose_layout(info, options, runner.reader.stage.grid.chunks, budget_bytes)
    return Decision(runner, now, spans, key, layout)


def _key_of(
    pipeline: Pipeline, now: Fingerprint, spans: dict[Path, FolderSpan], options: Options, box: Box
) -> dict[str, Any]:
    """Return the JSON by which `_difference` tells whether two exports' shards may be mixed."""
    axes = pipeline.info(options.level).axes
    key: dict[str, Any] = {
        "sources": now.sources,
        "recipe": now.recipe,
        "level": int(options.level),
        "box": [box.start, box.stop],
        "version": options.version,
        "levels": options.levels and int(options.levels),
    }
    for name, sides in (("chunks", options.chunks), ("shards", options.shards)):
        key[name] = None if sides is None else whole_per_axis(sides, axes, 1, name)
    if spans:
        key["spans"] = {
            _folder_id(path): [end for span in each.spans for end in (span.start, span.stop)]
            for path, each in spans.items()
        }
    if options.calibration.given:
        key["calibration"] = options.calibration.given
    if options.image_levels:
        key["image"] = [[i.shape, i.voxel_size, i.offset, i.units] for i in options.image_levels]
    return dict(json.loads(json.dumps(key)))


def _folder_id(path: Path) -> str:
    """Name a folder in a key. Exports are passed on, so they hold no absolute path."""
    return hashed(str(path))[:_FOLDER_ID_DIGITS]


def _difference(stored: Any, fresh: Decision, *, is_version_1: bool = False) -> str | None:
    """Say in words how a stored key differs from this export's, if it does."""
    stored = stored if isinstance(stored, dict) else {}
    differing = [name for name in _REASONS if stored.get(name) != fresh.key.get(name)]
    spans = _stored_spans(stored, fresh.spans)
    if "sources" in differing and spans is not None and (is_version_1 or spans != fresh.spans):
        # Its hash is of other files. They may be many, so they are looked at only if that decides.
        if differing == ["sources"]:
            reader = fresh.runner.reader
            check = reader.check_cancelled
            again = fingerprint(reader.pipeline, check, spans, as_version_1=is_version_1)
            return None if again.sources == stored.get("sources") else _REASONS["sources"]
        differing.remove("sources")
    return _REASONS[differing[0]] if differing else None


def _stored_spans(
    key: dict[str, Any], spans: dict[Path, FolderSpan]
) -> dict[Path, FolderSpan] | None:
    """Return the spans that a stored key covers, or None if they are not of these folders.

    A key of 0.1.0 has none, and so covers every file.
    """
    paths = {_folder_id(path): path for path in spans}
    stored = {}
    try:
        for name, ends in key.get("spans", {}).items():
            folder = spans[paths[name]].folder
            counts = folder.grid.covering(whole(folder.grid.shape)).stop
            pairs = zip(ends[::2], ends[1::2], strict=True)
            first, *others = (as_box(Box(start, stop), counts) for start, stop in pairs)
            stored[paths[name]] = FolderSpan(folder, first, tuple(others))
    except (AttributeError, InputError, LookupError, TypeError, ValueError):
        return None
    return stored


def can_vouch(decision: Decision) -> bool:
    """Return whether the key and a read log would show every change of the sources."""
    return _doubt(decision, served_sources(decision.runner.reader.pipeline), None) is None


def _doubt(decision: Decision, logged: Iterable[Source], code_doubt: str | None) -> str | None:
    """Say what may have changed with no trace in the key. A read log vouches for `logged`."""
    vouched = {redacted(source.name) for source in logged}
    if unchecked := [name for name in decision.fingerprint.unchecked if name not in vouched]:
        return f"changes to {', '.join(unchecked)} cannot be ruled out"
    return code_doubt


# An unfinished export


def _resume_or_restart(
    workspace: Workspace, state: Unfinished, fresh: Decision, overwrite: bool, is_thorough: bool
) -> Decision:
    is_legacy = state.version == 1
    now = fresh.fingerprint
    if is_legacy:
        stored, code_doubt = version1.migrated(state, fresh.runner.reader, now, fresh.spans)
    else:
        stored = now.comparable(state.key, state.surroundings)
        code_doubt = now.doubt(state.surroundings)
    why = _difference(stored, fresh, is_version_1=is_legacy)
    if why is None:
        layout = fresh.layout.restored(state.layout, is_legacy=is_legacy)
        resumed = replace(fresh, layout=layout, resumed=state)
        why, doubt = _check_shards(workspace, state, resumed, code_doubt, is_thorough)
        if doubt is not None:
            return fresh.with_warning(f"Its finished shards are computed again, as {doubt}.")
        if why is None:
            return resumed
    if not overwrite:
        raise Occupied(
            f"{workspace.folder} holds an unfinished export, but {why}; overwrite to start afresh"
        )
    return fresh.with_warning(f"The unfinished export that is there is discarded, as {why}.")


def _check_shards(
    workspace: Workspace,
    state: Unfinished,
    decision: Decision,
    code_doubt: str | None,
    is_thorough: bool,
) -> tuple[str | None, str | None]:
    """Say what proves the shards to be of something else, or else what leaves them in doubt."""
    reader = decision.runner.reader
    image = workspace.image(state)
    log = ReadLog(reader.pipeline, image)
    max_lines = None if is_thorough else MAX_READS_SAMPLED
    if (key := log.first_changed(reader.check_cancelled, max_lines)) is not None:
        return f"{key} has changed on the server", None
    is_upgrade = decision.layout.is_legacy
    doubt = _doubt(decision, log.sources if log.is_complete() else (), code_doubt)
    # A sample can prove only today's shards to be of something else, and must vouch for 0.1.0's.
    needs_sample = doubt is None if is_upgrade else doubt is not None
    # The shards go either way, and a plan must not take a pass to say why.
    if not needs_sample or reader.stage.pending_passes:
        return None, doubt
    with Journal(workspace.journal_file(state), open_writer(image, decision.layout)) as journal:
        shards = _sample_of(journal)
        if is_upgrade and is_thorough:
            shards += _with_flat_chunks(journal, reader.check_cancelled)
    if decision.runner.call(_are_reproduced, image, decision.layout, list(dict.fromkeys(shards))):
        return None, doubt
    if is_upgrade:
        return None, "some that 0.1.0 wrote are not what the pipeline gives now"
    return _NOT_REPRODUCED, None


def _sample_of(journal: Journal) -> list[Index]:
    """Choose finished shards of level 0: the fullest, which says most, and some others."""
    first = journal.rounds[0]
    draw = random.Random(0)
    intact = 0
    fullest: list[tuple[int, Index]] = []
    drawn: list[tuple[float, Index]] = []
    for shard, size_bytes in journal.finished(first):
        if journal.writer.bytes_on_disk(first, shard) == size_bytes:
            intact += 1
            fullest = heapq.nlargest(1, [*fullest, (size_bytes, shard)], key=lambda each: each[0])
            drawn = heapq.nlargest(_MAX_SHARDS_SAMPLED - 1, [*drawn, (draw.random(), shard)])
    count = min(_MAX_SHARDS_SAMPLED, math.ceil(intact / _SHARDS_PER_SAMPLE))
    sample = dict.fromkeys([shard for _, shard in (*fullest, *drawn)][:count])
    # A damaged shard says nothing of the pipeline.
    return [shard for shard in sample if journal.writer.is_readable(first, shard)]


def _with_flat_chunks(journal: Journal, check_cancelled: Callable[[], None]) -> Iterator[Index]:
    """Yield the finished shards with a chunk of one value, as 0.1.0 wrote in an outage."""
    first = journal.rounds[0]
    grid = first.levels[0].chunk_grid
    for shard, size_bytes in journal.finished(first):
        check_cancelled()
        boxes = map(grid.box, points(grid.covering(first.box(shard))))
        # A damaged shard is written again in any case.
        with suppress(ExportError):
            is_whole = journal.writer.bytes_on_disk(first, shard) == size_bytes
            if is_whole and any(is_flat(journal.writer.read(0, box)) for box in boxes):
                yield shard


def _are_reproduced(
    reader: ResultReader, place: Path, layout: Layout, shards: Iterable[Index]
) -> bool:
    """Compute shards of level 0 again, and compare them with what is written."""
    writer = open_writer(place, layout, reader.threads)
    for box in map(layout.levels[0].shard_grid.box, shards):
        try:
            written = writer.read(0, box)
        except ExportError:
            return False
        if not _is_close(written, reader.read(box)):
            return False
    return True


def _is_close(written: NDArray[Any], again: NDArray[Any]) -> bool:
    if np.array_equal(written, again, equal_nan=written.dtype.kind in "fc"):
        return True
    if written.dtype.kind not in "fc":
        return False
    peak = np.abs(written).max(initial=0, where=np.isfinite(written))
    return bool(np.allclose(written, again, 0, _ROUNDING * float(peak), equal_nan=True))


# A finished export


def _fault_in_finished(
    path: Path, record: dict[str, Any], fresh: Decision, is_thorough: bool
) -> str | None:
    """Say why a finished export is not this one, whole. Return None if it is."""
    contents = record.get("contents")
    if not isinstance(contents, dict) or contents.get("version") != _CONTENTS_VERSION:
        contents = {}
    now = fresh.fingerprint
    surroundings = contents.get("surroundings", "")
    stored = now.comparable(record.get("key") or {}, surroundings)
    if why := _difference(stored, fresh, is_version_1=not contents):
        return why
    reader = fresh.runner.reader
    layout = _finished_layout(path, contents, fresh.layout)
    writer = open_writer(path, layout, reader.threads)
    has_shard_files = bool(contents) and layout.format != TIFF
    if not writer.is_finished() or (has_shard_files and contents["sizes"] != _sizes_digest(writer)):
        return _DAMAGED if contents else "it is of an earlier release, and cannot be checked"
    if not is_thorough:
        return None
    log = ReadLog(reader.pipeline, path)
    served = contents.get("served")
    logged = (
        log.sources if served is not None and log.matches(served, reader.check_cancelled) else ()
    )
    for round_ in layout.rounds:
        for shard in points(round_.span):
            reader.check_cancelled()
            if not writer.is_readable(round_, shard):
                return _DAMAGED
    doubt = _doubt(fresh, logged, now.doubt(surroundings))
    if doubt is None and not layout.is_legacy:
        return None
    fresh.runner.make_passes()
    return None if fresh.runner.call(_is_all_reproduced, path, layout) else _NOT_REPRODUCED


def _finished_layout(path: Path, contents: dict[str, Any], usual: Layout) -> Layout:
    if contents:
        return usual.restored(contents["layout"], is_legacy=not contents["checksums"])
    # 0.1.0 recorded none, and chose thinner chunks for a source of planes.
    axes = usual.levels[0].info.axes
    choices = [each | stored_sides(path / str(n), axes) for n, each in enumerate(usual.choices())]
    return usual.restored(choices, is_legacy=True)


def _is_all_reproduced(reader: ResultReader, path: Path, layout: Layout) -> bool:
    """Compute every level again, and compare it with what is written."""
    if not _are_reproduced(reader, path, layout, points(layout.rounds[0].span)):
        return False
    writer = open_writer(path, layout, reader.threads)
    pooling = Pooling(reader.backend.resources, layout.levels[0].info.dtype)
    for number, level in enumerate(layout.levels[1:], 1):
        source = PooledSource(writer, number, pooling)
        for box in map(level.shard_grid.box, points(whole(level.counts))):
            reader.check_cancelled()
            try:
                if not _is_close(writer.read(number, box), source.pooled(box)):
                    return False
            except ExportError:
                return False
    return True


def _sizes_digest(writer: Writer) -> str:
    """Hash the shards' sizes. An absent shard reads as zeros, so only this shows one has gone."""
    sizes = hashlib.sha256()
    for round_ in writer.layout.rounds:
        for shard in points(round_.span):
            sizes.update(writer.bytes_on_disk(round_, shard).to_bytes(8, "little"))
    return sizes.hexdigest()


# What an export records


def record_of(
    pipeline: Pipeline, key: dict[str, Any], levels: int, destination: Path
) -> dict[str, Any]:
    """Return how an export is made: as much of its recipe as can be saved, and why not the rest.

    Exports are passed on, so the record has no absolute path. Relative ones start beside the
    export.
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


def contents_of(writer: Writer, surroundings: str, log: ReadLog) -> dict[str, Any]:
    """Return the part of the record by which an export is checked without computing it again."""
    return {
        "version": _CONTENTS_VERSION,
        "layout": writer.layout.choices(),
        "checksums": not writer.layout.is_legacy,
        "sizes": _sizes_digest(writer),
        "surroundings": surroundings,
        "served": log.summary(),
    }


def channels_of(pipeline: Pipeline, box: Box) -> tuple[StyledChannel, ...]:
    """Return the names and colours of a box's channels, if the ops keep the source's."""
    axes = pipeline.info().axes
    channels = styled_channels(pipeline)
    return channels[box.slices[axes.index("c")]] if "c" in axes else channels


def _summary(op: Op) -> str:
    """Describe an op for people, where there is no recipe. Text may be secret, so is left out."""
    words = {name for name in left_to_data(op) if isinstance(getattr(op, name), str)}
    values = (f"{k}={each if k in words or _is_numeric(each) else '...'}" for k, each in op)
    return f"{op.name}({', '.join(values)})"


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)
