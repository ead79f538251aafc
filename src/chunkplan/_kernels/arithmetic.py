"""Loops and NumPy's arithmetic, spelled in ops that mean the same on every device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from chunkplan._kernels.ir import (
    FALSE,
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
    make,
    negation,
    outer_sources,
    rewrite,
    select,
    walk,
)

# --- Build loops, bound their counters, and prune what they carry.


def index(depth: int, turns: Node) -> Node:
    span = bounds(turns)
    return make("index", INT64, (), (depth, span and span[1]))


def carried(depth: int, position: int, dtype: DType) -> Node:
    return make("carried", dtype, (), (depth, position))


def results(loop: Loop, depth: int) -> list[Node]:
    if loop.gate is FALSE or (loop.turns.op == "const" and loop.turns.detail <= 0):
        return list(loop.firsts)
    node = loop.at(depth)
    return [
        first if each is carried(depth, i, first.dtype) else make("result", first.dtype, (node,), i)
        for i, (first, each) in enumerate(zip(loop.firsts, loop.nexts, strict=True))
    ]


def fold(depth: int, turns: Node, first: Node, step: Callable[[Node, Node], Node]) -> Node:
    """A loop that carries one value: ``value = step(value, turn)``."""
    return fold_all(depth, turns, [first], lambda state, turn: [step(state[0], turn)])[0]


def fold_all(
    depth: int,
    turns: Node,
    firsts: Sequence[Node],
    step: Callable[[Sequence[Node], Node], Sequence[Node]],
) -> list[Node]:
    state = [carried(depth, i, first.dtype) for i, first in enumerate(firsts)]
    nexts = tuple(step(state, index(depth, turns)))
    return results(Loop(turns, TRUE, TRUE, tuple(firsts), nexts), depth)


def fold_box(
    depth: int,
    sides: Sequence[Node],
    firsts: Sequence[Node],
    step: Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]],
    turns: Sequence[Node] = (),
) -> Sequence[Node]:
    """A loop per side, nested: ``state = step(state, turns)``."""
    if not sides:
        return step(firsts, turns)

    def inner(state: Sequence[Node], turn: Node) -> Sequence[Node]:
        return fold_box(depth + 1, sides[1:], state, step, (*turns, turn))

    return fold_all(depth, sides[0], firsts, inner)


def bounds(node: Node) -> tuple[int, int] | None:
    """The least and the most that an integer can be, if constants alone decide that."""
    known: dict[Node, tuple[int, int]] = {}
    for each in walk([node]):
        spans = [known[source] for source in each.sources]
        if each.dtype != INT64 or (span := _bounds(each, spans)) is None:
            return None
        if max(map(abs, span)) >= 2**62:
            return None
        known[each] = span
    return known[node]


def _bounds(node: Node, spans: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    if node.op == "const":
        return node.detail, node.detail
    if node.op == "index" and node.detail[1] is not None:
        return 0, max(node.detail[1] - 1, 0)
    if node.op == "neg":
        return -spans[0][1], -spans[0][0]
    if node.op in ("quotient", "fmod") and spans[0][0] >= 0 and 0 < spans[1][0] == spans[1][1]:
        (low, high) = spans[0]
        divisor = spans[1][0]
        return (0, divisor - 1) if node.op == "fmod" else (low // divisor, high // divisor)
    monotone: dict[str, Callable[[int, int], int]] = {
        "add": int.__add__,
        "sub": int.__sub__,
        "mul": int.__mul__,
        "min": min,
        "max": max,
    }
    if node.op not in monotone:
        return None
    corners = [monotone[node.op](a, b) for a in spans[0] for b in spans[1]]
    return min(corners), max(corners)


def without_dead_state(root: Node) -> Node:
    """Stop loops from carrying values that nothing uses."""
    while True:
        used: dict[Node, set[int]] = {}
        for node in walk([root]):
            if node.op == "result":
                used.setdefault(node.sources[0], set()).add(node.detail)
        stale = next((loop for loop in used if _pruned(loop, used[loop]) is not loop), None)
        if stale is None:
            return root
        root = _replaced(root, stale, _pruned(stale, used[stale]))


def _replaced(root: Node, old: Node, new: Node) -> Node:
    return rewrite(root, lambda node: new if node is old else node)


def _pruned(node: Node, used: set[int]) -> Node:
    loop = Loop.of(node)
    depth = node.detail

    def feeds(each: Node) -> Sequence[Node]:
        if each.op == "carried" and each.detail[0] == depth:
            return [loop.nexts[each.detail[1]]]
        return outer_sources(each) if depth in each.depths else ()

    reached = walk([loop.go_on, *(loop.nexts[i] for i in used)], feeds)
    live = used | {n.detail[1] for n in reached if n.op == "carried" and n.detail[0] == depth}
    firsts, nexts = (
        tuple(each if i in live else FALSE for i, each in enumerate(state))
        for state in (loop.firsts, loop.nexts)
    )
    return loop._replace(firsts=firsts, nexts=nexts).at(depth)


# --- NumPy's arithmetic, spelled out in ops that mean the same on every device.

_MAX_POWER_BY_PRODUCTS = 4


def real_for(dtype: DType) -> DType:
    """The dtype that arithmetic on such voxels gives."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def exact_real_for(dtype: DType) -> DType:
    """The dtype that it works in: float32 would round wide integers before they are subtracted."""
    return FLOAT32 if dtype.itemsize <= 2 or dtype == FLOAT32 else FLOAT64


