from dataclasses import replace

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import (
    TIMEOUT,
    Gate,
    assert_reads_as_planned,
    maximum,
    maximum_reference,
    probe,
    virtual,
)
from tests.support.reference import assert_close, gaussian, noise


class Peaks(cp.Op):
    """The greatest voxel in each box of 3 × 3, and within `halo` of it."""

    rounds_up: bool = True
    says_voxel_size: bool = True

    def apply(self, block):
        side = 3 + 2 * self.halo
        return np.lib.stride_tricks.sliding_window_view(block, (side, side))[::3, ::3].max((2, 3))

    def output_info(self, info):
        shape = [(side + 2 * self.rounds_up) // 3 for side in info.shape]
        sizes = np.multiply(info.voxel_size, 3 if self.says_voxel_size else 1)
        return replace(info, shape=shape, voxel_size=sizes)


def with_axis(info, at, length):
    new = {"shape": length, "chunks": 1, "axes": "c", "voxel_size": 1, "offset": 0, "units": None}
    return replace(
        info, **{k: np.insert(np.array(getattr(info, k), object), at, v) for k, v in new.items()}
    )


class Powers(cp.Op):
    halo = 1

    def apply(self, block):
        return np.stack([block, block // 2, block // 3])

    def output_info(self, info):
        return with_axis(info, 0, 3)


class Brightest(cp.Op):
    def apply(self, block):
        return block.max(0)

    def output_info(self, info):
        per_axis = ("shape", "chunks", "axes", "voxel_size", "offset", "units")
        return replace(info, **{name: getattr(info, name)[1:] for name in per_axis})


class Pairs(cp.Op):
    def apply(self, block):
        return block[1:] // 2 + block[:-1] // 2

    def output_info(self, info):
        return replace(info, shape=(info.shape[0] - 1, *info.shape[1:]))


def halved(array):
    padded = np.pad(np.float64(array), [(0, side % 2) for side in array.shape], "edge")
    return padded.reshape(len(padded) // 2, 2, -1, 2).mean((1, 3))


@pytest.mark.parametrize("settings", [{}, {"halo": 2}, {"halo": 1, "batch": 4}])
@pytest.mark.parametrize("rounds_up", [True, False])
def test_an_op_may_write_coarser_voxels(engine, settings, rounds_up):
    data, op = (
        noise((41, 50)),
        type("Own", (Peaks,), settings | {"__module__": __name__})(rounds_up),
    )
    chain = [maximum(1), op, maximum(1)]
    p = cp.Pipeline(cp.open(data, chunks=7), chain, 4, engine=engine)
    padded = np.pad(maximum_reference(data, 1), (op.halo, op.halo + 2 * rounds_up), "edge")
    assert [*p.stats()] == ["source", "max", "peaks", "max (2)"]
    np.testing.assert_array_equal(
        assert_reads_as_planned(p), maximum_reference(op.apply(padded), 1)
    )
    assert (p.info().voxel_size, p.info().offset) == ((3, 3), (1, 1))


def test_a_projection_spans_each_level(engine):
    class Total(cp.Op):
        def apply(self, block):
            return block.sum(0, keepdims=True)

        def output_info(self, info):
            return replace(info, shape=(1, *info.shape[1:]))

    data = noise((8, 32, 32), np.float32)
    p = cp.Pipeline(levels := [data, data[::2, ::2, ::2]], [Total()], engine=engine)
    np.testing.assert_array_equal(p.read(0)[0], data.sum(0))
    assert_close(p.read(1)[0], halved(data.sum(0)))
    anywhere = type("Anywhere", (Total,), {"any_level": True, "__module__": __name__})()
    p = cp.Pipeline(levels, [anywhere], engine=engine)
    np.testing.assert_array_equal(p.read(1)[0], levels[1].sum(0))


@pytest.mark.parametrize("chunks", [None, 4])
def test_an_op_that_mixes_channels_gets_them_all(engine, chunks):
    class Reversed(cp.Op):
        mixes_channels = True

        def apply(self, block):
            return block[::-1]

    data = noise((3, 9, 9))
    p = cp.Pipeline(cp.open(data, "cyx"), [ops.Dilate(1), Reversed()], chunks, engine=engine)
    np.testing.assert_array_equal(p.read(), data[::-1])


def test_a_changed_shape_alone_gives_the_voxel_size_at_every_level(engine):
    class Anywhere(Peaks):
        any_level = True

    data = noise((48, 48))
    p = cp.Pipeline([data, data[::12, ::12]], [Anywhere(says_voxel_size=False)], engine=engine)
    assert (p.info().voxel_size, p.info().offset, p.info(1).voxel_size) == (
        (3, 3),
        (1, 1),
        (36, 36),
    )
    np.testing.assert_array_equal(
        p.read(1), Peaks().apply(np.pad(data[::12, ::12], (0, 2), "edge"))
    )
    assert p.reduce() == Peaks().apply(data).sum()


@pytest.mark.parametrize("chunks", [None, 8])
def test_an_op_may_add_change_and_drop_channels(engine, chunks):
    data = noise((20, 30))
    powers = np.stack([data, data // 2, data // 3])
    pairs = powers[1:] // 2 + powers[:-1] // 2
    for chain, expected in [
        ([Powers()], powers),
        ([Powers(), ops.SelectChannel(2)], powers[2]),
        ([Powers(), Pairs()], pairs),
        ([Powers(), ops.Dilate(1), Pairs(), Brightest()], pairs.max(0)),
    ]:
        p = cp.Pipeline(data, chain, chunks, engine=engine)
        np.testing.assert_array_equal(assert_reads_as_planned(p), expected)
    np.testing.assert_array_equal(
        cp.Pipeline(data, [Powers()], engine=engine).read(0, 1), powers[1:2]
    )


def test_a_result_of_the_wrong_shape_names_the_right_one(engine):
    class Lazy(Peaks):
        def apply(self, block):
            return block

    with pytest.raises(cp.ChunkplanError, match=r"returned shape \(6, 6\).*expected \(2, 2\)"):
        cp.Pipeline(noise((6, 6)), [Lazy()], 2, engine=engine).read()


def pyramid(data):
    return cp.open([data, data[::2, ::2], data[::4, ::4], data[::8, ::8]], chunks=8)


@pytest.mark.parametrize("level", [0, 1])
def test_a_pinned_op_runs_at_one_level_and_coarser_ones_are_pooled_from_it(engine, level):
    data, gate = noise((70, 90), np.float32), Gate()
    p = cp.Pipeline(
        pyramid(data), [maximum(1, gate, pinned_level=level), ops.Gaussian(2)], engine=engine
    )
    own = maximum_reference(data[:: 2**level, :: 2**level], 1)
    assert (p.num_levels, p.info().voxel_size) == (4 - level, (2**level,) * 2)
    assert [s.name for s in p.plan(2).stages] == [
        "source",
        "max",
        "gaussian",
        "pyramid:gaussian at level 1",
        "pyramid:gaussian",
    ]
    assert_close(assert_reads_as_planned(p, 2), halved(halved(gaussian(own, 2))))
    calls = len(gate.calls)
    assert_close(p.read(1), halved(gaussian(own, 2)))
    assert len(gate.calls) == calls
    assert_close(p.read(0), gaussian(own, 2))


def test_pooled_labels_stay_labels_and_pooled_integers_keep_their_dtype(engine):
    data = np.where(noise((32, 32)) > 60, 10, 200).astype(np.uint8)
    op = probe(Gate(), pinned_level=0)
    labels = cp.Pipeline(cp.open(pyramid(data), kind="label"), [op], engine=engine)
    assert set(labels.read(2).flat) == {11, 201}
    image = cp.Pipeline(pyramid(data), [op], engine=engine)
    np.testing.assert_array_equal(
        image.read(1), np.rint(halved(data + 1)).astype(np.uint8), strict=True
    )


def test_a_pooled_level_streams_through_a_small_budget(make_engine):
    data, engine = noise((256, 256), np.float32), make_engine(memory=30_000, workers=2)
    p = cp.Pipeline(pyramid(data), [probe(Gate(), pinned_level=0)], engine=engine)
    assert_close(p.read(3), halved(halved(halved(data + 1))))
    assert engine.stats().peak_bytes <= 30_000


def test_a_chunk_made_of_a_billion_is_planned_started_and_dropped_at_once(engine, gate):
    source = cp.open(virtual((10**5,) * 3, (64,) * 3))
    p = cp.Pipeline(source, [probe(gate, pinned_level=0, slots=1, block=64)], engine=engine)
    level = p.num_levels - 1
    assert len(p.plan(level).stages[1].compute) == 1563**3
    request = p.request(level, np.s_[:1, :1, :1])
    gate.wait_for_calls(1)
    assert engine.stats().jobs < 10_000
    other = cp.Pipeline(source, engine=engine).request(0, np.s_[-1:, -1:, -1:])
    assert other.result(TIMEOUT).item() == 7
    request.cancel()
