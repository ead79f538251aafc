"""Compute what the user is likely to look at next: the planes ahead, and a ring round the view."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from chunkplan._graph.stage import Stage
from chunkplan._grid import Box, ChunkSet, Index
from chunkplan._grid.box import grow, hull, intersect, points, whole
from chunkplan._pipeline.backend import (
    Backend,
    Claim,
    Outcome,
    Tier,
    claim_on_chunks,
)
from chunkplan._viewer.frame import shifted
from chunkplan._viewer.target import Target, question_for

# --- Which way the user is going, as far as successive views tell.

# A longer step is a jump, unless the one before was just as long.
_MAX_SMALL_STEP = 8
# One step may be napari putting its slider in the middle, or a program picking a plane.
_MIN_STEPS = 2
_STEPS_REMEMBERED = 33
_STEPS_IN_STRIDE = 4


@dataclass(frozen=True)
class Travel:
    axis: int | None = None
    """The last that was stepped along."""
    steps: tuple[int, ...] = ()
    """Along it, in voxels of the level, all the same way and the latest last."""
    pan: tuple[int, ...] | None = None
    """How the view's centre last moved, in half voxels, if it has since the last step."""

    @property
    def stride(self) -> int:
        """What all of the latest steps are multiples of; 0 until they show a direction."""
        if len(self.steps) < _MIN_STEPS:
            return 0
        return math.gcd(*self.steps[-_STEPS_IN_STRIDE:]) * (1 if self.steps[-1] > 0 else -1)

    def after(self, before: Target | None, now: Target | None, axes: tuple[int, ...]) -> Travel:
        """`axes` are displayed."""
        if before is None or now is None:
            return Travel()
        old = before.frame
        new = now.frame
        if old.window.pipeline is not new.window.pipeline or old.level != new.level:
            return Travel()
        moves = {a: step for a in range(len(new.box.start)) if (step := _step(old.box, new.box, a))}
        moves = {axis: step for axis, step in moves.items() if axis not in axes}
        if len(moves) == 1:
            return self._stepped(*moves.popitem())
        if moves:
            return Travel()
        pan = tuple(map(int.__sub__, _twice_centre(now.box), _twice_centre(before.box)))
        return replace(self, pan=pan) if any(pan) else self

    def _stepped(self, axis: int, step: int) -> Travel:
        last = self.steps[-1] if axis == self.axis else None
        if last is None or (max(abs(step), abs(last)) > _MAX_SMALL_STEP and abs(step) != abs(last)):
            return Travel(axis, (step,))
        if step * last > 0:
            return Travel(axis, (*self.steps, step)[-_STEPS_REMEMBERED:])
        # Someone who was scrolling and turns round is still scrolling.
        return Travel(axis, (step,) * (_MIN_STEPS if self.stride else 1))


def _step(old: Box, new: Box, axis: int) -> int:
    """At the volume's border only one end of a thick slice moves."""
    first = new.start[axis] - old.start[axis]
    last = new.stop[axis] - old.stop[axis]
    return max(first, last, key=abs) if first * last >= 0 else 0


def _twice_centre(box: Box) -> list[int]:
    return list(map(int.__add__, box.start, box.stop))


# --- Compute what the user is likely to look at next: the planes ahead, and a ring round the view.

# The lead grows with each step, to some seconds of scrolling or to the depth of a storage chunk.
# The next ones then have all the time to load that it takes to go through these.
_PLANES_PER_STEP = 4
_USUAL_PLANES = 32
_PLANES_WHILE_PANNING = 2
# The ring's width, as a share of the view's side.
_RING_SHARE = 1 / 4
# A scroll has no use for the ring of each plane that it passes, so that waits for a rest.
_REST_SECONDS = 0.4
# Of the memory budget, for all of an engine's screens together.
_BUDGET_SHARE = 1 / 4
# Nothing further is begun once this much work is ahead of it.
_MAX_SECONDS = 10
# Of any stage under one view. More would take long to go through.
_MAX_CHUNKS = 16_384


