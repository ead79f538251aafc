"""What the plugin opens for napari: images and recipes, by File > Open or a drop, and samples."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import napari
import numpy as np
from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtWidgets import (
    QAbstractItemView,
    QDialog,
    QDialogButtonBox,
    QLineEdit,
    QListWidget,
    QProgressDialog,
    QVBoxLayout,
)

from chunkplan._errors import Cancelled, ChunkplanError, SourceError
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.op import cancel_check
from chunkplan._graph.source import Member, Source
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted
from chunkplan._viewer.app import DEMO_LOOK, DEMO_MAGNIFICATION, add_widget, demo_pipelines
from chunkplan._viewer.background import in_background
from chunkplan._viewer.files import OpenFile, labels_of
from chunkplan._viewer.napari_private import Viewer, all_viewers
from chunkplan._viewer.notices import show_error
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.view import LayerData, View, layers_for_napari
from chunkplan._viewer.widgets.draft import is_recipe, open_recipe
from chunkplan._viewer.widgets.parts import main_window, plain_label
from chunkplan.ops import BlockMatch, Warp

_NO_LAYERS = [(None,)]
_DIALOG_AFTER_MILLISECONDS = 400
_CHOOSER_PIXELS = (460, 380)
# The registration sample's deformation has nodes this many voxels apart, along z, y and x.
_DEFORMATION_SPACING = (256, 128, 128)
_DEFORMATION_VOXELS = (1, 5, 5)
# These are small, so that little beyond the screen is matched.
_REGISTRATION_CHUNKS = (1, 120, 120)
# At this many pixels a voxel, one can see that the two volumes are apart.
_REGISTRATION_MAGNIFICATION = 1.6
_T = TypeVar("_T")


def get_reader(path: str | Sequence[str]) -> Callable[[Any], list[Any]]:
    """Accept any path without looking at it, as even a folder may be slow to answer."""
    return read_layers


def read_layers(path: str | Sequence[str]) -> list[Any]:
    """Return the layers of an image or a stack of files for napari to add, or show a recipe."""
    viewers = all_viewers()
    if isinstance(path, str) and is_recipe(path):
        if not viewers:
            return layers_for_napari({open_recipe(path, viewer_engine()).pipeline: {}}, viewers)
        for view in _show_recipe(path, napari.current_viewer()):
            add_widget(view.viewer).choose(view.layers[0])
        return _NO_LAYERS
    files = _open_files(path) if viewers else [OpenFile(*_image_and_labels(path))]
    return [layer for file in files for layer in file.layers_for(viewers)] or _NO_LAYERS


def show_target(target: str, viewer: Viewer) -> None:
    """Show an image or a recipe, and move the sliders into it if they are outside."""
    if is_recipe(target):
        views = _show_recipe(target, viewer)
    else:
        views = [view for file in _open_files(target) for view in file.show_in(viewer)]
    if views:
        low, high = views[0].layers[0].extent.world
        dims = viewer.dims
        for axis, (first, last) in enumerate(zip(low, high, strict=True), dims.ndim - len(low)):
            if axis not in dims.displayed and not first <= dims.point[axis] <= last:
                dims.set_point(axis, (first + last) / 2)


def show_singly(stack: Source, viewer: Viewer) -> None:
    """Show those files of a stack that the user chooses, each as an image of its own."""
    paths = stack.files.paths
    folder = os.path.commonpath(paths)
    for member in _choose(
        [Member(each.relative_to(folder).as_posix(), str(each)) for each in paths]
    ):
        try:
            show_target(member.target, viewer)
        except ChunkplanError as error:
            show_error(str(error))


def _open_files(target: str | Sequence[str]) -> list[OpenFile]:
    """Open an image, or those that the user chooses from a container."""
    name = target if isinstance(target, str) else target[0]
    try:
        opened = _while_waiting(name, functools.partial(_image_and_labels, target))
        return [OpenFile(*opened, show_singly=show_singly)]
    except SeveralImages as error:
        chosen = _choose(error.members)
    except Cancelled:
        return []
    return [file for member in chosen for file in _open_files(member.target)]


def _image_and_labels(
    target: str | Sequence[str],
) -> tuple[Source, dict[str, Source | SourceError]]:
    source = open_with(target, Overrides())
    return source, labels_of(source)


def _show_recipe(path: str, viewer: Viewer) -> list[View]:
    """Show a recipe on its own source, and return its view unless the user cancels."""
    try:
        opened = _while_waiting(path, functools.partial(open_recipe, path, viewer_engine()))
    except Cancelled:
        return []
    return [opened.show(viewer)]


def _while_waiting(name: str, open_it: Callable[[], _T]) -> _T:
    """Open something on another thread, under a local event loop and a dialog that can cancel.

    The caller has to wait, because napari wants a reader's layers returned.
    """
    is_unwanted = threading.Event()
    outcomes: list[_T | Exception] = []
    loop = QEventLoop()

    def work() -> _T:
        cancel_check.set(is_unwanted.is_set)
        return open_it()

    def on_done(outcome: _T | Exception) -> None:
        outcomes.append(outcome)
        loop.quit()

    label = plain_label(f"Opening {redacted(name, is_address=True)}")
    label.setWordWrap(True)
    dialog = QProgressDialog("", "Cancel", 0, 0, main_window())
    dialog.setLabel(label)
    dialog.setWindowTitle("Chunkplan")
    dialog.setWindowModality(Qt.WindowModality.WindowModal)
    dialog.setMinimumDuration(_DIALOG_AFTER_MILLISECONDS)
    dialog.setValue(0)
    dialog.canceled.connect(loop.quit)
    dialog.rejected.connect(loop.quit)
    in_background(dialog, work, on_done)
    loop.exec()
    dialog.reset()
    dialog.deleteLater()
    if not outcomes:
        is_unwanted.set()
        raise Cancelled
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def _choose(members: Sequence[Member]) -> list[Member]:
    dialog = Chooser(members)
    rows = dialog.rows if dialog.exec() else []
    dialog.deleteLater()
    return [members[row] for row in rows]


class Chooser(QDialog):
    """A dialog in which the user chooses among the images of a container."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(main_window())
        self.setWindowTitle("Choose an image")
        self.resize(*_CHOOSER_PIXELS)
        self.filter = QLineEdit()
        self.filter.setPlaceholderText("Filter")
        self._texts = [f"{each.name}    {each.detail}".strip() for each in members]
        self.list = QListWidget()
        self.list.addItems(self._texts)
        self.list.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.list.setCurrentRow(0)
        kinds = QDialogButtonBox.StandardButton
        self.buttons = QDialogButtonBox(kinds.Open | kinds.Cancel)
        column = QVBoxLayout(self)
        heading = plain_label(f"It holds {len(members):,} images. Choose one or more.")
        for widget in (heading, self.filter, self.list, self.buttons):
            column.addWidget(widget)
        self.filter.textChanged.connect(self._on_filter_changed)
        self.list.itemDoubleClicked.connect(self.accept)
        self.buttons.accepted.connect(self.accept)
        self.buttons.rejected.connect(self.reject)

    @property
    def rows(self) -> list[int]:
        """The rows that are selected and pass the filter."""
        selected = (index.row() for index in self.list.selectedIndexes())
        return sorted(row for row in selected if not self.list.isRowHidden(row))

    def _on_filter_changed(self, wanted: str) -> None:
        shown = [wanted.lower() in text.lower() for text in self._texts]
        for row, is_shown in enumerate(shown):
            self.list.setRowHidden(row, not is_shown)
        if any(shown) and not self.rows:
            self.list.setCurrentRow(shown.index(True))


