"""A GPU that is full, broken or lost."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices.cuda_device import cuda_device
from chunkplan._pipeline.backend import Tier, claim_on_box
from tests.support.probes import TIMEOUT, Smooth, maximum, maximum_reference, wait_until
from tests.support.reference import assert_close, gaussian, noise
from tests.support.row import held

pytestmark = pytest.mark.usefixtures("no_stalls")

DATA = noise((8, 16, 64))


def needing(cupy, bytes_per_block, calls, **settings):
    """An op that adds one, with a temporary of this size on a GPU."""

    def apply_batch(self, blocks, boxes):
        is_on_gpu = not isinstance(blocks, np.ndarray)
        calls.append((len(boxes), is_on_gpu))
        if is_on_gpu:
            cupy.empty(len(boxes) * bytes_per_block, np.uint8)
        return blocks + 1

    members = {"name": "hungry", "device": "any", "apply_batch": apply_batch}
    return type("Hungry", (cp.Op,), members | {"__module__": __name__} | settings)()


def test_batches_shrink_and_then_the_cpu_takes_over(cupy, make_engine, notices):
    data = noise((64, 256, 256))
    expected = gaussian(data, 0.3) - gaussian(data, 0.5)
    runs = []
    for limit in (32_000_000, 1_000_000):
        cupy.get_default_memory_pool().set_limit(limit)
        with cp.Engine("cuda") as engine:
            chain = [ops.DifferenceOfGaussians(0.3, 0.5)]
            p = cp.Pipeline(held(engine, data, 64), chain, 64, engine=engine)
            np.testing.assert_allclose(p.read(), expected, atol=1e-4)
            runs.append(([*p.stats().values()][-1], engine.stats().notices))
    (roomy, no_notices), (cramped, (notice,)) = runs
    assert (roomy.device, no_notices, cramped.device) == ("cuda:0", (), "cpu")
    assert max(roomy.batch_sizes) < 16
    assert "now runs on the CPU: the GPU has too little memory" in notice
    assert notices() == [notice]


def test_what_the_gpu_s_cache_holds_is_evicted_first(cupy, make_engine):
    cupy.get_default_memory_pool().set_limit(9_000_000)
    engine = make_engine("cuda")
    calls = []
    cp.Pipeline(cp.open(noise((2000, 1000)), chunks=256), [ops.Threshold(3)], engine=engine).read()
    assert engine.stats().device_bytes > 1_500_000
    p = cp.Pipeline(held(engine, DATA), [needing(cupy, 500_000, calls, batch=16)], engine=engine)
    np.testing.assert_array_equal(p.read(), DATA + 1)
    assert calls == [(16, True)] * 2
    assert not engine.stats().notices


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({"batch": 16}, [16, 8, 4, 4, 4, 4]), ({"buckets": (2, 6, 16)}, [16, 6, *[2] * 8])],
)
def test_the_batch_is_halved_and_stays_so(cupy, make_engine, settings, sizes):
    cupy.get_default_memory_pool().set_limit(5_000_000)
    engine = make_engine("cuda")
    calls = []
    p = cp.Pipeline(
        held(engine, DATA), [needing(cupy, 1_000_000, calls, **settings)], engine=engine
    )
    np.testing.assert_array_equal(p.read(), DATA + 1)
    assert calls == [(size, True) for size in sizes]
    assert (p.stats()["hungry"].failed, engine.stats().notices) == (0, ())


def test_blocks_that_fit_only_one_at_a_time_stay_on_the_gpu(cupy, make_engine, gate):
    class Hoards(cp.Op):
        device = "any"

        def apply_at(self, block, box):
            hoard = cupy.empty(3_000_000, np.uint8)
            gate.enter([box])
            del hoard
            return block + 1

    cupy.get_default_memory_pool().set_limit(5_000_000)
    engine = make_engine("cuda", workers=3)
    p = cp.Pipeline(held(engine, DATA), [Hoards()], 8, engine=engine)
    request = p.request()
    wait_until(lambda: p.stats()["hoards"].calls >= 2)
    gate.open()
    np.testing.assert_array_equal(request.result(TIMEOUT), DATA + 1)
    assert (p.stats()["hoards"].device, engine.stats().notices) == ("cuda:0", ())


def test_only_the_stage_that_does_not_fit_moves(cupy, make_engine, notices):
    cupy.get_default_memory_pool().set_limit(5_000_000)
    engine = make_engine("cuda")
    calls = []
    chain = [ops.Dilate(3), needing(cupy, 10**7, calls, batch=4), ops.Threshold(119)]
    p = cp.Pipeline(held(engine, DATA), chain, engine=engine)
    np.testing.assert_array_equal(p.read(), maximum_reference(DATA, 1) >= 119)
    assert [each.device for each in p.stats().values()] == ["cpu", "cuda:0", "cpu", "cuda:0"]
    assert (4, False) in calls
    (notice,) = notices()
    assert notice.startswith("hungry now runs on the CPU")


def test_an_op_s_own_error_is_not_the_gpu_s_fault(cupy, make_engine, notices):
    p = cp.Pipeline(DATA, [needing(cupy, -1, [])], engine=make_engine("auto"))
    with pytest.raises(cp.ChunkplanError, match="hungry raised ValueError"):
        p.read()
    assert not notices()


def break_compiling(cupy, monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("libnvrtc.so is missing")

    monkeypatch.setattr(cupy, "RawKernel", broken)


@pytest.mark.parametrize("when", ["at the probe", "later"])
def test_a_compile_that_raises_is_a_notice_with_auto_and_an_error_with_cuda(
    cupy, make_engine, monkeypatch, notices, when
):
    cuda_device.cache_clear()
    if when == "later":
        make_engine("cuda")
    break_compiling(cupy, monkeypatch)
    p = cp.Pipeline(DATA, [ops.Gaussian(1)], 8, engine=make_engine("auto"))
    assert_close(p.read(), gaussian(DATA, 1))
    (notice,) = notices()
    assert "libnvrtc.so is missing" in notice
    assert (p.engine.stats().notices, p.stats()["gaussian"].device) == ((notice,), "cpu")
    with pytest.raises(cp.ChunkplanError, match=r"libnvrtc\.so is missing"):
        cp.Pipeline(DATA, [ops.Gaussian(1)], engine=make_engine("cuda")).read()


@pytest.mark.parametrize("fault", ["raise ImportError('libcudart.so.12')", "raise SystemExit(3)"])
def test_a_cupy_that_cannot_be_imported_leaves_the_cpu(
    make_engine, monkeypatch, tmp_path, notices, fault
):
    (tmp_path / "cupy.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    cuda_device.cache_clear()
    p = cp.Pipeline(DATA, [ops.Gaussian(1)], engine=make_engine("auto"))
    assert_close(p.read(), gaussian(DATA, 1))
    (notice,) = notices()
    assert "chunkplan doctor" in notice


def lose_at(emulated_gpu, monkeypatch, step):
    class Log(list):
        def append(self, entry):
            super().append(entry)
            emulated_gpu.gpu.is_lost |= len(self) > step

    monkeypatch.setattr(emulated_gpu.gpu, "log", Log())


@pytest.mark.parametrize("memory", ["150kB", "1GB"])
@pytest.mark.parametrize("step", [0, 1, 4, 6, 9, 13, 17, 22, 25])
def test_losing_the_device_at_any_moment_loses_no_voxel(
    emulated_gpu, make_engine, monkeypatch, notices, step, memory
):
    engine = make_engine("cuda", memory=memory, workers=2)
    chain = [Smooth(0.5), needing(emulated_gpu, 1, [], batch=2), ops.Dilate(3)]
    expected = cp.Pipeline(DATA, chain, engine=make_engine()).read()
    p = cp.Pipeline(held(engine, DATA), chain, 8, engine=engine)
    lose_at(emulated_gpu, monkeypatch, step)
    np.testing.assert_array_equal(p.request().result(TIMEOUT), expected)
    (notice,) = notices()
    assert "the GPU was lost (CUDARuntimeError: cudaErrorLaunchFailure" in notice
    assert (engine.device, engine.stats().device_bytes) == ("cpu", 0)


@pytest.mark.parametrize("after", [[], [maximum(0)], [ops.Scale(1, 1)]])
def test_chunks_that_were_only_on_a_lost_device_are_computed_again(
    emulated_gpu, make_engine, notices, after
):
    engine = make_engine("cuda")
    first = cp.Pipeline(held(engine, DATA), [Smooth(1)], engine=engine)
    cp.Pipeline(first, [ops.Threshold(3)]).read()
    emulated_gpu.gpu.is_lost = True
    result = cp.Pipeline(first, after).request().result(TIMEOUT)
    assert_close(result, gaussian(DATA, 1) + len(after))
    assert first.stats()["gaussian"].blocks == 2 * 16
    assert len(notices()) == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_a_real_device_is_lost_to_a_kernel_that_traps():
    # In a process of its own, since that ruins CUDA for the process.
    script = """
