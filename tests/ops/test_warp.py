import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import WatchedArray, assert_reads_as_planned, virtual, wait_until
from tests.support.reference import assert_close, noise, resampled, waves

DATA = noise((11, 30, 45))
FIELD = waves(5.0 * np.indices(DATA.shape), 7).astype(np.float32)
TURN = [[1, 0.1, 0, -2], [0.2, 0.8, -0.6, 14], [0, 0.6, 0.8, -5]]


def constant(*shift):
    return np.reshape(np.float32(shift), (-1, *[1] * len(shift)))


@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "grid-constant")])
def test_it_is_map_coordinates_whatever_the_chunks(make_engine, device, padding, mode):
    field = cp.open(FIELD, chunks=(2, 4, 9, 9))
    whole, cut = (
        cp.Pipeline(source, [ops.Warp(field)], chunks, padding, engine=make_engine(device)).read()
        for source, chunks in ((DATA, None), (cp.open(DATA, chunks=5), (3, 7, 13)))
    )
    assert whole.dtype == np.float32
    assert_close(whole, resampled(DATA, FIELD, mode=mode))
    np.testing.assert_array_equal(cut, whole)


@pytest.mark.parametrize("shape", [(50,), (20, 30)])
def test_fewer_axes_and_float64(engine, shape):
    data, field = (
        noise(shape, np.float64),
        np.random.default_rng(0).normal(0, 4, (len(shape), *shape)),
    )
    result = cp.Pipeline(data, [ops.Warp(field)], 8, engine=engine).read()
    np.testing.assert_allclose(result, resampled(data, field), rtol=0, atol=1e-11)


def test_labels_take_the_nearest_voxel(engine):
    labels = DATA.astype(np.uint64) + 2**63
    p = cp.Pipeline(cp.open(labels, kind="label"), [ops.Warp(FIELD)], 8, engine=engine)
    assert (p.info().kind, p.info().dtype) == ("label", np.uint64)
    np.testing.assert_array_equal(p.read() - 2**63, resampled(DATA, FIELD, order=0))


def test_a_coarser_field_is_interpolated_where_its_metadata_puts_it(engine):
    nodes = FIELD[:, ::4, ::5, :40:8]
    image = cp.open(DATA, voxel_size=0.3, units="um")
    field = cp.open(nodes, voxel_size=(1200, 1500, 2400), units="nm", chunks=2)
    places = np.indices(DATA.shape) / np.reshape([4, 5, 8], (3, 1, 1, 1))
    dense = [
        ndimage.map_coordinates(np.float64(each), places, order=1, mode="nearest") for each in nodes
    ]
    result = cp.Pipeline(image, [ops.Warp(field)], 7, engine=engine).read()
    assert_close(result, resampled(DATA, dense))
    np.testing.assert_array_equal(
        result, cp.Pipeline(image, [ops.Warp(field)], engine=engine).read()
    )


def test_a_bare_field_is_spread_over_the_image(engine):
    nodes = np.float64(FIELD[:, ::4, ::5, ::9])
    zoom = np.divide(DATA.shape, nodes.shape[1:])
    dense = [ndimage.zoom(each, zoom, order=1, mode="nearest", grid_mode=True) for each in nodes]
    assert_close(cp.Pipeline(DATA, [ops.Warp(nodes)], engine=engine).read(), resampled(DATA, dense))


@pytest.mark.parametrize(
    ("image_size", "field_size"), [(None, None), ((0.5, "um"), None), (None, (0.5, "um"))]
)
def test_a_field_stays_in_place_when_it_is_downsampled(engine, image_size, field_size):
    data, ramp = noise((32, 32)), np.indices((32, 32), np.float32) / 16
    field = cp.Pipeline(cp.open(ramp, "cyx", *field_size or ()), [ops.Downsample(2)], engine=engine)
    result = cp.Pipeline(cp.open(data, "yx", *image_size or ()), [ops.Warp(field)], engine=engine)
    assert_close(result.read()[1:-1, 1:-1], resampled(data, ramp)[1:-1, 1:-1])


