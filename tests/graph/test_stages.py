"""How ops are cut into stages, tiled and keyed."""

import dataclasses
from typing import Any

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Apply, Gate, maximum, probe, virtual
from tests.support.reference import assert_close, gaussian, noise

DATA = noise((16, 24))


def names(p):
    return [stage.name for stage in p.plan().stages]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["gaussian+probe+threshold"]),
        ({"cache": True}, ["gaussian+probe", "threshold"]),
        ({"batch": 1}, ["gaussian", "probe", "threshold"]),
        ({"slots": 3}, ["gaussian", "probe", "threshold"]),
        ({"buckets": (2,)}, ["gaussian", "probe", "threshold"]),
    ],
)
def test_settings_cut_stages(engine, settings, expected):
    chain = [ops.Gaussian(1), probe(Gate(), **settings), ops.Threshold(1)]
    assert names(cp.Pipeline(DATA, chain, engine=engine)) == ["source", *expected]


def test_stages_of_the_same_name_keep_their_own_statistics(engine):
    p = cp.Pipeline(DATA, [probe(Gate(), batch=2)] * 2, 8, engine=engine)
    assert names(p) == list(p.stats()) == ["source", "probe", "probe (2)"]
    p.read()
    assert p.stats()["probe (2)"].blocks == 6


@pytest.mark.parametrize(
    ("box", "tile"),
    [
        (np.s_[1, 1, 7, :1024, :1024], (1, 1, 1, 256, 256)),
        (np.s_[1, 1, :1024, 7, :1024], (1, 1, 256, 1, 256)),
        (np.s_[1, 1, 4:7, :1024, :1024], (1, 1, 4, 256, 256)),
        (np.s_[1, 1, 3, 3, 3], (1, 1, 1, 256, 256)),
        (None, (1, 1, 64, 128, 128)),
    ],
)
def test_tiling_follows_the_request(engine, box, tile):
    array = virtual((3, 2, 2048, 2048, 2048), (1, 1, 64, 64, 64))
    assert (
        cp.Pipeline(array, [ops.Gaussian(2)], engine=engine).plan(0, box).stages[-1].chunks == tile
    )


@pytest.mark.parametrize("settings", [{"batch": 2}, {"buckets": (2,)}, {"cache": True}])
def test_some_stages_keep_one_grid(engine, settings):
    p = cp.Pipeline(virtual((512,) * 3, (32, 64, 64)), [probe(Gate(), **settings)], engine=engine)
    assert {p.plan(0, box).stages[-1].chunks for box in (3, np.s_[:, 3], None)} == {(32, 64, 64)}
    assert p.info().chunks == (32, 64, 64)


def test_a_fixed_block_is_given_whole_even_in_a_smaller_volume(engine):
    gate = Gate()
    p = cp.Pipeline(DATA, [probe(gate, block=(32, 16), halo=(1, 2))], chunks=4, engine=engine)
    np.testing.assert_array_equal(p.read(), DATA + 1)
    assert sorted(gate.starts) == [(-1, -2), (-1, 14)]
    assert {call[0].shape for call in gate.calls} == {(34, 20)}


def test_an_edit_keeps_everything_upstream(engine):
    gate = Gate()
    slow, source = maximum(1, gate, batch=4), cp.open(noise((20, 300, 300)))
    for later in ([], [ops.Threshold(9)], [ops.Gaussian(1), ops.Threshold(8)]):
        cp.Pipeline(source, [slow, *later], engine=engine).read(0, 4)
    assert len(gate.starts) == len(set(gate.starts)) == 9


def test_a_pipeline_on_a_pipeline_shares_its_chunks_and_engine(engine):
    first = cp.Pipeline(DATA, [ops.Gaussian(1)], 8, engine=engine)
    first.read()
    second = cp.Pipeline(first, [ops.Gaussian(2)], 8)
    assert names(second) == ["gaussian", "gaussian (2)"]
    assert_close(second.read(), gaussian(gaussian(DATA, 1), 2))


def adder(amount):
    class Add(cp.Op):
        def apply(self, block):
            return block + amount

    return Add()


class Table(cp.Op):
    values: np.ndarray

    def apply(self, block):
        return block + self.values[5000]


def table(amount):
    values = np.zeros(10_000, np.uint8)
    values[5000] = amount
    return Table(values)


