"""Every private part of napari that we rely on. Each has a test."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QComboBox, QDockWidget, QMainWindow

from chunkplan._errors import ExportError
from chunkplan._files import names_tiff

# --- Every private part of napari that we rely on. Each has a test.

Layer: TypeAlias = Any
Viewer: TypeAlias = Any
DrawHook: TypeAlias = Callable[[NDArray[Any], NDArray[Any], Sequence[int]], None]
"""Takes the corners of the canvas in level-0 voxels, its size in pixels and the axes shown."""

LAYER_ATTRIBUTES = (
    "dask_optimized_slicing",
    "_slicing_state",
    "_level_materializer",
    "_update_level_and_corners",
    "_reset_data_level",
    "_reset_thumbnail_level_data",
)


def unwrapped(viewer: Viewer) -> Viewer:
    """The viewer behind the proxy that a plugin's widget is given."""
    return getattr(viewer, "__wrapped__", viewer)


def all_viewers() -> list[Viewer]:
    """A reader is not told which viewer it reads for."""
    import napari

    # The set keeps those whose windows the user has closed.
    if (current := napari.current_viewer()) is None:
        return []
    return list(getattr(napari.Viewer, "_instances", [current]))


def make_canvas_current(viewer: Viewer) -> None:
    """Call before a layer is removed.

    napari then frees GL buffers in whichever context is current. If that is Qt's own, and two
    layers go one after the other, the next draw can crash.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        viewer.window._qt_viewer.canvas._scene_canvas.set_current()


def as_pyramid(levels: Sequence[Any]) -> Any:
    """Labels takes a plain list of one level for a single-scale image."""
    try:
        from napari.layers._multiscale_data import MultiScaleData
    except ImportError:
        return list(levels)
    return MultiScaleData(levels)


def hook_pyramid_arrays(level_of: Callable[[Sequence[Any]], int]) -> None:
    """`level_of` a pyramid is what it becomes as an array. napari would take the coarsest.

    A subclass would not last: napari wraps the levels anew in a Labels layer, and at each edit.
    """
    with contextlib.suppress(ImportError):
        from napari.layers._multiscale_data import MultiScaleData

        def as_array(levels: Any, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
            return np.asarray(levels[level_of(levels)], dtype, copy=copy or None)

        MultiScaleData.__array__ = as_array


def hook_saving(choose: Callable[[Sequence[Layer], str, Any, list[Any]], Any]) -> None:
    """`choose` gets the layers, the path, napari's writer and all that take those layers, before
    any file is opened. It gives another writer, or None."""
    with contextlib.suppress(ImportError, AttributeError):
        from napari.plugins import _npe2

        write = _npe2.write_layers
        plugins = _npe2.pm.instance

        @functools.wraps(write)
        def checked(path: Any, layers: Any, plugin_name: Any = None, writer: Any = None) -> Any:
            kinds = [layer._type_string for layer in layers]
            chosen = writer or plugins().get_writer(os.fspath(path), kinds, plugin_name)[0]
            if chosen is not None:
                every = list(plugins().iter_compatible_writers(kinds))
                writer = choose(layers, os.fspath(path), chosen, every) or writer
            return write(path, layers, plugin_name, writer)

        _npe2.write_layers = checked


def install_hooks(
    layer: Layer,
    around_slice: Callable[[], AbstractContextManager[object]],
    around_draw: Callable[[], AbstractContextManager[object]],
    on_draw: DrawHook,
) -> bool:
    """Hook a layer's display slices and draws. False if this napari has no place for that."""
    if not all(hasattr(layer, name) for name in LAYER_ATTRIBUTES):
        return False
    if not hasattr(layer._slicing_state, "dask_optimized_slicing"):
        return False
    choose_level = layer._update_level_and_corners

    def draw(corners: NDArray[Any], pixels: NDArray[Any], axes: Sequence[int]) -> None:
        with around_draw():
            on_draw(corners, pixels, axes)
            choose_level(corners, pixels, axes)

    layer.dask_optimized_slicing = layer._slicing_state.dask_optimized_slicing = around_slice
    layer._update_level_and_corners = draw
    # A 2D layer would read its coarsest level once, outside the hook, and keep it for ever.
    layer._level_materializer = None
    return True


