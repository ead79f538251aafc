"""Export a layer in the background, for the Export tab and for File > Save Selected Layers."""

from __future__ import annotations

import atexit
import contextlib
import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import napari
import numpy as np
from napari.layers import Image, Labels
from napari.utils import cancelable_progress
from qtpy.QtCore import QCoreApplication, QEventLoop, QObject, QThread, QTimer, Signal

from chunkplan import ops
from chunkplan._errors import Cancelled, ExportError, Occupied, describe
from chunkplan._export.destination import check_format, is_in_zarr
from chunkplan._export.job import Export
from chunkplan._export.options import ExportPlan, Options, Progress, progress_text
from chunkplan._files import names_tiff
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.place import local_path
from chunkplan._graph.source import Source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers, notices
from chunkplan._viewer.inputs import engine_of
from chunkplan._viewer.layers import PLACEMENT, axis_aligned, placement_of
from chunkplan._viewer.napari_private import (
    Layer,
    Viewer,
    is_in_save_dialog,
    qt_window,
    register_task,
)

ZARR_ENDING = ".ome.zarr"
TIFF_ENDING = ".ome.tif"
PROGRESS_STEPS = 1000
_ENDING = re.compile(r"(\.ome)?\.(zarr|tiff?)$", re.IGNORECASE)
_TICK_MILLISECONDS = 200
_EXIT_SECONDS = 10
# napari's activity dock does not grow, and a long name would push Cancel out of it.
_MAX_ACTIVITY_LETTERS = 14

_Saved: TypeAlias = Sequence[tuple[Any, Mapping[str, Any], str]]
_tasks: list[ExportTask] = []


class ExportRequest(NamedTuple):
    """What to export, and where. An `Export` is spent once cancelled, so each try has a new one."""

    pipeline: Pipeline
    path: Path
    options: Options

    def new_export(self, *, is_background: bool = True) -> Export:
        return Export(self.pipeline, self.path, self.options, is_background=is_background)

    def replacing(self, *, any_file: bool = False) -> ExportRequest:
        """Return a request that overwrites an earlier export, or even `any_file`."""
        options = replace(self.options, overwrite=True, replaces_any_file=any_file)
        return self._replace(options=options)


class ExportStatus(NamedTuple):
    """How an export is doing at one moment."""

    progress: Progress
    outcome: Path | Exception | None
    """None until it has ended."""
    is_stopping: bool


class ExportTask(QObject):
    """An export on a thread of its own. It belongs to a window, and outlives layers and widgets.

    If it `tells_plan`, a notification says what it is about to do. If it `is_awaited`, a pause does
    not stop it, and the caller reports how it ended.
    """

    ended = Signal()

    def __init__(
        self,
        request: ExportRequest,
        viewer: Viewer,
        *,
        tells_plan: bool = False,
        is_awaited: bool = False,
    ) -> None:
        super().__init__()
        self.request = request
        self.viewer = viewer
        self._is_awaited = is_awaited
        self._is_stopping = False
        self._outcome: Path | Exception | None = None
        self._export = request.new_export(is_background=not is_awaited)
        self._activity: _Activity | None = None
        # The thread leaves these for the timer.
        self._outlines: list[ExportPlan] = []
        self._result: Path | Exception = Cancelled()
        self.worker = threading.Thread(
            target=self._work, args=(tells_plan,), name="chunkplan-export", daemon=True
        )
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._tick)
        doing = f"exporting {notices.plain(request.path.name)}"
        self._unregister = register_task(viewer, doing, self._abandon)
        qt_window(viewer).destroyed.connect(self._abandon)
        _tasks[:] = [t for t in _tasks if t.worker.is_alive() or t.status.outcome is None]
        _tasks.append(self)
        self.worker.start()
        self._timer.start(_TICK_MILLISECONDS)

    @property
    def status(self) -> ExportStatus:
        return ExportStatus(self._export.progress, self._outcome, self._is_stopping)

    @property
    def summary(self) -> str:
        """A sentence about how it ended."""
        path = self.request.path
        if isinstance(self._outcome, Cancelled):
            return f"The export to {path.name} was cancelled."
        if isinstance(self._outcome, Exception):
            return f"Not exported to {path.name}: {describe(self._outcome)}"
        if self._export.was_done:
            return f"Nothing to do: {path} is this same export, finished."
        return f"Exported {path}"

    def cancel(self) -> None:
        self._is_stopping = True
        self._export.cancel()

    def _work(self, tells_plan: bool) -> None:
        try:
            self._result = self._export.run(self._outlines.append if tells_plan else None)
        except Exception as error:
            self._result = error

    def _tick(self) -> None:
        is_over = not self.worker.is_alive()
        if self._outlines and not (outline := self._outlines.pop()).is_done:
            _notify_plan(outline)
        if is_over:
            self._end(self._result)
            if not self._is_awaited:
                self._notify_end()
        elif self._activity is not None:
            self._activity.show(self._export.progress)
        else:
            self._activity = _Activity(self.request.path.name, self.cancel)
            if self._outcome is not None:
                self._activity.close()

    def _end(self, outcome: Path | Exception) -> None:
        self._outcome = outcome
        self._timer.stop()
        self._unregister()
        if self._activity is not None:
            self._activity.close()
        self.ended.emit()

    def _notify_end(self) -> None:
        if isinstance(self._outcome, Occupied):
            question = f"{self.request.path.name} exists already.\n{self._outcome}"
            notices.ask(question, "Replace", self._replace)
        elif isinstance(self._outcome, Path | Cancelled):
            notices.show_info(self.summary)
        else:
            notices.show_error(self.summary)

    def _replace(self) -> None:
        ExportTask(self.request.replacing(), self.viewer, tells_plan=True)

    def _abandon(self) -> None:
        """Cancel in silence, because the window is closing. The thread ends by itself."""
        self.viewer = None
        if self._outcome is None:
            self.cancel()
            # As Python exits, Qt's objects go in any order.
            with contextlib.suppress(RuntimeError):
                self._end(Cancelled("the window was closed before the export had finished"))
        if self in _tasks and not self.worker.is_alive():
            _tasks.remove(self)


