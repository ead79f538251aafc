"""Ops on the objects of a mask or of labels. Each time point and channel has its own objects."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, model_validator

from chunkplan._errors import InputError
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.objects import node as objects
from chunkplan._graph.objects.census import Census, CensusSurvey, Finds, LabelSurvey, PieceSurvey
from chunkplan._graph.objects.distances import DistanceStep
from chunkplan._graph.objects.node import FilterNode, Found, ObjectNode, id_dtype
from chunkplan._graph.objects.runs import Integers
from chunkplan._graph.objects.splitting import WatershedNode
from chunkplan._graph.objects.tiling import Tiling, common_voxel_size, object_axes
from chunkplan._graph.op import Site
from chunkplan._graph.op_node import extended
from chunkplan._graph.op_stage import MakesNode
from chunkplan._graph.steps import MakesStep, Step
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import length_ratio, nanometres_per, spatial_axes, split_length
from chunkplan._kernels.ir import UINT8
from chunkplan.ops._fields import (
    Bound,
    Hint,
    InPipelines,
    Length,
    PerPlane,
    Size,
    Usual,
    in_voxels,
    split_amount,
)
from chunkplan.ops._pointwise import Grades, check_order

_AMOUNT = "a size is a number of voxels, a volume such as '50 um^3', or an area such as '20 um^2'"

Connectivity = Annotated[
    int,
    Hint.RARE,
    Field(ge=1, le=3, description="Voxels touch by 1: a face; 2: an edge too; 3: a corner too"),
]


def check_has_objects(info: ArrayInfo, what: str) -> None:
    """Refuse an image that is neither a mask nor labels."""
    if info.kind == "image" and info.dtype.kind != "b":
        fix = "if it is a mask or labels already, open it with kind='mask' or kind='label'"
        if info.dtype.kind not in "iu":
            fix = "if it is labels already, save it as integers and open that with kind='label'"
        raise InputError(
            f"{what} needs a mask or labels, but its input is an image of {info.dtype}; put "
            f"Threshold before it or, {fix}"
        )


class _ObjectOp(InPipelines, MakesNode):
    """An op that needs a pass over the volume. Each has the field `per_plane`."""

    def _tiling(self, before: Node, settings: Settings) -> Tiling:
        info = before.info(0)
        check_has_objects(info, self.name)
        return Tiling(info, settings.chunks_for(info), dict(self)["per_plane"])


class Label(_ObjectOp):
    """Give each object of a mask its own number, as `scipy.ndimage.label` does.

    The result is uint32, or uint64 if the volume has room for more objects than that holds.

    Parameters
    ----------
    connectivity : {1, 2, 3}, default 1
        Voxels touch if they share a face, or with 2 an edge, or with 3 a corner.
    per_plane : bool, default False
        Objects end at each z plane. Their numbers go on from one plane to the next.
    """

    name = "label"

    connectivity: Connectivity = Field(default=1, kw_only=False)
    per_plane: PerPlane = False

    def op_node(self, before: Node, settings: Settings) -> Node:
        tiling = self._tiling(before, settings)
        survey = PieceSurvey(before.lineage, tiling, Finds.FOREGROUND, self.connectivity)
        # A chequerboard has the most objects.
        connected = math.prod(tiling.in_3d(tiling.grid.shape))
        dtype = id_dtype(tiling.group_voxels // connected * -(-connected // 2))
        return ObjectNode(before, self, settings, survey, objects.numbers, (dtype, "label"))


def _split_amount(text: str) -> tuple[float, str, int]:
    """Return the number, the unit and the power of an amount such as "50 um^3"."""
    if (amount := split_amount(text)) is None:
        raise ValueError(_AMOUNT)
    return amount


def _checked_amount(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(_AMOUNT)
    try:
        number = float(value)
        amount: float | str = number
    except OverflowError:
        number = amount = math.inf
    except ValueError:
        number = _split_amount(str(value))[0]
        amount = str(value).strip()
    if not 0 <= number < math.inf:
        raise ValueError("a size must be finite and not negative")
    return amount


Amount = Annotated[float | str, PlainValidator(_checked_amount), Usual(1, 10**6, is_log=True)]
"""A number of voxels, an area or a volume."""


class _Filter(_ObjectOp):
    def _survey(self, before: Node, settings: Settings, *, cuts_labels: bool) -> CensusSurvey[Any]:
        """If it `cuts_labels`, what an ID has in each plane is an object of its own."""
        info = before.info(0)
        if info.kind == "label":
            chunks = settings.chunks_for(info)
            tiling = Tiling(info, chunks, cuts_labels, planes_are_groups=cuts_labels)
            return LabelSurvey(before.lineage, tiling)
        tiling = self._tiling(before, settings)
        return PieceSurvey(before.lineage, tiling, Finds.FOREGROUND, dict(self)["connectivity"])


class SizeFilter(_Filter):
    """Keep the objects of a mask or of labels whose size is from `min` to `max`. IDs stay.

    Parameters
    ----------
    min, max : float or str, optional
        A number of voxels, a volume such as "50 um^3" or, in 2D, an area such as "20 um^2".
    connectivity, per_plane
        What makes an object of a mask, as for `Label`. With `per_plane`, sizes are areas, and a
        label is kept or dropped in each plane alone.
    """

    name = "size_filter"

    min: Amount | None = Field(
        default=None, kw_only=False, description="In voxels or physical (50 um^3); empty for any"
    )
    max: Amount | None = Field(
        default=None, kw_only=False, description="In voxels or physical (900 um^3); empty for any"
    )
    connectivity: Connectivity = Field(default=1, kw_only=True)
    per_plane: PerPlane = False

    def op_node(self, before: Node, settings: Settings) -> Node:
        survey = self._survey(before, settings, cuts_labels=self.per_plane)
        low, high = self.op_range_in_voxels(before.info(0))

        def keeps(census: Census, rows: Integers) -> NDArray[Any]:
            return (low <= census.size[rows]) & (census.size[rows] <= high)

        def is_final(census: Census, rows: Integers) -> NDArray[Any]:
            return census.size[rows] >= low if high == math.inf else census.size[rows] > high

        return FilterNode(before, self, settings, survey, keeps, is_final)

    def op_range_in_voxels(self, info: ArrayInfo) -> tuple[float, float]:
        low = 0.0 if self.min is None else self._in_voxels(self.min, info, "min")
        high = math.inf if self.max is None else self._in_voxels(self.max, info, "max")
        if high < low:
            raise InputError(f"{self.name}: max ({self.max}) is below min ({self.min})")
        return low, high

    def _in_voxels(self, amount: float | str, info: ArrayInfo, field: str) -> float:
        if not isinstance(amount, str):
            return amount
        number, unit, power = _split_amount(amount)
        what = f"{self.name}'s {field} is {amount!r}"
        spatial = [a for a in spatial_axes(info.axes) if not self.per_plane or info.axes[a] != "z"]
        axes = spatial if len(spatial) == power else object_axes(info, per_plane=self.per_plane)
        if len(axes) != power:
            fix = f"a volume, such as '50 {unit}^3', or set per_plane"
            fix = fix if len(spatial) == 3 else f"an area, such as '20 {unit}^2'"
            raise InputError(f"{what}, but the objects are {len(spatial)}D; give {fix}")
        for axis in axes:
            if nanometres_per(info.units[axis]) is None:
                raise InputError(
                    f"{what}, but the {info.axes[axis]} axis has no unit of length: give the size "
                    "in voxels, or open the source with voxel_size and units"
                )
            number /= info.voxel_size[axis] * length_ratio(info.units[axis], unit)
        # Metadata is decimal: a ratio that is off in its last bits must not drop an object.
        return float(f"{number:.13g}")


class ClearBorder(_Filter):
    """Drop the objects of a mask or of labels that touch the volume's faces. IDs stay.

    With `per_plane`, the first and last z planes are no faces. A mask's objects then end at each
    plane, but a label is still dropped whole. `connectivity` is as for `Label`.
    """

    name = "clear_border"

    connectivity: Connectivity = Field(default=1, kw_only=True)
    per_plane: PerPlane = False

    def op_node(self, before: Node, settings: Settings) -> Node:
        survey = self._survey(before, settings, cuts_labels=False)
        face_bits = self._tiling(before, settings).face_bits

        def keeps(census: Census, rows: Integers) -> NDArray[Any]:
            is_kept: NDArray[Any] = census.faces[rows] & face_bits == 0
            return is_kept

        def is_final(census: Census, rows: Integers) -> NDArray[Any]:
            return ~keeps(census, rows)

        return FilterNode(before, self, settings, survey, keeps, is_final)


class FillHoles(_ObjectOp):
    """Fill the background that objects enclose, like `scipy.ndimage.binary_fill_holes`.

    Of labels, each object fills the background in its own holes, the innermost first. With
    `per_plane`, a hole need only be closed within its z plane.
    """

    name = "fill_holes"

    per_plane: PerPlane = False

    def op_node(self, before: Node, settings: Settings) -> Node:
        info = before.info(0)
        tiling = self._tiling(before, settings)
        result = (info.dtype, info.kind)
        if info.kind == "label":
            survey = PieceSurvey(before.lineage, tiling, Finds.LABEL_HOLES)
            return ObjectNode(before, self, settings, survey, _own_values, result)

        def is_hole(found: Found) -> NDArray[Any]:
            is_inner: NDArray[Any] = found.census.faces[found.rows] & tiling.face_bits == 0
            return is_inner if tiling.axes else np.zeros_like(is_inner)

        survey = PieceSurvey(before.lineage, tiling, Finds.BACKGROUND)
        return ObjectNode(before, self, settings, survey, is_hole, result)


def _own_values(found: Found) -> NDArray[Any]:
    values: NDArray[Any] = found.census.value[found.rows]
    return values


class Hysteresis(_ObjectOp):
    """A uint8 mask of the objects of ``x >= low`` that hold a voxel ``>= high``.

    It keeps the dim rims of bright objects, but not dim specks. `connectivity` and `per_plane` are
    as for `Label`.
    """

    name = "hysteresis"

    low: Bound = Field(description="Objects end below this", examples=[50.0], kw_only=False)
    high: Bound = Field(description="An object must reach this", examples=[100.0], kw_only=False)
    connectivity: Connectivity = Field(default=1, kw_only=True)
    per_plane: PerPlane = False

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        check_order(self.low, self.high)
        return self

    def op_node(self, before: Node, settings: Settings) -> Node:
        grades = extended(before, [Grades(self.low, self.high)], settings)
        grades.name = "thresholds"
        grades.ops = ()
        info = grades.info(0)
        tiling = Tiling(info, settings.chunks_for(info), self.per_plane)
        survey = PieceSurvey(grades.lineage, tiling, Finds.STRONG, self.connectivity)
        return ObjectNode(grades, self, settings, survey, _own_values, (UINT8, "mask"))


class SplitTouching(_ObjectOp):
    """Label a mask, and split objects that touch by a watershed of its distance map.

    A peak of that map starts an object if nothing of its clump is higher within `distance` on
    every axis. Labels are split each on its own, and numbered anew. The box around a clump may
    hold 2^26 voxels: 400 on each side, or 8,192 in 2D.

    Parameters
    ----------
    distance : float, str or tuple
        The least distance between two objects' centres, in voxels or physical: about the radius of
        a small object.
    per_plane : bool, default False
        As for `Label`.
    """

    name = "split_touching"

    distance: Annotated[Size, Usual(1, 50, is_log=True)] = Field(
        description="About a small object's radius, in voxels or physical (4 um)",
        examples=[7.0],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def op_node(self, before: Node, settings: Settings) -> Node:
        info = before.info(0)
        tiling = self._tiling(before, settings)
        site = Site(info, info, settings.padding)
        what = f"{self.name}'s distance"
        distance = in_voxels(self.distance, site, what, per_plane=self.per_plane)
        parts = WatershedNode(before, tiling, distance)
        survey = LabelSurvey(parts.lineage, tiling)
        dtype = id_dtype(tiling.group_voxels)
        return ObjectNode(parts, self, settings, survey, objects.numbers, (dtype, "label"))


def _distance_step(op: Distance | ExpandLabels, field: str, site: Site) -> Step:
    check_has_objects(site.info, op.name)
    length = dict(op)[field]
    # It refuses a physical length where there is no calibration.
    in_voxels(length, site, f"{op.name}'s {field}", per_plane=op.per_plane)
    voxel_size, unit = common_voxel_size(site.finest)
    if isinstance(length, str) and (physical := split_length(length)):
        limit = physical[0] * length_ratio(physical[1], unit)
    else:
        axes = object_axes(site.finest, per_plane=op.per_plane)
        limit = length * min((voxel_size[axis] for axis in axes), default=1.0)
    expands = isinstance(op, ExpandLabels)
    return DistanceStep(op, site, limit, per_plane=op.per_plane, expands=expands)


class Distance(InPipelines, MakesStep):
    """The distance from each voxel of a mask to the background, up to `limit`.

    It is `scipy.ndimage.distance_transform_edt` with the voxel size as ``sampling``, in float32 and
    in the volume's units. A `limit` in voxels counts the voxel's shortest side.
    """

    name = "distance"

    limit: Annotated[Length, Usual(1, 100, is_log=True)] = Field(
        description="Greater distances become this, in voxels or physical (10 um)",
        examples=[10.0],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def op_step(self, site: Site, others: Mapping[str, Node]) -> Step:
        return _distance_step(self, "limit", site)


class ExpandLabels(InPipelines, MakesStep):
    """Grow each label into the background, like `skimage.segmentation.expand_labels`.

    A voxel within `distance` of a label gets the nearest one. A `distance` in voxels counts the
    voxel's shortest side.
    """

    name = "expand_labels"

    distance: Annotated[Length, Usual(1, 50, is_log=True)] = Field(
        description="How far labels grow, in voxels or physical (2 um)",
        examples=[3.0],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def op_step(self, site: Site, others: Mapping[str, Node]) -> Step:
        return _distance_step(self, "distance", site)
