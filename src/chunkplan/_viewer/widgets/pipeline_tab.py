"""The Pipeline tab: pick a layer and edit its ops."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari.layers import Labels
from qtpy.QtCore import QEvent, Qt, QTimer, Signal
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QApplication, QHBoxLayout, QWidget

from chunkplan._errors import ChunkplanError, describe
from chunkplan._graph.op import Op
from chunkplan._pipeline import recipe
from chunkplan._pipeline.open import Named
from chunkplan._viewer.background import in_background
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import input_of, layer_named, url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layers import is_picture
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.target import is_matched
from chunkplan._viewer.view import View, view_of, views_in
from chunkplan._viewer.widgets import draft as recipes
from chunkplan._viewer.widgets.cards import OpList, Palette
from chunkplan._viewer.widgets.controls import IconButton, history_direction
from chunkplan._viewer.widgets.draft import (
    Draft,
    Finder,
    Layout,
    Outlet,
    Session,
    Step,
    Tuner,
    ops_of,
)
from chunkplan._viewer.widgets.parts import (
    ask_for_file,
    ask_where_to_save,
    button,
    changing_label,
    column_in,
    combo_box,
    error_label,
    plain_label,
    row,
    scroll_area_of,
    show_message,
)
from chunkplan._viewer.widgets.source_panel import SourcePanel
from chunkplan.ops import BlockMatch, Downsample, Warp

# --- The step from a matched field to the registered image, which is a result of its own.


def moving_layer(field: View | None) -> Layer | None:
    """None unless the view is a field whose own steps match a layer."""
    if field is None or not field.layers or not is_matched(field.shown.node):
        return None
    if not any(isinstance(op, BlockMatch) for op in field.pipeline.ops):
        return None
    layers = list(field.viewer.layers)
    if (feed := input_of(field)) is not None:
        return feed.layer if feed.layer in layers else None
    source = field.pipeline.source
    return layer_named(source.name, layers) if isinstance(source, Named) else None


def warp_along(field: View) -> Draft:
    """For its moving layer. Earlier filters only served the match; steps that move voxels stay."""
    pipeline = field.pipeline
    before = itertools.takewhile(lambda op: not isinstance(op, BlockMatch), pipeline.ops)
    moves = [op for op in before if isinstance(op, Downsample | Warp)]
    warp = Warp(url_of(field.layers[0], field.viewer, pipeline.engine))
    return Draft(tuple(map(Step.of, [*moves, warp])), Layout(padding=pipeline.padding))


def put_away(field: View) -> None:
    """It can still be chosen and tuned, and what it warps then follows."""
    field.overlay = field.vectors = False
    for layer in field.layers:
        layer.visible = False


# --- The choice of a layer, above the tabs.


class Header(QWidget):
    """It points the tuner at the chosen layer."""

    changed = Signal()
    """`choices` or `chosen` may be others."""

    def __init__(self, viewer: Viewer, tuner: Tuner) -> None:
        super().__init__()
        self._viewer = viewer
        self._tuner = tuner
        self.choices: list[Layer] = []
        self.chosen: Layer | None = None
        self._known_views: list[View] = []
        self.chooser = combo_box("An image to process, or a result whose ops to edit")
        self.input_button = button(
            "New result", "Take this layer as the input of a further result", is_checkable=True
        )
        line = QHBoxLayout(self)
        line.setContentsMargins(0, 0, 0, 0)
        line.addWidget(plain_label("Layer"))
        line.addWidget(self.chooser, stretch=1)
        line.addWidget(self.input_button)
        self.chooser.currentIndexChanged.connect(self._on_choice)
        self.input_button.clicked.connect(self._on_choice)
        tuner.followed.connect(self._on_followed)
        # The list of layers is in flux during its events, so it is read just afterwards.
        self._relist = QTimer(self)
        self._relist.setSingleShot(True)
        self._relist.timeout.connect(self.list_layers)
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._on_layers_changed)

    def choose(self, layer: Layer) -> None:
        self.list_layers()
        self.chooser.setCurrentIndex(self.choices.index(layer))

    def start_result(self, layer: Layer) -> None:
        """As choosing it and pressing New result do."""
        self.choose(layer)
        self.input_button.setChecked(True)
        self._on_choice()

    def list_layers(self) -> None:
        views = views_in(self._viewer)
        outlet = self._tuner.outlet
        added = [view for view in views if view not in self._known_views]
        self._known_views = views
        self.choices = list(filter(is_picture, self._viewer.layers))
        own = outlet.view.layers if outlet.view else []
        current = [outlet.layer, *([self.chosen] if self.chosen in own else own)]
        fresh = [layer for view in added if view is not outlet.view for layer in view.layers]
        # Of a file, the image rather than the labels on top of it.
        fresh.sort(key=lambda layer: bool(file_of(layer)) and isinstance(layer, Labels))
        wanted = [*fresh, *current, self._viewer.layers.selection.active, *self.choices[::-1]]
        chosen = next((layer for layer in wanted if layer in self.choices), None)
        self.chooser.blockSignals(True)
        self.chooser.clear()
        self.chooser.addItems([layer.name for layer in self.choices])
        self.chooser.setCurrentIndex(-1 if chosen is None else self.choices.index(chosen))
        self.chooser.blockSignals(False)
        self._on_choice()

    def _on_layers_changed(self, event: Any) -> None:
        try:
            self._relist.start(0)
        except RuntimeError:
            # The dock has been closed, and Qt has deleted the widget.
            event.source.events.disconnect(self._on_layers_changed)

    def _on_choice(self) -> None:
        at = self.chooser.currentIndex()
        outlet = self._tuner.outlet
        layer = self.choices[at] if at >= 0 else None
        views = views_in(self._viewer)
        # A file's layer stays as it is, and feeds a result as any other layer would.
        own = None if file_of(layer) else view_of(layer)
        fed = next((v for v in views if (feed := input_of(v)) and feed.layer is layer), None)
        self.input_button.setVisible((own or fed) is not None)
        if (own or fed) is None or layer is not self.chosen:
            self.input_button.setChecked(False)
        if self.input_button.isChecked():
            own = fed = None
        self.chosen = layer
        view = own or fed
        feeder = layer if own is None else None
        if view is not outlet.view or (view is None and feeder is not outlet.layer):
            self._tuner.follow(Outlet(self._viewer, feeder, view))
        else:
            outlet.layer = feeder
        self.changed.emit()

    def _on_followed(self) -> None:
        outlet = self._tuner.outlet
        if outlet.view is not None and self.input_button.isChecked():
            # The further result now exists, and is what the list shows from here on.
            outlet.layer = None
            self.input_button.setChecked(False)


# --- Undo and redo, and the buttons for recipes.

_KINDS = f"Recipes ({' '.join(f'*{suffix}' for suffix in recipe.SUFFIXES)});;All (*)"


class Toolbar(QWidget):
    def __init__(self, tuner: Tuner) -> None:
        super().__init__()
        self._tuner = tuner
        self._path = "recipe.yaml"
        self.task: object = None
        """The file work under way. An earlier one's outcome is ignored."""
        self._told_of = tuner.draft
        self.undo_button = IconButton("undo", "Undo (Ctrl+Z)")
        self.redo_button = IconButton("redo", "Redo (Ctrl+Shift+Z)")
        self.load_button = button("Load", "Replace these steps with those of a recipe")
        self.save_button = button("Save", "Save all the steps as a YAML recipe")
        self.copy_button = button("Copy Python", "Copy the enabled steps as a script")
        self.source_button = button("Open its own source too", "As a further result")
        self.note = changing_label(wraps=True)
        self.error = error_label()
        line = row(
            self.undo_button, self.redo_button, self.load_button, self.save_button, self.copy_button
        )
        line.insertStretch(2)
        column = column_in(self, spacing=2)
        column.addLayout(line)
        for widget in (self.note, self.error, self.source_button):
            column.addWidget(widget)
            widget.hide()
        self.undo_button.clicked.connect(tuner.undo)
        self.redo_button.clicked.connect(tuner.redo)
        self.load_button.clicked.connect(self._on_load)
        self.save_button.clicked.connect(self._on_save)
        self.copy_button.clicked.connect(self._on_copy)
        self.source_button.clicked.connect(self._open_own_source)
        tuner.changed.connect(self._show_state)

    def _show_state(self) -> None:
        tuner = self._tuner
        self.undo_button.setEnabled(tuner.session.can_undo)
        self.redo_button.setEnabled(tuner.session.can_redo)
        for each in (self.save_button, self.copy_button):
            each.setEnabled(tuner.outlet.view is not None)
        # Not during a drag, when it would move the slider from under the pointer.
        if tuner.draft is not self._told_of and not tuner.session.is_in_gesture:
            self._tell()

    def _tell(self, note: str = "", error: str = "") -> None:
        self._told_of = self._tuner.draft
        show_message(self.note, note)
        show_message(self.error, error)
        self.source_button.hide()

    def _on_load(self) -> None:
        ask_for_file(self, "Load a recipe", str(Path(self._path).parent), _KINDS, self._load)

    def _on_save(self) -> None:
        if self._is_sound("saved"):
            ask_where_to_save(self, "Save the recipe", Path(self._path), _KINDS, "yaml", self._save)

    def _on_copy(self) -> None:
        view = self._tuner.outlet.view
        steps = self._tuner.draft.steps
        ops = ops_of([step for step in steps if step.is_enabled])
        if view is not None and self._is_sound("copied") and ops is not None:
            pipeline = view.pipeline
            self._run(lambda: recipe.as_python(pipeline.with_ops(ops)), self._on_script)

    def _is_sound(self, verb: str) -> bool:
        tuner = self._tuner
        tuner.end_gesture()
        steps = [step for step in tuner.draft.steps if step.is_enabled or verb == "saved"]
        if any(step.is_starting for step in steps):
            self._tell(error=f"Not {verb}: a step is still finding its first values.")
            return False
        if tuner.fault is None and ops_of(steps) is not None:
            return True
        self._tell(error=f"Not {verb}: first put right what is marked below.")
        return False

    def _load(self, path: str) -> None:
        self._path = path
        outlet = self._tuner.outlet
        if not outlet.exists:
            self._open_own_source()
            return
        try:
            bare = outlet.pipeline_with([])
        except ChunkplanError as error:
            self._tell(error=str(error))
            return
        on_done = functools.partial(self._on_loaded, self._tuner.session)
        self._run(lambda: recipes.load(path, bare), on_done)

    def _on_loaded(self, session: Session, loaded: recipes.Loaded | recipes.Opened) -> None:
        if session is not self._tuner.session:
            self._tell(error="Not loaded: another layer was chosen meanwhile.")
            return
        if isinstance(loaded, recipes.Opened):
            self._on_opened(loaded)
            return
        self._tuner.commit(loaded.draft)
        self._tell(f"Loaded {Path(self._path).name}")
        self.source_button.setVisible(loaded.has_source)

    def _open_own_source(self) -> None:
        path = self._path
        engine = viewer_engine()
        self._run(lambda: recipes.open_recipe(path, engine), self._on_opened)

    def _on_opened(self, opened: recipes.Opened) -> None:
        opened.show(self._tuner.outlet.viewer)
        self._tell()

    def _save(self, path: str) -> None:
        self._path = path
        view = self._tuner.outlet.view
        draft = self._tuner.draft
        if view is not None:
            pipeline = view.pipeline
            self._run(lambda: recipes.save(path, pipeline, draft), self._on_saved)

    def _on_saved(self, why_no_source: str | None) -> None:
        without = f", without its source: {why_no_source}" if why_no_source else ""
        self._tell(f"Saved {Path(self._path).name}{without}")

    def _on_script(self, script: str) -> None:
        if (clipboard := QApplication.clipboard()) is not None:
            clipboard.setText(script)
            self._tell("Copied to the clipboard")

    def _run(self, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
        def finish(outcome: Any) -> None:
            if self.task is not work:
                return
            self.task = None
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                on_done(outcome)
            except Exception as error:
                reasons = error.reasons if isinstance(error, recipes.Unsaveable) else {}
                for step, reason in reasons.items():
                    self._tuner.complain(step, reason)
                self._tell(error=describe(error))

        self.task = work
        self._tell("Working…")
        in_background(self, work, finish)


# --- The Pipeline tab: pick a layer and edit its ops.

_WELCOME = "Open an image or a recipe above, or drop one on the window."
# A new card's size reaches the scroll area through this many layouts.
_NESTED_LAYOUTS = 4


class Editor(QWidget):
    view_changed = Signal()
    """`view` is another, or None."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._tuner = Tuner(self, Outlet(viewer))
        self._finder = Finder(self._tuner)
        self.header = Header(viewer, self._tuner)
        self.source_panel = SourcePanel(viewer)
        self.layer_chooser = self.header.chooser
        self.input_button = self.header.input_button
        self.toolbar, self.op_list = Toolbar(self._tuner), OpList(self._tuner, self._finder)
        self.welcome = changing_label(_WELCOME, wraps=True)
        self.error = error_label()
        self.demo_button = button("Try the demo", "A terabyte of synthetic nuclei, processed live")
        self.warp_button = button("Warp the image along this field", "As a further result")
        self.op_palette = Palette()
        self._lay_out()
        self.header.changed.connect(self._on_layers_changed)
        self.demo_button.clicked.connect(self._open_demo)
        self.warp_button.clicked.connect(self._register)
        self.op_palette.chosen.connect(self._add)
        self._tuner.followed.connect(self.view_changed)
        self._tuner.changed.connect(self._show_state)
        self.header.list_layers()
        self._tuner.changed.emit()

    @property
    def view(self) -> View | None:
        return self._tuner.outlet.view

    @property
    def is_busy(self) -> bool:
        """Whether an edit, a measurement or a recipe is still on its way."""
        return self._tuner.is_busy or self._finder.is_busy or self.toolbar.task is not None

    def choose(self, layer: Layer) -> None:
        self.header.choose(layer)

    def event(self, event: QEvent | None) -> bool:
        """Ctrl+Z is the tab's only while the focus is in it. On the canvas it undoes paint."""
        if isinstance(event, QKeyEvent) and (direction := history_direction(event)):
            if event.type() == QEvent.Type.KeyPress:
                (self._tuner.undo if direction < 0 else self._tuner.redo)()
            event.accept()
            return True
        return super().event(event)

    def _lay_out(self) -> None:
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        column = column_in(self, spacing=4)
        for widget in (
            self.source_panel,
            self.toolbar,
            self.welcome,
            self.demo_button,
            self.error,
            self.op_list,
            self.warp_button,
        ):
            column.addWidget(widget)
        column.addWidget(self.op_palette, stretch=1)

    def _on_layers_changed(self) -> None:
        self.op_list.set_layers(self.header.choices)
        self.source_panel.set_layer(self.header.chosen)
        self._show_state()

    def _show_state(self) -> None:
        tuner = self._tuner
        self.welcome.setVisible(not tuner.outlet.exists)
        self.demo_button.setVisible(not tuner.outlet.exists)
        self.warp_button.setVisible(moving_layer(self.view) is not None)
        self.op_palette.setEnabled(tuner.outlet.exists)
        self.op_palette.offer(step.cls for step in tuner.draft.steps)
        show_message(
            self.error, tuner.fault[1].text if tuner.fault and tuner.fault[0] is None else ""
        )

    def _open_demo(self) -> None:
        self._tuner.outlet.viewer.open_sample("napari-chunkplan", "cells")

    def _register(self) -> None:
        self._tuner.end_gesture()
        if (field := self.view) is not None and (moving := moving_layer(field)) is not None:
            draft = warp_along(field)
            put_away(field)
            self.header.start_result(moving)
            self._tuner.commit(draft)

    def _add(self, cls: type[Op]) -> None:
        # After a match, it is the image that is to be warped, not the field.
        if cls is Warp and moving_layer(self.view) is not None:
            self._register()
        else:
            self._tuner.add(cls)
        for _ in range(_NESTED_LAYOUTS):
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        if (area := scroll_area_of(self)) is not None:
            for widget in (self.op_palette, *self.op_list.cards[-1:]):
                area.ensureWidgetVisible(widget, 0, 0)
