"""Fuse a graph of images into the passes that compute it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from chunkplan._grid import Shape
from chunkplan._kernels.image import Image, Read, computed
from chunkplan._kernels.ir import sources_first
from chunkplan._kernels.template import Template, fused, widening


@dataclass(frozen=True)
class Pass:
    """One launch. The program's inputs are its first buffers, and each pass writes the next."""

    template: Template
    buffers: tuple[int, ...]
    reads: tuple[Read, ...]
    """These two have an entry for each operand."""
    values: tuple[Any, ...]
    origin: Image
    """The earliest of the images that were fused into it."""

    @property
    def fill(self) -> int | None:
        """What its target must hold at the start, if it folds into it."""
        root = self.template.root
        if root.op != "accumulate":
            return None
        return 0 if root.detail == "add" else -(2**63)


class Program:
    """Shapes here have no batch axis. A margin is what a buffer has beyond the result's box."""

    def __init__(
        self,
        source: Image,
        result: Image,
        factors: Shape,
        kept_apart: Collection[Image] = (),
        others: Sequence[Image] = (),
    ) -> None:
        """`others` are further inputs, on the grid of the result."""
        self.factors = factors
        """The first input's voxels per voxel of every other buffer, on each axis."""
        self.bins, inputs = result.bins, (source, *others)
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
        """The most that the buffers of one block take at once; the caller keeps the inputs."""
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
    """Each image that `result` is made from, after its inputs, going no further than `stop`."""

    def inputs(image: Image) -> list[Image]:
        return [] if image is stop else [read.image for read in image.reads]

    return list(sources_first([result], inputs))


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
    numbers, passes = {image: number for number, image in enumerate(inputs)}, []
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
    """`image` with each input that needs no buffer computed in place, and those inputs."""
    values, taken = image.values, []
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
            template = fused(producer.template, template, len(reads))
            reads, values = [*producer.reads, *reads], producer.values + values
            taken.append(producer)
    return computed(template, tuple(reads), values), taken
