"""The colours of the overlay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Look:
    label: str
    colour: str
    fill_opacity: float
    """With none, what is under it stays."""
    line_opacity: float
    lines: int = 1
    """The width of its outline."""


# Okabe and Ito's palette, which stays distinct with colour blindness. Least urgent first.
STATES = (
    Look("held", "#009E73", 0.05, 0.75),
    Look("prefetched", "#CC79A7", 0.08, 0.8),
    Look("to compute", "#56B4E9", 0.22, 0.8),
    Look("running", "#F0E442", 0.35, 0.95),
    Look("failed", "#D55E00", 0.45, 1.0),
)
_MARKS = (
    Look("held in this plane", "#009E73", 0.45, 0.9),
    Look("in other planes", "#9999AA", 0.25, 0.6),
    Look("no call yet", "#999999", 0.02, 0.5),
    Look("read by the selection", "#E69F00", 0.25, 1.0, lines=2),
    Look("selected", "#FFFFFF", 0, 1.0, lines=2),
    Look("region", "#FFFFFF", 0, 1.0),
)
# Mostly Paul Tol's colours, ordered so that those of successive calls differ most.
_CALL_COLOURS = "4477AA EE6677 228833 CCBB44 AA3377 66CCEE EE7733 44AA99 7766DD BBCC33 FFAABB"
LOOKS = (*STATES, *_MARKS, *(Look("call", f"#{each}", 0.4, 0.9) for each in _CALL_COLOURS.split()))
HELD, PREFETCHED, TO_COMPUTE, RUNNING, FAILED = range(len(STATES))
COVERED, ELSEWHERE, NO_CALL, READ, SELECTED, REGION, *CALLS = range(len(STATES), len(LOOKS))
# In 3D one looks through many faces at once.
_FACE_SHARE = 1 / 8

FILL, LINE, FACE = range(3)
CLEAR = 1
SHADE_LIMITS = (0, 2 * (1 + 3 * len(LOOKS)))


def shade(look: int, part: int) -> int:
    """The value that `colour_table` colours. Each lies in the middle of its band."""
    return CLEAR + 2 * (1 + 3 * look + part)


def colour_table() -> NDArray[Any]:
    """RGBA for equal bands of `SHADE_LIMITS`."""
    table = [[0.0] * 4]
    for look in LOOKS:
        colour = [byte / 255 for byte in bytes.fromhex(look.colour[1:])]
        opacities = (look.fill_opacity, look.line_opacity, look.fill_opacity * _FACE_SHARE)
        table += [[*colour, opacity] for opacity in opacities]
    return np.array(table)
