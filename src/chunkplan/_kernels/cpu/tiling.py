"""Plan a program's way through a batch of any size, in tiles that fit the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.program import Pass, Program

# --- The int64 words that tell the CPU's kernels what to do. Strides count bytes.
#
# A *plan* takes a program through a batch, tile by tile. `tiling.py` writes it and `sweep.py`
# follows it. It is a header, a record for each axis (the batch's first), the position of each
# pass's record, and those records.

MAX_LANES = 64
"""A vector may read this many voxels of a row that has fewer."""
PATCH_ROWS = 4

AXES, PASSES, TILES, SLIDING, KEEPS, CALLS, CALL, HEADER_WORDS = range(8)
"""Tiles move along the axis `SLIDING` first. The last three are the kernel's variables."""

SIDE, STEP, COUNT, PERIOD, START, EXTENT, AXIS_WORDS = range(7)
"""An axis of the result. It has `COUNT` tiles, each `STEP` long but the last, and the next
comes after `PERIOD` tiles in all. The current tile is at `START`, with an `EXTENT`."""

KERNEL, ARRAYS, LOOPS, FRAME, KEPT_BYTES, SLAB_BYTES = range(6)
PADDED_BYTES, PADS, PADS_ZEROS, PASS_WORDS = range(6, 10)
"""A pass. `FRAME` and `PADS` are positions in the plan. Its target keeps its last `KEPT_BYTES` for
the next tile, and has `SLAB_BYTES` for each voxel of the sliding axis. If the target is padded at
the volume's borders, `PADDED_BYTES` is its size, and `PADS_ZEROS` overrides how. A record for each
array follows, the target first, and then one for each loop, the outermost first."""

BUFFER, ORIGIN, MOVES, ARRAY_WORDS = range(4)
"""An array of a pass. It `MOVES` with the tile, unless it is scratch."""

AXIS, SPAN, SCALE, STRIDES = range(4)
"""A loop has ``(extent + SPAN) * SCALE`` turns, and a stride for each array. The last three are
the kernel's own."""

MARGIN, LENGTH, STRIDE, PAD_WORDS = range(4)
"""An axis of a padded target."""

COUNTS = 0
SLOTS = 3
ADDRESSES = 4
"""A kernel's frame: its planes, rows and columns, the address of its slots, and that of each
array. Each array's strides follow: to the next plane, row and column, and along each direction."""

IS_ZERO, VOLUME = range(2)
"""A table of borders: how to pad, the volume's shape, and where each block starts in it."""


# --- Plan a program's way through a batch of any size, in tiles that fit the cache.
#
# All passes take their turn on one tile before the next, and hand their results on in scratch
# memory. Tiles slide along the rows' axis first. Each scratch buffer keeps the rows that the next
# tile shares with it, so only the margins on other axes are computed twice.
#
# The batch axis comes first in every shape here, and strides count bytes.

LINE_BYTES = 64
_TILE_VOXELS = 2**15
_MIN_ROWS = 8
_MIN_COLUMNS = 1024
_MAX_COLUMNS = 2048
# A tile is this many times as long as the margin that it computes twice.
_SIDE_PER_MARGIN = 8


class _Loop(NamedTuple):
    axis: int
    span: int
    scale: int
    strides: Shape


