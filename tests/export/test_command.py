import re

import numpy as np
import pytest
import zarr

import chunkplan as cp
from chunkplan._export.job import Export
from chunkplan._export.options import Progress, progress_text
from tests.export.stores import assert_holds, noise, pyramid_of, write_source

ARRAY = noise((16, 24))


@pytest.fixture
def export(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_source(tmp_path / "in.zarr", ARRAY, (8, 8))
    return lambda *arguments: run("export", *arguments, "--device", "cpu")


def test_a_dry_run_shows_the_plan_and_writes_nothing(export, tmp_path):
    status, printed, _ = export("in.zarr", "out.zarr", "--dry-run")
    assert status == 0
    for row in ("Chunks +6 to compute", "Writes +768 B, about", "Time +about", r"Free disk +\d"):
        assert re.search(row, printed)
    assert [each.name for each in tmp_path.iterdir()] == ["in.zarr"]


def test_a_source_with_ops_then_a_recipe_over_it(export, tmp_path):
    options = ("--box", "4:,:", "--pyramid-levels", "2", "--chunks", "4", "--shards", "8x12")
    assert export("in.zarr", "out.zarr", "--op", "threshold:low=100", *options)[0] == 0
    assert_holds("out.zarr", pyramid_of((ARRAY[4:] >= 100).astype(np.uint8), 2, is_sampled=True))
    assert zarr.open_array("out.zarr/0").shards == (8, 12)

    cp.Pipeline.load("out.zarr").save("recipe.yaml")
    status, _, errors = export("recipe.yaml", "out.zarr")
    assert (status, "add --overwrite to replace it" in errors) == (1, True)
    assert export("recipe.yaml", "out.zarr", "--overwrite", "--ome-version", "0.4")[0] == 0
    assert_holds("out.zarr", [(ARRAY >= 100).astype(np.uint8)])
    assert zarr.open_group("out.zarr").metadata.zarr_format == 2


def test_workers_are_started_and_stopped(export):
    assert export("in.zarr", "out.zarr", "--workers", "1")[0] == 0
    assert_holds("out.zarr", [ARRAY])


def test_an_interruption_says_how_to_go_on(export, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Export, "_write_shards", interrupted)
    status, _, errors = export("in.zarr", "out.zarr")
    assert (status, "same command resumes" in errors) == (130, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--workers", "2", "--scheduler", "tcp://127.0.0.1:1"), "not both"),
        (("--workers", "0"), "at least one worker"),
        (("--chunks", "big"), "cannot read --chunks 'big'"),
    ],
)
def test_bad_options_are_named(export, arguments, message):
    status, _, errors = export("in.zarr", "out.zarr", *arguments)
    assert (status, message in errors) == (1, True)


def test_a_terminal_gets_a_bar_and_a_program_gets_silence(engine, tmp_path, capsys, monkeypatch):
    p = cp.Pipeline(ARRAY, engine=engine)
    cp.export(p, tmp_path / "quiet.zarr")
    assert capsys.readouterr() == ("", "")
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    cp.export(p, tmp_path / "shown.zarr")
    assert re.search("━.*Finished: 768 B of 768 B", capsys.readouterr().err)


def test_progress_is_worded_with_rate_and_time_left():
    progress = Progress("Exporting", 2 * 10**9, 8 * 10**9, 2e8)
    assert progress_text(progress) == "Exporting: 2 GB of 8 GB, 200 MB/s, 30 s left"
