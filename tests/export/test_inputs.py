"""Each kind of source names its files, and a change to any of them shows."""

import json
import os
import time

import dask.array as da
import h5py
import npy2bdv
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray
import zarr

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.inputs import input_paths
from chunkplan._export.provenance import fingerprint
from tests.formats.writers import write_ome
from tests.support.networks import convolutions
from tests.support.packages import installed
from tests.support.probes import WatchedArray
from tests.support.reference import noise

DATA = noise((2, 8, 8), np.uint16)
CASES = []


def case(write):
    """It gives a target, the names of the inputs, and a file that holds voxels."""
    CASES.append(write)
    return write


def stored(path, data=DATA):
    return zarr.create_array(path, data=data, chunks=(1, 8, 8))


def in_tensorstore(path, driver):
    spec = {"driver": driver, "kvstore": f"file://{path}/"}
    shape = (*DATA.shape, 1) if "precomputed" in driver else DATA.shape
    store = tensorstore.open(spec, create=True, dtype="uint16", shape=shape).result()
    store.write(DATA.reshape(shape)).result()
    return store


def in_hdf5(path):
    with h5py.File(path, "w") as file:
        file["a"] = file["b"] = DATA
    return path


def planes(folder):
    for z, plane in enumerate(DATA):
        tifffile.imwrite(folder / f"z{z}.tif", plane)
    return ["z0.tif", "z1.tif"]


def mapped(folder):
    np.save(folder / "a.npy", DATA)
    return np.load(folder / "a.npy", mmap_mode="r")


@case
def zarr_array(folder):
    stored(folder / "a.zarr")
    return folder / "a.zarr", ["a.zarr"], "a.zarr/c/1/0/0"


@case
def level_of_an_image(folder):
    return write_ome(folder / "a.zarr", "0.5") / "small/er", ["a.zarr"], "a.zarr/zarr.json"


@case
def link(folder):
    stored(folder / "a.zarr")
    (folder / "link").symlink_to("a.zarr")
    return folder / "link", ["a.zarr"], "a.zarr/c/1/0/0"


@case
def n5(folder):
    in_tensorstore(folder / "a.n5/s0", "n5")
    return folder / "a.n5", ["a.n5"], "a.n5/s0/0/0/0"


@case
def precomputed(folder):
    in_tensorstore(folder / "a", "neuroglancer_precomputed")
    return folder / "a", ["a"], "a/1_1_1/0-2_0-8_0-8"


@case
def folder_of_tiffs(folder):
    return folder, planes(folder), "z1.tif"


@case
def glob(folder):
    return folder / "z*.tif", planes(folder), "z1.tif"


@case
def ome_tiff_with_a_companion(folder):
    xml = '<?xml version="1.0"?><OME UUID="urn:uuid:{}">{}</OME>'
    parts = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="8" SizeY="8" SizeZ="2" SizeC="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{parts}</Pixels>'
    (folder / "a.ome").write_text(xml.format("a", f"<Image>{pixels}</Image>"))
    for z, plane in enumerate(DATA):
        text = xml.format(z, '<BinaryOnly MetadataFile="a.ome"/>')
        tifffile.imwrite(folder / f"{z}.ome.tif", plane, description=text, metadata=None)
    return folder / "0.ome.tif", ["0.ome.tif", "1.ome.tif", "a.ome"], "1.ome.tif"


