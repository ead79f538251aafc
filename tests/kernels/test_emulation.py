"""The stand-in for a GPU catches the faults that it is relied on to catch, and counts truly."""

import numpy as np
import pytest

from tests.support import nvrtc

SOURCE = r"""
extern "C" __global__ void k(int* a, const int* choice) {
    extern __shared__ int tile[];
    const int fault = *choice, i = threadIdx.x;
    tile[i] = a[i + (fault == 1)];
    if (fault == 2) tile[i + 8] = 0;
    if (fault == 3 || (fault == 4 && i == 2)) {} else __syncthreads();
    if (fault != 4) a[i] = tile[7 - i];
    __syncthreads();
    if (fault == 5) *(uint4*)a = *(uint4*)(a + 1);
    if (fault == 6) tile[0] = i;
    if (fault == 7) a[0] = i;
    if (fault == 8) atomicAdd(a, 1);
}
"""


@pytest.fixture
def launch(emulated_gpu):
    kernel = emulated_gpu.RawKernel(SOURCE, "k")
    kernel.compile()

    def run(fault, dtype=np.int32):
        arrays = [emulated_gpu.asarray(a) for a in (np.arange(8, dtype=dtype), np.int32([fault]))]
        kernel((1, 1, 1), (8, 1, 1), arrays, shared_mem=32)
        return arrays[0].get().tolist()

    return run


@pytest.mark.parametrize("is_backwards", [False, True])
def test_faults_show_in_either_order_of_threads(emulated_gpu, launch, monkeypatch, is_backwards):
    monkeypatch.setattr(emulated_gpu.RawKernel, "is_backwards", is_backwards)
    faults = ["outside its", "outside its", "a race", "only some threads", "unaligned", "a race"]
    for fault, message in enumerate(faults, 1):
        with pytest.raises(AssertionError, match=message):
            launch(fault)
    assert launch(0) == [7, 6, 5, 4, 3, 2, 1, 0]
    assert launch(7)[0] == (0 if is_backwards else 7)
    with pytest.raises(AssertionError, match="do not fit"):
        launch(0, np.int64)


def test_accesses_are_counted(emulated_gpu, launch):
    emulated_gpu.kernels.counts.clear()
    launch(8)
    expected = {"loads": 16, "loaded_bytes": 64, "stores": 8, "atomics": 8, "shared_loads": 8}
    assert emulated_gpu.kernels.counts == {"k": expected}


@pytest.mark.skipif(nvrtc.library() is None, reason="NVRTC is not installed")
def test_what_only_the_host_s_compiler_takes_is_refused(emulated_gpu):
    source = 'extern "C" __global__ void k(int* a) { __builtin_cpu_init(); }'
    with pytest.raises(AssertionError, match="__builtin_cpu_init"):
        emulated_gpu.RawKernel(source, "k").compile()
