"""Cheaper programs with the same bits as a pointwise chain, found by running the chain itself.

A mask is often a range of the input, however it was computed. And 8- or 16-bit voxels have few
enough values for a table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._kernels import ir
from chunkplan._kernels.ir import FLOAT32, UINT8, DType, Node, cast
from chunkplan._kernels.program import Image, Operand, Pass, Program, Read, Slot, Template, combined

MIN_VOXELS = 2**22
"""Looking for a shortcut takes about as long as this many voxels, so they are computed first."""
_SAMPLES = 2**16
# A load, two comparisons, their conjunction and its cast.
_NODES_OF_A_RANGE = 5

_Evaluate: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]


def is_pointwise(program: Program) -> bool:
    one_to_one = program.inputs == len(program.passes) == max(program.factors) == 1
    return one_to_one and not program.bins and not any(program.halo)


def shortcut(
    program: Program, run: Callable[[Program, NDArray[Any]], NDArray[Any]]
) -> Program | None:
    """Return a cheaper twin of a pointwise program, or None. `run` takes it through a batch."""
    (only,) = program.passes
    source = Image(program.dtypes[0])
    ops = [node.op for node in ir.walk([only.template.root]) if node.varies]
    is_costly = not ir.C_FUNCTIONS.keys().isdisjoint(ops)
    # A loop might take for ever over a value that the image does not hold.
    if "loop" in ops or not (is_costly or len(ops) > _NODES_OF_A_RANGE):
        return None

    def evaluate(values: NDArray[Any]) -> NDArray[Any]:
        return run(program, values.reshape(*[1] * len(program.factors), -1)).reshape(-1)

    result = None
    if source.dtype.itemsize <= 2:
        result = _from_every_value(source, evaluate, is_costly=is_costly)
    elif source.dtype == FLOAT32 and _is_surely_a_range(only):
        result = _from_samples(source, evaluate)
    return None if result is None else Program(source, result, program.factors)


def _from_every_value(source: Image, evaluate: _Evaluate, *, is_costly: bool) -> Image | None:
    limits = np.iinfo(source.dtype)
    values = np.arange(limits.min, limits.max + 1, dtype=source.dtype)
    results = evaluate(values)
    if (ends := _run_of_ones(results)) is not None:
        return combined(_within, source, values[ends[0]], values[ends[1]])
    if not is_costly:
        # A table is read one voxel at a time, which a few vector instructions beat.
        return None
    return Image(results.dtype, _look_up(source.dtype, results.dtype), (Read(source),), (results,))


def _from_samples(source: Image, evaluate: _Evaluate) -> Image | None:
    """Sample the floats evenly, and then try all that lie just outside the samples in the range."""
    keys = np.arange(-(2**31), 2**31, _SAMPLES)
    if (ends := _run_of_ones(evaluate(_floats(keys)))) is None:
        return None
    outwards = np.arange(_SAMPLES)
    # The first and last samples are NaN, which is in no range, so these keys stay in 32 bits.
    below = _floats(keys[ends[0]] - outwards)
    above = _floats(keys[ends[1]] + outwards)
    low, high = (end[np.count_nonzero(evaluate(end)) - 1] for end in (below, above))
    return combined(_within, source, low, high)


def _floats(keys: NDArray[Any]) -> NDArray[Any]:
    """Turn rising keys into rising floats, with NaN at both ends."""
    bits = keys.astype(np.int32)
    return np.asarray(bits ^ (bits >> 31 & 2**31 - 1)).view(FLOAT32)


def _run_of_ones(results: NDArray[Any]) -> tuple[int, int] | None:
    """Return the first and the last index of the ones, if the results are a mask with one run."""
    if results.dtype != UINT8 or results.max() != 1:
        return None
    first = int(results.argmax())
    count = int(np.count_nonzero(results))
    return (first, first + count - 1) if results[first : first + count].all() else None


def _is_surely_a_range(only: Pass) -> bool:
    """Say whether a pass tests the range of a chain whose steps keep or reverse floats' order.

    Such a step may give NaN, and hands NaN on. But it has no NaN between two numbers.
    """

    def with_value(node: Node) -> Node:
        return ir.const(only.values[node.detail], node.dtype) if node.op == "parameter" else node

    root = ir.rewrite(only.template.root, with_value)
    if root.op != "cast" or (both := root.sources[0]).op != "and":
        return False
    if any(each.op != "le" for each in both.sources):
        return False
    (low, node), (same, high) = (each.sources for each in both.sources)
    if node is not same or low.varies or high.varies:
        return False
    while node.op != "load":
        if node.dtype.kind != "f" or not _is_monotone(node):
            return False
        node = next(each for each in node.sources if each.varies)
    return True


def _is_monotone(node: Node) -> bool:
    if node.op in ("sqrt", "neg", "cast"):
        return True
    if node.op not in ("add", "sub", "mul", "div", "min", "max"):
        return False
    other = node.sources[node.op in ("div", "min", "max") or node.sources[0].varies]
    if other.op != "const":
        return False
    # Zero times infinity, and zero over zero, are NaN in the middle.
    return math.isfinite(other.detail) and other.detail != 0 if node.op in ("mul", "div") else True


def _within(x: Node, low: Node, high: Node) -> Node:
    return cast((low <= x) & (x <= high), UINT8)


@functools.cache
def _look_up(voxel: DType, result: DType) -> Template:
    index = cast(ir.load(0, voxel), ir.INT64) - np.iinfo(voxel).min
    return Template(ir.table(0, result, index), (Operand(voxel),), (Slot(result, True),))
