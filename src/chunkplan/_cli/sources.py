"""What `chunkplan info` prints."""

from __future__ import annotations

import math
from collections.abc import Sequence

from chunkplan._cli.report import print_table
from chunkplan._graph.source import Member, Source
from chunkplan._wording import printable, shape_text, size_text


def print_source(source: Source) -> None:
    finest = source.info()
    size = size_text(math.prod(finest.shape) * finest.dtype.itemsize)
    print_table(
        f"{source._name}: {source._format}, {finest.dtype} {finest.kind}, {size}",
        ("axis", "unit", "length", "voxel size", "offset"),
        (
            (letter, unit or "-", f"{length:,}", f"{side:.6g}", f"{offset:.6g}")
            for letter, unit, length, side, offset in zip(
                finest.axes,
                finest.units,
                finest.shape,
                finest.voxel_size,
                finest.offset,
                strict=True,
            )
        ),
        text_columns=2,
    )
    print_table(
        "",
        ("level", "shape", "chunks", "voxel size"),
        (
            (
                str(level),
                shape_text(info.shape),
                shape_text(info.chunks),
                " × ".join(f"{side:.6g}" for side in info.voxel_size),
            )
            for level, info in enumerate(source._infos)
        ),
    )
    if source.channels:
        rows = (
            (str(i), name or "-", colour or "-") for i, (name, colour) in enumerate(source.channels)
        )
        print_table("", ("channel", "name", "colour"), rows, text_columns=3)
    if source._labels:
        print_table("", ("labels", "open it as"), (each[:2] for each in source._labels), 2)
    for note in source._notes:
        print(f"\nNote: {printable(note)}")


def print_members(members: Sequence[Member]) -> None:
    rows = ((each.name, each.detail, each.target) for each in members)
    print_table(f"{len(members):,} images:", ("name", "what it is", "open it as"), rows, 3)
