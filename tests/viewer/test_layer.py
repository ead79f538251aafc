import threading

import dask.array as da
import napari
import numpy as np
import pytest
from napari.layers import Image, Labels
from qtpy.QtGui import QOpenGLContext

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer import napari_private
from chunkplan._viewer.view import views_in
from tests.support.canvas import assert_shows_exact_values, look_at, screenshot, shown
from tests.support.probes import Gate, WatchedArray, maximum, probe, virtual
from tests.support.reference import assert_close, gaussian, noise


def pyramid(shape, levels=4):
    data = noise(shape)
    return [data[..., :: 2**i, :: 2**i] for i in range(levels)]


@pytest.mark.parametrize("shape", [(1200, 1500), (5, 900, 1100), (2, 3, 4, 600, 700)])
def test_panning_zooming_and_scrolling_end_in_exact_values(slicing, viewer, engine, settle, shape):
    data = noise(shape)
    view = cp.show(cp.Pipeline(data, [ops.Gaussian(1)], engine=engine), viewer)
    layer = view.layers[-1]
    assert layer.multiscale
    assert all(isinstance(level, da.Array) for level in layer.data)
    for centre, zoom, step in [((300, 300), 0.2, 0), ((300, 300), 3, 0), ((500, 620), 3, 1)]:
        look_at(viewer, centre, zoom)
        for axis in range(layer.ndim - 2):
            viewer.dims.set_current_step(axis, step)
        settle(view)
        assert_shows_exact_values(view)
    pixels, level, box = shown(view, number=int(len(shape) > 3))
    assert (level, box[:-2]) == (0, (slice(1, 2),) * (len(shape) - 2))
    assert_close(pixels, gaussian(data, (0, 0, 1, 1, 1)[-len(shape) :])[box])
    assert np.ptp(screenshot(viewer)) > 60


@pytest.mark.parametrize("shape", [(900, 900), (4, 900, 900)])
def test_the_window_never_waits_for_a_read_or_an_op(
    slicing, viewer, engine, gate, qtbot, until, settle, shape
):
    calls = Gate()
    array = WatchedArray(noise(shape), (2, 128, 128)[-len(shape) :], gate)
    view = cp.show(cp.Pipeline(array, [probe(calls)], engine=engine), viewer)
    view.overlay = True
    for zoom in (0.2, 1, 4):
        look_at(viewer, (100 * zoom, 400), zoom)
        viewer.dims.set_current_step(0, 1)
        view.pipeline = cp.Pipeline(view.pipeline.source, [probe(calls)], engine=engine)
        qtbot.wait(60)
    until(lambda: gate.calls)
    assert not view.done
    gate.open()
    settle(view)
    assert all(t.name == "chunkplan-worker" for t in gate.threads | calls.threads)
    assert_shows_exact_values(view)


def test_the_window_does_not_need_the_scheduler_s_lock(viewer, engine, qtbot, settle):
    view = cp.show(cp.Pipeline(pyramid((3, 900, 900)), [maximum(1)], engine=engine), viewer)
    view.overlay = True
    with engine.backend._driver.inspect():
        look_at(viewer, (400, 400), 2)
        viewer.dims.set_current_step(0, 2)
        qtbot.wait(200)
    settle(view)
    assert_shows_exact_values(view)


def test_chunks_appear_centre_first_over_a_preview(slicing, viewer, engine, gate, until, settle):
    levels = [np.full((2048 >> i, 2048 >> i), 10 * (i + 1), np.uint8) for i in range(5)]
    source = cp.open(levels)
    # With the source held, no job overtakes another by getting its input first.
    for level in range(source.num_levels):
        cp.Pipeline(source, engine=engine).read(level)
    gate.open()
    view = cp.show(
        cp.Pipeline(source, [probe(gate, slots=1, any_level=True)], 128, engine=engine), viewer
    )
    look_at(viewer, (64, 64), 8)
    settle(view)
    gate.shut()
    gate.calls.clear()
    look_at(viewer, (1344, 1344), 1)
    until(lambda: gate.calls)
    while gate.calls[-1][0].start != (1280, 1280):
        count = len(gate.calls)
        gate.let_one_through()
        until(lambda count=count: len(gate.calls) > count)
    assert 1 < len(gate.calls) <= 10
    gate.let_one_through()
    until(lambda: (shown(view)[0] == 11).any())
    pixels, _, box = shown(view)
    expected = np.full((2048, 2048), 31)
    expected[1280:1408, 1280:1408] = 11
    np.testing.assert_array_equal(pixels, expected[box])


