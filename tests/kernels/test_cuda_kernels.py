"""Tiles, runs and packs give the bits of one voxel a thread, with few loads and no spills."""

import os
import re

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices.cuda_device import cuda_device
from chunkplan._kernels import reductions
from chunkplan._kernels.cuda import arguments, cuda_source, groups
from chunkplan._kernels.cuda.groups import MAX_FUSED_REACH, MAX_SHARED_BYTES, Variant, groups_of
from chunkplan._kernels.program import Image, Program
from tests.support import nvrtc
from tests.support.kernels import interpreted, kernels_in, program_of
from tests.support.reference import assert_close, gaussian, noise

TEXT = """
@kernel
def sharpen(x, gain=1.0):
    return x + gain * (6 * x - x[1, 0, 0] - x[-1, 0, 0] - x[1, 0] - x[-1, 0] - x[2] - x[-1])

@kernel
def skewed(x):
    total = 0
    for i in range(-1, 3):
        for j in range(3):
            total = total * 0.5 + x[i, j] - x[j, -j] + x[0, 2 * j] + x[i, 1 - j] * x[i, i]
    return total

@kernel
def brightest(x):
    most = x[-4]
    for i in range(-3, 7):
        most = max(most, x[i])
    return most

@kernel
def search(x):
    for i in range(6):
        if x[i, -i] > 100:
            break
    return i
"""
KERNELS = kernels_in(TEXT)
IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
needs_nvrtc = pytest.mark.skipif(nvrtc.library() is None, reason="NVRTC is not installed")


