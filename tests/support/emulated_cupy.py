"""Stands in for CuPy, and runs the real CUDA source on the CPU, built by g++.

It is as strict as a GPU where that matters: device arrays do not convert to NumPy, a launch
checks its arguments' widths and its grid, and a kernel that writes outside its arrays is caught.
It says nothing of streams, races or speed.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
GUARD_BYTES, GUARD = 4096, 0xFF
launches = []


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


@functools.cache
def _built(source, name):
    entry = f"""
    extern "C" void launch(const unsigned* s, void** v, const int* w, int n, int* is_mismatch) {{
        run({name}, s, v, w, n, is_mismatch);
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-include", HEADER]
        command = ["g++", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source + entry, text=True, check=True)
        return ctypes.CDLL(str(library)).launch


class RawKernel:
    def __init__(self, source, name):
        self._source, self._name = source, name

    def compile(self):
        self._launch = _built(self._source, self._name)

    def __call__(self, grid, block, arguments):
        grid, block = (*grid, 1)[:2], (*block, 1)[:2]
        assert min(grid) > 0
        assert grid[1] <= 65_535
        assert 0 < block[0] * block[1] <= 1024
        launches.append(self._name)
        # Between guards that read as NaN or -1, so that a stray read spoils the result.
        guarded = {i: _guarded(a._host) for i, a in enumerate(arguments) if isinstance(a, ndarray)}
        values = [
            np.array(guarded[i].ctypes.data + GUARD_BYTES if i in guarded else argument)
            for i, argument in enumerate(arguments)
        ]
        is_mismatch = ctypes.c_int()
        self._launch(
            (ctypes.c_uint * 4)(*grid, *block),
            (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
            (ctypes.c_int * len(values))(*(value.nbytes for value in values)),
            len(values),
            ctypes.byref(is_mismatch),
        )
        assert not is_mismatch.value, "the arguments do not fit the kernel's parameters"
        for i, memory in guarded.items():
            assert (memory[:GUARD_BYTES] == GUARD).all()
            assert (memory[-GUARD_BYTES:] == GUARD).all()
            arguments[i]._host.reshape(-1).view(np.uint8)[:] = memory[GUARD_BYTES:-GUARD_BYTES]


def _guarded(host):
    assert host.flags.c_contiguous
    assert host.dtype.isnative
    return np.pad(host.reshape(-1).view(np.uint8), GUARD_BYTES, constant_values=GUARD)


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__()

    def synchronize(self):
        pass


cuda = SimpleNamespace(
    Device=contextlib.nullcontext,
    Stream=Stream,
    get_current_stream=Stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1, getDeviceProperties=lambda number: {"name": b"Emulated GPU"}
    ),
)