# Sample data


def open_sample() -> list[LayerData]:
    """Return a terabyte of nuclei, and the demo's pipeline over it."""
    cells, nuclei = demo_pipelines()
    return _sample({cells: {}, nuclei: DEMO_LOOK}, DEMO_MAGNIFICATION)


def open_registration_sample() -> list[LayerData]:
    """Return a terabyte of nuclei and a deformed copy, which is registered as the user pans."""
    cells = open_source("synthetic://cells")
    names = viewer_engine().datasets
    fixed = Pipeline(cells, name=names.unused("nuclei"))
    moving = Pipeline(cells, [Warp(_deformation(cells))], name=names.unused("deformed"))
    match = BlockMatch(f"dataset://{fixed.name}", window=(8, 24, 24), search=(2, 6, 6))
    field = Pipeline(f"dataset://{moving.name}", [match]).named("matched blocks")
    registered = Pipeline(f"dataset://{moving.name}", [Warp(field)], _REGISTRATION_CHUNKS)
    looks: dict[Pipeline, dict[str, Any]] = {
        fixed: {"blending": "additive", "colormap": "magenta"},
        moving: {"blending": "additive", "colormap": "green", "visible": False},
        registered.named("registered"): {"blending": "additive", "colormap": "green"},
    }
    return _sample(looks, _REGISTRATION_MAGNIFICATION, BlockMatch.name)


def _deformation(cells: Source) -> Source:
    info = cells.info()
    steps = zip(info.shape, _DEFORMATION_SPACING, strict=True)
    z, y, x = np.ogrid[tuple(slice(length // step + 1) for length, step in steps)]
    phases = (0.5 * x + 0.4 * y + z, 0.8 * x + 0.3 * y + 0.5 * z, 0.7 * y - 0.4 * x + 0.3 * z)
    nodes = [a * np.sin(phase) for a, phase in zip(_DEFORMATION_VOXELS, phases, strict=True)]
    spacing = np.multiply(info.voxel_size, _DEFORMATION_SPACING).tolist()
    return open_source(np.array(nodes, np.float32), "czyx", spacing, info.units)


def _sample(
    looks: Mapping[Pipeline, dict[str, Any]], magnification: float, stage_name: str | None = None
) -> list[LayerData]:
    """Return a sample's layers. The last is then shown in the widget, with a stage's overlay."""
    views: list[View] = []

    def present() -> None:
        if len(views) == len(looks) and (view := views[-1]).layers:
            add_widget(view.viewer).choose(view.layers[0])
            view.inspector.set_options(stage_name=stage_name)
            view.overlay = True
            view.vectors = view.has_field
            view.viewer.scene.camera.zoom = magnification / view.pipeline.info().voxel_size[-1]

    if not (viewers := all_viewers()):
        # Ordinary dask layers would each compute a terabyte's overview at once.
        return layers_for_napari({each: {**looks[each], "visible": False} for each in looks}, [])
    QTimer.singleShot(0, present)
    return layers_for_napari(looks, viewers, views.append)
