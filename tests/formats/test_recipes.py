"""Sources in recipes."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import chunkplan as cp
from chunkplan import ops
from chunkplan._formats.overrides import Rearranged
from chunkplan._pipeline import recipe
from tests.formats.writers import DATA, write_ome
from tests.support.networks import convolutions

SAMPLES = Path(__file__).parents[1] / "pipeline/recipe/version1"
STACK = DATA[:, :2].swapaxes(0, 1)


class Batched(cp.Op):
    batch = 2

    def apply(self, block):
        return block


@pytest.fixture
def project(tmp_path, monkeypatch):
    (data := tmp_path / "project/data").mkdir(parents=True)
    with h5py.File(data / "cells.h5", "w") as file:
        file["raw/stack"], file["other"] = STACK, DATA[0]
    for name, plane in zip("ab", DATA[0], strict=False):
        tifffile.imwrite(data / f"{name}.tif", plane)
    monkeypatch.chdir(data.parent)
    return data.parent


def ome(**options):
    return cp.open(write_ome("data/cells.zarr", "0.5"), **options)


def labels_over_time():
    like = cp.open(DATA, axes="tzyx", voxel_size=(5, 1, 1, 1), units=("s", None, None, None))
    return Rearranged(cp.open("data/cells.h5/other", kind="label"), "tzyx", like=like.info())


SOURCES = {
    "in a container": lambda: cp.open("data/cells.h5/raw/stack"),
    "a list": lambda: cp.open([Path("data/b.tif"), "data/a.tif"]),
    "a glob": lambda: cp.open("data/*.tif"),
    "a file URL": lambda: cp.open(Path("data/a.tif").absolute().as_uri()),
    "overrides": lambda: ome(
        axes="ctyx", voxel_size=3, units="um", chunks=5, kind="label", forbidden_is_empty=True
    ),
    "overrides in turn": lambda: cp.open(cp.open(ome(axes="tzyx"), axes="zcyx"), voxel_size=2),
    "no units": lambda: ome(units=(None, None, None)),
    "a channel": lambda: ome(voxel_size=2, channel=1),
    "colours last": lambda: ome(order="zyxc"),
    "a moved layer": lambda: cp.open(
        ome(channel=1), "zyx", (1, 2, 4), ("mm", None, "m"), offset=(5, 6, 7)
    ),
    "a renamed layer": lambda: cp.open(ome(channel=1), "cyx"),
    "a channel of that": lambda: cp.open(ome(channel=1), "cyx", channel=3),
    "labels over time": labels_over_time,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_comes_back_after_its_folder_has_moved(kind, project, engine, monkeypatch):
    pipeline = cp.Pipeline(source := SOURCES[kind](), engine=engine)
    monkeypatch.chdir(project.parent)
    pipeline.save(project / "r.yaml")
    expected, script = pipeline.read(), {}
    exec(recipe.as_python(pipeline), script)
    np.testing.assert_array_equal(cp.Pipeline(script["pipeline"], engine=engine).read(), expected)
    copied, original = (cp.Pipeline(each, [Batched()]) for each in (script["pipeline"], pipeline))
    assert all(copied.info(level) == original.info(level) for level in range(original.num_levels))
    shutil.copytree(project, "moved")
    (project / "data").rename(project / "gone")
    loaded = cp.Pipeline.load("moved/r.yaml", engine)
    assert loaded.source.infos == source.infos
    assert loaded.source.forbidden_is_empty == source.forbidden_is_empty
    np.testing.assert_array_equal(loaded.read(), expected)


def test_the_files_of_version_1(project, engine, read):
    loaded = recipe.read(shutil.copy(SAMPLES / "files.yaml", project), cp.Pipeline)
    source, (add, mask) = loaded.open_source(engine), (step.op for step in loaded.steps(engine))
    info = source.info()
    assert (info.voxel_size, info.offset, info.units) == ((2, 0.5, 0.5), (10, 0, 0), ("µm",) * 3)
    assert (info.chunks[1:], mask.mask.info().kind) == ((4, 4), "mask")
    np.testing.assert_array_equal(read(source), STACK[:, 1])
    np.testing.assert_array_equal(read(add.other), DATA[0, [1, 0]])
    np.testing.assert_array_equal(read(mask.mask), [DATA[0, 0].T] * 2)


def test_second_inputs_warps_and_models_move_with_the_recipe(project, engine):
    (project / "recipes").mkdir()
    convolutions(project / "net.onnx", ndim=2, channels=(1, 1), pads=1)
    chain = [ops.Add("data/b.tif"), ops.Model("net.onnx", halo=1)]
    cp.Pipeline("warp://data/a.tif?affine=1,0,2,0,1,0", chain, engine=engine).save("recipes/r.yaml")
    moved = shutil.copytree(project, project.parent / "moved")
    loaded = cp.Pipeline.load(moved / "recipes/r.yaml", engine)
    assert loaded.ops == (ops.Add(str(moved / "data/b.tif")), ops.Model(moved / "net.onnx", halo=1))
    assert loaded.root.origin.target == str(moved / "data/a.tif")
    assert loaded.source.ops == (ops.Warp(None, [[1, 0, 2], [0, 1, 0]]),)


def test_far_data_has_an_absolute_path_and_links_do_not_matter(project, engine, tmp_path):
    (far := tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "link").symlink_to(project)
    pipeline = cp.Pipeline(tmp_path / "link/data/a.tif", engine=engine)

    def saved_in(folder):
        pipeline.save(folder / "r.yaml")
        return (folder / "r.yaml").read_text("utf-8")

    assert f"source: {tmp_path.as_posix()}/link/data/a.tif" in saved_in(far)
    for folder in (project, tmp_path / "link"):
        assert "source: data/a.tif" in saved_in(folder)


@pytest.mark.parametrize("name", ["~a.tif", " a.tif", "'a.tif'", "a: #b.tif", "010", "é[1].tif"])
def test_an_awkward_file_name_comes_back(name, project, engine):
    shutil.copy("data/b.tif", project / name)
    cp.Pipeline(project / name, engine=engine).save("r.yaml")
    np.testing.assert_array_equal(cp.Pipeline.load("r.yaml", engine).read(), DATA[0, 1])


@pytest.mark.parametrize(
    "path", [r"data\a.tif", r".\data\a.tif", "../project/data/a.tif", "~/a.tif"]
)
def test_a_path_as_people_type_it(path, project, engine, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(project / "data"))
    monkeypatch.chdir(project.parent)
    (project / "r.yaml").write_text(f"version: 1\nsource: {path}")
    loaded = cp.Pipeline.load(project / "r.yaml", engine)
    np.testing.assert_array_equal(loaded.read(), DATA[0, 0])


def test_a_url_is_saved_unless_it_may_hold_a_secret(server, engine, tmp_path):
    write_ome(tmp_path / "a.zarr", "0.5")
    url = f"{server.url}/a.zarr"
    cp.Pipeline(url, engine=engine).save(tmp_path / "r.yaml")
    assert cp.Pipeline.load(tmp_path / "r.yaml", engine).source.is_remote
    for secret in (f"{url}?token=hunter2", url.replace("://", "://me:hunter2@")):
        pipeline = cp.Pipeline(secret, engine=engine)
        with pytest.raises(
            cp.ChunkplanError, match=r"may be a secret.*with_source=False"
        ) as raised:
            pipeline.save(tmp_path / "r.yaml")
        assert "may be a secret" in recipe.why_unsaveable(ops.Add(secret))
        assert "hunter2" not in str(raised.value) + recipe.as_python(pipeline)


@pytest.mark.parametrize(("units", "line"), [("um.", 4), ("\n    - um\n    - um.\n    - um", 6)])
def test_a_slip_in_a_unit_is_named_at_its_line(tmp_path, units, line):
    (tmp_path / "a.yaml").write_text(
        f"version: 1\nsource:\n  path: synthetic://cells?shape=8,8,8\n  units: {units}\n"
        "ops:\n  - invert\n  - gaussian: {sigma: 2 um}\n"
    )
    with pytest.raises(cp.ChunkplanError, match=rf"line {line}: the unit 'um\.' is not a known"):
        cp.Pipeline.load(tmp_path / "a.yaml")
    with pytest.raises(cp.ChunkplanError, match=r"the unit 'um\.' is not a known length"):
        cp.Pipeline(cp.open(DATA, units="um."), [cp.ops.Gaussian("2 um")])
