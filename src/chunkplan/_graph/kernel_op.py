"""Ops that the compiler can see inside: the built-in ones, and those that `kernel` makes.

Such an op describes its result as an `Image` of the kernel compiler, in `op_image`. Its numbers may
be given per channel. It is then traced once for each channel, and the numbers become tables, which
the kernel looks up by a further input that holds each voxel's channel. So it still fuses.

A word such as "otsu" may stand for a number. The op is then traced with a placeholder for each
channel, which gives its geometry, and traced again once a sample has given the numbers.
"""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Self,
    TypeAlias,
    TypeGuard,
    TypeVar,
    get_args,
)

import numpy as np
from numpy.typing import NDArray
from pydantic import Discriminator, Field, PlainValidator, Tag, create_model

from chunkplan._devices import CPU, Array, Session, device_of
from chunkplan._errors import InputError, describe
from chunkplan._graph.geometry import Regrid
from chunkplan._graph.op import Detail, Op, Site, check_real, detail_after, with_state
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.info import (
    UNIT,
    UNKNOWN,
    Basis,
    Kind,
    ValueRange,
    channel_count,
    channel_names,
    default_axes,
    spatial_axes,
    stored_range,
    unchecked_replace,
    value_range,
)
from chunkplan._kernels import ir
from chunkplan._kernels.ir import FLOAT32, FLOAT64, INT32, INT64, UINT8, DType, Node
from chunkplan._kernels.language import Definition, KernelError, ValueKind, holds
from chunkplan._kernels.program import (
    TEMPLATES_KEPT,
    Image,
    Operand,
    Program,
    Read,
    Template,
    images_behind,
)
from chunkplan._kernels.tracer import Formula, Given, formula_of

_T = TypeVar("_T")
_KernelOp = TypeVar("_KernelOp", bound="KernelOp")

_MAX_LISTED = 20
# No op does nothing with this number, as some do with 0 or 1.
_PLACEHOLDER = 7.0
CHANNEL = Image(INT32)
"""The input of a program that holds each voxel's channel."""
_CONTRACT = ("apply", "apply_at", "apply_batch", "output_info", "halo")
_KINDS = {bool: ValueKind.BOOL, int: ValueKind.INT, float: ValueKind.FLOAT}

_Int64 = Field(ge=-(2**63), lt=2**63)
_definition_of = functools.cache(Definition.of)


class Gives(enum.Enum):
    """How the values of an op's result relate to those of its input."""

    VOXELS = enum.auto()
    """They are voxels of the input, and so keep its dtype, its kind and its range."""
    MEANS = enum.auto()
    """They are smoothed or sharpened. Black and white stay the values that they were."""
    RESIDUES = enum.auto()
    """They are what is left after taking away an image of the same range."""
    DERIVATIVES = enum.auto()
    """They are differences of nearby voxels, which may be far smaller than the range."""
    ANYTHING = enum.auto()


