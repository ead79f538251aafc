"""The Pipeline tab, and its parts other than the cards: layer, source, toolbar and list of ops."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from napari.layers import Labels
from napari.utils.history import get_open_history, update_open_history
from qtpy.QtCore import QEvent, QObject, QSignalBlocker, QSize, Qt, Signal
from qtpy.QtGui import QColor, QFont, QFontMetrics, QKeyEvent, QPalette
from qtpy.QtWidgets import (
    QApplication,
    QCheckBox,
    QFormLayout,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QToolButton,
    QWidget,
)

from chunkplan._errors import ChunkplanError, describe
from chunkplan._formats.metadata import summary
from chunkplan._formats.overrides import parse_overrides
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline import recipe
from chunkplan._pipeline.binding import Named
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._viewer.background import in_background
from chunkplan._viewer.files import CalibrationSource, calibration_source_of, file_of
from chunkplan._viewer.inputs import input_of, layer_named, url_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.layers import is_picture
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.reader import show_singly, show_target
from chunkplan._viewer.sampling import is_matched
from chunkplan._viewer.view import View, view_of, views_in
from chunkplan._viewer.widgets import draft
from chunkplan._viewer.widgets.cards import IconButton, OpList, pass_on_undo_keys, undo_direction
from chunkplan._viewer.widgets.controller import Controller
from chunkplan._viewer.widgets.parts import (
    Card,
    add,
    ask_for_file,
    ask_for_folder,
    ask_where_to_save,
    button,
    changing_label,
    column_in,
    combo_box,
    debouncer,
    error_label,
    plain_label,
    row,
    scroll_area_of,
    show_message,
    tip,
)
from chunkplan._wording import count_text
from chunkplan.ops import BlockMatch, Downsample, Warp

_WELCOME = "Open an image or a recipe above, or drop one on the window."
_RECIPE_FILTER = f"Recipes ({' '.join(f'*{suffix}' for suffix in recipe.SUFFIXES)});;All (*)"
# A new card's size reaches the scroll area through this many layouts.
_NESTED_LAYOUTS = 4
_MIN_LIST_PIXELS = 130
_INDENT_PIXELS = 10
_GAP_PIXELS = 8
_SUMMARY_ROLE = Qt.ItemDataRole.UserRole
_HIGHLIGHT = QColor(128, 128, 128, 90)


class PipelineTab(QWidget):
    """The Pipeline tab. The dock puts its `header` above all the tabs."""

    view_changed = Signal()
    """`view` is another, or None."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._controller = controller = Controller(self, viewer)
        self.header = Header(controller)
        self.source_panel = SourcePanel(viewer)
        self.toolbar = Toolbar(controller)
        self.welcome = changing_label(_WELCOME, wraps=True)
        self.demo_button = button(
            "Try the demo", "A terabyte of synthetic nuclei, processed live", self._open_demo
        )
        self.error = error_label()
        self.op_list = OpList(controller)
        self.warp_button = button(
            "Warp the image along this field", "As a further result", self._warp_along_field
        )
        self.op_palette = OpPalette()
        column = column_in(self, spacing=4)
        add(column, self.source_panel, self.toolbar, self.welcome, self.demo_button)
        add(column, self.error, self.op_list, self.warp_button)
        column.addWidget(self.op_palette, stretch=1)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)

        self.header.changed.connect(self._on_layers_changed)
        self.op_palette.chosen.connect(self._add)
        controller.view_changed.connect(self.view_changed)
        controller.changed.connect(self._refresh)
        self.header.list_layers()
        controller.changed.emit()

    @property
    def view(self) -> View | None:
        return self._controller.view

    @property
    def is_busy(self) -> bool:
        """Whether an edit, a measurement or a recipe is still on its way."""
        return self._controller.is_busy or self.toolbar.task is not None

    def choose(self, layer: Layer) -> None:
        self.header.choose(layer)

    def event(self, event: QEvent | None) -> bool:
        """Take Ctrl+Z while the focus is in the tab. On the canvas it undoes paint."""
        if event is None or not (direction := undo_direction(event)):
            return super().event(event)
        if event.type() == QEvent.Type.KeyPress:
            (self._controller.undo if direction < 0 else self._controller.redo)()
        event.accept()
        return True

    def _on_layers_changed(self) -> None:
        self.op_list.set_layers(self.header.choices)
        self.source_panel.set_layer(self.header.chosen)
        self._refresh()

    def _refresh(self) -> None:
        controller = self._controller
        self.welcome.setVisible(not controller.has_input)
        self.demo_button.setVisible(not controller.has_input)
        self.warp_button.setVisible(_moving_layer(self.view) is not None)
        self.op_palette.setEnabled(controller.has_input)
        self.op_palette.offer(step.cls for step in controller.draft.steps)
        fault = controller.fault
        show_message(self.error, fault.text if fault and fault.step_key is None else "")

    def _open_demo(self) -> None:
        self._controller.viewer.open_sample("napari-chunkplan", "cells")

    def _add(self, cls: type[Op]) -> None:
        # After a match, it is the image that is to be warped, not the field.
        if cls is Warp and _moving_layer(self.view) is not None:
            self._warp_along_field()
        else:
            self._controller.add(cls)
        for _ in range(_NESTED_LAYOUTS):
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        if (area := scroll_area_of(self)) is not None:
            for widget in (self.op_palette, *self.op_list.cards[-1:]):
                area.ensureWidgetVisible(widget, 0, 0)

    def _warp_along_field(self) -> None:
        """Start a further result: the layer that this view has matched, warped along its field."""
        self._controller.end_gesture()
        if (field := self.view) is None or (moving := _moving_layer(field)) is None:
            return
        pipeline = field.pipeline
        # Filters before the match only served it. Steps that move voxels stay.
        before = itertools.takewhile(lambda op: not isinstance(op, BlockMatch), pipeline.ops)
        moves = [op for op in before if isinstance(op, Downsample | Warp)]
        warp = Warp(url_of(field.layers[0], field.viewer, pipeline.engine))
        steps = tuple(map(draft.Step.of, [*moves, warp]))
        # A hidden field can still be chosen and tuned, and what it warps then follows.
        field.overlay = False
        field.vectors = False
        for layer in field.layers:
            layer.visible = False
        self.header.start_result(moving)
        self._controller.commit(draft.Draft(steps, padding=pipeline.padding))


