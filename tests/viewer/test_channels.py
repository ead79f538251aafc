"""A layer for each channel, and several views at once."""

import numpy as np
import pytest
from napari.layers import Labels
from qtpy.QtCore import Qt

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.inputs import LayerInput
from chunkplan._viewer.notices import badge_of
from chunkplan._viewer.view import views_in
from tests.support.canvas import assert_shows_exact_values, look_at, painted, shown
from tests.support.probes import Gate, probe
from tests.support.reference import noise

DATA = noise((4, 3, 5, 60, 70))


def test_a_hidden_channel_costs_nothing(slicing, viewer, engine, settle):
    gate = Gate()
    view = cp.show(cp.Pipeline(DATA, [probe(gate)], name="cells", engine=engine), viewer)
    assert [layer.name for layer in view.layers] == [f"channel {c} of cells" for c in range(3)]
    assert [layer.colormap.name for layer in view.layers] == ["magenta", "green", "cyan"]
    assert viewer.dims.axis_labels == tuple("tzyx")
    view.overlay, view.layers[1].visible = True, False
    viewer.dims.current_step = (0, 0, 0, 0)
    settle(view)
    gate.calls.clear()
    viewer.dims.current_step = (3, 4, 0, 0)
    settle(view)
    assert_shows_exact_values(view)
    assert sorted(gate.starts) == [(3, 0, 4, 0, 0), (3, 2, 4, 0, 0)]
    assert view.plan.stages[-1].asked == painted(view).held == set(gate.starts)
    assert viewer.layers[-1].name == "plan of cells"
    np.testing.assert_array_equal(view.layers[1].data[0], DATA[:, 1] + 1)


def test_channels_follow_edits_removals_and_duplicates(viewer, engine, settle):
    from napari.layers._layer_actions import _duplicate_layer

    source = cp.open(DATA)
    view = cp.show(cp.Pipeline(source, name="cells", engine=engine), viewer)
    view.overlay, view.layers[2].colormap, view.layers[1].visible = True, "red", False
    viewer.layers.remove(view.layers[0])
    for chain in ([ops.Threshold(51)], []):
        view.pipeline = cp.Pipeline(source, chain, name="cells", engine=engine)
        settle(view)
        assert [isinstance(layer, Labels) for layer in view.layers] == [bool(chain)] * 2
        assert [layer.visible for layer in view.layers] == [False, True]
        assert_shows_exact_values(view)
    assert (view.layers[1].name, view.layers[1].colormap.name) == ("channel 2 of cells", "red")
    viewer.layers.selection.active = view.layers[1]
    _duplicate_layer(viewer.layers)
    _, twin = views_in(viewer)
    settle(twin)
    assert shown(twin)[2][1] == slice(2, 3)
    assert_shows_exact_values(twin)
    view.pipeline = cp.Pipeline(source, [ops.SelectChannel(0)], name="cells", engine=engine)
    settle(view)
    assert [layer.name for layer in view.layers] == ["cells"]
    assert_shows_exact_values(view)


def test_a_result_keeps_the_slider_that_its_input_has(viewer, settle):
    data = DATA[0] * np.reshape([1, 50, 1], (3, 1, 1, 1))
    view = LayerInput(viewer, viewer.add_image(data), [probe(Gate())]).view
    settle(view)
    assert [layer.ndim for layer in view.layers] == [4]
    assert_shows_exact_values(view)
    for channel in (1, 2):
        viewer.dims.set_current_step(0, channel)
        settle(view)
        assert view.layers[0].contrast_limits[1] == pytest.approx(data[channel].max(), rel=0.05)


def test_a_thick_slice_is_projected_as_for_any_image(slicing, viewer, engine, settle):
    data = noise((3, 30, 60, 70))
    view = cp.show(cp.Pipeline(cp.open(data, "tzyx"), [probe(Gate())], engine=engine), viewer)
    view.overlay = True
    viewer.dims.thickness = (0, 6, 0, 0)
    for step in (10, 11, 29):
        viewer.dims.current_step = (2, step, 0, 0)
        settle(view)
        expected = (data[2, step - 3 : step + 4] + 1).mean(axis=0)
        np.testing.assert_allclose(view.layers[0]._slice.image.raw, expected)
        assert painted(view).held


