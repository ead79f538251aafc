"""The napari layers of one view, which show a pipeline without ever waiting for it.

A `LiveLayer` joins one layer to its `Screen`. `LiveLayers` holds those of a view, one for each
channel, and a `CloseUp` adds layers that show a box of them in 3D.
"""

from __future__ import annotations

import itertools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Image
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.objects.provisional import is_unknown
from chunkplan._grid import Box
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.display import is_rgb
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers, napari_private
from chunkplan._viewer.frame import MAX_TEXTURE_SIDE_3D, max_volume_bytes
from chunkplan._viewer.layers import PLACEMENT, AutoContrast, Crop, Placement, placement_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layers import is_picture, remove
from chunkplan._viewer.screen import Screen
from chunkplan._viewer.snapshot import Region
from chunkplan._wording import shape_text, size_text

# Labels gives this one another colour than the 1 of a mask.
_FAILED_LABEL = 127
# An unknown object is grey, with a line of its own colour and a gap in every so many pixels.
_HATCH_PERIOD = 8
_HATCH_WIDTH = 3
_REFRESH_SECONDS = 0.07
# A zoom of exactly 1 must not lie on the edge between two steps of `voxels_per_pixel`.
_SLACK_OCTAVES = 0.2
# A close-up's diagonal takes this share of the canvas, so that it stays in view when it is turned.
_CLOSE_UP_SHARE = 0.9


