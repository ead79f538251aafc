"""Independent results, and test data."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is absent")


def noise(shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def gaussian(array, sigma, truncate=4.0, mode="nearest"):
    return ndimage.gaussian_filter(array.astype(np.float64), sigma, truncate=truncate, mode=mode)


def assert_close(result, expected):
    """Equal to within the rounding of float32 sums."""
    assert result.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * scale)
