"""The pass that measures labels: each object's size and place, and an image's values in it.

Its tiles are fixed and are merged in order, so no chunking or cluster changes a bit of the table.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._graph.geometry import Chained, Within
from chunkplan._graph.kernel_op import channel_keys
from chunkplan._graph.objects.census import joined, rows_by_id
from chunkplan._graph.objects.runs import RUNS, Integers, Runs, any_of, greatest, least, totals
from chunkplan._graph.objects.tiling import Tiling, common_voxel_size
from chunkplan._graph.stage import Input, Resources, Stage
from chunkplan._graph.summary import Survey, pass_stage
from chunkplan._grid import ArrayInfo, Box, ChunkSet, Index
from chunkplan._grid.box import intersect
from chunkplan._grid.info import channel_count, spatial_axes


class Measures(NamedTuple):
    """What is known of some objects. The last axis of each field is the objects'."""

    label: NDArray[Any]
    size: Integers
    position_sum: NDArray[Any]
    """This and the next two have a row for each axis of a 3D block."""
    start: Integers
    stop: Integers
    sum: NDArray[Any]
    """This and the next three have a row for each channel of the image."""
    min: NDArray[Any]
    max: NDArray[Any]
    scatter: NDArray[Any]
    """The sum of the squared differences from the mean."""
    group: Integers


def measuring_stage(labels: Stage, image: Stage | None, box: Box, resources: Resources) -> Stage:
    """Return the pass that measures a box of labels. Its summary's value is their `Measures`."""
    lineage = digest([each and (each.lineage, each.level) for each in (labels, image)], box)
    survey = MeasureSurvey(lineage, labels.info, None if image is None else image.info, box)
    reads = [Input(labels, Within(box))]
    if image is not None:
        reads.append(Input(image, Chained(Within(box), _AllChannels(labels.axes, image.info))))
    return pass_stage(survey, "measure", lineage, labels.info, reads, resources)


class _AllChannels(NamedTuple):
    """The mapping from labels to an image, which may have more channels, and may lack time."""

    axes: tuple[str, ...]
    image: ArrayInfo

    def input_box(self, box: Box) -> Box:
        ends = dict(zip(self.axes, zip(box.start, box.stop, strict=True), strict=True))
        sides = zip(self.image.axes, self.image.shape, strict=True)
        own = ((0, n) if letter == "c" or n == 1 else ends[letter] for letter, n in sides)
        return Box(*zip(*own, strict=True))


