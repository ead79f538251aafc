"""A number for each channel, by index or by name."""

import json

import numpy as np
import pytest
from skimage.filters import threshold_otsu

import chunkplan as cp
from chunkplan import ops

RANDOM = np.random.default_rng(0)
DATA = np.uint16([RANDOM.integers(20, 81, (9, 37)), RANDOM.integers(3000, 12001, (9, 37))])
KEEP = DATA[0] > 40


def named(path, names=("DAPI", "GFP")):
    metadata = {"axes": "CYX", "Channel": {"Name": list(names)}}
    pytest.importorskip("tifffile").imwrite(path / "cells.ome.tif", DATA, metadata=metadata)
    return cp.open(path / "cells.ome.tif")


def chain_with(pick):
    """`pick` makes a parameter of two channels' numbers."""
    return [
        ops.Mask(KEEP, pick(30, 5000)),
        ops.Clip(pick(25, 3500), pick(75, 11000)),
        ops.Normalize(pick(20, 3000), pick(80, 12000), clip=True),
        ops.Gamma(pick(0.7, 1)),
        ops.Invert(pick(1, 2)),
        ops.UnsharpMask(0.5, pick(0.5, 2)),
        ops.Scale(pick(1, 3), pick(0, -1)),
    ]


def both(first, second):
    return {0: first, 1: second}


@pytest.mark.parametrize(
    "last",
    [lambda pick: [], lambda pick: [ops.LocalMaxima(3, pick(0.3, 2))]],
    ids=["values", "spots"],
)
def test_each_channel_has_the_bits_of_its_own_numbers(engine, last):
    def result(source, pick, chunks=None):
        return cp.Pipeline(source, chain_with(pick) + last(pick), chunks, engine=engine).read()

    expected = np.array([result(DATA[c], lambda *each, c=c: each[c]) for c in range(2)])
    assert expected.any((1, 2)).all()
    for chunks in (None, (1, 4, 16), (2, 5, 33)):
        np.testing.assert_array_equal(result(cp.open(DATA, "cyx"), both, chunks), expected)
    interleaved = cp.open(np.moveaxis(DATA, 0, -1), "yxc")
    np.testing.assert_array_equal(np.moveaxis(result(interleaved, both), -1, 0), expected)


def test_it_fuses_and_an_edit_compiles_nothing(engine):
    data = np.concatenate([DATA, DATA[:1]])
    source, compiles = cp.open(data, "cyx"), set()
    for lows in ((50, 7000, 30), (60, 60, 60), (-1, 1e9, 0.5)):
        chain = [ops.Scale(2), ops.Threshold(dict(enumerate(lows)))]
        p = cp.Pipeline(source, chain, (2, 4, 16), engine=engine)
        np.testing.assert_array_equal(p.read(), 2 * data >= np.reshape(lows, (3, 1, 1)))
        assert [group.passes for group in p.explain().groups] == [1]
        compiles.add(engine.stats().compiles)
    assert len(compiles) == 1


def test_names_follow_the_ops_into_other_pipelines_and_an_export(make_engine, tmp_path):
    same = [ops.wrap(np.copy, 0), ops.Warp(None, np.eye(3)), ops.Downsample(1)]
    before = cp.Pipeline(named(tmp_path), same, engine=make_engine())
    mask = cp.Pipeline(before, [ops.Threshold({"gfp": 7000, "DAPI": 50})])
    np.testing.assert_array_equal(mask.read(), np.reshape([50, 7000], (2, 1, 1)) <= DATA)
    one = cp.Pipeline(before, [ops.SelectChannel("GFP"), ops.Scale({"GFP": 2})])
    np.testing.assert_array_equal(one.read(), 2 * DATA[1])
    cp.export(one, tmp_path / "one.ome.zarr")
    image = json.loads((tmp_path / "one.ome.zarr/zarr.json").read_text())["attributes"]["ome"]
    assert [each["label"] for each in image["omero"]["channels"]] == ["GFP"]


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (ops.Threshold({"DAPI": 1, "RFP": 2}), "no channel 'RFP'; they are 0 .'DAPI'., 1 .'GFP'"),
        (ops.Threshold({"DAPI": 1}), "low: channel 1 .'GFP'. has no value; they are 0 .'DAPI'"),
        (ops.Threshold({"DAPI": 1, 0: 2}), "is given twice"),
        (ops.Normalize({0: 1, 1: 9}, 5), r"above low \(9\), in channel 1"),
        (ops.Mask(KEEP, {0: 1, 1: -1}), "fill is -1"),
        (ops.SelectChannel("RFP"), "no channel 'RFP'; they are 0 .'DAPI'"),
    ],
)
def test_values_that_do_not_suit_the_channels_are_refused(tmp_path, op, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(named(tmp_path), [op])


@pytest.mark.parametrize("values", [{0: 0}, {-1: 1}, {0: "x"}, {0.5: 1}, {0: np.nan}])
def test_each_number_is_checked_like_a_plain_one(values):
    with pytest.raises(cp.ChunkplanError, match="gamma cannot be"):
        ops.Gamma(values)


def test_statistics_are_each_channel_s_own(make_engine, tmp_path):
    p = cp.Pipeline(named(tmp_path), engine=make_engine())
    threshold, stretch = ops.Threshold.otsu(p), ops.Normalize.from_percentiles(p, 5, 90)
    expected = [each > threshold_otsu(each) for each in DATA]
    np.testing.assert_array_equal(cp.Pipeline(p, [threshold]).read(), expected)
    for name, channel in zip(("DAPI", "GFP"), DATA, strict=True):
        ends = stretch.low[name], stretch.high[name]
        assert ends == pytest.approx(np.percentile(channel, [5, 90]))
    assert ops.Threshold.otsu(p, box=np.s_[1]).low == threshold.low["GFP"]
    unnamed = cp.Pipeline(cp.open(DATA * np.uint16([[[1]], [[0]]]), "cyx"), engine=p.engine)
    with pytest.raises(cp.ChunkplanError, match=r"in channel 1, every voxel is 0.*SelectChannel"):
        ops.Threshold.otsu(unnamed)


def test_a_colour_image_keeps_its_hues(make_engine):
    colours = RANDOM.integers(0, (80, 160, 240, 1), (9, 9, 4)).astype(np.uint8)
    p = cp.Pipeline(cp.open(colours, "yxc"), engine=make_engine())
    op = ops.Normalize.from_percentiles(p, 5, 90)
    assert (op.low, op.high) == pytest.approx(np.percentile(colours[..., :3], [5, 90]))
    assert ops.Threshold.otsu(p, box=np.s_[..., :3]).low.keys() == {0, 1, 2}


def test_a_recipe_tells_an_index_from_a_name(make_engine, tmp_path):
    chain = (ops.Scale({0: 2, 1: 3}), ops.Clip({"1": 5, "0": 6}), ops.SelectChannel("0"))
    p = cp.Pipeline(named(tmp_path, ("1", "0")), chain, engine=make_engine())
    np.testing.assert_array_equal(p.read(), 3 * DATA[1])
    p.save(tmp_path / "recipe.yaml")
    assert cp.Pipeline.load(tmp_path / "recipe.yaml").ops == chain
