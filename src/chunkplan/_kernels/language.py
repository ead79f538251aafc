"""The language of `kernel` functions: their syntax trees, types, operators and functions."""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from chunkplan._errors import InputError
from chunkplan._kernels import arithmetic
from chunkplan._kernels.ir import (
    BOOL,
    C_FUNCTIONS,
    FLOAT64,
    INT64,
    DType,
    Node,
    apply,
    cast,
    const,
    negation,
    saturate,
    select,
)

# --- A kernel as it was written: its syntax tree, its parameters and the names that it uses.

UNDEFINED = inspect.Parameter.empty


class KernelError(InputError):
    """A function is outside the subset. The message gives the file, the line and the reason."""


@dataclass(frozen=True, eq=False)
class Definition:
    function: FunctionType
    name: str
    file: str
    tree: ast.FunctionDef
    """Its line numbers are the file's."""
    signature: inspect.Signature
    outside: dict[str, Any]
    """What each outside name, dotted or not, meant when this was made."""
    syntax: frozenset[type[ast.AST]]
    """The kinds of syntax in its body, and in those of the kernels that it calls."""
    _latest: list[Definition] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Definition:
        if not isinstance(function, FunctionType):
            raise KernelError(f"a kernel is made from a function, not from {function!r}")
        code = function.__code__
        where = f"{code.co_filename}, line {code.co_firstlineno}: {function.__name__}"
        if code.co_name == "<lambda>":
            raise KernelError(f"{where} cannot be a kernel; write it with def")
        if hasattr(function, "__wrapped__"):
            raise KernelError(f"{where} has another decorator, which a kernel would ignore")
        try:
            lines, first = inspect.getsourcelines(function)
            # Inside a block, any indentation parses.
            prefix = "if 1:\n" * lines[0][0].isspace()
            tree = ast.parse(prefix + "".join(lines)).body[0]
        except (OSError, SyntaxError):
            raise KernelError(
                f"{where} has no source to read; "
                "define it in a file, a notebook, IPython or napari's console"
            ) from None
        except RecursionError:
            raise KernelError(f"{where} is nested too deeply") from None
        tree = tree.body[0] if isinstance(tree, ast.If) else tree
        if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
            raise KernelError(f"{where} is not a plain def in the source of that file")
        ast.increment_lineno(tree, first - 1 - bool(prefix))
        signature = inspect.signature(function)
        outside = _outside_names(function, tree)
        known = (function, function.__name__, code.co_filename, tree, signature, outside)
        definition = cls(*known, _syntax_of(tree, outside))
        definition._check_signature()
        return definition

    def as_now(self, callers: tuple[FunctionType, ...] = ()) -> Definition:
        """With what its outside names mean now. One that is gone, or leads back here, stays."""
        outside = _meanings(self.function, self.outside)
        callers += (self.function,)
        for name, value in outside.items():
            if value is UNDEFINED or (isinstance(value, Definition) and value.function in callers):
                outside[name] = self.outside[name]
            elif isinstance(value, Definition):
                outside[name] = value.as_now(callers)
        for known in (self, *self._latest):
            if all(value is known.outside[name] for name, value in outside.items()):
                return known
        latest = replace(self, outside=outside, syntax=_syntax_of(self.tree, outside))
        self._latest[:] = [latest]
        return latest

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """All but the voxel."""
        return list(self.signature.parameters.values())[1:]

    def place(self, node: ast.AST) -> str:
        return f"{self.file}, line {getattr(node, 'lineno', self.tree.lineno)}"

    def refusal(self, node: ast.AST, reason: str) -> KernelError:
        return KernelError(f"{self.place(node)}: in the kernel {self.name}, {reason}")

    def _check_signature(self) -> None:
        given = self.tree.args
        if given.vararg or given.kwarg:
            raise self.refusal(self.tree, "*args and **kwargs are not allowed")
        if not (given.posonlyargs or given.args):
            raise self.refusal(self.tree, "the first parameter must be the voxel")


def dotted_name(node: ast.AST) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join((node.id, *parts[::-1])) if isinstance(node, ast.Name) else None


def _body_of(tree: ast.FunctionDef) -> Iterator[ast.AST]:
    return (node for statement in tree.body for node in ast.walk(statement))


