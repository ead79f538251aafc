"""Loads and stores for numba. An address is an integer, and an offset counts elements."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from chunkplan._kernels.cpu.instructions import I32, I64, store_up_to
from chunkplan._kernels.cpu.lanes import Lanes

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
