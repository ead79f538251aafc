"""The Pipeline tab, driven by clicks and keys."""

import threading

import numpy as np
from pydantic import Field, create_model
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QEnterEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QLabel, QWidget
from skimage.filters import threshold_otsu

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.app import add_widget
from chunkplan._viewer.widgets import auto, controller
from chunkplan._viewer.widgets.parts import scroll_area_of
from chunkplan.ops._fields import Size
from tests.support.canvas import look_at, shown
from tests.support.probes import Gate, probe
from tests.support.reference import noise
from tests.viewer.user import CTRL, LEFT

DATA = noise((90, 100))
Key, SHIFT = Qt.Key, Qt.KeyboardModifier.ShiftModifier
WRAP = Qt.TextFlag.TextWordWrap


class Plus(cp.Op):
    amount: int = Field(1, ge=0, le=50)

    def apply(self, block):
        return block + self.amount


class Half(cp.Op):
    def apply(self, block):
        return block // 2


def test_steps_are_added_moved_skipped_viewed_and_undone(viewer, engine, user, qtbot):
    view = cp.show(cp.Pipeline(DATA, [Plus(4), Half()], engine=engine), viewer)
    viewer.add_image(DATA, name="other")
    user.wait()
    toolbar, palette = user.editor.toolbar, user.editor.op_palette
    assert not toolbar.undo_button.isEnabled()
    assert not user.cards[0].up_button.isEnabled()

    qtbot.keyClicks(palette.search, "your own")
    for key in (Key.Key_Down, Key.Key_Down, Key.Key_Up, Key.Key_Escape):
        assert palette.list.count() == 2
        qtbot.keyClick(palette.search, key)
    assert palette.list.item(0).text() == "Smooth"
    qtbot.keyClicks(palette.search, "your own")
    qtbot.keyClick(palette.search, Key.Key_Down)
    qtbot.keyClick(palette.search, Key.Key_Return)
    qtbot.keyClicks(palette.search, "plus")
    row = palette.list.visualItemRect(palette.list.item(0))
    qtbot.mouseClick(palette.list.viewport(), LEFT, pos=row.center())
    history = [(Plus(4), Half()), (Plus(4), Half(), Half()), (Plus(4), Half(), Half(), Plus(1))]
    assert user.ops == history[-1]
    for button, expected in [
        (user.cards[2].remove_button, (Plus(4), Half(), Plus(1))),
        (user.cards[0].down_button, (Half(), Plus(4), Plus(1))),
        (user.cards[3].up_button, (Half(), Plus(1), Plus(4))),
        (user.cards[1].enable_box, (Plus(1), Plus(4))),
    ]:
        user.click(button)
        history.append(expected)
        assert user.ops == expected
    assert [card.title.text() for card in user.cards] == ["1. Half", "2. Plus", "3. Plus"]
    assert user.cards[0].y() < user.cards[1].y() < user.cards[2].y()
    user.click(user.cards[1].view_button)
    np.testing.assert_array_equal(shown(view)[0], DATA + 1)

    user.choose(user.editor.header.chooser, "other")
    assert (user.cards, toolbar.undo_button.isEnabled()) == ([], False)
    user.choose(user.editor.header.chooser, view.layers[0].name)
    # A closed widget may live on, and still hear of the view.
    viewer.window.remove_dock_widget(closed := user.widget)
    qtbot.addWidget(closed)
    user.widget = add_widget(viewer)
    assert user.widget is not closed
    user.choose(user.editor.header.chooser, view.layers[0].name)
    assert [card.enable_box.isChecked() for card in user.cards] == [False, True, True]
    assert [card.view_button.isChecked() for card in user.cards] == [False, True, False]
    user.click(user.cards[1].view_button)
    assert user.ops == history[-1]

    for expected in history[-2::-1]:
        qtbot.keyClick(user.editor.op_palette.search, Key.Key_Z, CTRL)
        assert user.ops == expected
    qtbot.keyClick(user.editor, Key.Key_Z, CTRL | SHIFT)
    user.click(user.editor.toolbar.redo_button)
    user.click(user.editor.toolbar.undo_button)
    assert user.ops == history[1]
    user.fill(0, "amount", "12")
    assert not user.editor.toolbar.redo_button.isEnabled()
    user.press(0, "amount", Key.Key_Z, CTRL)
    assert (user.ops, user.control(0, "amount").text()) == (history[1], "4")


