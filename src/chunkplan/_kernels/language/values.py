"""The types of a kernel's values, and what its operators do with them."""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkplan._kernels import arithmetic
from chunkplan._kernels.algebra import apply, cast, const, negation, saturate, select
from chunkplan._kernels.ir import BOOL, FLOAT64, INT64, DType, Node


class Unsupported(Exception):
    """The tracer adds the file and the line."""


class Kind(enum.IntEnum):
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
    kind: Kind
    offsets: tuple[Node, ...] | None = None
    """Where it lies, last axis first, if it is a voxel of the input as it was read."""
    fits_voxel: bool = False
    """For an int that is not a constant: whether the voxels' dtype surely holds it."""


def truth_value(node: Node) -> Value:
    return Value(node, Kind.BOOL)


def literal(number: Any) -> Value:
    if isinstance(number, bool | np.bool_):
        return truth_value(const(number, BOOL))
    if isinstance(number, float | np.floating):
        return Value(const(float(number), FLOAT64), Kind.FLOAT)
    if not isinstance(number, int | np.integer):
        what = "None is" if number is None else f"{type(number).__name__} values are"
        raise Unsupported(f"{what} not allowed, only numbers")
    if not -(2**63) <= int(number) < 2**63:
        raise Unsupported("a whole number must fit in 64 bits; write it as a float")
    return Value(const(int(number)), Kind.INT)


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
        self.dtypes = dict(zip(Kind, (BOOL, INT64, FLOAT64, voxel, real), strict=True))

    def node(self, value: Value, kind: Kind) -> Node:
        return cast(value.node, self.dtypes[kind])

    def made(self, node: Node, kind: Kind) -> Value:
        if kind is Kind.FLOAT and node.varies:
            return Value(cast(node, self.dtypes[Kind.REAL]), Kind.REAL)
        return Value(node, kind)

    def common(self, *values: Value) -> Kind:
        """The kind that holds each of them as it is."""
        kind = max(value.kind for value in values)
        if kind is Kind.VOXEL and not all(map(self._fits_voxel, values)):
            return Kind.REAL
        return kind

    def choice(self, condition: Node, a: Value, b: Value) -> Value:
        if a == b:
            return a
        kind = self.common(a, b)
        kind = Kind.REAL if kind is Kind.FLOAT and condition.varies else kind
        return self.chosen(select(condition, self.node(a, kind), self.node(b, kind)), kind, a, b)

    def chosen(self, node: Node, kind: Kind, *among: Value) -> Value:
        if kind is not Kind.INT:
            return self.made(node, kind)
        return Value(node, kind, None, all(map(self._fits_voxel, among)))

    def unary(self, operator: ast.unaryop, a: Value) -> Value:
        if isinstance(operator, ast.Not):
            return truth_value(negation(cast(a.node, BOOL)))
        if isinstance(operator, ast.Invert):
            if a.kind is Kind.BOOL:
                return truth_value(negation(a.node))
            return Value(apply("xor", self._whole(a), -1), Kind.INT)
        kind, (node,) = self.promoted(a)
        return Value(apply("neg", node) if isinstance(operator, ast.USub) else node, kind)

    def binary(self, operator: ast.operator, a: Value, b: Value) -> Value:
        sign = type(operator)
        _check_fits(sign, a, b)
        if sign in _BITWISE and a.kind is b.kind is Kind.BOOL:
            return truth_value(apply(_BITWISE[sign], a.node, b.node))
        if sign in _BITWISE:
            return Value(apply(_BITWISE[sign], self._whole(a), self._whole(b)), Kind.INT)
        if sign in _SHIFTS:
            return Value(arithmetic.shifted(_SHIFTS[sign], *map(self._whole, (a, b))), Kind.INT)
        if sign is ast.Pow:
            return self.power(a, b)
        kind, nodes = self.promoted(a, b, least=Kind.FLOAT if sign is ast.Div else Kind.INT)
        if sign in (ast.FloorDiv, ast.Mod):
            return self.made(arithmetic.floor_and_remainder(*nodes)[sign is ast.Mod], kind)
        if sign not in _PLAIN:
            raise Unsupported("@ is not allowed")
        return self.made(apply(_PLAIN[sign], *nodes), kind)

    def power(self, a: Value, b: Value) -> Value:
        kind, (base, exponent) = self.promoted(a, b)
        if kind is Kind.INT and exponent.op == "const" and exponent.detail >= 0:
            return Value(arithmetic.whole_power(base, exponent.detail), kind)
        return self.of_reals(arithmetic.power, a, b)

    def compare(self, operator: ast.cmpop, a: Value, b: Value) -> Node:
        if type(operator) in _MIRRORED:
            relation, a, b = _MIRRORED[type(operator)], b, a
        else:
            relation = _RELATIONS[type(operator)]
        kind = max(self.common(a, b), Kind.INT)
        if kind is Kind.REAL and a.node.dtype.kind in "biu" and b.node.dtype.kind in "biu":
            return _compare_integers(relation, a.node, b.node)
        return apply(relation, self.node(a, kind), self.node(b, kind))

    def promoted(self, *values: Value, least: Kind = Kind.INT) -> tuple[Kind, list[Node]]:
        """Arithmetic on a voxel is real, so that it neither wraps nor truncates."""
        kind = max(least, *(value.kind for value in values))
        kind = Kind.REAL if kind is Kind.VOXEL else kind
        return kind, [self.node(value, kind) for value in values]

    def of_reals(self, function: Callable[..., Node], *values: Value) -> Value:
        kind, nodes = self.promoted(*values, least=Kind.FLOAT)
        node = function(*nodes)
        return truth_value(node) if node.dtype == BOOL else self.made(node, kind)

    def extreme(self, op: str, *values: Value) -> Value:
        kind = max(self.common(*values), Kind.INT)
        nodes = (self.node(value, kind) for value in values)
        node = functools.reduce(functools.partial(arithmetic.extreme, op), nodes)
        return self.chosen(node, kind, *values)

    def absolute(self, a: Value) -> Value:
        kind, (node,) = self.promoted(a)
        if kind is Kind.INT:
            return Value(apply("max", node, apply("neg", node)), kind)
        return Value(apply("fabs", node), kind)

    def rounded(self, op: str, a: Value) -> Value:
        """Still a float if it was one, so that NaN stays NaN."""
        kind, (node,) = self.promoted(a)
        return Value(node if kind is Kind.INT else apply(op, node), kind)

    def integer(self, a: Value) -> Value:
        node = apply("trunc", a.node) if a.node.dtype.kind == "f" else a.node
        if node.op == "const" and abs(node.detail) < 2**63:
            return Value(cast(node, INT64), Kind.INT)
        return Value(saturate(node, INT64), Kind.INT)

    def _whole(self, value: Value) -> Node:
        if value.kind > Kind.INT:
            raise Unsupported("bitwise operators need whole numbers; use int()")
        return self.node(value, Kind.INT)

    def _fits_voxel(self, value: Value) -> bool:
        if self.dtypes[Kind.VOXEL].kind == "f" or value.kind in (Kind.BOOL, Kind.VOXEL):
            return True
        is_literal = value.kind is Kind.INT and value.node.op == "const"
        return value.fits_voxel or (
            is_literal and holds(self.dtypes[Kind.VOXEL], value.node.detail)
        )


def _check_fits(sign: type, a: Value, b: Value) -> None:
    """Ints wrap, but nobody writes ``2**64`` to mean 0."""
    if sign in _GROWING and all(v.kind is Kind.INT and v.node.op == "const" for v in (a, b)):
        is_exponent = sign in (ast.Pow, ast.LShift)
        count = max(min(b.node.detail, 64), 0) if is_exponent else b.node.detail
        literal(_GROWING[sign](a.node.detail, count))


def holds(dtype: DType, number: int) -> bool:
    return dtype.kind == "f" or bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _compare_integers(relation: str, a: Node, b: Node) -> Node:
    """Exactly, as labels need. A uint64 that is negative as an int64 is above every int64."""
    left, right = cast(a, INT64), cast(b, INT64)
    result = apply(relation, left, right)
    for given, signed, answer in ((a, left, relation == "ne"), (b, right, relation != "eq")):
        if given.dtype == np.uint64:
            result = select(apply("lt", signed, 0), const(answer, BOOL), result)
    return result
