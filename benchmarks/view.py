"""One 1024 x 1024 plane of a 3D Gaussian (sigma 2, truncate 3) over a uint8 zarr."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import chunkmirage
import dask.array as da
import numpy as np
import tensorstore
import zarr
from chunkmirage_contrib.ops import Gaussian as MirageGaussian
from dask_image.ndfilters import gaussian_filter
from scipy import ndimage

import chunkplan as cp
from benchmarks import volumes, workloads
from benchmarks.harness.paired import close_to, compare
from benchmarks.workloads import PLANE, RADIUS, SIGMA, TRUNCATE, VIEW_VOLUME, contender, view_at

VIEW, INPUT = view_at(), view_at(margin=RADIUS)
MIRAGE_CHUNKS = (8, 256, 256)


def floor(image):
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{image}/0/"}).result()
    return lambda: store[INPUT].read().result()


def dask_image(image):
    lazy = _blurred(da.from_zarr(f"{image}/0"))
    return lambda: lazy[VIEW].compute()


def dask_image_cropped(image):
    """The best that we found: a program, unlike a viewer, can cut the input out first."""
    lazy = _blurred(da.from_zarr(f"{image}/0")[INPUT].rechunk((-1, 518, 518)))
    return lambda: _inner(lazy).compute()


def _blurred(voxels):
    return gaussian_filter(voxels.astype("f4"), SIGMA, truncate=TRUNCATE, mode="nearest")


def _inner(array):
    return array[(slice(RADIUS, -RADIUS),) * 3]


def mirage(image, chunks=None):
    ops = [MirageGaussian(sigma=SIGMA, truncate=TRUNCATE)]
    p = chunkmirage.Pipeline(chunkmirage.open_source(image), ops, chunk_shape=chunks)
    side = p.info(0).chunk_shape[-1]

    def read(corner):
        stop = (PLANE + 1, corner[0] + side, corner[1] + side)
        return p.read(0, chunkmirage.Box((PLANE, *corner), stop))

    def view():
        # A viewer asks for its chunks side by side, so the peer gets every core too.
        edges = range(VIEW[-1].start, VIEW[-1].stop, side)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            tiles = list(pool.map(read, [(y, x) for y in edges for x in edges]))
        return np.block([tiles[i : i + len(edges)] for i in range(0, len(tiles), len(edges))])

    return view


def opened_and_viewed(image):
    engine, chain = cp.Engine("cpu"), [cp.ops.Gaussian(SIGMA, TRUNCATE)]
    return lambda: cp.Pipeline(image, chain, engine=engine).read(0, VIEW)


def thousandfold(folder, image):
    """The same chunks in the corner of a volume that is ten times as long on each axis."""
    volumes.create(folder / "large.zarr/0", [10 * side for side in VIEW_VOLUME])
    shutil.copytree(f"{image}/0/c", folder / "large.zarr/0/c", copy_function=os.link)
    return volumes.as_image(folder / "large.zarr")


def run(folder):
    image = volumes.stored_nuclei(folder, VIEW_VOLUME)
    voxels = zarr.open_array(f"{image}/0")[INPUT]
    expected = _inner(ndimage.gaussian_filter(voxels.astype("f4"), SIGMA, truncate=TRUNCATE))

    def check(view, floor_voxels):
        close_to(1e-3)(view, expected)
        np.testing.assert_array_equal(floor_voxels, voxels)

    for what, workload, most in [
        ("Cold view", workloads.cold_view, 1.4),
        ("Next plane", workloads.next_plane, 1 / 3),
        ("Parameter edit", workloads.edit, 1 / 3),
    ]:
        ours = contender(workload(folder))
        yield compare(f"{what}, over the floor", ours, lambda: floor(image), check, 15, under=most)
    ours = contender(workloads.cold_view(folder))
    for name, peer, least in [
        ("chunkmirage", lambda: mirage(image), 10),
        ("chunkmirage, best chunks", lambda: mirage(image, MIRAGE_CHUNKS), 2.5),
        ("dask-image", lambda: dask_image(image), 50),
        ("dask-image, cropped first", lambda: dask_image_cropped(image), None),
    ]:
        what = f"Cold view, faster than {name}"
        yield compare(what, peer, ours, close_to(1e-3), 6, at_least=least)
    large = thousandfold(folder, image)
    yield compare(
        "Opening and viewing a volume 1,000 times larger",
        lambda: opened_and_viewed(large),
        lambda: opened_and_viewed(image),
        blocks=15,
        under=1.1,
    )
