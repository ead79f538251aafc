"""`measure` equals scikit-image's `regionprops_table`."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage.measure import regionprops_table

import chunkplan as cp
from chunkplan import ops
from tests.support.objects import blobs

PROPERTIES = ["label", "num_pixels", "area", "centroid", "bbox"]
STATISTICS = [f"intensity_{name}" for name in ("mean", "min", "max", "std")]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    tiles = {0: (), 1: (7,), 2: (8, 9), 3: (4, 8, 9)}
    monkeypatch.setattr("chunkplan._graph.objects.tiling._TILES", tiles)


def volume(shape=(9, 20, 21), dtype=np.uint16):
    random = np.random.default_rng(0)
    labels = ndimage.label(blobs(shape, random, 0.15, 0.8))[0]
    return labels, (1000 * random.random(shape)).astype(dtype)


def assert_equals_regionprops(table, labels, image, spacing, origin=0, offset=0, suffix=""):
    known = regionprops_table(labels, np.float64(image), PROPERTIES + STATISTICS, spacing=spacing)
    axes = "zyx"[-labels.ndim :]
    origin = np.broadcast_to(origin, labels.ndim)
    shift = offset + origin * spacing
    expected = {name: known[name] for name in PROPERTIES[:3]}
    for i, axis in enumerate(axes):
        expected[f"centroid-{axis}"] = known[f"centroid-{i}"] + shift[i]
        expected[f"start-{axis}"] = known[f"bbox-{i}"] + origin[i]
        expected[f"stop-{axis}"] = known[f"bbox-{i + len(axes)}"] + origin[i]
    expected |= {name + suffix: known[name] for name in STATISTICS}
    expected["intensity_sum" + suffix] = ndimage.sum_labels(image, labels, known["label"])
    assert len(table) > 3
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, rtol=1e-11, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("shape", [(30, 41), (9, 20, 21), (1, 30, 41)])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_the_table_equals_regionprops(engine, shape, dtype):
    labels, image = volume(shape, dtype)
    spacing = (2, 0.5, 0.25)[-len(shape) :]
    offset = (10, -3, 7)[-len(shape) :]
    grid = {"voxel_size": spacing, "offset": offset, "units": "um"}
    cells = cp.Pipeline(cp.open(labels, kind="label", **grid), engine=engine)
    table = cp.measure(cells, cp.open(image, **grid))
    assert_equals_regionprops(table, labels, image, spacing, offset=offset)


def test_a_mask_is_labelled_first_and_a_box_keeps_the_ids_and_the_positions(engine):
    labels, image = volume()
    mask = cp.Pipeline(cp.open(labels > 0), engine=engine)
    box = np.s_[2:7, 3:19, 10:]
    table = cp.measure(mask, image, box=box)
    assert_equals_regionprops(table, labels[box], image[box], (1, 1, 1), origin=(2, 3, 10))


@pytest.mark.parametrize("axes", ["cyx", "yxc"])
def test_each_time_point_has_rows_and_each_channel_columns(engine, axes):
    labels, image = volume((2, 30, 41))
    source = cp.open(np.moveaxis(image, 0, axes.index("c")), axes=axes)
    cells = cp.Pipeline(cp.open(labels, "tyx", kind="label"), engine=engine)
    table = cp.measure(cells, source)
    assert list(table)[:4] == ["label", "t", "num_pixels", "area"]
    for t, c in np.ndindex(2, 2):
        assert_equals_regionprops(table[table.t == t], labels[t], image[c], (1, 1), suffix=f"-{c}")


def test_no_chunking_changes_a_bit(make_engine):
    labels, image = volume(dtype=np.float64)
    first, second = (
        cp.measure(cp.Pipeline(labels > 0, [ops.Label()], chunks, engine=make_engine()), image)
        for chunks in (5, 11)
    )
    pd.testing.assert_frame_equal(first, second, check_exact=True)


def test_no_objects_is_an_empty_table_with_its_columns(engine):
    labels, image = volume()
    full = cp.measure(cp.Pipeline(labels > 0, engine=engine), image)
    for mask, box in [(labels < 0, None), (labels > 0, np.s_[3:3])]:
        empty = cp.measure(cp.Pipeline(mask, engine=engine), image, box=box)
        pd.testing.assert_frame_equal(empty, full[:0])


def test_mistakes_say_what_to_do(engine):
    labels, image = volume()
    mask = cp.Pipeline(labels > 0, engine=engine)
    with pytest.raises(cp.ChunkplanError, match="measure needs a mask or labels"):
        cp.measure(cp.Pipeline(image, engine=engine))
    with pytest.raises(cp.ChunkplanError, match=r"grids do not match.*Measure in the image that"):
        cp.measure(mask, image[:, ::2])
    with pytest.raises(cp.ChunkplanError, match="put SelectChannel first"):
        cp.measure(cp.Pipeline(cp.open(labels > 0, "cyx"), engine=engine))


@pytest.mark.parametrize("name", ["mask.ome.zarr", "image.ome.zarr/labels/mask", "mask.ome.tif"])
def test_an_exported_mask_has_the_same_objects(engine, tmp_path, name):
    labels, _ = volume()
    image = cp.export(cp.Pipeline(labels, engine=engine), tmp_path / "image.ome.zarr")
    path = cp.export(cp.Pipeline(image, [ops.Threshold(1)], engine=engine), tmp_path / name)
    table = cp.measure(cp.Pipeline(path, engine=engine))
    assert table["num_pixels"].tolist() == np.bincount(labels.ravel())[1:].tolist()


def test_labels_in_floats_are_not_sent_to_a_kind_that_refuses_them(engine):
    with pytest.raises(cp.ChunkplanError, match=r"float32.*save it as integers"):
        cp.measure(cp.Pipeline(np.ones((3, 4), np.float32), engine=engine))
