"""A step: the part of a stage that is one opaque op, or a chain of compiled ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from chunkplan._devices import Array, Gathering, Session
from chunkplan._errors import InputError
from chunkplan._graph.regrid import Regrid
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.box import grow, whole

_MOST_HALO = 2**20


class Step(ABC):
    halo: Shape
    """In voxels of the result."""
    regrid: Regrid
    """Only a stage's first step may change the grid."""
    gives: ArrayInfo
    can_use_gpu: bool

    @abstractmethod
    def work_bytes(self, result: Shape) -> int:
        """The memory that one block needs, its input included."""

    @abstractmethod
    def run(self, blocks: Array | Gathering, boxes: Sequence[Box], session: Session) -> Array:
        """The result for each of `boxes`. `blocks` have the halo, and are padded."""


def check_halo(halo: Shape, name: str) -> None:
    if max(halo) > _MOST_HALO:
        raise InputError(f"{name}'s halo is over {_MOST_HALO:,} voxels")


def total_halo(steps: Sequence[Step]) -> Shape:
    return tuple(map(sum, zip(*(step.halo for step in steps), strict=True)))


def block_work_bytes(steps: Sequence[Step], chunks: Shape) -> int:
    most = 0
    for step in reversed(steps):
        most, chunks = max(most, step.work_bytes(chunks)), grow(whole(chunks), step.halo).shape
    return most


def most_input_chunks(steps: Sequence[Step], chunks: Shape, grid: ChunkGrid) -> int:
    """How many chunks of the input's `grid` one block can touch, wherever it lies."""
    block = grow(whole(chunks), total_halo(steps))
    return grid.most_touched(steps[0].regrid.source_shape(block.shape))
