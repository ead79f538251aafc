"""An export for each line of input, in a process that can be profiled."""

import sys
import time
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.process import report

folder, image = sys.argv[1:]
workload = workloads.export(Path(folder), image)
for _ in sys.stdin:
    export = next(workload)
    start = time.perf_counter()
    export()
    report(seconds=time.perf_counter() - start)
