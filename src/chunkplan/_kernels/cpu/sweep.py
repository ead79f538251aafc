"""The kernel that follows a plan, and so runs a whole program in one call. See `words.py`."""

from typing import Any

from numba import int64, njit

from chunkplan._kernels.cpu import words as w
from chunkplan._kernels.cpu.memory import clear, launch, move, pointer


@njit(inline="always")
def _pad(target: Any, size: Any, axes: Any, pads: Any, count: Any, borders: Any) -> None:
    """Overwrite what is outside the volume, one axis after another."""
    place = w.VOLUME + count * (1 + axes[w.START])
    for axis in range(1, count):
        length = pads[axis * w.PAD_WORDS + w.LENGTH]
        stride = pads[axis * w.PAD_WORDS + w.STRIDE]
        margin = pads[axis * w.PAD_WORDS + w.MARGIN]
        first = margin - borders[place + axis] - axes[axis * w.AXIS_WORDS + w.START]
        last = first + borders[w.VOLUME + axis] - 1
        used = axes[axis * w.AXIS_WORDS + w.EXTENT] + 2 * margin
        # A tile that is all outside gives nothing that is kept.
        index = 0 if first < used and last >= 0 else used
        while index < used:
            if first <= index <= last:
                index = last + 1
                continue
            row = target
            while row < target + size:
                if borders[w.IS_ZERO]:
                    clear(row + index * stride, stride)
                else:
                    edge = first if index < first else last
                    move(row + index * stride, row + edge * stride, stride)
                row += length * stride
            index += 1


def run(address: int, buffers: int, table: int, unused: int) -> None:
    """At `buffers` is each buffer's address. `table` is that of the borders, or 0."""
    plan = pointer(address, int64)
    axes = pointer(address + 8 * w.HEADER_WORDS, int64)
    addresses = pointer(buffers, int64)
    borders = pointer(table, int64)
    count = plan[w.AXES]
    sliding = axes[w.ORDER]
    step = axes[sliding * w.AXIS_WORDS + w.STEP]
    carries = 0
    while carries < count:
        for axis in range(count):
            own = axis * w.AXIS_WORDS
            left = axes[own + w.SIDE] - axes[own + w.START]
            axes[own + w.EXTENT] = left if left <= axes[own + w.MAX_EXTENT] else axes[own + w.STEP]
        before = axes[sliding * w.AXIS_WORDS + w.START] - step
        keeps = before >= 0
        if table:
            # A tile that began outside the volume may not have reached the edge that pads it.
            keeps &= before + borders[w.VOLUME + count * (1 + axes[w.START]) + sliding] >= 0
        position = w.HEADER_WORDS + count * w.AXIS_WORDS
        for _ in range(plan[w.PASSES]):
            each = pointer(address + 8 * position, int64)
            frame = pointer(address + 8 * each[w.FRAME], int64)
            arrays = each[w.ARRAYS]
            outer = each[w.LOOPS] - 3
            target = addresses[each[w.PASS_WORDS + w.BUFFER]]
            if keeps:
                move(target, target + step * each[w.SLAB_BYTES], each[w.KEPT_BYTES])
            call = 0
            calls = 1
            while call < calls:
                for i in range(arrays):
                    array = w.PASS_WORDS + i * w.ARRAY_WORDS
                    frame[w.ADDRESSES + i] = (
                        addresses[each[array + w.BUFFER]] + each[array + w.ORIGIN]
                    )
                calls = 1
                for level in range(outer + 3):
                    loop = w.PASS_WORDS + arrays * w.ARRAY_WORDS + level * (w.STRIDES + arrays)
                    own = each[loop + w.AXIS] * w.AXIS_WORDS
                    scale = each[loop + w.SCALE]
                    turns = (axes[own + w.EXTENT] + each[loop + w.SPAN]) * scale
                    turn = 0
                    if keeps and each[loop + w.AXIS] == sliding:
                        turn = each[loop + w.SPAN] * scale
                        turns -= turn
                    if level >= outer:
                        frame[w.COUNTS + level - outer] = turns
                    elif turns > 1:
                        turn += call // calls % turns
                        calls *= turns
                    for i in range(arrays):
                        moves = each[w.PASS_WORDS + i * w.ARRAY_WORDS + w.MOVES]
                        offset = turn + moves * axes[own + w.START] * scale
                        frame[w.ADDRESSES + i] += offset * each[loop + w.STRIDES + i]
                launch(each[w.KERNEL], address + 8 * each[w.FRAME])
                call += 1
            if table and each[w.PADDED_BYTES]:
                pads = pointer(address + 8 * each[w.PADS], int64)
                _pad(target, each[w.PADDED_BYTES], axes, pads, count, borders)
            position = each[w.NEXT]
        carries = 0
        while carries < count:
            own = axes[carries * w.AXIS_WORDS + w.ORDER] * w.AXIS_WORDS
            axes[own + w.START] += axes[own + w.EXTENT]
            if axes[own + w.START] < axes[own + w.SIDE]:
                break
            axes[own + w.START] = 0
            carries += 1
