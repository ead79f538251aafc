"""Labelling, measuring and splitting in chunks, against tools that have the volume in memory."""

import cc3d
import dask.array
import numpy as np
from dask_image import ndmeasure
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.measure import regionprops_table
from skimage.segmentation import watershed

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.figure import Figure
from benchmarks.harness.paired import FEW_BLOCKS, compare, ready
from benchmarks.harness.process import Process
from chunkplan import ops

CHUNK_SIDE = 128
PEAK_DISTANCE = 5
STATISTICS = [f"intensity_{name}" for name in ("mean", "min", "max", "std")]


def cold(work, *arrays, kind="mask"):
    """Each run has a new engine, which holds neither a chunk nor a summary."""

    def set_up():
        engine = cp.Engine("cpu")
        kinds = (kind, "image")
        sources = [cp.open(a, chunks=CHUNK_SIDE, kind=k) for a, k in zip(arrays, kinds)]  # noqa: B905
        return lambda: work(cp.Pipeline(sources[0], engine=engine), *sources[1:])

    return set_up


def have_the_same_objects(a, b):
    pairs = np.unique(a[a > 0].astype(np.int64) << 32 | b[a > 0])
    np.testing.assert_array_equal(a > 0, b > 0)
    assert len(pairs) == a.max() == b.max()


def labelling(mask):
    ours = cold(lambda p: cp.Pipeline(p, [ops.Label()]).read(), mask)
    in_memory = ready(lambda: cc3d.connected_components(mask, connectivity=6, out_dtype=np.uint32))
    yield compare("Label, faster than cc3d in memory", in_memory, ours, at_least=0.8)
    chunked = dask.array.from_array(mask, CHUNK_SIDE)
    theirs = ready(lambda: ndmeasure.label(chunked)[0].compute())
    what = "Label, faster than dask-image"
    yield compare(what, theirs, ours, have_the_same_objects, FEW_BLOCKS, at_least=80)


def measuring(mask):
    labels = ndimage.label(mask, output=np.uint32)[0]
    image = np.random.default_rng(1).integers(0, 4096, mask.shape, np.uint16)
    properties = ["label", "area", "centroid", "bbox", *STATISTICS]

    def check(theirs, ours):
        names = {"centroid-0": "centroid-z", "bbox-5": "stop-x"}
        for name in ("label", "area", *names, *STATISTICS):
            np.testing.assert_allclose(ours[names.get(name, name)], theirs[name], rtol=1e-9)

    return compare(
        "measure, faster than regionprops_table",
        ready(lambda: regionprops_table(labels, image, properties)),
        cold(cp.measure, labels, image, kind="label"),
        check,
        at_least=2,
    )


def splitting(mask):
    def recipe():
        heights = ndimage.distance_transform_edt(mask)
        clumps = ndimage.label(mask)[0]
        peaks = peak_local_max(heights, PEAK_DISTANCE, labels=clumps, exclude_border=False)
        markers = np.zeros(mask.shape, np.int32)
        markers[tuple(np.transpose(sorted(peaks.tolist())))] = range(1, len(peaks) + 1)
        return watershed(-heights, markers, mask=mask)

    def check(theirs, ours):
        assert theirs.max() == ours.max()
        assert np.count_nonzero(theirs != ours) < 0.002 * np.count_nonzero(mask)

    ours = cold(lambda p: cp.Pipeline(p, [ops.SplitTouching(PEAK_DISTANCE)]).read(), mask)
    what = "SplitTouching, faster than scikit-image"
    return compare(what, ready(recipe), ours, check, FEW_BLOCKS, at_least=5)


def growth():
    found = {}
    for gigabytes in (1, 10):
        with Process("benchmarks.objects_alone", gigabytes) as process:
            seconds, peak, table = process.numbers("seconds", "peak_bytes", "table_bytes")
        found[gigabytes] = seconds, peak - table
        yield Figure(f"{gigabytes} GB labelled and measured: time", [seconds], " s")
        yield Figure(
            f"{gigabytes} GB: peak memory besides the table", [(peak - table) / 1e6], " MB"
        )
    time, memory = np.divide(found[10], found[1])
    yield Figure("Time for each GB, at 10 GB over 1 GB", [time / 10], "×", under=1.2)
    yield Figure("Memory, at 10 GB over 1 GB", [memory], "×", under=1.2)


def run(folder):
    mask = volumes.balls()
    yield from labelling(mask)
    yield measuring(mask)
    yield splitting(mask[:128, :256, :256].copy())
    yield from growth()
