"""The Export tab, driven by clicks and keys."""

import threading

import numpy as np
import pytest
import tifffile
import zarr
from qtpy.QtWidgets import QPushButton

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.export import tasks_in
from chunkplan._viewer.widgets.export_tab import default_name, folder_beside
from tests.support.canvas import look_at
from tests.support.probes import probe, wait_until
from tests.support.reference import assert_close, gaussian, noise
from tests.viewer.mouse import open_tab

pytestmark = pytest.mark.usefixtures("no_prefetch")


@pytest.fixture
def tab(user):
    return user.widget.export_tab


@pytest.fixture
def start(user, tab, until):
    def press(text):
        button = tab.plan.start_button
        until(lambda: button.isEnabled() and button.text() == text)
        user.click(button)
        return list(tab.cards.values())[-1]

    return press


def stored(folder, array):
    zarr.create_array(folder / "cells.zarr", data=array, chunks=(1, 128, 128))
    return folder / "cells.zarr"


def exported(path):
    group = zarr.open_group(path, mode="r")
    (pyramid,) = group.attrs.get("ome", group.attrs)["multiscales"]
    return group[pyramid["datasets"][0]["path"]][...]


def cancel_buttons_in_the_activity_dock(viewer):
    buttons = viewer.window._qt_window._activity_dialog.findChildren(QPushButton)
    return [each for each in buttons if not each.isHidden()]


def test_a_result_is_planned_exported_replaced_and_opened(
    viewer, engine, user, tab, start, until, notices, tmp_path
):
    array, path = noise((6, 90, 100)), tmp_path / "cells-result.ome.zarr"
    cp.show(cp.Pipeline(stored(tmp_path, array), [ops.Gaussian(2)], engine=engine), viewer)
    user.wait()
    open_tab(user, "Export")
    until(tab.plan.start_button.isEnabled)
    assert (tab.destination.path, tab.plan.rows.isVisible()) == (path, True)
    assert [each.name for each in tmp_path.iterdir()] == ["cells.zarr"]
    place = tab.plan.start_button.geometry()
    until(start("Export").open_button.isVisible)
    until(lambda: "This same export is there" in tab.plan.rows.text())
    assert tab.plan.start_button.geometry() == place
    assert_close(exported(path), gaussian(array, 2))

    user.enter(tab.destination.name, "cells.zarr/inside")
    assert not tab.plan.start_button.isEnabled()
    until(tab.plan.error.isVisible)
    user.enter(tab.destination.name, "cells.h5")
    assert "cannot be written as .h5" in tab.plan.error.text().replace("\N{ZERO WIDTH SPACE}", "")
    user.enter(tab.destination.name, "cells-result")
    (result,) = user.widget.view.layers
    result.rotate = 30
    until(tab.plan.error.isVisible)
    result.rotate, result.scale = 0, (4, 2, 2)
    user.enter(tab.region.ends["y"][1], "49")
    user.choose(tab.destination.format, tab.destination.format.itemText(1))
    card = start("Replace")
    until(card.open_button.isVisible)
    assert zarr.open_group(path, mode="r").metadata.zarr_format == 2
    assert cp.open(path).info().voxel_size == (4, 2, 2)
    user.click(card.open_button)
    assert_close(np.asarray(viewer.layers[-1].data[0]), gaussian(array, 2)[:, :50])
    assert notices == [f"Exported {path}"] * 2
    notices.clear()


def test_the_format_and_the_name_follow_each_other(
    viewer, engine, user, tab, start, until, notices, tmp_path
):
    array = noise((3, 40, 50))
    cp.show(cp.Pipeline(stored(tmp_path, array), [ops.Threshold(100)], engine=engine), viewer)
    user.wait()
    open_tab(user, "Export")
    form = tab.destination
    user.enter(form.name, "a.TIFF")
    assert form.format.currentText().startswith("OME-TIFF")
    user.choose(form.format, form.format.itemText(1))
    assert (form.name.text(), form.version) == ("a.ome.zarr", "0.4")
    user.choose(form.format, form.format.itemText(2))
    assert form.name.text() == "a.ome.tif"
    user.enter(form.name, "bare")
    until(start("Export").open_button.isVisible)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "bare.ome.tif"), array >= 100)
    notices.clear()


