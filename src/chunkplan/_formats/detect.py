"""Find the reader for a place, by what it holds rather than by its name."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from chunkplan._errors import SourceError
from chunkplan._formats import precomputed, search
from chunkplan._formats.bdv import image as bdv
from chunkplan._formats.bdv.containers import InHdf5, InN5
from chunkplan._formats.n5 import image as n5
from chunkplan._formats.n5.dataset import FILE as N5_FILE
from chunkplan._formats.place import OnDisk, OnServer, Place
from chunkplan._formats.stored import StoredSource, only
from chunkplan._formats.zarr import ome, store
from chunkplan._formats.zarr.node import FILES as ZARR_FILES
from chunkplan._formats.zarr.node import node_at

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DISK_ONLY = (".tif", ".tiff", ".btf", ".svs", ".ndpi", ".h5", ".hdf5", ".hdf", ".ims")
_KNOWN = "zarr, N5, Neuroglancer precomputed, TIFF, HDF5, Imaris or BigDataViewer XML"


class Unknown(SourceError):
    """No built-in reader knows what this is."""


def open_place(place: Place, inner: str) -> StoredSource:
    if isinstance(place, OnServer):
        return _open_remote(place, inner)
    assert isinstance(place, OnDisk)
    if not place.path.is_dir():
        return _open_file(place, inner)
    return _open_matching(place.path, inner) if inner else _open_folder(place)


def _open_remote(place: OnServer, inner: str) -> StoredSource:
    try:
        if place.name.lower().endswith(".xml"):
            return bdv.open_xml(place, inner)
        return _open_folder(place)
    except SourceError as error:
        is_unseen = isinstance(error, Unknown) or "no such file" in str(error)
        if is_unseen and place.name.lower().endswith(_DISK_ONLY):
            raise Unknown(
                "TIFF and HDF5 are read from disk only; download it, or mount its folder"
            ) from None
        if not is_unseen or place.server.refusal is None:
            raise
    if (server := place.server.signed_in()) is not None:
        return _open_remote(OnServer(server, place.key), inner)
    raise SourceError(f"it is not there, or not for you to read. {place.server.refusal}")


def _open_file(place: OnDisk, inner: str) -> StoredSource:
    path, start = place.path, place.fetch(slice(0, 256)) if place.path.is_file() else b""
    if (start and start.startswith(_TIFF_STARTS)) or path.name.lower().endswith(
        (".ome", ".ome.xml")
    ):
        from chunkplan._formats.tiff.file import first_file_of, read_image

        tiff = path if start and start.startswith(_TIFF_STARTS) else first_file_of(path)
        return read_image(tiff, inner).as_source(f"{path.name}/{inner}".rstrip("/"))
    if path.suffix.lower() == ".xml":
        return bdv.open_xml(place, inner)
    import h5py

    if not (start and h5py.is_hdf5(path)):
        raise Unknown(f"it is not {_KNOWN}" if start else "it is empty")
    from chunkplan._formats.hdf5.file import open_file

    if bdv.is_inner(inner) and (container := InHdf5(path)).is_valid():
        return bdv.open_container(place, container, inner)
    return open_file(path, inner)


def _open_matching(folder: Path, pattern: str) -> StoredSource:
    if not set(pattern) & set("*?[#"):
        raise SourceError("no such file or folder")
    from chunkplan._formats.tiff import names
    from chunkplan._formats.tiff.folder import open_folder

    if "#" in pattern and "*" not in pattern:
        paths = [path for path in folder.iterdir() if names.matches(pattern, path)]
    else:
        paths = list(folder.glob(_in_any_case(pattern)))
    if not (paths := [path for path in paths if names.is_plane(path)]):
        raise SourceError("no such file or folder, and no TIFF file matches it as a pattern")
    return open_folder(folder, paths, pattern)


def _in_any_case(pattern: str) -> str:
    """For its suffix, which Windows programs write in capitals."""
    stem, dot, suffix = pattern.rpartition(".")
    if not (dot and suffix.isalnum()):
        return pattern
    return stem + dot + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)


def _open_folder(place: Place) -> StoredSource:
    place.expect(*ZARR_FILES, N5_FILE, precomputed.FILE)
    if (node := node_at(place)) is not None:
        if node.array is not None:
            return store.open_array(node)
        if ome.is_image(node):
            return ome.open_image(node)
        members = store.declared_members(node)
        members = search.images_in(place) if members is None else members
        return _open_folder(place / only(members, place).name)
    if (place / precomputed.FILE).metadata() is not None and search.is_precomputed(place):
        return precomputed.open_volume(place)
    if (source := next(filter(None, _as_n5_or_level(place)), None)) is not None:
        return source
    if isinstance(place, OnDisk):
        from chunkplan._formats.tiff import folder, names

        if paths := [path for path in place.path.iterdir() if names.is_plane(path)]:
            return folder.open_folder(place.path, paths)
    if members := search.images_in(place):
        return _open_folder(place / only(members, place).name)
    hint = "" if isinstance(place, OnDisk) else "; a server may not list what is further inside"
    raise Unknown(f"no zarr, N5, Neuroglancer precomputed or TIFF image was found there{hint}")


def _as_n5_or_level(place: Place) -> Iterator[StoredSource | None]:
    for root, inner in place.ancestors(3):
        if InN5.INNER.fullmatch(inner) and (container := InN5(root)).is_valid():
            yield bdv.open_container(root, container, inner)
    place.expect(*(f"{name}/{N5_FILE}" for name in ("s0", "c0/s0", "setup0")))
    if n5.is_image(place):
        yield n5.open_image(place)
    if n5.has_channels(place):
        yield n5.open_channels(place)
    if (container := InN5(place)).is_valid():
        yield bdv.open_container(place, container, "")
    for volume, key in place.ancestors(2):
        if (
            search.is_precomputed(volume)
            and (level := precomputed.level_of(volume, key)) is not None
        ):
            yield precomputed.open_volume(volume, level)
