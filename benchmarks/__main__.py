"""Run the benchmarks named, or all of them. The status is 1 if a target is missed."""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

import chunkplan as cp

NAMES = (
    "cold_view",
    "formats",
    "batching",
    "plan",
    "forecast",
    "kernels",
    "registration",
    "compiling",
    "gui_thread",
    "export",
    "export_panning",
)
ONLY_BY_NAME = ("gpu",)

# napari's defaults, whatever the user has set.
os.environ["NAPARI_CONFIG"] = ""

names = sys.argv[1:] or NAMES
if unknown := set(names) - {*NAMES, *ONLY_BY_NAME}:
    sys.exit(f"there is no benchmark {min(unknown)}; there are {', '.join(NAMES + ONLY_BY_NAME)}")
if "gpu" in names:
    try:
        cp.Engine("cuda").close()
    except cp.ChunkplanError as error:
        sys.exit(f"the gpu benchmark needs a GPU: {error}")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
missed = False
for name in names:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for figure in module.run(Path(folder)):
            verdict = f"{figure.target}{'  MISSED' * figure.is_missed}"
            print(f"  {figure.what:<60}{figure.value:>10,.2f}{figure.unit:<4} {verdict}".rstrip())
            missed |= figure.is_missed
sys.exit(int(missed))
