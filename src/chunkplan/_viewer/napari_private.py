"""Every private part of napari that we rely on, and what is done if one has gone."""

# ruff: noqa: SLF001

from __future__ import annotations

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeAlias

import napari
import numpy as np
from napari.utils import CyclicLabelColormap
from numpy.typing import NDArray
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QComboBox, QDockWidget, QMainWindow

from chunkplan._errors import ExportError
from chunkplan._files import names_tiff

Layer: TypeAlias = Any
Viewer: TypeAlias = Any

LAYER_ATTRIBUTES = (
    "dask_optimized_slicing",
    "_slicing_state",
    "_level_materializer",
    "_update_level_and_corners",
    "_reset_data_level",
    "_reset_thumbnail_level_data",
)
_PLUGIN = "napari-chunkplan"
_ARRAY_PACKAGES = ("chunkplan", "dask", "numpy")
_MAX_COMBO_LETTERS = 22
_MIN_COMBO_PIXELS = 100
_SCROLL_BAR_PIXELS = 24
_LAYOUT_MILLISECONDS = 10


# Slicing and drawing layers


def install_hooks(
    layer: Layer,
    around_slice: Callable[[], AbstractContextManager[object]],
    on_draw: Callable[[NDArray[Any], NDArray[Any], Sequence[int]], None],
    draw_lock: AbstractContextManager[object],
) -> bool:
    """Hook a layer's slices and draws. Return False if this napari has no place for that.

    `on_draw` gets the canvas's corners in level-0 voxels, its size in pixels and the axes shown.
    `draw_lock` is held over that call and the slice that the draw may bring.
    """
    if not all(hasattr(layer, name) for name in LAYER_ATTRIBUTES):
        return False
    if not hasattr(layer._slicing_state, "dask_optimized_slicing"):
        return False
    choose_level = layer._update_level_and_corners

    def draw(corners: NDArray[Any], pixels: NDArray[Any], axes: Sequence[int]) -> None:
        with draw_lock:
            on_draw(corners, pixels, axes)
            choose_level(corners, pixels, axes)

    layer.dask_optimized_slicing = around_slice
    layer._slicing_state.dask_optimized_slicing = around_slice
    layer._update_level_and_corners = draw
    # A 2D layer would read its coarsest level once, outside the hook, and keep it for ever.
    layer._level_materializer = None
    return True


def recolour_labels(
    layer: Layer, recolour: Callable[[NDArray[Any], NDArray[Any], Any], NDArray[Any]]
) -> None:
    """Have a function change the colours of a Labels layer's slices. Their IDs stay.

    It gets the IDs, their colours' numbers and the number of the greyest colour, and returns other
    numbers; 0 is clear. If this napari has no place for that, nothing is recoloured.
    """
    if not (hasattr(layer, "_raw_to_displayed") and hasattr(layer.colormap, "_data_to_texture")):
        return
    to_displayed = layer._raw_to_displayed

    def recoloured(raw: NDArray[Any], data_slice: Any = None) -> Any:
        shown = to_displayed(raw, data_slice)
        if data_slice is not None:
            return shown
        # Other colormaps have no colour to spare.
        grey = 0
        if isinstance(colormap := layer.colormap, CyclicLabelColormap):
            label = 1 + np.ptp(colormap.colors[1:128, :3], axis=1).argmin()
            grey = colormap._data_to_texture(np.array([label], raw.dtype))[0]
        return recolour(raw, shown, grey)

    layer._raw_to_displayed = recoloured


def spare_data(layer: Layer, is_costly: Callable[[], bool]) -> None:
    """While a layer's data are costly, keep Duplicate and the contrast's buttons from reading them.

    A duplicate is then made hidden, and the contrast goes by the slice.
    """
    as_tuple = layer.as_layer_data_tuple

    def as_hidden_tuple() -> Any:
        data, state, kind = as_tuple()
        is_hidden = is_costly() and "_duplicate_layer" in _callers()
        return data, state | {"visible": False} if is_hidden else state, kind

    layer.as_layer_data_tuple = as_hidden_tuple
    if (data_range := getattr(layer, "_calc_data_range", None)) is not None:
        layer._calc_data_range = lambda mode="data": data_range("slice" if is_costly() else mode)


