"""Export a layer in the background, from the Export tab or File > Save Selected Layers."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import napari
import numpy as np
from napari.layers import Image, Labels
from napari.utils import cancelable_progress
from qtpy.QtCore import QCoreApplication, QEventLoop, QObject, QThread, QTimer, Signal

from chunkplan import ops
from chunkplan._errors import Cancelled, ExportError, Occupied, describe
from chunkplan._export.destination import FOLDER, check_format, is_in_zarr
from chunkplan._export.job import Export
from chunkplan._export.options import Options, Outline, Progress, progress_text
from chunkplan._files import names_tiff
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.place import local_path
from chunkplan._graph.source import Selection, Source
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
from chunkplan._viewer.notices import plain

# --- A line in napari's activity dock.

STEPS = 1000
# The dock does not grow, and a long name would push Cancel out of it.
_MAX_LETTERS = 14


class Activity(cancelable_progress):  # type: ignore[misc]
    """Making one and `show` both run Qt's pending events, so anything may happen in them."""

    def __init__(self, name: str, on_cancel: Callable[[], None]) -> None:
        short = name.partition(".")[0]
        short = short if len(short) <= _MAX_LETTERS else f"{short[: _MAX_LETTERS - 1]}…"
        # As `gui`, it prints nothing in the terminal.
        super().__init__(desc=plain(short), total=STEPS, cancel_callback=on_cancel, gui=True)

    def show(self, progress: Progress) -> None:
        self.events.eta(value="\n".join(in_two_lines(progress)))
        if (steps := int(STEPS * progress.share)) != self.n:
            self.n: int = steps
            self.events.value(value=steps)

    def cancel(self) -> None:
        """napari would call back only at the next turn of a loop."""
        super().cancel()
        self.cancel_callback()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """tqdm's own rate would be in steps."""


def in_two_lines(progress: Progress) -> tuple[str, str]:
    """How much is done, and then the rate and the time left."""
    done, _, pace = progress_text(progress).partition(", ")
    return done, pace


# --- Where an export goes.

ZARR_ENDING = ".ome.zarr"
TIFF_ENDING = ".ome.tif"
_ENDING = re.compile(r"(\.ome)?\.(zarr|tiff?)$", re.IGNORECASE)
_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "attributes.json", "info")
_MAX_NAME_LETTERS = 80


def checked_path(*parts: str, ending: str = ZARR_ENDING) -> Path:
    """A folder and a name, or a whole path, as they are typed. `ending` is for a bare name."""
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
    """A name that has no ending yet, or one of that format, stays as it is."""
    is_alike = ending and names_tiff(name) == names_tiff(ending)
    return name if is_alike else _ENDING.sub(ending, name)


def default_name(title: str, *, is_copy: bool) -> str:
    """A copy must not take the name of its source."""
    endings = r"(\.ome)?\.(zarr|n5|tiff?|h5|hdf5|ims|nd2|czi|lif|mrc|nii(\.gz)?)\b"
    bare = re.sub(endings, "", title, flags=re.IGNORECASE)
    words = "-".join(re.findall(r"\w+", bare))[:_MAX_NAME_LETTERS] or "export"
    return words + "-copy" * is_copy + ZARR_ENDING


def labels_folder(source: Source) -> Path | None:
    """Where its labels go, if it is an OME-Zarr image on disk. It looks at no disk."""
    target = source.origin and source.origin.target
    if isinstance(target, Selection):
        return labels_folder(target.source)
    if not source.format.startswith("OME-Zarr") or not source.files.around:
        return None
    image = source.files.around[0]
    return image.parent if image.parent.name == FOLDER else image / FOLDER


def folder_beside(source: Source) -> Path | None:
    """The folder that holds its file or its whole store, if that is writable. It reads the disk."""
    target = source.origin and source.origin.target
    if isinstance(target, Selection):
        return folder_beside(target.source)
    if not target or (path := local_path(target if isinstance(target, str) else target[0])) is None:
        return None
    if isinstance(target, tuple):
        # The folder of a stack of files is the source.
        path = path.parent
    try:
        # What follows is a member of a file, or a pattern.
        found = next(each for each in (path, *path.parents) if each.exists())
        outermost = [found, *filter(_is_store, found.parents)][-1]
    except (OSError, StopIteration):
        return None
    return outermost.parent if os.access(outermost.parent, os.W_OK) else None


def _is_store(folder: Path) -> bool:
    return folder.suffix in (".zarr", ".n5") or any((folder / n).is_file() for n in _STORE_FILES)


# --- What a layer holds, as something to export.


