"""Which way the user is going, as far as successive views tell."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from chunkplan._grid import Box
from chunkplan._viewer.target import Target

# A longer step is a jump, unless the one before was just as long.
_MOST_SMALL_STEP = 8
# One step may be napari putting its slider in the middle, or a program picking a plane.
_LEAST_STEPS = 2
_STEPS_REMEMBERED = 33
_STEPS_IN_STRIDE = 4


@dataclass(frozen=True)
class Travel:
    axis: int | None = None
    """The last that was stepped along."""
    steps: tuple[int, ...] = ()
    """Along it, in voxels of the level, all the same way and the latest last."""
    pan: tuple[int, ...] | None = None
    """How the view's centre last moved, in half voxels, if it has since the last step."""

    @property
    def stride(self) -> int:
        """What all of the latest steps are multiples of; 0 until they show a direction."""
        if len(self.steps) < _LEAST_STEPS:
            return 0
        return math.gcd(*self.steps[-_STEPS_IN_STRIDE:]) * (1 if self.steps[-1] > 0 else -1)

    def after(self, before: Target | None, now: Target | None, axes: tuple[int, ...]) -> Travel:
        """`axes` are displayed."""
        if before is None or now is None:
            return Travel()
        old, new = before.frame, now.frame
        if old.window.pipeline is not new.window.pipeline or old.level != new.level:
            return Travel()
        moves = {a: step for a in range(len(new.box.start)) if (step := _step(old.box, new.box, a))}
        moves = {axis: step for axis, step in moves.items() if axis not in axes}
        if len(moves) == 1:
            return self._stepped(*moves.popitem())
        if moves:
            return Travel()
        pan = tuple(map(int.__sub__, _twice_centre(now.box), _twice_centre(before.box)))
        return replace(self, pan=pan) if any(pan) else self

    def _stepped(self, axis: int, step: int) -> Travel:
        last = self.steps[-1] if axis == self.axis else None
        if last is None or (
            max(abs(step), abs(last)) > _MOST_SMALL_STEP and abs(step) != abs(last)
        ):
            return Travel(axis, (step,))
        if step * last > 0:
            return Travel(axis, (*self.steps, step)[-_STEPS_REMEMBERED:])
        # Someone who was scrolling and turns round is still scrolling.
        return Travel(axis, (step,) * (_LEAST_STEPS if self.stride else 1))


def _step(old: Box, new: Box, axis: int) -> int:
    """At the volume's border only one end of a thick slice moves."""
    first, last = new.start[axis] - old.start[axis], new.stop[axis] - old.stop[axis]
    return max(first, last, key=abs) if first * last >= 0 else 0


def _twice_centre(box: Box) -> list[int]:
    return list(map(int.__add__, box.start, box.stop))
