"""The objects of one block of a volume, as far as that block can tell.

An object that reaches a face of the block inside the volume is *cut*: there may be more of it. One
is *doubtful* if even what the block has of it may turn out otherwise, because an op before had to
leave it open. Neither is dropped, or filled, on a guess.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.objects.census import STRONG, Census, Finds, PieceSurvey
from chunkplan._graph.objects.node import FilterNode, SurveyedNode
from chunkplan._graph.objects.runs import Integers, Runs, all_bits, totals
from chunkplan._graph.objects.splitting import Splitter, WatershedNode
from chunkplan._graph.objects.tiling import Tiling, object_axes
from chunkplan._grid import ArrayInfo, Box
from chunkplan._grid.box import grow, intersect, slices_within, whole
from chunkplan._grid.info import unchecked_replace
from chunkplan._kernels.runs import BACKGROUND, FOREGROUND, LABELS

ID_BITS = 30
MAX_SPLIT_VOXELS = 2**22
"""In a larger block, clumps that are cut are split only near the tile."""
_NEAR_VOXELS = 16
# It is far from a power of two, so that the strides of usual shapes do not repeat an ID nearby.
_ID_MODULUS = 1_000_000_007
# Where a packed object has each fact, above its ID.
_DOUBTFUL_BIT = 30
_CUT_BIT = 31
_FACES_SHIFT = 32
_SIZE_SHIFT = 40
_MAX_PACKED_SIZE = 2**23 - 1
_CUT_FACE = 128
"""Among the bits of the volume's faces, this one stands for the block's inner faces."""
_NONE = np.empty(0, np.int64)


class Objects(NamedTuple):
    """What is known of some objects, in a row each."""

    ids: Integers
    size: Integers
    faces: NDArray[np.uint8]
    is_cut: NDArray[np.bool_]
    is_doubtful: NDArray[np.bool_]

    def packed(self) -> Integers:
        """Return one number for each object, which is not 0."""
        is_cut = self.is_cut | (self.size > _MAX_PACKED_SIZE)
        packed: Integers = (
            self.ids
            | self.is_doubtful.astype(np.int64) << _DOUBTFUL_BIT
            | is_cut.astype(np.int64) << _CUT_BIT
            | self.faces.astype(np.int64) << _FACES_SHIFT
            | np.minimum(self.size, _MAX_PACKED_SIZE) << _SIZE_SHIFT
        )
        return packed

    @classmethod
    def unpacked(cls, packed: Integers) -> Objects:
        return cls(
            packed & (2**ID_BITS - 1),
            packed >> _SIZE_SHIFT,
            (packed >> _FACES_SHIFT).astype(np.uint8),
            packed & 2**_CUT_BIT != 0,
            packed & 2**_DOUBTFUL_BIT != 0,
        )

    def filtered(self, node: FilterNode) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which objects a filter leaves, and of which its choice is not known yet."""
        census = Census(_NONE, self.size, self.faces, _NONE, _NONE)
        rows = np.arange(len(self.size))
        is_open = self.is_doubtful | (self.is_cut & ~node.is_final(census, rows))
        return node.keeps(census, rows) | is_open, is_open


