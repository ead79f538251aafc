"""The scripted minute of `gui_thread`, with and without an export running behind it."""

import os
from unittest import mock

import numpy as np

from benchmarks import gui_thread
from benchmarks.harness.figure import Figure
from chunkplan._export.options import Options
from chunkplan._viewer import app
from chunkplan._viewer.export import ExportRequest, ExportTask


def minute(image, out):
    """With no `out`, nothing is exported. An export that ends is started again."""
    with gui_thread.our_window(image) as window:
        pipeline, held, tasks = window.view.pipeline, [], []

        def after_each(step):
            if out is not None and (not tasks or tasks[-1].status.outcome == out):
                request = ExportRequest(pipeline, out, Options(overwrite=True))
                tasks.append(ExportTask(request, window.viewer))
            is_steady = step is not None and step >= gui_thread.FIRST_STEPS
            held.append(window.view.live.screen.is_complete if is_steady else np.nan)

        freeze = gui_thread.play(window.viewer, after_each)
        assert not any(isinstance(task.status.outcome, Exception) for task in tasks)
        exported = sum(task.status.progress.done_bytes for task in tasks)
        for task in tasks:
            task.cancel()
        app.wait_until(lambda: all(task.status.outcome is not None for task in tasks))
    what = "Exporting" if out else "Alone"
    yield Figure(f"{what}: frames a second", [len(held) / gui_thread.SECONDS], "")
    yield Figure(f"{what}: longest freeze", [1000 * freeze], " ms")
    yield Figure(f"{what}: scroll steps already held", [100 * np.nanmean(held)], "%")
    if out:
        yield Figure("Exported", [exported / 1e6 / gui_thread.SECONDS], " MB/s")


def run(folder):
    image = gui_thread.write_pyramid(folder / "pyramid.zarr")
    with mock.patch.dict(os.environ, CHUNKPLAN_CONFIG_DIR=str(folder)):
        return [*minute(image, None), *minute(image, folder / "behind.zarr")]
