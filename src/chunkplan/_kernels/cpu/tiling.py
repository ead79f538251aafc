"""Plan a program's way through a batch of any size, in tiles that fit the processor's cache.

All passes take their turn on one tile before the next, and hand their results on in scratch
memory. Tiles slide along the rows' axis first. Each scratch buffer keeps the rows that the next
tile shares with it, so only the margins on other axes are computed twice.

A *plan* is int64 words, which the kernel in `sweep.py` follows: a `Header`, an `AxisRecord` for
each axis, the position of each pass's record, and those records. The batch axis comes first in
every shape here, and strides count bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape
from chunkplan._kernels.program import Pass, Program, Template
from chunkplan._kernels.render import rounded_up

MAX_LANES = 64
"""A vector may read this many voxels of a row that has fewer."""
PATCH_ROWS = 4
LINE_BYTES = 64
_TILE_VOXELS = 2**15
_MIN_ROWS = 8
_MIN_COLUMNS = 1024
_MAX_COLUMNS = 2048
# A tile is this many times as long as the margin that it computes twice.
_SIDE_PER_MARGIN = 8

# A pass's kernel is given a *frame*: its planes, rows and columns, the address of its slots, and
# that of each array. Each array's strides follow: to the next plane, row and column, and along
# each direction.
COUNTS = 0
SLOTS = 3
ADDRESSES = 4


class Header(NamedTuple):
    axes: int
    passes: int
    tiles: int
    sliding: int
    """The axis that tiles move along first. The words after it are the sweep's variables."""
    keeps: int = 0
    calls: int = 0
    call: int = 0


class AxisRecord(NamedTuple):
    """An axis of the result. Each of its tiles is `step` long, but for the last."""

    side: int
    step: int
    tiles: int
    period: int
    """How many tiles in all go by before the next on this axis."""
    start: int = 0
    extent: int = 0
    """The sweep keeps the current tile in `start` and `extent`."""


class PassRecord(NamedTuple):
    """A pass. An `ArrayRecord` for each array follows, the target first, and then its loops."""

    kernel: int
    arrays: int
    loops: int
    frame: int
    """`frame` and `pads` are positions in the plan."""
    kept_bytes: int
    """The end of the target, which the next tile starts with."""
    slab_bytes: int
    """What the target has for each voxel of the sliding axis."""
    padded_bytes: int = 0
    """The size of the target, if it is padded at the volume's borders."""
    pads: int = 0
    pads_zeros: int = 0


class ArrayRecord(NamedTuple):
    buffer: int
    origin: int
    moves: int
    """Whether the array moves with the tile, as all but scratch does."""


class LoopRecord(NamedTuple):
    """A loop of ``(extent + span) * scale`` turns. A pass's last three are its kernel's own."""

    axis: int
    span: int
    scale: int
    strides: Shape
    """A word for each array."""


