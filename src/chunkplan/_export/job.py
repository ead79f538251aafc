"""One export from top to bottom, in the order of `Export.run`.

1. Check the destination (destination.py), and lock the workspace beside it (workspace.py).
2. Decide whether to start, resume or refuse (resume.py), and in which layout (layout.py).
3. Check the user's own ops for seams (seam_check.py). One that needs a pass is checked after it.
4. Make the passes over the volume that the ops need (passes.py).
5. Stream the shards of level 0, and then pool each coarser level (stream.py, or cluster.py).
6. Let the format's writer finish the image (ome_zarr.py or ome_tiff.py), and commit it.
"""

from __future__ import annotations

import itertools
import logging
import numbers
import os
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
from chunkplan._export import destination, passes, resume
from chunkplan._export.cluster import ClusterRunner, check_is_client
from chunkplan._export.estimate import plan_of
from chunkplan._export.inputs import input_paths
from chunkplan._export.layout import Metadata, Round
from chunkplan._export.options import (
    TIFF,
    ExportPlan,
    Options,
    Progress,
    ProgressMeter,
    is_watched,
    open_console,
    print_plan,
    showing_progress,
)
from chunkplan._export.passes import KeptSummaries
from chunkplan._export.provenance import fingerprint
from chunkplan._export.resume import Decision
from chunkplan._export.seam_check import check_before_export, has_doubtful_ops
from chunkplan._export.stream import LocalRunner, ResultReader, open_writer
from chunkplan._export.verify import verify_written
from chunkplan._export.workspace import Journal, LogLine, ReadLog, Token, Workspace
from chunkplan._files import names_tiff
from chunkplan._grid import BoxLike
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.pipeline import Pipeline, reopened
from chunkplan._pipeline.worker import passes_of
from chunkplan._wording import duration_text, printable

if TYPE_CHECKING:
    from distributed import Client
    from rich.console import Console

