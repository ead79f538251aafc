"""Cut a list of ops into the groups that become stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

from chunkplan._digest import digest
from chunkplan._graph.kernel_op import KernelOp, is_compiled
from chunkplan._graph.keys import identity, op_key
from chunkplan._graph.op import Op

if TYPE_CHECKING:
    from chunkplan._graph.node import Settings

_tuned: ContextVar[Op | None] = ContextVar("tuned", default=None)


class OpGroup:
    """The ops of one stage, and how they ask to be scheduled."""

    def __init__(self, ops: Sequence[Op], settings: Settings, upstream_lineage: str) -> None:
        last = ops[-1]  # Only a group's last op can have any of these settings.
        self.ops, self.padding = tuple(ops), settings.padding
        self.name = "+".join(op.name for op in ops)
        keys = [op_key(op, {k: n.lineage for k, n in settings.others_of(op).items()}) for op in ops]
        # Blocks that overlap give another result on another grid.
        grid = settings.chunks if overlaps(last) and last.block is None else None
        self.lineage = digest(upstream_lineage, keys, self.padding, grid)
        # By class: an edit must not start a second call on a model that allows one.
        self.slot_key = f"{identity(type(last))} {last.name}"
        self.pinned_level = None if last.pinned_level is None else int(last.pinned_level)
        self.buckets = tuple(sorted(map(int, last.buckets)))
        self.batch = batch_limit(last.batch, last.buckets)
        self.slots = last.slots or (1 if self.batch and not last._uses_all_workers else None)
        self.cost = last.cost if len(ops) == 1 else None
        self.needs_full_blocks = self.batch is not None or last.block is not None or overlaps(last)
        self.has_fixed_grid = self.needs_full_blocks or last.cache or self.pinned_level is not None
        self.is_open = not (self.has_fixed_grid or stands_alone(last))


@contextmanager
def tuning(op: Op | None) -> Iterator[None]:
    """In pipelines made meanwhile `op` starts a stage, so its next values find its input held.

    Unlike `cache`, it fixes no grid: a plane on screen would then cost a whole slab.
    """
    token = _tuned.set(op)
    try:
        yield
    finally:
        _tuned.reset(token)


def is_tuned(op: Op) -> bool:
    return op is _tuned.get()


def cut(ops: Sequence[Op]) -> Iterator[list[Op]]:
    group: list[Op] = []
    for op in ops:
        if group and (stands_alone(op) or is_tuned(op) or _needs_new_stage(op, group[0])):
            yield group
            group = []
        group.append(op)
        if stands_alone(op) or op.cache or op.block is not None:
            yield group
            group = []
    if group:
        yield group


def overlaps(op: Op) -> bool:
    return op.overlap is not Op.overlap and bool(np.any(op.overlap))


def stands_alone(op: Op) -> bool:
    is_scheduled = op.batch or op.buckets or op.slots or op.pinned_level is not None
    return bool(is_scheduled or overlaps(op) or type(op)._node is not Op._node)


def _needs_new_stage(op: Op, first: Op) -> bool:
    if isinstance(op, KernelOp) and op._changes_grid:
        return True
    is_pointwise = isinstance(op, KernelOp) and op._is_pointwise and is_compiled(op)
    return isinstance(first, KernelOp) and first._pools and not is_pointwise


def batch_limit(batch: int | None, buckets: Sequence[int]) -> int | None:
    return max((size for size in buckets if size <= (batch or size)), default=batch)
