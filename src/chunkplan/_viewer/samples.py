"""Pipelines as sample data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import napari
from qtpy.QtCore import QTimer

from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer import layers
from chunkplan._viewer.app import add_widget
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.view import View

LayerData: TypeAlias = tuple[Any, dict[str, Any], str]


def sample(
    looks: Mapping[Pipeline, dict[str, Any]], present: Callable[[list[View], Viewer], None]
) -> list[LayerData]:
    """napari builds a sample's layers itself, so views take those over just afterwards."""
    viewer, by_snapshot = napari.current_viewer(), {each._frozen(): each for each in looks}

    def take_over() -> None:
        views = []
        for layer in list(viewer.layers):
            if (snapshot := layers.pipeline_of(layer)) in by_snapshot:
                views.append(View(pipeline := by_snapshot[snapshot], viewer, layer))
                layer.visible = looks[pipeline].get("visible", True)
        if len(views) == len(looks):
            add_widget(viewer).choose(views[-1].layers[0])
            present(views, viewer)

    if viewer is not None:
        QTimer.singleShot(0, take_over)
    return [
        (layers.layer_data(each), layers.layer_arguments(each) | own | {"visible": False}, "image")
        for each, own in looks.items()
    ]
