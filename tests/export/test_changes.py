"""A source that goes away or changes around an export, and an export that is damaged."""

import shutil
import threading
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tensorstore
import zarr

import chunkplan as cp
from chunkplan._errors import Occupied
from chunkplan._export import job, resume
from chunkplan._export.workspace import Journal
from tests.export.stores import assert_holds, files_in, levels_of, noise, pyramid_of, write_source
from tests.export.test_resuming import VERSION1, partial_of
from tests.support.probes import WatchedArray

LAYOUT = {"chunks": 4, "shards": 8, "levels": 2}
DATA = noise((96, 8))


@pytest.fixture
def store(tmp_path):
    write_source(tmp_path / "a.zarr", DATA, (8, 8))
    return tmp_path / "a.zarr"


@pytest.fixture(params=["disk", "server"])
def target(request, store):
    return store if request.param == "disk" else f"{request.getfixturevalue('server').url}/a.zarr"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.fixture
def export(make_engine, out):
    """As a new process would. The budget keeps it from reading far ahead."""

    def run(target, **options):
        p = cp.Pipeline(target, [cp.ops.Scale(2)], 8, engine=make_engine(memory=8192))
        cp.export(p, out, **LAYOUT | options)
        return p.stats()["scale"].blocks

    return run


@pytest.fixture
def midway(monkeypatch):
    """Has something happen when the fourth shard is finished."""

    def arrange(happen):
        finish, count = Journal.finish, iter(range(1, 10**6))
        monkeypatch.setattr(
            Journal, "finish", lambda *a: (finish(*a), next(count) == 4 and happen())
        )

    return arrange


def stop():
    raise cp.Cancelled


def assert_is_of(out, data):
    assert_holds(out, pyramid_of((data * 2).astype(levels_of(out)[0].dtype), 2))


def test_an_outage_fails_it_and_the_next_run_gives_a_clean_run_s_bits(
    store, target, out, export, midway
):
    midway(lambda: (store.rename(store.with_name("away")), store.mkdir()))
    with pytest.raises(cp.ChunkplanError, match=r"no longer there.* are kept"):
        export(target)
    assert not out.exists()
    store.rmdir()
    store.with_name("away").rename(store)
    assert export(target) < 12
    assert_is_of(out, DATA)


@pytest.mark.parametrize("requests", [2, 8])
def test_an_outage_that_passes_leaves_no_zeros(store, server, out, export, requests):
    lock, left = threading.Lock(), []

    def answer_404(key):
        with lock:
            if key.endswith("c/9/0") and not server.faults:
                left.extend([404] * requests)
            if left:
                server.faults[key] = iter([left.pop()])

    server.before_answer = answer_404
    try:
        export(f"{server.url}/a.zarr")
    except cp.ChunkplanError:
        left.clear()
        export(f"{server.url}/a.zarr")
    assert any(each.status == 404 and "/c/" in each.key for each in server.log)
    assert_is_of(out, DATA)


def test_an_absence_that_was_read_before_is_not_exported(store, server, out, engine):
    p = cp.Pipeline(f"{server.url}/a.zarr", [cp.ops.Scale(2)], 8, engine=engine)
    server.faults["a.zarr/c/0/0"] = iter(lambda: 404, None)
    assert not p.read(0, np.s_[:8]).any()
    server.faults.clear()
    assert_is_of(cp.export(p, out, **LAYOUT), DATA)


@pytest.mark.parametrize("touch", ["chmod", "link"])
def test_it_carries_on_if_its_source_s_files_are_only_touched_by_a_backup(
    store, out, export, midway, touch
):
    def back_up():
        for number, file in enumerate(filter(Path.is_file, store.rglob("*"))):
            file.chmod(0o640) if touch == "chmod" else (out.parent / str(number)).hardlink_to(file)

    midway(back_up)
    export(store)
    assert_is_of(out, DATA)


def test_seams_are_looked_for_once_though_a_backup_interrupts(
    store, out, make_engine, midway, monkeypatch
):
    monkeypatch.setattr(job, "check_before_export", check := Mock(wraps=job.check_before_export))
    monkeypatch.setattr(resume, "decide", decide := Mock(wraps=resume.decide))
    double = cp.ops.wrap(lambda block: block * 2, 0)
    p = cp.Pipeline(store, [double], 8, engine=make_engine(memory=8192))

    def back_up():
        for file in filter(Path.is_file, store.rglob("*")):
            file.chmod(0o640)
        # What the check has read is then read again, and seems to have changed.
        p.engine.backend.clear()

    midway(back_up)
    cp.export(p, out, **LAYOUT)
    assert decide.call_count > check.call_count == 1