class KernelOp(Op):
    """An op that is compiled, and fused with its neighbours."""

    device = "any"
    op_gives: ClassVar[Gives] = Gives.ANYTHING
    op_changes_grid: ClassVar[bool] = False
    """Whether `op_regrid` may give another grid. Such an op starts a stage."""
    _takes_complex: ClassVar[bool] = False
    op_pools: ClassVar[bool] = False
    """Whether each voxel is made from many, so that a halo on the result would be dear."""
    op_is_pointwise: ClassVar[bool] = False
    """Whether it reads only the voxel that it writes, whatever its parameters are."""
    _is_linear: ClassVar[bool] = False
    """Whether its result on averaged voxels is about the average of its result."""
    op_reach: ClassVar[Shape | None] = None
    """Its halo on the last axes, if no parameter changes that."""
    _site: ClassVar[Site | None] = None
    """Where it is applied, in the copy that `op_at` makes."""

    def op_image(self, source: Image, site: Site) -> Image:
        """Describe the result to the compiler, with the numbers of one channel."""
        raise NotImplementedError

    def op_range(self, site: Site, dtype: DType) -> ValueRange:
        """Return the range of the result, which has `dtype`."""
        given = value_range(site.info)
        gives = self.op_gives
        if gives is Gives.VOXELS or gives is Gives.MEANS:
            return given
        if gives is Gives.RESIDUES or (gives is Gives.DERIVATIVES and given[:2] == (0, 1)):
            return given.at_most(Basis.WIDTH)
        return given.after_any_code if dtype.kind == "f" else stored_range(dtype)

    def op_misfits(self, source: Image, site: Site) -> tuple[Image, str] | None:
        """Return a mask of the voxels for which the op must fail, and the message, if any can."""
        return None

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        """Return the detail of the result at a coarse level, or None if it needs a finer one."""
        return detail_after(
            given,
            is_pointwise=self.op_is_pointwise,
            is_linear=self._is_linear,
            any_level=self.any_level,
        )

    def op_regrid(self, site: Site) -> Regrid:
        return Regrid((1,) * len(site.info.shape))

    def op_numbers(
        self, sample: Sequence[NDArray[Any]], info: ArrayInfo, is_whole: bool
    ) -> dict[str, Any]:
        """Return the fields that are left to the data, given each channel's sorted voxels."""
        raise NotImplementedError

    def op_applied(
        self, source: Image, site: Site, numbers: Mapping[str, Any] | None = None
    ) -> tuple[Image, ArrayInfo]:
        """Trace the op for all channels, and return its result with a description of that.

        `numbers` are from `op_numbers`. The description never depends on them.
        """
        info = site.info
        if not self._takes_complex:
            check_real(info, self.name)
        if self.op_inputs and not site.others:
            count = len(self.op_inputs)
            site = site._replace(others=(source,) * count, other_infos=(info,) * count)
        ops = traced = channel_ops(self, info)
        if numbers:
            traced = channel_ops(self.model_copy(update=numbers), info)
        elif left_to_data(self):
            traced = [op.model_copy(update=_placeholders(op)) for op in ops]
        image = _merged([op.op_image(source, site) for op in traced], source)
        kind = self._kind(site)
        if self.op_changes_grid:
            info = self.op_regrid(site).result_info(info)
        dtype = info.dtype if self._keeps_dtype(site) else image.dtype
        ranges = {UNIT} if kind == "mask" else {op.op_range(site, dtype) for op in ops}
        own = ranges.pop() if len(ranges) == 1 else UNKNOWN
        if (dtype, kind, own) != (info.dtype, info.kind, info.tracked_range):
            info = unchecked_replace(info, dtype=dtype, kind=kind, tracked_range=own)
        return image, info

    def _kind(self, site: Site) -> Kind:
        return site.info.kind if self.op_gives is Gives.VOXELS else "image"

    def _keeps_dtype(self, site: Site) -> bool:
        """Return whether the result has the input's dtype, even one that kernels lack.

        That dtype must hold each value, or fusion would skip a rounding.
        """
        return self.op_gives is Gives.VOXELS

    # The engine compiles the op, and needs the rest only for a subclass that overrides some of it.

    @property
    def halo(self) -> int | Shape:
        # No channel's number changes it.
        one = {name: next(iter(each.values()), 0) for name, each in given_per_channel(self).items()}
        one |= _placeholders(self)
        site = self._site_for(FLOAT32, self._usual_ndim())
        halo = _program_alone(self.model_copy(update=one), site)[0].halo
        return halo[0] if len(set(halo)) == 1 and self._site is None else halo

    def apply(self, block: Array, *_: Any, **others: Any) -> Array:
        """Return the result for one block, less the halo."""
        if left_to_data(self):
            raise InputError(f"{self.name} cannot find its values in one block; use a Pipeline")
        if given_per_channel(self):
            raise InputError(f"{self.name} cannot tell a block's channels; use a Pipeline")
        program, info = _program_alone(self, self._site_for(block.dtype, block.ndim))
        if self.op_changes_grid or self.op_inputs or min(program.result_shape(block.shape)) < 1:
            raise InputError(f"{self.name} cannot take this block alone; use a Pipeline")
        return device_of(block).run(program, block[None])[0].astype(info.dtype, copy=False)

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        return self.op_applied(Image(stored_as(info.dtype)), Site(info, info, "edge"))[1]

    def op_at(self, site: Site) -> Self:
        return with_state(self, _site=site)

    def _usual_ndim(self) -> int:
        return max((len(value) for _, value in self if isinstance(value, tuple)), default=3)

    def _site_for(self, dtype: DType, ndim: int) -> Site:
        if (site := self._site) is not None:
            return site._replace(info=replace(site.info, dtype=dtype, kind="image"))
        # The volume has no bounds, so that no axis is taken for too short to filter.
        ones = (1,) * ndim
        zeros = (0.0,) * ndim
        units = (None,) * ndim
        info = ArrayInfo((2**40,) * ndim, dtype, ones, default_axes(ndim), ones, zeros, units)
        return Site(info, info, "edge")


