"""The Measure tab: the count, the table and the histogram of the chosen layer's objects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari.layers import Labels
from napari.utils.history import get_save_history
from qtpy.QtCore import QEvent, QSignalBlocker
from qtpy.QtGui import QFontInfo
from qtpy.QtWidgets import QButtonGroup, QCheckBox, QComboBox, QProgressBar, QVBoxLayout, QWidget

from chunkplan._viewer.export import PROGRESS_STEPS, ZARR_ENDING
from chunkplan._viewer.markers import thinning_note
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.objects.controller import MeasureController, Scope
from chunkplan._viewer.objects.subject import Intensity
from chunkplan._viewer.objects.table import STATUS, ObjectTable
from chunkplan._viewer.overlay.layers import is_picture
from chunkplan._viewer.sight import Sight, ends_of
from chunkplan._viewer.snapshot import Region
from chunkplan._viewer.view import view_of
from chunkplan._viewer.widgets.export_tab import RegionForm, default_name
from chunkplan._viewer.widgets.object_table import ObjectTableView
from chunkplan._viewer.widgets.parts import (
    ERROR_COLOUR,
    Card,
    ElidedLabel,
    Tab,
    add,
    ask_where_to_save,
    button,
    changing_label,
    column_in,
    combo_box,
    debouncer,
    error_label,
    plain_label,
    restyle,
    row,
    show_message,
)
from chunkplan._wording import count_text

if TYPE_CHECKING:
    from chunkplan._viewer.widgets.plots import HistogramPlot

_CLICK_PIXELS = 4
_SCOPE_HINTS = {
    Scope.VIEW: "The objects on screen, with their parts in other planes. It follows the view",
    Scope.BOX: "What lies in a box",
    Scope.WHOLE: "Every object, with its final ID. It says first what that takes",
}
_PLACES = {Scope.VIEW: "in view", Scope.BOX: "in the box", Scope.WHOLE: "in the whole volume"}
_FILE_KINDS = "CSV table (*.csv);;Parquet table (*.parquet)"
_PROVISIONAL = "IDs are provisional until the whole volume has been measured."


class MeasureTab(Tab):
    """Shows a `MeasureController`, and passes on what the user does."""

    title = "Measure"

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.controller = controller = MeasureController(viewer, self)
        self.plot: HistogramPlot | None = None
        self._viewer = viewer
        self._intensities: list[Intensity | Layer] = []
        self._plotted: object = None
        self._style: object = None
        self._boxed: object = None
        self._folder: Path | None = None

        self.scope_buttons = {
            scope: button(scope.value, hint, partial(self._on_scope, scope), is_checkable=True)
            for scope, hint in _SCOPE_HINTS.items()
        }
        scopes = QButtonGroup(self)
        for each in self.scope_buttons.values():
            scopes.addButton(each)
        self.region = RegionForm()
        self.region.whole_button.hide()
        self.region.level.hide()
        self.region.chosen.connect(self._on_region)
        self.intensity = combo_box("The image whose values are measured in each object")
        self.intensity.activated.connect(self._on_intensity)
        self.advice = changing_label(wraps=True)
        self.job = JobCard(controller)
        self.count = ElidedLabel(bold=True)
        self.table = ObjectTableView()
        self.table.row_chosen.connect(controller.go_to)
        self.table.column_chosen.connect(self._on_sort)
        self.column = combo_box("The column of the histogram and of the colours")
        self.column.activated.connect(self._on_column)
        self.colour_box = QCheckBox("Colour")
        self.colour_box.setToolTip("Colour the objects by this column, as the histogram's bars are")
        self.colour_box.clicked.connect(self._on_marks)
        self.points_box = QCheckBox("Points")
        self.points_box.setToolTip("Show a point on each object, which stays visible zoomed out")
        self.points_box.clicked.connect(self._on_marks)
        self.save_button = button("Save", "Save the table as CSV or Parquet", self._ask_for_path)
        self.notes = changing_label(wraps=True)
        self.error = error_label()

        self.form = QWidget()
        form = column_in(self.form, spacing=4)
        add(form, row(*self.scope_buttons.values()), self.region)
        add(form, row(plain_label("Intensity"), self.intensity, stretch=1))
        self.results = QWidget()
        results = column_in(self.results, spacing=4)
        self._plot_slot = QVBoxLayout()
        add(results, row(self.count, self.save_button, stretch=0), self.table)
        add(results, row(self.column, self.colour_box, self.points_box, stretch=0), self._plot_slot)
        results.setStretch(1, 1)
        column = column_in(self, spacing=4)
        # What changes in height comes after the table, whose rows so stay under the pointer.
        add(column, self.form, self.advice, self.job, self.results, self.notes, self.error)
        column.setStretchFactor(self.results, 1000)
        column.addStretch(1)

        controller.changed.connect(self._show)
        self._hook_viewer()

    def refresh(self) -> None:
        self.controller.choices.layer = self.state.layer
        self.controller.choices.view = self.state.view
        # The list of layers may be in the middle of a change.
        self._update_soon.start()

    def showEvent(self, event: object) -> None:
        if self.plot is None:
            from chunkplan._viewer.widgets.plots import HistogramPlot

            self.plot = HistogramPlot()
            self._plot_slot.addWidget(self.plot)
        self.controller.choices.is_tab_shown = True
        self._show()
        self._update_soon.start()

    def hideEvent(self, event: object) -> None:
        self.controller.choices.is_tab_shown = False
        self._update_soon.start()

    def changeEvent(self, event: QEvent | None) -> None:
        # napari changes its theme and its font size by setting a style sheet.
        if event is not None and event.type() in (QEvent.Type.StyleChange, QEvent.Type.FontChange):
            self._style = None

    # From the controller

    def _show(self) -> None:
        if not self.isVisible():
            return
        controller = self.controller
        choices = controller.choices
        table = controller.table
        self.form.setVisible(controller.site is not None)
        self.scope_buttons[choices.scope].setChecked(True)
        self._show_region()
        self._show_intensities()
        show_message(self.advice, controller.advice)
        self.job.refresh()
        follows = controller.request is not None and not controller.must_be_asked
        self.results.setVisible(table is not None or (follows and controller.failure is None))
        self.count.setText(self._count_text())
        colour = f"color: {ERROR_COLOUR};" * controller.is_outdated
        restyle(self.count, f"background: transparent; font-weight: bold; {colour}")
        self.save_button.setEnabled(controller.is_current)
        self._show_table(table)
        self.colour_box.setChecked(choices.is_coloured)
        self.points_box.setChecked(choices.shows_points)
        self._show_plot()
        notes = [*self._notes_on(table), thinning_note(controller.dots, "points"), controller.news]
        show_message(self.notes, "\n".join(filter(None, notes)))
        show_message(self.error, controller.error_text)

    def _count_text(self) -> str:
        controller = self.controller
        if (table := controller.table) is None or not controller.is_current:
            if controller.must_be_asked or controller.failure is not None:
                return "Outdated"
            _, share = controller.progress or ("", 0)
            doing = "Outdated: measuring again…" if controller.is_outdated else "Measuring…"
            return f"{doing} {share:.0%}" if share else doing
        place = _PLACES[controller.choices.scope]
        place = "in the earlier view" if controller.is_of_earlier_view else place
        return f"{count_text(len(table), 'object')} {place}"

    def _notes_on(self, table: ObjectTable | None) -> Iterator[str]:
        if table is None:
            return
        if self.controller.must_be_asked and not self.controller.is_current:
            what = "The objects or the image have" if self.controller.is_outdated else "The box has"
            yield f"{what} changed since this was measured."
            return
        if count := table.partial_count:
            verb = "is" if count == 1 else "are"
            yield f"{count:,} of them {verb} cut or unknown, and only partly measured."
        if table.skipped_passes:
            yield _PROVISIONAL
        yield table.note

    def _show_table(self, table: ObjectTable | None) -> None:
        controller = self.controller
        choices = controller.choices
        # A new table is not shown before it is sorted, or its rows would jump.
        awaits_order = (
            table is not None and choices.sorted_by in table.columns and not controller.order
        )
        if not awaits_order:
            name = controller.selected
            selected = None if table is None or name is None else table.row_of(name)
            self.table.show_table(table, controller.order, selected)
        self.table.setEnabled(not controller.is_outdated and not awaits_order)
        self.table.show_sorting(choices.sorted_by, is_descending=choices.is_descending)
        if table is not None:
            names = [name for name in table.columns if name != STATUS]
            _fill(
                self.column,
                names,
                names.index(choices.column if choices.column in names else "area"),
            )

    def _show_plot(self) -> None:
        if (plot := self.plot) is None:
            return
        if (style := (self._viewer.theme, QFontInfo(self.font()).pixelSize())) != self._style:
            self._style = style
            self._plotted = ()
            plot.restyle(self._viewer.theme)
        controller = self.controller
        histogram = None if controller.is_outdated else controller.histogram
        values = (histogram, controller.choices.is_coloured)
        if values != self._plotted:
            self._plotted = values
            plot.draw(values if histogram is not None and len(histogram.counts) else None)
            if histogram is None:
                plot.caption.setText("")

    def _show_intensities(self) -> None:
        images = [each for each in self._viewer.layers if is_picture(each)]
        layers = [each for each in images if not isinstance(each, Labels)]
        self._intensities = [*Intensity, *layers]
        names = [*(each.value for each in Intensity), *(each.name for each in layers)]
        chosen = self.controller.choices.intensity
        _fill(
            self.intensity,
            names,
            self._intensities.index(chosen) if chosen in self._intensities else 0,
        )

    def _show_region(self) -> None:
        controller = self.controller
        is_shown = controller.choices.scope is Scope.BOX
        self.region.setVisible(is_shown)
        if (
            not is_shown
            or (site := controller.site) is None
            or (objects := controller.objects) is None
        ):
            return
        view = view_of(site.layer)
        info = objects.info()
        boxed = (info.shape, info.axes)
        self.region.set_pipeline(objects if view is None else view.shown, view)
        if boxed != self._boxed:
            self._boxed = boxed
            if view is not None:
                self.region.take_drawn({})
            self._on_region(self.region.region)

    # From the user

    def _hook_viewer(self) -> None:
        self._update_soon = debouncer(self, 0, self.controller.update)
        # The viewer may have been garbage collected by the time that Qt deletes this.
        on_press = self._viewer.mouse_drag_callbacks
        dims = self._viewer.dims.events
        camera = self._viewer.scene.camera.events
        hooks = [(each, self._on_sliders) for each in (dims.point, dims.order, dims.ndisplay)]
        hooks += [(each, self._on_camera) for each in (camera.center, camera.zoom)]
        on_press.append(self._on_press)
        for event, handler in hooks:
            event.connect(handler)

        def unhook() -> None:
            with contextlib.suppress(ValueError):
                on_press.remove(self._on_press)
            for event, handler in hooks:
                event.disconnect(handler)

        self.destroyed.connect(unhook)

    def _on_camera(self) -> None:
        self.controller.wake()

    def _on_sliders(self) -> None:
        self.controller.wake()
        # The colours of one plane must not lie over the next.
        if self.controller.layers:
            self._update_soon.start()

    def _on_press(self, viewer: Viewer, event: Any) -> Iterator[None]:
        """Pick on a click. napari resumes this generator at each move, with `event` updated."""
        if event.button != 1 or not self.isVisible():
            return
        start = tuple(event.pos)
        place = (event.position, event.view_direction)
        yield
        while event.type == "mouse_move":
            if abs(event.pos - start).sum() > _CLICK_PIXELS:
                return
            yield
        self.controller.pick(*place)

    def _on_scope(self, scope: Scope) -> None:
        self.controller.choose(scope=scope)

    def _on_region(self, region: Region | None) -> None:
        if region is not None and (axes := self.region.axes) is not None:
            self.controller.choices.box = Sight(ends_of(region.box, axes), ())
            self._update_soon.start()

    def _on_intensity(self, index: int) -> None:
        self.controller.choose(intensity=self._intensities[index])

    def _on_sort(self, column: str) -> None:
        choices = self.controller.choices
        is_descending = column == choices.sorted_by and not choices.is_descending
        self.controller.choose(sorted_by=column, is_descending=is_descending)

    def _on_column(self, index: int) -> None:
        self.controller.choose(column=self.column.itemText(index))

    def _on_marks(self) -> None:
        is_coloured = self.colour_box.isChecked()
        self.controller.choose(is_coloured=is_coloured, shows_points=self.points_box.isChecked())

    def _ask_for_path(self) -> None:
        if (site := self.controller.site) is not None:
            name = default_name(site.layer.name, is_copy=False).removesuffix(ZARR_ENDING)
            suggested = (self._folder or Path(get_save_history()[0])) / name
            ask_where_to_save(self, "Save the table", suggested, _FILE_KINDS, "csv", self._save)

    def _save(self, name: str) -> None:
        self._folder = Path(name).parent
        self.controller.save(Path(name))


class JobCard(Card):
    """What a long measurement would take, and then how far it has got."""

    def __init__(self, controller: MeasureController) -> None:
        super().__init__()
        self._controller = controller
        self.plan = changing_label(wraps=True)
        self.start_button = button("Measure", "", controller.start)
        self.cancel_button = button("Cancel", "What has been done is kept", controller.cancel)
        self.bar = QProgressBar()
        self.bar.setRange(0, PROGRESS_STEPS)
        self.doing = ElidedLabel()
        add(self.body, self.plan, self.start_button)
        add(self.body, row(self.bar, self.cancel_button, stretch=0), self.doing)

    def refresh(self) -> None:
        controller = self._controller
        progress = controller.progress if controller.must_be_asked else None
        has_failed = controller.failure is not None
        is_offered = progress is None and controller.must_be_asked and not controller.is_current
        plan = controller.plan or "Working out the plan…"
        show_message(self.plan, plan if is_offered and (controller.plan or not has_failed) else "")
        self.start_button.setVisible(is_offered or has_failed)
        self.start_button.setEnabled(has_failed or controller.plan is not None)
        self.start_button.setText("Try again" if has_failed else "Measure")
        for widget in (self.bar, self.cancel_button, self.doing):
            widget.setVisible(progress is not None)
        if progress is not None:
            self.doing.setText("Paused, in the Plan tab" if controller.is_paused else progress[0])
            self.bar.setValue(int(PROGRESS_STEPS * progress[1]))
        self.setVisible(progress is not None or is_offered or has_failed)


def _fill(combo: QComboBox, texts: list[str], index: int) -> None:
    """Give a list its entries. If they are the same, it may stay open."""
    with QSignalBlocker(combo):
        if texts != [combo.itemText(at) for at in range(combo.count())]:
            combo.clear()
            combo.addItems(texts)
        combo.setCurrentIndex(index)
