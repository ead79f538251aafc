"""Objects show before their pass, which only a small image or the user starts."""

import threading

import numpy as np
import pytest
from napari.layers import _layer_actions
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._graph.objects.census import PieceSurvey
from chunkplan._graph.objects.provisional import is_unknown
from chunkplan._grid import Box
from chunkplan._viewer.overlay.colouring import HELD, TO_COMPUTE
from chunkplan._viewer.snapshot import pending_passes
from chunkplan._viewer.status import badge_of
from chunkplan._viewer.view import view_of
from chunkplan._viewer.widgets.auto import read_values
from chunkplan._viewer.widgets.controller import Sampler
from tests.support.canvas import assert_shows_exact_values, look_at, looks_drawn, shown
from tests.support.probes import Gate, probe
from tests.viewer.mouse import open_tab


@pytest.fixture
def costly(monkeypatch):
    """No pass counts as cheap."""
    monkeypatch.setattr("chunkplan._viewer.passes.MAX_CHEAP_VOXELS", 0)


@pytest.fixture(autouse=True)
def _no_rests(monkeypatch, no_prefetch):
    monkeypatch.setattr("chunkplan._viewer.passes.REST_SECONDS", 0)


def squares(shape=(600, 2500)):
    """Squares with sides of 4 and 12, and a bar that no block has whole."""
    mask = np.zeros(shape, np.uint8)
    mask[..., 20:24, 20:24] = mask[..., 40:52, 250:262] = mask[..., 100:110, 5:-5] = 1
    return mask


def share_done(view):
    return sum(each.work.summary.share_done for each in pending_passes(view.shown))


def show_corner(viewer, pipeline, settle):
    view = cp.show(pipeline, viewer)
    look_at(viewer, (150, 200), 2)
    settle(view)
    return view


def test_objects_show_marked_and_switch_when_another_finishes_the_pass(
    viewer, slicing, engine, settle, until, costly
):
    pipeline = cp.Pipeline(cp.open(squares(), kind="mask"), [ops.Label()], engine=engine)
    view = show_corner(viewer, pipeline, settle)
    (layer,) = view.layers
    ids, level, _ = shown(view)
    assert (level, share_done(view)) == (0, 0)
    assert is_unknown(ids[[21, 45, 105], [21, 255, 100]]).tolist() == [False, False, True]
    assert ids[45, 255] == ids[45, 256] not in (0, ids[21, 21])
    colours = layer._slice.image.view
    assert len(np.unique(colours[100:110, 10:200])) == 3
    assert len(np.unique(colours[40:52, 250:262])) == 1
    assert "Run pass" in badge_of(viewer).text()
    assert "provisional" in layer.get_status((21, 21))["coordinates"]

    np.testing.assert_array_equal(layer.data[0], ndimage.label(squares())[0])
    until(lambda: not view.live.screen.viewport.frame.stage.is_provisional)
    settle(view)
    assert_shows_exact_values(view)
    assert len(np.unique(layer._slice.image.view[100:110, 10:200])) == 1
    assert badge_of(viewer).text() == ""


def test_a_small_image_gets_its_final_objects_unasked(viewer, engine, settle):
    source = cp.open(squares((200, 500)), kind="mask")
    view = cp.show(cp.Pipeline(source, [ops.FillHoles(), ops.Label()], engine=engine), viewer)
    settle(view)
    assert not view.pipeline.awaits_census
    assert_shows_exact_values(view)


def test_a_small_image_is_not_gone_over_unasked_if_its_ops_are_slow(
    viewer, engine, settle, monkeypatch
):
    monkeypatch.setattr("chunkplan._viewer.passes.SMALL_VOXELS", 0)
    row = [probe(Gate(), cost=(0, 100)), ops.Threshold(1), ops.Label()]
    view = show_corner(viewer, cp.Pipeline(squares(), row, engine=engine), settle)
    assert share_done(view) == 0
    assert "Run pass" in badge_of(viewer).text()


def test_a_plane_shows_at_once_and_is_then_settled_from_a_slab(
    viewer, engine, settle, until, costly
):
    mask = np.zeros((120, 130, 300), np.uint8)
    mask[55:65, 20:24, 20:24] = mask[50:70, 40:52, 250:262] = mask[:, 100:110, 5:15] = 1
    source = cp.open(mask, kind="mask", chunks=(1, 130, 300))
    gate = Gate(is_open=False)
    read = source.read_regions

    def only_the_plane(level, regions, *rest):
        if any(region[0] != slice(59, 60) for region in regions):
            gate.enter(regions)
        return read(level, regions, *rest)

    source.read_regions = only_the_plane
    pipeline = cp.Pipeline(source, [ops.Label(), ops.SizeFilter(min=200)], engine=engine)
    try:
        view = cp.show(pipeline, viewer)
        assert viewer.dims.current_step[0] == 59
        until(lambda: view.live.screen.viewport and view.live.screen.viewport.frame.sketched)
        until(lambda: np.array_equal(is_unknown(shown(view)[0]), mask[59:60]))
        assert not view.done
    finally:
        gate.open()
    settle(view)
    ids = shown(view)[0][0, [21, 45, 105], [21, 255, 10]]
    assert ((ids > 0).tolist(), is_unknown(ids).tolist()) == ([0, 1, 1], [0, 0, 1])

    calls = view.pipeline.stats()["objects:source"].calls
    view.pipeline = pipeline.with_ops([ops.Label(), ops.SizeFilter(min=100)])
    settle(view)
    assert shown(view)[0][0, 21, 21]
    assert shown(view)[0][0, 45, 255] == ids[1]
    assert view.pipeline.stats()["objects:source"].calls == calls
    assert share_done(view) == 0


