"""One export from top to bottom, in the order of `Export.run`.

1. Check the destination (destination.py), and lock the workspace beside it (workspace.py).
2. Decide whether to start, resume or refuse (resume.py), and in which layout (layout.py).
3. Check the user's own ops for seams (seam_check.py).
4. Stream the shards of level 0, and then pool each coarser level (stream.py, or cluster.py).
5. Let the format's writer finish the image (ome_zarr.py or ome_tiff.py), and commit it.
"""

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
from typing import TYPE_CHECKING

from chunkplan._errors import (
    Cancelled,
    ChunkError,
    ChunkplanError,
    ExportError,
    InputError,
    SourceError,
)
from chunkplan._export import destination, resume
from chunkplan._export.inputs import input_paths
from chunkplan._export.layout import Layout, Metadata, Round
from chunkplan._export.ome_tiff import tile_shape
from chunkplan._export.options import (
    TIFF,
    ExportPlan,
    Options,
    Progress,
    ProgressMeter,
    open_console,
    print_plan,
    showing_progress,
)
from chunkplan._export.provenance import fingerprint
from chunkplan._export.resume import Decision
from chunkplan._export.seam_check import check_before_export, has_doubtful_ops
from chunkplan._export.stream import LocalRunner, ResultReader, open_writer
from chunkplan._export.verify import verify_written
from chunkplan._export.workspace import Journal, ReadLog, Token, Workspace
from chunkplan._files import names_tiff
from chunkplan._grid import Box, BoxLike
from chunkplan._grid.box import intersect, whole
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._wording import count_text, duration_text, printable, shape_text, size_text

if TYPE_CHECKING:
    from distributed import Client
    from rich.console import Console

_log = logging.getLogger("chunkplan")
_MAX_FALSE_ALARMS = 20
# The cost model leaves out a stage's first calls, so each try computes a few chunks more.
_MAX_ESTIMATE_TRIES = 4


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
    options = Options(level, box, overwrite, ome_version, levels, chunks, shards, verify_chunks)
    job = Export(pipeline, path, options, client=client)
    console = open_console(stderr=True)
    if progress is None:
        progress = console.is_terminal or console.is_jupyter
    return job.run_shown(console) if progress else job.run()


