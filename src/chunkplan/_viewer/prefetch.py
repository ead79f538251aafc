"""Compute what the user is likely to look at next: the planes ahead, and a ring round the view."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import grow, hull, intersect, points, whole
from chunkplan._pipeline.backend import Backend, Claim, Outcome, Tier, claim_on_chunks
from chunkplan._viewer.frame import Viewport, question_for, shifted

# A longer step is a jump, unless the one before was just as long.
_MAX_SMALL_STEP = 8
# One step may be napari putting its slider in the middle, or a program picking a plane.
_MIN_STEPS = 2
_STEPS_REMEMBERED = 33
_STEPS_IN_STRIDE = 4
# The lead grows with each step, to some seconds of scrolling or to the depth of a storage chunk.
# The next ones then have all the time to load that it takes to go through these.
_PLANES_PER_STEP = 4
_USUAL_PLANES = 32
_PLANES_WHILE_PANNING = 2
# The ring's width, as a share of the view's side.
_RING_SHARE = 1 / 4
# A scroll has no use for the ring of each plane that it passes, so that waits for a rest.
_REST_SECONDS = 0.4
# All of an engine's screens together prefetch at most this share of its memory budget.
_BUDGET_SHARE = 1 / 4
# Nothing further is begun once this much work is ahead of it.
_MAX_SECONDS = 10
# More chunks of one stage than this would take long to count.
_MAX_CHUNKS = 16_384


class Prefetcher:
    """Claims the boxes that may follow a viewport, as far as its share of the budget goes.

    `follow` and `stop` take the scheduler's lock. Call them on the thread that `run_later` uses.
    """

    def __init__(
        self,
        on_change: Callable[[], None],
        run_later: Callable[[float, Callable[[], None]], Future[None]],
    ) -> None:
        self.on_change = on_change
        self._run_later = run_later
        self._rest_timer: Future[None] | None = None
        self._followed: tuple[Viewport, Motion, tuple[int, ...]] | None = None
        self._fetches: dict[tuple[str, Box], _Fetch] = {}

    @property
    def is_busy(self) -> bool:
        return self._rest_timer is not None or any(each.missing for each in self._fetches.values())

    def follow(self, viewport: Viewport, motion: Motion, ring_axes: tuple[int, ...]) -> None:
        """Claim what may come after `viewport`, in place of what was claimed before."""
        if (viewport, motion, ring_axes) == self._followed:
            return
        self._followed = (viewport, motion, ring_axes)
        self._cancel_rest_timer()
        planes = list(_planes_ahead(viewport, motion))
        ring = list(_ring(viewport, motion, ring_axes))
        is_scroll = motion.pan is None and motion.stride != 0
        self._claim(viewport, planes if is_scroll else ring + planes)

        def add_ring() -> None:
            try:
                if not viewport.frame.backend.settings.is_closed:
                    self._claim(viewport, planes + ring)
            finally:
                self._rest_timer = None
                self.on_change()

        if is_scroll and ring:
            self._rest_timer = self._run_later(_REST_SECONDS, add_ring)

    def stop(self) -> None:
        self._cancel_rest_timer()
        self._followed = None
        old = self._fetches
        self._fetches = {}
        _release(old.values())

    def give_up(self) -> None:
        """Release the claims until the view moves. Any thread may call it."""
        _release(self._fetches.values())

    def _cancel_rest_timer(self) -> None:
        if self._rest_timer is not None:
            self._rest_timer.cancel()
            self._rest_timer = None

    def _claim(self, viewport: Viewport, candidates: list[_Candidate]) -> None:
        old = self._fetches
        new = self._affordable(viewport, candidates)
        self._fetches = new
        if claims := [fetch.claim for key, fetch in new.items() if old.get(key) is not fetch]:
            viewport.frame.backend.claim(claims)
        _release([fetch for key, fetch in old.items() if new.get(key) is not fetch])

    def _affordable(
        self, viewport: Viewport, candidates: list[_Candidate]
    ) -> dict[tuple[str, Box], _Fetch]:
        """Return a fetch for each candidate in turn, until one would cost too much or fail."""
        frame = viewport.frame
        backend = frame.backend
        footprint = _Footprint()
        if not candidates or footprint.add(frame.stage, viewport.span) == math.inf:
            return {}
        room_bytes = backend.settings.budget_bytes * _BUDGET_SHARE / max(backend.screen_count(), 1)
        seconds = 0.0
        fetches: dict[tuple[str, Box], _Fetch] = {}
        for stage, box, towards in candidates:
            span = stage.covering(box)
            room_bytes -= footprint.add(stage, span)
            if room_bytes < 0 or seconds > _MAX_SECONDS:
                break
            if (key := (stage.key, span)) in fetches:
                continue
            fetch = self._fetches.get(key)
            # One under way keeps its claim, and so its place in line and its running calls.
            if fetch is None or not fetch.missing or fetch.backend is not backend:
                if not (chunks := _chunks_to_compute(viewport, stage, span)):
                    continue
                plan = backend.plan(stage, box, frame.pipeline.node.names)
                has_failed = any(each.failed for each in plan.stages)
                if has_failed or (stage.is_pooled_upstream and question_for(plan)):
                    break
                fetch = _Fetch(self, backend, chunks, plan.seconds or 0.0)
                fetch.claim = claim_on_chunks(stage, chunks, towards, Tier.PREFETCH, fetch)
            fetches[key] = fetch
            seconds += fetch.seconds
        return fetches


@dataclass(frozen=True)
class Motion:
    """Which way the user is going, as far as successive viewports tell."""

    axis: int | None = None
    """The axis of the last step through planes."""
    steps: tuple[int, ...] = ()
    """The steps along it in voxels of the level, all the same way and the latest last."""
    pan: tuple[int, ...] | None = None
    """How the view's centre last moved, in half voxels, if it has since the last step."""

    @property
    def stride(self) -> int:
        """The step that all the latest are multiples of; 0 until they show a direction."""
        if len(self.steps) < _MIN_STEPS:
            return 0
        return math.gcd(*self.steps[-_STEPS_IN_STRIDE:]) * (1 if self.steps[-1] > 0 else -1)

    def after(self, old: Viewport | None, new: Viewport | None, axes: tuple[int, ...]) -> Motion:
        """Return the motion once `new` has followed `old`. `axes` are displayed."""
        if old is None or new is None:
            return Motion()
        if old.frame.pipeline is not new.frame.pipeline or old.frame.level != new.frame.level:
            return Motion()
        hidden = (axis for axis in range(len(new.box.start)) if axis not in axes)
        moves = {a: step for a in hidden if (step := _step(old.frame.box, new.frame.box, a))}
        if moves:
            return self._stepped(*moves.popitem()) if len(moves) == 1 else Motion()
        ends = zip(old.box.start, old.box.stop, new.box.start, new.box.stop, strict=True)
        pan = tuple(
            start + stop - old_start - old_stop for old_start, old_stop, start, stop in ends
        )
        return replace(self, pan=pan) if any(pan) else self

    def _stepped(self, axis: int, step: int) -> Motion:
        last = self.steps[-1] if axis == self.axis else None
        if last is None or (max(abs(step), abs(last)) > _MAX_SMALL_STEP and abs(step) != abs(last)):
            return Motion(axis, (step,))
        if step * last > 0:
            return Motion(axis, (*self.steps, step)[-_STEPS_REMEMBERED:])
        # Someone who was scrolling and turns round is still scrolling.
        return Motion(axis, (step,) * (_MIN_STEPS if self.stride else 1))


