"""A store that goes away or is rewritten while it is open."""

import asyncio
import itertools
import os
import shutil
import subprocess
import sys

import dask.array as da
import h5py
import numcodecs
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray as xr
import zarr

import chunkplan as cp
from chunkplan._formats import tensor
from tests.support.probes import TIMEOUT
from tests.support.reference import noise

OLD = noise((32, 32), np.uint16) + 1
NEW = OLD + 1000
TOP = np.s_[:8]


def in_zarr(path, data, side=8, **options):
    zarr.create_array(path, data=data, chunks=(side, side), overwrite=True, **options)


def in_tensorstore(path, data, side, spec):
    store = tensorstore.open(
        spec | {"kvstore": f"file://{path}/"},
        create=True,
        delete_existing=True,
        dtype=data.dtype,
        shape=data.shape,
        chunk_layout=tensorstore.ChunkLayout(read_chunk_shape=[side, side, 1, 1][: data.ndim]),
    ).result()
    store[...] = data


def in_precomputed(path, data, side=8, sharding=None):
    spec = {"driver": "neuroglancer_precomputed", "scale_metadata": {"sharding": sharding}}
    in_tensorstore(path, data.T[..., None, None], side, spec)


def in_hdf5(path, data, side=8):
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=data, chunks=(side, side), compression="gzip")


SHARDING = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "murmurhash3_x86_128"}
SHARDING |= {"preshift_bits": 0, "minishard_bits": 1, "shard_bits": 2}
STORES = {
    "zarr": in_zarr,
    "zarr v2": lambda *a: in_zarr(*a, zarr_format=2),
    "sharded zarr": lambda *a: in_zarr(*a, shards=(16, 16)),
    "LZ4 zarr": lambda *a: in_zarr(*a, zarr_format=2, compressors=numcodecs.LZ4()),
    "N5": lambda path, data, side=8: in_tensorstore(path, data.T, side, {"driver": "n5"}),
    "precomputed": in_precomputed,
    "sharded precomputed": lambda path, data, side=8: in_precomputed(path, data, side, SHARDING),
}
FILES = {
    "HDF5": in_hdf5,
    "TIFF": lambda path, data, side=8: tifffile.imwrite(
        path, data, rowsperstrip=side, compression="zlib"
    ),
    "uncompressed TIFF": lambda path, data, side=8: tifffile.imwrite(path, data, rowsperstrip=side),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a"


@pytest.fixture(params=["disk", "server"])
def target(request, path):
    return path if request.param == "disk" else f"{request.getfixturevalue('server').url}/a"


def opened(target, engine):
    return cp.Pipeline(cp.open(target, chunks=8), engine=engine)


def rows(p, box=slice(None)):
    return p.read(0, (*[slice(None)] * (len(p.info().shape) - 2), box)).reshape(-1, 32)


def go_empty(path):
    path.rename(path.with_name("away"))
    path.mkdir()


def come_back(path):
    path.rmdir()
    path.with_name("away").rename(path)


def chunk_keys(path):
    names = {"zarr.json", ".zarray", ".zattrs", "attributes.json", "info"}
    files = (each for each in path.rglob("*") if each.is_file() and each.name not in names)
    return sorted(each.relative_to(path.parent).as_posix() for each in files)


@pytest.mark.parametrize("kind", STORES)
def test_a_store_that_has_gone_is_an_error_and_leaves_no_trace(path, target, engine, kind):
    STORES[kind](path, OLD)
    p = opened(target, engine)
    rows(p, TOP)
    go_empty(path)
    with pytest.raises(cp.ChunkplanError, match="no longer there"):
        rows(p, np.s_[16:])
    come_back(path)
    np.testing.assert_array_equal(rows(p), OLD)


each_library = pytest.mark.parametrize(
    "wrap",
    [
        zarr.open_array,
        da.from_zarr,
        lambda path: tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result(),
        lambda path: xr.open_zarr(path.parent, chunks=None, consolidated=False)["a"],
        lambda path: xr.open_zarr(path.parent, consolidated=False)["a"],
    ],
    ids=["zarr-python", "dask", "tensorstore", "xarray", "xarray with dask"],
)


@each_library
def test_a_store_that_has_gone_behind_another_library_s_array_is_an_error(path, engine, wrap):
    zarr.create_group(path.parent)
    in_zarr(path, OLD, dimension_names=["y", "x"])
    p = opened(wrap(path), engine)
    go_empty(path)
    with pytest.raises(cp.ChunkplanError, match="no longer there"):
        p.read()
    come_back(path)
    np.testing.assert_array_equal(p.read(), OLD)


def test_a_store_that_has_gone_from_tensorstore_s_server_is_an_error(path, server, engine):
    in_zarr(path, OLD)
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"{server.url}/a/"}).result()
    p = opened(store, engine)
    go_empty(path)
    with pytest.raises(cp.ChunkplanError, match="no longer there"):
        p.read()


