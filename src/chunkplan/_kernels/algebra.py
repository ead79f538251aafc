"""Build nodes, simplifying on the way. No rule changes a value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkplan._kernels.ir import BOOL, INT64, DType, Node, make, walk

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