def test_several_views_share_chunks_and_a_coarse_one_is_marked(viewer, engine, settle):
    gate, source = Gate(), cp.open(noise((2, 3000, 3000)))
    first = cp.Pipeline(source, [probe(gate, cache=True)], engine=engine)
    views = [cp.show(each, viewer) for each in (first, cp.Pipeline(first, [probe(Gate())]))]
    views[0].layers[0].rotate = views[1].layers[0].rotate = 30
    for view in views:
        view.overlay = True
    badge = badge_of(viewer)
    for zoom, is_preview in [(0.2, True), (3, False), (0.2, True)]:
        look_at(viewer, views[0].layers[0].data_to_world((0, 1500, 1500))[1:], zoom)
        for view in views:
            settle(view)
            assert_shows_exact_values(view)
            assert painted(view).held == view.plan.stages[-1].asked
        assert (badge.isVisible(), "Preview" in badge.text()) == (is_preview, is_preview)
    assert len(gate.starts) == first.stats()["probe"].blocks > 0
    viewer.layers.remove(views[0].layers[0])
    assert badge.isVisible()
    views[1].pipeline = cp.Pipeline(source, engine=engine)
    settle(views[1])
    assert not badge.isVisible()


@pytest.mark.parametrize("shape", [(17, 20, 20), (1, 20, 20)])
def test_very_many_channels_or_just_one_are_one_layer(viewer, engine, shape):
    assert (
        len(cp.show(cp.Pipeline(cp.open(noise(shape), "cyx"), engine=engine), viewer).layers) == 1
    )


def test_a_channel_s_layer_stands_for_that_channel_as_an_input(viewer, engine, user):
    source = cp.open(DATA[0])
    parent = cp.show(cp.Pipeline(source, [probe(Gate())], name="cells", engine=engine), viewer)
    user.choose(user.editor.header.chooser, "channel 2 of cells")
    user.click(user.editor.header.input_button)
    user.add("subtract")
    user.pick(0, "other", "channel 1 of cells")
    child, planes = user.widget.view, DATA[0].astype(int)
    assert [layer.ndim for layer in child.layers] == [3]
    np.testing.assert_array_equal(child.pipeline.read(), planes[2] - planes[1])
    parent.pipeline = cp.Pipeline(source, [ops.Threshold(51)], name="cells", engine=engine)
    user.wait()
    masks = (planes >= 51).astype(int)
    np.testing.assert_array_equal(child.pipeline.read(), masks[2] - masks[1])
    assert_shows_exact_values(child)


def test_auto_goes_by_each_channel_and_the_overlay_by_visible_ones(viewer, engine, user):
    data = noise((3, 40, 40)) // 4
    data[1] += 200
    view = cp.show(cp.Pipeline(cp.open(data, "cyx"), engine=engine), viewer)
    view.overlay, view.layers[1].visible = True, False
    user.add("threshold")
    user.wait()
    low = user.ops[0].low
    assert low == pytest.approx({0: 12, 1: 212, 2: 12}, abs=3)
    assert user.control(0, "low").text() == ", ".join(f"{c}: {low[c]:g}" for c in range(3))
    user.fill(0, "low", "0: 10, 1: 200")
    assert "channel 2 has no value" in user.field(0, "low").error.text()
    user.fill(0, "low", "0: 10, 1: 200, 2: 5")
    user.press(0, "low", Qt.Key.Key_Up)
    assert user.ops[0].low == {0: 11, 1: 210, 2: 5.1}
    user.drag(0, "low", 0.9, 0.5)
    assert user.ops[0].low[1] / user.ops[0].low[0] == pytest.approx(210 / 11, rel=0.01)
    assert user.ops[0].low[1] < 210
    assert_shows_exact_values(view)
    view.layers[0].visible, view.layers[2].translate = False, (0, 300)
    viewer.reset_view()
    user.wait()
    assert viewer.layers[-1].extent.world[0, 1] == pytest.approx(300, abs=1)
    view.layers[2].visible = False
    user.wait()
    assert view.plan is None
