"""Decide which passes share a launch, and what each thread computes. No shape has a say in it.

A pass that reads neighbours goes tile by tile, with its inputs in shared memory. The passes of a
separable filter that come just before it can be computed into those tiles too. Any other pass,
and one that reaches too far for a tile, reads global memory directly.

In a tile a thread computes a *run* of adjacent voxels, which share their loops. What a loop reads
moves by one voxel each turn, so it is kept in registers as a window, and a turn loads one voxel for
the whole run. Each voxel still takes the IR's operations in the IR's order, except in folds whose
grouping can change no bit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels import render
from chunkplan._kernels.arithmetic import extreme
from chunkplan._kernels.ir import DType, Loop, Node, carried, const, fold, make, rewrite, walk
from chunkplan._kernels.program import TEMPLATES_KEPT, Pass, Program, Template
from chunkplan._kernels.render import rounded_up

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
MAX_RUN = 8
# These two keep a run in registers, and quick to compile.
_MAX_RUN_NODES = 1200
_MAX_WINDOWS = 4

_Combine: TypeAlias = Callable[[Node, Node], Node]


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
        """Return what it computes to cover a box. The voxels past the box's end are never used."""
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
        return self.last.template.is_reduction

    @property
    def transposes(self) -> bool:
        """Whether the result goes through a tile, so that it is stored along its rows."""
        return self.is_tiled and self.last.goes_down_columns and not self.is_reduction

    @functools.cached_property
    def key(self) -> str:
        """A name that is equal, in every process, for variants that have the same source."""
        places = [each[1:] for each in self.phases] if self.is_tiled else ""
        return f"{'; '.join(p.template.key for p in self.phases)}{places}{' wide' * self.is_wide}"

    @functools.cached_property
    def dtypes(self) -> dict[int, DType]:
        """The dtype of each array."""
        return {0: self.last.template.root.dtype} | {
            array: operand.dtype
            for phase in self.phases
            for array, operand in zip(phase.operands, phase.template.operands, strict=True)
        }

    @functools.cached_property
    def packed(self) -> list[int]:
        """The arrays whose tiles are filled 16 bytes at a time, where their rows are aligned."""
        phases = (each for each in self.phases if not each.goes_down_columns)
        return [array for each in phases for array in each.operands if array in self.stored]

    @functools.cached_property
    def stored(self) -> list[int]:
        """The arrays that are in global memory."""
        return sorted(self.dtypes.keys() - {each.target for each in self.phases[:-1]})


class Needs(NamedTuple):
    """What decides the size of a kernel's shared memory, besides the size of its tile."""

    variant: Variant
    reaches: tuple[Shape, ...]
    """How far each array is read from a voxel that is written, in each dimension."""
    words: int
    """The length of the tables."""
    bins: int


class Tile(NamedTuple):
    """An array's part of a thread block's shared memory."""

    start: int
    """Where it starts, in bytes of shared memory."""
    halo: Shape
    """What it holds on each side of the result's tile."""
    steps: Shape
    """The voxels from plane to plane and from row to row."""


class Group(NamedTuple):
    """The passes that share one launch."""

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
    """Split a program into its launches, in order."""
    readers = Counter(buffer for each in program.passes for buffer in each.buffers)
    groups = []
    taken = set()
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
    """Group a pass with those that write the buffers `inner`, if they suit a tile."""
    passes = tuple(program.passes[buffer - program.inputs] for buffer in (*inner, target))
    axes = sorted({axis for each in passes for read in each.reads for axis in read.axes})
    # The columns are kept for the last axis, whether or not it is read along.
    first = COLUMNS - len(axes) + (len(program.factors) - 1 in axes)
    is_strided = any(operand.is_strided for each in passes for operand in each.template.operands)
    if not axes or first < 0 or is_strided:
        return None
    dimension_of = {axis: dimension for dimension, axis in enumerate(axes, first)}
    buffers = [target]
    reaches = [(0, 0, 0)]
    phases = []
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
    """Return the words of each slot that is no launch argument."""
    return {i: each.words_of(i) for i in range(len(each.values)) if is_in_words(each.template, i)}


def least_sides(needs: Needs) -> Shape:
    """Return the smallest tile that keeps a thread block busy."""
    return (4, 8, 32) if any(reach[DEPTH] for reach in needs.reaches) else (1, 32, 32)


def tiles_of(needs: Needs, sides: Shape) -> tuple[dict[int, Tile], int]:
    """Return each array's tile, and the bytes of shared memory. Tables and bins come first."""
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


# Runs


class RunningFold(NamedTuple):
    """A minimum, a maximum or a sum of integers, over adjacent voxels."""

    loop: Node
    combine: _Combine
    first: Node
    """The first of the voxels. Each of the loop's turns takes one more."""

    @property
    def turns(self) -> Node:
        return Loop.of(self.loop).turns


@functools.lru_cache(TEMPLATES_KEPT)
def run_length(template: Template) -> int:
    """Return the number of voxels in a run, which is 1 where they could take different paths."""
    nodes = list(walk([template.root]))
    if any(node.op == "call" or (node.op == "loop" and Loop.of(node).diverges) for node in nodes):
        return 1
    length = MAX_RUN
    while length > 1 and length * len(nodes) > _MAX_RUN_NODES:
        length //= 2
    return length


