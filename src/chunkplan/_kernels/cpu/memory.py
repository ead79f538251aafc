"""Loads and stores for numba. An address is an integer, and an offset counts elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chunkplan._kernels.cpu.lanes import Lanes, call_llvm, call_named, splat, suffix

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORD = types.int64


def _pointer(builder: Any, base: Any, offset: Any, kind: Any) -> Any:
    scalar = getattr(kind, "element", kind)
    first = builder.gep(builder.inttoptr(base, scalar.as_pointer()), [offset])
    return builder.bitcast(first, kind.as_pointer())


def _collected(builder: Any, vector: Any, base: Any, offset_of: Callable[[int], Any]) -> Any:
    result = vector(ir.Undefined)
    for lane in range(vector.count):
        value = builder.load(_pointer(builder, base, offset_of(lane), vector.element), align=1)
        result = builder.insert_element(result, value, _I32(lane))
    return result


@intrinsic
def word(context: Any, base: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(builder, values[0], values[1], _I64))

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
def gather(context: Any, base: Any, offset: Any, step: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, offset, step, _ = values
        vector = context.get_value_type(target.instance_type)
        return _collected(
            builder, vector, base, lambda lane: builder.add(offset, builder.mul(step, _I64(lane)))
        )

    return target.instance_type(_WORD, _WORD, _WORD, target), generate


@intrinsic
def look_up(context: Any, base: Any, index: Any, target: Any) -> Any:
    scalar = target.instance_type
    result = Lanes(scalar, index.count) if isinstance(index, Lanes) else scalar

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, indices, _ = values
        kind = context.get_value_type(result)
        if result is scalar:
            return builder.load(_pointer(builder, base, indices, kind))
        return _collected(builder, kind, base, lambda i: builder.extract_element(indices, _I32(i)))

    return result(_WORD, index, target), generate


@intrinsic
def store(context: Any, base: Any, offset: Any, vector: Any, columns: Any) -> Any:
    """Store a vector, or as much of it as a row of `columns` holds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base, offset, value, columns = values
        pointer = _pointer(builder, base, offset, value.type)
        is_whole = builder.icmp_signed(">=", columns, _I64(vector.count))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(value, pointer, align=1)
            with part:
                spilled = cgutils.alloca_once_value(builder, value)
                cgutils.raw_memcpy(builder, pointer, spilled, columns, vector.scalar.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(_WORD, _WORD, vector, _WORD), generate


def _accumulator(fold: str, neutral: Callable[[Any], int]) -> Any:
    """Folds the signed values of the lanes in a mask into int64 bins: one bin, or one each."""

    def definition(context: Any, base: Any, bins: Any, vector: Any, mask: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            base, places, value, inside = values
            scalar = value.type.element
            outside = splat(builder, scalar(neutral(vector.scalar)), vector.count)
            value = builder.select(inside, value, outside)
            if isinstance(bins, Lanes):
                pairs = [
                    [builder.extract_element(each, _I32(lane)) for each in (places, value)]
                    for lane in range(vector.count)
                ]
            else:
                name = f"llvm.vector.reduce.{fold}.{suffix(value.type)}"
                pairs = [[places, call_named(builder, name, scalar, [value])]]
            for place, amount in pairs:
                pointer = _pointer(builder, base, place, _I64)
                both = builder.load(pointer), builder.sext(amount, _I64)
                folded = builder.add(*both) if fold == "add" else call_llvm(builder, fold, *both)
                builder.store(folded, pointer)
            return context.get_dummy_value()

        return types.void(_WORD, bins, vector, mask), generate

    return intrinsic(definition)


add_at = _accumulator("add", lambda scalar: 0)
max_at = _accumulator("smax", lambda scalar: scalar.minval)


@intrinsic
def launch(context: Any, kernel: Any, frame: Any, addresses: Any, first: Any, last: Any) -> Any:
    """Call the compiled kernel at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unused = cgutils.alloca_once(builder, _I64)
        prototype = ir.FunctionType(_I32, [unused.type] * 2 + [_I64] * 4)
        function = builder.inttoptr(values[0], prototype.as_pointer())
        builder.call(function, [unused, unused, *values[1:]])
        return context.get_dummy_value()

    return types.void(*[_WORD] * 5), generate
