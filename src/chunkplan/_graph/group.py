"""Cut a list of ops into the groups that become stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Real

import numpy as np

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph.kernel_op import KernelOp, is_compiled
from chunkplan._graph.keys import identity, op_key
from chunkplan._graph.op import Op


class OpGroup:
    """The ops of one stage, and how they ask to be scheduled."""

    def __init__(self, ops: Sequence[Op], padding: Padding, upstream_lineage: str) -> None:
        last = ops[-1]  # Only a group's last op can have any of these settings.
        self.ops, self.padding = tuple(ops), padding
        self.name = "+".join(op.name for op in ops)
        self.lineage = digest(upstream_lineage, [op_key(op) for op in ops], padding)
        # By class: an edit must not start a second call on a model that allows one.
        self.slot_key = f"{identity(type(last))} {last.name}"
        self.block = last.block
        self.buckets = tuple(sorted(map(int, last.buckets)))
        self.batch = batch_limit(last.batch, last.buckets)
        self.slots = last.slots or (1 if self.batch else None)
        self.cost = last.cost if len(ops) == 1 else None
        self.needs_full_blocks = self.batch is not None or last.block is not None
        self.has_fixed_grid = self.needs_full_blocks or last.cache
        self.is_open = not (self.has_fixed_grid or self.slots)
        """Whether a further op would join it."""


def cut(ops: Sequence[Op]) -> Iterator[list[Op]]:
    group: list[Op] = []
    for op in ops:
        _check_settings(op)
        stands_alone = bool(op.batch or op.buckets or op.slots)
        if group and (stands_alone or _needs_new_stage(op, group[0])):
            yield group
            group = []
        group.append(op)
        if stands_alone or op.cache or op.block is not None:
            yield group
            group = []
    if group:
        yield group


def _needs_new_stage(op: Op, first: Op) -> bool:
    if isinstance(op, KernelOp) and op._changes_grid:
        return True
    is_pointwise = isinstance(op, KernelOp) and op._is_pointwise and is_compiled(op)
    return isinstance(first, KernelOp) and first._pools and not is_pointwise


def batch_limit(batch: int | None, buckets: Sequence[int]) -> int | None:
    return max((size for size in buckets if size <= (batch or size)), default=batch)


def _check_settings(op: object) -> None:
    if not isinstance(op, Op):
        is_class = isinstance(op, type) and issubclass(op, Op)
        hint = ": call it with its parameters" if is_class else ""
        raise InputError(f"{op!r} is not an op{hint}")
    if not isinstance(op.name, str):
        raise InputError(f"{type(op).__name__}'s name must be text, not {op.name!r}")
    if not isinstance(op.buckets, tuple | list):
        raise InputError(f"{op.name}'s buckets must be a tuple, not {op.buckets!r}")
    limits = [each for each in (("batch", op.batch), ("slots", op.slots)) if each[1] is not None]
    for setting, count in (*limits, *(("buckets", size) for size in op.buckets)):
        if not (isinstance(count, int | np.integer) and count >= 1):
            raise InputError(f"{op.name}'s {setting} must be at least 1 and whole, not {count!r}")
    if op.device not in ("cpu", "any"):
        raise InputError(f"{op.name}'s device must be 'cpu' or 'any', not {op.device!r}")
    if op.cost is not None and not _is_pair_of_seconds(op.cost):
        raise InputError(
            f"{op.name}'s cost must be (overhead, per_block) in seconds, not {op.cost!r}"
        )
    if op.overlap is not Op.overlap and np.any(op.overlap):
        raise InputError(f"{op.name} sets overlap, and blending blocks is not supported")


def _is_pair_of_seconds(pair: object) -> bool:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return False
    return all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in pair)
