"""Open a source."""

from __future__ import annotations

import copy
import logging
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from chunkplan._errors import Cancelled, SourceError, describe
from chunkplan._formats import address, labelled, plugins
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.detect import Unknown, open_place
from chunkplan._formats.members import SeveralImages
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.source import Files, Origin, Source
from chunkplan._grid import Kind
from chunkplan._pipeline.derived import Derived, Named, Warped, name_in, open_warp
from chunkplan._secrets import redacted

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
    for note in () if isinstance(target, Source) else source._notes:
        _log.warning("%r: %s", source._name, note)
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
            f"a pipeline cannot be described anew; open the source of {target._name!r} so"
        )
    if isinstance(target, Source):
        return overrides.over(target)
    return ArraySource(labelled.levels_in(target), overrides)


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
        source, infos = copy.copy(opened), opened._infos
    else:
        source = ArraySource(labelled.levels_in(opened), overrides)
        assert source._origin is not None
        infos = source._origin.infos
    if given is not None:
        own = source._files
        source._files = own._replace(paths=given.paths + own.paths, part=given.part + own.part)
        source._opened_ns = source._opened_ns or time.time_ns()
    names = tuple(map(address.anchored, _names_in(target)))
    source._origin = Origin(names if len(names) > 1 else names[0], infos)
    return source


def _opened(target: Any) -> Any:
    names = _names_in(target)
    if max(map(len, names)) > address.MOST_CHARACTERS:
        raise SourceError(
            f"cannot open a path or URL of over {address.MOST_CHARACTERS:,} characters"
        )
    try:
        return _named(address.cleaned(names[0])) if len(names) == 1 else _stacked(names)
    except (SeveralImages, Cancelled):
        raise
    except Exception as error:  # Broken metadata can make a library raise anything.
        cause = f"its metadata lacks {error}" if isinstance(error, KeyError) else describe(error)
        raise SourceError(f"cannot open {redacted(names[0], is_address=True)}: {cause}") from error


def _named(text: str) -> Any:
    scheme = address.scheme_of(text)
    if scheme == "synthetic":
        return CellsSource(text)
    if scheme == "warp":
        return open_warp(text, open)
    target = str(address.local_path(text) or text)
    if (opened := plugins.first_to_open(target, plugins.named_for(text))) is not None:
        return _Foreign(opened, plugins.files_at(target))
    try:
        return open_place(*address.located(text))
    except Unknown:
        if (opened := plugins.any_other(target)) is not None:
            return _Foreign(opened, plugins.files_at(target))
        if (opened := plugins.through_bioio(*address.located(text))) is None:
            raise
        return opened


def _stacked(names: Sequence[str]) -> Source:
    from chunkplan._formats.tiff.folder import open_files
    from chunkplan._formats.tiff.names import in_order

    paths = [path.absolute() for path in map(address.local_path, names) if path is not None]
    if len(paths) < len(names):
        raise SourceError("a list of files is read from disk only, so give paths, not URLs")
    return open_files(paths[0].parent.name, in_order(paths))
