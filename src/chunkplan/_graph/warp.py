"""The stage that resamples its input along a field. What it reads depends on the field's values.

`WarpNode` builds the stage, and `WarpWork` runs it. `WarpedImage` tells the scheduler what a chunk
reads once its field is held, and `Displacement` has the geometry behind that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import (
    CPU,
    Array,
    Chunk,
    Gathering,
    Padding,
    Retry,
    Session,
    gpus_have,
    on_host,
)
from chunkplan._devices.routines import Warping
from chunkplan._digest import digest
from chunkplan._errors import ChunkError, InputError, describe
from chunkplan._graph import geometry
from chunkplan._graph.geometry import MAX_BYTES_OVER_BUDGET, checked_sides
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.node import Node, Settings, StageBuilder
from chunkplan._graph.op import Detail, Op, check_real
from chunkplan._graph.op_stage import OpGroup, has_overlap
from chunkplan._graph.resample import ComputedNode, aligned_stage
from chunkplan._graph.stage import (
    Batch,
    DeviceWork,
    GuidedInput,
    Input,
    Lookup,
    Part,
    Reach,
    Resources,
    Stage,
    device_key,
)
from chunkplan._graph.steps import grid_text, level_for, shrinks
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import intersect, slices_within, whole
from chunkplan._grid.info import length_ratio, spatial_axes, unchecked_replace
from chunkplan._kernels import warping
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.ir import FLOAT32, FLOAT64, DType
from chunkplan._wording import shape_text, size_text

# An interpolated value may pass its nodes' range by a rounding error.
_SLACK = 1e-6

_Nodes: TypeAlias = tuple[tuple[slice, ...], NDArray[Any]]
"""Some nodes of a field: their place in a box of it, and their values."""

# Memory is set aside for displacements that differ by this much within a chunk.
_USUAL_SPREAD = 12
# A chunk that would read more fails, unless its usual read is as large.
_MAX_READ_BYTES = 256 * 2**20
_MAX_READ_SHARE = 1 / 2
_MAX_READ_CHUNKS = 16_384
_REACHES_KEPT = 8192


class WarpNode(ComputedNode):
    """The node of `Warp`. The field, if there is one, is its second input."""

    def __init__(
        self, image: Node, op: Op, affine: NDArray[Any] | None, settings: Settings
    ) -> None:
        super().__init__()
        self.group = OpGroup([op], settings, image.lineage)
        self.ops = (op,)
        self.settings = settings
        self.name = op.name
        self.lineage = self.group.lineage
        self.num_levels = image.num_levels
        self.inputs = (image, *settings.others_of(op).values())
        info = image.info(0)
        ndim = len(spatial_axes(info.axes))
        check_real(info, op.name)
        if not ndim:
            raise InputError(
                f"{op.name} needs a spatial axis, but the axes are {''.join(info.axes)}"
            )
        if has_overlap(op) or op.buckets or op.pinned_level is not None:
            raise InputError(f"{op.name} can have no overlap, buckets or pinned_level")
        for field in self.inputs[1:]:
            component_axis(field.info(0), info)
        if affine is not None and affine.shape != (ndim, ndim + 1):
            raise InputError(
                f"{op.name}'s affine is for {len(affine)} axes, but the input has {ndim}"
            )
        self.is_plain = affine is None
        self._affine = np.eye(ndim, ndim + 1) if affine is None else affine

    def info(self, level: int) -> ArrayInfo:
        info = self.inputs[0].info(level)
        dtype = real_for(stored_as(info.dtype)) if info.kind == "image" else info.dtype
        return unchecked_replace(
            info, dtype=dtype, chunks=self._tile(info, geometry.tile_for(info, info.shape))
        )

    def _detail(self, level: int) -> Detail | None:
        return self.inputs[0].detail(level) and Detail.ROUGH

    def _tile(self, info: ArrayInfo, tile: Shape) -> Shape:
        """Return the chunk shape, which has one time point and one channel."""
        block = self.group.ops[0].block
        fixed = None if block is None else checked_sides(block, info.axes, "warp's block")
        tile = fixed or self.settings.chunks_for(info) or tile
        return tuple(side if a in "zyx" else 1 for a, side in zip(info.axes, tile, strict=True))

    def _build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        image = self.inputs[0]
        info = image.info(level)
        resources = builder.resources
        padding = self.settings.padding
        chunks = self._tile(info, tile)
        if len(self.inputs) == 1:
            moves = Displacement(image, level, None, self._affine, padding)
            guide = None
        else:
            field = self.inputs[1]
            at = level_for(field, shrinks(info, image.info(0)))
            moves = Displacement(image, level, (field, at), self._affine, padding)
            field_tile = geometry.tile_for(field.info(at), moves.field_extent(chunks))
            guide = builder.stage(field, at, field_tile)
        # A field that is made from the image has chosen its chunks by now, for a deeper read.
        source = builder.stage(image, level, tile)
        if guide is not None and guide.key == source.key:
            # A field that warps itself is read in two ways, and so as two stages.
            guide = aligned_stage(guide, guide.info, {}, guide.grid.chunks)

        def work_with(chunks: Shape, source: Stage = source) -> WarpWork:
            return WarpWork(self, moves, source, guide, chunks, resources)

        if self.settings.chunks is None and self.group.ops[0].block is None:
            limit = min(int(resources.budget_bytes * geometry.TILE_SHARE), _MAX_READ_BYTES)
            chunks = geometry.shrunk(chunks, lambda each: work_with(each).usual_bytes, limit)
        source = builder.fitted(image, source, lambda each: work_with(chunks, each).usual_bytes)
        work = work_with(chunks, source)
        if work.block_bytes > MAX_BYTES_OVER_BUDGET:
            raise InputError(
                f"one block of {self.name} needs {size_text(work.block_bytes)}; its chunks are "
                f"{chunks}: use smaller ones, or an affine that shrinks less"
            )
        reads = [] if guide is None else [Input(guide, _FieldNodes(moves, whole(info.shape)))]
        return Stage(
            self.name, work.key, self.lineage, level, work.info, work.grid, work, reads, work.image
        )


class _FieldNodes(NamedTuple):
    """The mapping from a box of the result to the field."""

    moves: Displacement
    volume: Box

    def input_box(self, box: Box) -> Box:
        return self.moves.field_box(intersect(box, self.volume))


class WarpWork(DeviceWork):
    """The work of a warp: gather each chunk's field and image, and run the warping kernel."""

    def __init__(
        self,
        node: WarpNode,
        moves: Displacement,
        image: Stage,
        field: Stage | None,
        chunks: Shape,
        resources: Resources,
    ) -> None:
        group = node.group
        self.field = field
        self._moves = moves
        self._padding = group.padding
        self.slots = group.slots
        self.slot_key = group.slot_key
        self.max_blocks = group.batch
        self.chooses_batch = not group.batch
        self.grid = ChunkGrid(image.info.shape, chunks)
        self.image = WarpedImage(node.name, moves, image, field, self.grid)
        voxel = stored_as(image.dtype)
        is_nearest = self.image.is_nearest
        result = voxel if is_nearest else real_for(voxel)
        is_narrow = field is None or np.can_cast(field.dtype, FLOAT32)
        self._routine = Warping(
            voxel,
            FLOAT32 if is_narrow else FLOAT64,
            result,
            nearest=is_nearest,
            is_plain=node.is_plain,
        )
        self.info = unchecked_replace(image.info, dtype=image.dtype if is_nearest else result)
        self.chunk_bytes = math.prod(map(min, chunks, self.info.shape)) * self.info.dtype.itemsize
        self.block_bytes = self.image.block_bytes(self.image.usual)
        self.block_bytes += math.prod(chunks) * result.itemsize
        self.usual_bytes = self.image.usual_bytes
        if field is not None:
            nodes = moves.field_extent(chunks)
            node_bytes = field.dtype.itemsize + self._routine.node.itemsize
            self.block_bytes += math.prod(nodes) * node_bytes
            self.usual_bytes += field.grid.max_touched(nodes) * field.full_chunk_bytes
        self.usual_bytes += self.block_bytes
        limit = min(_MAX_READ_BYTES, int(resources.budget_bytes * _MAX_READ_SHARE))
        # The CPU's kernel counts a block's voxels in 32 bits.
        self.image.max_bytes = min(max(limit, 2 * self.usual_bytes), 2**31 - 1)
        inputs = [image, *filter(None, [field])]
        key = digest([each.key for each in inputs], node.lineage, chunks)
        self.key = device_key(key, resources)
        can_use_gpu = all(gpus_have(each.dtype) for each in inputs)
        super().__init__(self.key, node.name, resources, [Part(can_use_gpu, [self._routine])])

    @property
    def cost_key(self) -> Hashable:
        return self._routine.variant, self.grid.chunks, self.block_bytes

    def gathers_on_gpu(self, input_key: str) -> bool:
        # The scheduler looks at the field, on the host.
        return input_key == self.image.stage.key and super().gathers_on_gpu(input_key)

    def _chunks(self, batch: Batch, session: Session) -> Sequence[Chunk]:
        if session.device is not CPU:
            return self._warped(batch.chunks, batch.reaches, batch, session)
        # One at a time, neither a field nor a result has to be copied.
        pairs = zip(batch.chunks, batch.reaches, strict=True)
        return [self._warped([chunk], [reach], batch, session)[0] for chunk, reach in pairs]

    def _warped(
        self, chunks: Sequence[Index], reaches: Sequence[Reach], batch: Batch, session: Session
    ) -> Sequence[Chunk]:
        def gathered(stage: Stage, boxes: Sequence[Box], spare: Shape, dtype: DType) -> Array:
            held = stage.pieces(batch.lookup)
            corners = Gathering.of_corners(
                boxes, stage.grid.shape, held, self._padding, stage.dtype, spare
            )
            with np.errstate(all="ignore"):  # Outside its corner, a block holds anything.
                return session.device.xp.ascontiguousarray(session.take(corners), dtype)

        moves = self._moves
        routine = self._routine
        layout = None
        boxes = list(map(self.grid.box, chunks))
        reads = [reach.block for reach in reaches]
        nodes = boxes if self.field is None else list(map(moves.field_box, boxes))
        if session.device is CPU and (parts := self.image.nodes(chunks[0], batch.lookup)):
            fields = parts[0][1]
            layout = moves.layout_in_place(parts, routine.node)
        if self.field is None:
            fields = session.device.xp.full((len(boxes), 1), 0, routine.node)
        elif layout is None:
            fields = gathered(self.field, nodes, (0,) * len(self.field.axes), routine.node)
        images = gathered(self.image.stage, reads, self.image.spare, routine.voxel)
        shapes = [box.shape for box in boxes]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        layout = layout or moves.layout_of(fields.shape[1:])
        table = moves.table(boxes, reads, nodes, (shape, images.shape[1:]), layout)
        results = routine.run(session, table, images, fields).reshape(len(boxes), *shape)
        results = results.astype(self.info.dtype, copy=False)
        return session.split(
            results, shapes, is_ours=True, to_host=batch.to_host, stays=batch.stays
        )


