"""Build CUDA source with g++ and run it. Every source must also pass NVRTC."""

import ctypes
import functools
import math
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.support import nvrtc
from tests.support.emulated_cupy import streams
from tests.support.emulated_cupy.machine import gpu

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
FLAGS = [
    *("-std=c++20", "-O1", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"),
    *("-nostdlib", "-Wl,-Bsymbolic", "-include", HEADER, "-fsanitize=kernel-address"),
    "--param=asan-instrumentation-with-call-threshold=0",
]
_one_at_a_time = threading.Lock()


@functools.cache
def _built(source, name, options):
    entry = f"""
    extern "C" int launch(Dim* sizes, Span* arrays, int* widths, int count, int all_spans) {{
        return run_grid({name}, sizes, arrays, widths, count, all_spans);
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
        arrays, stream = [argument._host for argument in arguments], streams.current()
        assert all(each.flags.c_contiguous and each.flags.aligned for each in arrays)
        gpu.log.append(("launch", stream, self._name))
        gpu.launches.extend([self.source] * (self._name == "run"))
        owners = [argument._allocation.bytes.ctypes.data for argument in arguments]
        stream.add(lambda: self._run(grid, block, arrays, owners))

    def _run(self, grid, block, arrays, owners):
        assert all(owner in gpu.live for owner in owners), "an argument has been freed"
        ends = [each.ctypes.data + end for each in arrays for end in (0, each.nbytes)]
        if self._name in ("gather", "blend"):
            # It follows addresses in its table, but never to its own target.
            ends += [
                end for span in gpu.live.copy().items() if span[0] != owners[1] for end in span
            ]
        with _one_at_a_time:
            strays = self._launch(
                (ctypes.c_uint * 6)(*grid, *block),
                (ctypes.c_void_p * len(ends))(*ends),
                (ctypes.c_int * len(arrays))(*(each.itemsize for each in arrays)),
                len(arrays),
                len(ends) // 2,
            )
        assert strays >= 0, "the arguments do not fit the kernel's parameters"
        assert strays == 0, "the kernel went outside its arrays"
