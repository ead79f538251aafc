"""The second sample: a terabyte of nuclei and a deformed copy, registered as the user pans."""

from __future__ import annotations

from typing import Any

import numpy as np

from chunkplan._graph.source import Source
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.samples import LayerData, sample
from chunkplan._viewer.view import View
from chunkplan.ops import BlockMatch, Warp

# In voxels: the distance between the deformation's nodes, and its most along z, y and x.
_SPACING, _AMPLITUDES = (256, 128, 128), (1, 5, 5)
# Small, so that little beyond the screen is matched.
_CHUNKS = (1, 120, 120)
# Screen pixels per level-0 voxel: close enough to see that the two are apart.
_MAGNIFICATION = 1.6


def deformation(cells: Source) -> Source:
    info = cells.info()
    z, y, x = np.ogrid[
        tuple(slice(n // step + 1) for n, step in zip(info.shape, _SPACING, strict=True))
    ]
    phases = (0.5 * x + 0.4 * y + z, 0.8 * x + 0.3 * y + 0.5 * z, 0.7 * y - 0.4 * x + 0.3 * z)
    nodes = np.array([a * np.sin(p) for a, p in zip(_AMPLITUDES, phases, strict=True)], np.float32)
    return open_source(nodes, "czyx", np.multiply(info.voxel_size, _SPACING).tolist(), info.units)


def open_sample() -> list[LayerData]:
    cells, names = open_source("synthetic://cells"), viewer_engine()._datasets
    fixed = Pipeline(cells, name=names.unused("nuclei"))
    moving = Pipeline(cells, [Warp(deformation(cells))], name=names.unused("deformed"))
    match = BlockMatch(f"dataset://{fixed.name}", window=(8, 24, 24), search=(2, 6, 6))
    field = Pipeline(f"dataset://{moving.name}", [match])._called("matched blocks")
    registered = Pipeline(f"dataset://{moving.name}", [Warp(field)], _CHUNKS)._called("registered")
    looks: dict[Pipeline, dict[str, Any]] = {
        fixed: {"blending": "additive", "colormap": "magenta"},
        moving: {"blending": "additive", "colormap": "green", "visible": False},
        registered: {"blending": "additive", "colormap": "green"},
    }
    return sample(looks, _present)


def _present(views: list[View], viewer: Viewer) -> None:
    registered = views[-1]
    registered._inspector.look(stage_name=BlockMatch.name)
    registered.overlay = registered.vectors = True
    viewer.scene.camera.zoom = _MAGNIFICATION / registered.pipeline.info().voxel_size[-1]