@pytest.mark.parametrize("kind", STORES)
def test_a_lone_404_is_not_taken_for_absence(path, server, engine, kind):
    STORES[kind](path, OLD)
    p = opened(f"{server.url}/a", engine)
    server.faults |= {key: iter([404]) for key in chunk_keys(path)}
    np.testing.assert_array_equal(rows(p), OLD)


@pytest.mark.parametrize(
    ("kind", "status"), [*((kind, 204) for kind in STORES), ("zarr", 304), ("sharded zarr", 412)]
)
def test_an_answer_with_no_content_fails_its_chunk(path, server, engine, kind, status):
    STORES[kind](path, OLD)
    p = opened(f"{server.url}/a", engine)
    server.faults[chunk_keys(path)[0]] = itertools.repeat(status)
    with pytest.raises(cp.ChunkplanError, match=f"HTTP code .*{status}"):
        p.read()
    server.faults.clear()
    np.testing.assert_array_equal(rows(p), OLD)


@pytest.mark.parametrize("side", [8, 4], ids=["rewritten", "rechunked"])
@pytest.mark.parametrize("kind", STORES)
def test_a_store_that_is_written_again_is_read_as_it_is_now(path, target, engine, kind, side):
    STORES[kind](path, OLD)
    p = opened(target, engine)
    rows(p, TOP)
    STORES[kind](path, NEW, side)
    np.testing.assert_array_equal(rows(p), NEW)


@pytest.mark.parametrize("side", [8, 4], ids=["rewritten", "rechunked"])
@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_written_again_is_read_as_it_is_now(path, engine, kind, side):
    FILES[kind](path, OLD)
    p = cp.Pipeline(cp.open(path, chunks=8), [cp.ops.Scale(2)], 8, engine=engine)
    p.read(0, TOP)
    FILES[kind](path, NEW, side)
    np.testing.assert_array_equal(p.read(), NEW * 2)
    assert not p.plan().stages[-1].compute


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("value", [0, 9], ids=["deleted", "changed"])
def test_one_held_chunk_that_changes_is_noticed(path, target, server, engine, value, has_tags):
    server.has_tags = has_tags
    in_zarr(path, OLD)
    p = opened(target, engine)
    p.read()
    zarr.open_array(path)[8:16, 8:16] = value
    np.testing.assert_array_equal(p.read(), zarr.open_array(path)[...])


def test_an_unchanged_store_is_read_once(path, target, engine):
    in_zarr(path, OLD)
    p = cp.Pipeline(target, [cp.ops.Scale(2)], 8, engine=engine)
    for _ in range(3):
        p.read()
    assert p.current() is p
    assert p.stats()["scale"].blocks == 16


def test_a_store_of_another_shape_has_to_be_opened_again(path, target, engine):
    in_zarr(path, OLD)
    p = opened(target, engine)
    in_zarr(path, NEW[:16])
    for _ in range(2):
        with pytest.raises(cp.ChunkplanError, match="has changed since it was opened"):
            p.read()


