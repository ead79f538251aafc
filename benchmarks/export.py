"""A Gaussian (sigma 2) and a threshold, exported from 1 GB of uint8 zarr in 64^3 chunks."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import chunkmirage
import dask.array as da
import numpy as np
import psutil
import zarr
from chunkmirage_contrib import ops as mirage_ops
from dask_image.ndfilters import gaussian_filter
from scipy import ndimage

import chunkplan as cp
from benchmarks import volumes
from benchmarks.measure import Figure, median_seconds, times
from chunkplan._export.local_cluster import local_cluster

SHAPE, TENFOLD = (1024, 1024, 1024), (2560, 2048, 2048)
LOW, SMALL_BUDGET = 120, 512 * 10**6
# Across shards, chunks and the volume's edge.
CHECKED = np.s_[100:160, 480:560, 900:1024]
MIRAGE_CHUNKS, DASK_CHUNKS = (128, 256, 256), (256, 256, 256)


def pipeline(image, engine):
    return cp.Pipeline(image, [cp.ops.Gaussian(2), cp.ops.Threshold(LOW)], engine=engine)


def run(folder):
    array = str(volumes.write_nuclei(folder / "in.zarr/0", SHAPE))
    image, out = volumes.as_image(folder / "in.zarr"), folder / "out.zarr"
    around = zarr.open_array(array)[92:168, 472:568, 892:1024].astype("f4")
    smooth = ndimage.gaussian_filter(around, 2, mode="nearest")[8:-8, 8:-8, 8:]

    def check(name, path):
        differs = zarr.open_array(path)[CHECKED] != (smooth >= LOW)
        # Only where rounding decides.
        assert np.all(np.abs(smooth[differs] - LOW) < 1e-3), name

    def afresh(work):
        def set_up():
            shutil.rmtree(out, ignore_errors=True)
            return work

        return set_up

    yield from against_peers(image, array, out, afresh, check)
    yield from on_workers(image, out, afresh, check)
    yield from at_scale(folder, image, out)


def ours(image, out, client=None):
    with cp.Engine("cpu") as engine:
        return cp.export(pipeline(image, engine), out, client=client, progress=False) / "0"


def against_peers(image, array, out, afresh, check):
    def dask_image(chunks=None):
        voxels = da.from_zarr(array, chunks=chunks).astype("f4")
        mask = gaussian_filter(voxels, 2, mode="nearest") >= LOW
        mask.astype("u1").to_zarr(str(out))
        return out

    def mirage(chunks=None):
        ops = [mirage_ops.Gaussian(sigma=2, truncate=4), mirage_ops.Threshold(low=LOW)]
        p = chunkmirage.Pipeline(chunkmirage.open_source(image), ops, chunk_shape=chunks)
        chunkmirage.materialize(p, str(out), levels=[0])
        return out / zarr.open_group(out).attrs["ome"]["multiscales"][0]["datasets"][0]["path"]

    contenders = {
        "chunkplan, with its pyramid": lambda: ours(image, out),
        "dask-image": dask_image,
        f"dask-image, chunks {DASK_CHUNKS}": lambda: dask_image(DASK_CHUNKS),
        "chunkmirage": mirage,
        f"chunkmirage, chunks {MIRAGE_CHUNKS}": lambda: mirage(MIRAGE_CHUNKS),
    }
    seconds = median_seconds({k: afresh(v) for k, v in contenders.items()}, check, rounds=3)
    yield from times(seconds)
    own = seconds.pop("chunkplan, with its pyramid")
    for (name, each), least in zip(seconds.items(), (5, 5, 3, 3), strict=True):
        yield Figure(f"faster than {name}", each / own, "x", at_least=least)


def on_workers(image, out, afresh, check):
    """Each worker is held to a core, or its readers and writers would use the other's too."""
    with ExitStack() as stack:
        clients = {count: stack.enter_context(local_cluster(count, 1)) for count in (1, 2)}
        cores = sorted(os.sched_getaffinity(0))
        for client in clients.values():
            for pid, core in zip(client.run(os.getpid).values(), cores, strict=False):
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, {core})
        contenders = {
            f"{count} worker(s)": afresh(lambda client=client: ours(image, out, client))
            for count, client in clients.items()
        }
        seconds = median_seconds(contenders, check, rounds=5)
    one, two = seconds.values()
    yield from times(seconds)
    yield Figure("two workers over one", one / two, "x", at_least=1.6)


def at_scale(folder, image, out):
    """The larger volume repeats the smaller one's chunks, as files of their own."""
    volumes.create(folder / "large.zarr/0", TENFOLD)
    for index in np.ndindex(*(side // 64 for side in TENFOLD)):
        file = folder.joinpath("large.zarr/0/c", *map(str, index))
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder.joinpath("in.zarr/0/c", *(str(i % 16) for i in index)), file)
    large = volumes.as_image(folder / "large.zarr")
    for budget in (SMALL_BUDGET, 4 * 10**9):
        small, tenfold = (in_a_process(each, out, budget) for each in (image, large))
        name = f"{budget / 1e6:,.0f} MB budget"
        for size, found in (("1 GB", small), ("10 GB", tenfold)):
            yield Figure(f"{name}, {size}: decodes per chunk", found["decodes"], "x", at_most=1.3)
            yield Figure("  peak resident memory", found["peak_bytes"] / 1e6, " MB")
        yield Figure("  that, less the budget", (tenfold["peak_bytes"] - budget) / 1e6, " MB")
        slowdown = tenfold["seconds"] / small["seconds"] / 10
        yield Figure("  time per voxel, 10 GB over 1 GB", slowdown, "x", at_most=1.2)


def in_a_process(image, out, budget):
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.export_alone", image, str(out), str(budget)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
