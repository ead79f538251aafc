"""What the CUDA kernels load, counted in their build for the CPU, and their registers."""

import re
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
from scipy import ndimage

import chunkplan as cp
from benchmarks.harness.figure import Figure, MeasurementError
from chunkplan import ops
from chunkplan._devices.cuda_device import cuda_device
from tests.support import emulated_cupy, nvrtc

SIGMA = 2
RADIUS = 4 * SIGMA
STORED_SIDE = 64
BLOCK = (64, 256, 256)
UNALIGNED = (64, 255, 255)
VIEW = (1, 1024, 1024)
ARCHITECTURES = ("sm_75", "sm_90")


@contextmanager
def emulated_engine():
    with mock.patch.dict(sys.modules, cupy=emulated_cupy):
        cuda_device.cache_clear()
        try:
            with cp.Engine("cuda") as engine:
                emulated_cupy.kernels.counts.clear()
                emulated_cupy.launches.clear()
                yield engine
        finally:
            cuda_device.cache_clear()


def counted(op, reference, shape, dtype):
    """Each kernel's counts for a voxel of one block, whose halo is all inside the volume."""
    corner = [side if side > 1 else RADIUS for side in shape]
    box = tuple(slice(start, start + side) for start, side in zip(corner, shape, strict=True))
    needed = tuple(slice(each.start - RADIUS, each.stop + RADIUS) for each in box)
    data = np.zeros([each.stop + RADIUS for each in box], dtype)
    data[needed] = np.random.default_rng(0).integers(256, size=data[needed].shape)
    with emulated_engine() as engine:
        result = cp.Pipeline(cp.open(data, chunks=STORED_SIDE), [op], shape, engine=engine).read(
            0, box
        )
    expected = reference(data[needed].astype(np.float32))[(slice(RADIUS, -RADIUS),) * 3]
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    return {
        kernel: {name: count / result.size for name, count in counts.items()}
        for kernel, counts in emulated_cupy.kernels.counts.items()
    }


def loads(what, shape, dtype, under=None):
    op = ops.Gaussian(SIGMA)
    counts = counted(op, lambda data: ndimage.gaussian_filter(data, SIGMA), shape, dtype)
    total = sum(each["loads"] for each in counts.values())
    yield Figure(f"Gaussian, {what}: global loads a voxel", [total], "", under=under)
    yield Figure("Of those, in gathering the block", [total - counts["run"]["loads"]], "")


def resources(what):
    """Of the generated kernels that were launched last."""
    for architecture in ARCHITECTURES:
        logs = [nvrtc.compiled(each, architecture)[1] for each in set(emulated_cupy.launches)]

        def most(pattern, logs=logs):
            return [max(int(re.search(pattern, log)[1]) for log in logs)]

        where = f"{what}, {architecture}"
        yield Figure(f"{where}: registers", most(r"Used (\d+) registers"), "")
        yield Figure(f"{where}: stack and spills", most(r"(\d+) bytes stack frame"), " B", under=1)


def run(folder):
    if nvrtc.library() is None:
        raise MeasurementError("NVRTC is not installed")
    yield from loads("64 × 256 × 256 of uint8", BLOCK, np.uint8, under=6)
    yield from loads("64 × 256 × 256 of float32", BLOCK, np.float32, under=6)
    yield from loads("64 × 256 × 256 of uint16", BLOCK, np.uint16, under=6)
    yield from loads("64 × 255 × 255 of uint16", UNALIGNED, np.uint16)
    yield from loads("one 1024² plane of uint16", VIEW, np.uint16)
    yield from resources("Gaussian")
    for op, reference in (
        (ops.Erode(15), lambda data: ndimage.minimum_filter(data, 15)),
        (ops.Median(3), lambda data: ndimage.median_filter(data, 3)),
    ):
        what = f"{op.name.capitalize()} of {op.size}³"
        counts = counted(op, reference, (32, 128, 128), np.uint16)["run"]
        yield Figure(f"{what}: global loads a voxel, after gathering", [counts["loads"]], "")
        yield from resources(what)
