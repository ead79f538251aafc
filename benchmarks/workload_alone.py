"""One workload in a process of its own, whose start and memory are then the workload's.

`trace NAME FOLDER` reports what it runs. `time NAME FOLDER OUTPUT` reports its first run, saves
the result, and then times another run for each line of its input.
"""

import sys
import time
from pathlib import Path

import numpy as np

import chunkplan as cp
from benchmarks.harness import fingerprint
from benchmarks.harness.paired import seconds_of
from benchmarks.harness.process import peak_bytes, report
from benchmarks.workloads import WORKLOADS


def time_runs(workload, output):
    work, start = next(workload), time.perf_counter()
    result = work()
    found = {"first_seconds": time.perf_counter() - start, "peak_bytes": peak_bytes()}
    found["compile_seconds"] = sum(each.compile_seconds for each in work.pipeline.stats().values())
    np.save(output, cp.Pipeline(result).read() if isinstance(result, Path) else result)
    report(**found)
    for _ in sys.stdin:
        report(seconds=seconds_of(next(workload)))


task, name, folder, *output = sys.argv[1:]
workload = WORKLOADS[name](Path(folder))
if task == "trace":
    package = Path(cp.__file__).parent
    report(**fingerprint.traced(lambda: next(workload)(), package), source=str(package.parent))
else:
    time_runs(workload, *output)
