"""Memory for results, in huge pages where Linux offers them.

A result that is kept lands in fresh memory, and a fault per small page costs half as much as a
Gaussian. NumPy asks for huge pages too, but its arrays start and end in the middle of one.
"""

from __future__ import annotations

import functools
import math
import mmap
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._grid import Shape

_HUGE_PAGE_BYTES = 2 * 2**20


def empty_to_keep(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux" and size and not size % _HUGE_PAGE_BYTES and _has_huge_pages():
        with suppress(OSError):
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return np.frombuffer(pages, dtype).reshape(shape)
    return np.empty(shape, dtype)


@functools.cache
def _has_huge_pages() -> bool:
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False
