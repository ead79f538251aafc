"""Setups and time points as one image."""

from __future__ import annotations

from collections.abc import Sequence

from chunkplan._errors import SourceError
from chunkplan._formats import limits
from chunkplan._formats.assembled import Picked, Stack, checked_like
from chunkplan._formats.bdv import xml
from chunkplan._formats.bdv.containers import Container, InHdf5, InImaris, InN5, InZarr
from chunkplan._formats.bdv.xml import Description, Setup
from chunkplan._formats.members import only
from chunkplan._formats.metadata import channel, described, downsampled
from chunkplan._formats.place import OnServer, Place, on_disk, paths_of
from chunkplan._formats.stored import Level, StoredSource
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Member
from chunkplan._grid import Index


def is_inner(inner: str) -> bool:
    """Whether a path inside a file picks a setup, a time point or a level."""
    return not inner or any(each.INNER.fullmatch(inner) for each in (InHdf5, InN5))


def open_xml(place: Place, inner: str) -> StoredSource:
    description = xml.read(place)
    source = _opened(place, description, _container(description), inner)
    if isinstance(description.container, OnServer):
        source._server = description.container.server
    return source


def _container(description: Description) -> Container:
    if description.kind == "n5":
        return InN5(description.container)
    if description.kind == "zarr":
        return InZarr(description)
    path = on_disk(description.container, "HDF5")
    if description.loader == "bdv.imaris":
        return InImaris(path)
    return InHdf5(path, "uint64" if description.loader == "bdv.hdf5.ulong" else "uint16")


def open_container(place: Place, container: InHdf5 | InN5, inner: str) -> StoredSource:
    description = xml.describing(place) or container.description()
    return _opened(place, description, _container(description), inner)


def _opened(
    place: Place, description: Description, container: Container, inner: str
) -> StoredSource:
    setups, times, first_level = description.setups, description.times, 0
    if inner:
        match = InN5.INNER.fullmatch(inner) or InHdf5.INNER.fullmatch(inner)
        if match is None:
            raise SourceError(
                f"{inner} is not like setup0, setup0/timepoint0 or setup0/timepoint0/s1"
            )
        times = [t for t in times if match["time"] is None or t == int(match["time"])]
        setups = [s for s in setups if match["setup"] is None or s.number == int(match["setup"])]
        first_level = int(match["level"] or 0)
    acquired = [s for s in setups if any((s.number, t) not in description.missing for t in times)]
    if not acquired:
        raise SourceError(f"there is no {inner or 'image'} in {place.name}")
    views = _Views(container, description, times)
    if len(acquired) > 1 and not views.are_channels(acquired):
        names = [f"setup{each.number}" for each in acquired]
        only(
            [Member(n, str(place / n), each.name) for n, each in zip(names, acquired, strict=True)],
            place,
        )
    if not (levels := views.levels(acquired)[first_level:]):
        raise SourceError(f"there is no {inner} in {place.name}")
    notes = ["Its registration turns or stretches it, or changes with time; that is left out."]
    numbers = [each.number for each in acquired]
    files = container.files(numbers)
    files = files._replace(
        paths=files.paths + paths_of(filter(None, [description.file])),
        part=f"setups {numbers} times {list(times)} level {first_level}",
    )
    return StoredSource(
        f"{place.name}/{inner}".rstrip("/"),
        f"BigDataViewer {container.format_name}",
        levels,
        [channel(each.channel) for each in acquired],
        notes * (not all(each.placed(times)[1] for each in acquired)),
        files=files,
    )


class _Views:
    def __init__(
        self, container: Container, description: Description, times: Sequence[int]
    ) -> None:
        self._container, self._missing, self._times = container, description.missing, times

    def are_channels(self, setups: Sequence[Setup]) -> bool:
        """Whether they differ in nothing else, and so lie on one grid."""
        places = {
            (each.others, each.sizes, each.unit, each.affine(self._times).tobytes())
            for each in setups
        }
        if len(places) > 1 or len({each.channel for each in setups}) < len(setups):
            return False
        factors = [self._container.factors(each.number) for each in setups]
        arrays = {(view.shape, view.dtype) for view in (self._first(each, 0) for each in setups)}
        return len(arrays) == 1 and factors.count(factors[0]) == len(factors)

    def levels(self, setups: Sequence[Setup]) -> list[Level]:
        factors = self._container.factors(setups[0].number)
        limits.check_levels(len(factors))
        axes = "t" * (len(self._times) > 1) + "c" * (len(setups) > 1) + "zyx"
        arrays = [self._stack(setups, level, axes) for level in range(len(factors))]
        full = described(arrays[0], axes, setups[0].placed(self._times)[0])
        return [
            Level(voxels, downsampled(full, voxels, own[::-1]))
            for voxels, own in zip(arrays, factors, strict=True)
        ]

    def _first(self, setup: Setup, level: int) -> Voxels:
        time = next(t for t in self._times if (setup.number, t) not in self._missing)
        return self._container.voxels(setup.number, time, level)

    def _stack(self, setups: Sequence[Setup], level: int, axes: str) -> Voxels:
        first = self._first(setups[0], level)
        if axes == "zyx":
            return first

        def view_at(index: Index) -> Voxels | None:
            setup, time = setups[index[1]].number, self._times[index[0]]
            if (setup, time) in self._missing:
                return None
            view = self._container.voxels(setup, time, level)
            return checked_like(view, first, f"time point {time} of setup {setup}")

        stack = Stack((len(self._times), len(setups)), first, view_at)
        return Picked(stack, list(map("tczyx".index, axes)))