def swap_data(layer: Layer, data: Any) -> None:
    """Give a layer levels of the same shapes, keeping its level and its level lock."""
    resets = ("_reset_data_level", "_reset_thumbnail_level_data")
    is_hooked = "_update_level_and_corners" in vars(layer)
    layer.__dict__.update(dict.fromkeys(resets if is_hooked else (), lambda: None))
    try:
        layer.data = data
    finally:
        for name in resets:
            layer.__dict__.pop(name, None)


def without_refresh(layer: Layer) -> AbstractContextManager[object]:
    """Setting a scale or a translation slices the layer again, which takes milliseconds."""
    block: Callable[[], AbstractContextManager[object]]
    block = getattr(layer, "_block_refresh", contextlib.nullcontext)
    return block()


class IgnoresSliders:
    """Mixed into a layer that looks the same wherever the sliders are."""

    _sliced_for: object = None

    def _slice_dims(self, dims: Any, force: bool = False) -> None:
        arrangement = (dims.order, dims.ndisplay)
        if force or arrangement != self._sliced_for:
            self._sliced_for = arrangement
            super()._slice_dims(dims, force)  # type: ignore[misc]


class HasNoThumbnail:
    """Mixed into a layer that changes several times a second."""

    def _update_thumbnail(self) -> None:
        pass


def repaint(viewer: Viewer, layer: Layer) -> None:
    """Show a 2D image that was changed in place. A refresh would slice it all again."""
    with contextlib.suppress(AttributeError, KeyError):
        shown = layer._data_view
        node = viewer.window._qt_viewer.canvas.layer_to_visual[layer].node
        if layer.loaded and viewer.dims.ndisplay == 2 and np.may_share_memory(shown, layer.data):
            node.set_data(shown)
            node.update()
            return
    layer.refresh(extent=False, thumbnail=False)


class PermutesVertices:
    """Mixed into a Surface. With no axis hidden, napari forgets to put them in displayed order."""

    vertices: NDArray[Any]
    _slice_input: Any

    @property
    def _view_vertices(self) -> NDArray[Any]:
        sliced: NDArray[Any] = super()._view_vertices  # type: ignore[misc]
        return sliced[:, list(self._slice_input.displayed)] if sliced is self.vertices else sliced


def shows_nothing(layer: Layer) -> bool:
    """Whether the latest slice is outside the layer. An async one then skips the hook."""
    return bool(layer.loaded and getattr(getattr(layer, "_slice", None), "empty", False))


def history_position(layer: Layer) -> tuple[int, ...]:
    """Changes on undo and redo, which a Labels layer does not announce."""
    return tuple(len(getattr(layer, name, ())) for name in ("_undo_history", "_redo_history"))


def qt_window(viewer: Viewer) -> Any:
    return getattr(getattr(viewer, "window", None), "_qt_window", None)


def register_task(viewer: Viewer, doing: str, on_close: Callable[[], None]) -> Callable[[], None]:
    """napari names it when it asks whether to close the window. Returns what says it has ended.

    `on_close` is a method. napari keeps its tasks, which must not keep its object.
    """
    method = weakref.WeakMethod(on_close)

    def closing() -> None:
        if (alive := method()) is not None:
            alive()

    with contextlib.suppress(ImportError, AttributeError):
        from napari.utils.task_status import Status

        tasks = viewer.window._task_status_manager
        key = tasks.register_task_status("Chunkplan", Status.BUSY, doing, closing)
        return functools.partial(tasks.update_task_status, key, Status.COMPLETED)
    return lambda: None


