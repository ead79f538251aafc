"""The contract between the engine and an op of one's own."""

from dataclasses import replace

import numpy as np
import pydantic
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Apply, Gate, probe
from tests.support.reference import noise

DATA = noise((10, 13))


class Shift(cp.Op):
    distance: int = 2

    @property
    def halo(self):
        return (0, self.distance)

    def apply(self, block):
        return block[:, 2 * self.distance :]


@pytest.mark.parametrize(("padding", "mode"), [("edge", "edge"), ("zero", "constant")])
def test_an_op_may_return_its_block_less_a_halo_that_is_a_property(engine, padding, mode):
    result = cp.Pipeline(DATA, [Shift(distance=7)], 3, padding, engine=engine).read()
    np.testing.assert_array_equal(result, np.pad(DATA, ((0, 0), (0, 7)), mode)[:, 7:])


def test_the_box_is_where_the_block_lies(engine):
    class Column(cp.Op):
        halo = 2

        def apply_at(self, block, box):
            return np.broadcast_to(np.arange(box.start[1], box.stop[1]), box.shape)

        def output_info(self, info):
            return replace(info, dtype=np.int64)

    p = cp.Pipeline(DATA, [Column(), Shift()], 4, engine=engine)
    np.testing.assert_array_equal(p.read()[3], np.minimum(np.arange(13) + 2, 12))
    assert list(p.stats()) == ["source", "column+shift"]


def test_an_int_halo_leaves_time_and_channels_alone(engine):
    gate = Gate()
    cp.Pipeline(noise((2, 3, 4, 5, 6)), [probe(gate, halo=1)], engine=engine).read()
    assert {call[0].shape for call in gate.calls} == {(1, 1, 6, 7, 8)}


def test_a_batch_may_come_back_as_a_list(engine):
    class Listed(cp.Op):
        batch = 5

        def apply_batch(self, blocks, boxes):
            return [block * 2 for block in blocks]

    np.testing.assert_array_equal(cp.Pipeline(DATA, [Listed()], 4, engine=engine).read(), DATA * 2)


def test_a_buffer_that_an_op_reuses_is_not_what_is_held(engine):
    buffer = np.empty((1, 5, 13), np.uint8)

    class Reusing(cp.Op):
        batch = 1

        def apply_batch(self, blocks, boxes):
            return np.add(blocks, 1, out=buffer)

    p = cp.Pipeline(DATA, [Reusing()], (5, 13), engine=engine)
    p.read()
    np.testing.assert_array_equal(p.read(), DATA + 1)


def test_another_dtype_is_accepted_if_no_value_changes(engine):
    result = cp.Pipeline(DATA, [Apply(lambda block: block * 2.0)], engine=engine).read()
    np.testing.assert_array_equal(result, DATA * 2, strict=True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda block: block[1:],
            r"apply returned shape \(9, 13\) for a block; expected \(10, 13\)",
        ),
        (lambda block: block.sum(), r"returned shape \(\)"),
        (lambda block: None, "returned NoneType, not an array"),
        (lambda block: block / 7, "float64 values that uint8 cannot hold; declare .* output_info"),
        (lambda block: block.astype(int) - 200, "int64 values that uint8 cannot hold"),
        (lambda block: 1 / 0, r"apply raised ZeroDivisionError: division by zero \(chunk \(0, 0\)"),
    ],
)
def test_an_op_that_breaks_the_contract_is_named(engine, function, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(DATA, [Apply(function)], engine=engine).read()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"halo": -1}, "probe's halo must be whole numbers of at least 0"),
        ({"halo": 1.5}, "probe's halo"),
        ({"halo": (1, 1, 1)}, "probe's halo has 3 values, but the axes are yx"),
        ({"batch": 0}, "probe's batch"),
        ({"slots": "two"}, "probe's slots"),
        ({"buckets": 4}, "probe's buckets"),
        ({"buckets": (None, 4)}, "probe's buckets"),
        ({"block": 0}, "probe's block"),
        ({"device": "cuda"}, "probe's device"),
        ({"name": None}, "name must be text"),
        ({"cost": (0.1, None)}, "probe's cost"),
        ({"cost": (-0.1, 1)}, "probe's cost"),
        ({"cost": (0.1, float("nan"))}, "probe's cost"),
        ({"halo": 10**200}, "halo is over"),
        ({"cache_token": lambda self: 1 / 0}, "cache_token.*ZeroDivisionError"),
        ({"overlap": -2}, "probe's overlap must be whole"),
        ({"overlap": "2"}, "probe's overlap must be whole"),
        ({"pinned_level": -1}, "probe's pinned_level"),
        ({"pinned_level": 1}, "pinned to level 1, but the last level of its input is 0"),
        ({"output_info": lambda self, info: None}, "not an ArrayInfo"),
        ({"output_info": lambda self, info: replace(info, shape=(99, 99))}, "by a whole number"),
        ({"output_info": lambda self, info: replace(info, axes="zx")}, "only c may come or go"),
    ],
)
def test_a_bad_setting_is_refused_when_the_pipeline_is_made(engine, settings, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(DATA, [probe(Gate(), **settings)], engine=engine)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.Gaussian(), "gaussian: sigma is required"),
        (lambda: ops.Gaussian(-1), "sigma cannot be -1: .* not negative"),
        (lambda: ops.Gaussian(float("nan")), "sigma cannot be nan"),
        (lambda: ops.Gaussian("2 furlongs"), "sigma cannot be '2 furlongs'"),
        (lambda: ops.Gaussian(()), "sigma cannot be"),
        (lambda: ops.Gaussian(1, truncate=0), "truncate cannot be 0"),
        (lambda: ops.Gaussian(1, sgima=2), "no parameter 'sgima'; it takes sigma, truncate"),
        (lambda: ops.Gaussian(1, 2, 3), "takes sigma, truncate"),
        (lambda: ops.Gaussian(1, sigma=2), "at most once"),
        (lambda: ops.Threshold(5, 4), r"high \(4\) is below low \(5\)"),
        (lambda: ops.Threshold(float("nan")), "low cannot be nan"),
        (lambda: Shift(distance="far"), "shift: distance cannot be 'far'"),
    ],
)
def test_a_bad_parameter_is_named(make, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        make()


def test_an_op_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        Shift().distance = 3


def test_apply_may_return_the_same_buffer_for_each_block_of_a_batch(engine):
    buffer = np.empty((4, 4), np.uint8)

    class Reusing(cp.Op):
        batch = 8

        def apply(self, block):
            return np.add(block, 1, out=buffer)

    np.testing.assert_array_equal(cp.Pipeline(DATA, [Reusing()], 4, engine=engine).read(), DATA + 1)
