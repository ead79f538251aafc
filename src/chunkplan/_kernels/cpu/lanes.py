"""Vectors for numba, and the IR's ops on them.

Every op takes vectors and scalars alike, and keeps their exact type, where numba's own operators
would widen it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from chunkplan._kernels.ir import C_FUNCTIONS

_I32, _I64 = ir.IntType(32), ir.IntType(64)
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


scalars = _namespace(_SCALARS)


def _scalar(kind: Any) -> Any:
    return kind.scalar if isinstance(kind, Lanes) else kind


def _shaped(scalar: Any, *like: Any) -> Any:
    return next((Lanes(scalar, each.count) for each in like if isinstance(each, Lanes)), scalar)


def splat(builder: Any, value: Any, count: int | None) -> Any:
    if count is None or isinstance(value.type, ir.VectorType):
        return value
    vector = ir.VectorType(value.type, count)(ir.Undefined)
    first = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_I32, count)(None))


def suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def call_named(builder: Any, name: str, result: Any, values: Sequence[Any]) -> Any:
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    return call_named(builder, f"llvm.{name}.{suffix(values[0].type)}", values[0].type, values)


def _by_lane(builder: Any, values: Sequence[Any], function: Callable[..., Any]) -> Any:
    """A real loop: a copy of each call per lane would only slow the compiler down."""
    vector = values[0].type
    places = [cgutils.alloca_once_value(builder, value) for value in values]
    with cgutils.for_range(builder, _I64(vector.count)) as loop:
        lanes = [
            builder.gep(builder.bitcast(place, vector.element.as_pointer()), [loop.index])
            for place in places
        ]
        builder.store(function(*map(builder.load, lanes)), lanes[0])
    return builder.load(places[0])


def _op(arity: int, emit: Callable[..., Any], *, is_test: bool = False) -> Any:
    """`emit` takes the builder, "f", "s" or "u" for the last value's kind, and the values."""

    def typed(*given: Any) -> Any:
        scalar = _scalar(given[-1])
        result = _shaped(types.boolean if is_test else scalar, *given)
        kind = "f" if scalar in types.real_domain else "s" if scalar in types.signed_domain else "u"

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            count = getattr(result, "count", None)
            return emit(builder, kind, *(splat(builder, value, count) for value in values))

        return result(*given), generate

    definitions = (
        lambda context, a: typed(a),
        lambda context, a, b: typed(a, b),
        lambda context, a, b, c: typed(a, b, c),
    )
    return intrinsic(definitions[arity - 1])


def _instruction(real: str, signed: str, unsigned: str | None = None) -> Any:
    names = {"f": real, "s": signed, "u": unsigned or signed}
    return _op(2, lambda builder, kind, a, b: getattr(builder, names[kind])(a, b))


def _compare(builder: Any, kind: str, relation: str, a: Any, b: Any) -> Any:
    if kind == "f":
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(
            relation, a, b
        )
    return (builder.icmp_signed if kind == "s" else builder.icmp_unsigned)(relation, a, b)


def _comparison(relation: str) -> Any:
    return _op(2, lambda builder, kind, a, b: _compare(builder, kind, relation, a, b), is_test=True)


def _extreme(relation: str) -> Any:
    return _op(2, lambda ll, kind, a, b: ll.select(_compare(ll, kind, relation, b, a), b, a))


def _built_in(name: str, arity: int = 1) -> Any:
    return _op(arity, lambda builder, kind, *values: call_llvm(builder, name, *values))


def _from_library(name: str, arity: int) -> Any:
    def emit(builder: Any, kind: str, *values: Any) -> Any:
        def call(*numbers: Any) -> Any:
            real = numbers[0].type
            return call_named(builder, name + "f" * (real == ir.FloatType()), real, numbers)

        is_vector = isinstance(values[0].type, ir.VectorType)
        return _by_lane(builder, values, call) if is_vector else call(*values)

    return _op(arity, emit)


_OPS = {
    "add": _instruction("fadd", "add"),
    "sub": _instruction("fsub", "sub"),
    "mul": _instruction("fmul", "mul"),
    "div": _instruction("fdiv", ""),
    "quotient": _instruction("", "sdiv", "udiv"),
    "fmod": _instruction("frem", "srem", "urem"),
    "and": _instruction("", "and_"),
    "or": _instruction("", "or_"),
    "xor": _instruction("", "xor"),
    "shl": _instruction("", "shl"),
    "shr": _instruction("", "ashr", "lshr"),
    "neg": _op(1, lambda ll, kind, a: ll.fneg(a) if kind == "f" else ll.sub(a.type(None), a)),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "min": _extreme("<"),
    "max": _extreme(">"),
    "select": _op(3, lambda builder, kind, *values: builder.select(*values)),
    "fma": _built_in("fmuladd", 3),
    "copysign": _built_in("copysign", 2),
    **{name: _built_in(name) for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint")},
    **{name: _from_library(name, arity) for name, arity in C_FUNCTIONS.items()},
}
ops = _namespace({f"{name}_": op for name, op in _OPS.items()})


@intrinsic
def cast(context: Any, value: Any, target: Any) -> Any:
    source, scalar = _scalar(value), target.instance_type
    result = _shaped(scalar, value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_wider = scalar.bitwidth > getattr(source, "bitwidth", 1)
        if source in types.real_domain and scalar in types.real_domain:
            name = "fpext" if is_wider else "fptrunc"
        elif source in types.real_domain:
            name = "fptosi" if scalar.signed else "fptoui"
        elif scalar in types.real_domain:
            name = "sitofp" if source in types.signed_domain else "uitofp"
        else:
            name = "trunc" if not is_wider else "sext" if source in types.signed_domain else "zext"
        return getattr(builder, name)(values[0], context.get_value_type(result))

    return result(value, target), generate


@intrinsic
def bitcast(context: Any, value: Any, target: Any) -> Any:
    result = _shaped(target.instance_type, value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(value, target), generate


@intrinsic
def from_bits(context: Any, bits: Any, target: Any) -> Any:
    result = target.instance_type

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        narrow = builder.trunc(values[0], ir.IntType(getattr(result, "bitwidth", 1)))
        return builder.bitcast(narrow, context.get_value_type(result))

    return result(types.int64, target), generate


@intrinsic
def spread(context: Any, value: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return splat(builder, values[0], target.instance_type.count)

    return target.instance_type(value, target), generate


@intrinsic
def lanes_between(context: Any, first: Any, last: Any, target: Any) -> Any:
    count = target.instance_type.count

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte = ir.IntType(8)
        numbers = ir.VectorType(byte, count)(list(range(count)))
        low, high = (
            splat(builder, builder.trunc(call_llvm(builder, "smin", end, _I64(count)), byte), count)
            for end in values[:2]
        )
        is_after = builder.icmp_signed(">=", numbers, low)
        return builder.and_(is_after, builder.icmp_signed("<", numbers, high))

    return target.instance_type(types.int64, types.int64, target), generate


@intrinsic
def any_lane(context: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate
