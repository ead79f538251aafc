"""The scheduler's state machine on a simulated clock, so that costs are known exactly."""

import numpy as np

from chunkplan._devices import Piece
from chunkplan._graph.plan import plan_read
from chunkplan._grid.box import at, points, whole
from chunkplan._schedule.cache import FinishedCall
from chunkplan._schedule.claims import Backlog, Claim, Tier
from chunkplan._schedule.state import State
from tests.support import invariants


class Simulation:
    def __init__(self, budget_bytes=10**10, workers=1, seconds=lambda call: 0.001):
        """`seconds` gives the length of an op's call. Sources take no time."""
        self.state = State(budget_bytes, workers)
        self.seconds = seconds
        self._ends = {}

    def plan(self, pipeline, box=None):
        return plan_read(*pipeline.stage_for(0, box), self.state, pipeline.node.names)

    def read(self, pipeline, box=None, tier=Tier.READ):
        """The ops' calls, in the order in which they end."""
        stage, box = pipeline.stage_for(0, box)
        self.state.submit(Claim(stage, Backlog.of_box(stage, box), tier, None))
        return self.run()

    def hold_inputs_and_queue(self, stage, line):
        (source,) = stage.inputs
        made = FinishedCall(0, 1, 0.0, "cpu", False)
        for span in map(at, points(source.covering(whole(source.grid.shape)))):
            piece = Piece(source.held_box(span), _blank(source, span))
            self.state.cache.add(source, span, piece, 0.0, made)
        claim = Claim(stage, Backlog(stage, []), Tier.READ, None)
        for rank, span in enumerate(map(at, line)):
            job = self.state.jobs.create(stage, span)
            self.state.jobs.owe(job, claim, span, (Tier.READ, 0, 0, rank))
            self.state.jobs.expand(job, all_the_way=True)

    def run(self, *, really=False):
        finished = []
        while True:
            calls, _, _, has_more = self.state.advance()
            for call in calls:
                self._ends[call] = self.state.now + (self.seconds(call) if call.stage.inputs else 0)
            if has_more:
                continue
            if not self._ends:
                invariants.check(self.state)
                return finished
            call = min(self._ends, key=self._ends.get)
            self.state.now = self._ends.pop(call)
            call.batch.report.seconds = self.state.now - call.started_at
            blank = (_blank(call.stage, span) for span in call.batch.spans)
            self.state.call_finished(
                call, call.stage.work.run(call.batch) if really else list(blank)
            )
            finished += [call] * bool(call.stage.inputs)


def _blank(stage, span):
    return np.zeros(stage.held_box(span).shape, stage.dtype)
