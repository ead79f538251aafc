"""exp, log, pow and hypot of float32 vectors, which the C library would take a lane at a time.

They are series in float64, good to about 1e-9, so nearly every result is correctly rounded.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from chunkplan._kernels.algebra import apply, bitcast, cast, const, negation, select
from chunkplan._kernels.arithmetic import is_finite
from chunkplan._kernels.ir import FLOAT32, FLOAT64, INT64, Node
from chunkplan._kernels.loops import fold_all

_BITS = np.dtype(np.uint64)
_FRACTION_BITS, _BIAS = 52, 1023
# The low bits of a float64 this large are a whole number.
_WHOLE = 2.0**_FRACTION_BITS
# Past these, exp is 0 or infinite as a float32.
_LEAST_EXPONENT, _MOST_EXPONENT = -110.0, 100.0
_BASES = {"exp": math.e, "exp2": 2, "log": math.e, "log2": 2, "log10": 10}


def vectorised(node: Node) -> Node:
    if node.dtype != FLOAT32:
        return node
    if node.op == "pow":
        return _power(node)
    if node.op == "hypot":
        return _hypot(node)
    if node.op not in _BASES:
        return node
    x, factor = cast(node.sources[0], FLOAT64), math.log(_BASES[node.op])
    if node.op.startswith("exp"):
        return cast(_exp(apply("mul", x, factor)), FLOAT32)
    return cast(apply("mul", _log(x), 1 / factor), FLOAT32)


def _hypot(node: Node) -> Node:
    """Windows has no hypotf. In float64 the squares are exact, and neither overflow nor vanish."""
    a, b = (apply("mul", x, x) for x in (cast(each, FLOAT64) for each in node.sources))
    is_infinite = apply("or", apply("eq", a, math.inf), apply("eq", b, math.inf))
    return cast(select(is_infinite, math.inf, apply("sqrt", apply("add", a, b))), FLOAT32)


def _bits(value: float) -> int:
    return int(struct.unpack("Q", struct.pack("d", value))[0])


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    """In pairs, so that few steps wait for one another."""
    terms = [const(each, FLOAT64) for each in coefficients]
    while len(terms) > 1:
        pairs = (apply("fma", b, x, a) for a, b in zip(terms[::2], terms[1::2], strict=False))
        terms, x = [*pairs, *terms[len(terms) // 2 * 2 :]], apply("mul", x, x)
    return terms[0]


def _exp(x: Node) -> Node:
    x = apply("min", apply("max", x, _LEAST_EXPONENT), _MOST_EXPONENT)
    rounder = 1.5 * _WHOLE + _BIAS
    twos = apply("fma", x, 1 / math.log(2), rounder)
    rest = apply("fma", apply("sub", twos, rounder), -math.log(2), x)
    scale = bitcast(apply("shl", bitcast(twos, _BITS), _FRACTION_BITS), FLOAT64)
    return apply("mul", _series(rest, [1 / math.factorial(n) for n in range(9)]), scale)


def _log(x: Node) -> Node:
    """x is 2^twos times a number near 1, whose log is 2 atanh of `ratio`."""
    root = _bits(math.sqrt(0.5))
    bits = apply("add", bitcast(x, _BITS), _bits(1.0) - root)
    biased = bitcast(apply("or", apply("shr", bits, _FRACTION_BITS), _bits(_WHOLE)), FLOAT64)
    near = bitcast(apply("add", apply("and", bits, 2**_FRACTION_BITS - 1), root), FLOAT64)
    ratio = apply("div", apply("sub", near, 1), apply("add", near, 1))
    series = _series(apply("mul", ratio, ratio), [2 / n for n in range(1, 13, 2)])
    log = apply(
        "fma", apply("sub", biased, _WHOLE + _BIAS), math.log(2), apply("mul", ratio, series)
    )
    at_zero_or_below = select(apply("eq", x, 0), const(-math.inf, FLOAT64), math.nan)
    return select(apply("lt", 0, x), select(apply("lt", x, math.inf), log, x), at_zero_or_below)


def _power(node: Node) -> Node:
    base, exponent = node.sources
    if exponent.varies:
        return _any_power(base, exponent)
    # A square root is several times faster, and NumPy takes it too. A loop of 0 or 1 turns is a
    # branch, and carrying the base keeps the power from being moved out of it.
    turns, depth = cast(apply("ne", exponent, 0.5), INT64), max(node.depths, default=-1) + 1
    firsts = (base, apply("sqrt", base))
    return fold_all(depth, turns, firsts, lambda s, _: (s[0], _any_power(s[0], exponent)))[1]


def _any_power(base: Node, exponent: Node) -> Node:
    size, half = apply("fabs", base), apply("mul", exponent, 0.5)
    log = apply("mul", _log(cast(size, FLOAT64)), cast(exponent, FLOAT64))
    is_one = apply("or", apply("eq", size, 1), apply("eq", exponent, 0))
    result = select(is_one, 1, cast(_exp(log), FLOAT32))
    is_whole = apply("eq", apply("rint", exponent), exponent)
    is_odd = apply("and", is_whole, apply("ne", apply("rint", half), half))
    has_no_root = apply(
        "and", apply("and", apply("lt", base, 0), is_finite(base)), negation(is_whole)
    )
    return select(has_no_root, math.nan, select(is_odd, apply("copysign", result, base), result))
