"""One measurement of labels or a mask: its checks, its passes and its table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from chunkplan._errors import InputError
from chunkplan._graph.geometry import channel_regrid, tile_for
from chunkplan._graph.node import Node, SourceNode, StageBuilder
from chunkplan._graph.objects.measuring import MeasureSurvey, measuring_stage
from chunkplan._graph.op import check_real
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import checked_level, source_checks
from chunkplan._graph.stage import Stage
from chunkplan._graph.steps import check_same_grid, level_for, shrinks
from chunkplan._graph.summaries import Summaries
from chunkplan._graph.summary import pass_work
from chunkplan._grid import ArrayInfo, Box, BoxLike, as_box
from chunkplan._grid.box import intersect
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline.backend import Backend
from chunkplan._pipeline.binding import Builder
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import passes_of
from chunkplan.ops._objects import Label, check_has_objects

if TYPE_CHECKING:
    import pandas


class Measurement:
    """One table to measure. Making it reads nothing.

    Unless it `is_kept`, its own pass shares nothing with any other measurement's.
    """

    def __init__(
        self,
        labels: Any,
        intensity: Any = None,
        level: int = 0,
        box: BoxLike = None,
        *,
        is_kept: bool = True,
    ) -> None:
        if not isinstance(labels, Pipeline):
            engine = intensity.engine if isinstance(intensity, Pipeline) else None
            labels = Pipeline(labels, engine=engine)
        self._given: Pipeline = labels.fresh()
        labels = self._given
        check_has_objects(labels.info(), "measure")
        if (count := channel_count(labels.info())) > 1:
            raise InputError(
                f"measure takes the objects of one channel, but there are {count}; put "
                "SelectChannel first, and give the image with all channels as the intensity"
            )
        if labels.info().kind != "label":
            labels = Pipeline(labels, [Label()]).fresh()
        self._given_labels: Pipeline = labels
        self.labels: Pipeline = labels.current()
        self.image = None if intensity is None else _on_engine(intensity, self.labels.engine)
        self.level = checked_level(level, self.labels.num_levels)
        info = self.labels.info(self.level)
        self.box = as_box(box, info.shape)
        self.backend: Backend = self.labels.engine.backend
        self._is_kept = is_kept

        resources = self.backend.resources
        builder = StageBuilder(resources)
        tile = tile_for(info, self.box.shape)
        self.labels_stage = builder.stage(self.labels.node, self.level, tile)
        image = None if self.image is None else self._image_stage(self.image.node, builder)
        resources = resources if is_kept else replace(resources, summaries=Summaries())
        self.stage = measuring_stage(self.labels_stage, image, self.box, resources)

    @property
    def given(self) -> Stage:
        """The stage of the labels or the mask, on the sources as the user opened them."""
        return self._given.stage_for(self.level, self.box)[0]

    @property
    def given_labels(self) -> Stage:
        """The same, but a mask is labelled."""
        return self._given_labels.stage_for(self.level, self.box)[0]

    @property
    def pipelines(self) -> list[Pipeline]:
        """The labels, and the image if there is one."""
        return [each for each in (self.labels, self.image) if each is not None]

    @property
    def reads(self) -> list[tuple[Pipeline, int, Box]]:
        """Each of those, with the level and the box that are measured of it."""
        return [
            (pipeline, stage.level, intersect(mapping.input_box(self.box), stage.volume))
            for pipeline, (stage, mapping) in zip(self.pipelines, self.stage.reads, strict=True)
        ]

    @property
    def passes(self) -> list[Stage]:
        """The passes that are still to be made, in order. The last is the one that measures."""
        return [each for each in passes_of(self.stage) if each.is_pending]

    @property
    def is_outdated(self) -> bool:
        """Whether a source has proved to have changed. A new measurement opens it again."""
        return any(each.node.ended for each in self.pipelines)

    @property
    def is_all_in_memory(self) -> bool:
        nodes = (node for each in self.pipelines for node in each.node.upstream)
        return all(each.source.is_in_memory for each in nodes if isinstance(each, SourceNode))

    def again(self, pipelines: Sequence[Pipeline] = ()) -> Measurement:
        """Return it for sources as they are now, or for other `pipelines`."""
        labels = pipelines[0] if pipelines else self._given
        image = pipelines[-1] if pipelines and self.image else self.image
        return Measurement(labels, image, self.level, self.box, is_kept=self._is_kept)

    def plan(self) -> Plan:
        """Return what measuring would take."""
        names = (self.image.node.names if self.image else {}) | self.labels.node.names
        return self.backend.plan(self.stage, self.box, names, is_large=True)

    def check_sources(self) -> None:
        """Raise `Changed` if a source is no longer what a kept summary was made from."""
        for check in source_checks(self.stage, self.box, asks_servers=True):
            check()

    def table(self) -> pandas.DataFrame:
        """Return the table, once the passes have been made."""
        import pandas

        work = pass_work(self.stage)
        assert isinstance(work.survey, MeasureSurvey)
        return pandas.DataFrame(work.survey.columns(work.summary.value))

    def _image_stage(self, image: Node, builder: StageBuilder) -> Stage:
        finest = self.labels.info()
        info = self.labels.info(self.level)
        check_real(image.info(0), "measure's intensity")
        try:
            check_same_grid("the intensity", _one_channel(finest), _one_channel(image.info(0)))
        except InputError as error:
            raise InputError(
                f"{error}. Measure in the image that the labels were made from, with the same "
                "Downsample if there is one, or open both with the same axes, voxel_size and offset"
            ) from None
        level = level_for(image, shrinks(info, finest)) if self.level else 0
        own = image.info(level)
        if _spatial_shape(own) != _spatial_shape(info):
            raise InputError(
                f"the intensity has no level of the shape {_spatial_shape(info)}, which the labels "
                f"have at level {self.level}; measure at level 0"
            )
        sides = dict(zip(info.axes, self.box.shape, strict=True))
        return builder.stage(image, level, tile_for(own, tuple(sides.get(a, 1) for a in own.axes)))


def _on_engine(image: Any, engine: Engine) -> Pipeline:
    """Return an image as a frozen pipeline of an engine. Its names keep their own meaning."""
    if not isinstance(image, Pipeline):
        image = Pipeline(image, engine=engine)
    frozen: Pipeline = image.fresh().current()
    if frozen.engine is engine:
        return frozen
    return Builder(Pipeline, engine).pipeline(frozen.spec).fresh()


def _one_channel(info: ArrayInfo) -> ArrayInfo:
    return channel_regrid(info, None).result_info(info)


def _spatial_shape(info: ArrayInfo) -> tuple[int, ...]:
    return tuple(info.shape[axis] for axis in spatial_axes(info.axes))
