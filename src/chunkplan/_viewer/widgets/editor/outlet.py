"""Where edited ops go, and which of them is at fault if they do not fit there."""

from __future__ import annotations

import re
from collections.abc import Sequence

from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.files import file_of
from chunkplan._viewer.inputs import Input, chained, engine_of, input_of
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.view import View, checked_to_show, view_of
from chunkplan._viewer.widgets.editor.draft import Layout, Problem, Step, ops_of
from chunkplan._viewer.widgets.editor.traits import Traits
from chunkplan.ops import SelectChannel


class Outlet:
    """A view, or the layer that will feed one."""

    def __init__(
        self, viewer: Viewer, layer: Layer | None = None, view: View | None = None
    ) -> None:
        self.viewer, self.layer, self.view = viewer, layer, view

    @property
    def exists(self) -> bool:
        return self.view is not None or self.layer is not None

    @property
    def engine(self) -> Engine:
        return self.view.pipeline.engine if self.view else engine_of(self.layer)

    def show(self, ops: Sequence[Op], layout: Layout | None) -> None:
        """With no `layout`, the view keeps its own."""
        if self.view is None:
            parent, first = self._parent, ops if layout is None else ()
            self.view = (
                chained(parent, self.layer, first)
                if parent
                else Input(self.viewer, self.layer, first).view
            )
            self.view.overlay = True
        elif layout is None and (feed := input_of(self.view)) is not None:
            feed.edit(ops)
        elif layout is None:
            self.view.pipeline = self.view.pipeline._with_ops(ops)
        if layout is not None:
            old = self.view.pipeline
            new = Pipeline(old.source, ops, *layout, engine=old.engine)
            self.view.pipeline = new._called(old.name)

    def pipeline_with(self, ops: Sequence[Op]) -> Pipeline:
        """It is not shown."""
        if self.view is not None:
            return self.view.pipeline._with_ops(ops)
        if (parent := self._parent) is None:
            return Pipeline(layers.source_of(self.layer), ops, engine=self.engine)
        source, channel = parent.pipeline, parent._input_channel(self.layer)
        if channel is not None:
            source = Pipeline(source, [SelectChannel(channel=channel)])
        return Pipeline(source, ops, engine=self.engine)

    def blame(
        self, steps: Sequence[Step], error: ChunkplanError, tuned: tuple[object, str | None]
    ) -> tuple[object, Problem]:
        """The key of the first step that cannot be built, or None if the input is at fault."""
        ops, text = ops_of(steps) or [], str(error)
        fails = next((count for count in range(len(ops) + 1) if not self._fits(ops[:count])), None)
        if fails == 0 or not steps:
            return None, Problem(text)
        suspect = next((step for step in steps if step.key is tuned[0]), steps[-1])
        step = suspect if fails is None else steps[fails - 1]
        changed = tuned[1] if step.key is tuned[0] else None
        return step.key, Problem(text, _field(step, text, changed))

    @property
    def _parent(self) -> View | None:
        return None if file_of(self.layer) else view_of(self.layer)

    def _fits(self, ops: Sequence[Op]) -> bool:
        try:
            pipeline = checked_to_show(self.pipeline_with(ops))
            if self.view is not None:
                self.view._link.check(pipeline)
        except ChunkplanError:
            return False
        return True


def _field(step: Step, message: str, changed: str | None) -> str | None:
    """The one that the message names, else the one that has just changed."""
    for name in step.values:
        if re.search(rf"'s {re.escape(name)}\b", message):
            return name
    if changed is None and "halo" in message:
        sizes = (k for k, v in step.values.items() if Traits.of(step.cls, k, v).is_size)
        return next(sizes, None)
    return changed
