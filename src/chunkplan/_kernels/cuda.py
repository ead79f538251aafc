"""Render a template as CUDA. A thread takes one voxel at a time, and neighbours adjacent ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from chunkplan._kernels import layout
from chunkplan._kernels.ir import DType, Loop, Node, walk
from chunkplan._kernels.render import Renderer, lowered, used_arguments
from chunkplan._kernels.template import Template

ENTRY = "run"
OPTIONS = ("--fmad=false",)
"""Left to itself the compiler would contract across fused ops, and so change their bits."""

_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "uint64": "unsigned long long",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_FORMATS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _WRAPPING.items()},
    "div": "{0} / {1}",
    "quotient": "{0} / {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shr": "{0} >> {1}",
    "neg": "-{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "min": "{1} < {0} ? {1} : {0}",
    "max": "{1} > {0} ? {1} : {0}",
    "select": "{0} ? {1} : {2}",
    "cast": "{0}",
}
_BITCASTS = {
    "float32": "__int_as_float",
    "float64": "__longlong_as_double",
    "int32": "__float_as_int",
    "int64": "__double_as_longlong",
}
_ATOMICS = {
    "add": ("0", "{0} + {1}", "atomicAdd((unsigned long long*)(base0 + {0}), {1});"),
    "max": ("-9223372036854775807LL - 1", "{1} > {0} ? {1} : {0}", "atomicMax(base0 + {0}, {1});"),
}


def cuda_source(template: Template, *, shares_calls: bool = False) -> str:
    """Defines ``run(frame, target, operands...)``.

    With `shares_calls`, each of `template.shareable` is one function that is never inlined.
    """
    return _Cuda(template, lowered(template.root)).source(shares_calls)


def c_type(dtype: DType) -> str:
    return _TYPES[dtype.name]


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"({c_type(dtype)}){int(value) % 2**64}ULL" if value < 0 else f"{int(value)}ULL"
    if math.isfinite(value):
        return float(value).hex() + "f" * (dtype.itemsize == 4)
    # Bare NVRTC has no INFINITY or NAN.
    bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
    return f"{'-' * (value < 0)}__int_as_float({bits})"


class _Cuda(Renderer):
    def source(self, shares_calls: bool) -> str:
        self._functions: dict[Node, str] = {}
        if shares_calls:
            self._write_functions()
        pointers = [f"{c_type(self.root.dtype)}* __restrict__ base0"] + [
            f"const {c_type(operand.dtype)}* __restrict__ base{i}"
            for i, operand in enumerate(self.template.operands, 1)
        ]
        parameters = ", ".join(["const long long* __restrict__ frame", *pointers])
        with self.block(f'extern "C" __global__ void {ENTRY}({parameters}) {{', "}"):
            self.write_constants()
            if self.root.op == "accumulate":
                self._write_reduction()
            else:
                with self._voxels():
                    self.line(f"base0[row0 + x] = {self.write(self.root)[0]};")
        return "\n".join(self.lines) + "\n"

    @contextmanager
    def _voxels(self) -> Iterator[None]:
        """Threads stride over whatever their grid does not reach."""
        self.line(f"const long long* origins = frame + frame[{layout.ORIGINS}];")
        with ExitStack() as loops:
            for name, axis, count in (
                ("plane", "z", layout.PLANES),
                ("row", "y", layout.ROWS),
                ("x", "x", layout.COLUMNS),
            ):
                first = f"(long long)blockIdx.{axis} * blockDim.{axis} + threadIdx.{axis}"
                step = f"(long long)gridDim.{axis} * blockDim.{axis}"
                opening = f"for (long long {name} = {first}; {name} < frame[{count}];"
                loops.enter_context(self.block(f"{opening} {name} += {step}) {{", "}"))
            self._locate()
            yield

    def _locate(self) -> None:
        read = {node.detail + 1 for node in walk([self.root]) if node.op == "load"}
        for i, start in enumerate(self.array_words):
            origin = f"origins[plane * {len(self.array_words)} + {i}]"
            row = f"{origin} + row * frame[{start + layout.ROW_STRIDE}]"
            if i == 0:
                self.line(f"const long long row0 = {row};")
            elif i in read:
                operand = self.template.operands[i - 1]
                x = "x" + f" * frame[{start + layout.COLUMN_STRIDE}]" * operand.is_strided
                self.line(f"const {c_type(operand.dtype)}* at{i} = base{i} + ({row} + {x});")

    def _write_reduction(self) -> None:
        """A thread folds in a register until its bin changes, so few atomics collide."""
        neutral, fold, flush = _ATOMICS[self.root.detail]
        pairs = range(len(self.root.sources) // 2)
        for i in pairs:
            self.line(f"long long bin{i} = -1, total{i} = {neutral};")
        with self._voxels():
            names = self.write(*self.root.sources)
            for i in pairs:
                with self.block(f"if (bin{i} != row0 + {names[2 * i]}) {{", "}"):
                    self.line(f"if (bin{i} >= 0) {flush.format(f'bin{i}', f'total{i}')}")
                    self.line(f"bin{i} = row0 + {names[2 * i]}, total{i} = {neutral};")
                self.line(f"total{i} = {fold.format(f'total{i}', names[2 * i + 1])};")
        for i in pairs:
            self.line(f"if (bin{i} >= 0) {flush.format(f'bin{i}', f'total{i}')}")

    def _write_functions(self) -> None:
        shareable = Template(self.root, ()).shareable
        # A walk meets a helper's own helpers before it.
        for call in walk([self.root]):
            if call.op == "call" and (body := call.sources[0]) in shareable:
                if body in self._functions:
                    continue
                name = f"helper{len(self._functions)}"
                names = [f"given{i}" for i in range(len(call.sources) - 1)]
                parameters = [
                    *(
                        f"{c_type(call.sources[i + 1].dtype)} {names[i]}"
                        for i in used_arguments(body)
                    ),
                    *self._context(body).values(),
                ]
                opening = f"{c_type(body.dtype)} {name}({', '.join(parameters)}) {{"
                with self.block(f"__device__ __noinline__ {opening}", "}"):
                    self.line(f"return {self.body_of(body, names)};")
                self._functions[body] = name

    def _context(self, body: Node) -> dict[str, str]:
        """What a helper that reads neighbours is passed besides its arguments, and declares."""
        loads = {node.detail + 1: node.dtype for node in walk([body]) if node.op == "load"}
        context = {f"at{i}": f"const {c_type(dtype)}* at{i}" for i, dtype in loads.items()}
        return context and {"frame": "const long long* frame"} | context

    def write_call(self, name: str, node: Node) -> str:
        body = node.sources[0]
        if body not in self._functions:
            return super().write_call(name, node)
        given = [
            *(self.names[node.sources[i + 1]] for i in used_arguments(body)),
            *self._context(body),
        ]
        self._declare(name, node.dtype, f"{self._functions[body]}({', '.join(given)})")
        return name

    def write_loop(self, name: str, node: Node) -> None:
        loop, turn, alive = Loop.of(node), f"{name}_turn", f"{name}_alive"
        self.line(f"bool {alive} = {self.names[loop.gate]};")
        for i, first in enumerate(loop.firsts):
            self.line(f"{c_type(first.dtype)} {name}_{i} = {self.names[first]};")
        test = f"{alive} && {turn} < {self.names[loop.turns]}"
        with self.block(f"for (long long {turn} = 0; {test}; ++{turn}) {{", "}"):
            go_on, *nexts = self.turn_of(name, node, turn)
            self.line(f"{alive} = {go_on};")
            # All at once, since one may be another's old value.
            for i, (value, each) in enumerate(zip(nexts, loop.nexts, strict=True)):
                self._declare(f"{name}_next{i}", each.dtype, value)
            for i in range(len(nexts)):
                self.line(f"{name}_{i} = {name}_next{i};")

    def assign(self, name: str, node: Node, sources: list[str]) -> None:
        self._declare(name, node.dtype, self._expression(node, sources))

    def _declare(self, name: str, dtype: DType, value: str) -> None:
        self.line(f"const {c_type(dtype)} {name} = ({c_type(dtype)})({value});")

    def _expression(self, node: Node, sources: list[str]) -> str:
        kind = c_type(node.dtype)
        if node.op == "const":
            return _literal(node.detail, node.dtype)
        if node.op == "parameter":
            return f"*(const {kind}*)(frame + {self.slot_words + node.detail})"
        if node.op == "table":
            return (
                f"((const {kind}*)(frame + frame[{self.slot_words + node.detail}]))[{sources[0]}]"
            )
        if node.op == "load":
            first = self.array_words[node.detail + 1] + layout.DIRECTIONS
            offsets = [f"{name} * frame[{first + j}]" for j, name in enumerate(sources)]
            return f"at{node.detail + 1}[{' + '.join(offsets) or 0}]"
        if node.op == "bitcast":
            return f"{_BITCASTS[node.dtype.name]}({sources[0]})"
        if node.dtype.kind in "iu" and (node.op in _WRAPPING or node.op == "neg"):
            # Signed overflow is undefined in C.
            unsigned = "unsigned long long" if node.dtype.itemsize == 8 else "unsigned int"
            sources = [f"({unsigned}){each}" for each in sources]
        if node.op in _FORMATS:
            return _FORMATS[node.op].format(*sources)
        if node.dtype.kind != "f":
            return f"{sources[0]} % {sources[1]}"
        return f"{node.op}{'f' * (node.dtype.itemsize == 4)}({', '.join(sources)})"