def is_in_save_dialog() -> bool:
    """Whether File > Save has called a writer itself. Save to Folder moves what is written."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return "_save_layers_dialog" in callers and "write_layer_data_with_plugins" not in callers


def canvas_widget(viewer: Viewer) -> Any:
    """None once the window has gone."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return viewer.window._qt_viewer.canvas.native
    return None


def layer_controls(viewer: Viewer, layer: Layer) -> Any:
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):
        return viewer.window._qt_viewer.controls.widgets[layer]
    return None


# --- Keep napari from handing on a coarse level of our layers as if it were the image.

_PLUGIN = "napari-chunkplan"


@functools.cache
def install_guards() -> None:
    """Other layers stay as napari has them."""
    hook_pyramid_arrays(lambda levels: 0 if _is_ours(levels) else -1)
    hook_saving(_writer_for)


def _is_ours(levels: Sequence[Any]) -> bool:
    """Also if napari has derived them from ours, as by a projection."""
    graph = getattr(levels[-1], "dask", None)
    return any(str(name).startswith("chunkplan-") for name in getattr(graph, "layers", ()))


def _writer_for(layers: Sequence[Layer], path: str, writer: Any, writers: Sequence[Any]) -> Any:
    """Ours, in place of another's for TIFF. Others write the coarsest level, or empty the file."""
    ours = [each for each in layers if getattr(each, "multiscale", False) and _is_ours(each.data)]
    if not ours or writer.plugin_name == _PLUGIN:
        return None
    endings = writer.filename_extensions
    # A name with no ending gets the writer's first.
    name = path if Path(path).suffix else next(iter(endings), "")
    if len(layers) == 1 and names_tiff(name) and any(map(names_tiff, endings)):
        for each in writers:
            if each.command == f"{_PLUGIN}.tiff_writer":
                return each
    raise ExportError(
        f"Nothing was saved: {ours[0].name!r} is read on demand, and only OME-TIFF and OME-Zarr "
        "are written from it at full resolution. Save it alone, as a .tif or a .zarr of the file "
        f"type Chunkplan OME-TIFF or Chunkplan OME-Zarr (plugin={_PLUGIN!r})."
    )


# --- Keep napari's controls for our layers from taking the image's room.

_MAX_LETTERS = 22
_MIN_PIXELS = 100
_SCROLL_BAR_PIXELS = 24
_LAYOUT_MILLISECONDS = 10


def slim_controls(viewer: Viewer, layer: Layer) -> None:
    """A list is as wide as its longest entry, and the levels of a huge volume have long names."""
    controls = layer_controls(viewer, layer)
    for combo in () if controls is None else controls.findChildren(QComboBox):
        if any(len(combo.itemText(at)) > _MAX_LETTERS for at in range(combo.count())):
            _slim(combo)


def _slim(combo: QComboBox) -> None:
    dock = combo.parentWidget()
    while dock is not None and not isinstance(dock, QDockWidget):
        dock = dock.parentWidget()
    # Any wider, and that was the user's choice.
    was_pushed = dock is not None and dock.width() <= dock.minimumSizeHint().width()
    if (popup := combo.view()) is not None:
        popup.setMinimumWidth(popup.sizeHintForColumn(0) + _SCROLL_BAR_PIXELS)
    combo.setMinimumWidth(_MIN_PIXELS)
    if isinstance(dock, QDockWidget) and was_pushed:
        QTimer.singleShot(_LAYOUT_MILLISECONDS, functools.partial(_narrow, weakref.ref(dock)))


def _narrow(reference: weakref.ref[QDockWidget]) -> None:
    """The reference is weak, since Qt crashes if a window's last one goes at the wrong moment."""
    with contextlib.suppress(RuntimeError):
        if (dock := reference()) and isinstance(window := dock.parentWidget(), QMainWindow):
            window.resizeDocks([dock], [1], Qt.Orientation.Horizontal)
