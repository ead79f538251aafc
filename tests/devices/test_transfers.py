"""What crosses the bus, and what stays on the device."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import TIMEOUT, Gate, Smooth, maximum, maximum_reference, wait_until
from tests.support.reference import assert_close, gaussian, noise
from tests.support.row import held

pytestmark = pytest.mark.usefixtures("no_stalls")

DATA = noise((16, 32, 48))


def traffic(engine):
    stats = engine.stats()
    assert not stats.notices
    return stats.uploaded_bytes, stats.downloaded_bytes


class AddOne(cp.Op):
    device = "any"
    batch = 4

    def apply_batch(self, blocks, boxes):
        return blocks + 1


def test_a_batch_is_an_upload_of_voxels_one_of_tables_and_one_download(emulated_gpu, make_engine):
    engine = make_engine("cuda")
    gpu = emulated_gpu.gpu
    source = held(engine, DATA)
    gpu.log.clear()
    chain = [ops.Gaussian(1), ops.Scale(2), ops.Erode(3), ops.Threshold(110)]
    p = cp.Pipeline(source, chain, 8, engine=engine)
    expected = cp.Pipeline(source, chain, engine=make_engine()).read()
    np.testing.assert_array_equal(p.read(), expected)
    assert p.stats()[p.explain().groups[0].stage].calls == 1
    kinds = [what if kind == "launch" else kind for kind, _, what in gpu.log]
    assert kinds == ["upload", "upload", "gather", *["run"] * 2, "pad", *["run"] * 2, "download"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "float16", "float64"])
def test_voxels_cross_once_in_their_own_dtype_and_without_halos(cupy, make_engine, dtype):
    engine = make_engine("cuda")
    data = DATA.astype(dtype)
    p = cp.Pipeline(held(engine, data), [ops.Gaussian(1), ops.Threshold(0.5)], 8, engine=engine)
    assert p.read().all()
    assert traffic(engine) == (data.nbytes, data.size)


def test_a_batch_of_built_in_ops_is_not_padded(cupy, make_engine):
    engine = make_engine("cuda")
    p = cp.Pipeline(held(engine, DATA), [ops.Threshold(3)], 8, engine=engine)
    p.read(0, np.s_[:8, :8, :40])
    assert p.stats()["threshold"].padded_blocks == 0
    assert traffic(engine) == (5 * 8**3, 5 * 8**3)


def test_scrolling_and_editing_over_held_chunks_upload_no_voxels(cupy, make_engine):
    engine = make_engine("cuda")
    source = held(engine, DATA, chunks=16)
    expected = gaussian(DATA, 1)
    p = cp.Pipeline(source, [ops.Gaussian(1)], engine=engine)
    for z in range(16):
        assert_close(p.read(0, np.s_[z]), expected[z : z + 1])
    assert_close(cp.Pipeline(source, [ops.Gaussian(2)], engine=engine).read(), gaussian(DATA, 2))
    assert traffic(engine)[0] == DATA.nbytes


def test_a_reduction_uploads_a_chunk_once_for_all_its_shapes_of_block(cupy, make_engine):
    engine = make_engine("cuda")
    p = cp.Pipeline(held(engine, DATA, chunks=DATA.shape), [ops.Scale(2)], 8, engine=engine)
    assert p.reduce(0, np.s_[1:-1, 1:-2, 1:-3]) == 2 * DATA[1:-1, 1:-2, 1:-3].sum()
    assert traffic(engine)[0] == DATA.nbytes


def test_a_reduction_downloads_only_its_bins(cupy, make_engine):
    engine = make_engine("cuda")
    p = cp.Pipeline(held(engine, DATA, chunks=DATA.shape), [ops.Scale(2)], 16, engine=engine)
    assert p.reduce(0) == 2 * DATA.sum()
    assert 0 < traffic(engine)[1] < DATA.size / 4


def test_block_matching_downloads_only_its_field(cupy, make_engine):
    engine = make_engine("cuda")
    p = cp.Pipeline(DATA[0], [ops.BlockMatch(np.roll(DATA[0], 1, 1), 8, 2)], engine=engine)
    field = p.read()
    np.testing.assert_allclose(field[1, :, 1:], -1, atol=0.01)
    assert traffic(engine)[1] == field.nbytes


def test_overlapping_blocks_are_blended_on_the_device(cupy, make_engine):
    class Soft(ops.Gaussian):
        overlap = 2

    engine = make_engine("cuda")
    p = cp.Pipeline(held(engine, DATA, chunks=DATA.shape), [Soft(1)], 16, engine=engine)
    result = p.read()
    assert_close(result, gaussian(DATA, 1))
    assert p.stats()["gaussian"].device == "cuda:0"
    assert traffic(engine)[1] == result.nbytes


def test_calls_that_start_together_leave_one_copy_on_the_device(cupy, make_engine, gate):
    engine = make_engine("cuda", workers=3)
    p = cp.Pipeline(held(engine, DATA, chunks=DATA.shape), [maximum(0, gate)], 16, engine=engine)
    request = p.with_ops([ops.Scale(2), *p.ops]).request()
    gate.wait_for_calls(3)
    gate.open()
    request.result(TIMEOUT)
    assert DATA.nbytes <= engine.stats().device_bytes < 2 * DATA.nbytes


def test_memory_that_lies_idle_in_the_pool_is_given_back(emulated_gpu, make_engine, monkeypatch):
    engine = make_engine("cuda")
    freed = []
    monkeypatch.setattr(emulated_gpu.gpu, "free_all_blocks", lambda: freed.append(idle))
    for idle in (2**20, 2**32):
        monkeypatch.setattr(emulated_gpu.gpu, "free_bytes", lambda idle=idle: idle)
        cp.Pipeline(DATA, [ops.Threshold(idle)], engine=engine).read()
    assert freed == [2**32]


def test_pinned_buffers_are_reused(emulated_gpu, make_engine):
    engine = make_engine("cuda", workers=1)
    source = held(engine, noise((40, 200, 200)), (1, 200, 200))
    p = cp.Pipeline(source, [ops.Threshold(3)], (1, 200, 200), engine=engine)
    p.read(0, np.s_[0])
    before = emulated_gpu.gpu.pinned_allocations
    for z in range(1, 40):
        p.read(0, np.s_[z])
    assert emulated_gpu.gpu.pinned_allocations == before


def test_with_no_pinned_memory_copies_are_only_slower(emulated_gpu, make_engine, monkeypatch):
    def refuse(size):
        raise emulated_gpu.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(emulated_gpu.cuda, "PinnedMemory", refuse)
    p = cp.Pipeline(cp.open(DATA, chunks=9), [ops.Gaussian(1)], 8, engine=make_engine("cuda"))
    assert_close(p.read(), gaussian(DATA, 1))
    assert emulated_gpu.gpu.count("pageable upload") > emulated_gpu.gpu.count("upload") == 0


def test_chunks_between_gpu_stages_never_reach_the_host(cupy, make_engine):
    engine = make_engine("cuda")
    data = noise((13, 30, 21))
    chain = [Smooth(1), AddOne(), ops.Dilate(3), ops.Threshold(70)]
    p = cp.Pipeline(held(engine, data), chain, 8, engine=engine)
    on_cpu = cp.Pipeline(data, chain, engine=make_engine())
    np.testing.assert_array_equal(p.read(), on_cpu.read())
    assert len(p.plan().stages[-1].held) == 24
    # Edge chunks come down at full size, unless they are alone in a call.
    assert data.size <= traffic(engine)[1] <= 24 * 8**3

    before = traffic(engine)[1]
    middle = cp.Pipeline(p.source, chain[:1], 8, engine=engine)
    assert not middle.plan().stages[-1].compute
    assert_close(middle.read(), gaussian(data, 1))
    assert traffic(engine)[1] >= before + 4 * data.size


def test_a_cpu_stage_can_read_what_was_left_on_the_gpu(cupy, make_engine):
    engine = make_engine("cuda")
    first = cp.Pipeline(held(engine, DATA), [AddOne()], engine=engine)
    cp.Pipeline(first, [ops.Threshold(3)]).read()
    result = cp.Pipeline(first, [maximum(1)]).read()
    np.testing.assert_array_equal(result, maximum_reference(DATA + 1, 1))
    assert first.stats()["addone"].blocks == 48


def test_the_window_s_thread_never_downloads(cupy, make_engine):
    engine = make_engine("cuda")
    first = cp.Pipeline(held(engine, DATA), [AddOne()], engine=engine)
    cp.Pipeline(first, [ops.Threshold(3)]).read()
    stage, _ = first.stage_for(0, None)
    assert engine.backend.peek(stage, (0, 0, 0)) is None
    first.read()
    np.testing.assert_array_equal(engine.backend.peek(stage, (0, 0, 0)), DATA[:8, :8, :8] + 1)


def test_the_device_tier_is_bounded_and_spills_to_the_host(cupy, make_engine):
    cupy.get_default_memory_pool().set_limit(6_000_000)
    engine = make_engine("cuda")
    data = noise((30, 300, 300))
    first = cp.Pipeline(held(engine, data, (1, 300, 300)), [AddOne()], engine=engine)
    p = cp.Pipeline(first, [ops.Threshold(50)], (1, 300, 300))
    for z in range(30):
        p.read(0, np.s_[z])
        assert 0 < engine.stats().device_bytes <= 2_500_000
    np.testing.assert_array_equal(cp.Pipeline(first, [ops.Threshold(9)]).read(), data + 1 >= 9)
    assert first.stats()["addone"].blocks == 30
    assert not engine.stats().notices


def test_a_copy_on_the_device_cannot_go_stale(cupy, make_engine):
    engine = make_engine("cuda", memory=20_000)
    data = np.zeros((40, 32, 32), np.uint8)
    p = cp.Pipeline(cp.open(data, chunks=(1, 32, 32)), [AddOne()], engine=engine)
    for turn in range(3):
        data[...] = turn
        assert (np.stack([p.read(0, np.s_[z]) for z in range(40)])[:5] == turn + 1).all()


@pytest.mark.parametrize("op", [AddOne, type("Two", (AddOne,), {"slots": 2}), ops.Scale])
def test_each_chunk_is_right_from_the_moment_that_it_is_held(cupy, make_engine, op):
    engine = make_engine("cuda", workers=2)
    data = np.arange(64, dtype=np.uint8).repeat(16 * 16).reshape(64, 16, 16)
    source = cp.open(data, chunks=(1, 16, 16))
    p = cp.Pipeline(source, [op(1, 1) if op is ops.Scale else op()], (1, 16, 16), engine=engine)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: p.read(0, np.s_[i]), range(64)))
    assert [np.unique(each).tolist() for each in results] == [[i + 1] for i in range(64)]


def test_calls_overlap_on_streams_of_their_own(cupy, make_engine, gate):
    streams = []

    class Waits(cp.Op):
        device = "any"

        def apply_at(self, block, box):
            streams.append(cupy.cuda.get_current_stream())
            gate.enter([box])
            return block + 1

    engine = make_engine("cuda", workers=8)
    p = cp.Pipeline(held(engine, DATA), [Waits()], 8, engine=engine)
    request = p.request()
    gate.wait_for_calls(3)
    assert p.stats()["waits"].running == 3
    gate.open()
    np.testing.assert_array_equal(request.result(TIMEOUT), DATA + 1)
    assert len(set(map(id, streams[:3]))) == 3
    assert not any(stream is cupy.cuda.get_current_stream() for stream in streams)


def test_a_stage_with_a_cpu_op_in_it_uses_every_worker(cupy, make_engine, gate):
    engine = make_engine("cuda", workers=5)
    p = cp.Pipeline(
        held(engine, DATA), [ops.Dilate(3), maximum(1, gate), ops.Erode(3)], 8, engine=engine
    )
    request = p.request()
    gate.wait_for_calls(5)
    gate.open()
    expected = ndimage.minimum_filter(maximum_reference(DATA, 2), 3, mode="nearest")
    np.testing.assert_array_equal(request.result(TIMEOUT), expected)


def test_an_op_may_return_the_same_buffer_each_time(cupy, make_engine):
    buffer = cupy.empty((1, 8, 8, 8), np.uint8)

    class Reuses(AddOne):
        batch = 1

        def apply_batch(self, blocks, boxes):
            buffer[...] = blocks + 1
            return buffer

    engine = make_engine("cuda")
    p = cp.Pipeline(held(engine, DATA), [Reuses(), ops.Threshold(60)], engine=engine)
    np.testing.assert_array_equal(p.read(), DATA + 1 >= 60)


def test_an_op_on_the_gpu_may_read_another_pipeline(cupy, make_engine):
    engine = make_engine("cuda", workers=4)
    inner = cp.Pipeline(held(engine, DATA), [ops.Dilate(3)], 8, engine=engine)

    class Inner(cp.Op):
        device = "any"

        def apply_at(self, block, box):
            return inner.read(0, box)

    result = cp.Pipeline(inner.source, [Inner()], 8, engine=engine).request().result(TIMEOUT)
    np.testing.assert_array_equal(result, maximum_reference(DATA, 1) - 1)


def test_a_dtype_that_gpus_lack_is_computed_on_the_cpu(cupy, make_engine):
    data = DATA.astype(np.longdouble)
    assert_close(cp.Pipeline(data, [AddOne()], engine=make_engine("cuda")).read(), data + 1)


sides = st.integers(1, 7)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 9), sides, sides, st.integers(0, 3)), min_size=1, max_size=4),
    st.sampled_from(["u1", "i2", "f4", "u8", "c16"]),
    st.sampled_from(["edge", "zero"]),
)
def test_blocks_gathered_on_the_device_are_what_numpy_pads(cupy, axes, dtype, padding):
    shape, stored, chunks, halo_sides = zip(*axes, strict=True)
    data = noise(shape, dtype)
    seen = []

    class Looks(cp.Op):
        device = "any"
        halo = halo_sides
        batch = 5

        def apply_at(self, block, box):
            seen.append((box, block.get()))
            return block

    with cp.Engine("cuda") as engine:
        # The second reads chunks that the first left on the device, at full size.
        first = cp.Pipeline(cp.open(data, chunks=stored), [Looks()], stored, padding, engine=engine)
        np.testing.assert_array_equal(cp.Pipeline(first, [Looks()], chunks, padding).read(), data)
    padded = np.pad(data, 10, "edge" if padding == "edge" else "constant")
    for box, block in seen:
        place = tuple(slice(side.start + 10, side.stop + 10) for side in box.slices)
        np.testing.assert_array_equal(block, padded[place])


def test_closing_gives_the_device_s_memory_back(cupy):
    pool = cupy.get_default_memory_pool()
    levels = []
    kept = []
    gc.disable()
    try:
        for cycle in range(20):
            with cp.Engine("cuda") as engine:
                chain = [Smooth(1), ops.Threshold(cycle)]
                kept.append(cp.Pipeline(DATA[:8, :16, :16], chain, (1, 8, 8), engine=engine))
                for z in range(4):
                    kept[-1].read(0, np.s_[z])
                assert engine.stats().device_bytes > 0
            levels.append((pool.used_bytes(), pool.free_bytes()))
    finally:
        gc.enable()
    assert levels == levels[:1] * 20


def test_a_call_that_ends_after_closing_leaves_nothing_on_the_device(cupy, monkeypatch):
    monkeypatch.setattr("chunkplan._schedule.driver._CLOSE_SECONDS", 0)
    gate = Gate(is_open=False)
    pool = cupy.get_default_memory_pool()
    with cp.Engine("cuda") as engine:
        before = pool.used_bytes()
        cp.Pipeline(DATA, [ops.Dilate(3), maximum(0, gate)], engine=engine).request()
        gate.wait_for_calls(1)
    gate.open()
    wait_until(lambda: pool.used_bytes() <= before and not engine.stats().jobs)
    assert engine.stats().device_bytes == 0
