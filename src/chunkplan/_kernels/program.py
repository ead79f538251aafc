"""Templates, the images that ops make of them, and their fusion into a program of passes.

A `Template` is the code of one pass over memory. An `Image` binds a template to inputs and values,
and an op turns one image into another. A `Program` fuses a graph of images into as few passes as
it can, which a device then compiles and runs.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels import ir
from chunkplan._kernels.ir import DType, Node, load, make, parameter, walk

TEMPLATES_KEPT = 4096
# Where an op can turn out to do nothing.
_NEUTRAL_VALUES = (0, 1, float("inf"), float("-inf"))


class Operand(NamedTuple):
    """An input of a template."""

    dtype: DType
    directions: int = 0
    """How many offsets its loads take. A launch says which axes they run along."""
    is_strided: bool = False
    """Whether the next result's voxel lies several of its own further on."""
    is_paired: bool = False
    """Whether that stride is surely 2, with the last direction along it at offsets of 0 and 1."""


class Slot(NamedTuple):
    """A launch argument of a template: one value, or a table of them."""

    dtype: DType
    is_table: bool = False


@dataclass(frozen=True, eq=False)
class Template:
    """The code of one pass over memory, with no parameter values in it.

    It is built once and shared, and compares by identity, so looking it up never touches its IR.
    """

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
    def is_reduction(self) -> bool:
        return self.root.op == "accumulate"

    @property
    def is_view(self) -> bool:
        """Whether it hands its input on unchanged, but perhaps in a wider dtype."""
        node = ir.before_widening(self.root)
        return node.op == "load" and not node.sources and len(self.operands) == 1

    @functools.cached_property
    def shareable(self) -> dict[Node, str]:
        """The body and name of each helper that holds a loop and is called more than once."""
        calls = [node for node in walk([self.root]) if node.op == "call"]
        counts = Counter(call.sources[0] for call in calls)
        return {call.sources[0]: call.detail for call in calls if counts[call.sources[0]] > 1}


class Read(NamedTuple):
    """A binding of a template's operand to an image."""

    image: Image
    axes: tuple[int, ...] = ()
    """The axis of each direction. With none, it reads only the voxel that it writes."""
    reach: tuple[int, ...] = ()
    """How far it reads in each direction."""
    sees_border: bool = True
    """False after a separable filter's first pass: what lies past the border is right already."""
    sees_zeros: bool = False
    """Whether zeros lie past the border, whatever the padding. The image has no other reader."""


@dataclass(frozen=True, eq=False)
class Image:
    """An array that a template defines voxel by voxel from other images."""

    dtype: DType
    template: Template | None = None
    """None for the block that a program is given."""
    reads: tuple[Read, ...] = ()
    values: tuple[Any, ...] = ()
    """One for each of the template's slots."""
    bins: int = 0
    """If its template accumulates, the length of each block's result."""


def computed(template: Template, reads: tuple[Read, ...], values: tuple[Any, ...] = ()) -> Image:
    """Return the image that a template computes, or its input if it only hands that on."""
    if template.is_view and template.root.op == "load":
        return reads[0].image
    return Image(template.root.dtype, template, reads, values)


def combined(formula: Callable[..., Node], *given: Image | Any) -> Image:
    """Apply `formula` to nodes for the images and then for NumPy scalars or dtypes.

    Scalars become launch arguments. `formula` is traced once, so it must close over nothing.
    """
    images = [each for each in given if isinstance(each, Image)]
    rest = given[len(images) :]
    values = tuple(each for each in rest if not isinstance(each, np.dtype))
    template = _template_of(
        formula,
        tuple(image.dtype for image in images),
        tuple(value.dtype for value in values),
        tuple(each for each in rest if isinstance(each, np.dtype)),
    )
    return computed(template, tuple(map(Read, images)), values)


@functools.lru_cache(TEMPLATES_KEPT)
def _template_of(
    formula: Callable[..., Node],
    voxels: tuple[DType, ...],
    scalars: tuple[DType, ...],
    dtypes: tuple[DType, ...],
) -> Template:
    root = formula(
        *(load(i, dtype) for i, dtype in enumerate(voxels)),
        *(parameter(i, dtype) for i, dtype in enumerate(scalars)),
        *dtypes,
    )
    return Template(root, tuple(map(Operand, voxels)), tuple(map(Slot, scalars)))


