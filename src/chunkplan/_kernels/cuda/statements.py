"""Write the IR as statements of CUDA C++."""

from __future__ import annotations

import math
from abc import abstractmethod

from chunkplan._kernels.ir import DType, Loop, Node, outer_sources, walk
from chunkplan._kernels.loops import carried
from chunkplan._kernels.render import Renderer, used_arguments
from chunkplan._kernels.template import Template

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
_FETCHES = ("load", "parameter", "table")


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


class Statements(Renderer):
    """A kernel says how voxels and slots are reached."""

    def __init__(self, template: Template, root: Node) -> None:
        super().__init__(template, root)
        self._functions: dict[Node, str] = {}

    @abstractmethod
    def fetch(self, node: Node, sources: list[str]) -> str:
        """The expression for a load, a parameter or an entry of a table."""

    @abstractmethod
    def variables_of(self, node: Node) -> dict[str, str]:
        """The type of each of the kernel's variables that such an expression uses."""

    def write_functions(self) -> None:
        """Make each shareable helper one function that is never inlined."""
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
                    *(f"{kind} {each}" for each, kind in self._context(body).items()),
                ]
                opening = f"{c_type(body.dtype)} {name}({', '.join(parameters)}) {{"
                with self.block(f"__device__ __noinline__ {opening}", "}"):
                    self.line(f"return {self.body_of(body, names)};")
                self._functions[body] = name

    def _context(self, body: Node) -> dict[str, str]:
        """What a helper is passed besides its arguments."""
        fetched = (node for node in walk([body]) if node.op in _FETCHES)
        return {name: kind for node in fetched for name, kind in self.variables_of(node).items()}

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
        counter, turns = "int" if _is_short(node) else "long long", self.names[loop.turns]
        self.line(f"const {counter} {name}_turns = {turns} > 0 ? {turns} : 0;")
        test = f"{alive} && {turn} < {name}_turns"
        if _shifts_a_window(node):
            # Unrolled, a window's voxels seldom have to move from register to register.
            self.line("#pragma unroll 4")
        with self.block(f"for ({counter} {turn} = 0; {test}; ++{turn}) {{", "}"):
            go_on, *nexts = self.turn_of(name, node, f"(long long){turn}")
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
        if node.op == "const":
            return _literal(node.detail, node.dtype)
        if node.op in _FETCHES:
            return self.fetch(node, sources)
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


def _is_short(node: Node) -> bool:
    """Whether a loop's turns fit in 32 bits, as they do if they count voxels of a halo."""
    loop, depth = Loop.of(node), node.detail
    inside = list(walk(loop.nexts, lambda n: outer_sources(n) if depth in n.depths else ()))
    for each in inside:
        if each.op == "index" and depth in each.depths and each.detail[1] is not None:
            return bool(each.detail[1] < 2**31)
    return any(each.op == "load" and depth in each.depths for each in inside)


def _shifts_a_window(node: Node) -> bool:
    """A loop of a constant length does not count, since the compiler unrolls it."""
    loop = Loop.of(node)
    shifts = (each is carried(node.detail, i, each.dtype) for i, each in enumerate(loop.nexts, 1))
    return loop.turns.op != "const" and any(shifts)
