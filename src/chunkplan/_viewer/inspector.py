"""What a view says about its work: surveys, and the overlay and arrows that are drawn from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.errands import Errands
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.overlay.drawing import Drawing
from chunkplan._viewer.overlay.layer import Overlay
from chunkplan._viewer.overlay.painter import Canvas, Painter
from chunkplan._viewer.overlay.vectors import VectorOverlay
from chunkplan._viewer.panes import Panes
from chunkplan._viewer.pulse import Pulse
from chunkplan._viewer.region import Run
from chunkplan._viewer.survey import Survey, Wish, take_survey


class Inspector:
    def __init__(self, viewer: Viewer, panes: Panes, pulse: Pulse, pipeline: Pipeline) -> None:
        self.wish = Wish()
        self.survey: Survey | None = None
        self.run: Run | None = None
        """The latest, for the wish's region."""
        self.overlay: Overlay | None = None
        self.vectors: VectorOverlay | None = None
        self._viewer, self._panes, self._pulse, self._pipeline = viewer, panes, pulse, pipeline
        self._painter, self._has_failed = Painter(), False
        self._drawn: Drawing | None = None
        # Not the screen's, whose claims must not wait for a survey.
        self._errands = Errands("chunkplan-survey")
        pulse.surveyed.connect(self._on_survey)

    @property
    def companions(self) -> list[Overlay | VectorOverlay]:
        return [each for each in (self.overlay, self.vectors) if each is not None]

    @property
    def depths(self) -> dict[int, int]:
        """Of the view, on each axis that is not displayed."""
        live, count = self._panes.shown[0], len(self._pipeline.info().shape)
        shape = (1,) * count if (target := live.screen.target) is None else target.frame.box.shape
        return {axis: side for axis, side in enumerate(shape) if axis not in live.axes}

    def look(self, **changes: Any) -> None:
        """Change fields of the wish."""
        old, self.wish = self.wish, replace(self.wish, **changes)
        if self.wish.region != old.region:
            self.stop_run("")
            self.run = None
        self._pulse.survey_now()

    def follow(self, pipeline: Pipeline) -> None:
        old, self._pipeline = self._pipeline, pipeline
        name, region = self.wish.stage_name, self.wish.region
        if region and (
            old.info().shape != pipeline.info().shape or region.level >= pipeline.num_levels
        ):
            region = None
        if pipeline._node.lineage != old._node.lineage:
            self.stop_run("the pipeline was edited")
            if self.run is not None and self.run.stopped is None:
                self.run = None
        is_there = name in pipeline._node.names.values()
        self.survey = self.survey and replace(self.survey, drawing=self._drawn, painted=None)
        self.look(stage_name=name if is_there else None, region=region, selected=None)

    def start_run(self) -> None:
        if (region := self.wish.region) is not None:
            self.stop_run("")
            pipeline = self._pipeline
            stage, box = region.stage(pipeline, self.depths), region.at_level(pipeline)
            self.run = Run(pipeline.engine._driver, stage, box, self._pulse.nudge)
            self._errands.run(self.run.catch_up)

    def stop_run(self, why: str) -> None:
        if self.run is not None:
            self.run.stop(why)
            self._errands.run(self.run.catch_up)

    def set_overlay(self, is_shown: bool) -> None:
        old, anchor = self.overlay, self._panes.anchor
        if is_shown != (old is not None):
            self.overlay = self._drawn = None
            self.survey = self.survey and replace(self.survey, drawing=None, painted=None)
            if old is not None:
                old.remove()
            else:
                self.overlay = Overlay(self._viewer, anchor.layer, anchor.kept, self._title)
                self._bring_to_front(self.overlay.layer)
            self._pulse.wake()

    def set_vectors(self, is_shown: bool) -> None:
        old, anchor = self.vectors, self._panes.anchor
        if is_shown != (old is not None):
            self.vectors = None
            if old is not None:
                old.remove()
            else:
                self.vectors = VectorOverlay(self._viewer, anchor.layer, anchor.kept, self._title)
                self._bring_to_front(self.vectors.layer)
            self._pulse.wake()

    def follow_anchor(self) -> None:
        for each in self.companions:
            if each.image is not (layer := self._panes.anchor.layer):
                each.image = layer
                each.follow_image()

    def follow_name(self) -> None:
        for each in self.companions:
            each.retitle(self._title)

    @property
    def _title(self) -> str:
        return self._panes.title(self._pipeline)

    @property
    def is_behind(self) -> bool:
        """Whether the latest survey has a drawing that is not on the canvas yet."""
        if self.overlay is None or self.survey is None or self.survey.drawing is self._drawn:
            return False
        drawing = self.survey.drawing
        return drawing is None or drawing.scene.sheet.axes == self._panes.shown[0].axes

    def catch_up(self) -> None:
        if self.is_behind and self.overlay is not None and self.survey is not None:
            self._drawn = self.survey.drawing
            self.overlay.draw(self._drawn)

    def wipe(self) -> None:
        """What is drawn is for other axes."""
        if self.overlay is not None and self._drawn is not None:
            self._drawn = None
            self.overlay.draw(None)
        if self.vectors is not None:
            self.vectors.draw(None)

    def start_survey(self, deliver: Callable[[Survey | None], None]) -> None:
        shown, canvas = self._panes.shown, None
        if self.overlay is not None and shown[0].layer.visible:
            canvas = Canvas(shown[0].axes, shown[0].voxels_per_pixel)
        screens = [each.screen for each in shown]
        arguments = screens, self._pipeline, self.wish, self.depths, canvas, self._painter

        def errand() -> None:
            survey = None
            try:
                survey = take_survey(*arguments)
            except Exception as error:
                # Told once: telling wakes the view, and so starts another survey.
                if not self._has_failed:
                    self._has_failed = True
                    screens[0].fail(error)
            deliver(survey)

        self._errands.run(errand)

    def close(self) -> None:
        self.stop_run("")
        self._errands.close()
        self.overlay = self.vectors = self.survey = self.run = None
        self.wish = Wish()

    def _bring_to_front(self, layer: Layer) -> None:
        """Of the view's other channels."""
        listed = self._viewer.layers
        top = max(listed.index(each.layer) for each in self._panes.all)
        if top > listed.index(layer):
            listed.move(listed.index(layer), top + 1)

    def _on_survey(self, survey: Survey) -> None:
        if survey.pipeline is not self._pipeline:
            return
        self.survey, live = survey, self._panes.shown[0]
        if self.vectors is not None:
            fits = survey.quiver is not None and survey.quiver.axes == live.axes
            self.vectors.draw(survey.quiver if fits and live.layer.visible else None)
        if self.overlay is not None and self.overlay.is_recolouring(survey.drawing):
            self.catch_up()
