"""What `verify` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from chunkplan._grid import Box


@dataclass(frozen=True)
class Verification:
    """How a box compares under two chunkings. It is true if it is `ok`, and prints as a report.

    Attributes
    ----------
    ok : bool
        Whether no voxel differs by more than the tolerance.
    max_error : float
        The largest absolute difference. NaN equals NaN, and is infinitely far from any number.
    differing : int
        How many voxels differ by more than the tolerance.
    where : Box or None
        The smallest box around those, in voxels of the level.
    fault : str or None
        The name of the first op whose result depends on its blocks.
    advice : str
        What to do about a difference.
    unchecked : tuple of str
        What the comparison could not show, and why. `ok` says nothing about these.
    """

    ok: bool
    max_error: float
    differing: int
    where: Box | None
    _box: Box = field(repr=False)
    _level: int = field(repr=False)
    fault: str | None = None
    advice: str = ""
    unchecked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        subject = f"Box {self._box} of level {self._level}"
        if not self.ok:
            finding = (
                f"{subject} differs under two chunkings in {self.differing:,} of "
                f"{self._box.size:,} voxels, by up to {self.max_error:.4g}, within {self.where}."
            )
        else:
            within = f", to within {self.max_error:.4g}" * bool(self.max_error)
            finding = f"{subject} is the same under two chunkings{within}."
        notes = (f"Not checked: {each}." for each in self.unchecked)
        return "\n".join(filter(None, (finding, self.advice, *notes)))
