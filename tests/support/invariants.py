"""What is true of the scheduler's state between events, and claims as a viewer makes them."""

import threading
from collections import Counter

from chunkplan._graph.plan import needs
from chunkplan._graph.stage import GpuUse
from chunkplan._grid.box import points
from chunkplan._schedule.turns import Turn
from chunkplan._schedule.work import Claim, Phase, Tier


def check(state):
    jobs = list(state.jobs)
    _check_memory(state, jobs)
    _check_calls(state, jobs)
    _check_turns(state, jobs)
    for job in jobs:
        _check_job(state, job)
    for claim in {claim for job in jobs for claim in job.claims}:
        assert claim.jobs.keys() == {job for job in jobs if claim in job.claims}
        assert claim.outstanding == sum(j.lane.stage.key == claim.stage.key for j in claim.jobs)
    feeding = state.admission.feeding
    assert all(claim.upcoming is not None for claim in feeding)
    assert [claim.order for claim in feeding] == sorted(claim.order for claim in feeding)
    assert all(lane.jobs for lane in state.jobs.lanes.values())
    by_lineage = Counter(job.lane.stage.lineage for job in jobs)
    assert by_lineage == Counter({key: c.jobs for key, c in state.jobs.counters.items()})


def check_engine(engine):
    with engine._driver.inspect() as state:
        check(state)


def check_at_rest(engine):
    """Once every claim has been released and every call has ended, only held chunks are left."""
    with engine._driver.inspect() as state:
        check(state)
        cache = state.cache
        assert not [*state.jobs, *state.claims, *state.slots.calls, *cache.screens]
        assert (cache.pinned_bytes, cache.reserved_bytes, cache.working_bytes) == (0, 0, 0)
        assert cache.held_bytes <= cache.budget_bytes


def bytes_in_use(engine):
    """Counted from the arrays and the calls, not the cache's totals. A view keeps its base."""
    with engine._driver.inspect() as state:
        arrays = (held.chunk for held in state.cache)
        owners = {id(owner): owner for owner in map(_owner, arrays)}
        return sum(owner.nbytes for owner in owners.values()) + sum(
            call.stage.call_bytes(len(call.jobs))
            + sum(map(call.stage.chunk_bytes, call.batch.chunks))
            for call in state.slots.calls
        )


def _owner(array):
    return _owner(array.base) if hasattr(array.base, "base") else array


def held_chunks(pipeline, level, box):
    """The box and the voxels of each output chunk under `box` that the cache has."""
    stage, box = pipeline._stage_for(level, box)
    found = {i: pipeline.engine._driver.peek(stage.key, i) for i in points(stage.covering(box))}
    return [(stage.grid.box(i), chunk) for i, chunk in found.items() if chunk is not None]


def pause(engine, is_paused):
    engine._driver.pause(is_paused)


def clear(engine):
    engine._driver.clear()


class Watcher:
    """Claims a box at a tier such as "SCREEN", in place of the watchers `instead_of`."""

    def __init__(self, pipeline, level, box, tier, instead_of=()):
        stage, box = pipeline._stage_for(level, box)
        self.received, self.error, self.ended = [], None, threading.Event()
        self._driver, self._grid, self._span = (
            pipeline.engine._driver,
            stage.grid,
            stage.covering(box),
        )
        shown = self._span if tier == "SCREEN" else None
        self._claim = Claim(stage, stage.grid.centre_first(box), Tier[tier], self, shown=shown)
        self._driver.replace([each._claim for each in instead_of], [self._claim])

    def receive(self, index, outcome):
        self.received.append((self._grid.box(index), outcome))
        if len(self.received) == self._span.size:
            self.ended.set()

    def abort(self, error):
        self.error = error
        self.ended.set()

    def release(self):
        self._driver.replace([self._claim], [])


def _check_turns(state, jobs):
    turns = state.admission.turns
    listed = [(tier, claim) for tier, claims in state.jobs.claims.items() for claim in claims]
    assert set(listed) == {(claim.tier, claim) for job in jobs for claim in job.claims}
    waiting = {turns.of(c.tier) for j in jobs if j.phase is not Phase.RUNNING for c in j.claims}
    feeding = {turns.of(claim.tier) for claim in state.admission.feeding}
    assert waiting <= {min(waiting | feeding, default=None)}, "jobs wait out of turn"
    if not state.slots.calls:
        assert waiting <= {Turn.PAUSED}, "jobs are stuck"
        assert feeding <= {Turn.PAUSED}, "claims are stuck"


