"""One export in a process with nothing else in it, whose memory is then its own."""

import json
import re
import sys
import time
from pathlib import Path

import chunkplan as cp

image, out, budget = sys.argv[1:]
with cp.Engine("cpu", int(budget)) as engine:
    p = cp.Pipeline(image, [cp.ops.Gaussian(2), cp.ops.Threshold(120)], engine=engine)
    chunks, start = len(p.plan().stages[0].asked), time.perf_counter()
    cp.export(p, out, progress=False)
    found = {"seconds": time.perf_counter() - start, "decodes": p.stats()["source"].blocks / chunks}
# Unlike `ru_maxrss`, it does not start from the parent's.
peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
print(json.dumps(found | {"peak_bytes": 1024 * int(peak[1])}))