def signed_like(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def is_nan(a: Node) -> Node:
    return apply("ne", a, a)


def is_finite(a: Node) -> Node:
    return apply("lt", apply("fabs", a), math.inf)


def extreme(op: str, a: Node, b: Node) -> Node:
    """The op "min" or "max", but NaN if either is. By itself it passes only a NaN `a` on."""
    if a.dtype.kind != "f" or a is b:
        return apply(op, a, b)
    if not a.varies:
        a, b = b, a
    if (b.sources[0] if b.op == "cast" else b).op == "parameter":
        # A NaN is never passed as a parameter: it is written into a variant of its own.
        return apply(op, a, b)
    # All ones is a NaN. With a select here, LLVM would no longer see a min or max instruction.
    bits = bitcast(apply(op, a, b), signed_like(a.dtype))
    return bitcast(apply("or", bits, apply("neg", cast(is_nan(b), bits.dtype))), a.dtype)


def floor_and_remainder(a: Node, b: Node) -> tuple[Node, Node]:
    """``a // b`` and ``a % b``. Integers divided by zero give zeros."""
    if a.dtype.kind == "f":
        rest = apply("fmod", a, b)
        whole = apply("rint", apply("div", apply("sub", a, rest), b))
        whole = select(apply("eq", b, 0), apply("div", a, b), whole)
        rest = select(apply("eq", rest, 0), apply("copysign", rest, b), rest)
    elif b.op == "const" and b.detail > 0 and (span := bounds(a)) is not None:
        # Shifted above zero, C's rounding is Python's, and the result's bounds can be found.
        shift = max(-(span[0] // b.detail), 0)
        above = apply("add", a, shift * b.detail)
        return apply("sub", apply("quotient", above, b), shift), apply("fmod", above, b)
    else:
        # Dividing by 0 traps, and so does dividing the least integer by -1.
        is_unsafe = apply("or", apply("eq", b, 0), apply("eq", b, -1))
        divisor = select(is_unsafe, 1, b)
        rest = apply("fmod", a, divisor)
        whole = select(is_unsafe, apply("mul", a, b), apply("quotient", a, divisor))
    differs = apply("xor", apply("lt", rest, 0), apply("lt", b, 0))
    is_over = apply("and", apply("ne", rest, 0), differs)
    return (
        select(is_over, apply("sub", whole, 1), whole),
        select(is_over, apply("add", rest, b), rest),
    )


def power(base: Node, exponent: Node) -> Node:
    if equals(exponent, 0.5):
        return apply("sqrt", base)
    if any(equals(exponent, n) for n in range(2, _MAX_POWER_BY_PRODUCTS + 1)):
        return whole_power(base, int(exponent.detail))
    return apply("pow", base, exponent)


def whole_power(base: Node, exponent: int) -> Node:
    if exponent == 0:
        return const(1, base.dtype)
    half = whole_power(base, exponent // 2)
    square = apply("mul", half, half)
    return apply("mul", square, base) if exponent % 2 else square


def shifted(op: str, a: Node, count: Node) -> Node:
    """The op "shl" or "shr", by any count; C defines only those below the width."""
    last = 8 * a.dtype.itemsize - 1
    is_inside = apply("and", apply("le", 0, count), apply("le", count, last))
    moved = apply(op, a, select(is_inside, count, last))
    return moved if op == "shr" else select(is_inside, moved, 0)


def saturated(a: Node, dtype: DType) -> Node:
    """What a "saturate" node means."""
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return cast(select(is_finite(a), apply("min", apply("max", a, -most), most), a), dtype)
    limits = np.iinfo(dtype)
    if a.dtype.kind != "f":
        own = np.iinfo(a.dtype)
        low = max(limits.min, own.min)
        high = min(limits.max, own.max)
        return cast(apply("min", apply("max", a, low), high), dtype)
    # The greatest integer may be no float, but the power of two just above it is one.
    beyond = float(limits.max + 1)
    whole = apply("max", apply("rint", a), float(limits.min))
    fits = apply("lt", whole, beyond)
    inside = cast(select(fits, whole, 0), dtype)
    return select(apply("le", beyond, whole), limits.max, inside)


def order_key(a: Node) -> Node:
    """A signed integer that sorts as `a` does, with NaN last. A float 0 has the key 0."""
    signed = signed_like(a.dtype)
    limits = np.iinfo(signed)
    if a.dtype.kind == "u":
        return apply("xor", cast(a, signed), limits.min)
    if a.dtype.kind == "i":
        return a
    return select(negation(is_nan(a)), _mirrored(bitcast(a, signed)), limits.max)


def float_from_key(key: Node) -> Node:
    return bitcast(_mirrored(key), np.dtype(f"f{key.dtype.itemsize}"))


def value_from_key(key: int, dtype: DType) -> int | float:
    limits = np.iinfo(signed_like(dtype))
    if dtype.kind != "f":
        return key - limits.min if dtype.kind == "u" else key
    bits = np.array(key ^ limits.max if key < 0 else key, limits.dtype)
    return float(bits.view(dtype))


def _mirrored(bits: Node) -> Node:
    """Negative floats grow downwards as their bits grow."""
    sign = apply("shr", bits, 8 * bits.dtype.itemsize - 1)
    return apply("xor", bits, apply("and", sign, np.iinfo(bits.dtype).max))
