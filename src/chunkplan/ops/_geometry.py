"""Ops that change the grid, find a displacement field or resample along one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PlainValidator

from chunkplan._devices import Array, Session, gpus_have
from chunkplan._devices.routines import Matching
from chunkplan._errors import InputError
from chunkplan._graph.geometry import Regrid, channel_regrid
from chunkplan._graph.kernel_op import Gives, KernelOp, channel_index
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op import Detail, Op, Site, cancelled, check_real
from chunkplan._graph.op_stage import MakesNode
from chunkplan._graph.steps import MakesStep, Other, Step, check_same_grid, level_on_grid, shrinks
from chunkplan._graph.warp import WarpNode
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import whole
from chunkplan._grid.info import UNKNOWN, Kind, channel_count, spatial_axes
from chunkplan._kernels import matching
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.filters import pooled
from chunkplan._kernels.ir import cast
from chunkplan._kernels.program import Image, combined
from chunkplan.ops._fields import (
    BoxSize,
    Hint,
    InPipelines,
    Input,
    Level,
    PerPlane,
    Size,
    Usual,
    in_voxels,
    unshrunk_sides,
)

# One window is matched without a look at whether it is still wanted. This is some seconds.
_MAX_PRODUCTS_PER_WINDOW = 2**36
# A chunk of a field spans about this many voxels of the input, and at most this many nodes.
_CHUNK_VOXELS = 128
_MAX_NODES = 32


class SelectChannel(KernelOp):
    """One channel, by name or index, with the channel axis dropped. The others are not read."""

    name = "select_channel"
    op_gives = Gives.VOXELS
    op_changes_grid = True
    _takes_complex = True

    channel: Annotated[Annotated[int, Field(ge=0)] | str, Hint.CHANNEL] = Field(
        examples=[0], kw_only=False, description="Its name, or its index counted from 0"
    )

    def op_image(self, source: Image, site: Site) -> Image:
        return source

    def op_detail(self, given: Detail, site: Site) -> Detail:
        return given

    def op_regrid(self, site: Site) -> Regrid:
        axes = site.info.axes
        if "c" not in axes or len(axes) == 1:
            raise InputError(
                f"{self.name} needs a channel axis and another, but the axes are {''.join(axes)}"
            )
        index = channel_index(self.channel, site.info)
        return Regrid((1,) * (len(axes) - 1), (axes.index("c"), range(index, index + 1)))


class Downsample(KernelOp):
    """Make voxels larger: the mean of each box for an image, the mode for labels and masks.

    The least label wins a tie. A last box that overhangs the volume is padded, as for any op.

    Parameters
    ----------
    factor : int, str or tuple
        The box's side in voxels (``2``, ``(1, 4, 4)``), or the voxel size to come nearest to
        (``"1 um"``). Every level shrinks by the same factor.
    per_plane : bool, default False
        Leave z alone.
    """

    name = "downsample"
    op_gives = Gives.MEANS
    op_changes_grid = True
    op_pools = True
    _is_linear = True

    factor: Annotated[BoxSize, Usual(1, 16)] = Field(
        description="Voxels per new voxel (2, or 1, 4, 4 per axis), or its size (1 um)",
        examples=[2],
        kw_only=False,
    )
    per_plane: PerPlane = False

    def op_image(self, source: Image, site: Site) -> Image:
        by_mode = site.info.kind != "image"
        image = pooled(source, self.op_regrid(site).factors, by_mode=by_mode)
        if image is source and not by_mode:
            return combined(cast, source, real_for(source.dtype))
        return image

    def op_detail(self, given: Detail, site: Site) -> Detail | None:
        return super().op_detail(given, site) if site.info.kind == "image" else None

    def _kind(self, site: Site) -> Kind:
        return site.info.kind

    def _keeps_dtype(self, site: Site) -> bool:
        return site.info.kind != "image"

    def op_regrid(self, site: Site) -> Regrid:
        what = f"{self.name}'s factor"
        return Regrid(unshrunk_sides(self.factor, site, what, per_plane=self.per_plane))


class BlockMatch(InPipelines, MakesStep):
    """The displacements ``d`` at which ``input(x + d(x))`` best matches ``fixed(x)``.

    Each node of a lattice gets the peak of a normalised cross-correlation, between voxels. The
    result is float32, in level-0 voxels, with a component for each spatial axis along ``c``.

    Parameters
    ----------
    fixed : Pipeline, or anything that `open` takes
        On the input's grid.
    window : int, str or tuple, default 16
        The side of the patch around each node.
    search : int, str or tuple, default 4
        The largest displacement along each axis.
    stride : int, str or tuple, optional
        The distance between nodes; by default the window's side.
    min_score : float, default 0
        A correlation no better than this gives no displacement.
    per_plane : bool, default False
        Match each z plane on its own.
    level : int, optional
        Match only at this level. By default each level is matched, with the same `window` and
        `stride` in its own voxels.
    """

    name = "block_match"
    any_level = True
    batch = 16
    device = "any"
    op_inputs = ("fixed",)
    op_uses_all_workers = True

    fixed: Input = Field(kw_only=False, description="The image that the input is matched to")
    window: Annotated[BoxSize, Usual(4, 128, is_log=True)] = Field(
        default=16, kw_only=False, description="The side of each patch"
    )
    search: Annotated[Size, Usual(1, 16)] = Field(
        default=4, kw_only=False, description="The largest displacement"
    )
    stride: Annotated[BoxSize | None, Usual(4, 128, is_log=True), Hint.RARE] = Field(
        default=None, kw_only=False, description="Between patches; empty for the window's side"
    )
    min_score: float = Field(
        default=0.0, ge=0, lt=1, kw_only=True, description="A weaker correlation gives zero"
    )
    per_plane: PerPlane = False
    level: Level = Field(default=None, kw_only=True, description="Empty to match at every level")

    @property
    def pinned_level(self) -> int | None:
        return self.level

    def op_step(self, site: Site, others: Mapping[str, Node]) -> Step:
        fixed = others["fixed"]
        info = site.info
        if channel_count(info) > 1 or not spatial_axes(info.axes):
            raise InputError(
                f"{self.name} takes one channel with spatial axes, not {''.join(info.axes)} "
                f"{info.shape}; put SelectChannel before it"
            )
        if "t" in info.axes[spatial_axes(info.axes)[0] :]:
            raise InputError(f"{self.name} needs t before space, unlike {''.join(info.axes)}")
        check_real(info, self.name)
        check_real(fixed.info(0), f"{self.name}'s fixed")
        check_same_grid(f"{self.name}'s fixed", site.finest, fixed.info(0))
        window = self._sides("window", self.window, site)
        stride = self._sides("stride", self.stride or self.window, site)
        radii = in_voxels(self.search, site, f"{self.name}'s search", per_plane=self.per_plane)
        search = tuple(min(math.ceil(r), n - 1) for r, n in zip(radii, info.shape, strict=True))
        if math.prod(window) * math.prod(2 * r + 1 for r in search) > _MAX_PRODUCTS_PER_WINDOW:
            raise InputError(
                f"{self.name}'s window {window} and search {search} are too large together; "
                "find large displacements at a coarser level"
            )
        return MatchStep(self, site, fixed, (window, search, stride), self.min_score)

    def _sides(self, name: str, size: BoxSize, site: Site) -> Shape:
        # They do not shrink with the level: a window of a few voxels would match anything.
        return unshrunk_sides(size, site, f"{self.name}'s {name}", per_plane=self.per_plane)


def _checked_affine(value: Any) -> tuple[tuple[float, ...], ...] | None:
    """Check an affine for n axes, and return it as n rows of n + 1."""
    if value is None:
        return None
    try:
        matrix = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("an affine is a matrix of numbers") from None
    if matrix.ndim == 1 and matrix.size in (2, 4, 6, 9, 12, 16):
        matrix = matrix.reshape(math.isqrt(matrix.size), -1)
    ndim = matrix.shape[-1] - 1 if matrix.ndim == 2 else 0
    if matrix.shape == (ndim + 1, ndim + 1) and np.allclose(matrix[-1], np.eye(ndim + 1)[-1]):
        matrix = matrix[:-1]
    if not 1 <= ndim <= 3 or matrix.shape != (ndim, ndim + 1) or not (abs(matrix) < 1e12).all():
        raise ValueError(
            "an affine for n axes is n finite rows of n + 1, the last column being the shift, "
            "with or without a last row of 0 ... 0 1"
        )
    return tuple(map(tuple, matrix.tolist()))


class Warp(InPipelines, MakesNode):
    """Resample the input at ``x + d(x)``: linearly for an image, and nearest for labels.

    Parameters
    ----------
    field : Pipeline, or anything that `open` takes, or None
        Displacements in level-0 voxels, with a component for each spatial axis along ``c``. A
        coarser field is interpolated. NaN is no displacement.
    affine : matrix, optional
        In level-0 voxels, as `scipy.ndimage.affine_transform` takes it. The input is then read at
        ``affine(x + d(x))``.
    """

    name = "warp"
    device = "any"
    op_inputs = ("field",)

    field: Input | None = Field(kw_only=False, description="The displacements")
    affine: Annotated[Any, PlainValidator(_checked_affine)] = Field(
        default=None, kw_only=False, description="Its rows in turn, each ending in the shift"
    )

    def op_node(self, before: Node, settings: Settings) -> Node:
        if self.field is None and self.affine is None:
            raise InputError(f"{self.name} needs a field, an affine or both")
        affine = None if self.affine is None else np.array(self.affine)
        return WarpNode(before, self, affine, settings)


class MatchStep(Step):
    """The step of `BlockMatch`. Its result is a lattice of nodes, with a displacement at each."""

    def __init__(
        self, op: Op, site: Site, fixed: Node, sizes: tuple[Shape, Shape, Shape], min_score: float
    ) -> None:
        """`sizes` are the window, the search and the stride, on each of the input's axes."""
        info = site.info
        window, search, stride = sizes
        self.op = op
        self._min_score = min_score
        self._spatial = spatial_axes(info.axes)
        self._matching = Matching(self._zyx(window, 1), self._zyx(search, 0), self._zyx(stride, 1))
        self.routines = [self._matching]
        self._voxel = np.array(list(shrinks(info, site.finest).values()))
        """The size of a voxel in level-0 voxels, which a field counts at every level."""
        level, ratios = level_on_grid(fixed, site)
        skew = _origin(info, site.finest) - _origin(fixed.info(level), fixed.info(0))
        self._skew = np.array([0, 0, *skew / self._voxel * (ratios is None)][-3:])
        """The shift between the two levels' voxels, as when one is pooled and one subsampled."""
        regrid = channel_regrid(info, len(self._spatial), stride)
        # A window is centred on its cell, or half a voxel on where the two differ by an odd number.
        before = tuple((w - s) // 2 for w, s in zip(window, stride, strict=True))
        after = tuple(w - s - b for b, w, s in zip(before, window, stride, strict=True))
        margins = [radius + (radius > 0) for radius in search]
        self.others = [Other(fixed, site, regrid.with_margins(before, after))]
        self.regrid = regrid.with_margins(
            *(tuple(map(int.__add__, each, margins)) for each in (before, after))
        )
        gives = regrid.result_info(
            replace(info, kind="image", tracked_range=UNKNOWN), len(self._spatial)
        )
        offset = list(gives.offset)
        shape = list(gives.shape)
        chunks = list(gives.shape)
        for axis, own in enumerate(regrid.result_axes):
            if own is not None:
                offset[own] += (window[axis] - stride[axis]) % 2 / 2 * info.voxel_size[axis]
                # A window that is smaller than its cell must still start inside the volume.
                shape[own] = math.ceil((info.shape[axis] + min(before[axis], 0)) / stride[axis])
                nodes = min(max(_CHUNK_VOXELS // stride[axis], 1), _MAX_NODES)
                # Chunks are padded to one size, and a plane of the view needs few planes of nodes.
                even = math.ceil(shape[own] / math.ceil(shape[own] / nodes))
                chunks[own] = even if axis in self._spatial[-2:] else 1
        self.gives = replace(
            gives, shape=tuple(shape), dtype=np.dtype(np.float32), offset=tuple(offset)
        )
        self.halo = (0,) * len(chunks)
        self.usual_chunks = tuple(chunks)
        self._dtypes = (info.dtype, fixed.info(0).dtype)
        self.can_use_gpu = all(map(gpus_have, self._dtypes))

    def _zyx(self, values: Sequence[int], others: int) -> Shape:
        """Pick the values of the spatial axes, and fill them up to three with `others`."""
        return (*[others] * (3 - len(self._spatial)), *(values[axis] for axis in self._spatial))

    def work_bytes(self, result: Shape) -> int:
        regrids = (self.regrid, self.others[0].regrid)
        blocks = sum(
            regrid.input_box(whole(result)).size * (dtype.itemsize + 4)
            for regrid, dtype in zip(regrids, self._dtypes, strict=True)
        )
        # What is found, and then in float64 with the terms of its fit.
        found = math.prod(result) // len(self._spatial) * matching.FOUND_WORDS * 20
        return blocks + found + self._matching.scratch_bytes

    def run(
        self, blocks: Array, boxes: Sequence[Box], session: Session, others: Sequence[Array]
    ) -> Array:
        shape = list(boxes[0].shape)
        component = self.regrid.added
        assert component is not None
        nodes = (1, 1, *(shape[axis] for axis in spatial_axes(self.gives.axes)))[-3:]
        fixed, moving = (self._as_zyx(session.read(b)) for b in (others[0], blocks))
        inner = math.prod(shape[component + 1 :])
        field = matching.Field(self._min_score, self._skew, self._voxel, inner)
        shifts = self._matching.run(session, fixed, moving, nodes, field, cancelled)
        return shifts.reshape(len(boxes), *shape)

    def _as_zyx(self, blocks: Array) -> Array:
        """Reshape blocks to ``(n, z, y, x)``, with time points as further blocks."""
        return blocks.reshape(-1, *self._zyx(blocks.shape[1:], 1))


def _origin(info: ArrayInfo, finest: ArrayInfo) -> NDArray[Any]:
    """Return where a level's first voxel lies, in level-0 voxels along the spatial axes."""
    places = np.subtract(info.offset, finest.offset) / finest.voxel_size
    return np.take(places, spatial_axes(info.axes))