class WarpedImage(GuidedInput):
    """What a warp reads of its image, given the field's values."""

    def __init__(
        self,
        name: str,
        moves: Displacement,
        image: Stage,
        field: Stage | None,
        grid: ChunkGrid,
    ) -> None:
        self.stage = image
        self.field = field
        self._name = name
        self._moves = moves
        self._grid = grid
        self.is_nearest = image.info.kind != "image"
        self.spare = tuple(int(letter in "zyx") for letter in image.axes)
        self.usual = moves.image_extent(grid.chunks, _USUAL_SPREAD * (field is not None))
        self.usual_bytes = image.grid.max_touched(self.usual) * image.full_chunk_bytes
        self.max_bytes = _MAX_READ_BYTES
        self._reaches: dict[Index, Reach] = {}

    def input_box(self, box: Box, read: Callable[[Stage, Box], NDArray[Any]]) -> Box:
        """Return what any box reads, given a way to read the field. It may overhang."""
        nodes = []
        if self.field is not None:
            under = self._moves.field_box(box)
            nodes.append((whole(under.shape).slices, read(self.field, under)))
        return self._moves.image_box(box, nodes, nearest=self.is_nearest)

    def reach(self, chunk: Index, lookup: Lookup) -> Reach:
        if (reach := self._reaches.get(chunk)) is None:
            if len(self._reaches) >= _REACHES_KEPT:
                self._reaches.clear()
            reach = self._reaches[chunk] = self._reach(chunk, self.nodes(chunk, lookup))
        return reach

    def nodes(self, chunk: Index, lookup: Lookup) -> list[_Nodes]:
        """Return the field under a chunk, in the parts in which it is held, in C order."""
        if (field := self.field) is None:
            return []
        box = self._moves.field_box(self._grid.box(chunk))
        try:
            return [
                (slices_within(part, box), on_host(voxels)[slices_within(part, held)])
                for held, voxels in sorted(field.pieces(lookup)(box), key=lambda p: p.box.start)
                for part in [intersect(held, box)]
            ]
        except Retry:
            raise
        except Exception as error:
            raise ChunkError(f"{self._name} cannot read its field: {describe(error)}") from error

    def block_bytes(self, shape: Shape) -> int:
        stored = self.stage.dtype
        wanted = stored_as(self.stage.dtype)
        voxels = math.prod(map(int.__add__, shape, self.spare))
        return voxels * (stored.itemsize + wanted.itemsize * (stored != wanted))

    def _reach(self, chunk: Index, nodes: list[_Nodes]) -> Reach:
        image = self.stage
        box = self._moves.image_box(self._grid.box(chunk), nodes, nearest=self.is_nearest)
        inside = intersect(box, whole(image.grid.shape))
        if all(map(int.__le__, box.shape, self.usual)):
            return Reach(inside, box, 0)
        span = image.covering(inside)
        size = self.block_bytes(box.shape)
        if span.size > _MAX_READ_CHUNKS or size + image.span_bytes(span) > self.max_bytes:
            raise ChunkError(
                f"the field scatters chunk {chunk} of {self._name}, level {image.level}, over "
                f"{shape_text(inside.shape)} voxels, which is too much to read at once; "
                "smooth or clip the field, or use smaller chunks"
            )
        return Reach(inside, box, size)