def test_a_drag_lands_as_it_goes_and_computes_only_from_its_op_on(
    slicing, viewer, engine, gate, user, until, qtbot, monkeypatch
):
    class Gated(Plus):
        def apply(self, block):
            gate.enter(self.amount)
            return block + self.amount

    monkeypatch.setattr(controller, "_REST_MILLISECONDS", 10**6)
    gate.open()
    view = cp.show(cp.Pipeline(DATA, [probe(before := Gate()), Gated()], engine=engine), viewer)
    user.wait()
    camera = viewer.scene.camera
    place, cards = (camera.center, camera.zoom), list(user.cards)
    with user.holding(1, "amount", 0.2) as move:
        user.wait()
        calls_before = len(before.calls)
        gate.shut()
        move(0.4)
        until(lambda: gate.inside)
        for share in (0.5, 0.6, 0.8):
            move(share)
            qtbot.wait(25)
        assert (user.ops[1].amount, user.control(1, "amount").text()) == (20, "40")
        np.testing.assert_array_equal(shown(view)[0], DATA + 1 + 10)
        gate.open()
        user.wait()
        np.testing.assert_array_equal(shown(view)[0], DATA + 1 + 40)
        move(1)
    assert user.ops[1] == Gated(50)
    user.wait()
    assert (gate.calls, len(before.calls)) == ([1, 10, 20, 40, 50], calls_before)
    assert ((camera.center, camera.zoom), user.cards) == (place, cards)

    user.drag(1, "amount", 1, 0.9, 0.6)
    for amount in (50, 1):
        user.click(user.editor.toolbar.undo_button)
        assert user.ops[1].amount == amount
    assert not user.editor.toolbar.undo_button.isEnabled()

    monkeypatch.setattr(controller, "_REST_MILLISECONDS", 1)
    gate.shut()
    with user.holding(1, "amount", 0.3) as move:
        until(lambda: gate.inside)
        move(0.7)
        until(lambda: user.ops[1].amount == 35)
    gate.open()
    user.wait()
    assert len(before.calls) == calls_before


def test_a_size_slides_in_voxels_or_in_the_image_s_unit(viewer, engine, user, qtbot):
    class Sized(cp.Op):
        sigma: Size = (1, 2, 2)

        def apply(self, block):
            return block

    source = cp.open(noise((6, 20, 20)), voxel_size=(2, 0.5, 0.5), units="um")
    cp.show(cp.Pipeline(source, [Sized()], engine=engine), viewer)
    user.wait()
    field = user.field(0, "sigma")
    user.drag(0, "sigma", 0, 0.5, 1)
    assert user.ops[0].sigma == (15, 30, 30)
    user.fill(0, "sigma", "4")
    user.click(field.unit_button)
    assert (user.ops[0].sigma, field.unit_button.text()) == ("2 um", "µm")
    qtbot.keyClick(field.slider, Key.Key_Right)
    user.wait()
    assert user.ops[0].sigma == "2.1 um"
    user.fill(0, "sigma", "100 um")
    assert (user.ops[0].sigma, field.slider.value()) == ("100 um", field.slider.maximum())
    user.click(field.unit_button)
    assert user.ops[0].sigma == (50, 200, 200)


