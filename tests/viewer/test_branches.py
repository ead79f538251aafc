"""Views of pipelines that read others, pool their levels or have a field."""

import gc
import threading
import weakref

import numpy as np
import pytest
from napari.layers import Labels, Vectors

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.view import views_in
from chunkplan.ops import _model
from tests.support.canvas import (
    assert_shows_exact_values,
    painted,
    screenshot,
    shown,
    states_on_canvas,
)
from tests.support.networks import convolutions, run_whole
from tests.support.probes import Gate, probe
from tests.support.reference import assert_close, gaussian, noise, texture

DATA = noise((90, 100))


def test_replacing_a_name_updates_the_views_that_read_it(slicing, viewer, settle, engine, notices):
    def name_a(*chain, source=DATA):
        cp.Pipeline(source, chain, name="a", engine=engine)

    name_a(ops.Scale(2))
    view = cp.show(p := cp.Pipeline("dataset://a", [ops.Add(DATA)], engine=engine), viewer)
    settle(view)
    name_a(ops.Scale(3))
    assert not view.done
    settle(view)
    assert view.pipeline is p
    np.testing.assert_array_equal(shown(view)[0], 4.0 * DATA)
    np.testing.assert_array_equal(view.layers[0].data[0].compute(), 4.0 * DATA)

    name_a(source=DATA[1:])
    settle(view)
    assert "keeps its last result, because now the grids do not match" in notices.pop()
    np.testing.assert_array_equal(shown(view)[0], 4.0 * DATA)
    name_a()
    settle(view)
    np.testing.assert_array_equal(shown(view)[0], 2.0 * DATA)


def test_a_name_does_not_keep_a_pipeline_whose_layer_has_gone(viewer, settle, until, engine):
    view = cp.show(cp.Pipeline(DATA, name="a", engine=engine), viewer)
    settle(view)
    pipeline = weakref.ref(view.pipeline)
    viewer.layers.clear()
    del view
    until(lambda: gc.collect() is None or pipeline() is None)


def test_a_result_as_the_widget_s_input_is_chained_and_followed(viewer, user, settle):
    viewer.add_image(DATA, name="raw", scale=(2, 2))
    user.add("gaussian")
    smooth = user.widget.view
    user.choose(user.editor.header.chooser, "raw result")
    user.click(user.editor.header.input_button)
    assert not user.cards
    user.add("threshold")
    user.fill(0, "low", "60")
    mask = user.widget.view
    assert (mask is not smooth, isinstance(mask.layers[0], Labels)) == (True, True)
    assert user.editor.header.chooser.currentText() == "raw result result"
    assert [*mask.pipeline.stats()] == ["source", "gaussian", "threshold"]
    assert mask.pipeline.stats()["gaussian"].blocks == 1

    user.choose(user.editor.header.chooser, "raw result")
    user.fill(0, "sigma", "0.5")
    settle(mask)
    np.testing.assert_array_equal(shown(mask)[0], smooth.pipeline.read() >= 60)
    assert_close(smooth.pipeline.read(), gaussian(DATA, 0.5))

    user.add("mask")
    user.pick(1, "mask", "raw result result")
    assert "in the cycle" in user.field(1, "mask").error.text()
    assert len(smooth.pipeline.ops) == 1

    viewer.layers["raw"].rotate = 30
    user.wait()
    np.testing.assert_allclose(mask.layers[0].rotate, viewer.layers["raw"].rotate)

    viewer.layers.remove("raw result")
    settle(mask)
    assert_shows_exact_values(mask)


def test_a_layer_is_picked_as_a_further_input_and_followed(viewer, user):
    viewer.add_image(DATA, name="raw")
    labels = viewer.add_labels(np.zeros(DATA.shape, np.uint8), name="painted")
    user.choose(user.editor.header.chooser, "raw")
    user.add("mask")
    assert user.control(0, "mask").currentText() == "choose a layer"
    assert "choose an image" in user.field(0, "mask").error.text()
    user.pick(0, "mask", "painted")
    assert not shown(user.widget.view)[0].any()
    labels.paint((40, 40), 3)
    user.wait()
    np.testing.assert_array_equal(shown(user.widget.view)[0], DATA * (labels.data > 0))
    assert labels.data.any()
    user.fill(0, "fill", "9")
    assert shown(user.widget.view)[0][0, 0] == 9
    labels.name = "renamed"
    user.wait()
    assert user.control(0, "mask").currentText() == "renamed"


