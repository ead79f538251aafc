"""What the screen is given before a pass: settled objects are right, and the rest are marked."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._graph.objects import blocks, provisional
from chunkplan._graph.objects.provisional import is_unknown
from chunkplan._grid import Box
from tests.support.objects import balls, blobs


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(provisional, "_SIDE", 24)
    monkeypatch.setattr(provisional, "_SLAB_DEPTH", 4)
    monkeypatch.setattr(provisional, "_DEPTH_MARGIN", 8)
    monkeypatch.setattr(provisional, "_MARGINS", dict.fromkeys(range(4), 10))


def on_screen(pipeline, box=None, level=0):
    stage, box = pipeline.stage_for(level, box, provisional=True)
    assert stage.is_provisional
    voxels = pipeline.engine.backend.read(stage, box).wait()
    exact, _ = pipeline.stage_for(level, box)
    assert not any(each.work.summary.share_done for each in exact.passes)
    return voxels


def assert_settled_objects_are_right(shown, exact):
    is_open = is_unknown(shown)
    np.testing.assert_array_equal((shown != 0)[~is_open], (exact != 0)[~is_open])
    is_settled = (shown != 0) & ~is_open
    assert is_settled.any()
    pairs = np.unique([shown[is_settled], exact[is_settled]], axis=1)
    assert len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]


def cells(shape, seed):
    """Balls, some of which touch or have a hole, and a bar that no block has whole."""
    random = np.random.default_rng(seed)
    mask = balls(shape, 30, (1, 5), random)
    mask[ndimage.distance_transform_edt(mask) > 3.5] = 0
    mask[..., 30:32, 5:-5] = 1
    return mask


ROWS = [
    [ops.Label()],
    [ops.Label(2), ops.SizeFilter(20, 150), ops.ClearBorder()],
    [ops.SizeFilter(min=30)],
    [ops.SizeFilter(max=40), ops.Label()],
    [ops.SizeFilter(min=8), ops.Label(2)],
    [ops.ClearBorder(), ops.FillHoles()],
    [ops.Label(), ops.FillHoles(), ops.SizeFilter(min=20)],
    [ops.FillHoles(), ops.SplitTouching(3), ops.SizeFilter(min=20)],
    [ops.SplitTouching(3), ops.FillHoles()],
    [ops.Label(per_plane=True), ops.SizeFilter(min=12)],
    [ops.FillHoles(per_plane=True), ops.Label()],
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "+".join(op.name for op in row))
@pytest.mark.parametrize(
    ("shape", "box"),
    [((70, 90), None), ((30, 50, 60), np.s_[14:15]), ((30, 50, 60), np.s_[:, :, 36:37])],
    ids=["2D", "plane", "side"],
)
def test_settled_objects_equal_the_final_ones(engine, row, shape, box):
    source = cp.open(cells(shape, 3), kind="mask")
    pipeline = cp.Pipeline(source, row, engine=engine)
    shown = on_screen(pipeline, box)
    exact = pipeline.read(0, box)
    # A hole that is cut stays empty, inside its marked object.
    fills = any(isinstance(op, ops.FillHoles) for op in row)
    is_hole = (shown == 0) & (exact != 0) & fills
    rims = ndimage.binary_dilation(is_hole) & (shown != 0)
    assert is_unknown(shown[rims]).all()
    assert_settled_objects_are_right(shown, np.where(is_hole, 0, exact))
    assert pipeline.stage_for(0, box, provisional=True)[0] is pipeline.stage_for(0, box)[0]


@pytest.mark.parametrize("row", ROWS[1::2], ids=lambda row: "+".join(op.name for op in row))
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ("tczyx", (2, 2, 7, 12, 14)),
        ("yxc", (20, 22, 3)),
        ("zcyx", (1, 2, 20, 22)),
        ("zyx", (9, 20, 1)),
        ("tyx", (3, 1, 22)),
    ],
)
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_volume_that_fits_one_block_is_all_settled(engine, row, axes, shape, share):
    mask = np.random.default_rng(0).random(shape) < share
    pipeline = cp.Pipeline(cp.open(mask, axes=axes, kind="mask"), row, engine=engine)
    shown = on_screen(pipeline)
    assert not is_unknown(shown).any()
    np.testing.assert_array_equal(shown != 0, pipeline.read() != 0)


def test_a_coarse_level_is_sampled_from_full_resolution_and_keeps_the_marks(engine):
    mask = np.zeros((8, 1100), bool)
    mask[2:6, 20:900] = mask[2:6, 1000:1004] = True
    pipeline = cp.Pipeline(cp.open(mask, kind="mask"), [ops.SizeFilter(min=500)], engine=engine)
    assert pipeline.num_levels > 1
    np.testing.assert_array_equal(on_screen(pipeline, level=1), on_screen(pipeline)[::2, ::2])
    assert on_screen(pipeline, level=1)[1, [100, 501]].tolist() == [255, 0]


def bars(dtype=np.uint8):
    mask = np.zeros((40, 200), dtype)
    mask[5, 20:180] = mask[10, :180] = mask[20, 50:53] = 1
    return cp.open(mask, kind="mask")


@pytest.mark.parametrize("dtype", [np.uint8, bool])
@pytest.mark.parametrize(
    ("op", "inner", "to_border", "speck"),
    [
        (ops.SizeFilter(min=100), 255, 255, 0),
        (ops.SizeFilter(min=4), 1, 1, 0),
        (ops.SizeFilter(max=4), 0, 0, 1),
        (ops.SizeFilter(4, 100), 255, 255, 0),
        (ops.ClearBorder(), 255, 255, 1),
    ],
)
def test_a_cut_object_is_decided_only_if_more_of_it_would_change_nothing(
    engine, dtype, op, inner, to_border, speck
):
    shown = on_screen(cp.Pipeline(bars(dtype), [op], engine=engine))
    assert (shown[5, 100], shown[10, 100], shown[20, 51]) == (inner, to_border, speck)
    if isinstance(op, ops.ClearBorder):
        assert shown[10, 3] == 0


def test_hysteresis_settles_a_cut_object_that_has_a_bright_voxel(engine):
    image = np.zeros((40, 200), np.uint8)
    image[5, 20:180] = image[20, 50:53] = image[30, 50:53] = 5
    image[5, 100] = image[30, 50] = 9
    shown = on_screen(cp.Pipeline(image, [ops.Hysteresis(4, 8)], engine=engine))
    assert (shown[5, 100], shown[5, 30], shown[20, 51], shown[30, 51]) == (1, 255, 0, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint64])
def test_stored_labels_keep_their_ids(engine, dtype):
    labels = ndimage.label(cells((70, 90), 3))[0].astype(dtype)
    source = cp.open(labels, kind="label")
    pipeline = cp.Pipeline(source, [ops.SizeFilter(20, 900)], engine=engine)
    shown = on_screen(pipeline)
    is_open = is_unknown(shown)
    assert is_open[30, 40]
    assert shown[~is_open].any()
    np.testing.assert_array_equal(shown[~is_open], pipeline.read()[~is_open])


def test_ids_stay_when_a_filter_is_edited_and_only_its_own_stage_runs(engine):
    source = cp.open(cells((30, 50, 60), 3), kind="mask")
    first, second = (
        cp.Pipeline(source, [ops.SplitTouching(3), ops.SizeFilter(min=size)], engine=engine)
        for size in (5, 200)
    )
    before = on_screen(first, np.s_[14:15])
    stage, box = second.stage_for(0, np.s_[14:15], provisional=True)
    plan = engine.backend.plan(stage, box, second.node.names)
    assert [each.name for each in plan.stages if each.compute] == ["provisional:size_filter"]
    after = on_screen(second, np.s_[14:15])
    assert 0 < np.count_nonzero(after) < np.count_nonzero(before)
    np.testing.assert_array_equal(after[after != 0], before[after != 0])


def test_a_clump_that_is_cut_is_split_near_the_tile_and_marked(engine, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_SPLIT_VOXELS", 1)
    monkeypatch.setattr(blocks, "_NEAR_VOXELS", 6)
    y, x = np.ogrid[:40, :200]
    beads = (y - 12) ** 2 + (x % 10 - 5) ** 2 <= 30
    mask = beads | ((y - 30) ** 2 + (x - 100) ** 2 <= 9)
    pipeline = cp.Pipeline(cp.open(mask, kind="mask"), [ops.SplitTouching(4)], engine=engine)
    shown = on_screen(pipeline)
    np.testing.assert_array_equal(shown != 0, mask)
    np.testing.assert_array_equal(is_unknown(shown), beads)
    assert len(set(shown[12, 5::10])) == 20


def test_marks_pass_through_ops_that_pick_voxels_and_reach_no_others(engine):
    def shown(*after):
        return on_screen(cp.Pipeline(bars(), [*after], engine=engine))

    grown = shown(ops.Label(), ops.ExpandLabels(1), ops.SizeFilter(min=2))
    assert is_unknown(grown[[6, 21], [100, 51]]).tolist() == [True, False]
    assert shown(ops.SizeFilter(min=100), ops.Dilate(3))[6, 100] == 255
    assert shown(ops.SizeFilter(min=100), ops.Scale(2))[5, 100] == 2


def test_a_value_found_after_provisional_objects_is_not_kept_for_the_final_ones(engine):
    row = [ops.SizeFilter(max=170), ops.Distance(9), ops.Threshold("100%")]
    mask = np.zeros((40, 200), np.uint8)
    mask[2:7, 20:180] = mask[20:23, 50:53] = 1
    pipeline = cp.Pipeline(cp.open(mask, kind="mask"), row, engine=engine)
    stage, box = pipeline.stage_for(0, None, provisional=True)
    engine.backend.read(stage, box).wait()
    assert pipeline.awaits_census
    assert np.argwhere(pipeline.read()).tolist() == [[21, 51]]


@pytest.mark.parametrize("kind", ["mask", "label"])
def test_a_final_plane_is_filtered_alone(engine, kind):
    random = np.random.default_rng(0)
    masks = np.stack([blobs((20, 30, 40), random, 0.2, 1) for _ in range(2)])
    labels = np.stack([ndimage.label(each)[0] for each in masks])
    voxels = masks if kind == "mask" else labels * 3
    sizes = np.stack([np.bincount(each.ravel())[each] for each in labels])
    source = cp.open(voxels, axes="tzyx", kind=kind)
    for size in (5, 30):
        pipeline = cp.Pipeline(source, [ops.SizeFilter(min=size)], engine=engine)
        plan = pipeline.plan(0, Box((0, 7, 0, 0), (2, 8, 30, 40)))
        assert plan.stages[-1].chunks == (1, 1, 30, 40)
        np.testing.assert_array_equal(
            pipeline.read(0, plan.box), (voxels * (sizes >= size))[:, 7:8]
        )
    assert [each.name for each in plan.stages if each.compute] == ["size_filter"]
