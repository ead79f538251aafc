"""Whose turn it is. Work that nobody waits for goes on only while no better work is waiting.

Claims whose turn it is not have running jobs only. So they take no place in the line or in a
batch, and no memory beyond that of their calls.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence

from chunkplan._schedule.job import Claim, Phase, Tier
from chunkplan._schedule.jobs import Jobs


class Turn(enum.IntEnum):
    """Lower goes first."""

    AWAITED = enum.auto()
    PREFETCH = enum.auto()
    BACKGROUND = enum.auto()
    PAUSED = enum.auto()
    """Its jobs may stand in line, but none starts."""


_RUNNING = dict.fromkeys(Tier, Turn.AWAITED) | {
    Tier.PREFETCH: Turn.PREFETCH,
    Tier.BACKGROUND: Turn.BACKGROUND,
}
# A program that waits for a read may be on the GUI thread, which alone could end the pause.
_PAUSED = dict.fromkeys(Tier, Turn.PAUSED) | dict.fromkeys((Tier.NESTED, Tier.READ), Turn.AWAITED)


class Turns:
    def __init__(self, jobs: Jobs, feeding: Sequence[Claim]) -> None:
        self._claims, self._feeding = jobs.claims, feeding
        self.is_paused = False

    def of(self, tier: Tier) -> Turn:
        return (_PAUSED if self.is_paused else _RUNNING)[tier]

    @property
    def is_contested(self) -> bool:
        """Whether any claim may have to wait for its turn."""
        is_feeding = bool(self._feeding) and self._feeding[-1].tier.is_idle
        has_jobs = bool(self._claims[Tier.PREFETCH] or self._claims[Tier.BACKGROUND])
        return self.is_paused or is_feeding or has_jobs

    def current(self) -> Turn:
        """The best that has work waiting, to be admitted or to start."""
        if not self.is_contested:
            return Turn.AWAITED
        turns = (self.of(claim.tier) for claim in self._feeding)
        best = next((turn for turn in turns if turn is not Turn.PAUSED), Turn.PAUSED)
        for tier, claims in self._claims.items():
            if self.of(tier) < best and any(map(_has_waiting_jobs, claims)):
                best = self.of(tier)
        return best

    def out_of_turn(self, turn: Turn) -> Iterator[Claim]:
        """Those that have jobs waiting although they come after `turn`."""
        if self.is_contested:
            for tier, claims in self._claims.items():
                if self.of(tier) > turn:
                    yield from filter(_has_waiting_jobs, list(claims))


def _has_waiting_jobs(claim: Claim) -> bool:
    return any(job.phase is not Phase.RUNNING for job in claim.jobs)
