"""The passes that list a volume's objects: by their IDs, or by joining pieces across tiles.

A *piece* is the connected part of an object in one tile. To join pieces, a tile is labelled again
with the plane before it on each axis. Two neighbours then both see the plane between them, and both
report the key of the first voxel of each patch in it, with the piece that it belongs to. So no
plane is kept, and tiles may come in any order and from any process.
"""

from __future__ import annotations

import enum
import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import digest
from chunkplan._errors import ChunkError
from chunkplan._graph.geometry import BoxMapping, Regrid
from chunkplan._graph.objects.holes import hole_owners
from chunkplan._graph.objects.runs import (
    RUNS,
    Integers,
    Pieces,
    Runs,
    all_bits,
    any_of,
    greatest,
    least,
    totals,
)
from chunkplan._graph.objects.tiling import Tiling
from chunkplan._graph.summary import Survey
from chunkplan._grid import Box, Index
from chunkplan._grid.box import intersect, slices_within, whole
from chunkplan._kernels.runs import BACKGROUND, EVERYTHING, FOREGROUND, LABELS

_P = TypeVar("_P")

FIRST_ID = 1
STRONG = 2
"""The value of the voxels that `Finds.STRONG` looks for. The others of its objects are 1."""
_NONE = np.empty(0, np.int64)


class Census(NamedTuple):
    """A volume's objects, a row each, group by group. Fields that were not asked for are empty."""

    group: Integers
    size: Integers
    """The number of voxels."""
    faces: NDArray[np.uint8]
    """The volume's faces that it touches, as `Tiling.faces` gives them."""
    value: NDArray[Any]
    """Its ID, whether it has a strong voxel, or the label whose hole it is."""
    checksums: Integers
    """Of each tile's runs, in C order."""
    rows_of_pieces: Integers = _NONE
    first_pieces: Integers = _NONE
    """Where each tile's pieces start in `rows_of_pieces`, and where the last one's end."""
    bounds: Integers = _NONE
    """Six rows: where it starts and where it stops, on the axes of a 3D block."""

    def rows_in(self, group: int) -> range:
        return range(*np.searchsorted(self.group, [group, group + 1]).tolist())


class CensusSurvey(Survey[_P, Census]):
    """A survey that lists objects, and can then tell which of them each run of a tile is in."""

    routines = (RUNS,)
    mapping: BoxMapping
    """What the pass reads for a tile."""

    def __init__(self, lineage: str, tiling: Tiling, *variant: object) -> None:
        self.tiling = tiling
        self.grid = tiling.grid
        self.chunks = tiling.tiles
        self.key = digest(type(self).__name__, lineage, tiling.key, variant)

    @abstractmethod
    def runs(self, block: NDArray[Any]) -> Runs:
        """Return the runs of the objects in a 3D block."""

    def look_up(self, census: Census, tile: Index, block: NDArray[Any]) -> tuple[Runs, Integers]:
        """Return the runs of a tile's 3D block, and the row of each run's object."""
        runs = self.runs(block)
        if runs.checksum != census.checksums[self.number_of(tile)]:
            raise ChunkError(
                "its input gave other voxels now than in the pass over the volume, as a network's "
                "rounding or a random op may; export that input, and find the objects in the export"
            )
        return runs, self._rows(census, tile, runs)

    def number_of(self, tile: Index) -> int:
        return int(np.ravel_multi_index(tile, self.tiling.span.shape))

    @abstractmethod
    def _rows(self, census: Census, tile: Index, runs: Runs) -> Integers: ...


class _Labels(NamedTuple):
    """The IDs in one tile."""

    value: NDArray[Any]
    size: Integers
    faces: NDArray[np.uint8]
    checksum: int


class LabelSurvey(CensusSurvey[_Labels]):
    """Lists labels by ID. All voxels with one ID are one object, whether or not they touch."""

    def __init__(self, lineage: str, tiling: Tiling) -> None:
        super().__init__(lineage, tiling)
        self.mapping = Regrid((1,) * len(tiling.grid.shape))

    def runs(self, block: NDArray[Any]) -> Runs:
        return Runs.of(block)

    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> _Labels:
        runs = self.runs(self.tiling.as_3d(blocks[0]))
        ids, rows = np.unique(runs.values, return_inverse=True)
        faces = self.tiling.faces(self.grid.box(chunk), runs, rows, len(ids))
        return _Labels(ids, totals(runs.lengths, rows, len(ids)), faces, runs.checksum)

    def merge(self, parts: Mapping[Index, _Labels]) -> Census:
        ids, sizes, faces = joined_fields(parts.values(), 3)
        groups = groups_of(self.tiling, {tile: len(each.value) for tile, each in parts.items()})
        rows, count = rows_by_id(groups, ids)
        return Census(
            any_of(groups, rows, count),
            totals(sizes, rows, count),
            all_bits(faces, rows, count),
            any_of(ids, rows, count),
            np.array([each.checksum for each in parts.values()]),
        )

    def _rows(self, census: Census, tile: Index, runs: Runs) -> Integers:
        own = census.rows_in(self.tiling.group_of(self.grid.box(tile)))
        return own.start + np.searchsorted(census.value[own.start : own.stop], runs.values)


