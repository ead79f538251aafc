"""Stands in for CuPy, and runs the real CUDA source on the CPU, built by g++.

It is as strict as a GPU where that matters. Device arrays do not convert to NumPy, and a kernel
that goes outside its arrays is caught. Streams do their work as late as CUDA allows, and freed
memory is overwritten as early as CuPy's pool allows, so a missing wait gives a wrong result.
It says nothing of races inside a kernel, of GPU rounding or of speed.
"""

from types import SimpleNamespace

from tests.support.emulated_cupy import arrays, kernels, machine, streams
from tests.support.emulated_cupy.arrays import (
    array,
    asarray,
    ascontiguousarray,
    empty,
    full,
    ndarray,
    stack,
)
from tests.support.emulated_cupy.kernels import RawKernel
from tests.support.emulated_cupy.machine import gpu

__all__ = [
    "RawKernel",
    "array",
    "arrays",
    "asarray",
    "ascontiguousarray",
    "empty",
    "full",
    "kernels",
    "ndarray",
    "stack",
]
launches = gpu.launches


def get_default_memory_pool():
    return gpu


cuda = SimpleNamespace(
    Device=machine.device,
    Event=streams.Event,
    PinnedMemory=machine.pinned_memory,
    PinnedMemoryPointer=lambda memory, offset: memory[offset:],
    Stream=streams.Stream,
    get_current_stream=streams.current,
    get_elapsed_time=streams.elapsed_milliseconds,
    runtime=SimpleNamespace(
        CUDARuntimeError=machine.CUDARuntimeError,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda number: {"name": b"Emulated GPU"},
        memGetInfo=gpu.free_and_total,
    ),
)
