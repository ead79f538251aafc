"""The hashes behind stage keys, the kernel cache and an export's fingerprint."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SLAB_BYTES = 4 * 2**20
# Up to this size, a broadcast array equals its copy.
_MAX_REPEATED_BYTES = 16 * 2**20


def digest(*parts: object) -> str:
    """Hash values whose `repr` says everything about them."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def array_summary(array: NDArray[Any], check: Callable[[], None] = lambda: None) -> list[Any]:
    """By its content, however that lies in memory. It must hold no objects.

    Unfinished exports keep it, so its spelling must stay. `check` is called between slabs.
    """
    own = np.asarray(array)
    content = hashlib.sha256()
    if own.nbytes > _MAX_REPEATED_BYTES:
        own = own[tuple(slice(None if stride else 1) for stride in own.strides)]
    dtype = own.dtype.newbyteorder("<")
    for slab in slabs(np.atleast_1d(own)):
        check()
        content.update(np.ascontiguousarray(slab, dtype).reshape(-1).view(np.uint8).data)
    return [dtype.str, array.shape, own.shape, content.hexdigest()]


def slabs(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if not array.nbytes:
        return
    rows = _SLAB_BYTES // (array.nbytes // len(array))
    if rows or array.ndim == 1:
        for start in range(0, len(array), rows or 1):
            yield array[start : start + (rows or 1)]
    else:
        for row in array:
            yield from slabs(row)
