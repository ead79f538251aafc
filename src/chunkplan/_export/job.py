"""One export, from its plan to its finished folder or file."""

from __future__ import annotations

import logging
import math
import numbers
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from chunkplan._errors import (
    Cancelled,
    ChunkError,
    ChunkplanError,
    ExportError,
    InputError,
    SourceError,
)
from chunkplan._export import destination, resume, store, tiff
from chunkplan._export.layout import Layout, restored
from chunkplan._export.options import TIFF, Meter, Options, Outline, Progress
from chunkplan._export.provenance import fingerprint
from chunkplan._export.receipts import Receipts
from chunkplan._export.resume import Situation, assess, checked_workspace, verify_chunks
from chunkplan._export.seam_check import check_before_export, has_doubtful_ops
from chunkplan._export.store import store_at
from chunkplan._export.stream import Feed, Round
from chunkplan._export.tiff import Codec
from chunkplan._export.workspace import Journal, OnThisMachine, Runner, Token, Unfinished, Workspace
from chunkplan._files import names_tiff
from chunkplan._graph.plan import Plan
from chunkplan._grid import Box, BoxLike, Index
from chunkplan._grid.box import intersect, whole
from chunkplan._pipeline.backend import (
    Tier,
)
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import reopened
from chunkplan._wording import count_text, duration_text, shape_text, size_text

if TYPE_CHECKING:
    from distributed import Client

# --- How long an export would take and how large it would be, from a few chunks at its centre.

# The cost model leaves out a stage's first calls, so each try computes a few chunks more.
_TRIES = 4


class Estimate(NamedTuple):
    seconds: float | None
    """On one engine."""
    stored_share: float
    """Bytes on disk per byte of voxels."""


def estimated(feed: Feed, layout: Layout) -> Estimate:
    """What it computes stays held, for the export to use."""
    tile = feed.stage.grid.chunks
    shape = feed.box.shape
    longest = max(range(len(shape)), key=lambda axis: shape[axis] / tile[axis])
    centre = feed.stage.grid.box(
        tuple((a + n // 2) // side for a, n, side in zip(feed.box.start, shape, tile, strict=True))
    )
    start = [a - origin for a, origin in zip(centre.start, feed.box.start, strict=True)]
    stop = [a + side for a, side in zip(start, tile, strict=True)]
    for attempt in range(_TRIES):
        voxels = feed.read(intersect(Box(start, stop), whole(shape)))
        if (seconds := feed.plan().seconds) is not None and attempt:
            break
        start[longest] -= tile[longest] << attempt
        stop[longest] += tile[longest] << attempt
    finest = layout.levels[0]
    choice = {"factors": finest.factors, "chunks": finest.info.chunks, "shards": finest.info.chunks}
    arrays = store_at(None, restored(finest.info, layout.version, [choice]), 1)
    began = time.perf_counter()
    arrays.write(0, whole(voxels.shape), voxels)
    compressing = (
        (time.perf_counter() - began)
        * layout.nbytes
        / voxels.nbytes
        / feed.backend.settings.workers
    )
    share = min(arrays.bytes_in_memory(0) / voxels.nbytes, 1.0)
    return Estimate(None if seconds is None else seconds + compressing, share)


# --- The figures that an export shows before it starts.


def outline_rows(
    layout: Layout, plan: Plan, estimate: Estimate, done_share: float, engines: int, free: int
) -> tuple[tuple[str, str], ...]:
    finest = layout.levels[0]
    output = plan.stages[-1]
    info = finest.info
    left = 1 - done_share
    about = "about " * bool(done_share)
    held = f", {len(output.held):,} held" * bool(output.held)
    shards = f"{math.prod(finest.counts):,} of {shape_text(finest.shards)}"
    files = f"{shards}, in chunks of " if layout.version == "0.5" else "Chunks of "
    seconds = None if estimate.seconds is None else max(estimate.seconds * left / engines, 1)
    compressed = size_text(layout.nbytes * estimate.stored_share)
    is_tiff = layout.version == TIFF
    name = "OME-TIFF" if is_tiff else f"OME-Zarr {layout.version}"
    stored = {"Shards" if layout.version == "0.5" else "Files": files + shape_text(info.chunks)}
    rows = {
        "Result": f"{shape_text(info.shape)} ({''.join(info.axes)}), {info.dtype} {info.kind}",
        "Format": f"{name}, {count_text(len(layout.levels), 'level')}",
        **({"Tiles": shape_text(Codec(info).tile)} if is_tiff else stored),
        "Chunks": f"{about}{math.ceil(left * len(output.compute)):,} to compute{held}",
        "Reads": about + size_text(left * plan.read_bytes) + " or more" * bool(plan.stops),
        "Writes": f"{size_text(layout.nbytes)}, about {compressed} compressed",
        "Needs": "Twice that, until the file is put together" * is_tiff,
        "Finished": f"{math.floor(100 * done_share)}%, by an earlier run" if done_share else "",
        "Time": "not known yet" if seconds is None else f"about {duration_text(seconds)}",
        "Free disk": size_text(free),
    }
    return tuple((label, text) for label, text in rows.items() if text)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in path.parents if each.is_dir())).free


