"""Where an export may go: never onto what it reads, or onto anything but an export.

Labels may also go inside their OME-Zarr image, as ``image.ome.zarr/labels/NAME``.
"""

from __future__ import annotations

import fnmatch
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from chunkplan import ops
from chunkplan._errors import ExportError, InputError, SourceError
from chunkplan._export.options import LITTER, Options
from chunkplan._files import names_tiff, promised_format, replace_file
from chunkplan._formats import recorded, zarr
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.place import OnDisk, cleaned, local_path
from chunkplan._formats.zarr import FILES, Node, node_at
from chunkplan._graph.node import SourceNode
from chunkplan._graph.source import Selection
from chunkplan._grid import ArrayInfo, Box, as_box
from chunkplan._grid.box import whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._secrets import redacted
from chunkplan._wording import count_text, shape_text

FOLDER = "labels"
"""The folder of an image that holds its labels."""

_IN_GROUP = re.compile(rf"zarr\.json|\.zattrs|\.zgroup|\.zmetadata|{LITTER}")
_IN_ARRAY = re.compile(rf"zarr\.json|\.zarray|\.zattrs|c|\d+|{LITTER}")
_VERSIONS = {2: "0.4", 3: "0.5"}
_log = logging.getLogger("chunkplan")
_registering = threading.Lock()


def resolve(path: object) -> Path:
    """Return the real path of a destination, which need not exist."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise InputError(f"an export's path cannot be {path!r}")
    if not (name := cleaned(name)):
        raise InputError("the export's path is empty")
    if (local := local_path(name)) is None:
        url = redacted(name, is_address=True)
        raise InputError(f"an export goes to a folder on disk, unlike {url}; upload it afterwards")
    check_format(local.name)
    real = Path(os.path.realpath(local))
    if (image := _image_of(local.absolute())) is not None and local.name != "..":
        # Its folder of labels may be a link to another drive.
        real = Path(os.path.realpath(image), FOLDER, local.name)
    if names_tiff(real.name) != names_tiff(local.name):
        raise ExportError(f"{local} is a link to {real}, which is named as another format")
    if "\\" in real.as_posix():
        raise InputError(f"an export's path cannot have a backslash in a name, as {real} has")
    if os.path.ismount(real):
        raise ExportError(f"{real} is a whole drive; export to a new folder inside it")
    return real


def check_format(name: str) -> None:
    """Refuse a name whose ending promises another format, since other programs go by that."""
    if (ending := promised_format(name)) not in (None, ".zarr", ".tif", ".tiff"):
        stem = name.partition(".")[0] or "result"
        raise ExportError(
            f"an export is OME-Zarr or OME-TIFF, and cannot be written as {ending}; "
            f"call it {stem}.ome.zarr or {stem}.ome.tif instead of {name}"
        )


def check_apart(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse a place that is an input, holds one or lies inside one.

    The file system is asked, since names may differ in case or go through a mount.
    """
    own = _identity(folder)
    around = set(map(_identity, folder.parents)) - {None}
    identity_of = functools.cache(_identity)
    for each in inputs:
        if own is not None and own in (_identity(each), *map(identity_of, each.parents)):
            relation = "is" if own == _identity(each) else f"holds {each},"
            raise ExportError(f"{folder} {relation} an input of this pipeline; export elsewhere")
        if _identity(each) in around:
            raise ExportError(
                f"{folder} is inside {each}, an input of this pipeline; export elsewhere"
            )


def check_is_no_plane(file: Path, pipeline: Pipeline) -> None:
    """Refuse a TIFF that would join a source's folder of planes, or match its glob."""
    for node in pipeline.node.upstream:
        origin = node.source.origin if isinstance(node, SourceNode) else None
        while origin is not None and isinstance(origin.target, Selection):
            origin = origin.target.source.origin
        if origin and isinstance(origin.target, str) and (path := local_path(origin.target)):
            folder, pattern = (path, "*") if path.is_dir() else (path.parent, path.name)
            is_named = fnmatch.fnmatch(file.name, pattern.replace("#", "[0-9]*"))
            if is_named and not path.is_file() and folder.resolve() == file.parent:
                raise ExportError(
                    f"{file} would become one of the planes of {path}, an input of this pipeline; "
                    "export to another folder"
                )


