"""The line of jobs that are ready to run: a lane per stage."""

from __future__ import annotations

import heapq
import itertools

from chunkplan._graph.stage import Stage
from chunkplan._grid import Index
from chunkplan._schedule.stats import Counters
from chunkplan._schedule.work import READY, RUNNING, Job, Priority


class Lane:
    """The jobs of one stage. It exists only while it has some."""

    def __init__(self, stage: Stage, counters: Counters) -> None:
        self.stage, self.counters = stage, counters
        self.jobs: dict[Index, Job] = {}
        self.running: set[Index] = set()
        self.ready = 0
        """How many of its jobs are."""
        self.streak = 1
        """How many calls to start together, going by how quick the last were."""
        # An entry is stale, and skipped, once its job has another priority or is not ready.
        self._heap: list[tuple[Priority, int, Job]] = []
        self._arrivals = itertools.count()

    def enqueue(self, job: Job) -> None:
        """Call when a job becomes ready, and when a ready job's priority changes."""
        assert job.priority is not None
        heapq.heappush(self._heap, (job.priority, next(self._arrivals), job))
        if len(self._heap) > 4 * len(self.jobs) + 64:
            live = {entry[2]: entry for entry in self._heap if _is_live(entry)}
            self._heap = sorted(live.values())

    def first(self) -> tuple[Priority, int, Job] | None:
        while self._heap and not _is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def take(self, most: int) -> list[Job]:
        """Start the first ready jobs, in line order."""
        taken: list[Job] = []
        heap = self._heap
        while heap:
            priority, _, job = heap[0]
            if job.phase is READY and job.priority == priority:
                if job.most_in_call or job.reach:
                    most = 1 if job.extra_bytes else min(most, job.most_in_call or most)
                if len(taken) >= most:
                    break
                job.phase = RUNNING
                self.running.add(job.index)
                taken.append(job)
            heapq.heappop(heap)
        self.ready -= len(taken)
        return taken


def _is_live(entry: tuple[Priority, int, Job]) -> bool:
    return entry[2].phase is READY and entry[2].priority == entry[0]
