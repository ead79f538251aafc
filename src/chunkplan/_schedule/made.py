"""What is remembered of where held chunks came from. None of it keeps a pipeline alive."""

from __future__ import annotations

from typing import NamedTuple

from chunkplan._grid import ChunkGrid


class Made(NamedTuple):
    """The call that computed a chunk. All of a call's chunks share one."""

    call: int
    """Its serial number in the engine."""
    batch_size: int
    """Without the padding that filled its bucket."""
    seconds: float
    """Of the whole call, less any wait for a compile."""
    device: str
    is_prefetch: bool


class Tiling(NamedTuple):
    """A stage that holds chunks."""

    key: str
    lineage: str
    level: int
    grid: ChunkGrid
    epoch: int | None
