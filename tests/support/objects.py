"""Masks to find objects in, and scikit-image's way to split them."""

import numpy as np
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.segmentation import watershed


def blobs(shape, random, share, sigma):
    smooth = ndimage.gaussian_filter(random.random(shape), sigma)
    return (smooth < np.quantile(smooth, share)).astype(np.uint8)


def balls(shape, count, radii, random):
    mask = np.zeros(shape, np.uint8)
    grid = np.ogrid[tuple(map(slice, shape))]
    for _ in range(count):
        squares = sum((along - random.uniform(0, along.size)) ** 2 for along in grid)
        mask |= squares <= random.uniform(*radii) ** 2
    return mask


def spiral(side):
    mask = np.zeros((side, side), np.uint8)
    y, x, dy, dx = 0, 0, 0, 1
    for length in [side - 1, *np.repeat(range(side - 1, 0, -2), 2)]:
        for _ in range(length):
            mask[y, x] = 1
            y, x = y + dy, x + dx
        dy, dx = dx, -dy
    return mask


def split_by_skimage(mask, distance):
    heights = ndimage.distance_transform_edt(mask)
    clumps = ndimage.label(mask)[0]
    peaks = peak_local_max(heights, min_distance=distance, labels=clumps, exclude_border=False)
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(np.transpose(sorted(peaks.tolist())))] = range(1, len(peaks) + 1)
    return watershed(-heights, markers, mask=mask)
