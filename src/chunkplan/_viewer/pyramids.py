"""Keep napari from handing on a coarse level of our layers as if it were the image."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chunkplan._errors import ExportError
from chunkplan._files import names_tiff
from chunkplan._viewer.napari_private import Layer, hook_pyramid_arrays, hook_saving

_PLUGIN = "napari-chunkplan"


@functools.cache
def install_guards() -> None:
    """Other layers stay as napari has them."""
    hook_pyramid_arrays(lambda levels: 0 if _is_ours(levels) else -1)
    hook_saving(_writer_for)


def _is_ours(levels: Sequence[Any]) -> bool:
    """Also if napari has derived them from ours, as by a projection."""
    graph = getattr(levels[-1], "dask", None)
    return any(str(name).startswith("chunkplan-") for name in getattr(graph, "layers", ()))


def _writer_for(layers: Sequence[Layer], path: str, writer: Any, writers: Sequence[Any]) -> Any:
    """Ours, in place of another's for TIFF. Others write the coarsest level, or empty the file."""
    ours = [each for each in layers if getattr(each, "multiscale", False) and _is_ours(each.data)]
    if not ours or writer.plugin_name == _PLUGIN:
        return None
    endings = writer.filename_extensions
    # A name with no ending gets the writer's first.
    name = path if Path(path).suffix else next(iter(endings), "")
    if len(layers) == 1 and names_tiff(name) and any(map(names_tiff, endings)):
        for each in writers:
            if each.command == f"{_PLUGIN}.tiff_writer":
                return each
    raise ExportError(
        f"Nothing was saved: {ours[0].name!r} is read on demand, and only OME-TIFF and OME-Zarr "
        "are written from it at full resolution. Save it alone, as a .tif or a .zarr of the file "
        f"type Chunkplan OME-TIFF or Chunkplan OME-Zarr (plugin={_PLUGIN!r})."
    )
