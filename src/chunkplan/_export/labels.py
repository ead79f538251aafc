"""Labels that go inside an OME-Zarr image, as ``image.ome.zarr/labels/NAME``."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from chunkplan import ops
from chunkplan._errors import ExportError, InputError, SourceError
from chunkplan._export.values import Options
from chunkplan._files import names_tiff, replace_file
from chunkplan._formats.overrides import Overrides
from chunkplan._formats.place import OnDisk
from chunkplan._formats.zarr import ome
from chunkplan._formats.zarr.node import FILES, Node, node_at
from chunkplan._grid import ArrayInfo, Box, as_box
from chunkplan._grid.box import whole
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import count_text, shape_text

FOLDER = "labels"
_VERSIONS = {2: "0.4", 3: "0.5"}
_log = logging.getLogger("chunkplan")
_registering = threading.Lock()


def image_of(path: Path) -> Path | None:
    """The zarr that `path` would be labels of. Outside one, "labels" is a folder like any other."""
    image = path.parent.parent
    if path.parent.name != FOLDER or names_tiff(path.name):
        return None
    return image if is_group(image) or is_in_zarr(path) else None


def is_in_zarr(path: Path) -> bool:
    """Whether its spelling alone says that it names labels of an image."""
    return path.parent.name == FOLDER and any(each.suffix == ".zarr" for each in path.parents)


def is_group(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("zarr.json", ".zgroup"))  # noqa: PTH113


def fitted(pipeline: Pipeline, options: Options, path: Path) -> tuple[Pipeline, Options]:
    """What makes labels for the image that holds `path`. If none does, it is what was given."""
    if path.name == FOLDER and is_group(path.parent):
        raise ExportError(f"labels need a name, as in {path / 'nuclei'}")
    if (folder := image_of(path)) is None:
        return pipeline, options
    if path.name.startswith((".", "__")) or path.name.endswith(".partial"):
        raise ExportError(f"labels cannot be called {path.name}")
    group = _image_at(folder)
    _names_in(group)
    levels = ome.open_image(group)._infos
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


def register(path: Path) -> None:
    """Add finished labels to their image's list, if they have an image and are not on it."""
    if (folder := image_of(path)) is None:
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
    for group in filter(is_group, path.parents):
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


def _image_at(folder: Path) -> Node:
    group = node_at(OnDisk(folder))
    if group is None or not ome.is_image(group):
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
    """With no list, the labels that are there."""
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


def _sides(info: ArrayInfo) -> dict[str, int]:
    return {
        letter: side for letter, side in zip(info.axes, info.shape, strict=True) if letter != "c"
    }


def _without_channels(pipeline: Pipeline, box: Box) -> tuple[Pipeline, Box]:
    """napari lines layers up by their last axes, and would take a channel axis for time."""
    at = pipeline.info().axes.index("c")
    if box.shape[at] > 1:
        raise InputError(
            f"labels have one channel, and this result has {box.shape[at]}; choose one with "
            "SelectChannel"
        )
    chosen = Pipeline(pipeline, [ops.SelectChannel(channel=box.start[at])], engine=pipeline.engine)
    return chosen._frozen(), Box(*(end[:at] + end[at + 1 :] for end in (box.start, box.stop)))


def _check_grid(info: ArrayInfo, box: Box, image: ArrayInfo, name: str) -> None:
    """Some readers ignore a translation, and would misplace labels that do not fill the image."""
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


def _along(axes: tuple[str, ...], info: ArrayInfo) -> ArrayInfo:
    picks = list(map(info.axes.index, axes))
    names = ("shape", "chunks", "axes", "voxel_size", "offset", "units")
    fields: dict[str, Any] = {name: [getattr(info, name)[i] for i in picks] for name in names}
    return replace(info, **fields)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against other processes that add labels. A lock file would be litter in the image."""
    with ExitStack() as stack:
        # Windows and some network drives cannot lock a folder.
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