# --- One export, from its plan to its finished folder or file.

_log = logging.getLogger("chunkplan")
_MAX_FALSE_ALARMS = 20


class Export:
    """Making one touches no file. `outline` and `run` block, and any thread may `cancel` them."""

    def __init__(
        self,
        pipeline: Pipeline,
        path: object,
        options: Options | None = None,
        *,
        client: Client | None = None,
        is_background: bool = False,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise InputError(f"export takes a Pipeline, not {type(pipeline).__name__}")
        if client is not None and not hasattr(client, "subscribe_topic"):
            raise InputError(f"client must be a dask.distributed Client, not {client!r}")
        self._pipeline = pipeline.frozen()
        self._path = path
        self._client = client
        self._options = _checked(options or Options())
        self._tier = Tier.BACKGROUND if is_background else Tier.READ
        self._is_cancelled = threading.Event()
        self._meter = Meter()
        self.was_done = False
        """Whether `run` found this same export finished, and so had nothing to do."""

    @property
    def progress(self) -> Progress:
        return self._meter.progress

    def cancel(self) -> None:
        self._is_cancelled.set()

    def outline(self) -> Outline:
        """It computes a few chunks, and writes nothing."""
        with _explained():
            workspace = self._workspace()
            return self._outline(workspace, self._assess(workspace, is_thorough=False))

    def run(self, on_outline: Callable[[Outline], None] | None = None) -> Path:
        with _explained():
            workspace = self._workspace()
            with workspace.locked():
                situation = self._assess(workspace, is_thorough=True)
                self.was_done = situation.is_done
                if on_outline is not None:
                    on_outline(self._outline(workspace, situation))
                if not situation.is_done:
                    situation = self._carry_through(workspace, situation)
                destination.register(workspace.destination)
                if not situation.spares_workspace:
                    workspace.clear()
        self._meter.begin(*[situation.layout.nbytes] * 2)
        self._meter.announce("Finished")
        return workspace.destination

    def _workspace(self) -> Workspace:
        """The destination's name decides the format."""
        path = destination.located(self._path)
        if names_tiff(path.name):
            if self._options.version == "0.4":
                raise InputError(f"version 0.4 is one of OME-Zarr, but {path.name} names a TIFF")
            self._options = replace(self._options, version=TIFF)
        else:
            self._pipeline, self._options = destination.fitted(self._pipeline, self._options, path)
        return checked_workspace(path, self._pipeline, self._options)

    def _check_cancelled(self) -> None:
        if self._is_cancelled.is_set():
            raise Cancelled("the export was cancelled; run it again to resume")

    def _assess(self, workspace: Workspace, *, is_thorough: bool) -> Situation:
        pipeline = self._pipeline.fresh()
        return assess(
            pipeline, workspace, self._options, self._start, self._check_cancelled, is_thorough
        )

    def _start(self, pipeline: Pipeline) -> tuple[Feed, Runner]:
        options = self._options
        feed = Feed(pipeline, options.level, options.box, self._tier, self._check_cancelled)
        if self._client is None:
            return feed, OnThisMachine(feed)
        from chunkplan._export.cluster import OnCluster

        return feed, OnCluster(feed, self._client)

    def _outline(self, workspace: Workspace, situation: Situation) -> Outline:
        if situation.is_done:
            row = "Result", "This same export is there, finished."
            return Outline(workspace.destination, (row,), (), is_resumed=False, is_done=True)
        feed = situation.feed
        layout = situation.layout
        warnings = list(situation.warnings)
        plan = feed.plan()
        done_share = 0.0
        if situation.resumed is not None:
            with workspace.journal(situation.resumed, layout) as journal:
                done_share = journal.finished_bytes() / layout.nbytes
        estimate = situation.runner.call(estimated, layout)
        free = free_bytes(workspace.folder)
        copies = 2 if layout.version == TIFF else 1
        if (needed := layout.nbytes * estimate.stored_share * (copies - done_share)) > free:
            warnings.append(
                f"It may not fit: it needs about {size_text(needed)} more. If the disk fills, "
                "make room and run it again."
            )
        rows = outline_rows(layout, plan, estimate, done_share, situation.runner.engines, free)
        return Outline(workspace.destination, rows, tuple(warnings), situation.resumed is not None)

    def _carry_through(self, workspace: Workspace, situation: Situation) -> Situation:
        """A backup's hard link or a new permission looks like a change, until files are listed."""
        for _ in range(_MAX_FALSE_ALARMS):
            try:
                self._carry_out(workspace, situation)
            except ExportError as error:
                if not isinstance(error.__cause__, _FalseAlarm):
                    raise
                situation = self._assess(workspace, is_thorough=True)
            else:
                return situation
        self._carry_out(workspace, situation)
        return situation

    def _carry_out(self, workspace: Workspace, situation: Situation) -> None:
        layout = situation.layout
        pipeline = situation.feed.pipeline
        noted = resume.record_of(pipeline, situation.key, len(layout.levels), workspace.destination)
        if (count := self._options.verify_chunks) != 0 and has_doubtful_ops(situation.feed.stage):
            for note in situation.runner.call(check_before_export, count):
                _log.warning("%s", note)
        state = situation.resumed
        state = state or workspace.begin(situation.key, situation.print_.surroundings, layout)
        try:
            self._fill(workspace, state, situation, noted)
        except _Spoilt:
            workspace.clear()
            raise

    def _fill(
        self, workspace: Workspace, state: Unfinished, situation: Situation, noted: dict[str, Any]
    ) -> None:
        layout = situation.layout
        pipeline = situation.feed.pipeline
        image = workspace.image(state)
        receipts = Receipts(pipeline)
        with (
            workspace.journal(state, layout, writes=True) as journal,
            workspace.running() as token,
            _resumable(workspace),
        ):
            try:
                self._write(situation, journal, token)
            except ChunkError as error:
                if pipeline.node.ended is None:
                    raise
                self._check_unchanged(situation, receipts, image)
                raise _FalseAlarm(str(error)) from error
            self._meter.announce("Finishing")
            name = pipeline.name or workspace.destination.name.partition(".")[0]
            channels = resume.channels_of(pipeline, situation.feed.box)
            self._check_may_commit(workspace, token)
            self._check_whole(journal)
            self._check_unchanged(situation, receipts, image)
            surroundings = situation.print_.surroundings
            contents = resume.contents_of(image, layout, surroundings, receipts.summary(image))
            noted = noted | {resume.KEY: contents}
            if layout.version == TIFF:
                self._meter.announce("Assembling")
                self._meter.begin(0, layout.nbytes)
                file = workspace.assembled(state)
                tiff.assemble(file, image, layout, name, channels, noted, self._on_copied)
                self._check_may_commit(workspace, token)
                workspace.commit_file(state)
            else:
                store.write_metadata(
                    image, layout, name, channels, noted, self._options.image_levels
                )
                workspace.commit(state)

    def _on_copied(self, size_bytes: float) -> None:
        self._check_cancelled()
        self._meter.add(size_bytes)

    def _check_may_commit(self, workspace: Workspace, token: Token) -> None:
        """Hours may have passed since the destination was looked at."""
        if not token.is_current:
            raise ExportError("another run has taken over this export")
        path = workspace.destination
        options = self._options
        earlier = destination.export_at(path, replaces_any_file=options.replaces_any_file)
        if earlier and not options.overwrite:
            raise ExportError(f"another export has appeared at {path}")
        destination.check_has_no_labels(path)
        self._check_cancelled()

    def _write(self, situation: Situation, journal: Journal, token: Token) -> None:
        runner = situation.runner
        arrays = store_at(journal.rounds[0].folder, situation.layout, situation.feed.threads)

        def is_readable(levels: range, shard: Index) -> bool:
            self._check_cancelled()
            return arrays.is_readable(levels, shard)

        journal.forget_damaged(is_readable)
        self._meter.begin(journal.finished_bytes(), situation.layout.nbytes)
        for round_ in journal.rounds:
            self._meter.announce("Pyramid" if round_.levels[0] else "Exporting")
            runner.pour(round_, journal, token, partial(self._advance, round_))
            if not round_.levels[0] and self._options.verify_chunks:
                self._meter.announce("Verifying")
                for note in runner.call(verify_chunks, round_, self._options.verify_chunks):
                    _log.warning("not checked: %s", note)

    def _advance(self, round_: Round, voxels: int) -> None:
        self._meter.add(voxels * round_.bytes_per_voxel)

    def _check_whole(self, journal: Journal) -> None:
        if journal.forget_damaged() or not all(map(journal.is_complete, journal.rounds)):
            raise ExportError("some shards went missing after they were written")

    def _check_unchanged(self, situation: Situation, receipts: Receipts, image: Path) -> None:
        """A store that has only gone for now is no reason to give up what was read from it."""
        pipeline = situation.feed.pipeline
        is_same = fingerprint(pipeline, self._check_cancelled).sources == situation.print_.sources
        if is_same and receipts.first_changed(image, self._check_cancelled) is None:
            return
        if _fails_to_open(pipeline):
            raise ExportError("the source is no longer there")
        raise _Spoilt(
            "the source changed while it was being exported, so what was written is discarded; "
            "once it is still, run the export again"
        )


class _Spoilt(ExportError):
    """Its shards may mix two versions of a source."""


class _FalseAlarm(ChunkError):
    """A source seemed to change, but its files have the sizes and times that they had."""


def _fails_to_open(pipeline: Pipeline) -> bool:
    try:
        reopened(pipeline)
    except SourceError:
        return True
    return False


def _checked(options: Options) -> Options:
    if str(options.version) not in ("0.4", "0.5"):
        raise InputError(f"version must be '0.5' or '0.4', not {options.version!r}")
    counts = (
        ("levels", 1 if options.levels is None else options.levels, 1),
        ("verify_chunks", options.verify_chunks or 0, 0),
    )
    for name, count, least in counts:
        if not isinstance(count, numbers.Integral) or count < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}")
    return replace(options, version=str(options.version))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise ExportError(f"cannot write the export: {error.strerror or error}{where}") from error


