"""Inputs that have broken similar viewers. Prefetch is on, as it is for a user."""

import gc
import threading
import tracemalloc
import weakref

import napari
import numpy as np
import pytest
from qtpy.QtCore import Qt

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.app import add_widget
from tests.support.canvas import assert_shows_exact_values, look_at, shown
from tests.support.probes import Gate, WatchedArray, probe, virtual
from tests.support.reference import CORPUS, needs_corpus, noise


def at_rest(engine):
    return not engine.stats().jobs


def test_contrast_comes_from_a_few_real_planes_until_the_user_sets_it(
    viewer, engine, settle, until
):
    data = np.random.default_rng(0).uniform(-1e-4, 1e-4, (200, 32, 32))
    array = WatchedArray(data, (1, 32, 32))
    view = cp.show(cp.Pipeline(array, [ops.Scale(2)], engine=engine), viewer)
    settle(view)
    until(lambda: at_rest(engine))
    layer = view.layers[0]
    assert layer.contrast_limits == pytest.approx([-2e-4, 2e-4], rel=0.05)
    assert len(array.gate.calls) <= 5
    layer.contrast_limits = (0, 5e-5)
    viewer.dims.set_current_step(0, 3)
    settle(view)
    assert layer.contrast_limits == [0, 5e-5]


def test_only_the_plane_in_view_is_computed_and_slices_read_nothing(viewer, engine, settle, until):
    gate, data = Gate(), noise((2, 40, 64, 64)).astype(np.uint16)
    view = cp.show(cp.Pipeline([data, data[..., ::2, ::2]], [probe(gate)], engine=engine), viewer)
    view.layers[0].visible = False
    viewer.dims.set_current_step(0, 3)
    settle(view)
    gate.calls.clear()
    viewer.dims.set_current_step(0, 20)
    settle(view)
    until(lambda: at_rest(engine))
    part = view.layers[1].data[0][5:7, 10:20]
    assert gate.calls == [[cp.Box((1, 20, 0, 0), (2, 21, 64, 64))]]
    np.testing.assert_array_equal(part, data[1, 5:7, 10:20] + 1)


def test_the_3d_button_gives_a_notice_for_a_huge_flat_volume_and_2d_still_works(
    viewer, make_engine, qtbot, settle, notices
):
    array, engine = virtual((4096,) * 3, (64,) * 3, np.uint16), make_engine(memory="64MB")
    view = cp.show(cp.Pipeline(array, [ops.Gaussian(1)], engine=engine), viewer)
    look_at(viewer, (2000, 2000), 2)
    settle(view)
    button = viewer.window._qt_viewer.viewerButtons.ndisplayButton
    qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
    settle(view)
    assert (viewer.dims.ndisplay, view.plan) == (3, None)
    assert "too large to show" in notices.pop()
    assert len(array.gate.calls) < 64**3 / 20
    qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
    view.layers[0].locked_data_level = None
    look_at(viewer, (2000, 2000), 2)
    settle(view)
    assert_shows_exact_values(view)
    assert engine.stats().peak_bytes <= 64e6


@pytest.mark.usefixtures("_frozen_imports")
def test_removed_layers_and_a_closed_viewer_leave_nothing_behind(engine, gate, qtbot, until):
    viewer, source, references = napari.Viewer(), cp.open(noise((4, 300, 300))), []
    add_widget(viewer).tabs.setCurrentIndex(1)
    for turn in range(20):
        view = cp.show(cp.Pipeline(source, [probe(gate)], 64, engine=engine), viewer)
        view.overlay = turn % 5 == 4
        until(lambda: engine.stats().jobs)
        references += map(weakref.ref, (view, view.pipeline, view.layers[0]))
        viewer.layers.remove(view.layers[0])
    with pytest.raises(cp.ChunkplanError, match="closed"):
        view.overlay = True
    until(lambda listed=viewer.layers: not listed)
    viewer.close()
    del view, viewer
    gate.open()
    until(lambda: at_rest(engine))
    # Workers last as long as their engine does.
    until(
        lambda: (
            {t.name for t in threading.enumerate() if "chunkplan" in t.name} == {"chunkplan-worker"}
        )
    )
    gc.collect()
    # napari itself remembers the last layer for a while.
    assert not [each() for each in references[:-1] if each() is not None]


def test_setting_up_a_petabyte_takes_little_memory(viewer, engine, settle):
    chain = [ops.Gaussian(1), ops.Threshold(3)]
    # What the first view of a process imports and compiles is not the volume's.
    first = cp.show(cp.Pipeline(noise((9, 9, 9)), chain, engine=engine), viewer)
    first.overlay = True
    settle(first)
    viewer.layers.clear()
    tracemalloc.start()
    try:
        pipeline = cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), chain, engine=engine)
        with engine.backend._driver.inspect():
            view = cp.show(pipeline, viewer)
            view.overlay = True
            look_at(viewer, (50_000, 50_000), min(viewer.canvas.size) / 64)
        assert pipeline.plan(0, np.s_[50_000:50_001, :64, :64]).stages[-1].compute
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    settle(view)
    assert view.plan.level == 0
    assert 10_000 < viewer.layers[1].data.size < 1_000_000
    assert (viewer.layers.extent.step == 1).all()


@needs_corpus
def test_hot_voxels_do_not_darken_the_nuclei(viewer, engine, settle):
    p = cp.Pipeline(CORPUS / "syto.zarr", engine=engine)
    view = cp.show(p, viewer)
    viewer.dims.set_current_step(0, (p.read() > 60_000).sum(axis=(1, 2)).argmax())
    settle(view)
    assert shown(view)[0].max() > 60_000
    assert view.layers[0].contrast_limits[1] < 4096
