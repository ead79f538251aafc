"""A part of the volume that the user asks about, and may have computed in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from chunkplan._errors import describe
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._schedule.backlog import Backlog
from chunkplan._schedule.driver import Driver
from chunkplan._schedule.job import Claim, Outcome, Tier


@dataclass(frozen=True)
class Region:
    box: Box
    """In voxels of the finest level."""
    level: int = 0

    def at_level(self, pipeline: Pipeline) -> Box:
        return scaled(self.box, pipeline.info().shape, pipeline.info(self.level).shape)

    def stage(self, pipeline: Pipeline, depths: Mapping[int, int]) -> Stage:
        """Tiled for a view with these `depths` on its hidden axes, so that it can use them."""
        shape = pipeline.info(self.level).shape
        is_plane = len(shape) - len(depths) <= 2
        like = [min(depths.get(axis, side), side) for axis, side in enumerate(shape)]
        box = Box([0] * len(shape), like) if is_plane else self.at_level(pipeline)
        return pipeline._stage_for(self.level, box)[0]


def scaled(box: Box, shape: Shape, to_shape: Shape) -> Box:
    """All that `box` touches of a level of `to_shape`."""
    sides = list(zip(box.start, box.stop, shape, to_shape, strict=True))
    return Box(
        [start * new // old for start, _, old, new in sides],
        [-(-stop * new // old) for _, stop, old, new in sides],
    )


def drawn_box(
    info: ArrayInfo, view: Box, axes: Sequence[int], bounds: Mapping[int, tuple[float, float]]
) -> Box:
    """The `view`, or `bounds` on its displayed `axes`, made as deep as it is wide."""
    start, stop = list(view.start), list(view.stop)
    for axis, (low, high) in bounds.items():
        start[axis], stop[axis] = max(round(low), 0), min(round(high) + 1, info.shape[axis])
    width = min((stop[axis] - start[axis]) * info.voxel_size[axis] for axis in axes)
    for axis, (letter, side) in enumerate(zip(info.axes, info.shape, strict=True)):
        if letter in "zyx" and axis not in axes:
            depth = min(max(round(width / info.voxel_size[axis]), 1), side)
            start[axis] = min(max((start[axis] + stop[axis] - depth) // 2, 0), side - depth)
            stop[axis] = start[axis] + depth
    return Box(start, list(map(max, start, stop)))


class Run:
    """Computes a box into the cache, behind all that is on screen."""

    def __init__(
        self, driver: Driver, stage: Stage, box: Box, on_progress: Callable[[], None]
    ) -> None:
        self.total, self.finished, self.failed = stage.covering(box).size, 0, 0
        self.error: str | None = None
        """Of the first chunk that failed."""
        self.stopped: str | None = None
        """Why it ended early."""
        self._driver, self._stage, self._box = driver, stage, box
        self._on_progress, self._lock = on_progress, threading.Lock()
        self._claims: list[Claim] = []

    @property
    def is_under_way(self) -> bool:
        return self.stopped is None and self.finished < self.total

    def stop(self, why: str) -> None:
        """Follow it with `catch_up`."""
        if self.is_under_way:
            self.stopped = why

    def catch_up(self) -> None:
        """Claim or release, as it now should. It takes the scheduler's lock."""
        if self.is_under_way and not self._claims:
            backlog = Backlog.of_box(self._stage, self._box)
            self._claims = [Claim(self._stage, backlog, Tier.BACKGROUND, self)]
            try:
                self._driver.replace([], self._claims)
            except Exception as error:
                self.abort(error)
        elif not self.is_under_way:
            claims, self._claims = self._claims, []
            self._driver.replace(claims, [])
        self._on_progress()

    def receive(self, span: Box, outcome: Outcome) -> None:
        with self._lock:
            if isinstance(outcome, BaseException):
                self.failed += span.size
                self.error = self.error or describe(outcome)
            self.finished += span.size
        self._on_progress()

    def abort(self, error: BaseException) -> None:
        self._claims = []
        self.stop(describe(error))
        self._on_progress()