class Export:
    """One export. Making it touches no file. Its methods block, and any thread may `cancel`."""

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
        self._meter = ProgressMeter()
        self.was_done = False
        """Whether `run` found this same export finished, and so had nothing to do."""

    @property
    def progress(self) -> Progress:
        return self._meter.progress

    def cancel(self) -> None:
        self._is_cancelled.set()

    def dry_run(self) -> ExportPlan:
        """Return the plan. It computes a few chunks, and writes nothing."""
        with _os_errors_explained():
            workspace = self._check_destination()
            return _plan_of(workspace, self._decide(workspace, is_thorough=False))

    def run(self, on_plan: Callable[[ExportPlan], None] | None = None) -> Path:
        """Export, and return the finished folder or file."""
        with _os_errors_explained():
            workspace = self._check_destination()
            with workspace.locked():
                decision = self._decide(workspace, is_thorough=True)
                self.was_done = decision.is_done
                if on_plan is not None:
                    on_plan(_plan_of(workspace, decision))
                if not decision.is_done:
                    self._build_with_retries(workspace, decision)
                destination.register_labels(workspace.destination)
                if not decision.keeps_workspace:
                    workspace.clear()
        self._meter.begin(decision.layout.nbytes, decision.layout.nbytes)
        self._meter.announce("Finished")
        return workspace.destination

    def run_shown(self, console: Console) -> Path:
        """Run with the plan and a progress bar, in a terminal or a notebook."""
        began = time.monotonic()
        with showing_progress(self._meter, console):
            path = self.run(partial(print_plan, console=console))
        wrote = f"Wrote {path} in {duration_text(time.monotonic() - began)}."
        console.print("Nothing to do." if self.was_done else printable(wrote))
        return path

    def _check_destination(self) -> Workspace:
        """Refuse a place that no `overwrite` may take, and fit the options to it."""
        path = destination.resolve(self._path)
        if names_tiff(path.name):
            if self._options.version == "0.4":
                raise InputError(f"version 0.4 is one of OME-Zarr, but {path.name} names a TIFF")
            self._options = replace(self._options, version=TIFF)
        else:
            self._pipeline, self._options = destination.fit_to_image(
                self._pipeline, self._options, path
            )
        workspace = Workspace(path)
        own_image = path.parent.parent if self._options.image_levels else None
        inputs = input_paths(self._pipeline, but=own_image)
        destination.check_apart(path, inputs)
        destination.check_apart(workspace.folder, inputs)
        if self._options.version == TIFF:
            destination.check_is_no_plane(path, self._pipeline)
        destination.export_at(path, replaces_any_file=self._options.replaces_any_file)
        workspace.check_is_ours()
        return workspace

    def _decide(self, workspace: Workspace, *, is_thorough: bool) -> Decision:
        return resume.decide(
            self._pipeline.fresh(),
            workspace,
            self._options,
            self._make_runner,
            self._check_cancelled,
            is_thorough=is_thorough,
        )

    def _make_runner(self, pipeline: Pipeline) -> LocalRunner:
        options = self._options
        reader = ResultReader(
            pipeline, options.level, options.box, self._tier, self._check_cancelled
        )
        if self._client is None:
            return LocalRunner(reader)
        from chunkplan._export.cluster import ClusterRunner

        return ClusterRunner(reader, self._client)

    def _build_with_retries(self, workspace: Workspace, decision: Decision) -> None:
        """Check for seams and write the export. After a `_FalseAlarm`, decide again and resume."""
        checked_recipe = None
        for alarms in range(_MAX_FALSE_ALARMS + 1):
            recipe = decision.fingerprint.recipe, decision.fingerprint.surroundings
            if recipe != checked_recipe:
                self._check_seams(decision.runner)
                # An alarm cuts the check short, which then shows nothing.
                checked_recipe = (
                    recipe if decision.runner.reader.pipeline.node.ended is None else None
                )
            try:
                self._build(workspace, decision)
                return
            except _SourceChanged:
                workspace.clear()
                raise
            except ExportError as error:
                if alarms == _MAX_FALSE_ALARMS or not isinstance(error.__cause__, _FalseAlarm):
                    raise
            decision = self._decide(workspace, is_thorough=True)

    def _check_seams(self, runner: LocalRunner) -> None:
        count = self._options.verify_chunks
        if count != 0 and has_doubtful_ops(runner.reader.stage):
            for note in runner.call(check_before_export, count):
                _log.warning("%s", note)

    def _build(self, workspace: Workspace, decision: Decision) -> None:
        """Write the shards that the workspace lacks, and commit."""
        reader = decision.runner.reader
        layout = decision.layout
        record = resume.record_of(
            reader.pipeline, decision.key, len(layout.levels), workspace.destination
        )
        surroundings = decision.fingerprint.surroundings
        state = decision.resumed or workspace.begin(decision.key, surroundings, layout)
        writer = open_writer(workspace.image(state), layout, reader.threads)
        log = ReadLog(reader.pipeline, writer.place)
        with (
            Journal(workspace.journal_file(state), writer, writes=True) as journal,
            workspace.running() as token,
            _saying_it_resumes(workspace),
        ):
            try:
                self._write_shards(decision.runner, journal, token)
            except ChunkError as error:
                if reader.pipeline.node.ended is None:
                    raise
                self._check_unchanged(decision, log)
                raise _FalseAlarm(str(error)) from error

            self._meter.announce("Finishing")
            name = reader.pipeline.name or workspace.destination.name.partition(".")[0]
            channels = resume.channels_of(reader.pipeline, reader.box)
            self._check_may_commit(workspace, token)
            journal.forget_damaged(self._check_cancelled, reads_back=False)
            if not all(map(journal.is_complete, journal.rounds)):
                raise ExportError("some shards went missing after they were written")
            self._check_unchanged(decision, log)
            record["contents"] = resume.contents_of(writer, surroundings, log)
            if layout.format == TIFF:
                self._meter.announce("Assembling")
                self._meter.begin(0, layout.nbytes)
            metadata = Metadata(name, channels, record, self._options.image_levels)
            finished = writer.finish(metadata, self._on_copied)
            self._check_may_commit(workspace, token)
            workspace.commit(finished)

    def _write_shards(self, runner: LocalRunner, journal: Journal, token: Token) -> None:
        """Stream the result's shards, and then pool each coarser level from the one before."""
        writer = journal.writer
        journal.forget_damaged(self._check_cancelled, reads_back=True)
        self._meter.begin(journal.finished_bytes(), writer.layout.nbytes)
        for round_ in journal.rounds:
            is_first = round_.numbers[0] == 0
            self._meter.announce("Exporting" if is_first else "Pyramid")
            runner.write_shards(round_, journal, token, partial(self._on_computed, round_))
            if is_first and (count := self._options.verify_chunks):
                self._meter.announce("Verifying")
                for note in runner.call(verify_written, writer.place, writer.layout, count):
                    _log.warning("not checked: %s", note)

    def _check_unchanged(self, decision: Decision, log: ReadLog) -> None:
        """Raise if a source is not what it was when the export began."""
        pipeline = decision.runner.reader.pipeline
        sources = fingerprint(pipeline, self._check_cancelled, decision.spans).sources
        is_same = sources == decision.fingerprint.sources
        if is_same and log.first_changed(self._check_cancelled) is None:
            return
        try:
            reopened(pipeline)
        except SourceError:
            # A store that has only gone for now is no reason to give up what was read from it.
            raise ExportError("the source is no longer there") from None
        raise _SourceChanged(
            "the source changed while it was being exported, so what was written is discarded; "
            "once it is still, run the export again"
        )

    def _check_may_commit(self, workspace: Workspace, token: Token) -> None:
        """Look at the destination again, since hours may have passed."""
        if not token.is_current:
            raise ExportError("another run has taken over this export")
        path = workspace.destination
        options = self._options
        earlier = destination.export_at(path, replaces_any_file=options.replaces_any_file)
        if earlier and not options.overwrite:
            raise ExportError(f"another export has appeared at {path}")
        destination.check_has_no_labels(path)
        self._check_cancelled()

    def _check_cancelled(self) -> None:
        if self._is_cancelled.is_set():
            raise Cancelled("the export was cancelled; run it again to resume")

    def _on_computed(self, round_: Round, voxels: int) -> None:
        self._meter.add(voxels * round_.bytes_per_voxel)

    def _on_copied(self, size_bytes: float) -> None:
        self._check_cancelled()
        self._meter.add(size_bytes)


