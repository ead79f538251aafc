"""Find the reader for a place, by what it holds rather than by its name."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlsplit

from chunkplan._errors import ChunkplanError, SourceError, describe
from chunkplan._formats import bdv, n5, precomputed, zarr
from chunkplan._formats.bdv import InHdf5, InN5
from chunkplan._formats.makers.planes import start_of
from chunkplan._formats.metadata import MAX_SEARCHED, listed, only, summary
from chunkplan._formats.n5 import FILE as N5_FILE
from chunkplan._formats.n5 import is_image as is_n5_image
from chunkplan._formats.place import (
    START,
    STORE_SUFFIXES,
    Archive,
    InZip,
    OnDisk,
    OnServer,
    Place,
    local_path,
    located,
    scheme_of,
)
from chunkplan._formats.server import Redirected
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.zarr import FILES as ZARR_FILES
from chunkplan._formats.zarr import consolidated_paths, node_at
from chunkplan._graph.source import Files, Member, Source

# --- The formats that other packages add.

_GROUP = "chunkplan.formats"


@functools.cache
def installed() -> tuple[metadata.EntryPoint, ...]:
    return tuple(metadata.entry_points(group=_GROUP))


def named_for(text: str) -> list[metadata.EntryPoint]:
    """Those whose name is the scheme or a suffix. No other package need be imported for it."""
    name = text.lower().rstrip("/\\")
    return [
        entry
        for entry in installed()
        if (word := entry.name.lower().lstrip(".")) == scheme_of(text) or name.endswith(f".{word}")
    ]


def any_other(text: str) -> Any:
    """For what nothing else knows. A format that fails on it is taken to decline."""
    for entry in installed():
        with contextlib.suppress(ChunkplanError):
            if (
                entry not in named_for(text)
                and (opened := first_to_open(text, [entry])) is not None
            ):
                return opened
    return None


def through_bioio(place: Place, inner: str) -> Source | None:
    """The last resort. bioio is slow to import, and reads nothing without a reader."""
    is_file = isinstance(place, OnDisk) and place.path.is_file()
    if not (is_file and find_spec("bioio") and metadata.entry_points(group="bioio.readers")):
        return None
    from chunkplan._formats.makers.bioio import open_file

    return open_file(Path(str(place)), inner)


def files_at(text: str) -> Files:
    """What a format is taken to read. The path may go on inside a file."""
    if (path := local_path(text)) is None:
        return Files()
    path = path.absolute()
    with contextlib.suppress(OSError, ValueError):
        if path.exists():
            return Files((path,))
        for file in filter(Path.is_file, path.parents):
            return Files((file,), path.relative_to(file).as_posix())
    return Files()


def first_to_open(text: str, entries: Iterable[metadata.EntryPoint]) -> Any:
    """An array, a list of arrays or a source; None if all of them decline."""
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


# --- Look through a container that does not say what is in it.

_MAX_DEPTH = 8
_COLLECTIONS = ("plate", "well", "bioformats2raw.layout")
_GO_ON = "go on"
_PASS_BY = "pass by"


def is_precomputed(place: Place) -> bool:
    """Any folder may have a file of that name."""
    content = (place / precomputed.FILE).metadata()
    return content is not None and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def is_store(place: Place) -> bool:
    """Groups need not have metadata, so a name above counts too."""
    is_named = any(part.lower().endswith(STORE_SUFFIXES) for part in place.parts)
    is_named = is_named or isinstance(place, InZip)
    return is_named or node_at(place) is not None or place.json(n5.FILE) is not None


def images_in(top: Place) -> list[Member]:
    """An ordinary folder is only looked into one deep: it could be someone's whole disk."""
    from natsort import natsorted

    group = node_at(top)
    known: dict[str, list[str]] = {}
    for each in consolidated_paths(group) if group else ():
        known.setdefault(each.rpartition("/")[0], []).append(each)

    def inside(path: str) -> list[str]:
        listed = known.get(path, ())
        return list({*listed, *(f"{path}/{name}".lstrip("/") for name in (top / path).folders())})

    members = []
    groups = [""]
    count = 0
    for _ in range(_MAX_DEPTH if is_store(top) else 1):
        paths = [path for each in top.each(inside, groups) for path in each]
        if (count := count + len(paths)) > MAX_SEARCHED:
            raise SourceError(
                f"the search for images stops at {MAX_SEARCHED:,} groups; "
                "add the image's name to the path"
            )
        found = dict(zip(paths, top.each(lambda path: _detail(top / path), paths), strict=True))
        groups = [path for path, detail in found.items() if detail == _GO_ON]
        members += [
            Member(path, str(top / path), detail)
            for path, detail in found.items()
            if detail not in (_GO_ON, _PASS_BY)
        ]
    return natsorted(members, key=lambda member: member.name)


