"""A kernel's template, for one dtype of voxel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chunkplan._kernels import algebra, loops
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.image import Image, Read, computed
from chunkplan._kernels.ir import UINT8, DType, Node, walk
from chunkplan._kernels.language.definition import Definition
from chunkplan._kernels.language.expressions import Shared
from chunkplan._kernels.language.statements import Tracer
from chunkplan._kernels.language.values import Kind, Numbers, Value
from chunkplan._kernels.template import TEMPLATES_KEPT, Operand, Slot, Template


class Given(NamedTuple):
    """All that a template may know of a parameter's value."""

    kind: Kind
    fits_voxel: bool = False
    is_nan: bool = False


@dataclass(frozen=True)
class Formula:
    template: Template
    kind: Kind
    """Of what it returns."""
    reach: tuple[int, ...]
    """How far it reads along each direction, the last axis first. Empty if it is pointwise."""
    neighbour_read: str | None
    """The file and line of its first neighbour read that counts."""

    def image(self, source: Image, axes: Sequence[int], values: Sequence[object]) -> Image:
        """`axes` has one axis per direction, the first axis first."""
        reads = (Read(source, tuple(reversed(axes)), self.reach),) if self.template.operands else ()
        return computed(self.template, reads, tuple(values))


@functools.lru_cache(TEMPLATES_KEPT)
def formula_of(definition: Definition, voxel: DType, given: tuple[Given, ...]) -> Formula:
    """`given` has an entry for each parameter after the voxel."""
    shared = Shared(Numbers(voxel))
    slots = tuple(Slot(shared.numbers.dtypes[each.kind]) for each in given)
    values = [Value(algebra.load(0, voxel), Kind.VOXEL, ())]
    annotation = next(iter(definition.signature.parameters.values())).annotation
    if annotation is int or (isinstance(annotation, str) and annotation == "int"):
        values = [shared.numbers.integer(values[0])]
    for i, (each, slot) in enumerate(zip(given, slots, strict=True)):
        node = (
            algebra.const(math.nan, slot.dtype) if each.is_nan else algebra.parameter(i, slot.dtype)
        )
        values.append(Value(node, each.kind, None, each.fits_voxel))
    arguments = dict(zip(definition.signature.parameters, values, strict=True))
    try:
        result = Tracer(definition, shared, algebra.TRUE, 0).result(arguments)
    except RecursionError:
        raise definition.refusal(definition.tree, "the code is nested too deeply") from None
    stored = {Kind.BOOL: UINT8, Kind.VOXEL: voxel}.get(result.kind, real_for(voxel))
    root = loops.without_dead_state(algebra.cast(result.node, stored))
    loads = [node for node in walk([root]) if node.op == "load"]
    reach = tuple(_reach(loads, i) for i in range(max((len(n.sources) for n in loads), default=0)))
    operands = (Operand(voxel, len(reach)),) if loads else ()
    first = next(
        (place for node, place in shared.places.items() if node in loads and node.sources), None
    )
    return Formula(Template(root, operands, slots), result.kind, reach, first)


def _reach(loads: Sequence[Node], direction: int) -> int:
    spans = [loops.bounds(n.sources[direction]) for n in loads if len(n.sources) > direction]
    return max(abs(end) for span in spans if span is not None for end in span)
