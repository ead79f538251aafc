"""The pass that samples an op's input, for the values that the op leaves to the data.

The sample follows from the volume's shape alone. Results depend on it, so a change to its cells
would keep unfinished exports from matching their recipes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import geometry
from chunkplan._graph.kernel_op import KernelOp, stored_as
from chunkplan._graph.node import Node, StageBuilder
from chunkplan._graph.stage import Input
from chunkplan._graph.summary import Survey, pass_stage, pass_work
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, ChunkSet, Index, Shape
from chunkplan._grid.box import points, whole
from chunkplan._grid.info import channel_count, spatial_axes

_Channels: TypeAlias = tuple[NDArray[Any], ...]

_MAX_CHUNKS = 64
_MAX_VOXELS_PER_CHANNEL = 2**22
_MAX_VOXELS = 2**24
# A cell is this much flatter than it is wide, since many files store whole planes.
_FLATNESS = 8
# Multiples of these, less their whole parts, cover a box evenly, and never fall in step with it.
_STEPS = np.sqrt([2, 3, 5, 7, 11])


def spread(span: Box) -> list[Index]:
    """Return a few chunks from all over a span. They are the same each time."""
    if span.size <= _MAX_CHUNKS:
        return list(points(span))
    shares = (0.5 + np.outer(range(_MAX_CHUNKS), _STEPS[: len(span.shape)])) % 1
    indices = span.start + (shares * span.shape).astype(int)
    return sorted(set(map(tuple, indices.tolist())))


class Sample(Survey[_Channels, _Channels]):
    """A survey whose result is the finite voxels of some cells, sorted, for each channel.

    It keeps voxels and not numbers, so that another percentile takes no other pass.
    """

    def __init__(self, node: Node, key: str) -> None:
        """`key` is equal only for nodes with equal results."""
        self.node = node
        self.info = info = node.info(0)
        self.key = digest("sample", key)
        channels = channel_count(info)
        max_voxels = min(_MAX_VOXELS_PER_CHANNEL, _MAX_VOXELS // channels)
        self.grid = ChunkGrid(info.shape, _cell_shape(info, max_voxels // _MAX_CHUNKS))
        span = self.grid.covering(whole(info.shape))
        self.is_whole = math.prod(info.shape) <= max_voxels * channels
        """Whether it has every voxel."""
        self.chunks = ChunkSet.of_indices(points(span) if self.is_whole else _cells_in(span))

    def reads(self, builder: StageBuilder) -> list[Input]:
        """Return its input, which has stages of its own: those of a view have other chunks."""
        info = self.info
        sides = {axis: self.grid.chunks[axis] for axis in spatial_axes(info.axes)}
        tile = geometry.with_spatial_sides(info, sides)
        if self.is_whole:
            tile = geometry.tile_for(info, info.shape)
        stage = self.node.stage(0, tile, builder.resources, builder.for_sample())
        return [Input(stage, geometry.Halo((0,) * len(tile)))]

    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> _Channels:
        (block,) = blocks
        block = block.astype(stored_as(block.dtype), copy=False)
        axes = self.info.axes
        channels = np.moveaxis(block, axes.index("c"), 0) if "c" in axes else block[None]
        return tuple(np.extract(np.isfinite(each), each) for each in channels)

    def merge(self, parts: Mapping[Index, _Channels]) -> _Channels:
        channels = tuple(map(np.concatenate, zip(*parts.values(), strict=True)))
        for each in channels:
            each.sort()
        return channels


def _cell_shape(info: ArrayInfo, max_voxels: int) -> Shape:
    """Return a cell with all channels. It spans time points only once it spans all of space."""
    weights = {"x": 1, "y": 1, "z": _FLATNESS, "t": math.inf}
    lengths = dict(zip(info.axes, info.shape, strict=True))
    sides = {letter: 1 for letter in weights if letter in lengths}
    while 2 * math.prod(sides.values()) <= max_voxels:
        if not (short := [letter for letter, side in sides.items() if side < lengths[letter]]):
            break
        letter = min(short, key=lambda each: sides[each] * weights[each])
        sides[letter] = min(2 * sides[letter], lengths[letter])
    return tuple((lengths | sides).values())


def _cells_in(span: Box) -> list[Index]:
    """Spread cells so that a channel has the same ones with or without its axis."""
    picks = spread(whole(tuple(count for count in span.shape if count > 1)))
    return [
        tuple(next(pick) if count > 1 else 0 for count in span.shape) for pick in map(iter, picks)
    ]


class Finding:
    """What one engine finds for the fields that an op leaves to the data."""

    def __init__(
        self, op: KernelOp, sample: Sample, name: str, lineage: str, builder: StageBuilder
    ) -> None:
        self.op = op
        self._sample = sample
        reads = sample.reads(builder)
        self.stage = pass_stage(sample, name, lineage, sample.info, reads, builder.resources)
        """The pass, which must have finished before the numbers are asked for."""

    @property
    def awaits_census(self) -> bool:
        """Whether its input needs a pass over the volume that has not been made."""
        surveys = (pass_work(each).survey for each in self.stage.pending_passes)
        return not all(isinstance(each, Sample) for each in surveys)

    def numbers(self) -> dict[str, Any]:
        """Return those fields with numbers in place of their words, or raise `InputError`."""
        if isinstance(outcome := self._outcome, str):
            raise InputError(outcome)
        return outcome

    @functools.cached_property
    def _outcome(self) -> dict[str, Any] | str:
        summary = pass_work(self.stage).summary
        assert summary.is_ready
        try:
            return self.op.op_numbers(summary.value, self._sample.info, self._sample.is_whole)
        except InputError as error:
            return str(error)
