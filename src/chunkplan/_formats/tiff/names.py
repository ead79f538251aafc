"""Which plane each file of a folder is, going by the numbers in its name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from natsort import natsorted, ns

from chunkplan._formats.metadata import letter_for

SUFFIXES = (".tif", ".tiff", ".tf2", ".tf8", ".btf")
_NUMBER = re.compile(r"(\d+)")
_WORDS = {"tp": "t", "tm": "t", "w": "c", "chn": "c"}


class Files(NamedTuple):
    """Files that make one image."""

    pattern: str
    """Their name, with # for each number that counts along an axis."""
    letters: tuple[str, ...]
    """One per axis; empty where the name does not say."""
    positions: tuple[Sequence[int], ...]
    """The numbers along each axis."""
    paths: dict[tuple[int, ...], Path]


def is_plane(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def in_order(paths: Sequence[Path], pattern: str = "*") -> Files:
    """One axis, whatever the names."""
    return Files(pattern, ("",), (range(len(paths)),), {(i,): p for i, p in enumerate(paths)})


def naturally(paths: Sequence[Path]) -> list[Path]:
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def matches(pattern: str, path: Path) -> bool:
    expression = r"\d+".join(map(re.escape, _stem(pattern).split("#")))
    return re.fullmatch(expression, _stem(path.name), re.IGNORECASE) is not None


def sets_of(paths: Sequence[Path], root: Path) -> list[Files]:
    """Names that differ in more than their numbers belong to different images."""
    alike: dict[tuple[str, ...], dict[tuple[str, ...], Path]] = defaultdict(dict)
    for path in naturally(paths):
        parts = _NUMBER.split(_stem(path.relative_to(root).as_posix()))
        alike[tuple(word.lower() for word in parts[::2])][tuple(parts[1::2])] = path
    if sum(map(len, alike.values())) < len(paths) or len(alike) == len(paths):
        return [in_order(naturally(paths))]
    return [files for words, named in alike.items() for files in _split(words, named, root)]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _split(words: Sequence[str], paths: dict[tuple[str, ...], Path], root: Path) -> list[Files]:
    """A number after z, t or ch counts along that axis, and others tell images apart."""
    numbers = {digits: tuple(map(int, digits)) for digits in paths}
    counts = [len(set(column)) for column in zip(*numbers.values(), strict=True)]
    varying = [field for field, count in enumerate(counts) if count > 1]
    letters = {field: _letter(words[field]) for field in varying}
    if len(set(numbers.values())) < len(paths):
        return [in_order(list(paths.values()))]
    if unique := [field for field in varying if counts[field] == len(paths)]:
        # The rest follow from it, as a time stamp does from a frame's number.
        axes, apart = [next((field for field in unique if letters[field]), unique[0])], []
    else:
        axes = sorted({letter: field for field, letter in letters.items() if letter}.values())
        axes = axes or varying[-1:]
        apart = [field for field in varying if field not in axes]
    images: dict[tuple[int, ...], dict[tuple[int, ...], Path]] = defaultdict(dict)
    for digits, path in paths.items():
        own = numbers[digits]
        images[tuple(own[field] for field in apart)][tuple(own[field] for field in axes)] = path
    wild = [field for field in varying if field not in apart]
    return [
        Files(
            _pattern(next(iter(found.values())).relative_to(root), wild),
            tuple(letters[field] for field in axes),
            tuple(sorted(set(column)) for column in zip(*found, strict=True)),
            found,
        )
        for found in images.values()
    ]


def _letter(before: str) -> str:
    word = "".join(re.findall(r"([a-z]+)[^a-z]?$", before))
    letter = _WORDS.get(word) or letter_for(word)
    # In file names, s is a site or a series.
    return letter if letter in ("t", "c", "z") and word != "s" else ""


def _pattern(path: Path, fields: Sequence[int]) -> str:
    parts = _NUMBER.split(path.as_posix())
    return "".join("#" if i % 2 and i // 2 in fields else part for i, part in enumerate(parts))
