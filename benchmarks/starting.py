"""Each main workload in a new process: compile time, first-run time and peak memory."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.figure import Figure
from benchmarks.harness.process import Process
from benchmarks.workloads import WORKLOADS

ALONE = "benchmarks.workload_alone"


def write_inputs(name, folder):
    """Here, or the first process would count their making."""
    next(WORKLOADS[name](folder))


@contextlib.contextmanager
def started(name, folder, label, **variables):
    """Gives a process that has run the workload once, its result, and the figures of starting."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        output = Path(own, "result.npy")
        arguments = (ALONE, "time", name, folder, output)
        with Process(*arguments, CHUNKPLAN_CACHE_DIR=own, **variables) as cold:
            (compile_seconds,) = cold.numbers("compile_seconds")
        with Process(*arguments, CHUNKPLAN_CACHE_DIR=own, **variables) as process:
            first_seconds, peak = process.numbers("first_seconds", "peak_bytes")
            figures = [
                Figure(f"{label}: compiling", [compile_seconds], " s"),
                Figure(f"{label}: first run, kernels on disk", [first_seconds], " s"),
                Figure(f"{label}: peak memory", [peak / 1e6], " MB"),
            ]
            yield process, np.load(output), figures


def run(folder):
    for name in WORKLOADS:
        write_inputs(name, folder)
        with started(name, folder, f"`{name}`") as (_, _, figures):
            yield from figures