def _check_memory(state, jobs):
    cache = state.cache
    held = [each for chunks in cache.stages.values() for each in chunks.values()]
    pins = Counter(each for job in jobs for each in job.pinned)
    assert pins == Counter({each: each.pins for each in held})
    queues = {None: cache.recent} | cache.aged
    queued = [(each, worth) for worth, queue in queues.items() for each in queue]
    queued += [(each, None) for each in cache.shown]
    assert Counter(queued) == Counter((each, each.worth) for each in held if not each.pins)
    assert all(cache.aged.values())
    assert cache.recent_bytes == sum(each.nbytes for each in cache.recent)
    assert cache.seconds_per_byte.keys() == cache.tilings.keys() == cache.stages.keys()
    assert all(cache.screens.values())
    spans = [(key, span) for key, spans in cache.screens.items() for span in spans.values()]
    shown = {cache.get(key, index) for key, span in spans for index in points(span)} - {None}
    assert cache.shown.keys() == {each for each in shown if not each.pins}
    assert cache.shown_bytes == sum(each.nbytes for each in cache.shown)
    assert cache.held_bytes == sum(each.chunk.nbytes for each in held)
    assert cache.pinned_bytes == sum(each.chunk.nbytes for each in held if each.pins)
    assert cache.reserved_bytes == sum(job.result_bytes + job.promised_bytes for job in jobs)
    assert cache.working_bytes == sum(call.working_bytes for call in state.slots.calls)
    assert cache.landing_bytes == sum(j.result_bytes for j in jobs if j.phase is Phase.RUNNING)
    arrays = [getattr(each.chunk, "host", each.chunk) for each in held]
    assert not any(each.flags.writeable for each in arrays if each is not None)


def _check_calls(state, jobs):
    running = Counter(job for call in state.slots.calls for job in call.jobs)
    assert running == Counter(job for job in jobs if job.phase is Phase.RUNNING)
    assert state.slots.busy == Counter(call.stage.slot_key for call in state.slots.calls)
    assert state.slots.blocked_calls == sum(call.is_blocked for call in state.slots.calls)
    working = [call for call in state.slots.calls if call.stage.needs_core and not call.is_blocked]
    assert state.slots.busy_workers == len(working)
    uses = [call.batch.gpu_use for call in state.slots.calls if not call.is_blocked]
    assert dict(state.slots.on_gpu) == Counter(use for use in uses if use is not GpuUse.NONE)
    for lane in state.jobs.lanes.values():
        assert lane.ready == sum(job.phase is Phase.READY for job in lane.jobs.values())
    for call in state.slots.calls:
        assert {job.lane.stage.key for job in call.jobs} == {call.stage.key}
        assert len(call.jobs) <= call.batch.size
        # On a GPU, a fault may have lowered the limit since the call started.
        blocks = len(call.jobs) // call.op_calls
        assert blocks <= call.stage.batch or call.batch.gpu_use is not GpuUse.NONE
        assert state.slots.busy[call.stage.slot_key] - state.slots.blocked_calls <= (
            call.stage.slots or len(state.slots.calls)
        )


def _check_job(state, job):
    stage = job.lane.stage
    assert state.cache.get(stage.key, job.index) is None
    assert job.index not in state.failed(stage)
    assert job.claims or job.phase is Phase.RUNNING
    assert job.priority == min(job.claims.values(), default=None)
    assert (job.phase is Phase.WAITING) == bool(job.waits_for)
    assert (job.phase is Phase.RUNNING) == (job.index in job.lane.running)
    assert all(job in dependent.waits_for for dependent in job.dependents)
    for needed in job.waits_for:
        assert job in needed.dependents
        assert needed.phase is not Phase.GONE
        assert job.claims.keys() <= needed.claims.keys()
    if job.phase is Phase.READY:
        assert any(entry[2] is job and entry[0] == job.priority for entry in job.lane._heap)
    if job.has_lost_input:
        assert job.phase is Phase.RUNNING
        return
    if job.phase is Phase.DEFERRED:
        assert job in state.jobs.deferred
        return
    inputs = [(each.stage_key, each.index) for each in job.pinned]
    inputs += [(needed.lane.stage.key, needed.index) for needed in job.waits_for]
    spans = needs(stage, job.index, job.index)
    if job.reach is not None:
        spans.append((stage.guided, stage.guided.covering(job.reach.box)))
    assert job.reach is not None or stage.guided is None or job.phase is Phase.WAITING
    assert sorted(inputs) == sorted((s.key, i) for s, span in spans for i in points(span))
