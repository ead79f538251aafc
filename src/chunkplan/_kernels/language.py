"""The language of `kernel` functions: its values, operators and functions.

A `Definition` is a kernel as it was written. `tracer.py` steps through its syntax tree, and asks
`Numbers` and `FUNCTIONS` here what each operator and each call gives.
"""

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
from typing import Any, NamedTuple

import numpy as np

from chunkplan._errors import InputError
from chunkplan._kernels import arithmetic, ir
from chunkplan._kernels.ir import BOOL, FLOAT64, INT64, DType, Node, apply, cast, const, select

UNDEFINED = inspect.Parameter.empty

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
_RELATIONS |= {ast.Gt: "lt", ast.GtE: "le"}  # With the two sides swapped.


class KernelError(InputError):
    """A function is outside the subset. The message gives the file, the line and the reason."""


@dataclass(frozen=True, eq=False)
class Definition:
    """A kernel as it was written: its syntax tree, its parameters and the names that it uses."""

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
        if tree.args.vararg or tree.args.kwarg:
            raise definition.refusal(tree, "*args and **kwargs are not allowed")
        if not (tree.args.posonlyargs or tree.args.args):
            raise definition.refusal(tree, "the first parameter must be the voxel")
        return definition

    def as_now(self, callers: tuple[FunctionType, ...] = ()) -> Definition:
        """Look the outside names up again. One that is gone, or leads back here, stays as it is."""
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
        """The parameters after the voxel."""
        return list(self.signature.parameters.values())[1:]

    def place(self, node: ast.AST) -> str:
        return f"{self.file}, line {getattr(node, 'lineno', self.tree.lineno)}"

    def refusal(self, node: ast.AST, reason: str) -> KernelError:
        return KernelError(f"{self.place(node)}: in the kernel {self.name}, {reason}")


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
    """Return what each name means in the function's closure, its module or the builtins."""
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


class Unsupported(Exception):
    """A construct is outside the subset. The tracer adds the file and the line."""


class ValueKind(enum.IntEnum):
    """The type of a value. Mixing two gives the greater, but see `Numbers.common`."""

    BOOL = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    """A float64 that no voxel has a part in. Like a Python float in NumPy, it widens nothing."""
    VOXEL = enum.auto()
    """A voxel that has at most been chosen among others, and so keeps its dtype."""
    REAL = enum.auto()


@dataclass(frozen=True)
class Value:
    """The value of an expression in a kernel."""

    node: Node
    kind: ValueKind
    offsets: tuple[Node, ...] | None = None
    """Where it lies, last axis first, if it is a voxel of the input as it was read."""
    fits_voxel: bool = False
    """Whether it is an int, not a constant, that the voxels' dtype surely holds."""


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


class Numbers:
    """The arithmetic of a kernel whose voxels have one dtype."""

    def __init__(self, voxel: DType) -> None:
        self._voxel = voxel
        real = arithmetic.exact_real_for(voxel)
        self.dtypes = dict(zip(ValueKind, (BOOL, INT64, FLOAT64, voxel, real), strict=True))

    def node(self, value: Value, kind: ValueKind) -> Node:
        return cast(value.node, self.dtypes[kind])

    def made(self, node: Node, kind: ValueKind) -> Value:
        """Return a node as a value. A FLOAT that turns out to vary is a REAL."""
        if kind is ValueKind.FLOAT and node.varies:
            return Value(cast(node, self.dtypes[ValueKind.REAL]), ValueKind.REAL)
        return Value(node, kind)

    def common(self, *values: Value) -> ValueKind:
        """Return the kind that holds each of the values as it is."""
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
        """Return the value of a node that always equals one of the values `among`."""
        if kind is not ValueKind.INT:
            return self.made(node, kind)
        return Value(node, kind, None, all(map(self._fits_voxel, among)))

    def unary(self, operator: ast.unaryop, a: Value) -> Value:
        if isinstance(operator, ast.Not):
            return truth_value(~cast(a.node, BOOL))
        if isinstance(operator, ast.Invert):
            if a.kind is ValueKind.BOOL:
                return truth_value(~a.node)
            return Value(~self._whole(a), ValueKind.INT)
        kind, (node,) = self.promoted(a)
        return Value(-node if isinstance(operator, ast.USub) else node, kind)

    def binary(self, operator: ast.operator, a: Value, b: Value) -> Value:
        sign = type(operator)
        _check_fits(sign, a, b)
        if sign in _BITWISE and a.kind is b.kind is ValueKind.BOOL:
            return truth_value(apply(_BITWISE[sign], a.node, b.node))
        if sign in _BITWISE:
            return Value(apply(_BITWISE[sign], self._whole(a), self._whole(b)), ValueKind.INT)
        if sign in _SHIFTS:
            node = arithmetic.shifted(_SHIFTS[sign], self._whole(a), self._whole(b))
            return Value(node, ValueKind.INT)
        if sign is ast.Pow:
            return self.power(a, b)
        least = ValueKind.FLOAT if sign is ast.Div else ValueKind.INT
        kind, nodes = self.promoted(a, b, least=least)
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
        relation = _RELATIONS[type(operator)]
        if isinstance(operator, ast.Gt | ast.GtE):
            a, b = b, a
        kind = max(self.common(a, b), ValueKind.INT)
        if kind is ValueKind.REAL and a.node.dtype.kind in "biu" and b.node.dtype.kind in "biu":
            return _compare_integers(relation, a.node, b.node)
        return apply(relation, self.node(a, kind), self.node(b, kind))

    def promoted(
        self, *values: Value, least: ValueKind = ValueKind.INT
    ) -> tuple[ValueKind, list[Node]]:
        """Cast for arithmetic, which on a voxel is real so that it neither wraps nor truncates."""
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
            return Value(node.at_least(-node), kind)
        return Value(apply("fabs", node), kind)

    def rounded(self, op: str, a: Value) -> Value:
        """Round to a whole number. A float stays a float, so that NaN stays NaN."""
        kind, (node,) = self.promoted(a)
        return Value(node if kind is ValueKind.INT else apply(op, node), kind)

    def integer(self, a: Value) -> Value:
        node = apply("trunc", a.node) if a.node.dtype.kind == "f" else a.node
        if node.op == "const" and abs(node.detail) < 2**63:
            return Value(cast(node, INT64), ValueKind.INT)
        return Value(ir.saturate(node, INT64), ValueKind.INT)

    def _whole(self, value: Value) -> Node:
        if value.kind > ValueKind.INT:
            raise Unsupported("bitwise operators need whole numbers; use int()")
        return self.node(value, ValueKind.INT)

    def _fits_voxel(self, value: Value) -> bool:
        if self._voxel.kind == "f" or value.kind in (ValueKind.BOOL, ValueKind.VOXEL):
            return True
        is_literal = value.kind is ValueKind.INT and value.node.op == "const"
        return value.fits_voxel or (is_literal and holds(self._voxel, value.node.detail))


