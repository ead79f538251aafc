"""The colour of each state of a chunk."""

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
    line_opacity: float


# Okabe and Ito's palette, which stays distinct with colour blindness. Least urgent first.
LOOKS = (
    Look("held", "#009E73", 0.05, 0.75),
    Look("to compute", "#56B4E9", 0.22, 0.8),
    Look("running", "#F0E442", 0.35, 0.95),
    Look("failed", "#D55E00", 0.45, 1.0),
)
HELD, TO_COMPUTE, RUNNING, FAILED = range(len(LOOKS))
# In 3D one looks through many faces at once.
_FACE_SHARE = 1 / 6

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
