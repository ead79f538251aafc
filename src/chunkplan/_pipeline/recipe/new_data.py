"""Run a recipe on other data, which takes the place of the file that its source is made from.

What the recipe does with that file stays: its choice of channel, its ops, and its further inputs
from the same file. What it says of that one sample goes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Generic, NamedTuple

from chunkplan._errors import InputError
from chunkplan._formats import place
from chunkplan._formats.overrides import Overrides, selected
from chunkplan._graph.op import Op
from chunkplan._graph.source import Selection, Source
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.binding import BasePipeline, Derived, P
from chunkplan._pipeline.catalogue import spelt
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.spec import SOURCE, Chain, Document, Image, Reference, Stored, walk
from chunkplan.ops import SelectChannel

_CONTAINER = re.compile(
    r".*\.(zarr|n5|h5|hdf5?|he5|ims|xml|tiff?|btf|lsm|nd2|czi|lif)", re.IGNORECASE
)


class NewData(Generic[P]):
    """Gives the images of a recipe that are from its old file, from other data.

    If the data `is_chosen`, as a layer is, it is used as it is unless its file is needed.
    `make` returns the pipeline of a source and some ops.
    """

    def __init__(
        self, document: Document, data: Source | P, make: Callable[..., P], *, is_chosen: bool
    ) -> None:
        assert document.chain.source is not None
        self._root, ops = _unwound(document.chain.source, document)
        self._data = data
        self._make = make
        self._first, self._data_ops = _first_source(data)
        self.is_whole_source = bool(ops) and ops == self._data_ops
        """Whether the data has been through the source's ops, which must not run twice."""
        self._file, self._channel = _file_of(self._first)
        self._is_chosen = is_chosen
        self._needs_channels = _needs_channels(document, self._root)

    def instead_of(self, image: Reference | Stored) -> Source | P | None:
        """Return what takes an image's place, or None if the image is not from the old file."""
        root = self._root
        if not (isinstance(image, Stored) and isinstance(root, Stored)):
            names = [each.name for each in (image, root) if isinstance(each, Reference)]
            return self._data if len(names) == 2 and names[0] == names[1] else None
        if _is_same_image(image, root):
            return self._part(image, is_source=_channel_in(image) == _channel_in(root))
        if not _is_same_file(image, root):
            return None
        target = self._file.origin and self._file.origin.target
        old = str(_target(root))
        other = _split(str(_target(image)))
        if not isinstance(target, str):
            name = "/".join(other.path[-2:])
            raise InputError(f"{name} is in the source's file, so give the new data as a file too")
        return _redescribed(image, open_source(_counterpart(_split(old), other, _split(target))))

    def _part(self, image: Stored, *, is_source: bool) -> Source | P:
        data = self._data
        channel = _channel_in(image)
        if self._data_ops and not self.is_whole_source:
            if channel is not None and "c" in data.info().axes:
                return self._make(data, [SelectChannel(channel=channel)])
            if is_source:
                return data
        if is_source and self._stands_for(image):
            return self._first if self.is_whole_source else data
        part = _redescribed(image, self._file)
        if self._first is not self._file and part.info().axes == self._first.info().axes:
            # A channel's layer may have been given another scale, which its fellows must share.
            return _said_of(self._first).over(part)
        return part

    def _stands_for(self, image: Stored) -> bool:
        """Whether the data is the very image that the source selects, rather than its file."""
        channel = _channel_in(image)
        if self._needs_channels:
            return channel is not None and channel == self._channel
        if channel is None or self._channel is not None:
            return self._is_chosen or self._channel is not None
        axes = _innermost(image).axes
        if "c" in _carried(Overrides(axes), self._file, self._file).over(self._file).info().axes:
            return False
        # A file that lacks the channel is more likely the wrong file than the channel alone.
        origin = self._file.origin
        return self._is_chosen or not channel or origin is None or origin.target is None


def reads_file_of(document: Document, whole: Document) -> bool:
    """Whether a recipe reads any image in the file that a whole one's source is made from."""
    root, _ = _unwound(Reference(name=SOURCE), whole)
    images = walk(document.chain, *document.inputs.values())
    return isinstance(root, Stored) and any(
        isinstance(each, Stored) and _is_same_file(each, root) for each in images
    )


def _is_same_file(one: Stored, other: Stored) -> bool:
    """Whether two images are in one file. It goes by names, since the file may have gone."""
    targets = [each for each in map(_target, (one, other)) if isinstance(each, str)]
    if _is_same_image(one, other) or len(targets) < 2:
        return _is_same_image(one, other)
    first, second = map(_split, targets)
    return first.query == second.query and first.path[: len(second.file)] == second.file


