"""Many threads use one engine at random, under a tiny budget, while sources and ops fail.

Each thread draws from a seed of its own, but how they interleave is not fixed. The storm comes in
rounds, since a claim that is stuck could be freed by any later event.
"""

import os
import random
import threading
from collections import Counter
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._schedule import costs
from tests.support import invariants, storm
from tests.support.probes import wait_until
from tests.support.storm import Recipe, expected

IS_LONG = os.environ.get("CHUNKPLAN_LONG_TESTS") == "1"
THREADS = 8
ACTIONS_PER_ROUND = 50
# Requests made, claims given up before they ended, edits, and faults that struck.
EVENTS = 100_000 if IS_LONG else 1000
# One stage's result is 16,800 bytes, and dozens of stages are in use at once.
BUDGET_BYTES = 60_000
# No plan knows of a read that an op makes for itself, and one chunk of it may have to go on top:
# three stored chunks, the block with its two results, and the chunk.
NESTED_BYTES = 4 * (3 * 16 * 20 + 3 * 18 * 18 + 16 * 16)
DEADLOCK_SECONDS = 120
SHARED = [Recipe(((kind, 2),), 16) for kind in ("plain", "scale")]
WEIGHTS = {
    "request": 20,
    "cancel": 14,
    "wait": 10,
    "watch": 12,
    "release": 3,
    "edit": 10,
    "fault": 10,
    "plan": 10,
    "reduce": 2,
    "republish": 2,
    "read_named": 2,
    "check": 3,
    "pause": 1,
    "clear": 1,
}


def most_bytes(world):
    return BUDGET_BYTES + NESTED_BYTES * ("nested" in world.kinds)


