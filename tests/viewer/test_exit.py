"""A window goes in mid-work. CHUNKPLAN_LONG_TESTS=1 tries each way of ending."""

import pytest

from tests.support.exits import IS_LONG, assert_exits_cleanly

# An export would not start behind a view that never finishes.
WORKS = ("export", "op", "read", "compile")
CASES = [("return", *WORKS)]
if IS_LONG:
    CASES += [(ending, *WORKS) for ending in ("close", "interrupt")]
    CASES += [("close", work) for work in (*WORKS, "deaf op")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_it_exits_with_no_noise_and_no_child_left(display, tmp_path, case):
    assert_exits_cleanly(tmp_path, "window", *case)