def test_the_plan_tab_shows_runs_cancels_and_retries_the_pass(
    viewer, user, make_engine, settle, until, costly, monkeypatch
):
    gate = Gate(is_open=False)
    part = PieceSurvey.part
    is_broken = [True]

    def last_chunk_waits(survey, chunk, blocks):
        if chunk == (0, 2):
            gate.enter(chunk)
            if is_broken:
                raise OSError("bad sector")
        return part(survey, chunk, blocks)

    monkeypatch.setattr(PieceSurvey, "part", last_chunk_waits)
    row = [ops.Label(), ops.SizeFilter(min=5)]
    pipeline = cp.Pipeline(cp.open(squares(), kind="mask"), row, engine=make_engine(workers=3))
    view = show_corner(viewer, pipeline, settle)
    open_tab(user, "Plan")
    tab = user.widget.plan_tab
    card = tab.passes
    until(lambda: list(card.cards) == ["pass:label"])
    assert list(tab.graph.cards) == ["source", "objects:source", "provisional:size_filter"]
    assert card.cards["pass:label"].counts.text() == "0 of 3 chunks done"
    assert card.cards["pass:label"].to_go.text().startswith("reads ")
    user.click(card.cards["pass:label"])
    until(lambda: view.inspector.snapshot.drawing and set(looks_drawn(view)) == {TO_COMPUTE})

    try:
        user.click(card.run_button)
        until(lambda: card.cards["pass:label"].counts.text() == "2 of 3 chunks done")
        until(lambda: HELD in looks_drawn(view))
        view.pipeline = pipeline.with_ops([ops.Label(), ops.SizeFilter(min=20)])
        settle(view)
        until(lambda: "66% done" in badge_of(viewer).text())
        user.click(card.cancel_button)
        until(card.run_button.isVisible)
        user.click(card.run_button)
    finally:
        gate.open()
    until(lambda: "bad sector" in card.error.text())
    assert card.run_button.text() == "Retry pass"
    is_broken.clear()
    user.click(card.run_button)
    until(card.isHidden)
    settle(view)
    assert_shows_exact_values(view)
    assert {"pass:label", "provisional:size_filter"} < set(view.inspector.snapshot.stats)


def test_nothing_in_the_viewer_starts_a_pass(viewer, user, engine, settle, until, costly):
    source = cp.open(squares((4, 130, 600)), kind="mask")
    view = cp.show(cp.Pipeline(source, [ops.Label()], engine=engine), viewer)
    settle(view)
    user.add("size_filter")
    user.add("distance")
    user.add("threshold")
    settle(view)
    until(lambda: not user.editor.findChild(Sampler).tasks)
    distances = view.pipeline.with_ops(view.pipeline.ops[:-1])
    values = read_values(distances, 0, Box((1, 0, 0), (2, 130, 600)), threading.Event())
    assert values.finite_range() == (0, 6)
    viewer.dims.ndisplay = 3
    settle(view)
    viewer.dims.ndisplay = 2
    for pipeline in (view.pipeline, distances):
        view.pipeline = pipeline
        settle(view)
        viewer.layers.selection = set(view.layers)
        _layer_actions._duplicate_layer(viewer.layers)
        assert view.pipeline.awaits_census
    view.layers[0].reset_contrast_limits()
    view.layers[0].reset_contrast_limits_range()
    assert all(layer.visible for layer in viewer.layers)
    with pytest.raises(cp.ChunkplanError, match="press Run pass"):
        viewer.add_image(view.layers[0].data[0], contrast_limits=(0, 1))
    assert share_done(view) == 0
    assert view.pipeline.awaits_census


def test_a_conversion_is_refused_and_the_view_comes_back(viewer, engine, settle, until, costly):
    pipeline = cp.Pipeline(cp.open(squares((130, 600)), kind="mask"), [ops.Label()], engine=engine)
    settle(cp.show(pipeline, viewer))
    with pytest.raises(cp.ChunkplanError, match="press Run pass"):
        _layer_actions._convert_to_image(viewer.layers)
    until(lambda: viewer.layers)
    settle(view := view_of(viewer.layers[0]))
    assert view.pipeline is pipeline
    assert share_done(view) == 0


def test_ids_of_64_bits_show_on_a_huge_volume(viewer, engine, settle):
    cells = cp.Pipeline("synthetic://cells", [ops.Threshold(70), ops.Label()], engine=engine)
    view = cp.show(cells, viewer)
    viewer.scene.camera.zoom = 30
    settle(view)
    ids, _, box = shown(view)
    assert ids.dtype == np.uint64
    mask = cells.with_ops(cells.ops[:1]).read(0, box)
    assert mask.any()
    np.testing.assert_array_equal(ids != 0, mask)
    assert view.layers[0]._slice.image.view.any()
    assert share_done(view) == 0
