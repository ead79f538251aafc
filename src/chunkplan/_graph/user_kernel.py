"""`kernel`: a per-voxel function as an op."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, create_model

from chunkplan._errors import InputError, describe
from chunkplan._graph.kernel_op import KernelOp, Site, stored_as
from chunkplan._graph.op import Op
from chunkplan._grid.info import Kind as ArrayKind
from chunkplan._grid.info import spatial_axes
from chunkplan._kernels.image import Image
from chunkplan._kernels.ir import FLOAT32, DType
from chunkplan._kernels.language.definition import Definition, KernelError
from chunkplan._kernels.language.formula import Formula, Given, formula_of
from chunkplan._kernels.language.values import Kind, holds

_KINDS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}
_Int64 = Field(ge=-(2**63), lt=2**63)


class FormulaOp(KernelOp):
    name = "op"
    _definition: ClassVar[Definition]

    def _values(self) -> list[Any]:
        return [getattr(self, each.name) for each in self._definition.parameters]

    def _as_now(self) -> Self:
        """With what the outside names in its code mean now."""
        if (definition := type(self)._definition.as_now()) is self._definition:
            return self
        now = self.model_copy()
        vars(now)["_definition"] = definition
        reach = now._formula(FLOAT32).reach
        vars(now).update(_is_pointwise=not reach, _reach=reach[::-1])
        return now

    def _formula(self, voxel: DType) -> Formula:
        return formula_of(self._definition, voxel, _given(self._values(), voxel))

    def _image(self, source: Image, site: Site) -> Image:
        formula, axes = self._formula(source.dtype), site.info.axes
        if len(formula.reach) > len(axes):
            raise InputError(
                f"{formula.neighbour_read}: {self.name} reads neighbours on "
                f"{len(formula.reach)} axes, but the axes are {''.join(axes)}"
            )
        # Spatial axes count as the last ones, so that x[0, 1] does not mix colours.
        order = sorted(range(len(axes)), key=spatial_axes(axes).__contains__)
        return formula.image(source, order[len(axes) - len(formula.reach) :], self._values())

    def _kind(self, site: Site) -> ArrayKind:
        kind = self._formula(stored_as(site.info.dtype)).kind
        return "mask" if kind is Kind.BOOL else site.info.kind if kind is Kind.VOXEL else "image"

    def _neighbour_read(self, source: Image) -> str | None:
        return self._formula(source.dtype).neighbour_read

    def _usual_ndim(self) -> int:
        return len(self._formula(FLOAT32).reach) or 1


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
    cls.name, cls._definition = definition.name, definition
    cls._is_pointwise, cls._reach = not formula.reach, formula.reach[::-1]
    cls.__doc__, cls.__qualname__ = function.__doc__, function.__qualname__
    return cls


def by_formula(function: Callable[..., Any], source: Image, *values: Any) -> Image:
    """Apply a built-in pointwise kernel. A NumPy scalar has the voxels' own dtype."""
    formula = formula_of(_definition_of(function), source.dtype, _given(values, source.dtype))
    return formula.image(source, (), values)


def _given(values: Sequence[Any], voxel: DType) -> tuple[Given, ...]:
    return tuple(
        Given(_KINDS.get(type(v), Kind.VOXEL), type(v) is int and holds(voxel, v), bool(v != v))
        for v in values
    )


_definition_of = functools.cache(Definition.of)


def _annotations(function: Callable[..., Any], definition: Definition) -> dict[str, Any]:
    annotations = {}
    for parameter in definition.parameters:
        name, given = parameter.name, parameter.annotation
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


def _may_be_float(definition: Definition, kinds: tuple[Kind, ...], position: int) -> bool:
    """With no annotation, ``gain=2`` takes 2.5 as well, unless the body needs it to be whole."""
    try:
        trial = (*kinds[:position], Kind.FLOAT, *kinds[position + 1 :])
        formula_of(definition, FLOAT32, tuple(map(Given, trial)))
    except KernelError:
        return False
    return True


def _declared_kind(
    definition: Definition, parameter: inspect.Parameter, annotations: dict[str, Any]
) -> Kind:
    default = parameter.default
    default = default.item() if isinstance(default, np.generic) else default
    has_default = default is not parameter.empty
    declared = annotations.get(parameter.name, type(default) if has_default else int)
    if typing.get_origin(declared) is Annotated:
        declared = typing.get_args(declared)[0]
    kind = next((kind for plain, kind in _KINDS.items() if declared is plain), None)
    if kind is None or (has_default and _KINDS.get(type(default), Kind.REAL) > kind):
        reason = f"{parameter.name} must be a float, an int or a bool, with a default to match"
        raise definition.refusal(definition.tree, reason)
    if type(default) is int and not -(2**63) <= default < 2**63:
        reason = f"the default of {parameter.name} must fit in 64 bits; write it as a float"
        raise definition.refusal(definition.tree, reason)
    return kind
