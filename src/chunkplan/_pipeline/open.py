"""`open`, the sources that are pipelines, and opening a source again from its origin."""

from __future__ import annotations

import copy
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from pydantic import ValidationError

from chunkplan._errors import Cancelled, InputError, SourceError, describe
from chunkplan._formats import detect, metadata, place
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.detect import Unknown, open_place
from chunkplan._formats.metadata import SeveralImages
from chunkplan._formats.overrides import Overrides, Rearranged, selected
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.keys import fresh_token, numbered_token
from chunkplan._graph.source import (
    Channel,
    Files,
    Origin,
    Selection,
    Source,
    Version,
)
from chunkplan._grid import ArrayInfo, Kind
from chunkplan._pipeline.binding import BasePipeline, Derived, EngineLike, Inputs, Named, name_in
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.spec import WARPED, Stored, options_of
from chunkplan._secrets import redacted
from chunkplan.ops import Warp

SAME_FILES = "workers need the same files at the same paths as the client"
_WARP = re.compile(r"warp://(.+?)[?&]((?:field|affine)=.*)", re.IGNORECASE | re.DOTALL)
_MAX_WARPS_IN_A_URL = 8
_log = logging.getLogger("chunkplan")


def open(  # noqa: A001
    target: Any,
    axes: str | Sequence[str] | None = None,
    voxel_size: float | Sequence[float] | None = None,
    units: str | Sequence[str | None] | None = None,
    chunks: int | Sequence[int] | None = None,
    kind: Kind | None = None,
    *,
    forbidden_is_empty: bool = False,
    offset: Sequence[float] | None = None,
    channel: int | None = None,
    order: str | None = None,
    repeat: Mapping[str, int] | None = None,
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
    offset : sequence of float, optional
        The position of the first voxel, in `units`: a value per spatial axis or per axis.
    channel : int, optional
        Keep only this channel, counted from 0, and drop the ``c`` axis. Like `order` and `repeat`,
        it applies after the options above.
    order : str, optional
        The result's axes in the order wanted, such as ``"zyxc"``. The voxels are transposed.
    repeat : dict, optional
        New axes and their lengths, such as ``{"t": 5}``. The image repeats along them, and they
        come first unless `order` says otherwise.
    """
    checked = _checked(offset=offset, channel=channel, order=order, repeat=repeat)
    is_lenient = forbidden_is_empty or None
    overrides = Overrides(axes, voxel_size, units, chunks, kind, checked.offset, is_lenient)
    source = open_with(target, overrides)
    for note in () if isinstance(target, Source) else source.notes:
        _log.warning("%r: %s", source.name, note)
    return selected(source, **checked.selection) if checked.selection else source


def _checked(**options: Any) -> Stored:
    if all(value is None for value in options.values()):
        return Stored.model_construct(target="")
    try:
        return Stored(target="", **options)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = options_of(Stored)[name]
        raise InputError(f"{name} must be {wanted}, not {options[name]!r}") from None


def open_with(target: Any, overrides: Overrides) -> Source:
    """Open a target as `open` does, but log none of its notes."""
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


class _Foreign(NamedTuple):
    """The result of another package's format, and the files that it was given."""

    opened: Any
    files: Files


def _remembering(opened: Any, target: Any, overrides: Overrides) -> Source:
    """Return the source with the origin that a recipe would name, and a token made from that."""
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
    if source.version is not None:
        # Chunks can be rewritten with no trace in the metadata, so no two openings share any.
        source.token = numbered_token(names, source.infos)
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
        image, field, affine = warp_parts(text)
        displacements = None if field is None else open(field)
        return Warped(open(image), displacements, affine)
    target = str(place.local_path(text) or text)
    if (opened := detect.open_with_plugins(target, detect.plugins_named_for(text))) is not None:
        return _Foreign(opened, detect.files_at(target))
    try:
        return open_place(*place.located(text))
    except Unknown:
        if (opened := detect.open_with_other_plugins(target)) is not None:
            return _Foreign(opened, detect.files_at(target))
        if (opened := detect.open_with_bioio(*place.located(text))) is None:
            raise
        return opened


def _stacked(names: Sequence[str]) -> Source:
    from chunkplan._formats.tiff.folder import open_files
    from chunkplan._formats.tiff.names import in_order

    paths = [path.absolute() for path in map(place.local_path, names) if path is not None]
    if len(paths) < len(names):
        raise SourceError("a list of files is read from disk only, so give paths, not URLs")
    return open_files(paths[0].parent.name, in_order(paths))


# Sources that are pipelines with no name.


class Result(Derived):
    """A given pipeline, which no name stands for."""

    format = "pipeline"

    def __init__(self, pipeline: BasePipeline, name: str, channels: tuple[Channel, ...]) -> None:
        self.reader = pipeline
        self.name = name
        self.channels = channels
        self._describe(pipeline)

    def in_engine(self, engine: EngineLike) -> BasePipeline:
        return self.reader


class Warped(Derived):
    """The source ``warp://image?field=source&affine=numbers``."""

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
    def warp(self) -> Warp:
        return Warp(self.field, self.affine)

    @property
    def engine_of_names(self) -> EngineLike | None:
        """The engine in which the names among its parts were found, if it has any."""
        parts = (self.image, self.field)
        engines = [each.reader.engine for each in parts if isinstance(each, Named)]
        inner = [each.engine_of_names for each in parts if isinstance(each, Warped)]
        return next(filter(None, engines + inner), None)

    @cached_property
    def reader(self) -> BasePipeline:  # type: ignore[override]  # It can be assigned.
        return self.in_engine(self.engine_of_names or default_engine()).frozen()

    def in_engine(self, engine: EngineLike) -> BasePipeline:
        return BasePipeline(self.image, [self.warp], Inputs(engine, open), name=WARPED)


def warp_parts(url: str) -> tuple[str, str | None, list[str] | None]:
    """Return the image, the field and the affine of a ``warp://`` URL."""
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
    """Undo percent-encoding. An encoded part has no slash left, which a plain URL has."""
    return (
        part
        if "://" in part or not re.search(r"%(2F|5C|20)", part, re.IGNORECASE)
        else unquote(part)
    )


# Opening a source again, here or on a worker.


class Reopener(NamedTuple):
    """Opens a source's target again, and describes it as the user did."""

    plain_infos: tuple[ArrayInfo, ...]
    """What the target alone gave."""
    infos: tuple[ArrayInfo, ...]
    channels: tuple[Channel, ...]
    forbidden_is_empty: bool
    token: str | None
    """A worker's source gets this token, and must have the old levels. With None it is new."""

    @classmethod
    def of(cls, source: Source, token: str | None = None) -> Reopener:
        assert source.origin is not None
        plain_infos = source.origin.infos
        return cls(plain_infos, source.infos, source.channels, source.forbidden_is_empty, token)

    def open(self, target: str | tuple[str, ...] | Selection) -> Source:
        if isinstance(target, Selection):
            whole, axes, channel = target
            source: Source = Rearranged(whole, axes, channel or 0, self.plain_infos[0])
        else:
            source = self._on_worker(target) if self.token else open_with(target, Overrides())
        if self.token or source.infos == self.plain_infos:
            channels = Overrides.channels_left(source.channels, source.info(), self.infos[0])
            source = copy.copy(source)
            source.infos = self.infos
            source.channels = self.channels if self.token else channels
        else:
            source = copy.copy(Overrides.between(self.plain_infos, self.infos).over(source))
        source.forbidden_is_empty = self.forbidden_is_empty
        source.token = self.token or fresh_token()
        return source

    def _on_worker(self, target: str | tuple[str, ...]) -> Source:
        try:
            source = open_with(target, Overrides())
        except SourceError as error:
            raise SourceError(f"on a worker, {error}; {SAME_FILES}") from error
        if (found := _summary(source.infos)) != (wanted := _summary(self.infos)):
            name = redacted(_names_in(target)[0], is_address=True)
            raise SourceError(f"on a worker, {name} is {found}, not {wanted}; {SAME_FILES}")
        return source


def renewed(source: Source) -> Source:
    """Return a source in memory under a new token, so that it shares no chunk with the old."""
    source = copy.copy(source)
    source.token = fresh_token()
    source.version = source.version and Version()
    return source


def _summary(infos: Sequence[ArrayInfo]) -> str:
    return f"{infos[0].dtype} of shape {', '.join(str(info.shape) for info in infos)}"