import cupy, numpy as np, chunkplan as cp
trap = cupy.RawKernel('extern "C" __global__ void trap() { __trap(); }', "trap")

class Traps(cp.Op):
    device, batch = "any", 4

    def apply_at(self, block, box):
        if box.start == (8, 8) and not isinstance(block, np.ndarray):
            trap((1,), (1,), ())
        return block + 1

data = np.arange(1024, dtype=np.float32).reshape(32, 32)
with cp.Engine("cuda") as engine:
    p = cp.Pipeline(data, [cp.ops.Scale(2), Traps(), cp.ops.Scale(3)], 8, engine=engine)
    print((p.read() == 6 * data + 3).all(), engine.device, len(engine.stats().notices))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True cpu 1\n"


def test_a_stage_that_runs_alone_is_alone_and_is_not_starved(cupy, make_engine, gate):
    engine = make_engine("cuda", workers=2)
    calls = []
    source = held(engine, DATA)
    hungry = cp.Pipeline(source, [needing(cupy, 1, calls)], 8, engine=engine)
    stage, box = hungry.stage_for(0, np.s_[:, :8, :8])
    stage.work._placement.runs_alone = True
    mixed = cp.Pipeline(source, [ops.Dilate(3), maximum(0, gate)], 8, engine=engine)
    behind = mixed.request()
    gate.wait_for_calls(2)
    receiver = SimpleNamespace(receive=lambda *_: None, abort=lambda *_: None)
    engine.backend.claim([claim_on_box(stage, box, Tier.SCREEN, receiver)])
    gate.let_one_through()
    wait_until(lambda: mixed.stats()["dilate+max"].calls == 1)
    assert (mixed.stats()["dilate+max"].running, hungry.stats()["hungry"].queued) == (1, 1)
    gate.let_one_through()
    gate.wait_for_calls(3)
    assert calls == [(1, True)]
    gate.open()
    behind.result(TIMEOUT)


@pytest.mark.parametrize("step", [None, 2, 6, 9, 13])
def test_a_warp_outlives_the_device_that_had_its_field(
    emulated_gpu, make_engine, monkeypatch, notices, step
):
    def warped(engine):
        field = cp.Pipeline(
            noise((3, *DATA.shape)), [Smooth(0.5), ops.Scale(0.05)], 8, engine=engine
        )
        cp.Pipeline(field, [ops.Threshold(3)]).read(0, np.s_[:, :, :8])
        return cp.Pipeline(cp.Pipeline(DATA, [Smooth(1)], 8, engine=engine), [ops.Warp(field)], 8)

    p = warped(make_engine("cuda", workers=2))
    if step is None:
        emulated_gpu.gpu.is_lost = True
    else:
        lose_at(emulated_gpu, monkeypatch, step)
    assert_close(p.request().result(TIMEOUT), warped(make_engine()).read())
    assert len(notices()) == 1
