"""Exports that 0.1.0 left unfinished keep their shards, unless those may be of something else."""

import json
import os
import random
import shutil

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._errors import Occupied
from chunkplan._export.provenance import fingerprint
from tests.export.stores import assert_holds, ome_of
from tests.export.test_resuming import VERSION1, partial_of
from tests.export.version1 import pipelines
from tests.export.version1.pipelines import LAYOUT, VOXELS

SHIFTED = np.pad(VOXELS[:, 1:], ((0, 0), (0, 1)), "edge").astype(np.float32)
GENERATOR = random.Random(0)


@pytest.fixture
def unfinished(tmp_path):
    def copy(name):
        out = tmp_path / f"{name}.ome.zarr"
        shutil.copytree(VERSION1 / partial_of(out).name, partial_of(out))
        return out

    return copy


@pytest.fixture
def finish(unfinished, engine, report):
    """It returns the export, and what that printed, on one line."""

    def run(name, *arguments):
        p = cp.Pipeline(VOXELS, getattr(pipelines, name)(*arguments), 16, engine=engine)
        text = report(p, out := unfinished(name), **LAYOUT)
        return out, " ".join(text.split())

    return run


def inodes(folder):
    return {each.stat().st_ino for each in folder.rglob("*") if each.is_file()}


def assert_keeps_its_shards(p, out, tmp_path):
    (image,) = (each for each in partial_of(out).glob("image-*") if each.is_dir())
    # With a second link, no new file can get the inode of a shard that was deleted.
    kept = inodes(shutil.copytree(image, tmp_path / "links", copy_function=os.link))
    assert len(kept) == 2
    assert kept <= inodes(cp.export(p, out, **LAYOUT))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("with_class", np.minimum(VOXELS, 300).astype(np.int32) * 2),
        ("with_function", np.minimum(VOXELS, 300) + 10),
        ("with_kernel", SHIFTED + 3),
    ],
)
def test_an_unchanged_op_of_ones_own_keeps_the_shards(unfinished, engine, tmp_path, name, expected):
    p = cp.Pipeline(VOXELS, getattr(pipelines, name)(), 16, engine=engine)
    assert_keeps_its_shards(p, out := unfinished(name), tmp_path)
    assert_holds(out, [expected])


# These leave the first shard as it is, so a sample of the shards would not notice them.
@pytest.mark.parametrize(
    ("name", "value"), [("LIMIT", 400), ("capped", lambda block: block.clip(None, 400))]
)
def test_a_changed_global_or_helper_starts_it_again(finish, monkeypatch, name, value):
    monkeypatch.setattr(pipelines, name, value)
    out, text = finish("with_class")
    assert "again, as something that the code of its ops refers to has changed" in text
    assert_holds(out, [np.minimum(VOXELS, 400).astype(np.int32) * 2])


def test_a_changed_closure_starts_it_again(finish):
    out, text = finish("with_function", 6)
    assert "again, as something that the code of its ops refers to has changed" in text
    assert_holds(out, [np.minimum(VOXELS, 300) + 12])


def test_a_changed_global_of_a_kernel_starts_it_again(finish, monkeypatch):
    monkeypatch.setattr(pipelines, "FLOOR", 9)
    out, text = finish("with_kernel")
    assert "again, as its recipe or something that a kernel refers to has changed" in text
    assert_holds(out, [np.maximum(SHIFTED, 9) + 3])


def by_environment(block):
    return block.clip(None, int(os.environ.get("NO_SUCH_LIMIT", "300")))


def by_import(block):
    from tests.export.version1.pipelines import LIMIT

    return block.clip(None, LIMIT)


def by_file(block):
    return block.clip(None, np.load("limit.npy"))


def by_generator(block):
    return block.clip(None, GENERATOR.randint(300, 300))


@pytest.mark.parametrize(
    ("helper", "what"),
    [
        (by_environment, "the environment variables that by_environment reads"),
        (by_import, "the module tests.export.version1.pipelines, which by_import imports,"),
        (by_file, "a file that by_file names"),
        (by_generator, "a random.Random that an op refers to"),
    ],
)
def test_what_0_1_0_did_not_record_is_named(finish, monkeypatch, tmp_path, helper, what):
    monkeypatch.chdir(tmp_path)
    np.save("limit.npy", np.uint16(300))
    monkeypatch.setattr(pipelines, "capped", helper)
    _, text = finish("with_function")
    assert f"again, as 0.1.0 began it, and a change to {what} cannot be ruled out" in text


def test_another_parameter_is_refused_and_discards_nothing(finish, tmp_path):
    with pytest.raises(Occupied, match="unfinished export, but its recipe is another"):
        finish("with_class", 3)
    assert len(list(tmp_path.glob("*.partial/image-*/0/c/*/0"))) == 2


def test_a_precomputed_source_keeps_the_shards_and_gets_its_offset(unfinished, engine, tmp_path):
    volume = pipelines.write_precomputed(tmp_path / "volume")
    p = cp.Pipeline(volume, [cp.ops.Scale(2)], 16, engine=engine)
    # The stored hash of the source is of its files' paths and times.
    file = partial_of(out := unfinished("precomputed")) / "export.json"
    state = json.loads(file.read_text())
    state["key"]["sources"] = fingerprint(p, as_version_1=True).sources
    file.write_text(json.dumps(state))
    with pytest.raises(Occupied, match="its recipe is another"):
        cp.export(cp.Pipeline(volume, [cp.ops.Scale(3)], 16, engine=engine), out, **LAYOUT)
    assert_keeps_its_shards(p, out, tmp_path)
    assert_holds(out, [VOXELS[None, None].astype(np.float32) * 2])
    (dataset,) = ome_of(out)["multiscales"][0]["datasets"]
    assert dataset["coordinateTransformations"][1]["translation"] == [0, 140, 2, 2]


def test_a_source_that_is_an_exported_mask_keeps_the_shards(unfinished, engine, tmp_path):
    p = cp.Pipeline(VERSION1 / "mask.ome.zarr", [cp.ops.Cast("uint16")], 16, engine=engine)
    file = partial_of(out := unfinished("of_mask")) / "export.json"
    state = json.loads(file.read_text())
    state["key"]["sources"] = fingerprint(p, as_version_1=True).sources
    file.write_text(json.dumps(state))
    assert_keeps_its_shards(p, out, tmp_path)
    assert_holds(out, [(VOXELS >= 100).astype(np.uint16)])
