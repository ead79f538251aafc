"""Rewrite the IR of one voxel into that of a *run*: adjacent voxels that one thread computes.

The voxels of a run share their loops. What a loop reads moves by one voxel each turn, so it is
kept in registers as a window, and a turn loads one voxel for the whole run. Each voxel still takes
the IR's operations in the IR's order, except in folds whose grouping can change no bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

from chunkplan._grid import Shape
from chunkplan._kernels.algebra import TRUE, apply, const, rewrite
from chunkplan._kernels.arithmetic import extreme
from chunkplan._kernels.ir import Loop, Node, make, walk
from chunkplan._kernels.loops import carried, fold
from chunkplan._kernels.template import TEMPLATES_KEPT, Template

MAX_RUN = 8
# These two keep a run in registers, and quick to compile.
_MAX_RUN_NODES = 1200
_MAX_WINDOWS = 4

_Combine: TypeAlias = Callable[[Node, Node], Node]


class RunningFold(NamedTuple):
    """A minimum, a maximum or a sum of integers, over adjacent voxels."""

    loop: Node
    combine: _Combine
    first: Node
    """The first of the voxels. Each of the loop's turns takes one more."""

    @property
    def turns(self) -> Node:
        return Loop.of(self.loop).turns


@functools.lru_cache(TEMPLATES_KEPT)
def run_length(template: Template) -> int:
    """It is 1 where voxels could take different paths."""
    nodes = list(walk([template.root]))
    if any(node.op == "call" or (node.op == "loop" and _diverges(node)) for node in nodes):
        return 1
    length = MAX_RUN
    while length > 1 and length * len(nodes) > _MAX_RUN_NODES:
        length //= 2
    return length


def _diverges(node: Node) -> bool:
    loop = Loop.of(node)
    return loop.turns.varies or loop.gate is not TRUE or loop.go_on is not TRUE


def in_tile(root: Node, dimensions: Sequence[Shape]) -> Node:
    """A new expression, in which each load has an offset for each of a tile's three dimensions.

    `dimensions` has that of each direction of each operand.
    """

    def replace(node: Node) -> Node:
        if node.op != "load":
            return node
        offsets = dict(zip(dimensions[node.detail], node.sources, strict=False))
        sources = tuple(offsets.get(dimension, const(0)) for dimension in range(3))
        return make("load", node.dtype, sources, node.detail)

    return rewrite(root, replace)


def running_folds(root: Node, along: int) -> list[RunningFold]:
    found = []
    for node in walk([root]):
        if node.op != "loop" or node.depths or len((loop := Loop.of(node)).firsts) != 1:
            continue
        (first,), state = loop.firsts, carried(node.detail, 0, loop.firsts[0].dtype)
        combines: list[_Combine] = [functools.partial(extreme, op) for op in ("min", "max")]
        if first.dtype.kind in "iu":
            combines.append(functools.partial(apply, "add"))
        for value in _windows(node, along):
            if first.dtype.kind in "iuf" and _follows(value, first, node.detail, along):
                matching = (each for each in combines if each(state, value) is loop.nexts[0])
                found += [RunningFold(node, combine, first) for combine in matching]
    return found


def run_of(
    root: Node, length: int, along: int, folds: Sequence[RunningFold] = ()
) -> Sequence[Node]:
    """The root of each voxel. `folds` must take at least `length - 1` turns."""
    if length == 1:
        return [root]
    shared = {each.loop: _running(each, length, along) for each in folds}
    lanes: dict[Node, Sequence[Node]] = {}
    for node in walk([root]):
        if node in shared:
            lanes[node] = shared[node]
        elif node.op == "load":
            lanes[node] = [_moved(node, along, const(lane)) for lane in range(length)]
        elif node.op == "carried":
            depth, position = node.detail
            lanes[node] = [carried(depth, position * length + i, node.dtype) for i in range(length)]
        elif node.op == "loop":
            lanes[node] = [_shared_loop(node, lanes, along)]
        elif node.op == "result" and node.sources[0] in shared:
            lanes[node] = shared[node.sources[0]]
        elif node.op == "result":
            loop, start = tuple(lanes[node.sources[0]]), node.detail * length
            lanes[node] = [make("result", node.dtype, loop, start + i) for i in range(length)]
        else:
            lanes[node] = [
                make(node.op, node.dtype, tuple(lanes[s][lane] for s in node.sources), node.detail)
                for lane in range(length)
            ]
    return lanes[root]