def _detail(place: Place) -> str:
    """Lists, such as coordinates, are passed by. What is broken is listed, to fail when chosen."""
    try:
        if (node := node_at(place)) is not None:
            if node.array is not None:
                return _of_array(
                    node.array["shape"], node.array.get("dtype") or node.array["data_type"]
                )
            return "OME-Zarr" if zarr.is_image(node) or node.ome.keys() & _COLLECTIONS else _GO_ON
        attributes = place.json(n5.FILE) or {}
        if n5.is_dataset(attributes):
            return _of_array(attributes["dimensions"][::-1], attributes["dataType"])
        if is_n5_image(place):
            return "N5 pyramid"
        if is_precomputed(place):
            return "precomputed" if (place.json(precomputed.FILE) or {}).get("scales") else _PASS_BY
    except (SourceError, LookupError, TypeError, ValueError, OSError):
        return "not readable"
    return _GO_ON


def _of_array(shape: list[int], dtype: object) -> str:
    return summary(shape, dtype) if len(shape) > 1 else _PASS_BY


# --- Find the reader for a place, by what it holds rather than by its name.

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# An adapter, and how its files start. Only the last two are read if they are gzipped.
_MAKERS = {
    "nd2": rb"\xda\xce\xbe\x0a",
    "czi": rb"ZISRAWFILE",
    "lif": rb"p\0\0\0.{4}\*",
    "nifti": rb".{344}n\+1\0|.{4}n\+2\0",
    "mrc": rb".{208}MAP[ \0]",
}
_JPEG_2000_START = b"\0\0\0\x0cjP"
_MRC_SUFFIXES = (".mrc", ".mrcs", ".st", ".ali", ".rec")
_HDF5_START = b"\x89HDF"
_DISK_ONLY = (".tif", ".tiff", ".btf", ".svs", ".ndpi", ".h5", ".hdf5", ".hdf", ".ims")
_OTHER_DISK_ONLY = (".nd2", ".czi", ".lif", ".nii", ".nii.gz", ".ozx", ".zip", *_MRC_SUFFIXES)
_KNOWN = (
    "zarr, N5, Neuroglancer precomputed, TIFF, HDF5, Imaris, BigDataViewer XML, ND2, CZI, LIF, MRC "
    "or NIfTI. If it is not damaged, a bioio reader for its format may open it"
)


class Unknown(SourceError):
    """No built-in reader knows what this is."""


def open_place(place: Place, inner: str) -> StoredSource:
    if isinstance(place, OnServer):
        try:
            return _open_remote(place, inner)
        except Redirected:
            if (moved := _moved(place)) is None:
                raise
            return _open_remote(moved, inner)
    assert isinstance(place, OnDisk)
    if not place.path.is_dir():
        return _open_file(place, inner)
    return _open_matching(place.path, inner) if inner else _open_folder(place)


def _moved(place: OnServer) -> OnServer | None:
    """Where a server sends a whole store, such as from http to https."""
    probe = place if _is_xml(place) else place / "zarr.json"
    url = place.server.destination(probe.key) if place.server.is_web else None
    if url is None or not urlsplit(url).path.endswith(quote(probe.name)):
        return None
    moved, _ = located(url)
    return moved if isinstance(moved, OnServer) else None


def _is_xml(place: Place) -> bool:
    return place.name.lower().endswith(".xml")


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