def is_read_by_napari() -> bool:
    """Return whether the array that this thread reads was asked for by napari's own layers."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next((each for each in modules if each.partition(".")[0] not in _ARRAY_PACKAGES), "")
    return caller.startswith(("napari.layers.", "napari.components."))


def is_converting() -> bool:
    """Return whether napari is replacing a layer with one of another type."""
    return "_convert_to_image" in _callers() or "_convert_to_labels" in _callers()


def _callers() -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}


def as_pyramid(levels: Sequence[Any]) -> Sequence[Any]:
    """Wrap a layer's levels, since Labels takes a plain list of one for a single-scale image."""
    try:
        from napari.layers._multiscale_data import MultiScaleData
    except ImportError:
        return list(levels)
    pyramid: Sequence[Any] = MultiScaleData(levels)
    return pyramid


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
    """Keep a new scale or translation from slicing the layer again, which takes milliseconds."""
    block: Callable[[], AbstractContextManager[object]]
    block = getattr(layer, "_block_refresh", nullcontext)
    return block()


@contextmanager
def without_point_events(layer: Layer) -> Iterator[None]:
    """Keep new colours or points from being drawn before the next refresh."""
    with ExitStack() as quiet:
        for owner in (layer, getattr(layer, "_border", None), getattr(layer, "_face", None)):
            if owner is not None:
                quiet.enter_context(owner.events.blocker_all())
        yield


def repaint(viewer: Viewer, layer: Layer) -> None:
    """Show a 2D image that was changed in place. A refresh would slice it all again."""
    with suppress(AttributeError, KeyError):
        shown = layer._data_view
        node = viewer.window._qt_viewer.canvas.layer_to_visual[layer].node
        if layer.loaded and viewer.dims.ndisplay == 2 and np.may_share_memory(shown, layer.data):
            node.set_data(shown)
            node.update()
            return
    layer.refresh(extent=False, thumbnail=False)


def shows_nothing(layer: Layer) -> bool:
    """Return whether the latest slice is outside the layer. An async one then skips the hook."""
    return bool(layer.loaded and getattr(getattr(layer, "_slice", None), "empty", False))


def history_position(layer: Layer) -> tuple[int, ...]:
    """Return a value that changes on undo and redo, which a Labels layer does not announce."""
    return tuple(len(getattr(layer, name, ())) for name in ("_undo_history", "_redo_history"))


class IgnoresSliders:
    """A mixin for a layer that looks the same wherever the sliders are."""

    _sliced_for: object = None

    def _slice_dims(self, dims: Any, force: bool = False) -> None:
        arrangement = (dims.order, dims.ndisplay)
        if force or arrangement != self._sliced_for:
            self._sliced_for = arrangement
            super()._slice_dims(dims, force)  # type: ignore[misc]


class HasNoThumbnail:
    """A mixin for a layer that changes several times a second."""

    def _update_thumbnail(self) -> None:
        pass


class SurvivesFewerPoints:
    """A mixin for Points, whose latest async slice may have been made of more points."""

    data: NDArray[Any]

    @property
    def _view_indices(self) -> NDArray[Any]:
        indices: NDArray[Any] = super()._view_indices  # type: ignore[misc]
        return indices[indices < len(self.data)] if len(indices) else indices

    @property
    def _view_size(self) -> NDArray[Any]:
        sizes: NDArray[Any] = super()._view_size  # type: ignore[misc]
        return sizes[: len(self._view_indices)]


class PermutesVertices:
    """A mixin for a Surface, whose vertices napari leaves in stored order if no axis is hidden."""

    vertices: NDArray[Any]
    _slice_input: Any

    @property
    def _view_vertices(self) -> NDArray[Any]:
        sliced: NDArray[Any] = super()._view_vertices  # type: ignore[misc]
        return sliced[:, list(self._slice_input.displayed)] if sliced is self.vertices else sliced


# Viewers and their windows


def unwrapped(viewer: Viewer) -> Viewer:
    """Return the viewer behind the proxy that a plugin's widget is given."""
    return getattr(viewer, "__wrapped__", viewer)


def all_viewers() -> list[Viewer]:
    """Return every viewer, since a reader is not told which one it reads for."""
    # The set keeps those whose windows the user has closed.
    if (current := napari.current_viewer()) is None:
        return []
    return list(getattr(napari.Viewer, "_instances", [current]))


def qt_window(viewer: Viewer) -> Any:
    return getattr(getattr(viewer, "window", None), "_qt_window", None)


def canvas_widget(viewer: Viewer) -> Any:
    """Return the canvas's Qt widget, or None once the window has gone."""
    with suppress(AttributeError, RuntimeError):
        return viewer.window._qt_viewer.canvas.native
    return None


def make_canvas_current(viewer: Viewer) -> None:
    """Make the canvas's GL context current. Call it before a layer is removed.

    napari then frees GL buffers in whichever context is current. If that is Qt's own, and two
    layers go one after the other, the next draw can crash.
    """
    with suppress(AttributeError, RuntimeError):
        viewer.window._qt_viewer.canvas._scene_canvas.set_current()