@each_library
@pytest.mark.parametrize("view", [lambda a: a[2:, 1:], lambda a: a.T[1:]], ids=["crop", "turn"])
def test_a_rewrite_is_noticed_behind_a_view(path, engine, wrap, view):
    zarr.create_group(path.parent)
    in_zarr(path, OLD, dimension_names=["y", "x"])
    if isinstance(array := wrap(path), zarr.Array):
        array = da.from_zarr(array)
    p = opened(view(array), engine)
    p.read(0, np.s_[:4])
    zarr.open_array(path)[...] = NEW
    np.testing.assert_array_equal(p.read(), view(NEW))


@each_library
def test_a_rewrite_is_noticed_behind_another_library_s_array(path, engine, wrap):
    zarr.create_group(path.parent)
    in_zarr(path, OLD, dimension_names=["y", "x"])
    p = opened(wrap(path), engine)
    p.read(0, TOP)
    zarr.open_array(path)[...] = NEW
    np.testing.assert_array_equal(p.read(), NEW)


def test_a_dask_array_keeps_to_one_version(path, target, engine, monkeypatch):
    monkeypatch.setattr(tensor, "_RECHECK_SECONDS", 0)
    in_zarr(path, OLD)
    p = opened(target, engine)
    lazy = p.to_dask()
    np.testing.assert_array_equal(lazy[TOP].compute(), OLD[TOP])
    zarr.open_array(path)[...] = NEW
    with pytest.raises(cp.ChunkplanError, match="has changed"):
        lazy.compute()
    np.testing.assert_array_equal(p.to_dask().compute(), NEW)


def test_a_store_that_is_moved_into_its_place_is_noticed(path, engine):
    in_zarr(path, OLD)
    in_zarr(other := path.with_name("b"), NEW)
    p = opened(path, engine)
    p.read(0, TOP)
    shutil.rmtree(path)
    other.rename(path)
    np.testing.assert_array_equal(p.read(), NEW)


@pytest.mark.parametrize("height", [32, 2**18 + 32], ids=["hashed on opening", "large"])
def test_an_array_that_is_edited_in_place_is_read_as_it_is_now(engine, height):
    array = np.ones((height, 32), np.uint16)
    first, second = (
        cp.Pipeline(cp.open(array, chunks=8), [cp.ops.Scale(2)], 8, engine=engine) for _ in range(2)
    )
    first.read(0, TOP)
    for value in (5, 1):
        array[:] = value
        for p in (second, first):
            assert p.reduce(0, np.s_[:32], "min") == 2 * value
            np.testing.assert_array_equal(p.read(0, np.s_[:32]), array[:32] * 2)


def test_an_array_that_is_edited_inside_an_xarray_is_read_as_it_is_now(engine):
    array = OLD.copy()
    p = opened(xr.DataArray(array, dims=["y", "x"]), engine)
    p.read(0, TOP)
    array[:] = NEW
    np.testing.assert_array_equal(p.read(), NEW)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_be_spawned(path):
    in_zarr(path, OLD)
    script = """if True:
        import os, sys, chunkplan as cp
        p = cp.Pipeline(sys.argv[1])
        p.read(0, (0,))
        if not os.fork():
            for read in (p.read, lambda: cp.Pipeline(sys.argv[1], engine=cp.Engine()).read()):
                try:
                    print(read().sum(), flush=True)
                except cp.ChunkplanError as error:
                    print(error, flush=True)
            os._exit(0)
        sys.exit(os.wait()[1] and 1)
    """
    command = [sys.executable, "-c", script, path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    lines = ran.stdout.splitlines()
    assert len(lines) == 2
    assert all("spawn" in line or line == str(OLD.sum()) for line in lines), lines


def test_lz4_coordinates_are_read_inside_a_running_event_loop(path):
    group = zarr.open_group(path, zarr_format=2)
    arrays = {"image": (OLD, ["y", "x"]), "y": (np.arange(32) * 0.25, ["y"])}
    for name, (data, names) in arrays.items():
        attributes = {"_ARRAY_DIMENSIONS": names}
        group.create_array(name, data=data, compressors=numcodecs.LZ4(), attributes=attributes)

    async def in_a_notebook():
        return cp.open(path).info().voxel_size

    assert asyncio.run(in_a_notebook()) == (0.25, 1)
