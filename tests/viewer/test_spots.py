"""The points that show the spots of `LocalMaxima`."""

import gc
import threading
import weakref

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.notices import badge_of
from tests.support.canvas import look_at, screenshot

pytestmark = pytest.mark.usefixtures("no_prefetch")


def specks(shape, count, seed=0):
    """Single bright voxels, far enough apart to be a spot each."""
    random = np.random.default_rng(seed)
    image = np.zeros(shape, np.uint8)
    for _ in range(count):
        *front, y, x = random.integers(0, [*shape[:-2], shape[-2] // 8, shape[-1] // 8])
        image[(*front, 8 * y + 1, 8 * x + 3)] = random.integers(100, 250)
    return image


def spots_of(source, engine, threshold=50):
    return cp.Pipeline(source, [ops.LocalMaxima(3, threshold, per_plane=True)], engine=engine)


def shown(view, number=0):
    return sorted(view.spots.layers[number].data.tolist())


def orange_pixels(viewer):
    return int((np.abs(screenshot(viewer) - (255, 158, 0)).max(axis=-1) < 30).sum())


def test_spots_are_exact_points_of_one_size_at_any_zoom(viewer, engine, settle, slicing):
    image = specks((3, 2400, 2400), 300)
    source = cp.open(image, voxel_size=(2, 0.5, 0.5), offset=(10, -40, 7))
    view = cp.show(spots_of(source, engine), viewer)
    look_at(viewer, (560, 607), 0.3)
    for z in (1, 2):
        viewer.dims.set_point(0, 10 + 2 * z)
        settle(view)
        assert view.live.is_coarse
        expected = [each for each in np.argwhere(image).tolist() if each[0] == z]
        assert shown(view) == expected
    (points,) = view.spots.layers
    assert points.data_to_world(expected[0]) == view.layers[0].data_to_world(expected[0])
    pixels_each = orange_pixels(viewer) / len(expected)
    assert pixels_each > 15

    look_at(viewer, points.data_to_world(expected[50])[1:], 60)
    settle(view)
    assert shown(view) == [expected[50]]
    assert 0.5 < orange_pixels(viewer) / pixels_each < 2


def test_spots_follow_edits_and_go_with_their_op_and_their_view(viewer, engine, settle, until):
    image = specks((200, 300), 60)
    view = cp.show(spots_of(image, engine), viewer)
    settle(view)
    assert shown(view) == np.argwhere(image).tolist()
    view.pipeline = spots_of(image, engine, 200)
    settle(view)
    assert shown(view) == np.argwhere(image > 200).tolist()
    view.layers[0].visible = False
    settle(view)
    assert shown(view) == []
    view.layers[0].visible = True
    view.pipeline = cp.Pipeline(image, [ops.Threshold(50)], engine=engine)
    settle(view)
    assert list(viewer.layers) == view.layers
    view.pipeline = spots_of(image, engine)
    settle(view)
    assert len(viewer.layers) == 2
    references = [weakref.ref(view), weakref.ref(view.spots.layers[0])]
    viewer.layers.remove(view.layers[0])
    del view
    until(lambda: not viewer.layers)
    until(lambda: gc.collect() >= 0 and not any(each() for each in references))
    until(lambda: not any("spots" in each.name for each in threading.enumerate()))


def test_each_channel_has_its_own_spots_and_too_many_are_said_to_be(
    viewer, engine, settle, monkeypatch
):
    monkeypatch.setattr("chunkplan._viewer.markers.MAX_POINTS", 20)
    image = np.stack([specks((200, 300), 10), specks((200, 300), 50, seed=1)])
    view = cp.show(spots_of(cp.open(image, axes="cyx"), engine), viewer)
    settle(view)
    assert shown(view, 0) == np.argwhere(image[0]).tolist()
    assert len({*map(tuple, shown(view, 1))} & {*map(tuple, np.argwhere(image[1]))}) == 20
    assert f"20 of {np.count_nonzero(image[1])} spots" in badge_of(viewer).text()


def test_a_costly_search_stops_says_how_far_it_got_and_goes_on_when_asked(
    viewer, engine, settle, until, notices, monkeypatch
):
    image = specks((2400, 2400), 200)
    gate = threading.Event()

    def slow_at_full_resolution(block):
        # Only full resolution has the odd rows of the specks.
        if block.any():
            gate.wait()
        return block

    monkeypatch.setattr("chunkplan._viewer.spots.ASK_AFTER_SECONDS", 0)
    chain = [ops.wrap(slow_at_full_resolution, 0), ops.LocalMaxima(3, 50)]
    try:
        view = cp.show(cp.Pipeline(image, chain, engine=engine), viewer)
        until(lambda: notices)
        assert "searched for spots" in notices.pop()
        # A new window's layout may move the view, which then asks again.
        until(lambda: view.question)
        assert "searched for spots" in view.question
        assert "% of the view searched" in badge_of(viewer).text()
        view.confirm()
    finally:
        gate.set()
    settle(view)
    assert shown(view) == np.argwhere(image).tolist()
    assert view.question is None
    assert "searched" not in badge_of(viewer).text()