@pytest.mark.parametrize("make", [adder, table, lambda n: Apply(lambda block: block + n)])
def test_ops_that_look_alike_do_not_share_chunks(engine, make):
    source = cp.open(DATA)
    for amount in range(20):
        result = cp.Pipeline(source, [make(amount)], engine=engine).read()
        np.testing.assert_array_equal(result, DATA + amount)


def test_new_code_and_a_new_cache_token_change_the_key(engine):
    state = {"amount": 1}

    class Stateful(cp.Op):
        def apply(self, block):
            return block + state["amount"]

        def cache_token(self):
            return state["amount"]

    def added():
        return int(cp.Pipeline(DATA, [Stateful()], engine=engine).read()[0, 0] - DATA[0, 0])

    assert added() == 1
    state["amount"] = 2
    assert added() == 2
    Stateful.apply = lambda self, block: block + 3
    assert added() == 3


def test_a_result_may_be_written_to_without_harming_the_cache(engine):
    def in_place(block):
        block += 1
        return block

    p = cp.Pipeline(DATA, [Apply(in_place)], engine=engine)
    p.read()[:] = 0
    np.testing.assert_array_equal(p.read(), DATA + 1)
    np.testing.assert_array_equal(cp.Pipeline(p.source, engine=engine).read(), DATA)


def test_a_flat_volume_gets_subsampled_levels(engine):
    data = noise((6, 1500, 2100))
    source = cp.open(data, voxel_size=(2, 0.5, 0.5), chunks=(2, 20, 30))
    p = cp.Pipeline(source, [ops.Gaussian((1, 4, 4))], engine=engine)
    assert (source.num_levels, p.num_levels) == (1, 4)
    assert (p.info(2).shape, p.info(2).voxel_size) == ((6, 375, 525), (2, 2, 2))
    assert_close(p.read(2), gaussian(data[:, ::4, ::4], 1))


def test_the_coarsest_level_of_a_cube_is_small_enough_for_3d(engine):
    p = cp.Pipeline(virtual((4096,) * 3, (64,) * 3), engine=engine)
    assert p.info(p.num_levels - 1).shape == (256, 256, 256)


@dataclasses.dataclass
class Settings:
    amount: int


class FromSettings(cp.Op):
    settings: Any

    def apply(self, block):
        return block + self.settings.amount


class Private(cp.Op):
    _amount: int = 0

    def __init__(self, amount):
        super().__init__()
        self._amount = amount

    def apply(self, block):
        return block + self._amount


class Extra(cp.Op, extra="allow"):
    def apply(self, block):
        return block + self.amount


def test_state_outside_plain_fields_is_in_the_key(engine):
    source, settings = cp.open(DATA), Settings(0)
    for amount in (1, 2):
        settings.amount = amount
        for op in (FromSettings(settings), Private(amount), Extra(amount=amount)):
            result = cp.Pipeline(source, [op], engine=engine).read()
            np.testing.assert_array_equal(result, DATA + amount)


def test_an_op_does_not_see_its_caller_s_array_change(engine):
    values = np.ones(10_000, np.uint8)
    p = cp.Pipeline(DATA, [Table(values)], engine=engine)
    values[:] = 3
    np.testing.assert_array_equal(p.read(), DATA + 1)


def test_an_axis_of_one_voxel_needs_no_halo(engine):
    data = noise((1, 1, 1, 60, 70))
    result = cp.Pipeline(data, [ops.Gaussian(200)], engine=engine).read()
    assert_close(result, gaussian(data, (0, 0, 0, 200, 200)))
    assert engine.stats().peak_bytes < 30e6


class Filled(cp.Op):
    values: np.ndarray

    def apply(self, block):
        return block + np.ma.filled(self.values[(0,) * self.values.ndim], 9)


def test_an_array_parameter_counts_with_its_mask_and_is_not_expanded(engine):
    source = cp.open(np.zeros(4, np.uint8))
    for values, added in (
        (np.ma.array([1, 2], np.uint8, mask=[False, True]), 1),
        (np.ma.array([1, 2], np.uint8, mask=[True, False]), 9),
        (np.broadcast_to(np.uint8(3), (2**20,) * 3), 3),
        (np.broadcast_to(np.uint8(4), (2**20,) * 3), 4),
    ):
        assert (cp.Pipeline(source, [Filled(values)], engine=engine).read() == added).all()
