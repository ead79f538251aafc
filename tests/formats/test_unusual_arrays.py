"""Every reader over every dtype that its format has, in both byte orders and in thin shapes.

Without CHUNKPLAN_LONG_TESTS=1, each takes only one of its dtypes.
"""

import ast
import gzip
import importlib
import inspect
import itertools
import json
import os
import pkgutil

import dask.array as da
import h5py
import mrcfile
import nibabel
import numcodecs
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray
import z5py
import zarr
from pylibCZIrw import czi

import chunkplan as cp
from chunkplan import _formats
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import Voxels
from tests.formats import maker_writers as makers
from tests.formats.writers import write_group, write_imaris
from tests.support.arrays import COMPLEX_DTYPES, NOT_NUMBERS, REAL_DTYPES, layouts, swapped, voxels

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
EVERY = (*REAL_DTYPES, *COMPLEX_DTYPES)
IN_JAVA = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
IN_NEUROGLANCER = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "f4")
SHAPES = [(5, 19, 21), (1, 19, 1), (5, 1, 21), (1, 1, 1)]
CHUNKS = (3, 16, 16)


def chunks_for(data):
    return tuple(map(min, CHUNKS, data.shape))


def in_zarr(**options):
    def write(path, data):
        zarr.create_array(path, data=data, chunks=CHUNKS, **options)
        return path

    return write


def in_zarr_3(path, data, **options):
    order = zarr.codecs.BytesCodec(endian="little" if data.dtype.str[0] != ">" else "big")
    return in_zarr(serializer=order, **options)(path, data)


def in_shards(path, data):
    filters = [zarr.codecs.TransposeCodec(order=(2, 0, 1))]
    return in_zarr_3(path, data, shards=(6, 16, 32), filters=filters)


def in_ome_zarr(path, data):
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    write_group(path, "0.5", {"multiscales": [{"axes": axes, "datasets": [level]}]})
    return in_zarr_3(path / "0", data).parent


def in_hdf5(**options):
    def write(path, data):
        with h5py.File(path, "w") as file:
            chunks = chunks_for(data) if options else None
            file.create_dataset("image", data=data, chunks=chunks, **options)
        return path / "image"

    return write


def in_imaris(path, data):
    write_imaris(path, data[None, None])
    return path


def in_bdv(path, data):
    """Java stores the bits of unsigned integers as signed ones."""
    with h5py.File(path, "w") as file:
        file["t00000/s00/0/cells"] = data.view(data.dtype.str.replace("u", "i"))
        file["s00/resolutions"] = [[1.0, 1.0, 1.0]]
        file["s00"].attrs["dataType"] = data.dtype.name
    return path


def in_tiff(**options):
    def write(path, data):
        order = ">" if data.dtype.str[0] == ">" else "<"
        settings = {"photometric": "minisblack", "metadata": {"axes": "ZYX"}} | options
        tifffile.imwrite(path, data, byteorder=order, **settings)
        return path

    return write


def in_turned_tiff(path, data):
    return in_tiff(extratags=[(274, "H", 1, 3, False)])(path, data[:, ::-1, ::-1])


def in_inverted_tiff(path, data):
    with tifffile.TiffWriter(path) as tif:
        for plane in data:
            tif.write(plane == 0, photometric="miniswhite", metadata=None)
    return path


def in_ycbcr(path, data):
    """Grey, so that red is the luma."""
    samples = np.stack(np.broadcast_arrays(data, 128, 128), -1).astype("u1")
    write = in_tiff(photometric="ycbcr", metadata={"axes": "ZYXS"})
    return cp.open(write(path, samples), channel=0)


def in_planes(path, data):
    """Every other file has the other byte order."""
    path.mkdir()
    for z, plane in enumerate(data):
        in_tiff(metadata=None)(path / f"z{z}.tif", swapped(plane) if z % 2 else plane)
    return path


def in_colours(path, data):
    """Each pixel's samples lie together, and the last axis is theirs."""
    is_one = data.shape[-1] == 1
    write = in_tiff(metadata=None, planarconfig=None if is_one else "contig", tile=(16, 16))
    return write(path, data[..., 0] if is_one else data)


def in_n5(compression, name="image"):
    def write(path, data):
        native = data.astype(data.dtype.name)
        z5py.File(str(path), "a", use_zarr_format=False).create_dataset(
            name, data=native, chunks=chunks_for(data), compression=compression
        )
        return path

    return write


def in_n5_channels(path, data):
    for c, plane in enumerate(data):
        in_n5("raw", f"c{c}/s0")(path, plane[None])
    return path


def in_bdv_n5(path, data):
    in_n5("raw", "setup0/timepoint0/s0")(path, data)
    (path / "setup0/attributes.json").write_text(json.dumps({"downsamplingFactors": [[1, 1, 1]]}))
    return path


