"""Write a group of passes as a CUDA kernel, ``run(arguments, tables, target, inputs...)``."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from chunkplan._kernels.cuda import groups
from chunkplan._kernels.cuda.arguments import MAX_OUTER_AXES, arguments_dtype, pack_length
from chunkplan._kernels.cuda.groups import COLUMNS, DEPTH, ROWS, Variant
from chunkplan._kernels.ir import DType, Loop, Node, carried, walk
from chunkplan._kernels.program import Template
from chunkplan._kernels.render import Renderer, arguments_of, lowered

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
_FETCHES = ("load", "parameter", "table")
_NAMES = {DEPTH: "z", ROWS: "y", COLUMNS: "x"}

_PACKS = r"""
template <int BYTES> struct Unit;
template <> struct Unit<2> { typedef unsigned short Type; };
template <> struct Unit<4> { typedef unsigned int Type; };
template <> struct Unit<8> { typedef uint2 Type; };
template <> struct Unit<16> { typedef uint4 Type; };

// Adjacent voxels. They move in one instruction, unless they are unaligned or the row ends.
template <class T, int N> union Pack {
    typedef typename Unit<sizeof(T) * N>::Type Whole;
    Whole whole;
    T at[N];

    __device__ static bool is_whole(const T* place, Index left) {
        return left >= N && (unsigned long long)place % sizeof(Whole) == 0;
    }
    __device__ void load(const T* from, Index left) {
        if (is_whole(from, left)) whole = *(const Whole*)from;
        else {
            #pragma unroll
            for (int i = 0; i < N; ++i) at[i] = i < left ? from[i] : T();
        }
    }
    __device__ void store(T* to, Index left) const {
        if (is_whole(to, left)) *(Whole*)to = whole;
        else {
            #pragma unroll
            for (int i = 0; i < N; ++i) if (i < left) to[i] = at[i];
        }
    }
};
"""
_TILES = r"""
// The remainder. The quotient is left in `rest`. A divisor comes with its reciprocal and its shift.
__device__ inline int split(unsigned& rest, const unsigned* divisor) {
    const unsigned whole = rest;
    rest = (unsigned long long)whole * divisor[1] >> divisor[2];
    return whole - rest * divisor[0];
}

// Fills a tile 16 bytes at a time, if its rows are aligned. Returns how many columns that covers.
template <class T>
__device__ inline int copy_packs(T* to, int to_start, int to_plane, int to_row, const T* from,
                                 Offset start, Offset plane, Offset row, int deep, int tall,
                                 int wide, const unsigned (&packs)[3][3], int thread, int threads) {
    const int N = sizeof(uint4) / sizeof(T), whole = wide / N * N;
    if ((unsigned long long)(from + start) % sizeof(uint4) || (plane | row | to_row) % N) return 0;
    #pragma unroll 1
    for (unsigned i = thread; i < packs[0][0] * packs[1][0] * packs[2][0]; i += threads) {
        unsigned rest = i;
        const int x = split(rest, packs[2]) * N, y = split(rest, packs[1]), z = rest;
        if (z < deep && y < tall && x < whole)
            *(uint4*)(to + (to_start + z * to_plane + y * to_row + x)) =
                *(const uint4*)(from + (start + z * plane + y * row + x));
    }
    return whole;
}

// Copies the columns from `first` on. A thread has four loads under way before it waits.
template <class T, class To, class From>
__device__ inline void copy_box(T* to, To to_start, To to_plane, To to_row, const T* from,
                                From start, From plane, From row, int deep, int tall, int wide,
                                int first) {
    const int down = blockDim.y;
    #pragma unroll 1
    for (int z = threadIdx.z; z < deep; z += blockDim.z)
    #pragma unroll 1
    for (int x = first + threadIdx.x; x < wide; x += blockDim.x)
    #pragma unroll 1
    for (int y = threadIdx.y; y < tall; y += 4 * down) {
        const From source = start + z * plane + y * row + x;
        const To target = to_start + z * to_plane + y * to_row + x;
#define EACH_ROW(statement) statement(0) statement(1) statement(2) statement(3)
#define LOAD(i) const T voxel##i = y + i * down < tall ? from[source + i * down * row] : T();
#define STORE(i) if (y + i * down < tall) to[target + i * down * to_row] = voxel##i;
        EACH_ROW(LOAD) EACH_ROW(STORE)
    }
}
"""
_FOLDS = {
    "add": r"""
