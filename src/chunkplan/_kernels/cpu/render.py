"""Render a template as LLVM IR in which each instruction works on a vector of voxels.

Vectors are explicit because LLVM will not vectorise around a loop whose length is a launch
argument. A voxel's bits cannot depend on its place in a row, since no scalar code finishes one.

A vector is usually a run of one row. Where a filter's taps lie along the rows' own axis, it is a
*patch* of a few rows instead. Each turn of the filter's loop then loads one new row, and takes
the others from the turn before. A kernel holds each such version, and a launch takes the first
that suits it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from chunkplan._kernels.arithmetic import vectorised
from chunkplan._kernels.cpu import machine, tiling
from chunkplan._kernels.cpu.machine import I1, I8, I32, I64, Value, scalar_type
from chunkplan._kernels.ir import BOOL, INT64, DType, Loop, Node, equals, rewrite, walk
from chunkplan._kernels.program import Template
from chunkplan._kernels.render import Renderer, at_first_turn, load_of, lowered, sliding_voxels

# The size of a vector. Several registers' worth hide the latency of each step, unless many values
# are alive at once, or one slow lane can hold up the rest.
_WIDE_BYTES = 128
_DIVERGING_BYTES = 64
_NARROW_BYTES = 32
_MAX_LOADS_WHEN_WIDE = 12
# Patches double the code, and save little where loads are a small part of it.
_MAX_NODES_FOR_PATCHES = 40
# The radii of Gaussians of sigma 1, 1.5 and 2. All are in one kernel, so an edit compiles nothing.
_UNROLLED_TURNS = (4, 6, 8)


def llvm_source(template: Template) -> str:
    """Return a kernel whose first integer is the address of its frame: see `tiling.py`."""
    return _Llvm(template).source()


class _Version(NamedTuple):
    """One copy of the loops over voxels."""

    height: int
    width: int
    """A vector's rows, and the lanes of each."""
    turns: int = 0
    """The turns of the filter's loop, if it is unrolled. With one row, its taps lie along that."""


class _Array(NamedTuple):
    """An array's words in the frame."""

    address: Value
    strides: Sequence[Value]
    """The bytes to the next plane, row and column."""
    directions: Sequence[Value]


