"""`chunkplan measure`, `export --table` and the files that they write."""

import ast
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage

import chunkplan as cp
from chunkplan._export.table import save_table
from chunkplan._graph.objects.census import PieceSurvey
from tests.export.stores import levels_of, write_source

NAMES = ["DAPI", "=1+1", 'a,"b"', "µ"]
IMAGE = np.random.default_rng(0).random((4, 20, 30)).astype(np.float32)
LABELS = ndimage.label(IMAGE[0] >= 0.625)[0]
IDS = np.arange(1, LABELS.max() + 1)
OPS = ("--op", "select_channel:DAPI", "--op", "threshold:0.625")


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("in.ome.tif", IMAGE, metadata={"axes": "CYX", "Channel": {"Name": NAMES}})
    return lambda *arguments: run(*arguments, "--device", "cpu")


def read(path):
    if path.endswith(".parquet"):
        return pd.read_parquet(path)
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        names, *rows = csv.reader(file)
    return pd.DataFrame([list(map(ast.literal_eval, row)) for row in rows], columns=names)


def files():
    return sorted(each.name for each in Path().iterdir())


@pytest.mark.parametrize("name", ["cells.csv", "cells.parquet"])
def test_every_channel_of_the_source_is_measured(command, name):
    status, printed, _ = command("measure", "in.ome.tif", name, *OPS)
    assert status == 0
    assert "Pass 1  label, over 1 chunk" in printed
    assert printed.splitlines()[-1].startswith(f"Wrote {len(IDS)} objects to ")
    table = read(name)
    for channel, image in zip(NAMES, IMAGE, strict=True):
        means = ndimage.mean(image.astype(float), LABELS, IDS)
        np.testing.assert_allclose(table[f"intensity_mean-{channel}"], means, rtol=1e-12)
    exact = cp.measure(cp.open(LABELS, kind="label"), "in.ome.tif")
    pd.testing.assert_frame_equal(table, exact, check_exact=True, check_dtype=False)


def test_stored_labels_in_another_image_with_a_box_and_a_calibration(command):
    ids = np.where(LABELS, LABELS.astype(np.uint64) + np.uint64(2**63), np.uint64(0))
    write_source("labels.zarr", ids, (8, 8))
    write_source("image.zarr", IMAGE[1], (8, 8))
    status, _, errors = command("measure", "labels.zarr", "t.csv")
    assert (status, "--kind label" in errors) == (1, True)
    options = ("--kind", "label", "--intensity", "image.zarr", "--voxel-size", "2", "--box", "10:")
    assert command("measure", "labels.zarr", "t.csv", *options)[0] == 0
    table = read("t.csv")
    inside = np.unique(LABELS[10:])[1:]
    assert table["label"].tolist() == [2**63 + int(each) for each in inside]
    np.testing.assert_array_equal(table["area"], 4 * np.bincount(LABELS[10:].ravel())[inside])
    highs = ndimage.maximum(IMAGE[1, 10:], LABELS[10:], inside)
    np.testing.assert_array_equal(table["intensity_max"], highs)


def test_a_source_on_another_grid_gives_no_intensities_and_no_objects_only_columns(command):
    chain = (*OPS[:2], "--op", "downsample:2", "--op", "threshold:5")
    for name in ("t.csv", "t.parquet"):
        status, printed, errors = command("measure", "in.ome.tif", name, *chain)
        assert (status, "Wrote 0 objects" in printed, "no intensities" in errors) == (0, True, True)
        assert (list(read(name))[::8], len(read(name))) == (["label", "stop-x"], 0)


