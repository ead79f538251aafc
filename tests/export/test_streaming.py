from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan._export.cluster import group_shape
from chunkplan._export.job import Export
from chunkplan._export.options import Options
from chunkplan._export.stream import ResultReader, sweep_order
from chunkplan._grid.box import points
from chunkplan._pipeline.backend import Tier
from tests.export.stores import assert_holds, noise, pyramid_of
from tests.support.allocations import traced
from tests.support.probes import (
    Gate,
    WatchedArray,
    maximum,
    maximum_reference,
    probe,
    virtual,
    wait_until,
    watched,
)


class Copy(cp.Op):
    halo = 2

    def apply(self, block):
        return block


@pytest.mark.parametrize(
    ("chunks", "tile"), [((16, 16, 32), (16, 64, 64)), ((1, 256, 256), (4, 128, 128))]
)
@pytest.mark.usefixtures("no_stalls")
def test_a_volume_far_over_the_budget_is_read_little_more_than_once(
    make_engine, tmp_path, chunks, tile
):
    array = noise((256, 256, 256), np.uint8)
    source, engine = WatchedArray(array, chunks), make_engine(memory="4MB", workers=2)
    p = cp.Pipeline(source, [Copy()], tile, engine=engine)
    assert_holds(cp.export(p, tmp_path / "out.zarr", chunks=tile), [array])
    assert len(source.gate.calls) <= 1.3 * array.size / np.prod(chunks)
    assert engine.stats().peak_bytes <= 4e6


@pytest.mark.usefixtures("no_stalls")
def test_planes_that_barely_fit_are_read_once(make_engine, tmp_path):
    source = virtual((16, 512, 512), (1, 512, 512))
    p = cp.Pipeline(source, [Copy()], (4, 64, 64), engine=make_engine(memory="3.3MB", workers=1))
    cp.export(p, tmp_path / "out.zarr", levels=1, chunks=(4, 64, 64), verify_chunks=0)
    assert len(source.gate.calls) <= 1.3 * 16


def peak_of_an_export(folder, memory):
    source = virtual((256, 512, 512), (32, 128, 128))
    with cp.Engine("cpu", memory) as engine:
        p = cp.Pipeline(source, [Copy()], (32, 128, 128), engine=engine)
        # Imports are not to be counted.
        cp.export(p, folder / "first.zarr", box=np.s_[:1, :1, :1])
        return traced(lambda: cp.export(p, folder / "out.zarr", levels=1, verify_chunks=0))[1]


def test_shards_are_let_go_as_they_are_written(alone, tmp_path):
    assert alone(peak_of_an_export, tmp_path, "16MB") < 16e6 + 2e6


def test_chunks_that_straddle_shards_are_computed_once(engine, tmp_path):
    array, gate = noise((40, 40)), Gate()
    p = cp.Pipeline(array, [maximum(1, gate, block=(7, 7))], engine=engine)
    path = cp.export(
        p, tmp_path / "out.zarr", box=np.s_[3:, 3:], chunks=5, shards=10, verify_chunks=0
    )
    assert_holds(path, [maximum_reference(array, 1)[3:, 3:]])
    assert len(gate.starts) == 36


def test_held_chunks_are_used_and_its_own_are_not_kept(engine, tmp_path):
    gate = Gate()
    p = cp.Pipeline(noise((32, 32)), [probe(gate)], 8, engine=engine)
    p.read(0, np.s_[:16, :16])
    cp.export(p, tmp_path / "out.zarr", chunks=8, shards=16, verify_chunks=0)
    assert len(gate.starts) == 16
    assert len(p.plan().stages[-1].held) == 4


