"""The IR: immutable, interned nodes that give one voxel's value.

Equal expressions are the same object, so common subexpressions merge, and a value that nothing
uses is not part of any expression.

=========== ================================== ==================================================
op          sources; detail                    value
=========== ================================== ==================================================
const       ; a number
parameter   ; slot                             a launch argument
table       index; slot                        an entry of an array that is a launch argument
load        an offset per direction; operand   a voxel of an input
loop        count, gate, go_on, firsts, nexts; runs while the gate, and then go_on, is true
            depth
index       ; depth, most turns or None        the turn of the loop at that depth, from 0
carried     ; depth, position                  a value that a loop hands from turn to turn
result      loop; position                     that value after the loop
call        body, arguments; name              the body's value. It numbers its loops afresh
argument    ; position, whether it varies
accumulate  bin, value, ...; "add" or "max"    folds each value into an int64 bin; only at a root
=========== ================================== ==================================================

Every other op is a function of its sources. Integers wrap, and nothing traps.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

_T = TypeVar("_T")
DType: TypeAlias = np.dtype[Any]
BOOL, UINT8, INT32, INT64 = (np.dtype(name) for name in ("bool", "uint8", "int32", "int64"))
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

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
