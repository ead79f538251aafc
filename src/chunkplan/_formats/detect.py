"""Find the reader for a place, by what it holds rather than by its name.

A format that is one file has a row in `_FILE_FORMATS`, and one that is a folder has a branch in
`_open_folder`. Other packages add theirs through entry points.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlsplit

from chunkplan._errors import ChunkplanError, SourceError, describe
from chunkplan._formats import bdv, makers, metadata, n5, precomputed, zarr
from chunkplan._formats.metadata import only_member
from chunkplan._formats.place import (
    STORE_SUFFIXES,
    ZIP_START,
    Archive,
    InZip,
    OnDisk,
    OnServer,
    Place,
    local_path,
    located,
    scheme_of,
)
from chunkplan._formats.raw import start_of
from chunkplan._formats.server import Redirected
from chunkplan._formats.stored import StoredSource
from chunkplan._graph.source import Files, Member, Source

_ENTRY_POINTS = "chunkplan.formats"
_MAX_SEARCH_DEPTH = 8
_COLLECTIONS = ("plate", "well", "bioformats2raw.layout")
# What `_detail` says of a place that is no image.
_GROUP = "a group to search"
_NO_IMAGE = "no image"
_MRC_SUFFIXES = (".mrc", ".mrcs", ".st", ".ali", ".rec")
_DISK_ONLY = (".tif", ".tiff", ".btf", ".svs", ".ndpi", ".h5", ".hdf5", ".hdf", ".ims")
_OTHER_DISK_ONLY = (".nd2", ".czi", ".lif", ".nii", ".nii.gz", ".ozx", ".zip", *_MRC_SUFFIXES)
_KNOWN = (
    "zarr, N5, Neuroglancer precomputed, TIFF, HDF5, Imaris, BigDataViewer XML, ND2, CZI, LIF, MRC "
    "or NIfTI. If it is not damaged, a bioio reader for its format may open it"
)


class _FileFormat(NamedTuple):
    """A format that is one file, and how to recognise it."""

    reader: str
    """A ``module:function`` of this package. It takes the file's path and a member's name."""
    start: bytes = b""
    """A regular expression for the file's first bytes."""
    suffixes: tuple[str, ...] = ("",)
    may_be_gzipped: bool = False


# The first that fits reads the file.
_FILE_FORMATS = (
    _FileFormat("tiff.file:open_file", rb"II[*+]\0|MM\0[*+]"),
    _FileFormat("tiff.file:open_companion", suffixes=(".ome", ".ome.xml")),
    _FileFormat("bdv:open_file", suffixes=(".xml",)),
    _FileFormat("detect:open_zip", ZIP_START),
    _FileFormat("detect:open_hdf5", rb"\x89HDF"),
    _FileFormat("makers:open_nd2", rb"\xda\xce\xbe\x0a"),
    _FileFormat("makers:open_czi", rb"ZISRAWFILE"),
    _FileFormat("makers:open_lif", rb"p\0\0\0.{4}\*"),
    _FileFormat("makers:open_nifti", rb".{344}n\+1\0|.{4}n\+2\0", may_be_gzipped=True),
    _FileFormat("makers:open_mrc", rb".{208}MAP[ \0]", may_be_gzipped=True),
    # Old files of these two have no mark of their own. That ND2 is JPEG 2000.
    _FileFormat("makers:open_nd2", rb"\0\0\0\x0cjP", (".nd2",)),
    _FileFormat("makers:open_mrc", suffixes=_MRC_SUFFIXES, may_be_gzipped=True),
)


class Unknown(SourceError):
    """No built-in reader knows what this is."""


def open_place(place: Place, inner: str) -> StoredSource:
    """Open the image at a place. `inner` is the rest of the path: a member, or a pattern."""
    if isinstance(place, OnServer):
        try:
            return _open_remote(place, inner)
        except Redirected:
            if (moved := _moved(place)) is None:
                raise
            return _open_remote(moved, inner)
    assert isinstance(place, OnDisk)
    if not place.path.is_dir():
        return _open_file(place.path, inner)
    return _open_matching(place.path, inner) if inner else _open_folder(place)


def _open_file(path: Path, inner: str) -> StoredSource:
    start, is_gzipped = start_of(path) if path.is_file() else (b"", False)
    if not start and not is_gzipped:
        raise Unknown("it is empty")
    for each in _FILE_FORMATS:
        fits = re.match(each.start, start, re.DOTALL) and path.name.lower().endswith(each.suffixes)
        if fits and (each.may_be_gzipped or not is_gzipped):
            reader = pkgutil.resolve_name(f"{__package__}.{each.reader}")
            return cast(StoredSource, reader(path, inner))
    import h5py

    # Its mark may come after a block of the user's, as in MATLAB's files.
    if not h5py.is_hdf5(path):
        raise Unknown(f"it is not {_KNOWN}")
    return open_hdf5(path, inner)