def test_what_was_written_from_a_source_that_then_changed_is_discarded(
    store, target, out, export, midway
):
    midway(lambda: zarr.open_array(store).__setitem__(..., DATA + 1))
    with pytest.raises(cp.ChunkplanError, match="the source changed while"):
        export(target)
    assert not out.exists()
    assert not partial_of(out).exists()
    export(target)
    assert_is_of(out, DATA + 1)


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("value", [0, 9], ids=["deleted", "changed"])
def test_it_does_not_resume_after_one_chunk_changed_on_the_server(
    store, server, export, midway, value, has_tags
):
    server.has_tags = has_tags
    midway(stop)
    with pytest.raises(cp.Cancelled):
        export(f"{server.url}/a.zarr")
    zarr.open_array(store)[16:24] = value
    with pytest.raises(Occupied, match="c/2/0 has changed on the server"):
        export(f"{server.url}/a.zarr")


@pytest.mark.usefixtures("store")
def test_another_query_is_another_source_but_another_signature_is_not(server, out, export, midway):
    url = f"{server.url}/a.zarr"
    midway(stop)
    with pytest.raises(cp.Cancelled):
        export(f"{url}?version=1&X-Amz-Signature=secret")
    assert not any(b"secret" in each for each in files_in(partial_of(out)).values())
    with pytest.raises(Occupied, match="its source is another"):
        export(f"{url}?version=2&X-Amz-Signature=secret")
    assert export(f"{url}?version=1&X-Amz-Signature=renewed") < 12
    assert_is_of(out, DATA)


def flip_a_bit(image):
    """In the middle of a chunk of noise, which still decodes."""
    file = min(each for each in (image / "0").rglob("[0-9]*") if each.is_file())
    content = bytearray(file.read_bytes())
    content[30] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("version", ["0.5", "0.4"])
def test_every_reader_accepts_its_checksums_and_notices_a_flipped_bit(out, engine, version):
    data = np.random.default_rng(0).integers(0, 2**16, (20, 12), np.uint16)
    p = cp.Pipeline(data, engine=engine)
    cp.export(p, out, ome_version=version, chunks=8)
    spec = {"driver": "zarr3" if version == "0.5" else "zarr", "kvstore": f"file://{out}/0/"}
    readers = [
        lambda: zarr.open_array(out / "0")[...],
        lambda: tensorstore.open(spec).result().read().result(),
        lambda: cp.Pipeline(out, engine=engine).read(),
    ]
    for read in readers:
        np.testing.assert_array_equal(read(), data)
    flip_a_bit(out)
    for read in readers:
        with pytest.raises(Exception, match=r"(?i)checksum|digest"):
            read()
    with pytest.raises(Occupied, match="damaged"):
        cp.export(p, out, ome_version=version, chunks=8)


@pytest.mark.parametrize("version", ["0.5", "0.4"])
def test_a_flipped_bit_in_an_unfinished_export_is_mended(store, out, export, midway, version):
    midway(stop)
    with pytest.raises(cp.Cancelled):
        export(store, ome_version=version)
    flip_a_bit(next(each.parent for each in partial_of(out).glob("*/0")))
    export(store, ome_version=version)
    assert_is_of(out, DATA)


def test_a_finished_export_has_nothing_to_do_until_something_changes(store, target, out, export):
    export(target)
    before = {each: each.stat().st_mtime_ns for each in out.rglob("*")}
    assert export(target) == 0
    with pytest.raises(Occupied, match="other chunks"):
        export(target, chunks=8)
    zarr.open_array(store)[75] = 9
    with pytest.raises(Occupied, match="has changed"):
        export(target)
    assert {each: each.stat().st_mtime_ns for each in out.rglob("*")} == before
    assert not partial_of(out).exists()


def test_a_finished_export_of_what_cannot_be_checked_is_compared_in_full(export):
    data = DATA.copy()
    for _ in range(2):
        export(WatchedArray(data, (8, 8)))
    data[75, 3] += 1
    with pytest.raises(Occupied, match="not what the pipeline gives now"):
        export(WatchedArray(data, (8, 8)))


def test_a_finished_export_that_lost_a_shard_is_not_taken_as_done(store, out, export):
    export(store)
    (out / "0/c/3/0").unlink()
    with pytest.raises(Occupied, match="damaged or incomplete"):
        export(store)


def test_a_finished_export_of_version_1_has_nothing_to_do(tmp_path, engine):
    out = shutil.copytree(VERSION1 / "finished.ome.zarr", tmp_path / "finished.ome.zarr")
    before = files_in(out)
    cp.export(cp.Pipeline.load(out, engine), out, chunks=16, shards=32, levels=2)
    assert files_in(out) == before


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_means_of_64_bit_integers_are_exact(out, engine, dtype):
    limits = np.iinfo(dtype)
    data = np.random.default_rng(0).integers(limits.min, limits.max, (9, 12), dtype)
    means = levels_of(cp.export(cp.Pipeline(data, engine=engine), out, levels=2))[1]
    for y, x in np.ndindex(means.shape):
        box = data[2 * y : 2 * y + 2, 2 * x : 2 * x + 2].ravel().tolist()
        assert int(means[y, x]) == round(Fraction(sum(box), len(box)))
