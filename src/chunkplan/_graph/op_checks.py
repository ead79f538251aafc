"""Check an op's settings when a pipeline is made."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from chunkplan._errors import InputError
from chunkplan._graph.limits import MOST_BLOCKS_PER_CALL
from chunkplan._graph.op import Op


def check_is_op(op: object) -> None:
    if not isinstance(op, Op):
        is_class = isinstance(op, type) and issubclass(op, Op)
        hint = ": call it with its parameters" if is_class else ""
        raise InputError(f"{op!r} is not an op{hint}")


def check_settings(op: Op) -> None:
    if not isinstance(op.name, str):
        raise InputError(f"{type(op).__name__}'s name must be text, not {op.name!r}")
    if not isinstance(op.buckets, tuple | list):
        raise InputError(f"{op.name}'s buckets must be a tuple, not {op.buckets!r}")
    limits = [(name, n) for name, n in (("batch", op.batch), ("slots", op.slots)) if n is not None]
    for setting, count in (*limits, *(("buckets", size) for size in op.buckets)):
        if not _is_whole(count, least=1):
            raise InputError(f"{op.name}'s {setting} must be at least 1 and whole, not {count!r}")
        if setting != "slots" and count > MOST_BLOCKS_PER_CALL:
            raise InputError(f"{op.name}'s {setting} must be at most {MOST_BLOCKS_PER_CALL:,}")
    if op.device not in ("cpu", "any"):
        raise InputError(f"{op.name}'s device must be 'cpu' or 'any', not {op.device!r}")
    if op.cost is not None and not _is_pair_of_seconds(op.cost):
        raise InputError(
            f"{op.name}'s cost must be (overhead, per_block) in seconds, not {op.cost!r}"
        )
    level = op.pinned_level
    if level is not None and (isinstance(level, bool) or not _is_whole(level, least=0)):
        raise InputError(f"{op.name}'s pinned_level must be a level's number, not {level!r}")


def _is_whole(number: object, least: int) -> bool:
    return isinstance(number, int | np.integer) and bool(number >= least)


def _is_pair_of_seconds(pair: object) -> bool:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return False
    return all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in pair)