@dataclass(frozen=True)
class Pass:
    """A pass over memory. A program's inputs are its first buffers, and each pass adds one."""

    template: Template
    buffers: tuple[int, ...]
    reads: tuple[Read, ...]
    """`buffers` and `reads` have an entry for each operand."""
    values: tuple[Any, ...]
    origin: Image
    """The earliest of the images that were fused into it."""

    @property
    def fill(self) -> int | None:
        """The value that a reduction's bins start from, or None for any other pass."""
        if not self.template.is_reduction:
            return None
        return 0 if self.template.root.detail == "add" else -(2**63)

    def words_of(self, slot: int) -> NDArray[np.int64]:
        """Return the bytes of a slot's value or table, padded with zeros to whole words."""
        with np.errstate(over="ignore"):
            raw = np.asarray(self.values[slot], self.template.slots[slot].dtype).tobytes()
        return np.frombuffer(raw + bytes(-len(raw) % 8), np.int64)


class Program:
    """The passes that compute `result` from `source`, and the buffers between them.

    Shapes here have no batch axis. A margin is what a buffer has beyond the result's box.
    """

    def __init__(
        self,
        source: Image,
        result: Image,
        factors: Shape,
        kept_apart: Collection[Image] = (),
        others: Sequence[Image] = (),
    ) -> None:
        """Fuse all but the images `kept_apart`. `others` are inputs on the grid of the result."""
        self.factors = factors
        """The first input's voxels per voxel of every other buffer, on each axis."""
        self.bins = result.bins
        inputs = (source, *others)
        self.inputs = len(inputs)
        self.passes = _passes(inputs, result, kept_apart)
        self.dtypes = (*(i.dtype for i in inputs), *(p.template.root.dtype for p in self.passes))
        self.margins = self._margins()
        self.last_readers = {b: n for n, each in enumerate(self.passes) for b in each.buffers}
        self.padded = {
            buffer: read.sees_zeros
            for each in self.passes
            for buffer, read in zip(each.buffers, each.reads, strict=True)
            if buffer >= self.inputs and read.sees_border and any(read.reach)
        }
        """The buffers to pad past the volume's borders, and whether that is always with zeros."""
        self.launches: dict[object, Any] = {}
        """Devices keep here what they have worked out for each shape of batch."""

    @property
    def halo(self) -> Shape:
        return self.margins[0]

    def result_shape(self, block: Shape) -> Shape:
        sides = zip(block, self.factors, self.halo, strict=True)
        return tuple(side // factor - 2 * halo for side, factor, halo in sides)

    def shape_of(self, buffer: int, result: Shape) -> Shape:
        shape = (side + 2 * m for side, m in zip(result, self.margins[buffer], strict=True))
        return tuple(shape if buffer else map(int.__mul__, shape, self.factors))

    def peak_bytes(self, result: Shape) -> int:
        """Return the most that one block's buffers take at once. The inputs last throughout."""
        sizes = [
            math.prod(self.shape_of(buffer, result)) * dtype.itemsize
            for buffer, dtype in enumerate(self.dtypes)
        ]
        if self.bins:
            sizes[-1] = self.bins * self.dtypes[-1].itemsize
        live = peak = sum(sizes[: self.inputs])
        for number, each in enumerate(self.passes):
            live += sizes[self.inputs + number]
            peak = max(peak, live)
            ending = (b for b in set(each.buffers) if self.last_readers[b] == number)
            live -= sum(sizes[b] for b in ending if b >= self.inputs)
        return peak

    def _margins(self) -> list[Shape]:
        margins = [(0,) * len(self.factors)] * len(self.dtypes)
        for number, each in reversed(list(enumerate(self.passes, self.inputs))):
            for buffer, read in zip(each.buffers, each.reads, strict=True):
                needed = list(margins[number])
                for axis, reach in zip(read.axes, read.reach, strict=True):
                    needed[axis] += reach
                margins[buffer] = tuple(map(max, margins[buffer], needed))
        return margins


def images_behind(result: Image, stop: Image | None = None) -> list[Image]:
    """List the images that `result` is made from, inputs first, going no further than `stop`."""

    def inputs(image: Image) -> list[Image]:
        return [] if image is stop else [read.image for read in image.reads]

    return list(walk([result], inputs))


def _passes(
    inputs: Sequence[Image], result: Image, kept_apart: Collection[Image]
) -> tuple[Pass, ...]:
    images = images_behind(result)
    readers = Counter(read.image for image in images for read in image.reads)
    merged = {image: image for image in inputs}
    origins: dict[Image, Image] = {}
    for image in images:
        if image.template is not None:
            merged[image], taken = _merged(image, image.template, merged, readers, kept_apart)
            origins.setdefault(merged[image], origins[taken[0]] if taken else image)
    numbers = {image: number for number, image in enumerate(inputs)}
    passes = []
    for image in images_behind(merged[result]):
        if image.template is not None:
            buffers = tuple(numbers[read.image] for read in image.reads)
            passes.append(Pass(image.template, buffers, image.reads, image.values, origins[image]))
            numbers[image] = len(numbers)
    return tuple(passes)


def _merged(
    image: Image,
    template: Template,
    merged: dict[Image, Image],
    readers: Counter[Image],
    kept_apart: Collection[Image],
) -> tuple[Image, list[Image]]:
    """Return `image` with each input that needs no buffer computed in place, and those inputs."""
    values = image.values
    taken = []
    reads: list[Read] = []
    for read in image.reads:
        producer = merged[read.image]
        if producer.template is None or read.image in kept_apart:
            reads.append(read._replace(image=producer))
        elif producer.template.is_view:
            stored = producer.reads[0].image
            template = widening(template, len(reads), stored.dtype)
            reads.append(read._replace(image=stored))
        elif read.axes or readers[read.image] > 1:
            reads.append(read._replace(image=producer))
        else:
            template = _fused(producer.template, template, len(reads))
            reads = [*producer.reads, *reads]
            values = producer.values + values
            taken.append(producer)
    return computed(template, tuple(reads), values), taken


@functools.lru_cache(TEMPLATES_KEPT)
def _fused(producer: Template, consumer: Template, operand: int) -> Template:
    """Return `consumer`, computing `producer` in place of an operand that it reads at the centre.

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
    renumbered = ir.rewrite(consumer.root, replace)
    root = ir.rewrite(renumbered, lambda node: producer.root if node.op == "hole" else node)
    operands = (*producer.operands, *(consumer.operands[i] for i in kept))
    return Template(root, operands, producer.slots + consumer.slots)


@functools.lru_cache(TEMPLATES_KEPT)
def widening(consumer: Template, operand: int, stored: DType) -> Template:
    """Return `consumer`, changed to read an operand that is stored in a narrower dtype."""
    wide = consumer.operands[operand]
    if wide.dtype == stored:
        return consumer

    def replace(node: Node) -> Node:
        if node.op == "load" and node.detail == operand:
            return ir.cast(make("load", stored, node.sources, operand), wide.dtype)
        return node

    operands = list(consumer.operands)
    operands[operand] = wide._replace(dtype=stored)
    return Template(ir.rewrite(consumer.root, replace), tuple(operands), consumer.slots)


def is_view_with(template: Template, values: tuple[object, ...]) -> bool:
    """Say whether these values make a template a view, as a gain of 1 and an offset of 0 do."""
    if any(slot.is_table for slot in template.slots):
        return False
    neutral = tuple(value if value in _NEUTRAL_VALUES else None for value in values)
    return _with_values(template, neutral).is_view


@functools.lru_cache(TEMPLATES_KEPT)
def _with_values(template: Template, values: tuple[object, ...]) -> Template:
    def replace(node: Node) -> Node:
        if node.op == "parameter" and values[node.detail] is not None:
            return ir.const(values[node.detail], node.dtype)
        if node.op == "add" and ir.equals(node.sources[1], 0):
            # It would change only the sign of a zero.
            return node.sources[0]
        return node

    return Template(ir.rewrite(template.root, replace), template.operands)