def register_task(viewer: Viewer, doing: str, on_close: Callable[[], None]) -> Callable[[], None]:
    """Have napari name a task before it closes the window, and call the method `on_close` if so.

    Return the function that says that the task has ended.
    """
    with suppress(ImportError, AttributeError):
        from napari.utils.task_status import Status

        tasks = viewer.window._task_status_manager
        key = tasks.register_task_status("Chunkplan", Status.BUSY, doing, weakly(on_close))
        return functools.partial(tasks.update_task_status, key, Status.COMPLETED)
    return lambda: None


def weakly(method: Callable[..., None], *arguments: object) -> Callable[..., None]:
    """Return a callback that does not keep a method's object alive. napari keeps them for ever."""
    reference = weakref.WeakMethod(method)

    def call(*_: object) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return call


def layer_controls(viewer: Viewer, layer: Layer) -> Any:
    with suppress(AttributeError, KeyError, RuntimeError):
        return viewer.window._qt_viewer.controls.widgets[layer]
    return None


def slim_controls(viewer: Viewer, layer: Layer) -> None:
    """Keep a layer's controls narrow, though the levels of a huge volume have long names."""
    controls = layer_controls(viewer, layer)
    for combo in () if controls is None else controls.findChildren(QComboBox):
        if all(len(combo.itemText(at)) <= _MAX_COMBO_LETTERS for at in range(combo.count())):
            continue
        dock = combo.parentWidget()
        while dock is not None and not isinstance(dock, QDockWidget):
            dock = dock.parentWidget()
        # If the dock is any wider than it must be, that was the user's choice.
        if dock is not None and dock.width() <= dock.minimumSizeHint().width():
            QTimer.singleShot(_LAYOUT_MILLISECONDS, functools.partial(_narrow, weakref.ref(dock)))
        combo.view().setMinimumWidth(combo.view().sizeHintForColumn(0) + _SCROLL_BAR_PIXELS)
        combo.setMinimumWidth(_MIN_COMBO_PIXELS)


def _narrow(reference: weakref.ref[QDockWidget]) -> None:
    # The reference is weak, since Qt crashes if a window's last one goes at the wrong moment.
    with suppress(RuntimeError):
        if (dock := reference()) and isinstance(window := dock.parentWidget(), QMainWindow):
            window.resizeDocks([dock], [1], Qt.Orientation.Horizontal)


# Saving and converting layers


def is_in_save_dialog() -> bool:
    """Return whether File > Save has called a writer itself. Save to Folder moves the files."""
    callers = _callers()
    return "_save_layers_dialog" in callers and "write_layer_data_with_plugins" not in callers


@functools.cache
def install_guards() -> None:
    """Keep napari from handing on a coarse level of our layers as the image. Others stay as is."""
    with suppress(ImportError):
        from napari.layers._multiscale_data import MultiScaleData

        # A subclass would not last: napari wraps the levels anew in Labels, and at each edit.
        MultiScaleData.__array__ = _pyramid_as_array
    with suppress(ImportError, AttributeError):
        from napari.plugins import _npe2

        write = _npe2.write_layers
        plugins = _npe2.pm.instance

        @functools.wraps(write)
        def checked(path: Any, layers: Any, plugin_name: Any = None, writer: Any = None) -> Any:
            kinds = [layer._type_string for layer in layers]
            chosen = writer or plugins().get_writer(os.fspath(path), kinds, plugin_name)[0]
            if chosen is not None:
                every = list(plugins().iter_compatible_writers(kinds))
                writer = _our_writer(layers, os.fspath(path), chosen, every) or writer
            return write(path, layers, plugin_name, writer)

        _npe2.write_layers = checked


def _pyramid_as_array(levels: Any, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    return np.asarray(levels[0 if _is_ours(levels) else -1], dtype, copy=copy or None)


def _is_ours(levels: Sequence[Any]) -> bool:
    # This also holds if napari has derived the levels from ours, as by a projection.
    graph = getattr(levels[-1], "dask", None)
    return any(str(name).startswith("chunkplan-") for name in getattr(graph, "layers", ()))


def _our_writer(layers: Sequence[Layer], path: str, chosen: Any, writers: Sequence[Any]) -> Any:
    """Return our TIFF writer in place of another's, None if the chosen one will do, or raise.

    Given one of our layers, other writers save the coarsest level, or empty the file.
    """
    ours = [each for each in layers if getattr(each, "multiscale", False) and _is_ours(each.data)]
    if not ours or chosen.plugin_name == _PLUGIN:
        return None
    endings = chosen.filename_extensions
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
