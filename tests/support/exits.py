"""End `busy.py` in mid-work, and see what it leaves behind."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.probes import wait_until
from tests.support.server import HANG, Server

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
_ARRAY = {"zarr_format": 2, "shape": [512, 512], "chunks": [512, 512], "dtype": "|u1", "order": "C"}


def assert_exits_cleanly(folder, place, ending, *works):
    """`pytest -s` shows how long it took."""
    if sys.platform != "linux":
        pytest.skip("it finds the processes that are left in /proc")
    with _hanging_server(folder) as url, (folder / "stderr").open("w+") as errors:
        script = subprocess.Popen(
            [sys.executable, "-m", "tests.support.busy", place, ending, folder, url, *works],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"CHUNKPLAN_CACHE_DIR": str(folder / "kernels")},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        try:
            assert script.stdout.readline() == "busy\n", (folder / "stderr").read_text()
            ended_at = time.perf_counter()
            if ending == "interrupt":
                # As a terminal does.
                os.killpg(script.pid, signal.SIGINT)
            status = script.wait()
            print(f"\n{place}, {ending}, {works}: {time.perf_counter() - ended_at:.2f} s")
            noise = _noise(folder / "stderr")
            assert not noise, noise
            assert status == 130 * (ending == "interrupt")
            wait_until(lambda: not _alive_in(script.pid))
        finally:
            for left in _alive_in(script.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(left, signal.SIGKILL)
            script.communicate()
    assert not (folder / "out.ome.zarr").exists()
    assert (folder / "out.ome.zarr.partial").exists() == ("export" in works)


@contextlib.contextmanager
def _hanging_server(folder):
    (folder / "slow.zarr").mkdir()
    content = _ARRAY | {"fill_value": 0, "compressor": None, "filters": None}
    (folder / "slow.zarr/.zarray").write_text(json.dumps(content))
    with Server(folder) as server:
        server.faults["slow.zarr/0.0"] = itertools.repeat(HANG)
        server.before_answer = lambda key: key in server.faults and (folder / "asked").touch()
        yield f"{server.url}/slow.zarr"


def _noise(path):
    """Qt has this to say of a bare X server."""
    return "\n".join(s for s in path.read_text().splitlines() if "XDG_RUNTIME_DIR" not in s)


def _alive_in(leader):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, own, *_ = stat.read_text().rpartition(")")[2].split()
            found += [int(stat.parent.name)] * (int(own) == leader and state != "Z")
    return found
