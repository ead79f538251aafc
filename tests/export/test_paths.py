"""An export holds no absolute path."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import chunkplan as cp
from chunkplan import ops
from tests.export.stores import files_in, noise
from tests.support.networks import convolutions
from tests.support.packages import installed

ARRAY = noise((8, 8))


class Noted(cp.Op):
    """It holds the path of `image` as text, and looks into the export that it is part of."""

    note: str

    def apply(self, block):
        root = Path(self.note).parents[2]
        assert (root / "out.zarr.partial").is_dir()
        assert not holds(root / "out.zarr.partial", root)
        return block


@pytest.fixture
def image(tmp_path):
    (folder := tmp_path / "alice/data").mkdir(parents=True)
    tifffile.imwrite(folder / "a.tif", ARRAY)
    return folder / "a.tif"


def holds(export, text):
    return any(os.fsencode(text) in content for content in files_in(export).values())


@pytest.mark.parametrize("place", ["out.zarr", "far/down/and/away/out.zarr"])
def test_its_recipe_moves_with_the_data(engine, tmp_path, image, place):
    convolutions(net := image.with_name("net.onnx"), ndim=2, channels=(1, 1), pads=1)
    p = cp.Pipeline(image, [ops.Add(str(image)), ops.Model(net, halo=1)], engine=engine)
    expected = p.read()
    assert not holds(cp.export(p, tmp_path / "alice" / place), tmp_path)
    moved = shutil.move(tmp_path / "alice", tmp_path / "bob")
    np.testing.assert_array_equal(cp.Pipeline.load(moved / place, engine).read(), expected)


def test_outside_the_home_folder_it_does_not_name_the_user(engine, tmp_path, image, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "alice"))
    out = cp.export(cp.Pipeline(image, engine=engine), tmp_path / "scratch/out.zarr")
    assert not holds(out, "alice")
    np.testing.assert_array_equal(cp.Pipeline.load(out, engine).read(), ARRAY)


def test_neither_a_reason_nor_an_unfinished_export_holds_a_path(engine, tmp_path, image):
    with installed(tmp_path, "chunkplan.ops", {"noted": f"{__name__}:Noted"}):
        p = cp.Pipeline(image, [Noted(str(image))], engine=engine)
        out = cp.export(p, tmp_path / "out.zarr")
    assert not holds(out, tmp_path)
    assert "an absolute path held as text" in zarr.open_group(out).attrs["chunkplan"]["left_out"]