class LiveLayer:
    """A napari layer whose slices come from a `Screen`, and which is refreshed as that fills in."""

    def __init__(self, viewer: Viewer, layer: Layer, screen: Screen, part: Crop | None) -> None:
        self.layer = layer
        self.screen = screen
        self.part = part
        """What a close-up's layer shows."""
        picks = layers.windows_of(layer)[0].picks
        self.channel = next((pick for pick in picks if isinstance(pick, int)), None)
        self.pipeline_axes = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)]
        """The pipeline's axis for each of the layer's."""
        self.voxels_per_pixel: dict[int, float] = {}
        self.has_moved = False
        """Whether the camera has moved, and napari has not yet drawn to say where."""
        self._dims = viewer.dims
        self._contrast = AutoContrast(layer) if isinstance(layer, Image) else None
        if not napari_private.install_hooks(layer, self._around_slice, self._on_draw, screen.lock):
            warnings.warn(
                "This version of napari slices layers in a way that chunkplan does not know. "
                "Results stay exact, but the window will wait for them.",
                RuntimeWarning,
                stacklevel=1,
            )
        napari_private.spare_data(layer, self._awaits_census)
        if self._contrast is None:
            napari_private.recolour_labels(layer, self._hatched)
            _add_to_status(layer, self._status_note)
        layer.events.visible.connect(self._on_visible)
        layer.events.set_data.connect(self._on_sliced)
        self._choose_stripes()

    @property
    def axes(self) -> tuple[int, ...]:
        """The pipeline's axes that are displayed."""
        # napari lines layers up with the viewer by their last axes.
        extra = self._dims.ndim - self.layer.ndim
        order = [axis - extra for axis in self._dims.order if axis >= extra]
        return tuple(self.pipeline_axes[axis] for axis in sorted(order[-self._dims.ndisplay :]))

    @property
    def is_coarse(self) -> bool:
        return (viewport := self.screen.viewport) is not None and viewport.frame.level > 0

    @property
    def is_up_to_date(self) -> bool:
        """Whether the canvas shows all that has been painted."""
        return bool(not self.has_moved and self.layer.loaded and not self.screen.has_news)

    @property
    def is_done(self) -> bool:
        return not self.layer.visible or (self.screen.is_complete and self.is_up_to_date)

    def catch_up(self, pipeline: Pipeline, *, is_calm: bool) -> None:
        """Have napari slice again, if new chunks have been painted.

        That waits until `is_calm`, which says that nothing was redrawn within the last frame.
        """
        screen = self.screen
        if (viewport := screen.viewport) is None or not self.layer.visible:
            return
        is_complete = screen.is_complete
        # With async slicing, the frame may still be that of the pipeline before an edit.
        if self._contrast is not None and viewport.frame.pipeline is pipeline:
            self._contrast.update(viewport.frame, is_complete)
            self._choose_stripes()
        # While the user drags, napari's own slices show the progress.
        is_due = is_complete or time.monotonic() - screen.sliced_at >= _REFRESH_SECONDS
        if screen.has_news and is_due and is_calm:
            self.layer.refresh(extent=False, thumbnail=is_complete)

    def swap(self, pipeline: Pipeline, *, resets_contrast: bool) -> None:
        """Show another pipeline that fits the same layer, over the old picture."""
        napari_private.swap_data(self.layer, layers.layer_data(pipeline, self.channel, self.part))
        if resets_contrast and self._contrast is not None and self._contrast.is_in_charge:
            self._contrast = AutoContrast(self.layer)

    def appearance(self) -> dict[str, Any]:
        """Return what the user may have chosen, to give to a later layer of the same type."""
        names = ["colormap", "opacity", "blending"]
        if self._contrast is not None:
            names += ["gamma", "projection_mode", "rendering"]
            if not self._contrast.is_in_charge:
                names.append("contrast_limits")
        return {name: getattr(self.layer, name) for name in names}

    def placement_of_part(self, pipeline: Pipeline, part: Crop) -> Placement:
        """Return the placement of a layer that shows `part` of this one."""
        axes = self.pipeline_axes[: self.layer.ndim]
        step = np.divide(pipeline.info().shape, pipeline.info(part.level).shape)[axes]
        origin = np.take(part.box.start, axes) * step + (step - 1) / 2
        return layers.resampled(placement_of(self.layer), origin, step)

    def close(self) -> None:
        self.layer.events.visible.disconnect(self._on_visible)
        self.layer.events.set_data.disconnect(self._on_sliced)
        self.screen.close()

    def _around_slice(self) -> AbstractContextManager[None]:
        return self.screen.slicing(self.axes)

    def _on_draw(self, corners: NDArray[Any], pixels: NDArray[Any], axes: Sequence[int]) -> None:
        visible: dict[int, tuple[int, int]] = {}
        scales: dict[int, float] = {}
        is_whole = self.part is not None or self.layer.locked_data_level is not None
        if len(axes) == 2 and self._dims.ndisplay == 2 and not is_whole:
            for axis, first, last, length in zip(axes, *corners, pixels, strict=True):
                visible[self.pipeline_axes[axis]] = (int(first), int(last))
                # Coarse steps, so that a pan or a small zoom does not move the overlay's raster.
                octaves = math.log2(max(last - first, 1) / max(length, 1))
                scales[self.pipeline_axes[axis]] = 2 ** math.ceil(octaves - _SLACK_OCTAVES)
        is_news = self.has_moved or scales != self.voxels_per_pixel
        self.has_moved = False
        self.voxels_per_pixel = scales
        self.screen.look_at(visible)
        if is_news:
            self.screen.notify()

    def _awaits_census(self) -> bool:
        return any(each.pipeline.awaits_census for each in layers.windows_of(self.layer)[:1])

    def _hatched(self, ids: NDArray[Any], colours: NDArray[Any], grey: Any) -> NDArray[Any]:
        if not self.screen.shows_marks or not (is_marked := is_unknown(ids)).any():
            return colours
        # Contours, and a label that is shown alone, leave pixels clear.
        is_marked &= colours != 0
        phases = (np.arange(sum(ids.shape)) % _HATCH_PERIOD).astype(np.uint8)
        phases = as_strided(phases, ids.shape, (1,) * ids.ndim)
        hatched = colours.copy()
        np.copyto(hatched, grey, "unsafe", is_marked & (phases > _HATCH_WIDTH))
        # The gap shows on an object that is grey itself. It spares edges, so that no speck goes.
        is_gap = is_marked[..., 1:] & is_marked[..., :-1] & (phases[..., 1:] == _HATCH_WIDTH)
        hatched[..., 1:][is_gap] = 0
        return hatched

    def _status_note(self) -> str:
        viewport = self.screen.viewport
        return " (provisional)" if viewport and viewport.frame.stage.is_provisional else ""

    def _on_sliced(self) -> None:
        if self.screen.viewport is not None and napari_private.shows_nothing(self.layer):
            self.screen.clear()

    def _on_visible(self) -> None:
        self.screen.pause(not self.layer.visible)
        self.screen.notify()

    def _choose_stripes(self) -> None:
        low, high = getattr(self.layer, "contrast_limits", (0, _FAILED_LABEL))
        self.screen.stripes = (low, high)


