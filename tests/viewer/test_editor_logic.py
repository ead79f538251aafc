"""The parts of the Pipeline tab that need no window."""

import subprocess
import sys
import threading
from typing import Any

import numpy as np
import pytest
from pydantic import Field, create_model

import chunkplan as cp
from chunkplan import ops
from chunkplan._graph.op_node import tuning
from chunkplan._pipeline.catalogue import _built_in_ops
from chunkplan._viewer.widgets import auto
from chunkplan._viewer.widgets.auto import Amount, Parameter, ValueRange, slider_stops
from chunkplan._viewer.widgets.draft import Draft, EditState, Step, op_families, search_ops
from tests.support.probes import Gate, maximum, probe, virtual
from tests.support.reference import noise

BUILT_IN = list(_built_in_ops().values())


def stops(cls, name, value, info=None, span=None):
    return slider_stops(Parameter(cls, name, value), Amount.of(value), info, span)


def values_of(array, engine):
    p = cp.Pipeline(array, engine=engine)
    return auto.read_values(p, 0, cp.Box((0, 0), array.shape), threading.Event())


def test_the_logic_needs_no_qt():
    code = (
        "import sys; from chunkplan._viewer.widgets import auto, draft;"
        "assert not {'qtpy', 'napari'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_gesture_is_undone_as_one():
    step = Step.of(ops.Gaussian(1))
    state = EditState(Draft((step,)))
    for sigma, gesture in [(2, "drag"), (3, "drag"), (4, None)]:
        state.commit(state.draft.replacing(step.with_values({"sigma": sigma})), gesture)
    for move, sigma in [(state.undo, 3), (state.undo, 1), (state.undo, 1), (state.redo, 3)]:
        move()
        assert state.draft.steps[0].op == ops.Gaussian(sigma)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("blur", ["gaussian", "median", "mean"]),
        ("Denoise", ["gaussian", "median", "mean"]),
        ("remove background", ["top_hat"]),
        ("mask", ["mask", "unsharp_mask"]),
        ("gauss", ["gaussian", "difference_of_gaussians"]),
        ("sharpen", ["unsharp_mask"]),
        ("treshold", ["threshold"]),
        ("morphology", ["erode", "dilate"]),
    ],
)
def test_search_goes_by_name_then_synonym_then_summary(text, first):
    found = search_ops(op_families(BUILT_IN), text)
    assert [cls.name for cls in found[: len(first)]] == first


def test_every_op_has_a_family_and_another_package_is_one():
    theirs = create_model("Spots", __base__=cp.Op, __module__="spotkit.ops")
    family = op_families([theirs, *BUILT_IN])
    assert family.pop(theirs) == "spotkit"
    assert set(family) == set(BUILT_IN)
    assert "chunkplan" not in family.values()
    assert not search_ops(op_families(BUILT_IN), "xyzzy")


