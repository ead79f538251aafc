"""Kernels on one thread, each giving a 64 x 128 x 128 block, against SciPy, OpenCV and NumPy."""

import itertools
import math
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from scipy import ndimage

import chunkplan as cp
from benchmarks.harness.paired import BLOCKS, FEW_BLOCKS, close_to, compare, ready
from benchmarks.workloads import RADIUS, SIGMA, TRUNCATE
from chunkplan import ops
from chunkplan._devices import CPU

SHAPE = (64, 128, 128)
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
    (step,) = cp.Pipeline(block, chain).node.steps_at(0)
    return lambda: CPU.run(step.program, block[None])[0]


def inner(array):
    return array[
        tuple(slice((a - b) // 2, (a + b) // 2) for a, b in zip(array.shape, SHAPE, strict=True))
    ]


def compared(what, own, peer, least=None, blocks=BLOCKS, calls=10):
    """Each time is of several calls in a row, since the engine's kernels also run back to back."""

    def repeated(work):
        for _ in range(calls - 1):
            work()
        return work()

    def check(theirs, ours):
        close_to(1e-3)(*((theirs, ours) if theirs.shape == ours.shape else (inner(theirs), ours)))

    contenders = (ready(partial(repeated, work)) for work in (peer, own))
    figure = compare(what, *contenders, check, blocks, at_least=least)
    return replace(figure, seconds=tuple(each / calls for each in figure.seconds))


def opencv_gaussian(block):
    """OpenCV filters planes, so z is a second filter, of the planes flattened to rows."""
    rows = cv2.sepFilter2D(block.reshape(len(block), -1), cv2.CV_32F, np.ones(1, np.float32), TAPS)
    planes = rows[RADIUS:-RADIUS].reshape(-1, block.shape[2])
    return cv2.sepFilter2D(planes, cv2.CV_32F, TAPS, TAPS).reshape(-1, *block.shape[1:])


def gaussian(dtype):
    block = block_for(RADIUS, dtype)
    own = ours([ops.Gaussian(SIGMA, TRUNCATE)], block)
    scipy = partial(ndimage.gaussian_filter, block, SIGMA, truncate=TRUNCATE, output=np.float32)
    yield compared(f"Gaussian, {dtype}, SciPy", own, scipy, 15)
    yield compared(f"Gaussian, {dtype}, OpenCV", own, partial(opencv_gaussian, block), 3)


def region():
    """Both write into one array, so neither pays for fresh pages."""
    voxels = np.tile(block_for(RADIUS, "uint8"), (1, 4, 8))[
        :, : 512 + 2 * RADIUS, : 1024 + 2 * RADIUS
    ]
    (step,) = cp.Pipeline(
        voxels, [ops.Gaussian(SIGMA, TRUNCATE), ops.Threshold(100)]
    ).node.steps_at(0)
    side = SHAPE[1]
    corners = list(itertools.product(range(0, 512, side), range(0, 1024, side)))
    reach = side + 2 * RADIUS
    blocks = [voxels[None, :, y : y + reach, x : x + reach].copy() for y, x in corners]
    outs = np.empty((2, 1, 64, 512, 1024), np.uint8)

    def block_by_block():
        for block, (y, x) in zip(blocks, corners, strict=True):
            CPU.run(step.program, block, out=outs[0, ..., y : y + side, x : x + side])
        return outs[0]

    at_once = partial(CPU.run, step.program, voxels[None], out=outs[1])
    what = "Gaussian and threshold of a 64 x 512 x 1024 region, uint8, its 32 blocks one by one"
    yield compared(what, at_once, block_by_block, blocks=FEW_BLOCKS, calls=1)


def median(dtype):
    block = block_for(1, dtype)
    own, scipy = ours([ops.Median(3)], block), partial(ndimage.median_filter, block, 3)
    yield compared(f"3³ median, {dtype}, SciPy", own, scipy, 30, FEW_BLOCKS, calls=1)


def pointwise(dtype):
    chain = [ops.Scale(1.5, -10), ops.Clip(0, 200), root(), ops.Threshold(9)]
    gain, offset = np.float32([1.5, -10])
    # The untimed first run is long enough for the CPU to find that this mask is a range of x.
    # NumPy's temporaries stay in the cache for one block, and not for sixteen.
    for blocks in (1, 16):
        x = np.concatenate([block_for(0, dtype)] * blocks)

        def numpy(x=x):
            return (np.sqrt(np.clip(x * gain + offset, 0, 200)) >= 9).view(np.uint8)

        what = f"Scale, clip, sqrt, threshold, {dtype}, {blocks} block{'s' * (blocks > 1)}, NumPy"
        yield compared(what, ours(chain, x), numpy, 8, calls=16 // blocks)


def others():
    for what, op, peer in [
        ("5³ mean", ops.Mean(5), lambda a: ndimage.uniform_filter(a, 5, np.float32)),
        ("5³ median", ops.Median(5), lambda a: ndimage.median_filter(a, 5)),
        ("15³ top-hat", ops.TopHat(15), lambda a: ndimage.white_tophat(a, 15)),
        (
            "Laplacian of Gaussian",
            ops.LaplacianOfGaussian(SIGMA),
            lambda a: ndimage.gaussian_laplace(a, SIGMA, np.float32),
        ),
        ("Gamma", ops.Gamma(0.7), lambda a: a ** np.float32(0.7)),
    ]:
        block = block_for(op.halo, "uint16")
        name = "NumPy" if what == "Gamma" else "SciPy"
        what = f"{what}, uint16, {name}"
        yield compared(what, ours([op], block), partial(peer, block), blocks=FEW_BLOCKS, calls=1)


def run(folder):
    cv2.setNumThreads(1)
    for work in (gaussian, median, pointwise):
        for dtype in ("uint8", "uint16", "float32"):
            yield from work(dtype)
    yield from region()
    yield from others()
