"""What pathlib lacks."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_FORMAT = re.compile(
    r"\.(tiff?|btf|tf[28]|svs|qptiff|ndpi|lsm|stk|czi|nd2|lif|h5|hdf5?|he5|ims|nc|mat|n5|precomputed"
    r"|nii|nrrd|mh[ad]|dcm|mrc|raw|np[yz]|png|jpe?g|jp2|bmp|gif|svg|pdf|avi|mp4"
    r"|ozx|zip|tar|gz|xml|json|ya?ml|csv|parquet|zarr)$",
    re.IGNORECASE,
)


def expanded(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it leaves alone a name such as "~draft.tif", and cannot raise."""
    with contextlib.suppress(RuntimeError, ValueError):
        return Path(path).expanduser()
    return Path(path)


def promised_format(name: str) -> str | None:
    """The name's ending, if other programs would take it for a format's."""
    return match[0].lower() if (match := _FORMAT.search(name)) else None


def names_tiff(name: str) -> bool:
    return name.lower().endswith((".tif", ".tiff"))


def take_lock(file: IO[bytes]) -> bool:
    """Lock it until it is closed. False if its file system has no locks.

    If another holds the lock, it raises `BlockingIOError` or `PermissionError`.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise
    except OSError:
        return False
    return True


def has_locks(folder: Path) -> bool:
    """Some network drives have none. A folder that cannot be written to needs none either."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return take_lock(probe)
    return True


def replace_file(file: Path, content: bytes) -> None:
    """A crash leaves either the old file or the new."""
    with replacing(file) as stream:
        stream.write(content)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """Give a stream whose content takes the file's place, once all of it has been written."""
    if file.exists() and not (file.is_file() and os.access(file, os.W_OK)):
        raise OSError("it is read-only" if file.is_file() else "it is not a file")
    temporary = file.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        # There may be no earlier file, and some network drives have no modes.
        with contextlib.suppress(OSError):
            shutil.copymode(file, temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
