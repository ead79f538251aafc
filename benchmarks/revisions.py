"""The main workloads under two git revisions."""

import io
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import fingerprint, paired
from benchmarks.harness.figure import MeasurementError
from benchmarks.harness.process import ROOT, Process
from benchmarks.starting import ALONE, started, write_inputs


def source_of(revision, folder):
    """The folder that holds the package. None stands for the working tree."""
    if revision is None:
        return ROOT / "src"
    command = ["git", "archive", "--end-of-options", revision, "src"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise MeasurementError(f"cannot check out {revision}: {archive.stderr.decode().strip()}")
    tree = Path(tempfile.mkdtemp(dir=folder))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tree, filter="data")
    return tree / "src"


def trace(name, folder, source):
    with (
        tempfile.TemporaryDirectory(dir=folder) as empty,
        Process(ALONE, "trace", name, folder, PYTHONPATH=source, CHUNKPLAN_CACHE_DIR=empty) as run,
    ):
        found = run.reply("kernels", "files", "source")
    if not (found["kernels"] and found["files"] and Path(found["source"]).samefile(source)):
        raise MeasurementError(f"{name} was not seen to run the code in {source}")
    return found


def run(folder, names, old_source, new_source):
    sources = {"old": old_source, "new": new_source}
    for name in names:
        write_inputs(name, folder)
        traces = [trace(name, folder, source) for source in sources.values()]
        if not (changed := fingerprint.differences(*traces, old_source, new_source)):
            print(f"  {name}: the same kernels and code, so not timed", flush=True)
            continue
        more = f" and {len(changed) - 3} more" * (len(changed) > 3)
        print(f"  {name}: differs in {', '.join(changed[:3])}{more}", flush=True)
        yield from timed(name, folder, sources)


def timed(name, folder, sources):
    with ExitStack() as stack:
        sides = [
            stack.enter_context(started(name, folder, f"{name}, {side}", PYTHONPATH=source))
            for side, source in sources.items()
        ]
        (old, new), results, figures = zip(*sides, strict=True)
        paired.check_outputs(name, paired.close_to(1e-3), *results)
        yield paired.ratio(
            f"{name}: old time over new",
            lambda: old.ask("seconds")[0],
            lambda: new.ask("seconds")[0],
        )
        for pair in zip(*figures, strict=True):
            yield from pair
