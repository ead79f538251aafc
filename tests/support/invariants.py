"""What is true of the scheduler's state between events, and claims as a viewer makes them."""

import threading
from collections import Counter

from chunkplan._graph.stage import GpuUse
from chunkplan._grid.box import contains, intersect, overlaps, points
from chunkplan._pipeline.backend import Tier, claim_on_box
from chunkplan._schedule.claims import Phase
from chunkplan._schedule.state import Turn


def check(state):
    jobs = list(state.jobs)
    _check_memory(state, jobs)
    _check_calls(state, jobs)
    _check_turns(state, jobs)
    for job in jobs:
        _check_job(state, job)
    for claim in {claim for job in jobs for claim in job.claims}:
        assert claim.jobs.keys() == {job for job in jobs if claim in job.claims}
        owing = [job for job in claim.jobs if claim in job.owed]
        owed = [index for job in owing for part in job.owed[claim] for index in points(part)]
        assert claim.owed_chunks == len(owed) == len(set(owed))
        assert claim.owing_jobs == len(owing)
        assert owing == [job for job in claim.jobs if job.lane.stage.key == claim.stage.key]
    pending = state.pending
    assert all(claim.backlog for claim in pending)
    assert [claim.order for claim in pending] == sorted(claim.order for claim in pending)
    assert all(lane.jobs for lane in state.jobs.lanes.values())
    assert all(lane.stage.lineage in state.jobs.counters for lane in state.jobs.lanes.values())


def check_engine(engine):
    with engine.backend._driver.inspect() as state:
        check(state)


def check_at_rest(engine):
    """Once every claim has been released and every call has ended, only held chunks are left."""
    with engine.backend._driver.inspect() as state:
        check(state)
        cache = state.cache
        assert not [*state.jobs, *state.claims, *state.slots.calls, *cache.screens]
        assert (cache.pinned_bytes, cache.reserved_bytes, cache.working_bytes) == (0, 0, 0)
        assert cache.held_bytes <= cache.budget_bytes


def bytes_in_use(engine):
    """Counted from the arrays and the calls, not the cache's totals. A view keeps its base."""
    with engine.backend._driver.inspect() as state:
        arrays = (held.piece.chunk for held in state.cache)
        owners = {id(owner): owner for owner in map(_owner, arrays)}
        return sum(owner.nbytes for owner in owners.values()) + sum(
            _working_bytes(call) + sum(map(call.stage.span_bytes, call.batch.spans))
            for call in state.slots.calls
        )


def _working_bytes(call):
    work = call.stage.work
    spans = call.batch.spans
    return work.region_bytes(spans[0]) if call.batch.is_region else work.call_bytes(len(spans))


def _owner(array):
    return _owner(array.base) if hasattr(array.base, "base") else array


def held_chunks(pipeline, level, box):
    """The box and the voxels of each output chunk under `box` that the cache has."""
    stage, box = pipeline.stage_for(level, box)
    found = {i: pipeline.engine.backend.peek(stage, i) for i in points(stage.covering(box))}
    return [(stage.grid.box(i), chunk) for i, chunk in found.items() if chunk is not None]


def pause(engine, is_paused):
    engine.backend.pause(is_paused)


def clear(engine):
    engine.backend.clear()


class Watcher:
    """Claims a box at a tier such as "SCREEN", in place of the watchers `instead_of`."""

    def __init__(self, pipeline, level, box, tier, instead_of=()):
        stage, box = pipeline.stage_for(level, box)
        self.received = []
        self.error = None
        self.ended = threading.Event()
        self._backend = pipeline.engine.backend
        self._grid = stage.grid
        self._span = stage.covering(box)
        self.claim = claim_on_box(stage, box, Tier[tier], self)
        self.claim.shown = self._span if tier == "SCREEN" else None
        self._backend.claim([self.claim], replacing=[each.claim for each in instead_of])

    def receive(self, span, outcome):
        box = self._grid.span_box(span)
        for index, _, place in self._grid.pieces(box, box):
            own = outcome if isinstance(outcome, BaseException) else outcome[place]
            self.received.append((self._grid.box(index), own))
        if len(self.received) == self._span.size:
            self.ended.set()

    def abort(self, error):
        self.error = error
        self.ended.set()

    def release(self):
        self._backend.release([self.claim])


def _check_turns(state, jobs):
    turns = state.turns
    listed = [(tier, claim) for tier, claims in state.jobs.claims.items() for claim in claims]
    assert set(listed) == {(claim.tier, claim) for job in jobs for claim in job.claims}
    waiting = {turns[c.tier] for j in jobs if j.phase is not Phase.RUNNING for c in j.claims}
    pending = {turns[claim.tier] for claim in state.pending}
    assert waiting <= {min(waiting | pending, default=None)}, "jobs wait out of turn"
    if not state.slots.calls:
        assert waiting <= {Turn.PAUSED}, "jobs are stuck"
        assert pending <= {Turn.PAUSED}, "claims are stuck"