class Tiling:
    """The tiles for one shape of result, and the scratch buffers that they need."""

    def __init__(self, program: Program, result: Shape) -> None:
        self._program = program
        self._result = result
        self._margins = [(0, *margin) for margin in program.margins]
        self.scratch = range(program.inputs, len(program.dtypes) - 1)
        """The buffers that lie in scratch memory."""
        self._choose_tile()
        self._shapes = {buffer: self._scratch_shape(buffer) for buffer in self.scratch}
        self.offsets = [0]
        """Where each starts, and then where the last one ends."""
        for buffer in self.scratch:
            size = (math.prod(self._shapes[buffer]) + MAX_LANES) * program.dtypes[buffer].itemsize
            self.offsets.append(self.offsets[-1] + _rounded_up(size, LINE_BYTES))

    def _choose_tile(self) -> None:
        result = self._result
        halo = [max(each) for each in zip(*self._margins, strict=True)]
        self._column = len(result) - 1
        """Rows too short to fill a vector are joined to the axes before them, back to this one."""
        while self._column > 1 and math.prod(result[self._column :]) < MAX_LANES:
            if halo[self._column]:
                break
            self._column -= 1
        self._sliding = self._column - 1
        self._steps = list(result)
        self._extents = list(result)
        if not self.scratch and not any(halo):
            return
        for axis in range(self._sliding):
            side = max(self._least_side(axis), PATCH_ROWS if halo[axis] else 1)
            self._cut(axis, side, PATCH_ROWS if halo[axis] else 1)
        planes = math.prod(self._extents[: self._sliding])
        inner = math.prod(result[self._column + 1 :])
        columns = min(max(_TILE_VOXELS // (planes * _MIN_ROWS), _MIN_COLUMNS), _MAX_COLUMNS)
        self._cut(self._column, max(columns // inner, self._least_side(self._column)), MAX_LANES)
        rows = max(_TILE_VOXELS // (planes * inner * self._steps[self._column]), _MIN_ROWS)
        if self._sliding:
            self._cut(self._sliding, rows, PATCH_ROWS)
        else:
            self._cut(0, 1, 1)

    def _least_side(self, axis: int) -> int:
        return _SIDE_PER_MARGIN * max((self._margins[b][axis] for b in self.scratch), default=0)

    def _cut(self, axis: int, side: int, unit: int) -> None:
        """Into tiles of about `side`, in whole units. The last one takes what is less than one."""
        length = self._result[axis]
        count = -(-length // max(side, unit))
        self._steps[axis] = min(_rounded_up(-(-length // count), unit), length)
        left = length % self._steps[axis]
        self._extents[axis] = self._steps[axis] + left * (left < unit)

    def _scratch_shape(self, buffer: int) -> Shape:
        shape = [side + 2 * m for side, m in zip(self._extents, self._margins[buffer], strict=True)]
        if math.prod(shape[self._column :]) > MAX_LANES:
            # Each row then starts a cache line.
            size = self._program.dtypes[buffer].itemsize * math.prod(shape[self._column + 1 :])
            unit = LINE_BYTES // math.gcd(size, LINE_BYTES)
            shape[self._column] = _rounded_up(shape[self._column], unit)
        return tuple(shape)

    def _scratch_strides(self, buffer: int) -> Shape:
        """The sliding axis is the outermost, so that the rows to keep lie together."""
        shape = self._shapes[buffer]
        strides = [0] * len(shape)
        stride = self._program.dtypes[buffer].itemsize
        for axis in sorted(range(len(shape)), key=lambda axis: (axis == self._sliding, -axis)):
            strides[axis] = stride
            stride *= shape[axis]
        return tuple(strides)

    def plan(
        self, inputs: Sequence[Shape], out: Shape, kernels: Sequence[int], slots: Sequence[int]
    ) -> tuple[NDArray[np.int64], bool]:
        """From the strides of the inputs and the result, and each pass's two addresses.

        It also says whether an input has rows so short that a vector may read past its end.
        """
        program = self._program
        strides = [*inputs, *map(self._scratch_strides, self.scratch), out]
        words = self._header()
        positions = len(words)
        words += [0] * len(program.passes)
        overreads = False
        for number, each in enumerate(program.passes):
            target = program.inputs + number
            loops = self._loops(each, target, strides)
            words[positions + number] = len(words)
            words += self._pass(
                each, target, loops, strides, len(words), kernels[number], slots[number]
            )
            if any(buffer < program.inputs for buffer in each.buffers):
                overreads |= self._least_turns(loops[-1]) < MAX_LANES
        return np.array(words, np.int64), overreads

    def _header(self) -> list[int]:
        """With the axes' records."""
        axes = range(len(self._result))
        records = {}
        tiles = 1
        # Going through the planes of one column of tiles finds their halo still in the cache.
        for axis in sorted(axes, key=lambda a: (a != self._sliding, not 0 < a < self._column, -a)):
            count = 1 + -(-(self._result[axis] - self._extents[axis]) // self._steps[axis])
            records[axis] = [self._result[axis], self._steps[axis], count, tiles, 0, 0]
            tiles *= count
        header = [len(axes), len(self._program.passes), tiles, self._sliding, 0, 0, 0]
        return header + [word for axis in axes for word in records[axis]]

    def _least_turns(self, loop: _Loop) -> int:
        length = self._result[loop.axis]
        step = self._steps[loop.axis]
        last = length % step if self._extents[loop.axis] == step else 0
        span = 0 if loop.axis == self._sliding and step < length else loop.span
        return ((last or step) + span) * loop.scale

    def _walking(self, buffer: int, strides: Sequence[Shape]) -> Shape:
        """From one of a pass's voxels to the next."""
        if buffer:
            return strides[buffer]
        return tuple(map(int.__mul__, strides[0], (1, *self._program.factors)))

    def _loops(self, each: Pass, target: int, strides: Sequence[Shape]) -> list[_Loop]:
        """One for each axis, but joined wherever every array runs on unbroken."""
        arrays = [self._walking(buffer, strides) for buffer in (target, *each.buffers)]
        along = {read.axes[0] + 1 for read in each.reads if len(read.axes) == 1 and read.reach[0]}
        patched = along.pop() if len(along) == 1 else None
        loops: list[_Loop] = []
        for axis in reversed(range(len(self._result))):
            loop = _Loop(axis, 2 * self._margins[target][axis], 1, tuple(a[axis] for a in arrays))
            if self._result[axis] + loop.span == 1:
                if loops:
                    continue
                loop = loop._replace(strides=self._adjacent(each, loop.strides))
            if loops and self._steps[loops[0].axis] == self._result[loops[0].axis]:
                inner = loops[0]
                turns = (self._result[inner.axis] + inner.span) * inner.scale
                is_apart = patched in (axis, inner.axis) and axis < self._column
                if not is_apart and loop.strides == tuple(turns * s for s in inner.strides):
                    loops[0] = loop._replace(scale=turns, strides=inner.strides)
                    continue
            loops.insert(0, loop)
        *outer, columns = loops
        # The kernel takes the longest two, with the filter's own axis as its rows.
        outer.sort(key=lambda loop: (loop.axis == patched, self._steps[loop.axis] + loop.span > 1))
        return [*outer, columns]

    @staticmethod
    def _adjacent(each: Pass, strides: Shape) -> Shape:
        """What a kernel takes its columns' strides to be."""
        root = each.template.root
        return (
            root.dtype.itemsize * (root.op != "accumulate"),
            *(
                stride if o.is_strided and not o.is_paired else o.dtype.itemsize << o.is_paired
                for o, stride in zip(each.template.operands, strides[1:], strict=True)
            ),
        )

    def _pass(
        self,
        each: Pass,
        target: int,
        loops: list[_Loop],
        strides: Sequence[Shape],
        position: int,
        kernel: int,
        slots: int,
    ) -> list[int]:
        buffers = (target, *each.buffers)
        words = [0] * PASS_WORDS
        words[KERNEL] = kernel
        words[ARRAYS] = len(buffers)
        words[LOOPS] = len(loops)
        for buffer in buffers:
            spare = map(int.__sub__, self._margins[buffer], self._margins[target])
            origin = sum(map(int.__mul__, spare, self._walking(buffer, strides)))
            words += [buffer, origin, buffer not in self.scratch]
        for loop in loops:
            words += [loop.axis, loop.span, loop.scale, *loop.strides]
        words[FRAME] = position + len(words)
        words += [1, 1, 1, slots, *[0] * len(buffers)]
        own = [*[(0,) * len(buffers)] * 2, *(loop.strides for loop in loops)][-3:]
        for i, axes in enumerate(((), *(read.axes for read in each.reads))):
            words += [loop[i] for loop in own] + [strides[buffers[i]][axis + 1] for axis in axes]
        if target in self.scratch:
            slab = words[SLAB_BYTES] = strides[target][self._sliding]
            words[KEPT_BYTES] = 2 * self._margins[target][self._sliding] * slab
        if target in self._program.padded:
            shape = self._shapes[target]
            words[PADDED_BYTES] = math.prod(shape) * self._program.dtypes[target].itemsize
            words[PADS_ZEROS] = self._program.padded[target]
            words[PADS] = position + len(words)
            for axis in zip(self._margins[target], shape, strides[target], strict=True):
                words += axis
        return words


def packed_slots(each: Pass) -> NDArray[np.int64]:
    """A word for each slot: its value, or the position of its table."""
    slots = []
    tables = []
    end = len(each.values)
    for slot, value in zip(each.template.slots, each.values, strict=True):
        with np.errstate(over="ignore"):
            raw = np.asarray(value, slot.dtype).tobytes()
        packed = raw.ljust(_rounded_up(len(raw), 8), b"\0")
        slots.append(np.int64(end).tobytes() if slot.is_table else packed)
        if slot.is_table:
            tables.append(packed)
            end += len(packed) // 8
    return np.frombuffer(b"".join([*slots, *tables]), np.int64)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
