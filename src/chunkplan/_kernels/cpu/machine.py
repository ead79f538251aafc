"""LLVM for this processor: write the IR's ops as instructions, compile them and load the result.

It needs llvmlite, but not numba. An op takes scalars and vectors alike.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir

from chunkplan._errors import DeviceError
from chunkplan._kernels.ir import C_FUNCTIONS, FLOAT32, FLOAT64, DType

Value: TypeAlias = Any
I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))

ENTRY = "chunkplan_kernel"
# By numba's convention, places for a result and for an exception come first. We use neither.
PROTOTYPE = ir.FunctionType(I32, [I8.as_pointer()] * 2 + [I64] * 4)
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 4)
_UNUSED = ctypes.pointer(ctypes.c_void_p())

# For floats, signed integers and unsigned ones.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "fmod": ("frem", "srem", "urem"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


@functools.cache
def processor() -> tuple[str, str, str]:
    """Return the triple, the model and the features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with contextlib.suppress(RuntimeError):
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def register_bytes() -> int:
    return 64 if "+avx512f" in processor()[2].split(",") else 32


@functools.cache
def missing_functions() -> frozenset[str]:
    """Return the C library's functions that a kernel may want and this process does not have."""
    # LLVM looks among the process's own symbols only once it has an engine.
    llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine()).close()
    names = (name + suffix for name in (*C_FUNCTIONS, "fmod") for suffix in ("", "f"))
    return frozenset(name for name in names if not llvm.address_of_symbol(name))


def target_machine() -> Any:
    triple, model, features = processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(model, features, opt=3, codemodel="jitdefault", jit=True)


def assembled(source: str) -> bytes:
    """Compile LLVM IR to an object file. LLVM works with the GIL released."""
    machine = target_machine()
    with llvm.parse_assembly(source, llvm.create_context()) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        _free(manager)
        return bytes(machine.emit_object(module))


def _free(manager: Any) -> None:
    """Free a pass manager. llvmlite hides the method behind an empty one, which leaks 60 kB."""
    if dispose := getattr(super(llvm.ffi.ObjectRef, manager), "_dispose", None):
        dispose()
        manager.detach()


class Kernel:
    """Loaded machine code that takes four integers."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self._entry = _Entry(self.address)

    def run(self, *words: int) -> None:
        """Call the code with the GIL released. The code lives only as long as this object."""
        self._entry(_UNUSED, _UNUSED, *words)


def new_kernel() -> Any:
    """Return a builder at the start of a new module's entry. Its integers are `args[2:]`."""
    return ir.IRBuilder(ir.Function(ir.Module(), PROTOTYPE, ENTRY).append_basic_block())


def scalar_type(dtype: DType) -> Any:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def lane_count(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def shaped_like(value: Value, scalar: Any) -> Any:
    count = lane_count(value)
    return ir.VectorType(scalar, count) if count else scalar


def splat(builder: Any, value: Value, count: int | None) -> Value:
    if count is None or lane_count(value):
        return value
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def lanes(builder: Any, vector: Value) -> Iterator[Value]:
    return (builder.extract_element(vector, I32(lane)) for lane in range(vector.type.count))


def vector_of(builder: Any, scalars: Sequence[Value]) -> Value:
    vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
    for lane, value in enumerate(scalars):
        vector = builder.insert_element(vector, value, I32(lane))
    return vector


def shuffle(builder: Any, a: Value, b: Value, picks: Sequence[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))


def joined(builder: Any, vectors: Sequence[Value]) -> Value:
    """Join a power of two of vectors, end to end."""
    while len(vectors) > 1:
        picks = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, a, b, picks) for a, b in pairs]
    return vectors[0]


def lanes_between(builder: Any, first: Value, last: Value, count: int) -> Value:
    """Return a mask of the lanes from `first` up to `last`."""
    numbers = ir.VectorType(I8, count)(list(range(count)))
    low, high = (
        splat(builder, builder.trunc(call_llvm(builder, "smin", end, I64(count)), I8), count)
        for end in (first, last)
    )
    is_after = builder.icmp_signed(">=", numbers, low)
    return builder.and_(is_after, builder.icmp_signed("<", numbers, high))


def suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def call_named(builder: Any, name: str, result: Any, values: Sequence[Value]) -> Value:
    prototype = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, prototype, name)
    return builder.call(function, values)


def call_llvm(builder: Any, name: str, *values: Value) -> Value:
    return call_named(builder, f"llvm.{name}.{suffix(values[0].type)}", values[0].type, values)


