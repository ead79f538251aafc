"""The fits of an engine's stages, and what follows from them: batch sizes and forecasts."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Hashable

from chunkplan._devices import CPU, STREAMS
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Stage
from chunkplan._graph.work import GpuUse
from chunkplan._schedule.batching import (
    chosen_batch,
    chosen_region,
    cut,
    shared_batch,
    telling_bucket,
)
from chunkplan._schedule.cost import GUESS, Cost, Fit, Line
from chunkplan._schedule.job import Call

_FITS_REMEMBERED = 1024


class Costs:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._fits: OrderedDict[tuple[Hashable, str], Fit] = OrderedDict()

    def fit(self, stage: Stage, device: str) -> Fit:
        key = (stage.cost_key, device)
        if (fit := self._fits.get(key)) is None:
            fit = self._fits[key] = Fit()
            if len(self._fits) > _FITS_REMEMBERED:
                self._fits.popitem(last=False)
        self._fits.move_to_end(key)
        return fit

    def measure(self, call: Call, now: float) -> None:
        """A call costs as long as it kept its slot, the scheduler's work around it included."""
        stage, report = call.stage, call.batch.report
        fit = self.fit(stage, report.device)
        # A compile on another thread can hold the GIL, and so delay the start of the call.
        seconds = report.seconds if report.compile_seconds else now - call.started_at
        is_warm = call.is_warm and fit.is_warm(call.bucket) and not report.compile_seconds
        each = (seconds - report.setup_seconds) / call.op_calls
        fit.add(call.padded_size, call.bucket, each, was_warm=is_warm)

    def known_cost(self, stage: Stage) -> Cost | None:
        """None until calls of different sizes have told the overhead from the rest."""
        line = self._line(stage)
        return (
            self._cost(stage)
            if stage.work.cost is not None or (line and line.is_resolved)
            else None
        )

    def seconds_per_byte(self, stage: Stage) -> float:
        """What its chunks would cost to compute again; 0 until that is known."""
        if stage.work.cost is not None:
            return (
                Cost(*stage.work.cost).of(stage.work.batch)
                / stage.work.batch
                / stage.full_chunk_bytes
            )
        return self.seconds_per_block(stage) / stage.full_chunk_bytes

    def seconds_per_block(self, stage: Stage) -> float:
        """As measured; 0 until then."""
        line = self._line(stage)
        return 0.0 if line is None else line.seconds_per_block

    def blocks_within(self, stage: Stage, seconds: float) -> int:
        """The largest region that should take no longer."""
        if (line := self._line(stage)) is None:
            # On the CPU it may be very slow, and one more call costs little.
            return 1 if stage.work.device is CPU else stage.work.first_batch
        return chosen_region(line, seconds)

    def share(self, stage: Stage, pending: int) -> float:
        """The most of the `pending` blocks that one call should take."""
        line = self._line(stage)
        return pending if line is None else shared_batch(line, pending, self.at_once(stage))

    def wanted_batch(self, stage: Stage, ready: int, running: int = 0) -> int:
        if not stage.work.chooses_batch:
            return stage.work.batch
        line, at_once = self._line(stage), self.at_once(stage)
        if line is None and stage.work.device is CPU:
            # It may be very slow, and one more call costs little here.
            return 1
        chosen = chosen_batch(line, stage.work.first_batch, ready + running, at_once)
        # What could be padded up to a bucket need not be cut down to the one below.
        return min(stage.work.batch, stage.work.bucket_for(chosen) if chosen >= ready else chosen)

    def next_bucket(self, stage: Stage, ready: int, most: int) -> int:
        size = max(cut(ready, most, stage.work.buckets, self._cost_for_cuts(stage)))
        seen = self.fit(stage, stage.work.device.name).only_size
        if seen is None or stage.work.cost is not None or stage.work.chooses_batch:
            return size
        return telling_bucket(size, seen, ready, most, stage.work.buckets)

    def forecast(self, stage: Stage, blocks: int, most: int, waits: bool) -> Forecast | None:
        """`most` is a full call. If it `waits` for input, its first call is not full."""
        if (cost := self._cost(stage)) is None:
            return None
        at_once = self.at_once(stage)
        full = max((size for size in stage.work.buckets if size <= most), default=most)
        # All but the last few rounds are of full calls, however many blocks there are.
        rounds = max(blocks // (full * at_once) - 2, 0)
        last = cut(
            blocks - rounds * full * at_once, most, stage.work.buckets, self._cost_for_cuts(stage)
        )
        ends = [rounds * cost.of(stage.work.bucket_for(full))] * at_once
        extra = [0] * (waits and min(blocks, most) > 1)
        for size in sorted([*last.elements(), *extra], reverse=True):
            heapq.heapreplace(ends, ends[0] + cost.of(size))
        core_seconds = math.fsum(ends) / self._workers if stage.work.needs_core else 0.0
        # A stage that keeps up with its input has little left to do when that ends.
        smallest = stage.work.bucket_for(1) if waits else min(last)
        return Forecast(max(ends), core_seconds, cost.of(smallest))

    def _cost(self, stage: Stage) -> Cost | None:
        if stage.work.cost is not None:
            return Cost(*stage.work.cost)
        return None if (line := self._line(stage)) is None else line.cost

    def _cost_for_cuts(self, stage: Stage) -> Cost:
        # A built-in op's call is mostly overhead.
        return self.known_cost(stage) or (Cost(1.0, 0.0) if stage.work.chooses_batch else GUESS)

    def _line(self, stage: Stage) -> Line | None:
        fit = self._fits.get((stage.cost_key, stage.work.device.name))
        return None if fit is None else fit.line

    def at_once(self, stage: Stage) -> int:
        """How many of its calls can run together."""
        on_gpu = {GpuUse.WHOLLY: STREAMS, GpuUse.ALONE: 1}.get(stage.work.gpu_use)
        return min(filter(None, [stage.work.slots, self._workers * stage.work.needs_core, on_gpu]))