def test_every_slider_of_a_built_in_op_gives_valid_values_around_its_first():
    for step in map(Step.new, BUILT_IN):
        missing = {name: "x" for name in (*step.cls.op_inputs, "path") if name in step.values}
        step = step.with_values(missing)
        for name, value in step.values.items():
            parameter = Parameter(step.cls, name, value)
            if parameter.is_number and not parameter.is_intensity:
                own = stops(step.cls, name, value)
                assert value is None or own[0] <= value <= own[-1], (step.cls, name)
                for stop in (own[0], own[len(own) // 2], own[-1]):
                    slid = Amount.of(1).scaled_to(stop, parameter)
                    assert step.with_values({name: slid}).op is not None


@pytest.mark.parametrize(
    ("kind", "field", "ends"),
    [
        (float, Field(0.5, ge=0, lt=1), (0, 0.995)),
        (float, Field(2.0, gt=0), (0.01, 10)),
        (float, Field(-30.0), (-100, 100)),
        (int, Field(16, ge=1), (1, 100)),
        (int, Field(4, ge=1, le=9, multiple_of=2), (2, 8)),
        (Any, 3, (0, 10)),
    ],
)
def test_a_field_s_constraints_bound_its_slider(kind, field, ends):
    cls = create_model("Own", __base__=cp.Op, x=(kind, field))
    own = stops(cls, "x", cls().x)
    assert (own[0], own[-1]) == ends


def test_sizes_slide_on_a_log_scale_and_keep_their_ratios():
    widths, sides = stops(ops.Gaussian, "sigma", 2), stops(ops.Erode, "size", 3)
    assert 2 < widths[len(widths) // 2] < 4
    assert sides[len(sides) // 2] < sides[-1] / 3
    assert all(side % 2 for side in sides)
    box = Parameter(ops.Erode, "size", 3)
    assert Amount.of((1, 5, 5)).scaled_to(21, box) == (1, 21, 21)
    assert Amount.of((3, 9, 9)).scaled_to(25, box) == (9, 25, 25)
    assert Amount.of((0, "1 um", "2 um")).scaled_to(3, Parameter(ops.Gaussian, "sigma", 2)) == (
        0,
        "1.5 um",
        "3 um",
    )


def test_sizes_of_objects_and_distances_slide_and_convert_in_calibrated_units():
    info = cp.open(np.zeros((4, 8, 8)), voxel_size=(2, 0.5, 0.25), units="um").info()
    voxels, volumes = (stops(ops.SizeFilter, "min", each, info) for each in (None, "50um³"))
    assert (voxels[:3], voxels[-1], volumes[0], volumes[-1]) == ([1, 2, 3], 1e6, 0.25, 250_000)
    assert 500 < volumes[len(volumes) // 2] * 4 < 2000
    size, distance = Parameter(ops.SizeFilter, "min", 1), Parameter(ops.Distance, "limit", 1)
    assert Amount.of("50 um3").scaled_to(60, size) == "60 um^3"
    for parameter, per_plane, physical in [
        (size, False, "50 um^3"),
        (size, True, "25 um^2"),
        (distance, False, "50 um"),
    ]:
        assert Amount.of(200).converted(info, parameter, per_plane=per_plane) == physical
        assert Amount.of(physical).converted(info, parameter, per_plane=per_plane) == 200


def test_hysteresis_starts_at_otsu_s_threshold_and_halfway_down_to_the_background(engine):
    values = values_of(np.uint8([[10] * 7 + [29, 200, 200]]), engine)
    found, _ = auto.auto_values(ops.Hysteresis, {"low": "1%", "high": 1}, values, None)
    assert found == {"low": 20, "high": 30}


def test_a_slider_spans_the_channels_or_the_values_but_not_a_hot_voxel(engine):
    info = cp.open(np.zeros((3, 8, 8)), axes="cyx").info()
    assert stops(ops.SelectChannel, "channel", 0, info) == [0, 1, 2]
    faint = stops(ops.Clip, "low", None, span=ValueRange(1e-6, 3e-6, False))
    assert (faint[0], faint[-1], len(faint) > 90) == (1e-6, 3e-6, True)
    data = noise((90, 100)).astype(np.float32)
    data[0, :3] = 1e9, np.nan, -np.inf
    span = auto.range_of(values_of(data, engine))
    assert span.low == np.min(data[1:])
    assert np.max(data[1:]) <= span.high < 2 * np.max(data[1:])


def test_auto_s_short_numbers_still_divide_the_classes(engine):
    data = np.array([[1000.001, 1000.002], [0, 1], [-3e-9, -1e-9]])
    for dark, bright in data:
        values = values_of(np.array([[dark, bright]] * 2), engine)
        found, _ = auto.auto_values(ops.Threshold, {"high": None}, values, None)
        assert dark < found["low"] <= bright


def test_what_is_on_screen_is_found_on_the_grid_of_an_op_s_input(engine):
    before = cp.Pipeline(cp.open(noise((2, 40, 60)), axes="cyx"), engine=engine)
    plan = cp.Pipeline(before, [ops.SelectChannel(1), ops.Downsample(4)]).plan(0, np.s_[2:5, 0:3])
    assert auto.on_screen(before, plan) == (0, cp.Box((0, 8, 0), (2, 20, 12)))


def test_a_blank_channel_keeps_its_values_and_auto_says_so(engine):
    data = np.array([[[0, 100]], [[7, 7]]], np.uint16)
    p = cp.Pipeline(cp.open(data, "cyx"), engine=engine)
    values = auto.read_values(p, 0, cp.Box((0, 0, 0), data.shape), threading.Event())
    found, note = auto.auto_values(ops.Clip, {"low": {1: 3, 0: 2}, "high": None}, values, (0, 100))
    assert found == {"low": {0: 0, 1: 3}, "high": {0: 100, 1: np.inf}}
    assert note == "channel 1 is not set, as the percentiles 0 and 100 are both 7"


def test_auto_samples_a_pooled_level(engine):
    gate, source = Gate(), virtual((2**15, 2**15), (256, 256))
    p = cp.Pipeline(source, [probe(gate, pinned_level=0)], engine=engine)
    values = auto.read_values(p, 6, cp.Box((0, 0), (256, 512)), threading.Event())
    values.finite_range()
    assert 32 < len(gate.starts) <= 64
    assert max(y for y, _ in gate.starts) < 2**14


def test_the_tuned_op_starts_a_stage_with_the_same_bits_and_thin_tiles(engine):
    steps, plane = [maximum(1), maximum(2)], np.s_[9:10, :, :]
    fused = cp.Pipeline(noise((40, 30, 30)), steps, engine=engine)
    with tuning(steps[1]):
        split = fused.with_ops(steps)
    assert [stage.chunks[0] for stage in split.plan(0, plane).stages[1:]] == [1, 1]
    np.testing.assert_array_equal(split.read(0, plane), fused.read(0, plane))
    assert list(split.with_ops(split.ops).stats()) == ["source", "max+max"]