class PadRecord(NamedTuple):
    """An axis of a padded target."""

    margin: int
    length: int
    stride: int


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
            self.offsets.append(self.offsets[-1] + rounded_up(size, LINE_BYTES))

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
        """Cut an axis into tiles of about `side`, in whole units. The last takes the rest."""
        length = self._result[axis]
        count = -(-length // max(side, unit))
        self._steps[axis] = min(rounded_up(-(-length // count), unit), length)
        left = length % self._steps[axis]
        self._extents[axis] = self._steps[axis] + left * (left < unit)

    def _scratch_shape(self, buffer: int) -> Shape:
        shape = [side + 2 * m for side, m in zip(self._extents, self._margins[buffer], strict=True)]
        if math.prod(shape[self._column :]) > MAX_LANES:
            # Each row then starts a cache line.
            size = self._program.dtypes[buffer].itemsize * math.prod(shape[self._column + 1 :])
            unit = LINE_BYTES // math.gcd(size, LINE_BYTES)
            shape[self._column] = rounded_up(shape[self._column], unit)
        return tuple(shape)

    def _scratch_strides(self, buffer: int) -> Shape:
        """Make the sliding axis the outermost, so that the rows to keep lie together."""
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
        """Make the plan, from the inputs' and the result's strides and each pass's two addresses.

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
            words += self._pass(number, loops, strides, len(words), kernels[number], slots[number])
            if any(buffer < program.inputs for buffer in each.buffers):
                overreads |= self._least_turns(loops[-1]) < MAX_LANES
        return np.array(words, np.int64), overreads

    def _header(self) -> list[int]:
        """Return the header and the axes' records."""
        axes = range(len(self._result))
        records = {}
        tiles = 1
        # Going through the planes of one column of tiles finds their halo still in the cache.
        for axis in sorted(axes, key=lambda a: (a != self._sliding, not 0 < a < self._column, -a)):
            count = 1 + -(-(self._result[axis] - self._extents[axis]) // self._steps[axis])
            records[axis] = AxisRecord(self._result[axis], self._steps[axis], count, tiles)
            tiles *= count
        header = Header(len(axes), len(self._program.passes), tiles, self._sliding)
        return [*header, *(word for axis in axes for word in records[axis])]

    def _least_turns(self, loop: LoopRecord) -> int:
        length = self._result[loop.axis]
        step = self._steps[loop.axis]
        last = length % step if self._extents[loop.axis] == step else 0
        span = 0 if loop.axis == self._sliding and step < length else loop.span
        return ((last or step) + span) * loop.scale

    def _walking(self, buffer: int, strides: Sequence[Shape]) -> Shape:
        """Return a buffer's strides from one of a pass's voxels to the next."""
        if buffer:
            return strides[buffer]
        return tuple(map(int.__mul__, strides[0], (1, *self._program.factors)))

    def _loops(self, each: Pass, target: int, strides: Sequence[Shape]) -> list[LoopRecord]:
        """Return a loop for each axis, but joined wherever every array runs on unbroken."""
        arrays = [self._walking(buffer, strides) for buffer in (target, *each.buffers)]
        along = {read.axes[0] + 1 for read in each.reads if len(read.axes) == 1 and read.reach[0]}
        patched = along.pop() if len(along) == 1 else None
        loops: list[LoopRecord] = []
        for axis in reversed(range(len(self._result))):
            loop = LoopRecord(
                axis, 2 * self._margins[target][axis], 1, tuple(a[axis] for a in arrays)
            )
            if self._result[axis] + loop.span == 1:
                if loops:
                    continue
                fixed = (column_stride(each.template, i) for i in range(len(arrays)))
                own = (a if b is None else b for a, b in zip(loop.strides, fixed, strict=True))
                loop = loop._replace(strides=tuple(own))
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

    def _pass(
        self,
        number: int,
        loops: list[LoopRecord],
        strides: Sequence[Shape],
        position: int,
        kernel: int,
        slots: int,
    ) -> list[int]:
        """Return a pass's records and its frame, which will start at `position` in the plan."""
        program = self._program
        each = program.passes[number]
        target = program.inputs + number
        buffers = (target, *each.buffers)
        position += len(PassRecord._fields)
        words: list[int] = []
        for buffer in buffers:
            spare = map(int.__sub__, self._margins[buffer], self._margins[target])
            origin = sum(map(int.__mul__, spare, self._walking(buffer, strides)))
            words += ArrayRecord(buffer, origin, moves=buffer not in self.scratch)
        for loop in loops:
            words += [loop.axis, loop.span, loop.scale, *loop.strides]
        slab = strides[target][self._sliding] if target in self.scratch else 0
        kept = 2 * self._margins[target][self._sliding] * slab
        record = PassRecord(kernel, len(buffers), len(loops), position + len(words), kept, slab)
        words += [1, 1, 1, slots, *[0] * len(buffers)]
        own = [*[(0,) * len(buffers)] * 2, *(loop.strides for loop in loops)][-3:]
        for i, axes in enumerate(((), *(read.axes for read in each.reads))):
            words += [loop[i] for loop in own] + [strides[buffers[i]][axis + 1] for axis in axes]
        if target in program.padded:
            shape = self._shapes[target]
            record = record._replace(
                padded_bytes=math.prod(shape) * program.dtypes[target].itemsize,
                pads=position + len(words),
                pads_zeros=program.padded[target],
            )
            for axis in map(PadRecord, self._margins[target], shape, strides[target]):
                words += axis
        return [*record, *words]


def column_stride(template: Template, array: int) -> int | None:
    """Return the stride that a kernel assumes, or None if it reads one. Array 0 is the target."""
    if array == 0:
        return 0 if template.is_reduction else template.root.dtype.itemsize
    operand = template.operands[array - 1]
    if operand.is_paired:
        return 2 * operand.dtype.itemsize
    return None if operand.is_strided else operand.dtype.itemsize


def packed_slots(each: Pass) -> NDArray[np.int64]:
    """Return a word for each slot, which is its value or its table's position, and the tables."""
    words = np.zeros(len(each.values), np.int64)
    for number, slot in enumerate(each.template.slots):
        if slot.is_table:
            words[number] = len(words)
            words = np.append(words, each.words_of(number))
        else:
            (words[number],) = each.words_of(number)
    return words