@pytest.fixture(params=["emulated_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(request.param)
    return cuda_device(0)


def kinds(program):
    """The number of passes in each launch, or 0 for one with no tiles."""
    return [len(group.passes) * group.variant.is_tiled for group in groups_of(program)]


def run(gpu, program, blocks):
    program.launches.clear()
    return gpu.run(program, gpu.xp.asarray(blocks)).get()


def plainly(gpu, program, blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "MAX_SHARED_BYTES", 0)
        assert not any(kinds(program))
        return run(gpu, program, blocks)


def hostile(shape, dtype):
    """Any bits for integers. For floats, noise with a few of each special value."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind != "f":
        return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    data = rng.normal(0, 100, shape).astype(dtype)
    data[rng.random(shape) < 0.3] = 0
    data[rng.random(shape) < 0.2] *= -1
    special = [np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).max]
    data.flat[rng.integers(data.size, size=len(special))] = special
    return data


def check_bits(gpu, op, dtype, shape, axes=None, batch=2):
    # In a volume so large that no box is cut to it.
    program = program_of([op], np.broadcast_to(np.zeros((), dtype), [999] * len(shape)), axes)
    blocks = hostile((batch, *(n + 2 * h for n, h in zip(shape, program.halo, strict=True))), dtype)
    ours, expected = run(gpu, program, blocks), plainly(gpu, program, blocks)
    if not isinstance(op, ops.Erode | ops.Dilate | ops.Median) and ours.dtype.kind == "f":
        # Which NaN a sum of two hands on is up to the compiler.
        ours, expected = (np.where(np.isnan(each), np.nan, each) for each in (ours, expected))
    assert ours.tobytes() == expected.tobytes()
    return kinds(program)


@pytest.mark.parametrize(
    ("op", "launches"),
    [
        (ops.Gaussian((0.5, 2, 1.3)), [1, 2]),
        (ops.GradientMagnitude(0.7, per_plane=True), [3]),
        (ops.UnsharpMask(1), [1, 2]),
        (ops.Mean((3, 9, 12)), [1, 2]),
        (ops.TopHat((1, 4, 11)), [2, 2]),
        (ops.Median(3), [0, 1]),
        (ops.Median(4), [0, 1]),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_tiles_give_the_bits_of_one_voxel_a_thread(gpu, op, launches):
    assert check_bits(gpu, op, "float32", (5, 35, 43)) == launches


@pytest.mark.parametrize(
    "dtype", ["u1", "i2", "f8", *(["i1", "u2", "u4", "i4", "u8", "i8"] if IS_LONG else [])]
)
def test_tiles_hold_voxels_of_any_width(gpu, dtype):
    for op in (ops.Gaussian(1), ops.Mean(9), ops.Dilate(10)):
        assert check_bits(gpu, op, dtype, (3, 34, 37), batch=1) == [1, 2]
    # Rows of 112 are aligned, and a tile's end in the middle of 16 bytes.
    assert check_bits(gpu, ops.Gaussian(0.75), dtype, (3, 10, 106), batch=1) == [1, 2]


@pytest.mark.parametrize(
    ("axes", "shape", "size"),
    [
        ("x", (2500,), 9),
        ("yx", (1, 70), 9),
        ("yx", (300, 1), (9, 1)),
        ("zyx", (1, 67, 129), 9),
        ("zyx", (70, 3, 5), (9, 1, 2)),
        ("yxc", (9, 41, 3), (2, 9)),
        ("tzcyx", (2, 3, 2, 9, 11), (2, 1, 9)),
        ("tzyxc", (2, 3, 9, 11, 2), (2, 3, 9)),
    ],
)
def test_tiles_cover_any_shape_and_order_of_axes(gpu, axes, shape, size):
    assert all(check_bits(gpu, ops.Erode(size), "float32", shape, axes, batch=3))


@pytest.mark.parametrize("size", [2, 7, 8, 9, 16, 17, 2 * MAX_FUSED_REACH + 1, 34, 101])
def test_a_running_minimum_is_exact_at_every_size(gpu, make_engine, size):
    launches = check_bits(gpu, ops.Erode(size), "float32", (19, 45))
    assert launches == ([2] if size // 2 <= MAX_FUSED_REACH else [1, 1])
    data = np.random.default_rng(size).normal(size=(41, 150)).astype(np.float32)
    result = cp.Pipeline(data, [ops.Erode(size)], (23, 80), engine=make_engine("cuda")).read()
    np.testing.assert_array_equal(result, ndimage.grey_erosion(data, size, mode="nearest"))


def test_a_gaussian_has_the_same_bits_on_each_side_of_every_limit(gpu, make_engine):
    def blur(radius):
        return ops.Gaussian((radius / 4, min(radius, 17) / 4))

    # Taps that reach past the volume are folded, so it is longer than the widest filter.
    data, engine = noise((400, 40), np.float32), make_engine("cuda")
    widest = next(r for r in range(150, 400) if kinds(program_of([blur(r + 1)], data)) == [0, 1])
    limits = {1: [2], 16: [2], 17: [1, 1], widest: [1, 1], widest + 1: [0, 1]}
    for radius, launches in limits.items():
        assert check_bits(gpu, blur(radius), "float32", (37, 9), batch=1) == launches
        whole = cp.Pipeline(data, [blur(radius)], engine=engine).read()
        assert_close(whole, gaussian(data, (radius / 4, min(radius, 17) / 4)))
        parts = cp.Pipeline(data, [blur(radius)], (210, 13), engine=engine).read()
        assert parts.tobytes() == whole.tobytes()


def test_a_sigma_from_nothing_to_very_wide_needs_few_kernels():
    data = np.broadcast_to(np.uint8(0), (4000,) * 3)
    programs = (program_of([ops.Gaussian(s)], data) for s in np.geomspace(0.2, 500, 60))
    assert len({group.variant.key for each in programs for group in groups_of(each)}) <= 6


@pytest.mark.parametrize("name", ["sharpen", "skewed", "brightest", "search"])
def test_a_user_s_stencil_runs_in_tiles(gpu, make_engine, name):
    data, op = noise((2, 9, 35), np.float64), KERNELS[name]()
    assert kinds(program_of([op], data)) == [1]
    result = cp.Pipeline(data, [op], engine=make_engine("cuda")).read()
    np.testing.assert_array_equal(result, interpreted(TEXT, name, data))


@pytest.mark.parametrize("length", [1, 15, 16, 17, 4099])
def test_packs_start_and_end_anywhere(gpu, length):
    data = noise(length + 16)
    program = program_of([ops.Threshold(60)], data)
    for start in (0, 1, 8):
        result = gpu.run(program, gpu.xp.asarray(data)[None, start : start + length]).get()
        np.testing.assert_array_equal(result[0], data[start : start + length] >= 60)


def test_more_values_than_a_launch_has_arguments_for(gpu):
    steps, data = groups.MAX_ARGUMENT_SLOTS // 2 + 3, noise((1, 50), np.float32)
    program = program_of([ops.Scale(1, i) for i in range(steps)], data[0])
    np.testing.assert_array_equal(run(gpu, program, data), data + sum(range(steps)))


def test_64_bit_indices_give_the_same_bits(gpu, monkeypatch):
    data = noise((2, 9, 20, 41))
    program = program_of([ops.Threshold(60), ops.Gaussian(0.5)], data[0])
    expected = run(gpu, program, data)
    monkeypatch.setattr(arguments, "MAX_NARROW_VOXELS", 100)
    assert run(gpu, program, data).tobytes() == expected.tobytes()
    launches = (arguments.launch_of(program, each, data.shape) for each in groups_of(program))
    assert all("typedef long long Index;" in cuda_source(each.variant) for each in launches)


@pytest.mark.parametrize("shared_bytes", [MAX_SHARED_BYTES, 0])
def test_voxels_past_two_to_the_31_are_reached(emulated_gpu, monkeypatch, shared_bytes):
    """The kernel gets the strides of a vast block, of which it is given only a few columns."""
    monkeypatch.setattr(groups, "MAX_SHARED_BYTES", shared_bytes)
    program = program_of([ops.Erode((3, 1, 1))], noise((3, 3, 3)))
    given = (1, 4, 2**15, 2**15)
    (group,) = groups_of(program)
    launch = arguments.launch_of(program, group, given)
    assert launch.variant.is_wide
    launch = launch._replace(grid=(1, 1, 1))
    launch.arguments["extent"][0, groups.ROWS :] = 2, 20
    for name in ("stride0", "stride1"):
        launch.arguments[name][0, groups.ROWS] = 2**30
    # Pages that nothing touches take no memory.
    source, target = np.zeros((4, 2**30), np.uint8), np.zeros((2, 2**30), np.uint8)
    source[:, :20] = noise((4, 20))
    owner = emulated_gpu.empty(0, np.int64)
    arrays = (emulated_gpu.ndarray(each, owner._allocation) for each in (target, source))
    cuda_device(0)._kernel(launch.variant).launch(launch, owner, *arrays)
    expected = ndimage.minimum_filter1d(source[:, :20], 3, axis=0)[1:-1]
    np.testing.assert_array_equal(target[:, :20], expected)


def test_a_divisor_s_reciprocal_is_exact():
    for count in (1, 2, 3, 7, 80, 641, 2**16 + 1, 2**31 - 1):
        _, reciprocal, shift = arguments._divisor(count)
        assert reciprocal < 2**32
        for n in (0, count - 1, count, 2**31 - 1, 2**31 // count * count - 1):
            assert n * reciprocal >> shift == n // count


@pytest.mark.parametrize("sigma", [1, 2, 4, 10])
@pytest.mark.parametrize(
    "shape", [(128, 16, 16, 16), (128, 1, 64, 64), (1, 1, 1024, 1024), (1, 512, 1024, 1024)]
)
def test_every_shape_of_batch_fills_a_gpu(shape, sigma):
    program = program_of([ops.Threshold(3), ops.Gaussian(sigma)], noise((3, 3, 3), np.uint16))
    given = (shape[0], *(n + 2 * h for n, h in zip(shape[1:], program.halo, strict=True)))
    for group in groups_of(program):
        launch = arguments.launch_of(program, group, given)
        assert np.prod(launch.grid) >= 256
        assert np.prod(launch.block) >= 128
        assert launch.shared_bytes <= MAX_SHARED_BYTES


def counted(emulated_gpu, program, blocks):
    """The result, and the counts for each voxel of a block's result."""
    emulated_gpu.kernels.counts.clear()
    result = run(cuda_device(0), program, blocks)
    voxels = len(blocks) * np.prod(program.result_shape(blocks.shape[1:]))
    return result, {name: n / voxels for name, n in emulated_gpu.kernels.counts["run"].items()}


@pytest.mark.parametrize(("side", "max_loads"), [(112, 1), (111, 4.5)])
def test_a_gaussian_s_loads_are_few_and_wide_if_rows_are_aligned(emulated_gpu, side, max_loads):
    blocks = noise((1, 48, side, side))
    _, each = counted(emulated_gpu, program_of([ops.Gaussian(2)], blocks[0]), blocks)
    assert each["loads"] < max_loads
    assert each["stores"] < 2.4
    # Of 51 taps.
    assert each["shared_loads"] < 25


def test_a_minimum_of_25_reads_its_tile_four_times_a_voxel(emulated_gpu):
    blocks = noise((1, 88, 64))
    _, each = counted(emulated_gpu, program_of([ops.Erode((25, 1))], blocks[0]), blocks)
    assert each["shared_loads"] == 4


def test_a_pointwise_pass_moves_16_bytes_at_a_time(emulated_gpu):
    blocks = noise((3, 32, 37))
    _, each = counted(emulated_gpu, program_of([ops.Threshold(60)], blocks[0]), blocks)
    assert (each["loads"], each["stores"], each["loaded_bytes"]) == (1 / 16, 1 / 16, 1)


def test_a_reduction_ends_with_an_atomic_for_each_bin_and_thread_block(emulated_gpu):
    blocks, source = hostile((2, 256, 256), "int8"), Image(np.dtype("int8"))
    thread_blocks = blocks.size / 16 / 256

    def reduced(reduction):
        program = Program(source, reduction.image(source), (1, 1))
        bins, each = counted(emulated_gpu, program, blocks)
        assert 0 < each["atomics"] * blocks.size <= program.bins * thread_blocks
        return bins.tolist()

    assert reduced(reductions.Sum()) == [[block.sum(), 0] for block in blocks]
    assert reduced(reductions.Extremes()) == [[127, 127]] * 2
    counts = [np.histogram(block, 256, (-128, 128))[0].tolist() for block in blocks]
    assert reduced(reductions.Digits(0, 0)) == counts


def test_a_reduction_joins_a_filter_in_its_tiles(gpu, make_engine):
    data = hostile((5, 21, 43), "int32")
    p = cp.Pipeline(data, [ops.Dilate(3)], (5, 11, 22), engine=make_engine("cuda"))
    assert p.reduce() == ndimage.grey_dilation(data, 3).sum(dtype=np.int64)


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_each_kind_of_kernel_keeps_to_its_registers(architecture):
    chain = [ops.Median(3), ops.Median(5), ops.Erode(9), ops.Gaussian(2), ops.Threshold(9)]
    variants = [g.variant for g in groups_of(program_of(chain, noise((9, 9, 9), np.uint16)))]
    source = Image(np.dtype("uint16"))
    variants.append(Variant.direct(reductions.Sum().image(source).template))
    for variant in variants:
        status, log, _ = nvrtc.compiled(cuda_source(variant), architecture)
        assert status == 0, log
        assert "0 bytes stack frame, 0 bytes spill stores" in log
        assert int(re.search(r"Used (\d+) registers", log)[1]) <= 128


@needs_nvrtc
def test_the_compiler_keeps_wide_accesses_and_contracts_nothing():
    (group,) = groups_of(program_of([ops.Scale(2, 1)], noise(9, np.float32)))
    source = cuda_source(group.variant)
    ptx = nvrtc.compiled(source)[2]
    assert re.search(r"ld\.global\.nc\.v4\.\w32", ptx)
    assert re.search(r"st\.global\.v4\.\w32", ptx)
    assert "fma." not in ptx
    assert "fma." in nvrtc.compiled(source, options=())[2]


@pytest.mark.skipif(not IS_LONG, reason="needs CHUNKPLAN_LONG_TESTS=1")
@pytest.mark.parametrize("seed", range(60))
def test_any_filter_of_any_shape_has_the_bits_of_one_voxel_a_thread(gpu, seed):
    rng = np.random.default_rng(seed)
    axes = str(rng.choice(["x", "yx", "zyx", "zyx", "czyx", "yxc", "zyxc", "tzcyx"]))
    sides = [1, 2, 7, 8, 16, 31, 33, 48, 70]
    shape = [int(rng.choice(sides if letter in "yx" else sides[:5])) for letter in axes]
    sizes = rng.choice([1, 2, 3, 8, 9, 17, 35], sum(letter in "zyx" for letter in axes)).tolist()
    sizes[-1] += max(sizes) == 1
    make = rng.choice([ops.Gaussian, ops.DifferenceOfGaussians, ops.Mean, ops.Erode, ops.TopHat])
    is_box = make in (ops.Mean, ops.Erode, ops.TopHat)
    op = make(tuple(size if is_box else size // 2 / 4 + 0.2 * (size > 1) for size in sizes))
    check_bits(gpu, op, rng.choice(["u1", "f4"]), shape, axes, batch=rng.integers(1, 3))
