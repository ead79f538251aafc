"""One cold 1024 x 1024 plane of a 3D Gaussian (sigma 2, truncate 3) over a uint8 zarr."""

import os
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
from benchmarks import volumes
from benchmarks.measure import Figure, median_seconds, times

SHAPE = (192, 2048, 2048)
VIEW = np.s_[96:97, 512:1536, 512:1536]
INPUT = np.s_[90:103, 506:1542, 506:1542]
FLOOR = "floor: tensorstore reads the input"


def run(folder):
    array = str(volumes.write_nuclei(folder / "view.zarr/0", SHAPE))
    image = volumes.as_image(folder / "view.zarr")
    voxels = zarr.open_array(array)[INPUT]
    expected = ndimage.gaussian_filter(voxels.astype("f4"), 2, truncate=3)[6:-6, 6:-6, 6:-6]

    def ours():
        p = cp.Pipeline(image, [cp.ops.Gaussian(2, truncate=3)], engine=cp.Engine("cpu"))
        return lambda: p.read(0, VIEW)

    def floor():
        store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{array}/"}).result()
        return lambda: store[INPUT].read().result()

    def dask_image():
        lazy = gaussian_filter(da.from_zarr(array).astype("f4"), 2, truncate=3, mode="nearest")
        return lambda: lazy[VIEW].compute()

    def mirage(chunks=None):
        ops = [MirageGaussian(sigma=2, truncate=3)]
        p = chunkmirage.Pipeline(chunkmirage.open_source(image), ops, chunk_shape=chunks)
        side = p.info(0).chunk_shape[-1]

        def read(corner):
            return p.read(
                0, chunkmirage.Box((96, *corner), (97, corner[0] + side, corner[1] + side))
            )

        def view():
            # A viewer asks for its chunks side by side, so the peer gets every core too.
            edges = range(512, 1536, side)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                tiles = list(pool.map(read, [(y, x) for y in edges for x in edges]))
            return np.block([tiles[i : i + len(edges)] for i in range(0, len(tiles), len(edges))])

        return view

    def check(name, result):
        np.testing.assert_allclose(result, voxels if name == FLOOR else expected, atol=1e-3)

    contenders = {
        "chunkplan": ours,
        FLOOR: floor,
        "chunkmirage, default chunks": mirage,
        "chunkmirage, chunks (8, 256, 256)": lambda: mirage((8, 256, 256)),
        "dask-image": dask_image,
    }
    seconds = median_seconds(contenders, check, rounds=5)
    own, floor_seconds, default, tuned, dask = seconds.values()
    return [
        *times(seconds),
        Figure("faster than chunkmirage, default chunks", default / own, "x", at_least=10),
        Figure("faster than chunkmirage, chunks (8, 256, 256)", tuned / own, "x"),
        Figure("faster than dask-image", dask / own, "x", at_least=25),
        Figure("time over the floor", own / floor_seconds, "x"),
    ]