def test_one_census_serves_an_export_and_its_table(command, monkeypatch):
    tiles, part = [], PieceSurvey.part
    monkeypatch.setattr(PieceSurvey, "part", lambda *given: tiles.append(1) or part(*given))
    arguments = ("export", "in.ome.tif", "out.zarr", *OPS, "--op", "label", "--table", "t.csv")
    printed = command(*arguments, "--dry-run")[1]
    assert [line.split()[2] for line in printed.splitlines() if "Pass" in line] == [
        "label,",
        "measure,",
    ]
    assert command("measure", "in.ome.tif", "t.csv", *OPS, "--dry-run")[0] == 0
    assert (files(), tiles) == (["in.ome.tif"], [])
    assert command(*arguments)[0] == 0
    assert len(tiles) == 1
    np.testing.assert_array_equal(levels_of("out.zarr")[0], LABELS)
    np.testing.assert_array_equal(read("t.csv")["num_pixels"], np.bincount(LABELS.ravel())[1:])


def test_the_plan_shows_passes(run, command):
    printed = run("plan", "in.ome.tif", *OPS, "--op", "label")[1]
    assert "Pass 1 comes first: label, over 1 chunk, made from 2.4 kB." in printed


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_only_a_table_is_replaced_and_only_if_asked(command, name):
    arguments = ("measure", "in.ome.tif", name, *OPS)
    assert command(*arguments, "--box", ":5")[0] == 0
    status, _, errors = command(*arguments)
    assert (status, "add --overwrite to replace it" in errors) == (1, True)
    assert len(read(name)) < len(IDS)
    assert command(*arguments, "--overwrite")[0] == 0
    assert len(read(name)) == len(IDS)
    Path(name).write_text("sample,dose\n")
    status, _, errors = command(*arguments, "--overwrite")
    assert (status, "never replaced" in errors) == (1, True)
    assert Path(name).read_text() == "sample,dose\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("measure", "in.zarr", "t.xlsx"), "must end in .csv or .parquet"),
        (("measure", "in.zarr", "nowhere/t.csv"), "there is no folder"),
        (("measure", "in.zarr", "in.zarr/t.csv", "--overwrite"), "an input of this pipeline"),
        (("measure", "in.zarr", "t.csv", "--intensity", "small.zarr"), "grids do not match"),
        (("measure", "in.zarr", "t.csv", "--kind", "cells"), "--kind must be"),
        (("export", "in.zarr", "out.zarr", "--table", "t.txt"), "must end in .csv or .parquet"),
        (("export", "in.zarr", "empty", "--table", "empty/t.csv"), "inside the export"),
        (("export", "in.zarr", "out.zarr", "--intensity", "in.zarr"), "give that too"),
        (
            ("export", "in.zarr", "same.zarr", "--table", "t.csv", "--intensity", "same.zarr"),
            "an input of this pipeline",
        ),
    ],
)
def test_mistakes_are_refused_before_any_work(command, monkeypatch, arguments, message):
    for name, array in {"in": IMAGE[0], "same": IMAGE[1], "small": IMAGE[0, :9]}.items():
        write_source(f"{name}.zarr", array, (8, 8))
    Path("empty").mkdir()
    before = files()
    monkeypatch.delattr(PieceSurvey, "part")
    status, _, errors = command(*arguments, *OPS[2:])
    assert status == 1
    assert message in errors
    assert files() == before


def test_a_table_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    save_table(pd.DataFrame({"label": [1]}), path := tmp_path / "t.csv")

    def half_written(self, stream, **_):
        stream.write(b"label\r\n")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", half_written)
    with pytest.raises(cp.ChunkplanError, match="No space left"):
        save_table(pd.DataFrame({"label": [2]}), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "label\n1\n"


def test_names_stay_text_and_apart_whichever_separator_a_spreadsheet_takes(tmp_path):
    names = ["=1+1", "a;=b", "a;'=b", "a\t+b", "a\n@b", 'a\r"-b', "a,=b", 'a"b', "µ"]
    table = pd.DataFrame({f"intensity_sum-{name}": [i] for i, name in enumerate(names)})
    save_table(table, tmp_path / "t.csv")
    for separator in ",;\t":
        with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
    again = pd.read_csv(tmp_path / "t.csv")
    assert [name.replace("'", "") for name in again] == [name.replace("'", "") for name in table]
    assert again.to_numpy().tolist() == table.to_numpy().tolist()
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
