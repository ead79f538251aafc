"""Run benchmarks, and write their tables and chart into docs/.

The status is 1 if a target is missed, and 2 if something could not be measured.
"""

import argparse
import importlib
import os
import sys
import tempfile
import traceback
from pathlib import Path

import chunkplan as cp
from benchmarks import revisions
from benchmarks.harness import table
from benchmarks.harness.figure import MeasurementError
from benchmarks.harness.process import ROOT
from benchmarks.workloads import WORKLOADS

NAMES = (
    "view",
    "engine",
    "regions",
    "first_pixels",
    "starting",
    "kernels",
    "cuda_loads",
    "formats",
    "batching",
    "plan",
    "forecast",
    "registration",
    "objects",
    "compiling",
    "gui_thread",
    "measure_tab",
    "export",
    "export_tiff",
    "export_panning",
    "gpu_counts",
)
ONLY_BY_NAME = ("gpu",)
CHARTED = ("view", "engine")
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
MISSED, FAILED = 1, 2


def main(arguments):
    options = _parse(arguments)
    # napari's defaults, whatever the user has set.
    os.environ["NAPARI_CONFIG"] = ""
    if "gpu" in options.names:
        try:
            cp.Engine("cuda").close()
        except cp.ChunkplanError as error:
            sys.exit(f"the gpu benchmark needs a GPU: {error}")
    print(table.machine())
    with tempfile.TemporaryDirectory() as folder:
        return (_compare if options.old else _measure)(options, Path(folder).resolve())


def _parse(arguments):
    parser = argparse.ArgumentParser("python dev.py bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="benchmarks, or with --old workloads; default all")
    parser.add_argument("--no-docs", action="store_true", help="only print the figures")
    parser.add_argument("--old", metavar="REVISION", help="compare a git revision, and not peers")
    parser.add_argument("--new", metavar="REVISION", help="with this one; default the working tree")
    options = parser.parse_args(arguments)
    if options.new and not options.old:
        parser.error("--new needs --old")
    known = [*WORKLOADS] if options.old else [*NAMES, *ONLY_BY_NAME]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {min(unknown)}; there are {', '.join(known)}")
    options.names = options.names or [name for name in known if name not in ONLY_BY_NAME]
    return options


def _compare(options, folder):
    try:
        sources = [revisions.source_of(each, folder) for each in (options.old, options.new)]
        _printed(revisions.run(folder, options.names, *sources))
    except MeasurementError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return FAILED
    return 0


def _measure(options, folder):
    measured = {}
    for name in options.names:
        try:
            module = importlib.import_module(f"benchmarks.{name}")
            print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
            if not (figures := _printed(module.run(folder))):
                raise MeasurementError(f"{name} measured nothing")
            if not options.no_docs:
                table.write(PAGE, name, figures)
            measured[name] = figures
        except Exception:
            # The others take long, and are still worth having.
            traceback.print_exc()
    if not options.no_docs and measured.keys() >= set(CHARTED):
        from benchmarks.harness import chart

        chart.write(CHART, [f for name in CHARTED for f in measured[name] if "faster" in f.what])
    if failed := [name for name in options.names if name not in measured]:
        print(f"\nFAILED: {', '.join(failed)}", file=sys.stderr)
        return FAILED
    return MISSED * any(each.is_missed for figures in measured.values() for each in figures)


def _printed(figures):
    seen = []
    for figure in figures:
        print(table.line(figure), flush=True)
        seen.append(figure)
    return seen