class _Llvm(Renderer[Value]):
    def __init__(self, template: Template) -> None:
        super().__init__(rewrite(lowered(template.root), vectorised))
        self._template = template
        self._builder = machine.new_kernel()

    def source(self) -> str:
        builder = self._builder
        self._read_frame(builder.inttoptr(builder.function.args[2], I64.as_pointer()))
        self.write_constants()
        nodes = _varying(self.root)
        self._windows = {node: _windows(Loop.of(node)) for node in self._loops_for_patches(nodes)}
        self._sliding = sorted({load_of(v).detail for each in self._windows.values() for v in each})
        """The operands that have windows."""
        for version in self._versions(nodes):
            with builder.if_then(self._suits(version)), self.scope():
                self._write_planes(version)
        self._write_planes(_Version(1, self._row_lanes()))
        return str(builder.module)

    def _versions(self, nodes: Sequence[Node]) -> Iterator[_Version]:
        """Yield the faster ways through a filter, for the launches that allow them."""
        if not self._sliding:
            return
        lanes = machine.register_bytes() // max(node.dtype.itemsize for node in nodes)
        loop, *others = self._windows
        if not others and Loop.of(loop).turns.op == "parameter":
            for turns in _UNROLLED_TURNS:
                yield _Version(tiling.PATCH_ROWS, lanes, turns)
                yield _Version(1, self._row_lanes(), turns)
        yield _Version(tiling.PATCH_ROWS, lanes)

    def _row_lanes(self) -> int:
        nodes = _varying(self._template.root)
        size = _WIDE_BYTES
        if any(Loop.of(node).diverges for node in nodes if node.op == "loop"):
            size = _DIVERGING_BYTES
        is_paired = any(operand.is_paired for operand in self._template.operands)
        if is_paired or sum(node.op == "load" for node in nodes) > _MAX_LOADS_WHEN_WIDE:
            size = _NARROW_BYTES
        return min(
            size // max((node.dtype.itemsize for node in nodes), default=1), tiling.MAX_LANES
        )

    def _loops_for_patches(self, nodes: Sequence[Node]) -> list[Node]:
        loops = [node for node in nodes if node.op == "loop"]
        if (
            len(nodes) > _MAX_NODES_FOR_PATCHES
            or self._template.is_reduction
            or any(operand.is_strided for operand in self._template.operands)
            or any(node.op in ("call", "table") for node in nodes)
            or any(loop.detail or Loop.of(loop).diverges for loop in loops)
        ):
            return []
        return loops

    def _suits(self, version: _Version) -> Value:
        tests = [self._apply("le", I64(version.width), self._columns)]
        tests.append(self._apply("le", I64(version.height), self._rows))
        for operand in self._sliding:
            array = self._arrays[operand + 1]
            step = array.strides[1] if version.height > 1 else self._column_stride(operand + 1)
            tests.append(self._apply("eq", array.directions[0], step))
        if version.turns:
            (loop,) = self._windows
            tests.append(self._apply("eq", *self.write(Loop.of(loop).turns), I64(version.turns)))
        return functools.reduce(self._builder.and_, tests)

    def _read_frame(self, frame: Value) -> None:
        builder = self._builder

        def word(position: int) -> Value:
            return builder.load(builder.gep(frame, [I64(position)]))

        self._planes, self._rows, self._columns = (word(tiling.COUNTS + i) for i in range(3))
        self._slots = builder.inttoptr(word(tiling.SLOTS), I8.as_pointer())
        count = 1 + len(self._template.operands)
        position = tiling.ADDRESSES + count
        self._arrays = []
        for i, directions in enumerate((0, *(o.directions for o in self._template.operands))):
            address = builder.inttoptr(word(tiling.ADDRESSES + i), I8.as_pointer())
            own = [word(position + j) for j in range(3 + directions)]
            self._arrays.append(_Array(address, own[:3], own[3:]))
            position += len(own)

    def _write_planes(self, version: _Version) -> None:
        """Write the loops over voxels, and the kernel's end."""
        builder = self._builder
        self._version = version
        self._height = height = version.height
        self._width = width = version.width
        if version.turns:
            (loop,) = self._windows
            self.values[Loop.of(loop).turns] = I64(version.turns)
        # The last vector overlaps the one before, rather than passing the end.
        last_row = builder.sub(self._rows, I64(height))
        last_column = self._apply("max", builder.sub(self._columns, I64(width)), I64(0))
        with (
            machine.counting(builder, self._planes) as z,
            machine.counting(builder, self._rows, height) as row,
        ):
            y = self._apply("min", row, last_row) if height > 1 else row
            starts = [self._moved(a.address, (z, y), a.strides[:2]) for a in self._arrays]
            with machine.counting(builder, self._columns, width) as column:
                x = self._apply("min", column, last_column)
                self._at = [
                    self._moved(p, [x], [self._column_stride(i)]) for i, p in enumerate(starts)
                ]
                self._write_vector(column, x)
        builder.ret(I32(0))

    def _write_vector(self, column: Value, x: Value) -> None:
        """Write the vector that starts at `x`. The one before it ended at `column`."""
        builder = self._builder
        first = builder.sub(column, x) if self._template.is_reduction else I64(0)
        last = builder.sub(self._columns, x)
        self._alive = machine.lanes_between(builder, first, last, self._width)
        if self._template.is_reduction:
            self._accumulate()
        else:
            self._store(self._spread(*self.write(self.root)))

    def _column_stride(self, array: int) -> Value:
        stride = tiling.column_stride(self._template, array)
        return self._arrays[array].strides[2] if stride is None else I64(stride)

    def _store(self, vector: Value) -> None:
        builder = self._builder
        if self._height == 1:
            machine.store_up_to(builder, vector, self._at[0], self._columns)
            return
        for k in range(self._height):
            picks = range(k * self._width, (k + 1) * self._width)
            row = machine.shuffle(builder, vector, vector, picks)
            place = self._moved(self._at[0], [I64(k)], [self._arrays[0].strides[1]])
            builder.store(row, builder.bitcast(place, row.type.as_pointer()), align=1)

    def _accumulate(self) -> None:
        """Fold the signed values of the live lanes into int64 bins: one bin, or one each."""
        builder = self._builder
        fold = self.root.detail
        bins = builder.bitcast(self._at[0], I64.as_pointer())
        written = self.write(*self.root.sources)
        for places, amounts in zip(written[::2], written[1::2], strict=True):
            scalar = getattr(amounts.type, "element", amounts.type)
            neutral = scalar(0 if fold == "add" else -(2 ** (scalar.width - 1)))
            amounts = self._apply("select", self._alive, amounts, neutral)
            if machine.lane_count(places):
                pairs = [*zip(*(machine.lanes(builder, v) for v in (places, amounts)), strict=True)]
            else:
                how = "add" if fold == "add" else "smax"
                name = f"llvm.vector.reduce.{how}.{machine.suffix(amounts.type)}"
                pairs = [(places, machine.call_named(builder, name, scalar, [amounts]))]
            for place, amount in pairs:
                pointer = builder.gep(bins, [place])
                folded = self._apply(fold, builder.load(pointer), builder.sext(amount, I64))
                builder.store(folded, pointer)

    def write_node(self, node: Node, sources: list[Value]) -> Value:
        builder = self._builder
        scalar = scalar_type(node.dtype)
        if node.op == "const":
            if node.dtype == BOOL:
                return I1(int(node.detail))
            bits = int(np.array(node.detail, node.dtype).view(f"i{node.dtype.itemsize}"))
            return builder.bitcast(ir.IntType(8 * node.dtype.itemsize)(bits), scalar)
        if node.op == "parameter":
            return self._fetch(self._slots, node.dtype, I64(8 * node.detail))
        if node.op == "table":
            return self._look_up(node, sources[0])
        if node.op == "load":
            rows = range(self._height)
            return machine.joined(builder, [self._load(node, sources, k) for k in rows])
        if node.op == "cast":
            return machine.cast(builder, sources[0], node.sources[0].dtype, node.dtype)
        if node.op == "bitcast":
            return builder.bitcast(sources[0], machine.shaped_like(sources[0], scalar))
        return machine.apply(builder, node.op, node.sources[-1].dtype, sources)

    def _look_up(self, node: Node, index: Value) -> Value:
        builder = self._builder
        start = self._fetch(self._slots, INT64, I64(8 * node.detail))
        first = self._moved(self._slots, [start], [I64(8)])

        def entry(number: Value) -> Value:
            return self._fetch(first, node.dtype, builder.mul(number, I64(node.dtype.itemsize)))

        if not machine.lane_count(index):
            return entry(index)
        return machine.vector_of(builder, [entry(each) for each in machine.lanes(builder, index)])

    def _load(self, node: Node, offsets: Sequence[Value], row: int) -> Value:
        """Load one row of a vector."""
        builder = self._builder
        operand = self._template.operands[node.detail]
        array = self._arrays[node.detail + 1]
        is_second = operand.is_paired and bool(offsets) and equals(node.sources[-1], 1)
        offsets = offsets[:-1] if operand.is_paired else offsets
        directions = list(array.directions)
        if node.detail in self._sliding and self._height > 1:
            directions[0] = array.strides[1]
        elif node.detail in self._sliding and self._version.turns:
            # With constant offsets, neighbouring registers share their loads.
            directions[0] = self._column_stride(node.detail + 1)
        place = self._moved(self._at[node.detail + 1], offsets, directions)
        place = self._moved(place, [I64(row)], [array.strides[1]]) if row else place
        if operand.is_strided and not operand.is_paired:
            steps = (builder.mul(array.strides[2], I64(lane)) for lane in range(self._width))
            return machine.vector_of(builder, [self._fetch(place, node.dtype, s) for s in steps])
        kind = ir.VectorType(scalar_type(node.dtype), self._width * (1 + operand.is_paired))
        vector = builder.load(builder.bitcast(place, kind.as_pointer()), align=1)
        if not operand.is_paired:
            return vector
        if node.dtype.itemsize > 2:
            return machine.shuffle(builder, vector, vector, range(is_second, kind.count, 2))
        # As halves of wider integers, they need no shuffle to be widened. The first is the low one.
        wide = ir.IntType(16 * node.dtype.itemsize)
        pairs = builder.bitcast(vector, ir.VectorType(wide, self._width))
        halves = builder.lshr(pairs, self._spread(wide(is_second * wide.width // 2)))
        return builder.trunc(halves, machine.shaped_like(halves, kind.element))

    def write_loop(self, node: Node) -> Sequence[Value]:
        loop = Loop.of(node)
        firsts = [self._spread(each) for each in self.write(*loop.firsts)]
        if loop.diverges:
            return self._write_diverging(loop, firsts)
        return self._write_counted(loop, firsts, self._windows[node] if self._height > 1 else {})

    def _write_counted(
        self, loop: Loop, firsts: list[Value], windows: dict[Node, int]
    ) -> Sequence[Value]:
        """Write a loop whose state is its turn, its carried values, and each window's old rows."""
        builder = self._builder
        (turns,) = self.write(loop.turns)
        kept = self._height - 1
        rows = [row for each in windows.items() for row in self._first_rows(*each, turns)]

        def step(state: Sequence[Value]) -> list[Value]:
            turn = state[0]
            handed_on = []
            with self.turn(loop, turn, state[1:]):
                for i, (voxel, slope) in enumerate(windows.items()):
                    old = state[1 + len(firsts) + i * kept :][:kept]
                    (offset,) = self.write(*load_of(voxel).sources)
                    new = self._window_row(voxel, offset, kept if slope > 0 else 0)
                    patch = [*old, new] if slope > 0 else [new, *old]
                    handed_on += patch[1:] if slope > 0 else patch[:-1]
                    self.values[voxel] = machine.joined(builder, patch)
                nexts = self.write(*loop.nexts)
            return [builder.add(turn, I64(1)), *map(self._spread, nexts), *handed_on]

        state: Sequence[Value] = [I64(0), *firsts, *rows]
        for _ in range(self._version.turns):
            state = step(state)
        if not self._version.turns:
            state = machine.repeat(builder, state, lambda s: self._apply("lt", s[0], turns), step)
        return state[1 : 1 + len(firsts)]

    def _first_rows(self, voxel: Node, slope: int, turns: Value) -> list[Value]:
        """Load all but the row that the first turn loads. With no turns, any rows will do."""
        has_turns = self._builder.icmp_signed(">", turns, I64(0))
        (first,) = self.write(at_first_turn(load_of(voxel).sources[0], 0))
        offset = self._builder.select(has_turns, first, I64(0))
        rows = range(self._height)[:-1] if slope > 0 else range(self._height)[1:]
        return [self._window_row(voxel, offset, row) for row in rows]

    def _window_row(self, voxel: Node, offset: Value, row: int) -> Value:
        vector = self._load(load_of(voxel), [offset], row)
        return vector if voxel.op == "load" else self.write_node(voxel, [vector])

    def _write_diverging(self, loop: Loop, firsts: list[Value]) -> Sequence[Value]:
        """Write a loop in which lanes that have left keep their values until the last leaves."""
        builder = self._builder
        turns, gate = self.write(loop.turns, loop.gate)
        outer = self._alive

        def still_in(alive: Value, condition: Value, turn: Value) -> Value:
            has_turn = self._apply("lt", turn, turns)
            return self._apply("and", self._apply("and", alive, condition), has_turn)

        def step(state: Sequence[Value]) -> list[Value]:
            turn, alive, *olds = state
            self._alive = alive
            with self.turn(loop, turn, olds):
                go_on, *nexts = self.write(loop.go_on, *loop.nexts)
            self._alive = outer
            kept = [self._apply("select", alive, *pair) for pair in zip(nexts, olds, strict=True)]
            turn = builder.add(turn, I64(1))
            return [turn, still_in(alive, go_on, turn), *kept]

        def goes_on(state: Sequence[Value]) -> Value:
            bits = builder.bitcast(state[1], ir.IntType(self._width))
            return builder.icmp_unsigned("!=", bits, bits.type(0))

        state = [I64(0), still_in(outer, gate, I64(0)), *firsts]
        return machine.repeat(builder, state, goes_on, step)[2:]

    def _apply(self, op: str, *values: Value) -> Value:
        """Write an op of signed integers, or a select."""
        return machine.apply(self._builder, op, INT64, values)

    def _spread(self, value: Value) -> Value:
        return machine.splat(self._builder, value, self._height * self._width)

    def _moved(self, pointer: Value, counts: Sequence[Value], strides: Sequence[Value]) -> Value:
        for count, stride in zip(counts, strides, strict=False):
            pointer = self._builder.gep(pointer, [self._builder.mul(count, stride)])
        return pointer

    def _fetch(self, pointer: Value, dtype: DType, byte: Value) -> Value:
        builder = self._builder
        stored = I8 if dtype == BOOL else scalar_type(dtype)
        place = builder.bitcast(builder.gep(pointer, [byte]), stored.as_pointer())
        value = builder.load(place, align=1)
        return builder.trunc(value, I1) if dtype == BOOL else value


def _varying(root: Node) -> list[Node]:
    return [node for node in walk([root]) if node.varies and node.op != "accumulate"]


def _windows(loop: Loop) -> dict[Node, int]:
    """Return the sliding voxels that have only one direction, with their steps."""
    return {v: step for v, step in sliding_voxels(loop, 0).items() if len(load_of(v).sources) == 1}