def tasks_in(viewer: Viewer) -> list[ExportTask]:
    """Return a window's exports: those under way, and those that ended since the last began."""
    return [each for each in _tasks if each.viewer is viewer]


def _stop_all() -> None:
    """Stop every export, since a thread inside a write must not outlive Python."""
    for each in _tasks:
        each.cancel()
    for each in _tasks:
        each.worker.join(_EXIT_SECONDS)


# `atexit` is too late: Python first waits for the writers, which wait for their shards' voxels.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)


def _notify_plan(outline: ExportPlan) -> None:
    # A notification shows only its first line until it is unfolded.
    warnings = outline.warnings
    takes = dict(outline.rows).get("Time")
    doing = f"{'Resuming' if outline.is_resumed else 'Exporting'} {outline.path.name}"
    lines = [f"{doing}: {takes}" if takes else doing, *warnings, *map(": ".join, outline.rows)]
    (notices.show_warning if warnings else notices.show_info)("\n".join(lines))


class _Activity(cancelable_progress):  # type: ignore[misc]
    """A line in napari's activity dock. Making one, and `show`, run Qt's pending events."""

    def __init__(self, name: str, on_cancel: Callable[[], None]) -> None:
        name = name.partition(".")[0]
        if len(name) > _MAX_ACTIVITY_LETTERS:
            name = f"{name[: _MAX_ACTIVITY_LETTERS - 1]}…"
        # As `gui`, it prints nothing in the terminal.
        super().__init__(
            desc=notices.plain(name), total=PROGRESS_STEPS, cancel_callback=on_cancel, gui=True
        )

    def show(self, progress: Progress) -> None:
        done, _, pace = progress_text(progress).partition(", ")
        self.events.eta(value=f"{done}\n{pace}")
        if (steps := int(PROGRESS_STEPS * progress.share)) != self.n:
            self.n: int = steps
            self.events.value(value=steps)

    def cancel(self) -> None:
        # napari would call back only at the next turn of a loop.
        super().cancel()
        self.cancel_callback()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """Do nothing, since tqdm's own rate would be in steps."""


# From what the user typed and what a layer holds, to a request


def checked_path(*parts: str, ending: str = ZARR_ENDING) -> Path:
    """Join a typed folder and name, or take a whole path. A bare name gets the `ending`."""
    paths = [path for path in map(local_path, parts) if path is not None]
    if len(paths) < len(parts):
        raise ExportError("An export is written to a folder on disk, not to a URL.")
    path = Path(*paths)
    if not paths[-1].name or path.name in ("", ".."):
        raise ExportError("Give the export a name.")
    check_format(path.name)
    if not _ENDING.search(path.name) and not (ending == ZARR_ENDING and is_in_zarr(path)):
        path = path.with_name(path.name.removesuffix(".ome") + ending)
    return path.absolute()


def with_ending(name: str, ending: str) -> str:
    """Replace a name's ending, unless it has none yet or one of that same format."""
    is_alike = ending and names_tiff(name) == names_tiff(ending)
    return name if is_alike else _ENDING.sub(ending, name)


def pipeline_from(layer: Layer) -> Pipeline:
    """Return a pipeline with no ops, over a layer that is no result."""
    return Pipeline(layers.source_of(layer), engine=engine_of(layer))


def calibration_of(shown: Sequence[Layer], pipeline: Pipeline) -> Overrides:
    """Return the user's corrections: wherever a pipeline's layers lie otherwise than it says."""
    first, *others = (_calibration(layer, pipeline) for layer in shown)
    if any(each != first for each in others):
        raise ExportError(
            "The channels' layers differ in scale, place or units, and an export has one of each. "
            "Make them alike, or save each with File > Save Selected Layers."
        )
    return first


