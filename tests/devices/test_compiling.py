"""CUDA source compiles with NVRTC alone; CPU kernels vectorise and survive their disk cache."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from chunkplan._kernels import cpu
from chunkplan._kernels.gpu import C_TYPES, cuda_source


@pytest.fixture(scope="module")
def nvrtc():
    nvidia = pytest.importorskip("nvidia")
    found = [file for root in nvidia.__path__ for file in Path(root).rglob("libnvrtc.so.*")]
    if not found:
        pytest.skip("NVRTC is not installed")
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[0]))


def compiled(nvrtc, source, architecture):
    """The status and the log, with CuPy's own options."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)
    options = [b"--std=c++17", b"-ftz=true", b"--ptxas-options=-v", b"-arch=" + architecture]
    status = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.value.decode()


@pytest.mark.parametrize("voxel", C_TYPES)
@pytest.mark.parametrize("name", ["smooth", "in_range"])
def test_every_cuda_kernel_compiles_with_no_spills(nvrtc, name, voxel):
    real = np.dtype(voxel if voxel == "float64" else "float32")
    for architecture in (b"sm_75", b"sm_90"):
        status, log = compiled(nvrtc, cuda_source(name, np.dtype(voxel), real), architecture)
        assert status == 0, log
        assert f"entry function '{name}'" in log
        assert "0 bytes spill stores" in log
        assert "warning" not in log


def test_nvrtc_does_refuse_bad_source(nvrtc):
    assert compiled(nvrtc, "not CUDA", b"sm_75")[0] != 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_the_gaussian_kernel_is_vectorised():
    kernel = numba.njit(error_model="numpy")(cpu.smooth)
    rows = np.zeros((1, 3), np.float32)
    kernel(rows, rows[:, :1].copy(), np.ones(2, np.float32), np.arange(2, dtype=np.uint64))
    (assembly,) = kernel.inspect_asm().values()
    assert len(re.findall(r"fmadd\d+ps|mulps", assembly)) >= 5


SCRIPT = """
import sys
import numpy as np
from numba.core import event
import chunkplan as cp
from chunkplan._kernels.compiled import spares_interpreter

if sys.argv[1] == "window":
    spares_interpreter.set()
with event.install_recorder("numba:run_pass") as passes, cp.Engine("cpu") as engine:
    mask = cp.Pipeline(np.arange(4), [cp.ops.Threshold(2)], engine=engine).read()
    print(mask.tolist(), engine.stats().compiles, bool(passes.buffer))
"""


def compiles_in_process(cache, mode):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, mode], env=environment, text=True
    )
    assert output.startswith("[0, 0, 1, 1] 1 ")
    return output.split()[-1] == "True"


def test_kernels_are_kept_on_disk_and_damage_costs_only_a_compile(tmp_path):
    assert compiles_in_process(tmp_path, "script")
    assert not compiles_in_process(tmp_path, "script")
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(b"damaged")
    assert compiles_in_process(tmp_path, "script")


def test_beside_a_window_another_process_compiles(tmp_path):
    assert not compiles_in_process(tmp_path, "window")
