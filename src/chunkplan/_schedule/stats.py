"""Batch statistics."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StageStats:
    """What an engine has done for one stage, over all levels and tilings.

    Attributes
    ----------
    calls, blocks : int
        Finished calls and the blocks in them, calls that raised included.
    batch_sizes : dict
        The number of calls of each size.
    queued, running : int
        Jobs now waiting, for input or for a slot, and jobs now in a call.
    dropped : int
        Jobs given up because nothing wanted them any more.
    failed : int
        Jobs that raised, or whose input did.
    seconds : float
        Time inside calls, summed over workers.
    """

    calls: int
    blocks: int
    batch_sizes: dict[int, int]
    queued: int
    running: int
    dropped: int
    failed: int
    seconds: float

    @property
    def mean_batch(self) -> float:
        """Blocks per call; 0 before the first call."""
        return self.blocks / self.calls if self.calls else 0.0


@dataclass(frozen=True)
class EngineStats:
    """An engine's memory and work.

    Attributes
    ----------
    held_bytes : int
        The chunks in the cache.
    peak_bytes : int
        The most that held chunks and work in flight have taken together.
    jobs : int
        Jobs waiting or running.
    compiles : int
        Kernels that the process has compiled since the engine was made. CPU kernels found on
        disk do not count.
    """

    budget_bytes: int
    held_bytes: int
    peak_bytes: int
    evictions: int
    jobs: int
    compiles: int


@dataclass(slots=True)
class Counters:
    batch_sizes: Counter[int] = field(default_factory=Counter)
    jobs: int = 0
    running: int = 0
    dropped: int = 0
    failed: int = 0
    seconds: float = 0.0
    seconds_per_byte: float | None = None
    """A moving average that follows the cheaper calls, so that a compile is soon forgotten."""

    def measure(self, seconds: float, result_bytes: int) -> None:
        rate, known = seconds / result_bytes, self.seconds_per_byte
        self.seconds_per_byte = rate if known is None else min(0.8 * known + 0.2 * rate, 2 * rate)

    def snapshot(self) -> StageStats:
        return StageStats(
            calls=self.batch_sizes.total(),
            blocks=sum(size * calls for size, calls in self.batch_sizes.items()),
            batch_sizes=dict(sorted(self.batch_sizes.items())),
            queued=self.jobs - self.running,
            running=self.running,
            dropped=self.dropped,
            failed=self.failed,
            seconds=self.seconds,
        )
