"""One measurement of labels or a mask: its checks, its passes and its table."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chunkplan._errors import InputError
from chunkplan._graph.geometry import channel_regrid, tile_for
from chunkplan._graph.node import Node, StageBuilder
from chunkplan._graph.objects.measuring import MeasureSurvey, measuring_stage
from chunkplan._graph.op import check_real
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import checked_level, source_checks
from chunkplan._graph.stage import Stage
from chunkplan._graph.steps import check_same_grid, level_for, shrinks
from chunkplan._graph.summary import pass_work
from chunkplan._grid import ArrayInfo, BoxLike, as_box
from chunkplan._grid.info import channel_count, spatial_axes
from chunkplan._pipeline.backend import Backend, Tier
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan.ops._objects import Label, check_has_objects

if TYPE_CHECKING:
    import pandas


class Measurement:
    """One table to measure. Making it reads nothing."""

    def __init__(
        self, labels: Any, intensity: Any = None, level: int = 0, box: BoxLike = None
    ) -> None:
        if not isinstance(labels, Pipeline):
            engine = intensity.engine if isinstance(intensity, Pipeline) else None
            labels = Pipeline(labels, engine=engine)
        check_has_objects(labels.info(), "measure")
        if (count := channel_count(labels.info())) > 1:
            raise InputError(
                f"measure takes the objects of one channel, but there are {count}; put "
                "SelectChannel first, and give the image with all channels as the intensity"
            )
        if labels.info().kind != "label":
            labels = Pipeline(labels, [Label()])
        self.labels: Pipeline = labels.fresh().current()
        self.image: Pipeline | None = None
        if intensity is not None:
            is_open = isinstance(intensity, Pipeline)
            image = intensity if is_open else Pipeline(intensity, engine=labels.engine)
            self.image = image.fresh().current()
        self.level = checked_level(level, self.labels.num_levels)
        info = self.labels.info(self.level)
        self.box = as_box(box, info.shape)
        self._backend: Backend = self.labels.engine.backend

        builder = StageBuilder(self._backend.resources)
        own = builder.stage(self.labels.node, self.level, tile_for(info, self.box.shape))
        image = None if self.image is None else self._image_stage(self.image.node, builder)
        self.stage = measuring_stage(own, image, self.box, builder.resources)

    @property
    def passes(self) -> list[Stage]:
        """The passes that are still to be made, in order. The last is the one that measures."""
        return [each for each in (*self.stage.passes, self.stage) if each.is_pending]

    @property
    def is_outdated(self) -> bool:
        """Whether a source has proved to have changed. A new measurement opens it again."""
        return any(each and each.node.ended for each in (self.labels, self.image))

    def plan(self) -> Plan:
        """Return what measuring would take."""
        names = (self.image.node.names if self.image else {}) | self.labels.node.names
        return self._backend.plan(self.stage, self.box, names, is_large=True)

    def check_sources(self) -> None:
        """Raise `Changed` if a source is no longer what a kept summary was made from."""
        for check in source_checks(self.stage, self.box, asks_servers=True):
            check()

    def run(
        self, tier: Tier = Tier.READ, check_cancelled: Callable[[], None] = lambda: None
    ) -> pandas.DataFrame:
        """Make the passes on this engine, and return the table."""
        self.check_sources()
        self._backend.summarise(self.passes, tier, check_cancelled)
        return self.table()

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


def _one_channel(info: ArrayInfo) -> ArrayInfo:
    return channel_regrid(info, None).result_info(info)


def _spatial_shape(info: ArrayInfo) -> tuple[int, ...]:
    return tuple(info.shape[axis] for axis in spatial_axes(info.axes))