def open_zip(path: Path, inner: str) -> StoredSource:
    source = _open_folder(InZip(Archive(path)) / inner)
    source.files = Files((path,), inner)
    return source


def open_hdf5(path: Path, inner: str) -> StoredSource:
    from chunkplan._formats import hdf5

    with hdf5.open_h5(path) as file:
        return bdv.open_hdf5(path, file, inner) or hdf5.open_image(path, file, inner)


def _open_folder(place: Place) -> StoredSource:
    place.prefetch(*zarr.FILES, n5.FILE, precomputed.FILE)
    if (node := zarr.node_at(place)) is not None:
        if node.array is not None:
            return zarr.open_array(node)
        if zarr.is_image(node):
            return zarr.open_image(node)
        members = zarr.declared_members(node)
        members = _images_in(place) if members is None else members
        return _open_folder(place / only_member(members, place).name)
    if precomputed.is_volume(place):
        return precomputed.open_volume(place)
    if (source := _open_n5_or_level(place)) is not None:
        return source
    if isinstance(place, OnDisk):
        from chunkplan._formats.tiff import folder, names

        if paths := [path for path in place.path.iterdir() if names.is_plane(path)]:
            return folder.open_folder(place.path, paths)
    if members := _images_in(place):
        return _open_folder(place / only_member(members, place).name)
    if isinstance(place, OnDisk) and (source := folder.open_subfolders(place.path)) is not None:
        return source
    hint = "" if isinstance(place, OnDisk) else "; a server may not list what is further inside"
    raise Unknown(f"no zarr, N5, Neuroglancer precomputed or TIFF image was found there{hint}")


def _open_n5_or_level(place: Place) -> StoredSource | None:
    for root, inner in place.ancestors(3):
        if (source := bdv.open_n5(root, inner)) is not None:
            return source
    place.prefetch(*(f"{name}/{n5.FILE}" for name in ("s0", "c0/s0", "setup0")))
    if n5.is_image(place):
        return n5.open_image(place)
    if (source := n5.open_channels(place)) is not None:
        return source
    for volume, key in place.ancestors(2):
        if (level := precomputed.level_of(volume, key)) is not None:
            return precomputed.open_volume(volume, level)
    # Last, as it lists the folder, and a scale's may hold millions of chunks.
    return bdv.open_n5(place, "")


def _open_matching(folder: Path, pattern: str) -> StoredSource:
    if not set(pattern) & set("*?[#{"):
        found = _images_in(OnDisk(folder)) if _is_store(OnDisk(folder)) else []
        hint = f"; {folder.name} has {metadata.member_names(found)}" * bool(found)
        raise SourceError(f"no such file or folder{hint}")
    from chunkplan._formats.tiff.folder import open_matching

    return open_matching(folder, pattern)


def _open_remote(place: OnServer, inner: str) -> StoredSource:
    try:
        if _is_xml(place) and place.metadata() is None:
            raise Unknown("no such file")
        source = bdv.open_xml(place, inner) if _is_xml(place) else _open_folder(place)
        source.server = source.server or place.server
        return source
    except Unknown:
        if place.name.lower().endswith(_DISK_ONLY):
            raise Unknown(
                "TIFF and HDF5 are read from disk only; download it, or mount its folder"
            ) from None
        if place.name.lower().endswith(_OTHER_DISK_ONLY):
            raise Unknown("it is read from disk only; download it, or mount its folder") from None
        if place.server.refusal is None:
            raise
    if (server := place.server.signed_in()) is not None:
        return _open_remote(OnServer(server, place.key), inner)
    raise SourceError(f"it is not there, or not for you to read. {place.server.refusal}")


def _moved(place: OnServer) -> OnServer | None:
    """Return where a server redirects a whole store, such as from http to https."""
    probe = place if _is_xml(place) else place / "zarr.json"
    url = place.server.destination(probe.key) if place.server.is_web else None
    if url is None or not urlsplit(url).path.endswith(quote(probe.name)):
        return None
    moved, _ = located(url)
    return moved if isinstance(moved, OnServer) else None


def _is_xml(place: Place) -> bool:
    return place.name.lower().endswith(".xml")