def _open_file(place: OnDisk, inner: str) -> StoredSource:
    path = place.path
    if not (start := place.fetch(slice(0, 4)) if path.is_file() else b""):
        raise Unknown("it is empty")
    if start in _TIFF_STARTS or path.name.lower().endswith((".ome", ".ome.xml")):
        from chunkplan._formats.tiff.file import read_image
        from chunkplan._formats.tiff.opening import first_file_of

        tiff = path if start in _TIFF_STARTS else first_file_of(path)
        return read_image(tiff, inner).as_source(f"{path.name}/{inner}".rstrip("/"))
    if _is_xml(place):
        return bdv.open_xml(place, inner)
    if start == START:
        source = _open_folder(InZip(Archive(path)) / inner)
        source.files = Files((path,), inner)
        return source
    if start != _HDF5_START and (maker := _maker_of(path)) is not None:
        adapter = importlib.import_module(f"chunkplan._formats.makers.{maker}")
        return cast(StoredSource, adapter.open_file(path, inner))
    import h5py

    if start != _HDF5_START and not h5py.is_hdf5(path):
        raise Unknown(f"it is not {_KNOWN}")
    from chunkplan._formats.hdf5 import file_open_image, opened

    with opened(path) as file:
        if bdv.is_inner(inner) and InHdf5.claims(file):
            return bdv.open_container(place, InHdf5(path), inner)
        return file_open_image(path, file, inner)


def _maker_of(path: Path) -> str | None:
    start, is_gzipped = start_of(path)
    for maker in list(_MAKERS)[-2 if is_gzipped else 0 :]:
        if re.match(_MAKERS[maker], start, re.DOTALL):
            return maker
    # Old files of these two have no mark of their own.
    if path.suffix.lower() == ".nd2" and start.startswith(_JPEG_2000_START):
        return "nd2"
    return "mrc" if path.suffix.lower() in _MRC_SUFFIXES else None


def _open_matching(folder: Path, pattern: str) -> StoredSource:
    if not set(pattern) & set("*?[#{"):
        found = images_in(OnDisk(folder)) if is_store(OnDisk(folder)) else []
        hint = f"; {folder.name} has {listed(found)}" * bool(found)
        raise SourceError(f"no such file or folder{hint}")
    from chunkplan._formats.tiff.folder import open_matching

    return open_matching(folder, pattern)


def _open_folder(place: Place) -> StoredSource:
    place.expect(*ZARR_FILES, N5_FILE, precomputed.FILE)
    if (node := node_at(place)) is not None:
        if node.array is not None:
            return zarr.open_array(node)
        if zarr.is_image(node):
            return zarr.open_image(node)
        members = zarr.declared_members(node)
        members = images_in(place) if members is None else members
        return _open_folder(place / only(members, place).name)
    if is_precomputed(place):
        return precomputed.open_volume(place)
    if (source := next(filter(None, _as_n5_or_level(place)), None)) is not None:
        return source
    if isinstance(place, OnDisk):
        from chunkplan._formats.tiff import folder, names

        if paths := [path for path in place.path.iterdir() if names.is_plane(path)]:
            return folder.open_folder(place.path, paths)
    if members := images_in(place):
        return _open_folder(place / only(members, place).name)
    if isinstance(place, OnDisk) and (source := folder.open_subfolders(place.path)) is not None:
        return source
    hint = "" if isinstance(place, OnDisk) else "; a server may not list what is further inside"
    raise Unknown(f"no zarr, N5, Neuroglancer precomputed or TIFF image was found there{hint}")


def _as_n5_or_level(place: Place) -> Iterator[StoredSource | None]:
    for root, inner in place.ancestors(3):
        if InN5.INNER.fullmatch(inner) and (container := InN5(root)).is_valid():
            yield bdv.open_container(root, container, inner)
    place.expect(*(f"{name}/{N5_FILE}" for name in ("s0", "c0/s0", "setup0")))
    if n5.is_image(place):
        yield n5.open_image(place)
    yield n5.open_channels(place)
    for volume, key in place.ancestors(2):
        if is_precomputed(volume) and (level := precomputed.level_of(volume, key)) is not None:
            yield precomputed.open_volume(volume, level)
    # Last, as it lists the folder, and a scale's may hold millions of chunks.
    if (container := InN5(place)).is_valid():
        yield bdv.open_container(place, container, "")
