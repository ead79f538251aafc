"""The time that batching saved, against one block a call."""

from __future__ import annotations

import math

from chunkplan._schedule.cost import Line

# A call that had a core for this share of its time waited for nothing.
_BUSY_SHARE = 0.9


class Saving:
    """Of the calls of one kind, which share a cost.

    Beside a window, most of a call can be waits for the GIL or a core, which would pass for
    overhead. So work that is seen to compute on its own thread is timed by that thread's clock.
    """

    def __init__(self, declared: tuple[float, float] | None) -> None:
        self._declared = declared
        self._wall = _Timings()
        self._cpu = _Timings()
        self._blocks = 0
        self._is_cpu_bound = False

    @property
    def seconds(self) -> float | None:
        if self._declared is not None:
            return self._blocks * sum(self._declared) - self._wall.batched_seconds
        return (self._cpu if self._is_cpu_bound else self._wall).saved(self._blocks)

    def add(
        self, size: int, blocks: int, seconds: float, cpu_seconds: float, *, is_warm: bool
    ) -> None:
        """A call of `size` with its padding, and of `blocks` without."""
        self._blocks += blocks * (size > 1)
        self._is_cpu_bound |= is_warm and cpu_seconds > _BUSY_SHARE * seconds
        self._wall.add(size, seconds, is_warm=is_warm)
        self._cpu.add(size, cpu_seconds, is_warm=is_warm)


class _Timings:
    """By one clock."""

    def __init__(self) -> None:
        # The scheduler's fit follows the latest calls, and so swings too far to price all blocks.
        self._line = Line(counts_all=True)
        self.batched_seconds = 0.0
        self._fastest_call = math.inf
        self._fastest_block = math.inf

    def add(self, size: int, seconds: float, *, is_warm: bool) -> None:
        self.batched_seconds += seconds * (size > 1)
        if is_warm:
            self._line.add(size, seconds)
            self._fastest_call = min(self._fastest_call, max(seconds, 1e-9))
            self._fastest_block = min(self._fastest_block, max(seconds, 1e-9) / size)

    def saved(self, blocks: int) -> float | None:
        if not self._line.is_resolved:
            return None
        # The calls that waited least bound the gain, since a call of one block takes no longer
        # than the fastest of any size.
        at_most = self.batched_seconds * self._fastest_call / self._fastest_block
        return min(blocks * self._line.cost.of(1), at_most) - self.batched_seconds
