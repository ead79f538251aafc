"""The whole job on public images of nuclei, against scikit-image."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.filters import threshold_otsu
from skimage.measure import regionprops_table
from skimage.segmentation import watershed

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import CORPUS, needs_corpus


@needs_corpus
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xyz_8bit__nuclei_autothresh.tif", {}),
        ("syto.zarr", {"voxel_size": 1, "units": "um"}),
    ],
)
def test_nuclei_are_counted_and_measured_as_by_scikit_image(engine, name, options):
    source = cp.open(CORPUS / name, **options)
    image = cp.Pipeline(source, engine=engine).read()
    spacing = np.array(source.info(0).voxel_size)
    chain = [ops.Clip(high=4095), ops.Gaussian("1 um")]
    smooth = cp.Pipeline(source, chain, engine=engine).read()
    low = float(threshold_otsu(smooth))
    chain += [ops.Threshold(low), ops.FillHoles(), ops.SplitTouching("4.5 um")]
    cells = cp.Pipeline(source, [*chain, ops.SizeFilter("50 um^3")], (20, 50, 50), engine=engine)
    table = cp.measure(cells, source).set_index("label")

    mask = ndimage.binary_fill_holes(smooth >= low)
    heights = ndimage.distance_transform_edt(mask, spacing)
    reach = np.maximum(4.5 // spacing, 1).astype(int)
    clumps = ndimage.label(mask)[0]
    window = np.ones(2 * reach + 1)
    peaks = peak_local_max(heights, footprint=window, labels=clumps, exclude_border=False)
    # `min_distance` is one number for all axes, so equal peaks are spaced out here.
    kept = []
    for peak in sorted(peaks.tolist()):
        near = (each for each in kept if (abs(np.subtract(each, peak)) <= reach).all())
        if not any(clumps[tuple(each)] == clumps[tuple(peak)] for each in near):
            kept.append(peak)
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(np.transpose(kept))] = range(1, len(kept) + 1)
    labels = watershed(-heights, markers, mask=mask)
    labels[np.bincount(labels.ravel())[labels] * spacing.prod() < 50] = 0

    # Which of two equally high voxels is the peak decides the order, so take our numbers.
    ours = cells.read()
    labels = np.append(0, ours[markers > 0])[labels]
    assert np.count_nonzero(ours != labels) <= 0.001 * mask.sum()
    properties = ["label", "area", "centroid", "intensity_mean"]
    known = regionprops_table(labels, image, properties, spacing=spacing)
    assert table.index.tolist() == known["label"].tolist()
    is_same = ~table.index.isin([*ours[ours != labels], *labels[ours != labels]])
    assert is_same.sum() > max(0.9 * len(table), 50)
    for column, name in [("area",) * 2, ("centroid-y", "centroid-1"), ("intensity_mean",) * 2]:
        np.testing.assert_allclose(table[column][is_same], known[name][is_same])
