"""Render a template as LLVM IR. Each instruction works on a vector of voxels."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chunkplan._kernels.arithmetic import fold_all, is_finite
from chunkplan._kernels.cpu import machine, tiling
from chunkplan._kernels.cpu.machine import (
    ENTRY,
    I1,
    I8,
    I32,
    I64,
    Value,
    register_bytes,
    scalar_type,
)
from chunkplan._kernels.cpu.tiling import MAX_LANES, PATCH_ROWS
from chunkplan._kernels.ir import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    TRUE,
    DType,
    Loop,
    Node,
    apply,
    bitcast,
    cast,
    const,
    equals,
    negation,
    outer_sources,
    rewrite,
    select,
    walk,
)
from chunkplan._kernels.program import Template
from chunkplan._kernels.render import Renderer

# --- exp, log, pow and hypot of float32 vectors, which the C library would take a lane at a time.
#
# They are series in float64, good to about 1e-9, so nearly every result is correctly rounded.

_BITS = np.dtype(np.uint64)
_FRACTION_BITS = 52
_BIAS = 1023
# The low bits of a float64 this large are a whole number.
_WHOLE = 2.0**_FRACTION_BITS
# Past these, exp is 0 or infinite as a float32.
_MIN_EXPONENT = -110.0
_MAX_EXPONENT = 100.0
_BASES = {"exp": math.e, "exp2": 2, "log": math.e, "log2": 2, "log10": 10}


def vectorised(node: Node) -> Node:
    if node.dtype != FLOAT32:
        return node
    if node.op == "pow":
        return _power(node)
    if node.op == "hypot":
        return _hypot(node)
    if node.op not in _BASES:
        return node
    x = cast(node.sources[0], FLOAT64)
    factor = math.log(_BASES[node.op])
    if node.op.startswith("exp"):
        return cast(_exp(apply("mul", x, factor)), FLOAT32)
    return cast(apply("mul", _log(x), 1 / factor), FLOAT32)


def _hypot(node: Node) -> Node:
    """Windows has no hypotf. In float64 the squares are exact, and neither overflow nor vanish."""
    a, b = (apply("mul", x, x) for x in (cast(each, FLOAT64) for each in node.sources))
    is_infinite = apply("or", apply("eq", a, math.inf), apply("eq", b, math.inf))
    return cast(select(is_infinite, math.inf, apply("sqrt", apply("add", a, b))), FLOAT32)


def _bits(value: float) -> int:
    return int(struct.unpack("Q", struct.pack("d", value))[0])


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    """In pairs, so that few steps wait for one another."""
    terms = [const(each, FLOAT64) for each in coefficients]
    while len(terms) > 1:
        pairs = (apply("fma", b, x, a) for a, b in zip(terms[::2], terms[1::2], strict=False))
        terms = [*pairs, *terms[len(terms) // 2 * 2 :]]
        x = apply("mul", x, x)
    return terms[0]


def _exp(x: Node) -> Node:
    x = apply("min", apply("max", x, _MIN_EXPONENT), _MAX_EXPONENT)
    rounder = 1.5 * _WHOLE + _BIAS
    twos = apply("fma", x, 1 / math.log(2), rounder)
    rest = apply("fma", apply("sub", twos, rounder), -math.log(2), x)
    scale = bitcast(apply("shl", bitcast(twos, _BITS), _FRACTION_BITS), FLOAT64)
    return apply("mul", _series(rest, [1 / math.factorial(n) for n in range(9)]), scale)


def _log(x: Node) -> Node:
    """x is 2^twos times a number near 1, whose log is 2 atanh of `ratio`."""
    root = _bits(math.sqrt(0.5))
    bits = apply("add", bitcast(x, _BITS), _bits(1.0) - root)
    biased = bitcast(apply("or", apply("shr", bits, _FRACTION_BITS), _bits(_WHOLE)), FLOAT64)
    near = bitcast(apply("add", apply("and", bits, 2**_FRACTION_BITS - 1), root), FLOAT64)
    ratio = apply("div", apply("sub", near, 1), apply("add", near, 1))
    series = _series(apply("mul", ratio, ratio), [2 / n for n in range(1, 13, 2)])
    log = apply(
        "fma", apply("sub", biased, _WHOLE + _BIAS), math.log(2), apply("mul", ratio, series)
    )
    at_zero_or_below = select(apply("eq", x, 0), const(-math.inf, FLOAT64), math.nan)
    return select(apply("lt", 0, x), select(apply("lt", x, math.inf), log, x), at_zero_or_below)


def _power(node: Node) -> Node:
    base, exponent = node.sources
    if exponent.varies:
        return _any_power(base, exponent)
    # A square root is several times faster, and NumPy takes it too. A loop of 0 or 1 turns is a
    # branch, and carrying the base keeps the power from being moved out of it.
    turns = cast(apply("ne", exponent, 0.5), INT64)
    depth = max(node.depths, default=-1) + 1
    firsts = (base, apply("sqrt", base))
    return fold_all(depth, turns, firsts, lambda s, _: (s[0], _any_power(s[0], exponent)))[1]


def _any_power(base: Node, exponent: Node) -> Node:
    size = apply("fabs", base)
    half = apply("mul", exponent, 0.5)
    log = apply("mul", _log(cast(size, FLOAT64)), cast(exponent, FLOAT64))
    is_one = apply("or", apply("eq", size, 1), apply("eq", exponent, 0))
    result = select(is_one, 1, cast(_exp(log), FLOAT32))
    is_whole = apply("eq", apply("rint", exponent), exponent)
    is_odd = apply("and", is_whole, apply("ne", apply("rint", half), half))
    has_no_root = apply(
        "and", apply("and", apply("lt", base, 0), is_finite(base)), negation(is_whole)
    )
    return select(has_no_root, math.nan, select(is_odd, apply("copysign", result, base), result))


# --- Render a template as LLVM IR. Each instruction works on a vector of voxels.
#
# Vectors are explicit because LLVM will not vectorise around a loop whose length is a launch
# argument. A voxel's bits cannot depend on its place in a row, since no scalar code finishes one.
#
# A vector is usually a run of one row. Where a filter's taps lie along the rows' own axis, it is a
# *patch* of a few rows instead. Each turn of the filter's loop then loads one new row, and takes
# the others from the turn before. A kernel holds each such version, and a launch takes the first
# that suits it.

# Bytes per value. Several registers' worth hide the latency of each step, unless many values
# are alive at once, or one slow lane can hold up the rest.
_WIDE = 128
_DIVERGING = 64
_NARROW = 32
_MAX_LOADS_WHEN_WIDE = 12
# Patches double the code, and save little where loads are a small part of it.
_MAX_NODES_FOR_PATCHES = 40
# The radii of Gaussians of sigma 1, 1.5 and 2. All are in one kernel, so an edit compiles nothing.
_UNROLLED_TURNS = (4, 6, 8)


def llvm_source(template: Template, root: Node) -> str:
    """`root` is the template's, lowered. The kernel's first integer is its frame's address."""
    return _Llvm(template, rewrite(root, vectorised)).source()


