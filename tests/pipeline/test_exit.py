"""A script ends in mid-work, with its engine open. CHUNKPLAN_LONG_TESTS=1 tries each kind alone."""

import pytest

from tests.support.exits import IS_LONG, assert_exits_cleanly

CASES = [("return", "read"), ("interrupt", "op")]
if IS_LONG:
    works = ("op", "deaf op", "read", "compile")
    CASES = [(ending, work) for ending in ("return", "interrupt") for work in works]
    CASES += [("interrupt", "export")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_it_exits_with_no_noise_and_no_child_left(tmp_path, case):
    assert_exits_cleanly(tmp_path, "script", *case)
