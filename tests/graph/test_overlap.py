import itertools
from dataclasses import replace

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import (
    Gate,
    assert_reads_as_planned,
    maximum,
    maximum_reference,
    probe,
    virtual,
)
from tests.support.reference import assert_close, gaussian, noise


class Centred(cp.Op):
    """Its result depends on the whole block, so blocks disagree where they meet."""

    name = "centred"
    overlap = 2

    def apply(self, block):
        return block - block.mean()

    def output_info(self, info):
        return replace(info, dtype=np.float64)


def centred(**settings):
    return type("Centred", (Centred,), settings | {"__module__": __name__})()


def blended(data, chunks, overlap):
    padded = np.pad(
        np.float64(data), [(o, o + c) for o, c in zip(overlap, chunks, strict=True)], "edge"
    )
    total, weights = np.zeros((2, *padded.shape))
    ramps = [
        np.minimum((np.arange(c + 2 * o) + 0.5) / max(2 * o, 0.5), 1)
        for c, o in zip(chunks, overlap, strict=True)
    ]
    weight = np.prod(np.meshgrid(*(np.minimum(r, r[::-1]) for r in ramps), indexing="ij"), axis=0)
    for corner in itertools.product(
        *(range(0, n, c) for n, c in zip(data.shape, chunks, strict=True))
    ):
        place = tuple(slice(at, at + side) for at, side in zip(corner, weight.shape, strict=True))
        total[place] += weight * (padded[place] - padded[place].mean())
        weights[place] += weight
    inside = tuple(slice(o, o + n) for o, n in zip(overlap, data.shape, strict=True))
    return total[inside] / weights[inside]


@pytest.mark.parametrize(
    ("shape", "chunks", "overlap"),
    [((30, 41), (8, 10), (2, 3)), ((9, 13, 14), (4, 5, 6), (0, 1, 2)), ((23,), (3,), (7,))],
)
def test_a_chunk_is_the_weighted_mean_of_the_blocks_that_reach_it(engine, shape, chunks, overlap):
    p = cp.Pipeline(noise(shape), [centred(overlap=overlap, batch=4)], chunks, engine=engine)
    np.testing.assert_allclose(p.read(), blended(noise(shape), chunks, overlap), atol=1e-12)


def test_one_block_fades_linearly_into_the_next(engine):
    class Numbered(Centred):
        def apply_at(self, block, box):
            return np.full(block.shape, box.start[0] + 2.0)

    result = cp.Pipeline(np.zeros(16), [Numbered()], 8, engine=engine).read()
    assert result.tolist() == [0] * 6 + [1, 3, 5, 7] + [8] * 6


def test_no_bit_depends_on_order_request_batch_or_memory(make_engine):
    source = cp.open(noise((20, 40, 40)), chunks=8)
    expected = cp.Pipeline(source, [Centred()], engine=make_engine()).read()
    p = cp.Pipeline(source, [centred(batch=3)], engine=make_engine(memory=200_000, workers=2))
    for z in np.random.default_rng(0).permutation(20)[:4]:
        np.testing.assert_array_equal(p.read(0, np.s_[z, 9:30]), expected[z : z + 1, 9:30])
    np.testing.assert_array_equal(p.read(), expected)


def test_another_grid_is_another_result(engine):
    data = noise((24, 24))
    fine, coarse = (cp.Pipeline(data, [Centred()], side, engine=engine) for side in (6, 8))
    expected = blended(data, (6, 6), (2, 2)) - blended(data, (8, 8), (2, 2))
    np.testing.assert_allclose(
        cp.Pipeline(fine, [ops.Subtract(coarse)]).read(), expected, atol=1e-12
    )


def test_the_blocks_are_a_stage_of_their_own(engine):
    gate = Gate()
    chain = [ops.Scale(2), probe(gate, overlap=2, halo=1), ops.Scale(3)]
    p = cp.Pipeline(noise((40, 40)), chain, 8, engine=engine)
    plan = p.plan(0, box := np.s_[16:24, 16:24])
    assert [s.name for s in plan.stages] == [
        "source",
        "scale",
        "blocks:probe",
        "probe",
        "scale (2)",
    ]
    assert [len(s.compute) for s in plan.stages[1:]] == [25, 9, 1, 1]
    assert plan.stages[2].compute_bytes == 9 * 12 * 12 * 4
    assert_reads_as_planned(p, 0, box)
    assert {box.shape for call in gate.calls for box in call} == {(14, 14)}
    blocks = p.plan(0, np.s_[16:24, 24:32]).stages[-3]
    assert (len(blocks.held), len(blocks.compute)) == (6, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_blocks_that_agree_give_the_whole_array_s_result(engine, dtype):
    data = noise((20, 31), dtype)
    result = cp.Pipeline(data, [maximum(2, overlap=3)], 7, engine=engine).read()
    np.testing.assert_array_equal(result, maximum_reference(data, 2), strict=True)


def test_blocks_from_a_gpu_are_blended(make_engine, device):
    class Soft(ops.Gaussian):
        overlap = 2

    data = noise((20, 31))
    result = cp.Pipeline(data, [Soft(1), ops.Scale(2)], 8, engine=make_engine(device)).read()
    assert_close(result, 2 * gaussian(data, 1))


def test_blocks_over_stored_planes_are_small_and_huge_ones_are_refused(make_engine):
    planes, engine = cp.open(virtual((4096,) * 3, (1, 4096, 4096))), make_engine(memory="1GB")
    assert cp.Pipeline(planes, [centred(overlap=8)], engine=engine).info().chunks == (16, 256, 256)
    with pytest.raises(cp.ChunkplanError, match=r"27 chunks of blocks:centred, .* take 3\.8 GB"):
        cp.Pipeline(planes, [Centred()], 256, engine=engine).plan()


def test_a_failed_block_fails_the_chunks_that_it_reaches(engine):
    p = cp.Pipeline(noise(40), [probe(Gate(), overlap=1, bad=[(15,)])], 8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"chunk \(2,\) of blocks:probe"):
        p.read()
    assert set(p.plan().stages[-1].failed) == {(1,), (2,), (3,)}


@pytest.mark.parametrize("kind", ["label", "mask"])
def test_blending_labels_is_refused(kind):
    with pytest.raises(cp.ChunkplanError, match=f"gives a {kind}, and labels cannot be blended"):
        cp.Pipeline(cp.open(noise((9, 9)), kind=kind), [probe(Gate(), overlap=1)])
