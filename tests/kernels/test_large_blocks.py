"""One block of many tiles on the CPU: its bits, borders, views and memory."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices import CPU, Borders
from chunkplan._grid import Box
from chunkplan._kernels.cpu import tiling
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image, Program
from chunkplan._kernels.reductions import Histogram, Sum
from tests.support.allocations import traced
from tests.support.kernels import program_of
from tests.support.reference import assert_close, gaussian, noise


@pytest.fixture
def small_tiles(monkeypatch):
    for name, value in [("_TILE_VOXELS", 1), ("_MIN_ROWS", 4), ("_SIDE_PER_MARGIN", 1)]:
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(tiling, "_MIN_COLUMNS", 64)


@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "constant")])
@pytest.mark.parametrize(
    ("axes", "longest"),
    [("x", (900,)), ("yx", (60, 270)), ("zyx", (20, 30, 200)), ("zyxc", (9, 20, 150, 3))],
)
def test_any_box_of_a_chain_of_filters_equals_scipy(small_tiles, axes, longest, padding, mode):
    random = np.random.default_rng(0)
    for _ in range(12):
        data = noise(tuple(random.integers(2, np.add(longest, 1))), np.uint16)
        sizes = [1 if axis == "c" else 5 for axis in axes]
        expected = ndimage.maximum_filter(data, sizes, mode=mode)
        expected = ndimage.minimum_filter(expected, [min(size, 3) for size in sizes], mode=mode)
        expected = gaussian(expected, [0.6 * (size > 1) for size in sizes], mode=mode)
        chain = [ops.Dilate(5), ops.Erode(3), ops.Gaussian(0.6)]
        program = program_of(chain, data, axes, padding=padding)
        # Boxes pass the volume's borders where a later step has a halo.
        before, after = random.choice([0, 0, 1, 7, 10, 13], (2, data.ndim)) * (np.array(sizes) > 1)
        ends = np.transpose([before + program.halo, after + program.halo])
        block = np.pad(data, ends, "edge" if padding == "edge" else "constant")
        box = Box((-before).tolist(), (data.shape + after).tolist())
        result = CPU.run(program, block[None], Borders([box], data.shape, padding))[0]
        assert_close(result[tuple(map(slice, before, before + data.shape))], expected)


def test_each_block_of_a_batch_has_its_own_borders(small_tiles):
    data = noise((40, 140))
    program = program_of([ops.Dilate(5), ops.Erode(5)], data)
    padded = np.pad(data, 4, "edge")
    blocks = np.stack([padded[:28], padded[10:38], padded[20:]])
    boxes = [Box((y, 0), (y + 20, 140)) for y in (0, 10, 20)]
    expected = ndimage.grey_closing(data, 5, mode="nearest")
    result = CPU.run(program, blocks, Borders(boxes, data.shape, "edge"))
    np.testing.assert_array_equal(result, [expected[y : y + 20] for y in (0, 10, 20)])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("radius", [3, 4, 6, 8])
def test_a_large_block_has_the_bits_of_its_planes_rows_and_columns_alone(dtype, radius):
    data = noise((2 * radius + 7, 45, 1100), dtype)
    side = 2 * radius + 1
    program = program_of([ops.Gaussian(radius / 4)], data)
    whole = CPU.run(program, data[None])[0]
    assert_close(whole, gaussian(data, radius / 4)[(slice(radius, -radius),) * 3])
    for axis in range(3):
        for start in (0, 5, whole.shape[axis] - 1):
            part = CPU.run(program, data.take(range(start, start + side), axis)[None])[0]
            np.testing.assert_array_equal(part, whole.take([start], axis))


@pytest.mark.parametrize("size", [4, 5, 7, 9])
def test_a_window_slides_through_a_large_block(size):
    data = noise((15, 22, 150))
    result = CPU.run(program_of([ops.Erode(size)], data), data[None])[0]
    inside = (slice(size // 2, -(size // 2)),) * 3
    np.testing.assert_array_equal(result, ndimage.minimum_filter(data, size)[inside])


VIEWS = [np.s_[1:, 2:-1, 3:-9], np.s_[::-1, ::2], np.s_[..., ::2], np.s_[..., :9], np.s_[..., 4:5]]


@pytest.mark.parametrize("view", VIEWS)
def test_views_go_in_and_come_out(view):
    data = noise((9, 30, 200))
    data.flags.writeable = False
    block = data[view]
    program = program_of([ops.Dilate((3, 3, 1))], block)
    expected = ndimage.maximum_filter(block, (3, 3, 1))[1:-1, 1:-1]
    room = np.full(np.add(expected.shape, 2), 7, data.dtype)
    out = room[None, 1:-1, 1:-1, 1:-1]
    assert CPU.run(program, block[None], out=out) is out
    np.testing.assert_array_equal(room, np.pad(expected, 1, constant_values=7))


@cp.kernel
def row_and_below(x):
    total = x[1, 0]
    for i in range(-1, 2):
        total += x[i]
    return total


def test_a_sliding_window_leaves_other_neighbours_where_they_are():
    # In a view of some of many channels, the kernel's rows lie along x, and so a window slides.
    block = noise((12, 14, 140)).astype(np.float32)[..., :70]
    result = CPU.run(program_of([row_and_below()], block, "yxc"), block[None])[0]
    row = block[1:-1, :-2] + block[1:-1, 1:-1] + block[1:-1, 2:]
    np.testing.assert_array_equal(result, row + block[2:, 1:-1])


def test_an_out_that_does_not_fit_is_refused():
    data = noise((1, 80))
    program = program_of([ops.Invert()], data[0])
    misfits = [data[:, 1:].copy(), data.astype(np.int8), np.empty((1, 160), data.dtype)[:, ::2]]
    for out in [*misfits, np.broadcast_to(data, data.shape)]:
        with pytest.raises(ValueError, match="out "):
            CPU.run(program, data, out=out)


def peak_and_work_bytes(chain, shape):
    block = np.zeros(np.add(shape, 3), np.uint8)[tuple(map(slice, shape))][None]
    program = program_of(chain, block[0])
    out = CPU.run(program, block)
    _, peak = traced(lambda: CPU.run(program, block, out=out))
    return peak, CPU.work_bytes(program, out.shape[1:])


@pytest.mark.parametrize(
    ("chain", "shape", "max_share"),
    [
        ([ops.Gaussian(2), ops.Threshold(9)], (40, 300, 1000), 0.1),
        ([ops.Gaussian(2), ops.Threshold(9)], (2000, 2000), 0.1),
        ([ops.Invert()], (40, 300, 300), 0.001),
        ([ops.TopHat(5)], (40, 300, 1000), 0.3),
        ([ops.Gaussian(1)], (60, 600, 20), 1.6),
    ],
)
def test_work_bytes_bounds_what_a_run_takes_and_a_view_is_not_copied(
    alone, chain, shape, max_share
):
    peak, bound = alone(peak_and_work_bytes, chain, shape)
    python_objects = 8192
    assert peak - python_objects <= bound <= max_share * np.prod(shape)


def test_reductions_count_each_voxel_of_each_tile_once(small_tiles):
    data = noise((2, 11, 31, 205))
    expected = [ndimage.maximum_filter(each, 3)[1:-1, 1:-1, 1:-1] for each in data]
    source = Image(data.dtype)
    dilated = ops.Dilate(3).op_applied(source, ops.Dilate(3)._site_for(data.dtype, 3))[0]
    sums = CPU.run(Program(source, Sum().image(dilated), (1, 1, 1)), data)
    assert sums[:, 0].tolist() == [each.sum() for each in expected]
    edges = np.linspace(0, 256, 9)
    counts = CPU.run(Program(source, Histogram(edges).image(dilated), (1, 1, 1)), data)
    np.testing.assert_array_equal(counts, [np.histogram(each, edges)[0] for each in expected])


def pooling(dtype, factors, by_mode):
    source = Image(np.dtype(dtype))
    return Program(source, pooled_alike(source, factors, by_mode=by_mode), factors)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 2, 2), (2, 2, 1)])
def test_halving_gives_the_least_commonest_value_or_the_rounded_mean(dtype, factors):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, limits.max // 2, limits.max], dtype)
    data = np.random.default_rng(0).choice(values, (6, 20, 302))[..., 2:]
    sides = [n for side, f in zip(data.shape, factors, strict=True) for n in (side // f, f)]
    boxes = data.reshape(sides)
    counts = [(boxes == value).sum((1, 3, 5)) for value in values]
    modes, means = (CPU.run(pooling(dtype, factors, m), data[None])[0] for m in (True, False))
    np.testing.assert_array_equal(modes, values[np.argmax(counts, 0)])
    np.testing.assert_array_equal(means, np.rint(boxes.mean((1, 3, 5))))


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
def test_nothing_is_read_before_a_block_or_after_it():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 66 * page), np.uint8)
    for guard in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
    usable = memory[page:-page]
    usable[:] = 9
    for width in (6, 20, 40, 66, 68, 130, 262):
        shape = (10, 12, width)
        size = np.prod(shape)
        for block in (usable[:size].reshape(shape), usable[-size:].reshape(shape)):
            programs = [program_of([op], block) for op in (ops.Gaussian(0.5), ops.Erode(3))]
            for program in [*programs, pooling("uint8", (2, 2, 2), True)]:
                assert (CPU.run(program, block[None]) == 9).all()
