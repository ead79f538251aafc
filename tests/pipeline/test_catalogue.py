"""Ops by name, and the parser of parameters as people type them."""

import math
import sys

import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline.catalogue import (
    all_ops,
    format_value,
    parse_channels,
    parse_op,
    parse_value,
)
from tests.support.networks import convolutions
from tests.support.packages import installed
from tests.support.reference import noise

PER_CHANNEL = ops.Threshold({"DAPI": 100, 1: 3e3}, 5000)
MODULES = {
    "extra_ops": "import chunkplan as cp\n@cp.kernel\ndef twice(x, Plus=0):\n return 2*x + Plus",
    "raising_ops": "import a_missing_dependency",
    "exiting_ops": "raise SystemExit(3)",
}
ENTRY_POINTS = {
    "raising": "raising_ops:Op",
    "exiting": "exiting_ops:Op",
    "number": "math:pi",
    "gaussian": "extra_ops:twice",
    "Twice": "extra_ops:twice",
}


@pytest.fixture
def package(tmp_path):
    with installed(tmp_path, "chunkplan.ops", ENTRY_POINTS, **MODULES):
        yield


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("gaussian:sigma=2", ops.Gaussian(2)),
        ("Gaussian: 2", ops.Gaussian(2)),
        ("TopHat:3,Per-Plane=true", ops.TopHat(3, per_plane=True)),
        ("gaussian:sigma=1,2,2,truncate=3", ops.Gaussian((1, 2, 2), 3)),
        ("gaussian:truncate=3, sigma=(0, 0.5 um, 1e0)", ops.Gaussian((0, "0.5 um", 1), 3)),
        ("threshold:low=-3,high=none", ops.Threshold(-3)),
        ("top-hat:5,per_plane=true", ops.TopHat(5, per_plane=True)),
        ("threshold:low=DAPI:100,1:3e3,high=5000", PER_CHANNEL),
        ("threshold:{'DAPI': 100, 1: 3000},high=5000", PER_CHANNEL),
        ("select_channel:GFP", ops.SelectChannel("GFP")),
    ],
)
def test_ops_are_read_as_typed(text, op):
    assert parse_op(text) == op


@pytest.mark.parametrize("value", [None, 2.0, 1e-7, "0.5 um", (1.0,), (0.0, "2 nm", 0.1)])
def test_values_survive_a_trip_through_text(value):
    assert parse_value(format_value(value)) == value


def test_numbers_for_each_channel_survive_a_trip_through_text():
    odd = {0: 1, "0": 2.5, "Ch 1": -3, 'a, "b": c': 4, "Channel:0:1": math.inf, " µ": 6}
    assert parse_channels(format_value(odd)) == odd


def test_another_package_adds_ops_and_broken_ones_are_skipped(package, engine):
    assert parse_op("gaussian:2") == ops.Gaussian(2)
    assert "extra_ops" not in sys.modules
    with pytest.warns(RuntimeWarning) as warnings:
        op = parse_op("twice:plus=0.5")
    causes = ["a_missing_dependency", "SystemExit: 3", "not a subclass of Op", "has that name"]
    assert all(c in str(w.message) for c, w in zip(causes, warnings, strict=True))
    data = noise((4, 4))
    assert (cp.Pipeline(data, [op], engine=engine).read() == 2 * data + 0.5).all()
    assert all_ops()["gaussian"] is ops.Gaussian


def test_every_built_in_op_can_be_typed_and_has_starting_values(tmp_path):
    data = noise((1, 4, 4, 4))
    cp.Pipeline(noise((3, 4, 4, 4)), name="a field")
    inputs = dict.fromkeys(("other", "mask", "fixed"), "synthetic://cells?shape=4,4,4")
    inputs |= {"field": "dataset://a field", "path": convolutions(tmp_path / "a,b.onnx")}
    for name, cls in all_ops().items():
        fields = {key: field for key, field in cls.model_fields.items() if field.is_required()}
        text = ",".join(f"{key}={inputs.get(key) or f.examples[0]}" for key, f in fields.items())
        kind = "mask" if cls.__module__ == ops.Label.__module__ else None
        cp.Pipeline(cp.open(data, voxel_size=0.5, kind=kind), [parse_op(f"{name}:{text}")])
        assert all(field.description for field in cls.model_fields.values())