def _check_fits(sign: type, a: Value, b: Value) -> None:
    """Refuse constants that overflow: ints wrap, but nobody writes ``2**64`` to mean 0."""
    if sign in _GROWING and all(v.kind is ValueKind.INT and v.node.op == "const" for v in (a, b)):
        is_exponent = sign in (ast.Pow, ast.LShift)
        count = max(min(b.node.detail, 64), 0) if is_exponent else b.node.detail
        literal(_GROWING[sign](a.node.detail, count))


def holds(dtype: DType, number: int) -> bool:
    return dtype.kind == "f" or bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _compare_integers(relation: str, a: Node, b: Node) -> Node:
    """Compare exactly, as labels need. A uint64 that is a negative int64 is above every int64."""
    left = cast(a, INT64)
    right = cast(b, INT64)
    result = apply(relation, left, right)
    for given, signed, answer in ((a, left, relation == "ne"), (b, right, relation != "eq")):
        if given.dtype == np.uint64:
            result = select(signed < 0, const(answer, BOOL), result)
    return result


class Function(NamedTuple):
    """A function of Python or of `math` that a kernel may call."""

    evaluate: Callable[..., Value]
    """It takes the `Numbers` and the arguments."""
    min_arguments: int = 1
    max_arguments: float = 1


def _real(function: Callable[..., Node], least: int = 1, most: int = 0) -> Function:
    return Function(lambda numbers, *xs: numbers.of_reals(function, *xs), least, most or least)


def _rounding(op: str) -> Function:
    return Function(lambda numbers, a: numbers.rounded(op, a))


def _logarithm(a: Node, base: Node | None = None) -> Node:
    return apply("log", a) if base is None else apply("log", a) / apply("log", base)


def _hypot(*sides: Node) -> Node:
    return functools.reduce(functools.partial(apply, "hypot"), sides)


FUNCTIONS: dict[object, Function] = {
    **{
        getattr(math, op.replace("tgamma", "gamma")): _real(functools.partial(apply, op), arity)
        for op, arity in (ir.C_FUNCTIONS | {"sqrt": 1, "fabs": 1, "fmod": 2, "copysign": 2}).items()
    },
    math.log: _real(_logarithm, 1, 2),
    math.pow: _real(arithmetic.power, 2),
    math.hypot: _real(_hypot, 2, 5),
    math.degrees: _real(lambda a: a * (180 / math.pi)),
    math.radians: _real(lambda a: a * (math.pi / 180)),
    math.isnan: _real(arithmetic.is_nan),
    math.isfinite: _real(arithmetic.is_finite),
    math.isinf: _real(lambda a: apply("fabs", a).eq(math.inf)),
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    math.trunc: _rounding("trunc"),
    round: _rounding("rint"),
    abs: Function(Numbers.absolute),
    pow: Function(Numbers.power, 2, 2),
    min: Function(lambda numbers, *given: numbers.extreme("min", *given), 2, math.inf),
    max: Function(lambda numbers, *given: numbers.extreme("max", *given), 2, math.inf),
    int: Function(Numbers.integer),
    float: _real(lambda a: a),
    bool: Function(lambda numbers, a: truth_value(cast(a.node, BOOL))),
}
