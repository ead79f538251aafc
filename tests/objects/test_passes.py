"""The pass over the volume: its plan, stopping it, sharing it and keeping it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.objects import blobs
from tests.support.probes import TIMEOUT

MASK = blobs((32, 40), np.random.default_rng(0), 0.3, 1)
LABELS = ndimage.label(MASK)[0]
CORNER = np.s_[:8, :8]


def labelled(engine, *more, source=MASK):
    source = cp.open(source, kind="mask", chunks=8) if isinstance(source, np.ndarray) else source
    return cp.Pipeline(source, [ops.Label(), *more], 8, engine=engine)


def to_compute(plan):
    return {stage.name: len(stage.compute) for stage in plan.stages}


def test_the_plan_shows_the_pass_until_it_has_been_made(engine):
    labels = labelled(engine)
    assert to_compute(labels.plan(0, CORNER)) == {"source": 20, "pass:label": 20, "label": 1}
    np.testing.assert_array_equal(labels.read(0, CORNER), LABELS[CORNER])
    assert to_compute(labels.plan()) == {"source": 0, "label": 19}
    assert labels.stats()["pass:label"].blocks == 20


def test_planning_a_pass_over_a_petavoxel_reads_nothing_and_running_it_is_refused(engine):
    source = cp.open(np.broadcast_to(np.uint8(1), (10**5,) * 3), kind="mask", chunks=64)
    chain = [ops.FillHoles(), ops.SplitTouching(5), ops.SizeFilter(9), ops.ExpandLabels(2)]
    cells = cp.Pipeline(source, chain, engine=engine)
    assert cells.info().dtype == np.uint64
    passes = {k: n for k, n in to_compute(cells.plan(0, CORNER)).items() if k.startswith("pass:")}
    names = ["pass:fill_holes", "pass:watershed", "pass:split_touching"]
    assert passes == dict.fromkeys(names, 1563 * 391**2)
    with pytest.raises(cp.ChunkplanError, match="more than 16,777,216 chunks"):
        cells.read(0, np.s_[:1, :8, :8])
    assert not cells.stats()["source"].blocks


def test_one_pass_serves_every_size_and_every_later_pipeline(engine):
    source = cp.open(MASK, kind="mask")
    sizes = np.bincount(LABELS.ravel())[LABELS]
    for least in (2, 9, 30):
        kept = labelled(engine, ops.SizeFilter(least), source=source)
        np.testing.assert_array_equal(kept.read(), LABELS * (sizes >= least))
        assert {k: s.blocks for k, s in kept.stats().items() if "pass" in k} == {"pass:label": 20}


def test_readers_on_many_threads_share_one_pass(engine):
    labels = labelled(engine)
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: labels.read(0, row), range(32)))
    np.testing.assert_array_equal(np.concatenate(rows), LABELS)
    assert labels.stats()["pass:label"].blocks == 20


def test_a_cancelled_request_stops_its_pass_and_the_next_finishes_it(engine, gate):
    held_up = cp.Pipeline(cp.open(MASK, kind="mask"), [ops.wrap(gate_of(gate), 0)], engine=engine)
    labels = cp.Pipeline(held_up, [ops.Threshold(1), ops.Label()], 8)
    request = labels.request()
    with pytest.raises(TimeoutError):
        request.result(0.01)
    assert not request.done()
    assert request.cancel()
    with pytest.raises(cp.Cancelled):
        request.result(TIMEOUT)
    gate.open()
    np.testing.assert_array_equal(labels.read(), LABELS)


def gate_of(gate):
    def wait(block):
        gate.enter(block)
        return block

    return wait


class Flaky:
    """An array of which one chunk cannot be read until it is mended."""

    shape = MASK.shape
    dtype = MASK.dtype
    is_mended = False

    def __getitem__(self, key):
        if not self.is_mended and key[0].stop > 24 and key[1].stop > 32:
            raise OSError("the disk is away")
        return MASK[key]


def test_a_failed_pass_keeps_its_good_parts(engine):
    array = Flaky()
    labels = labelled(engine, source=cp.open(array, kind="mask", chunks=8))
    with pytest.raises(cp.ChunkplanError, match="the disk is away"):
        labels.read(0, CORNER)
    assert to_compute(labels.plan(0, CORNER))["pass:label"] == 1
    array.is_mended = True
    np.testing.assert_array_equal(labels.read(), LABELS)


def test_an_edit_far_from_the_box_renumbers_it(engine):
    mask = np.zeros((32, 40), np.uint8)
    mask[-1, -1] = 1
    labels = labelled(engine, source=mask)
    assert labels.read(0, np.s_[-1:, -1:]) == 1
    mask[0, 0] = 1
    assert labels.read(0, np.s_[-1:, -1:]) == 2
    mask[9, 9] = 1
    assert len(cp.measure(labels)) == 3


def test_an_input_that_differs_from_its_pass_fails_rather_than_mislabels(engine):
    noise = ops.wrap(
        lambda block: np.random.default_rng().random(block.shape) * 2, 0, dtype="float32"
    )
    labels = cp.Pipeline(MASK, [noise, ops.Threshold(1), ops.Label()], 8, engine=engine)
    labels.read(0, CORNER)
    engine.backend.clear()
    with pytest.raises(cp.ChunkplanError, match="other voxels now than in the pass"):
        labels.read()


def test_an_op_may_read_labels_for_itself_on_one_worker(make_engine):
    engine = make_engine(workers=1)

    class Looks(cp.Op):
        labels: cp.Pipeline

        def apply_at(self, block, box):
            return self.labels.read(0, box).astype(np.uint8)

    looked = cp.Pipeline(MASK, [Looks(labelled(engine))], 16, engine=engine)
    np.testing.assert_array_equal(looked.read(), LABELS)


def test_a_volume_many_times_the_budget_streams(make_engine):
    engine = make_engine(memory=60_000)
    mask = blobs((300, 400), np.random.default_rng(1), 0.5, 2)
    source = cp.open(mask, kind="mask", chunks=32)
    cells = cp.Pipeline(source, [ops.FillHoles(), ops.Label()], 32, engine=engine)
    np.testing.assert_array_equal(cells.read(), ndimage.label(ndimage.binary_fill_holes(mask))[0])
    assert engine.stats().peak_bytes <= 60_000


def test_a_coarse_level_is_sampled_from_the_final_ids(engine):
    mask = blobs((1100, 40), np.random.default_rng(2), 0.3, 2)
    labels = cp.Pipeline(cp.open(mask, kind="mask"), [ops.Label()], engine=engine)
    expected = cp.Pipeline(cp.open(ndimage.label(mask)[0], kind="label"), engine=engine).read(1)
    np.testing.assert_array_equal(labels.read(1), expected)


def test_a_large_read_of_labels_holds_their_mask_instead(engine, monkeypatch):
    monkeypatch.setattr("chunkplan._pipeline.backend._MAX_CHEAP_HELD_BYTES", LABELS.size)
    labels = labelled(engine)
    np.testing.assert_array_equal(labels.read(), LABELS)
    assert to_compute(labels.plan()) == {"source": 0, "label": 20}
