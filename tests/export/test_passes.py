"""Exports of pipelines that need a pass over the volume, and the tables that share it."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.job import Export
from chunkplan._export.ome_zarr import OmeZarrWriter
from chunkplan._export.options import Options, ProgressMeter
from chunkplan._graph.objects.census import PieceSurvey
from tests.export.stores import levels_of, noise, write_source
from tests.support.probes import TIMEOUT, wait_until

ARRAY = noise((64, 32))
CHAIN = [ops.Threshold(130), ops.Label()]
LABELS = ndimage.label(ARRAY >= 130)[0]
TILES = 32
END = np.s_[48:]
LAYOUT = {"chunks": 8, "shards": 8, "levels": 1}


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source.zarr", ARRAY, (8, 8))


@pytest.fixture
def cells(source, engine):
    return cp.Pipeline(source, CHAIN, 8, engine=engine)


@pytest.fixture
def surveyed(monkeypatch):
    """The tiles that any census has gone over."""
    tiles, part = [], PieceSurvey.part

    def counted(self, chunk, blocks):
        tiles.append(chunk)
        return part(self, chunk, blocks)

    monkeypatch.setattr(PieceSurvey, "part", counted)
    return tiles


def interrupt(pipeline, path, monkeypatch):
    """Leave an export of `END` unfinished, with all shards but its last."""
    write = OmeZarrWriter.write

    def failing(self, number, box, voxels):
        if box.start == (8, 24):
            raise OSError("the disk is away")
        write(self, number, box, voxels)

    with monkeypatch.context() as patch:
        patch.setattr(OmeZarrWriter, "write", failing)
        with pytest.raises(cp.ChunkplanError, match="disk is away"):
            cp.export(pipeline, path, box=END, **LAYOUT)


def rows_of(pipeline, path, **options):
    return dict(Export(pipeline, path, Options(**options)).dry_run().rows)


def test_the_plan_lists_each_pass_and_starts_none(source, make_engine, tmp_path, surveyed):
    chain = [ops.wrap(np.abs, 0), ops.Threshold(130), ops.FillHoles(), ops.Label()]
    roomy, tight = (
        rows_of(
            cp.Pipeline(source, chain, 8, engine=make_engine(memory=m)), tmp_path / "o", box=END
        )
        for m in ("100MB", 20_000)
    )
    assert roomy["Pass 1"] == "fill_holes, over 32 chunks, made from 4.1 kB"
    assert roomy["Pass 2"] == "label, over 32 chunks, made from 4.1 kB"
    assert roomy["Reads"] == "4.1 kB"
    assert tight["Reads"] == "up to 9.2 kB"
    assert re.match("about .* or more|not known", roomy["Time"])
    assert not surveyed


def test_a_pass_that_is_too_long_is_planned_and_refused(engine, tmp_path):
    mask = cp.open(np.broadcast_to(np.uint8(1), (10**5,) * 3), kind="mask", chunks=64)
    job = Export(
        cp.Pipeline(mask, [ops.Label()], engine=engine),
        tmp_path / "o",
        Options(box=np.s_[:1, :8, :8]),
    )
    assert "It cannot start: pass:label would go over more" in job.dry_run().warnings[0]
    with pytest.raises(cp.ChunkplanError, match="more than 16,777,216 chunks"):
        job.run()
    assert not list(tmp_path.iterdir())


def test_each_pass_has_a_progress_of_its_own(source, engine, tmp_path, monkeypatch):
    seen, announce = [], ProgressMeter.announce

    def noted(self, step):
        seen.append((self.progress.step, self.progress.share))
        announce(self, step)

    monkeypatch.setattr(ProgressMeter, "announce", noted)
    chain = [ops.Threshold(130), ops.FillHoles(), ops.Label()]
    cp.export(cp.Pipeline(source, chain, 8, engine=engine), tmp_path / "out.zarr")
    for step in ("Pass 1 of 2 (fill_holes)", "Pass 2 of 2 (label)", "Exporting"):
        assert (step, 1.0) in seen


def test_a_cancelled_pass_leaves_nothing_and_the_next_export_finishes_it(
    source, engine, gate, tmp_path
):
    def held_up(block):
        gate.enter(block)
        return block

    cells = cp.Pipeline(source, [ops.wrap(held_up, 0), *CHAIN], 8, engine=engine)
    job = Export(cells, tmp_path / "out.zarr", Options(verify_chunks=0))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(job.run)
        wait_until(lambda: job.progress.step == "Pass 1 of 1 (label)")
        job.cancel()
        with pytest.raises(cp.Cancelled):
            running.result(TIMEOUT)
    assert [each.name for each in tmp_path.iterdir()] == ["source.zarr"]
    gate.open()
    path = cp.export(cells, tmp_path / "out.zarr", verify_chunks=2)
    np.testing.assert_array_equal(levels_of(path)[0], LABELS)


def smeared(block):
    return ndimage.maximum_filter(block, 3)


def test_seams_are_found_before_the_pass_or_else_after_it(source, engine, tmp_path, surveyed):
    wrong = ops.wrap(smeared, 0)
    before = cp.Pipeline(source, [wrong, ops.Threshold("50%"), ops.Label()], 8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="smeared leaves seams"):
        cp.export(before, tmp_path / "out.zarr", box=END)
    assert cp.verify(before, box=END).fault == "smeared"
    right = cp.Pipeline(source, [ops.wrap(smeared, 1), *CHAIN], 8, engine=engine)
    assert cp.verify(right, box=END)
    thin = cp.open(np.stack([ARRAY] * 3), chunks=8)
    sized = cp.Pipeline(thin, [wrong, ops.Threshold(230), ops.SizeFilter(2)], 8, engine=engine)
    assert cp.verify(sized, box=1).fault == "smeared"
    assert not surveyed

    after = cp.Pipeline(source, [*CHAIN, wrong], 8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="smeared leaves seams"):
        cp.export(after, tmp_path / "out.zarr")
    assert cp.verify(after).fault == "smeared"
    assert cp.verify(cp.Pipeline(source, [*CHAIN, ops.wrap(smeared, 1)], 8, engine=engine))
    assert [each.name for each in tmp_path.iterdir()] == ["source.zarr"]


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_change_far_from_the_box_is_noticed(
    source, server, engine, tmp_path, monkeypatch, is_served, is_finished
):
    cells = cp.Pipeline(
        f"{server.url}/source.zarr" if is_served else source, CHAIN, 8, engine=engine
    )
    path = tmp_path / "out.zarr"
    # The export takes this census over, and must vouch for it all the same.
    cp.measure(cells)
    if is_finished:
        cp.export(cells, path, box=END, **LAYOUT)
    else:
        interrupt(cells, path, monkeypatch)
    zarr.open_array(source)[:8] = 0
    with pytest.raises(cp.ChunkplanError, match="changed"):
        cp.export(cells, path, box=END, **LAYOUT)
    cp.export(cells, path, box=END, overwrite=True, **LAYOUT)
    np.testing.assert_array_equal(levels_of(path)[0], ndimage.label(LABELS[8:])[0][40:])


def test_of_a_sample_only_its_own_chunks_count(make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("chunkplan._graph.sample._MAX_CHUNKS", 2)
    monkeypatch.setattr("chunkplan._graph.sample._MAX_VOXELS_PER_CHANNEL", 128)
    source = write_source(tmp_path / "source.zarr", noise((64, 64)), (8, 8))
    mask = cp.Pipeline(source, [ops.Threshold("otsu")], 8, engine=make_engine())
    corner = np.s_[:8, :8]
    read = mask.plan(0, corner).stages[0].compute
    sampled = max(read)
    unread = next(each for each in np.ndindex(sampled) if each not in read)
    for chunk, is_noticed in [((0, 0), False), (unread, False), (sampled, True)]:
        zarr.open_array(source).blocks[chunk] = 7
        with pytest.raises(cp.ChunkplanError, match="changed") if is_noticed else nullcontext():
            cp.export(mask, tmp_path / "out.zarr", box=corner)


def test_it_resumes_on_another_engine_with_the_same_ids(
    source, cells, make_engine, tmp_path, monkeypatch, surveyed
):
    interrupt(cells, tmp_path / "out.zarr", monkeypatch)
    again = cp.Pipeline(source, CHAIN, 8, engine=make_engine())
    rows = rows_of(again, tmp_path / "out.zarr", box=END, **LAYOUT)
    assert {"Pass 1", "Finished"} <= set(rows)
    assert len(surveyed) == TILES
    path = cp.export(again, tmp_path / "out.zarr", box=END, **LAYOUT)
    np.testing.assert_array_equal(levels_of(path)[0], LABELS[END])
    assert again.stats()["label"].blocks < 8


def test_shards_of_another_census_are_not_kept(source, make_engine, tmp_path, monkeypatch, caplog):
    """As when another device rounds otherwise, which no fingerprint shows."""
    interrupt(cp.Pipeline(source, CHAIN, 8, engine=make_engine()), tmp_path / "o.zarr", monkeypatch)
    part = PieceSurvey.part

    def with_no_first_tile(self, chunk, blocks):
        return part(self, chunk, [blocks[0] * (chunk != (0, 0))])

    monkeypatch.setattr(PieceSurvey, "part", with_no_first_tile)
    again = cp.Pipeline(source, CHAIN, 8, engine=make_engine())
    path = cp.export(again, tmp_path / "o.zarr", box=END, **LAYOUT)
    assert "a pass has found something else" in caplog.text
    assert not np.array_equal(again.read(0, END), LABELS[END])
    np.testing.assert_array_equal(levels_of(path)[0], again.read(0, END))


@pytest.mark.parametrize("exports_first", [True, False])
@pytest.mark.parametrize("kind", ["file", "server", "array", "large array"])
def test_an_export_and_its_table_share_one_census(
    source, server, engine, tmp_path, monkeypatch, surveyed, kind, exports_first
):
    if kind == "large array":
        monkeypatch.setattr("chunkplan._formats.arrays.ArraySource.may_be_edited", lambda _: True)
    target = {"file": source, "server": f"{server.url}/source.zarr"}.get(kind, ARRAY)
    cells = cp.Pipeline(target, CHAIN, 8, engine=engine)
    if exports_first:
        cp.export(cells, tmp_path / "out.zarr")
    table = cp.measure(cells)
    path = cp.export(cells, tmp_path / "out.zarr")
    assert len(surveyed) == TILES
    np.testing.assert_array_equal(levels_of(path)[0], LABELS)
    np.testing.assert_array_equal(table["num_pixels"], np.bincount(LABELS.ravel())[1:])
    assert not cells.awaits_census


@pytest.mark.parametrize("kind", ["file", "server", "array"])
def test_a_table_after_an_edit_is_of_the_new_voxels(source, server, engine, tmp_path, kind):
    array = ARRAY.copy()
    target = {"file": source, "server": f"{server.url}/source.zarr"}.get(kind, array)
    cells = cp.Pipeline(target, CHAIN, 8, engine=engine)
    cp.export(cells, tmp_path / "out.zarr")
    cp.measure(cells, box=END)
    array[:8] = zarr.open_array(source)[:8] = 0
    ids = np.unique(ndimage.label(LABELS[8:])[0][40:])[1:]
    np.testing.assert_array_equal(cp.measure(cells, box=END)["label"], ids)


def test_labels_go_into_their_image_and_share_the_census(engine, tmp_path, surveyed):
    image = cp.export(cp.Pipeline(ARRAY, engine=engine), tmp_path / "image.ome.zarr", levels=2)
    cells = cp.Pipeline(str(image), CHAIN, 8, engine=engine)
    path = cp.export(cells, image / "labels/nuclei")
    np.testing.assert_array_equal(levels_of(path)[0], LABELS)
    assert len(cp.measure(cells, cells.source)) == LABELS.max()
    assert len(surveyed) == TILES


def test_ids_go_into_a_tiff_unless_they_need_64_bits(
    source, engine, tmp_path, monkeypatch, surveyed
):
    path = cp.export(cp.Pipeline(source, CHAIN, 8, engine=engine), tmp_path / "out.ome.tif")
    np.testing.assert_array_equal(tifffile.imread(path), LABELS)

    monkeypatch.setattr("chunkplan._graph.objects.census.FIRST_ID", 2**53)
    wide = cp.Pipeline(source, CHAIN, 8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="uint64"):
        cp.export(wide, tmp_path / "wide.ome.tif")
    assert len(surveyed) == TILES
    levels = levels_of(cp.export(wide, tmp_path / "wide.ome.zarr", levels=2))
    np.testing.assert_array_equal(levels[0], np.where(LABELS, LABELS + np.int64(2**53 - 1), 0))
    assert np.isin(levels[1], levels[0]).all()


def test_labels_and_intensity_may_be_of_other_engines_and_have_names(make_engine):
    first, second = make_engine(), make_engine(fuse=False)
    cp.Pipeline(ARRAY, CHAIN, name="it", engine=first)
    cp.Pipeline(ARRAY[::-1], name="it", engine=second)
    labels, image = (cp.Pipeline("dataset://it", engine=each) for each in (first, second))
    ids = np.arange(1, LABELS.max() + 1)
    sums = cp.measure(labels, image)["intensity_sum"]
    np.testing.assert_array_equal(sums, ndimage.sum_labels(ARRAY[::-1], LABELS, ids))
    cp.Pipeline(ARRAY, name="it", engine=second)
    sums = cp.measure(labels, image)["intensity_sum"]
    np.testing.assert_array_equal(sums, ndimage.sum_labels(ARRAY, LABELS, ids))


def test_measure_shows_its_passes_only_in_a_terminal(cells, capsys, monkeypatch):
    cp.measure(cells, box=END)
    assert capsys.readouterr() == ("", "")
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    cp.measure(cells)
    assert re.search(r"Pass 1  measure, over 1 chunk.*━", capsys.readouterr().err, re.DOTALL)