class LiveLayers:
    """The live layers of one view."""

    def __init__(
        self,
        viewer: Viewer,
        splits: bool,
        new_screen: Callable[[], Screen],
        on_moved: Callable[[], None],
        on_renamed: Callable[[], None],
    ) -> None:
        self.splits = splits
        """Whether channels get a layer each."""
        self.whole: list[LiveLayer] = []
        """The layers of the whole volume. The last one stays here once it is removed, closed."""
        self.close_ups: list[LiveLayer] = []
        self._viewer = viewer
        self._new_screen = new_screen
        self._on_moved = on_moved
        self._on_renamed = on_renamed
        self._appearances: dict[tuple[type, int | None], dict[str, Any]] = defaultdict(dict)

    @property
    def all(self) -> list[LiveLayer]:
        return [*self.whole, *self.close_ups]

    @property
    def shown(self) -> list[LiveLayer]:
        """The layers that the plan is of. There is at least one."""
        close_ups = [each for each in self.close_ups if each.layer.visible]
        return close_ups or [each for each in self.whole if each.layer.visible] or self.whole[:1]

    @property
    def anchor(self) -> LiveLayer:
        """The layer whose place the overlay and the pointer go by."""
        return self.whole_of(self.shown[0].channel)

    def whole_of(self, channel: int | None) -> LiveLayer:
        """Return the layer of a channel's whole volume, or the first if it has been removed."""
        return next((each for each in self.whole if each.channel == channel), self.whole[0])

    def live_of(self, layer: Layer) -> LiveLayer:
        return next(each for each in self.all if each.layer is layer)

    def title(self, pipeline: Pipeline) -> str:
        """Return the name of all the channels together."""
        first = self.whole[0]
        return str(first.layer.name if first.channel is None else layers.default_name(pipeline))

    def adopt(self, new: Sequence[Layer], position: int) -> None:
        """Make these the view's layers. Those not in the viewer yet go in at `position`."""
        self.whole = []
        for number, layer in enumerate(new):
            self._add(layer, position + number)
            for name in PLACEMENT:
                getattr(layer.events, name).connect(self._on_moved)
            layer.events.name.connect(self._on_renamed)

    def let_go(self, layer: Layer) -> bool:
        """Close a layer that has been removed, unless it is the last. Return False if it is."""
        gone = self.live_of(layer)
        if self.whole == [gone]:
            return False
        (self.close_ups if gone in self.close_ups else self.whole).remove(gone)
        gone.close()
        return True

    def replace(self, old: Pipeline, new: Pipeline) -> None:
        """Make new layers, like the old ones, for a pipeline that does not fit those."""
        self.drop_close_ups()
        viewer = self._viewer
        before = self.whole
        first = before[0].layer
        is_in_place = layers.is_in_same_place(old.info(), new.info())
        placement = {}
        if is_in_place or new.root is old.root:
            infos = (layers.layer_info(each.info(), self.splits) for each in (old, new))
            placement = layers.regridded(placement_of(first), *infos)
        channels = layers.layer_channels(new.info(), self.splits)
        title = self.title(new)
        is_alike = channels == layers.layer_channels(old.info(), self.splits)
        forerunners = {each.channel: each.layer for each in before} if is_alike else {}
        made = [layers.new_layer(new, channel, placement) for channel in forerunners or channels]
        for each in before:
            layers.take_units(each.layer, made[0].units)
            self._appearances[type(each.layer), each.channel] = each.appearance()
        # The new layers come before the old go, or an empty viewer would reset its camera.
        self.adopt(made, viewer.layers.index(first))
        for each in before:
            viewer.layers.remove(each.layer)
            each.close()
        for each in self.whole:
            kept: dict[str, Any] = {"name": layers.layer_name(new, each.channel, title)}
            kept |= self._appearances[type(each.layer), each.channel]
            if (was := forerunners.get(each.channel)) is not None:
                kept["name"] = was.name
                if is_in_place and was.locked_data_level is not None:
                    kept["locked_data_level"] = was.locked_data_level
            kept["visible"] = any(b.layer.visible for b in before) if was is None else was.visible
            _set_all(each.layer, kept)
        viewer.layers.selection.active = made[0]

    def place(self, placement: Placement) -> None:
        for each in self.whole:
            _set_all(each.layer, placement)

    def confirm(self, lineage: str, level: int) -> None:
        for each in self.all:
            each.screen.confirm(lineage, level)

    def add_close_up(self, whole: LiveLayer, pipeline: Pipeline, level: int, box: Box) -> None:
        """Add a hidden layer, above `whole`, that shows a box of one of its levels."""
        part = Crop(level, box)
        changes = whole.appearance() | whole.placement_of_part(pipeline, part)
        changes["name"] = f"close-up of {whole.layer.name}"
        layer = layers.new_layer(pipeline, whole.channel, changes, part)
        self._add(layer, self._viewer.layers.index(whole.layer) + 1, part)

    def move_close_ups(self, pipeline: Pipeline) -> None:
        wholes = {each.channel: each for each in self.whole}
        for each in self.close_ups:
            if each.part is not None and (whole := wholes.get(each.channel)) is not None:
                _set_all(each.layer, whole.placement_of_part(pipeline, each.part))

    def drop_close_ups(self) -> None:
        close_ups = self.close_ups
        self.close_ups = []
        for each in close_ups:
            remove(self._viewer, each.layer)
            each.close()

    def _add(self, layer: Layer, position: int, part: Crop | None = None) -> None:
        group = self.whole if part is None else self.close_ups
        group.append(LiveLayer(self._viewer, layer, self._new_screen(), part))
        if layer not in self._viewer.layers:
            # Inserting mid-list makes Qt warn, if the layer changes the viewer's extent.
            self._viewer.layers.append(layer)
            self._viewer.layers.move(len(self._viewer.layers) - 1, position)
        napari_private.slim_controls(self._viewer, layer)