#define NEUTRAL 0LL
__device__ inline long long folded(long long a, long long b) { return a + b; }
__device__ inline void fold_global(long long* bin, long long value) {
    atomicAdd((unsigned long long*)bin, (unsigned long long)value);
}
// In halves, since shared memory has an instruction for 32 bits, and for 64 only a loop.
__device__ inline void fold_shared(long long* bin, long long value) {
    const unsigned low = value, carry = atomicAdd((unsigned*)bin, low) + low < low;
    if (const unsigned high = (value >> 32) + carry) atomicAdd((unsigned*)bin + 1, high);
}
""",
    "max": r"""
#define NEUTRAL (-9223372036854775807LL - 1)
__device__ inline long long folded(long long a, long long b) { return b > a ? b : a; }
__device__ inline void fold_global(long long* bin, long long value) { atomicMax(bin, value); }
__device__ inline void fold_shared(long long* bin, long long value) { atomicMax(bin, value); }
""",
}
_TOTALS = r"""
// A thread folds in a register until its bin changes, and a thread block in shared memory.
struct Bins { long long *shared, *global; int in_shared; };
struct Total {
    int bin;
    long long value;

    __device__ void flush(const Bins& bins) {
        if (value == NEUTRAL) return;
        if (bin < bins.in_shared) fold_shared(bins.shared + bin, value);
        else fold_global(bins.global + bin, value);
    }
    __device__ void take(const Bins& bins, int to, long long more) {
        if (to != bin) flush(bins), bin = to, value = NEUTRAL;
        value = folded(value, more);
    }
};
"""


def cuda_source(variant: Variant, *, shares_calls: bool = False) -> str:
    """Return the source. With `shares_calls`, a shareable helper is one function, never inlined."""
    return (_Tiled if variant.is_tiled else _Direct)(variant).source(shares_calls)


def c_type(dtype: DType) -> str:
    return _TYPES[dtype.name]


class _Kernel(Renderer[str]):
    """A writer of a kernel. `_Direct` and `_Tiled` add their loops over voxels."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant.last.template.root)
        self.lines: list[str] = []
        self._indent = 0
        self._names = (f"v{number}" for number in itertools.count())
        self._functions: dict[Node, str] = {}
        self.variant = variant
        self._offset_type = "int" if variant.is_tiled else "Index"
        self.types = {array: c_type(dtype) for array, dtype in variant.dtypes.items()}
        self.enter(len(variant.phases) - 1)

    def enter(self, number: int) -> None:
        """Go on to the phase with this number."""
        self.number = number
        self.phase = self.variant.phases[number]
        self.root = lowered(self.phase.template.root)
        if self.variant.is_tiled:
            self.root = groups.in_tile(self.root, self.phase.dimensions)

    def source(self, shares_calls: bool) -> str:
        index = "long long" if self.variant.is_wide else "int"
        self.line(f"typedef {index} Index;")
        # The compiler would widen each term of a signed sum, and add them in 64 bits.
        self.line(f"typedef unsigned {index} Offset;")
        with self.block("struct Arguments", "};"):
            for name, (dtype, *_) in (arguments_dtype(self.variant).fields or {}).items():
                self.line(f"{c_type(dtype.base)} {name}{''.join(f'[{n}]' for n in dtype.shape)};")
        self.line(_TILES if self.variant.is_tiled else _PACKS)
        if self.variant.is_reduction:
            self.line(_FOLDS[self.root.detail] + _TOTALS)
        if shares_calls:
            self.write_functions()
        pointers = (
            f"{'const ' * bool(array)}{self.types[array]}* __restrict__ base{array}"
            for array in self.variant.stored
        )
        leading = ("const Arguments a", "const long long* __restrict__ tables")
        parameters = ", ".join([*leading, *pointers])
        with self.block(f'extern "C" __global__ void {ENTRY}({parameters})'):
            if self.variant.is_tiled or self.variant.is_reduction:
                self.line("extern __shared__ uint4 memory[];")
                self.line("long long* shared = (long long*)memory;")
                self.line("const int threads = blockDim.x * blockDim.y * blockDim.z;")
                self.line(
                    "const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x"
                    " + threadIdx.x;"
                )
            self.write_kernel()
        return "\n".join(self.lines) + "\n"

    @abstractmethod
    def write_kernel(self) -> None: ...

    def step_names(self, array: int) -> list[str]:
        """Name the variables that an array's offsets are multiplied by, from the first."""
        count = 2 if self.variant.is_tiled else self.phase.template.operands[array - 1].directions
        return [f"step{array}_{i}" for i in range(count)]

    def fetch(self, node: Node, sources: list[str]) -> str:
        """Return the expression for a load, a parameter or an entry of a table."""
        if node.op != "load":
            return f"slot{node.detail}" + "".join(f"[{each}]" for each in sources)
        array = self.phase.operands[node.detail]
        index = self._offset_type
        steps = zip(sources, [*self.step_names(array), "1"], strict=False)
        return f"at{array}[{' + '.join(f'({index}){name} * {step}' for name, step in steps) or 0}]"

    def write_uniforms(self, words: str) -> None:
        """Write what is the same for every voxel of the phase. The tables are at `words`."""
        for i, slot in enumerate(self.phase.template.slots):
            kind = f"const {c_type(slot.dtype)}"
            value = f"a.slot{self.number}_{i}"
            if groups.is_in_words(self.phase.template, i):
                value = f"{'*' * (not slot.is_table)}({kind}*)({words} + {value})"
            self.line(f"{kind}{'*' * slot.is_table} slot{i} = {value};")
        for array in self.phase.operands:
            for i, name in enumerate(self.step_names(array)):
                self.line(f"const {self._offset_type} {name} = a.step{array}[{i}];")
        self.write_constants()

    def write_origins(self) -> None:
        """Write where each stored array starts, for the place `rest` on the outer axes."""
        for array in self.variant.stored:
            self.line(f"Offset origin{array} = a.origin{array};")
        for axis in range(MAX_OUTER_AXES):
            with self.block(f"if (a.outer_axes > {axis})"):
                self.line(f"const Index along = rest % a.outer[{axis}];")
                self.line(f"rest /= a.outer[{axis}];")
                for array in self.variant.stored:
                    self.line(f"origin{array} += along * a.outer{array}[{axis}];")

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Wrap the voxels that a thread block takes from one block of the batch."""
        if not self.variant.is_reduction:
            yield
            return
        self.line("const Bins bins = {shared + a.words, base0 + origin0, a.bins};")
        self.share_out("a.bins", "bins.shared[i] = NEUTRAL;")
        self.line("__syncthreads();")
        places = self.variant.last.template.root.sources[::2]
        for i, place in enumerate(places):
            first = place.detail if place.op == "const" else 0
            self.line(f"Total total{i} = {{{first}, NEUTRAL}};")
        yield
        for i in range(len(places)):
            self.line(f"total{i}.flush(bins);")
        self.line("__syncthreads();")
        flush = "if (bins.shared[i] != NEUTRAL) fold_global(bins.global + i, bins.shared[i]);"
        self.share_out("a.bins", flush)

    def share_out(self, count: str, statement: str) -> None:
        """Have the thread block run a statement for each `i` below `count`."""
        self.line("#pragma unroll 1")
        self.line(f"for (int i = thread; i < {count}; i += threads) {statement}")

    def result_statement(self, root: Node, target: str) -> str:
        """Write a voxel's value, and return the statement that stores it or folds it."""
        if root.op != "accumulate":
            return f"{target} = {self.write(root)[0]};"
        names = self.write(*root.sources)
        pairs = enumerate(zip(names[::2], names[1::2], strict=True))
        return ", ".join(f"total{i}.take(bins, {to}, {value})" for i, (to, value) in pairs) + ";"

    # Statements

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    @contextmanager
    def block(self, opening: str = "", closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._indent += 1
        with self.scope():
            yield
        self._indent -= 1
        self.line(closing)

    def write_functions(self) -> None:
        """Make each shareable helper one function that is never inlined."""
        shareable = Template(self.root, ()).shareable
        # A walk meets a helper's own helpers before it.
        for call in walk([self.root]):
            if call.op != "call" or (body := call.sources[0]) not in shareable:
                continue
            if body not in self._functions:
                self._functions[body] = self._write_function(call)

    def _write_function(self, call: Node) -> str:
        body, *given = call.sources
        name = f"helper{len(self._functions)}"
        names = [f"given{i}" for i in range(len(given))]
        types = {names[i]: c_type(given[i].dtype) for i in _used_arguments(body)}
        types |= self._context(body)
        parameters = ", ".join(f"{kind} {each}" for each, kind in types.items())
        with self.block(f"__device__ __noinline__ {c_type(body.dtype)} {name}({parameters})"):
            self.line(f"return {self.write_body(body, names)};")
        return name

    def _context(self, body: Node) -> dict[str, str]:
        """Return the type of each variable that a helper is passed besides its arguments."""
        types = {}
        for node in walk([body]):
            if node.op == "load":
                array = self.phase.operands[node.detail]
                types[f"at{array}"] = f"const {self.types[array]}*"
                types |= dict.fromkeys(self.step_names(array), f"const {self._offset_type}")
            elif node.op in _FETCHES:
                star = "*" if node.op == "table" else ""
                types[f"slot{node.detail}"] = f"const {c_type(node.dtype)}{star}"
        return types

    def write_call(self, node: Node) -> str:
        body, *given = node.sources
        if body not in self._functions:
            return super().write_call(node)
        arguments = [*(self.values[given[i]] for i in _used_arguments(body)), *self._context(body)]
        return self._declare(node.dtype, f"{self._functions[body]}({', '.join(arguments)})")

    def write_loop(self, node: Node) -> list[str]:
        loop = Loop.of(node)
        name = next(self._names)
        turn = f"{name}_turn"
        alive = f"{name}_alive"
        state = [f"{name}_{i}" for i in range(len(loop.firsts))]
        self.line(f"bool {alive} = {self.values[loop.gate]};")
        for variable, first in zip(state, loop.firsts, strict=True):
            self.line(f"{c_type(first.dtype)} {variable} = {self.values[first]};")
        counter = "int" if _is_short(loop) else "long long"
        turns = self.values[loop.turns]
        self.line(f"const {counter} {name}_turns = {turns} > 0 ? {turns} : 0;")
        if _shifts_a_window(loop):
            # Unrolled, a window's voxels seldom have to move from register to register.
            self.line("#pragma unroll 4")
        opening = f"for ({counter} {turn} = 0; {alive} && {turn} < {name}_turns; ++{turn})"
        with self.block(opening), self.turn(loop, f"(long long){turn}", state):
            go_on, *nexts = self.write(loop.go_on, *loop.nexts)
            self.line(f"{alive} = {go_on};")
            # All at once, since one may be another's old value.
            for i, (value, each) in enumerate(zip(nexts, loop.nexts, strict=True)):
                self._declare(each.dtype, value, f"{name}_next{i}")
            for i, variable in enumerate(state):
                self.line(f"{variable} = {name}_next{i};")
        return state

    def write_node(self, node: Node, sources: list[str]) -> str:
        return self._declare(node.dtype, self._expression(node, sources))

    def _declare(self, dtype: DType, value: str, name: str = "") -> str:
        name = name or next(self._names)
        self.line(f"const {c_type(dtype)} {name} = ({c_type(dtype)})({value});")
        return name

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


class _Direct(_Kernel):
    """A kernel whose neighbouring threads take adjacent packs, and stride over the rest."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self._length = pack_length(variant.last.template)

    def write_kernel(self) -> None:
        self.write_uniforms("tables")
        self.line("Index planes = 1;")
        for axis in range(MAX_OUTER_AXES):
            self.line(f"if (a.outer_axes > {axis}) planes *= a.outer[{axis}];")
        with self.block("for (Index z = blockIdx.z; z < planes; z += gridDim.z)"):
            self.line("Index rest = z;")
            self.write_origins()
            with self.reducing(), self._along(ROWS, 1), self._along(COLUMNS, self._length):
                self._write_voxels()

    @contextmanager
    def _along(self, dimension: int, length: int) -> Iterator[None]:
        name = _NAMES[dimension]
        first = f"(blockIdx.{name} * blockDim.{name} + threadIdx.{name}) * {length}"
        step = f"gridDim.{name} * blockDim.{name} * {length}"
        opening = f"for (Index {name} = {first}; {name} < a.extent[{dimension}]; {name} += {step})"
        self.line("#pragma unroll 1")
        with self.block(opening):
            yield

    def _write_voxels(self) -> None:
        read = sorted({node.detail + 1 for node in walk([self.root]) if node.op == "load"})
        stores = not self.variant.is_reduction
        for array in [0] * stores + read:
            is_strided = array and self.phase.template.operands[array - 1].is_strided
            x = f"x * a.stride{array}[{COLUMNS}]" if is_strided else "x"
            place = f"base{array} + (origin{array} + y * a.stride{array}[{ROWS}] + {x})"
            self.line(f"{'const ' * bool(array)}{self.types[array]}* at{array} = {place};")
        if self._length == 1:
            self.line(self.result_statement(self.root, "*at0"))
            return
        self.line(f"const Index left = a.extent[{COLUMNS}] - x;")
        for array in [0] * stores + read:
            self.line(f"Pack<{self.types[array]}, {self._length}> pack{array};")
        for array in read:
            self.line(f"pack{array}.load(at{array}, left);")
        self.line("#pragma unroll")
        with self.block(f"for (int lane = 0; lane < {self._length}; ++lane)"):
            statement = self.result_statement(self.root, "pack0.at[lane]")
            self.line(statement if stores else f"if (lane < left) {statement}")
        if stores:
            self.line("pack0.store(at0, left);")

    def fetch(self, node: Node, sources: list[str]) -> str:
        if node.op == "load" and self._length > 1:
            return f"pack{node.detail + 1}.at[lane]"
        return super().fetch(node, sources)


class _Tiled(_Kernel):
    """A kernel whose thread blocks each take a tile, copy its inputs in, and run each phase."""

    def write_kernel(self) -> None:
        *earlier, last = self.variant.phases
        self._write_places()
        self.share_out("a.words", "shared[i] = tables[i];")
        self._write_copies(last.operands)
        for number, phase in enumerate(earlier):
            self._write_copies(phase.operands)
            self.line("__syncthreads();")
            self._write_phase(number)
            self.line("__syncthreads();")
        if not earlier and not self.variant.is_reduction:
            self.line("__syncthreads();")
        with self.reducing():
            self._write_phase(len(earlier))
        if self.variant.transposes:
            self.line("__syncthreads();")
            self._write_copy(0, _in_global(0), _in_shared(0))

    def _write_places(self) -> None:
        self.line("unsigned rest = blockIdx.x;")
        for d, name in reversed(_NAMES.items()):
            self.line(f"const Index {name}0 = (Index)split(rest, a.tiles[{d}]) * a.side[{d}];")
            left = f"a.extent[{d}] - {name}0"
            self.line(f"const int side_{name} = {left} < a.side[{d}] ? {left} : a.side[{d}];")
        self.write_origins()
        for array in self.variant.stored[self.variant.is_reduction :]:
            self.line(f"origin{array} += {_offset(('z0', 'y0', 'x0'), f'a.stride{array}')};")
        for array, kind in self.types.items():
            self.line(f"{kind}* tile{array} = ({kind}*)((char*)shared + a.start{array});")

    def _write_copies(self, arrays: Sequence[int]) -> None:
        for array in arrays:
            if array in self.variant.stored:
                self._write_copy(array, _in_shared(array), _in_global(array))

    def _write_copy(self, array: int, target: str, source: str) -> None:
        box = ", ".join([target, source, *_sizes(array)])
        is_packed = array in self.variant.packed
        first = f"copy_packs({box}, a.packs{array}, thread, threads)" if is_packed else 0
        self.line(f"copy_box({box}, {first});")

    def _write_phase(self, number: int) -> None:
        self.enter(number)
        length = groups.run_length(self.phase.template)
        along = self.phase.along
        with self.block():
            self.write_uniforms("shared")
            folds = groups.running_folds(self.root, along) if length > 1 else []
            turns = self.write(*(each.turns for each in folds))
            with self._runs(length):
                if not folds:
                    self._write_run(groups.run_of(self.root, length, along))
                    return
                is_long = " && ".join(f"{each} >= {length - 1}" for each in turns)
                with self.block(f"if ({is_long})"):
                    self._write_run(groups.run_of(self.root, length, along, folds))
                with self.block("else"):
                    self._write_run(groups.run_of(self.root, length, along))

    @contextmanager
    def _runs(self, length: int) -> Iterator[None]:
        """Share out the runs of the phase's target. Adjacent threads lie across the runs."""
        along = self.phase.along
        runs = f"a.runs{self.number}"
        for name, size in zip("zyx", _sizes(self.phase.target), strict=True):
            self.line(f"const int size_{name} = {size};")
        count = " * ".join(f"{runs}[{d}][0]" for d in _NAMES)
        self.line("#pragma unroll 1")
        with self.block(f"for (unsigned run = thread; run < {count}; run += threads)"):
            self.line("unsigned rest = run;")
            for d in (ROWS, COLUMNS) if self.phase.goes_down_columns else (COLUMNS, ROWS):
                self.line(f"int {_NAMES[d]} = split(rest, {runs}[{d}]);")
            self.line("int z = rest;")
            self.line(f"{_NAMES[along]} *= {length};")
            self.line("if (z >= size_z || y >= size_y || x >= size_x) continue;")
            for array in self.phase.operands:
                offset = f"a.centre{array} + {_offset('zyx', f'a.step{array}')}"
                self.line(f"const {self.types[array]}* at{array} = tile{array} + ({offset});")
            yield

    def _write_run(self, roots: Sequence[Node]) -> None:
        target = self.phase.target
        along = self.phase.along
        is_in_tile = bool(target) or self.variant.transposes
        if is_in_tile:
            kind = "int"
            array = f"tile{target}"
            start = "0"
            steps = f"a.step{target}"
        else:
            kind = "Offset"
            array = "base0"
            start = "origin0"
            steps = "a.stride0"
        self.line(f"const {kind} to = {start} + {_offset('zyx', steps)};")
        self.line(f"const {kind} step = {1 if along == COLUMNS else f'{steps}[{along}]'};")
        statements = []
        for lane, root in enumerate(roots):
            # A tile has room for whole runs.
            guard = f"if ({_NAMES[along]} + {lane} < size_{_NAMES[along]}) " * (not is_in_tile)
            statements.append(guard + self.result_statement(root, f"{array}[to + {lane} * step]"))
        # After all of the loads, which the compiler would otherwise have to repeat.
        for statement in statements:
            self.line(statement)


def _sizes(array: int) -> list[str]:
    return [f"side_{name} + a.halo{array}[{d}]" for d, name in _NAMES.items()]


def _in_shared(array: int) -> str:
    return f"tile{array}, 0, a.step{array}[{DEPTH}], a.step{array}[{ROWS}]"


def _in_global(array: int) -> str:
    strides = (f"(Offset)a.stride{array}[{dimension}]" for dimension in (DEPTH, ROWS))
    return f"base{array}, origin{array}, {', '.join(strides)}"


def _offset(place: Sequence[str], steps: str) -> str:
    z, y, x = place
    return f"{z} * {steps}[{DEPTH}] + {y} * {steps}[{ROWS}] + {x}"


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"({c_type(dtype)}){int(value) % 2**64}ULL" if value < 0 else f"{int(value)}ULL"
    if math.isfinite(value):
        return float(value).hex() + "f" * (dtype.itemsize == 4)
    # Bare NVRTC has no INFINITY or NAN.
    bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
    return f"{'-' * (value < 0)}__int_as_float({bits})"


def _used_arguments(body: Node) -> list[int]:
    """Return their positions. Calls that differ only in the others may have the same body."""
    return sorted({node.detail[0] for node in arguments_of(body)})


def _is_short(loop: Loop) -> bool:
    """Say whether a loop's turns fit in 32 bits, as they do if they count voxels of a halo."""
    inside = [node for node in walk(loop.nexts, loop.sources_inside) if loop.depth in node.depths]
    for node in inside:
        if node.op == "index" and node.detail[1] is not None:
            return bool(node.detail[1] < 2**31)
    return any(node.op == "load" for node in inside)


def _shifts_a_window(loop: Loop) -> bool:
    # A loop of a constant length does not count, since the compiler unrolls it.
    shifts = (each is carried(loop.depth, i, each.dtype) for i, each in enumerate(loop.nexts, 1))
    return loop.turns.op != "const" and any(shifts)
