"""`chunkplan doctor`: describe this machine, and check its kernels."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._errors import DeviceError, describe
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable

_PACKAGES = ("napari-chunkplan", "numpy", "numba", "scipy", "tensorstore", "napari", "dask")
_OLDEST_CUDA = 12
_NEWEST_CUDA = 13
# Sides that no chunk divides, so that edges and borders are tested too.
_SHAPE = (13, 30, 37)
_STORED = 9
_CHUNKS = 8
_TOLERANCE = 1e-5


def examine(device: str) -> bool:
    """Print the findings, and return whether all is well. Merely having no GPU is no fault."""
    driver = driver_version()
    cupies = installed_cupies()
    _say("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _say("Packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    _say("CuPy", ", ".join(f"{name} {_version(name)}" for name in cupies) or "not installed")
    _say("Driver", "none found" if driver is None else "NVIDIA, for CUDA {}.{}".format(*driver))
    with ExitStack() as engines:
        cpu = engines.enter_context(Engine("cpu"))
        gpu = None
        is_well = True
        try:
            chosen = engines.enter_context(Engine("cuda" if device.lower() == "auto" else device))
        except DeviceError as error:
            _say("Device", f"CPU, because {error}")
            _say("For a GPU", remedy(driver, cupies, error))
            is_well = driver is None and device.lower() == "auto"
        else:
            choice = chosen.backend.resources.device
            free = f", {choice.gpu.cuda.free_bytes() / 1e9:,.1f} GB free" if choice.gpu else ""
            _say("Device", choice.summary + free)
            gpu = chosen if choice.gpu else None
        for name, problem in self_test(cpu, gpu):
            _say("Self-test", f"{name}: {'ok' if problem is None else f'FAILED: {problem}'}")
            is_well &= problem is None
    return is_well


def self_test(cpu: Engine, gpu: Engine | None) -> Iterator[tuple[str, str | None]]:
    """Check the CPU against SciPy, and a GPU against the CPU. Yield each name, with any fault."""
    from scipy import ndimage

    data = np.random.default_rng(0).integers(0, 4096, _SHAPE).astype(np.uint16)
    source = open_source(data, chunks=_STORED)
    floats = data.astype(np.float64)

    def reading(*chain: Op) -> Callable[[Engine], Any]:
        return lambda engine: Pipeline(source, chain, _CHUNKS, engine=engine).read()

    checks = {
        "gaussian+gamma": (
            reading(ops.Gaussian(1), ops.Gamma(0.7)),
            ndimage.gaussian_filter(floats, 1, mode="nearest") ** 0.7,
        ),
        "open+threshold": (
            reading(ops.Open(3), ops.Threshold(300)),
            ndimage.grey_opening(data, 3, mode="nearest") >= 300,
        ),
        "median": (reading(ops.Median((1, 3, 3))), ndimage.median_filter(data, (1, 3, 3))),
        "sum": (lambda engine: Pipeline(source, engine=engine).reduce(), floats.sum()),
    }
    for name, (compute, expected) in checks.items():
        result, problem = _checked(compute, cpu, expected)
        yield f"{name}, CPU against SciPy", problem
        if gpu is not None:
            expected = expected if problem else result
            yield f"{name}, GPU against CPU", _checked(compute, gpu, expected)[1]


def _checked(
    compute: Callable[[Engine], Any], engine: Engine, expected: NDArray[Any]
) -> tuple[Any, str | None]:
    """Return what an engine computes, and what is wrong with that, if anything."""
    try:
        result = np.asarray(compute(engine))
    except Exception as error:
        return None, describe(error)
    if notices := engine.stats().notices:
        return None, notices[0]
    tolerance = _TOLERANCE * (result.dtype.kind == "f")
    wrong = np.count_nonzero(~np.isclose(result, expected, rtol=tolerance, atol=0))
    return result, f"{wrong:,} of {result.size:,} values differ" if wrong else None


def remedy(driver: tuple[int, int] | None, cupies: list[str], error: DeviceError) -> str:
    """Say what the user should do to get a GPU that works."""
    major = _NEWEST_CUDA if driver is None else max(_OLDEST_CUDA, min(driver[0], _NEWEST_CUDA))
    install = _pip("install", f"napari-chunkplan[cuda{major}]")
    if sys.platform == "darwin":
        return "none is supported on macOS; CUDA needs Linux or Windows"
    if driver is None or driver[0] < _OLDEST_CUDA:
        then = f"run: {install}" if cupies != [f"cupy-cuda{major}x"] else "try again"
        return f"install an NVIDIA driver for CUDA {major}, and then {then}"
    if "CUDA device(s)" in str(error) or "cudaErrorNoDevice" in str(error):
        return "the driver does not offer that GPU; see nvidia-smi, and CUDA_VISIBLE_DEVICES"
    if not cupies:
        return f"run: {install}"
    # CuPy's packages overwrite one another's files, so a fresh one is the only sure repair.
    return f"run: {_pip('uninstall', *cupies)}\nand then: {install}"


def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the NVIDIA driver supports. It needs no CuPy."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        status = driver.cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (
        None if status or not version.value else (version.value // 1000, version.value % 1000 // 10)
    )


def installed_cupies() -> list[str]:
    names = {
        (each.metadata["Name"] or "").lower().replace("_", "-") for each in metadata.distributions()
    }
    return sorted(
        name for name in names if name == "cupy" or name.startswith(("cupy-cuda", "cupy-rocm"))
    )


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "(absent)"


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", *arguments]
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<11}" + printable(finding).replace("\n", "\n" + " " * 11), flush=True)