class _Version(NamedTuple):
    """One copy of the loops over voxels."""

    height: int
    width: int
    """A vector's rows, and the lanes of each."""
    turns: int = 0
    """If the filter's loop is unrolled. With one row, its taps then lie along that row."""


class _Window(NamedTuple):
    """A load in a loop, which moves by one voxel a turn along its only direction."""

    load: Node
    slope: int
    value: Node
    """The load, or its cast, so that a voxel is converted once."""


def _diverges(loop: Loop) -> bool:
    return loop.turns.varies or loop.gate is not TRUE or loop.go_on is not TRUE


def _slope(node: Node, depth: int) -> int | None:
    """What each turn of the loop at `depth` adds to an offset, if that is plain to see."""
    if depth not in node.depths:
        return 0
    if node.op == "index":
        return 1
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.op)
    slopes = [_slope(each, depth) for each in node.sources] if signs else [None]
    if signs is None or None in slopes:
        return None
    return sum(sign * (slope or 0) for sign, slope in zip(signs, slopes, strict=True))


def _windows(node: Node) -> list[_Window]:
    depth = node.detail
    inside = list(walk(Loop.of(node).nexts, lambda n: n.sources if depth in n.depths else ()))
    casts = {each.sources[0]: each for each in inside if each.op == "cast"}
    return [
        _Window(each, slope, casts.get(each, each))
        for each in inside
        if each.op == "load" and len(each.sources) == 1 and each.depths == {depth}
        if (slope := _slope(each.sources[0], depth)) in (1, -1)
    ]


class _Array(NamedTuple):
    """An array's words in the frame."""

    address: Value
    strides: Sequence[Value]
    """To the next plane, row and column."""
    directions: Sequence[Value]