def test_placeholders_reach_only_the_screen(slicing, viewer, engine, gate, until):
    data = noise((300, 300))
    view = cp.show(cp.Pipeline(data, [probe(gate)], engine=engine), viewer)
    # An async slice may take a while to land.
    until(lambda: view.plan and view.plan.level == 0 and view.live.is_up_to_date)
    assert not shown(view)[0].any()
    # On the GUI thread, as the console and Save would read it.
    opener = threading.Timer(0.05, gate.open)
    opener.start()
    np.testing.assert_array_equal(np.asarray(view.layers[0].data[0]), data + 1)
    opener.join()


@pytest.mark.usefixtures("no_prefetch")
def test_leaving_a_view_drops_its_work(slicing, viewer, engine, gate, until, settle):
    p = cp.Pipeline(virtual((8192, 8192), (256, 256)), [probe(gate, slots=1)], 64, engine=engine)
    view = cp.show(p, viewer)
    look_at(viewer, (500, 500), 1.5)
    until(lambda: view.plan and view.plan.level == 0 and p.stats()["probe"].queued > 40)
    until(lambda: gate.inside)
    dropped = p.stats()["probe"].dropped
    look_at(viewer, (7000, 7000), 1.5)
    until(lambda: p.stats()["probe"].dropped > dropped + 40)
    gate.open()
    settle(view)
    assert all(min(start) > 6000 for start in gate.starts[1:])
    assert len(gate.starts[1:]) == len(view.plan.stages[-1].asked)


def test_a_hidden_layer_wants_nothing_and_catches_up(slicing, viewer, engine, gate, until, settle):
    p = cp.Pipeline(noise((4, 300, 300)), [probe(gate, slots=1)], (1, 64, 64), engine=engine)
    view = cp.show(p, viewer)
    until(lambda: gate.inside and p.stats()["probe"].queued)
    view.layers[0].visible = False
    until(lambda: not p.stats()["probe"].queued)
    viewer.dims.set_current_step(0, 3)
    gate.open()
    settle(view)
    assert len(gate.calls) == 1
    view.layers[0].visible = True
    settle(view)
    assert shown(view)[2][0] == slice(3, 4)
    assert_shows_exact_values(view)


def test_a_view_larger_than_the_budget_completes(viewer, make_engine, settle):
    engine = make_engine(memory="1MB")
    view = cp.show(cp.Pipeline(noise((1000, 1000)), [ops.Gaussian(1)], engine=engine), viewer)
    settle(view)
    assert shown(view)[0].nbytes > 1e6 >= engine.stats().peak_bytes
    assert_shows_exact_values(view)


def test_the_layer_has_the_source_s_scale_offset_and_units(viewer, engine, settle, tmp_path):
    from tests.formats.test_zarr import write_ome

    view = cp.show(cp.Pipeline(write_ome(tmp_path / "a.zarr", "0.5"), engine=engine), viewer)
    for number, layer in enumerate(view.layers):
        assert (list(layer.scale), list(layer.translate)) == ([40, 10, 10], [80, 0, -3])
        assert list(map(str, layer.units)) == ["nanometer"] * 3
        assert (layer.name, layer.axis_labels) == (
            f"channel {number} of a.zarr result",
            tuple("zyx"),
        )
    settle(view)
    assert_shows_exact_values(view)