def repeat(
    builder: Any,
    firsts: Sequence[Value],
    goes_on: Callable[[Sequence[Value]], Value],
    step: Callable[[Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """Write ``while goes_on(state): state = step(state)``, and return the last state."""
    before = builder.block
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    state = [builder.phi(first.type) for first in firsts]
    builder.cbranch(goes_on(state), body, after)
    builder.position_at_end(body)
    for each, first, following in zip(state, firsts, step(state), strict=True):
        each.add_incoming(first, before)
        each.add_incoming(following, builder.block)
    builder.branch(head)
    builder.position_at_end(after)
    return state


@contextlib.contextmanager
def counting(builder: Any, stop: Value, step: int = 1) -> Iterator[Value]:
    """Write ``for index in range(0, stop, step)``."""
    before = builder.block
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index = builder.phi(I64)
    index.add_incoming(I64(0), before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, after)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, I64(step)), builder.block)
    builder.branch(head)
    builder.position_at_end(after)


def _spilled(builder: Any, vector: Value) -> Value:
    """Copy a vector to the stack, and return a pointer to its first lane."""
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    place = builder.alloca(vector.type)
    builder.position_at_end(block)
    builder.store(vector, place)
    return builder.bitcast(place, vector.type.element.as_pointer())


def store_up_to(builder: Any, vector: Value, pointer: Value, count: Value) -> None:
    """Store a vector, or its first `count` lanes if that is fewer."""
    is_whole = builder.icmp_signed(">=", count, I64(vector.type.count))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)
        with part:
            ends = (pointer, _spilled(builder, vector))
            target, source = (builder.bitcast(each, I8.as_pointer()) for each in ends)
            size = builder.mul(count, I64(int(vector.type.element.intrinsic_name[1:]) // 8))
            copy = builder.module.declare_intrinsic("llvm.memcpy", [target.type] * 2 + [I64])
            builder.call(copy, [target, source, size, I1(0)])


def cast(builder: Any, value: Value, source: DType, target: DType) -> Value:
    is_wider = target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == target.kind == "f":
        name = "fpext" if is_wider else "fptrunc"
    elif source.kind == "f":
        name = "fptosi" if target.kind == "i" else "fptoui"
    elif target.kind == "f":
        name = "sitofp" if source.kind == "i" else "uitofp"
    else:
        name = "trunc" if not is_wider else "sext" if source.kind == "i" else "zext"
    return getattr(builder, name)(value, shaped_like(value, scalar_type(target)))


def apply(builder: Any, op: str, dtype: DType, given: Sequence[Value]) -> Value:
    """Write an op whose last value has `dtype`. Scalars spread over the lanes of any vector."""
    count = next(filter(None, map(lane_count, given)), None)
    values = [splat(builder, value, count) for value in given]
    name = op + "f" * (dtype == FLOAT32)
    if dtype.kind == "f" and name in missing_functions():
        # A call to it would crash the process, and LLVM would narrow a wide fmod again.
        if dtype != FLOAT32 or op == "fmod":
            raise DeviceError(f"a kernel needs {name}, which this system's C library lacks")
        wide = [cast(builder, value, FLOAT32, FLOAT64) for value in values]
        return cast(builder, apply(builder, op, FLOAT64, wide), FLOAT64, FLOAT32)
    if op in _ARITHMETIC:
        return getattr(builder, _ARITHMETIC[op][{"f": 0, "i": 1}.get(dtype.kind, 2)])(*values)
    if op in _RELATIONS:
        return _compare(builder, _RELATIONS[op], dtype, *values)
    if op in ("min", "max"):
        a, b = values
        return builder.select(_compare(builder, "<" if op == "min" else ">", dtype, b, a), b, a)
    if op == "neg":
        (a,) = values
        return builder.fneg(a) if dtype.kind == "f" else builder.sub(a.type(None), a)
    if op == "select":
        return builder.select(*values)
    if op in C_FUNCTIONS:
        return _from_library(builder, name, values)
    # A processor that cannot fuse would take llvm.fma to a slow function of the C library.
    return call_llvm(builder, "fmuladd" if op == "fma" else op, *values)


def _compare(builder: Any, relation: str, dtype: DType, a: Value, b: Value) -> Value:
    if dtype.kind == "f":
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
    else:
        compare = builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned
    return compare(relation, a, b)


def _from_library(builder: Any, name: str, values: Sequence[Value]) -> Value:
    """Call a C function in a loop over the lanes: a call for each would slow the compiler down."""
    kind = values[0].type
    if not lane_count(values[0]):
        return call_named(builder, name, kind, values)
    copies = [_spilled(builder, value) for value in values]
    with counting(builder, I64(kind.count)) as lane:
        places = [builder.gep(copy, [lane]) for copy in copies]
        numbers = [builder.load(place) for place in places]
        builder.store(call_named(builder, name, kind.element, numbers), places[0])
    return builder.load(builder.bitcast(copies[0], kind.as_pointer()))