def _unwound(image: Image, document: Document) -> tuple[Reference | Stored, list[type[Op]]]:
    """Return the image that another is made from, and the ops in between."""
    images = document.images
    ops: list[type[Op]] = []
    while True:
        if isinstance(image, Chain):
            assert image.source is not None
            ops[:0] = [entry.op_class for entry in image.entries if entry.is_enabled]
            image = image.source
        elif isinstance(image, Reference) and (name := spelt(image.name, images)) is not None:
            image = images[name]
        else:
            assert isinstance(image, Reference | Stored)
            return image, ops


def _first_source(data: Source | BasePipeline) -> tuple[Source, list[type[Op]]]:
    """Return the source that open data is made from, and the ops in between."""
    ops: list[type[Op]] = []
    while isinstance(data, BasePipeline | Derived):
        if isinstance(data, Derived):
            data = data.reader
        ops[:0] = map(type, data.ops)
        data = data.source
    return data, ops


def _file_of(source: Source) -> tuple[Source, int | None]:
    """Return the whole that a source is a selection from, and which channel of that it is."""
    channel = None
    while source.origin is not None and isinstance(source.origin.target, Selection):
        source, _, picked = source.origin.target
        channel = channel if picked is None else picked
    return source, channel


def _needs_channels(document: Document, root: Reference | Stored) -> bool:
    """Whether a recipe reads other channels of the file than its source is."""
    if not isinstance(root, Stored):
        return False
    for image in walk(document.chain, *document.inputs.values()):
        start, ops = _unwound(image, document)
        if isinstance(start, Stored) and _is_same_image(start, root):
            channel = _channel_in(start)
            if channel != _channel_in(root) or (channel is None and ops[:1] == [SelectChannel]):
                return True
    return False


def _innermost(image: Stored) -> Stored:
    return _innermost(image.target) if isinstance(image.target, Stored) else image


def _target(image: Stored) -> object:
    return _innermost(image).target


def _channel_in(image: Stored) -> int | None:
    if image.channel is None and isinstance(image.target, Stored):
        return _channel_in(image.target)
    return image.channel


def _is_same_image(one: Stored, other: Stored) -> bool:
    first, second = (
        os.path.realpath(target) if isinstance(target, str) and os.path.isabs(target) else target  # noqa: PTH117
        for target in map(_target, (one, other))
    )
    return first == second


class _Address(NamedTuple):
    """A path or a URL, split into the container, the image inside it and the query."""

    file: tuple[str, ...]
    inner: tuple[str, ...]
    query: str

    @property
    def path(self) -> tuple[str, ...]:
        return self.file + self.inner


def _split(target: str) -> _Address:
    if (path := place.local_path(target)) is not None:
        text = path.as_posix()
        query = ""
    else:
        text, _, query = target.partition("?")
    parts = tuple(text.rstrip("/").split("/"))
    end = next((n for n, part in enumerate(parts, 1) if _CONTAINER.fullmatch(part)), len(parts))
    return _Address(parts[:end], parts[end:], query)


def _counterpart(old: _Address, other: _Address, new: _Address) -> str:
    """Return what is to `new` as `other` is to `old`, such as the labels of another well."""
    inner = other.path[len(old.file) :]
    shared = len(os.path.commonprefix([old.inner, inner]))  # noqa: RUF071
    if len(new.inner) == len(old.inner) or shared == len(old.inner):
        inner = new.inner[: len(new.inner) - len(old.inner) + shared] + inner[shared:]
    return "/".join(new.file + inner) + f"?{new.query}" * bool(new.query)


def _said_of(source: Source) -> Overrides:
    """Return what the user has said of a source, over what its target says."""
    origin = source.origin
    return Overrides() if origin is None else Overrides.between(origin.infos, source.infos)


def _redescribed(image: Stored, file: Source) -> Source:
    """Apply an image's options to another file, as far as they hold for that."""
    source = _redescribed(image.target, file) if isinstance(image.target, Stored) else file
    source = _carried(image.overrides, file, source).over(source)
    axes = "".join(source.info().axes)
    repeat: dict[str, int] = {
        letter: length for letter, length in (image.repeat or {}).items() if letter not in axes
    }
    kept = "".join(repeat) + (axes if image.channel is None else axes.replace("c", ""))
    order = image.order if sorted(image.order or "") == sorted(kept) else None
    return selected(source, image.channel, order, repeat)


def _carried(overrides: Overrides, file: Source, source: Source) -> Overrides:
    """Return the overrides that hold for `source`, which is `file` or a part of it.

    The file's own calibration comes first, and so does whatever the user has said of it.
    """
    info = file.info()
    said = _said_of(file)
    has_units = any(info.units[axis] not in (None, "pixel") for axis in spatial_axes(info.axes))
    fits = len(overrides.axes or "") == len(source.info().axes)
    return Overrides(
        axes=overrides.axes if fits and said.axes is None else None,
        voxel_size=None if has_units or said.voxel_size is not None else overrides.voxel_size,
        units=None if has_units else overrides.units,
        kind=overrides.kind if said.kind is None else None,
    )
