"""The fits of an engine's stages, and what follows from them: batch sizes and forecasts."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable

from chunkplan._devices import STREAMS
from chunkplan._graph.plan import Forecast
from chunkplan._graph.stage import Stage
from chunkplan._schedule.batching import chosen_batch, cut
from chunkplan._schedule.cost import GUESS, Cost, Fit, Line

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

    def cost(self, stage: Stage) -> Cost | None:
        if stage.cost is not None:
            return Cost(*stage.cost)
        return None if (line := self._line(stage)) is None else line.cost

    def seconds_per_byte(self, stage: Stage) -> float:
        """What its chunks would cost to compute again; 0 until that is known."""
        if stage.cost is not None:
            return Cost(*stage.cost).of(stage.batch) / stage.batch / stage.full_chunk_bytes
        line = self._line(stage)
        return 0.0 if line is None else line.seconds_per_block / stage.full_chunk_bytes

    def wanted_batch(self, stage: Stage, ready: int, running: int = 0) -> int:
        if not stage.chooses_batch:
            return stage.batch
        line, at_once = self._line(stage), self._at_once(stage)
        chosen = chosen_batch(line, stage.first_batch, ready + running, at_once)
        # What could be padded up to a bucket need not be cut down to the one below.
        return min(stage.batch, stage.bucket_for(chosen) if chosen >= ready else chosen)

    def calls(self, stage: Stage, blocks: int, most: int) -> Counter[int]:
        cost, line = self.cost(stage) or GUESS, self._line(stage)
        if stage.chooses_batch and stage.cost is None and not (line and line.is_resolved):
            # Only a GPU gives a built-in op buckets, and a call there is mostly overhead.
            cost = Cost(1.0, 0.0)
        return cut(blocks, most, stage.buckets, cost)

    def forecast(self, stage: Stage, blocks: int, most: int, waits: bool) -> Forecast | None:
        """`most` is what memory allows. If it `waits` for input, its first call is not full."""
        if (cost := self.cost(stage)) is None:
            return None
        most = min(most, self.wanted_batch(stage, blocks))
        calls = self.calls(stage, blocks, most)
        seconds = sum(cost.of(size) * count for size, count in calls.items())
        if waits and min(blocks, most) > 1:
            seconds += cost.overhead
        fit = self._fits.get((stage.cost_key, stage.device.name))
        own_share = 1.0 if fit is None else fit.own_share
        return Forecast(seconds / min(calls.total(), self._at_once(stage)), own_share)

    def _line(self, stage: Stage) -> Line | None:
        fit = self._fits.get((stage.cost_key, stage.device.name))
        return None if fit is None else fit.line

    def _at_once(self, stage: Stage) -> int:
        limits = [stage.slots, self._workers * stage.needs_core]
        return min(filter(None, [*limits, stage.streams and STREAMS // stage.streams]))
