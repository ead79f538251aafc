"""What is on screen of a frame: its plan, and the claims that paint it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from chunkplan._graph.plan import Plan, plan_read
from chunkplan._graph.stage import Stage
from chunkplan._grid import Box
from chunkplan._grid.box import points
from chunkplan._schedule.backlog import Backlog
from chunkplan._schedule.job import Claim, Outcome, Tier
from chunkplan._viewer.frame import Frame, rescaled

if TYPE_CHECKING:
    from chunkplan._viewer.screen import Screen

# A preview is cheap if it is at most this share of the chunks that it stands in for.
_PREVIEW_SHARE = 1 / 4


@dataclass(frozen=True)
class Target:
    """A frame, and the part of it that is on screen."""

    frame: Frame
    box: Box

    @property
    def span(self) -> Box:
        return self.frame.stage.covering(self.box)

    @property
    def lineage(self) -> str:
        return self.frame.window.pipeline._node.lineage

    @property
    def is_waiting_for_finer_level(self) -> bool:
        frame = self.frame
        return frame.stage.is_pooled_upstream and not frame.pending.isdisjoint(points(self.span))

    def plan(self) -> Plan:
        return self.plan_of(self.frame.stage, self.box)

    def plan_of(self, stage: Stage, box: Box) -> Plan:
        """For another box of the same pipeline."""
        names = self.frame.window.pipeline._node.names
        with self.frame.driver.inspect() as state:
            return plan_read(stage, box, state, names)

    def claims(self, screen: Screen) -> list[Claim]:
        frame = self.frame
        with frame.lock:
            chunks = [i for i in points(self.span) if i in frame.pending]
            bare = [index for index in chunks if index in frame.bare]
        painter = _Painter(screen, frame, frame.stage)
        backlog = Backlog.of_chunks(frame.stage, chunks, self.box)
        claims = [Claim(frame.stage, backlog, Tier.SCREEN, painter, shown=self.span)]
        pipeline, shape = frame.window.pipeline, frame.stage.grid.shape
        stored = range(frame.level + 1, min(pipeline._root.num_levels, pipeline.num_levels))
        # A subsampled or a pooled level costs as much as the one that it is made from.
        for level in (stored[1:] or stored) if bare else ():
            if pipeline._node.true_level(level) < level:
                break
            coarse = pipeline.info(level).shape
            stage, _ = pipeline._stage_for(level, rescaled(frame.box, shape, coarse))
            box = rescaled(frame.bounds(bare), shape, coarse)
            is_small = stage.covering(box).size <= _PREVIEW_SHARE * len(bare)
            if is_small and not stage.is_pooled_upstream:
                painter = _Painter(screen, frame, stage)
                return [Claim(stage, Backlog.of_box(stage, box), Tier.PREVIEW, painter), *claims]
        return claims


@dataclass(frozen=True)
class _Painter:
    """Receives a frame's own chunks, or those of its preview."""

    screen: Screen
    frame: Frame
    stage: Stage

    def receive(self, span: Box, outcome: Outcome) -> None:
        grid, box = self.stage.grid, self.stage.grid.span_box(span)
        if self.stage is self.frame.stage:
            for index, _, place in grid.pieces(box, box):
                own = outcome if isinstance(outcome, BaseException) else outcome[place]
                self.frame.paint(index, own, self.screen.stripes)
        elif not isinstance(outcome, BaseException):
            self.frame.underlay(outcome, box, grid.shape)
        self.screen.on_change()

    def abort(self, error: BaseException) -> None:
        self.screen.fail(error)
