"""A step: the part of a stage that is one opaque op, or a chain of compiled ones."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from chunkplan._devices import Array, Device, Gathering, Session
from chunkplan._errors import InputError
from chunkplan._graph.detail import Detail, detail_after
from chunkplan._graph.regrid import Regrid
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Shape
from chunkplan._grid.box import grow, whole

if TYPE_CHECKING:
    from chunkplan._graph.kernel_op import Site
    from chunkplan._graph.node import Node
    from chunkplan._graph.op import Op


class Other(NamedTuple):
    """A further input of a step."""

    node: Node
    site: Site
    """Its `info` is the grid that the voxels are wanted on."""
    regrid: Regrid
    """What a box of the step's result reads of it."""


class Step(ABC):
    op: Op
    """Its last, with the settings that it has at this site."""
    halo: Shape
    """In voxels of the result."""
    regrid: Regrid
    """Only a stage's first step may change the grid."""
    gives: ArrayInfo
    can_use_gpu: bool
    others: Sequence[Other] = ()
    usual_chunks: Shape | None = None
    """Its stage's grid, unless the op's `block` or the pipeline says otherwise."""
    is_opaque = False
    """Whether it runs code that is not ours."""

    @abstractmethod
    def work_bytes(self, result: Shape) -> int:
        """The memory that one block needs, its inputs included."""

    @abstractmethod
    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        """The result for each of `boxes`. `blocks` have the halo, and are padded."""

    def detail(self, given: Detail, detail_of: Callable[[Node, Site], Detail]) -> Detail | None:
        """That of its result, or None if it needs a finer level."""
        others = (detail_of(each.node, each.site) for each in self.others)
        # With no halo, an op that has no seams can look only at the voxel that it writes.
        margins = self.regrid.margins or ()
        looks_around = np.any(self.halo) or np.any(margins) or np.any(self.op.overlap)
        return detail_after(
            functools.reduce(Detail.shared_with, others, given),
            is_pointwise=not looks_around and max(self.regrid.factors) == 1,
            is_linear=False,
            any_level=self.op.any_level,
        )

    def prepare(self, device: Device) -> None:
        """Compile or load its kernels."""
        return

    def is_ready(self, device: Device) -> bool:
        """Whether `prepare` has nothing to do. It never waits."""
        return True

    def claim_compile_seconds(self, device: Device) -> float:
        return 0.0


def check_real(info: ArrayInfo, name: str) -> None:
    if info.dtype.kind == "c":
        raise InputError(f"{name} needs real voxels, not {info.dtype}")


def total_halo(steps: Sequence[Step]) -> Shape:
    return tuple(map(sum, zip(*(step.halo for step in steps), strict=True)))


def block_work_bytes(steps: Sequence[Step], chunks: Shape) -> int:
    most = 0
    for step in reversed(steps):
        most, chunks = max(most, step.work_bytes(chunks)), grow(whole(chunks), step.halo).shape
    return most


def most_input_chunks(steps: Sequence[Step], chunks: Shape, grid: ChunkGrid) -> int:
    """How many chunks of the first input's `grid` one block can touch, wherever it lies."""
    block = grow(whole(chunks), total_halo(steps))
    return grid.most_touched(steps[0].regrid.source_shape(block.shape))
