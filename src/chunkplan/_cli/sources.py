"""`chunkplan info`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from chunkplan._cli import arguments
from chunkplan._cli.report import print_table
from chunkplan._errors import InputError
from chunkplan._formats.members import SeveralImages
from chunkplan._formats.overrides import parse_overrides
from chunkplan._graph.source import Member, Source
from chunkplan._pipeline.open import open_with
from chunkplan._wording import printable, shape_text, size_text


def info(
    source: arguments.Source,
    axes: arguments.Axes = None,
    voxel_size: arguments.VoxelSize = None,
    units: arguments.Units = None,
    forbidden_is_empty: arguments.Forbidden = False,
) -> None:
    """Print what a source's metadata says, or the images in a container."""
    try:
        opened = open_with(source, parse_overrides(axes, voxel_size, units, forbidden_is_empty))
    except SeveralImages as error:
        _print_members(error.members)
        raise InputError(f"it holds {len(error.members):,} images; give one of them") from None
    _print_source(opened)


def _print_source(source: Source) -> None:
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
                shape_text(each.shape),
                shape_text(each.chunks),
                " × ".join(f"{side:.6g}" for side in each.voxel_size),
            )
            for level, each in enumerate(source._infos)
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


def _print_members(members: Sequence[Member]) -> None:
    rows = ((each.name, each.detail, each.target) for each in members)
    print_table(f"{len(members):,} images:", ("name", "what it is", "open it as"), rows, 3)