@contextmanager
def _resumable(workspace: Workspace) -> Iterator[None]:
    try:
        with _explained():
            yield
    except (Cancelled, _Spoilt):
        raise
    except ChunkplanError as error:
        raise ExportError(
            f"{str(error).rstrip('.')}. Finished shards are kept in {workspace.folder}, and the "
            "same export resumes from them"
        ) from error


# --- `chunkplan.export`.


def export(
    pipeline: Pipeline,
    path: str | os.PathLike[str],
    level: int = 0,
    box: BoxLike = None,
    client: Client | None = None,
    overwrite: bool = False,
    *,
    ome_version: str = "0.5",
    levels: int | None = None,
    chunks: int | Sequence[int] | None = None,
    shards: int | Sequence[int] | None = None,
    verify_chunks: int | None = None,
    progress: bool | None = None,
) -> Path:
    """Write a pipeline's result as OME-Zarr or OME-TIFF. If it is interrupted, call it again.

    If this same export is there already, finished, nothing is written.

    Parameters
    ----------
    pipeline : Pipeline
    path : str or path
        On disk. A name that ends in .tif or .tiff gives an OME-TIFF file. Any other gives an
        OME-Zarr folder, unless it promises another format. It appears only once it is finished.
        ``image.ome.zarr/labels/NAME`` adds labels or a mask to that image, in its version and
        with its levels.
    level : int, default 0
    box : slices or Box, optional
        In voxels of the level. By default all of it.
    client : distributed.Client, optional
        Compute on its workers, which must see the same files.
    overwrite : bool, default False
        Replace an earlier export, or discard an unfinished one of something else. Nothing but an
        export is ever replaced.
    ome_version : {"0.5", "0.4"}, default "0.5"
        Of OME-Zarr. Only 0.5 has shards.
    levels : int, optional
        By default, until no side is over 256 voxels.
    chunks, shards : int or tuple of int, optional
        Of the stored arrays, in voxels and in the pipeline's order of axes. By default chunks of
        about 64**3 voxels, in shards of about 32 MiB. A TIFF's chunks are its tiles, by default
        256 x 256, and its shards are only what it resumes from.
    verify_chunks : int, optional
        Wrapped functions, op classes and models are checked for seams before anything is written.
        0 turns that off. A larger number checks that many places, and as many written chunks.
    progress : bool, optional
        Show the plan and a progress bar. By default only in a terminal or a notebook.

    Returns
    -------
    Path
        The finished folder or file.
    """
    from chunkplan._export import terminal

    options = Options(level, box, overwrite, ome_version, levels, chunks, shards, verify_chunks)
    job = Export(pipeline, path, options, client=client)
    console = terminal.console_for(stderr=True)
    if progress is None:
        progress = console.is_terminal or console.is_jupyter
    return terminal.run_shown(job, console) if progress else job.run()