def is_compiled(op: Op) -> TypeGuard[KernelOp]:
    """Return whether it is a `KernelOp`, and not a subclass that has changed what the op does."""
    if not isinstance(op, KernelOp):
        return False
    return all(getattr(type(op), name) is getattr(KernelOp, name) for name in _CONTRACT)


def _program_alone(op: KernelOp, site: Site) -> tuple[Program, ArrayInfo]:
    source = Image(stored_as(site.info.dtype))
    if op.op_changes_grid:
        return Program(source, source, (1,) * len(site.info.shape)), site.info
    image, info = op.op_applied(source, site)
    return Program(source, image, (1,) * len(info.shape)), info


def stored_as(dtype: DType) -> DType:
    """Return the dtype that kernels hold such voxels in: they have no bool, half or long double."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return FLOAT32 if dtype.itemsize < 4 else FLOAT64
    return UINT8 if dtype.kind == "b" else np.dtype(dtype).newbyteorder("=")


class FormulaOp(KernelOp):
    """The base of the ops that `kernel` makes. Unfinished exports have hashed its name."""

    op_definition: ClassVar[Definition]

    def _values(self) -> list[Any]:
        return [getattr(self, each.name) for each in self.op_definition.parameters]

    def op_as_now(self) -> Self:
        """Return this op with the values that the outside names in its code have now."""
        if (definition := type(self).op_definition.as_now()) is self.op_definition:
            return self
        reach = formula_of(definition, FLOAT32, _given(self._values(), FLOAT32)).reach
        return with_state(self, op_definition=definition, op_is_pointwise=not reach)

    def op_formula(self, voxel: DType) -> Formula:
        return formula_of(self.op_definition, voxel, _given(self._values(), voxel))

    def op_image(self, source: Image, site: Site) -> Image:
        formula = self.op_formula(source.dtype)
        axes = site.info.axes
        if len(formula.reach) > len(axes):
            raise InputError(
                f"{formula.neighbour_read}: {self.name} reads neighbours on "
                f"{len(formula.reach)} axes, but the axes are {''.join(axes)}"
            )
        # Spatial axes count as the last ones, so that x[0, 1] does not mix colours.
        order = sorted(range(len(axes)), key=spatial_axes(axes).__contains__)
        return formula.image(source, order[len(axes) - len(formula.reach) :], self._values())

    def _kind(self, site: Site) -> Kind:
        kind = self.op_formula(stored_as(site.info.dtype)).kind
        if kind is ValueKind.BOOL:
            return "mask"
        return site.info.kind if kind is ValueKind.VOXEL else "image"

    def _usual_ndim(self) -> int:
        return len(self.op_formula(FLOAT32).reach) or 1


def kernel(function: Callable[..., Any]) -> type[Op]:
    """Turn a function of one voxel into an op that is compiled and fused on every device.

    The first parameter is the voxel, and ``x[0, 1]`` is a neighbour of it. The others become the
    op's fields. The body may use arithmetic, comparisons, `math` functions, ``if``, ``for`` over
    a range with ``break``, and other kernels.

    Raises
    ------
    ChunkplanError
        With the file, the line and the reason, if the function uses anything else.
    """
    definition = Definition.of(function)
    annotations = _annotations(function, definition)
    kinds = tuple(_declared_kind(definition, each, annotations) for each in definition.parameters)
    # What is outside the subset does not depend on the voxels' dtype.
    formula = formula_of(definition, FLOAT32, tuple(map(Given, kinds)))
    fields: dict[str, Any] = {}
    for i, parameter in enumerate(definition.parameters):
        plain = next(each for each in _KINDS if _KINDS[each] is kinds[i])
        annotation = annotations.get(parameter.name, plain)
        if plain is int:
            annotation = Annotated[annotation, _Int64]
            if parameter.name not in annotations and _may_be_float(definition, kinds, i):
                annotation = annotation | float
        if parameter.default is parameter.empty:
            fields[parameter.name] = (annotation, Field(examples=[plain(1)]))
        else:
            fields[parameter.name] = (annotation, plain(parameter.default))
    cls = create_model(
        definition.name, __base__=FormulaOp, __module__=function.__module__, **fields
    )
    cls.name = definition.name
    cls.op_definition = definition
    cls.op_is_pointwise = not formula.reach
    cls.op_reach = formula.reach[::-1]
    cls.__doc__ = function.__doc__
    cls.__qualname__ = function.__qualname__
    return cls


def by_formula(function: Callable[..., Any], source: Image, *values: Any) -> Image:
    """Apply a built-in pointwise kernel. A NumPy scalar has the voxels' own dtype."""
    formula = formula_of(_definition_of(function), source.dtype, _given(values, source.dtype))
    return formula.image(source, (), values)


