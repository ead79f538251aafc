"""Decide which passes share a launch, and which kernel runs them. No shape has a say in it.

A pass that reads neighbours goes tile by tile, with its inputs in shared memory. The passes of a
separable filter that come just before it can be computed into those tiles too. Any other pass, and
one that reaches too far for a tile, reads global memory directly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.cuda.runs import run_length
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Pass, Program
from chunkplan._kernels.template import Template

DEPTH, ROWS, COLUMNS = range(3)
"""The dimensions of a tile. Its columns are adjacent in global memory."""

# What every GPU gives a thread block without being asked.
MAX_SHARED_BYTES = 48 * 1024
MAX_SHARED_BINS = 2048
# Past this, computing the tiles' halos costs more than writing the first pass out.
MAX_FUSED_REACH = 16
# A launch takes 4 KiB of arguments. Further values go with the tables.
MAX_ARGUMENT_SLOTS = 128
PACK_BYTES = 16
WARP = 32
_BANK_BYTES = 4


class Phase(NamedTuple):
    """A pass in a kernel. The kernel's arrays are numbered, and its result is array 0."""

    template: Template
    target: int
    operands: Shape
    dimensions: tuple[Shape, ...] = ()
    """In a tile, the dimension that each direction of each operand runs along."""

    @property
    def along(self) -> int:
        """The dimension of its runs."""
        return max(dimension for each in self.dimensions for dimension in each)

    @property
    def goes_down_columns(self) -> bool:
        """Whether threads that are side by side have different rows."""
        return self.along == COLUMNS and run_length(self.template) > 1

    def in_whole_runs(self, shape: Sequence[int]) -> Shape:
        """What it computes to cover a box. The voxels past the box's end are never used."""
        length = run_length(self.template)
        return tuple(rounded_up(n, length) if d == self.along else n for d, n in enumerate(shape))


@dataclass(frozen=True)
class Variant:
    """All that a kernel's source depends on."""

    phases: tuple[Phase, ...]
    """The last gives the result, and the others give operands of it."""
    is_wide: bool = False
    """Whether it indexes in 64 bits."""

    @classmethod
    def direct(cls, template: Template) -> Variant:
        return cls((Phase(template, 0, tuple(range(1, len(template.operands) + 1))),))

    @property
    def last(self) -> Phase:
        return self.phases[-1]

    @property
    def is_tiled(self) -> bool:
        return bool(self.last.dimensions)

    @property
    def is_reduction(self) -> bool:
        return self.last.template.root.op == "accumulate"

    @property
    def transposes(self) -> bool:
        """Whether the result goes through a tile, so that it is stored along its rows."""
        return self.is_tiled and self.last.goes_down_columns and not self.is_reduction

    @cached_property
    def key(self) -> str:
        """Equal in every process for variants that have the same source."""
        places = [each[1:] for each in self.phases] if self.is_tiled else ""
        return f"{'; '.join(p.template.key for p in self.phases)}{places}{' wide' * self.is_wide}"

    @cached_property
    def dtypes(self) -> dict[int, DType]:
        """Of each array."""
        return {0: self.last.template.root.dtype} | {
            array: operand.dtype
            for phase in self.phases
            for array, operand in zip(phase.operands, phase.template.operands, strict=True)
        }

    @cached_property
    def packed(self) -> list[int]:
        """The arrays whose tiles are filled 16 bytes at a time, where their rows are aligned."""
        phases = (each for each in self.phases if not each.goes_down_columns)
        return [array for each in phases for array in each.operands if array in self.stored]

    @cached_property
    def stored(self) -> list[int]:
        """The arrays that are in global memory."""
        return sorted(self.dtypes.keys() - {each.target for each in self.phases[:-1]})


class Needs(NamedTuple):
    """What decides the size of a kernel's shared memory, besides the size of its tile."""

    variant: Variant
    reaches: tuple[Shape, ...]
    """How far each array is read from a voxel that is written, in each dimension."""
    words: int
    """Of the tables."""
    bins: int


class Tile(NamedTuple):
    start: int
    """In bytes of shared memory."""
    halo: Shape
    """What it holds on each side of the result's tile."""
    steps: Shape
    """In voxels, from plane to plane and from row to row."""


class Group(NamedTuple):
    """One launch."""

    needs: Needs
    passes: tuple[Pass, ...]
    buffers: Shape
    """The program's buffer for each array."""
    axes: dict[int, int]
    """The program's axis for each dimension of a tile that a pass reads along."""

    @property
    def variant(self) -> Variant:
        return self.needs.variant


def groups_of(program: Program) -> list[Group]:
    readers = Counter(buffer for each in program.passes for buffer in each.buffers)
    groups, taken = [], set()
    for target, each in reversed(list(enumerate(program.passes, program.inputs))):
        if target in taken:
            continue
        inner = [
            buffer
            for buffer, read in zip(each.buffers, each.reads, strict=True)
            if not read.sees_border and readers[buffer] == 1 and max(read.reach) <= MAX_FUSED_REACH
        ]
        if inner and (group := _tiled(program, target, inner)):
            taken.update(inner)
        else:
            group = _tiled(program, target, ()) or _direct(program, target)
        groups.append(group)
    return groups[::-1]