_log = logging.getLogger("chunkplan")
_MAX_FALSE_ALARMS = 20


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
        progress = is_watched(console)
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
        check_is_client(client)
        self._pipeline = pipeline.frozen()
        self._path = path
        self._client = client
        self._options = _checked(options or Options())
        self._tier = Tier.BACKGROUND if is_background else Tier.READ
        self._is_cancelled = threading.Event()
        self._meter = ProgressMeter()
        self._kept: KeptSummaries | None = None
        self._kept_lines: list[LogLine] = []
        """What servers sent for the summaries that came from an earlier run."""
        self._checked: set[tuple[str, str, int]] = set()
        """The recipes that have been checked for seams, and after how many passes."""
        self.was_done = False
        """Whether `run` found this same export finished, and so had nothing to do."""

    @property
    def progress(self) -> Progress:
        return self._meter.progress

    def cancel(self) -> None:
        self._is_cancelled.set()

    def dry_run(self) -> ExportPlan:
        """Return the plan. It computes a few chunks, but starts no pass and writes nothing."""
        with _os_errors_explained():
            workspace = self._check_destination()
            return plan_of(workspace, self._decide(workspace, is_thorough=False))

    def run(self, on_plan: Callable[[ExportPlan], None] | None = None) -> Path:
        """Export, and return the finished folder or file."""
        with _os_errors_explained():
            workspace = self._check_destination()
            with workspace.locked():
                decision = self._decide(workspace, is_thorough=True)
                self.was_done = decision.is_done
                if on_plan is not None:
                    on_plan(plan_of(workspace, decision))
                if not decision.is_done:
                    self._build_with_retries(workspace, decision)
                destination.register_labels(workspace.destination)
                if not decision.keeps_workspace:
                    workspace.clear()
        self._meter.begin(decision.layout.nbytes, decision.layout.nbytes)
        self._meter.announce("Finished")
        return workspace.destination

    def run_shown(
        self, console: Console, on_plan: Callable[[ExportPlan], None] | None = None
    ) -> Path:
        """Run with a progress bar, in a terminal or a notebook. By default it prints the plan."""
        began = time.monotonic()
        with showing_progress(self._meter, console):
            path = self.run(on_plan or partial(print_plan, console=console))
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
        pipeline = self._pipeline.fresh()
        given = pipeline.stage_for(self._options.level, self._options.box)[0]
        if self._client is not None and given.pending_passes and passes.is_in_memory(pipeline):
            pipeline = reopened(pipeline)
        decision = resume.decide(
            pipeline,
            workspace,
            self._options,
            self._make_runner,
            self._check_cancelled,
            is_thorough=is_thorough,
        )
        reader = decision.runner.reader
        self._kept = KeptSummaries(given, decision.fingerprint, reader.backend)
        if not decision.is_done and resume.can_vouch(decision):
            self._kept_lines = self._kept.give_to(
                reader.pipeline,
                reader.stage,
                self._check_cancelled,
                None if is_thorough else resume.MAX_READS_SAMPLED,
            )
        return decision

    def _make_runner(self, pipeline: Pipeline) -> LocalRunner:
        options = self._options
        reader = ResultReader(
            pipeline, options.level, options.box, self._tier, self._check_cancelled
        )
        if self._client is None:
            return LocalRunner(reader, self._meter)
        return ClusterRunner(reader, self._meter, self._client)

    def _build_with_retries(self, workspace: Workspace, decision: Decision) -> None:
        """Check for seams and write the export. After a `_FalseAlarm`, decide again and resume."""
        passes.check_sizes(passes.pending_of(decision.runner.reader.stage))
        for alarms in range(_MAX_FALSE_ALARMS + 1):
            self._check_seams(decision, 0)
            try:
                self._build(workspace, self._with_passes(workspace, decision))
                return
            except _SourceChanged:
                workspace.clear()
                raise
            except (ExportError, _FalseAlarm) as error:
                is_alarm = any(isinstance(each, _FalseAlarm) for each in (error, error.__cause__))
                if alarms == _MAX_FALSE_ALARMS or not is_alarm:
                    raise
            decision = self._decide(workspace, is_thorough=True)

    def _check_seams(self, decision: Decision, passes_made: int) -> None:
        reader = decision.runner.reader
        count = self._options.verify_chunks
        subject = decision.fingerprint.recipe, decision.fingerprint.surroundings, passes_made
        if subject in self._checked or count == 0:
            return
        if has_doubtful_ops(reader.stage, passes_made):
            for note in decision.runner.call(check_before_export, count, passes_made):
                _log.warning("%s", note)
        # An alarm cuts the check short, which then shows nothing.
        if reader.pipeline.node.ended is None:
            self._checked.add(subject)

    def _with_passes(self, workspace: Workspace, decision: Decision) -> Decision:
        """Make the passes, and return the decision to carry on with shards that agree with them."""
        reader = decision.runner.reader
        if not reader.stage.passes:
            return decision

        def check_seams() -> None:
            made = itertools.takewhile(lambda each: not each.is_pending, passes_of(reader.stage))
            for count, _ in enumerate(made, 1):
                self._check_seams(decision, count)

        surroundings = decision.fingerprint.surroundings
        state = decision.resumed or workspace.begin(decision.key, surroundings, decision.layout)
        try:
            log = ReadLog(reader.pipeline, workspace.image(state))
            log.add(self._kept_lines)
            with workspace.running() as token, self._watching_sources(decision, log):
                check_seams()
                decision.runner.make_passes(workspace.image(state), token, check_seams)
        except BaseException:
            # With no shard to resume from, it would only be in the way of another recipe.
            if decision.resumed is None:
                workspace.clear()
            raise
        self._meter.announce("Checking")
        self._meter.begin(0, 0)
        found = passes.hash_of(passes_of(reader.stage))
        if not workspace.agrees_on_passes(state, found):
            _log.warning(
                "the finished shards are computed again, as a pass has found something else now "
                "than when they were written"
            )
            state = workspace.restart(state)
            workspace.agrees_on_passes(state, found)
        return replace(decision, resumed=state)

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
            with self._watching_sources(decision, log):
                self._write_shards(decision.runner, journal, token)

            self._meter.announce("Finishing")
            name = reader.pipeline.name or workspace.destination.name.partition(".")[0]
            channels = resume.channels_of(reader.pipeline, reader.box)
            self._check_may_commit(workspace, token)
            journal.forget_damaged(self._check_cancelled, reads_back=False)
            if not all(map(journal.is_complete, journal.rounds)):
                raise ExportError("some shards went missing after they were written")
            self._check_unchanged(decision, log)
            if self._kept is not None and log.is_complete():
                self._kept.take_from(reader.stage, log.lines())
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

    @contextmanager
    def _watching_sources(self, decision: Decision, log: ReadLog) -> Iterator[None]:
        """If a read notices a change, find out whether there was one."""
        try:
            yield
        except ChunkError as error:
            if decision.runner.reader.pipeline.node.ended is None:
                raise
            self._check_unchanged(decision, log)
            raise _FalseAlarm(str(error)) from error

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
