import http.client
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._export import cluster
from chunkplan._export.job import Export
from chunkplan._export.options import Options
from chunkplan._export.table import MeasureJob
from chunkplan._export.workspace import Token, Workspace
from chunkplan._pipeline import worker
from tests.export.stores import assert_holds, files_in, levels_of, noise, pyramid_of, write_source
from tests.support.probes import TIMEOUT, maximum, maximum_reference, wait_until

ARRAY = noise((128, 32))
LAYOUT = {"chunks": 4, "shards": 8, "levels": 3}


def watched(folder):
    """It logs each block. While `trap` exists, the block at (72, 8) does as that file says."""

    class Watched(cp.Op):
        def apply_at(self, block, box):
            with Path(folder, "log").open("a") as log:
                log.write(f"{os.getpid()} {box}\n")
            if box.start == (72, 8) and (trap := Path(folder, "trap")).exists():
                order = trap.read_text()
                trap.unlink()
                if order == "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                while order == "wait" and not cp.cancelled():
                    time.sleep(0.01)
                raise RuntimeError("trapped")
            return block + 1

    return Watched()


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source.zarr", ARRAY, (8, 8))


@pytest.fixture
def p(source, tmp_path, engine):
    return cp.Pipeline(source, [watched(str(tmp_path))], 8, engine=engine)


def logged(tmp_path):
    return [line.split() for line in (tmp_path / "log").read_text().splitlines()]


def test_workers_keep_receipts_for_what_a_server_sent(tmp_path, server, client, engine):
    write_source(tmp_path / "a.zarr", noise((32, 8)), (8, 8))
    p = cp.Pipeline(f"{server.url}/a.zarr", engine=engine)
    for _ in range(2):
        cp.export(p, tmp_path / "out.ome.zarr", client=client, chunks=8, shards=8)
    zarr.open_array(tmp_path / "a.zarr")[20] = 9
    with pytest.raises(cp.ChunkplanError, match="has changed"):
        cp.export(p, tmp_path / "out.ome.zarr", client=client, chunks=8, shards=8)


def test_workers_write_the_same_files_in_a_bounded_window(
    client, source, engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(cluster, "_MAX_SHARDS_PER_TASK", 2)
    futures, waiting, submit = [], [], client.submit

    def counted(*arguments, **options):
        futures.append(submit(*arguments, **options))
        waiting.append(sum(each.status == "pending" for each in futures))
        return futures[-1]

    monkeypatch.setattr(client, "submit", counted)
    p = cp.Pipeline(source, [maximum(1)], 8, engine=engine)
    path = cp.export(p, tmp_path / "a/out.zarr", client=client, verify_chunks=2, **LAYOUT)
    assert not any(stats.blocks for stats in p.stats().values())
    assert len(futures) > 32
    assert max(waiting) <= 9
    assert_holds(path, pyramid_of(maximum_reference(ARRAY, 1), 3))
    assert files_in(path) == files_in(cp.export(p, tmp_path / "b/out.zarr", **LAYOUT))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_worker_that_is_killed_midway_loses_nothing(client, p, tmp_path):
    (tmp_path / "trap").write_text("die")
    path = cp.export(p, tmp_path / "out.zarr", client=client, **LAYOUT)
    assert_holds(path, pyramid_of(ARRAY + 1, 3))
    log = logged(tmp_path)
    assert len({pid for pid, box in log if box == "72:80,8:16"}) == 2
    assert len(log) < 64 + 32
    assert not [name for name in files_in(path) if "lock" in name]
    client.wait_for_workers(2, TIMEOUT)


def test_a_failed_chunk_is_named_and_this_machine_resumes_the_rest(client, p, tmp_path):
    (tmp_path / "trap").write_text("raise")
    with pytest.raises(cp.ChunkplanError, match=r"trapped \(chunk \(9, 1\) of watched.* are kept"):
        cp.export(p, tmp_path / "out.zarr", client=client, **LAYOUT)
    wait_until(lambda: not any(client.processing().values()))
    assert_holds(cp.export(p, tmp_path / "out.zarr", **LAYOUT), pyramid_of(ARRAY + 1, 3))
    assert p.stats()["watched"].blocks < 64


def test_cancelling_frees_the_workers(client, p, tmp_path):
    (trap := tmp_path / "trap").write_text("wait")
    job = Export(p, tmp_path / "out.zarr", Options(**LAYOUT), client=client)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job.run)
        try:
            wait_until(lambda: not trap.exists())
        finally:
            job.cancel()
        with pytest.raises(cp.Cancelled):
            running.result(TIMEOUT)
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())
    )
    path = cp.export(p, tmp_path / "out.zarr", client=client, **LAYOUT)
    assert_holds(path, pyramid_of(ARRAY + 1, 3))


def test_workers_do_not_reuse_the_chunks_of_an_earlier_export(client, engine, tmp_path):
    class Opaque:
        shape, dtype = ARRAY.shape, ARRAY.dtype

        def __getitem__(self, key):
            return np.load(tmp_path / "array.npy")[key]

    array, p = ARRAY.copy(), cp.Pipeline(Opaque(), engine=engine)
    for name in "ab":
        array += 1
        np.save(tmp_path / "array.npy", array)
        assert_holds(cp.export(p, tmp_path / name, client=client, chunks=5, shards=20), [array])


