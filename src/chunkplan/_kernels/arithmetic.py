"""NumPy's arithmetic, spelled in ops that mean the same on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from chunkplan._kernels import ir
from chunkplan._kernels.ir import FLOAT32, FLOAT64, DType, Node, apply, bitcast, cast, const, select

_MAX_POWER_BY_PRODUCTS = 4

# The layout of a float64.
_BITS = np.dtype(np.uint64)
_FRACTION_BITS = 52
_BIAS = 1023
# The low bits of a float64 this large are a whole number.
_WHOLE = 2.0**_FRACTION_BITS
# Past these, exp is 0 or infinite as a float32.
_MIN_EXPONENT = -110.0
_MAX_EXPONENT = 100.0
_BASES = {"exp": math.e, "exp2": 2, "log": math.e, "log2": 2, "log10": 10}


def real_for(dtype: DType) -> DType:
    """Return the dtype that arithmetic on such voxels gives."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def exact_real_for(dtype: DType) -> DType:
    """Return the dtype that arithmetic works in: float32 would round wide integers."""
    return FLOAT32 if dtype.itemsize <= 2 or dtype == FLOAT32 else FLOAT64


def signed_like(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def is_nan(a: Node) -> Node:
    return a.ne(a)


def is_finite(a: Node) -> Node:
    return apply("fabs", a) < math.inf


def extreme(op: str, a: Node, b: Node) -> Node:
    """Apply "min" or "max", giving NaN if either value is. The bare op hands on only a NaN `a`."""
    if a.dtype.kind != "f" or a is b:
        return apply(op, a, b)
    if not a.varies:
        a, b = b, a
    if (b.sources[0] if b.op == "cast" else b).op == "parameter":
        # A NaN is never passed as a parameter: it is written into a variant of its own.
        return apply(op, a, b)
    # All ones is a NaN. With a select here, LLVM would not see a min or max instruction.
    bits = bitcast(apply(op, a, b), signed_like(a.dtype))
    return bitcast(bits | -cast(is_nan(b), bits.dtype), a.dtype)


def floor_and_remainder(a: Node, b: Node) -> tuple[Node, Node]:
    """Return Python's ``a // b`` and ``a % b``. Integers divided by zero give zeros."""
    if a.dtype.kind == "f":
        rest = apply("fmod", a, b)
        whole = select(b.eq(0), a / b, apply("rint", (a - rest) / b))
        rest = select(rest.eq(0), apply("copysign", rest, b), rest)
    elif b.op == "const" and b.detail > 0 and (span := ir.bounds(a)) is not None:
        # Shifted above zero, C's rounding is Python's, and the result's bounds can be found.
        shift = max(-(span[0] // b.detail), 0)
        above = a + shift * b.detail
        return apply("quotient", above, b) - shift, apply("fmod", above, b)
    else:
        # Dividing by 0 traps, and so does dividing the least integer by -1.
        is_unsafe = b.eq(0) | b.eq(-1)
        divisor = select(is_unsafe, 1, b)
        rest = apply("fmod", a, divisor)
        whole = select(is_unsafe, a * b, apply("quotient", a, divisor))
    is_over = rest.ne(0) & ((rest < 0) ^ (b < 0))
    return select(is_over, whole - 1, whole), select(is_over, rest + b, rest)


def power(base: Node, exponent: Node) -> Node:
    if ir.equals(exponent, 0.5):
        return apply("sqrt", base)
    if any(ir.equals(exponent, n) for n in range(2, _MAX_POWER_BY_PRODUCTS + 1)):
        return whole_power(base, int(exponent.detail))
    return apply("pow", base, exponent)


def whole_power(base: Node, exponent: int) -> Node:
    if exponent == 0:
        return const(1, base.dtype)
    half = whole_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def shifted(op: str, a: Node, count: Node) -> Node:
    """Apply "shl" or "shr" by any count. C defines only counts below the width."""
    last = 8 * a.dtype.itemsize - 1
    is_inside = (count >= 0) & (count <= last)
    moved = apply(op, a, select(is_inside, count, last))
    return moved if op == "shr" else select(is_inside, moved, 0)


def saturated(a: Node, dtype: DType) -> Node:
    """Spell out what a "saturate" node means."""
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return cast(select(is_finite(a), a.at_least(-most).at_most(most), a), dtype)
    limits = np.iinfo(dtype)
    if a.dtype.kind != "f":
        own = np.iinfo(a.dtype)
        return cast(a.at_least(max(limits.min, own.min)).at_most(min(limits.max, own.max)), dtype)
    # The greatest integer may be no float, but the power of two just above it is one.
    beyond = float(limits.max + 1)
    whole = apply("rint", a).at_least(float(limits.min))
    inside = cast(select(whole < beyond, whole, 0), dtype)
    return select(whole >= beyond, limits.max, inside)


def order_key(a: Node) -> Node:
    """Return a signed integer that sorts as `a` does, with NaN last. A float 0 has the key 0."""
    signed = signed_like(a.dtype)
    limits = np.iinfo(signed)
    if a.dtype.kind == "u":
        return cast(a, signed) ^ limits.min
    if a.dtype.kind == "i":
        return a
    return select(~is_nan(a), _mirrored(bitcast(a, signed)), limits.max)


def float_from_key(key: Node) -> Node:
    return bitcast(_mirrored(key), np.dtype(f"f{key.dtype.itemsize}"))


def value_from_key(key: int, dtype: DType) -> int | float:
    limits = np.iinfo(signed_like(dtype))
    if dtype.kind != "f":
        return key - limits.min if dtype.kind == "u" else key
    bits = np.array(key ^ limits.max if key < 0 else key, limits.dtype)
    return float(bits.view(dtype))


def _mirrored(bits: Node) -> Node:
    # Negative floats grow downwards as their bits grow.
    sign = bits >> (8 * bits.dtype.itemsize - 1)
    return bits ^ (sign & np.iinfo(bits.dtype).max)


def vectorised(node: Node) -> Node:
    """Spell out exp, log, pow and hypot of float32, which a C library takes one lane at a time.

    They are series in float64, good to about 1e-9, so nearly every result is correctly rounded.
    """
    if node.dtype != FLOAT32:
        return node
    if node.op == "pow":
        return _power(node)
    if node.op == "hypot":
        return _hypot(node)
    if node.op not in _BASES:
        return node
    x = cast(node.sources[0], FLOAT64)
    factor = math.log(_BASES[node.op])
    return cast(_exp(x * factor) if node.op.startswith("exp") else _log(x) * (1 / factor), FLOAT32)


def _hypot(node: Node) -> Node:
    # Windows has no hypotf. In float64 the squares are exact, and neither overflow nor vanish.
    a, b = (whole_power(cast(each, FLOAT64), 2) for each in node.sources)
    return cast(select(a.eq(math.inf) | b.eq(math.inf), math.inf, apply("sqrt", a + b)), FLOAT32)


def _bits(value: float) -> int:
    return int(np.float64(value).view(_BITS))


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    """Sum a polynomial in pairs (Estrin's scheme), so that few steps wait for one another."""
    terms = [const(each, FLOAT64) for each in coefficients]
    while len(terms) > 1:
        pairs = (apply("fma", b, x, a) for a, b in zip(terms[::2], terms[1::2], strict=False))
        terms = [*pairs, *terms[len(terms) // 2 * 2 :]]
        x = x * x
    return terms[0]


def _exp(x: Node) -> Node:
    x = x.at_least(_MIN_EXPONENT).at_most(_MAX_EXPONENT)
    rounder = 1.5 * _WHOLE + _BIAS
    twos = apply("fma", x, 1 / math.log(2), rounder)
    rest = apply("fma", twos - rounder, -math.log(2), x)
    scale = bitcast(bitcast(twos, _BITS) << _FRACTION_BITS, FLOAT64)
    return _series(rest, [1 / math.factorial(n) for n in range(9)]) * scale


def _log(x: Node) -> Node:
    # x is a power of two times a number near 1, whose log is 2 atanh of `ratio`.
    root = _bits(math.sqrt(0.5))
    bits = bitcast(x, _BITS) + (_bits(1.0) - root)
    biased = bitcast((bits >> _FRACTION_BITS) | _bits(_WHOLE), FLOAT64)
    near = bitcast((bits & (2**_FRACTION_BITS - 1)) + root, FLOAT64)
    ratio = (near - 1) / (near + 1)
    series = _series(ratio * ratio, [2 / n for n in range(1, 13, 2)])
    log = apply("fma", biased - (_WHOLE + _BIAS), math.log(2), ratio * series)
    at_zero_or_below = select(x.eq(0), const(-math.inf, FLOAT64), math.nan)
    return select(x > 0, select(x < math.inf, log, x), at_zero_or_below)


def _power(node: Node) -> Node:
    base, exponent = node.sources
    if exponent.varies:
        return _any_power(base, exponent)
    # A square root is several times faster, and NumPy takes it too. A loop of 0 or 1 turns is a
    # branch, and carrying the base keeps the power from being moved out of it.
    turns = cast(exponent.ne(0.5), ir.INT64)
    depth = max(node.depths, default=-1) + 1
    firsts = (base, apply("sqrt", base))
    return ir.fold_all(depth, turns, firsts, lambda s, _: (s[0], _any_power(s[0], exponent)))[1]


def _any_power(base: Node, exponent: Node) -> Node:
    size = apply("fabs", base)
    log = _log(cast(size, FLOAT64)) * cast(exponent, FLOAT64)
    result = select(size.eq(1) | exponent.eq(0), 1, cast(_exp(log), FLOAT32))
    is_whole = apply("rint", exponent).eq(exponent)
    is_odd = is_whole & apply("rint", exponent * 0.5).ne(exponent * 0.5)
    has_no_root = (base < 0) & is_finite(base) & ~is_whole
    return select(has_no_root, math.nan, select(is_odd, apply("copysign", result, base), result))