def _given(values: Sequence[Any], voxel: DType) -> tuple[Given, ...]:
    return tuple(
        Given(
            _KINDS.get(type(v), ValueKind.VOXEL), type(v) is int and holds(voxel, v), bool(v != v)
        )
        for v in values
    )


def _annotations(function: Callable[..., Any], definition: Definition) -> dict[str, Any]:
    annotations = {}
    for parameter in definition.parameters:
        name = parameter.name
        given = parameter.annotation
        if name.startswith(("_", "model_")) or hasattr(FormulaOp, name):
            raise definition.refusal(definition.tree, f"{name} is reserved; rename the parameter")
        if given is parameter.empty:
            continue
        try:
            annotations[name] = (
                eval(given, function.__globals__) if isinstance(given, str) else given
            )
        except Exception as error:
            reason = f"the type of {name} cannot be read: {describe(error)}"
            raise definition.refusal(definition.tree, reason) from None
    return annotations


def _may_be_float(definition: Definition, kinds: tuple[ValueKind, ...], position: int) -> bool:
    """Return whether an unannotated ``gain=2`` may take 2.5 too, or the body needs it whole."""
    try:
        trial = (*kinds[:position], ValueKind.FLOAT, *kinds[position + 1 :])
        formula_of(definition, FLOAT32, tuple(map(Given, trial)))
    except KernelError:
        return False
    return True


def _declared_kind(
    definition: Definition, parameter: inspect.Parameter, annotations: dict[str, Any]
) -> ValueKind:
    default = parameter.default
    default = default.item() if isinstance(default, np.generic) else default
    has_default = default is not parameter.empty
    declared = annotations.get(parameter.name, type(default) if has_default else int)
    if typing.get_origin(declared) is Annotated:
        declared = typing.get_args(declared)[0]
    kind = next((kind for plain, kind in _KINDS.items() if declared is plain), None)
    if kind is None or (has_default and _KINDS.get(type(default), ValueKind.REAL) > kind):
        reason = f"{parameter.name} must be a float, an int or a bool, with a default to match"
        raise definition.refusal(definition.tree, reason)
    if type(default) is int and not -(2**63) <= default < 2**63:
        reason = f"the default of {parameter.name} must fit in 64 bits; write it as a float"
        raise definition.refusal(definition.tree, reason)
    return kind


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
    """Return whether a field may be given per channel."""

    def has_keys(annotation: Any) -> bool:
        return annotation is _KEY_CHECK or any(map(has_keys, get_args(annotation)))

    return name in cls.model_fields and has_keys(cls.model_fields[name].annotation)


def given_per_channel(op: Op) -> dict[str, dict[int | str, Any]]:
    """Return the fields that this op has been given per channel."""
    if dict not in map(type, vars(op).values()):
        return {}
    return {k: v for k, v in vars(op).items() if type(v) is dict and is_per_channel(type(op), k)}


def left_to_data(op: Op) -> list[str]:
    """Return the fields that have a word, such as "otsu", in place of some channel's number."""
    return [
        name
        for name, value in vars(op).items()
        if (type(value) is str or (type(value) is dict and str in map(type, value.values())))
        and is_per_channel(type(op), name)
    ]