class _Guess(NamedTuple):
    """A box that may be on screen soon."""

    stage: Stage
    box: Box
    towards: Box
    """Its chunks go in order of distance from this."""


class Prefetcher:
    """`follow` and `stop` take the scheduler's lock, and are for the thread of `run_task`."""

    def __init__(
        self, on_change: Callable[[], None], run_task: Callable[[Callable[[], None]], None]
    ) -> None:
        self.on_change = on_change
        self._run_task = run_task
        self._rest: threading.Timer | None = None
        self._followed: tuple[Target, Travel, tuple[int, ...]] | None = None
        self._fetches: dict[tuple[str, Box], _Fetch] = {}

    @property
    def is_busy(self) -> bool:
        return self._rest is not None or any(fetch.missing for fetch in self._fetches.values())

    def follow(self, target: Target, travel: Travel, ring_axes: tuple[int, ...]) -> None:
        """Want what may come after `target`, and no longer what was guessed before."""
        if (target, travel, ring_axes) == self._followed:
            return
        self._followed = target, travel, ring_axes
        self._end_rest()
        planes = list(_planes(target, travel))
        ring = list(_ring(target, travel, ring_axes))
        if travel.pan is not None or not travel.stride:
            self._want(target, ring + planes)
            return
        self._want(target, planes)
        if ring:
            self._after_rest(target, planes + ring)

    def stop(self) -> None:
        self._end_rest()
        self._followed = None
        old = self._fetches
        self._fetches = {}
        _release(list(old.values()))

    def give_up(self) -> None:
        """Until the view moves. Any thread may call it."""
        _release(list(self._fetches.values()))

    def _want(self, target: Target, guesses: list[_Guess]) -> None:
        old = self._fetches
        self._fetches = self._affordable(target, guesses)
        kept = [fetch for key, fetch in old.items() if self._fetches.get(key) is fetch]
        if new := [fetch.claim for fetch in self._fetches.values() if fetch not in kept]:
            target.frame.backend.claim(new)
        _release([fetch for fetch in old.values() if fetch not in kept])

    def _after_rest(self, target: Target, guesses: list[_Guess]) -> None:
        def task() -> None:
            if self._rest is rest:
                try:
                    if not target.frame.backend.settings.is_closed:
                        self._want(target, guesses)
                finally:
                    self._rest = None
                    self.on_change()

        self._rest = rest = threading.Timer(_REST_SECONDS, self._run_task, [task])
        rest.name = "chunkplan-rest"
        rest.daemon = True
        rest.start()

    def _end_rest(self) -> None:
        if self._rest is not None:
            self._rest.cancel()
            self._rest = None

    def _affordable(self, target: Target, guesses: list[_Guess]) -> dict[tuple[str, Box], _Fetch]:
        backend = target.frame.backend
        footprint = _Footprint()
        seconds = 0.0
        screens = backend.screen_count()
        room = backend.settings.budget_bytes * _BUDGET_SHARE / max(screens, 1)
        if not guesses or footprint.add(target.frame.stage, target.span) == math.inf:
            return {}
        fetches: dict[tuple[str, Box], _Fetch] = {}
        for guess in guesses:
            span = guess.stage.covering(guess.box)
            key = guess.stage.key, span
            if (room := room - footprint.add(guess.stage, span)) < 0 or seconds > _MAX_SECONDS:
                break
            if key in fetches:
                continue
            fetch = self._fetches.get(key)
            # One under way keeps its claim, and so its place in line and its running calls.
            if fetch is None or not fetch.missing or fetch.backend is not backend:
                if not (chunks := _to_compute(target, guess)):
                    continue
                plan = target.plan_of(guess.stage, guess.box)
                if any(stage.failed for stage in plan.stages):
                    break
                if guess.stage.is_pooled_upstream and question_for(plan) is not None:
                    break
                fetch = _Fetch(self, backend, guess, chunks, plan.seconds or 0.0)
            fetches[key] = fetch
            seconds += fetch.seconds
        return fetches