def test_a_worker_near_its_memory_limit_lets_go_of_its_chunks(engine, monkeypatch):
    cp.Pipeline(ARRAY, engine=engine).read()
    monkeypatch.setattr(worker._process, "engine", engine)
    for limit_bytes, held_bytes in ((2**50, ARRAY.nbytes), (2**20, 0)):
        monkeypatch.setattr(worker._process, "limit_bytes", limit_bytes)
        worker.make_room_for_dask()
        assert engine.stats().held_bytes == held_bytes


def test_it_says_when_workers_are_paused(client, p, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cluster, "_COUNT_SECONDS", 0)
    monkeypatch.setattr(client, "scheduler_info", lambda: {"workers": {0: {"status": "paused"}}})
    cp.export(p, tmp_path / "out.zarr", client=client)
    assert "workers, which are paused" in caplog.text


def test_with_no_worker_it_says_so_again_until_ctrl_c(source, tmp_path, run, monkeypatch, caplog):
    def interrupt_at_the_third(record):
        if caplog.text.count("waiting for dask") == 2:
            # A signal would be ignored in a run that was started in the background.
            signal.default_int_handler(signal.SIGINT, None)
        return True

    monkeypatch.setattr(cluster, "_COUNT_SECONDS", 0)
    monkeypatch.setattr(cluster._log, "filters", [interrupt_at_the_third])
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **options) as empty:
        out, address = str(tmp_path / "out.zarr"), empty.scheduler_address
        status, _, errors = run("export", source, out, "--scheduler", address, "--device", "cpu")
    assert (status, "same command resumes" in errors) == (130, True)
    assert caplog.text.count("workers, which have not started") == 2
    assert not list(tmp_path.glob("out*"))


def test_the_local_cluster_admits_nobody_without_its_key(client):
    address = client.scheduler.address
    assert address.startswith("tls://")
    with pytest.raises(OSError, match=r"Timed out|TLS"):
        distributed.Client(address, security=distributed.Security.temporary(), timeout=0.3)
    port = client.cluster.scheduler.http_server.port
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/info/main/logs.html")
        assert connection.getresponse().status == 404


def test_a_worker_that_cannot_see_the_destination_writes_nothing(client, p, tmp_path, monkeypatch):
    elsewhere = Token(tmp_path / "elsewhere", "")
    monkeypatch.setattr(Workspace, "running", lambda _: nullcontext(elsewhere))
    with pytest.raises(cp.ChunkplanError, match="workers need the same file system"):
        cp.export(p, tmp_path / "out.zarr", client=client, verify_chunks=0)
    assert not (tmp_path / "log").exists()


def test_the_command_runs_on_a_scheduler(address, source, tmp_path, run):
    out = tmp_path / "out.zarr"
    status, printed, _ = run("export", source, str(out), "--scheduler", address, "--device", "cpu")
    assert (status, "Wrote" in printed) == (0, True)
    assert_holds(out, [ARRAY])


def test_workers_write_the_tiles_of_a_tiff(client, engine, source, tmp_path):
    p = cp.Pipeline(source, [watched(tmp_path)], 8, engine=engine)
    options = {"chunks": 16, "shards": 32, "levels": 3, "verify_chunks": 0}
    path = cp.export(p, tmp_path / "out.ome.tif", client=client, **options)
    with tifffile.TiffFile(path) as tif:
        for level, expected in zip(tif.series[0].levels, pyramid_of(ARRAY + 1, 3), strict=True):
            np.testing.assert_array_equal(level.asarray(), expected)
    assert str(os.getpid()) not in (tmp_path / "log").read_text().split()


# Passes

LABELS = ndimage.label(ARRAY + 1 >= 130)[0]


@pytest.fixture
def cells(p):
    return cp.Pipeline(p, [ops.Threshold(130), ops.Label()], 8)


@pytest.fixture
def parts(monkeypatch):
    """The name of the pass, for each part that workers send."""
    sent, gather = [], cluster.Workers.gather

    def counted(self, stage, *arguments, **options):
        sent.extend([stage.name] * len(stage.work.summary.missing()))
        gather(self, stage, *arguments, **options)
        assert not stage.work.summary.missing()

    monkeypatch.setattr(cluster.Workers, "gather", counted)
    return sent


