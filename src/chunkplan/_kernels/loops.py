"""Build loops, bound their counters, and prune what they carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from chunkplan._kernels.algebra import FALSE, TRUE, rewrite
from chunkplan._kernels.ir import INT64, DType, Loop, Node, make, outer_sources, walk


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
        return outer_sources(each) if depth in each.depths else ()

    reached = walk([loop.go_on, *(loop.nexts[i] for i in used)], feeds)
    live = used | {n.detail[1] for n in reached if n.op == "carried" and n.detail[0] == depth}
    firsts, nexts = (
        tuple(each if i in live else FALSE for i, each in enumerate(state))
        for state in (loop.firsts, loop.nexts)
    )
    return loop._replace(firsts=firsts, nexts=nexts).at(depth)