@pytest.mark.parametrize("is_bool", [False, True])
def test_a_mask_is_read_only_labels(slicing, viewer, engine, settle, is_bool):
    data = noise((4, 60, 70))
    arguments = (data > 50, []) if is_bool else (data, [ops.Threshold(51)])
    view = cp.show(cp.Pipeline(*arguments, engine=engine), viewer)
    settle(view)
    assert isinstance(view.layers[0], Labels)
    assert not view.layers[0].editable
    pixels, _, box = shown(view)
    np.testing.assert_array_equal(pixels, (data > 50)[box])


def test_colours_show_as_rgb(viewer, engine, settle):
    data = np.zeros((700, 600, 3), np.uint8)
    data[..., 0] = noise((700, 600)) + 130
    view = cp.show(cp.Pipeline(cp.open(data, "yxc"), [ops.Gaussian(1)], engine=engine), viewer)
    view.overlay = True
    settle(view)
    assert_shows_exact_values(view)
    view.overlay = False
    red, green, blue = screenshot(viewer)[300, 400]
    assert view.layers[0].contrast_limits == [0, 255]
    assert red == pytest.approx(data[..., 0].mean(), abs=20)
    assert green == blue == 0


def test_rolled_axes_thick_slices_and_3d_are_exact(slicing, viewer, engine, settle):
    data = noise((70, 80, 90))
    view = cp.show(cp.Pipeline(data, [ops.Gaussian(1)], engine=engine), viewer)
    for order, ndisplay in [((1, 0, 2), 2), ((2, 1, 0), 2), ((0, 1, 2), 3), ((0, 1, 2), 2)]:
        viewer.dims.order, viewer.dims.ndisplay = order, ndisplay
        settle(view)
        assert_shows_exact_values(view)
    view.layers[0].projection_mode = "max"
    viewer.dims.thickness = (4, 0, 0)
    settle(view)
    assert view.plan.box.shape[0] == 5
    expected = gaussian(data, 1)[view.plan.box.slices].max(axis=0)
    assert_close(view.layers[0]._slice.image.raw, expected)


def test_3d_does_not_scan_a_huge_flat_source(viewer, engine, settle, notices):
    view = cp.show(cp.Pipeline(virtual((4096,) * 3, (64,) * 3), engine=engine), viewer)
    viewer.dims.ndisplay = 3
    settle(view)
    assert "would read 69 GB" in notices.pop()


def test_an_edit_keeps_the_camera_the_level_and_the_picture(
    slicing, viewer, engine, gate, qtbot, settle
):
    source = cp.open(pyramid((1600, 1600)))
    view = cp.show(cp.Pipeline(source, [maximum(1)], engine=engine), viewer)
    look_at(viewer, (700, 900), 1)
    settle(view)
    layer, before = view.layers[0], screenshot(viewer)
    view.pipeline = cp.Pipeline(source, [probe(gate)], engine=engine)
    assert (layer.data_level, view.done) == (0, False)
    qtbot.wait(100)
    np.testing.assert_array_equal(screenshot(viewer), before)
    gate.open()
    settle(view)
    assert view.layers == [layer]
    assert_shows_exact_values(view)


def test_an_edit_between_image_and_mask_swaps_the_layer_in_place(slicing, viewer, engine, settle):
    source = cp.open(noise((9, 300, 300)))
    view = cp.show(cp.Pipeline(source, name="result", engine=engine), viewer)
    view.overlay = True
    viewer.dims.set_current_step(0, 7)
    look_at(viewer, (100, 120), 5)
    for chain, cls in [([ops.Threshold(60)], Labels), ([ops.Gaussian(1)], Image)]:
        view.pipeline = cp.Pipeline(source, chain, engine=engine)
        settle(view)
        assert isinstance(view.layers[0], cls)
        assert [layer.name for layer in viewer.layers] == ["result", "plan of result"]
        assert (viewer.scene.camera.zoom, viewer.dims.current_step[0]) == (pytest.approx(5), 7)
        assert_shows_exact_values(view)


