import itertools
import math

import numpy as np
import pytest

from benchmarks.harness import paired
from benchmarks.harness.figure import Figure, MeasurementError, interval


class Machine:
    """A clock that only work moves, on a machine that is noisy and keeps slowing down."""

    def __init__(self, monkeypatch, noise=0.0, drift=0.0):
        self.now, self.runs = 0.0, []
        self._noise, self._drift, self._random = noise, drift, np.random.default_rng(0)
        monkeypatch.setattr(paired, "perf_counter", lambda: self.now)
        monkeypatch.setattr(paired, "collect", lambda: None)

    def contender(self, name, seconds, output=1):
        def work():
            self.runs.append(name)
            slowness = (1 + self._drift * len(self.runs)) * self._random.lognormal(0, self._noise)
            self.now += seconds * slowness
            return output

        def set_up():
            self.now += 100
            return work

        return set_up


def test_blocks_alternate_after_an_untimed_run_of_each(monkeypatch):
    machine = Machine(monkeypatch)
    figure = paired.compare("", machine.contender("A", 6), machine.contender("B", 2), blocks=3)
    assert "".join(machine.runs) == "AB" + "ABBA" + "BAAB" + "ABBA"
    assert (figure.samples, figure.seconds) == ((3, 3, 3), (6, 2))


def test_a_block_scores_the_ratio_of_its_sums():
    a, b = iter([1, 5, 9, 3]), iter([2, 1, 1, 1])
    assert paired.ratio("", a.__next__, b.__next__, blocks=2).samples == (2, 6)


def test_a_steady_drift_cancels(monkeypatch):
    machine = Machine(monkeypatch, drift=0.3)
    figure = paired.compare("", machine.contender("A", 1), machine.contender("B", 1))
    assert figure.samples == pytest.approx([1] * paired.BLOCKS)


@pytest.mark.parametrize("blocks", [3, 6, 9, 15])
def test_a_workload_against_itself_gives_an_interval_around_1(monkeypatch, blocks):
    machine = Machine(monkeypatch, noise=0.1, drift=0.01)
    same, slower = machine.contender("A", 1), machine.contender("B", 2)

    def share_around_1(a, b):
        ends = [interval(paired.compare("", a, b, blocks=blocks).samples) for _ in range(200)]
        return np.mean([low < 1 < high for low, high in ends])

    assert share_around_1(same, same) > 0.92
    assert share_around_1(slower, same) < 0.1


@pytest.mark.parametrize(
    ("count", "ranks"), [(6, (1, 6)), (9, (2, 8)), (15, (4, 12)), (100, (40, 61))]
)
def test_the_interval_lies_between_the_ranks_that_tables_of_the_sign_test_give(count, ranks):
    assert interval(range(count, 0, -1)) == ranks


def test_three_samples_get_student_s_interval_and_fewer_get_none():
    half = 4.303 / math.sqrt(3)
    assert np.log(interval(np.exp([-1, 0, 1]))) == pytest.approx([-half, half], abs=1e-3)
    assert interval([1, 2]) is None


@pytest.mark.parametrize(
    ("outputs", "why"),
    [((1, 2), "differ"), ((None, None), "no output"), (([], []), "no output")],
)
def test_nothing_is_timed_unless_the_outputs_agree(monkeypatch, outputs, why):
    machine = Machine(monkeypatch)
    with pytest.raises(MeasurementError, match=why):
        paired.compare("", *map(machine.contender, "AB", (1, 1), outputs))
    assert machine.runs == ["A", "B"]


@pytest.mark.parametrize("bad", [None, "", "0.5", math.nan, math.inf, 0, -1, True])
def test_one_bad_time_fails_the_comparison(bad):
    times = itertools.chain([1, 1, 1, bad], itertools.repeat(1))
    with pytest.raises(MeasurementError, match="is no measurement"):
        paired.ratio("", lambda: 1, times.__next__)


@pytest.mark.parametrize("samples", [[], [math.nan], [1, None]])
def test_a_figure_cannot_pass_for_want_of_samples(samples):
    with pytest.raises(MeasurementError):
        Figure("idle", samples, "%", under=1)


def test_no_blocks_give_no_figure():
    with pytest.raises(MeasurementError, match="nothing was measured"):
        paired.ratio("", lambda: 1, lambda: 1, blocks=0)


def test_the_median_decides_whether_a_target_is_missed():
    targets = [{"at_least": 2}, {"at_least": 2.1}, {"under": 2}, {"under": 2.1}, {}]
    missed = [Figure("", [1, 2, 9], "×", **each).is_missed for each in targets]
    assert missed == [False, True, True, False, False]
