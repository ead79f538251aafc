"""A template: the code of one pass over memory, with no parameter values in it."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from chunkplan._kernels import algebra
from chunkplan._kernels.ir import DType, Node, make, walk

TEMPLATES_KEPT = 4096
# Where an op can turn out to do nothing.
_NEUTRAL_VALUES = (0, 1, float("inf"), float("-inf"))


class Operand(NamedTuple):
    dtype: DType
    directions: int = 0
    """How many offsets its loads take. A launch says which axes they run along."""
    is_strided: bool = False
    """Whether the next result's voxel lies several of its own further on."""
    is_paired: bool = False
    """Whether that stride is surely 2, with the last direction along it at offsets of 0 and 1."""


class Slot(NamedTuple):
    dtype: DType
    is_table: bool = False


@dataclass(frozen=True, eq=False)
class Template:
    """Built once and shared. It compares by identity, so looking it up never touches its IR."""

    root: Node
    operands: tuple[Operand, ...]
    slots: tuple[Slot, ...] = ()
    key: str = field(init=False)
    """The structural hash: equal templates have equal keys, in every process."""

    def __post_init__(self) -> None:
        shapes = " ".join(
            f"{o.dtype.str}{o.directions}{o.is_strided:d}{o.is_paired:d}" for o in self.operands
        )
        slots = " ".join(f"{slot.dtype.str}{slot.is_table:d}" for slot in self.slots)
        object.__setattr__(self, "key", f"{self.root.digest.hex()} {shapes}; {slots}")

    @property
    def is_view(self) -> bool:
        """Whether it hands its input on unchanged, but perhaps in a wider dtype."""
        node = algebra.before_widening(self.root)
        return node.op == "load" and not node.sources and len(self.operands) == 1

    @functools.cached_property
    def shareable(self) -> dict[Node, str]:
        """The body and name of each helper that holds a loop and is called more than once."""
        calls = [node for node in walk([self.root]) if node.op == "call"]
        counts = Counter(call.sources[0] for call in calls)
        return {call.sources[0]: call.detail for call in calls if counts[call.sources[0]] > 1}


@functools.lru_cache(TEMPLATES_KEPT)
def fused(producer: Template, consumer: Template, operand: int) -> Template:
    """`consumer`, with `producer` computed in place of an operand that it reads at the centre.

    The producer's operands and slots come first, so a chain rebuilds only its newest link.
    """
    kept = [i for i in range(len(consumer.operands)) if i != operand]
    moved = {old: new for new, old in enumerate(kept, len(producer.operands))}

    def replace(node: Node) -> Node:
        if node.op == "load" and node.detail == operand:
            return make("hole", node.dtype)
        if node.op == "load":
            return make("load", node.dtype, node.sources, moved[node.detail])
        if node.op in ("parameter", "table"):
            return make(node.op, node.dtype, node.sources, node.detail + len(producer.slots))
        return node

    # In two steps, or a node that simplifies into the producer would be renumbered too.
    renumbered = algebra.rewrite(consumer.root, replace)
    root = algebra.rewrite(renumbered, lambda node: producer.root if node.op == "hole" else node)
    operands = (*producer.operands, *(consumer.operands[i] for i in kept))
    return Template(root, operands, producer.slots + consumer.slots)


@functools.lru_cache(TEMPLATES_KEPT)
def widening(consumer: Template, operand: int, stored: DType) -> Template:
    """`consumer`, reading an operand that is stored in a narrower dtype."""
    wide = consumer.operands[operand]
    if wide.dtype == stored:
        return consumer

    def replace(node: Node) -> Node:
        if node.op == "load" and node.detail == operand:
            return algebra.cast(make("load", stored, node.sources, operand), wide.dtype)
        return node

    operands = list(consumer.operands)
    operands[operand] = wide._replace(dtype=stored)
    return Template(algebra.rewrite(consumer.root, replace), tuple(operands), consumer.slots)


def is_view_with(template: Template, values: tuple[object, ...]) -> bool:
    """Whether these values make it a view, as a gain of 1 and an offset of 0 do."""
    if any(slot.is_table for slot in template.slots):
        return False
    neutral = tuple(value if value in _NEUTRAL_VALUES else None for value in values)
    return _with_values(template, neutral).is_view


@functools.lru_cache(TEMPLATES_KEPT)
def _with_values(template: Template, values: tuple[object, ...]) -> Template:
    def replace(node: Node) -> Node:
        if node.op == "parameter" and values[node.detail] is not None:
            return algebra.const(values[node.detail], node.dtype)
        if node.op == "add" and algebra.equals(node.sources[1], 0):
            # It would change only the sign of a zero.
            return node.sources[0]
        return node

    return Template(algebra.rewrite(template.root, replace), template.operands)
