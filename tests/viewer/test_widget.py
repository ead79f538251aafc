"""The dock widget, opened from the Plugins menu and driven by clicks and keys."""

import enum
from typing import Literal

import numpy as np
import pytest
from napari.layers import Labels
from qtpy.QtCore import Qt

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer import frame, screen
from chunkplan._viewer.app import add_widget
from chunkplan._viewer.view import views_in
from chunkplan.ops._nuclei import FindNuclei
from tests.support.canvas import assert_shows_exact_values, screenshot, shown
from tests.support.probes import Gate, probe
from tests.support.reference import CORPUS, assert_close, gaussian, needs_corpus, noise

DATA = noise((6, 90, 100))


def test_pick_a_layer_add_ops_and_edit_them(slicing, viewer, user):
    assert not user.editor.op_palette.isEnabled()
    viewer.add_image(DATA, name="raw", scale=(2, 0.5, 0.5), units=["um"] * 3, colormap="green")
    viewer.add_image(DATA[:, :9], name="other", units=["um"] * 3)
    user.choose(user.editor.header.chooser, "raw")
    user.add("gaussian")
    view = user.widget.view
    assert (view.layers[0].name, view.layers[0].colormap.name) == ("raw result", "green")
    assert_close(shown(view)[0], gaussian(DATA, 2)[shown(view)[2]])

    user.type(0, "sigma", "1 um")
    assert_close(shown(view)[0], gaussian(DATA, (0.5, 2, 2))[shown(view)[2]])
    user.add("threshold")
    user.fill(1, "low", "59")
    user.press(1, "low", Qt.Key.Key_Up)
    assert view.pipeline.ops == (ops.Gaussian("1 um"), ops.Threshold(60))
    assert isinstance(view.layers[0], Labels)
    assert 0.2 < shown(view)[0].mean() < 0.8

    user.click(user.cards[0].remove_button)
    np.testing.assert_array_equal(shown(view)[0], (DATA >= 60)[shown(view)[2]])
    assert views_in(viewer) == [view]
    assert user.editor.header.chooser.currentText() == "raw"


def test_the_fields_of_one_s_own_op_become_controls(viewer, engine, user):
    class Side(enum.Enum):
        LEFT, RIGHT = 1, 2

    class Mine(cp.Op):
        amount: int = 3
        is_negative: bool = False
        mode: Literal["a", "b"] = "a"
        side: Side = Side.LEFT
        table: np.ndarray

        def apply(self, block):
            return block + self.amount

    table = np.arange(3)
    view = cp.show(cp.Pipeline(DATA, [Mine(table=table)], engine=engine), viewer)
    user.wait()
    user.press(0, "amount", Qt.Key.Key_Up)
    user.click(user.control(0, "is_negative"))
    user.press(0, "mode", Qt.Key.Key_Down)
    (op,) = view.pipeline.ops
    assert (op.amount, op.is_negative, op.mode, op.side) == (4, True, "b", Side.LEFT)
    assert op.table.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(shown(view)[0], DATA[shown(view)[2]] + 4)


def test_it_follows_a_pipeline_set_from_code_and_a_removed_layer(viewer, engine, user):
    view = cp.show(cp.Pipeline(DATA, [probe(Gate())], engine=engine), viewer)
    user.wait()
    view.pipeline = cp.Pipeline(DATA, [ops.Gaussian(3), ops.Threshold(7)], engine=engine)
    user.wait()
    assert [card.step.op for card in user.cards] == [ops.Gaussian(3), ops.Threshold(7)]
    assert list(view.pipeline.stats()) == ["source", "gaussian+threshold"]
    viewer.layers.clear()
    user.wait()
    assert (user.widget.view, user.cards) == (None, [])


def test_the_result_follows_its_input_layer(viewer, user, until):
    labels = viewer.add_labels(np.zeros((50, 60), np.uint8))
    user.add("gaussian")
    view = user.widget.view
    labels.paint((25, 30), 9)
    user.wait()
    assert_close(shown(view)[0], gaussian(labels.data, 2))
    labels.undo()
    user.wait()
    assert not shown(view)[0].any()
    before = view.pipeline
    labels.data[20:30] = 7
    until(lambda: view.pipeline is not before)
    user.wait()
    assert_close(shown(view)[0], gaussian(labels.data, 2))
    labels.translate = (5, 5)
    user.wait()
    labels.data = noise((70, 40))
    labels.scale, labels.rotate = (2, -1), 30
    viewer.reset_view()
    user.wait()
    assert_close(shown(view)[0], gaussian(labels.data, 2))
    np.testing.assert_allclose(view.layers[0].extent.world, labels.extent.world)
    viewer.layers.remove(labels)
    user.wait()
    assert user.widget.view is view