def _shared_loop(node: Node, lanes: dict[Node, Sequence[Node]], along: int) -> Node:
    loop, depth = Loop.of(node), node.detail
    firsts = list(chain.from_iterable(lanes[each] for each in loop.firsts))
    shifts: list[Node] = []
    held: dict[Node, Node] = {}
    for value, slope in list(_windows(node, along).items())[:_MAX_WINDOWS]:
        *behind, newest = lanes[value][::slope]
        window = [carried(depth, len(firsts) + i, value.dtype) for i in range(len(behind))]
        firsts += [_at_first_turn(each, depth) for each in behind]
        shifts += [*window[1:], newest]
        held.update(zip(behind, window, strict=True))
    nexts = _replaced([each for old in loop.nexts for each in lanes[old]], depth, held)
    return loop._replace(firsts=tuple(firsts), nexts=(*nexts, *shifts)).at(depth)


def _running(folded: RunningFold, length: int, along: int) -> list[Node]:
    """Van Herk's method: the voxels that every box has are folded once, and then both ends."""
    combine, turns = folded.combine, folded.turns

    def voxel(*steps: Node) -> Node:
        return _moved(folded.first, along, *steps)

    def take(so_far: Node, turn: Node) -> Node:
        return combine(so_far, voxel(const(length), turn))

    middle = fold(0, apply("sub", turns, length - 1), voxel(const(length - 1)), take)
    before = (voxel(const(i)) for i in reversed(range(length - 1)))
    *suffixes, whole = accumulate(before, lambda later, v: combine(v, later), initial=middle)
    prefixes = accumulate((voxel(turns, const(i)) for i in range(1, length)), combine)
    return [whole, *map(combine, reversed(suffixes), prefixes)]


def _windows(node: Node, along: int) -> dict[Node, int]:
    """The voxels that a loop reads one further on each turn, with 1, or one further back, -1."""
    depth, found = node.detail, {}

    def inside(each: Node) -> Sequence[Node]:
        return each.sources if depth in each.depths and _load_of(each) is None else ()

    for each in walk(Loop.of(node).nexts, inside):
        if (load := _load_of(each)) is None or max(load.depths, default=-1) != depth:
            continue
        moving = {t: n for t, n in _terms(load.sources[along]).items() if depth in t.depths}
        is_straight = sum(depth in offset.depths for offset in load.sources) == 1
        if is_straight and [(t.op, abs(n)) for t, n in moving.items()] == [("index", 1)]:
            (found[each],) = moving.values()
    return found


def _follows(value: Node, first: Node, depth: int, along: int) -> bool:
    """Whether the voxels that a loop reads as `value` come after `first`, one by one."""
    load, start = _load_of(value), _load_of(first)
    if load is None or start is None or (load.detail, value.dtype) != (start.detail, first.dtype):
        return False
    turn = next(each for each in walk([load]) if each.op == "index" and depth in each.depths)
    expected = _moved(start, along, const(1), turn)
    return list(map(_terms, load.sources)) == list(map(_terms, expected.sources))


def _load_of(node: Node) -> Node | None:
    """A window holds its voxels converted, if they are to be."""
    node = node.sources[0] if node.op == "cast" else node
    return node if node.op == "load" else None


def _terms(offset: Node) -> dict[Node, int]:
    """An offset as a sum: the factor of each term, where a constant is a factor of 1."""
    terms: dict[Node, int] = {}
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
    factors = {offset: 1}
    for node in reversed(list(walk([offset], lambda n: n.sources if n.op in signs else ()))):
        if node.op in signs:
            for source, sign in zip(node.sources, signs[node.op], strict=True):
                factors[source] = factors.get(source, 0) + sign * factors[node]
        else:
            term, times = (const(1), node.detail) if node.op == "const" else (node, 1)
            terms[term] = terms.get(term, 0) + times * factors[node]
    return {term: factor for term, factor in terms.items() if factor}


def _moved(voxel: Node, along: int, *steps: Node) -> Node:
    if voxel.op == "cast":
        return make("cast", voxel.dtype, (_moved(voxel.sources[0], along, *steps),))
    offsets = list(voxel.sources)
    offsets[along] = functools.reduce(functools.partial(apply, "add"), steps, offsets[along])
    return make("load", voxel.dtype, tuple(offsets), voxel.detail)


def _at_first_turn(voxel: Node, depth: int) -> Node:
    return rewrite(voxel, lambda n: const(0) if n.op == "index" and depth in n.depths else n)


def _replaced(roots: Sequence[Node], depth: int, new: dict[Node, Node]) -> list[Node]:
    """It stays inside one loop, since another at that depth may have the same nodes."""
    new = dict(new)
    for node in walk(roots, lambda n: n.sources if depth in n.depths and n not in new else ()):
        if node not in new and depth in node.depths:
            sources = tuple(new.get(each, each) for each in node.sources)
            new[node] = make(node.op, node.dtype, sources, node.detail)
    return [new.get(root, root) for root in roots]