def _step(old: Box, new: Box, axis: int) -> int:
    # At the volume's border only one end of a thick slice moves.
    first = new.start[axis] - old.start[axis]
    last = new.stop[axis] - old.stop[axis]
    return max(first, last, key=abs) if first * last >= 0 else 0


class _Candidate(NamedTuple):
    """A box that may be on screen soon. Its chunks nearest to `towards` go first."""

    stage: Stage
    box: Box
    towards: Box


def _planes_ahead(viewport: Viewport, motion: Motion) -> Iterator[_Candidate]:
    frame = viewport.frame
    axis = motion.axis
    stride = motion.stride
    if axis is None or not stride:
        return
    depth = _storage_depth(frame.stage, axis) // abs(stride)
    count = min(_PLANES_PER_STEP * (len(motion.steps) - 1), max(_USUAL_PLANES, depth))
    volume = whole(frame.level_shape)
    middle = (frame.box.start[axis] + frame.box.stop[axis] - 1) // 2
    for ahead in range(1, 1 + (count if motion.pan is None else _PLANES_WHILE_PANNING)):
        if not 0 <= middle + ahead * stride < volume.stop[axis]:
            return
        shift = [ahead * stride * (each == axis) for each in range(len(volume.stop))]
        # The tiling follows the shape of the box that napari will ask for.
        sliced = intersect(shifted(frame.box, shift), volume)
        stage, _ = frame.pipeline.stage_for(frame.level, sliced, provisional=True)
        box = intersect(shifted(viewport.box, shift), volume)
        yield _Candidate(stage, box, box)


