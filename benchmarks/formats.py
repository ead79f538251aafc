"""A cold 2048 x 2048 uint16 plane from each format, opening 100 GB, and a slow server."""

import math
import os
from functools import partial
from pathlib import Path

import h5py
import liffile
import mrcfile
import nd2
import nibabel
import numpy as np
import tensorstore
import tifffile
import zarr
from pylibCZIrw import czi
from zarr.codecs import BloscCodec

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.figure import Figure
from benchmarks.harness.paired import FEW_BLOCKS, check_outputs, compare, ready, seconds_of
from tests.formats import maker_writers as makers
from tests.support.server import Server

SHAPE = (32, 2048, 2048)
PLANE = 17
BOX = np.s_[PLANE : PLANE + 1]
HUGE = (12_000, 2048, 2048)
OPENINGS = 7
LATENCY_SECONDS = 0.05


def camera_volume():
    """Nuclei under shot noise, which compress about as a camera's do."""
    nuclei = volumes.nuclei(SHAPE)
    return np.random.default_rng(0).poisson(4 * nuclei.astype("f4")).astype("u2") + 100


def in_zarr(path, volume, **layout):
    zarr.create_array(path, data=volume, compressors=BloscCodec(cname="zstd", clevel=3), **layout)
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/"}
    return lambda: tensorstore.open(spec).result()[BOX].read().result()


def in_tiff(path, volume, **layout):
    tifffile.imwrite(path, volume, **layout)
    return lambda: tifffile.imread(path, key=PLANE)[np.newaxis]


def in_hdf5(path, volume, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=volume, **layout)

    def read():
        with h5py.File(path) as file:
            return file["image"][BOX]

    return read


def in_nd2(path, volume, **layout):
    makers.write_nd2(path, volume[..., np.newaxis], [makers.nd2_loop("z", len(volume))], **layout)

    def read():
        with nd2.ND2File(path) as file:
            # An uncompressed frame is a memory map, which closes with the file.
            return np.require(file.read_frame(PLANE), requirements="W")[np.newaxis]

    return read


def in_czi(path, volume, compression):
    with czi.create_czi(str(path), compression_options=compression) as file:
        for z, plane in enumerate(volume):
            file.write(plane, plane={"Z": z})

    def read():
        with czi.open_czi(str(path)) as file:
            return file.read(plane={"Z": PLANE})[np.newaxis, ..., 0]

    return read


def in_lif(path, volume):
    makers.write_lif_stack(path, volume.shape, volume)

    def read():
        with liffile.LifFile(path) as file:
            return file.images[0].frame(Z=PLANE)[np.newaxis]

    return read


def in_mrc(path, volume):
    mrcfile.write(path, volume)

    def read():
        with mrcfile.mmap(path) as file:
            return np.array(file.data[BOX])

    return read


def in_nifti(path, volume):
    nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path)
    return lambda: nibabel.load(path).dataobj[..., BOX].T


FILES = {
    "zarr, 32x128x128 blosc": (in_zarr, {"chunks": (32, 128, 128)}),
    "zarr, 1x512x512 blosc in shards": (in_zarr, {"chunks": (1, 512, 512), "shards": SHAPE}),
    "TIFF, 256x256 deflate tiles": (in_tiff, {"tile": (256, 256), "compression": "zlib"}),
    "TIFF, LZW strips": (in_tiff, {"rowsperstrip": 8, "compression": "lzw"}),
    "TIFF, uncompressed": (in_tiff, {}),
    "HDF5, 16x128x128 gzip": (in_hdf5, {"chunks": (16, 128, 128), "compression": "gzip"}),
    "HDF5, 16x128x128 uncompressed": (in_hdf5, {"chunks": (16, 128, 128)}),
    "HDF5, contiguous": (in_hdf5, {}),
    "ND2, uncompressed": (in_nd2, {}),
    "ND2, lossless": (in_nd2, {"lossless": True}),
    "CZI, uncompressed": (in_czi, {"compression": "uncompressed:"}),
    "CZI, zstd": (in_czi, {"compression": "zstd1:ExplicitLevel=1"}),
    "LIF": (in_lif, {}),
    "MRC": (in_mrc, {}),
    "NIfTI": (in_nifti, {}),
    "NIfTI, gzipped": (in_nifti, {}),
}
# nibabel goes by the name.
SUFFIXES = {"NIfTI": ".nii", "NIfTI, gzipped": ".nii.gz"}