def _syntax_of(tree: ast.FunctionDef, outside: dict[str, Any]) -> frozenset[type[ast.AST]]:
    helpers = (each for each in outside.values() if isinstance(each, Definition))
    return frozenset(map(type, _body_of(tree))).union(*(each.syntax for each in helpers))


def _outside_names(function: FunctionType, tree: ast.FunctionDef) -> dict[str, Any]:
    names = filter(None, map(dotted_name, _body_of(tree)))
    own = function.__code__.co_varnames
    return _meanings(function, [name for name in names if name.partition(".")[0] not in own])


def _meanings(function: FunctionType, names: Iterable[str]) -> dict[str, Any]:
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:
            cells[name] = UNDEFINED
    scope = ChainMap(cells, function.__globals__, vars(builtins))
    found = {}
    for dotted in names:
        first, *rest = dotted.split(".")
        value = scope.get(first, UNDEFINED)
        for part in rest:
            value = getattr(value, part, UNDEFINED) if isinstance(value, ModuleType) else None
        is_op = isinstance(value, type) and "op_definition" in vars(value)
        found[dotted] = value.op_definition if is_op else value
    return found


# --- The types of a kernel's values, and what its operators do with them.


class Unsupported(Exception):
    """The tracer adds the file and the line."""


class ValueKind(enum.IntEnum):
    """Mixing two gives the greater, but for `Numbers.common`'s exceptions."""

    BOOL = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    """A float64 that no voxel has a part in. Like a Python float in NumPy, it widens nothing."""
    VOXEL = enum.auto()
    """A voxel that has at most been chosen among others, and so keeps its dtype."""
    REAL = enum.auto()


@dataclass(frozen=True)
class Value:
    node: Node
    kind: ValueKind
    offsets: tuple[Node, ...] | None = None
    """Where it lies, last axis first, if it is a voxel of the input as it was read."""
    fits_voxel: bool = False
    """For an int that is not a constant: whether the voxels' dtype surely holds it."""


def truth_value(node: Node) -> Value:
    return Value(node, ValueKind.BOOL)


def literal(number: Any) -> Value:
    if isinstance(number, bool | np.bool_):
        return truth_value(const(number, BOOL))
    if isinstance(number, float | np.floating):
        return Value(const(float(number), FLOAT64), ValueKind.FLOAT)
    if not isinstance(number, int | np.integer):
        what = "None is" if number is None else f"{type(number).__name__} values are"
        raise Unsupported(f"{what} not allowed, only numbers")
    if not -(2**63) <= int(number) < 2**63:
        raise Unsupported("a whole number must fit in 64 bits; write it as a float")
    return Value(const(int(number)), ValueKind.INT)


