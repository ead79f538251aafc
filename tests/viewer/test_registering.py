"""From Block match to the registered image, in the Pipeline tab."""

import os

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.sampling import field_in, is_matched
from chunkplan._viewer.view import views_in
from tests.support.reference import texture

pytestmark = pytest.mark.usefixtures("no_prefetch")

FIXED = texture((96, 96))
MOVING = np.roll(FIXED, 2, 1)


def error_of(view, wanted=FIXED):
    return abs(view.pipeline.read() - wanted)[24:72, 24:72].max()


def test_adding_warp_to_a_match_registers_the_unfiltered_image_and_follows_the_match(viewer, user):
    viewer.add_image(-FIXED, name="fixed")
    viewer.add_image(MOVING, name="moving")
    user.add("scale")
    user.fill(0, "gain", "-1")
    assert not user.editor.warp_button.isVisible()
    user.add("block_match")
    user.pick(1, "fixed", "fixed")
    field = user.widget.view
    assert [each.name for each in field.layers] == [f"{a} shift of moving result" for a in "yx"]

    user.enter(user.editor.op_palette.search, "warp")
    registered = user.widget.view
    assert views_in(viewer) == [field, registered]
    assert [type(op) for op in user.ops] == [ops.Warp]
    assert error_of(registered) < 0.1
    assert not any(layer.visible for layer in field.layers)
    assert not user.editor.warp_button.isVisible()

    user.choose(user.editor.header.chooser, "y shift of moving result")
    user.fill(0, "gain", "1")
    user.pick(1, "fixed", "moving")
    assert error_of(registered, MOVING) < 0.1


@pytest.mark.skipif(
    os.environ.get("CHUNKPLAN_LONG_TESTS") != "1", reason="needs CHUNKPLAN_LONG_TESTS=1"
)
def test_a_result_is_registered_after_the_steps_that_moved_it_for_the_match(viewer, user):
    viewer.add_image(FIXED, name="fixed")
    viewer.add_image(np.roll(-MOVING, 10, 0), name="moving")
    user.add("scale")
    user.fill(0, "gain", "-1")
    user.choose(user.editor.header.chooser, "moving result")
    user.click(user.editor.header.input_button)
    user.add("warp")
    user.fill(0, "affine", "1, 0, 10, 0, 1, 0")
    user.add("block_match")
    user.pick(1, "fixed", "fixed")
    user.click(user.editor.warp_button)
    assert len(views_in(viewer)) == 3
    assert error_of(user.widget.view) < 0.1


def test_a_registered_image_with_a_channel_per_axis_is_not_taken_for_a_field(engine):
    field = cp.Pipeline(MOVING, [ops.BlockMatch(FIXED)], engine=engine)
    colours = cp.open(np.stack([MOVING, MOVING]), axes="cyx")
    registered = cp.Pipeline(colours, [ops.Warp(field)], engine=engine)
    assert is_matched(cp.Pipeline(field, [ops.Median(3)]).node)
    assert not is_matched(registered.node)
    assert field_in(registered.node).node.lineage == field.node.lineage
