"""Kernels on one thread, each giving a 64 x 128 x 128 block, against SciPy, OpenCV and NumPy."""

import math

import cv2
import numpy as np
from scipy import ndimage

import chunkplan as cp
from benchmarks.measure import Figure, median_seconds
from chunkplan import ops
from chunkplan._devices import CPU

SHAPE = (64, 128, 128)
SIGMA, TRUNCATE, RADIUS = 2, 3, 6


@cp.kernel
def root(x):
    return math.sqrt(x)


def block_for(halo, dtype):
    """Noisy nuclei, with the halo that every contender needs."""
    box = tuple(slice(1000, 1000 + side + 2 * halo) for side in SHAPE)
    return cp.Pipeline("synthetic://cells").read(0, box).astype(dtype)


def ours(chain, block):
    """What a call does once its block has been gathered."""
    (step,) = cp.Pipeline(block, chain)._node.steps_at(0)
    return lambda: CPU.run(step.program, block[None])[0]


def inner(array):
    return array[
        tuple(slice((a - b) // 2, (a + b) // 2) for a, b in zip(array.shape, SHAPE, strict=True))
    ]


def compared(what, contenders, targets=(), rounds=15):
    expected = inner(list(contenders.values())[1]())

    def check(name, result):
        np.testing.assert_allclose(inner(result), expected, rtol=1e-5, atol=1e-3, err_msg=name)

    seconds = median_seconds({k: lambda v=v: v for k, v in contenders.items()}, check, rounds)
    own = seconds.pop("chunkplan")
    yield Figure(what, 1000 * own, " ms")
    for name, each in seconds.items():
        yield Figure(
            f"  faster than {name} ({1000 * each:,.1f} ms)",
            each / own,
            "x",
            dict(targets).get(name),
        )


def opencv_gaussian(block):
    """OpenCV filters planes, so z is a second filter, of the planes flattened to rows."""
    taps = cv2.getGaussianKernel(2 * RADIUS + 1, SIGMA, cv2.CV_32F)
    rows = cv2.sepFilter2D(block.reshape(len(block), -1), cv2.CV_32F, np.ones(1, np.float32), taps)
    planes = rows[RADIUS:-RADIUS].reshape(-1, block.shape[2])
    return cv2.sepFilter2D(planes, cv2.CV_32F, taps, taps).reshape(-1, *block.shape[1:])


def gaussian(dtype):
    block = block_for(RADIUS, dtype)
    contenders = {
        "chunkplan": ours([ops.Gaussian(SIGMA, TRUNCATE)], block),
        "SciPy": lambda: ndimage.gaussian_filter(
            block, SIGMA, truncate=TRUNCATE, output=np.float32
        ),
        "OpenCV": lambda: opencv_gaussian(block),
    }
    return compared(f"Gaussian, {dtype}", contenders, {"SciPy": 15, "OpenCV": 3}, 41)


def median(dtype):
    block = block_for(1, dtype)
    contenders = {
        "chunkplan": ours([ops.Median(3)], block),
        "SciPy": lambda: ndimage.median_filter(block, 3),
    }
    return compared(f"3x3x3 median, {dtype}", contenders, {"SciPy": 30}, 5)


def pointwise(dtype):
    block, (gain, offset) = block_for(0, dtype), np.float32([1.5, -10])
    chain = [ops.Scale(gain, offset), ops.Clip(0, 200), root(), ops.Threshold(9)]
    contenders = {
        "chunkplan": ours(chain, block),
        "NumPy": lambda: (np.sqrt(np.clip(block * gain + offset, 0, 200)) >= 9).view(np.uint8),
    }
    return compared(f"scale, clip, sqrt, threshold, {dtype}", contenders, {"NumPy": 8}, 41)


def others():
    for what, op, peer in [
        ("5x5x5 mean", ops.Mean(5), lambda a: ndimage.uniform_filter(a, 5, np.float32)),
        ("5x5x5 median", ops.Median(5), lambda a: ndimage.median_filter(a, 5)),
        ("15x15x15 top-hat", ops.TopHat(15), lambda a: ndimage.white_tophat(a, 15)),
        (
            "Laplacian of Gaussian",
            ops.LaplacianOfGaussian(SIGMA),
            lambda a: ndimage.gaussian_laplace(a, SIGMA, np.float32),
        ),
        ("gamma", ops.Gamma(0.7), lambda a: a ** np.float32(0.7)),
    ]:
        block = block_for(op.halo, "uint16")
        name = "NumPy" if what == "gamma" else "SciPy"
        contenders = {"chunkplan": ours([op], block), name: lambda: peer(block)}  # noqa: B023
        yield from compared(f"{what}, uint16", contenders, rounds=3)


def run(folder):
    cv2.setNumThreads(1)
    for work in (gaussian, median, pointwise):
        for dtype in ("uint8", "uint16", "float32"):
            yield from work(dtype)
    yield from others()
