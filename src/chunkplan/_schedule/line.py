"""The line of jobs that are ready to run: a lane per stage."""

from __future__ import annotations

import heapq
import itertools

from chunkplan._graph.stage import Stage
from chunkplan._grid import SpanMap
from chunkplan._schedule.job import READY, RUNNING, Job, Priority
from chunkplan._schedule.stats import Counters


class Lane:
    """The jobs of one stage. It exists only while it has some."""

    def __init__(self, stage: Stage, counters: Counters) -> None:
        self.stage = stage
        self.counters = counters
        self.jobs: SpanMap[Job] = SpanMap()
        self.ready = 0
        """The chunks of its jobs that are."""
        self.running = 0
        """Likewise."""
        # An entry is stale, and skipped, once its job has another priority or is not ready.
        self._heap: list[tuple[Priority, int, Job]] = []
        self._arrivals = itertools.count(1)

    def enqueue(self, job: Job, *, is_first: bool = False) -> None:
        """Call when a job becomes ready, and when a ready job's priority changes."""
        assert job.priority is not None
        arrival = next(self._arrivals)
        heapq.heappush(self._heap, (job.priority, -arrival if is_first else arrival, job))
        if len(self._heap) > 4 * len(self.jobs) + 64:
            live = {entry[2]: entry for entry in self._heap if _is_live(entry)}
            self._heap = sorted(live.values())

    def first(self) -> Job | None:
        while self._heap and not _is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def take(self, max_blocks: int) -> list[Job]:
        """Start the first ready job, and those after it that can share its call."""
        taken: list[Job] = []
        blocks = 0
        max_jobs = max_blocks
        while (job := self.first()) is not None:
            max_jobs = min(max_jobs, job.most_in_call or max_jobs)
            # Only a storage read takes boxes of different shapes.
            if job.extra_bytes or (job.size > 1 and self.stage.inputs):
                max_jobs = 1
            if taken and (len(taken) >= max_jobs or blocks + job.size > max_blocks):
                break
            job.phase = RUNNING
            taken.append(job)
            blocks += job.size
        self.ready -= blocks
        self.running += blocks
        return taken


def _is_live(entry: tuple[Priority, int, Job]) -> bool:
    return entry[2].phase is READY and entry[2].priority == entry[0]
