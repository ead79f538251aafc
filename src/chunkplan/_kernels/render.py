"""What the renderers share: the order of statements, their scopes, and the names of values."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from chunkplan._kernels.arithmetic import carried, saturated
from chunkplan._kernels.ir import Loop, Node, outer_sources, rewrite, walk
from chunkplan._kernels.program import Template


def lowered(root: Node) -> Node:
    """A new expression, in the ops that renderers know."""
    return rewrite(
        root, lambda node: saturated(node.sources[0], node.dtype) if node.op == "saturate" else node
    )


class Renderer(ABC):
    def __init__(self, template: Template, root: Node) -> None:
        self.template = template
        self.root = root
        self.lines: list[str] = []
        self.names: ChainMap[Node, str] = ChainMap()
        """The values in scope. A loop's name, with "_" and a position, names what it carries."""
        self._indent = 0
        self._numbers = itertools.count()

    @abstractmethod
    def assign(self, name: str, node: Node, sources: list[str]) -> None:
        """Write the statement that gives `name` a node's value, from its sources' names."""

    @abstractmethod
    def write_loop(self, name: str, node: Node) -> None: ...

    def write_call(self, name: str, node: Node) -> str:
        """Write a helper's body in place, and return the name of its value."""
        return self.body_of(node.sources[0], [self.names[each] for each in node.sources[1:]])

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    @contextmanager
    def block(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(opening)
        self._indent = self._indent + 1
        self.names = self.names.new_child()
        yield
        self._indent = self._indent - 1
        self.names = self.names.parents
        if closing:
            self.line(closing)

    def write(self, *roots: Node) -> list[str]:
        """Write whatever `roots` need that is not in scope yet, and return their names."""
        for node in walk(roots, lambda node: () if node in self.names else _needed_before(node)):
            if node in self.names:
                continue
            name = self.fresh()
            if node.op == "loop":
                self.write_loop(name, node)
            elif node.op == "result":
                name = f"{self.names[node.sources[0]]}_{node.detail}"
            elif node.op == "call":
                name = self.write_call(name, node)
            else:
                self.assign(name, node, [self.names[each] for each in node.sources])
            self.names[node] = name
        return [self.names[root] for root in roots]

    def write_constants(self) -> None:
        """Write what is the same for every voxel, ahead of the loops over voxels."""
        self.write(
            *_frontier([self.root], lambda node: node.varies or bool(node.depths), self.root)
        )

    def turn_of(self, name: str, node: Node, turn: str) -> list[str]:
        """Write one turn of a loop. It returns the names of `go_on` and of the next values."""
        loop = Loop.of(node)
        depth = node.detail
        for i, first in enumerate(loop.firsts):
            self.names[carried(depth, i, first.dtype)] = f"{name}_{i}"
        roots = (loop.go_on, *loop.nexts)
        for each in walk(roots, lambda each: outer_sources(each) if depth in each.depths else ()):
            if each.op == "index" and each.detail[0] == depth:
                self.names[each] = turn
        return self.write(*roots)

    def body_of(self, body: Node, arguments: Sequence[str]) -> str:
        # The helper's loops have the same depths as the caller's, and so the same nodes.
        outer = self.names
        self.names = ChainMap()
        for node in walk([body], outer_sources):
            if node.op == "argument":
                self.names[node] = arguments[node.detail[0]]
        (name,) = self.write(body)
        self.names = outer
        return name


def used_arguments(body: Node) -> list[int]:
    """Their positions. Calls that differ only in the others may have the same body."""
    return sorted({node.detail[0] for node in walk([body], outer_sources) if node.op == "argument"})


def _needed_before(node: Node) -> Sequence[Node]:
    if node.op != "loop":
        return outer_sources(node)
    loop = Loop.of(node)
    same_each_turn = _frontier(
        (loop.go_on, *loop.nexts), lambda each: max(each.depths, default=-1) >= node.detail
    )
    return (loop.turns, loop.gate, *loop.firsts, *same_each_turn)


def _frontier(
    roots: Iterable[Node], is_inside: Callable[[Node], bool], opened: Node | None = None
) -> list[Node]:
    """The nodes that are not inside, but that a node inside uses."""

    def is_open(node: Node) -> bool:
        return node is opened or is_inside(node)

    return [
        n for n in walk(roots, lambda n: outer_sources(n) if is_open(n) else ()) if not is_open(n)
    ]
