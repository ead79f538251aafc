"""The contract that every source follows."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError
from chunkplan._graph.versions import Version
from chunkplan._grid import ArrayInfo, Shape


class Channel(NamedTuple):
    """What a file says of one channel.

    Attributes
    ----------
    name : str or None
    color : str or None
        As ``"#rrggbb"``.
    """

    name: str | None = None
    color: str | None = None


class StyledChannel(Channel):
    """A channel, with how its file says to show it. As a tuple it is still a name and a colour."""

    window: tuple[float, float] | None
    """The values that are black and full colour."""
    is_active: bool

    def __new__(
        cls,
        name: str | None = None,
        color: str | None = None,
        window: tuple[float, float] | None = None,
        is_active: bool = True,
    ) -> StyledChannel:
        channel = super().__new__(cls, name, color)
        channel.window = window
        channel.is_active = is_active
        return channel


class Member(NamedTuple):
    """An image inside a container, or beside another."""

    name: str
    target: str
    """What `open` takes for it."""
    detail: str = ""


class Selection(NamedTuple):
    """Part of a source, with its axes in another order."""

    source: Source
    axes: tuple[str, ...]
    channel: int | None


class Origin(NamedTuple):
    """How a source can be made again."""

    target: str | tuple[str, ...] | Selection | None
    """Paths are absolute. None for voxels that only this process has."""
    infos: tuple[ArrayInfo, ...]
    """What the target alone gives. Wherever the source differs, the user has said so."""


class Files(NamedTuple):
    """Where on disk some voxels are."""

    paths: tuple[Path, ...] = ()
    """Files, and folders that count with all that is in them. Their order matters."""
    part: str = ""
    """Which of the images in them. Unfinished exports keep it, so its spelling must stay."""
    around: tuple[Path, ...] = ()
    """The store that holds them. It must not be written over, but may gain other things."""
    linked: Callable[[], Iterable[Path]] | None = None
    """Finds further files that these refer to, which takes opening them."""


class Pace(NamedTuple):
    """How a source is best read."""

    batch: int = 1
    """The most separate chunks in one read."""
    call_bytes: int = 4 * 2**20
    """The most bytes in such a read, and in a view's region, unless one chunk is larger."""
    slots: int | None = 4
    """The most reads at once; None for a source that computes and so needs a core."""
    region_bytes: int = 0
    """The most bytes in any region. With none, each chunk is asked for on its own."""


Allocator: TypeAlias = Callable[[Shape, np.dtype[Any]], NDArray[Any]]
"""Like `numpy.empty`."""


class Source(ABC):
    """A stored volume and its pyramid, as `open` returns it. It is not for subclassing."""

    _name: str
    _token: str
    """Equal only for sources with equal voxels."""
    _infos: tuple[ArrayInfo, ...]
    _pace = Pace()
    _storage: tuple[Shape | None, ...]
    """Per level, what is decoded whole to touch one voxel of it; None where nothing is."""
    _format: str
    _channels: tuple[Channel, ...] = ()
    _labels: tuple[Member, ...] = ()
    _notes: tuple[str, ...] = ()
    """What the file says that was left out, or that the user should know."""
    _guess = ""
    """The note, if any, which says that its files may as well be separate samples."""
    _is_remote = False
    _server: Any = None
    """The `Server` that its chunks are fetched from, if any."""
    _forbidden_is_empty = False
    _origin: Origin | None = None
    _files = Files()
    _opened_ns = 0
    """By the wall clock. Files that changed later may differ from what is held of them."""
    _version: Version | None = None
    """None if its voxels cannot change."""
    _is_in_memory = False
    """Then nothing but its voxels shows a change."""

    @property
    def num_levels(self) -> int:
        """The number of stored levels."""
        return len(self._infos)

    @property
    def channels(self) -> tuple[Channel, ...]:
        """The `name` and `color` of each channel; empty if the file gives neither."""
        return self._channels

    def info(self, level: int = 0) -> ArrayInfo:
        """Describe a stored level; 0 is full resolution."""
        return self._infos[checked_level(level, self.num_levels)]

    @abstractmethod
    def _read(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        """Read each region, which may be strided, into an array that shares no memory.

        It takes that from `empty`, unless that would cost a copy.
        """

    def __repr__(self) -> str:
        info = self.info()
        return f"<Source {self._name}: {info.shape} {info.dtype}, {self.num_levels} level(s)>"


def checked_level(level: int, count: int) -> int:
    try:
        number = operator.index(level)
    except TypeError:
        raise InputError(f"a level is a whole number, not {level!r}") from None
    if not 0 <= number < count:
        levels = "the only level is 0" if count == 1 else f"the levels are 0 to {count - 1}"
        raise InputError(f"there is no level {number}; {levels}")
    return number
