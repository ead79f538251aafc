"""Build CUDA source with g++ and run it. NVRTC must also turn every source into PTX."""

import collections
import ctypes
import functools
import math
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tests.support import nvrtc
from tests.support.emulated_cupy import streams
from tests.support.emulated_cupy.machine import gpu

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
LIBRARY = ("g++", "-std=c++20", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic")
FLAGS = [
    *("-Og", "-march=native", "-fno-plt", "-nostdlib", "-include", HEADER),
    *("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"),
]
FAULTS = {
    "strays": "went outside its arrays",
    "unaligned": "made an unaligned access",
    "races": "has a race in shared memory",
    "skipped_barriers": "has a barrier that only some threads reach",
}
COUNTS = ("loads", "loaded_bytes", "stores", "atomics", "shared_loads")

counts = collections.defaultdict(collections.Counter)
"""By the kernel's name. All but `shared_loads` are of global memory; a wide access is one."""
_one_at_a_time = threading.Lock()


class _Launch(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 6),
        *((name, ctypes.c_int) for name in ("shared_bytes", "has_barriers", "is_backwards")),
        *((name, ctypes.c_int) for name in ("argument_count", "span_count")),
        ("spans", ctypes.POINTER(ctypes.c_void_p)),
        ("widths", ctypes.POINTER(ctypes.c_int)),
        *((name, ctypes.c_long) for name in (*FAULTS, *COUNTS)),
    )


@functools.cache
def _runtime():
    with tempfile.TemporaryDirectory() as folder:
        code = HEADER.with_name("grid.cpp")
        library = Path(folder, "grid.so")
        subprocess.run([*LIBRARY, "-O2", "-fcf-protection=none", code, "-o", library], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@functools.cache
def _built(source, name, options):
    with _one_at_a_time:
        _runtime()
    shared = r"extern __shared__ (.+) (\w+)\[\];", r"\1* \2 = (\1*)shared_memory;"
    entry = f'extern "C" bool launch(Launch* it) {{ return run_kernel<{name}>(it, {name}); }}'
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernel.cpp")
        library = Path(folder, "kernel.so")
        code.write_text(f"{re.sub(*shared, source)}\n{entry}\n")
        contraction = "off" if "--fmad=false" in options else "fast"
        command = [*LIBRARY, *FLAGS, f"-ffp-contract={contraction}", code, "-o", library, "-lm"]
        with subprocess.Popen(command) as build:
            if nvrtc.library() is not None:
                status, log, _ = nvrtc.compiled(source, "compute_90", options + nvrtc.quickly())
                assert status == 0, log
                assert "warning" not in log, log
        assert build.returncode == 0
        launch = ctypes.CDLL(str(library)).launch
        launch.restype = ctypes.c_bool
        return launch


class RawKernel:
    is_backwards = False
    """Whether a launch's first thread block takes its last thread first. The next does not."""

    def __init__(self, source, name, options=()):
        self.source = source
        self._name = name
        self._options = options
        self._has_barriers = "__syncthreads" in source

    def compile(self):
        self._launch = _built(self.source, self._name, self._options)

    def __call__(self, grid, block, arguments, *, shared_mem=0):
        assert 0 < min(grid) <= grid[0] < 2**31
        assert max(grid[1:]) <= 65_535
        assert 0 < math.prod(block) <= 1024
        assert block[2] <= 64
        assert shared_mem <= 48 * 1024
        arrays = []
        widths = []
        owners = []
        for each in arguments:
            if isinstance(each, np.ndarray):
                assert each.size == 1, "an array on the host can only be passed by value"
                assert each.nbytes + 8 * len(arguments) <= 4096
                arrays.append(each.copy())
                widths.append(-each.nbytes)
            else:
                arrays.append(each._host)
                widths.append(each._host.itemsize)
                owners.append(each._allocation.bytes.ctypes.data)
        assert all(each.flags.c_contiguous and each.flags.aligned for each in arrays)
        stream = streams.current()
        gpu.log.append(("launch", stream, self._name))
        gpu.launches.extend([self.source] * (self._name == "run"))
        launch = _Launch((*grid, *block), shared_mem, self._has_barriers, self.is_backwards)
        launch.argument_count = len(widths)
        launch.widths = (ctypes.c_int * len(widths))(*widths)
        stream.add(lambda: self._run(launch, arrays, owners))

    def _run(self, launch, arrays, owners):
        assert all(owner in gpu.live for owner in owners), "an argument has been freed"
        ends = [each.ctypes.data + end for each in arrays for end in (0, each.nbytes)]
        if self._name in ("gather", "blend"):
            # It follows addresses in its table, but never to its own target.
            ends += [
                end for span in gpu.live.copy().items() if span[0] != owners[1] for end in span
            ]
        launch.span_count = len(ends) // 2
        launch.spans = (ctypes.c_void_p * len(ends))(*ends)
        with _one_at_a_time:
            fits = self._launch(ctypes.byref(launch))
            counts[self._name].update({name: getattr(launch, name) for name in COUNTS})
        assert fits, "the arguments do not fit the kernel's parameters"
        for name, fault in FAULTS.items():
            assert not getattr(launch, name), f"the kernel {fault}"
