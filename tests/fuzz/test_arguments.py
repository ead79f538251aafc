"""Op specs, boxes, shapes and sizes: any text gives a result or a clear error."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import chunkplan as cp
from chunkplan import ops
from chunkplan._cli import app, parse_box, pipeline_from
from chunkplan._formats.overrides import Overrides, parse_overrides
from chunkplan._grid import as_box
from chunkplan._pipeline.catalogue import all_ops
from tests.support.fuzzing import (
    CELLS,
    examples,
    joined,
    lengths,
    mutated,
    near,
    numbers,
    result_or_refusal,
    small_numbers,
    units,
)

WORDS = st.sampled_from(["", "none", "true", "uint8", "float16", "label", "O", "a.onnx", CELLS])
WORDS |= st.sampled_from(["otsu", "99.8%", "0%", "1e9%", "0:otsu", "50 um^3", "2um²"])
VALUES = st.one_of(small_numbers, lengths, joined(lengths, 3, 3), joined(numbers, 0, 12), WORDS)
SPECS = [
    "gaussian:sigma=1,2,2,truncate=3",
    "median:(1, 1.5 um, 3)",
    "top_hat:3,per_plane=true,dark=no",
    "threshold:low=-3,high=none",
    "normalize:low=0,high=255",
    "cast:uint16",
    "hysteresis:low=otsu,high=99.8%,connectivity=2",
    "size_filter:min=50 um^3,max=900",
    "downsample:1,2,2",
    f"mask:{CELLS},fill=7",
    f"block_match:{CELLS},window=8,search=2,level=0",
    "warp:none,affine=1,0,0,0,0,1,0,2,0,0,1,0",
]


@st.composite
def specs(draw):
    name, cls = draw(st.sampled_from(list(all_ops().items())))
    given = [
        f"{key}={draw(st.just(CELLS) | VALUES if key in cls.op_inputs else VALUES)}"
        for key, field in cls.model_fields.items()
        if field.is_required() or draw(st.integers(0, 2)) == 2
    ]
    return f"{name}:{','.join(given)}"


def plan_all(pipeline):
    for level in {0, pipeline.num_levels - 1}:
        assert pipeline.plan(level).stages
        pipeline.explain(level)


@examples(100)
@given(chain=st.lists(specs() | mutated(st.sampled_from(SPECS)), min_size=1, max_size=2))
def test_op_specs(engine, chain):
    with result_or_refusal():
        plan_all(pipeline_from("synthetic://cells?shape=8,32,32", None, chain, Overrides(), engine))


def dry_run(folder, flags):
    command = ["export", CELLS, str(folder / "a.zarr"), "--dry-run", "--device=cpu", *flags]
    return CliRunner().invoke(app, command, catch_exceptions=False)


ENDS = st.just("") | numbers
BOXES = joined(numbers | st.just("...") | joined(ENDS, 2, 3, ":"))


@examples(50)
@given(text=near(BOXES | st.just("[3, 2:-4, :]")))
def test_a_box_picks_what_numpy_picks(text):
    data = np.arange(8 * 20 * 30).reshape(8, 20, 30)
    with result_or_refusal():
        box = as_box(index := parse_box(text), data.shape)
        np.testing.assert_array_equal(data[box.slices].ravel(), data[index].ravel())


SIDES = st.none() | near(small_numbers | joined(numbers, 3, 3) | st.just("4x16x16"))


@examples(20)
@given(chunks=SIDES, shards=SIDES, levels=st.none() | st.integers())
def test_an_export_s_shapes(tmp_path, chunks, shards, levels):
    values = {"--chunks": chunks, "--shards": shards, "--pyramid-levels": levels}
    with result_or_refusal():
        ran = dry_run(tmp_path, [f"{flag}={v}" for flag, v in values.items() if v is not None])
        assert (ran.exit_code, "Export to" in ran.output) == (0, True)


@examples(40)
@given(memory=near(st.tuples(numbers, st.sampled_from(["", "GB", " MiB", "k"])).map("".join)))
def test_memory_sizes(memory):
    with result_or_refusal(), cp.Engine("cpu", memory) as engine:
        assert 1 <= engine.stats().budget_bytes < 2**63
        plan_all(cp.Pipeline(CELLS, [ops.Gaussian(1)], engine=engine))


@examples(50)
@given(
    size=near(lengths),
    op=st.sampled_from([ops.Gaussian, ops.Median, ops.Downsample]),
    axes=st.none() | st.sampled_from(["zyx", "tyx", "YXC", "z, y, x"]) | mutated(st.just("cyx")),
    voxel_size=st.none() | near(numbers | joined(numbers, 3, 3)),
    unit=st.none() | near(units),
)
def test_physical_sizes_over_any_calibration(engine, size, op, axes, voxel_size, unit):
    with result_or_refusal():
        overrides = parse_overrides(axes, voxel_size, unit, forbidden_is_empty=False)
        source = pipeline_from("synthetic://cells?shape=8,600,600", None, (), overrides, engine)
        plan_all(source)
        plan_all(pipeline := cp.Pipeline(source, [op(size)]))
        assert all(0 < side < math.inf for side in pipeline.info().voxel_size)


FLAGS = {
    "--level": numbers,
    "--box": BOXES,
    "--memory": numbers,
    "--voxel-size": numbers,
    "--units": units,
    "--pyramid-levels": numbers,
    "--verify-chunks": numbers,
    "--ome-version": numbers,
}
FLAG = st.one_of([near(values).map(f"{flag}={{}}".format) for flag, values in FLAGS.items()])


@examples(30)
@given(flags=st.lists(FLAG, max_size=2))
def test_the_flags_of_a_dry_run(tmp_path, flags):
    with result_or_refusal():
        ran = dry_run(tmp_path, flags)
        assert "Export to" in ran.output if ran.exit_code == 0 else "Invalid value" in ran.output
    assert not list(tmp_path.iterdir())