def _storage_depth(output: Stage, axis: int) -> int:
    letter = output.axes[axis]
    sources = (each for each in output.upstream if not each.inputs and letter in each.axes)
    return max((each.grid.chunks[each.axes.index(letter)] for each in sources), default=1)


def _ring(viewport: Viewport, motion: Motion, axes: tuple[int, ...]) -> Iterator[_Candidate]:
    box = viewport.box
    widths = [math.ceil(side * _RING_SHARE) * (a in axes) for a, side in enumerate(box.shape)]
    pan = motion.pan or (0,) * len(widths)
    longest = max(*map(abs, pan), 1)
    ahead = shifted(box, [width * move // longest for width, move in zip(widths, pan, strict=True)])
    # The side that the view is moving to comes first, and may fit where the whole ring does not.
    for each in (hull(box, ahead), grow(box, tuple(widths))):
        if (inside := intersect(each, whole(viewport.frame.level_shape))) != box:
            yield _Candidate(viewport.frame.stage, inside, ahead)


def _chunks_to_compute(viewport: Viewport, stage: Stage, span: Box) -> set[Index]:
    """Return the chunks of a span that are neither held nor on screen."""
    chunks = set(points(span))
    if stage.key == viewport.frame.stage.key:
        chunks.difference_update(points(viewport.span))
    held = viewport.frame.backend.held(stage, [span])
    return set(ChunkSet.of_indices(chunks).without(ChunkSet.of_spans(held)))


@dataclass(eq=False)
class _Fetch:
    """The claim on one candidate's chunks, which are only left in the cache."""

    owner: Prefetcher
    backend: Backend
    missing: set[Index]
    seconds: float
    claim: Claim = field(init=False)

    def receive(self, span: Box, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            # Its neighbours would each try the same bad input again.
            self.owner.give_up()
        self.missing.difference_update(points(span))
        self.owner.on_change()

    def abort(self, error: BaseException) -> None:
        self.missing.clear()
        self.owner.on_change()


def _release(fetches: Collection[_Fetch]) -> None:
    for backend in {fetch.backend for fetch in fetches}:
        backend.release([fetch.claim for fetch in fetches if fetch.backend is backend])
    for fetch in fetches:
        fetch.missing.clear()


class _Footprint:
    """The memory of some chunks and of all that they are made from, each counted once."""

    def __init__(self) -> None:
        self._spans: set[tuple[str, Box]] = set()
        self._chunks: dict[str, set[Index]] = defaultdict(set)

    def add(self, output: Stage, span: Box) -> float:
        """Return the bytes that a span adds, or infinity if its chunks are too many to count."""
        spans = {output.key: span}
        added_bytes = 0
        for stage in reversed(output.upstream):
            own = spans.get(stage.key)
            if own is None or (stage.key, own) in self._spans:
                continue
            if own.size > _MAX_CHUNKS:
                return math.inf
            self._spans.add((stage.key, own))
            chunks = self._chunks[stage.key]
            before = len(chunks)
            chunks.update(points(own))
            added_bytes += (len(chunks) - before) * (stage.full_chunk_bytes + stage.guided_bytes)
            for source, needed in stage.needs(own):
                spans[source.key] = hull(needed, spans.get(source.key, needed))
        return added_bytes