def _check_memory(state, jobs):
    cache = state.cache
    held = list(cache)
    for stage in cache.stages.values():
        _check_map(stage.regions)
        assert stage.regions
        assert stage.nbytes == sum(each.nbytes for each in stage.regions.regions())
    pins = Counter(each for job in jobs for each in job.pinned)
    assert pins == Counter({each: each.pins for each in held})
    queues = {None: cache.recent} | cache.aged
    queued = [(each, worth) for worth, queue in queues.items() for each in queue]
    queued += [(each, None) for each in cache.shown]
    assert Counter(queued) == Counter((each, each.worth) for each in held if not each.pins)
    assert all(cache.aged.values())
    assert cache.recent_bytes == sum(each.nbytes for each in cache.recent)
    assert all(cache.screens.values())
    spans = [(key, span) for key, spans in cache.screens.items() for span in spans.values()]
    counts = [Counter(cache.get(key, index) for index in points(span)) for key, span in spans]
    shown = {each for own in counts for each, n in own.items() if each and 4 * n >= each.span.size}
    assert cache.shown.keys() == {each for each in shown if not each.pins}
    assert cache.shown_bytes == sum(each.nbytes for each in cache.shown)
    assert cache.held_bytes == sum(each.piece.chunk.nbytes for each in held)
    assert cache.pinned_bytes == sum(each.piece.chunk.nbytes for each in held if each.pins)
    assert cache.reserved_bytes == sum(job.result_bytes + job.guided_bytes for job in jobs)
    assert cache.working_bytes == sum(call.working_bytes for call in state.slots.calls)
    assert cache.running_bytes == sum(j.result_bytes for j in jobs if j.phase is Phase.RUNNING)
    arrays = [getattr(each.piece.chunk, "host", each.piece.chunk) for each in held]
    assert not any(each.flags.writeable for each in arrays if each is not None)


def _check_map(chunks):
    """No chunk is in two regions. Of a large region, the corners stand for the rest."""
    regions = chunks.regions()
    assert len(chunks) == sum(each.span.size for each in regions)
    for each in regions:
        assert chunks.overlapping(each.span) == [each]
        assert chunks[each.span.start] is chunks[tuple(i - 1 for i in each.span.stop)] is each


def _check_calls(state, jobs):
    running = Counter(job for call in state.slots.calls for job in call.jobs)
    assert running == Counter(job for job in jobs if job.phase is Phase.RUNNING)
    assert state.slots.busy == Counter(call.stage.work.slot_key for call in state.slots.calls)
    assert state.slots.blocked_calls == sum(call.is_blocked for call in state.slots.calls)
    working = [
        call for call in state.slots.calls if call.stage.work.needs_core and not call.is_blocked
    ]
    assert state.slots.busy_workers == len(working)
    uses = [call.batch.gpu_use for call in state.slots.calls if not call.is_blocked]
    assert dict(state.slots.on_gpu) == Counter(use for use in uses if use is not GpuUse.NONE)
    for lane in state.jobs.lanes.values():
        _check_map(lane.jobs)
        assert lane.ready_chunks == sum(
            j.size for j in lane.jobs.regions() if j.phase is Phase.READY
        )
        assert lane.running_chunks == sum(
            j.size for j in lane.jobs.regions() if j.phase is Phase.RUNNING
        )
    for call in state.slots.calls:
        work = call.stage.work
        assert {job.lane.stage.key for job in call.jobs} == {call.stage.key}
        assert call.blocks == sum(job.size for job in call.jobs) <= call.batch.size
        # On a GPU, a fault may have lowered the limit since the call started.
        limit = work.batch if len(call.jobs) > 1 else max(work.max_region(is_view=False), 1)
        assert call.blocks <= limit or call.batch.gpu_use is not GpuUse.NONE
        assert len(call.jobs) in (1, call.blocks) or not call.stage.inputs
        assert state.slots.busy[work.slot_key] - state.slots.blocked_calls <= (
            work.slots or len(state.slots.calls)
        )


def _check_job(state, job):
    stage = job.lane.stage
    assert not state.cache.overlapping(stage.key, job.span)
    assert state.failed(stage).isdisjoint(points(job.span))
    assert all(contains(job.span, part) for parts in job.owed.values() for part in parts)
    assert job.claims or job.phase is Phase.RUNNING
    assert job.priority == min(job.claims.values(), default=None)
    assert (job.phase is Phase.WAITING) == bool(job.waits_for)
    assert (job.phase is Phase.RUNNING) == (job.span.start in state.running(stage))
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
    inputs = [(each.stage_key, each.span) for each in job.pinned]
    inputs += [(needed.lane.stage.key, needed.span) for needed in job.waits_for]
    spans = {source.key: span for source, span in stage.needs(job.span)}
    if job.reach is not None:
        spans[stage.guided.stage.key] = stage.guided.stage.covering(job.reach.box)
    assert job.reach is not None or stage.guided is None or job.phase is Phase.WAITING
    # Each is needed, and together they have each chunk that is, once.
    assert all(overlaps(span, spans[key]) for key, span in inputs)
    covered = [(key, i) for key, span in inputs for i in points(intersect(span, spans[key]))]
    assert sorted(covered) == sorted((key, i) for key, span in spans.items() for i in points(span))
