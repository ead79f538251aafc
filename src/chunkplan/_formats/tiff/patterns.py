"""Globs, in which # is a number and {a,b} is either word."""

from __future__ import annotations

import os
import re
from pathlib import Path

from chunkplan._errors import SourceError
from chunkplan._formats import address
from chunkplan._formats.tiff.names import is_plane, stem_of

BY_NUMBERS = "#numbers"
"""After a folder or a pattern, it asks for the stack that 0.1.0 made of them."""
_WILDCARDS = {"#": r"(?:\d+(?:\.\d+)?|#)", "*": ".*", "?": "."}


def stacked_by_numbers(target: object) -> str:
    path = address.local_path(target) if isinstance(target, str) else None
    if path is None or not (os.path.isdir(path) or set(str(path)) & set("*?[#")):  # noqa: PTH112
        raise SourceError("it is no folder or pattern")
    return f"{path}/{BY_NUMBERS}"


def matching(folder: Path, pattern: str) -> list[Path]:
    """Braces stand for themselves if they then match."""
    paths = _globbed(folder, pattern)
    if paths or not (match := re.fullmatch(r"(.*?)\{([^{}]*,[^{}]*)\}(.*)", pattern)):
        return paths
    each = (matching(folder, match[1] + word + match[3]) for word in match[2].split(","))
    return list(dict.fromkeys(path for found in each for path in found))


def _globbed(folder: Path, pattern: str) -> list[Path]:
    """Brackets that match nothing as a class stand for themselves."""
    stem = stem_of(pattern)
    # Windows programs write it in capitals.
    suffix = re.sub(r"[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", pattern[len(stem) :].lower())
    numbered = re.compile("".join(_WILDCARDS.get(each, re.escape(each)) for each in stem))
    for spelt in dict.fromkeys((stem, stem.replace("[", "[[]"))):
        paths = [
            path
            for path in filter(is_plane, folder.glob(re.sub(r"\*?#[#*]*", "*", spelt) + suffix))
            if "#" not in stem or numbered.fullmatch(stem_of(path.relative_to(folder).as_posix()))
        ]
        if paths:
            return paths
    return []
