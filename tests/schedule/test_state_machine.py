"""Drive the state machine with no threads, through random events in random order."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import chunkplan as cp
from chunkplan._grid.box import points, slices_within
from chunkplan._schedule import costs
from chunkplan._schedule.claims import Backlog, Claim, Phase, Tier
from chunkplan._schedule.state import State
from tests.support import invariants
from tests.support.probes import maximum, maximum_reference
from tests.support.reference import noise

DATA = noise((26, 30))
# Enough for any one chunk, taken apart depth first.
MIN_BUDGET = 1500
ROOMY = 10**6
budgets = st.sampled_from([50, MIN_BUDGET, 2500, ROOMY])
sides = st.tuples(st.integers(0, 25), st.integers(1, 26)).map(
    lambda s: slice(s[0], min(26, sum(s)))
)


@pytest.fixture(autouse=True)
def _large_regions(monkeypatch):
    """Or these budgets would be too small for any."""
    monkeypatch.setattr(costs, "_REGION_SHARE", 8)


class Inbox:
    def __init__(self, stage, box, expected):
        self.grid = stage.grid
        self.expected = expected
        self.missing = set(points(stage.covering(box)))

    def receive(self, span, given):
        for index in points(span):
            self.missing.remove(index)
        if not isinstance(given, BaseException):
            box = self.grid.span_box(span)
            voxels = given.chunk[slices_within(box, given.box)]
            np.testing.assert_array_equal(voxels, self.expected[box.slices])


class Scheduling(RuleBasedStateMachine):
    @initialize(budget=budgets, workers=st.integers(1, 3))
    def start(self, budget, workers):
        self.state = State(budget, workers)
        self.claims = []
        self.calls = []
        self.computed = Counter()
        self.is_paused = False
        self.is_draining = False
        self.idle_calls = set()
        self.was_all_idle = True
        source = cp.open(DATA, chunks=(5, 4))
        engine = cp.Engine("cpu")
        first = maximum(1, batch=3)
        once = maximum_reference(DATA, 1)
        chains = [
            ([], DATA),
            ([first], once),
            ([first, maximum(2, slots=2)], maximum_reference(once, 2)),
            (
                [first, maximum(1, buckets=(1, 4)), maximum(1)],
                maximum_reference(maximum_reference(once, 1), 1),
            ),
            ([cp.ops.Dilate(3)], once - 1),
            ([cp.ops.Dilate(3), maximum(1, batch=2)], maximum_reference(once - 1, 1)),
            ([first, cp.ops.Dilate(3)], maximum_reference(once, 1) - 1),
        ]
        self.pipelines = [(cp.Pipeline(source, o, 4, engine=engine), r) for o, r in chains]

    @rule(
        which=st.integers(0, 6), box=st.tuples(sides, sides), tier=st.sampled_from(list(Tier)[1:])
    )
    def submit(self, which, box, tier):
        pipeline, expected = self.pipelines[which]
        stage, box = pipeline.stage_for(0, box)
        inbox = Inbox(stage, box, expected)
        shown = stage.covering(box)
        backlog = Backlog.of_box(stage, box)
        self.claims.append(
            Claim(stage, backlog, tier, inbox, shown if tier is Tier.SCREEN else None)
        )
        self.state.submit(self.claims[-1])
        self.advance()
        if self.is_paused and tier is Tier.SCREEN:
            assert inbox.missing.isdisjoint(self.state.held(stage))

    @rule(is_paused=st.booleans())
    def pause(self, is_paused):
        self.is_paused = is_paused
        self.state.pause(is_paused)
        self.advance()

    @rule()
    def clear(self):
        self.state.clear()
        assert all(held.pins for held in self.state.cache)
        assert not self.state.jobs.failures
        self.computed.clear()
        self.advance()

    @rule(budget=budgets)
    def set_budget(self, budget):
        # Calls that began under a larger budget are allowed to finish.
        self.is_draining |= budget < self.state.cache.budget_bytes
        self.state.configure(budget, epoch=0)
        self.computed.clear()
        self.advance()

    @precondition(lambda self: self.claims)
    @rule(at=st.integers(0, 99))
    def release(self, at):
        self.state.release(self.claims.pop(at % len(self.claims)))
        self.advance()

    @precondition(lambda self: self.calls)
    @rule(at=st.integers(0, 99), count=st.integers(1, 12))
    def finish(self, at, count):
        for _ in range(count):
            if self.calls:
                call = self.calls.pop(at % len(self.calls))
                arrays = call.stage.work.run(call.batch)
                chunks = [index for span in call.batch.spans for index in points(span)]
                if not call.was_told_to_stop:
                    self.computed.update((call.stage.key, chunk) for chunk in chunks)
                self.state.call_finished(call, arrays)
                self.advance()

    @precondition(lambda self: self.calls)
    @rule(at=st.integers(0, 99))
    def fail(self, at):
        self.state.call_raised(self.calls.pop(at % len(self.calls)), RuntimeError("fault"))
        self.advance()

    @precondition(lambda self: self.calls)
    @rule(at=st.integers(0, 99))
    def poll(self, at):
        call = self.calls[at % len(self.calls)]
        is_unwanted = call.was_told_to_stop or not any(job.claims for job in call.jobs)
        assert call.should_stop() == is_unwanted

    def advance(self):
        has_more = True
        self.state.now += 0.001
        if not self.calls and self.is_draining:
            self.is_draining = False
            self.state.cache.peak_bytes = 0
        cache = self.state.cache
        shown = list(self.state.cache.shown)
        is_all_idle = all(claim.tier.is_idle for claim in self.state.claims)
        is_all_idle &= all(call in self.idle_calls for call in self.calls)
        is_settled = is_all_idle and cache.held_bytes <= cache.budget_bytes and self.was_all_idle
        self.was_all_idle = is_all_idle
        while has_more:
            calls, deliveries, aborts, has_more = self.state.advance()
            for call in calls:
                self.check_it_was_first_in_line(call)
                self.check_it_was_its_turn(call)
            self.calls += calls
            for claim, span, given in deliveries:
                assert claim in self.claims
                claim.receiver.receive(span, given)
            for claim, _ in aborts:
                assert claim.tier.is_idle
                assert cache.budget_bytes < ROOMY
                assert claim.tier is Tier.PREFETCH or cache.screens
                self.claims.remove(claim)
        if is_settled and not self.is_draining:
            assert all(cache.get(held.stage_key, held.span.start) for held in shown)

    def check_it_was_its_turn(self, call):
        tiers = {min(claim.tier for claim in job.claims) for job in call.jobs}
        assert call.is_prefetch == (Tier.PREFETCH in tiers)
        if self.is_paused:
            assert all(any(c.tier is Tier.READ for c in job.claims) for job in call.jobs)
        if max(tiers).is_idle:
            self.idle_calls.add(call)
            (tier,) = tiers
            better = [claim for claim in self.state.claims if claim.tier < tier]
            assert not any(claim.backlog for claim in better)
            assert all(job.phase is Phase.RUNNING for claim in better for job in claim.jobs)

    def check_it_was_first_in_line(self, call):
        left = [job for job in call.jobs[0].lane.jobs.regions() if job.phase is Phase.READY]
        # Once the last job of a turn has started, the next turn's are admitted.
        turn_of = self.state.turns.get
        turn = min(turn_of(claim.tier) for claim in call.jobs[0].claims)
        left = [job for job in left if any(turn_of(claim.tier) is turn for claim in job.claims)]
        assert all(job.priority >= call.jobs[-1].priority for job in left)
        is_retry = any(job.max_jobs_in_call for job in [*call.jobs, *left])
        work = call.stage.work
        is_per_chunk = work.max_region(is_view=False) == 1
        if left and self.state.cache.budget_bytes == ROOMY and is_per_chunk and not is_retry:
            assert len(call.jobs) in (work.buckets or [work.batch])

    @invariant()
    def the_state_is_consistent(self):
        invariants.check(self.state)
        assert self.state.slots.busy_workers <= self.state.slots.workers

    @invariant()
    def memory_is_within_the_budget(self):
        if self.state.cache.budget_bytes >= MIN_BUDGET and not self.is_draining:
            assert self.state.cache.peak_bytes <= self.state.cache.budget_bytes

    @invariant()
    def with_room_no_slot_idles_and_nothing_is_computed_twice(self):
        if self.state.cache.budget_bytes == ROOMY:
            ready = [job for job in self.state.jobs if job.phase is Phase.READY]
            if self.is_paused:
                ready = [job for job in ready if any(c.tier is Tier.READ for c in job.claims)]
            assert not any(self.state.slots.can_start(job) for job in ready)
            assert set(self.computed.values()) <= {1}

    def teardown(self):
        if not hasattr(self, "state"):
            return
        # The last claim must be served in full; serving all of them would only be slow.
        while len(self.claims) > 1:
            self.release(0)
        self.pause(False)
        while self.calls:
            self.finish(0, 100)
        self.the_state_is_consistent()
        self.memory_is_within_the_budget()
        assert not any(claim.receiver.missing for claim in self.claims)
        assert self.state.cache.free_bytes == self.state.cache.budget_bytes


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=80, stateful_step_count=30)
