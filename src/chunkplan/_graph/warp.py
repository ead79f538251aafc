"""The stage that resamples its input along a field. What it reads depends on the field's values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices import (
    CPU,
    Array,
    Chunk,
    Gathering,
    Retry,
    Session,
    gpus_have,
    on_host,
)
from chunkplan._devices.warping import Warping
from chunkplan._digest import digest
from chunkplan._errors import ChunkError, InputError, describe
from chunkplan._graph import tiling
from chunkplan._graph.align import level_for, nearest_stage, shrinks
from chunkplan._graph.detail import Detail
from chunkplan._graph.device_work import RoutineWork, device_key
from chunkplan._graph.displacement import Displacement, Part, component_axis
from chunkplan._graph.group import OpGroup, overlaps
from chunkplan._graph.kernel_op import stored_as
from chunkplan._graph.limits import MOST_BYTES_OVER_BUDGET, checked_sides
from chunkplan._graph.node import Builder, Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.stage import GuidedInput, Input, Stage
from chunkplan._graph.step import check_real
from chunkplan._graph.work import Batch, Lookup, Reach, Resources
from chunkplan._grid import ArrayInfo, Box, ChunkGrid, Index, Shape
from chunkplan._grid.box import intersect, slices_within, whole
from chunkplan._grid.info import spatial_axes, unchecked_replace
from chunkplan._kernels.arithmetic import real_for
from chunkplan._kernels.ir import FLOAT32, FLOAT64, DType
from chunkplan._wording import shape_text, size_text

# Memory is set aside for displacements that differ by this much within a chunk.
_USUAL_SPREAD = 12
# A chunk that would read more fails, unless its usual read is as large.
_MOST_READ_BYTES, _MOST_READ_SHARE, _MOST_READ_CHUNKS = 256 * 2**20, 1 / 2, 16_384
_REACHES_KEPT = 8192


class WarpNode(Node):
    def __init__(
        self, image: Node, op: Op, affine: NDArray[Any] | None, settings: Settings
    ) -> None:
        """The field is the op's further input, if it has one."""
        super().__init__()
        self.group, self.settings = OpGroup([op], settings, image.lineage), settings
        self.name, self.lineage, self.num_levels = op.name, self.group.lineage, image.num_levels
        self.inputs = (image, *settings.others_of(op).values())
        info, ndim = image.info(0), len(spatial_axes(image.info(0).axes))
        check_real(info, op.name)
        if not ndim:
            raise InputError(
                f"{op.name} needs a spatial axis, but the axes are {''.join(info.axes)}"
            )
        if overlaps(op) or op.buckets or op.pinned_level is not None:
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
            info, dtype=dtype, chunks=self._tile(info, tiling.tile_for(info, info.shape))
        )

    def _detail(self, level: int) -> Detail | None:
        return self.inputs[0].detail(level) and Detail.ROUGH

    def _tile(self, info: ArrayInfo, tile: Shape) -> Shape:
        """One time point and one channel at a time."""
        block = self.group.ops[0].block
        fixed = None if block is None else checked_sides(block, info.axes, "warp's block")
        tile = fixed or self.settings.chunks_for(info) or tile
        return tuple(side if a in "zyx" else 1 for a, side in zip(info.axes, tile, strict=True))

    def build(self, level: int, tile: Shape, builder: Builder) -> Stage:
        (image, *fields), resources = self.inputs, builder.resources
        info, finest, guide = image.info(level), image.info(0), None
        chunks, padding = self._tile(info, tile), self.settings.padding
        moves = Displacement(image, level, None, self._affine, padding)
        for field in fields:
            own = field.info(at := level_for(field, shrinks(info, finest)))
            moves = Displacement(image, level, (field, at), self._affine, padding)
            guide = builder.stage(field, at, tiling.tile_for(own, moves.field_extent(chunks)))
        # A field that is made from the image has chosen its chunks by now, for a deeper read.
        source = builder.stage(image, level, tile)

        if guide is not None and guide.key == source.key:
            # A field that warps itself is read in two ways, and so as two stages.
            guide = nearest_stage(guide, guide.info, {}, guide.grid.chunks)

        def work_with(chunks: Shape, source: Stage = source) -> WarpWork:
            return WarpWork(self, moves, source, guide, chunks, resources)

        if self.settings.chunks is None and self.group.ops[0].block is None:
            limit = min(int(resources.budget_bytes * tiling.TILE_SHARE), _MOST_READ_BYTES)
            chunks = tiling.shrunk(chunks, lambda each: work_with(each).usual_bytes, limit)
        source = builder.fitted(image, source, lambda each: work_with(chunks, each).usual_bytes)
        if (work := work_with(chunks, source)).block_bytes > MOST_BYTES_OVER_BUDGET:
            raise InputError(
                f"one block of {self.name} needs {size_text(work.block_bytes)}; its chunks are "
                f"{chunks}: use smaller ones, or an affine that shrinks less"
            )
        reads = [] if guide is None else [Input(guide, _FieldNodes(moves, whole(info.shape)))]
        return Stage(
            self.name, work.key, self.lineage, level, work.info, work.grid, work, reads, work.image
        )