def passes_on_workers():
    """Count the calls with which workers' engines went over a pass for themselves."""
    summaries = worker._process.engine.backend.resources.summaries._live.values()
    return sum(len(each.turns) for each in summaries)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_an_export_and_its_table_share_passes_and_equal_the_local_ones(
    client, source, make_engine, tmp_path, parts, is_in_memory
):
    def made():
        image = cp.Pipeline(ARRAY if is_in_memory else source, engine=make_engine())
        chain = [ops.Threshold("50%"), ops.FillHoles(), ops.Label(), ops.SizeFilter(3)]
        return cp.Pipeline(image, chain, 16), cp.Pipeline(image, [ops.Gaussian(1)])

    cells, image = made()
    before = client.run(lambda: worker._process.engine and passes_on_workers())
    path = cp.export(cells, tmp_path / "a/out.zarr", client=client, **LAYOUT)
    table = cp.measure(cells, image, client=client)
    assert Counter(parts) == {
        "pass:threshold": 1,
        "pass:fill_holes": 16,
        "pass:label": 16,
        "pass:measure": 1,
    }
    assert not any(stats.blocks for stats in cells.stats().values())
    after = client.run(lambda: worker._process.engine and passes_on_workers())
    assert all((after[each] or 0) <= (before[each] or 0) for each in after)

    labels = ndimage.label(ndimage.binary_fill_holes(np.percentile(ARRAY, 50) <= ARRAY))[0]
    labels[np.bincount(labels.ravel())[labels] < 3] = 0
    np.testing.assert_array_equal(levels_of(path)[0], labels)
    pd.testing.assert_frame_equal(table, cp.measure(*made()), check_exact=True)


def test_a_table_s_census_serves_the_export_and_sees_a_later_change(
    client, source, cells, tmp_path, parts
):
    assert len(cp.measure(cells, client=client)) == LABELS.max()
    path = cp.export(cells, tmp_path / "out.zarr", client=client, **LAYOUT)
    np.testing.assert_array_equal(levels_of(path)[0], LABELS)
    assert parts.count("pass:label") == 64
    zarr.open_array(source)[:64] = 0
    for each in (client, None):
        assert len(cp.measure(cells, client=each)) == ndimage.label(LABELS[64:])[1]


def test_labels_and_an_image_of_other_engines_are_measured_over_many_tiles(client, make_engine):
    image = np.random.default_rng(0).random((12, 2, 20, 20))
    mask = cp.Pipeline(cp.open(image[:, 0] > 0.6, "tyx"), name="mask", engine=make_engine())
    named = cp.Pipeline("dataset://mask", engine=mask.engine)
    other = cp.Pipeline(cp.open(image, "tcyx"), engine=make_engine(fuse=False))
    table = cp.measure(named, other, box=np.s_[1:, 3:], client=client)
    pd.testing.assert_frame_equal(
        table, cp.measure(mask, other, 0, np.s_[1:, 3:]), check_exact=True
    )


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_worker_that_is_killed_in_a_pass_loses_nothing(client, cells, tmp_path):
    (tmp_path / "trap").write_text("die")
    options = {"client": client, "verify_chunks": 0, **LAYOUT}
    path = cp.export(cells, tmp_path / "out.zarr", box=np.s_[96:], **options)
    np.testing.assert_array_equal(levels_of(path)[0], LABELS[96:])
    assert len({pid for pid, box in logged(tmp_path) if box == "72:80,8:16"}) >= 2

    # Another dies later, and whoever takes its place gets the census without a pass.
    (tmp_path / "log").unlink()
    (tmp_path / "trap").write_text("die")
    path = cp.export(cells, tmp_path / "more.zarr", box=np.s_[72:80], **options)
    np.testing.assert_array_equal(levels_of(path)[0], LABELS[72:80])
    assert {box for _, box in logged(tmp_path)} == {f"72:80,{x}:{x + 8}" for x in range(0, 32, 8)}
    client.wait_for_workers(2, TIMEOUT)


def test_cancelling_a_pass_frees_the_workers(client, cells, tmp_path):
    (trap := tmp_path / "trap").write_text("wait")
    job = MeasureJob(cells, client=client)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job.run)
        try:
            wait_until(lambda: not trap.exists())
            assert job.progress.step == "Pass 1 of 2 (label)"
        finally:
            job.cancel()
        with pytest.raises(cp.Cancelled):
            running.result(TIMEOUT)
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())
    )
    assert len(cp.measure(cells, client=client)) == LABELS.max()


def test_workers_keep_receipts_for_what_a_pass_read(tmp_path, server, client, engine):
    write_source(tmp_path / "a.zarr", ARRAY[:32, :8], (8, 8))
    p = cp.Pipeline(f"{server.url}/a.zarr", [ops.Threshold(130), ops.Label()], 8, engine=engine)
    cp.export(p, tmp_path / "out.ome.zarr", box=np.s_[24:], client=client)
    zarr.open_array(tmp_path / "a.zarr")[:8] = 0
    with pytest.raises(cp.ChunkplanError, match="has changed"):
        cp.export(p, tmp_path / "out.ome.zarr", box=np.s_[24:], client=client)


@pytest.mark.parametrize("is_ready", [False, True])
def test_a_dask_array_takes_one_pass_for_all_workers(
    client, cells, tmp_path, monkeypatch, is_ready
):
    monkeypatch.setattr("chunkplan._pipeline.dask_array._BLOCK_BYTES", 256)
    if is_ready:
        cells.read(0, np.s_[:1])
        (tmp_path / "log").unlink()
    found = client.compute(cells.to_dask()[96:]).result(TIMEOUT)
    np.testing.assert_array_equal(found, LABELS[96:])
    assert sum(box == "0:8,0:8" for _, box in logged(tmp_path)) == (0 if is_ready else 1)