def in_tile(root: Node, dimensions: Sequence[Shape]) -> Node:
    """Rewrite an expression so that each load has an offset for each of a tile's dimensions.

    `dimensions` has that of each direction of each operand.
    """

    def replace(node: Node) -> Node:
        if node.op != "load":
            return node
        offsets = dict(zip(dimensions[node.detail], node.sources, strict=False))
        sources = tuple(offsets.get(dimension, const(0)) for dimension in range(3))
        return make("load", node.dtype, sources, node.detail)

    return rewrite(root, replace)


def running_folds(root: Node, along: int) -> list[RunningFold]:
    found = []
    for node in walk([root]):
        if node.op != "loop" or node.depths or len((loop := Loop.of(node)).firsts) != 1:
            continue
        (first,) = loop.firsts
        state = carried(node.detail, 0, loop.firsts[0].dtype)
        combines: list[_Combine] = [functools.partial(extreme, op) for op in ("min", "max")]
        if first.dtype.kind in "iu":
            combines.append(operator.add)
        for value in render.sliding_voxels(loop, along):
            if first.dtype.kind in "iuf" and _follows(value, first, node.detail, along):
                matching = (each for each in combines if each(state, value) is loop.nexts[0])
                found += [RunningFold(node, combine, first) for combine in matching]
    return found


def run_of(
    root: Node, length: int, along: int, folds: Sequence[RunningFold] = ()
) -> Sequence[Node]:
    """Return the root of each voxel of a run. `folds` must take at least `length - 1` turns."""
    if length == 1:
        return [root]
    shared = {each.loop: _running(each, length, along) for each in folds}
    lanes: dict[Node, Sequence[Node]] = {}
    for node in walk([root]):
        if node in shared:
            lanes[node] = shared[node]
        elif node.op == "load":
            lanes[node] = [_moved(node, along, const(lane)) for lane in range(length)]
        elif node.op == "carried":
            depth, position = node.detail
            lanes[node] = [carried(depth, position * length + i, node.dtype) for i in range(length)]
        elif node.op == "loop":
            lanes[node] = [_shared_loop(node, lanes, along)]
        elif node.op == "result" and node.sources[0] in shared:
            lanes[node] = shared[node.sources[0]]
        elif node.op == "result":
            loop = tuple(lanes[node.sources[0]])
            start = node.detail * length
            lanes[node] = [make("result", node.dtype, loop, start + i) for i in range(length)]
        else:
            lanes[node] = [
                make(node.op, node.dtype, tuple(lanes[s][lane] for s in node.sources), node.detail)
                for lane in range(length)
            ]
    return lanes[root]


def _shared_loop(node: Node, lanes: dict[Node, Sequence[Node]], along: int) -> Node:
    loop = Loop.of(node)
    depth = node.detail
    firsts = list(chain.from_iterable(lanes[each] for each in loop.firsts))
    shifts: list[Node] = []
    held: dict[Node, Node] = {}
    for value, slope in list(render.sliding_voxels(loop, along).items())[:_MAX_WINDOWS]:
        *behind, newest = lanes[value][::slope]
        window = [carried(depth, len(firsts) + i, value.dtype) for i in range(len(behind))]
        firsts += [render.at_first_turn(each, depth) for each in behind]
        shifts += [*window[1:], newest]
        held.update(zip(behind, window, strict=True))
    nexts = _replaced([each for old in loop.nexts for each in lanes[old]], depth, held)
    return loop._replace(firsts=tuple(firsts), nexts=(*nexts, *shifts)).node()


def _running(folded: RunningFold, length: int, along: int) -> list[Node]:
    """Use van Herk's method: fold the voxels that every box has once, and then both ends."""
    combine = folded.combine
    turns = folded.turns

    def voxel(*steps: Node) -> Node:
        return _moved(folded.first, along, *steps)

    def take(so_far: Node, turn: Node) -> Node:
        return combine(so_far, voxel(const(length), turn))

    middle = fold(0, turns - (length - 1), voxel(const(length - 1)), take)
    before = (voxel(const(i)) for i in reversed(range(length - 1)))
    *suffixes, whole = accumulate(before, lambda later, v: combine(v, later), initial=middle)
    prefixes = accumulate((voxel(turns, const(i)) for i in range(1, length)), combine)
    return [whole, *map(combine, reversed(suffixes), prefixes)]


def _follows(value: Node, first: Node, depth: int, along: int) -> bool:
    """Say whether the voxels that a loop reads as `value` come after `first`, one by one."""
    load = render.load_of(value)
    start = render.load_of(first)
    if start.op != "load" or (load.detail, value.dtype) != (start.detail, first.dtype):
        return False
    turn = next(each for each in walk([load]) if each.op == "index" and depth in each.depths)
    expected = _moved(start, along, const(1), turn)
    return list(map(render.terms, load.sources)) == list(map(render.terms, expected.sources))


def _moved(voxel: Node, along: int, *steps: Node) -> Node:
    if voxel.op == "cast":
        return make("cast", voxel.dtype, (_moved(voxel.sources[0], along, *steps),))
    offsets = list(voxel.sources)
    offsets[along] = sum(steps, offsets[along])
    return make("load", voxel.dtype, tuple(offsets), voxel.detail)


def _replaced(roots: Sequence[Node], depth: int, new: dict[Node, Node]) -> list[Node]:
    """Replace nodes inside one loop only, since another at that depth may have the same nodes."""
    new = dict(new)
    for node in walk(roots, lambda n: n.sources if depth in n.depths and n not in new else ()):
        if node not in new and depth in node.depths:
            sources = tuple(new.get(each, each) for each in node.sources)
            new[node] = make(node.op, node.dtype, sources, node.detail)
    return [new.get(root, root) for root in roots]
