"""numba's part: vectors and raw memory for the hand-written kernels, and their compiler.

Only this module uses numba's internals, which is why pyproject.toml bounds its version. They are
the option ``_nrt``, the mangled name and calling convention of a compiled function, and the
``context`` that an intrinsic is given.

In a kernel an address is an integer, and an offset counts elements.
"""

from __future__ import annotations

import importlib
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from chunkplan._kernels.cpu import machine
from chunkplan._kernels.ir import C_FUNCTIONS

LANES = 8
# An idle compiler holds a few hundred MB, and a new one takes a second to start.
_IDLE_SECONDS = 120
# With no wrappers and no allocation, a kernel needs neither Python nor numba's runtime.
_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_C_LIBRARY = {*C_FUNCTIONS, "fmod", "ldexp", "exp10", "sqrt"}
_WORD = types.int64


def object_code(module_name: str, variant: tuple[object, ...]) -> bytes:
    """Compile a module's ``run``, or its ``run_for(*variant)``, which takes four integers.

    The object file needs the C library and no more.
    """
    source = importlib.import_module(module_name)
    signature = (_WORD,) * 4
    kernel = numba.njit(signature, **_OPTIONS)(source.run_for(*variant) if variant else source.run)
    module = llvm.parse_assembly(kernel.inspect_llvm(signature))
    for each in module.functions:
        if each.name == kernel.overloads[signature].fndesc.llvm_func_name:
            each.name = machine.ENTRY
        elif not each.is_declaration:
            each.linkage = "internal"
        elif not (each.name.startswith("llvm.") or {each.name, each.name[:-1]} & _C_LIBRARY):
            # Loading it would leave the call dangling, and crash.
            raise RuntimeError(f"numba {numba.__version__} made a kernel that calls {each.name}")
    return bytes(machine.target_machine().emit_object(module))


def serve() -> None:
    """Compile for the parent process, until that ends or has asked for nothing for a while."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must not end up among the replies.
    os.dup2(2, 1)
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        try:
            request = pickle.load(requests)
        except EOFError:
            os._exit(0)
        finally:
            idle.cancel()
        pickle.dump(object_code(*request), replies)
        replies.flush()


class Vector(types.Type):  # type: ignore[misc]
    """numba's type for `LANES` numbers. Its ops keep that exact type, where numba would widen."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        self.dtype = np.dtype(str(scalar))
        super().__init__(f"{scalar}x{LANES}")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        scalar = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, LANES))


def _lowering(op: str) -> Callable[..., Any]:
    return lambda _, builder, signature, values: machine.apply(
        builder, op, signature.args[-1].dtype, values
    )


def _overload(op: str, *operators: object) -> None:
    for each in operators:
        type_callable(each)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
        lower_builtin(each, Vector, Vector)(_lowering(op))


_overload("add", operator.add, operator.iadd)
_overload("sub", operator.sub)
_overload("mul", operator.mul)
_overload("and", operator.and_)
floor = intrinsic(lambda _, a: (a(a), _lowering("floor")))
minimum = intrinsic(lambda _, a, b: (a(a, b), _lowering("min")))
maximum = intrinsic(lambda _, a, b: (a(a, b), _lowering("max")))
equal = intrinsic(lambda _, a, b: (Vector(types.boolean)(a, b), _lowering("eq")))
fma = intrinsic(lambda _, a, b, c: (a(a, b, c), _lowering("fma")))
select = intrinsic(lambda _, mask, a, b: (a(mask, a, b), _lowering("select")))


@intrinsic
def cast(context: Any, vector: Any, scalar: Any) -> Any:
    result = Vector(scalar.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return machine.cast(builder, values[0], vector.dtype, result.dtype)

    return result(vector, scalar), generate


@intrinsic
def splat(context: Any, number: Any) -> Any:
    """Return a vector with the number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return machine.splat(builder, values[0], LANES)

    return Vector(number)(number), generate


@intrinsic
def first_lanes(context: Any, count: Any) -> Any:
    """Return a mask of the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return machine.lanes_between(builder, machine.I64(0), values[0], LANES)

    return Vector(types.boolean)(_WORD), generate


def _place(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    scalar = getattr(kind, "element", kind)
    first = builder.gep(builder.inttoptr(address, scalar.as_pointer()), [offset])
    return builder.bitcast(first, kind.as_pointer())


@intrinsic
def pointer(context: Any, address: Any, scalar: Any) -> Any:
    result = types.CPointer(scalar.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(_WORD, scalar), generate


@intrinsic
def load(context: Any, address: Any, offset: Any, scalar: Any) -> Any:
    result = Vector(scalar.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(result)
        return builder.load(_place(builder, values[0], values[1], kind), align=1)

    return result(_WORD, _WORD, scalar), generate


@intrinsic
def equal_bytes(context: Any, address: Any, word: Any) -> Any:
    """Count how many of 32 bytes, from the first on, are those of a word that is repeated."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(machine.I8, 32)
        found = builder.load(builder.inttoptr(values[0], kind.as_pointer()), align=1)
        wanted = builder.bitcast(machine.splat(builder, values[1], 4), kind)
        differs = builder.bitcast(builder.icmp_unsigned("!=", found, wanted), machine.I32)
        return builder.zext(builder.cttz(differs, machine.I1(0)), machine.I64)

    return _WORD(_WORD, types.uint64), generate


@intrinsic
def gather(context: Any, address: Any, offsets: Any, scalar: Any) -> Any:
    """Load each lane from its own offset."""
    result = Vector(scalar.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(result.scalar)
        places = (_place(builder, values[0], at, kind) for at in machine.lanes(builder, values[1]))
        return machine.vector_of(builder, [builder.load(place, align=1) for place in places])

    return result(_WORD, offsets, scalar), generate


@intrinsic
def store(context: Any, address: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Store a vector, or its first `count` lanes if that is fewer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, offset, vector, count = values
        machine.store_up_to(builder, vector, _place(builder, address, offset, vector.type), count)
        return context.get_dummy_value()

    return types.void(_WORD, _WORD, vector, _WORD), generate