def test_auto_and_the_slider_go_by_the_op_s_input_on_screen(viewer, user, monkeypatch):
    data = noise((600, 600)) // 4
    data[:, ::2] += 60
    data[:256, :256] += 100
    threads, read = set(), auto.read_values
    monkeypatch.setattr(
        auto,
        "read_values",
        lambda *a, **k: threads.add(threading.current_thread()) or read(*a, **k),
    )
    viewer.add_image(data)
    user.add("threshold")
    view, card = user.widget.view, user.cards[0]
    everywhere = ops.Threshold(threshold_otsu(data) + 1)
    assert user.ops == (everywhere,)
    assert (user.field(0, "low").stops[0], user.field(0, "low").stops[-1]) == (0, data.max())

    look_at(viewer, (100, 100), 8)
    user.wait()
    seen = data[view.plan.box.slices]
    QApplication.sendEvent(card, QEnterEvent(QPointF(), QPointF(), QPointF()))
    user.wait()
    assert (user.ops, user.field(0, "low").stops[0]) == ((everywhere,), seen.min())
    user.click(card.auto_button)
    assert user.ops == (ops.Threshold(threshold_otsu(seen) + 1),) != (everywhere,)
    user.click(user.editor.toolbar.undo_button)
    assert user.ops == (everywhere,)

    user.add("normalize")
    assert "Auto: the percentiles 1 and 99 are both 1" in user.cards[1].error.text()
    user.click(card.enable_box)
    user.enter(user.cards[1].percentiles, "90, 10")
    assert "must rise" in user.cards[1].error.text()
    user.enter(user.cards[1].percentiles, "10, 90")
    assert user.ops == (ops.Normalize(*np.percentile(seen, (10, 90))),)
    assert not user.cards[1].error.isVisible()
    assert threading.main_thread() not in threads


def test_a_word_is_typed_or_chosen_and_the_card_shows_its_number(
    viewer, engine, user, until, notices
):
    view = cp.show(cp.Pipeline(DATA, [ops.Threshold(5)], engine=engine), viewer)
    user.wait()
    low, otsu = user.field(0, "low"), threshold_otsu(DATA)
    user.click(low.word_button)
    for key in (Key.Key_Down, Key.Key_Return):
        QTest.keyClick(low.word_menu, key)
    user.wait()
    assert user.ops == (ops.Threshold("otsu"),)
    np.testing.assert_array_equal(shown(view)[0], otsu < DATA)
    until(lambda: low.found_label.text() == f"Found: {otsu + 1}")

    user.fill(0, "low", "89 %")
    user.press(0, "low", Key.Key_Up)
    assert user.ops == (ops.Threshold("90%"),)
    until(lambda: low.found_label.text() == f"Found: {np.percentile(DATA, 90):.5g}")
    user.drag(0, "low", 0.3, 0.2)
    assert isinstance(user.ops[0].low, float)
    assert not low.found_label.isVisible()

    user.fill(0, "high", "0%")
    until(lambda: "further apart" in user.cards[0].error.text())
    until(lambda: notices)
    notices.clear()


def test_a_size_filter_is_dragged_in_voxels_and_in_the_image_s_unit(viewer, engine, user):
    mask = np.zeros((40, 40), np.uint8)
    mask[2:4, 2:4] = mask[10:30, 10:30] = 1
    source = cp.open(mask, voxel_size=0.5, units="um", kind="mask")
    view = cp.show(cp.Pipeline(source, engine=engine), viewer)
    user.add("size_filter")
    assert not user.control(0, "connectivity").isVisible()
    user.drag(0, "min", 0.1, 0.3)
    assert 100 < user.ops[0].min < 400
    assert np.count_nonzero(shown(view)[0]) == 400
    user.fill(0, "min", "8")
    user.click(user.field(0, "min").unit_button)
    user.press(0, "min", Key.Key_Down)
    assert (user.ops[0].min, user.field(0, "min").unit_button.text()) == ("1.9 um^2", "µm²")
    user.drag(0, "min", 0.5, 0)
    assert user.ops[0].min == "0.25 um^2"
    assert np.count_nonzero(shown(view)[0]) == 404


