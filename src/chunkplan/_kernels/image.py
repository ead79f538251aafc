"""What ops are made of: images, each defined voxel by voxel from others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkplan._kernels.algebra import const, load, parameter
from chunkplan._kernels.ir import UINT8, DType, Node
from chunkplan._kernels.template import TEMPLATES_KEPT, Operand, Slot, Template


class Read(NamedTuple):
    """Binds an operand of a template to an image."""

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
    dtype: DType
    template: Template | None = None
    """None for the block that a program is given."""
    reads: tuple[Read, ...] = ()
    values: tuple[Any, ...] = ()
    """One for each of the template's slots."""
    bins: int = 0
    """If its template accumulates, the length of each block's result."""


def computed(template: Template, reads: tuple[Read, ...], values: tuple[Any, ...] = ()) -> Image:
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


def inside(image: Image, axes: tuple[int, ...], reach: tuple[int, ...]) -> Read:
    """A read of uint8 voxels that are 1 in the volume of `image`, and 0 past its borders."""
    return Read(combined(_one, image), axes, reach, sees_zeros=True)


def _one(_: Node) -> Node:
    return const(1, UINT8)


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