class _FieldNodes(NamedTuple):
    moves: Displacement
    volume: Box

    def input_box(self, box: Box) -> Box:
        return self.moves.field_box(intersect(box, self.volume))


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
        self.usual_bytes = image.grid.most_touched(self.usual) * image.full_chunk_bytes
        self.max_bytes = _MOST_READ_BYTES
        self._reaches: dict[Index, Reach] = {}

    def input_box(self, box: Box, read: Callable[[Stage, Box], NDArray[Any]]) -> Box:
        """For any box of the result, given a way to read the field. It may overhang."""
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

    def nodes(self, chunk: Index, lookup: Lookup) -> list[Part]:
        """The field under a chunk, as it is held, in C order."""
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
        stored, wanted = self.stage.dtype, stored_as(self.stage.dtype)
        voxels = math.prod(map(int.__add__, shape, self.spare))
        return voxels * (stored.itemsize + wanted.itemsize * (stored != wanted))

    def _reach(self, chunk: Index, nodes: list[Part]) -> Reach:
        image = self.stage
        box = self._moves.image_box(self._grid.box(chunk), nodes, nearest=self.is_nearest)
        inside = intersect(box, whole(image.grid.shape))
        if all(map(int.__le__, box.shape, self.usual)):
            return Reach(inside, box, 0)
        span, size = image.covering(inside), self.block_bytes(box.shape)
        if span.size > _MOST_READ_CHUNKS or size + image.span_bytes(span) > self.max_bytes:
            raise ChunkError(
                f"the field scatters chunk {chunk} of {self._name}, level {image.level}, over "
                f"{shape_text(inside.shape)} voxels, which is too much to read at once; "
                "smooth or clip the field, or use smaller chunks"
            )
        return Reach(inside, box, size)


class WarpWork(RoutineWork):
    _routine: Warping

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
        voxel, is_nearest = stored_as(image.dtype), self.image.is_nearest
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
            self.usual_bytes += field.grid.most_touched(nodes) * field.full_chunk_bytes
        self.usual_bytes += self.block_bytes
        most = min(_MOST_READ_BYTES, int(resources.budget_bytes * _MOST_READ_SHARE))
        # The CPU's kernel counts a block's voxels in 32 bits.
        self.image.max_bytes = min(max(most, 2 * self.usual_bytes), 2**31 - 1)
        inputs = [image, *filter(None, [field])]
        key = digest([each.key for each in inputs], node.lineage, chunks)
        self.key = device_key(key, resources)
        super().__init__(self.key, node.name, resources, [all(gpus_have(s.dtype) for s in inputs)])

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

        moves, warping, layout = self._moves, self._routine, None
        boxes, reads = list(map(self.grid.box, chunks)), [reach.block for reach in reaches]
        nodes = boxes if self.field is None else list(map(moves.field_box, boxes))
        if session.device is CPU and (parts := self.image.nodes(chunks[0], batch.lookup)):
            fields, layout = parts[0][1], moves.layout_in_place(parts, warping.node)
        if self.field is None:
            fields = session.device.xp.full((len(boxes), 1), 0, warping.node)
        elif layout is None:
            fields = gathered(self.field, nodes, (0,) * len(self.field.axes), warping.node)
        images = gathered(self.image.stage, reads, self.image.spare, warping.voxel)
        shapes = [box.shape for box in boxes]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        layout = layout or moves.layout_of(fields.shape[1:])
        table = moves.table(boxes, reads, nodes, (shape, images.shape[1:]), layout)
        results = warping.run(session, table, images, fields).reshape(len(boxes), *shape)
        results = results.astype(self.info.dtype, copy=False)
        return session.split(
            results, shapes, is_ours=True, to_host=batch.to_host, stays=batch.stays
        )