@pytest.mark.usefixtures("no_stalls")
def test_a_shard_is_one_read_and_one_call(device, make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("chunkplan._export.layout._SHARD_BYTES", 32 * 64 * 64)
    engine, data = make_engine(device, workers=2), noise((64, 256, 256), np.uint8)
    source = cp.open(data, chunks=8)
    # Its first calls are small, until their cost is known.
    cp.Pipeline(cp.open(data[::-1], chunks=8), [cp.ops.Threshold(9)], 16, engine=engine).read()
    regions = watched(source)
    p = cp.Pipeline(source, [cp.ops.Threshold(9)], 16, engine=engine)
    path = cp.export(p, tmp_path / "out.zarr", chunks=(16, 32, 32), levels=2)
    np.testing.assert_array_equal(zarr.open_array(path / "0")[:], data >= 9)
    assert len(regions) == 32
    assert p.stats()["threshold"].batch_sizes == {32: 32}
    if device == "cuda":
        # A mask's pyramid is sampled on the host, from the shard that came back.
        stats = engine.stats()
        assert stats.uploaded_bytes == 2 * data.nbytes
        assert stats.downloaded_bytes == 2 * data.size


@pytest.mark.usefixtures("no_stalls")
def test_an_image_s_pyramid_is_pooled_from_the_shard_where_it_lies(
    emulated_gpu, make_engine, tmp_path
):
    engine, data = make_engine("cuda"), noise((32, 64, 64), np.uint8)
    p = cp.Pipeline(data, [cp.ops.Invert()], engine=engine)
    assert_holds(cp.export(p, tmp_path / "out.zarr", levels=2), pyramid_of(255 - data, 2))
    stats = engine.stats()
    assert (stats.uploaded_bytes, stats.downloaded_bytes) == (data.size, data.size * 9 // 8)


def test_large_storage_chunks_never_make_its_tiles_smaller(make_engine):
    source, engine = virtual((256, 512, 1024), (256,) * 3), make_engine(memory="256MB", workers=2)
    p = cp.Pipeline(source, [cp.ops.Gaussian(2)], engine=engine)
    assert len(ResultReader(p, 0, None, Tier.READ, None).plan().stages[-1].asked) <= 128


@pytest.mark.usefixtures("no_stalls")
def test_stored_chunks_are_dropped_once_no_shard_needs_them(engine, tmp_path):
    source = WatchedArray(noise((256, 32)), (8, 8))
    p, held = cp.Pipeline(source, [Copy()], 8, engine=engine), []
    source.gate.enter = lambda key: held.append(engine.stats().held_bytes)
    path = cp.export(p, tmp_path / "out.zarr", chunks=8, shards=16, verify_chunks=0)
    assert_holds(path, [source.array])
    assert len(held) == 32 * 4
    assert max(held) < source.array.nbytes / 2
    assert engine.stats().held_bytes == 0


def test_batches_fill_across_shards(engine, tmp_path, gate):
    p = cp.Pipeline(cp.open(noise((64, 64)), chunks=64), [probe(gate, batch=8)], 8, engine=engine)
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(
            cp.export, p, tmp_path / "out.zarr", chunks=8, shards=8, verify_chunks=0
        )
        wait_until(lambda: p.stats()["probe"].running and p.stats()["probe"].queued >= 8)
        gate.open()
        export.result()
    assert gate.sizes[1] == 8


def test_the_plan_of_a_petabyte_comes_from_a_few_chunks_and_writes_nothing(engine, tmp_path):
    source = virtual((100_000,) * 3, (64,) * 3)
    outline = Export(cp.Pipeline(source, [Copy()], engine=engine), tmp_path / "out.zarr").dry_run()
    rows = dict(outline.rows)
    assert rows["Chunks"] == f"{1563 * 782 * 782:,} to compute"
    assert rows["Reads"] == "1 PB"
    assert rows["Time"].endswith("days")
    assert "may not fit" in outline.warnings[0]
    assert len(source.gate.calls) < 2000
    assert not list(tmp_path.iterdir())


def test_progress_counts_every_level_once(engine, tmp_path, monkeypatch):
    job = Export(
        cp.Pipeline(noise((40, 40)), engine=engine), tmp_path / "o", Options(levels=3, chunks=5)
    )
    added = []
    monkeypatch.setattr(job._meter, "add", added.append)
    job.run()
    assert sum(added) == job.progress.total_bytes == 2 * (40**2 + 20**2 + 10**2)


def test_verify_chunks_fails_an_export_whose_op_lacks_its_halo(engine, tmp_path):
    array = np.zeros((32, 32), np.uint16)
    array[24:, 24:] = noise((8, 8))
    options = {"chunks": 8, "verify_chunks": 2}
    lacking = cp.Pipeline(array, [maximum(2, halo=1)], 8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"max leaves seams.*halo"):
        cp.export(lacking, tmp_path / "bad.zarr", **options)
    assert not (tmp_path / "bad.zarr").exists()
    right = cp.Pipeline(array, [maximum(2)], 8, engine=engine)
    path = cp.export(right, tmp_path / "good.zarr", box=np.s_[3:], **options)
    assert_holds(path, [maximum_reference(array, 2)[3:]])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 2000))
def test_a_sweep_takes_each_shard_once(counts, held_bytes):
    def footprint(shape):
        return int(np.prod(np.add(shape, 2)))

    span = cp.Box([3] * len(counts), np.add(counts, 3).tolist())
    assert sorted(sweep_order(span, footprint, held_bytes)) == list(points(span))
    assert np.prod(group_shape(span.shape, footprint, held_bytes)) <= held_bytes