class _SavedState(NamedTuple):
    """What the viewer goes back to after a close-up."""

    other_layers: list[Layer]
    channels: set[int | None]
    dims: dict[str, Any]
    camera: dict[str, Any]


class CloseUp:
    """Shows a region in 3D at its own level, in place of the whole volume at its coarsest."""

    def __init__(self, viewer: Viewer, live_layers: LiveLayers) -> None:
        self._viewer = viewer
        self._live_layers = live_layers
        self._saved: _SavedState | None = None

    @property
    def is_on(self) -> bool:
        return self._saved is not None

    @property
    def is_abandoned(self) -> bool:
        """Whether the user has removed its layers, or gone back to 2D."""
        return self.is_on and not (self._live_layers.close_ups and self._viewer.dims.ndisplay == 3)

    def show(self, pipeline: Pipeline, region: Region, *, moves_camera: bool = True) -> None:
        """Show the visible channels of a region. Nothing changes if it raises."""
        live_layers = self._live_layers
        box = region.at_level(pipeline)
        info = pipeline.info()
        visible = {each.channel for each in live_layers.whole if each.layer.visible}
        visible = visible if self._saved is None else self._saved.channels
        in_box = [each for each in live_layers.whole if _has_channel(box, info.axes, each.channel)]
        wanted = [each for each in in_box or live_layers.whole if each.channel in visible]
        wanted = wanted or in_box or live_layers.whole
        if is_rgb(info):
            box = Box((*box.start[:-1], 0), (*box.stop[:-1], info.shape[-1]))
        _check_close_up(pipeline, box, info.shape[-1] if is_rgb(info) else len(wanted))
        live_layers.drop_close_ups()
        self._saved = self._saved or self._hide_images(visible)
        for each in wanted:
            live_layers.add_close_up(each, pipeline, region.level, box)
        if moves_camera:
            self._move_camera(pipeline)
        for each in live_layers.close_ups:
            each.layer.visible = True

    def follow(self, pipeline: Pipeline, region: Region | None) -> None:
        """Bring back the layers that a new pipeline has taken away. It has ended if it raises."""
        if self.is_on and not self._live_layers.close_ups:
            try:
                if region is not None:
                    self.show(pipeline, region, moves_camera=False)
            finally:
                if not self._live_layers.close_ups:
                    self.end()

    def end(self) -> None:
        """Go back to the 2D view from before."""
        if (saved := self._saved) is None:
            return
        viewer = self._viewer
        whole = self._live_layers.whole
        self._saved = None
        self._live_layers.drop_close_ups()
        viewer.dims.ndisplay = 2
        if len(saved.dims["point"]) == viewer.dims.ndim:
            _set_all(viewer.dims, saved.dims)
            _set_all(viewer.scene.camera, saved.camera)
        own = [each for each in whole if each.channel in saved.channels] or whole
        for layer in [*saved.other_layers, *(each.layer for each in own)]:
            if layer in viewer.layers:
                layer.visible = True
        if not viewer.layers.selection and whole[0].layer in viewer.layers:
            viewer.layers.selection.active = whole[0].layer

    def forget(self) -> None:
        """End without touching the viewer, whose window has gone."""
        self._saved = None

    def _hide_images(self, channels: set[int | None]) -> _SavedState:
        # In 3D napari would read all of every image, on the GUI thread if it is not ours.
        dims = self._viewer.dims
        camera = self._viewer.scene.camera
        own = [each.layer for each in self._live_layers.whole]
        images = [layer for layer in self._viewer.layers if layer.visible and is_picture(layer)]
        for layer in images:
            layer.visible = False
        return _SavedState(
            [layer for layer in images if layer not in own],
            channels,
            {"order": dims.order, "point": dims.point},
            {"center": camera.center, "zoom": camera.zoom} if dims.ndisplay == 2 else {},
        )

    def _move_camera(self, pipeline: Pipeline) -> None:
        viewer = self._viewer
        live = self._live_layers.close_ups[0]
        dims = viewer.dims
        layer = live.layer
        extra = dims.ndim - layer.ndim
        corners = itertools.product(*((0, side - 1) for side in layer.data[0].shape[: layer.ndim]))
        world = np.array([layer.data_to_world(corner) for corner in corners])
        shown = [
            extra + live.pipeline_axes.index(axis) for axis in spatial_axes(pipeline.info().axes)
        ]
        dims.order = sorted(dims.order, key=shown.__contains__)
        for axis in set(range(extra, dims.ndim)) - set(shown):
            along = world[:, axis - extra]
            dims.set_point(axis, np.clip(dims.point[axis], along.min(), along.max()))
        dims.ndisplay = 3
        world = world[:, [axis - extra for axis in dims.displayed]]
        diagonal = math.hypot(*np.ptp(world, axis=0)) + max(map(abs, layer.scale))
        viewer.scene.camera.center = tuple(world.mean(axis=0))
        viewer.scene.camera.zoom = _CLOSE_UP_SHARE * min(viewer.canvas.size) / diagonal


