"""What the layers that are drawn over an image have in common."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from chunkplan._viewer.napari_private import Layer, Viewer, make_canvas_current, without_refresh
from chunkplan._viewer.placement import PLACEMENT, Placement, placement_of, resampled


def spanning(image: Layer, axes: Sequence[int] = (), origin: Any = 0, step: Any = 1) -> Placement:
    """One step spans each axis but the displayed `axes`, so that no slider hides the layer."""
    steps = np.array(image.data.shape[: image.ndim], float)
    origins = (steps - 1) / 2
    origins[list(axes)], steps[list(axes)] = origin, step
    return resampled(placement_of(image), origins, steps)


def move(layer: Layer, placement: Placement, data: Any) -> None:
    with ExitStack() as quiet:
        # Each event would have the viewer work its extent out again, to the same result.
        for name in ("data", *PLACEMENT):
            quiet.enter_context(getattr(layer.events, name).blocker())
        with without_refresh(layer):
            for name, value in placement.items():
                now = getattr(layer, name)
                if not np.array_equal(getattr(now, "affine_matrix", now), value):
                    setattr(layer, name, value)
        # The canvas takes the new place together with the data.
        layer.data = data


def insert_above(viewer: Viewer, layer: Layer, image: Layer) -> None:
    selected = set(viewer.layers.selection)
    viewer.layers.insert(viewer.layers.index(image) + 1, layer)
    viewer.layers.selection = selected


def remove(viewer: Viewer, layer: Layer) -> None:
    if layer in viewer.layers:
        make_canvas_current(viewer)
        viewer.layers.remove(layer)
