"""One export in a process with nothing else in it, whose memory is then its own."""

import sys
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.paired import seconds_of
from benchmarks.harness.process import peak_bytes, report

folder, image, budget = sys.argv[1:]
workload = workloads.export(Path(folder), image, memory=int(budget))
export = next(workload)
chunks = len(export.pipeline.plan().stages[0].asked)
seconds = seconds_of(export)
decodes = export.pipeline.stats()["source"].blocks / chunks
report(seconds=seconds, decodes=decodes, peak_bytes=peak_bytes())
