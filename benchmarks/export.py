"""A Gaussian (sigma 2) and a threshold, exported from uint8 zarr in 64^3 chunks."""

import os
import shutil
from contextlib import ExitStack
from functools import partial

import chunkmirage
import dask.array as da
import numpy as np
import psutil
import zarr
from chunkmirage_contrib import ops as mirage_ops
from dask_image.ndfilters import gaussian_filter

from benchmarks import volumes, workloads
from benchmarks.harness.figure import Figure
from benchmarks.harness.paired import FEW_BLOCKS, compare
from benchmarks.harness.process import Process
from benchmarks.workloads import LOW, SIGMA, contender
from chunkplan._export.cluster import local_cluster

GIGABYTE, TENFOLD = (1024, 1024, 1024), (2560, 2048, 2048)
# The peers take minutes for a gigabyte with their default chunks.
EIGHTH = (512, 512, 512)
SMALL_BUDGET = 512 * 10**6
MIRAGE_CHUNKS, DASK_CHUNKS = (128, 256, 256), (256, 256, 256)


def dask_image(image, out, chunks):
    voxels = da.from_zarr(f"{image}/0", chunks=chunks).astype("f4")
    (gaussian_filter(voxels, SIGMA, mode="nearest") >= LOW).astype("u1").to_zarr(str(out))
    return out


def mirage(image, out, chunks):
    ops = [mirage_ops.Gaussian(sigma=SIGMA, truncate=4), mirage_ops.Threshold(low=LOW)]
    p = chunkmirage.Pipeline(chunkmirage.open_source(image), ops, chunk_shape=chunks)
    chunkmirage.materialize(p, str(out), levels=[0])
    return out


def finest(path):
    if isinstance(node := zarr.open(path, mode="r"), zarr.Array):
        return node[:]
    return node[node.attrs["ome"]["multiscales"][0]["datasets"][0]["path"]][:]


def same_masks(one, other):
    one, other = finest(one), finest(other)
    assert one.shape == other.shape
    assert one.any()
    # Rounding tips a few voxels over the threshold.
    assert np.count_nonzero(one != other) < 1e-6 * one.size


def against_peers(folder):
    out = folder / "theirs.zarr"

    def afresh(*work):
        shutil.rmtree(out, ignore_errors=True)
        return partial(*work)

    for what, shape, peer, chunks, least in [
        ("1 GB, faster than dask-image, best chunks", GIGABYTE, dask_image, DASK_CHUNKS, 5),
        ("1 GB, faster than chunkmirage, best chunks", GIGABYTE, mirage, MIRAGE_CHUNKS, 3),
        ("134 MB, faster than dask-image", EIGHTH, dask_image, None, 5),
        ("134 MB, faster than chunkmirage", EIGHTH, mirage, None, 3),
    ]:
        image = volumes.stored_nuclei(folder, shape)
        theirs = partial(afresh, peer, image, out, chunks)
        ours = contender(workloads.export(folder, image))
        yield compare(what, theirs, ours, same_masks, FEW_BLOCKS, at_least=least)


def on_workers(folder, image):
    """Each worker is held to a core, or its readers and writers would use the other's too."""
    with ExitStack() as stack:
        contenders, cores = [], sorted(os.sched_getaffinity(0))
        for count in (1, 2):
            client = stack.enter_context(local_cluster(count, 1))
            for pid, core in zip(client.run(os.getpid).values(), cores, strict=False):
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, {core})
            (own := folder / f"{count} workers").mkdir()
            contenders.append(contender(workloads.export(own, image, client)))
        what = "1 GB, two dask workers faster than one"
        return compare(what, *contenders, same_masks, FEW_BLOCKS, at_least=1.6)


def at_scale(folder, image):
    """The larger volume repeats the smaller one's chunks, as files of their own."""
    volumes.create(folder / "tenfold.zarr/0", TENFOLD)
    for index in np.ndindex(*(side // 64 for side in TENFOLD)):
        file = folder.joinpath("tenfold.zarr/0/c", *map(str, index))
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile("/".join([image, "0/c", *(str(i % 16) for i in index)]), file)
    images = {1: image, 10: volumes.as_image(folder / "tenfold.zarr")}
    for budget in (SMALL_BUDGET, 4 * 10**9):
        name, per_gigabyte = f"{budget / 1e6:,.0f} MB budget", {}
        for size, each in images.items():
            with Process("benchmarks.export_alone", folder, each, budget) as export:
                seconds, decodes, peak = export.numbers("seconds", "decodes", "peak_bytes")
            per_gigabyte[size] = seconds / size
            yield Figure(f"{name}, {size} GB: decodes per chunk", [decodes], "", under=1.3)
            yield Figure(f"{name}, {size} GB: peak memory", [peak / 1e6], " MB")
        slowdown = per_gigabyte[10] / per_gigabyte[1]
        yield Figure(f"{name}: time per voxel, 10 GB over 1 GB", [slowdown], "×", under=1.2)


def run(folder):
    yield from against_peers(folder)
    image = volumes.stored_nuclei(folder, GIGABYTE)
    yield on_workers(folder, image)
    yield from at_scale(folder, image)