def export_at(folder: Path, *, replaces_any_file: bool = False) -> dict[str, Any] | None:
    """Return the record of the export there, or None if the place is free. Refuse anything else."""
    if not os.path.lexists(folder):
        return None
    if names_tiff(folder.name):
        return _tiff_at(folder, replaces_any_file)
    if not folder.is_dir():
        raise ExportError(f"{folder} is a file, which an export never replaces")
    if all(re.fullmatch(LITTER, each.name) for each in folder.iterdir()):
        return None
    if (record := recorded.record_in(folder)) is None:
        raise ExportError(f"{folder} is not empty and is not an export, so it is never replaced")
    if record["version"] > recorded.VERSION:
        raise ExportError(f"{folder} was exported by a later release; upgrade to replace it")
    if (foreign := next(_foreign(folder, record), None)) is not None:
        raise ExportError(
            f"{folder} holds {foreign.relative_to(folder)}, which no export wrote, so it is "
            "never replaced; move that out first"
        )
    return record


def check_has_no_labels(folder: Path) -> None:
    """Refuse to replace an export that has gained labels, since they would go with it."""
    if os.path.lexists(folder / FOLDER):
        raise ExportError(
            f"{folder} holds labels, which were added later and would be lost, so it is never "
            f"replaced; move its folder {FOLDER} out first, or export under another name"
        )


def _tiff_at(file: Path, replaces_any_file: bool) -> dict[str, Any] | None:
    if not file.is_file():
        raise ExportError(f"{file} is not a file, so a TIFF never replaces it")
    record = recorded.record_in(file)
    if record is not None and record["version"] <= recorded.VERSION:
        return record
    if replaces_any_file:
        return None
    if record is not None:
        raise ExportError(f"{file} was exported by a later release; upgrade to replace it")
    raise ExportError(
        f"{file} is not an export, or has been changed since, so it is never replaced; delete it, "
        "or export under another name"
    )


