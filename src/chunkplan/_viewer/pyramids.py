"""Keep napari from handing on a coarse level of our layers as if it were the image."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from chunkplan._errors import ExportError
from chunkplan._viewer.napari_private import Layer, hook_pyramid_arrays, hook_saving

_PLUGIN = "napari-chunkplan"


@functools.cache
def install_guards() -> None:
    """Other layers stay as napari has them."""
    hook_pyramid_arrays(lambda levels: 0 if _is_ours(levels) else -1)
    hook_saving(_check_writer)


def _is_ours(levels: Sequence[Any]) -> bool:
    """Also if napari has derived them from ours, as by a projection."""
    graph = getattr(levels[-1], "dask", None)
    return any(str(name).startswith("chunkplan-") for name in getattr(graph, "layers", ()))


def _check_writer(layers: Sequence[Layer], plugin: str) -> None:
    """Others write the coarsest level, or empty the file and then fail."""
    for layer in layers if plugin != _PLUGIN else ():
        if getattr(layer, "multiscale", False) and _is_ours(layer.data):
            raise ExportError(
                f"Nothing was saved: {layer.name!r} is read on demand, and only OME-Zarr is "
                "written from it at full resolution. Save it alone, as a .zarr of the file type "
                f"Chunkplan OME-Zarr (plugin={_PLUGIN!r})."
            )
