"""The IR: immutable, interned nodes that give one voxel's value, simplified as they are built."""

from __future__ import annotations

import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

# --- The IR: immutable, interned nodes that give one voxel's value.
#
# Equal expressions are the same object, so common subexpressions merge, and a value that nothing
# uses is not part of any expression.
#
# =========== ================================== ==================================================
# op          sources; detail                    value ===========
# ================================== ================================================== const
# ; a number parameter   ; slot                             a launch argument table       index;
# slot                        an entry of an array that is a launch argument load        an offset
# per direction; operand   a voxel of an input loop        count, gate, go_on, firsts, nexts; runs
# while the gate, and then go_on, is true             depth index       ; depth, most turns or None
# the turn of the loop at that depth, from 0 carried     ; depth, position                  a value
# that a loop hands from turn to turn result      loop; position                     that value
# after the loop call        body, arguments; name              the body's value. It numbers its
# loops afresh argument    ; position, whether it varies accumulate  bin, value, ...; "add" or "max"
# folds each value into an int64 bin; only at a root =========== ==================================
# ==================================================
#
# Every other op is a function of its sources. Integers wrap, and nothing traps.

_T = TypeVar("_T")
DType: TypeAlias = np.dtype[Any]
BOOL, UINT8, INT32, INT64 = (np.dtype(name) for name in ("bool", "uint8", "int32", "int64"))
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")

_OF_ONE = "exp exp2 expm1 log log2 log10 log1p cbrt erf erfc tgamma lgamma"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
C_FUNCTIONS = dict.fromkeys(f"{_OF_ONE} {_TRIGONOMETRY}".split(), 1) | dict.fromkeys(
    ("pow", "atan2", "hypot"), 2
)
"""The ops that come from a device's C library, and how many values each takes."""

# A call's arguments are bound outside all of its loops.
_ARGUMENT_DEPTH = -1


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    op: str
    dtype: DType
    sources: tuple[Node, ...]
    detail: Any
    digest: bytes
    """Equal only for equal expressions, in every process."""
    depths: frozenset[int]
    """The enclosing loops whose turn it depends on."""
    varies: bool
    """False if it is surely the same for all voxels."""

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.digest.hex()[:6]}>"


class Loop(NamedTuple):
    """A loop node's sources, by name."""

    turns: Node
    gate: Node
    go_on: Node
    firsts: tuple[Node, ...]
    nexts: tuple[Node, ...]

    @classmethod
    def of(cls, node: Node) -> Loop:
        turns, gate, go_on, *state = node.sources
        half = len(state) // 2
        return cls(turns, gate, go_on, tuple(state[:half]), tuple(state[half:]))

    def at(self, depth: int) -> Node:
        sources = (self.turns, self.gate, self.go_on, *self.firsts, *self.nexts)
        return make("loop", BOOL, sources, depth)


_interned: weakref.WeakValueDictionary[bytes, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(op: str, dtype: DType, sources: tuple[Node, ...] = (), detail: Any = None) -> Node:
    """The node exactly as given. `algebra.apply` simplifies first."""
    text = f"{op} {dtype.kind}{dtype.itemsize} {detail!r} {len(sources)} ".encode()
    digest = hashlib.blake2b(text + b"".join(s.digest for s in sources), digest_size=16).digest()
    with _interning:
        if (node := _interned.get(digest)) is None:
            depths, varies = _dependence(op, sources, detail)
            node = _interned[digest] = Node(op, dtype, sources, detail, digest, depths, varies)
    return node


def _dependence(op: str, sources: tuple[Node, ...], detail: Any) -> tuple[frozenset[int], bool]:
    if op in ("index", "carried"):
        return frozenset({detail[0]}), op == "carried"
    if op == "argument":
        return frozenset({_ARGUMENT_DEPTH}), detail[1]
    depths = frozenset[int]().union(*(each.depths for each in sources[op == "call" :]))
    if op == "loop":
        depths -= {detail}
    return depths, op in ("load", "loop", "call") or any(each.varies for each in sources)


def outer_sources(node: Node) -> tuple[Node, ...]:
    """Its sources, less the body of a call, which is a scope of its own."""
    return node.sources[node.op == "call" :]


def walk(
    roots: Iterable[Node], sources_of: Callable[[Node], Iterable[Node]] = lambda node: node.sources
) -> Iterator[Node]:
    return sources_first(roots, sources_of)


def sources_first(roots: Iterable[_T], sources_of: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """Each item once, after its sources. It does not recurse, so chains may be any length."""
    seen: set[_T] = set()
    stack: list[tuple[_T | None, Iterator[_T]]] = [(None, iter(roots))]
    while stack:
        item, remaining = stack[-1]
        if (source := next((each for each in remaining if each not in seen), None)) is not None:
            seen.add(source)
            stack.append((source, iter(sources_of(source))))
        else:
            stack.pop()
            if item is not None:
                yield item


# --- Build nodes, simplifying on the way. No rule changes a value.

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


TRUE = const(True, BOOL)
FALSE = const(False, BOOL)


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