def _foreign(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Yield the entries of an export's folder that no export wrote."""
    count = record.get("levels")
    levels = range(count if isinstance(count, int) else 0)
    for entry in folder.iterdir():
        if (
            re.fullmatch("0|[1-9][0-9]*", entry.name)
            and int(entry.name) in levels
            and entry.is_dir()
        ):
            yield from (each for each in entry.iterdir() if not _IN_ARRAY.fullmatch(each.name))
        elif not _IN_GROUP.fullmatch(entry.name) and entry.name != FOLDER:
            yield entry


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    # Some network drives give every file the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(path)


# Labels inside an image


def fit_to_image(pipeline: Pipeline, options: Options, path: Path) -> tuple[Pipeline, Options]:
    """Return the pipeline and options that make labels for the image that holds `path`, if any."""
    if path.name == FOLDER and _is_group(path.parent):
        raise ExportError(f"labels need a name, as in {path / 'nuclei'}")
    if (folder := _image_of(path)) is None:
        return pipeline, options
    if path.name.startswith((".", "__")) or path.name.endswith(".partial"):
        raise ExportError(f"labels cannot be called {path.name}")
    group = _image_at(folder)
    _names_in(group)
    levels = zarr.open_image(group).infos
    info = pipeline.info(options.level)
    if info.kind == "image":
        raise InputError(
            f"only labels or a mask can go into {path.parent}, and this result is an image of "
            f"{info.dtype}; end the pipeline with an op such as Threshold, or, if its values are "
            'IDs already, open them with kind="label"'
        )
    if options.levels not in (None, len(levels)):
        raise InputError(
            f"labels have as many levels as their image, and {folder.name} has "
            f"{count_text(len(levels), 'level')}, not {options.levels}"
        )
    box = as_box(options.box, info.shape)
    axes = info.axes
    wanted = _sides(levels[0])
    if set(axes) - {"c"} != set(wanted) and box.shape == tuple(wanted.values()):
        # An array's axes are only a guess, which its image knows better.
        axes = tuple(wanted)
    elif "c" in axes:
        pipeline, box = _without_channels(pipeline, box)
        info = pipeline.info(options.level)
        axes = info.axes
    _check_grid(replace(info, axes=axes), box, levels[0], folder.name)
    return pipeline, replace(
        options,
        box=box,
        version=_VERSIONS[group.version],
        levels=len(levels),
        calibration=Overrides(None if axes == info.axes else axes),
        image_levels=tuple(_along(axes, each) for each in levels),
    )


def register_labels(path: Path) -> None:
    """Add finished labels to their image's list, if they have an image and are not on it."""
    if (folder := _image_of(path)) is None:
        return
    with _registering, _locked(path.parent):
        image = _image_at(folder)
        names = _names_in(image)
        file = path.parent / ("zarr.json" if image.version == 3 else ".zattrs")
        content: Any = OnDisk(path.parent).json(file.name) or {}
        attributes = content
        if image.version == 3:
            content = {"zarr_format": 3, "node_type": "group"} | content
            attributes = content.setdefault("attributes", {}).setdefault("ome", {"version": "0.5"})
        if path.name not in attributes.get(FOLDER, ()):
            attributes[FOLDER] = list(dict.fromkeys([*names, path.name]))
            replace_file(file, json.dumps(content, indent=2).encode())
        if image.version == 2 and not (path.parent / ".zgroup").exists():
            replace_file(path.parent / ".zgroup", json.dumps({"zarr_format": 2}).encode())
    for group in filter(_is_group, path.parents):
        try:
            with _registering, _locked(group):
                _consolidate(group, path.parent, image.version)
        except (OSError, SourceError) as error:
            _log.warning(
                "the labels are written, but not in the consolidated metadata of %s, so readers "
                "that go by it will miss them: %s",
                group,
                error,
            )


def is_in_zarr(path: Path) -> bool:
    """Return whether a path's spelling alone says that it names labels of an image."""
    return path.parent.name == FOLDER and any(each.suffix == ".zarr" for each in path.parents)


def _image_of(path: Path) -> Path | None:
    """Return the zarr that `path` would be labels of. Elsewhere, "labels" is an ordinary folder."""
    image = path.parent.parent
    if path.parent.name != FOLDER or names_tiff(path.name):
        return None
    return image if _is_group(image) or is_in_zarr(path) else None


def _is_group(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("zarr.json", ".zgroup"))  # noqa: PTH113


def _image_at(folder: Path) -> Node:
    """Open a folder as an image that can take labels, or say why it cannot."""
    group = node_at(OnDisk(folder))
    if group is None or not zarr.is_image(group):
        advice = "export the image first"
        if group is not None and {"plate", "well", "bioformats2raw.layout"} & set(group.ome):
            member = "A/1/0" if "plate" in group.ome else "0"
            advice = f"name one of its images, as in {folder.name}/{member}/{FOLDER}/nuclei"
        raise ExportError(f"labels go into an OME-Zarr image, and {folder} is none; {advice}")
    usual = _VERSIONS[group.version]
    version = group.ome.get("version") or group.ome["multiscales"][0].get("version") or usual
    if version != usual:
        raise ExportError(
            f"labels can be added to OME-Zarr 0.4 and 0.5, and {folder} is {version} in zarr "
            f"v{group.version}; export them beside it, or export the image first"
        )
    return group


def _names_in(image: Node) -> list[str]:
    """Return the image's list of labels, or with no list the labels that are there."""
    place = image.place / FOLDER
    try:
        group = node_at(place, image.version)
    except SourceError as error:
        raise ExportError(f"cannot add to the image's labels: {error}") from error
    if group is None:
        return []
    names: Any = group.ome.get(FOLDER) or [n for n in place.folders() if node_at(place / n)]
    if group.array is not None or group.version != image.version or not isinstance(names, list):
        raise ExportError(f"{place} is not a group of labels, so none can be added to it")
    return names


def _without_channels(pipeline: Pipeline, box: Box) -> tuple[Pipeline, Box]:
    """Drop the channel axis, which napari would line up with the image's time axis."""
    at = pipeline.info().axes.index("c")
    if box.shape[at] > 1:
        raise InputError(
            f"labels have one channel, and this result has {box.shape[at]}; choose one with "
            "SelectChannel"
        )
    chosen = Pipeline(pipeline, [ops.SelectChannel(channel=box.start[at])], engine=pipeline.engine)
    return chosen.frozen(), Box(*(end[:at] + end[at + 1 :] for end in (box.start, box.stop)))


def _check_grid(info: ArrayInfo, box: Box, image: ArrayInfo, name: str) -> None:
    """Refuse labels that do not fill their image, since some readers ignore a translation."""
    own = dict(zip(info.axes, box.shape, strict=True))
    wanted = _sides(image)
    if list(wanted) != [letter for letter in "tzyx" if letter in wanted]:
        raise ExportError(f"the axes of {name} are not in OME-Zarr's order, t c z y x")
    # Leading axes may be left out: time, and any of length 1.
    kept = list(wanted)[-len(own) :]
    fits = own == {letter: wanted[letter] for letter in kept} and all(
        letter in own or letter == "t" or side == 1 for letter, side in wanted.items()
    )
    is_part = box != whole(info.shape)
    if fits and is_part:
        there = _along(info.axes, image)
        starts = zip(info.offset, box.start, info.voxel_size, there.offset, strict=True)
        fits = all(abs(at + first * size - goal) < size / 2 for at, first, size, goal in starts)
    if not fits:
        raise InputError(
            f"labels must cover their image voxel for voxel: {name} is "
            f"{shape_text(tuple(wanted.values()))} ({''.join(wanted)}), and this "
            f"{f'box, {box},' if is_part else 'result'} is {shape_text(box.shape)} "
            f"({''.join(own)}); export all of it on the image's grid, or to a folder of its own"
        )


def _sides(info: ArrayInfo) -> dict[str, int]:
    return {
        letter: side for letter, side in zip(info.axes, info.shape, strict=True) if letter != "c"
    }


def _along(axes: tuple[str, ...], info: ArrayInfo) -> ArrayInfo:
    picks = list(map(info.axes.index, axes))
    names = ("shape", "chunks", "axes", "voxel_size", "offset", "units")
    fields: dict[str, Any] = {name: [getattr(info, name)[i] for i in picks] for name in names}
    return replace(info, **fields)


def _consolidate(group: Path, labels: Path, version: int) -> None:
    """Bring a group's copy of the labels' metadata up to date. zarr-python reads nothing else."""
    file = group / ("zarr.json" if version == 3 else ".zmetadata")
    content = OnDisk(group).json(file.name) or {}
    holder = (content.get("consolidated_metadata") or {}) if version == 3 else content
    if not isinstance(earlier := holder.get("metadata"), dict):
        return

    def key_of(path: Path) -> str:
        return (path.parent if version == 3 else path).relative_to(group).as_posix()

    image = labels.parent
    if group not in (labels, image) and key_of(image / ".zgroup") not in earlier:
        return
    entries = {
        key: each for key, each in earlier.items() if not (group / key).is_relative_to(labels)
    }
    for each in _metadata_files(labels, version):
        entries[key_of(each)] = OnDisk(each.parent).json(each.name)
    entries.pop(".", None)
    if entries != earlier:
        # zarr-python needs the members of a group to be next to each other.
        keys = sorted(entries, key=lambda key: (key.count("/"), key.split("/")))
        holder["metadata"] = {key: entries[key] for key in keys}
        replace_file(file, json.dumps(content, indent=2).encode())


def _metadata_files(folder: Path, version: int) -> Iterator[Path]:
    if (node := node_at(OnDisk(folder), version)) is None:
        return
    names = FILES[:1] if version == 3 else FILES[1:]
    yield from filter(Path.is_file, map(folder.joinpath, names))
    for name in node.place.folders() if node.array is None else ():
        yield from _metadata_files(folder / name, version)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes that add labels. A lock file would be litter."""
    with ExitStack() as stack:
        # Windows and some network drives cannot lock a folder.
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
