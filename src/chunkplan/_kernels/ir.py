"""The IR: immutable, interned nodes that give one voxel's value.

Equal expressions are the same object, so common subexpressions merge. Nodes are simplified as
they are built, and no rule changes a value. These ops have a meaning of their own:

    op          sources; detail                     value
    const       ; the number
    parameter   ; slot                              a launch argument
    table       index; slot                         an entry of an array that is a launch argument
    load        an offset per direction; operand    a voxel of an input
    loop        the fields of a `Loop`; depth
    index       ; depth, max turns or None          the turn of the loop at that depth, from 0
    carried     ; depth, position                   a value that a loop hands from turn to turn
    result      loop; position                      that value after the loop
    call        body, arguments; name               the body's value; it numbers its loops afresh
    argument    ; position, whether it varies       an argument of the enclosing call
    accumulate  bin, value, ...; "add" or "max"     folds each value into an int64 bin, at a root

Every other op is a function of its sources. Integers wrap, and nothing traps.
"""

from __future__ import annotations

import hashlib
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

_T = TypeVar("_T")
DType: TypeAlias = np.dtype[Any]
BOOL = np.dtype("bool")
UINT8 = np.dtype("uint8")
INT32 = np.dtype("int32")
INT64 = np.dtype("int64")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")

_OF_ONE = "exp exp2 expm1 log log2 log10 log1p cbrt erf erfc tgamma lgamma"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
C_FUNCTIONS = dict.fromkeys(f"{_OF_ONE} {_TRIGONOMETRY}".split(), 1)
"""The ops that come from a device's C library, and how many values each takes."""
C_FUNCTIONS |= {"pow": 2, "atan2": 2, "hypot": 2}

_COMPARISONS = ("lt", "le", "eq", "ne")
# NumPy and the devices round these alike, so on constants they can be worked out ahead.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "xor", *_COMPARISONS)},
    **{op: getattr(np, op) for op in ("fmod", "fabs", "sqrt", "floor", "ceil", "trunc", "rint")},
    "div": np.divide,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": min,
    "max": max,
}
_IDENTITIES = {
    "add": -0.0,
    **dict.fromkeys(("sub", "or", "xor", "shl", "shr"), 0),
    **dict.fromkeys(("mul", "div", "pow"), 1),
}
# A call's arguments are bound outside all of its loops.
_ARGUMENT_DEPTH = -1

