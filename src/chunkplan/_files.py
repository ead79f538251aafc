"""What pathlib lacks."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it leaves alone a name such as "~draft.tif", and cannot raise."""
    with contextlib.suppress(RuntimeError, ValueError):
        return Path(path).expanduser()
    return Path(path)


def replace_file(file: Path, content: bytes) -> None:
    """A crash leaves either the old file or the new."""
    if file.exists() and not (file.is_file() and os.access(file, os.W_OK)):
        raise OSError("it is read-only" if file.is_file() else "it is not a file")
    temporary = file.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        # There may be no earlier file, and some network drives have no modes.
        with contextlib.suppress(OSError):
            shutil.copymode(file, temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
