"""A unit comes from a file or is typed, and napari gives it to pint, which evaluates it."""

import numpy as np
import pint
import pytest
from hypothesis import given

import chunkplan as cp
from chunkplan._viewer.layers import own_placement
from tests.support.fuzzing import examples, near, result_or_refusal, units, without_hanging


def shown(unit):
    return own_placement(cp.open(np.zeros((2, 2)), units=unit).info())["units"][0]


@pytest.mark.parametrize("unit", ["um", "µm", "micrometer", "Å", "s", "1/nm"])
def test_a_unit_that_pint_knows_is_kept(unit):
    assert shown(unit) == unit


@pytest.mark.parametrize("unit", ["9**9**9", "um**9**9**9", "9^9^9 nm", "um(", "furlongish"])
def test_arithmetic_and_unknown_names_are_shown_as_pixels(unit):
    with without_hanging():
        assert shown(unit) == "pixel"


@examples(20)
@given(unit=near(units))
def test_pint_takes_whatever_is_shown(unit):
    with result_or_refusal():
        pint.get_application_registry().Unit(shown(unit))
