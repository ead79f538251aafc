"""The files in version1/ must load in every release. Add to them, and never change them."""

import math
from pathlib import Path

import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline import recipe

FOLDER = Path(__file__).resolve().parent / "version1"
CELLS = "synthetic://cells?shape=16,64,64"


def test_a_chain(engine):
    loaded = cp.Pipeline.load(FOLDER / "chain.yaml", engine=engine)
    chain = ops.Gaussian("0.5 µm"), ops.TopHat(5, per_plane=True), ops.Scale(), ops.Threshold(100)
    assert (loaded.ops, loaded.name, loaded.engine) == (chain, "nuclei", engine)
    expected = cp.Pipeline(CELLS, chain, (8, 32, 32), "zero", engine=engine)
    assert loaded.node.lineage == expected.node.lineage
    assert recipe.read(FOLDER / "chain.yaml", cp.Pipeline).steps(engine)[1] == (
        ops.Median((1, 3, 3)),
        False,
    )


def test_branches_from_a_source_that_is_given(engine):
    loaded = cp.Pipeline.load(FOLDER / "branches.yaml", engine, source=CELLS)
    background = cp.Pipeline(CELLS, [ops.Gaussian(4)], 16, engine=engine)
    mask = cp.Pipeline(background, [ops.Threshold(2.5, math.inf)])
    shift = ops.Warp(None, [[1, 0, 0, 0], [0, 1, 0, 2], [0, 0, 1, 0]])
    moved = cp.Pipeline(f"{CELLS}&seed=2", [shift], engine=engine)
    chain = [ops.Subtract(background), ops.Mask(mask, -1), ops.Add(moved)]
    assert loaded.node.lineage == cp.Pipeline(CELLS, chain, engine=engine).node.lineage


def test_every_op_keeps_its_name_and_parameters(engine):
    source, flat = cp.open(CELLS), {"per_plane": True}
    steps = recipe.read(FOLDER / "every_op.yaml", cp.Pipeline).steps(engine, source)
    boxes = (ops.Erode, ops.Dilate, ops.Open, ops.Close)
    assert [step.op for step in steps] == [
        ops.Gaussian((1, 2, 2), 3, **flat),
        ops.Mean(3, **flat),
        ops.Median("1.5 um", **flat),
        ops.DifferenceOfGaussians(1, 2, 3, **flat),
        ops.LaplacianOfGaussian(1, 3, **flat),
        ops.GradientMagnitude(1, 3, **flat),
        ops.UnsharpMask(1, 0.5, 3, **flat),
        *(cls(3, **flat) for cls in boxes),
        ops.TopHat(3, dark=True, **flat),
        ops.LocalMaxima(3, 10, **flat),
        ops.Threshold(1, 2**64 - 1),
        ops.Scale(2, -1),
        ops.Clip(-math.inf, 5),
        ops.Gamma(0.5),
        ops.Invert(255),
        ops.Normalize(0, 100, clip=True),
        ops.Cast("uint16"),
        ops.SelectChannel(1),
        ops.Downsample(2, **flat),
        *(cls(source) for cls in (ops.Add, ops.Subtract, ops.Multiply, ops.Divide)),
        ops.Mask(source, 7),
        ops.BlockMatch(source, 8, 2, 4, min_score=0.25, level=0, **flat),
        ops.Warp(None, [[1, 0, 0, 0], [0, 1, 0, 2], [0, 0, 1, 0]]),
        ops.Model(
            FOLDER / "models/net.onnx",
            halo=2,
            block=(8, 16, 16),
            channels=2,
            overlap=1,
            batch=4,
            stride=2,
            kind="image",
            level=None,
        ),
    ]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")],
)
def test_as_editors_save_it(encoding, newline, engine, tmp_path):
    text = (FOLDER / "chain.yaml").read_text("utf-8")
    (tmp_path / "r.yaml").write_text(text, encoding, newline=newline)
    loaded, expected = (
        cp.Pipeline.load(path, engine) for path in (tmp_path / "r.yaml", FOLDER / "chain.yaml")
    )
    assert loaded.node.lineage == expected.node.lineage