@dataclass(frozen=True)
class Order:
    """An export is spent once it is cancelled, so each try is made from this."""

    pipeline: Pipeline
    path: Path
    options: Options

    def export(self, *, is_background: bool = True) -> Export:
        return Export(self.pipeline, self.path, self.options, is_background=is_background)

    def replacing(self, *, any_file: bool = False) -> Order:
        options = replace(self.options, overwrite=True, replaces_any_file=any_file)
        return replace(self, options=options)


def order_for(layer: Layer, path: Path) -> Order:
    """Just what the layer holds, which may be one channel of a result, or a close-up."""
    windows = layers.windows_of(layer)
    whole = layers.pipeline_of(layer)
    # A file's layer is saved with the calibration that it has now, as an ordinary layer is.
    if not windows or (whole and not whole.ops and isinstance(whole.source, Source)):
        pipeline = pipeline_from(layer)
        options = Options()
    else:
        pipeline = windows[0].pipeline
        options = Options(windows[0].level, None if whole else windows[0].box)
    return Order(pipeline, path, replace(options, calibration=calibration_of([layer], pipeline)))


def pipeline_from(layer: Layer) -> Pipeline:
    """Of a layer that is no result."""
    return Pipeline(layers.source_of(layer), engine=engine_of(layer))


def calibration_of(shown: Sequence[Layer], pipeline: Pipeline) -> Overrides:
    """Wherever the layers of a pipeline lie otherwise than it says, they have been corrected."""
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


# --- An export on a thread of its own. It belongs to a window, and outlives layers and widgets.

_TICK_MILLISECONDS = 200
_EXIT_SECONDS = 10

_tasks: list[Task] = []


class Task(QObject):
    ended = Signal()

    def __init__(
        self, order: Order, viewer: Viewer, *, tells_plan: bool = False, is_awaited: bool = False
    ) -> None:
        """If it `is_awaited`, a pause does not stop it, and the caller reports how it ended."""
        super().__init__()
        self.order = order
        self.viewer = viewer
        self.outcome: Path | Exception | None = None
        """None until it has ended."""
        self.is_stopping = False
        self._is_awaited = is_awaited
        self._export = order.export(is_background=not is_awaited)
        self._untold: Outline | None = None
        self._found: Path | Exception = Cancelled()
        self._activity: Activity | None = None
        self._thread = threading.Thread(
            target=self._work, args=(tells_plan,), name="chunkplan-export", daemon=True
        )
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._tick)
        self._unregister: Callable[[], None] = register_task(
            viewer, f"exporting {notices.plain(order.path.name)}", self._abandon
        )
        qt_window(viewer).destroyed.connect(self._abandon)
        _tasks[:] = [each for each in _tasks if each._thread.is_alive() or each.outcome is None]
        _tasks.append(self)
        self._thread.start()
        self._timer.start(_TICK_MILLISECONDS)

    @property
    def progress(self) -> Progress:
        return self._export.progress

    @property
    def summary(self) -> str:
        """How it ended."""
        name = self.order.path.name
        if isinstance(self.outcome, Cancelled):
            return f"The export to {name} was cancelled."
        if isinstance(self.outcome, Exception):
            return f"Not exported to {name}: {describe(self.outcome)}"
        if self._export.was_done:
            return f"Nothing to do: {self.order.path} is this same export, finished."
        return f"Exported {self.order.path}"

    def cancel(self) -> None:
        self.is_stopping = True
        self._export.cancel()

    def _work(self, tells_plan: bool) -> None:
        try:
            self._found = self._export.run(self._on_outline if tells_plan else None)
        except Exception as error:
            self._found = error

    def _on_outline(self, outline: Outline) -> None:
        self._untold = None if outline.is_done else outline

    def _tick(self) -> None:
        is_over = not self._thread.is_alive()
        if (outline := self._untold) is not None:
            self._untold = None
            _tell_plan(outline)
        if is_over:
            self._end(self._found)
            self._tell()
        elif self._activity is not None:
            self._activity.show(self.progress)
        else:
            self._activity = Activity(self.order.path.name, self.cancel)
            if self.outcome is not None:
                self._activity.close()

    def _tell(self) -> None:
        if self._is_awaited:
            return
        if isinstance(self.outcome, Occupied):
            question = f"{self.order.path.name} exists already.\n{self.outcome}"
            notices.ask(question, "Replace", self._replace)
        elif isinstance(self.outcome, Path | Cancelled):
            notices.show_info(self.summary)
        else:
            notices.show_error(self.summary)

    def _replace(self) -> None:
        Task(self.order.replacing(), self.viewer, tells_plan=True)

    def _end(self, outcome: Path | Exception) -> None:
        self.outcome = outcome
        self._timer.stop()
        self._unregister()
        if self._activity is not None:
            self._activity.close()
        self.ended.emit()

    def _abandon(self) -> None:
        """Its window is closing. The thread ends by itself, with nothing more to say."""
        self.viewer = None
        if self.outcome is None:
            self.cancel()
            # As Python exits, Qt's objects go in any order.
            with contextlib.suppress(RuntimeError):
                self._end(Cancelled("the window was closed before the export had finished"))
        if self in _tasks and not self._thread.is_alive():
            _tasks.remove(self)