def _images_in(top: Place) -> list[Member]:
    """Search a container that does not list its images.

    An ordinary folder is searched only one deep: it could be someone's whole disk.
    """
    from natsort import natsorted

    group = zarr.node_at(top)
    known: dict[str, list[str]] = {}
    for each in zarr.consolidated_paths(group) if group else ():
        known.setdefault(each.rpartition("/")[0], []).append(each)

    def inside(path: str) -> list[str]:
        listed = known.get(path, ())
        return list({*listed, *(f"{path}/{name}".lstrip("/") for name in (top / path).folders())})

    members = []
    groups = [""]
    count = 0
    for _ in range(_MAX_SEARCH_DEPTH if _is_store(top) else 1):
        paths = [path for each in top.each(inside, groups) for path in each]
        if (count := count + len(paths)) > metadata.MAX_SEARCHED:
            raise SourceError(
                f"the search for images stops at {metadata.MAX_SEARCHED:,} groups; "
                "add the image's name to the path"
            )
        found = dict(zip(paths, top.each(lambda path: _detail(top / path), paths), strict=True))
        groups = [path for path, detail in found.items() if detail == _GROUP]
        members += [
            Member(path, str(top / path), detail)
            for path, detail in found.items()
            if detail not in (_GROUP, _NO_IMAGE)
        ]
    return natsorted(members, key=lambda member: member.name)


def _is_store(place: Place) -> bool:
    """Say whether a place is in a zarr or N5 store, whose groups need not have metadata."""
    is_named = any(part.lower().endswith(STORE_SUFFIXES) for part in place.parts)
    is_named = is_named or isinstance(place, InZip)
    return is_named or zarr.node_at(place) is not None or place.json(n5.FILE) is not None


def _detail(place: Place) -> str:
    """Describe a place for a list of images. What is broken is listed, to fail when chosen."""
    try:
        if (node := zarr.node_at(place)) is not None:
            if node.array is not None:
                dtype = node.array.get("dtype") or node.array["data_type"]
                return _array_detail(node.array["shape"], dtype)
            return "OME-Zarr" if zarr.is_image(node) or node.ome.keys() & _COLLECTIONS else _GROUP
        attributes = place.json(n5.FILE) or {}
        if n5.is_dataset(attributes):
            return _array_detail(attributes["dimensions"][::-1], attributes["dataType"])
        if n5.is_image(place):
            return "N5 pyramid"
        if precomputed.is_volume(place):
            has_scales = (place.json(precomputed.FILE) or {}).get("scales")
            return "precomputed" if has_scales else _NO_IMAGE
    except (SourceError, LookupError, TypeError, ValueError, OSError):
        return "not readable"
    return _GROUP


def _array_detail(shape: list[int], dtype: object) -> str:
    return metadata.summary(shape, dtype) if len(shape) > 1 else _NO_IMAGE


# Formats that other packages add


@functools.cache
def installed() -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=_ENTRY_POINTS))


def plugins_named_for(text: str) -> list[EntryPoint]:
    """Return the formats whose name is the target's scheme or suffix, importing none."""
    name = text.lower().rstrip("/\\")
    return [
        entry
        for entry in installed()
        if (word := entry.name.lower().lstrip(".")) == scheme_of(text) or name.endswith(f".{word}")
    ]


def open_with_plugins(text: str, entries: Iterable[EntryPoint]) -> Any:
    """Return the array, list of arrays or source of the first format that does not decline."""
    for entry in entries:
        try:
            if (opened := entry.load()(text)) is not None:
                return opened
        except ChunkplanError:
            raise
        except (Exception, SystemExit) as error:
            raise SourceError(
                f"the format {entry.name!r} ({entry.value}) failed: {describe(error)}"
            ) from error
    return None


def open_with_other_plugins(text: str) -> Any:
    """Offer a target to the formats that are not named for it. One that fails declines."""
    named = plugins_named_for(text)
    for entry in installed():
        with contextlib.suppress(ChunkplanError):
            if entry not in named and (opened := open_with_plugins(text, [entry])) is not None:
                return opened
    return None


def open_with_bioio(place: Place, inner: str) -> Source | None:
    """Offer a file to bioio, which is slow to import and reads nothing without a reader."""
    is_file = isinstance(place, OnDisk) and place.path.is_file()
    if not (is_file and find_spec("bioio") and entry_points(group="bioio.readers")):
        return None
    return makers.open_with_bioio(Path(str(place)), inner)


def files_at(text: str) -> Files:
    """Return the file that another package's format is taken to read, and the rest of the path."""
    if (path := local_path(text)) is None:
        return Files()
    path = path.absolute()
    with contextlib.suppress(OSError, ValueError):
        if path.exists():
            return Files((path,))
        for file in filter(Path.is_file, path.parents):
            return Files((file,), path.relative_to(file).as_posix())
    return Files()
