"""Open a source."""

from __future__ import annotations

import copy
import logging
import os
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, InputError, SourceError, describe
from chunkplan._formats import detect, metadata, place
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.detect import Unknown, open_place
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.source import Allocator, Channel, Files, Origin, Pace, Source
from chunkplan._grid import Box, Kind
from chunkplan._pipeline.engine import SCHEME, Datasets, Engine, default_engine, latest_with
from chunkplan._secrets import redacted
from chunkplan.ops import Warp

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

# --- Sources that are pipelines: ``dataset://name`` and ``warp://image?field=source``.

_WARP = re.compile(r"warp://(.+?)[?&]((?:field|affine)=.*)", re.IGNORECASE | re.DOTALL)
_MAX_WARPS_IN_A_URL = 8


class Derived(Source):
    """A pipeline takes over its stages. As a plain source it is read through an engine."""

    pace = Pace(slots=None)

    def _describe(self, pipeline: Pipeline) -> None:
        levels = range(min(pipeline.root.num_levels, pipeline.num_levels))
        self.infos = tuple(map(pipeline.info, levels))
        self.storage = (None,) * len(levels)
        self.token = f"{self.format} {pipeline.node.lineage}"

    @property
    @abstractmethod
    def reader(self) -> Pipeline: ...

    @abstractmethod
    def in_engine(self, engine: Engine) -> Pipeline | str:
        """What it is in an engine: a pipeline, or the name of one."""

    def read_regions(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        arrays = []
        for region in regions:
            box = Box([axis.start for axis in region], [axis.stop for axis in region])
            steps = tuple(slice(None, None, axis.step) for axis in region)
            arrays.append(self.reader.fresh().start_read(level, box).wait()[steps].copy())
        return arrays


class Named(Derived):
    format = "pipeline"

    def __init__(self, name: str, names: Datasets | None = None) -> None:
        """As a plain source it is what the name means now, by default in any engine."""
        self.name = name
        if (names := names or latest_with(name)) is None:
            raise SourceError(f"no engine has a pipeline named {name!r}")
        self._pipeline = names[name].frozen()
        self._describe(self._pipeline)

    @property
    def reader(self) -> Pipeline:
        return self._pipeline

    def in_engine(self, engine: Engine) -> str:
        return self.name


class Result(Derived):
    """A given pipeline, which no name stands for."""

    format = "pipeline"

    def __init__(self, pipeline: Pipeline, name: str, channels: tuple[Channel, ...]) -> None:
        self._pipeline = pipeline
        self.name = name
        self.channels = channels
        self._describe(pipeline)

    @property
    def reader(self) -> Pipeline:
        return self._pipeline

    def in_engine(self, engine: Engine) -> Pipeline:
        return self._pipeline


class Warped(Derived):
    format = "warp"

    def __init__(self, image: Source, field: Source | None, affine: Any) -> None:
        self.name = f"warped {image.name}"
        self.channels = image.channels
        self.image = image
        self.field = field
        self.affine = affine
        # An engine of its own starts no thread, whereas the shared one would look for a GPU.
        self._describe(self.in_engine(self.engine_of_names or Engine("cpu")))

    @property
    def engine_of_names(self) -> Engine | None:
        parts = (self.image, self.field)
        engines = [each.reader.engine for each in parts if isinstance(each, Named)]
        inner = [each.engine_of_names for each in parts if isinstance(each, Warped)]
        return next(filter(None, engines + inner), None)

    @cached_property
    def reader(self) -> Pipeline:
        return self.in_engine(self.engine_of_names or default_engine()).frozen()

    def in_engine(self, engine: Engine) -> Pipeline:
        from chunkplan._pipeline.pipeline import Pipeline

        return Pipeline(self.image, [Warp(self.field, self.affine)], engine=engine)


def name_in(target: object) -> str | None:
    """The name in ``dataset://name``."""
    text = target.lstrip() if isinstance(target, str) else ""
    return text[len(SCHEME) :] if text.lower().startswith(SCHEME) else None


def open_warp(url: str, opened: Callable[[str], Source]) -> Warped:
    image, field, affine = warp_parts(url)
    displacements = None if field is None else opened(field)
    return Warped(opened(image), displacements, affine)


def warp_parts(url: str) -> tuple[str, str | None, list[str] | None]:
    """Its image, field and affine."""
    waiting = [url]
    for _ in range(_MAX_WARPS_IN_A_URL):
        inner = (place.cleaned(part) for part in _split(waiting.pop())[:2] if part)
        waiting += [each for each in inner if place.scheme_of(each) == "warp"]
        if not waiting:
            return _split(url)
    raise InputError(f"it has over {_MAX_WARPS_IN_A_URL} warps in one URL")


def _split(url: str) -> tuple[str, str | None, list[str] | None]:
    if (match := _WARP.fullmatch(url)) is None:
        raise InputError("write it as warp://<image>?field=<source>")
    _, *parts = re.split(r"(?:^|&)(field|affine)=", match[2], flags=re.IGNORECASE)
    options = {key.lower(): value for key, value in zip(parts[::2], parts[1::2], strict=True)}
    if len(options) < len(parts[::2]):
        raise InputError("it gives field or affine twice; percent-encode a warp inside a warp")
    field = _decoded(options["field"]) if "field" in options else None
    affine = unquote(options["affine"]).split(",") if "affine" in options else None
    return _decoded(match[1]), field, affine


def _decoded(part: str) -> str:
    """A part that was percent-encoded has no slash left, which a URL that is written out has."""
    return (
        part
        if "://" in part or not re.search(r"%(2F|5C|20)", part, re.IGNORECASE)
        else unquote(part)
    )


# --- Open a source.

_log = logging.getLogger("chunkplan")


class _Foreign(NamedTuple):
    """What another package's format gave, and the files that it was given."""

    opened: Any
    files: Files


def open(  # noqa: A001
    target: Any,
    axes: str | Sequence[str] | None = None,
    voxel_size: float | Sequence[float] | None = None,
    units: str | Sequence[str | None] | None = None,
    chunks: int | Sequence[int] | None = None,
    kind: Kind | None = None,
    *,
    forbidden_is_empty: bool = False,
) -> Source:
    """Open a volume, reading only its metadata.

    Parameters
    ----------
    target : str, path, array-like or list
        A path, URL or glob: zarr, OME-Zarr, N5, Neuroglancer precomputed, TIFF, HDF5, Imaris,
        BigDataViewer, ND2, CZI, LIF, MRC, NIfTI or what an installed bioio reader reads.
        An image in a container follows a slash, as in ``file.h5/group/name`` or ``file.lif/1``.
        Also ``"synthetic://cells?shape=4096,16384,16384"``, ``"dataset://name"`` for a named
        pipeline, ``"warp://image?field=source"``, anything with `shape`, `dtype` and
        slicing, a pyramid of such arrays, finest first, or a list of TIFF files, or of arrays of
        one shape, to stack.
    axes : str, optional
        Letters from ``t c z y x``. An array that names none ends in ``z y x``, or in ``y x c``
        if napari would take it for RGB.
    voxel_size, units, chunks : optional
        One value, one per spatial axis or one per axis. They override the metadata.
    kind : {"image", "label", "mask"}, optional
    forbidden_is_empty : bool, default False
        Take a chunk for which a server answers 403 as absent, rather than as failed.
    """
    overrides = Overrides(axes, voxel_size, units, chunks, kind, None, forbidden_is_empty or None)
    source = open_with(target, overrides)
    for note in () if isinstance(target, Source) else source.notes:
        _log.warning("%r: %s", source.name, note)
    return source


def open_with(target: Any, overrides: Overrides) -> Source:
    if (name := name_in(target)) is not None:
        target = Named(name)
    elif _is_path(target) or (
        isinstance(target, list | tuple) and target and all(map(_is_path, target))
    ):
        target = _remembering(_opened(target), target, overrides)
    if isinstance(target, Warped):
        image = open_with(target.image, overrides)
        return target if image is target.image else Warped(image, target.field, target.affine)
    if isinstance(target, Named) and overrides.over(target) is not target:
        raise SourceError(
            f"a pipeline cannot be described anew; open the source of {target.name!r} so"
        )
    if isinstance(target, Source):
        return overrides.over(target)
    return ArraySource(metadata.levels_in(target), overrides)


def _is_path(target: object) -> bool:
    return isinstance(target, str | bytes | os.PathLike)


def _names_in(target: Any) -> list[str]:
    return [os.fsdecode(each) for each in ([target] if _is_path(target) else target)]


def _remembering(opened: Any, target: Any, overrides: Overrides) -> Source:
    """With the target that a recipe would name."""
    opened, given = opened if isinstance(opened, _Foreign) else (opened, None)
    if isinstance(opened, Derived):
        return opened
    if isinstance(opened, Source):
        # Another package's format may give the same one twice.
        source = copy.copy(opened)
        infos = opened.infos
    else:
        source = ArraySource(metadata.levels_in(opened), overrides)
        assert source.origin is not None
        infos = source.origin.infos
    if given is not None:
        own = source.files
        source.files = own._replace(paths=given.paths + own.paths, part=given.part + own.part)
        source.opened_ns = source.opened_ns or time.time_ns()
    names = tuple(map(place.anchored, _names_in(target)))
    source.origin = Origin(names if len(names) > 1 else names[0], infos)
    return source


def _opened(target: Any) -> Any:
    names = _names_in(target)
    if max(map(len, names)) > place.MAX_CHARACTERS:
        raise SourceError(f"cannot open a path or URL of over {place.MAX_CHARACTERS:,} characters")
    try:
        return _named(place.cleaned(names[0])) if len(names) == 1 else _stacked(names)
    except (SeveralImages, Cancelled):
        raise
    except Exception as error:  # Broken metadata can make a library raise anything.
        cause = f"its metadata lacks {error}" if isinstance(error, KeyError) else describe(error)
        raise SourceError(f"cannot open {redacted(names[0], is_address=True)}: {cause}") from error


def _named(text: str) -> Any:
    scheme = place.scheme_of(text)
    if scheme == "synthetic":
        return CellsSource(text)
    if scheme == "warp":
        return open_warp(text, open)
    target = str(place.local_path(text) or text)
    if (opened := detect.first_to_open(target, detect.named_for(text))) is not None:
        return _Foreign(opened, detect.files_at(target))
    try:
        return open_place(*place.located(text))
    except Unknown:
        if (opened := detect.any_other(target)) is not None:
            return _Foreign(opened, detect.files_at(target))
        if (opened := detect.through_bioio(*place.located(text))) is None:
            raise
        return opened


def _stacked(names: Sequence[str]) -> Source:
    from chunkplan._formats.tiff.folder import open_files
    from chunkplan._formats.tiff.names import in_order

    paths = [path.absolute() for path in map(place.local_path, names) if path is not None]
    if len(paths) < len(names):
        raise SourceError("a list of files is read from disk only, so give paths, not URLs")
    return open_files(paths[0].parent.name, in_order(paths))
