"""Derivatives have one scale, and a wide bell costs no more than the volume under it."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise

SHAPE = (24, 48, 48)
MIDDLE = (12, 24, 24)


def thick(data, voxel_size=(5, 2, 2), units="um"):
    return cp.open(data.astype(np.float32), voxel_size=voxel_size, units=units)


@pytest.mark.parametrize("sigma", ["0.01 um", "1 um", "2 um", "6 um", 0.3, 2])
def test_a_flat_image_has_no_laplacian(make_engine, sigma):
    flat = np.full((6, 8, 8), 1000)
    p = cp.Pipeline(thick(flat), [ops.LaplacianOfGaussian(sigma)], engine=make_engine())
    assert not p.read().any()


def test_a_flat_image_has_no_laplacian_under_a_narrow_gaussian_in_square_voxels(make_engine):
    flat = np.full((6, 8, 8), 1000, np.uint16)
    assert not cp.Pipeline(flat, [ops.LaplacianOfGaussian((0.4, 1, 1))]).read().any()


@pytest.mark.parametrize("sigma", ["0.1 um", "3 um", 2])
@pytest.mark.parametrize("axis", range(3))
def test_a_slope_and_a_curvature_have_one_size_on_every_axis(engine, sigma, axis):
    # In units of the shortest side, 2 um.
    place = (np.indices(SHAPE)[axis] - MIDDLE[axis]) * (2.5, 1, 1)[axis]
    for voxel_size, units in [((5, 2, 2), "um"), ((5000, 2, 2), ("nm", "um", "um"))]:
        for op, data, size in [
            (ops.GradientMagnitude, 7 * place, 7),
            (ops.LaplacianOfGaussian, 3 * place**2, 6),
        ]:
            p = cp.Pipeline(thick(data, voxel_size, units), [op(sigma)], engine=engine)
            assert p.read(0, MIDDLE).item() == pytest.approx(size, rel=1e-4)


def test_a_derivative_has_one_size_at_every_level(make_engine):
    place = np.indices((8, 256))[1] - 128.0
    for op, data, size in [
        (ops.GradientMagnitude, 7 * place, 7),
        (ops.LaplacianOfGaussian, 3 * place**2, 6),
    ]:
        levels = [data.reshape(8, -1, 2**level).mean(-1) for level in range(5)]
        p = cp.Pipeline(levels, [op((0, 8))], engine=make_engine())
        for level in range(5):
            assert p.read(level, (4, 128 >> level)).item() == pytest.approx(size, rel=0.03)


@pytest.mark.parametrize(("padding", "mode"), [("edge", "nearest"), ("zero", "constant")])
def test_a_gaussian_far_wider_than_the_volume_is_cut_to_it(engine, padding, mode):
    data = noise((4, 16, 16), np.float32)
    for op, function in [
        (ops.Gaussian(200), ndimage.gaussian_filter),
        (ops.GradientMagnitude(200), ndimage.gaussian_gradient_magnitude),
        (ops.LaplacianOfGaussian(200), ndimage.gaussian_laplace),
    ]:
        p = cp.Pipeline(data, [op], padding=padding, engine=engine)
        expected = function(data.astype(float), 200, mode=mode)
        # With zeros all round, the result is a millionth of the image.
        np.testing.assert_allclose(p.read(), expected, atol=1e-4 * abs(expected).max())
    assert engine.stats().peak_bytes < 2**20
