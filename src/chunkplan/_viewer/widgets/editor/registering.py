"""The step from a matched field to the registered image, which is a result of its own."""

from __future__ import annotations

import itertools

from chunkplan._pipeline.derived import Named
from chunkplan._viewer.arrows import is_matched
from chunkplan._viewer.inputs import input_of
from chunkplan._viewer.named_layers import layer_named, url_of
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.editor.draft import Draft, Layout, Step
from chunkplan.ops import BlockMatch, Downsample, Warp


def moving_layer(field: View | None) -> Layer | None:
    """None unless the view is a field whose own steps match a layer."""
    if field is None or not field.layers or not is_matched(field._pipeline._node):
        return None
    if not any(isinstance(op, BlockMatch) for op in field.pipeline.ops):
        return None
    layers = list(field._viewer.layers)
    if (feed := input_of(field)) is not None:
        return feed.layer if feed.layer in layers else None
    source = field.pipeline.source
    return layer_named(source._name, layers) if isinstance(source, Named) else None


def warp_along(field: View) -> Draft:
    """For its moving layer. Earlier filters only served the match; steps that move voxels stay."""
    pipeline = field.pipeline
    before = itertools.takewhile(lambda op: not isinstance(op, BlockMatch), pipeline.ops)
    moves = [op for op in before if isinstance(op, Downsample | Warp)]
    warp = Warp(url_of(field.layers[0], field._viewer, pipeline.engine))
    return Draft(tuple(map(Step.of, [*moves, warp])), Layout(padding=pipeline._padding))


def put_away(field: View) -> None:
    """It can still be chosen and tuned, and what it warps then follows."""
    field.overlay = field.vectors = False
    for layer in field.layers:
        layer.visible = False
