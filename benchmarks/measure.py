"""Time several contenders in turn, so that a noisy moment costs all of them alike."""

import gc
import itertools
import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self):
        if self.at_least is not None:
            return f"at least {self.at_least:g}{self.unit}"
        return "" if self.at_most is None else f"under {self.at_most:g}{self.unit}"

    @property
    def is_missed(self):
        if self.at_least is not None:
            return not self.value >= self.at_least
        return self.at_most is not None and not self.value < self.at_most


def median_seconds(contenders, check, rounds):
    """Each contender sets up, untimed, and returns the function to time.

    A first, untimed round compiles, warms the file cache and passes each result to `check`.
    """
    for name, set_up in contenders.items():
        check(name, set_up()())
    seconds = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            work = contenders[name]()
            gc.collect()
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def times(seconds):
    return [Figure(name, 1000 * each, " ms") for name, each in seconds.items()]


def forecast_errors(what, reads, warm_up=2, rounds=10):
    """How far `Plan.seconds` is off. `reads` gives pipelines of one engine, and boxes."""
    ratios, seconds = [], []
    for p, box in itertools.islice(reads, warm_up + rounds):
        foreseen, start = p.plan(0, box).seconds, time.perf_counter()
        p.read(0, box)
        seconds.append(time.perf_counter() - start)
        ratios.append(foreseen and foreseen / seconds[-1])
    off = [100 * abs(ratio - 1) for ratio in ratios[warm_up:]]
    what = f"{what} ({1000 * statistics.median(seconds):,.0f} ms)"
    yield Figure(f"{what}, median", statistics.median(off), "%", at_most=30)
    yield Figure("  worst", max(off), "%")