class _SourceChanged(ExportError):
    """The shards may mix two versions of a source."""


class _FalseAlarm(ChunkError):
    """A source seemed to change, as by a backup's hard link, but its files are as they were."""


def _plan_of(workspace: Workspace, decision: Decision) -> ExportPlan:
    """Work out the figures that an export shows before it starts."""
    path = workspace.destination
    if decision.is_done:
        row = "Result", "This same export is there, finished."
        return ExportPlan(path, (row,), (), is_resumed=False, is_done=True)
    layout = decision.layout
    plan = decision.runner.reader.plan()
    done_share = 0.0
    if (state := decision.resumed) is not None:
        writer = open_writer(workspace.image(state), layout)
        with Journal(workspace.journal_file(state), writer) as journal:
            done_share = journal.finished_bytes() / layout.nbytes
    left_share = 1 - done_share
    seconds, stored_bytes = decision.runner.call(_estimate, layout)
    if seconds is not None:
        seconds = max(seconds * left_share / decision.runner.engine_count(), 1)
    free_bytes = shutil.disk_usage(next(each for each in path.parents if each.is_dir())).free
    copies = 2 if layout.format == TIFF else 1
    if (needed_bytes := stored_bytes * (copies - done_share)) > free_bytes:
        decision = decision.with_warning(
            f"It may not fit: it needs about {size_text(needed_bytes)} more. If the disk fills, "
            "make room and run it again."
        )
    output = plan.stages[-1]
    about = "about " if done_share else ""
    held = f", {len(output.held):,} held" if output.held else ""
    rows = _layout_rows(layout) | {
        "Chunks": f"{about}{math.ceil(left_share * len(output.compute)):,} to compute{held}",
        "Reads": about + size_text(left_share * plan.read_bytes) + " or more" * bool(plan.stops),
        "Writes": f"{size_text(layout.nbytes)}, about {size_text(stored_bytes)} compressed",
        "Needs": "Twice that, until the file is put together" if copies > 1 else "",
        "Finished": f"{math.floor(100 * done_share)}%, by an earlier run" if done_share else "",
        "Time": "not known yet" if seconds is None else f"about {duration_text(seconds)}",
        "Free disk": size_text(free_bytes),
    }
    shown = tuple((label, text) for label, text in rows.items() if text)
    return ExportPlan(path, shown, decision.warnings, is_resumed=state is not None)