_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_SHIFTS = {ast.LShift: "shl", ast.RShift: "shr"}
_PLAIN = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_GROWING: dict[type, Callable[[int, int], int]] = {
    ast.Add: int.__add__,
    ast.Sub: int.__sub__,
    ast.Mult: int.__mul__,
    ast.Pow: pow,
    ast.LShift: int.__lshift__,
}
_RELATIONS = {ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_MIRRORED = {ast.Gt: "lt", ast.GtE: "le"}


class Numbers:
    """Arithmetic for voxels of one dtype."""

    def __init__(self, voxel: DType) -> None:
        real = arithmetic.exact_real_for(voxel)
        self.dtypes = dict(zip(ValueKind, (BOOL, INT64, FLOAT64, voxel, real), strict=True))

    def node(self, value: Value, kind: ValueKind) -> Node:
        return cast(value.node, self.dtypes[kind])

    def made(self, node: Node, kind: ValueKind) -> Value:
        if kind is ValueKind.FLOAT and node.varies:
            return Value(cast(node, self.dtypes[ValueKind.REAL]), ValueKind.REAL)
        return Value(node, kind)

    def common(self, *values: Value) -> ValueKind:
        """The kind that holds each of them as it is."""
        kind = max(value.kind for value in values)
        if kind is ValueKind.VOXEL and not all(map(self._fits_voxel, values)):
            return ValueKind.REAL
        return kind

    def choice(self, condition: Node, a: Value, b: Value) -> Value:
        if a == b:
            return a
        kind = self.common(a, b)
        kind = ValueKind.REAL if kind is ValueKind.FLOAT and condition.varies else kind
        return self.chosen(select(condition, self.node(a, kind), self.node(b, kind)), kind, a, b)

    def chosen(self, node: Node, kind: ValueKind, *among: Value) -> Value:
        if kind is not ValueKind.INT:
            return self.made(node, kind)
        return Value(node, kind, None, all(map(self._fits_voxel, among)))

    def unary(self, operator: ast.unaryop, a: Value) -> Value:
        if isinstance(operator, ast.Not):
            return truth_value(negation(cast(a.node, BOOL)))
        if isinstance(operator, ast.Invert):
            if a.kind is ValueKind.BOOL:
                return truth_value(negation(a.node))
            return Value(apply("xor", self._whole(a), -1), ValueKind.INT)
        kind, (node,) = self.promoted(a)
        return Value(apply("neg", node) if isinstance(operator, ast.USub) else node, kind)

    def binary(self, operator: ast.operator, a: Value, b: Value) -> Value:
        sign = type(operator)
        _check_fits(sign, a, b)
        if sign in _BITWISE and a.kind is b.kind is ValueKind.BOOL:
            return truth_value(apply(_BITWISE[sign], a.node, b.node))
        if sign in _BITWISE:
            return Value(apply(_BITWISE[sign], self._whole(a), self._whole(b)), ValueKind.INT)
        if sign in _SHIFTS:
            return Value(
                arithmetic.shifted(_SHIFTS[sign], *map(self._whole, (a, b))), ValueKind.INT
            )
        if sign is ast.Pow:
            return self.power(a, b)
        kind, nodes = self.promoted(
            a, b, least=ValueKind.FLOAT if sign is ast.Div else ValueKind.INT
        )
        if sign in (ast.FloorDiv, ast.Mod):
            return self.made(arithmetic.floor_and_remainder(*nodes)[sign is ast.Mod], kind)
        if sign not in _PLAIN:
            raise Unsupported("@ is not allowed")
        return self.made(apply(_PLAIN[sign], *nodes), kind)

    def power(self, a: Value, b: Value) -> Value:
        kind, (base, exponent) = self.promoted(a, b)
        if kind is ValueKind.INT and exponent.op == "const" and exponent.detail >= 0:
            return Value(arithmetic.whole_power(base, exponent.detail), kind)
        return self.of_reals(arithmetic.power, a, b)

    def compare(self, operator: ast.cmpop, a: Value, b: Value) -> Node:
        if type(operator) in _MIRRORED:
            relation, a, b = _MIRRORED[type(operator)], b, a
        else:
            relation = _RELATIONS[type(operator)]
        kind = max(self.common(a, b), ValueKind.INT)
        if kind is ValueKind.REAL and a.node.dtype.kind in "biu" and b.node.dtype.kind in "biu":
            return _compare_integers(relation, a.node, b.node)
        return apply(relation, self.node(a, kind), self.node(b, kind))

    def promoted(
        self, *values: Value, least: ValueKind = ValueKind.INT
    ) -> tuple[ValueKind, list[Node]]:
        """Arithmetic on a voxel is real, so that it neither wraps nor truncates."""
        kind = max(least, *(value.kind for value in values))
        kind = ValueKind.REAL if kind is ValueKind.VOXEL else kind
        return kind, [self.node(value, kind) for value in values]

    def of_reals(self, function: Callable[..., Node], *values: Value) -> Value:
        kind, nodes = self.promoted(*values, least=ValueKind.FLOAT)
        node = function(*nodes)
        return truth_value(node) if node.dtype == BOOL else self.made(node, kind)

    def extreme(self, op: str, *values: Value) -> Value:
        kind = max(self.common(*values), ValueKind.INT)
        nodes = (self.node(value, kind) for value in values)
        node = functools.reduce(functools.partial(arithmetic.extreme, op), nodes)
        return self.chosen(node, kind, *values)

    def absolute(self, a: Value) -> Value:
        kind, (node,) = self.promoted(a)
        if kind is ValueKind.INT:
            return Value(apply("max", node, apply("neg", node)), kind)
        return Value(apply("fabs", node), kind)

    def rounded(self, op: str, a: Value) -> Value:
        """Still a float if it was one, so that NaN stays NaN."""
        kind, (node,) = self.promoted(a)
        return Value(node if kind is ValueKind.INT else apply(op, node), kind)

    def integer(self, a: Value) -> Value:
        node = apply("trunc", a.node) if a.node.dtype.kind == "f" else a.node
        if node.op == "const" and abs(node.detail) < 2**63:
            return Value(cast(node, INT64), ValueKind.INT)
        return Value(saturate(node, INT64), ValueKind.INT)

    def _whole(self, value: Value) -> Node:
        if value.kind > ValueKind.INT:
            raise Unsupported("bitwise operators need whole numbers; use int()")
        return self.node(value, ValueKind.INT)

    def _fits_voxel(self, value: Value) -> bool:
        if self.dtypes[ValueKind.VOXEL].kind == "f" or value.kind in (
            ValueKind.BOOL,
            ValueKind.VOXEL,
        ):
            return True
        is_literal = value.kind is ValueKind.INT and value.node.op == "const"
        return value.fits_voxel or (
            is_literal and holds(self.dtypes[ValueKind.VOXEL], value.node.detail)
        )


def _check_fits(sign: type, a: Value, b: Value) -> None:
    """Ints wrap, but nobody writes ``2**64`` to mean 0."""
    if sign in _GROWING and all(v.kind is ValueKind.INT and v.node.op == "const" for v in (a, b)):
        is_exponent = sign in (ast.Pow, ast.LShift)
        count = max(min(b.node.detail, 64), 0) if is_exponent else b.node.detail
        literal(_GROWING[sign](a.node.detail, count))


def holds(dtype: DType, number: int) -> bool:
    return dtype.kind == "f" or bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _compare_integers(relation: str, a: Node, b: Node) -> Node:
    """Exactly, as labels need. A uint64 that is negative as an int64 is above every int64."""
    left = cast(a, INT64)
    right = cast(b, INT64)
    result = apply(relation, left, right)
    for given, signed, answer in ((a, left, relation == "ne"), (b, right, relation != "eq")):
        if given.dtype == np.uint64:
            result = select(apply("lt", signed, 0), const(answer, BOOL), result)
    return result


# --- The functions of Python and of `math` that a kernel may call.


@dataclass(frozen=True)
class Function:
    least: int
    most: float
    evaluate: Callable[..., Value]
    """It takes the `Numbers` and the arguments."""


def _real(arity: int, function: Callable[..., Node], most: int = 0) -> Function:
    return Function(
        arity, most or arity, lambda numbers, *given: numbers.of_reals(function, *given)
    )


def _op(name: str, arity: int = 1) -> Function:
    return _real(arity, functools.partial(apply, name))


def _rounding(op: str) -> Function:
    return Function(1, 1, lambda numbers, a: numbers.rounded(op, a))


def _logarithm(a: Node, base: Node | None = None) -> Node:
    return apply("log", a) if base is None else apply("div", apply("log", a), apply("log", base))


FUNCTIONS: dict[object, Function] = {
    **{
        getattr(math, name.replace("tgamma", "gamma")): _op(name, n)
        for name, n in C_FUNCTIONS.items()
    },
    math.sqrt: _op("sqrt"),
    math.fabs: _op("fabs"),
    math.fmod: _op("fmod", 2),
    math.copysign: _op("copysign", 2),
    math.log: _real(1, _logarithm, most=2),
    math.pow: _real(2, arithmetic.power),
    math.hypot: _real(
        2, lambda *all_: functools.reduce(functools.partial(apply, "hypot"), all_), 5
    ),
    math.degrees: _real(1, lambda a: apply("mul", a, 180 / math.pi)),
    math.radians: _real(1, lambda a: apply("mul", a, math.pi / 180)),
    math.isnan: _real(1, arithmetic.is_nan),
    math.isfinite: _real(1, arithmetic.is_finite),
    math.isinf: _real(1, lambda a: apply("eq", apply("fabs", a), math.inf)),
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    math.trunc: _rounding("trunc"),
    round: _rounding("rint"),
    abs: Function(1, 1, Numbers.absolute),
    pow: Function(2, 2, Numbers.power),
    min: Function(2, math.inf, lambda numbers, *given: numbers.extreme("min", *given)),
    max: Function(2, math.inf, lambda numbers, *given: numbers.extreme("max", *given)),
    int: Function(1, 1, Numbers.integer),
    float: _real(1, lambda a: a),
    bool: Function(1, 1, lambda numbers, a: truth_value(cast(a.node, BOOL))),
}
