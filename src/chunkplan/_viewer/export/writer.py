"""The writer behind File > Save Selected Layers and `layer.save`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import napari
import numpy as np
from napari.layers import Image, Labels
from qtpy.QtCore import QCoreApplication, QEventLoop, QThread

from chunkplan import ops
from chunkplan._errors import ExportError, describe
from chunkplan._files import names_tiff
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.export.destination import TIFF_ENDING, ZARR_ENDING, checked_path
from chunkplan._viewer.export.order import Order, order_for
from chunkplan._viewer.export.task import Task
from chunkplan._viewer.napari_private import Layer, Viewer, is_in_save_dialog
from chunkplan._viewer.placement import PLACEMENT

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
    app, thread = QCoreApplication.instance(), QThread.currentThread()
    is_running = app is not None and thread is not None and thread == app.thread()
    return napari.current_viewer() if is_running and thread and thread.loopLevel() else None


def _finish(order: Order, viewer: Viewer | None) -> None:
    if viewer is None:
        order.export(is_background=False).run()
        return
    task, loop = Task(order, viewer, is_awaited=True), QEventLoop()
    task.ended.connect(loop.quit)
    loop.exec()
    if task.outcome is None:
        task.cancel()
        raise ExportError("napari quit before the export had finished")
    if isinstance(task.outcome, Exception):
        raise task.outcome
