"""Compare two contenders in blocks of A B B A and B A A B, so that a drift costs both alike.

A contender sets up, untimed, and returns the function to time.
"""

import statistics
from gc import collect
from time import perf_counter

import numpy as np

from benchmarks.harness.figure import Figure, MeasurementError, number

BLOCKS = 9
FEW_BLOCKS = 3
"""For peers that take many seconds."""


def compare(what, a, b, check=np.testing.assert_array_equal, blocks=BLOCKS, **target):
    """A's time over B's. A first, untimed run of each warms it up, and `check` gets the results."""
    check_outputs(what, check, a()(), b()())
    return ratio(what, lambda: seconds_of(a()), lambda: seconds_of(b()), blocks, **target)


def check_outputs(what, check, *outputs):
    if any(each is None or not np.size(each) for each in outputs):
        raise MeasurementError(f"{what}: a contender gave no output")
    try:
        check(*outputs)
    except AssertionError as error:
        raise MeasurementError(f"{what}: the outputs differ: {error}") from error


def ratio(what, measure_a, measure_b, blocks=BLOCKS, **target):
    """Each block scores (A1 + A2) / (B1 + B2)."""
    measures, seconds, scores = {"A": measure_a, "B": measure_b}, {"A": [], "B": []}, []
    for block in range(blocks):
        for side in "BAAB" if block % 2 else "ABBA":
            seconds[side].append(number(what, measures[side](), above=0))
        scores.append(sum(seconds["A"][-2:]) / sum(seconds["B"][-2:]))
    medians = tuple(map(statistics.median, seconds.values())) if scores else None
    return Figure(what, scores, "×", seconds=medians, **target)


def seconds_of(work):
    collect()
    start = perf_counter()
    work()
    return perf_counter() - start


def close_to(tolerance):
    return lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=tolerance)


def ready(work):
    """A contender that needs no setting up."""
    return lambda: work
