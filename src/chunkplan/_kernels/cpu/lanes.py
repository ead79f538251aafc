"""Vectors for the hand-written kernels, which numba compiles.

Every op takes vectors and scalars alike, and keeps their exact type, where numba's own operators
would widen it.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from chunkplan._kernels.cpu import instructions

_SCALARS = {"bool": types.boolean} | {
    str(each): each for each in (*types.integer_domain, *types.real_domain)
}


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, count: int) -> None:
        self.scalar, self.count = scalar, count
        super().__init__(f"{scalar}x{count}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        scalar = manager.lookup(lanes.scalar).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(scalar, lanes.count))


def _namespace(members: dict[str, Any]) -> ModuleType:
    """numba looks a module's attributes up while it compiles."""
    module = ModuleType("types")
    vars(module).update(members)
    return module


def vectors(count: int) -> ModuleType:
    return _namespace({name: Lanes(scalar, count) for name, scalar in _SCALARS.items()})


def _scalar(kind: Any) -> Any:
    return kind.scalar if isinstance(kind, Lanes) else kind


def _shaped(scalar: Any, *like: Any) -> Any:
    return next((Lanes(scalar, each.count) for each in like if isinstance(each, Lanes)), scalar)


def _dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype(str(_scalar(kind)))


def _op(name: str, arity: int) -> Any:
    def typed(*given: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return instructions.apply(builder, name, _dtype(given[-1]), values)

        result = _shaped(types.boolean if name == "eq" else _scalar(given[-1]), *given)
        return result(*given), generate

    definitions = (
        lambda context, a: typed(a),
        lambda context, a, b: typed(a, b),
        lambda context, a, b, c: typed(a, b, c),
    )
    return intrinsic(definitions[arity - 1])


_ARITIES = {"floor": 1, "fma": 3, "select": 3} | dict.fromkeys(
    ("add", "sub", "mul", "and", "eq", "min", "max"), 2
)
ops = _namespace({f"{name}_": _op(name, arity) for name, arity in _ARITIES.items()})


@intrinsic
def cast(context: Any, value: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return instructions.cast(builder, values[0], _dtype(value), _dtype(target.instance_type))

    return _shaped(target.instance_type, value)(value, target), generate


@intrinsic
def spread(context: Any, value: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return instructions.splat(builder, values[0], target.instance_type.count)

    return target.instance_type(value, target), generate


@intrinsic
def lanes_between(context: Any, first: Any, last: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return instructions.lanes_between(builder, values[0], values[1], target.instance_type.count)

    return target.instance_type(types.int64, types.int64, target), generate
