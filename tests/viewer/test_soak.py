"""Random use of a real window. With CHUNKPLAN_LONG_TESTS=1 it lasts for ten minutes.

The actions follow from a seed, but how they interleave with the engine's work is not fixed.
"""

import os
import time

import numpy as np
import pytest

from chunkplan._viewer.frame import Frame
from chunkplan._viewer.screen import TaskQueue
from chunkplan._viewer.widgets.cards import OpCard
from tests.viewer.census import Census, take_census
from tests.viewer.soak import WEIGHTS, Soak
from tests.viewer.user import User

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
SEED = int(os.environ.get("CHUNKPLAN_SOAK_SEED", 0))
SECONDS, CHECKS_PER_ROUND, ACTIONS_PER_CHECK = (600, 5, 20) if IS_LONG else (0, 1, 16)


@pytest.mark.timeout(3600 if IS_LONG else 600)
def test_random_use_shows_right_pixels_in_flat_memory(
    viewer, qtbot, until, settle, make_engine, monkeypatch
):
    # Software GL takes its time over each pixel.
    viewer.window.resize(1000, 600)
    user, engine = User(viewer, qtbot, until, settle), make_engine(memory="32MB", workers=2)
    soak = Soak(viewer, user, qtbot, until, engine, SEED, compiles=IS_LONG)

    def census_at_home():
        soak.go_home()
        census = take_census(qtbot)
        print(f"\nafter {soak.done.total():,} actions and checks: {census}", end="", flush=True)
        return census

    def use_for_a_round():
        for _ in range(CHECKS_PER_ROUND):
            soak.act(ACTIONS_PER_CHECK)
            soak.check_pixels()
        return census_at_home()

    # The first time that anything is done, it imports and builds what then stays.
    soak.try_everything()
    first = use_for_a_round() if IS_LONG else census_at_home()
    ends_at, later = time.monotonic() + SECONDS, []
    while not later or time.monotonic() < ends_at:
        later.append(use_for_a_round())
    print(f"\n{dict(soak.done)}\n{engine.stats()}")
    assert not [growth for each in later if (growth := each.growth_since(first))]
    assert soak.done.keys() == {*WEIGHTS, "check in 2D", "check in 3D"}
    assert engine.stats().peak_bytes <= engine.stats().budget_bytes

    # It would have noticed: every measure finds a leak that is planted for it.
    leaked, init_frame = [], Frame.__init__

    def leaky_frame(frame, *arguments):
        init_frame(frame, *arguments)
        if not leaked:
            leaked.extend([frame, np.ones(400 * 10**6, np.uint8), [[] for _ in range(30_000)]])

    with monkeypatch.context() as patch:
        patch.setattr(Frame, "__init__", leaky_frame)
        patch.setattr(OpCard, "deleteLater", lambda card: leaked.append(card))
        patch.setattr(TaskQueue, "close", lambda tasks: leaked.append(tasks))
        soak.do("step", "add_result")
        growth = census_at_home().growth_since(later[-1])
    assert growth.keys() == {*Census._fields, "own objects"}
    leaked.clear()

    soak.steps[soak.lasting].append(("lift", 1))
    with pytest.raises(AssertionError, match="lift"):
        soak.check_pixels()