def test_the_affine_comes_after_the_field(engine):
    alone = cp.Pipeline(DATA, [ops.Warp(None, TURN)], 8, engine=engine)
    expected = ndimage.affine_transform(np.float64(DATA), TURN, order=1, mode="nearest")
    assert_close(assert_reads_as_planned(alone), expected)
    both = cp.Pipeline(DATA, [ops.Warp(FIELD, [*TURN, [0, 0, 0, 1]])], 8, engine=engine)
    places = np.concatenate([np.indices(DATA.shape) + np.float64(FIELD), [np.ones(DATA.shape)]])
    places = np.tensordot(TURN, places, 1)
    assert_close(both.read(), resampled(DATA, places - np.indices(DATA.shape)))


def test_times_and_channels_are_warped_alike_and_a_field_may_follow_time(engine):
    data = noise((2, 20, 30, 3))
    field = waves(7.0 * np.indices((20, 30))).astype(np.float32)
    fields = cp.open(np.stack([field, -field]).transpose(0, 2, 3, 1), axes="tyxc")
    result = cp.Pipeline(cp.open(data, "tyxc"), [ops.Warp(fields)], engine=engine).read()
    for t, c in np.ndindex(2, 3):
        assert_close(result[t, ..., c], resampled(data[t, ..., c], (1 - 2 * t) * field))


def test_a_field_can_warp_itself(engine):
    field = cp.Pipeline(FIELD, engine=engine)
    result = cp.Pipeline(field, [ops.Warp(field)], 8).read()
    assert_close(result, np.array([resampled(each, FIELD) for each in FIELD]))


def test_displacements_are_in_level_0_voxels_at_every_level(engine):
    data = noise((40, 48))
    p = cp.Pipeline([data, half := data[::2, ::2]], [ops.Warp(constant(4, -6))], engine=engine)
    np.testing.assert_array_equal(p.read(1), resampled(half, constant(2, -3)))
    shifted = cp.Pipeline(p.source, [ops.Warp(None, [[1, 0, 4], [0, 1, -6]])], engine=engine)
    np.testing.assert_array_equal(shifted.read(1), p.read(1))


def test_no_displacement_changes_nothing_even_beside_nan(engine):
    data = np.float32(DATA)
    data[3, 4, 5], data[5, 6, 7] = np.nan, np.inf
    result = cp.Pipeline(data, [ops.Warp(constant(0, 0, 0))], 6, engine=engine).read()
    np.testing.assert_array_equal(result, data)


