"""The int64 words that tell the CPU's kernels what to do. Strides count bytes.

A *plan* takes a program through a batch, tile by tile. `tiling.py` writes it and `sweep.py` follows
it. It is a header, a record for each axis (the batch's first), the position of each pass's record,
and those records.
"""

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

COUNTS, SLOTS, ADDRESSES = 0, 3, 4
"""A kernel's frame: its planes, rows and columns, the address of its slots, and that of each
array. Each array's strides follow: to the next plane, row and column, and along each direction."""

IS_ZERO, VOLUME = range(2)
"""A table of borders: how to pad, the volume's shape, and where each block starts in it."""
