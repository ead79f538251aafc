"""Where and when kernels compile, and the cache on disk."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._devices import cpu
from chunkplan._kernels.cpu import build
from tests.support.kernels import kernels_in
from tests.support.probes import TIMEOUT, probe

SCRIPT = """
import sys
import numpy as np
import chunkplan as cp
from chunkplan._kernels.cache import spares_interpreter

if sys.argv[1] == "window":
    spares_interpreter.set()
with cp.Engine("cpu") as engine:
    if sys.argv[2] == "numba":
        assert cp.Pipeline("synthetic://cells?shape=9,9", engine=engine).read().any()
    else:
        mask = cp.Pipeline(np.arange(4), [cp.ops.Threshold(2)], engine=engine).read()
        assert mask.tolist() == [0, 0, 1, 1]
    print(engine.stats().compiles, "numba" in sys.modules)
"""


def start(cache, mode="script", compiler="llvm", **variables):
    environment = os.environ | {"CHUNKPLAN_CACHE_DIR": str(cache), **variables}
    command = [sys.executable, "-W", "error", "-c", SCRIPT, mode, compiler]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE)


def outcome(process):
    """How many kernels it compiled, and whether it loaded numba itself."""
    count, has_numba = process.communicate()[0].split()
    assert process.returncode == 0
    return int(count), has_numba == "True"


def test_processes_share_the_disk_and_damage_costs_only_a_compile(tmp_path):
    racing = [start(tmp_path) for _ in range(3)]
    assert sum(outcome(each)[0] for each in racing) >= 2
    assert outcome(start(tmp_path)) == (0, False)
    first, second = sorted((tmp_path / "kernels").iterdir())
    entry = bytearray(first.read_bytes())
    entry[len(entry) // 2] ^= 1
    second.write_bytes(first.read_bytes())
    first.write_bytes(entry)
    assert outcome(start(tmp_path)) == (2, False)
    assert outcome(start(tmp_path)) == (0, False)


@pytest.mark.parametrize(
    ("mode", "variables"), [("window", {}), ("script", {"NUMBA_DISABLE_JIT": "1"})]
)
def test_another_process_compiles_even_with_a_cache_that_cannot_be_written(
    tmp_path, mode, variables
):
    (tmp_path / "file").touch()
    assert outcome(start(tmp_path / "file" / "cache", mode, "numba", **variables)) == (1, False)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A request that is quick to compile, and a compiler process that can import its module."""
    (tmp_path / "tiny.py").write_text("def run(a, b, c, d):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    build._stop()
    yield "tiny", ()
    build._stop()


def test_a_compiler_process_that_has_gone_is_replaced(tiny):
    assert build.compile_in_child(tiny)
    build._child.kill()
    assert build.compile_in_child(tiny)
    assert build.compile_in_child(("no_such_module", ())) is None


FORK_WITH_CHILD = """
import os
from chunkplan._kernels.cpu import build

assert build.compile_in_child(("tiny", ()))
parents = build._child.pid
if os.fork() == 0:
    os._exit(not build.compile_in_child(("tiny", ())) or build._child.pid == parents)
assert os.wait()[1] == 0
assert build.compile_in_child(("tiny", ()))
assert build._child.pid == parents
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_process_starts_a_compiler_process_of_its_own(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(FORK_WITH_CHILD)
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_a_change_to_a_table_s_layout_makes_stored_kernels_stale(monkeypatch):
    before, read = build._toolchain(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "warping.py"))
    assert build._toolchain.__wrapped__() != before


def test_compiling_starts_while_inputs_are_still_loading(engine, gate, monkeypatch):
    compiled, threads = threading.Event(), []

    def watched(source):
        threads.append(threading.current_thread())
        kernel = build.build(source)
        compiled.set()
        return kernel

    monkeypatch.setattr(cpu, "build", watched)
    fresh = kernels_in("@kernel\ndef f(x):\n    return x + 12345")["f"]
    p = cp.Pipeline(np.zeros(4), [probe(gate, batch=1), fresh()], engine=engine)
    p.plan(), p.explain()
    assert not threads
    request = p.request()
    assert compiled.wait(TIMEOUT)
    gate.open()
    assert request.result(TIMEOUT).tolist() == [12346] * 4
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


FORK = """
import os, signal, sys, time
import numpy as np
import chunkplan as cp

request = cp.Pipeline("synthetic://cells?shape=9,9", engine=cp.Engine("cpu")).request()
while "chunkplan._kernels.cpu.jit" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(cp.Pipeline(np.arange(4), [cp.ops.Scale(2)], engine=cp.Engine("cpu")).read()[3]))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_process_forked_in_mid_compile_can_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", FORK]).returncode == 6
