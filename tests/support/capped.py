"""Run a script in a process that can neither take much memory nor compute for long."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_START = """\
import resource

import numpy as np

import chunkplan as cp
from chunkplan import ops


def refusal(act):
    try:
        act()
    except cp.ChunkplanError as error:
        return str(error)
    raise AssertionError("it was not refused")


with open("/proc/self/statm") as statm:
    resource.setrlimit(
        resource.RLIMIT_AS, [int(statm.read().split()[0]) * resource.getpagesize() + {extra}] * 2
    )
resource.setrlimit(resource.RLIMIT_CPU, [{seconds}] * 2)
"""


def capped(script, *, extra_bytes=512 * 2**20, cpu_seconds=60):
    """The lines that it prints. It has `np`, `cp`, `ops`, and `refusal(act)` for an error's text.

    `extra_bytes` is the address space that it may add to what those imports took.
    """
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    ran = subprocess.run(
        [sys.executable, "-c", _START.format(extra=extra_bytes, seconds=cpu_seconds) + script],
        # Each arena, and each thread of BLAS, would reserve address space that it never uses.
        env=os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, f"status {ran.returncode}\n{ran.stdout}\n{ran.stderr[-4000:]}"
    return ran.stdout.splitlines()