def _moving_layer(field: View | None) -> Layer | None:
    """Return the layer that a view's own steps match to make a field, or None."""
    if field is None or not field.layers or not is_matched(field.shown.node):
        return None
    if not any(isinstance(op, BlockMatch) for op in field.pipeline.ops):
        return None
    layers = list(field.viewer.layers)
    if (feed := input_of(field)) is not None:
        return feed.layer if feed.layer in layers else None
    source = field.pipeline.source
    return layer_named(source.name, layers) if isinstance(source, Named) else None


class Header(QWidget):
    """The choice of a layer, which points the controller at that layer or at its result."""

    changed = Signal()
    """`choices` or `chosen` may be others."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.choices: list[Layer] = []
        self.chosen: Layer | None = None
        self._controller = controller
        self._viewer = controller.viewer
        self._known_views: list[View] = []
        self.chooser = combo_box("An image to process, or a result whose ops to edit")
        self.chooser.currentIndexChanged.connect(self._on_choice)
        hint = "Take this layer as the input of a further result"
        self.input_button = button("New result", hint, self._on_choice, is_checkable=True)
        line = row(plain_label("Layer"), self.chooser, self.input_button, stretch=1)
        column_in(self, spacing=0).addLayout(line)
        controller.view_changed.connect(self._on_view_changed)
        # The list of layers is in flux during its events, so it is read just afterwards.
        self._relist = debouncer(self, 0, self.list_layers)
        events = self._viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._on_layers_changed)

    def choose(self, layer: Layer) -> None:
        self.list_layers()
        self.chooser.setCurrentIndex(self.choices.index(layer))

    def start_result(self, layer: Layer) -> None:
        """Choose a layer and press New result."""
        self.choose(layer)
        self.input_button.setChecked(True)
        self._on_choice()

    def list_layers(self) -> None:
        """List the layers again. A new view is chosen, or else the choice stays if it can."""
        view = self._controller.view
        views = views_in(self._viewer)
        added = [each for each in views if each not in self._known_views and each is not view]
        self._known_views = views
        self.choices = list(filter(is_picture, self._viewer.layers))
        own = view.layers if view else []
        current = [self._controller.layer, *([self.chosen] if self.chosen in own else own)]
        fresh = [layer for each in added for layer in each.layers]
        # A file's image is chosen rather than the labels on top of it.
        fresh.sort(key=lambda layer: bool(file_of(layer)) and isinstance(layer, Labels))
        wanted = [*fresh, *current, self._viewer.layers.selection.active, *self.choices[::-1]]
        chosen = next((layer for layer in wanted if layer in self.choices), None)
        with QSignalBlocker(self.chooser):
            self.chooser.clear()
            self.chooser.addItems([layer.name for layer in self.choices])
            self.chooser.setCurrentIndex(-1 if chosen is None else self.choices.index(chosen))
        self._on_choice()

    def _on_layers_changed(self, event: Any) -> None:
        try:
            self._relist.start()
        except RuntimeError:
            # The dock has been closed, and Qt has deleted the widget.
            event.source.events.disconnect(self._on_layers_changed)

    def _on_choice(self) -> None:
        controller = self._controller
        index = self.chooser.currentIndex()
        layer = self.choices[index] if index >= 0 else None
        views = views_in(self._viewer)
        # A file's layer stays as it is, and feeds a result as any other layer would.
        own = None if file_of(layer) else view_of(layer)
        view = own or next(
            (v for v in views if (feed := input_of(v)) and feed.layer is layer), None
        )
        self.input_button.setVisible(view is not None)
        if view is None or layer is not self.chosen:
            self.input_button.setChecked(False)
        if self.input_button.isChecked():
            view = None
        self.chosen = layer
        input_layer = None if view and own else layer
        if view is not controller.view or (view is None and input_layer is not controller.layer):
            controller.follow(input_layer, view)
        else:
            controller.layer = input_layer
        self.changed.emit()

    def _on_view_changed(self) -> None:
        if self._controller.view is not None and self.input_button.isChecked():
            # The further result exists, and is what the list shows from here on.
            self._controller.layer = None
            self.input_button.setChecked(False)


class SourcePanel(Card):
    """Opens a file, a folder or a URL, and corrects the chosen layer's axes and voxel size."""

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self._viewer = viewer
        self._layer: Layer | None = None
        self._shown_texts: tuple[str, ...] = ()
        """What the fields held before the user typed."""
        self._chosen_path = ""
        # Opening runs an event loop, and may ask more, so the file dialog must have closed.
        self._open_soon = debouncer(self, 0, self._open_chosen)
        self.toggle = QToolButton()
        self.toggle.setText("Source")
        self.toggle.setCheckable(True)
        self.toggle.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.toggle.setStyleSheet("background: transparent; border: none; font-weight: bold;")
        self.toggle.toggled.connect(self._on_toggled)
        self.file_button = button(
            "Open file", "TIFF, ND2, CZI, LIF, HDF5, Imaris and more", self._browse_files
        )
        self.folder_button = button(
            "Open folder", "A zarr, an N5 or a folder of TIFF planes", self._browse_folders
        )
        heading = row(self.toggle, self.file_button, self.folder_button)
        heading.insertStretch(1)
        self.guess = changing_label(wraps=True)
        self.singly_button = button(
            "Open singly", "Choose files of this stack to open one by one", self._open_singly
        )
        self._details = self._make_details()
        self.error = error_label()
        add(self.body, heading, self.guess, self.singly_button, self._details, self.error)
        self._on_toggled(False)

    def _make_details(self) -> QWidget:
        details = QWidget()
        details.setObjectName("clear")
        form = QFormLayout(details)
        form.setContentsMargins(0, 0, 0, 0)
        self.address = QLineEdit()
        self.address.setPlaceholderText("Path or URL, then Enter")
        self.address.setToolTip("A file, folder, URL or glob, or a recipe")
        self.address.returnPressed.connect(self._on_address)
        form.addRow("Address", self.address)
        self.summary = changing_label(wraps=True)
        form.addRow(self.summary)

        def field(title: str, hint: str) -> QLineEdit:
            line = QLineEdit()
            line.setToolTip(hint)
            line.editingFinished.connect(self._apply)
            form.addRow(title, line)
            return line

        self.axes = field("Axes", "Letters from t c z y x, in the order that the voxels are stored")
        self.voxel_size = field("Voxel size", "One number, one per spatial axis or one per axis")
        self.units = field(
            "Units", "Such as um: one, one per spatial axis or one per axis. - is none"
        )
        self._fields = (self.axes, self.voxel_size, self.units)
        self.forbidden = QCheckBox("Take 403 as an absent chunk")
        self.forbidden.setToolTip("A server that forbids listing answers 403 for absent chunks")
        self.forbidden.clicked.connect(self._apply)
        form.addRow(self.forbidden)
        return details

    def set_layer(self, layer: Layer | None) -> None:
        self._layer = layer
        # The guess shows even while the details are folded away.
        stack = self._guessed_stack()
        count = len(stack.files.paths) if stack else 0
        text = f"That these {count:,} files are one image is a guess from their names."
        show_message(self.guess, text if stack else "")
        self.singly_button.setVisible(stack is not None)
        if self.toggle.isChecked():
            self._show_source()
        else:
            show_message(self.error, "")

    def _on_toggled(self, is_open: bool) -> None:
        self.toggle.setArrowType(Qt.ArrowType.DownArrow if is_open else Qt.ArrowType.RightArrow)
        self._details.setVisible(is_open)
        self.set_layer(self._layer)

    @property
    def _subject(self) -> CalibrationSource | None:
        return (
            calibration_source_of(self._layer, self._viewer)
            if self._layer in self._viewer.layers
            else None
        )

    def _guessed_stack(self) -> Source | None:
        if self._layer is None or view_of(self._layer) is None:
            return None
        with contextlib.suppress(ChunkplanError):
            if (subject := self._subject) is not None and subject.source.guess:
                return subject.source
        return None

    def _open_singly(self) -> None:
        if (stack := self._guessed_stack()) is not None:
            show_singly(stack, self._viewer)

    def _show_source(self) -> None:
        source = None
        problem = ""
        try:
            source = None if (subject := self._subject) is None else subject.source
        except ChunkplanError as error:
            problem = str(error)
        self._shown_texts = _field_texts(source) if source else ("", "", "")
        for field, text in zip(self._fields, self._shown_texts, strict=True):
            field.setText(text)
            field.setCursorPosition(0)
            field.setEnabled(source is not None)
        self.forbidden.setVisible(source is not None and source.is_remote)
        self.forbidden.setChecked(source is not None and source.forbidden_is_empty)
        show_message(self.summary, _summary(source) if source else "")
        show_message(self.error, problem)

    def _apply(self) -> None:
        if (subject := self._subject) is None:
            return
        # What was not touched keeps its digits.
        axes, sizes, units = (
            None if field.text() == shown else field.text()
            for field, shown in zip(self._fields, self._shown_texts, strict=True)
        )
        is_lenient = self.forbidden.isChecked()
        try:
            if not (axes or sizes or units) and is_lenient == subject.source.forbidden_is_empty:
                return
            subject.override(parse_overrides(axes, sizes, units, is_lenient))
        except ChunkplanError as error:
            show_message(self.error, str(error))
            return
        if axes or sizes or units:
            self._viewer.reset_view()
        if self._layer in self._viewer.layers:
            self._show_source()

    def _on_address(self) -> None:
        if (target := self.address.text()).strip() and self._open(target):
            self.address.clear()

    def _browse_files(self) -> None:
        ask_for_file(self, "Open an image or a recipe", get_open_history()[0], "", self._on_chosen)

    def _browse_folders(self) -> None:
        ask_for_folder(self, "Open a folder", get_open_history()[0], self._on_chosen)

    def _on_chosen(self, path: str) -> None:
        self._chosen_path = path
        self._open_soon.start()

    def _open_chosen(self) -> None:
        if self._open(self._chosen_path):
            update_open_history(self._chosen_path)

    def _open(self, target: str) -> bool:
        show_message(self.error, "")
        try:
            show_target(target, self._viewer)
        except ChunkplanError as error:
            show_message(self.error, str(error))
            return False
        return True