def _add_to_status(layer: Layer, note: Callable[[], str]) -> None:
    """Put a note after the value under the pointer, in napari's status bar."""
    get_status = layer.get_status

    def with_note(*arguments: Any, **options: Any) -> dict[str, str]:
        status: dict[str, str] = get_status(*arguments, **options)
        return status | {
            key: status[key] + note() for key in ("coordinates", "value") if status.get(key)
        }

    layer.get_status = with_note


def _has_channel(box: Box, axes: Sequence[str], channel: int | None) -> bool:
    return channel is None or box.start[axes.index("c")] <= channel < box.stop[axes.index("c")]


def _check_close_up(pipeline: Pipeline, box: Box, channels: int) -> None:
    info = pipeline.info()
    shape = [box.shape[axis] for axis in spatial_axes(info.axes)]
    if len(shape) < 3:
        raise InputError("This result is flat, so it has no 3D view.")
    size_bytes = math.prod(shape) * channels * info.dtype.itemsize
    advice = "Choose a smaller box or a coarser level."
    if max(shape) > MAX_TEXTURE_SIDE_3D:
        raise InputError(
            f"A 3D texture has at most {MAX_TEXTURE_SIDE_3D:,} voxels on a side, "
            f"and this is {shape_text(shape)}. {advice}"
        )
    if size_bytes > (max_bytes := max_volume_bytes(pipeline)):
        raise InputError(
            f"A 3D view may take {size_text(max_bytes)}, and this is {size_text(size_bytes)}. "
            + advice
        )


def _set_all(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
