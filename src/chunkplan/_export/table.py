"""`measure`: the table of a volume's objects, made here or on a cluster."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from chunkplan._errors import Cancelled, Changed, ChunkError
from chunkplan._export import passes
from chunkplan._export.cluster import Workers, check_is_client
from chunkplan._export.inputs import folder_spans
from chunkplan._export.options import (
    Progress,
    ProgressMeter,
    is_watched,
    open_console,
    print_rows,
    showing_progress,
)
from chunkplan._export.passes import KeptSummaries
from chunkplan._export.provenance import Fingerprint, fingerprint
from chunkplan._export.table_file import save_table
from chunkplan._export.workspace import unsaved_lines
from chunkplan._graph.plan import Plan
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, BoxLike
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.measure import Measurement
from chunkplan._pipeline.pipeline import Pipeline, reopened_together
from chunkplan._wording import size_text

if TYPE_CHECKING:
    import pandas
    from distributed import Client
    from rich.console import Console

__all__ = ["MeasureJob", "measure", "save_table"]


def measure(
    labels: Any,
    intensity: Any = None,
    level: int = 0,
    box: BoxLike = None,
    client: Client | None = None,
) -> pandas.DataFrame:
    """Measure each object of labels or a mask, in bounded memory.

    In a terminal or a notebook it shows its passes and a progress bar.

    Parameters
    ----------
    labels : Pipeline, or anything that `open` takes
        A mask is labelled first, as by `ops.Label`.
    intensity : Pipeline, or anything that `open` takes, optional
        An image on the same grid, with any number of channels.
    level : int, default 0
    box : slices or Box, optional
        In voxels of the level. Objects that it cuts are measured as far as they lie inside.
    client : distributed.Client, optional
        Compute on its workers, which must see the same files.

    Returns
    -------
    pandas.DataFrame
        A row for each object, by time point and then by ID.
    """
    job = MeasureJob(labels, intensity, level, box, client=client)
    console = open_console(stderr=True)
    return job.run_shown(console) if is_watched(console) else job.run()


class _Run(NamedTuple):
    """A measurement that can be trusted, with the state of its sources when it began."""

    measurement: Measurement
    hashes: list[Fingerprint]
    kept: KeptSummaries | None = None
    may_keep: bool = False


class MeasureJob:
    """One table. Making it reads nothing. Its methods block, and any thread may `cancel`."""

    def __init__(
        self,
        labels: Any,
        intensity: Any = None,
        level: int = 0,
        box: BoxLike = None,
        *,
        client: Client | None = None,
        is_background: bool = False,
    ) -> None:
        check_is_client(client)
        self.measurement = Measurement(labels, intensity, level, box, is_kept=client is None)
        """The measurement as it was asked for. A run may open its sources again."""
        self._client = client
        self._tier = Tier.BACKGROUND if is_background else Tier.READ
        self._is_cancelled = threading.Event()
        self._meter = ProgressMeter()

    @property
    def progress(self) -> Progress:
        return self._meter.progress

    def cancel(self) -> None:
        self._is_cancelled.set()

    def plan(self) -> Plan:
        """Return what measuring would take. It reads nothing."""
        return self.measurement.plan()

    def print_plan(self, console: Console, measurement: Measurement | None = None) -> None:
        """Print each pass that is still to be made, and what they read."""
        measurement = measurement or self.measurement
        if not (pending := measurement.passes):
            return
        plan = measurement.plan()
        budget_bytes = 0 if self._client else measurement.backend.settings.budget_bytes
        again = passes.bytes_read_again(plan, pending, 0, budget_bytes)
        reads = "up to " * bool(again) + size_text(plan.read_bytes + again)
        rows = passes.pass_rows(pending) | {"Reads": reads + " or more" * bool(plan.stops)}
        title = f"Measure level {measurement.level}, box {measurement.box}"
        print_rows(title, tuple(rows.items()), passes.pass_warnings(pending), console)

    def run(self, on_start: Callable[[Measurement], None] | None = None) -> pandas.DataFrame:
        """Make the passes, and return the table. If a source changes, it starts again once."""
        try:
            return self._table(on_start)
        except ChunkError as error:
            if not (isinstance(error, Changed) or self.measurement.is_outdated):
                raise
        self.measurement = self.measurement.again()
        return self._table(on_start)

    def run_shown(self, console: Console) -> pandas.DataFrame:
        """Run with the plan and a progress bar, in a terminal or a notebook."""
        with showing_progress(self._meter, console):
            return self.run(partial(self.print_plan, console))

    def _table(self, on_start: Callable[[Measurement], None] | None) -> pandas.DataFrame:
        self._check_cancelled()
        run = self._prepare()
        measurement = run.measurement
        if on_start is not None:
            on_start(measurement)
        passes.check_sizes(pending := measurement.passes)
        gather = None
        if self._client is not None:
            build = partial(_measuring_stage, measurement.level, measurement.box)
            workers = Workers(self._client, measurement.pipelines, measurement.stage, build)
            gather = workers.gather
        try:
            passes.make_passes(
                pending, measurement.backend, self._tier, self._meter, self._check_cancelled, gather
            )
        except ChunkError as error:
            if measurement.is_outdated or self._has_changed(run):
                raise Changed(str(error)) from error
            raise
        if self._has_changed(run):
            raise Changed(
                "the source changed while it was being measured; once it is still, measure again"
            )
        if run.kept and run.may_keep and (lines := unsaved_lines(measurement.labels)) is not None:
            run.kept.take_from(measurement.labels_stage, lines)
        self._meter.announce("Finished")
        return measurement.table()

    def _prepare(self) -> _Run:
        """Open the sources again if what is held may be out of date, and use earlier passes."""
        measurement = self.measurement
        measurement.check_sources()
        is_local = self._client is None
        if is_local and not measurement.given.passes and measurement.is_all_in_memory:
            # Checksums have vouched for all that is held, and hashing would take longer than this.
            return _Run(measurement, [])
        hashes = self._hashes(measurement)
        kept = KeptSummaries(measurement.given_labels, hashes[0], measurement.backend)
        is_on_disk = not any(each.unchecked for each in hashes)
        is_on_disk &= not any(map(passes.is_in_memory, measurement.pipelines))
        # Reading all of it here gives the user's pipeline the means to notice a later edit.
        is_whole = measurement.box == measurement.labels_stage.volume
        is_from_elsewhere = not is_local or (kept.would_help and not is_whole)
        if any(each.has_newer_files for each in hashes) or (is_from_elsewhere and not is_on_disk):
            measurement = measurement.again(reopened_together(measurement.pipelines))
        labels = measurement.labels
        was_vouched = bool(kept.give_to(labels, measurement.labels_stage, self._check_cancelled))
        # What a server sent to workers, or for an earlier run, is not among this run's receipts.
        may_keep = not was_vouched and (is_local or not hashes[0].unchecked)
        return _Run(measurement, hashes, kept, may_keep)

    def _hashes(self, measurement: Measurement) -> list[Fingerprint]:
        return [
            fingerprint(pipeline, self._check_cancelled, folder_spans(pipeline, level, box))
            for pipeline, level, box in measurement.reads
        ]

    def _has_changed(self, run: _Run) -> bool:
        now = self._hashes(run.measurement) if run.hashes else []
        return [each.sources for each in now] != [each.sources for each in run.hashes]

    def _check_cancelled(self) -> None:
        if self._is_cancelled.is_set():
            raise Cancelled("the measurement was cancelled")


def _measuring_stage(
    level: int, box: Box, labels: Pipeline, image: Pipeline | None = None
) -> Stage:
    return Measurement(labels, image, level, box, is_kept=False).stage
