"""Ranges and tables, which stand in for a pointwise chain that has had many voxels."""

import math

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices import CPU
from chunkplan._kernels.cpu import shortcuts
from tests.support.kernels import program_of


@cp.kernel
def root(x):
    return math.sqrt(x)


@cp.kernel
def distance(x, centre=50):
    return abs(x - centre)


def values_for(dtype, program):
    """All that there are, or random bits and the neighbours of each place where a mask changes."""
    if dtype != "float32":
        return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3, 50])
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)
    values = np.sort(np.concatenate([bits.view(dtype), special]))
    for _ in range(40):
        changes = np.flatnonzero(np.diff(CPU.run(program, values[None])[0]))
        with np.errstate(all="ignore"):
            middles = values[changes] / 2 + values[changes + 1] / 2
        values = np.sort(np.concatenate([values, middles]))
    return values


@pytest.mark.parametrize(
    ("dtype", "chain", "kind"),
    [
        ("uint8", [ops.Scale(1.5, -10), ops.Clip(0, 200), root(), ops.Threshold(9)], "cast"),
        ("int16", [distance(), ops.Threshold(0, 70)], "cast"),
        ("int16", [distance(), ops.Threshold(70)], None),
        ("int16", [distance(), ops.Threshold(-2, -1)], None),
        ("int16", [ops.Gamma(0.7)], "table"),
        ("uint8", [ops.Gamma(0.7), ops.Cast("uint8")], "table"),
        ("float32", [ops.Scale(1.5, -10), ops.Clip(0, 200), root(), ops.Threshold(9)], "cast"),
        ("float32", [ops.Scale(-0.3, 7), ops.Clip(), root(), ops.Threshold(-1, 2.2)], "cast"),
        ("float32", [ops.Scale(2, 0), ops.Clip(), root(), ops.Threshold(0, 0)], "cast"),
        ("float32", [ops.Normalize(3, 40, clip=True), ops.Invert(), ops.Threshold(0.3)], "cast"),
        ("float32", [ops.Normalize(3.1, 40), ops.Scale(1e300), ops.Threshold(-math.inf)], None),
        ("float32", [distance(), ops.Threshold(1e-4)], None),
    ],
)
def test_a_shortcut_changes_no_bit(monkeypatch, dtype, chain, kind):
    plain = program_of(chain, np.zeros(9, dtype))
    values = values_for(dtype, plain)
    expected = CPU.run(plain, values[None])
    assert plain.launches[CPU].shortcut is None
    monkeypatch.setattr(shortcuts, "MIN_VOXELS", 1)
    program = program_of(chain, np.zeros(9, dtype))
    for _ in range(2):
        assert CPU.run(program, values[None]).tobytes() == expected.tobytes()
    found = program.launches[CPU].shortcut
    assert (found and found.passes[0].template.root.op) == kind
