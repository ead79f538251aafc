from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.verify import errors_between, recheck
from tests.support.networks import convolutions
from tests.support.reference import noise

DATA = noise((20, 24, 28), np.float32)


def op(function, name="probe", **settings):
    def apply(self, block):
        return function(block)

    return type(name, (cp.Op,), {"__module__": __name__, "apply": apply, **settings})()


def looking(step=1, axis=-1, name="looking", **settings):
    """It adds the voxel that is `step` along an axis."""

    def function(block):
        picks = np.clip(np.arange(block.shape[axis]) + step, 0, block.shape[axis] - 1)
        return block + np.take(block, picks, axis)

    return op(function, name, **settings)


class Plus(cp.Op):
    other: object

    def apply(self, block, other):
        return block + other


@pytest.mark.parametrize("chunks", [None, 1000, (1, 8, 9)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch": 3}, {"buckets": (4,)}, {"cache": True}, {"pinned_level": 0}, {"block": 8}],
    ids=str,
)
def test_a_missing_halo_shows_on_any_grid(engine, chunks, settings):
    def verified(halo):
        chain = [looking(2, axis=0, halo=halo, **settings)]
        return cp.verify(cp.Pipeline(DATA, chain, chunks, engine=engine), box=np.s_[2:15, 3:9, 20:])

    right, wrong = verified(2), verified(1)
    assert (bool(right), right.max_error, right.where, right.unchecked) == (True, 0, None, ())
    assert (bool(wrong), wrong.fault) == (False, "looking")
    assert "Raise its halo, now 1," in str(wrong)


@pytest.mark.parametrize("chunks", [None, 8])
@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("plane", [7, 8, 11])
def test_one_plane_is_enough_whichever_way_an_op_looks(engine, chunks, step, plane):
    pipeline = cp.Pipeline(DATA, [looking(step, axis=0)], chunks, engine=engine)
    assert cp.verify(pipeline, box=plane).where == cp.Box((plane, 0, 0), (plane + 1, 24, 28))


@pytest.mark.parametrize(
    ("axis", "cure"), [(0, {"halo": (1, 0, 0, 0)}), (1, {"mixes_channels": True})]
)
def test_looking_along_time_or_channels_shows(engine, axis, cure):
    source = cp.open(noise((5, 2, 6, 7), np.float32), axes="tcyx")
    assert not cp.verify(cp.Pipeline(source, [looking(axis=axis)], engine=engine), box=2)
    assert cp.verify(cp.Pipeline(source, [looking(axis=axis, **cure)], engine=engine))


def test_a_batched_op_meets_no_time_point_that_is_padding(engine):
    class Bleach(cp.Op):
        batch = 2

        def apply_at(self, block, box):
            return block * np.arange(5, dtype=np.float32)[box.slices[0], None, None]

    source = cp.open(noise((5, 6, 7), np.float32), axes="tyx")
    assert cp.verify(cp.Pipeline(source, [Bleach()], engine=engine))


def test_block_statistics_and_misused_positions_show(engine):
    class Ramp(cp.Op):
        def apply_at(self, block, box):
            return block + np.arange(box.shape[-1], dtype=np.float32)

    for each in (op(lambda block: block / block.mean(), halo=4), Ramp()):
        assert cp.verify(cp.Pipeline(DATA, [each], engine=engine)).fault == each.name


def test_ops_are_checked_wherever_they_are_in_the_graph(engine):
    inner = cp.Pipeline(DATA, [looking()], name="inner", engine=engine)
    before, right = inner.read(), looking(name="right", halo=1)
    for source, chain in [
        (inner, [right]),
        ("dataset://inner", [right]),
        (DATA, [right, Plus("dataset://inner")]),
        (DATA, [right, looking(), looking(axis=0, name="later")]),
        (inner, [op(lambda block: block - block.mean(), overlap=2, block=8)]),
    ]:
        pipeline = cp.Pipeline(source, chain, engine=engine)
        assert cp.verify(pipeline, box=np.s_[4:9, 4:9, 4:9]).fault == "looking"
    assert engine.datasets["inner"] is inner
    assert not any(stage.compute for stage in inner.plan().stages)
    assert (inner.read() == before).all()


def test_seams_follow_a_box_through_changes_of_grid(engine):
    class Coarser(cp.Op):
        def apply(self, block):
            return block[:, :, ::2]

        def output_info(self, info):
            return replace(info, shape=(*info.shape[:2], info.shape[2] // 2))

    moved = ops.Warp(None, [[1, 0, 0, 0], [0, 1, 0, 14], [0, 0, 1, 0]])
    for halo in (0, 1):
        chain = [looking(axis=1, halo=halo), moved, Coarser()]
        found = cp.verify(cp.Pipeline(DATA, chain, engine=engine), box=np.s_[3:6, 2:6, 4:9])
        assert found.fault == (None if halo else "looking")


def test_built_in_ops_are_computed_again_and_agree_exactly(engine):
    pipeline = cp.Pipeline(DATA, [ops.Gaussian(1)], chunks=12, engine=engine)
    pipeline.read()
    blocks = pipeline.stats()["gaussian"].blocks
    found = cp.verify(pipeline)
    assert (found.ok, found.max_error, found.unchecked) == (True, 0, ())
    assert pipeline.stats()["gaussian"].blocks > blocks


def test_what_could_not_be_checked_is_named(engine):
    def unchecked(each, box=None, data=DATA):
        found = cp.verify(cp.Pipeline(data, [each], engine=engine), box=box)
        assert found.ok
        return str(found).partition("Not checked: ")[2]

    assert "probe, which has overlap" in unchecked(op(lambda b: b - b.mean(), overlap=2, block=8))
    lines = unchecked(looking(block=(1, 1, 28)), np.s_[:2, :2])
    assert "along z, y, where its block is one voxel thick" in lines
    assert "along x, where its block spans" in lines
    assert "along z, where the box is too thin" in unchecked(looking(axis=0, block=8), box=2)
    assert "one value all over" in unchecked(looking(), data=np.zeros_like(DATA))


def test_a_fixed_block_is_shifted_by_whole_pooled_voxels(engine):
    def pooled(block):
        assert block.shape == (16, 16)
        return np.kron(block.reshape(4, 4, 4, 4).max((1, 3)), np.ones((4, 4), np.float32))

    found = cp.verify(cp.Pipeline(DATA[0], [op(pooled, block=16)], engine=engine))
    assert (found.ok, found.unchecked) == (True, ())


def test_a_network_of_fixed_size_is_checked(engine, tmp_path):
    path = convolutions(tmp_path / "net.onnx", ndim=2, side=12, pads=1)
    for halo in (0, 2):
        found = cp.verify(cp.Pipeline(DATA[:2], [ops.Model(path, halo)], engine=engine))
        assert (found.fault, found.unchecked) == (None if halo else "model", ())


def test_an_op_that_fails_only_on_other_blocks_says_so(engine):
    picky = op(lambda block: block.reshape(DATA.shape))
    with pytest.raises(cp.ChunkplanError, match=r"second chunking.*must set block"):
        cp.verify(cp.Pipeline(DATA, [picky], engine=engine))


def test_rounding_is_told_apart_and_can_be_tolerated(engine):
    def through_mean(block):
        return block + block.mean() - block.mean()

    pipeline = cp.Pipeline(ndimage.uniform_filter(DATA), [op(through_mean)], engine=engine)
    strict = cp.verify(pipeline)
    assert "set a tolerance" in strict.advice
    loose = cp.verify(pipeline, tolerance=strict.max_error)
    assert (loose.ok, loose.differing, loose.max_error) == (True, 0, strict.max_error)


def test_a_box_larger_than_the_budget_streams(make_engine):
    engine = make_engine(memory="200kB", workers=2)
    data = np.arange(256 * 512, dtype=np.float32).reshape(256, 512)
    found = cp.verify(cp.Pipeline(cp.open(data, chunks=32), [looking(axis=0)], 64, engine=engine))
    assert (found.where.shape[1], found.max_error) == (512, 512)
    assert found.where.shape[0] > 192
    assert found.differing % 512 == 0
    assert engine.stats().peak_bytes <= 200_000


@pytest.mark.parametrize(
    ("a", "b", "dtype", "errors"),
    [
        ([2**64 - 1, 0], [2**64 - 2, 2**64 - 1], np.uint64, [1, 2.0**64]),
        ([2**62, -(2**63)], [2**62 + 1, 2**63 - 1], np.int64, [1, 2.0**64]),
        ([True, False], [False, False], bool, [1, 0]),
        ([np.nan, np.nan, np.inf, np.inf], [np.nan, 1, np.inf, -np.inf], "f4", [0, np.inf] * 2),
        ([60000], [-60000], np.float16, [120000]),
        ([3j, complex(np.nan, 1)], [4, complex(np.nan, 3)], np.complex64, [5, 2]),
    ],
)
def test_errors_are_right_for_every_dtype(a, b, dtype, errors):
    assert errors_between(np.array(a, dtype), np.array(b, dtype)).tolist() == errors


def test_recheck_compares_what_was_stored(engine):
    box = cp.Box((2, 3, 4), (10, 11, 12))
    wrong = cp.Pipeline(DATA, [looking()], engine=engine)
    assert recheck(wrong, 0, box, wrong.read()[box.slices]).fault == "looking"
    mask = cp.Pipeline(DATA.mean() < DATA, [looking(halo=1)], engine=engine)
    written = mask.read()[box.slices].astype(np.uint8)
    assert recheck(mask, 0, box, written)
    written[1, 2, 3] ^= 1
    found = recheck(mask, 0, box, written)
    assert (found.differing, found.where, found.fault) == (1, cp.Box((3, 5, 7), (4, 6, 8)), None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pipeline": DATA}, "takes a Pipeline, not ndarray"),
        ({"level": np.s_[:4]}, "a level is a whole number"),
        ({"box": np.s_[3:3]}, "no voxels"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": np.nan}, "tolerance must be"),
    ],
)
def test_bad_arguments_name_their_cause(engine, arguments, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.verify(**{"pipeline": cp.Pipeline(DATA, engine=engine)} | arguments)
