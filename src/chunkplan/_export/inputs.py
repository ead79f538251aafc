"""Find what an export reads: the paths that it must leave alone, and the chunks of its box."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from chunkplan._formats.arrays import ArraySource, backing_of, chunk_folder_of
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.voxels import ChunkFolder
from chunkplan._graph.keys import (
    attributes_of,
    is_built_in,
    is_installed,
    members_of,
    outside_of,
    package_of,
)
from chunkplan._graph.node import SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.source import Files, Selection, Source, levels_of
from chunkplan._graph.stage import Stage, ancestry
from chunkplan._graph.summary import pass_work
from chunkplan._grid import Box, BoxLike
from chunkplan._grid.box import contains, hull, whole
from chunkplan._pipeline.binding import BasePipeline, Derived
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.spec import Chain
from chunkplan._pipeline.window import Window

_MAX_OBJECTS = 200_000
_LEAVES = (str, bytes, int, float, slice, type(None), type, ModuleType, np.generic, np.dtype)
# Other libraries' objects lead to all that a process has, such as every layer of a viewer.
_WRAPPING_PACKAGES = ("dask", "xarray", "types")


def input_paths(pipeline: Pipeline, but: Path | None = None) -> list[Path]:
    """Return the real paths that a pipeline reads. None lies in another, and none is listed.

    `but` is an image that is to gain labels. Only what is read of it counts, not its folder.
    """
    paths = _paths_read_by([pipeline])
    if but is not None:
        paths = {each for each in paths if not (each.is_dir() and each.samefile(but))}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


class FolderSpan(NamedTuple):
    """The span of a folder's chunks or shards that an export reads. It may be empty."""

    folder: ChunkFolder
    span: Box
    surveyed: tuple[Box, ...] = ()
    """What its passes read besides. A sample's hull would be the whole store."""

    @property
    def spans(self) -> tuple[Box, ...]:
        return (self.span, *self.surveyed)

    @property
    def share(self) -> float:
        """The fraction of the folder's grid that they cover, at most."""
        grid = self.folder.grid
        return sum(each.size for each in self.spans) / max(grid.covering(whole(grid.shape)).size, 1)


def folder_spans(pipeline: Pipeline, level: int, box: BoxLike) -> dict[Path, FolderSpan]:
    """Return what a box is made from, with its halos and passes, by each folder's real path.

    A folder is left out if its layout is unknown, or if something else may read any part of it.
    """
    output, region = pipeline.stage_for(level, box)
    boxes = _source_boxes(output, [output.covering(region)] if region.size else [])
    surveyed = [_source_boxes(s, pass_work(s).summary.chunks.spans()) for s in output.passes]
    spans: dict[Path, FolderSpan] = {}
    # Besides its inputs, an op's code may read whatever it refers to.
    chains = (each for each in _all_read_by([pipeline]) if isinstance(each, Chain))
    others: list[Any] = [e.made(dict.fromkeys(e.inputs)) for each in chains for e in each.entries]
    for source in (n.source for n in pipeline.node.upstream if isinstance(n, SourceNode)):
        reads = [_stored_box(source, *each) for each in boxes[source.token]]
        found = _spans_in(source, reads)
        others += [] if found else [source]
        for folder, span, _ in found:
            path = real_path(folder.path)
            if path in spans and (known := spans[path].span).size:
                spans[path] = spans[path]._replace(span=hull(known, span) if span.size else known)
            else:
                spans[path] = FolderSpan(
                    folder, span, spans[path].surveyed if path in spans else ()
                )
        reads = [_stored_box(source, *each) for own in surveyed for each in own[source.token]]
        for folder, span, _ in _spans_in(source, reads) if reads else ():
            so_far = spans[path := real_path(folder.path)]
            if span.size and not any(contains(each, span) for each in so_far.spans):
                spans[path] = so_far._replace(surveyed=(*so_far.surveyed, span))
    unknown = _paths_read_by(others)
    return {p: each for p, each in spans.items() if unknown.isdisjoint([p, *p.parents])}


def _source_boxes(output: Stage, own: Iterable[Box]) -> dict[str, list[tuple[int, Box]]]:
    """Return the levels and boxes of each source that spans are made from, by its token."""
    spans = [each for span in own for each in ancestry(output, span)]
    # Where a warp reads depends on its field's values.
    for guided in (each.guided.stage for each in output.upstream if each.guided):
        spans += ((each, each.covering(each.volume)) for each in guided.upstream)
    boxes = defaultdict(list)
    for stage, span in spans:
        if not stage.inputs and span.size:
            boxes[stage.lineage].append((stage.level, stage.grid.span_box(span)))
    return boxes


def _stored_box(source: Source, level: int, box: Box) -> tuple[int, Box]:
    """Return the stored level that a level is sampled from, and a box's place in it."""
    own = levels_of(source)[level]
    start = [at * step for at, step in zip(box.start, own.steps, strict=True)]
    stop = [(at - 1) * step + 1 for at, step in zip(box.stop, own.steps, strict=True)]
    return own.stored, Box(start, stop)


def _spans_in(source: Source, reads: list[tuple[int, Box]]) -> list[FolderSpan]:
    """Return the spans under boxes of stored levels, and an empty one of each of its folders.

    Return nothing unless the layout of every level is known.
    """
    if source.origin and isinstance(target := source.origin.target, Selection):
        return _spans_in(target.source, [(n, _unselected(target, n, box)) for n, box in reads])
    levels = [_folders_of(source, level) for level in range(source.num_levels)]
    if not all(levels):
        return []
    spans = []
    unread = [(level, whole((0,) * len(info.shape))) for level, info in enumerate(source.infos)]
    for level, box in unread + reads:
        for folder in levels[level]:
            last = slice(-len(folder.grid.shape), None)
            own = Box(box.start[last], box.stop[last])
            spans.append(FolderSpan(folder, folder.grid.covering(own)))
    return spans


