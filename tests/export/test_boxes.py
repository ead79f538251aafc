"""An export of a box looks at the files that the box is made from, and at no others."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tensorstore
import zarr

import chunkplan as cp
from chunkplan import ops
from chunkplan._errors import Occupied
from chunkplan._export import resume
from chunkplan._export.provenance import hashed
from tests.export.stores import levels_of, noise, stopped
from tests.export.test_fingerprint import after_a_tick
from tests.export.test_resuming import partial_of

DATA = noise((128, 64))
BOX = np.s_[..., 8:40, 8:16]
LAYOUT = {"chunks": 8, "shards": 8, "levels": 1}
# Voxels in the box, in its halo only, and far from it.
INSIDE = (12, 12)
HALO = (7, 12)
FAR = (120, 60)
STORES = []


def store(create):
    """Register a function that writes `DATA`, and returns a target and a function to write more."""
    STORES.append(create)
    return create


def in_zarr(path, **options):
    return zarr.create_array(path, data=DATA, **{"chunks": (8, 8)} | options).__setitem__


def in_tensorstore(path, driver, shape=(64, 128), **spec):
    """Write with x first, as N5 and precomputed do."""
    spec |= {"driver": driver, "kvstore": f"file://{path}/"}
    if "scale_metadata" not in spec:
        spec["schema"] = {"chunk_layout": {"chunk": {"shape": (8, 8, 1, 1)[: len(shape)]}}}
    array = tensorstore.open(spec, create=True, dtype="uint16", shape=shape).result()
    plane = array[(..., *[0] * (len(shape) - 2))].T
    plane.write(DATA).result()
    return lambda index, value: plane[index].write(value).result()


@store
def zarr_v3(path):
    return path, in_zarr(path)


@store
def zarr_v2(path):
    return path, in_zarr(path, zarr_format=2)


@store
def sharded_zarr(path):
    return path, in_zarr(path, chunks=(4, 4), shards=(8, 8))


@store
def zarr_with_a_filter(path):
    import numcodecs

    return path, in_zarr(path, zarr_format=2, filters=[numcodecs.Delta("u2")])


@store
def zarr_object(path):
    write = in_zarr(path)
    return zarr.open_array(path), write


@store
def zarr_in_dask(path):
    write = in_zarr(path)
    return da.from_zarr(path), write


@store
def zarr_in_tensorstore(path):
    write = in_zarr(path)
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result(), write


@store
def transposed_channel(path):
    array = zarr.create_array(path, data=np.stack([DATA.T] * 2), chunks=(1, 8, 8))
    source = cp.open(path, axes="cxy", channel=1, order="yx")
    return source, lambda index, value: array.__setitem__((1, *index[::-1]), value)


@store
def n5(path):
    return path, in_tensorstore(path / "s0", "n5")


@store
def n5_channels(path):
    in_tensorstore(path / "c0/s0", "n5")
    return path, in_tensorstore(path / "c1/s0", "n5")


@store
def precomputed(path):
    return path, in_tensorstore(path, "neuroglancer_precomputed", (64, 128, 1, 1))


@store
def sharded_precomputed(path):
    sharding = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity"}
    sharding |= {"preshift_bits": 0, "minishard_bits": 1, "shard_bits": 6}
    scale = {"chunk_size": [8, 8, 1], "sharding": sharding}
    driver = "neuroglancer_precomputed"
    return path, in_tensorstore(path, driver, (64, 128, 1, 1), scale_metadata=scale)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.fixture
def smooth(make_engine):
    """Each on an engine of its own, as in a new process."""
    return lambda target, chunks=8: cp.Pipeline(target, [ops.Mean(3)], chunks, engine=make_engine())


@pytest.fixture
def touched(monkeypatch, path):
    """The files of the store whose status is asked for, or that are listed."""
    seen = set()
    stat = os.stat
    scandir = os.scandir

    def noted(each):
        if not isinstance(each, int) and os.fsdecode(each).startswith(str(path)):
            seen.add(os.fsdecode(each))
        return each

    class Listing(contextlib.AbstractContextManager):
        def __init__(self, folder):
            self.entries = scandir(folder)

        def __iter__(self):
            return self

        def __next__(self):
            return noted(next(self.entries))

        def __exit__(self, *_):
            self.entries.close()

    def files():
        return {Path(each) for each in list(seen) if Path(each).is_file()}

    monkeypatch.setattr(os, "stat", lambda each, **options: stat(noted(each), **options))
    monkeypatch.setattr(os, "scandir", Listing)
    files.clear = seen.clear
    return files


@pytest.mark.parametrize("create", STORES)
def test_only_the_files_of_the_box_and_its_halo_count(create, path, out, smooth, touched):
    target, write = create(path)
    stored = sum(each.is_file() for each in path.rglob("*"))
    touched.clear()
    cp.export(smooth(target), out, box=BOX, **LAYOUT)
    write(FAR, 999)
    cp.export(smooth(target), out, box=BOX, **LAYOUT)
    assert len(touched()) < stored / 3
    write(HALO, 999)
    with pytest.raises(Occupied, match="has changed"):
        cp.export(smooth(target), out, box=BOX, **LAYOUT)


@pytest.mark.parametrize("when", ["resuming", "finished", "committing"])
@pytest.mark.parametrize("change", ["edited", "gone", "new", "metadata", "far"])
def test_a_change_to_the_box_s_files_is_noticed(path, out, smooth, monkeypatch, when, change):
    write = in_zarr(path)
    write(np.s_[:8, :8], 0)
    happen = {
        "edited": lambda: write(HALO, 999),
        "gone": (path / "c/0/1").unlink,
        "new": lambda: write((7, 7), 999),
        "metadata": lambda: zarr.open_array(path).attrs.update(note=1),
        "far": lambda: write(FAR, 999),
    }[change]
    if when == "committing":
        # It is called once every shard is written.
        channels_of = resume.channels_of
        monkeypatch.setattr(resume, "channels_of", lambda *a: (happen(), channels_of(*a))[1])
    else:
        export = cp.export if when == "finished" else lambda *a, **k: stopped(monkeypatch, *a, **k)
        export(smooth(path), out, box=BOX, **LAYOUT)
        happen()
    refused = pytest.raises(cp.ChunkplanError, match=r"has changed since|source changed while")
    with contextlib.nullcontext() if change == "far" else refused:
        cp.export(smooth(path), out, box=BOX, **LAYOUT)


def test_a_precomputed_chunk_that_appears_under_another_name_is_noticed(path, out, smooth):
    precomputed(path)
    (chunk := path / "1_1_1/8-16_8-16_0-1").unlink()
    cp.export(smooth(path), out, box=BOX, **LAYOUT)
    chunk.with_suffix(".gz").touch()
    with pytest.raises(Occupied, match="has changed"):
        cp.export(smooth(path), out, box=BOX, **LAYOUT)


@pytest.mark.parametrize("change", ["edited", "gone"])
def test_a_held_chunk_whose_file_has_changed_is_not_exported(tmp_path, path, out, smooth, change):
    write = in_zarr(path)
    p = smooth(path)
    p.read(0, BOX)
    after_a_tick(tmp_path)
    write(INSIDE, 999) if change == "edited" else (path / "c/1/1").unlink()
    cp.export(p, out, box=BOX, **LAYOUT)
    np.testing.assert_array_equal(levels_of(out)[0], smooth(path).read(0, BOX))


def test_only_the_level_that_is_read_counts(path, out, engine, touched):
    cp.export(cp.Pipeline(DATA, engine=engine), path, ome_version="0.4", chunks=8, levels=2)
    touched.clear()
    cp.export(cp.Pipeline(path, engine=engine), out, level=1)
    # Opening an array looks at its metadata and at its first chunk.
    assert sum(path / "0" in each.parents for each in touched()) <= 2
    zarr.open_array(path / "1")[-1, -1] = 999
    with pytest.raises(Occupied, match="has changed"):
        cp.export(cp.Pipeline(path, engine=engine), out, level=1)


def test_a_subsampled_level_counts_by_the_stored_chunks_under_it(path, out, engine):
    array = zarr.create_array(path, shape=(2048, 2048), chunks=(128, 128), dtype="u2")

    def export():
        cp.export(cp.Pipeline(path, engine=engine), out, level=1, box=np.s_[512:520, 512:520])

    export()
    array[515, 515] = 9
    export()
    array[1030, 1030] = 9
    with pytest.raises(Occupied, match="has changed"):
        export()


def test_it_resumes_in_chunks_that_reach_other_files(path, out, smooth, monkeypatch):
    write = in_zarr(path)
    stopped(monkeypatch, smooth(path, 8), out, box=BOX, **LAYOUT)
    cp.export(smooth(path, 16), out, box=BOX, **LAYOUT)
    cp.export(p := smooth(path, 8), out, box=BOX, **LAYOUT)
    assert not any(each.blocks for each in p.stats().values())
    with pytest.raises(Occupied, match="another box"):
        cp.export(smooth(path), out, box=np.s_[64:72, :8], **LAYOUT)
    write(INSIDE, 999)
    with pytest.raises(Occupied, match="has changed"):
        cp.export(smooth(path, 8), out, box=BOX, **LAYOUT)


def test_another_store_is_refused_without_being_listed(tmp_path, path, out, smooth, touched):
    in_zarr(tmp_path / "first")
    in_zarr(path)
    cp.export(smooth(tmp_path / "first"), out, box=BOX, **LAYOUT)
    touched.clear()
    with pytest.raises(Occupied, match="its source is another"):
        cp.export(smooth(path), out, box=BOX, **LAYOUT)
    assert len(touched()) < 30


def test_a_further_input_counts_by_its_box_too(path, out, engine, touched):
    write = in_zarr(path)
    touched.clear()
    cp.export(cp.Pipeline(DATA, [ops.Add(path)], 8, engine=engine), out, box=BOX)
    assert len(touched()) < 30
    write(INSIDE, 999)
    with pytest.raises(Occupied, match="has changed"):
        cp.export(cp.Pipeline(DATA, [ops.Add(path)], 8, engine=engine), out, box=BOX)


@pytest.mark.parametrize("reader", ["warp", "own op", "dask"])
def test_every_file_counts_if_something_may_read_anywhere(path, out, engine, reader):
    write = in_zarr(path)
    source = cp.open(path)
    array = zarr.open_array(path)
    field = cp.open(np.full((2, *DATA.shape), 40, np.float32), axes="cyx")

    def export():
        steps = {
            "warp": lambda: [ops.Warp(field), ops.Add(source)],
            "own op": lambda: [ops.wrap(lambda block: block + array[FAR], 0)],
            "dask": lambda: [ops.Add(da.from_zarr(path)[::-1, ::-1])],
        }[reader]()
        cp.export(cp.Pipeline(source, steps, 8, engine=engine), out, box=BOX)

    export()
    write(FAR, 999)
    with pytest.raises(Occupied, match="its source is another, or has changed"):
        export()


def sources_of_0_1_0(path):
    """Hash an array's folder as 0.1.0 did, by all of its files."""
    total = 0
    for file in filter(Path.is_file, path.rglob("*")):
        status = file.stat()
        line = f"/{file.relative_to(path).as_posix()}\0{status.st_size} {status.st_mtime_ns}"
        total += int.from_bytes(hashlib.sha256(line.encode()).digest())
    return hashed([hashed({"files": [hashed([[str(path), f"{total % 2**256:x}"]]), ""]})])


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_box_that_0_1_0_exported_is_known_by_all_of_its_source(
    path, out, smooth, monkeypatch, is_finished
):
    in_zarr(path)
    if is_finished:
        cp.export(smooth(path), out, box=BOX, **LAYOUT)
        file = out / "zarr.json"
        content = json.loads(file.read_text())
        key = content["attributes"]["chunkplan"]["key"]
    else:
        stopped(monkeypatch, smooth(path), out, box=BOX, **LAYOUT)
        file = partial_of(out) / "export.json"
        content = json.loads(file.read_text())
        key = content["key"]
    del key["spans"]
    key["sources"] = sources_of_0_1_0(path)
    file.write_text(json.dumps(content))
    far = path / "c/15/7"
    times = far.stat()
    os.utime(far, ns=(0, 0))
    with pytest.raises(Occupied, match="has changed"):
        cp.export(smooth(path), out, box=BOX, **LAYOUT)
    os.utime(far, ns=(times.st_atime_ns, times.st_mtime_ns))
    cp.export(smooth(path), out, box=BOX, **LAYOUT)
    np.testing.assert_array_equal(levels_of(out)[0], smooth(path).read(0, BOX))


@pytest.mark.parametrize("spans", [[], {"a": 1}, "huge"], ids=str)
def test_damaged_spans_are_those_of_another_source(path, out, smooth, monkeypatch, spans):
    write = in_zarr(path)
    stopped(monkeypatch, smooth(path), out, box=BOX, **LAYOUT)
    write(INSIDE, 999)
    state = json.loads((file := partial_of(out) / "export.json").read_text())
    huge = {name: [[0, 0], [2**40, 2**40]] for name in state["key"]["spans"]}
    state["key"]["spans"] = huge if spans == "huge" else spans
    file.write_text(json.dumps(state))
    with pytest.raises(Occupied, match="its source is another"):
        cp.export(smooth(path), out, box=BOX, **LAYOUT)
