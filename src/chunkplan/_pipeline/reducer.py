"""Statistics of a box of a pipeline's result, and those that its ops leave to the data."""

from __future__ import annotations

import functools
import math
import numbers
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import InputError, describe
from chunkplan._graph.geometry import check_streamed, tile_for
from chunkplan._graph.kernel_op import left_to_data, stored_as
from chunkplan._graph.node import Node, Settings, StageBuilder
from chunkplan._graph.op import Detail, Op
from chunkplan._graph.op_node import OpNode, ReduceNode
from chunkplan._graph.plan import Plan
from chunkplan._graph.sample import Finding, spread
from chunkplan._graph.source import source_checks
from chunkplan._graph.stage import Stage
from chunkplan._grid import ArrayInfo, Box, BoxLike, Shape
from chunkplan._grid.box import intersect
from chunkplan._kernels.arithmetic import value_from_key
from chunkplan._kernels.reductions import (
    DIGIT_BITS,
    CountNonzero,
    Digits,
    Extremes,
    Histogram,
    Reduction,
    Sum,
)
from chunkplan._pipeline.backend import Request, Tier
from chunkplan._pipeline.binding import BasePipeline, EngineLike
from chunkplan.ops._statistics import AtHand, Values

_NAMES = ("sum", "min", "max", "mean", "count_nonzero", "histogram")
_DEFAULT_BINS = 256
_MAX_BINS = 2**20
# A result that is gone over again is held meanwhile, if it takes less than this of the budget.
_HELD_SHARE = 1 / 3
# It limits the sample of each channel.
_MAX_VOXELS = 2**23
_CHUNKS_AT_ONCE = 8


class Readable(Protocol):
    """What statistics need of a `Pipeline`."""

    padding: Padding

    @property
    def engine(self) -> EngineLike: ...
    @property
    def node(self) -> Node: ...
    def info(self, level: int) -> ArrayInfo: ...
    def plan(self, level: int, box: BoxLike) -> Plan: ...
    def request(self, level: int, box: BoxLike) -> Request: ...
    def stage_for(self, level: int, box: BoxLike) -> tuple[Stage, Box]: ...