def test_a_result_follows_its_inputs_once_they_agree_again(viewer, user, until, notices):
    a, b = viewer.add_image(DATA, name="a"), viewer.add_image(DATA[1:], name="b")
    user.choose(user.editor.header.chooser, "a")
    user.add("subtract")
    user.pick(0, "other", "a")
    view = user.widget.view
    a.scale = (2, 2)
    until(lambda: view.pipeline.info().voxel_size == (2, 2))

    user.pick(0, "other", "b")
    assert "do not match" in user.field(0, "other").error.text()
    b.data, b.scale = DATA // 2, (2, 2)
    until(lambda: not user.field(0, "other").error.text())
    a.scale = (3, 3)
    until(lambda: notices)
    assert "no longer follows a: the grids do not match" in notices.pop()
    b.scale = (3, 3)
    until(lambda: tuple(view.layers[0].scale) == (3, 3))
    user.wait()
    np.testing.assert_array_equal(view.pipeline.read(), DATA - DATA // 2)


def test_a_movie_is_registered_from_the_widget_alone(viewer, user):
    fixed = texture((96, 96))
    movie = np.array([np.roll(fixed, t, 1) for t in range(3)])
    viewer.add_image(fixed, name="fixed")
    viewer.add_image(movie, name="moving", axis_labels=tuple("tyx"))
    user.choose(user.editor.header.chooser, "moving")
    user.add("block_match")
    user.pick(0, "fixed", "fixed")
    assert (len(user.widget.view.layers), viewer.dims.nsteps[0]) == (2, 3)
    user.click(user.editor.header.input_button)
    user.add("warp")
    user.pick(0, "field", "y shift of moving result")
    assert len(views_in(viewer)) == 2
    assert abs(user.widget.view.pipeline.read() - fixed)[..., 24:72].max() < 0.1


def test_a_model_is_chosen_by_its_path(viewer, user, tmp_path, monkeypatch):
    path = convolutions(tmp_path / "net.onnx", ndim=2, side=36)
    viewer.add_image(DATA)
    user.add("model")
    assert "path is required" in user.field(0, "path").error.text()
    threads, load = [], _model.load
    monkeypatch.setattr(
        _model, "load", lambda p: threads.append(threading.current_thread()) or load(p)
    )
    user.fill(0, "path", str(path))
    assert threads[0] is not threading.main_thread()
    pixels, _, box = shown(user.widget.view)
    assert_close(pixels, run_whole(convolutions(path, ndim=2), DATA[None], 2)[box])
    other = convolutions(tmp_path / "other.onnx", ndim=2, side=36)
    user.answer(user.field(0, "path").browse_button, other)
    assert user.ops[0].path == other


def test_the_overlay_shows_the_blocks_that_a_finished_view_was_blended_from(viewer, settle, engine):
    view = cp.show(
        cp.Pipeline(0 * DATA, [probe(Gate(), overlap=2), ops.Scale(0)], 32, engine=engine), viewer
    )
    view.overlay = True
    view.inspector.set_options(stage_name="blocks:probe")
    settle(view)
    assert (painted(view).name, len(painted(view).held)) == (
        "blocks:probe",
        12,
    )
    assert states_on_canvas(viewer) == {"held"}


@pytest.mark.parametrize("is_warped", [False, True])
def test_a_field_is_shown_as_vectors(slicing, viewer, user, engine, is_warped):
    moving = texture((12, 96, 128))
    fixed, moving = (
        cp.open(each, voxel_size=(3, 1, 2)) for each in (np.roll(moving, (-2, 1), (1, 2)), moving)
    )
    field = cp.Pipeline(
        moving, [ops.BlockMatch(fixed, (6, 16, 16), (0, 3, 3), (6, 16, 8))], engine=engine
    )
    view = cp.show(
        cp.Pipeline(moving, [ops.Warp(field)], engine=engine) if is_warped else field, viewer
    )
    user.wait()
    viewer.reset_view()
    user.wait()
    steps, before = viewer.dims.nsteps[:-2], screenshot(viewer)
    user.widget.tabs.setCurrentIndex(1)
    user.click(user.widget.plan_tab.vectors_box)
    (arrows,) = (layer for layer in viewer.layers if isinstance(layer, Vectors))
    data = arrows.data[arrows.data[:, 1].any(axis=1)]
    starts, ends = (
        np.array([arrows.data_to_world(each)[-2:] for each in points])
        for points in (data[:, 0], data.sum(axis=1))
    )
    assert set(starts[:, 0].round(3)) == set(np.arange(7.5, 96, 16))
    assert set(starts[:, 1].round(3)) == set(np.arange(7, 256, 16))
    gain = int(arrows.name.rpartition("× ")[2])
    np.testing.assert_allclose(np.median(ends - starts, axis=0), (2 * gain, -2 * gain), atol=0.05)
    assert viewer.dims.nsteps[:-2] == steps
    assert (screenshot(viewer) != before).any(axis=2).sum() > 2000

    viewer.dims.ndisplay = 3
    user.wait()
    assert len(set(arrows.data[arrows.data[:, 1].any(axis=1), 0, -3])) == 2
    viewer.dims.ndisplay = 2
    view.pipeline = cp.Pipeline(moving, engine=engine)
    user.wait()
    assert (view.vectors, arrows in viewer.layers) == (False, False)
    assert not user.widget.plan_tab.vectors_box.isVisible()
    with pytest.raises(cp.ChunkplanError, match="no field to show"):
        view.vectors = True


def test_the_registration_sample_registers_with_the_overlay_on_the_lattice(viewer, settle, until):
    viewer.open_sample("napari-chunkplan", "registration")
    until(lambda: len(views_in(viewer)) == 3)
    fixed, moving, registered = views = views_in(viewer)
    viewer.scene.camera.zoom *= 4
    for view in views:
        settle(view)
    assert (painted(registered).name, registered.vectors) == ("block_match", True)
    assert painted(registered).held
    pixels, level, box = shown(registered)
    wanted = fixed.pipeline.read(level, box)
    assert abs(pixels - wanted).mean() < abs(moving.pipeline.read(level, box) - wanted).mean() / 3
