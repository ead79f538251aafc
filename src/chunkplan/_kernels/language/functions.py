"""The functions of Python and of `math` that a kernel may call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from chunkplan._kernels import arithmetic
from chunkplan._kernels.algebra import apply, cast
from chunkplan._kernels.ir import BOOL, C_FUNCTIONS, Node
from chunkplan._kernels.language.values import Numbers, Value, truth_value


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
