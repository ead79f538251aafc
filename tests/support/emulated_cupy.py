"""Stands in for CuPy, and runs the real CUDA source on the CPU, built by g++.

It is as strict as a GPU where that matters: device arrays do not convert to NumPy, a launch
checks its arguments and its grid, and a kernel that reads or writes outside its arrays is caught.
Every source must also pass NVRTC. It says nothing of streams, races or speed.
"""

import contextlib
import ctypes
import functools
import math
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support import nvrtc

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
FLAGS = [
    *("-std=c++20", "-O1", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"),
    *("-nostdlib", "-Wl,-Bsymbolic", "-include", HEADER, "-fsanitize=kernel-address"),
    "--param=asan-instrumentation-with-call-threshold=0",
]
launches = []
"""The source of each kernel launched."""
_one_at_a_time = threading.Lock()


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, host):
        self._host = host
        self.shape, self.dtype, self.ndim, self.size = host.shape, host.dtype, host.ndim, host.size

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return ndarray(self._host[key])

    def __setitem__(self, key, value):
        self._host[key] = value if np.isscalar(value) else value._host

    def __add__(self, number):
        return ndarray(self._host + number)

    def get(self):
        return self._host.copy()

    def reshape(self, *shape):
        return ndarray(self._host.reshape(*shape))

    def astype(self, dtype, copy=True):
        return ndarray(self._host.astype(dtype, copy=copy))


def asarray(given):
    return given if isinstance(given, ndarray) else ndarray(np.array(given))


def array(given, order):
    return ndarray(np.array(given._host, order=order))


def ascontiguousarray(given, dtype):
    return ndarray(np.ascontiguousarray(given._host, dtype))


def stack(arrays):
    return ndarray(np.stack([each._host for each in arrays]))


def empty(shape, dtype):
    return ndarray(np.full(shape, 77, dtype))


def full(shape, value, dtype):
    return ndarray(np.full(shape, value, dtype))


@functools.cache
def _built(source, name, options):
    entry = f"""
    extern "C" int launch(const Dim* sizes, const Span* arrays, const int* widths, int count) {{
        return run_grid({name}, sizes, arrays, widths, count);
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        code.write_text(source + entry)
        contraction = "off" if "--fmad=false" in options else "fast"
        command = ["g++", *FLAGS, f"-ffp-contract={contraction}", code, "-o", library, "-lm"]
        with subprocess.Popen(command) as build:
            if nvrtc.library() is not None:
                status, log, _ = nvrtc.compiled(source, options=options)
                assert status == 0, log
                assert "warning" not in log, log
        assert build.returncode == 0
        return ctypes.CDLL(str(library)).launch


class RawKernel:
    def __init__(self, source, name, options=()):
        self.source, self._name, self._options = source, name, options

    def compile(self):
        self._launch = _built(self.source, self._name, self._options)

    def __call__(self, grid, block, arguments):
        assert min(grid) > 0
        assert max(grid[1:]) <= 65_535
        assert 0 < math.prod(block) <= 1024
        launches.append(self.source)
        arrays = [argument._host for argument in arguments]
        assert all(each.flags.c_contiguous and each.dtype.isnative for each in arrays)
        ends = [each.ctypes.data + end for each in arrays for end in (0, each.nbytes)]
        with _one_at_a_time:
            strays = self._launch(
                (ctypes.c_uint * 6)(*grid, *block),
                (ctypes.c_void_p * len(ends))(*ends),
                (ctypes.c_int * len(arrays))(*(each.itemsize for each in arrays)),
                len(arrays),
            )
        assert strays >= 0, "the arguments do not fit the kernel's parameters"
        assert strays == 0, "the kernel went outside its arrays"


class Event:
    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        pass


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__()

    def synchronize(self):
        pass


cuda = SimpleNamespace(
    Device=contextlib.nullcontext,
    Event=Event,
    Stream=Stream,
    get_elapsed_time=lambda start, end: 1000 * (end.seconds - start.seconds),
    get_current_stream=Stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1, getDeviceProperties=lambda number: {"name": b"Emulated GPU"}
    ),
)
