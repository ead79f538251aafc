"""What an export finds at its destination, and so whether it starts, resumes or is refused."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chunkplan._errors import ExportError, Occupied
from chunkplan._export import destination, finished, record, tiff
from chunkplan._export.feed import Feed
from chunkplan._export.layout import Layout, chosen, cropped, restored
from chunkplan._export.provenance.fingerprint import Fingerprint, fingerprint, sources_as_version_1
from chunkplan._export.provenance.inputs import input_paths
from chunkplan._export.receipts import Receipts
from chunkplan._export.rechecks import are_reproduced, is_corrected, sample_of, with_flat_chunks
from chunkplan._export.runner import Runner
from chunkplan._export.values import TIFF, Options
from chunkplan._export.workspace import Unfinished, Workspace
from chunkplan._grid import ArrayInfo, as_box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.travel import reopened
from chunkplan._secrets import redacted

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
    path, warnings = workspace.destination, list[str]()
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
        or pipeline._node.ended is not None
        or (state and print_.has_own_ops and state.surroundings != print_.surroundings)
        or any(each.get("sources") != print_.sources for each in keys)
    ):
        pipeline = reopened(pipeline)
        print_ = fingerprint(pipeline, check_cancelled) if print_.is_stale else print_
    box = as_box(options.box, pipeline.info(options.level).shape)
    infos = (pipeline.info(), pipeline.info(options.level))
    info = cropped(options.calibration.applied(infos, has_chunks=True)[1], box)
    key = record.key_of(pipeline, print_, options, box)
    is_tiff = options.version == TIFF
    if is_tiff:
        options = tiff.with_tiles(options, info, record.channels_of(pipeline, box), pipeline._root)
    feed, runner = start(pipeline)
    layout = chosen(info, options, feed.stage.grid.chunks, feed.driver.budget_bytes)
    fresh = Situation(feed, runner, print_, key, layout, None, ())
    # A run may have been killed after its export had become the destination.
    was_committed = state is not None and not workspace.image(state).exists()
    if state is not None and not workspace.has_shards(state):
        state = None
    if earlier is not None and (was_committed or not options.overwrite):
        surroundings = finished.contents_in(earlier).get("surroundings", "")
        why = record.difference(print_.comparable(earlier.get("key") or {}, surroundings), key)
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
    why = record.difference(stored, key)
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
    contents = finished.contents_in(earlier)
    layout = finished.layout_in(path, contents, info, now.layout)
    if not finished.has_all_files(path, layout, contents):
        return _DAMAGED if contents else "it is of an earlier release, and cannot be checked"
    if not is_thorough:
        return None
    feed = now.feed
    served = contents.get("served")
    has_receipts = served is not None and Receipts(feed.pipeline).match(served, feed.check_stopped)
    if not finished.is_readable(feed, path, layout):
        return _DAMAGED
    has_surroundings = contents.get("surroundings") == now.print_.surroundings
    doubt = _doubt(now, has_surroundings=has_surroundings, has_receipts=has_receipts)
    if layout.has_checksums and doubt is None:
        return None
    return None if now.runner.call(finished.is_reproduced, path, layout) else _NOT_REPRODUCED
