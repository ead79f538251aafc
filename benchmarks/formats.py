"""A cold 2048 x 2048 uint16 plane from each format, and 256 chunks from a slow server."""

import os
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import tensorstore
import tifffile
import zarr
from zarr.codecs import BloscCodec

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.paired import FEW_BLOCKS, compare, ready
from tests.support.server import Server

SHAPE, PLANE = (32, 2048, 2048), 17
BOX = np.s_[PLANE : PLANE + 1]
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


FILES = {
    "zarr, 32x128x128 blosc": (in_zarr, {"chunks": (32, 128, 128)}),
    "zarr, 1x512x512 blosc in shards": (in_zarr, {"chunks": (1, 512, 512), "shards": SHAPE}),
    "TIFF, 256x256 deflate tiles": (in_tiff, {"tile": (256, 256), "compression": "zlib"}),
    "TIFF, LZW strips": (in_tiff, {"rowsperstrip": 8, "compression": "lzw"}),
    "TIFF, uncompressed": (in_tiff, {}),
    "HDF5, 16x128x128 gzip": (in_hdf5, {"chunks": (16, 128, 128), "compression": "gzip"}),
    "HDF5, 16x128x128 uncompressed": (in_hdf5, {"chunks": (16, 128, 128)}),
    "HDF5, contiguous": (in_hdf5, {}),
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
    bare = write(path, volume, **layout)

    settings = {"from disk": forget} if hasattr(os, "posix_fadvise") else {}
    for where, prepare in (settings | {"from RAM": lambda _: None}).items():
        yield compare(
            f"{name}, {where}",
            lambda prepare=prepare: prepare(path) or ours(path, BOX),
            lambda prepare=prepare: prepare(path) or bare,
            under=1.5,
        )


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
    yield slow_server(folder / "served", volume[PLANE])