def joined(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(list(arrays), axis=-1)


def joined_fields(parts: Collection[Any], count: int) -> list[NDArray[Any]]:
    """Join each of the first `count` fields of some tuples."""
    return [joined(part[field] for part in parts) for field in range(count)]


def groups_of(tiling: Tiling, counts: Mapping[Index, int]) -> Integers:
    """Repeat the group of each tile as often as it has entries."""
    groups = [tiling.group_of(tiling.grid.box(tile)) for tile in counts]
    return np.repeat(np.array(groups, np.int64), list(counts.values()))


def rows_by_id(groups: Integers, ids: NDArray[Any]) -> tuple[Integers, int]:
    """Return the row of each entry in a table that is sorted by group and ID, and its length."""
    order = np.lexsort((ids, groups))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(groups[order]) != 0) | (ids[order[1:]] != ids[order[:-1]])
    rows = np.empty(len(order), np.int64)
    rows[order] = np.cumsum(is_new) - 1
    return rows, int(is_new.sum())


class Finds(enum.Enum):
    """Which voxels a `PieceSurvey` joins, and what else it notes of the objects."""

    FOREGROUND = enum.auto()
    BACKGROUND = enum.auto()
    STRONG = enum.auto()
    """The foreground. An object's value is whether it has a voxel that is `STRONG`."""
    CLUMPS = enum.auto()
    """The foreground, with bounds."""
    LABEL_CLUMPS = enum.auto()
    """Equal labels, with bounds."""
    LABEL_HOLES = enum.auto()
    """Equal labels, and background. An object's value is its label, or that which encloses it."""


_WANTED = {Finds.BACKGROUND: BACKGROUND, Finds.LABEL_CLUMPS: LABELS, Finds.LABEL_HOLES: EVERYTHING}


class _Pieces(NamedTuple):
    """The pieces of one tile."""

    key: Integers
    size: Integers
    faces: NDArray[np.uint8]
    value: NDArray[Any]
    bounds: Integers
    links: Integers
    """Two rows of keys. Each pair lies in one object."""
    contacts: Integers
    """Two rows of keys. Each pair lies in objects that touch."""
    checksum: int


