"""`measure`: the table of a volume's objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from chunkplan._errors import ChunkError
from chunkplan._grid import BoxLike
from chunkplan._pipeline.measure import Measurement

if TYPE_CHECKING:
    import pandas


def measure(
    labels: Any, intensity: Any = None, level: int = 0, box: BoxLike = None
) -> pandas.DataFrame:
    """Measure each object of labels or a mask, in bounded memory.

    Parameters
    ----------
    labels : Pipeline, or anything that `open` takes
        A mask is labelled first, as by `ops.Label`.
    intensity : Pipeline, or anything that `open` takes, optional
        An image on the same grid, with any number of channels.
    level : int, default 0
    box : slices or Box, optional
        In voxels of the level. Objects that it cuts are measured as far as they lie inside.

    Returns
    -------
    pandas.DataFrame
        A row for each object, by time point and then by ID.
    """
    measurement = Measurement(labels, intensity, level, box)
    try:
        return measurement.run()
    except ChunkError:
        if not measurement.is_outdated:
            raise
    return Measurement(measurement.labels, measurement.image, level, box).run()
