import numpy as np
import pytest
from scipy import ndimage
from skimage.feature import match_template

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices import routines
from tests.support.probes import TIMEOUT, Gate, assert_reads_as_planned, wait_until
from tests.support.reference import CORPUS, needs_corpus, node_positions, resampled, texture, waves


def shifted(image, shift):
    """The fixed image for which `shift` is the right answer."""
    return ndimage.shift(image, np.negative(shift), mode="nearest")


def inner(field):
    return field[(slice(None), *[slice(1, -1)] * (field.ndim - 1))].reshape(len(field), -1).T


@pytest.mark.parametrize(
    ("shape", "shift", "window"),
    [((60, 70), (1.3, -2.6), 16), ((60, 70), (-2.9, 0.5), 15), ((26, 27, 30), (0.4, -1.7, 2.2), 9)],
)
def test_a_shift_is_found_between_voxels(engine, shape, shift, window):
    moving = texture(shape)
    p = cp.Pipeline(
        moving, [ops.BlockMatch(3 * shifted(moving, shift) + 500, window, 3, 8)], engine=engine
    )
    lattice = tuple(-(-side // 8) for side in shape)
    assert (p.info().shape, p.info().axes[0], p.info().dtype) == (
        (len(shape), *lattice),
        "c",
        np.float32,
    )
    errors = np.linalg.norm(inner(p.read()) - shift, axis=1)
    assert np.median(errors) < 0.1


def test_a_whole_shift_is_found_exactly(engine):
    moving = texture((60, 70))
    field = cp.Pipeline(
        moving, [ops.BlockMatch(np.roll(moving, (-2, 3), (0, 1)), 10, 4)], engine=engine
    )
    assert abs(inner(field.read()) - (2, -3)).max() < 1e-3


@pytest.mark.parametrize(("window", "stride"), [((9, 12), (7, 4)), ((4, 5), (9, 8))])
def test_each_node_has_the_peak_that_scikit_image_finds_in_its_window(engine, window, stride):
    moving, fixed, search = texture((45, 50)), texture((45, 50), seed=1), np.array([2, 5])
    p = cp.Pipeline(
        moving, [ops.BlockMatch(fixed, window, tuple(search), stride)], 3, engine=engine
    )
    field, centres = p.read(), node_positions(p.info(), p.source.info())
    moving, fixed = (np.pad(np.float64(each), 20, "edge") for each in (moving, fixed))
    compared = 0
    for node in np.ndindex(field.shape[1:]):
        start = centres[:, *node] - (np.array(window) - 1) / 2
        assert not (start % 1).any()
        low, high = start.astype(int) + 20, start.astype(int) + 20 + window
        template = fixed[*map(slice, low, high)]
        scores = match_template(moving[*map(slice, low - search, high + search)], template)
        second, best = np.sort(scores, None)[-2:]
        if best > 0.01 and best - second > 1e-3 and template.std() > 0.01:
            peak = np.unravel_index(scores.argmax(), scores.shape) - search
            assert abs(field[:, *node] - peak).max() <= 1
            compared += 1
    assert compared > field[0].size / 2


def test_no_bit_depends_on_chunks_or_batches_and_the_devices_agree(make_engine, device):
    moving = texture((14, 24, 30))
    op = ops.BlockMatch(resampled(moving, waves(3.0 * np.indices(moving.shape), 2)), 7, 2, 6)
    usual, cut, on_cpu = (
        assert_reads_as_planned(
            cp.Pipeline(cp.open(moving, chunks=8), [op], chunks, engine=make_engine(on))
        )
        for chunks, on in ((None, device), (2, device), (None, "cpu"))
    )
    np.testing.assert_array_equal(cut, usual)
    np.testing.assert_allclose(usual, on_cpu, atol=2e-3)


@pytest.mark.parametrize("flat", [0, 0.1, 65535, 1e38, np.nan, np.inf])
def test_featureless_windows_give_zero(engine, flat):
    features, blank = texture((40, 40)), np.full((40, 40), flat, np.float32)
    for moving, fixed in ((blank, blank), (features, blank), (blank, features)):
        assert not cp.Pipeline(moving, [ops.BlockMatch(fixed, 8, 2)], engine=engine).read().any()


def test_an_axis_with_no_features_gives_zero(engine):
    stripes = np.tile(texture(64), (40, 1))
    field = cp.Pipeline(stripes, [ops.BlockMatch(np.roll(stripes, -2, 1), 12, 3)], engine=engine)
    assert abs(inner(field.read()) - (0, 2)).max() < 0.01


def test_a_bright_background_hot_voxels_and_nan_do_not_hide_a_match(engine):
    moving = np.round(texture((64, 64)) / 4) + 60_000
    fixed = np.roll(moving, -1, 0)
    moving[5::16, 5::16], fixed[9::16, 9::16] = np.nan, np.inf
    moving[18, 14] = 0
    field = cp.Pipeline(moving, [ops.BlockMatch(fixed, 16, 2)], engine=engine).read()
    assert np.isfinite(field).all()
    assert abs(inner(field) - (1, 0)).max() < 0.1


@pytest.mark.parametrize("bright", [65_535, 1e7])
def test_something_very_bright_beside_a_window_does_not_hide_its_match(engine, bright):
    moving = np.round(texture((48, 48)) / 4) + 200
    moving[: 48 if bright < 1e6 else 20, 33 : 48 if bright < 1e6 else 34] = bright
    field = cp.Pipeline(moving, [ops.BlockMatch(np.roll(moving, 1, 0), 16, 4)], engine=engine)
    np.testing.assert_allclose(field.read()[:, 1, 1], (-1, 0), atol=0.01)


def test_a_pooled_level_matches_a_subsampled_one_in_place(engine):
    class Same(ops.Scale):
        pinned_level = 0

    image = ndimage.zoom(texture((8, 130)), 8)
    pooled = cp.Pipeline(image, [Same()], engine=engine)
    field = cp.Pipeline(pooled, [ops.BlockMatch(image, 16, 4)]).read(1)
    assert abs(np.median(field, axis=(1, 2))).max() < 0.1


def test_sparse_windows_read_little_more_than_themselves():
    cells = cp.open("synthetic://cells")
    plan = cp.Pipeline(cells, [ops.BlockMatch(cells, 16, 4, 1024)]).plan(0, np.s_[:, 1, 1, 1])
    assert len(plan.stages[0].compute) == 4 * 2 * 2


def test_a_weak_match_can_be_refused(engine):
    moving, fixed = texture((64, 64)), texture((64, 64), seed=1)
    fixed[:32] = np.roll(moving, -1, 1)[:32]
    field = cp.Pipeline(moving, [ops.BlockMatch(fixed, min_score=0.9)], engine=engine).read()
    assert (field[1, :2] > 0.9).all()
    assert not field[:, 2:].any()


def test_each_plane_and_time_point_can_be_matched_on_its_own(engine):
    fixed = texture((3, 48, 48))
    movie = np.array([[np.roll(fixed[z], (z, t), (0, 1)) for z in range(3)] for t in range(2)])
    op = ops.BlockMatch(fixed, 16, 3, per_plane=True)
    p = cp.Pipeline(cp.open(movie, "tzyx"), [op], (2, 2, 2, 2), engine=engine)
    assert (p.info().axes, p.info().shape) == (tuple("ctzyx"), (3, 2, 3, 3, 3))
    expected = [[[0] * 3, range(3), [t] * 3] for t in range(2)]
    np.testing.assert_allclose(p.read()[..., 1, 1].swapaxes(0, 1), expected, atol=1e-3)


def test_every_level_is_matched_and_counts_level_0_voxels(engine):
    moving = ndimage.zoom(texture((64, 64)), 2)
    fixed = np.roll(moving, (-6, 4), (0, 1))
    moving, fixed = (cp.open([each, each[::2, ::2]]) for each in (moving, fixed))
    p = cp.Pipeline(moving, [ops.BlockMatch(fixed, 16, 8)], engine=engine)
    pinned = cp.Pipeline(moving, [ops.BlockMatch(fixed, 16, 8, level=1)], engine=engine)
    assert (p.info(1).shape, pinned.num_levels) == ((2, 4, 4), 1)
    assert abs(inner(p.read(1)) - (6, -4)).max() < 1e-2
    np.testing.assert_array_equal(pinned.read(), p.read(1))
    warped = cp.Pipeline(moving, [ops.Warp(pinned)], engine=engine)
    middle = np.s_[48:80, 48:80]
    np.testing.assert_allclose(
        warped.read(0, middle), cp.Pipeline(fixed, engine=engine).read(0, middle), atol=0.1
    )


def test_a_call_that_nobody_wants_stops_between_windows(engine, monkeypatch):
    monkeypatch.setattr(routines, "_CPU_PORTION", 1)
    monkeypatch.setattr(routines, "_GPU_PORTION", 1)
    gate, run = Gate(is_open=False), routines.Matching.run

    def gated(self, *arguments):
        *rest, stops = arguments
        return run(self, *rest, lambda: gate.enter(()) or stops())

    monkeypatch.setattr(routines.Matching, "run", gated)
    p = cp.Pipeline(texture((64, 64)), [ops.BlockMatch(texture((64, 64)))], engine=engine)
    request = p.request()
    gate.let_one_through()
    gate.wait_for_calls(2)
    request.cancel()
    gate.open()
    wait_until(lambda: not engine.stats().jobs)
    assert (len(gate.calls), p.stats()["block_match"].failed) == (2, 0)
    assert p.request().result(TIMEOUT).shape == (2, 4, 4)


@pytest.mark.parametrize(
    ("moving", "arguments", "cause"),
    [
        (np.zeros((9, 8)), (), r"input is yx \(9, 8\).*block_match's fixed is yx \(8, 8\)"),
        (cp.open(np.zeros((2, 8, 8)), "cyx"), (), "put SelectChannel before it"),
        (cp.open(np.zeros((8, 2, 8)), "ytx"), (), "t before space"),
        (np.zeros((8, 8)), (0,), "window"),
        (np.zeros((8, 8)), (4, -1), "search"),
        (np.zeros((8, 8)), (4, "1 um"), "no unit of length"),
    ],
)
def test_what_cannot_be_matched_is_refused(moving, arguments, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(moving, [ops.BlockMatch(np.zeros((8, 8)), *arguments)])


@needs_corpus
@pytest.mark.parametrize("name", ["test-image.h5", "syto.zarr", "xyz_8bit__nuclei_autothresh.tif"])
def test_real_volumes_register_to_within_a_third_of_a_voxel(make_engine, name):
    moving = cp.Pipeline(CORPUS / name, engine=make_engine())
    info, voxels = moving.info(), moving.read()
    fixed = resampled(voxels, waves(np.indices(info.shape)), order=3)
    source = cp.open(fixed, voxel_size=info.voxel_size, units=info.units)
    field = cp.Pipeline(moving, [ops.BlockMatch(source, 10, 3, 5)])
    errors = np.linalg.norm(field.read() - waves(node_positions(field.info(), info)), axis=0)
    assert np.median(errors) < 0.3
    registered = cp.Pipeline(moving, [ops.Warp(field)]).read()
    assert abs(registered - fixed).mean() < abs(voxels - fixed).mean() / 3