class _Fetch:
    """The claim on one guess's chunks, which are only left in the cache."""

    def __init__(
        self, owner: Prefetcher, backend: Backend, guess: _Guess, chunks: set[Index], seconds: float
    ) -> None:
        self._owner = owner
        self.backend = backend
        self.seconds = seconds
        self.missing = chunks
        self.claim = claim_on_chunks(guess.stage, chunks, guess.towards, Tier.PREFETCH, self)

    def receive(self, span: Box, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            # Its neighbours would each try the same bad input again.
            self._owner.give_up()
        self.missing.difference_update(points(span))
        self._owner.on_change()

    def abort(self, error: BaseException) -> None:
        self.missing.clear()
        self._owner.on_change()


class _Footprint:
    """Chunks together with all that they are made from, each counted once."""

    def __init__(self) -> None:
        self._spans: set[tuple[str, Box]] = set()
        self._chunks: dict[str, set[Index]] = defaultdict(set)

    def add(self, output: Stage, span: Box) -> float:
        """The bytes that it grows by; infinite if the chunks are too many to count."""
        spans = {output.key: span}
        size = 0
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
            size += (len(chunks) - before) * (stage.full_chunk_bytes + stage.guided_bytes)
            for source, needed in stage.needs(own):
                spans[source.key] = hull(needed, spans.get(source.key, needed))
        return size


def _planes(target: Target, travel: Travel) -> Iterator[_Guess]:
    frame = target.frame
    axis = travel.axis
    stride = travel.stride
    if axis is None or not stride:
        return
    depth = _storage_depth(frame.stage, axis) // abs(stride)
    count = min(_PLANES_PER_STEP * (len(travel.steps) - 1), max(_USUAL_PLANES, depth))
    volume = whole(frame.stage.grid.shape)
    middle = (frame.box.start[axis] + frame.box.stop[axis] - 1) // 2
    for ahead in range(1, 1 + (count if travel.pan is None else _PLANES_WHILE_PANNING)):
        if not 0 <= middle + ahead * stride < volume.stop[axis]:
            return
        shift = [ahead * stride * (each == axis) for each in range(len(volume.stop))]
        sliced, box = (intersect(shifted(each, shift), volume) for each in (frame.box, target.box))
        # The tiling follows the shape of the box that napari will ask for.
        stage, _ = frame.window.pipeline.stage_for(frame.level, sliced)
        yield _Guess(stage, box, box)


def _storage_depth(output: Stage, axis: int) -> int:
    letter = output.axes[axis]
    sources = (each for each in output.upstream if not each.inputs and letter in each.axes)
    return max((each.grid.chunks[each.axes.index(letter)] for each in sources), default=1)


def _ring(target: Target, travel: Travel, axes: tuple[int, ...]) -> Iterator[_Guess]:
    stage = target.frame.stage
    box = target.box
    widths = [math.ceil(side * _RING_SHARE) * (a in axes) for a, side in enumerate(box.shape)]
    volume = whole(stage.grid.shape)
    pan = travel.pan or (0,) * len(widths)
    longest = max(*map(abs, pan), 1)
    ahead = shifted(box, [width * move // longest for width, move in zip(widths, pan, strict=True)])
    # The side that the view is moving to comes first, and may fit where the whole ring does not.
    for each in (hull(box, ahead), grow(box, tuple(widths))):
        if (each := intersect(each, volume)) != box:
            yield _Guess(stage, each, ahead)


def _to_compute(target: Target, guess: _Guess) -> set[Index]:
    stage = guess.stage
    chunks = set(points(stage.covering(guess.box)))
    if stage.key == target.frame.stage.key:
        chunks.difference_update(points(target.span))
    held = target.frame.backend.held(stage, [stage.covering(guess.box)])
    return set(ChunkSet.of_indices(chunks).without(ChunkSet.of_spans(held)))


def _release(fetches: list[_Fetch]) -> None:
    claims: dict[Backend, list[Claim]] = defaultdict(list)
    for fetch in fetches:
        claims[fetch.backend].append(fetch.claim)
    for backend, own in claims.items():
        backend.release(own)
    for fetch in fetches:
        fetch.missing.clear()
