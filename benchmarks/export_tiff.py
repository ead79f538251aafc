"""An export as OME-TIFF, over the same export as OME-Zarr. The source is zarr in 64^3 chunks."""

import shutil
from functools import partial

import numpy as np
import tifffile
import zarr

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.paired import FEW_BLOCKS, compare
from benchmarks.workloads import EXPORT_VOLUME, LOW, SIGMA, contender
from chunkplan import ops

CHAINS = {
    "a Gaussian and a threshold": [ops.Gaussian(SIGMA), ops.Threshold(LOW)],
    "a Gaussian, as float32": [ops.Gaussian(SIGMA)],
    "a copy of the uint8 image": [],
}


def exports(image, chain, out):
    while True:
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        with cp.Engine("cpu", "4GB") as engine:
            yield partial(cp.export, cp.Pipeline(image, chain, engine=engine), out, progress=False)


def same_voxels(tiff, store):
    voxels = tifffile.imread(tiff)
    assert voxels.any()
    assert np.array_equal(voxels, zarr.open_array(store / "0", mode="r")[:])


def run(folder):
    image = volumes.stored_nuclei(folder, EXPORT_VOLUME)
    for what, chain in CHAINS.items():
        both = (
            contender(exports(image, chain, folder / f"out.ome.{end}")) for end in ("tif", "zarr")
        )
        yield compare(f"268 MB, TIFF over zarr: {what}", *both, same_voxels, FEW_BLOCKS, under=1.3)