_interned: weakref.WeakValueDictionary[bytes, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def _operator(op: str, *, is_reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    return (lambda a, b: apply(op, b, a)) if is_reflected else (lambda a, b: apply(op, a, b))


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """An expression. Operators build further nodes, but ``==`` is identity: use `eq` and `ne`."""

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

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", is_reflected=True)
    __ge__ = _operator("le", is_reflected=True)
    eq = _operator("eq")
    ne = _operator("ne")
    at_least = _operator("max")
    at_most = _operator("min")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its kernel runs; use select")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.digest.hex()[:6]}>"


def make(op: str, dtype: DType, sources: tuple[Node, ...] = (), detail: Any = None) -> Node:
    """Return the node exactly as it is given. The functions below simplify first."""
    text = f"{op} {dtype.kind}{dtype.itemsize} {detail!r} {len(sources)} ".encode()
    digest = hashlib.blake2b(text + b"".join(s.digest for s in sources), digest_size=16).digest()
    with _interning:
        if (node := _interned.get(digest)) is None:
            depths, varies = _dependence(op, sources, detail)
            node = _interned[digest] = Node(op, dtype, sources, detail, digest, depths, varies)
    return node


def _dependence(op: str, sources: tuple[Node, ...], detail: Any) -> tuple[frozenset[int], bool]:
    """Return a node's `depths` and `varies`."""
    if op in ("index", "carried"):
        return frozenset({detail[0]}), op == "carried"
    if op == "argument":
        return frozenset({_ARGUMENT_DEPTH}), detail[1]
    depths = frozenset[int]().union(*(each.depths for each in sources[op == "call" :]))
    if op == "loop":
        depths -= {detail}
    return depths, op in ("load", "loop", "call") or any(each.varies for each in sources)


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
    """Say whether a cast keeps every value. NumPy calls int64 to float64 safe, but it rounds."""
    is_rounded = source.kind in "iu" and source.itemsize == 8 and target.kind == "f"
    return bool(np.can_cast(source, target)) and not is_rounded


def cast(node: Node, dtype: DType) -> Node:
    """Convert as C does. A float must be in the range of an integer `dtype`; see `saturate`."""
    node = before_widening(node)
    if node.dtype == dtype:
        return node
    if dtype == BOOL:
        return node.ne(0)
    if node.op == "const":
        return const(node.dtype.type(node.detail), dtype)
    return make("cast", dtype, (node,))


def saturate(node: Node, dtype: DType) -> Node:
    """Return the nearest value that `dtype` holds, ties to even. As an integer, NaN is 0."""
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
    """Apply an op to values of one dtype. Plain numbers take that dtype."""
    dtype = next(each.dtype for each in given if isinstance(each, Node))
    sources = tuple(each if isinstance(each, Node) else const(each, dtype) for each in given)
    if any(each.dtype != dtype for each in sources):
        raise TypeError(f"{op} cannot mix {sources}")
    result = BOOL if op in _COMPARISONS else dtype
    if op in _FOLDS and all(each.op == "const" for each in sources):
        with np.errstate(all="ignore"):
            return const(_FOLDS[op](*(dtype.type(each.detail) for each in sources)), result)
    simpler = _simpler(op, *sources) if len(sources) == 2 else None
    return make(op, result, sources) if simpler is None else simpler


def _simpler(op: str, a: Node, b: Node) -> Node | None:
    if a.op == "const" and op in ("add", "mul", "and", "or", "xor"):
        a, b = b, a
    if b.op == "const" and op in _IDENTITIES and b is const(_IDENTITIES[op], a.dtype):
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


# Walking and rewriting


def walk(
    roots: Iterable[_T], sources_of: Callable[[_T], Iterable[_T]] = operator.attrgetter("sources")
) -> Iterator[_T]:
    """Yield each item once, after its sources. It does not recurse, so chains may be any length."""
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


def outer_sources(node: Node) -> tuple[Node, ...]:
    """Return a node's sources, less the body of a call, which is a scope of its own."""
    return node.sources[node.op == "call" :]


def rewrite(root: Node, replace: Callable[[Node], Node]) -> Node:
    """Rebuild an expression from its leaves up, passing each rebuilt node through `replace`."""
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


# Loops


class Loop(NamedTuple):
    """A loop node's parts by name. It takes up to `turns` turns, where `gate` is true."""

    depth: int
    turns: Node
    gate: Node
    go_on: Node
    """Worked out in each turn. Where it is false, that turn is the last."""
    firsts: tuple[Node, ...]
    nexts: tuple[Node, ...]
    """The carried values before the first turn, and after each turn."""

    @classmethod
    def of(cls, node: Node) -> Loop:
        turns, gate, go_on, *state = node.sources
        half = len(state) // 2
        return cls(node.detail, turns, gate, go_on, tuple(state[:half]), tuple(state[half:]))

    @property
    def diverges(self) -> bool:
        """Whether voxels may take different numbers of turns."""
        return self.turns.varies or self.gate is not TRUE or self.go_on is not TRUE

    def node(self) -> Node:
        sources = (self.turns, self.gate, self.go_on, *self.firsts, *self.nexts)
        return make("loop", BOOL, sources, self.depth)

    def results(self) -> list[Node]:
        """Return the carried values after the last turn."""
        if self.gate is FALSE or (self.turns.op == "const" and self.turns.detail <= 0):
            return list(self.firsts)
        node = self.node()
        results = list(self.firsts)
        for i, first in enumerate(self.firsts):
            if self.nexts[i] is not carried(self.depth, i, first.dtype):
                results[i] = make("result", first.dtype, (node,), i)
        return results

    def sources_inside(self, node: Node) -> tuple[Node, ...]:
        """Return the sources of a node that changes from turn to turn, and none of any other."""
        return outer_sources(node) if self.depth in node.depths else ()


def index(depth: int, turns: Node) -> Node:
    span = bounds(turns)
    return make("index", INT64, (), (depth, span and span[1]))


def carried(depth: int, position: int, dtype: DType) -> Node:
    return make("carried", dtype, (), (depth, position))


def fold(depth: int, turns: Node, first: Node, step: Callable[[Node, Node], Node]) -> Node:
    """Build a loop that carries one value: ``value = step(value, turn)``."""
    return fold_all(depth, turns, [first], lambda state, turn: [step(state[0], turn)])[0]


def fold_all(
    depth: int,
    turns: Node,
    firsts: Sequence[Node],
    step: Callable[[Sequence[Node], Node], Sequence[Node]],
) -> list[Node]:
    """Build a loop that carries several values: ``state = step(state, turn)``."""
    state = [carried(depth, i, first.dtype) for i, first in enumerate(firsts)]
    nexts = tuple(step(state, index(depth, turns)))
    return Loop(depth, turns, TRUE, TRUE, tuple(firsts), nexts).results()


def fold_box(
    depth: int,
    sides: Sequence[Node],
    firsts: Sequence[Node],
    step: Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]],
    turns: Sequence[Node] = (),
) -> Sequence[Node]:
    """Build nested loops, one for each side: ``state = step(state, turns)``."""
    if not sides:
        return step(firsts, turns)

    def inner(state: Sequence[Node], turn: Node) -> Sequence[Node]:
        return fold_box(depth + 1, sides[1:], state, step, (*turns, turn))

    return fold_all(depth, sides[0], firsts, inner)


def bounds(node: Node) -> tuple[int, int] | None:
    """Return the least and the most that an integer can be, if constants alone decide that."""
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
        low, high = spans[0]
        divisor = spans[1][0]
        return (0, divisor - 1) if node.op == "fmod" else (low // divisor, high // divisor)
    if node.op not in ("add", "sub", "mul", "min", "max"):
        return None
    corners = [_FOLDS[node.op](a, b) for a in spans[0] for b in spans[1]]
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
    """Return the loop with FALSE in place of each value that the `used` ones do not depend on."""
    loop = Loop.of(node)

    def is_carried(each: Node) -> bool:
        return each.op == "carried" and each.detail[0] == loop.depth

    def feeds(each: Node) -> Sequence[Node]:
        return [loop.nexts[each.detail[1]]] if is_carried(each) else loop.sources_inside(each)

    reached = walk([loop.go_on, *(loop.nexts[i] for i in used)], feeds)
    live = used | {each.detail[1] for each in reached if is_carried(each)}
    firsts = tuple(each if i in live else FALSE for i, each in enumerate(loop.firsts))
    nexts = tuple(each if i in live else FALSE for i, each in enumerate(loop.nexts))
    return loop._replace(firsts=firsts, nexts=nexts).node()
