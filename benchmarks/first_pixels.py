"""The demo in a new process, from when its window is up, with kernels on disk."""

from benchmarks.harness.figure import Figure
from benchmarks.harness.process import Process

RUNS = 6


def once(folder):
    with Process("benchmarks.first_pixels_alone", CHUNKPLAN_CONFIG_DIR=folder) as demo:
        return demo.numbers("first_seconds", "complete_seconds")


def run(folder):
    once(folder)
    first, complete = zip(*(once(folder) for _ in range(RUNS)), strict=True)
    yield Figure("First pixels", first, " s", under=1)
    yield Figure("The whole view", complete, " s")