def huge_zarr(path):
    zarr.create_array(path, shape=HUGE, dtype="u2", chunks=(32, 128, 128))


def huge_tiff(path):
    tifffile.imwrite(path, shape=HUGE, dtype="u2", ome=True, metadata={"axes": "ZYX"})


def huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("image", HUGE, "u2")[-1, -1] = 1


def huge_nd2(path):
    makers.write_nd2(path, [None] * HUGE[0], [makers.nd2_loop("z", HUGE[0])], shape=(*HUGE[1:], 1))


def huge_czi(path):
    makers.write_czi(path, [(HUGE[1:], 0, 0, 1, {"C": 0, "Z": z}) for z in range(HUGE[0])])


def huge_nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_dtype("u2")
    header.set_data_shape(HUGE[::-1])
    with path.open("wb") as file:
        header.write_to(file)
        file.truncate(file.tell() + 2 * math.prod(HUGE))


SPARSE = {
    "zarr": huge_zarr,
    "OME-TIFF": huge_tiff,
    "HDF5": huge_hdf5,
    "ND2": huge_nd2,
    "CZI": huge_czi,
    "LIF": partial(makers.write_lif_stack, shape=HUGE),
    "MRC": lambda path: mrcfile.new_mmap(path, HUGE, mrc_mode=6).close(),
    "NIfTI": huge_nifti,
}


def ours(target, box):
    """Opening is timed too, as it is for the library."""
    engine = cp.Engine("cpu")
    return lambda: cp.Pipeline(target, engine=engine).read(0, box)


def forget(path):
    """Drop a file or folder from the operating system's cache."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_plane(path, volume, name):
    write, layout = FILES[name]
    path = path.with_suffix(SUFFIXES.get(name, ""))
    bare = write(path, volume, **layout)

    settings = {"from disk": forget} if hasattr(os, "posix_fadvise") else {}
    for where, prepare in (settings | {"from RAM": lambda _: None}).items():
        yield compare(
            f"{name}, {where}",
            lambda prepare=prepare: prepare(path) or ours(path, BOX),
            lambda prepare=prepare: prepare(path) or bare,
            under=1.3,
        )


def opening(path, name):
    """A sparse file, from disk. The first opening imports the library, and is not timed."""
    SPARSE[name](path)
    what = f"Opening 100 GB of {name}"
    check_outputs(what, np.testing.assert_array_equal, cp.open(path).info().shape, HUGE)
    seconds = []
    for _ in range(OPENINGS):
        if hasattr(os, "posix_fadvise"):
            forget(path)
        seconds.append(seconds_of(partial(cp.open, path)))
    return Figure(what, [1000 * each for each in seconds], " ms", under=1000)


def slow_server(folder, plane):
    zarr.create_array(folder, data=plane, chunks=(128, 128))
    with Server(folder) as server:
        server.latency_seconds = LATENCY_SECONDS
        store = tensorstore.open({"driver": "zarr3", "kvstore": server.url}).result()

        def in_turn():
            edges = range(0, 2048, 128)
            return np.block(
                [[store[y : y + 128, x : x + 128].read().result() for x in edges] for y in edges]
            )

        what = "256 chunks at 50 ms each, faster than in turn"
        own = partial(ours, server.url, None)
        return compare(what, ready(in_turn), own, blocks=FEW_BLOCKS, at_least=10)


def run(folder):
    volume = camera_volume()
    for number, name in enumerate(FILES):
        yield from cold_plane(folder / f"format{number}", volume, name)
    for number, name in enumerate(SPARSE):
        yield opening(folder / f"sparse{number}", name)
    yield slow_server(folder / "served", volume[PLANE])