class Displacement:
    """Where a warp takes each voxel from, given a field's lattice, an affine map and a level.

    Its vectors have an entry for each spatial axis, and count voxels of that level.
    """

    def __init__(
        self,
        images: Node,
        level: int,
        fields: tuple[Node, int] | None,
        affine: NDArray[Any],
        padding: Padding,
    ) -> None:
        """`fields` is the field and its level. `affine` has a row per axis, in level-0 voxels."""
        image = images.info(level)
        finest = images.info(0)
        field = None if fields is None else fields[0].info(fields[1])
        self._image = image
        self._field = field
        self.axes = list(spatial_axes(image.axes))
        sizes = np.take(finest.voxel_size, self.axes)
        ndim = len(self.axes)
        step = _tidied(np.take(image.voxel_size, self.axes) / sizes)
        origin = _tidied(np.subtract(image.offset, finest.offset)[self.axes] / sizes)
        self._gains = 1 / step
        self._matrix = affine[:, :-1] * step / step[:, None]
        self._shift = (affine[:, :-1] @ origin - origin + affine[:, -1]) / step
        self._only_shifts = bool((affine[:, :-1] == np.eye(ndim)).all())
        self._lengths = np.take(image.shape, self.axes)
        self._beyond = int(padding == "zero")
        """How far past the volume a position can still make a difference."""
        self._nodes_per_voxel = np.zeros(ndim)
        self._first_node = np.zeros(ndim)
        self._last_node = np.zeros(ndim)
        if field is not None and fields is not None:
            self._component = component_axis(field, finest)
            self._field_axes = [field.axes.index(image.axes[axis]) for axis in self.axes]
            spacing, first = lattice(fields[0], field, images)
            self._nodes_per_voxel = step / spacing
            self._first_node = (origin - first) / spacing
            self._last_node = np.take(field.shape, self._field_axes) - 1.0

    def field_box(self, box: Box) -> Box:
        """Return the nodes that the voxels of `box` are interpolated from."""
        field = self._field
        assert field is not None
        start = [0] * len(field.shape)
        stop = list(field.shape)
        for i, (axis, own) in enumerate(zip(self.axes, self._field_axes, strict=True)):
            low, high = (
                min(max(at * self._nodes_per_voxel[i] + self._first_node[i], 0), self._last_node[i])
                for at in (box.start[axis], box.stop[axis] - 1)
            )
            start[own] = math.floor(low)
            stop[own] = math.ceil(high) + 1
        if "t" in field.axes and stop[own := field.axes.index("t")] > 1:
            start[own] = box.start[self._image.axes.index("t")]
            stop[own] = start[own] + 1
        return Box(start, stop)

    def field_extent(self, shape: Shape) -> Shape:
        """Return the largest shape that the `field_box` of a box of this shape can have."""
        field = self._field
        assert field is not None
        extent = [length if i == self._component else 1 for i, length in enumerate(field.shape)]
        for i, (axis, own) in enumerate(zip(self.axes, self._field_axes, strict=True)):
            nodes = self._nodes_per_voxel[i]
            first = self._first_node[i]
            spare = 1 if nodes % 1 == first % 1 == 0 else 2
            extent[own] = min(math.ceil((shape[axis] - 1) * nodes) + spare, field.shape[own])
        return tuple(extent)

    def image_extent(self, shape: Shape, margin: int) -> Shape:
        """Return the shape that a box of `shape` reads, if its displacements vary by `margin`."""
        spans = abs(self._matrix) @ (np.take(shape, self.axes) - 1 + margin)
        sides = np.minimum(np.ceil(spans) + 2, self._lengths + 2 * self._beyond)
        return self._placed(shape, sides)

    def image_box(self, box: Box, parts: Iterable[_Nodes], *, nearest: bool) -> Box:
        """Return what `box` reads, given all of its `field_box`. It overhangs for zero padding."""
        ranges: list[list[float]] = [[] for _ in self.axes]
        for place, nodes in parts:
            components = np.moveaxis(nodes, self._component, 0)
            for known, values in zip(ranges[place[self._component]], components, strict=True):
                known += _value_ends(values)
        ends = np.array([(min(each, default=0), max(each, default=0)) for each in ranges])
        least, most = np.clip(ends.T, -warping.FARTHEST, warping.FARTHEST)
        low = np.take(box.start, self.axes) + least * self._gains
        high = np.take(box.stop, self.axes) - 1 + most * self._gains
        ends = np.sort([self._matrix * low, self._matrix * high], axis=0).sum(axis=2) + self._shift
        is_exact = (least == most) & self._only_shifts
        ends += [[-_SLACK], [_SLACK]] * ~is_exact
        first, last = np.floor(ends + 0.5) if nearest else (np.floor(ends[0]), np.ceil(ends[1]))
        # A block is padded from the voxels that it has, so it keeps one inside the volume.
        first = np.clip(first, -self._beyond, self._lengths - 1)
        last = np.clip(last, 0, self._lengths - 1 + self._beyond)
        return Box(self._placed(box.start, first), self._placed(box.stop, last + 1))

    def _placed(self, others: Shape, spatial: NDArray[Any]) -> Shape:
        own = dict(zip(self.axes, map(int, spatial), strict=True))
        return tuple(own.get(axis, other) for axis, other in enumerate(others))

    def layout_of(self, shape: Shape) -> _FieldLayout:
        """Return the layout of contiguous blocks of the field."""
        if self._field is None:
            return _FieldLayout(1, (0,) * len(self.axes), (0,) * len(self._image.axes))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        components = tuple(i * strides[self._component] for i in range(len(self.axes)))
        return _FieldLayout(math.prod(shape), components, strides)

    def layout_in_place(self, parts: Sequence[_Nodes], dtype: DType) -> _FieldLayout | None:
        """Return the layout of held nodes from the first part on, so that they need no copy.

        It is None unless each component lies in one part, and all are stored alike.
        """
        planes = [
            each
            for _, part in parts
            for each in np.split(part, part.shape[self._component], self._component)
        ]
        kinds = {(each.dtype, each.strides, each.flags.aligned) for each in planes}
        if len(planes) != len(self.axes) or kinds != {(dtype, planes[0].strides, True)}:
            return None
        offsets = ((each.ctypes.data - planes[0].ctypes.data) // dtype.itemsize for each in planes)
        return _FieldLayout(
            0, tuple(offsets), tuple(s // dtype.itemsize for s in planes[0].strides)
        )

    def table(
        self,
        boxes: Sequence[Box],
        images: Sequence[Box],
        fields: Sequence[Box],
        shapes: tuple[Shape, Shape],
        layout: _FieldLayout,
    ) -> NDArray[Any]:
        """Pack the geometry for the kernels. `shapes` are a result's block and an image's."""
        ndim = len(self.axes)
        own = self.axes if self._field is None else self._field_axes
        matrix = np.eye(3)
        matrix[-ndim:, -ndim:] = self._matrix

        def zyx(values: Any, others: float = 0) -> list[float]:
            return [*[others] * (3 - ndim), *values]

        def spatial(values: Shape, others: int = 0, axes: Sequence[int] = self.axes) -> list[float]:
            return zyx((values[axis] for axis in axes), others)

        words = [len(boxes), layout.block, *spatial(shapes[0], 1), *spatial(shapes[1], 1)]
        words += zyx(layout.components) + spatial(layout.strides, 0, own)
        words += zyx(self._nodes_per_voxel) + zyx(self._first_node)
        words += [*zyx(self._last_node), *zyx(self._gains), *matrix.flat, *zyx(self._shift)]
        for box, image, nodes in zip(boxes, images, fields, strict=True):
            words += spatial(box.start) + spatial(box.shape, 1)
            words += spatial(image.start) + spatial(image.stop, 1) + spatial(nodes.start, 0, own)
        return np.array(words, np.float64)


class _FieldLayout(NamedTuple):
    """Where the values of a batch of the field lie in memory, counted in values."""

    block: int
    components: Shape
    strides: Shape
    """The stride of each axis of the field."""


def component_axis(field: ArrayInfo, image: ArrayInfo) -> int:
    """Check that `field` suits `image`, and return the axis that lists its components."""
    letters = [letter for letter in image.axes if letter in "zyx"]
    # A bare (2, y, x) array opens as z y x.
    axis = field.axes.index("c") if "c" in field.axes else 0
    rest = {a: n for i, (a, n) in enumerate(zip(field.axes, field.shape, strict=True)) if i != axis}
    times = dict(zip(image.axes, image.shape, strict=True)).get("t")
    if (
        field.shape[axis] != len(letters)
        or rest.pop("t", 1) not in (1, times)
        or [*rest] != letters
    ):
        raise InputError(
            f"a field needs a c axis with a displacement for each of {''.join(letters)}, and then "
            f"those axes; the input is {grid_text(image)}, but the field is {grid_text(field)}"
        )
    check_real(field, "a field")
    return axis


def lattice(field: Node, level: ArrayInfo, image: Node) -> NDArray[Any]:
    """Return the spacing and the first node of a level of `field`, in level-0 voxels of `image`.

    A field whose source says nothing that places it on the image is spread evenly over that.
    """
    own = image.info(0)
    ruler = field.root_at(0)[0].info(0)
    letters = [letter for letter in own.axes if letter in "zyx"]
    _, sizes, offsets = _along(own, letters)
    _, steps, firsts = _along(level, letters)
    units = [[info.units[info.axes.index(a)] for a in letters] for info in (level, own)]
    lengths, marks, zeros = _along(ruler, letters)
    is_bare = (marks == 1).all() and not zeros.any() and not any(units[0])
    if is_bare or (any(units[0]) and not any(units[1])):
        # The image may have been regridded too, from a source that is the field's equal.
        root = _along(image.root_at(0)[0].info(0), letters)
        count, size, start = root if (root[0] == lengths).all() else _along(own, letters)
        scale = count / lengths * size / marks
        steps = steps * scale
        firsts = (firsts - zeros + marks / 2) * scale - size / 2 + start
    else:
        scale = np.array(list(map(length_ratio, *units)))
        steps = steps * scale
        firsts = firsts * scale
    return _tidied(np.array([steps, firsts - offsets]) / sizes)


def _along(info: ArrayInfo, letters: Sequence[str]) -> NDArray[Any]:
    """Return the shape, the voxel size and the offset on these axes, as three rows."""
    axes = [info.axes.index(letter) for letter in letters]
    return np.take([info.shape, info.voxel_size, info.offset], axes, axis=1)


def _tidied(values: NDArray[Any]) -> NDArray[Any]:
    """Round off decimal metadata. A ratio that is off in its last bits would ask for more nodes."""
    return np.where(abs(values - (near := np.rint(values * 64) / 64)) < 1e-9, near, values)


def _value_ends(values: NDArray[Any]) -> tuple[float, float]:
    """Return the least and the greatest value, with NaN as 0, as the kernels take it."""
    if math.isnan(least := float(values.min())):
        return _value_ends(np.where(np.isnan(values), 0, values))
    return least, float(values.max())
