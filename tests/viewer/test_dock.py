"""The dock as a whole: getting started, the wheel and the status line."""

import numpy as np
import pytest
import tifffile
import zarr
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import QApplication, QComboBox, QLineEdit, QSlider, QSpinBox, QWidget

import chunkplan as cp
from chunkplan import ops
from chunkplan._kernels import cache
from tests.support.canvas import shown
from tests.support.probes import probe
from tests.support.reference import noise
from tests.viewer.mouse import open_tab

pytestmark = pytest.mark.usefixtures("no_prefetch")

VALUE_OF = {
    QComboBox: QComboBox.currentIndex,
    QSpinBox: QSpinBox.value,
    QSlider: QSlider.value,
    QLineEdit: QLineEdit.text,
}


def turn_wheel(control, notches):
    still = (Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
    turn = (QPointF(), QPointF(), QPoint(), QPoint(0, 120 * notches), *still)
    QApplication.sendEvent(control, QWheelEvent(*turn, Qt.ScrollPhase.NoScrollPhase, False))


def test_the_wheel_scrolls_each_tab_and_changes_no_value_even_in_focus(viewer, engine, user, until):
    chain = [ops.Scale(2), ops.Cast("uint16")]
    view = cp.show(cp.Pipeline(noise((3, 40, 1100)), chain, engine=engine), viewer)
    user.wait()
    open_tab(user, "Plan")
    user.click(user.widget.plan_tab.what_if.whole_button)
    user.widget.activateWindow()
    tried = set()
    for title in ("Pipeline", "Plan", "Engine", "Export"):
        open_tab(user, title)
        area = user.widget.tabs.currentWidget()
        area.widget().setMinimumHeight(3000)
        until(area.verticalScrollBar().maximum)
        for kind, value_of in VALUE_OF.items():
            for control in filter(QWidget.isVisible, area.findChildren(kind)):
                if not control.isEnabled() or isinstance(control.parent(), QSpinBox):
                    continue
                control.setFocus()
                until(control.hasFocus)
                before = value_of(control)
                for notches in (1, -1):
                    area.verticalScrollBar().setValue(500)
                    turn_wheel(control, notches)
                    assert value_of(control) == before, (title, control)
                    # A line ignores the wheel, and Qt then passes a real one on by itself.
                    assert kind is QLineEdit or area.verticalScrollBar().value() != 500
                tried.add((title, kind))
    assert {title for title, kind in tried if kind is QComboBox} == {
        "Pipeline",
        "Plan",
        "Engine",
        "Export",
    }
    assert {kind for _, kind in tried} == set(VALUE_OF)
    assert view.pipeline.ops == tuple(chain)


def test_files_and_folders_are_opened_by_mouse_and_come_into_view(viewer, user, until, tmp_path):
    deep, shallow, panel = noise((40, 20, 30)), noise((5, 20, 30)), user.editor.source_panel
    tifffile.imwrite(tmp_path / "deep.tif", deep)
    zarr.create_array(tmp_path / "shallow.zarr", data=shallow)
    (tmp_path / "notes.txt").write_text("no image")

    user.answer(panel.file_button, tmp_path / "notes.txt")
    until(panel.error.isVisible)
    assert "notes.txt" in panel.error.text().replace("\N{ZERO WIDTH SPACE}", "")
    user.answer(panel.file_button, tmp_path / "deep.tif")
    until(lambda: user.editor.header.chooser.currentText() == "deep.tif")
    assert not panel.error.isVisible()
    assert viewer.dims.point[0] > len(shallow)
    user.answer(panel.folder_button, tmp_path / "shallow.zarr")
    until(lambda: user.editor.header.chooser.currentText() == "shallow.zarr")
    user.add("invert")
    np.testing.assert_array_equal(shown(user.widget.view)[0].squeeze(), ~shallow[2])


def test_the_status_says_when_the_wait_is_for_a_compile(viewer, engine, gate, user, until):
    cp.show(cp.Pipeline(noise((20, 30)), [probe(gate)], engine=engine), viewer)
    with cache.compiling():
        until(lambda: "compiling" in user.widget.status.text())
    until(lambda: "to go" in user.widget.status.text())
    gate.open()
    until(lambda: "done" in user.widget.status.text())
