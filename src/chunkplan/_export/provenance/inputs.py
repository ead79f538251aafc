"""The files and folders that a pipeline reads, which an export must leave alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from chunkplan._export.provenance.canonical import real_path
from chunkplan._export.provenance.file_print import paths_in
from chunkplan._export.provenance.reachable import reached_from
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.backing import backing_of
from chunkplan._graph.code_use import is_built_in
from chunkplan._graph.node import Node, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.source import Files, Selection, Source
from chunkplan._graph.warp import WarpNode
from chunkplan._pipeline.derived import Derived
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window


def input_paths(pipeline: Pipeline, but: Path | None = None) -> list[Path]:
    """Real paths, of which none lies inside another. No folder is listed.

    `but` is an image that is to gain labels. Only what is read of it counts, not its folder.
    """
    paths: set[Path] = set()
    waiting: list[Any] = [pipeline]
    seen = {id(pipeline)}
    for reader in waiting:
        for each in _read_by(reader):
            if isinstance(each, Files):
                paths.update(map(real_path, (*paths_in(each), *each.around)))
            elif id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
    if but is not None:
        paths = {each for each in paths if not (each.is_dir() and each.samefile(but))}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _read_by(reader: Any) -> Iterator[Any]:
    """`Files`, and other things that read."""
    if isinstance(reader, Pipeline):
        yield reader._frozen()._node
    elif isinstance(reader, Window):
        yield reader.pipeline
    elif isinstance(reader, SourceNode):
        yield reader.source
    elif isinstance(reader, Node):
        yield from reader.inputs
        if isinstance(reader, OpNode | WarpNode):
            for op in reader.group.ops:
                yield from (op, *reader.settings.others_of(op).values())
    elif isinstance(reader, Op):
        yield Files(tuple(_paths_of(reader)))
        yield from reached_from(reader).images
    elif isinstance(reader, Source):
        yield from _read_by_source(reader)
    elif (backing := backing_of(reader)) is not None:
        yield backing.files


def _read_by_source(source: Source) -> Iterator[Any]:
    yield source._files
    if isinstance(source, Derived):
        yield source._reader
    elif isinstance(source, ArraySource):
        for array in source._arrays:
            yield from reached_from(array).images
    elif source._origin is not None and isinstance(source._origin.target, Selection):
        yield source._origin.target.source


def _paths_of(op: Op) -> Iterator[Path]:
    """Text counts too, if it names a file or a zarr. A plain folder may share a word's spelling."""
    values: list[Any] = [value for _, value in op]
    for each in values:
        if isinstance(each, tuple | list | dict):
            values += each.values() if isinstance(each, dict) else each
        elif isinstance(each, PurePath) and os.path.lexists(path := real_path(each)):
            yield path
        elif isinstance(each, str) and each and not is_built_in(type(op)):
            path = real_path(each)
            if any(map(os.path.isfile, (path, path / "zarr.json", path / ".zattrs"))):
                yield path
