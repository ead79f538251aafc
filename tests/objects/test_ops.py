"""The ops on objects equal SciPy and scikit-image on the whole array, whatever the chunks."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.segmentation import expand_labels

import chunkplan as cp
from chunkplan import ops
from chunkplan._graph.objects import splitting
from tests.support.objects import balls, blobs, spiral, split_by_skimage

SHAPES = [(40,), (23, 31), (9, 14, 17)]


def result(engine, data, chain, chunks=None, kind="mask", **options):
    return cp.Pipeline(cp.open(data, kind=kind, **options), chain, chunks, engine=engine).read()


def cases(count=6):
    """Yield masks from sparse to dense and from noise to blobs, each with some chunks."""
    random = np.random.default_rng(0)
    for shape in SHAPES:
        for _ in range(count):
            mask = blobs(shape, random, random.uniform(0.1, 0.8), random.choice([0, 0.7, 1.5]))
            yield mask, tuple(random.integers(np.add(shape, 3) // 4, np.add(shape, 3)).tolist())


def labelled(mask, connectivity=1):
    return ndimage.label(mask, ndimage.generate_binary_structure(mask.ndim, connectivity))[0]


def scattered_labels(mask):
    """Labels that touch, and that are each in several pieces."""
    return mask * (1 + np.indices(mask.shape).sum(0) // 5 % 3).astype(np.int16)


@pytest.mark.parametrize("connectivity", [1, 2, 3])
def test_label_equals_scipy_with_its_numbering(engine, connectivity):
    for mask, chunks in cases():
        labels = result(engine, mask, [ops.Label(connectivity)], chunks)
        assert labels.dtype == np.uint32
        np.testing.assert_array_equal(labels, labelled(mask, connectivity))


@pytest.mark.parametrize("step", [(1, 1, 1), (1, -1, 1), (1, 1, -1), (1, -1, -1), (0, 1, -1)])
def test_voxels_that_touch_only_across_a_corner_of_the_chunks_are_joined(engine, step):
    mask = np.zeros((4, 4, 4), np.uint8)
    first = [1 if each >= 0 else 2 for each in step]
    mask[tuple(first)] = mask[tuple(np.add(first, step))] = 1
    steps = np.count_nonzero(step)
    assert result(engine, mask, [ops.Label(steps)], 2).max() == 1
    assert result(engine, mask, [ops.Label(steps - 1)], 2).max() == 2


def test_a_spiral_through_every_chunk_and_a_full_volume_are_one_object(engine):
    for mask in (spiral(41), np.ones((5, 6, 7), np.uint8)):
        np.testing.assert_array_equal(result(engine, mask, [ops.Label()], 4), mask)
    assert not result(engine, np.zeros((5, 6), np.uint8), [ops.Label()], 4).any()


def test_chunks_of_one_voxel(engine):
    mask = blobs((4, 5, 4), np.random.default_rng(1), 0.3, 0)
    np.testing.assert_array_equal(result(engine, mask, [ops.Label(3)], 1), labelled(mask, 3))


@pytest.mark.parametrize("axes", ["tczyx", "tzyxc", "xctyz"])
@pytest.mark.parametrize("per_plane", [False, True])
def test_each_time_point_and_channel_has_its_own_ids(engine, axes, per_plane):
    sides = {"t": 2, "c": 2, "z": 3, "y": 9, "x": 11}
    mask = blobs([sides[a] for a in axes], np.random.default_rng(2), 0.3, 0)
    labels = result(engine, mask, [ops.Label(per_plane=per_plane)], 5, axes=axes)
    structure = ndimage.generate_binary_structure(3, 1)
    if per_plane:
        np.moveaxis(structure, [a for a in axes if a in "zyx"].index("z"), 0)[::2] = False
    for t, c in np.ndindex(2, 2):
        own = tuple({"t": t, "c": c}.get(a, slice(None)) for a in axes)
        np.testing.assert_array_equal(labels[own], ndimage.label(mask[own], structure)[0])


def test_ids_past_32_bits(engine, monkeypatch):
    offset = 2**32 - 3
    monkeypatch.setattr("chunkplan._graph.objects.census.FIRST_ID", 1 + offset)
    mask = blobs((30, 30), np.random.default_rng(3), 0.3, 0.7)
    plain = labelled(mask)
    expected = np.where(np.bincount(plain.ravel())[plain] >= 3, plain + np.uint64(offset), 0) * mask
    chain = [ops.Label(), ops.SizeFilter(3)]
    labels = cp.Pipeline(cp.open(mask, kind="mask"), chain, 8, engine=engine)
    assert labels.info().dtype == np.uint64
    np.testing.assert_array_equal(labels.read(), expected)
    assert cp.measure(labels)["label"].tolist() == np.unique(expected)[1:].tolist()


def test_size_filter_keeps_the_sizes_in_its_range(engine):
    for mask, chunks in cases(3):
        for data, kind, chain, objects in [
            (mask, "mask", [], labelled(mask)),
            (mask, "mask", [ops.Label()], labelled(mask)),
            (scattered_labels(mask), "label", [], scattered_labels(mask)),
        ]:
            sizes = np.bincount(objects.ravel())
            low, high = np.percentile(sizes[1:], [30, 80], method="nearest").tolist()
            is_kept = (low <= sizes[objects]) & (sizes[objects] <= high)
            kept = result(engine, data, [*chain, ops.SizeFilter(low, high)], chunks, kind)
            np.testing.assert_array_equal(kept, is_kept * (objects if chain else data))


@pytest.mark.parametrize("axes", ["tzyx", "yzxt"])
def test_size_filter_per_plane_goes_by_a_labels_area_in_each_plane(engine, axes):
    mask = blobs((2, 5, 14, 17), np.random.default_rng(8), 0.3, 0.8)
    mask = mask.transpose(["tzyx".index(letter) for letter in axes])
    for data, kind, chain in [
        (scattered_labels(mask), "label", []),
        (mask, "mask", [ops.Label()]),
        (mask, "mask", [ops.Label(per_plane=True)]),
    ]:
        labels = result(engine, data, chain, 6, kind, axes=axes)
        expected = labels.copy()
        planes = np.moveaxis(expected, [axes.index("t"), axes.index("z")], [0, 1])
        for plane in (planes[at] for at in np.ndindex(2, 5)):
            sizes = np.bincount(plane.ravel())[plane]
            plane[(sizes < 4) | (sizes > 22)] = 0
        assert 0 < np.count_nonzero(expected) < mask.sum()
        steps = [*chain, ops.SizeFilter(4, 22, per_plane=True)]
        np.testing.assert_array_equal(result(engine, data, steps, 6, kind, axes=axes), expected)


def test_clear_border_per_plane_drops_a_label_whole(engine):
    mask = np.zeros((3, 9, 7), np.uint8)
    mask[:, 2, 2] = mask[:, 6, 2] = mask[1, 6] = 1
    expected = labelled(mask) == 1
    for data, kind, chain in [(labelled(mask), "label", []), (mask, "mask", [ops.Label()])]:
        steps = [*chain, ops.ClearBorder(per_plane=True)]
        np.testing.assert_array_equal(result(engine, data, steps, 2, kind), expected)


def test_labels_keep_any_ids(engine):
    for ids in (np.array([0, 2**64 - 1, 2**63], np.uint64), np.array([0, -5, 7], np.int8)):
        data = ids[np.array([[1, 1, 1, 0, 2], [1, 0, 1, 0, 0], [1, 1, 1, 0, 0]])]
        expected = ids[np.array([[1, 1, 1, 0, 0]] * 3)]
        chain = [ops.FillHoles(), ops.SizeFilter(2)]
        np.testing.assert_array_equal(result(engine, data, chain, 2, "label"), expected)


@pytest.mark.parametrize("size", ["0.006 um^3", "0.006µm³", "6e6 nm3", "0.006 micrometer**3", 3])
def test_a_physical_size_counts_whole_voxels_despite_rounding(engine, size):
    mask = np.array([[[1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1]]], np.uint8)
    kept = result(
        engine, mask, [ops.SizeFilter(size, size)], voxel_size=(0.2, 0.1, 0.1), units="um"
    )
    assert np.flatnonzero(kept).tolist() == [3, 4, 5]


def test_clear_border_drops_what_touches_a_face(engine):
    for mask, chunks in cases(3):
        is_rim = np.pad(np.zeros(np.subtract(mask.shape, 2), bool), 1, constant_values=True)
        objects = labelled(mask)
        is_kept = ~np.isin(objects, objects[is_rim])
        for data, kind, chain, expected in [
            (mask, "mask", [], mask),
            (mask, "mask", [ops.Label()], objects),
            (objects, "label", [], objects),
        ]:
            kept = result(engine, data, [*chain, ops.ClearBorder()], chunks, kind)
            np.testing.assert_array_equal(kept, expected * is_kept)


def test_a_single_plane_has_no_faces_along_z_and_nor_has_per_plane(engine):
    ring = np.pad(np.pad([[0]], 1, constant_values=1), 1).astype(np.uint8)
    for planes, options in [(1, {}), (3, {"per_plane": True})]:
        chain = [ops.FillHoles(**options), ops.ClearBorder(**options)]
        assert result(engine, np.stack([ring] * planes), chain).sum() == 9 * planes
    assert not result(engine, np.stack([ring] * 3), [ops.Label(), ops.ClearBorder()]).any()


def test_fill_holes_of_a_mask_equals_scipy(engine):
    for mask, chunks in cases():
        filled = result(engine, mask, [ops.FillHoles()], chunks)
        np.testing.assert_array_equal(filled, ndimage.binary_fill_holes(mask))


def test_each_label_fills_the_background_in_its_own_holes(engine):
    for mask, chunks in cases():
        labels = scattered_labels(mask)
        labels[labels == 3] = 1
        filled = result(engine, labels, [ops.FillHoles()], chunks, "label")
        encloses = [ndimage.binary_fill_holes(labels == each) for each in (1, 2)]
        np.testing.assert_array_equal(filled != 0, encloses[0] | encloses[1])
        np.testing.assert_array_equal(filled * mask, labels)
        assert all(encloses[each - 1][filled == each].all() for each in (1, 2))


def test_the_innermost_label_fills_a_hole(engine):
    labels = np.zeros((1, 1), np.uint8)
    for ring in (7, 0, 3, 0):
        labels = np.pad(labels, 1, constant_values=ring)
    expected = np.pad(np.pad(np.full((3, 3), 7), 2, constant_values=3), 1)
    np.testing.assert_array_equal(result(engine, labels, [ops.FillHoles()], 4, "label"), expected)


def test_hysteresis_keeps_the_objects_that_reach_high(engine):
    random = np.random.default_rng(4)
    for mask, chunks in cases(3):
        image = (mask * random.integers(5, 20, mask.shape)).astype(np.uint16)
        objects = labelled(image >= 7)
        expected = np.isin(objects, objects[image >= 19])
        found = result(engine, image, [ops.Hysteresis(7, 19)], chunks, "image")
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("voxel_size", [(1, 1, 1), (0.7, 0.1, 0.3)])
def test_distance_equals_scipy_up_to_its_limit(engine, voxel_size):
    for mask, chunks in cases(3):
        sampling = voxel_size[-mask.ndim :]
        options = {"voxel_size": sampling, "units": "um"}
        found = result(engine, mask, [ops.Distance("2100 nm")], chunks, **options)
        expected = np.minimum(ndimage.distance_transform_edt(mask, sampling), 2.1)
        np.testing.assert_array_equal(found, expected.astype(np.float32))


@pytest.mark.parametrize("voxel_size", [(1, 1, 1), (0.7, 0.1, 0.3)])
def test_expand_labels_equals_scikit_image_but_for_ties(engine, voxel_size):
    for mask, chunks in cases(2):
        labels = labelled(mask & (np.random.default_rng(5).random(mask.shape) < 0.1))
        spacing = voxel_size[-mask.ndim :]
        options = {"kind": "label", "voxel_size": spacing, "units": "um"}
        found = result(engine, labels, [ops.ExpandLabels("2.1 um")], chunks, **options)
        whole = result(engine, labels, [ops.ExpandLabels("2.1 um")], **options)
        np.testing.assert_array_equal(found, whole)
        expected = expand_labels(labels, 2.1, spacing) if labels.any() else labels
        np.testing.assert_array_equal(found != 0, expected != 0)
        nearest = ndimage.distance_transform_edt(labels == 0, spacing)
        for each in np.unique(found[found != expected]):
            own = ndimage.distance_transform_edt(labels != each, spacing)
            np.testing.assert_allclose(own[found == each], nearest[found == each])


@pytest.mark.parametrize(("shape", "count"), [((150, 170), 110), ((30, 60, 70), 70)])
def test_split_touching_equals_scikit_image_whatever_the_chunks(engine, shape, count):
    mask = balls(shape, count, (4, 8), np.random.default_rng(6))
    expected = split_by_skimage(mask, 4)
    found = result(engine, mask, [ops.SplitTouching(4)])
    assert found.max() == expected.max() > 1.5 * labelled(mask).max()
    np.testing.assert_array_equal(found != 0, mask)
    # Where two peaks are equally high, the order of a flood's first steps is a tie.
    assert (found != expected).sum() <= 0.005 * mask.sum()
    for chunks in (17, 40):
        np.testing.assert_array_equal(result(engine, mask, [ops.SplitTouching(4)], chunks), found)


def test_split_touching_loses_no_object_and_joins_no_labels(engine):
    for mask, chunks in cases(2):
        labels = scattered_labels(mask)
        found = result(engine, labels, [ops.SplitTouching(2)], chunks, "label")
        np.testing.assert_array_equal(found != 0, mask)
        assert np.unique(found[mask != 0]).tolist() == list(range(1, found.max() + 1))
        assert len(set(zip(found[mask != 0], labels[mask != 0], strict=True))) == found.max()
    assert result(engine, np.ones((9, 30), np.uint8), [ops.SplitTouching(2)], 8).max() == 1


@pytest.mark.parametrize(("kind", "per_plane"), [("mask", False), ("label", False), ("mask", True)])
def test_the_tiles_of_a_large_clump_share_one_split(engine, monkeypatch, kind, per_plane):
    random = np.random.default_rng(9)
    mask = np.stack([balls((8, 40, 44), 30, (3, 6), random) for _ in range(2)])
    data = mask * (1 + (np.arange(44, dtype=np.uint8) > 20))
    chain = [ops.SplitTouching(3, per_plane=per_plane)]
    whole = result(engine, data, chain, kind=kind, axes="tzyx")

    splits = []
    parts = splitting.Splitter._parts

    def counted(self, runs, read, box, dtype):
        splits.append((box, runs.lengths.sum()))
        return parts(self, runs, read, box, dtype)

    monkeypatch.setattr(splitting, "_MIN_SHARED_VOXELS", 150)
    monkeypatch.setattr(splitting.Splitter, "_parts", counted)
    np.testing.assert_array_equal(
        result(engine, data, chain, (5, 13, 15), kind, axes="tzyx"), whole
    )
    assert len(splits) == len(set(splits)) > 1


def test_a_clump_past_the_limit_is_named(engine, monkeypatch):
    monkeypatch.setattr("chunkplan._graph.objects.splitting.MAX_CLUMP_VOXELS", 100)
    mask = np.pad(np.ones((11, 10), np.uint8), 2)
    with pytest.raises(cp.ChunkplanError, match="clump at 2:13,2:12 spans 11 × 10 voxels"):
        result(engine, mask, [ops.SplitTouching(3)], 8)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (ops.Label(), {"kind": "image"}, "label needs a mask or labels.*put Threshold before it"),
        (ops.Distance(3), {"kind": "image"}, "distance needs a mask or labels"),
        (ops.SizeFilter("5 um^2"), {}, "no unit of length: give the size in voxels"),
        (ops.ExpandLabels("5 um"), {}, "no unit of length: give the size in voxels"),
        (ops.SplitTouching("5 um"), {}, "no unit of length: give the size in voxels"),
        (ops.SizeFilter("5 um^3"), {"units": "um"}, "objects are 2D; give an area"),
        (ops.SizeFilter(9, 5), {}, "max .5.0. is below min"),
    ],
)
def test_a_mistake_is_explained_when_the_pipeline_is_made(engine, op, options, message):
    source = cp.open(np.zeros((4, 5), np.uint8), **{"kind": "mask"} | options)
    with pytest.raises(cp.ChunkplanError, match=message):
        cp.Pipeline(source, [op], engine=engine)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint32", "int64"])
def test_any_nonzero_value_is_foreground_in_long_rows_and_interleaved_channels(engine, dtype):
    random = np.random.default_rng(7)
    mask = blobs((20, 300, 2), random, 0.5, (2, 25, 0))
    data = (mask * random.choice([1, 1, 1, 1, 1, 1, 1, 1, 1, 255, -1], mask.shape)).astype(dtype)
    for axes, voxels in [("yxc", data), ("cyx", np.moveaxis(data, 2, 0).copy())]:
        labels = np.moveaxis(result(engine, voxels, [ops.Label()], axes=axes), axes.index("c"), 0)
        np.testing.assert_array_equal(labels, [labelled(mask[..., c]) for c in range(2)])


def test_the_ops_around_objects_may_run_on_any_device(make_engine, device):
    image = blobs((40, 50), np.random.default_rng(8), 0.3, 1.5) * np.uint8(9)
    chain = [ops.Threshold(5), ops.Label(), ops.Distance(3), ops.Threshold(2)]
    expected = ndimage.distance_transform_edt(image) >= 2
    found = result(make_engine(device), image, chain, 16, "image")
    np.testing.assert_array_equal(found, expected)
