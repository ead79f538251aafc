"""Our side of the main comparisons, in the public API alone, so that any revision can run them.

A workload is a generator. Each turn sets up, untimed, and yields the work to time.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import chunkplan as cp
from benchmarks import volumes
from chunkplan import ops

SIGMA, TRUNCATE, RADIUS = 2, 3, 6
VIEW_VOLUME, PLANE = (192, 2048, 2048), 96
GAUSSIAN_VOLUME, MEDIAN_VOLUME, EXPORT_VOLUME = (128, 512, 512), (64, 256, 256), (256, 1024, 1024)
TRIVIAL_SIDE = 8
LOW = 120


@dataclass
class Read:
    pipeline: cp.Pipeline
    box: object = None

    def __call__(self):
        return self.pipeline.read(0, self.box)


@dataclass
class Export:
    pipeline: cp.Pipeline
    out: Path
    client: object = None

    def __post_init__(self):
        shutil.rmtree(self.out, ignore_errors=True)

    def __call__(self):
        return cp.export(self.pipeline, self.out, client=self.client, progress=False)


class Increment(cp.Op):
    def apply(self, block):
        return block + 1


def contender(workload):
    return lambda: next(workload)


def view_at(z=PLANE, margin=0):
    return np.s_[z - margin : z + 1 + margin, *[slice(512 - margin, 1536 + margin)] * 2]


def cold_reads(source, chain, box=None, chunks=None, workers=None):
    while True:
        with cp.Engine("cpu", workers=workers) as engine:
            yield Read(cp.Pipeline(source, chain, chunks, engine=engine), box)


def cold_view(folder):
    image = volumes.stored_nuclei(folder, VIEW_VOLUME)
    return cold_reads(image, [ops.Gaussian(SIGMA, TRUNCATE)], view_at())


def _with_source_held(folder):
    for read in cold_reads(volumes.stored_nuclei(folder, VIEW_VOLUME), [], view_at(margin=RADIUS)):
        read()
        yield read.pipeline.source, read.pipeline.engine


def next_plane(folder):
    for source, engine in _with_source_held(folder):
        p = cp.Pipeline(source, [ops.Gaussian(SIGMA, TRUNCATE)], engine=engine)
        for z in range(PLANE, 128 - RADIUS):
            yield Read(p, view_at(z))


def edit(folder):
    for source, engine in _with_source_held(folder):
        for step in range(26):
            chain = [ops.Gaussian(SIGMA + step / 200, TRUNCATE)]
            yield Read(cp.Pipeline(source, chain, engine=engine), view_at())


def gaussian(folder):
    voxels = volumes.loaded_nuclei(folder, GAUSSIAN_VOLUME)
    return cold_reads(voxels, [ops.Gaussian(SIGMA, TRUNCATE)], workers=1)


def median(folder):
    return cold_reads(volumes.loaded_nuclei(folder, MEDIAN_VOLUME), [ops.Median(3)], workers=1)


def trivial_voxels(count):
    shape = (TRIVIAL_SIDE * (count // 100), TRIVIAL_SIDE * 100)
    return np.random.default_rng(0).random(shape, np.float32)


def trivial_chunks(folder, count=10_000, op=None):
    source = cp.open(trivial_voxels(count), chunks=TRIVIAL_SIDE)
    return cold_reads(source, [op or ops.Scale(1, 1)], chunks=TRIVIAL_SIDE)


def export(folder, image=None, client=None, memory="4GB"):
    image = image or volumes.stored_nuclei(folder, EXPORT_VOLUME)
    while True:
        with cp.Engine("cpu", memory) as engine:
            p = cp.Pipeline(image, [ops.Gaussian(SIGMA), ops.Threshold(LOW)], engine=engine)
            yield Export(p, folder / "out.zarr", client)


WORKLOADS = {
    each.__name__: each
    for each in (cold_view, next_plane, edit, gaussian, median, trivial_chunks, export)
}
