"""Globs, in which # is a number."""

from __future__ import annotations

import re
from pathlib import Path

from chunkplan._formats.tiff.names import is_plane, stem_of

_WILDCARDS = {"#": r"(?:\d+(?:\.\d+)?|#)", "*": ".*", "?": "."}


def matching(folder: Path, pattern: str) -> list[Path]:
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
