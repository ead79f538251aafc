"""Nothing is lost, and nothing is mixed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr

import chunkplan as cp
from chunkplan._errors import Occupied
from chunkplan._export import resume
from chunkplan._export.job import Export
from chunkplan._export.layout import choose_layout
from chunkplan._export.ome_zarr import OmeZarrWriter
from chunkplan._export.options import Options
from chunkplan._export.workspace import Workspace
from tests.export.stores import assert_holds, files_in, noise, pyramid_of, write_source
from tests.support.probes import TIMEOUT, WatchedArray, probe, wait_until

LAYOUT = {"chunks": 4, "shards": 8, "levels": 3}
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
VERSION1 = Path(__file__).parent / "version1"


class Times(cp.Op):
    """Its blocks from the row in the variable STOP_AT on do what STOP_BY says."""

    factor: int = 2

    def apply_at(self, block, box):
        # Unlike `os.environ`, this is out of the fingerprint's sight, as an outside fault is.
        row, by = os.path.expandvars("$STOP_AT $STOP_BY").split()
        if row.isdigit() and box.start[0] >= int(row):
            if by == "raising":
                raise RuntimeError("stopped here")
            wait_until(cp.cancelled)
            raise cp.Cancelled
        return block * self.factor


@pytest.fixture
def array():
    """Eight shards in a column, of which the second is all zeros."""
    array = noise((64, 8))
    array[8:16] = 0
    return array


@pytest.fixture
def source(tmp_path, array):
    return write_source(tmp_path / "source.zarr", array, (8, 8))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.fixture
def times(make_engine):
    """Each on an engine of its own, as in a new process."""
    return lambda source, factor=2: cp.Pipeline(source, [Times(factor)], 8, engine=make_engine())


@pytest.fixture
def interrupt(monkeypatch, out):
    def after_four_shards(p, **options):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", "32")
            patch.setenv("STOP_BY", "raising")
            with pytest.raises(cp.ChunkplanError, match=r"stopped here \(chunk .* are kept in"):
                cp.export(p, out, **LAYOUT | options)

    return after_four_shards


def partial_of(out):
    return out.with_name(out.name + ".partial")


def finished_shards(out):
    journals = partial_of(out).glob("*.journal")
    return sum(np.count_nonzero(np.fromfile(each, "<u8")) for each in journals)


def computed(p):
    return p.stats()["times"].blocks


def start(source, out, prelude="", **variables):
    script = f"""if True:
        import signal
        import chunkplan as cp
        from tests.export.test_resuming import LAYOUT, Times
        # A shell's background job inherits Ctrl-C as ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        p = cp.Pipeline({source!r}, [Times()], 8, engine=cp.Engine("cpu", workers=4))
        {prelude}
        cp.export(p, {str(out)!r}, verify_chunks=0, **LAYOUT)
    """
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], env=os.environ | variables, **options)


def assert_nothing_opens(out):
    assert not out.exists()
    (image,) = (each for each in partial_of(out).glob("image-*") if not each.suffix)
    for folder in (partial_of(out), image, image / "0"):
        with pytest.raises(cp.ChunkplanError):
            cp.open(folder)
        with pytest.raises((FileNotFoundError, ValueError)):
            zarr.open(folder, mode="r")


@POSIX
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_killed_at_four_of_eight_it_resumes_and_equals_a_clean_run(source, out, times, array, name):
    with start(source, out, STOP_AT="32", STOP_BY="waiting") as process:
        try:
            wait_until(lambda: finished_shards(out) == 4)
            with pytest.raises(cp.ChunkplanError, match=r"another export to .* is running"):
                cp.export(times(source), out, overwrite=True, **LAYOUT)
        finally:
            process.send_signal(getattr(signal, name))
        process.communicate(timeout=TIMEOUT)
    assert_nothing_opens(out)
    with pytest.raises(Occupied, match="unfinished export, but its recipe is another"):
        cp.export(times(source, 3), out, **LAYOUT)

    cp.export(p := times(source), out, **LAYOUT)
    assert computed(p) == 4
    assert_holds(out, pyramid_of(array * 2, 3))
    assert files_in(out) == files_in(
        cp.export(times(source), out.parent / "b" / out.name, **LAYOUT)
    )
    assert not partial_of(out).exists()


@POSIX
def test_a_write_that_the_disk_refuses_is_explained_and_resumed(tmp_path, out, times):
    # The shards of the first half are small enough to be written.
    array = noise((64, 8), np.int64) ** 6
    array[:32] = 1
    source = write_source(tmp_path / "source.zarr", array, (8, 8))
    limit = (
        "import resource as r; from chunkplan._export.stream import ShardStream as S; w = S.write; "
        "S.write = lambda *a: (r.setrlimit(r.RLIMIT_FSIZE, (400, 400)), w(*a))"
    )
    with start(source, out, limit) as process:
        _, errors = process.communicate(timeout=TIMEOUT)
    assert "ExportError: cannot write the export: File too large" in errors
    assert finished_shards(out) == 4
    assert_nothing_opens(out)
    cp.export(p := times(source), out, **LAYOUT)
    assert computed(p) == 4
    assert_holds(out, pyramid_of(array * 2, 3))


@pytest.mark.parametrize("version", ["0.5", "0.4"])
def test_shards_that_went_missing_or_were_cut_short_are_written_again(
    source, out, times, array, interrupt, version
):
    interrupt(times(source), ome_version=version)
    first, *_, last = sorted(each for each in partial_of(out).glob("*/0/**/*") if each.is_file())
    first.unlink()
    last.write_bytes(last.read_bytes()[:-3])
    cp.export(p := times(source), out, ome_version=version, **LAYOUT)
    assert computed(p) == 6
    assert_holds(out, pyramid_of(array * 2, 3))


def test_it_resumes_in_its_own_layout_under_another_budget(
    source, out, array, make_engine, interrupt
):
    small = cp.Pipeline(source, [Times()], 8, engine=make_engine(memory=4096))
    interrupt(small, chunks=4, shards=None)
    cp.export(p := cp.Pipeline(source, [Times()], 8, engine=make_engine()), out, chunks=4, levels=3)
    assert computed(p) == 4
    assert_holds(out, pyramid_of(array * 2, 3))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"box": np.s_[8:]}, "another box"),
        ({"ome_version": "0.4"}, "another version"),
        ({"shards": 16}, "other shards"),
    ],
)
def test_other_options_are_refused_and_lose_nothing(source, out, times, interrupt, change, why):
    interrupt(times(source))
    before = files_in(partial_of(out))
    with pytest.raises(Occupied, match=why):
        cp.export(times(source), out, **LAYOUT | change)
    assert files_in(partial_of(out)) == before


@pytest.mark.parametrize("kind", ["file", "array", "opaque"])
def test_a_changed_source_never_mixes_with_old_shards_or_held_chunks(
    source, out, times, array, interrupt, kind
):
    given = {"file": source, "array": array, "opaque": WatchedArray(array, (8, 8))}[kind]
    interrupt(p := times(given))
    array += 1
    zarr.open_array(source)[...] = array
    with pytest.raises(Occupied, match="has changed"):
        cp.export(p, out, **LAYOUT)
    cp.export(p, out, overwrite=True, **LAYOUT)
    assert_holds(out, pyramid_of(array * 2, 3))


@pytest.mark.parametrize("rows", [64, 2**20 + 64], ids=["hashed on opening", "large"])
def test_an_array_edited_in_place_is_exported_as_it_is_now(engine, out, rows):
    array, box = np.ones((rows, 8), np.uint16), np.s_[:64]
    p = cp.Pipeline(cp.open(array, chunks=8), [Times()], 8, engine=engine)
    p.read(0, np.s_[:8])
    array[:] = 5
    for _ in range(2):
        assert_holds(cp.export(p, out, box=box, overwrite=True), [array[box] * 2])


def test_a_damaged_shard_is_not_taken_for_a_changed_source(out, times, array, interrupt):
    interrupt(times(WatchedArray(array, (8, 8))))
    for file in sorted(partial_of(out).glob("*/0/c/*/0"), key=lambda each: each.stat().st_size)[1:]:
        file.write_bytes(b"cut short")
    cp.export(times(WatchedArray(array, (8, 8))), out, **LAYOUT)
    assert_holds(out, pyramid_of(array * 2, 3))


@pytest.mark.parametrize("shard", range(4))
def test_a_source_that_cannot_be_checked_leaves_no_stale_shard(out, times, array, interrupt, shard):
    interrupt(times(WatchedArray(array, (8, 8))))
    job = Export(times(WatchedArray(array, (8, 8))), out, Options(**LAYOUT))
    assert "computed again, as changes to WatchedArray" in job.dry_run().warnings[0]
    array[8 * shard] += 1
    try:
        job.run()
    except Occupied:
        cp.export(times(WatchedArray(array, (8, 8))), out, overwrite=True, **LAYOUT)
    assert_holds(out, pyramid_of(array * 2, 3))


def test_a_changed_value_that_an_op_closes_over_never_mixes(source, out, engine, interrupt):
    def adding(number):
        add = cp.ops.wrap(lambda block: block + number, 0)
        return cp.Pipeline(source, [add, Times()], 8, engine=engine)

    interrupt(adding(1))
    with pytest.raises(Occupied, match="its recipe is another"):
        cp.export(adding(2), out, **LAYOUT)


def test_an_own_op_that_an_earlier_release_began_is_finished_if_its_shards_match(
    source, out, times, array, interrupt
):
    interrupt(times(source))
    # That release hashed a user's code in another way.
    state = json.loads((file := partial_of(out) / "export.json").read_text())
    state["key"]["recipe"] = state["surroundings"] = "5" * 64
    file.write_text(json.dumps(state))
    with pytest.raises(Occupied, match="not what the pipeline gives now"):
        cp.export(times(source, 3), out, **LAYOUT)
    job = Export(times(source), out, Options(**LAYOUT))
    assert "again, as another version of Python" in job.dry_run().warnings[0]
    job.run()
    assert_holds(out, pyramid_of(array * 2, 3))


def test_a_source_that_changes_meanwhile_fails_the_export(source, out, engine, gate):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cp.export, cp.Pipeline(source, [probe(gate)], engine=engine), out)
        gate.wait_for_calls(1)
        zarr.open_array(source)[60:] = 9
        gate.open()
    with pytest.raises(cp.ChunkplanError, match="the source changed while"):
        running.result()
    assert not out.exists()


def test_a_chunk_that_a_server_keeps_failing_fails_the_export_by_name(
    source, out, times, array, server
):
    server.faults["source.zarr/c/5/0"] = iter(lambda: 500, None)
    with pytest.raises(cp.ChunkplanError, match=r"source\.zarr/c/5/0.*500"):
        cp.export(times(f"{server.url}/source.zarr"), out, **LAYOUT)
    assert_nothing_opens(out)
    server.faults.clear()
    cp.export(p := times(f"{server.url}/source.zarr"), out, **LAYOUT)
    assert computed(p) < 8
    assert_holds(out, pyramid_of(array * 2, 3))


def test_cancelling_stops_its_work_and_gives_back_its_memory(source, out, engine, gate):
    job = Export(cp.Pipeline(source, [probe(gate)], 8, engine=engine), out, Options(**LAYOUT))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job.run)
        gate.wait_for_calls(1)
        job.cancel()
        with pytest.raises(cp.Cancelled):
            running.result(TIMEOUT)
    gate.open()
    wait_until(lambda: not engine.stats().jobs)
    assert len(gate.starts) < 8
    with engine.backend._driver.inspect() as state:
        assert state.cache.lent_bytes == 0


def test_overwrite_keeps_the_old_export_until_the_new_is_whole(
    source, out, times, array, interrupt
):
    old = files_in(cp.export(times(source), out, **LAYOUT))
    with pytest.raises(Occupied, match="already holds an export, but its recipe is another"):
        cp.export(times(source, 3), out, **LAYOUT)
    interrupt(times(source, 3), overwrite=True)
    assert files_in(out) == old
    cp.export(p := times(source, 3), out, overwrite=True, **LAYOUT)
    assert computed(p) == 4
    assert_holds(out, pyramid_of(array * 3, 3))
    assert not partial_of(out).exists()


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_during_the_last_renames_loses_neither_export(
    source, out, times, array, monkeypatch, renames
):
    def killed(workspace, finished):
        moves = [(out, workspace.folder / "old"), (finished, out)]
        for old, new in moves[:renames]:
            old.rename(new)
        raise SystemExit

    cp.export(times(source), out, **LAYOUT)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "commit", killed)
        with pytest.raises(SystemExit):
            cp.export(times(source, 3), out, overwrite=True, **LAYOUT)
    if renames < 2:
        with pytest.raises(Occupied):
            cp.export(times(source, 3), out, **LAYOUT)
        assert_holds(out, pyramid_of(array * 2, 3))
    cp.export(p := times(source, 3), out, overwrite=True, **LAYOUT)
    assert computed(p) == 0
    assert_holds(out, pyramid_of(array * 3, 3))
    assert not partial_of(out).exists()


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), (json.dumps({"version": 3}), "a later release")]
)
def test_a_state_that_cannot_be_read_is_kept_until_overwrite(
    source, out, times, array, interrupt, content, message
):
    interrupt(times(source))
    (partial_of(out) / "export.json").write_text(content)
    with pytest.raises(Occupied, match=message):
        cp.export(times(source), out, **LAYOUT)
    assert_holds(cp.export(times(source), out, overwrite=True, **LAYOUT), pyramid_of(array * 2, 3))


@pytest.fixture
def begin_as_0_1_0(out, monkeypatch):
    def begin(p, change, **options):
        """All of its shards are written, but with no checksums and after `change`."""
        write = OmeZarrWriter.write
        with monkeypatch.context() as patch:
            patch.setattr(
                resume, "choose_layout", lambda *a: replace(choose_layout(*a), is_legacy=True)
            )
            patch.setattr(
                OmeZarrWriter, "write", lambda s, n, box, v: write(s, n, box, change(box, v))
            )
            patch.setattr(OmeZarrWriter, "finish", lambda *_: sys.exit())
            with pytest.raises(SystemExit):
                cp.export(p, out, **LAYOUT | options)
        state = json.loads((file := partial_of(out) / "export.json").read_text())
        file.write_text(json.dumps(state | {"version": 1}))

    return begin


@pytest.mark.parametrize(
    ("op", "level"),
    [
        (cp.ops.LaplacianOfGaussian(1), 0),
        (cp.ops.GradientMagnitude(1), 0),
        (cp.ops.Invert(), 0),
        (cp.ops.LocalMaxima(3), 0),
        (cp.ops.Dilate(3), 0),
        (cp.ops.Median(3), 0),
        (cp.ops.Gaussian(1), 1),
    ],
    ids=str,
)
def test_what_0_1_0_computed_otherwise_is_computed_again(out, engine, begin_as_0_1_0, op, level):
    array = noise((64, 8))
    p = cp.Pipeline([array, array[::2, ::2]], [op], 8, engine=engine)
    begin_as_0_1_0(p, lambda box, v: v[::-1] if box.start[0] == 16 else v, level=level, levels=1)
    assert_holds(cp.export(p, out, **LAYOUT | {"level": level, "levels": 1}), [p.read(level)])


@pytest.mark.parametrize("row", [16, 40])
def test_zeros_that_0_1_0_wrote_in_an_outage_are_not_kept(source, out, engine, begin_as_0_1_0, row):
    p = cp.Pipeline(source, [cp.ops.Gaussian(1)], 8, engine=engine)
    begin_as_0_1_0(p, lambda box, voxels: voxels * (box.start[0] != row), levels=1)
    assert_holds(cp.export(p, out, **LAYOUT | {"levels": 1}), [p.read()])


def test_exports_of_format_version_1_resume_open_and_are_replaced(tmp_path, engine):
    shutil.copytree(VERSION1, tmp_path, dirs_exist_ok=True)
    finished, resumed = tmp_path / "finished.ome.zarr", tmp_path / "unfinished.ome.zarr"
    p = cp.Pipeline.load(finished, engine)
    cp.export(p, resumed, chunks=16, shards=32, levels=2)
    # The two that were missing, and one that is compared with what 0.1.0 wrote.
    assert p.stats()["gaussian"].blocks == 3
    expected = p.read()
    np.testing.assert_array_equal(cp.Pipeline(finished, engine=engine).read(), expected)
    np.testing.assert_array_equal(zarr.open_array(resumed / "0")[...], expected)
    assert_holds(cp.export(p, finished, overwrite=True), [expected])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_version_1_of_an_image_with_consolidated_metadata_resumes_or_is_done(tmp_path, engine):
    shutil.copytree(VERSION1, tmp_path, dirs_exist_ok=True)
    loaded = cp.Pipeline.load(tmp_path / "finished.ome.zarr", engine)
    image = cp.export(cp.Pipeline(loaded.source, engine=engine), tmp_path / "image.ome.zarr")
    zarr.consolidate_metadata(image)
    p = cp.Pipeline(image, loaded.ops, engine=engine)
    # Version 1 knew that metadata by its size and time.
    then = resume.fingerprint(p, as_version_1=True)
    assert then.sources != resume.fingerprint(p).sources
    file = tmp_path / "unfinished.ome.zarr.partial/export.json"
    state = json.loads(file.read_text())
    state["key"] |= {"sources": then.sources, "recipe": then.recipe}
    file.write_text(json.dumps(state))
    export = Export(p, tmp_path / "unfinished.ome.zarr", Options(chunks=16, shards=32, levels=2))
    assert export.dry_run().is_resumed
    np.testing.assert_array_equal(zarr.open_array(export.run() / "0")[...], p.read())
    group = json.loads((file := tmp_path / "finished.ome.zarr/zarr.json").read_text())
    group["attributes"]["chunkplan"]["key"] = state["key"]
    file.write_text(json.dumps(group))
    before = files_in(file.parent)
    assert files_in(cp.export(p, file.parent, chunks=16, shards=32, levels=2)) == before