def touches_rot(recipe, box):
    cell = [at // storm.CELL * storm.CELL for at in storm.ROTTEN_VOXEL]
    along = zip(box.start, box.stop, cell, strict=True)
    return recipe.is_rotten and all(a < c + storm.CELL and c < b for a, b, c in along)


class User:
    """One thread's part. Each name in `WEIGHTS` is a method."""

    def __init__(self, world, named, seed):
        self.world = world
        self.engine = world.engine
        self.named = named
        self.random = random.Random(seed)
        self.seen = Counter()
        self.requests = []
        self.watchers = []
        self.recipe = world.latest
        self.pipeline = world.pipeline(self.recipe)

    def play_round(self):
        for action in self.random.choices([*WEIGHTS], [*WEIGHTS.values()], k=ACTIONS_PER_ROUND):
            getattr(self, action)()
            self.seen[action] += 1
        while self.requests:
            self.wait()
        for watcher, *_ in self.watchers:
            assert watcher.ended.wait(DEADLOCK_SECONDS), "deadlock"
        while self.watchers:
            self.release()

    def request(self):
        level, box = self._view()
        self.requests.append((self.pipeline.request(level, box), self.recipe, level, box))

    def cancel(self):
        if self.requests:
            request, *asked = self._pop(self.requests)
            if request.cancel():
                assert isinstance(attempt(request.result, 0), cp.Cancelled)
                self.seen["cancelled"] += 1
            else:
                self._judge_request(request, *asked)

    def wait(self):
        if self.requests:
            self._judge_request(*self._pop(self.requests))

    def watch(self):
        tier = self.random.choice(["PREVIEW", "SCREEN", "SCREEN", "PREFETCH", "BACKGROUND"])
        old = [self._pop(self.watchers) for _ in range(len(self.watchers) > 1)]
        level, box = self._view()
        watcher = invariants.Watcher(self.pipeline, level, box, tier, [each[0] for each in old])
        self.watchers.append((watcher, tier, self.recipe, level))
        for each in old:
            self._judge_watcher(*each)

    def release(self):
        if self.watchers:
            watcher, *asked = self._pop(self.watchers)
            self.seen["withdrawn"] += not watcher.ended.is_set()
            watcher.release()
            self._judge_watcher(watcher, *asked)

    def edit(self):
        steps = self.world.latest.steps
        pick = self.random.choice
        while True:
            at = self.random.randint(0, len(steps))
            step = (pick(self.world.kinds), pick([1, 2]))
            new = (*steps[:at], *[step] * pick([0, 1]), *steps[at + pick([0, 1, 1]) :])
            built_in = "".join("b" if kind in storm.BUILT_IN else "-" for kind, _ in new)
            if len(new) <= 3 and "bb" not in built_in:
                break
        chunks = pick([16, 16, 16, (12, 25), None])
        self.recipe = self.world.latest = Recipe(new, chunks, self.random.random() < 0.15)
        self.pipeline = self.world.pipeline(self.recipe)

    def fault(self):
        faults = self.random.choices(storm.FAULTS, k=self.random.randint(1, 3))
        self.world.weather.arm(self.random.choice(storm.PLACES), faults)

    def plan(self):
        level, box = self._view()
        for stage in self.pipeline.plan(level, box).stages:
            assert sorted(stage.asked) == sorted([*stage.held, *stage.compute])
            assert stage.running <= stage.compute
            assert stage.failed <= stage.compute
        for place, chunk in invariants.held_chunks(self.pipeline, level, box):
            self._judge(chunk, self.recipe, level, place)
            self.seen["held"] += 1

    def reduce(self):
        level, box = self._view()
        outcome = attempt(self.pipeline.reduce, level, box, "sum")
        if isinstance(outcome, BaseException):
            self._judge(outcome, self.recipe, level, box)
        else:
            assert not touches_rot(self.recipe, box)
            assert outcome == expected(self.recipe.steps, level)[box.slices].sum(dtype=np.float64)
            self.seen["sum"] += 1

    def republish(self):
        self.world.pipeline(self.random.choice(SHARED), name="shared")

    def read_named(self):
        """A read gets one meaning of the name throughout."""
        level, box = self._view()
        outcome = attempt(self.named.request(level, box).result, DEADLOCK_SECONDS)
        meanings = (r for r in SHARED if np.array_equal(outcome, self._part(r, level, box)))
        self._judge(outcome, next(meanings, SHARED[0]), level, box)

    def check(self):
        invariants.check_engine(self.engine)
        assert invariants.bytes_in_use(self.engine) <= most_bytes(self.world)

    def pause(self):
        invariants.pause(self.engine, True)
        try:
            self.watch()
        finally:
            invariants.pause(self.engine, False)

    def clear(self):
        invariants.clear(self.engine)

    def _view(self):
        level = self.random.randrange(self.recipe.num_levels)
        shape = storm.LEVELS[level].shape
        # Most are small and in one corner, where threads meet.
        most, shape = (70, shape) if self.random.random() < 0.03 else (10, (30, 30))
        sides = [self.random.randint(1, min(most, length)) for length in shape]
        start = [self.random.randint(0, n - side) for n, side in zip(shape, sides, strict=True)]
        return level, cp.Box(tuple(start), tuple(map(int.__add__, start, sides)))

    def _pop(self, items):
        return items.pop(self.random.randrange(len(items)))

    def _part(self, recipe, level, box):
        return expected(recipe.steps, level)[box.slices]

    def _judge_request(self, request, *asked):
        self._judge(attempt(request.result, DEADLOCK_SECONDS), *asked)

    def _judge_watcher(self, watcher, tier, recipe, level):
        received = list(watcher.received)
        assert len({box for box, _ in received}) == len(received), "a chunk came twice"
        for box, outcome in received:
            self._judge(outcome, recipe, level, box)
            self.seen[tier] += 1
        if watcher.error is not None:
            assert tier in ("PREFETCH", "BACKGROUND")
            assert "too small" in str(watcher.error)

    def _judge(self, outcome, recipe, level, box):
        """It is exact, or else an error that was put there."""
        if not isinstance(outcome, BaseException):
            assert not touches_rot(recipe, box), f"a failed chunk was given for {recipe}"
            assert np.array_equal(outcome, self._part(recipe, level, box)), (recipe, level, box)
            self.seen["exact"] += 1
        elif "rotten" in str(outcome):
            assert touches_rot(recipe, box), f"a good block failed with a bad one in {recipe}"
            self.seen["rotten"] += 1
        elif storm.is_injected(outcome):
            self.seen["failed"] += 1
        else:
            raise outcome


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except cp.ChunkplanError as error:
        return error


def tally(users, weather):
    seen = sum((user.seen for user in users), Counter())
    events = Counter(
        requests=sum(seen[each] for each in ("request", "watch", "pause", "reduce", "read_named")),
        cancels=seen["cancelled"] + seen["withdrawn"],
        edits=seen["edit"] + seen["republish"],
        faults=sum(n for (_, fault), n in weather.struck.items() if fault in storm.FAULTS),
    )
    return seen, events


@pytest.mark.timeout(7200 if IS_LONG else 600)
def test_a_storm_leaves_no_wrong_voxel_and_nothing_behind(make_engine, monkeypatch):
    # Its budget and requests are too small for regions, and under load no call would seem quick.
    monkeypatch.setattr(costs, "_REGION_SHARE", 12)
    monkeypatch.setattr(costs, "_GROUP_CHUNKS", 6)
    monkeypatch.setattr(costs, "_QUICK_SECONDS", 1)
    monkeypatch.setattr(costs, "_BLOCKWISE_SECONDS", 4)
    others = set(threading.enumerate())
    engine = make_engine(memory=BUDGET_BYTES, workers=3)
    world = storm.World(engine)
    world.pipeline(SHARED[0], name="shared")
    named = cp.Pipeline("dataset://shared", engine=engine)
    users = [User(world, named, seed) for seed in range(THREADS)]
    # Its threads are daemons, so one that is stuck fails the test and does not hang the process.
    with ThreadPool(THREADS) as pool, engine:
        while (done := tally(users, world.weather)[1].total()) < EVENTS:
            if done > EVENTS / 2:
                world.kinds = (*storm.KINDS, "nested", "nested")
            rounds = pool.imap_unordered(User.play_round, users)
            for _ in users:
                rounds.next(2 * DEADLOCK_SECONDS)
            wait_until(lambda: not engine.stats().jobs)
            invariants.check_at_rest(engine)
            assert engine.stats().peak_bytes <= most_bytes(world)
            # With the faults gone, so are the failures.
            world.weather.calm()
            recipe = users[0].random.choice(users).recipe._replace(is_rotten=False)
            assert np.array_equal(world.pipeline(recipe).read(), expected(recipe.steps, 0))
        stats = engine.stats()
    wait_until(
        lambda: "chunkplan-worker" not in {t.name for t in {*threading.enumerate()} - others}
    )

    seen, events = tally(users, world.weather)
    struck = world.weather.struck
    print(f"{events.total():,} events: {events}\n{seen}\n{stats}")
    # The storm did reach what it is meant to.
    outcomes = {"exact", "failed", "cancelled", "held", "sum", "PREVIEW", "SCREEN", "BACKGROUND"}
    assert outcomes <= seen.keys()
    assert {fault for _, fault in struck} >= {*storm.FAULTS}
    assert "nested" in world.kinds
    assert min(events.values()) > EVENTS / 50
    assert stats.evictions > EVENTS / 10
    assert stats.peak_bytes > BUDGET_BYTES / 2
