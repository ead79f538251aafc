"""The check that every export makes of the ops that we cannot vouch for."""

import logging
import re

import numpy as np
import pytest
import zarr
from scipy import ndimage, signal

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import Apply, Gate, maximum, probe, virtual

BLOBS = ndimage.gaussian_filter(np.random.default_rng(0).random((24, 48, 48), np.float32), 1.5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def labelled(block):
    return ndimage.label(block > 0.52)[0]


def normalised(block):
    return block / block.max()


def exported(p, out, **options):
    return zarr.open_array(cp.export(p, out, levels=1, **options) / "0")[...]


@pytest.mark.parametrize(
    "op",
    [
        ops.wrap(labelled, 0, dtype="int32", kind="label"),
        ops.wrap(labelled, 4, dtype="int32"),
        ops.wrap(normalised, 0),
        ops.wrap(ndimage.gaussian_filter, 2, sigma=2),
        maximum(2, halo=1, block=16, batch=4),
    ],
    ids=lambda op: op.name,
)
def test_an_op_with_seams_fails_before_anything_is_written(engine, out, op):
    p = cp.Pipeline(BLOBS, [ops.wrap(np.abs, 0), op, ops.Scale(2)], 16, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=rf"^{op.name} leaves seams.*halo.*verify_chunks=0"):
        cp.export(p, out)
    assert not out.exists()
    assert not list(out.parent.glob("*/image-*"))
    np.testing.assert_array_equal(exported(p, out, verify_chunks=0), p.read())


@pytest.mark.parametrize("box", [None, np.s_[:, 64:]])
def test_a_few_spots_in_an_empty_volume_are_enough(engine, out, box):
    spots = np.zeros((64, 192), np.uint8)
    spots[[5, 50], [100, 181]] = 200
    p = cp.Pipeline(spots, [maximum(2, halo=1)], 32, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="max leaves seams"):
        cp.export(p, out, box=box)


def test_an_op_that_sees_the_whole_volume_has_no_seams(engine, out):
    p = cp.Pipeline(BLOBS, [ops.wrap(labelled, 0, dtype="int32")], BLOBS.shape, engine=engine)
    np.testing.assert_array_equal(exported(p, out), labelled(BLOBS))


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_rounding_is_allowed_and_so_is_a_threshold_of_it(engine, out, dtype):
    def by_fft(block):
        return signal.fftconvolve(block, np.ones((3, 3, 3), np.float32), "same").astype(dtype)

    data = np.rint(BLOBS * 1000)
    chain = [ops.wrap(by_fft, 1, dtype=dtype), ops.Threshold(13500)]
    assert not cp.verify(cp.Pipeline(data, chain[:1], 16, engine=engine)).ok
    assert exported(cp.Pipeline(data, chain, 16, engine=engine), out).any()


def test_an_op_with_overlap_is_measured_and_not_refused(engine, out, caplog):
    def smoothing(halo):
        members = {"halo": halo, "overlap": 2, "__module__": __name__}
        op = type("Blur", (Apply,), members)(lambda block: ndimage.uniform_filter(block, 7))
        return cp.Pipeline(BLOBS, [op], 16, engine=engine)

    with caplog.at_level(logging.WARNING, "chunkplan"):
        exported(smoothing(3), out)
        assert not caplog.text
        result = exported(smoothing(0), out, overwrite=True)
    said = float(re.search(r"apply blends its blocks.* up to (\S+),", caplog.text)[1])
    true = np.abs(result - ndimage.uniform_filter(BLOBS, 7, mode="nearest")).max()
    assert true / 10 < said <= true * 1.01


def test_an_op_that_takes_only_its_usual_shape_is_exported_with_a_note(engine, out, caplog):
    p = cp.Pipeline(BLOBS[0], [Apply(lambda block: block.reshape(1, 48))], (1, 48), engine=engine)
    np.testing.assert_array_equal(exported(p, out), BLOBS[0])
    assert "apply could not be checked for seams" in caplog.text


def test_its_cost_does_not_grow_with_the_volume(engine, out):
    gate = Gate()
    array = virtual((10**6, 10**6), (32, 32))
    array.array = np.broadcast_to(np.arange(10**6, dtype=np.uint8), array.shape)
    p = cp.Pipeline(array, [probe(gate), ops.wrap(normalised, 0, dtype="f4")], 32, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="normalised leaves seams"):
        cp.export(p, out, box=np.s_[:50_000, :50_000])
    assert len(gate.starts) < 40
    assert len(array.gate.calls) < 40
