"""Memory for frames that has been touched before.

The first write to each page of a new array is a fault, and those of one frame can cost the GUI
thread 20 ms: ten times the copy itself.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape

_LEAST_BYTES, _MOST_BYTES = 2**20, 24 * 2**20
# The next frame of a zoom can have this many times the voxels.
_GROWTH = 4

# With no lock, since a finalizer may run anywhere.
_spares: deque[NDArray[np.uint8]] = deque(maxlen=2)


def zeros(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    count = math.prod(shape)
    spare = _take(count * dtype.itemsize) if count * dtype.itemsize >= _LEAST_BYTES else None
    if spare is None:
        return np.zeros(shape, dtype)
    # Every view of the result keeps this array alive, because its own base is not an array.
    flat = np.frombuffer(spare.data, dtype, count)
    weakref.finalize(flat, _spares.append, spare).atexit = False
    flat.fill(0)
    return flat.reshape(shape)


def prepare_for_next(frame_bytes: int) -> None:
    """Off the GUI thread."""
    # In two sizes only, so that most spares suit most frames.
    wanted = _MOST_BYTES // (_GROWTH if _GROWTH**2 * frame_bytes <= _MOST_BYTES else 1)
    is_pooled = _GROWTH * frame_bytes >= _LEAST_BYTES and frame_bytes <= _MOST_BYTES
    if is_pooled and not any(spare.nbytes >= wanted for spare in _spares.copy()):
        _spares.append(np.ones(wanted, np.uint8))


def _take(nbytes: int) -> NDArray[np.uint8] | None:
    with suppress(IndexError):
        for _ in range(len(_spares)):
            if (spare := _spares.popleft()).nbytes >= nbytes:
                return spare
            _spares.append(spare)
    return None