def _direct(program: Program, target: int) -> Group:
    only = program.passes[target - program.inputs]
    needs = Needs(Variant.direct(only.template), (), 0, _shared_bins(program, only))
    return Group(needs, (only,), (target, *only.buffers), {})


def _tiled(program: Program, target: int, inner: Sequence[int]) -> Group | None:
    """With the passes that write the buffers `inner`. None if they do not suit a tile."""
    passes = tuple(program.passes[buffer - program.inputs] for buffer in (*inner, target))
    axes = sorted({axis for each in passes for read in each.reads for axis in read.axes})
    # The columns are kept for the last axis, whether or not it is read along.
    first = COLUMNS - len(axes) + (len(program.factors) - 1 in axes)
    is_strided = any(operand.is_strided for each in passes for operand in each.template.operands)
    if not axes or first < 0 or is_strided:
        return None
    dimension_of = {axis: dimension for dimension, axis in enumerate(axes, first)}
    buffers, reaches, phases = [target], [(0, 0, 0)], []
    for buffer, each in zip((target, *inner), (passes[-1], *passes[:-1]), strict=True):
        operands = tuple(range(len(buffers), len(buffers) + len(each.buffers)))
        dimensions = tuple(tuple(dimension_of[axis] for axis in read.axes) for read in each.reads)
        phases.append(Phase(each.template, buffers.index(buffer), operands, dimensions))
        buffers += each.buffers
        for own, read in zip(dimensions, each.reads, strict=True):
            reach = dict(zip(own, read.reach, strict=True))
            reaches.append((reach.get(DEPTH, 0), reach.get(ROWS, 0), reach.get(COLUMNS, 0)))
    variant = Variant((*phases[1:], phases[0]))
    words = sum(len(table) for each in passes for table in tables_of(each).values())
    needs = Needs(variant, tuple(reaches), words, _shared_bins(program, passes[-1]))
    if tiles_of(needs, least_sides(needs))[1] > MAX_SHARED_BYTES:
        return None
    return Group(needs, passes, tuple(buffers), dict(enumerate(axes, first)))


def _shared_bins(program: Program, each: Pass) -> int:
    return 0 if each.fill is None else min(program.bins, MAX_SHARED_BINS)


def is_in_words(template: Template, slot: int) -> bool:
    return template.slots[slot].is_table or slot >= MAX_ARGUMENT_SLOTS


def tables_of(each: Pass) -> dict[int, NDArray[np.int64]]:
    """The words of each slot that is no launch argument."""
    tables = {}
    for number, (slot, value) in enumerate(zip(each.template.slots, each.values, strict=True)):
        if is_in_words(each.template, number):
            with np.errstate(over="ignore"):
                raw = np.asarray(value, slot.dtype).tobytes()
            tables[number] = np.frombuffer(raw.ljust(rounded_up(len(raw), 8), b"\0"), np.int64)
    return tables


def least_sides(needs: Needs) -> Shape:
    """The smallest tile that keeps a thread block busy."""
    return (4, 8, 32) if any(reach[DEPTH] for reach in needs.reaches) else (1, 32, 32)


def tiles_of(needs: Needs, sides: Shape) -> tuple[dict[int, Tile], int]:
    """Each array's tile, and the bytes of shared memory. The tables and the bins come first."""
    variant = needs.variant
    tiles = {0: Tile(0, (0, 0, 0), (0, 0))}
    writers = {phase.target: phase for phase in variant.phases}

    def place(array: int, start: int, halo: Shape, shape: Shape) -> int:
        if array in writers:
            shape = writers[array].in_whole_runs(shape)
        size = variant.dtypes[array].itemsize
        if array in variant.packed and shape[COLUMNS] >= WARP:
            row = rounded_up(shape[COLUMNS], PACK_BYTES // size)
        else:
            # With an odd number of banks in a row, threads that go down a column share none.
            bank = max(size, _BANK_BYTES)
            row = (math.ceil(shape[COLUMNS] * size / bank) | 1) * bank // size
        tiles[array] = Tile(start, halo, (shape[ROWS] * row, row))
        return start + rounded_up(shape[DEPTH] * shape[ROWS] * row * size, PACK_BYTES)

    def place_operands(phase: Phase, start: int) -> int:
        halo = tiles[phase.target].halo
        written = phase.in_whole_runs([side + 2 * h for side, h in zip(sides, halo, strict=True)])
        for array in phase.operands:
            reach = needs.reaches[array]
            shape = tuple(side + 2 * r for side, r in zip(written, reach, strict=True))
            start = place(array, start, tuple(map(int.__add__, halo, reach)), shape)
        return start

    # What follows the last phase's operands serves each other phase in turn, and then the result.
    scratch = place_operands(variant.last, rounded_up(8 * (needs.words + needs.bins), PACK_BYTES))
    ends = [place_operands(phase, scratch) for phase in variant.phases[:-1]]
    ends.append(place(0, scratch, (0, 0, 0), sides) if variant.transposes else scratch)
    return tiles, max(ends)


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