def _unselected(selection: Selection, level: int, box: Box) -> Box:
    """Return the box of a whole source that a box of a selection from it shows."""
    channel = selection.channel or 0
    ends = {"c": (channel, channel + 1)}
    ends |= zip(selection.axes, zip(box.start, box.stop, strict=True), strict=True)
    return Box(*zip(*(ends[letter] for letter in selection.source.info(level).axes), strict=True))


def _folders_of(source: Source, level: int) -> tuple[ChunkFolder, ...]:
    if isinstance(source, StoredSource):
        return tuple(source.voxels[level].folders)
    # The arrays of a stack are not its levels.
    if isinstance(source, ArraySource) and len(source.arrays) == source.num_levels:
        array = source.arrays[level]
        if has_dask_layers(array) and len(images := reached_from(array).images) == 1:
            array = images[0] if only_wraps(array, images[0]) else None
        if (folder := chunk_folder_of(array)) is not None:
            return (folder,)
    return ()


def _paths_read_by(readers: list[Any]) -> set[Path]:
    files = (each for each in _all_read_by(readers) if isinstance(each, Files))
    return {real_path(path) for each in files for path in (*paths_in(each), *each.around)}


def _all_read_by(readers: list[Any]) -> list[Any]:
    """Return the readers, all through which they read and the `Files` at the end, each once."""
    found = list(readers)
    seen = set(map(id, found))
    for reader in found:
        for each in _read_by(reader):
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def _read_by(reader: Any) -> Iterator[Any]:
    """Yield the `Files` that something reads, and the other things through which it reads."""
    if isinstance(reader, BasePipeline):
        yield reader.spec
    elif isinstance(reader, Window):
        yield reader.pipeline
    elif isinstance(reader, Chain):
        yield from reader.images
        yield from (entry.op for entry in reader.entries)
    elif isinstance(reader, Op):
        yield Files(tuple(_paths_of(reader)))
        yield from reached_from(reader).images
    elif isinstance(reader, Source):
        yield reader.files
        if isinstance(reader, Derived):
            yield reader.reader
        elif isinstance(reader, ArraySource):
            for array in reader.arrays:
                yield from reached_from(array).images
        elif reader.origin is not None and isinstance(reader.origin.target, Selection):
            yield reader.origin.target.source
    elif (backing := backing_of(reader)) is not None:
        yield backing.files


def _paths_of(op: Op) -> Iterator[Path]:
    """Yield the files that an op's parameters name.

    Text counts too, if it names a file or a zarr. A plain folder may share a word's spelling.
    """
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


class Reached(NamedTuple):
    images: list[Any]
    """Pipelines, their windows, sources, and arrays that have a `Backing`."""
    is_complete: bool


def reached_from(root: object) -> Reached:
    """Find the images that a dask graph, a wrapper or an op holds.

    The nearest come first, so a graph's stored arrays are found even if it is too large to search.
    """
    images = []
    waiting = deque([root])
    seen = {id(root): root}
    while waiting:
        value = waiting.popleft()
        is_ours = isinstance(value, Pipeline | Source | Window)
        if is_ours or (hasattr(type(value), "shape") and backing_of(value)):
            images.append(value)
            continue
        with contextlib.suppress(Exception):  # A user's object can raise anything.
            for each in islice(_inside(value), max(_MAX_OBJECTS - len(seen), 0)):
                if not isinstance(each, _LEAVES) and id(each) not in seen:
                    seen[id(each)] = each
                    waiting.append(each)
    return Reached(images, len(seen) < _MAX_OBJECTS)


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return outside_of(value).values()
    if type(value).__module__ == "chunkplan._pipeline.dask_array":
        return attributes_of(value).values()
    if isinstance(value, Op):
        own = (cls for cls in type(value).__mro__ if cls not in Op.__mro__)
        members = (each for cls in own for each in members_of(cls).values())
        return [*attributes_of(value).values(), *members]
    is_array = hasattr(type(value), "__getitem__") and hasattr(type(value), "shape")
    if is_array or package_of(type(value)) in _WRAPPING_PACKAGES or not is_installed(type(value)):
        return attributes_of(value).values()
    return ()


def has_dask_layers(array: Any) -> bool:
    return hasattr(array, "__dask_layers__") and array.__dask_graph__() is not None


def only_wraps(array: Any, image: Any) -> bool:
    """Whether a dask array only slices an image, as one from `from_array` or `from_zarr` does."""
    layers = array.__dask_graph__().layers
    if set(layers) != {array.name, f"original-{array.name}"} or array.shape != image.shape:
        return False
    task = getattr(layers[array.name], "task", None)
    return name_of(getattr(task, "func", None)).startswith("dask.")


def paths_in(files: Files) -> list[Path]:
    """Return the paths as they were named, in an order that is the same in every process."""
    linked: set[Path] = set()
    # A file that has gone, or is broken, shows in its stamp and fails when it is read.
    with contextlib.suppress(Exception):
        linked = set(map(real_path, files.linked() if files.linked else ()))
    return [*files.paths, *sorted(linked and linked - set(map(real_path, files.paths)))]


def real_path(path: str | PurePath) -> Path:
    """Resolve a path, whether or not there is, or could be, such a file."""
    try:
        return Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError):
        return Path(path).absolute()


def name_of(thing: Any) -> str:
    """Name a class or a function by its package, since libraries move their private modules."""
    package = str(getattr(thing, "__module__", None) or "").partition(".")[0]
    name = getattr(thing, "__name__", type(thing).__name__)
    return f"{package}.{name}".lstrip(".")