def _tell_plan(outline: Outline) -> None:
    """A notice shows its first line until it is unfolded."""
    warnings = outline.warnings
    takes = dict(outline.rows).get("Time")
    doing = f"{'Resuming' if outline.is_resumed else 'Exporting'} {outline.path.name}"
    lines = [f"{doing}: {takes}" if takes else doing, *warnings, *map(": ".join, outline.rows)]
    (notices.show_warning if warnings else notices.show_info)("\n".join(lines))


def tasks_in(viewer: Viewer) -> list[Task]:
    """Those under way, and those that have ended since the last one started."""
    return [each for each in _tasks if each.viewer is viewer]


def _stop_all() -> None:
    # A thread inside a write must not outlive Python.
    for each in _tasks:
        each._export.cancel()
    for each in _tasks:
        each._thread.join(_EXIT_SECONDS)


# `atexit` is too late: Python first waits for the writers, which wait for their shards' voxels.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)


# --- The writer behind File > Save Selected Layers and `layer.save`.

_Saved: TypeAlias = Sequence[tuple[Any, Mapping[str, Any], str]]


def write_tiff(path: str, saved: _Saved) -> list[str]:
    return write_layer(path, saved, TIFF_ENDING)


def write_layer(path: str, saved: _Saved, ending: str = ZARR_ENDING) -> list[str]:
    """Only napari's Save dialog gets the path back before the export has finished."""
    try:
        order = order_for(_layer_of(*saved[0]), checked_path(path, ending=ending))
        if names_tiff(order.path.name) and _fits_32_bits(saved[0][0]):
            narrowed = Pipeline(order.pipeline, [ops.Cast("int32")], engine=order.pipeline.engine)
            order = replace(order, pipeline=narrowed)
        # Saving replaces a file, and the dialog has asked first: but only about the name as given.
        if names_tiff(order.path.name) and order.path == Path(path).absolute():
            order = order.replacing(any_file=True)
        viewer = _running_viewer()
        if viewer is not None and is_in_save_dialog():
            Task(order, viewer, tells_plan=True)
        else:
            _finish(order, viewer)
    except ValueError as error:
        # napari would take it to mean that no plugin writes such files, and only warn.
        raise ExportError(describe(error)) from error
    return [str(order.path)]


def _fits_32_bits(data: Any) -> bool:
    """NumPy's usual integers, and so most labels, have 64 bits, which OME-TIFF cannot hold."""
    if not isinstance(data, np.ndarray) or data.dtype.name not in ("int64", "uint64"):
        return False
    return int(data.min()) >= -(2**31) and int(data.max()) < 2**31


def _layer_of(data: Any, state: Mapping[str, Any], layer_type: str) -> Layer:
    """A writer is not given the layer. A hidden one like it reads nothing."""
    arguments = {name: state[name] for name in (*PLACEMENT, "multiscale") if name in state}
    arguments |= {"visible": False, "cache": False}
    if layer_type == "labels":
        return Labels(data, **arguments)
    return Image(data, rgb=state.get("rgb"), contrast_limits=(0, 1), **arguments)


def _running_viewer() -> Viewer | None:
    """The window that waiting on this thread would freeze."""
    app = QCoreApplication.instance()
    thread = QThread.currentThread()
    is_running = app is not None and thread is not None and thread == app.thread()
    return napari.current_viewer() if is_running and thread and thread.loopLevel() else None


def _finish(order: Order, viewer: Viewer | None) -> None:
    if viewer is None:
        order.export(is_background=False).run()
        return
    task = Task(order, viewer, is_awaited=True)
    loop = QEventLoop()
    task.ended.connect(loop.quit)
    loop.exec()
    if task.outcome is None:
        task.cancel()
        raise ExportError("napari quit before the export had finished")
    if isinstance(task.outcome, Exception):
        raise task.outcome