@case
def hdf5_link_to_a_virtual_dataset(folder):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[...] = h5py.VirtualSource(in_hdf5(folder / "c.h5").name, "a", DATA.shape)
    with h5py.File(folder / "b.h5", "w") as file:
        file.create_virtual_dataset("parts", layout)
    with h5py.File(folder / "a.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("b.h5", "parts")
    return folder / "a.h5/linked", ["a.h5", "b.h5", "c.h5"], "c.h5"


@case
def imaris_with_a_link(folder):
    with h5py.File(folder / "a.ims", "w") as file:
        name = "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"
        file[name] = h5py.ExternalLink(in_hdf5(folder / "b.h5").name, "a")
    return folder / "a.ims", ["a.ims", "b.h5"], "b.h5"


@case
def big_data_viewer(folder):
    writer = npy2bdv.BdvWriter(str(folder / "a.h5"), blockdim=((2, 8, 8),))
    writer.append_view(DATA)
    writer.write_xml()
    writer.close()
    return folder / "a.xml", ["a.h5", "a.xml"], "a.h5"


@case
def big_data_viewer_n5(folder):
    in_tensorstore(folder / "a.n5/setup0/timepoint0/s0", "n5")
    factors = json.dumps({"downsamplingFactors": [[1, 1, 1]]})
    (folder / "a.n5/setup0/attributes.json").write_text(factors)
    return folder / "a.n5", ["a.n5"], "a.n5/setup0/timepoint0/s0/0/0/0"


@case
def view_of_a_memory_map(folder):
    return np.asarray(mapped(folder))[1], ["a.npy"], "a.npy"


@case
def zarr_object_in_dask_in_xarray(folder):
    array = xarray.DataArray(da.from_zarr(stored(folder / "a.zarr")), dims=("z", "y", "x"))
    return array, ["a.zarr"], "a.zarr/c/1/0/0"


@case
def lazy_xarray(folder):
    xarray.Dataset({"a": (("z", "y", "x"), DATA)}).to_zarr(folder / "b", consolidated=False)
    dataset = xarray.open_zarr(folder / "b", chunks=None, consolidated=False)
    return dataset["a"], ["b/a"], "b/a/c/0/0/0"


@case
def dask_graph(folder):
    array = da.from_zarr(stored(folder / "a.zarr")) + da.from_zarr(stored(folder / "b.zarr"))
    return array[1], ["a.zarr", "b.zarr"], "b.zarr/c/1/0/0"


@case
def h5py_object(folder):
    return h5py.File(in_hdf5(folder / "a.h5"))["a"], ["a.h5"], "a.h5"


@case
def tensorstore_object(folder):
    return in_tensorstore(folder / "a", "zarr3")[1], ["a"], "a/c/0/0/0"


@case
def dask_array_of_a_pipeline(folder):
    stored(folder / "a.zarr")
    return cp.Pipeline(folder / "a.zarr").to_dask()[1], ["a.zarr"], "a.zarr/c/1/0/0"


@pytest.mark.parametrize("write", CASES)
def test_a_source_names_its_files_and_shows_a_change_to_them(write, tmp_path, engine):
    target, names, holder = write(tmp_path)
    pipeline = cp.Pipeline(target, engine=engine)
    assert input_paths(pipeline) == [tmp_path / name for name in names]
    before = fingerprint(pipeline)
    assert not before.is_stale
    assert bool(before.unchecked) == (write in (lazy_xarray, dask_graph))
    (tmp_path / "out.zarr").mkdir()
    assert fingerprint(cp.Pipeline(target, engine=engine)) == before
    os.utime(tmp_path / holder, ns=(0, time.time_ns()))
    after = fingerprint(pipeline)
    assert (after.recipe, after.is_stale) == (before.recipe, True)
    assert after.sources != before.sources


def test_parts_of_one_file_are_other_sources(tmp_path, engine):
    path, array = in_hdf5(tmp_path / "a.h5"), mapped(tmp_path)
    names = [tmp_path / name for name in planes(tmp_path)]
    for _ in range(2):
        tifffile.imwrite(tmp_path / "two.tif", DATA, append=True)
    lazy, store = da.from_zarr(stored(tmp_path / "z")), in_tensorstore(tmp_path / "t", "zarr3")
    channels = cp.open(path / "a", axes="cyx")
    targets = [
        *(path / "a", path / "b", tmp_path / "two.tif/0", tmp_path / "two.tif/1"),
        *(names, names[::-1], array[0], array[1], array[0].T, lazy[0], lazy[1]),
        *(store[0], store[1], cp.open(channels, channel=0), cp.open(channels, channel=1)),
    ]
    prints = [fingerprint(cp.Pipeline(each, engine=engine)) for each in targets]
    # One of dask's hashes in 16 looks like a random name, and then counts among the surroundings.
    keys = {
        (each.recipe, each.sources, isinstance(target, da.Array) and each.surroundings)
        for target, each in zip(targets, prints, strict=True)
    }
    assert len(keys) == len(targets)


def test_another_packages_format_reads_the_path_that_it_is_given(tmp_path, engine):
    np.save(tmp_path / "a.npy", DATA)
    with installed(tmp_path, "chunkplan.formats", {"npy": "numpy:load"}):
        assert input_paths(cp.Pipeline(tmp_path / "a.npy", engine=engine)) == [tmp_path / "a.npy"]


def test_every_branch_and_whatever_an_op_holds_is_an_input(tmp_path, engine):
    names = ["closure", "field", "mask", "model.onnx", "named", "wrapped"]
    held, _, _, _, wrapped = (stored(tmp_path / name) for name in names if "." not in name)
    cp.Pipeline(tmp_path / "named", name="first", engine=engine)

    class Holder(cp.Op):
        other: cp.Pipeline

        def apply(self, block):
            return block + held[0]

    steps = [
        ops.Mask(tmp_path / "mask"),
        ops.Add(WatchedArray(wrapped, (1, 8, 8))),
        Holder(cp.Pipeline(tmp_path / "field", engine=engine)),
        ops.Model(convolutions(tmp_path / "model.onnx", ndim=2), halo=2),
    ]
    pipeline = cp.Pipeline(
        "warp://dataset://first?affine=1,0,0,0,0,1,0,0,0,0,1,0", steps, engine=engine
    )
    assert input_paths(pipeline) == [tmp_path / name for name in names]


def test_a_rearranged_warp_names_the_file_under_it(tmp_path, engine):
    stored(path := tmp_path / "a.zarr")
    source = cp.open(f"warp://{path}?affine=1,0,0,0,0,1,0,0,0,0,1,0", order="yxz")
    pipeline = cp.Pipeline(source, engine=engine)
    assert input_paths(pipeline) == [path.resolve()]
    assert fingerprint(pipeline) == fingerprint(pipeline)
