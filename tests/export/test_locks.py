"""Exports on drives whose locks are missing, or reach only one machine."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import chunkplan as cp
from chunkplan._export import workspace
from tests.export.stores import assert_holds, noise
from tests.support.probes import TIMEOUT, probe

fcntl = pytest.importorskip("fcntl")

ARRAY = noise((8, 8))
# tensorstore takes locks of its own, which only the C library can refuse it.
NO_LOCKS = """
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#define REFUSING(name) int name(int file, int command, ...) { \\
    va_list rest; va_start(rest, command); void *argument = va_arg(rest, void *); \\
    if (%s) { errno = ENOLCK; return -1; } \\
    return ((int (*)(int, int, ...)) dlsym(RTLD_NEXT, #name))(file, command, argument); }
extern "C" { int flock(int, int) { errno = ENOSYS; return -1; } REFUSING(fcntl) REFUSING(fcntl64) }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs LD_PRELOAD")
def test_it_exports_where_every_lock_is_refused(tmp_path):
    commands = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
    code = NO_LOCKS % " || ".join(f"command == {each}" for each in commands)
    library = tmp_path / "no_locks.so"
    compiler = ["g++", "-shared", "-fPIC", "-o", library, "-xc++", "-", "-ldl"]
    subprocess.run(compiler, input=code, text=True, check=True)
    script = f"cp.export(cp.Pipeline(np.uint16({ARRAY.tolist()}), engine=cp.Engine('cpu')), 'out')"
    subprocess.run(
        [sys.executable, "-c", f"import chunkplan as cp, numpy as np; {script}"],
        cwd=tmp_path,
        env=os.environ | {"LD_PRELOAD": str(library)},
        check=True,
    )
    assert_holds(tmp_path / "out", [ARRAY])


@pytest.fixture(params=["no locks", "a lock for each machine"])
def useless_locks(request, monkeypatch):
    def flock(*_):
        if request.param == "no locks":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(workspace, "_TOUCH_SECONDS", 0.01)
    if request.param != "no locks":
        monkeypatch.setattr(workspace, "_machine", iter("abcdef").__next__)


@pytest.mark.usefixtures("useless_locks")
def test_a_run_that_is_under_way_is_still_noticed(engine, gate, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "_WATCH_SECONDS", TIMEOUT)
    p, out = cp.Pipeline(ARRAY, [probe(gate)], engine=engine), tmp_path / "out.zarr"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(cp.export, p, out, verify_chunks=0)
        try:
            gate.wait_for_calls(1)
            with pytest.raises(cp.ChunkplanError, match=r"another export to .* is running"):
                cp.export(cp.Pipeline(ARRAY, engine=engine), out, overwrite=True)
        finally:
            gate.open()
        assert_holds(first.result(TIMEOUT), [ARRAY + 1])


@pytest.mark.usefixtures("useless_locks")
def test_what_a_killed_run_left_is_not_in_the_way(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "_WATCH_SECONDS", 0.05)
    (left := tmp_path / "out.zarr.partial").mkdir()
    for name in ("lock", "run"):
        (left / name).write_text("0123")
    assert_holds(cp.export(cp.Pipeline(ARRAY, engine=engine), tmp_path / "out.zarr"), [ARRAY])
    assert not left.exists()