def test_an_export_yields_to_the_screen_and_is_resumed_after_cancel(
    viewer, engine, gate, user, tab, start, until, notices, tmp_path
):
    gate.open()
    array = noise((24, 128, 128))
    p = cp.Pipeline(stored(tmp_path, array), [probe(gate, slots=1)], (1, 128, 128), engine=engine)
    view = cp.show(p, viewer)
    look_at(viewer, (64, 64), 2)
    user.wait()
    open_tab(user, "Export")
    tab.destination.checks_seams.click()
    until(tab.plan.start_button.isEnabled)
    gate.shut()
    calls = len(gate.calls)
    card = start("Export")
    until(lambda: len(gate.calls) > calls)
    plane = max(set(range(24)) - {each[0] for each in gate.starts})
    viewer.dims.set_current_step(0, plane)
    until(lambda: view.live.screen._claims and not view.done and not view.refresh_timer.is_awake)
    gate.let_one_through()
    gate.wait_for_calls(calls + 2)
    assert gate.starts[-1] == (plane, 0, 0)
    gate.let_one_through()

    until(lambda: cancel_buttons_in_the_activity_dock(viewer))
    cancel_buttons_in_the_activity_dock(viewer)[0].click()
    until(lambda: card.note.text() == "Cancelled.")
    assert not card.task.request.path.exists()
    gate.open()
    until(tab.plan.start_button.isEnabled)
    gate.shut()
    task = start("Resume").task
    view.pipeline = p.with_ops([])
    viewer.window.remove_dock_widget(user.widget)
    viewer.layers.clear()
    gate.open()
    until(lambda: task.status.outcome)
    np.testing.assert_array_equal(exported(task.request.path), array + 1)
    assert [each.split()[-1] for each in notices] == ["cancelled.", str(task.request.path)]
    notices.clear()


def test_an_ordinary_layer_is_exported_as_it_is_painted_now(
    viewer, user, tab, start, until, notices, tmp_path
):
    labels = viewer.add_labels(np.zeros((40, 50), np.uint8), name="a long name " * 6 + "mask")
    user.wait()
    user.enter(tab.destination.folder, "<b>cells</b>")
    assert "&lt;b&gt;cells" in tab.destination.folder.toolTip()
    user.enter(tab.destination.folder, str(tmp_path))
    open_tab(user, "Export")
    until(tab.plan.start_button.isEnabled)
    assert "…" in tab.heading.shown
    assert tab.heading.shown.endswith("mask")
    labels.paint((20, 20), 3)
    card = start("Export")
    until(card.open_button.isVisible)
    np.testing.assert_array_equal(exported(card.task.request.path), labels.data)
    notices.clear()


def test_closing_the_window_stops_an_export(
    viewer, engine, gate, user, tab, start, until, tmp_path
):
    gate.open()
    source = stored(tmp_path, noise((24, 128, 128)))
    cp.show(cp.Pipeline(source, [probe(gate)], (1, 128, 128), engine=engine), viewer)
    user.wait()
    open_tab(user, "Export")
    until(tab.plan.start_button.isEnabled)
    gate.shut()
    start("Export")
    until(lambda: gate.inside and cancel_buttons_in_the_activity_dock(viewer))
    assert viewer.window._task_status_manager.get_status() == [
        "Chunkplan: exporting cells-result.ome.zarr"
    ]
    viewer.close()
    wait_until(lambda: all(each.name != "chunkplan-export" for each in threading.enumerate()))
    assert not tasks_in(viewer)
    assert not (tmp_path / "cells-result.ome.zarr").exists()


def test_the_suggested_place_is_outside_the_source(tmp_path):
    zarr.create_group(tmp_path / "plate").create_array("well/0", data=noise((4, 4)))
    assert folder_beside(cp.open(tmp_path / "plate/well/0")) == tmp_path
    assert folder_beside(cp.open(noise((4, 4)))) is None
    assert default_name("../a b.ome.zarr", is_copy=True) == "a-b-copy.ome.zarr"
