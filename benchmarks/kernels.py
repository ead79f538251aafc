"""Kernels on one thread, each giving a 64 x 128 x 128 block, against SciPy, OpenCV and NumPy."""

import math
from functools import partial

import cv2
import numba
import numpy as np
from scipy import ndimage

import chunkplan as cp
from benchmarks.measure import Figure, median_seconds
from chunkplan import ops
from chunkplan._devices import CPU

SHAPE = (64, 128, 128)
SIGMA, TRUNCATE, RADIUS = 2, 3, 6
TAPS = cv2.getGaussianKernel(2 * RADIUS + 1, SIGMA, cv2.CV_32F).ravel()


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


def compared(what, contenders, targets=(), rounds=15, calls=10):
    """A round is several calls in a row, since the engine's kernels also run back to back."""
    expected = inner(list(contenders.values())[1]())

    def check(name, result):
        np.testing.assert_allclose(inner(result), expected, rtol=1e-5, atol=1e-3, err_msg=name)

    def repeated(work):
        for _ in range(calls - 1):
            work()
        return work()

    timed = {name: lambda w=work: partial(repeated, w) for name, work in contenders.items()}
    times = {name: 1000 * s / calls for name, s in median_seconds(timed, check, rounds).items()}
    own = times.pop("chunkplan")
    yield Figure(what, own, " ms")
    for name, each in times.items():
        yield Figure(
            f"  faster than {name} ({each:,.1f} ms)", each / own, "x", dict(targets).get(name)
        )


@numba.njit(fastmath={"contract"})
def loop_nest(block, taps):
    """What numba makes of the plainest valid-region Gaussian, with a constant number of taps."""
    result = np.empty(SHAPE, np.float32)
    plane, row = np.empty(block.shape[1:], np.float32), np.empty(block.shape[2], np.float32)
    for z in range(SHAPE[0]):
        for y in range(block.shape[1]):
            for x in range(block.shape[2]):
                total = np.float32(0)
                for k in range(2 * RADIUS + 1):
                    total += taps[k] * np.float32(block[z + k, y, x])
                plane[y, x] = total
        for y in range(SHAPE[1]):
            for x in range(block.shape[2]):
                total = np.float32(0)
                for k in range(2 * RADIUS + 1):
                    total += taps[k] * plane[y + k, x]
                row[x] = total
            for x in range(SHAPE[2]):
                total = np.float32(0)
                for k in range(2 * RADIUS + 1):
                    total += taps[k] * row[x + k]
                result[z, y, x] = total
    return result


def opencv_gaussian(block):
    """OpenCV filters planes, so z is a second filter, of the planes flattened to rows."""
    rows = cv2.sepFilter2D(block.reshape(len(block), -1), cv2.CV_32F, np.ones(1, np.float32), TAPS)
    planes = rows[RADIUS:-RADIUS].reshape(-1, block.shape[2])
    return cv2.sepFilter2D(planes, cv2.CV_32F, TAPS, TAPS).reshape(-1, *block.shape[1:])


def gaussian(dtype):
    block = block_for(RADIUS, dtype)
    contenders = {
        "chunkplan": ours([ops.Gaussian(SIGMA, TRUNCATE)], block),
        "SciPy": lambda: ndimage.gaussian_filter(
            block, SIGMA, truncate=TRUNCATE, output=np.float32
        ),
        "OpenCV": lambda: opencv_gaussian(block),
        "a numba loop nest": lambda: loop_nest(block, TAPS),
    }
    return compared(f"Gaussian, {dtype}", contenders, {"SciPy": 15, "OpenCV": 3})


def median(dtype):
    block = block_for(1, dtype)
    contenders = {
        "chunkplan": ours([ops.Median(3)], block),
        "SciPy": lambda: ndimage.median_filter(block, 3),
    }
    return compared(f"3x3x3 median, {dtype}", contenders, {"SciPy": 30}, 5, calls=1)


def pointwise(dtype):
    chain = [ops.Scale(1.5, -10), ops.Clip(0, 200), root(), ops.Threshold(9)]
    gain, offset = np.float32([1.5, -10])
    # NumPy's temporaries stay in the cache for one block, and not for sixteen.
    for blocks in (1, 16):
        x = np.concatenate([block_for(0, dtype)] * blocks)
        contenders = {
            "chunkplan": ours(chain, x),
            "NumPy": lambda x=x: (np.sqrt(np.clip(x * gain + offset, 0, 200)) >= 9).view(np.uint8),
        }
        what = f"scale, clip, sqrt, threshold, {dtype}, {blocks} block(s)"
        yield from compared(what, contenders, {"NumPy": 8}, calls=16 // blocks)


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
        yield from compared(f"{what}, uint16", contenders, rounds=3, calls=1)


def run(folder):
    cv2.setNumThreads(1)
    for work in (gaussian, median, pointwise):
        for dtype in ("uint8", "uint16", "float32"):
            yield from work(dtype)
    yield from others()