def in_precomputed(**scale):
    def write(path, data):
        spec = {
            "driver": "neuroglancer_precomputed",
            "kvstore": path.as_uri(),
            "multiscale_metadata": {"type": "image", "data_type": data.dtype.name},
            "scale_metadata": {"chunk_size": CHUNKS[::-1], "encoding": "raw"} | scale,
        }
        store = tensorstore.open(spec, create=True, shape=(*data.shape[::-1], 1)).result()
        store[...] = data.astype(data.dtype.name).T[..., None]
        return path

    return write


def in_gzipped_precomputed(path, data):
    for file in list(in_precomputed()(path, data).glob("*/*")):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    return path


def in_mrc(path, data):
    with mrcfile.new(path, np.zeros_like(data)) as file:
        file.data[...] = data
    return path


def in_nifti(path, data):
    header = nibabel.Nifti1Header(endianness=data.dtype.str[0].replace("|", "<"))
    image = nibabel.Nifti1Image(data.T, np.eye(4), header, dtype=data.dtype)
    path.write_bytes(image.to_bytes())
    return path


def in_lif(path, data):
    return makers.write_lif_stack(path, data.shape, data.astype("<u2"))


def in_czi(path, data):
    with czi.create_czi(str(path)) as file:
        for z, plane in enumerate(data.astype(data.dtype.name)):
            file.write(plane[..., None], plane={"Z": z})
    return path


def in_bioio(path, data):
    path.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        return cp.open(makers.write_for_bioio(path / "a.odd", np.stack([data[None]] * 2)) / "1")


def in_open_hdf5(path, data):
    return h5py.File(in_hdf5()(path, data).parent)["image"]


def transposed(data):
    return cp.open(data.T, axes="xyz", order="zyx")


def in_memory(wrap):
    return lambda path, data: wrap(data)


SHARDING = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity"}
SHARDING |= dict.fromkeys(("preshift_bits", "minishard_bits", "shard_bits"), 1)
WRITERS = {
    "zarr 2": (in_zarr(zarr_format=2, order="F"), EVERY),
    "zarr 2 by zarr-python": (in_zarr(zarr_format=2, compressors=numcodecs.LZMA(preset=0)), EVERY),
    "zarr 3": (in_zarr_3, EVERY),
    "zarr 3 in shards": (in_shards, EVERY),
    "HDF5": (in_hdf5(), EVERY),
    "HDF5 in chunks": (in_hdf5(shuffle=False), EVERY),
    "HDF5 with gzip": (in_hdf5(compression="gzip", shuffle=True), EVERY),
    "HDF5 with lzf": (in_hdf5(compression="lzf"), EVERY),
    "Imaris": (in_imaris, ("u1", "u2", "u4", "f4")),
    "BigDataViewer": (in_bdv, IN_JAVA),
    "TIFF": (in_tiff(), EVERY),
    "TIFF in strips": (in_tiff(compression="zlib", rowsperstrip=4), EVERY),
    "TIFF in tiles": (in_tiff(tile=(16, 16)), EVERY),
    "TIFF with a predictor": (
        in_tiff(compression="lzw", predictor=True, tile=(16, 16)),
        ("u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"),
    ),
    "ImageJ TIFF": (in_tiff(imagej=True), ("u1", "u2", "i2", "f4")),
    "OME-TIFF": (in_tiff(ome=True), sorted(set(EVERY) - {"u8", "i8", "f2"})),
    "TIFF planes": (in_planes, EVERY),
    "N5": (in_n5("gzip"), IN_JAVA),
    "N5 with lz4": (in_n5("lz4"), IN_JAVA),
    "precomputed": (in_precomputed(), IN_NEUROGLANCER),
    "precomputed in shards": (in_precomputed(sharding=SHARDING), IN_NEUROGLANCER),
    "dask": (in_memory(lambda data: da.from_array(data, CHUNKS)), EVERY),
    "xarray": (in_memory(lambda data: xarray.DataArray(data, dims=[*"zyx"])), EVERY),
    "an open zarr": (in_memory(lambda d: zarr.create_array({}, data=d, zarr_format=2)), EVERY),
    "an open tensorstore": (in_memory(lambda d: tensorstore.array(d.astype(d.dtype.name))), EVERY),
    "an open HDF5 dataset": (in_open_hdf5, EVERY),
    "axes in another order": (in_memory(transposed), EVERY),
    "OME-Zarr": (in_ome_zarr, EVERY),
    "zarr 2 on a server": (in_zarr(zarr_format=2), EVERY),
    "TIFF in colour": (in_colours, EVERY[1:]),
    "N5 channels": (in_n5_channels, IN_JAVA),
    "BigDataViewer N5": (in_bdv_n5, IN_JAVA),
    "precomputed in gzip files": (in_gzipped_precomputed, IN_NEUROGLANCER),
    "MRC": (in_mrc, ("i1", "i2", "u2", "f2", "f4", "c8")),
    "NIfTI": (in_nifti, (*IN_JAVA, *COMPLEX_DTYPES)),
    "LIF": (in_lif, ("u2",)),
    "CZI": (in_czi, ("u1", "u2", "f4")),
    "bioio": (in_bioio, IN_JAVA),
    "TIFF upside down": (in_turned_tiff, EVERY),
    "TIFF with 0 as white": (in_inverted_tiff, ("b1",)),
    "TIFF in YCbCr": (in_ycbcr, ("u1",)),
}
PAIRS = [
    (name, dtype)
    for number, (name, (_, dtypes)) in enumerate(WRITERS.items())
    for dtype in (dtypes if IS_LONG else [dtypes[number % len(dtypes)]])
]