def _field_texts(source: Source) -> tuple[str, ...]:
    """Return the axes, the voxel size and the units, as the user would type them."""
    info = source.info()
    sizes = ", ".join(f"{size:.6g}" for size in info.voxel_size)
    units = {letter: unit or "-" for letter, unit in zip(info.axes, info.units, strict=True)}
    spatial = {unit for letter, unit in units.items() if letter in "zyx"}
    others = {unit for letter, unit in units.items() if letter not in "zyx"}
    is_one_unit = len(spatial) == 1 and others <= {"-"}
    return "".join(info.axes), sizes, ", ".join(spatial if is_one_unit else units.values())


def _summary(source: Source) -> str:
    info = source.info()
    levels = count_text(source.num_levels, "level")
    first = f"{source.format}, {summary(info.shape, info.dtype)}, {levels}"
    return "\n".join([first, *source.notes])


class Toolbar(QWidget):
    """Undo and redo, and the buttons for recipes, whose files are used in the background."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.task: object = None
        """The file work under way. An earlier one's outcome is ignored."""
        self._controller = controller
        self._path = "recipe.yaml"
        self._message_draft = controller.draft
        """The draft that the message is about. It goes with the next edit."""
        self.undo_button = IconButton("undo", "Undo (Ctrl+Z)", controller.undo)
        self.redo_button = IconButton("redo", "Redo (Ctrl+Shift+Z)", controller.redo)
        self.load_button = button(
            "Load", "Replace these steps with those of a recipe", self._on_load
        )
        self.save_button = button("Save", "Save all the steps as a YAML recipe", self._on_save)
        self.copy_button = button("Copy Python", "Copy the enabled steps as a script", self._copy)
        self.source_button = button(
            "Open its own source too", "As a further result", self._open_own_source
        )
        self.note = changing_label(wraps=True)
        self.error = error_label()
        line = row(
            self.undo_button, self.redo_button, self.load_button, self.save_button, self.copy_button
        )
        line.insertStretch(2)
        add(column_in(self, spacing=2), line, self.note, self.error, self.source_button)
        self._tell()
        controller.changed.connect(self._refresh)

    def _refresh(self) -> None:
        state = self._controller.state
        self.undo_button.setEnabled(bool(state.undo_stack))
        self.redo_button.setEnabled(bool(state.redo_stack))
        for each in (self.save_button, self.copy_button):
            each.setEnabled(self._controller.view is not None)
        # During a drag, hiding the message would move the slider from under the pointer.
        if state.draft is not self._message_draft and state.gesture is None:
            self._tell()

    def _tell(self, note: str = "", error: str = "") -> None:
        self._message_draft = self._controller.draft
        show_message(self.note, note)
        show_message(self.error, error)
        self.source_button.hide()

    def _on_load(self) -> None:
        folder = str(Path(self._path).parent)
        ask_for_file(self, "Load a recipe", folder, _RECIPE_FILTER, self._load)

    def _load(self, path: str) -> None:
        self._path = path
        controller = self._controller
        state = controller.state
        if not controller.has_input:
            self._open_own_source()
            return
        try:
            bare = controller.pipeline_with([])
        except ChunkplanError as error:
            self._tell(error=str(error))
            return

        def on_done(loaded: draft.RecipeSteps | draft.RecipeResult) -> None:
            if controller.state is not state:
                self._tell(error="Not loaded: another layer was chosen meanwhile.")
            elif isinstance(loaded, draft.RecipeResult):
                self._show_result(loaded)
            else:
                controller.commit(loaded.draft)
                self._tell(f"Loaded {Path(path).name}")
                self.source_button.setVisible(loaded.has_source)

        self._run(functools.partial(draft.load_recipe, path, bare), on_done)

    def _open_own_source(self) -> None:
        work = functools.partial(draft.open_recipe, self._path, viewer_engine())
        self._run(work, self._show_result)

    def _show_result(self, result: draft.RecipeResult) -> None:
        result.show(self._controller.viewer)
        self._tell()

    def _on_save(self) -> None:
        if self._valid_ops("saved", with_skipped=True) is not None:
            path = Path(self._path)
            ask_where_to_save(self, "Save the recipe", path, _RECIPE_FILTER, "yaml", self._save)

    def _save(self, path: str) -> None:
        def on_done(why_no_source: str | None) -> None:
            without = f", without its source: {why_no_source}" if why_no_source else ""
            self._tell(f"Saved {Path(path).name}{without}")

        self._path = path
        if (view := self._controller.view) is not None:
            work = functools.partial(draft.save_recipe, path, view.pipeline, self._controller.draft)
            self._run(work, on_done)

    def _copy(self) -> None:
        def on_done(script: str) -> None:
            if (clipboard := QApplication.clipboard()) is not None:
                clipboard.setText(script)
                self._tell("Copied to the clipboard")

        ops = self._valid_ops("copied", with_skipped=False)
        if ops is not None and (view := self._controller.view) is not None:
            pipeline = view.pipeline
            self._run(lambda: recipe.as_python(pipeline.with_ops(ops)), on_done)

    def _valid_ops(self, verb: str, *, with_skipped: bool) -> list[Op] | None:
        """Return the steps' ops, or else tell the user why they are not `verb` and return None."""
        controller = self._controller
        controller.end_gesture()
        steps = [step for step in controller.draft.steps if step.is_enabled or with_skipped]
        if any(step.is_starting for step in steps):
            self._tell(error=f"Not {verb}: a step is still finding its first values.")
        elif controller.fault is not None or (ops := draft.ops_of(steps)) is None:
            self._tell(error=f"Not {verb}: first put right what is marked below.")
        else:
            return ops
        return None

    def _run(self, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
        """Do work in the background, and show any error that it or `on_done` raises."""

        def finish(outcome: Any) -> None:
            if self.task is not work:
                return
            self.task = None
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                on_done(outcome)
            except Exception as error:
                reasons = error.reasons if isinstance(error, draft.UnsaveableSteps) else {}
                for step, reason in reasons.items():
                    self._controller.warn(step, reason)
                self._tell(error=describe(error))

        self.task = work
        self._tell("Working…")
        in_background(self, work, finish)


class OpPalette(QWidget):
    """The ops that can be added, by family, under a line to search them."""

    chosen = Signal(object)
    """With the op's class."""

    def __init__(self) -> None:
        super().__init__()
        self._families = draft.op_families(all_ops().values())
        self._rows: list[type[Op] | None] = []
        """The op in each row of the list, or None for a heading."""
        self.search = QLineEdit()
        self.search.setPlaceholderText("Add an op: search, or click below")
        self.search.setToolTip("By name or purpose, such as blur or background. Enter adds it")
        self.search.textChanged.connect(self._list_ops)
        pass_on_undo_keys(self.search)
        self.search.installEventFilter(self)
        self.list = QListWidget()
        self.list.setItemDelegate(_OpDelegate(self.list))
        self.list.setMouseTracking(True)
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.list.setMinimumHeight(_MIN_LIST_PIXELS)
        self.list.setStyleSheet("QListView { background: rgba(128, 128, 128, 30); }")
        self.list.itemClicked.connect(self._on_click)
        if (viewport := self.list.viewport()) is not None:
            viewport.installEventFilter(self)
        add(column_in(self, spacing=2), self.search, self.list)
        self._list_ops()

    def offer(self, classes: Iterable[type[Op]]) -> None:
        """List ops from a script too, once a pipeline has shown them."""
        if new := [cls for cls in classes if cls not in self._families]:
            self._families |= dict.fromkeys(new, "Your own")
            self._list_ops()

    def eventFilter(self, part: QObject | None, event: QEvent | None) -> bool:
        if event is not None and event.type() == QEvent.Type.MouseButtonDblClick:
            # The first click has added the op, and its card has pushed the list down.
            return part is not self.search
        if not isinstance(event, QKeyEvent) or event.type() != QEvent.Type.KeyPress:
            return False
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._choose(self.list.currentRow())
        elif event.key() == Qt.Key.Key_Escape:
            self.search.clear()
        elif event.key() in (Qt.Key.Key_Down, Qt.Key.Key_Up):
            self.list.keyPressEvent(event)
            event.accept()
        else:
            return False
        return True

    def _list_ops(self) -> None:
        self.list.clear()
        self._rows = []
        if not (text := self.search.text().strip()):
            for family, members in itertools.groupby(self._families, self._families.__getitem__):
                self._add_heading(family)
                self._add_ops(members)
        elif found := draft.search_ops(self._families, text):
            self._add_ops(found)
            self.list.setCurrentRow(0)
        else:
            self._add_heading("No op matches")

    def _add_heading(self, text: str) -> None:
        QListWidgetItem(text, self.list).setFlags(Qt.ItemFlag.NoItemFlags)
        self._rows.append(None)

    def _add_ops(self, classes: Iterable[type[Op]]) -> None:
        for cls in classes:
            item = QListWidgetItem(draft.title_of(cls), self.list)
            item.setData(_SUMMARY_ROLE, draft.summary_of(cls))
            item.setToolTip(tip(f"{item.text()} ({self._families[cls]})", draft.summary_of(cls)))
            self._rows.append(cls)

    def _on_click(self, item: QListWidgetItem) -> None:
        self._choose(self.list.row(item))

    def _choose(self, index: int) -> None:
        if index >= 0 and (cls := self._rows[index]) is not None:
            self.search.clear()
            self.list.setCurrentRow(-1)
            self.chosen.emit(cls)


class _OpDelegate(QStyledItemDelegate):
    """Paints a heading, or an op's name and as much of its summary as fits."""

    def sizeHint(self, option: Any, index: Any) -> QSize:
        return QSize(0, option.fontMetrics.height() + 5)

    def paint(self, painter: Any, option: Any, index: Any) -> None:
        is_op = bool(index.flags() & Qt.ItemFlag.ItemIsEnabled)
        states = QStyle.StateFlag.State_Selected | QStyle.StateFlag.State_MouseOver
        if is_op and option.state & states:
            painter.fillRect(option.rect, _HIGHLIGHT)
        font = QFont(option.font)
        font.setBold(not is_op)
        metrics = QFontMetrics(font)
        room = option.rect.adjusted(3 + _INDENT_PIXELS * is_op, 0, -3, 0)
        colour = option.palette.color(QPalette.ColorGroup.Active, QPalette.ColorRole.Text)
        painter.save()
        painter.setFont(font)
        for text, opacity in ((index.data(), 1.0), (index.data(_SUMMARY_ROLE) or "", 0.55)):
            shown = metrics.elidedText(text, Qt.TextElideMode.ElideRight, room.width())
            colour.setAlphaF(opacity if option.widget.isEnabled() else opacity / 2)
            painter.setPen(colour)
            painter.drawText(room, Qt.AlignmentFlag.AlignVCenter, shown)
            room.setLeft(room.left() + metrics.horizontalAdvance(shown) + _GAP_PIXELS)
        painter.restore()