class MeasureSurvey(Survey[Measures, Measures]):
    """Measures the objects in a box of labels. What lies outside the box does not count."""

    routines = (RUNS,)

    def __init__(self, key: str, labels: ArrayInfo, image: ArrayInfo | None, box: Box) -> None:
        self.key = key
        self._labels = labels
        self._image = image
        self._box = box
        self._tiling = Tiling(labels)
        self.grid = self._tiling.grid
        self.chunks = ChunkSet.of_spans([self.grid.covering(box)])
        # Sums of these are exact, and a user's arithmetic on the table does not wrap.
        is_whole = image is not None and image.dtype.kind in "biu" and image.dtype.itemsize < 8
        self._dtype = np.dtype(np.int64 if is_whole else np.float64)

    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> Measures:
        return self.of_block(intersect(self.grid.box(chunk), self._box), *blocks)

    def of_block(
        self, box: Box, labels: NDArray[Any], image: NDArray[Any] | None = None
    ) -> Measures:
        """Measure the blocks of a box, which has one time point."""
        labels = self._tiling.as_3d(labels)
        runs = Runs.of(labels)
        ids, rows = np.unique(runs.values, return_inverse=True)
        count = len(ids)
        sizes = totals(runs.lengths, rows, count)
        corner = np.array(self._tiling.in_3d(box.start, 0))[:, None]
        centres = (runs.corners() + corner).astype(float)
        centres[-1] += (runs.lengths - 1) / 2
        starts, stops = runs.bounds(rows, count)

        channels = self._channels(image, labels.shape)
        sums, lows, highs = np.empty((3, len(channels), count), self._dtype)
        scatters = np.empty((len(channels), count))
        firsts = np.cumsum(runs.lengths) - runs.lengths
        for i, channel in enumerate(channels if count else ()):
            values = runs.read(channel).astype(self._dtype)
            with np.errstate(invalid="ignore", over="ignore"):
                sums[i] = totals(np.add.reduceat(values, firsts), rows, count)
                lows[i] = least(np.minimum.reduceat(values, firsts), rows, count)
                highs[i] = greatest(np.maximum.reduceat(values, firsts), rows, count)
                squares = values - np.repeat((sums[i] / sizes)[rows], runs.lengths)
                squares *= squares
                scatters[i] = totals(np.add.reduceat(squares, firsts), rows, count)
        return Measures(
            ids,
            sizes,
            totals(centres * runs.lengths, rows, count),
            starts + corner,
            stops + corner,
            sums,
            lows,
            highs,
            scatters,
            np.full(count, self._tiling.group_of(box)),
        )

    def _channels(self, block: NDArray[Any] | None, shape: Sequence[int]) -> NDArray[Any]:
        if block is None or self._image is None:
            return np.empty((0, *shape))
        if "c" in self._image.axes:
            block = np.moveaxis(block, self._image.axes.index("c"), 0)
        if block.itemsize > 8:
            block = block.astype(np.float64)
        return block.reshape(-1, *shape)

    def merge(self, parts: Mapping[Index, Measures]) -> Measures:
        pieces = Measures(*map(joined, zip(self._nothing(), *parts.values(), strict=True)))
        rows, count = rows_by_id(pieces.group, pieces.label)
        sizes = totals(pieces.size, rows, count)
        sums = totals(pieces.sum, rows, count)
        with np.errstate(invalid="ignore", over="ignore"):
            between = pieces.size * (pieces.sum / pieces.size - (sums / sizes)[:, rows]) ** 2
        return Measures(
            any_of(pieces.label, rows, count),
            sizes,
            totals(pieces.position_sum, rows, count),
            least(pieces.start, rows, count),
            greatest(pieces.stop, rows, count),
            sums,
            least(pieces.min, rows, count),
            greatest(pieces.max, rows, count),
            totals(pieces.scatter + between, rows, count),
            any_of(pieces.group, rows, count),
        )

    def _nothing(self) -> Measures:
        """Return the measures of no objects, in the right dtypes."""
        ones = (1,) * len(self._labels.shape)
        image = None
        if self._image is not None:
            sides = zip(self._image.axes, self._image.shape, strict=True)
            image = np.zeros([n if letter == "c" else 1 for letter, n in sides], self._image.dtype)
        return self.of_block(Box(ones, ones), np.zeros(ones, self._labels.dtype), image)

    def columns(self, found: Measures) -> dict[str, NDArray[Any]]:
        """Return the columns of the table, by name."""
        info = self._labels
        spatial = spatial_axes(info.axes)
        voxel_size = common_voxel_size(info)[0]
        columns = {"label": found.label}
        if "t" in info.axes:
            columns["t"] = found.group
        columns["num_pixels"] = found.size
        columns["area"] = found.size * float(math.prod(voxel_size[axis] for axis in spatial))
        # An axis with one voxel is not among a block's.
        rows = dict(zip(self._tiling.axes[::-1], (2, 1, 0), strict=False))
        zeros = np.zeros(len(found.size), np.int64)
        for axis in spatial:
            centre = found.position_sum[rows[axis]] / found.size if axis in rows else zeros
            position = info.offset[axis] + centre * info.voxel_size[axis]
            columns[f"centroid-{info.axes[axis]}"] = position
        for name, ends, alone in (("start", found.start, 0), ("stop", found.stop, 1)):
            for axis in spatial:
                end = ends[rows[axis]] if axis in rows else zeros + alone
                columns[f"{name}-{info.axes[axis]}"] = end
        if self._image is None:
            return columns
        suffixes = [f"-{key}" for key in channel_keys(self._image)]
        suffixes = suffixes if channel_count(self._image) > 1 else [""]
        statistics = {
            "mean": found.sum / found.size,
            "sum": found.sum,
            "min": found.min,
            "max": found.max,
            "std": np.sqrt(found.scatter / found.size),
        }
        for name, values in statistics.items():
            columns |= {
                f"intensity_{name}{s}": row for s, row in zip(suffixes, values, strict=True)
            }
        return columns