def test_the_plan_stops_at_the_field_and_goes_on_once_that_is_held(engine):
    image = WatchedArray(noise((64, 64)), (8, 8))
    shifts = np.zeros((2, 64, 64), np.float32)
    shifts[1, :32] = 24
    field = cp.Pipeline(cp.open(shifts, "cyx", chunks=(2, 16, 16)), engine=engine)
    p = cp.Pipeline(image, [ops.Warp(field)], 16, engine=engine)
    box = np.s_[16:48, :16]
    plan = p.plan(0, box)
    assert "depends on its field's values, which are not held for 2 of 2" in plan.stops
    assert [stage.name for stage in plan.stages] == ["source (2)", "warp"]

    field.read(0, np.s_[:, 16:32, :16])
    assert "1 of 2" in p.plan(0, box).stops
    field.read()
    assert not image.gate.calls
    expected = {(y, x) for y in (2, 3) for x in (3, 4)} | {(y, x) for y in (4, 5) for x in (0, 1)}
    assert set(p.plan(0, box).stages[0].compute) == expected
    assert_reads_as_planned(p, 0, box)
    assert {(y.start // 8, x.start // 8) for y, x in image.gate.calls} == expected


def test_a_plan_of_a_billion_chunks_stops_and_says_so(engine):
    (field := cp.Pipeline(constant(1, 2, 3), engine=engine)).read()
    p = cp.Pipeline(virtual((10**5,) * 3, (64,) * 3), [ops.Warp(field)], engine=engine)
    assert "at most 4,096 chunks" in p.plan().stops


def test_nan_is_no_displacement_and_infinity_leads_to_the_border(engine):
    field = FIELD.copy()
    field[0, 2, 3, 4] = field[:, 5] = np.nan
    field[1, 7, 8, 9], field[2, 1, 1, 1], field[2, 9, 9, 9] = np.inf, -np.inf, 1e30
    result = cp.Pipeline(DATA, [ops.Warp(field)], 6, engine=engine).read()
    assert_close(result, resampled(DATA, np.clip(np.nan_to_num(field), -99, 99)))


def test_a_wild_field_fails_its_own_chunk_and_reads_nothing_for_it(engine):
    image, nodes = virtual((10**5,) * 3, (64,) * 3), np.zeros((3, 4, 4, 4), np.float32)
    nodes[:, 0, 0, 0] = 1e9
    p = cp.Pipeline(image, [ops.Warp(cp.open(nodes, voxel_size=64))], 64, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"scatters chunk \(0, 0, 0\) of warp.* too much"):
        p.read(0, np.s_[:9, :9, :9])
    assert not image.gate.calls
    plan = p.plan(0, np.s_[:9, :9, :128])
    assert (set(plan.stages[-1].failed), "is refused" in plan.stops) == ({(0, 0, 0)}, True)
    assert (p.read(0, np.s_[:9, :9, 64:128]) == 7).all()


def test_a_field_that_leads_far_away_reads_only_there(engine):
    image = virtual((10**5,) * 3, (16,) * 3)
    p = cp.Pipeline(image, [ops.Warp(constant(64_000, np.inf, np.nan))], 16, engine=engine)
    assert (p.read(0, np.s_[:16, :16, :16]) == 7).all()
    assert [[axis.start for axis in key] for key in image.gate.calls] == [[64_000, 99_984, 0]]


@pytest.mark.parametrize("amplitude", [3, 40])
def test_it_streams_through_a_small_budget(make_engine, device, amplitude):
    data, engine = noise((300, 400), np.float32), make_engine(device, memory=300_000, workers=2)
    field = waves(np.indices(data.shape) * 2.0, amplitude).astype(np.float32)
    smooth = cp.Pipeline(cp.open(data, chunks=16), [ops.Scale(2)], 16, engine=engine)
    p = cp.Pipeline(smooth, [ops.Warp(cp.open(field, "cyx", chunks=32)), ops.Scale(0.5)], 32)
    assert_close(p.read(), resampled(data, field))
    assert engine.stats().peak_bytes <= 300_000


def test_a_cancelled_warp_leaves_no_job(engine, gate):
    field = WatchedArray(FIELD, (3, 4, 8, 8), gate)
    p = cp.Pipeline(DATA, [ops.Warp(field)], 8, engine=engine)
    request = p.request()
    gate.wait_for_calls(1)
    request.cancel()
    gate.open()
    wait_until(lambda: not engine.stats().jobs)
    assert (p.stats()["warp"].calls, p.stats()["source"].calls) == (0, 0)


@pytest.mark.parametrize(
    ("field", "affine", "cause"),
    [
        (None, None, "a field, an affine or both"),
        (FIELD[:2], None, r"each of zyx.*the field is czyx \(2, 11, 30, 45\)"),
        (DATA, None, "needs a c axis"),
        (FIELD, np.eye(3), "affine is for 2 axes, but the input has 3"),
        (FIELD, np.ones((4, 4)), "an affine for n axes"),
        (FIELD, np.full((3, 4), np.nan), "finite"),
    ],
)
def test_a_field_or_an_affine_that_does_not_fit_is_refused(field, affine, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(DATA, [ops.Warp(field, affine)])