def test_a_value_typed_while_auto_is_at_work_wins(viewer, engine, gate, user, qtbot, until):
    gate.open()
    view = cp.show(cp.Pipeline(DATA, [probe(gate), ops.Threshold(5)], engine=engine), viewer)
    user.wait()
    gate.shut()
    qtbot.mouseClick(user.cards[1].auto_button, LEFT)
    until(lambda: gate.inside)
    user.control(1, "low").selectAll()
    qtbot.keyClicks(user.control(1, "low"), "7")
    gate.open()
    user.wait()
    assert view.pipeline.ops[1] == ops.Threshold(7)


def test_a_fault_is_marked_where_it_lies_and_the_last_good_pipeline_stays(viewer, engine, user):
    steps = [ops.Gaussian(0), ops.Threshold(50, 90)]
    layer = cp.show(cp.Pipeline(DATA, steps, engine=engine), viewer).layers[0]
    user.wait()

    def marks():
        labels = user.editor.findChildren(QLabel)
        return [each for each in labels if "#D55E00" in each.styleSheet() and each.isVisible()]

    good = user.widget.view.pipeline
    assert not user.control(0, "truncate").isVisible()
    user.click(user.cards[0].more_button)
    for number, name, text, cause in [
        (0, "sigma", "-3", "not negative"),
        (0, "sigma", "wide", "a size is"),
        (0, "sigma", "", "sigma is required"),
        (0, "sigma", "1 um", "no unit of length"),
        (0, "sigma", "1, 2, 3", "has 3 values"),
        (0, "sigma", "1e6", "halo"),
        (0, "truncate", "0", "greater than 0"),
        (1, "high", "20", "is below low"),
    ]:
        user.fill(number, name, text)
        assert marks() == [user.field(number, name).error]
        assert (cause in marks()[0].text(), user.control(number, name).text()) == (True, text)
        assert user.widget.view.pipeline is good
        user.press(number, name, Key.Key_Z, CTRL)
        assert not marks()

    user.add("select_channel")
    assert marks() == [user.cards[2].error]
    user.click(user.cards[2].up_button)
    assert marks() == [user.cards[1].error]
    user.click(user.cards[1].enable_box)
    assert (marks(), user.widget.view.pipeline, layer in viewer.layers) == ([], good, True)


def test_every_card_fits_and_tab_goes_from_top_to_bottom(viewer, engine, user, qtbot, until):
    long = "a_name_that_goes_on_" * 6
    wordy = create_model(long, __base__=Half, **{long: (float, 1.0)})
    view = cp.show(cp.Pipeline(DATA, [wordy(), Plus(3)], engine=engine), viewer)
    view.layers[0].name = long
    user.wait()
    width, area = user.widget.width(), scroll_area_of(user.editor)
    user.fill(0, long, long)
    for name in ops.__all__[:-1]:
        qtbot.keyClicks(user.editor.op_palette.search, name)
        qtbot.keyClick(user.editor.op_palette.search, Key.Key_Return)
        assert user.cards[-1].step.cls is getattr(ops, name)
        qtbot.mouseClick(user.cards[-1].more_button, LEFT)
    user.click(user.editor.source_panel.toggle)
    assert user.widget.width() == width
    for part in filter(QWidget.isVisible, user.editor.findChildren(QWidget)):
        assert part.mapTo(area, QPoint(part.width(), 0)).x() <= area.viewport().width(), part
        if isinstance(part, QLabel) and part.wordWrap():
            wrapped = part.fontMetrics().boundingRect(part.rect(), WRAP, part.text())
            assert wrapped.width() <= part.width(), part.text()

    amount = user.field(1, "amount")
    user.widget.activateWindow()
    amount.widget.setFocus()
    until(amount.widget.hasFocus)
    qtbot.keyClick(amount.widget, Key.Key_Tab)
    assert amount.slider.hasFocus()
    qtbot.keyClick(amount.slider, Key.Key_Tab)
    assert user.cards[2].enable_box.hasFocus()
