"""Independent results, and test data."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is absent")


def noise(shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def gaussian(array, sigma, truncate=4.0, mode="nearest"):
    return ndimage.gaussian_filter(array.astype(np.float64), sigma, truncate=truncate, mode=mode)


def boxes(data, size, mode, *, is_mirrored=False, **options):
    """Each voxel's box on a last axis, and the offsets along it. `mode` is that of `np.pad`."""
    margins = [((side - is_mirrored) // 2, (side - 1 + is_mirrored) // 2) for side in size]
    windows = sliding_window_view(np.pad(data, margins, mode, **options), size)
    offsets = np.array(list(itertools.product(*(range(-a, b + 1) for a, b in margins))))
    return windows.reshape(*data.shape, -1), offsets


def first_maxima(data, size):
    """The voxels that are the first to hold the greatest value of their box, inside the volume."""
    ranks = np.unique(data, return_inverse=True)[1].reshape(data.shape) + 1
    windows, offsets = boxes(ranks, size, "constant")
    return ~offsets[windows.argmax(-1)].any(-1)


def assert_close(result, expected):
    """Equal to within the rounding of float32 sums."""
    assert result.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * scale)


def texture(shape, seed=0):
    """Features a few voxels wide, everywhere."""
    return (
        100 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.2)
    ).astype(np.float32)


def waves(positions, amplitude=3.0):
    """A smooth field at ``(axis, ...)`` positions. No displacement is longer than `amplitude`."""
    ndim = len(positions)
    phases = [
        positions[a - 1] / (23 + 2 * a) + positions[a - 2] / (31 - 3 * a) + a for a in range(ndim)
    ]
    return amplitude / np.sqrt(ndim) * np.sin(phases)


def resampled(array, field, order=1, mode="nearest"):
    positions = np.indices(array.shape) + field
    return ndimage.map_coordinates(array.astype(np.float64), positions, order=order, mode=mode)


def node_positions(field, image):
    """Of a lattice's nodes, in the image's voxels. Both are `ArrayInfo`."""
    along = [
        (field.offset[a] + np.arange(field.shape[a]) * field.voxel_size[a] - start) / size
        for a, start, size in zip(
            range(1, len(field.shape)), image.offset, image.voxel_size, strict=True
        )
    ]
    return np.array(np.meshgrid(*along, indexing="ij"))
