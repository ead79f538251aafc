"""What an export finds at its destination, and so whether it starts, resumes or is refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chunkplan._errors import Occupied
from chunkplan._export import destination, record
from chunkplan._export.feed import Feed
from chunkplan._export.layout import Layout, chosen, cropped, restored
from chunkplan._export.provenance.fingerprint import Fingerprint, fingerprint
from chunkplan._export.provenance.inputs import input_paths
from chunkplan._export.rechecks import are_reproduced, sample_of
from chunkplan._export.runner import Runner
from chunkplan._export.values import Options
from chunkplan._export.workspace import Unfinished, Workspace
from chunkplan._grid import as_box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.travel import reopened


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
    """A run was killed after this very export had become the destination."""


def checked_workspace(path: Path, pipeline: Pipeline) -> Workspace:
    """It refuses a place that no export may take, whatever its options."""
    workspace, inputs = Workspace(path), input_paths(pipeline)
    for folder in (path, workspace.folder):
        destination.check_apart(folder, inputs)
    destination.export_at(path)
    workspace.check_is_ours()
    return workspace


def assess(
    pipeline: Pipeline,
    workspace: Workspace,
    options: Options,
    start: Callable[[Pipeline], tuple[Feed, Runner]],
    check_cancelled: Callable[[], None],
) -> Situation:
    """It writes nothing."""
    path, warnings = workspace.destination, list[str]()
    finished, state = destination.export_at(path), None
    try:
        state = workspace.unfinished()
    except Occupied:
        if not options.overwrite:
            raise
    print_ = fingerprint(pipeline, check_cancelled)
    is_doubtful = bool(
        print_.unchecked or (state and not print_.has_surroundings(state.surroundings))
    )
    earlier = [each for each in (finished and finished.get("key"), state and state.key) if each]
    # Held chunks may be of a source as it was before.
    if print_.is_stale or any(is_doubtful or e.get("sources") != print_.sources for e in earlier):
        pipeline = reopened(pipeline)
        print_ = fingerprint(pipeline, check_cancelled) if print_.is_stale else print_
    box = as_box(options.box, pipeline.info(options.level).shape)
    infos = (pipeline.info(), pipeline.info(options.level))
    info = cropped(options.calibration.applied(infos, has_chunks=True)[1], box)
    feed, runner = start(pipeline)
    key = record.key_of(pipeline, print_, options, box)
    layout = chosen(info, options, feed.stage.grid.chunks, feed.driver.budget_bytes)
    is_same = finished is not None and record.difference(finished.get("key"), key) is None
    if state is not None and not workspace.has_shards(state):
        if is_same and not is_doubtful and not workspace.image(state).exists():
            return Situation(feed, runner, print_, key, layout, None, (), is_done=True)
        state = None
    if finished is not None and not options.overwrite:
        what = "this same export, finished" if is_same and not print_.unchecked else "an export"
        raise Occupied(f"{path} already holds {what}; overwrite to replace it")
    if finished is not None:
        warnings.append("An export of this name exists. It is replaced only by a finished one.")
    if state is not None:
        why = record.difference(print_.comparable(state.key, state.surroundings), key)
        kept = layout if why else restored(info, options.version, state.layout)
        if why is None and is_doubtful:
            why = _doubt(workspace, state, kept, runner, print_, warnings)
        if why is None:
            return Situation(feed, runner, print_, key, kept, state, tuple(warnings))
        if not options.overwrite:
            raise Occupied(
                f"{workspace.folder} holds an unfinished export, but {why}; "
                "overwrite to start afresh"
            )
        warnings.append(f"The unfinished export that is there is discarded, as {why}.")
    return Situation(feed, runner, print_, key, layout, None, tuple(warnings))


def _doubt(
    workspace: Workspace,
    state: Unfinished,
    layout: Layout,
    runner: Runner,
    print_: Fingerprint,
    warnings: list[str],
) -> str | None:
    """Where the fingerprint cannot vouch for finished shards, some are computed again."""
    with workspace.journal(state, layout) as journal:
        shards = sample_of(journal)
    if not runner.call(are_reproduced, journal.rounds[0], shards):
        return "its shards are not what the pipeline gives now: the source or an op has changed"
    if shards:
        what = ", ".join(print_.unchecked) or "what an op's code refers to"
        warnings.append(
            f"Changes to {what} cannot be ruled out. {len(shards)} of the finished shards were "
            "computed again, and matched."
        )
    return None
