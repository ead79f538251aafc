"""Text that is nearly right, and the rule that any text must obey."""

import os
import signal
from contextlib import contextmanager

import pytest
from hypothesis import event, settings
from hypothesis import strategies as st

import chunkplan as cp

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
CELLS = "synthetic://cells?shape=8,32,32"
_HANG_CPU_SECONDS = 20
# Python's own wording, which names no cause that a user could act on.
_LEAKS = ("Error: ", "Traceback", "NoneType", "object has no")
words = str.split

_ODD_NUMBERS = [
    *words("0 -0 -1 0.0 1e-320 1e-400 1e400 1e308 -1e308 1e18 nan inf -inf .5 5. 1e 1_000 0x10"),
    *words("1048576 2147483648 9223372036854775807 9223372036854775808 -9223372036854775809"),
    *("9**9**9", "1/0", "\N{ARABIC-INDIC DIGIT THREE}", "\N{SUPERSCRIPT TWO}", "9" * 400),
    *("9" * 5000, "\N{MINUS SIGN}1"),
]
_MARKS = [
    *",:=()[]{}'\"&?/\\%#*-+.~!|>@; \t\n\r\0\x1b\x85\xa0\ufeff\u2028\udcff",
    *("...", "://", "%2F", "%00", "none", "true", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"),
    *("\N{KELVIN SIGN}", "\N{LATIN SMALL LETTER LONG S}", "\N{MICRO SIGN}", "\U0001f52c"),
]
small_numbers = st.sampled_from(["1", "2", "3", "4", "0.5", "8"])
numbers = small_numbers | st.sampled_from(_ODD_NUMBERS) | st.integers(-40, 40).map(str)
units = st.sampled_from(["um", " um", " µm", "nm", " metres", " s", " px", " um**2", " 9**9**9"])
lengths = numbers | st.tuples(numbers, units).map("".join)
# `st.text` first spends seconds on tables of all of Unicode.
_CODE_POINTS = st.integers(0, 0x7F) | st.integers(0x80, 0xD7FF) | st.integers(0xE000, 0x10FFFF)
_any_text = st.lists(_CODE_POINTS.map(chr), max_size=2).map("".join)
_pieces = st.sampled_from(_MARKS) | st.sampled_from(_ODD_NUMBERS) | _any_text


def examples(count):
    """`count` of them in CI, and 50 times as many in a long run."""
    if not IS_LONG:
        return settings(max_examples=count)
    # Each example has a limit of its own.
    return lambda test: pytest.mark.timeout(0)(settings(max_examples=50 * count)(test))


def joined(items, least=1, most=4, separator=","):
    return st.lists(items, min_size=least, max_size=most).map(separator.join)


@st.composite
def mutated(draw, texts, pieces=_pieces):
    """With up to three spans dropped, replaced, or repeated, some a thousand times."""
    text = draw(texts)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(text) + 1)))
        old = text[start : start + draw(st.sampled_from([0, 1, 1, 2, 5, 12]))]
        times = draw(st.sampled_from([None, None, None, 0, 0, 2, 2, 1000]))
        new = draw(pieces) if times is None else old * times
        text = text[:start] + new + text[start + len(old) :]
    return text


def near(texts):
    return texts | mutated(texts)


class _Hang(BaseException):
    """No `except Exception` may take it for a refusal."""


def _hang(*_):
    raise _Hang


@contextmanager
def without_hanging():
    """It counts CPU time, so a busy machine does not trip it."""
    if can_interrupt := hasattr(signal, "setitimer"):
        before = signal.signal(signal.SIGPROF, _hang)
        signal.setitimer(signal.ITIMER_PROF, _HANG_CPU_SECONDS)
    try:
        yield
    except _Hang:
        raise AssertionError("it hangs") from None
    finally:
        if can_interrupt:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, before)


@contextmanager
def result_or_refusal():
    """Nothing but a `ChunkplanError` in our own words may end the block, and it must end."""
    refusal = None
    try:
        with without_hanging():
            yield
    except cp.ChunkplanError as error:
        refusal = str(error)
    event("result" if refusal is None else "refusal")
    assert refusal != ""
    assert not [leak for leak in _LEAKS if leak in (refusal or "")], refusal[-500:]