class Block:
    """The runs of a box of a volume, which each op in a row changes in turn."""

    def __init__(self, info: ArrayInfo, tiling: Tiling, box: Box, tile: Box) -> None:
        """`info` and `tiling` are the volume's. Only the part `tile` of the result is wanted."""
        self._info = info
        self._tiling = tiling
        self._box = box
        self._tile = tile
        self._own = _as_volume(info, box)
        self._is_flat = self._own.axes != tiling.axes
        """Whether it is one voxel thick on an axis of the objects, and so cuts them all."""
        self._runs = Runs((1, 1, 1), _NONE, _NONE, _NONE)
        self._is_mask = True
        self._doubtful = _NONE
        """The indices of some voxels, at least one in each doubtful object."""

    def load(self, voxels: NDArray[Any], first: SurveyedNode, is_doubtful: Any = None) -> None:
        """Take the input of the first op, and which of its voxels are doubtful, if any are."""
        voxels = self._own.as_3d(voxels)
        self._is_mask = first.inputs[0].info(0).kind != "label"
        self._runs = Runs.of(voxels, FOREGROUND if self._is_mask else LABELS)
        if is_doubtful is not None:
            self._doubtful = Runs.of(np.where(self._own.as_3d(is_doubtful), voxels, 0)).starts
        if isinstance(first.survey, PieceSurvey) and first.survey.finds is Finds.STRONG:
            rows, objects = self._objects(first.survey.connectivity)
            is_strong = np.zeros(len(objects.ids), bool)
            is_strong[rows[self._runs.at(Runs.of(voxels == STRONG).starts)]] = True
            self._keep(rows, is_strong | objects.is_cut, ~is_strong)

    def apply(self, nodes: Sequence[SurveyedNode]) -> None:
        for node in nodes:
            finds = node.survey.finds if isinstance(node.survey, PieceSurvey) else None
            if isinstance(node, WatershedNode):
                self._split(node.splitter, self._tile if node is nodes[-1] else self._box)
            elif isinstance(node, FilterNode):
                rows, objects = self._objects(connectivity_of(node))
                self._keep(rows, *objects.filtered(node))
            elif finds is Finds.FOREGROUND:
                rows, objects = self._objects(connectivity_of(node))
                self._runs = self._runs._replace(values=objects.ids[rows])
                self._is_mask = False
            elif finds in (Finds.BACKGROUND, Finds.LABEL_HOLES):
                self._fill_holes()

    def paint(self, connectivity: int | None, out: NDArray[Any]) -> NDArray[Any]:
        """Give each voxel of the tile its packed object."""
        rows, objects = self._objects(connectivity)
        chosen, runs = self._cropped(self._runs, self._tile)
        return runs.paint(objects.packed()[rows[chosen]], out)

    def _objects(self, connectivity: int | None) -> tuple[Integers, Objects]:
        """Return each run's row and the objects: connected ones, or with None those of each ID."""
        if connectivity is not None and not self._is_mask:
            self._runs = Runs.of(self._painted(self._runs, np.ones_like(self._runs.starts), bool))
            self._is_mask = True
        runs = self._runs
        if connectivity is None:
            values, rows = np.unique(runs.values, return_inverse=True)
            ids = _folded(values.view(f"u{values.itemsize}").astype(np.uint64) - np.uint64(1))
        else:
            rows, first_runs = runs.pieces(connectivity)
            ids = self._ids_at(runs.starts[first_runs], self._box)
        return rows, self._described(runs, rows, ids)

    def _described(self, runs: Runs, rows: Integers, ids: Integers) -> Objects:
        count = len(ids)
        bits = self._faces(runs)
        outer = np.flatnonzero(bits)
        faces = all_bits(bits[outer], rows[outer], count)
        is_doubtful = np.zeros(count, bool)
        is_doubtful[rows[runs.at(self._doubtful)]] = True
        size = totals(runs.lengths, rows, count)
        return Objects(ids, size, faces % _CUT_FACE, faces >= _CUT_FACE, is_doubtful)

    def _faces(self, runs: Runs) -> NDArray[np.uint8]:
        """Return the faces that each run touches, as `Tiling.faces` does, and `_CUT_FACE`."""
        box = self._box
        bits = np.full(len(runs.starts), _CUT_FACE * self._is_flat, np.uint8)
        corners = dict(
            zip(self._own.in_3d(range(len(box.shape)), None), runs.corners(), strict=True)
        )
        for axis in object_axes(self._info, per_plane=False):
            first = corners.get(axis, 0)
            last = first + (runs.lengths if (axis,) == self._own.axes[-1:] else 1)
            inner = _CUT_FACE * (axis in self._tiling.axes)
            low = 1 << axis if box.start[axis] == 0 else inner
            high = 1 << axis if box.stop[axis] == self._info.shape[axis] else inner
            bits |= np.uint8(low) * (first == 0) | np.uint8(high) * (last == box.shape[axis])
        return bits

    def _keep(self, rows: Integers, is_kept: NDArray[Any], is_doubtful: NDArray[Any]) -> None:
        self._doubtful = self._runs.starts[(is_kept & is_doubtful)[rows]]
        self._runs = self._runs.chosen(is_kept[rows])

    def _fill_holes(self) -> None:
        """Fill the holes that the block has whole. Background that leaves it counts as open."""
        if self._is_flat or not self._own.axes:
            return
        finds = Finds.BACKGROUND if self._is_mask else Finds.LABEL_HOLES
        survey = PieceSurvey("", self._own, finds)
        voxels = self._painted(self._runs, self._runs.values, self._runs.values.dtype)
        if self._is_mask:
            gaps = survey.runs(voxels)
            rows, first_runs = gaps.pieces(1)
            is_open = np.zeros(len(first_runs), bool)
            is_open[rows[self._faces(gaps) & (_CUT_FACE | self._tiling.face_bits) != 0]] = True
            self._runs = Runs.of(self._painted(gaps, is_open[rows], bool), BACKGROUND)
            return
        tile = (0,) * len(self._box.shape)
        census = survey.merge({tile: survey.part(tile, [voxels.reshape(self._box.shape)])})
        runs, rows = survey.look_up(census, tile, voxels)
        self._runs = Runs.of(self._painted(runs, census.value[rows], voxels.dtype))

    def _split(self, splitter: Splitter, wanted: Box) -> None:
        """Split the clumps that reach into `wanted`, and forget the others."""
        runs = self._runs
        rows, first_runs = runs.pieces(1)
        clumps = self._described(runs, rows, self._ids_at(runs.starts[first_runs], self._box))
        self._is_mask = False
        if self._is_flat:
            self._runs = runs._replace(values=clumps.ids[rows])
            self._doubtful = runs.starts
            return
        is_wanted = np.zeros(len(first_runs), bool)
        is_wanted[rows[self._cropped(runs, wanted)[0]]] = True
        is_apart = clumps.is_cut & (self._box.size > MAX_SPLIT_VOXELS)
        parts = self._parts(splitter, runs.chosen((is_wanted & ~is_apart)[rows]), self._box)
        if (is_wanted & is_apart).any():
            near = intersect(grow(self._tile, (_NEAR_VOXELS,) * len(wanted.shape)), self._box)
            more = self._parts(splitter, runs.chosen((is_wanted & is_apart)[rows]), near)
            order = np.argsort(np.concatenate([parts.starts, more.starts]))
            fields = (np.concatenate(pair)[order] for pair in zip(parts[1:], more[1:], strict=True))
            parts = Runs(runs.shape, *fields)
        is_doubtful = clumps.is_cut | clumps.is_doubtful
        self._doubtful = parts.starts[is_doubtful[rows[runs.at(parts.starts)]]]
        self._runs = parts

    def _parts(self, splitter: Splitter, runs: Runs, box: Box) -> Runs:
        """Split what some runs have in a box, as if that were the volume."""
        own = whole(box.shape)
        out = np.empty(self._own.in_3d(box.shape), np.uint32)
        splitter = splitter._replace(tiling=_as_volume(self._info, box))
        splitter.split(self._cropped(runs, box)[1], own, own, out)
        parts = Runs.of(out)
        peaks, rows = np.unique(parts.values, return_inverse=True)
        corners = parts.corners() + self._offset(box)[:, None]
        starts = np.ravel_multi_index(tuple(corners), runs.shape)
        ids = self._ids_at(peaks.astype(np.int64) - 1, box)
        return Runs(runs.shape, starts, parts.lengths, ids[rows])

    def _ids_at(self, voxels: Integers, box: Box) -> Integers:
        """Return the IDs that stand for some voxels, given by their indices in a box."""
        positions = np.array(np.unravel_index(voxels, box.shape))
        own = positions[list(self._tiling.axes)]
        corners = np.vstack([np.zeros((3 - len(own), len(voxels)), np.int64), own])
        return _folded(self._tiling.keys(box, corners))

    def _offset(self, box: Box) -> Integers:
        return np.array(self._own.in_3d([each.start for each in slices_within(box, self._box)], 0))

    def _cropped(self, runs: Runs, box: Box) -> tuple[Integers, Runs]:
        """Return which runs reach into a box, and their parts as the runs of that box."""
        if box == self._box:
            return np.arange(len(runs.starts)), runs
        return runs.cropped(self._offset(box), self._own.in_3d(box.shape))

    @staticmethod
    def _painted(runs: Runs, values: NDArray[Any], dtype: Any) -> NDArray[Any]:
        return runs.paint(values, np.empty(runs.shape, dtype))


def connectivity_of(node: SurveyedNode) -> int | None:
    """Return what joins the objects that a node goes by, or None if their IDs do."""
    return node.survey.connectivity if isinstance(node.survey, PieceSurvey) else None


def _as_volume(info: ArrayInfo, box: Box) -> Tiling:
    return Tiling(unchecked_replace(info, shape=box.shape), box.shape)


def _folded(keys: NDArray[Any]) -> Integers:
    """Return IDs of up to `ID_BITS` bits. A small key gets the number after it."""
    ids: Integers = (keys % keys.dtype.type(_ID_MODULUS)).astype(np.int64) + 1
    return ids
