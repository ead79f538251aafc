"""The table that `measure` and `export --table` write, and the image that it is measured in."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from chunkplan import ops
from chunkplan._cli.reports import note
from chunkplan._errors import ExportError, InputError
from chunkplan._export import destination, passes
from chunkplan._export.inputs import input_paths
from chunkplan._export.options import ExportPlan
from chunkplan._export.table import MeasureJob
from chunkplan._export.table_file import check_is_free, save_table, table_path
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Selection, Source
from chunkplan._graph.summary import pass_work
from chunkplan._grid import BoxLike
from chunkplan._pipeline.display import ops_of
from chunkplan._pipeline.measure import Measurement
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import count_text, duration_text, printable

if TYPE_CHECKING:
    from distributed import Client
    from rich.console import Console


class TableRequest:
    """A table to write. Making it refuses whatever can be refused, and reads no voxel."""

    def __init__(
        self,
        pipeline: Pipeline,
        path: str,
        intensity: str | None,
        overrides: Overrides,
        level: int,
        box: BoxLike,
        *,
        overwrite: bool,
    ) -> None:
        self.file = table_path(path)
        self._pipeline = pipeline
        self._overwrite = overwrite
        self._measurement = Measurement(pipeline, None, level, box)
        if intensity is not None:
            self._measure_in(intensity, overrides)
        elif pipeline.root.info().kind == "image":
            self._measure_in_source()
        self._inputs = [path for each in self._measurement.pipelines for path in input_paths(each)]
        check_is_free(self.file, self._inputs, overwrite=overwrite)

    def check_apart_from(self, export: str) -> None:
        """Refuse an export that would hold the table, or write over what that is measured in."""
        path = destination.resolve(export)
        if {path, path.with_name(f"{path.name}.partial")} & set(self.file.parents):
            raise ExportError(f"{self.file} is inside the export; put the table beside it")
        if (image := self._measurement.image) is not None:
            own_image = path.parent.parent if path.parent.name == destination.FOLDER else None
            destination.check_apart(path, input_paths(image, but=own_image))

    def added_to(self, plan: ExportPlan) -> ExportPlan:
        """Return an export's plan, followed by the passes that only the table needs."""
        shared = {pass_work(each).survey.key for each in self._measurement.given.passes}
        own = [
            each
            for each in self._measurement.passes
            if plan.is_done or pass_work(each).survey.key not in shared
        ]
        count = sum(label.startswith("Pass") for label, _ in plan.rows)
        rows = {"Then": f"The table {self.file}"} | passes.pass_rows(own, count + 1)
        return replace(plan, rows=(*plan.rows, *rows.items()))

    def job(self, client: Client | None) -> MeasureJob:
        asked = self._measurement
        return MeasureJob(self._pipeline, asked.image, asked.level, asked.box, client=client)

    def write(self, client: Client | None, console: Console) -> None:
        """Measure with the plan and a progress bar, save the table and say how long it is."""
        began = time.monotonic()
        table = self.job(client).run_shown(console)
        # Hours may have passed.
        check_is_free(self.file, self._inputs, overwrite=self._overwrite)
        save_table(table, self.file)
        took = duration_text(time.monotonic() - began)
        count = count_text(len(table), "object")
        console.print(printable(f"Wrote {count} to {self.file} in {took}."))

    def _use(self, image: Source) -> None:
        asked = self._measurement
        self._measurement = Measurement(self._pipeline, image, asked.level, asked.box)

    def _measure_in(self, target: str, overrides: Overrides) -> None:
        """Use a named image. If it does not fit as it is, it gets the source's overrides too."""
        image = open_with(target, Overrides(forbidden_is_empty=overrides.forbidden_is_empty))
        try:
            self._use(image)
        except InputError:
            for axes in (overrides.axes, None):
                with suppress(InputError):
                    self._use(open_with(image, replace(overrides, axes=axes, kind=None)))
                    return
            raise

    def _measure_in_source(self) -> None:
        """Use the source with all of its channels, if its voxels lie where the objects' do."""
        root = self._pipeline.root
        target = root.origin and root.origin.target
        images = [target.source, root] if isinstance(target, Selection) else [root]
        if not any(isinstance(op, ops.Warp) for op in ops_of(self._pipeline)):
            for image in images:
                with suppress(InputError):
                    self._use(image)
                    return
        note("the table has no intensities, as the source is on another grid; see --intensity")