def _placeholders(op: Op) -> dict[str, float]:
    return dict.fromkeys(left_to_data(op), _PLACEHOLDER)


def differs_by_channel(op: Op) -> bool:
    """Return whether each channel may have numbers of its own."""
    return bool(given_per_channel(op) or left_to_data(op))


def channel_keys(info: ArrayInfo) -> list[int | str]:
    """Return the channels' names if they tell all of them apart, and else their indices."""
    names = [name for name in channel_names(info) if name]
    return list(names if len(set(names)) == channel_count(info) else range(channel_count(info)))


def channel_index(key: int | str, info: ArrayInfo) -> int:
    """Find a channel. Typed text does not tell the name "488" from an index, so either will do."""
    count = channel_count(info)
    names = channel_names(info)
    text = str(key)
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


def _channel_text(index: int, info: ArrayInfo) -> str:
    name = channel_names(info)[index]
    return f"{index} ({name!r})" if name else str(index)


def _listed(info: ArrayInfo) -> str:
    count = channel_count(info)
    if count == 1:
        return f"the only channel is {_channel_text(0, info)}"
    if not any(channel_names(info)):
        return f"they are 0 to {count - 1}"
    texts = [_channel_text(i, info) for i in range(min(count, _MAX_LISTED))]
    rest = f" and so on to {count - 1}" if count > _MAX_LISTED else ""
    return f"they are {', '.join(texts)}{rest}"


def in_channel_order(given: Mapping[int | str, _T], info: ArrayInfo) -> list[_T]:
    """List values that are given by name or index. Each channel must have exactly one."""
    values: dict[int, _T] = {}
    for key, value in given.items():
        if (index := channel_index(key, info)) in values:
            raise InputError(f"channel {_channel_text(index, info)} is given twice")
        values[index] = value
    for index in range(channel_count(info)):
        if index not in values:
            raise InputError(f"channel {_channel_text(index, info)} has no value; {_listed(info)}")
    return [values[index] for index in range(len(values))]


def channel_ops(op: _KernelOp, info: ArrayInfo) -> list[_KernelOp]:
    """Return the op with each channel's values in turn, or just once if all share its numbers."""
    if not differs_by_channel(op):
        return [op]
    values = {}
    for name, given in given_per_channel(op).items():
        try:
            values[name] = in_channel_order(given, info)
        except InputError as error:
            raise InputError(f"{op.name}'s {name}: {error}") from None
    ops: list[_KernelOp] = []
    for index in range(channel_count(info)):
        own = {name: each[index] for name, each in values.items()}
        try:
            ops.append(type(op)(**(dict(op) | own)))
        except InputError as error:
            raise InputError(f"{error}, in channel {_channel_text(index, info)}") from None
    return ops


def _merged(results: Sequence[Image], source: Image) -> Image:
    """Merge the images that an op makes of `source` for each channel into one.

    They may differ only in the values of pointwise passes. Equal values get a table too, so that no
    edit changes a template.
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
            template = _with_tables(template, len(results))
            reads = (*reads, Read(CHANNEL))
        new[image] = Image(image.dtype, template, reads, values)
    return new[results[0]]


@functools.lru_cache(TEMPLATES_KEPT)
def _with_tables(template: Template, count: int) -> Template:
    """Turn a template's numbers into tables. Switches are the same for all channels, and stay."""
    slots = tuple(slot._replace(is_table=slot.dtype.kind != "b") for slot in template.slots)
    channel = ir.load(len(template.operands), CHANNEL.dtype)
    # A block may overhang the volume, and a vector its row.
    channel = ir.apply("min", ir.apply("max", channel, 0), count - 1)
    channel = ir.cast(channel, INT64)

    def looked_up(node: Node) -> Node:
        is_table = node.op == "parameter" and slots[node.detail].is_table
        return ir.table(node.detail, node.dtype, channel) if is_table else node

    operands = (*template.operands, Operand(CHANNEL.dtype))
    return Template(ir.rewrite(template.root, looked_up), operands, slots)


def channel_blocks(boxes: Sequence[Box], info: ArrayInfo, session: Session) -> Array:
    """Return the blocks of `CHANNEL` for these boxes."""
    axis = info.axes.index("c")
    shape = boxes[0].shape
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
