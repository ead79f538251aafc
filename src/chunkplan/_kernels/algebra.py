"""Build nodes, simplifying on the way. No rule changes a value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkplan._kernels.ir import BOOL, INT64, DType, Loop, Node, make, walk

COMPARISONS = ("lt", "le", "eq", "ne")
# Functions that NumPy and the devices round alike, and so that can be worked out ahead.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "fmod": np.fmod,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": lambda a, b: b if b < a else a,
    "max": lambda a, b: b if a < b else a,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "fabs": np.fabs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
}
_LEAVES_UNCHANGED = {
    "add": -0.0,
    "sub": 0,
    "mul": 1,
    "div": 1,
    "pow": 1,
    "or": 0,
    "xor": 0,
    "shl": 0,
    "shr": 0,
}


def const(value: Any, dtype: DType = INT64) -> Node:
    with np.errstate(all="ignore"):
        return make("const", dtype, (), np.asarray(value).astype(dtype).item())


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def parameter(slot: int, dtype: DType) -> Node:
    return make("parameter", dtype, (), slot)


def table(slot: int, dtype: DType, index: Node) -> Node:
    return make("table", dtype, (index,), slot)


def load(operand: int, dtype: DType, *offsets: Node) -> Node:
    is_centre = all(equals(offset, 0) for offset in offsets)
    return make("load", dtype, () if is_centre else offsets, operand)


def equals(node: Node, value: float) -> bool:
    return node.op == "const" and bool(node.detail == value)


def is_lossless(source: DType, target: DType) -> bool:
    """NumPy calls 64-bit integers to float64 safe, though it rounds them."""
    is_rounded = source.kind in "iu" and source.itemsize == 8 and target.kind == "f"
    return bool(np.can_cast(source, target)) and not is_rounded


def cast(node: Node, dtype: DType) -> Node:
    """As in C. A float must be in the range of an integer `dtype`; see `saturate`."""
    node = before_widening(node)
    if node.dtype == dtype:
        return node
    if dtype == BOOL:
        return apply("ne", node, 0)
    if node.op == "const":
        return const(node.dtype.type(node.detail), dtype)
    return make("cast", dtype, (node,))


def saturate(node: Node, dtype: DType) -> Node:
    """The nearest value that `dtype` holds, ties to even. As an integer, NaN is 0."""
    node = before_widening(node)
    if is_lossless(node.dtype, dtype) or (node.dtype.kind in "iu" and dtype.kind == "f"):
        return cast(node, dtype)
    return make("saturate", dtype, (node,))


def before_widening(node: Node) -> Node:
    if node.op == "cast" and is_lossless(node.sources[0].dtype, node.dtype):
        return node.sources[0]
    return node


def bitcast(node: Node, dtype: DType) -> Node:
    if node.op == "const":
        return const(node.dtype.type(node.detail).view(dtype), dtype)
    if node.op == "bitcast" and node.sources[0].dtype == dtype:
        return node.sources[0]
    return make("bitcast", dtype, (node,))


def apply(op: str, *given: Node | float) -> Node:
    """A function of values of one dtype. Plain numbers take that dtype."""
    dtype = next(each.dtype for each in given if isinstance(each, Node))
    sources = tuple(each if isinstance(each, Node) else const(each, dtype) for each in given)
    if any(each.dtype != dtype for each in sources):
        raise TypeError(f"{op} cannot mix {sources}")
    result = BOOL if op in COMPARISONS else dtype
    if op in _FOLDS and all(each.op == "const" for each in sources):
        with np.errstate(all="ignore"):
            return const(_FOLDS[op](*(dtype.type(each.detail) for each in sources)), result)
    simpler = _simpler(op, *sources) if len(sources) == 2 else None
    return simpler or make(op, result, sources)


def _simpler(op: str, a: Node, b: Node) -> Node | None:
    if a.op == "const" and op in ("add", "mul", "and", "or", "xor"):
        a, b = b, a
    if b.op == "const" and op in _LEAVES_UNCHANGED and b is const(_LEAVES_UNCHANGED[op], a.dtype):
        return a
    if op in ("min", "max") and b.op == "const":
        is_real = a.dtype.kind == "f"
        ends = (-math.inf, math.inf) if is_real else (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
        if b.detail == ends[op == "min"]:
            return a
    if a.dtype == BOOL and b.op == "const" and op in ("and", "or"):
        return a if b.detail == (op == "and") else b
    if a is b and op in ("min", "max", "and", "or"):
        return a
    if op == "copysign" and a.op == "fabs" and a.sources[0] is b:
        return b
    return None


def negation(condition: Node) -> Node:
    return apply("xor", condition, TRUE)


def select(condition: Node, chosen: Node | float, other: Node | float) -> Node:
    dtype = next(each.dtype for each in (chosen, other) if isinstance(each, Node))
    a, b = (each if isinstance(each, Node) else const(each, dtype) for each in (chosen, other))
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a is TRUE and b is FALSE:
        return condition
    return make("select", dtype, (condition, a, b))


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
        (low, high), divisor = spans[0], spans[1][0]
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


def rewrite(root: Node, replace: Callable[[Node], Node]) -> Node:
    """A new expression, in which `replace` has had each node, rebuilt from its new sources."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        sources = tuple(new[each] for each in node.sources)
        new[node] = replace(node if sources == node.sources else _rebuilt(node, sources))
    return new[root]


def _rebuilt(node: Node, sources: tuple[Node, ...]) -> Node:
    conversions = {"cast": cast, "saturate": saturate, "bitcast": bitcast}
    if node.op in conversions:
        return conversions[node.op](sources[0], node.dtype)
    if node.op == "select":
        return select(*sources)
    if node.detail is None:
        return apply(node.op, *sources)
    return make(node.op, node.dtype, sources, node.detail)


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
    loop, depth = Loop.of(node), node.detail

    def feeds(each: Node) -> Sequence[Node]:
        if each.op == "carried" and each.detail[0] == depth:
            return [loop.nexts[each.detail[1]]]
        return each.sources[each.op == "call" :] if depth in each.depths else ()

    reached = walk([loop.go_on, *(loop.nexts[i] for i in used)], feeds)
    live = used | {n.detail[1] for n in reached if n.op == "carried" and n.detail[0] == depth}
    firsts, nexts = (
        tuple(each if i in live else FALSE for i, each in enumerate(state))
        for state in (loop.firsts, loop.nexts)
    )
    return loop._replace(firsts=firsts, nexts=nexts).at(depth)
