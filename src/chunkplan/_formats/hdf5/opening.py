"""Open an HDF5 file for one read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py

# The engine has its own. Without one, HDF5 reads just the wanted part of an uncompressed chunk.
_NO_CHUNK_CACHE = {"rdcc_nbytes": 0}


def opened(path: Path) -> Any:
    """Files are open only while they are read, so that others can lock or replace them."""
    try:
        return h5py.File(path, "r", **_NO_CHUNK_CACHE)
    except OSError as error:
        if "lock" not in str(error):
            raise
    # Network drives often have no locks.
    return h5py.File(path, "r", locking=False, **_NO_CHUNK_CACHE)
