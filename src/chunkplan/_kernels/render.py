"""What the renderers share: the order and the scopes of statements, and a loop's sliding loads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from chunkplan._kernels.arithmetic import saturated
from chunkplan._kernels.ir import Loop, Node, carried, const, outer_sources, rewrite, walk

_V = TypeVar("_V")
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Renderer(ABC, Generic[_V]):
    """A writer of each node once, in the outermost scope that it can have.

    A subclass writes single nodes and loops, and says what stands for a value in its language.
    """

    def __init__(self, root: Node) -> None:
        self.root = root
        self.values: ChainMap[Node, Any] = ChainMap()
        """What stands for each node that is in scope. A loop has a list of its results."""

    @abstractmethod
    def write_node(self, node: Node, sources: list[_V]) -> _V: ...

    @abstractmethod
    def write_loop(self, node: Node) -> Sequence[_V]:
        """Write a loop, and return the values that it carries out."""

    def write_call(self, node: Node) -> _V:
        return self.write_body(node.sources[0], self.write(*node.sources[1:]))

    def write(self, *roots: Node) -> list[_V]:
        """Write whatever `roots` need that is not in scope yet, and return their values."""
        for node in walk(roots, lambda node: () if node in self.values else _needed_before(node)):
            if node in self.values:
                continue
            if node.op == "loop":
                self.values[node] = self.write_loop(node)
            elif node.op == "result":
                self.values[node] = self.values[node.sources[0]][node.detail]
            elif node.op == "call":
                self.values[node] = self.write_call(node)
            else:
                self.values[node] = self.write_node(node, [self.values[s] for s in node.sources])
        return [self.values[root] for root in roots]

    def write_constants(self) -> None:
        """Write what is the same for every voxel, ahead of the loops over voxels."""
        self.write(*_frontier([self.root], lambda n: n is self.root or n.varies or bool(n.depths)))

    def write_body(self, body: Node, arguments: Sequence[_V]) -> _V:
        """Write a helper's body in place, and return its value."""
        # The helper's loops have the same depths as the caller's, and so the same nodes.
        outer = self.values
        self.values = ChainMap({node: arguments[node.detail[0]] for node in arguments_of(body)})
        (value,) = self.write(body)
        self.values = outer
        return value

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.values = self.values.new_child()
        yield
        self.values = self.values.parents

    @contextmanager
    def turn(self, loop: Loop, index: _V, state: Sequence[_V]) -> Iterator[None]:
        """Open the scope of one turn of a loop, with its index and its carried values."""
        with self.scope():
            for i, first in enumerate(loop.firsts):
                self.values[carried(loop.depth, i, first.dtype)] = state[i]
            for node in walk((loop.go_on, *loop.nexts), loop.sources_inside):
                if node.op == "index" and loop.depth in node.depths:
                    self.values[node] = index
            yield


def lowered(root: Node) -> Node:
    """Rewrite an expression in the ops that renderers know."""
    return rewrite(root, lambda n: saturated(n.sources[0], n.dtype) if n.op == "saturate" else n)


def arguments_of(body: Node) -> list[Node]:
    """List the arguments that a helper's body uses."""
    return [node for node in walk([body], outer_sources) if node.op == "argument"]


def _needed_before(node: Node) -> Sequence[Node]:
    if node.op != "loop":
        return outer_sources(node)
    loop = Loop.of(node)
    roots = (loop.go_on, *loop.nexts)
    same_each_turn = _frontier(roots, lambda each: max(each.depths, default=-1) >= loop.depth)
    return (loop.turns, loop.gate, *loop.firsts, *same_each_turn)


def _frontier(roots: Iterable[Node], is_inside: Callable[[Node], bool]) -> list[Node]:
    """List the nodes that are not inside, but that a node inside uses."""
    reached = walk(roots, lambda node: outer_sources(node) if is_inside(node) else ())
    return [node for node in reached if not is_inside(node)]


def sliding_voxels(loop: Loop, direction: int) -> dict[Node, int]:
    """Find the voxels that move along a direction by 1 or -1 each turn, with that step.

    Both devices keep such voxels in registers, as a *window*, and load only the newest each turn.
    A voxel is a load or the cast of one, so that a window converts it once.
    """

    def sources_of(node: Node) -> Sequence[Node]:
        return () if load_of(node).op == "load" else loop.sources_inside(node)

    found = {}
    for node in walk(loop.nexts, sources_of):
        load = load_of(node)
        if load.op != "load" or max(load.depths, default=-1) != loop.depth:
            continue
        moving = {t: n for t, n in terms(load.sources[direction]).items() if loop.depth in t.depths}
        is_straight = sum(loop.depth in offset.depths for offset in load.sources) == 1
        if is_straight and [(t.op, abs(n)) for t, n in moving.items()] == [("index", 1)]:
            (found[node],) = moving.values()
    return found


def load_of(voxel: Node) -> Node:
    """Return the load that a voxel is or casts. For any other node, the result is no load."""
    return voxel.sources[0] if voxel.op == "cast" else voxel


def terms(offset: Node) -> dict[Node, int]:
    """Return the factor of each term of a sum. A constant is a factor of the term 1."""
    found: dict[Node, int] = {}
    factors = {offset: 1}
    for node in reversed(list(walk([offset], lambda n: n.sources if n.op in _SIGNS else ()))):
        if node.op in _SIGNS:
            for source, sign in zip(node.sources, _SIGNS[node.op], strict=True):
                factors[source] = factors.get(source, 0) + sign * factors[node]
        else:
            term, times = (const(1), node.detail) if node.op == "const" else (node, 1)
            found[term] = found.get(term, 0) + times * factors[node]
    return {term: factor for term, factor in found.items() if factor}


def at_first_turn(node: Node, depth: int) -> Node:
    return rewrite(node, lambda n: const(0) if n.op == "index" and depth in n.depths else n)


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
