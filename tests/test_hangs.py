"""A deadlock in Python itself, and the timeout that ends a test which holds the GIL."""

import gc
import os
import subprocess
import sys
import threading

import pytest

from chunkplan._current_frames import guard_current_frames
from dev import ROOT

# Each turn makes a collection due at another allocation. Its finalizer starts a thread.
SAMPLE_WHILE_THREADS_START = """
import faulthandler, gc, sys, threading
{first}
faulthandler.dump_traceback_later({seconds}, exit=True)

class Garbage:
    def __del__(self):
        threading.Thread().start()

def sample():
    return sys._current_frames()

for allocations in range(1, 20):
    gc.collect(0)
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(allocations)
    sample()
    gc.set_threshold(700)
gc.collect(0)
"""

HANGING_TESTS = """
import ctypes, time, pytest

def hold_the_gil():
    lock = ctypes.c_void_p
    ctypes.pythonapi.PyThread_allocate_lock.restype = lock
    held = lock(ctypes.pythonapi.PyThread_allocate_lock())
    for _ in range(2):
        ctypes.pythonapi.PyThread_acquire_lock(held, 1)

@pytest.fixture
def stuck():
    yield
    hold_the_gil()

@pytest.mark.timeout(100)
def test_slow():
    time.sleep(2.7)

def test_hangs():
    hold_the_gil()

def test_fails_and_then_hangs(stuck):
    assert False
"""


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.skipif(sys.version_info >= (3, 11, 9), reason="this Python has no such deadlock")
def test_importing_chunkplan_keeps_a_profiler_from_deadlocking_the_process():
    without = python("-c", SAMPLE_WHILE_THREADS_START.format(first="", seconds=2))
    assert (without.returncode, "in sample" in without.stderr) == (1, True)
    guarded = python("-c", SAMPLE_WHILE_THREADS_START.format(first="import chunkplan", seconds=100))
    assert (guarded.returncode, guarded.stderr) == (0, "")


@pytest.mark.parametrize("is_collecting", [True, False])
def test_the_guard_changes_neither_the_frames_nor_the_collector(monkeypatch, is_collecting):
    monkeypatch.setattr(sys, "_current_frames", sys._current_frames)
    monkeypatch.setattr("chunkplan._current_frames._FIXED_IN", (4,))
    guard_current_frames()
    (gc.enable if is_collecting else gc.disable)()
    try:
        assert sys._current_frames()[threading.get_ident()] is sys._getframe()
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()


def test_a_python_without_the_deadlock_is_left_alone(monkeypatch):
    before = sys._current_frames
    monkeypatch.setattr("chunkplan._current_frames._FIXED_IN", sys.version_info[:3])
    guard_current_frames()
    assert sys._current_frames is before


@pytest.mark.skipif(os.name != "posix", reason="elsewhere pytest-timeout ends the process itself")
@pytest.mark.parametrize(
    ("options", "caller"),
    [
        (["-k", "not fails", "-p", "xdist.plugin", "-n1", "--dist=loadgroup"], "test_hangs"),
        (["-k", "fails"], "stuck"),
    ],
    ids=["under xdist", "in a teardown"],
)
def test_a_test_that_holds_the_gil_fails_the_run_with_its_stack(tmp_path, options, caller):
    (tmp_path / "test_it.py").write_text(HANGING_TESTS)
    plugins = ["-p", "pytest_timeout", "-p", "tests.support.watchdog", "--timeout=2", "--tb=no"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    ran = python("-m", "pytest", *plugins, *options, cwd=tmp_path, env=environment)
    assert ran.returncode == 1
    assert ran.stderr.count("in hold_the_gil") == 1
    assert f"in {caller}" in ran.stderr
    assert ("1 failed, 1 passed" in ran.stdout) == ("-n1" in options)
