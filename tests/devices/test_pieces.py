"""Batches that are made from pieces of any shape, and the copies that this takes."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chunkplan._devices import (
    Borders,
    DeviceChoice,
    Gathering,
    Piece,
    Placements,
    Report,
    cuda_device,
    cuda_session,
    on_host,
)
from chunkplan._devices.buffers import is_pinned
from chunkplan._grid import Box
from chunkplan._grid.box import grow, intersect, whole
from chunkplan._kernels.filters import pooled_alike
from chunkplan._kernels.program import Image, Program
from tests.support.reference import noise

MiB = 2**20


def call(choice, work):
    placement = Placements(choice).of("key", "stage", can_use_gpu=True)
    return placement.run(work, Report(), None, is_alone=False)


def cut_up(data, cuts, empty=np.empty):
    """Pieces that meet at these positions on each axis."""
    edges = [sorted({0, *at, side}) for at, side in zip(cuts, data.shape, strict=True)]
    pieces = []
    for spans in itertools.product(*map(itertools.pairwise, edges)):
        box = Box(*zip(*spans, strict=True))
        pieces.append(Piece(box, empty(box.shape, data.dtype)))
        pieces[-1].chunk[...] = data[box.slices]
    return pieces


def gathering(data, pieces, boxes, padding="edge"):
    def under(box):
        return [piece for piece in pieces if intersect(piece.box, box).size]

    return Gathering(boxes, data.shape, under, padding, (len(boxes), *boxes[0].shape), data.dtype)


def padded(data, box, padding="edge"):
    around = np.pad(data, 40, "edge" if padding == "edge" else "constant")
    return around[tuple(slice(side.start + 40, side.stop + 40) for side in box.slices)]


def halving(dtype):
    source = Image(np.dtype(dtype))
    return Program(source, pooled_alike(source, (2, 2, 2), by_mode=False), (2, 2, 2))


def halved(data):
    even = np.pad(data, [(0, side % 2) for side in data.shape], "edge")
    return even.reshape([n for side in even.shape for n in (side // 2, 2)]).mean(axis=(1, 3, 5))


@st.composite
def batches(draw):
    # Multiples of a power of two along x, so that moves of every width come up.
    scales = [1] * draw(st.integers(0, 2)) + [draw(st.sampled_from([1, 2, 4]))]

    def places(low, high):
        return [scale * draw(st.integers(low, high)) for scale in scales]

    shape = places(4, 8)
    cuts = list(zip(places(0, 4), places(0, 4), strict=True))
    sides = places(3, 9)
    starts = [places(-2, 3) for _ in range(draw(st.integers(1, 3)))]
    return shape, cuts, [Box(start, np.add(start, sides).tolist()) for start in starts]


@pytest.mark.parametrize("how", ["whole", "in part", "64-bit"])
@settings(max_examples=30)
@given(batches(), st.sampled_from(["u1", "i2", "f4", "u8", "c16"]), st.booleans())
def test_blocks_are_what_numpy_pads_on_either_device(cupy, how, batch, dtype, pads_zeros):
    shape, cuts, boxes = batch
    data = noise(shape, dtype)
    padding = "zero" if pads_zeros else "edge"
    blocks = gathering(data, cut_up(data, cuts), boxes, padding)
    choice = DeviceChoice("cuda", 0 if how == "in part" else MiB)
    with pytest.MonkeyPatch.context() as patch:
        if how == "64-bit":
            patch.setattr(cuda_device, "_MAX_NARROW_BYTES", 0)
        gathered = call(choice, lambda gpu: gpu.to_host(gpu.take(blocks)))
    expected = [padded(data, box, padding) for box in boxes]
    np.testing.assert_array_equal(gathered, expected)
    np.testing.assert_array_equal(blocks.on_host(), expected)


@pytest.mark.parametrize(("halo", "width"), [(8, 16), (4, 8), (3, 2)])
def test_moves_are_as_wide_as_alignment_allows(halo, width):
    data = noise((32, 96), "u2")
    pieces = cut_up(data, [(), (32, 64)])
    table = cuda_device.GatherTable(gathering(data, pieces, [grow(pieces[1].box, (0, halo))]))
    words, _ = table.launch([cuda_device.Place(4096, box.start, box.shape) for box, _ in pieces])
    moves = words[7]
    assert moves * width == 32 * (32 + 2 * halo) * 2


def test_on_the_cpu_kernels_read_a_piece_in_place_but_an_op_gets_its_own():
    data = noise((9, 20, 30))
    pieces = cut_up(data, [(), (), ()])
    blocks = gathering(data, pieces, [Box((1, 2, 3), (8, 9, 20))])
    read, taken = call(DeviceChoice("cpu", MiB), lambda cpu: (cpu.read(blocks), cpu.take(blocks)))
    np.testing.assert_array_equal([read[0], taken[0]], [data[1:8, 2:9, 3:20]] * 2)
    assert (np.shares_memory(read, pieces[0].chunk), read.flags.writeable) == (True, False)
    assert (np.shares_memory(taken, pieces[0].chunk), taken.flags.writeable) == (False, True)


def test_a_pinned_piece_that_is_the_block_is_neither_staged_nor_gathered(emulated_gpu):
    choice = DeviceChoice("cuda", 64 * MiB)
    data = noise((64, 128, 64), "f4")
    (piece,) = cut_up(data, [(), (), ()], choice.empty)
    half = whole((32, 64, 32))

    def work(gpu):
        blocks = gathering(data, [piece], [piece.box])
        result = gpu.run(halving("f4"), blocks, Borders([half], half.shape, "edge"))
        return gpu.split(result, [half.shape], is_ours=True, to_host=True, stays=False)[0]

    emulated_gpu.gpu.reset()
    result = call(choice, work)
    np.testing.assert_allclose(result, halved(data), rtol=1e-6)
    assert "gather" not in [what for _, _, what in emulated_gpu.gpu.log]
    copies = emulated_gpu.gpu.host_ends
    assert (copies[0], copies[-1]) == (
        ("upload", piece.chunk.ctypes.data, data.nbytes),
        ("download", result.ctypes.data, result.nbytes),
    )


@pytest.mark.parametrize("pins", [True, False])
def test_only_the_halo_of_a_large_neighbour_crosses_the_bus(cupy, monkeypatch, pins):
    monkeypatch.setattr(cuda_session, "_LARGE_PIECE_BYTES", MiB // 4)
    choice = DeviceChoice("cuda", 64 * MiB)
    data = noise((64, 64, 128))
    own, neighbour = cut_up(data, [(), (), (64,)], choice.empty if pins else np.empty)
    box = grow(own.box, (2, 2, 2))
    blocks = gathering(data, [own, neighbour], [box])
    gathered = call(choice, lambda gpu: gpu.to_host(gpu.take(blocks)))
    np.testing.assert_array_equal(gathered[0], padded(data, box))
    assert is_pinned(neighbour.chunk) == pins
    assert (choice.gpu.bus.uploaded_bytes, choice.gpu.cache.held_bytes) == (64 * 64 * 66, 64**3)


def test_sizeable_blocks_each_land_in_a_pinned_buffer_of_their_own(cupy):
    choice = DeviceChoice("cuda", 64 * MiB)
    data = noise((3, 300, 300), "f4")
    shapes = [(300, 300), (300, 250)]
    first, second = call(
        choice,
        lambda gpu: gpu.split(gpu.take(data), shapes, is_ours=True, to_host=True, stays=False),
    )
    np.testing.assert_array_equal(first, data[0])
    np.testing.assert_array_equal(second, data[1, :, :250])
    assert (is_pinned(first), is_pinned(second)) == (True, True)
    assert choice.gpu.bus.downloaded_bytes == first.nbytes + second.nbytes


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("shape", [(8, 12, 16), (7, 12, 15)])
def test_a_result_that_stayed_on_the_device_is_pooled_with_no_upload(cupy, shape, to_host):
    choice = DeviceChoice("cuda", 64 * MiB)
    data = noise(shape, "f4")
    (shard,) = call(
        choice,
        lambda gpu: gpu.split(
            gpu.take(data[None]), [shape], is_ours=True, to_host=to_host, stays=True
        ),
    )
    half = whole((4, 6, 8))

    def pool(gpu):
        blocks = gathering(data, [Piece(whole(shape), shard)], [whole((8, 12, 16))])
        result = gpu.run(halving("f4"), blocks, Borders([half], half.shape, "edge"))
        return gpu.split(result, [half.shape], is_ours=True, to_host=True, stays=False)[0]

    np.testing.assert_allclose(call(choice, pool), halved(data), rtol=1e-6)
    assert choice.gpu.bus.uploaded_bytes == data.nbytes
    np.testing.assert_array_equal(on_host(shard), data)


def test_a_slab_is_dropped_once_all_its_chunks_have_died(cupy):
    choice = DeviceChoice("cuda", 64 * MiB)
    data = noise((16, 32))
    pieces = cut_up(data, [(), (16,)])
    call(choice, lambda gpu: gpu.take(gathering(data, pieces, [whole(data.shape)])).shape)
    held = []
    while pieces:
        pieces.pop()
        choice.trim()
        held.append(choice.gpu.cache.held_bytes)
    assert held == [data.nbytes, 0]
