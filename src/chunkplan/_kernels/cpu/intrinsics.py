"""Vectors, loads and stores for the hand-written kernels, which numba compiles."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from chunkplan._kernels.cpu import machine
from chunkplan._kernels.cpu.machine import I32, I64, store_up_to

# --- Vectors for the hand-written kernels, which numba compiles.
#
# Every op takes vectors and scalars alike, and keeps their exact type, where numba's own operators
# would widen it.

_SCALARS = {"bool": types.boolean} | {
    str(each): each for each in (*types.integer_domain, *types.real_domain)
}


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, count: int) -> None:
        self.scalar = scalar
        self.count = count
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
            return machine.apply(builder, name, _dtype(given[-1]), values)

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
        return machine.cast(builder, values[0], _dtype(value), _dtype(target.instance_type))

    return _shaped(target.instance_type, value)(value, target), generate


@intrinsic
def spread(context: Any, value: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return machine.splat(builder, values[0], target.instance_type.count)

    return target.instance_type(value, target), generate


@intrinsic
def lanes_between(context: Any, first: Any, last: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return machine.lanes_between(builder, values[0], values[1], target.instance_type.count)

    return target.instance_type(types.int64, types.int64, target), generate


# --- Loads and stores for numba. An address is an integer, and an offset counts elements.

_WORD = types.int64


def _pointer(builder: Any, base: Any, offset: Any, kind: Any) -> Any:
    scalar = getattr(kind, "element", kind)
    first = builder.gep(builder.inttoptr(base, scalar.as_pointer()), [offset])
    return builder.bitcast(first, kind.as_pointer())


@intrinsic
def word(context: Any, base: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(builder, values[0], values[1], I64))

    return _WORD(_WORD, _WORD), generate


@intrinsic
def pointer(context: Any, address: Any, target: Any) -> Any:
    result = types.CPointer(target.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(_WORD, target), generate


@intrinsic
def load(context: Any, base: Any, offset: Any, target: Any) -> Any:
    result = target.instance_type

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(builder, values[0], values[1], context.get_data_type(result))
        value = builder.load(pointer, align=1)
        return builder.trunc(value, ir.IntType(1)) if result == types.boolean else value

    return result(_WORD, _WORD, target), generate


@intrinsic
def look_up(context: Any, base: Any, index: Any, target: Any) -> Any:
    result = Lanes(target.instance_type, index.count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, indices, _ = values
        vector = context.get_value_type(result)(ir.Undefined)
        for lane in map(I32, range(index.count)):
            offset = builder.extract_element(indices, lane)
            value = builder.load(_pointer(builder, base, offset, vector.type.element), align=1)
            vector = builder.insert_element(vector, value, lane)
        return vector

    return result(_WORD, index, target), generate


@intrinsic
def store(context: Any, base: Any, offset: Any, vector: Any, columns: Any) -> Any:
    """Store a vector, or as much of it as a row of `columns` holds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, offset, value, columns = values
        store_up_to(builder, value, _pointer(builder, base, offset, value.type), columns)
        return context.get_dummy_value()

    return types.void(_WORD, _WORD, vector, _WORD), generate