def _calibration(layer: Layer, pipeline: Pipeline) -> Overrides:
    if (aligned := axis_aligned(placement_of(layer))) is None:
        raise ExportError(
            "The layer is rotated, sheared or mirrored, which an export cannot store. "
            "Undo that, or resample the layer with the op Warp."
        )
    scale, translate = aligned
    info = pipeline.info()
    axes = list(range(layer.ndim))
    if (windows := layers.windows_of(layer)) and windows[0].pipeline is pipeline:
        window = windows[0]
        axes = [axis for axis, pick in enumerate(window.picks) if isinstance(pick, range)]
        axes = axes[: layer.ndim]
        # A close-up is a box of some level, which its view has put in place.
        step = np.divide(info.shape, window.pipeline.info(window.level).shape)[axes]
        scale = scale / step
        translate = translate - (np.take(window.box.start, axes) * step + (step - 1) / 2) * scale
    sizes = list(info.voxel_size)
    offsets = list(info.offset)
    units = list(info.units)
    for axis, size, offset, unit in zip(axes, scale, translate, layer.units, strict=True):
        if not math.isclose(size, sizes[axis]):
            sizes[axis] = float(size)
        if not math.isclose(offset, offsets[axis], rel_tol=1e-12, abs_tol=1e-6 * size):
            offsets[axis] = float(offset)
        if unit != layers.shown_unit(units[axis]):
            units[axis] = None if str(unit) == "pixel" else str(unit)
    corrected = replace(info, voxel_size=tuple(sizes), offset=tuple(offsets), units=tuple(units))
    labelled = dict(enumerate(info.axes)) | dict(zip(axes, layer.axis_labels, strict=True))
    letters = tuple(label.lower() for label in labelled.values())
    # Any other label is only for show. Channels have been treated as such, and stay so.
    if len(set(letters) & set("tczyx")) == len(letters) and all(
        (old == "c") == (new == "c") for old, new in zip(info.axes, letters, strict=True)
    ):
        corrected = replace(corrected, axes=letters)
    return Overrides.between([info], [corrected])


# The writers behind File > Save Selected Layers and `layer.save`


def write_tiff(path: str, saved: _Saved) -> list[str]:
    return write_layer(path, saved, TIFF_ENDING)


def write_layer(path: str, saved: _Saved, ending: str = ZARR_ENDING) -> list[str]:
    """Export a layer. Only napari's Save dialog gets the path back before that has finished."""
    try:
        request = _request_for(_layer_like(*saved[0]), checked_path(path, ending=ending))
        if names_tiff(request.path.name):
            if _fits_32_bits(saved[0][0]):
                wide = request.pipeline
                narrow = Pipeline(wide, [ops.Cast("int32")], engine=wide.engine)
                request = request._replace(pipeline=narrow)
            # Saving replaces a file. The dialog has asked first, but only about the name as given.
            if request.path == Path(path).absolute():
                request = request.replacing(any_file=True)
        if (viewer := _running_viewer()) is None:
            request.new_export(is_background=False).run()
        elif is_in_save_dialog():
            ExportTask(request, viewer, tells_plan=True)
        else:
            _await(ExportTask(request, viewer, is_awaited=True))
    except ValueError as error:
        # napari would take it to mean that no plugin writes such files, and only warn.
        raise ExportError(describe(error)) from error
    return [str(request.path)]


def _request_for(layer: Layer, path: Path) -> ExportRequest:
    """Request just what a layer holds, which may be one channel of a result, or a close-up."""
    windows = layers.windows_of(layer)
    whole = layers.pipeline_of(layer)
    # A file's layer is saved with the calibration that it has now, as an ordinary layer is.
    if not windows or (whole and not whole.ops and isinstance(whole.source, Source)):
        pipeline = pipeline_from(layer)
        options = Options()
    else:
        pipeline = windows[0].pipeline
        options = Options(windows[0].level, None if whole else windows[0].box)
    options = replace(options, calibration=calibration_of([layer], pipeline))
    return ExportRequest(pipeline, path, options)


def _fits_32_bits(data: Any) -> bool:
    """Return whether an array has 64-bit integers, which OME-TIFF lacks, and needs only 32."""
    if not isinstance(data, np.ndarray) or data.dtype.name not in ("int64", "uint64"):
        return False
    return int(data.min()) >= -(2**31) and int(data.max()) < 2**31


def _layer_like(data: Any, state: Mapping[str, Any], layer_type: str) -> Layer:
    """Rebuild the layer, which a writer is not given. It is hidden, so it reads nothing."""
    arguments = {name: state[name] for name in (*PLACEMENT, "multiscale") if name in state}
    arguments |= {"visible": False, "cache": False}
    if layer_type == "labels":
        return Labels(data, **arguments)
    return Image(data, rgb=state.get("rgb"), contrast_limits=(0, 1), **arguments)


def _running_viewer() -> Viewer | None:
    """Return the window that waiting on this thread would freeze, if there is one."""
    app = QCoreApplication.instance()
    thread = QThread.currentThread()
    is_running = app is not None and thread is not None and thread == app.thread()
    return napari.current_viewer() if is_running and thread and thread.loopLevel() else None


def _await(task: ExportTask) -> None:
    """Keep the window alive until a task has ended, and raise if it failed."""
    loop = QEventLoop()
    task.ended.connect(loop.quit)
    loop.exec()
    if (outcome := task.status.outcome) is None:
        task.cancel()
        raise ExportError("napari quit before the export had finished")
    if isinstance(outcome, Exception):
        raise outcome
