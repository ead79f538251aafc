"""Parameters with a number for each channel.

Such an op is traced once for each channel. Its numbers then become tables, which the kernel looks
up by a further input that holds each voxel's channel. So it fuses, whatever a block spans.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, get_args

import numpy as np
from pydantic import Discriminator, PlainValidator, Tag

from chunkplan._devices import CPU, Array, Session
from chunkplan._errors import InputError
from chunkplan._graph.op import Op
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.info import channel_count, channel_names
from chunkplan._kernels import algebra
from chunkplan._kernels.image import Image, Read
from chunkplan._kernels.ir import INT32, INT64, Node
from chunkplan._kernels.program import images_behind
from chunkplan._kernels.template import TEMPLATES_KEPT, Operand, Template

_T = TypeVar("_T")
_Op = TypeVar("_Op", bound=Op)
_MAX_LISTED = 20

CHANNEL = Image(INT32)
"""The input that holds each voxel's channel."""


def _checked_key(key: Any) -> int | str:
    if isinstance(key, str) and key:
        return str(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool) and int(key) >= 0:
        return int(key)
    raise ValueError("a channel is a name, or a whole number counted from 0")


_KEY_CHECK = PlainValidator(_checked_key)

if TYPE_CHECKING:
    # An op is traced with the numbers of one channel.
    PerChannel: TypeAlias = Annotated[_T, "or a dict of them"]
else:
    PerChannel = Annotated[
        Annotated[_T, Tag("one")]
        | Annotated[dict[Annotated[int | str, _KEY_CHECK], _T], Tag("each")],
        Discriminator(lambda value: "each" if isinstance(value, Mapping) else "one"),
    ]


def is_per_channel(cls: type[Op], name: str) -> bool:
    """Whether the field may be given per channel."""

    def has_keys(annotation: Any) -> bool:
        return annotation is _KEY_CHECK or any(map(has_keys, get_args(annotation)))

    return name in cls.model_fields and has_keys(cls.model_fields[name].annotation)


def given_per_channel(op: Op) -> dict[str, dict[int | str, Any]]:
    if dict not in map(type, vars(op).values()):
        return {}
    return {k: v for k, v in vars(op).items() if type(v) is dict and is_per_channel(type(op), k)}


def channel_keys(info: ArrayInfo) -> list[int | str]:
    """The names if they tell all channels apart, and else the indices."""
    names = [name for name in channel_names(info) if name]
    return list(names if len(set(names)) == channel_count(info) else range(channel_count(info)))


def channel_index(key: int | str, info: ArrayInfo) -> int:
    """Typed text does not tell the name "488" from an index, so either may stand for the other."""
    count, names, text = channel_count(info), channel_names(info), str(key)
    if isinstance(key, int) and key < count:
        return key
    named = [i for i, name in enumerate(names) if name == text] or [
        i for i, name in enumerate(names) if name and name.casefold() == text.casefold()
    ]
    if len(named) == 1:
        return named[0]
    if not named and text in map(str, range(count)):
        return int(text)
    cause = f"several channels are named {key!r}" if named else f"there is no channel {key!r}"
    raise InputError(f"{cause}; {_listed(info)}")


def channel_text(index: int, info: ArrayInfo) -> str:
    name = channel_names(info)[index]
    return f"{index} ({name!r})" if name else str(index)


def _listed(info: ArrayInfo) -> str:
    count = channel_count(info)
    if count == 1:
        return f"the only channel is {channel_text(0, info)}"
    if not any(channel_names(info)):
        return f"they are 0 to {count - 1}"
    texts = [channel_text(i, info) for i in range(min(count, _MAX_LISTED))]
    return f"they are {', '.join(texts)}" + f" and so on to {count - 1}" * (count > _MAX_LISTED)