class _Llvm(Renderer):
    def source(self) -> str:
        module = ir.Module()
        function = ir.Function(module, machine.PROTOTYPE, ENTRY)
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        self._values: dict[str, Value] = {}
        self._read_frame(builder.inttoptr(function.args[2], I64.as_pointer()))
        self.write_constants()
        nodes = [node for node in walk([self.root]) if node.varies and node.op != "accumulate"]
        self._windows = {loop: _windows(loop) for loop in self._loops_for_patches(nodes)}
        self._slid = sorted({w.load.detail for each in self._windows.values() for w in each})
        for version in self._versions(nodes):
            with builder.if_then(self._suits(version)):
                self._write_planes(version)
        self._write_planes(_Version(1, self._row_lanes()))
        return str(module)

    def _versions(self, nodes: Sequence[Node]) -> Iterator[_Version]:
        """The faster ways through a filter, for the launches that allow them."""
        if not self._slid:
            return
        lanes = register_bytes() // max(node.dtype.itemsize for node in nodes)
        loop, *others = self._windows
        if not others and Loop.of(loop).turns.op == "parameter":
            for turns in _UNROLLED_TURNS:
                yield _Version(PATCH_ROWS, lanes, turns)
                yield _Version(1, self._row_lanes(), turns)
        yield _Version(PATCH_ROWS, lanes)

    def _row_lanes(self) -> int:
        nodes = [n for n in walk([self.template.root]) if n.varies and n.op != "accumulate"]
        size = _WIDE
        if any(_diverges(Loop.of(node)) for node in nodes if node.op == "loop"):
            size = _DIVERGING
        is_paired = any(operand.is_paired for operand in self.template.operands)
        if is_paired or sum(node.op == "load" for node in nodes) > _MAX_LOADS_WHEN_WIDE:
            size = _NARROW
        return min(size // max((node.dtype.itemsize for node in nodes), default=1), MAX_LANES)

    def _loops_for_patches(self, nodes: Sequence[Node]) -> list[Node]:
        loops = [node for node in nodes if node.op == "loop"]
        if (
            len(nodes) > _MAX_NODES_FOR_PATCHES
            or self.root.op == "accumulate"
            or any(operand.is_strided for operand in self.template.operands)
            or any(node.op in ("call", "table") for node in nodes)
            or any(loop.detail or _diverges(Loop.of(loop)) for loop in loops)
        ):
            return []
        return loops

    def _suits(self, version: _Version) -> Value:
        tests = [self._apply("le", I64(version.width), self._columns)]
        tests.append(self._apply("le", I64(version.height), self._rows))
        for operand in self._slid:
            array = self._arrays[operand + 1]
            step = array.strides[1] if version.height > 1 else self._column_stride(operand + 1)
            tests.append(self._apply("eq", array.directions[0], step))
        if version.turns:
            (loop,) = self._windows
            tests.append(self._apply("eq", *self._written(Loop.of(loop).turns), I64(version.turns)))
        return functools.reduce(self._builder.and_, tests)

    def _read_frame(self, frame: Value) -> None:
        builder = self._builder

        def word(position: int) -> Value:
            return builder.load(builder.gep(frame, [I64(position)]))

        self._planes, self._rows, self._columns = (word(tiling.COUNTS + i) for i in range(3))
        self._slots = builder.inttoptr(word(tiling.SLOTS), I8.as_pointer())
        count = 1 + len(self.template.operands)
        position = tiling.ADDRESSES + count
        self._arrays = []
        for i, directions in enumerate((0, *(o.directions for o in self.template.operands))):
            address = builder.inttoptr(word(tiling.ADDRESSES + i), I8.as_pointer())
            own = [word(position + j) for j in range(3 + directions)]
            self._arrays.append(_Array(address, own[:3], own[3:]))
            position += len(own)

    def _write_planes(self, version: _Version) -> None:
        """The loops over voxels, and the kernel's end."""
        builder = self._builder
        self._version = version
        self._height = height = version.height
        self._width = width = version.width
        self.names = self.names.new_child()
        if version.turns:
            (loop,) = self._windows
            self._bind(Loop.of(loop).turns, I64(version.turns))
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
                    self._moved(start, [x], [self._column_stride(i)])
                    for i, start in enumerate(starts)
                ]
                self._write_vector(column, x)
        builder.ret(I32(0))
        self.names = self.names.parents

    def _write_vector(self, column: Value, x: Value) -> None:
        """It starts at `x`, and the one before it ended at `column`."""
        builder = self._builder
        is_reduction = self.root.op == "accumulate"
        first = builder.sub(column, x) if is_reduction else I64(0)
        self._alive = machine.lanes_between(
            builder, first, builder.sub(self._columns, x), self._width
        )
        if is_reduction:
            self._accumulate()
        else:
            self._store(self._spread(*self._written(self.root)))

    def _column_stride(self, array: int) -> Value:
        if array == 0:
            return I64(self.root.dtype.itemsize * (self.root.op != "accumulate"))
        operand = self.template.operands[array - 1]
        if operand.is_strided and not operand.is_paired:
            return self._arrays[array].strides[2]
        return I64(operand.dtype.itemsize * (1 + operand.is_paired))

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
        written = self._written(*self.root.sources)
        for places, amounts in zip(written[::2], written[1::2], strict=True):
            scalar = getattr(amounts.type, "element", amounts.type)
            neutral = scalar(0 if fold == "add" else -(2 ** (scalar.width - 1)))
            amounts = self._apply("select", self._alive, amounts, neutral)
            if machine.lanes_of(places):
                pairs = [
                    [builder.extract_element(each, I32(lane)) for each in (places, amounts)]
                    for lane in range(self._width)
                ]
            else:
                how = "add" if fold == "add" else "smax"
                name = f"llvm.vector.reduce.{how}.{machine.suffix(amounts.type)}"
                pairs = [[places, machine.call_named(builder, name, scalar, [amounts])]]
            for place, amount in pairs:
                pointer = builder.gep(bins, [place])
                folded = self._apply(fold, builder.load(pointer), builder.sext(amount, I64))
                builder.store(folded, pointer)

    def assign(self, name: str, node: Node, sources: list[str]) -> None:
        self._values[name] = self._value(node, [self._values[each] for each in sources])

    def _value(self, node: Node, sources: list[Value]) -> Value:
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

        if not (lanes := machine.lanes_of(index)):
            return entry(index)
        return self._collected(
            [entry(builder.extract_element(index, I32(i))) for i in range(lanes)]
        )

    def _load(self, node: Node, offsets: Sequence[Value], row: int) -> Value:
        """One row of a vector."""
        builder = self._builder
        operand = self.template.operands[node.detail]
        array = self._arrays[node.detail + 1]
        is_second = operand.is_paired and bool(offsets) and equals(node.sources[-1], 1)
        offsets = offsets[:-1] if operand.is_paired else offsets
        directions = array.directions
        if node.detail in self._slid and self._height > 1:
            directions = [array.strides[1]]
        elif node.detail in self._slid and self._version.turns:
            # With constant offsets, neighbouring registers share their loads.
            directions = [self._column_stride(node.detail + 1)]
        place = self._moved(self._at[node.detail + 1], offsets, directions)
        place = self._moved(place, [I64(row)], [array.strides[1]]) if row else place
        if operand.is_strided and not operand.is_paired:
            steps = (builder.mul(array.strides[2], I64(lane)) for lane in range(self._width))
            return self._collected([self._fetch(place, node.dtype, step) for step in steps])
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

    def write_loop(self, name: str, node: Node) -> None:
        loop = Loop.of(node)
        firsts = [self._spread(each) for each in self._written(*loop.firsts)]
        if _diverges(loop):
            lasts = self._write_diverging(name, node, firsts)
        else:
            lasts = self._write_counted(name, node, firsts)
        self._values.update({f"{name}_{i}": value for i, value in enumerate(lasts)})

    def _write_counted(self, name: str, node: Node, firsts: list[Value]) -> Sequence[Value]:
        builder = self._builder
        (turns,) = self._written(Loop.of(node).turns)
        windows = self._windows[node] if self._height > 1 else []
        kept = self._height - 1
        rows = [row for window in windows for row in self._first_rows(window, node, turns)]

        def step(state: Sequence[Value]) -> list[Value]:
            turn = state[0]
            self._enter(name, node, turn, state[1 : 1 + len(firsts)])
            handed_on = []
            for i, window in enumerate(windows):
                old = state[1 + len(firsts) + i * kept :][:kept]
                (offset,) = self._written(*window.load.sources)
                if window.slope > 0:
                    patch = [*old, self._window_row(window, offset, kept)]
                else:
                    patch = [self._window_row(window, offset, 0), *old]
                handed_on += patch[1:] if window.slope > 0 else patch[:-1]
                self._bind(window.value, machine.joined(builder, patch))
            nexts = self._leave(name, node)[1:]
            return [builder.add(turn, I64(1)), *map(self._spread, nexts), *handed_on]

        def goes_on(state: Sequence[Value]) -> Value:
            return builder.icmp_signed("<", state[0], turns)

        state: Sequence[Value] = [I64(0), *firsts, *rows]
        for _ in range(self._version.turns):
            state = step(state)
        if not self._version.turns:
            state = machine.repeat(builder, state, goes_on, step)
        return state[1 : 1 + len(firsts)]

    def _first_rows(self, window: _Window, loop: Node, turns: Value) -> list[Value]:
        """All but the row that the first turn loads. With no turns, any rows that exist."""
        first = rewrite(window.load.sources[0], lambda n: const(0) if n.op == "index" else n)
        has_turns = self._builder.icmp_signed(">", turns, I64(0))
        offset = self._builder.select(has_turns, *self._written(first), I64(0))
        rows = range(self._height)[:-1] if window.slope > 0 else range(self._height)[1:]
        return [self._window_row(window, offset, row) for row in rows]

    def _window_row(self, window: _Window, offset: Value, row: int) -> Value:
        vector = self._load(window.load, [offset], row)
        return vector if window.value is window.load else self._value(window.value, [vector])

    def _write_diverging(self, name: str, node: Node, firsts: list[Value]) -> Sequence[Value]:
        """Lanes that have left the loop keep their values until the last one leaves."""
        builder = self._builder
        turns, gate = self._written(Loop.of(node).turns, Loop.of(node).gate)
        outer = self._alive

        def still_in(alive: Value, condition: Value, turn: Value) -> Value:
            has_turn = self._apply("lt", turn, turns)
            return builder.and_(
                builder.and_(alive, self._spread(condition)), self._spread(has_turn)
            )

        def step(state: Sequence[Value]) -> list[Value]:
            turn, alive, *olds = state
            self._alive = alive
            self._enter(name, node, turn, olds)
            go_on, *nexts = self._leave(name, node)
            self._alive = outer
            kept = [self._apply("select", alive, *pair) for pair in zip(nexts, olds, strict=True)]
            turn = builder.add(turn, I64(1))
            return [turn, still_in(alive, go_on, turn), *kept]

        def goes_on(state: Sequence[Value]) -> Value:
            bits = builder.bitcast(state[1], ir.IntType(self._width))
            return builder.icmp_unsigned("!=", bits, bits.type(0))

        state = [I64(0), still_in(outer, gate, I64(0)), *firsts]
        return machine.repeat(builder, state, goes_on, step)[2:]

    def _enter(self, name: str, node: Node, turn: Value, state: Sequence[Value]) -> None:
        """Open the scope of one turn."""
        self.names = self.names.new_child()
        self._values[f"{name}_turn"] = turn
        self._values.update({f"{name}_{i}": value for i, value in enumerate(state)})
        if self._height > 1:
            # Windows need the turn before the rest is written.
            for each in walk(Loop.of(node).nexts, outer_sources):
                if each.op == "index":
                    self._bind(each, turn)

    def _leave(self, name: str, node: Node) -> list[Value]:
        """Write the turn and close its scope. It returns `go_on` and the next values."""
        names = self.turn_of(name, node, f"{name}_turn")
        self.names = self.names.parents
        return [self._values[each] for each in names]

    def _bind(self, node: Node, value: Value) -> None:
        self.names[node] = self.fresh()
        self._values[self.names[node]] = value

    def _written(self, *nodes: Node) -> list[Value]:
        return [self._values[name] for name in self.write(*nodes)]

    def _apply(self, op: str, *values: Value) -> Value:
        """An op of signed integers, or a select."""
        return machine.apply(self._builder, op, INT64, values)

    def _spread(self, value: Value) -> Value:
        return machine.splat(self._builder, value, self._height * self._width)

    def _moved(self, pointer: Value, counts: Sequence[Value], strides: Sequence[Value]) -> Value:
        for count, stride in zip(counts, strides, strict=False):
            pointer = self._builder.gep(pointer, [self._builder.mul(count, stride)])
        return pointer

    def _fetch(self, pointer: Value, dtype: DType, byte: Value) -> Value:
        builder = self._builder
        stored: Any = I8 if dtype == BOOL else scalar_type(dtype)
        place = builder.bitcast(builder.gep(pointer, [byte]), stored.as_pointer())
        value = builder.load(place, align=1)
        return builder.trunc(value, I1) if dtype == BOOL else value

    def _collected(self, scalars: Sequence[Value]) -> Value:
        vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, value in enumerate(scalars):
            vector = self._builder.insert_element(vector, value, I32(lane))
        return vector
