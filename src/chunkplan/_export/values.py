"""What is asked of an export, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from chunkplan._grid import BoxLike, Shape


@dataclass(frozen=True)
class Options:
    """The arguments of `chunkplan.export` that have these names."""

    level: int = 0
    box: BoxLike = None
    overwrite: bool = False
    version: str = "0.5"
    levels: int | None = None
    chunks: int | Shape | None = None
    shards: int | Shape | None = None
    verify_chunks: int = 0


@dataclass(frozen=True)
class Outline:
    """What an export would do."""

    path: Path
    rows: tuple[tuple[str, str], ...]
    """Labels and their texts: the result, chunks, bytes, time and free disk."""
    warnings: tuple[str, ...]
    is_resumed: bool


@dataclass(frozen=True)
class Progress:
    """Bytes are those of the voxels of all levels, before they are compressed."""

    step: str = "Checking"
    """Such as "Level 0 of 3"."""
    done_bytes: int = 0
    total_bytes: int = 0
    """0 until it is known."""
    bytes_per_second: float | None = None

    @property
    def share(self) -> float:
        return self.done_bytes / (self.total_bytes or 1)

    @property
    def seconds_left(self) -> float | None:
        rate = self.bytes_per_second
        return (self.total_bytes - self.done_bytes) / rate if rate else None