class Reducer:
    """Computes statistics of one box of a level, in bounded memory."""

    def __init__(self, pipeline: Readable, level: int, box: Box) -> None:
        check_streamed(box, "reduce")
        self._pipeline = pipeline
        self._level = level
        self.box = box
        self.info = pipeline.info(level)
        self._dtype = stored_as(self.info.dtype)
        if self._dtype.kind == "c":
            raise InputError(f"a reduction needs real voxels, not {self._dtype}")

    def for_statistics(self) -> Values:
        """Return the voxels that stand for the box: all of them, or a sample for a coarse level."""
        pipeline = self._pipeline
        level = self._level
        if not (level and self.box.size):
            return self
        return AtHand(self.info, self.box, functools.partial(read_sample, pipeline, level))

    def part(self, box: Box) -> Reducer:
        return Reducer(self._pipeline, self._level, box)

    def named(self, name: str, bins: int | None, span: Any) -> Any:
        """Return the reduction that `Pipeline.reduce` was asked for."""
        if name not in _NAMES:
            raise InputError(f"there is no reduction {name!r}; there are {', '.join(_NAMES)}")
        if name == "histogram":
            return self._histogram(_DEFAULT_BINS if bins is None else bins, span)
        if bins is not None or span is not None:
            raise InputError(f"bins and range are for a histogram, not for {name}")
        if not self.box.size:
            if name in ("sum", "count_nonzero"):
                return 0
            raise InputError(f"the box {self.box} is empty, and so has no {name}")
        if name == "count_nonzero":
            return int(self._folded(CountNonzero())[0])
        if name in ("min", "max"):
            return Extremes.both(self._folded(Extremes()), self._dtype)[name == "max"]
        total = Sum.total(self._folded(Sum()), self._dtype)
        if name == "sum" and isinstance(total, int):
            return total
        try:
            return float(total / self.box.size if name == "mean" else total)
        except OverflowError:
            return math.inf if total > 0 else -math.inf

    def finite_range(self) -> tuple[Any, Any]:
        self._check_not_empty()
        low, high = Extremes.both(self._folded(Extremes(only_finite=True), True), self._dtype)
        if math.isnan(high):
            raise InputError(f"the box {self.box} has no finite voxel")
        return low, high

    def counts_between(self, edges: NDArray[Any]) -> NDArray[Any]:
        if not self.box.size:
            return np.zeros(len(edges) - 1, np.int64)
        return self._folded(Histogram(edges.astype(stored_as(edges.dtype))))

    def percentiles(self, percents: Sequence[float]) -> list[float]:
        """Return exact percentiles of the finite voxels, interpolated as by `numpy.percentile`."""
        self._check_not_empty()
        bits = 8 * self._dtype.itemsize
        top = max(bits - DIGIT_BITS, 0)
        known: dict[tuple[int, int], NDArray[Any]] = {}

        def totals(shift: int, higher: int) -> NDArray[Any]:
            if (shift, higher) not in known:
                known[shift, higher] = np.cumsum(self._folded(Digits(shift, higher), top > 0))
            return known[shift, higher]

        def voxel_of(rank: int) -> float:
            key = 0
            for shift in range(top, -1, -DIGIT_BITS):
                up_to = totals(shift, key)
                digit = int(np.searchsorted(up_to, rank, side="right"))
                rank -= int(up_to[digit - 1]) if digit else 0
                key = key << DIGIT_BITS | digit
            return value_from_key(key - 2 ** (bits - 1), self._dtype)

        if (last := int(totals(top, 0)[-1]) - 1) < 0:
            raise InputError(f"the box {self.box} has no finite voxel")
        values = []
        for place in (percent / 100 * last for percent in percents):
            below, above = (Fraction(voxel_of(end(place))) for end in (math.floor, math.ceil))
            values.append(float(below + (above - below) * Fraction(place % 1)))
        return values

    def _histogram(self, bins: int, span: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        if not isinstance(bins, numbers.Integral) or not 1 <= bins <= _MAX_BINS:
            raise InputError(f"bins must be a whole number from 1 to {_MAX_BINS:,}, not {bins!r}")
        dtype = self.info.dtype if self.info.dtype.kind == "f" else self._dtype
        ends = np.array(self.finite_range() if span is None and self.box.size else (), dtype)
        try:
            with np.errstate(over="raise", invalid="raise"):
                edges = np.histogram_bin_edges(ends, bins, span)
        except (ArithmeticError, TypeError, ValueError) as error:
            given = tuple(ends.tolist()) if span is None else span
            raise InputError(
                f"{bins} bins cannot span the range {given!r}: {describe(error)}"
            ) from None
        return self.counts_between(edges), edges

    def _check_not_empty(self) -> None:
        if not self.box.size:
            raise InputError(f"the box {self.box} is empty")

    def _folded(self, reduction: Reduction, is_one_of_several: bool = False) -> NDArray[Any]:
        pipeline = self._pipeline
        level = self._level
        box = self.box
        engine = pipeline.engine
        max_held_bytes = _HELD_SHARE * engine.backend.resources.budget_bytes
        fits = box.size * self.info.dtype.itemsize < max_held_bytes
        holds = fits and (is_one_of_several or not pipeline.plan(level, box).stages[-1].compute)
        settings = Settings(None, pipeline.padding, engine.backend.settings.fuses)
        joins = not holds and pipeline.node.true_level(level) == level
        node = ReduceNode(pipeline.node, reduction, box, settings, joins=joins)
        stage = node.stage(level, tile_for(self.info, box.shape), engine.backend.resources)
        return engine.backend.read(stage, box, _Fold(reduction)).wait()


class _Fold:
    """Merges partial results. They are integers, so the order of their arrival does not matter."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._lock = threading.Lock()
        self.array: NDArray[Any] = np.empty(0)

    def take(self, span: Box, bins: NDArray[Any]) -> None:
        with self._lock:
            self.array = self._reduction.folded(self.array, bins) if self.array.size else bins


# A sample stands for a coarse level in statistics. The level itself may cost all that lies under
# it. And means narrow a histogram, so a threshold that is found in them is wrong for the finer
# level at which it runs.


def read_sample(
    pipeline: Readable,
    level: int,
    box: Box,
    wait: Callable[[Request], NDArray[Any]] = Request.wait,
) -> NDArray[Any]:
    """Return the voxels of some chunks under `box`, in a row. They are the same each time."""
    finer = _level_to_sample(pipeline, level)
    info = pipeline.info(finer)
    under = _rescaled(box, pipeline.info(level).shape, info.shape)
    stage = pipeline.node.stage(finer, tile_for(info, box.shape), pipeline.engine.backend.resources)
    parts = [intersect(stage.grid.box(index), under) for index in spread(stage.covering(under))]
    step = math.ceil(sum(part.size for part in parts) / _MAX_VOXELS)
    # It must not keep to some of the columns, or to one colour.
    while math.gcd(step, math.prod(stage.grid.chunks)) > 1:
        step += 1
    voxels = []
    for first in range(0, len(parts), _CHUNKS_AT_ONCE):
        requests = [pipeline.request(finer, part) for part in parts[first:][:_CHUNKS_AT_ONCE]]
        try:
            voxels += [wait(request).flat[::step] for request in requests]
        finally:
            for request in requests:
                request.cancel()
    return np.concatenate(voxels)


def is_faithful(pipeline: Readable, level: int) -> bool:
    """Whether a level has the histogram of full resolution, and nothing in it is pooled."""
    if not level:
        return True
    has_detail = pipeline.node.detail(level) in (Detail.FULL, Detail.SAMPLED)
    return has_detail and not pipeline.stage_for(level, None)[0].is_pooled_upstream


def _level_to_sample(pipeline: Readable, level: int) -> int:
    """Return a faithful level that is stored. Any other is read from very many chunks."""
    for each in range(level, 0, -1):
        root, own = pipeline.node.root_at(each)
        if own < root.source.num_levels and is_faithful(pipeline, each):
            return each
    return 0


def _rescaled(box: Box, shape: Shape, finer: Shape) -> Box:
    sides = list(zip(box.start, box.stop, shape, finer, strict=True))
    return Box(
        [start * new // old for start, _, old, new in sides],
        [-(-stop * new // old) for _, stop, old, new in sides],
    )


# Values that are left to the data


def findings_of(pipeline: BasePipeline) -> dict[int, Finding]:
    """Return the finding of each op that leaves values to the data, by its position."""
    positions = [at for at, op in enumerate(pipeline.ops) if left_to_data(op)]
    findings: list[Finding] = []
    node = pipeline.node
    while len(findings) < len(positions):
        if isinstance(node, OpNode):
            findings[:0] = node.findings(StageBuilder(pipeline.engine.backend.resources))
        node = node.inputs[0]
    return dict(zip(positions, findings, strict=True))


def found_ops(pipeline: BasePipeline) -> tuple[Op, ...]:
    """Finish a pipeline's samples, and return its ops with the numbers that those give."""
    ops = list(pipeline.ops)
    for position, finding in findings_of(pipeline).items():
        stage = finding.stage
        for check in source_checks(stage, stage.volume, asks_servers=True):
            check()
        pipeline.engine.backend.summarise([*stage.passes, stage], Tier.READ, lambda: None)
        ops[position] = ops[position].model_copy(update=finding.numbers())
    return tuple(ops)