def _layout_rows(layout: Layout) -> dict[str, str]:
    finest = layout.levels[0]
    info = finest.info
    name = "OME-TIFF" if layout.format == TIFF else f"OME-Zarr {layout.format}"
    rows = {
        "Result": f"{shape_text(info.shape)} ({''.join(info.axes)}), {info.dtype} {info.kind}",
        "Format": f"{name}, {count_text(len(layout.levels), 'level')}",
    }
    if layout.format == TIFF:
        return rows | {"Tiles": shape_text(tile_shape(info))}
    if layout.format == "0.4":
        return rows | {"Files": f"Chunks of {shape_text(info.chunks)}"}
    shards = f"{math.prod(finest.counts):,} of {shape_text(finest.shards)}"
    return rows | {"Shards": f"{shards}, in chunks of {shape_text(info.chunks)}"}


def _estimate(reader: ResultReader, layout: Layout) -> tuple[float | None, float]:
    """Return an export's seconds on one engine, if known, and its bytes on disk.

    They come from a few chunks at the centre, which stay held for the export to use.
    """
    tile = reader.stage.grid.chunks
    box = reader.box
    longest = max(range(len(tile)), key=lambda axis: box.shape[axis] / tile[axis])
    start = [
        (origin + length // 2) // side * side - origin
        for origin, length, side in zip(box.start, box.shape, tile, strict=True)
    ]
    stop = [first + side for first, side in zip(start, tile, strict=True)]
    for attempt in range(_MAX_ESTIMATE_TRIES):
        voxels = reader.read(intersect(Box(start, stop), whole(box.shape)))
        if (seconds := reader.plan().seconds) is not None and attempt:
            break
        start[longest] -= tile[longest] << attempt
        stop[longest] += tile[longest] << attempt
    finest = layout.levels[0]
    writer = open_writer(None, Layout(layout.format, (replace(finest, shards=finest.info.chunks),)))
    began = time.perf_counter()
    writer.write(0, whole(voxels.shape), voxels)
    samples = layout.nbytes / voxels.nbytes
    if seconds is not None:
        seconds += (time.perf_counter() - began) * samples / reader.backend.settings.workers
    return seconds, min(writer.measured_bytes() * samples, layout.nbytes)


def _checked(options: Options) -> Options:
    if str(options.version) not in ("0.4", "0.5"):
        raise InputError(f"version must be '0.5' or '0.4', not {options.version!r}")
    counts = (
        ("levels", 1 if options.levels is None else options.levels, 1),
        ("verify_chunks", options.verify_chunks or 0, 0),
    )
    for name, count, minimum in counts:
        if not isinstance(count, numbers.Integral) or count < minimum:
            raise InputError(f"{name} must be a whole number of at least {minimum}, not {count!r}")
    return replace(options, version=str(options.version))


@contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise ExportError(f"cannot write the export: {error.strerror or error}{where}") from error


@contextmanager
def _saying_it_resumes(workspace: Workspace) -> Iterator[None]:
    """Add to an error that the finished shards are kept."""
    try:
        with _os_errors_explained():
            yield
    except (Cancelled, _SourceChanged):
        raise
    except ChunkplanError as error:
        raise ExportError(
            f"{str(error).rstrip('.')}. Finished shards are kept in {workspace.folder}, and the "
            "same export resumes from them"
        ) from error