def test_failed_chunks_are_striped_with_one_notification(slicing, viewer, engine, settle, notices):
    data = np.tile(np.arange(256, dtype=np.uint8) // 4 + 50, (3, 256, 1))
    bad = {(z, 64, x) for z in range(3) for x in (0, 64)}
    view = cp.show(cp.Pipeline(data, [probe(Gate(), bad=bad)], (1, 64, 64), engine=engine), viewer)
    settle(view)
    viewer.dims.set_current_step(0, 2)
    settle(view)
    assert "probe raised RuntimeError: bad block" in notices.pop()
    assert view.plan.stages[-1].failed == {(2, 1, 0), (2, 1, 1)}
    pixels = shown(view)[0][0]
    np.testing.assert_array_equal(pixels[128:], data[0, 128:] + 1)
    stripes = pixels[64:128, :128]
    assert len(np.unique(stripes)) == 2
    assert np.ptp(stripes) > 50
    with pytest.raises(cp.ChunkplanError, match="bad block"):
        np.asarray(view.layers[0].data[0][2])


def test_a_slider_outside_the_volume_drops_its_work(slicing, viewer, engine, gate, until, settle):
    viewer.add_image(noise((30, 8, 8)))
    viewer.dims.set_current_step(0, 1)
    p = cp.Pipeline(noise((4, 200, 200)), [probe(gate, slots=1)], (1, 64, 64), engine=engine)
    view = cp.show(p, viewer)
    viewer.reset_view()
    until(lambda: gate.inside and p.stats()["probe"].queued)
    viewer.dims.set_current_step(0, 20)
    settle(view)
    assert view.plan is None
    until(lambda: not p.stats()["probe"].queued)
    gate.open()
    viewer.dims.set_current_step(0, 2)
    settle(view)
    assert_shows_exact_values(view)


def test_a_duplicate_does_not_block_the_window(slicing, viewer, engine, gate, qtbot, settle):
    from napari.layers._layer_actions import _duplicate_layer

    gate.open()
    view = cp.show(cp.Pipeline(noise((4, 100, 100)), [probe(gate)], engine=engine), viewer)
    settle(view)
    _duplicate_layer(viewer.layers)
    _, duplicate = views_in(viewer)
    gate.shut()
    viewer.dims.set_current_step(0, 3)
    qtbot.wait(100)
    assert not duplicate.done
    gate.open()
    settle(duplicate)
    assert_shows_exact_values(duplicate)


def test_edits_keep_what_the_user_chose(viewer, engine, settle):
    source = cp.open(pyramid((200, 200)))
    view = cp.show(cp.Pipeline(source, engine=engine), viewer)
    chosen = {"contrast_limits": [10, 20], "gamma": 0.5, "locked_data_level": 2}
    for name, value in (chosen | {"colormap": "green"}).items():
        setattr(view.layers[0], name, value)
    for chain in ([ops.Gaussian(1)], [ops.Threshold(9)], [maximum(1)]):
        view.pipeline = cp.Pipeline(source, chain, engine=engine)
        settle(view)
        assert view.plan.level == 2
    assert {name: getattr(view.layers[0], name) for name in chosen} == chosen
    assert view.layers[0].colormap.name == "green"


def test_closing_the_window_closes_the_view(viewer, engine, gate, until):
    other = napari.Viewer()
    p = cp.Pipeline(noise((200, 200)), [probe(gate, slots=1)], 64, engine=engine)
    view = cp.show(p, other)
    view.overlay = True
    until(lambda: gate.inside and p.stats()["probe"].queued)
    napari_private.qt_window(other).close()
    until(lambda: not view.layers and not p.stats()["probe"].queued)


def test_a_closed_engine_is_one_notification(viewer, settle, notices):
    with cp.Engine("cpu") as engine:
        view = cp.show(cp.Pipeline(noise((5, 50, 50)), engine=engine), viewer)
        settle(view)
    for step in (0, 1):
        viewer.dims.set_current_step(0, step)
        settle(view)
    assert "the engine is closed" in notices.pop()


@pytest.mark.parametrize(
    ("thing", "cause"),
    [(noise((5, 5)), "only a Pipeline"), (cp.Pipeline(noise(5)), "napari cannot show")],
)
def test_what_cannot_be_shown_is_refused(viewer, thing, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.show(thing, viewer)
    assert not viewer.layers


@pytest.mark.parametrize(
    "name", [*napari_private.LAYER_ATTRIBUTES, "_block_refresh", "_slice_dims", "_update_thumbnail"]
)
def test_napari_has_each_private_attribute_that_we_use(name):
    for cls in (Image, Labels):
        layer = cls(napari_private.as_pyramid([noise((8, 8))]), multiscale=True)
        assert layer.level_shapes.tolist() == [[8, 8]]
        assert hasattr(layer, name)
        assert hasattr(layer._slicing_state, "dask_optimized_slicing")


def test_an_image_changed_in_place_is_shown_with_no_refresh(viewer, monkeypatch):
    layer = viewer.add_image(np.zeros((1, 9, 9), np.uint8), contrast_limits=(0, 9))
    assert screenshot(viewer).max() == 0
    monkeypatch.setattr(type(layer), "refresh", None)
    layer.data[...] = 9
    napari_private.repaint(viewer, layer)
    assert screenshot(viewer).max() == 255
    monkeypatch.undo()
    assert napari_private.layer_controls(viewer, layer).layer is layer
    assert napari_private.canvas_widget(viewer).isVisible()


def test_every_viewer_is_known(viewer):
    assert viewer in viewer._instances
    assert viewer in napari_private.all_viewers()


def test_the_canvas_s_context_can_be_made_current(viewer):
    viewer.window._qt_viewer.canvas.native.doneCurrent()
    assert QOpenGLContext.currentContext() is None
    napari_private.make_canvas_current(viewer)
    assert QOpenGLContext.currentContext() is not None


def test_a_jump_shows_a_held_coarser_level_at_once(viewer, engine, gate, settle, until):
    levels = [np.full((4096 >> i, 4096 >> i), 10 * (i + 1), np.uint8) for i in range(5)]
    gate.open()
    view = cp.show(cp.Pipeline(levels, [probe(gate, any_level=True)], engine=engine), viewer)
    settle(view)
    overview = view.plan.level
    gate.shut()
    for centre in [(500, 500), (3500, 3500), (3500, 3200)]:
        look_at(viewer, centre, 2)
        until(lambda centre=centre: 0 < centre[1] - view.plan.box.start[1] < 400)
        until(lambda: (shown(view)[0] == 10 * (overview + 1) + 1).all())


@pytest.mark.usefixtures("no_prefetch")
def test_a_pan_keeps_exact_chunks_that_the_cache_has_lost(viewer, make_engine, settle):
    gate, engine = Gate(), make_engine(memory="100kB")
    view = cp.show(cp.Pipeline(noise((2000, 2000)), [probe(gate)], 100, engine=engine), viewer)
    look_at(viewer, (900, 900), 1)
    settle(view)
    gate.calls.clear()
    look_at(viewer, (900, 1200), 1)
    settle(view)
    assert 0 < len(gate.calls) < 0.7 * len(view.plan.stages[-1].asked)
    assert_shows_exact_values(view)


def test_without_the_hooks_reads_block_and_are_exact(viewer, engine, monkeypatch):
    monkeypatch.setattr(napari_private, "LAYER_ATTRIBUTES", ("_gone",))
    data = noise((50, 60))
    with pytest.warns(RuntimeWarning, match="will wait"):
        view = cp.show(cp.Pipeline(data, [probe(Gate())], engine=engine), viewer)
    np.testing.assert_array_equal(view.layers[0]._slice.image.raw, data + 1)
    view.pipeline = cp.Pipeline(data, engine=engine)
    np.testing.assert_array_equal(view.layers[0]._slice.image.raw, data)
