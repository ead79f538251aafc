"""What is asked of an export, and what it reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from chunkplan._formats.overrides import Overrides
from chunkplan._grid import ArrayInfo, BoxLike
from chunkplan._wording import duration_text, size_text

TIFF = "tiff"
"""In place of a version of OME-Zarr."""


@dataclass(frozen=True)
class Options:
    """The arguments of `chunkplan.export` that have these names, and a layer's calibration."""

    level: int = 0
    box: BoxLike = None
    overwrite: bool = False
    version: str = "0.5"
    levels: int | None = None
    chunks: int | Sequence[int] | None = None
    shards: int | Sequence[int] | None = None
    verify_chunks: int | None = None
    calibration: Overrides = field(default_factory=Overrides)
    """Level 0's axes, voxel size, offset and units to store, in place of the pipeline's own."""
    replaces_any_file: bool = False
    """With `overwrite`, a TIFF takes the place of a file that is no export too, as Save does."""
    image_levels: tuple[ArrayInfo, ...] = ()
    """For labels inside an image, its levels along their axes."""


@dataclass(frozen=True)
class Outline:
    """What an export would do."""

    path: Path
    rows: tuple[tuple[str, str], ...]
    """Labels and their texts: the result, chunks, bytes, time and free disk."""
    warnings: tuple[str, ...]
    is_resumed: bool
    is_done: bool = False
    """This same export is there, finished."""


@dataclass(frozen=True)
class Progress:
    """Bytes are those of the voxels of all levels, before they are compressed."""

    step: str = "Checking"
    """Such as "Exporting" or "Pyramid"."""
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


def progress_text(progress: Progress) -> str:
    if not progress.total_bytes:
        return progress.step
    parts = [f"{size_text(progress.done_bytes)} of {size_text(progress.total_bytes)}"]
    if progress.bytes_per_second and (left := progress.seconds_left):
        parts += [
            f"{size_text(progress.bytes_per_second)}/s",
            f"{duration_text(max(left, 1))} left",
        ]
    return f"{progress.step}: {', '.join(parts)}"