def assert_same_bits(result, data, what):
    assert (result.dtype, result.squeeze().shape) == (data.dtype, data.squeeze().shape), what
    assert result.tobytes() == data.tobytes(), what


@pytest.fixture
def write(tmp_path, request):
    """It gives what `cp.open` takes."""
    numbers = itertools.count()

    def written(name, data):
        target = WRITERS[name][0](tmp_path / str(next(numbers)), data)
        is_served = name.endswith("on a server")
        return f"{request.getfixturevalue('server').url}/{target.name}" if is_served else target

    return written


@pytest.mark.parametrize(("name", "dtype"), PAIRS)
def test_a_reader_gives_the_bits_that_were_written(write, read, name, dtype):
    for shape, order in itertools.product(SHAPES, "<>"):
        data = voxels(dtype, shape)
        assert_same_bits(read(write(name, data.astype(order + dtype))), data, (shape, order))


def readers():
    """Each class that reads voxels, and each function that makes a source of a format."""
    classes, openers = set(), set()
    for found in pkgutil.walk_packages(_formats.__path__, f"{_formats.__name__}."):
        module = importlib.import_module(found.name)
        classes |= {each for _, each in inspect.getmembers(module, inspect.isclass)}
        for function in ast.walk(ast.parse(inspect.getsource(module))):
            calls = ast.walk(function) if isinstance(function, ast.FunctionDef) else ()
            if any(
                isinstance(c, ast.Call) and ast.unparse(c.func) == "StoredSource" for c in calls
            ):
                openers.add((found.name, function.name))
    return {each for each in classes if issubclass(each, Voxels)} - {Voxels}, openers


def test_no_reader_is_left_out(write, read, monkeypatch):
    (classes, openers), used = readers(), set()

    def spy_on(cls, method, identify):
        def spy(self, *arguments, **options):
            used.add(identify(self, inspect.currentframe().f_back))
            return original(self, *arguments, **options)

        original = getattr(cls, method)
        monkeypatch.setattr(cls, method, spy)

    for cls in classes:
        spy_on(cls, "read", lambda self, _: type(self))
    spy_on(StoredSource, "__init__", lambda _, by: (by.f_globals["__name__"], by.f_code.co_name))
    for name in WRITERS:
        read(write(name, voxels("u2", SHAPES[0])))
    assert used == classes | openers


@pytest.mark.parametrize("dtype", [*EVERY, "g"])
def test_an_array_is_read_however_it_lies_in_memory(tmp_path, read, dtype):
    data = voxels(dtype, SHAPES[0])
    for layout, view in layouts(data, tmp_path).items():
        np.testing.assert_array_equal(read(cp.open(view, chunks=4)), data, layout, strict=True)
    repeated = np.broadcast_to(data[:, None, :1], (5, 10**6, 10**6, 21))
    result = read(repeated, 0, np.s_[:, -2:, :3])
    np.testing.assert_array_equal(result, repeated[:, -2:, :3], strict=True)


@pytest.mark.parametrize("name", ["zarr 2", "zarr 2 by zarr-python", "zarr 3"])
def test_an_absent_chunk_has_its_fill_value_however_odd(tmp_path, read, name):
    options = {"zarr_format": int(name[5])}
    if name.endswith("python"):
        options["compressors"] = numcodecs.LZMA(preset=0)
    for dtype, fill in [("f2", np.nan), (">f4", -np.inf), ("b1", True), ("u8", 2**64 - 1)]:
        path = tmp_path / dtype[-2:]
        zarr.create_array(path, shape=(2, 3), dtype=dtype, fill_value=fill, **options)
        assert_same_bits(read(path), np.full((2, 3), fill, dtype[-2:]), dtype)


@pytest.mark.parametrize("content", [np.float32(1), np.zeros((0, 2)), h5py.Empty("f4")], ids=repr)
def test_an_hdf5_dataset_with_no_voxels_is_refused(tmp_path, content):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = content
    with pytest.raises(cp.ChunkplanError, match="a is no image: its shape is"):
        cp.open(tmp_path / "a.h5/a")


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", NOT_NUMBERS, ids=str)
@pytest.mark.parametrize("name", ["zarr 2", "zarr 3", "HDF5", "dask", "xarray", "an open zarr"])
def test_what_is_no_number_is_refused_by_name(tmp_path, name, dtype):
    data = np.zeros((2, 3, 4), dtype)
    if name == "HDF5" and data.dtype.kind in "UMm":
        data = data.astype(h5py.opaque_dtype(data.dtype) if data.dtype.kind != "U" else "S3")
    with pytest.raises(cp.ChunkplanError, match="voxels must be numbers"):
        cp.open(WRITERS[name][0](tmp_path / "a", data))
