import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.overlay import colouring
from chunkplan._viewer.overlay.colouring import Lattice, Marks, cells
from tests.support.canvas import looks_drawn, painted, screenshot, states_on_canvas
from tests.support.probes import probe, virtual
from tests.support.reference import noise


@pytest.mark.parametrize("ndisplay", [2, 3])
def test_each_state_is_painted_live(
    slicing, viewer, engine, gate, until, settle, notices, ndisplay
):
    black = np.full((64, 192, 192), 255, np.uint8)
    p = cp.Pipeline(black, [probe(gate, bad={(0, 64, 64)}, slots=1)], 64, engine=engine)
    view = cp.show(p, viewer)
    view.overlay = True
    viewer.dims.ndisplay = ndisplay
    view.layers[0].opacity = 0
    until(lambda: states_on_canvas(viewer) == {"to compute", "running"})
    gate.let_one_through()
    gate.let_one_through()
    until(lambda: states_on_canvas(viewer) == {"held", "to compute", "running", "failed"})
    gate.open()
    settle(view)
    assert states_on_canvas(viewer) == {"held", "failed"}
    assert "bad block" in notices.pop()


@pytest.mark.parametrize("place", [{}, {"rotate": 25, "shear": (0, 0, 0.3)}])
def test_outlines_lie_on_the_chunks_and_the_image_stays_readable(viewer, engine, settle, place):
    y, x = np.indices((300, 200))
    data = np.broadcast_to(((y // 100 + x // 80) % 2 * 100 + 100).astype(np.uint8), (5, 300, 200))
    source = cp.open(data, voxel_size=(3, 0.5, 0.7))
    view = cp.show(cp.Pipeline(source, [ops.Gaussian(0)], (1, 100, 80), engine=engine), viewer)
    for name, value in {"translate": (7, -40, 25), **place}.items():
        setattr(view.layers[0], name, value)
    view.layers[0].contrast_limits = (0, 200)
    viewer.reset_view()
    settle(view)
    plain = screenshot(viewer)[..., 0]
    view.overlay = True
    settle(view)
    change = np.abs(screenshot(viewer)[..., 0] - plain)
    assert np.median(change[plain > 128]) < 20
    edges = ndimage.morphological_gradient(plain, size=9) > 100
    lines = change > 60
    assert lines.sum() > 1000
    assert not (lines & ~edges).any()


@pytest.mark.parametrize("ndisplay", [2, 3])
def test_it_changes_neither_sliders_nor_reset_view(viewer, engine, settle, ndisplay):
    source = cp.open(noise((2, 70, 300, 270)), voxel_size=(2, 0.3, 0.3), units="um")
    view = cp.show(cp.Pipeline(source, [ops.Gaussian(1)], engine=engine), viewer)
    viewer.dims.ndisplay = ndisplay
    viewer.window._qt_viewer.canvas.native.setFixedSize(500, 500)

    def state():
        viewer.reset_view()
        settle(view)
        dims, camera = viewer.dims, viewer.scene.camera
        return dims.range, dims.point, dims.axis_labels, dims.units, camera.center, camera.zoom

    before = state()
    view.overlay = True
    settle(view)
    assert state() == before
    assert viewer.layers.selection.active is view.layers[0]


def test_it_stays_on_every_plane_and_with_rolled_axes(viewer, engine, settle):
    view = cp.show(cp.Pipeline(np.zeros((40, 50, 60), np.uint8), engine=engine), viewer)
    view.overlay = True
    for order, step in [((0, 1, 2), 0), ((0, 1, 2), 39), ((2, 0, 1), 59), ((1, 2, 0), 0)]:
        viewer.dims.order = order
        viewer.dims.set_current_step(order[0], step)
        settle(view)
        assert states_on_canvas(viewer) == {"held"}


def test_deleting_its_layer_turns_it_off(viewer, engine):
    view = cp.show(cp.Pipeline(noise((40, 40)), engine=engine), viewer)
    view.overlay = True
    viewer.layers.pop()
    assert not view.overlay
    view.overlay = True
    viewer.layers.select_all()
    viewer.layers.remove_selected()
    assert not viewer.layers


def test_a_great_many_chunks_are_drawn_merged(engine):
    stage = cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), engine=engine).plan().stages[0]
    marks = Marks(Lattice((0, 1, 2), stage.chunks), ((colouring.HELD, stage.asked),))
    ((_, low, high),) = cells(marks, (1, 2), (100, 100), np.array([[0, 0], [10**5] * 2]))
    assert 100 < len(low) < 2000
    assert (low.min(), high.max()) == (-0.5, 1563 * 64 - 0.5)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)])
def test_its_boxes_enclose_the_volume_in_any_order_of_axes(viewer, engine, settle, order):
    view = cp.show(cp.Pipeline(np.full((20, 50, 120), 255, np.uint8), engine=engine), viewer)
    view.overlay = True
    viewer.dims.ndisplay = 3
    settle(view)
    viewer.dims.order = order
    viewer.reset_view()
    settle(view)

    def bounds(of, without):
        of.opacity, without.opacity = 1, 0
        lit = np.argwhere(screenshot(viewer).max(axis=2) > 60)
        return [*lit.min(axis=0), *lit.max(axis=0)]

    image, overlay = viewer.layers
    assert bounds(overlay, image) == pytest.approx(bounds(image, overlay), abs=12)


def test_it_is_named_after_its_layer(viewer, engine):
    view = cp.show(cp.Pipeline(noise((40, 40)), engine=engine), viewer)
    view.overlay = True
    view.layers[0].name = "smooth"
    assert viewer.layers[1].name == "plan of smooth"


def test_a_stage_on_another_grid_is_drawn_where_its_chunks_lie(viewer, engine, gate, until):
    source = cp.open(noise((3, 400, 600)), "cyx", chunks=(1, 200, 200))
    chain = [probe(gate), ops.SelectChannel(1), ops.Downsample(4)]
    view = cp.show(cp.Pipeline(source, chain, engine=engine), viewer)
    view.overlay = True
    view.inspector.set_options(stage_name="source")
    until(lambda: painted(view) and len(painted(view).held) == 6)
    assert sorted(low for low, _ in looks_drawn(view)[colouring.HELD]) == [
        [y, x] for y in (0, 49.5) for x in (0, 49.5, 99.5)
    ]
