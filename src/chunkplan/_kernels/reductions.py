"""Reductions. Each folds integers into bins, so no order of voxels or chunks can change a bit."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._kernels import ir
from chunkplan._kernels.arithmetic import is_finite, is_nan, order_key, signed_like, value_from_key
from chunkplan._kernels.ir import FLOAT64, INT32, INT64, DType, Node, apply, cast, const, select
from chunkplan._kernels.program import Image, Operand, Read, Slot, Template, combined

# A float's exponents share a bin in groups of this many, and its mantissa is added in limbs of
# this many bits. An int64 then holds the sum of 2^31 voxels.
_EXPONENTS_PER_BIN = 8
_LIMB_BITS = 24
DIGIT_BITS = 16


class Reduction(ABC):
    """A way to fold a block's voxels into int64 bins, and to fold the bins of blocks together."""

    @abstractmethod
    def image(self, voxels: Image) -> Image:
        """Return an image whose template accumulates `voxels`."""

    def folded(self, so_far: NDArray[Any], bins: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(so_far + bins)


def _accumulate(fold: str, *bins_and_values: Node) -> Node:
    return ir.make("accumulate", INT64, bins_and_values, fold)


@dataclass(frozen=True)
class Sum(Reduction):
    """The exact sum, even of floats."""

    def image(self, voxels: Image) -> Image:
        if voxels.dtype.kind != "f":
            return replace(combined(_integer_sum, voxels), bins=2)
        return replace(combined(_float_sum, voxels), bins=_float_bins(voxels.dtype) + 3)

    def folded(self, so_far: NDArray[Any], bins: NDArray[Any]) -> NDArray[Any]:
        # Python's integers do not overflow.
        return np.asarray(so_far.astype(object) + bins.astype(object))

    @staticmethod
    def total(bins: NDArray[Any], dtype: DType) -> int | Fraction | float:
        """Return the sum that the bins hold. It is a float only if it is not finite."""
        if dtype.kind != "f":
            return int(bins[0]) + (int(bins[1]) << 32)
        *finite, nans, above, below = map(int, bins)
        if nans or above or below:
            return math.nan if nans or (above and below) else math.inf if above else -math.inf
        limits = np.finfo(dtype)
        units = sum(amount << _EXPONENTS_PER_BIN * i for i, amount in enumerate(finite))
        return units * Fraction(2) ** int(limits.minexp - limits.nmant - 1)


def _integer_sum(x: Node) -> Node:
    if x.dtype.itemsize < 8:
        return _accumulate("add", const(0), cast(x, INT32 if x.dtype.itemsize < 4 else INT64))
    low = x & (2**32 - 1)
    high = x >> 32
    return _accumulate("add", const(0), cast(low, INT64), const(1), cast(high, INT64))


def _float_bins(dtype: DType) -> int:
    limits = np.finfo(dtype)
    return int(2**limits.nexp + limits.nmant) // _EXPONENTS_PER_BIN + 1


def _float_sum(x: Node) -> Node:
    """Count units of 2^(8 i) halves of the least float in bin *i*, and then NaN, inf and -inf."""
    limits = np.finfo(x.dtype)
    bits = ir.bitcast(x, signed_like(x.dtype))
    exponent = (bits >> limits.nmant) & (2**limits.nexp - 1)
    fraction = bits & (2**limits.nmant - 1)
    mantissa = select(exponent.eq(0), fraction, fraction | 2**limits.nmant)
    exponent = exponent.at_least(1)
    first = _float_bins(x.dtype)
    special = select(is_nan(x), first, select(bits < 0, first + 2, const(first + 1, bits.dtype)))
    pairs = []
    for shift in range(0, limits.nmant + 1, _LIMB_BITS):
        limb = (mantissa >> shift) & (2**_LIMB_BITS - 1)
        amount = limb << (exponent & (_EXPONENTS_PER_BIN - 1))
        place = apply("quotient", exponent + shift, _EXPONENTS_PER_BIN)
        pairs.append(cast(select(is_finite(x), place, special), INT64))
        pairs.append(cast(select(is_finite(x), select(bits < 0, -amount, amount), 1), INT64))
    return _accumulate("add", *pairs)


@dataclass(frozen=True)
class CountNonzero(Reduction):
    def image(self, voxels: Image) -> Image:
        return replace(combined(_count_nonzero, voxels), bins=1)


def _count_nonzero(x: Node) -> Node:
    return _accumulate("add", const(0), cast(x.ne(0), np.dtype(np.int8)))


@dataclass(frozen=True)
class Extremes(Reduction):
    """The least and the greatest voxel. Both are NaN if any voxel is."""

    only_finite: bool = False

    def image(self, voxels: Image) -> Image:
        is_filtered = self.only_finite and voxels.dtype.kind == "f"
        return replace(combined(_finite_extremes if is_filtered else _extremes, voxels), bins=2)

    def folded(self, so_far: NDArray[Any], bins: NDArray[Any]) -> NDArray[Any]:
        return np.where(so_far > bins, so_far, bins)

    @staticmethod
    def both(bins: NDArray[Any], dtype: DType) -> tuple[Any, Any]:
        """Return the least and the greatest voxel, or NaN where `only_finite` has left none."""
        least = value_from_key(~int(bins[0]), dtype)
        most = value_from_key(int(bins[1]), dtype)
        return most if math.isnan(most) else least, most


def _extremes(x: Node) -> Node:
    key = order_key(x)
    return _accumulate("max", const(0), ~key, const(1), key)


def _finite_extremes(x: Node) -> Node:
    key = order_key(x)
    lowest = np.iinfo(key.dtype).min
    least, most = (select(is_finite(x), each, lowest) for each in (~key, key))
    return _accumulate("max", const(0), least, const(1), most)


@dataclass(frozen=True)
class Histogram(Reduction):
    """The counts between even `edges`, with the last bin closed, as in `numpy.histogram`."""

    edges: NDArray[Any]
    """Voxels are compared with them in their dtype."""

    def image(self, voxels: Image) -> Image:
        count = len(self.edges) - 1
        low = float(self.edges[0])
        high = float(self.edges[-1])
        # In halves, since the whole range may be more than a float holds.
        values = (self.edges, count, count / max(high / 2 - low / 2, math.ulp(0)))
        template = _histogram(voxels.dtype, self.edges.dtype)
        return Image(INT64, template, (Read(voxels),), values, count)


@functools.cache
def _histogram(voxel: DType, real: DType) -> Template:
    x = cast(ir.load(0, voxel), real)
    count = ir.parameter(1, INT64)
    low = ir.table(0, real, const(0))
    high = ir.table(0, real, count)
    is_inside = (low <= x) & (x <= high)
    x = select(is_inside, x, low)
    last = cast(count - 1, INT32)
    guess = (cast(x, FLOAT64) * 0.5 - cast(low, FLOAT64) * 0.5) * ir.parameter(2, FLOAT64)
    place = cast(select(guess < cast(last, FLOAT64), guess, cast(last, FLOAT64)), INT32)
    # Rounding may have put it one bin off.
    place -= cast(x < ir.table(0, real, cast(place, INT64)), INT32)
    place += cast(x >= ir.table(0, real, cast(place + 1, INT64)), INT32)
    root = _accumulate("add", cast(place.at_most(last), INT64), cast(is_inside, INT32))
    return Template(root, (Operand(voxel),), (Slot(real, True), Slot(INT64), Slot(FLOAT64)))


@dataclass(frozen=True)
class Digits(Reduction):
    """The counts of one digit of the order keys of the finite voxels with these higher digits.

    Keys count up from 0 here. Taking digit after digit finds the voxel of any rank exactly.
    """

    shift: int
    higher: int

    def image(self, voxels: Image) -> Image:
        key = np.dtype(f"u{voxels.dtype.itemsize}").type
        image = combined(_digits, voxels, key(self.shift), key(self.higher))
        return replace(image, bins=2 ** min(DIGIT_BITS, 8 * voxels.dtype.itemsize))


def _digits(x: Node, shift: Node, higher: Node) -> Node:
    signed = order_key(x)
    key = cast(signed ^ np.iinfo(signed.dtype).min, shift.dtype) >> shift
    if x.dtype.itemsize * 8 <= DIGIT_BITS:
        return _accumulate("add", cast(key, INT64), const(1, INT32))
    counts = (key >> DIGIT_BITS).eq(higher)
    if x.dtype.kind == "f":
        counts &= is_finite(x)
    return _accumulate("add", cast(key & (2**DIGIT_BITS - 1), INT64), cast(counts, INT32))