def test_a_view_outlives_the_widget(viewer, qtbot, settle, user):
    viewer.add_image(DATA)
    user.add("gaussian")
    view = user.widget.view
    viewer.window.remove_dock_widget(user.widget)
    user.widget.deleteLater()
    qtbot.wait(20)
    viewer.add_image(DATA)
    viewer.dims.set_current_step(0, 0)
    settle(view)
    assert_shows_exact_values(view)
    assert add_widget(viewer).view is view


@pytest.mark.usefixtures("no_stalls")
def test_the_sample_opens_the_demo(viewer, until, settle, monkeypatch):
    monkeypatch.setattr(screen, "ASK_AFTER_SECONDS", frame.ASK_AFTER_SECONDS)
    widget = add_widget(viewer)
    widget.editor.demo_button.click()
    cells, nuclei = viewer.layers
    until(lambda: widget.view and widget.view.overlay)
    view = widget.view
    assert not widget.editor.demo_button.isVisible()
    for each in views_in(viewer):
        settle(each)
    assert (view.layers, view.overlay, cells.visible) == ([nuclei], True, True)
    assert view.pipeline.stats()["find_nuclei"].mean_batch > 4
    assert (screenshot(viewer).min(axis=2) > 120).mean() > 0.02

    pixels, level, box = shown(view)
    assert level == 0
    alone = cp.Pipeline("synthetic://cells", [ops.Gaussian(1), FindNuclei(max_batch=3)])
    np.testing.assert_array_equal(pixels, alone.read(0, box))

    viewer.reset_view()
    settle(view)
    pixels, level, _ = shown(view)
    assert (level >= 4, view.question) == (True, None)
    assert 10 < pixels.mean() < 50


@needs_corpus
def test_real_nuclei_opened_as_an_ordinary_layer_equal_scipy(viewer, user):
    (layer,) = viewer.open(CORPUS / "xyz_8bit__nuclei_autothresh.tif")
    user.add("gaussian")
    view, expected = user.widget.view, gaussian(np.asarray(layer.data), 2)
    assert_close(shown(view)[0], expected[shown(view)[2]])
    assert_close(np.asarray(view.layers[0].data[0]), expected)


@needs_corpus
def test_a_real_plate_field_equals_scipy(viewer, engine, settle):
    import zarr

    path = CORPUS / "single-plane-hcs.zarr/E/07/0"
    view = cp.show(cp.Pipeline(path, [ops.Gaussian(2)], engine=engine), viewer)
    settle(view)
    pixels, level, box = shown(view)
    assert level == 0
    assert_close(pixels, gaussian(zarr.open_array(path / "0", mode="r")[:], (0, 2, 2))[box])


def test_a_result_on_another_grid_lies_over_its_input(viewer, user):
    data = noise((2, 6, 90, 100))
    place = {"scale": (1, 2, 0.5, 0.5), "translate": (0, 3, 40, -7), "rotate": 20}
    raw = viewer.add_image(data, **place)

    def assert_lies_at(first_voxel, step):
        (result,) = user.widget.view.layers
        for voxel in np.array([(0, 0, 0), (1, 5, 9)]):
            expected = raw.data_to_world((0, *(first_voxel + step * voxel)))[1:]
            actual = result.data_to_world((0, *voxel)[-result.ndim :])[-3:]
            np.testing.assert_allclose(actual, expected, atol=1e-9)

    user.add("downsample")
    assert_lies_at(0.5, 2)
    user.add("select_channel")
    user.fill(0, "factor", "3")
    assert_lies_at(1, 3)
    assert_shows_exact_values(user.widget.view)
    raw.translate = (0, 0, 5, 5)
    user.wait()
    assert_lies_at(1, 3)
    for _ in range(2):
        user.click(user.cards[-1].remove_button)
    assert_lies_at(0, 1)