def in_channel_order(given: Mapping[int | str, _T], info: ArrayInfo) -> list[_T]:
    values: dict[int, _T] = {}
    for key, value in given.items():
        if (index := channel_index(key, info)) in values:
            raise InputError(f"channel {channel_text(index, info)} is given twice")
        values[index] = value
    for index in range(channel_count(info)):
        if index not in values:
            raise InputError(f"channel {channel_text(index, info)} has no value; {_listed(info)}")
    return [values[index] for index in range(len(values))]


def channel_ops(op: _Op, info: ArrayInfo) -> list[_Op]:
    """The op with each channel's numbers; none if all channels share them."""
    values = {}
    for name, given in given_per_channel(op).items():
        try:
            values[name] = in_channel_order(given, info)
        except InputError as error:
            raise InputError(f"{op.name}'s {name}: {error}") from None
    ops = []
    for index in range(channel_count(info) if values else 0):
        own = {name: each[index] for name, each in values.items()}
        try:
            ops.append(type(op)(**(dict(op) | own)))
        except InputError as error:
            raise InputError(f"{error}, in channel {channel_text(index, info)}") from None
    return ops


def merged(results: Sequence[Image], source: Image) -> Image:
    """One image of those that an op makes of `source` for each channel.

    They may differ only in the values of pointwise passes. Equal values get a table too, so that
    no edit changes a template.
    """
    if len(results) == 1:
        return results[0]
    new: dict[Image, Image] = {}
    for twins in zip(*(images_behind(each, source) for each in results), strict=True):
        image = twins[0]
        if image is source or (template := image.template) is None:
            new[image] = image
            continue
        reads = tuple(read._replace(image=new[read.image]) for read in image.reads)
        values = image.values
        if values and not any(read.axes for read in reads):
            columns = zip(template.slots, *(each.values for each in twins), strict=True)
            with np.errstate(over="ignore"):
                values = tuple(
                    np.array(column, slot.dtype) if slot.dtype.kind != "b" else column[0]
                    for slot, *column in columns
                )
            template, reads = _with_tables(template, len(results)), (*reads, Read(CHANNEL))
        new[image] = Image(image.dtype, template, reads, values)
    return new[results[0]]


@functools.lru_cache(TEMPLATES_KEPT)
def _with_tables(template: Template, count: int) -> Template:
    """Switches stay as they are, since they are the same for all channels."""
    slots = tuple(slot._replace(is_table=slot.dtype.kind != "b") for slot in template.slots)
    channel = algebra.load(len(template.operands), CHANNEL.dtype)
    # A block may overhang the volume, and a vector its row.
    channel = algebra.apply("min", algebra.apply("max", channel, 0), count - 1)
    channel = algebra.cast(channel, INT64)

    def looked_up(node: Node) -> Node:
        is_table = node.op == "parameter" and slots[node.detail].is_table
        return algebra.table(node.detail, node.dtype, channel) if is_table else node

    operands = (*template.operands, Operand(CHANNEL.dtype))
    return Template(algebra.rewrite(template.root, looked_up), operands, slots)


def channel_blocks(boxes: Sequence[Box], info: ArrayInfo, session: Session) -> Array:
    """The blocks of `CHANNEL`."""
    axis, shape = info.axes.index("c"), boxes[0].shape
    indices = np.array([range(box.start[axis], box.stop[axis]) for box in boxes], CHANNEL.dtype)
    sides = [side if i == axis else 1 for i, side in enumerate(shape)]
    indices = indices.reshape(len(boxes), *sides)
    if session.device is CPU:
        # Its kernels need only a row to be in memory, which runs on across interleaved colours.
        row = -2 if axis == len(shape) - 1 else -1
        rows = np.broadcast_to(indices, (len(boxes), *sides[:row], *shape[row:])).copy()
        return np.broadcast_to(rows, (len(boxes), *shape))
    blocks = session.device.xp.empty((len(boxes), *shape), CHANNEL.dtype)
    blocks[...] = session.table(indices)
    return blocks