class PieceSurvey(CensusSurvey[_Pieces]):
    """Lists connected objects, in the order of their first voxels."""

    def __init__(self, lineage: str, tiling: Tiling, finds: Finds, connectivity: int = 1) -> None:
        self.connectivity = min(connectivity, max(len(tiling.axes), 1))
        super().__init__(lineage, tiling, finds, self.connectivity)
        self.finds = finds
        ndim = len(tiling.grid.shape)
        before = tuple(int(axis in tiling.axes) for axis in range(ndim))
        self.mapping = Regrid((1,) * ndim, margins=(before, (0,) * ndim))

    def runs(self, block: NDArray[Any]) -> Runs:
        return Runs.of(block, _WANTED.get(self.finds, FOREGROUND))

    def part(self, chunk: Index, blocks: Sequence[NDArray[Any]]) -> _Pieces:
        tiling = self.tiling
        box = self.grid.box(chunk)
        wide_box = intersect(self.mapping.input_box(box), whole(self.grid.shape))
        block = tiling.as_3d(blocks[0][slices_within(box, wide_box)])
        runs = self.runs(block)
        pieces = runs.pieces(self.connectivity)
        count = len(pieces.first_runs)
        keys = self._first_keys(box, runs, pieces)

        value: NDArray[Any] = _NONE
        bounds = np.empty((6, 0), np.int64)
        if self.finds is Finds.STRONG:
            value = np.zeros(count, bool)
            value[pieces.of_runs[runs.at(Runs.of(block == STRONG).starts)]] = True
        elif self.finds is Finds.LABEL_HOLES:
            value = runs.values[pieces.first_runs]
        elif self.finds in (Finds.CLUMPS, Finds.LABEL_CLUMPS):
            corner = np.array(tiling.in_3d(box.start, 0))[:, None]
            bounds = np.concatenate([each + corner for each in runs.bounds(pieces.of_runs, count)])

        wide = runs if wide_box == box else self.runs(tiling.as_3d(blocks[0]))
        wide_pieces = pieces if wide_box == box else wide.pieces(self.connectivity)
        wide_keys = self._first_keys(wide_box, wide, wide_pieces)
        own = np.concatenate([self._patch_keys(box, wide_box, blocks[0]), keys])
        firsts = wide_keys[wide_pieces.of_runs[wide.at(tiling.places(wide_box, own))]]
        is_link = firsts != own
        contacts = np.empty((2, 0), np.int64)
        if self.finds is Finds.LABEL_HOLES:
            contacts = wide_keys[_contacts(wide, wide_pieces)]
        return _Pieces(
            keys,
            totals(runs.lengths, pieces.of_runs, count),
            tiling.faces(box, runs, pieces.of_runs, count),
            value,
            bounds,
            np.array([firsts[is_link], own[is_link]]),
            contacts,
            runs.checksum,
        )

    def _first_keys(self, box: Box, runs: Runs, pieces: Pieces) -> Integers:
        corners = np.unravel_index(runs.starts[pieces.first_runs], runs.shape)
        return self.tiling.keys(box, np.array(corners))

    def _patch_keys(self, box: Box, wide_box: Box, block: NDArray[Any]) -> Integers:
        """Return the first voxel of each patch, in each plane that a neighbour sees too."""
        keys = [_NONE]
        for axis in self.tiling.axes:
            shared = [box.start[axis] - 1] * (box.start[axis] > 0)
            shared += [box.stop[axis] - 1] * (box.stop[axis] < self.grid.shape[axis])
            for at in shared:
                ends = zip(wide_box.start, wide_box.stop, strict=True)
                sides = ((at, at + 1) if i == axis else end for i, end in enumerate(ends))
                plane = Box(*zip(*sides, strict=True))
                voxels = self.tiling.as_3d(block[slices_within(plane, wide_box)])
                # Flattened, its voxels keep their order, and its rows are long.
                runs = self.runs(voxels.reshape(sorted(voxels.shape, key=lambda n: n > 1)))
                firsts = runs.starts[runs.pieces(self.connectivity).first_runs]
                keys.append(
                    self.tiling.keys(plane, np.array(np.unravel_index(firsts, voxels.shape)))
                )
        return joined(keys)

    def merge(self, parts: Mapping[Index, _Pieces]) -> Census:
        keys, sizes, faces, values, bounds, links, contacts = joined_fields(parts.values(), 7)
        linked, firsts = _first_linked(links)

        def first_keys(keys: Integers) -> Integers:
            place = np.searchsorted(linked, keys)
            return np.where(linked[place] == keys, firsts[place], keys)

        objects, rows = np.unique(first_keys(keys), return_inverse=True)
        count = len(objects)
        faces = all_bits(faces, rows, count)
        if self.finds is Finds.STRONG:
            values = all_bits(values, rows, count)
        elif self.finds is Finds.LABEL_HOLES:
            pairs = np.searchsorted(objects, first_keys(contacts))
            is_outer = faces & self.tiling.face_bits != 0
            values = hole_owners(any_of(values, rows, count), is_outer, pairs)
        elif self.finds in (Finds.CLUMPS, Finds.LABEL_CLUMPS):
            ends = least(bounds[:3], rows, count), greatest(bounds[3:], rows, count)
            bounds = np.concatenate(ends)
        return Census(
            objects // self.tiling.group_voxels,
            totals(sizes, rows, count),
            faces,
            values,
            np.array([each.checksum for each in parts.values()]),
            rows,
            np.cumsum([0, *(len(each.key) for each in parts.values())]),
            bounds,
        )

    def rows_in_tile(self, census: Census, tile: Index) -> Integers:
        """Return the row of the object of each of a tile's pieces."""
        number = self.number_of(tile)
        return census.rows_of_pieces[census.first_pieces[number] : census.first_pieces[number + 1]]

    def _rows(self, census: Census, tile: Index, runs: Runs) -> Integers:
        return self.rows_in_tile(census, tile)[runs.pieces(self.connectivity).of_runs]


def _first_linked(links: Integers) -> tuple[Integers, Integers]:
    """Return the linked keys in order, and the least key that each is linked to.

    They end in one more that is above all, so that a search always finds an entry.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    keys, places = np.unique(np.append(links, np.iinfo(np.int64).max), return_inverse=True)
    pairs = places[:-1].reshape(2, -1)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(keys),) * 2)
    count, objects = connected_components(graph, directed=False)
    return keys, least(keys, objects, count)[objects]


def _contacts(runs: Runs, pieces: Pieces) -> Integers:
    """Return the pairs of pieces that share a face, as two rows. The runs must cover the block."""
    count = len(pieces.first_runs)
    pairs = []
    # Of two runs that lie side by side, one starts beside the other.
    for axis, along in enumerate(runs.corners()):
        stride = math.prod(runs.shape[axis + 1 :])
        for step in (-1, 1):
            has_one = (along + step >= 0) & (along + step < runs.shape[axis])
            own = pieces.of_runs[has_one]
            other = pieces.of_runs[runs.at(runs.starts[has_one] + step * stride)]
            pairs.append((np.minimum(own, other) * count + np.maximum(own, other))[own != other])
    return np.array(np.divmod(np.unique(joined(pairs)), count))
