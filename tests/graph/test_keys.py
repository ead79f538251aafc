"""An op's key follows whatever its code reads."""

import dataclasses
import functools
import logging
import os
import sys
import threading
import types
from typing import Any

import numpy as np
import pytest
from scipy import interpolate

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Apply, Gate
from tests.support.reference import noise

DATA = noise((16, 16), np.uint8).astype(np.float32)
GAIN = 2.0


@dataclasses.dataclass
class Settings:
    gain: float = 2.0

    def scale(self, block):
        return block * self.gain

    def set_gain(self, gain):
        self.gain = gain


class Tensor:
    """As torch's are, its weights are no attribute."""

    def __init__(self, weights):
        self.numpy = lambda: weights

    dtype = numpy = None

    def detach(self):
        return self

    cpu = detach


def helper(block):
    return block * GAIN


def by_global(patch):
    return ops.wrap(lambda b: b * GAIN, 0), lambda: patch.setitem(globals(), "GAIN", 3.0)


def by_helpers_global(patch):
    return ops.wrap(lambda b: helper(b), 0), by_global(patch)[1]


def by_another_helper(patch):
    return by_helpers_global(patch)[0], lambda: patch.setitem(globals(), "helper", lambda b: b * 3)


def by_kernels_global(patch):
    @cp.kernel
    def inner(x):
        return x * GAIN

    @cp.kernel
    def outer(x):
        return inner(x)

    return outer(), by_global(patch)[1]


def by_closure(patch):
    gain = 2

    def change():
        nonlocal gain
        gain = 3

    return ops.wrap(lambda b: b * gain, 0), change


def by_module(patch):
    patch.setitem(sys.modules, "config", config := types.ModuleType("config"))
    config.gain = 2
    return Apply(lambda b: b * config.gain), lambda: setattr(config, "gain", 3)


def by_environment(patch):
    op = Apply(lambda b: b * int(os.environ.get("GAIN", "2")))
    return op, lambda: patch.setenv("GAIN", "3")


def by_one_value_of_a_large_array(patch):
    table = np.full((300, 1000), 2, np.float32)[:, ::2]
    return Apply(lambda b: b * table[123, 457]), lambda: table[123, 457:458].fill(3)


def by_dict_that_also_counts(patch):
    state = {"calls": 0, "gain": 2}

    def scaled(block):
        state["calls"] += 1
        return block * state["gain"]

    return Apply(scaled), lambda: state.update(gain=3)


def by_bound_method(patch):
    settings = Settings()
    return Apply(settings.scale), lambda: settings.set_gain(3)


def by_default(patch):
    def scaled(block, gains=[2]):  # noqa: B006
        return block * gains[0]

    return Apply(scaled), lambda: scaled.__defaults__[0].insert(0, 3)


def by_mutable_field(patch):
    op = ops.wrap(lambda b, gains: b * gains[0], 0, gains=[2])
    return op, lambda: op.gains.insert(0, 3)


def by_class_attribute(patch):
    cls = type("Own", (cp.Op,), {"apply": lambda self, b: b * self._gain(), "_gain": lambda _: 2})
    return cls(), lambda: setattr(cls, "_gain", lambda _: 3)


def by_weights(patch):
    class Net(cp.Op):
        weights: Any

        def apply(self, block):
            return block * self.weights.numpy()

    weights = np.full(1, 2, np.float32)
    return Net(Tensor(weights)), lambda: weights.fill(3)


def by_librarys_object(patch):
    curve = interpolate.BSpline([0.0, 1.0], [2.0], 0)
    return Apply(lambda b: b * curve(0.5)), lambda: curve.c.fill(3)


def by_another_pipeline(patch):
    op, change = by_closure(patch)
    other = cp.Pipeline(np.ones((1, 1)), [op], engine=cp.Engine("cpu", workers=1))
    return Apply(functools.partial(lambda p, b: b * p.read(), other)), change


CHANGES = [each for name, each in list(globals().items()) if name.startswith("by_")]


@pytest.mark.parametrize("make", CHANGES)
def test_a_change_between_two_reads_gives_the_new_value_throughout(engine, make, monkeypatch):
    op, change = make(monkeypatch)
    p = cp.Pipeline(cp.Pipeline(DATA, [op], 4, engine=engine), [ops.Scale(1, 1)], 4)
    np.testing.assert_array_equal(p.read(0, np.s_[:8]), DATA[:8] * 2 + 1)
    change()
    np.testing.assert_array_equal(p.read(), DATA * 3 + 1)


@pytest.mark.parametrize("how", ["export", "reduce", "dask", "dask by blocks", "further input"])
def test_every_way_to_compute_looks_again(engine, monkeypatch, tmp_path, how):
    op, change = by_global(monkeypatch)
    p = cp.Pipeline(DATA, [op], 4, engine=engine)
    lazy, added = p.to_dask(), cp.Pipeline(0 * DATA, [ops.Add(p)], engine=engine)
    p.read(0, np.s_[:8])
    change()
    ways = {
        "export": lambda: cp.Pipeline(cp.export(p, tmp_path / "a.zarr")).read().sum(),
        "reduce": p.reduce,
        "dask": lambda: lazy.compute().sum(),
        "dask by blocks": lambda: lazy.sum().compute(),
        "further input": lambda: added.read().sum(),
    }
    assert ways[how]() == DATA.sum() * 3


def test_a_change_back_finds_no_chunk_that_was_computed_meanwhile(engine, monkeypatch):
    gate = Gate(is_open=False)
    p = cp.Pipeline(DATA, [Apply(lambda b: gate.enter(b) or b * GAIN)], engine=engine)
    request = p.request()
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    gate.open()
    request.result()
    p.read()
    monkeypatch.undo()
    np.testing.assert_array_equal(p.read(), DATA * 2)


def test_an_op_that_keeps_records_keeps_its_chunks(engine):
    class Meter:
        total = 0

        def add(self, block):
            self.total += block.size
            self.last = block

        def report(self):
            return self.total

    count, shapes, seen, meter, lock = 0, [], {"calls": 0}, Meter(), threading.Lock()

    def noting(block, log):
        nonlocal count
        with lock:
            count += 1
            seen["calls"] += 1
            shapes.append(block.shape)
            log.append(block)
            meter.add(block)
        logging.getLogger(__name__).debug("called")
        return block

    p = cp.Pipeline(DATA, [ops.wrap(noting, 0, log=[])], 8, engine=engine)
    for _ in range(3):
        p.read()
    assert (count, seen["calls"], len(shapes), meter.report()) == (4, 4, 4, DATA.size)


def test_an_op_that_reads_back_what_it_writes_is_computed_once_a_read(engine):
    calls = []
    p = cp.Pipeline(DATA, [Apply(lambda b: calls.append(1) or b * len(calls))], engine=engine)
    assert [p.read().sum() / DATA.sum() for _ in range(3)] == [1, 2, 3]


def test_an_op_may_refer_to_its_own_pipeline(engine):
    p = cp.Pipeline(DATA, [Apply(lambda b: b * len(p.ops))], engine=engine)
    p.read()
    assert p.plan().stages[-1].held


def test_a_file_that_an_op_names_counts(engine, tmp_path):
    (path := tmp_path / "gain.txt").write_text("2")
    p = cp.Pipeline(DATA, [Apply(lambda b: b * float(path.read_text()))], engine=engine)
    p.read()
    path.write_text("3.0")
    np.testing.assert_array_equal(p.read(), DATA * 3)
