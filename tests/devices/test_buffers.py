"""The engine's pool of host buffers."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from chunkplan._devices import DeviceChoice, buffers
from chunkplan._devices.buffers import is_pinned

MiB = 2**20


def test_a_buffer_is_reused_only_after_its_last_view_has_died():
    choice = DeviceChoice("cpu", 1024 * MiB)
    first = choice.empty((4, 512, 512), np.float32)
    address = first.ctypes.data
    view = memoryview(first[3, 1:].view(np.uint8))
    del first
    other = choice.empty((4 * MiB,), np.uint8)
    assert other.ctypes.data != address
    del view
    assert choice.empty((2 * MiB,), np.uint16).ctypes.data == address


def test_a_much_larger_buffer_is_not_handed_out():
    choice = DeviceChoice("cpu", 1024 * MiB)
    address = choice.empty((8 * MiB,), np.uint8).ctypes.data
    assert choice.empty((7 * MiB,), np.uint8).ctypes.data != address
    assert choice.empty((8 * MiB - 5,), np.uint8).ctypes.data == address


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for huge pages")
def test_a_large_buffer_starts_a_huge_page():
    assert DeviceChoice("cpu", 0).empty((3 * MiB + 1,), np.uint8).ctypes.data % (2 * MiB) == 0


@pytest.mark.parametrize("free", [DeviceChoice.trim, DeviceChoice.free, DeviceChoice.close])
def test_idle_buffers_are_bounded_and_can_be_freed(free):
    choice = DeviceChoice("cpu", 48 * MiB)
    arrays = [choice.empty((2 * MiB,), np.uint8) for _ in range(8)]
    del arrays
    assert choice.buffers.idle_bytes == 6 * MiB
    free(choice)
    assert choice.buffers.idle_bytes == 0


def test_a_buffer_that_outlives_its_engine_is_freed_when_it_dies():
    choice = DeviceChoice("cpu", 24 * MiB)
    array = choice.empty((2 * MiB,), np.uint8)
    choice.close()
    del array
    assert choice.buffers.idle_bytes == 0


def test_threads_and_garbage_collections_never_share_a_buffer():
    choice = DeviceChoice("cpu", 128 * MiB)

    def churn(mark):
        for _ in range(50):
            cycle = [choice.empty((2 * MiB,), np.uint8)]
            cycle.append(cycle)
            cycle[0][...] = mark
            gc.collect(0)
            assert (cycle[0] == mark).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


def test_with_a_gpu_large_buffers_are_pinned_once(emulated_gpu):
    choice = DeviceChoice("cuda", 1024 * MiB)
    before = emulated_gpu.gpu.pinned_allocations
    for _ in range(5):
        address = choice.empty((MiB,), np.uint8).ctypes.data
        assert emulated_gpu.gpu.is_pinned(address, MiB)
    choice.empty((100,), np.uint8)
    assert emulated_gpu.gpu.pinned_allocations == before + 1
    choice.free()
    assert not emulated_gpu.gpu.is_pinned(address, MiB)


def test_a_burst_of_pinned_buffers_is_kept_for_a_moment_within_the_budget(
    emulated_gpu, monkeypatch
):
    monkeypatch.setattr(buffers, "_GRACE_SECONDS", 3600)
    choice = DeviceChoice("cuda", 8 * MiB)
    before = emulated_gpu.gpu.pinned_allocations
    for _ in range(3):
        arrays = [choice.empty((MiB,), np.uint8) for _ in range(8)]
        del arrays
        choice.buffers.expire()
    assert emulated_gpu.gpu.pinned_allocations == before + 8
    larger = choice.empty((4 * MiB,), np.uint8)
    assert larger.nbytes + choice.buffers.idle_bytes == 9 * MiB
    monkeypatch.setattr(buffers, "_GRACE_SECONDS", -1)
    choice.buffers.expire()
    assert choice.buffers.idle_bytes == MiB


def test_a_lost_gpu_leaves_ordinary_buffers(emulated_gpu):
    choice = DeviceChoice("cuda", 1024 * MiB)
    emulated_gpu.gpu.is_lost = True
    assert not is_pinned(choice.empty((MiB,), np.uint8))


def test_a_forked_child_neither_uses_nor_frees_pinned_memory(emulated_gpu, monkeypatch):
    choice = DeviceChoice("cuda", 1024 * MiB)
    choice.empty((MiB,), np.uint8)
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    assert not is_pinned(choice.empty((MiB,), np.uint8))
    choice.buffers.shrink(0)
    assert choice.buffers.idle_bytes == MiB


def test_past_a_number_of_buffers_it_takes_no_more_of_the_system_s_mappings(monkeypatch):
    monkeypatch.setattr("chunkplan._devices.buffers._MAX_LEASES", 2)
    pool = buffers.BufferPool(0)
    arrays = [pool.empty((2**21,), np.uint8) for _ in range(3)]
    assert [each.flags.owndata for each in arrays] == [False, False, True]
    del arrays[0]
    assert not pool.empty((2**21,), np.uint8).flags.owndata
