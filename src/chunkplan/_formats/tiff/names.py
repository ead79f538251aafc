"""Which plane each file of a folder is, going by the numbers in its name."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeAlias

from natsort import natsorted, ns

from chunkplan._formats.metadata import letter_for

SUFFIXES = (".tif", ".tiff", ".tf2", ".tf8", ".btf")
_DIGITS = r"\d+(?:\.\d+)?"
_NUMBER = re.compile(f"({_DIGITS})")
_LETTERS = {"tp": "t", "tm": "t", "stack": "t", "w": "c", "chn": "c", "s": ""}
# Words before a number that tells images apart. The short ones may also stand for slice or frame.
_PLACES = ("pos", "position", "site", "field", "fov", "tile", "well", "series")
_SHORT_PLACES = ("s", "f")

Numbers: TypeAlias = tuple[Decimal, ...]


class Files(NamedTuple):
    """Files that make one image."""

    pattern: str
    """Their name, with # for each number that counts along an axis."""
    letters: tuple[str, ...]
    """One per axis; empty where the name does not say."""
    positions: tuple[Sequence[Decimal], ...]
    """The numbers along each axis."""
    paths: dict[Numbers, Path]


def is_plane(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def in_order(paths: Sequence[Path]) -> Files:
    """One axis, whatever the names."""
    numbers = list(map(Decimal, range(len(paths))))
    return Files("*", ("",), (numbers,), {(n,): p for n, p in zip(numbers, paths, strict=True)})


def naturally(paths: Sequence[Path]) -> list[Path]:
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def matches(pattern: str, path: Path) -> bool:
    expression = _DIGITS.join(map(re.escape, _stem(pattern).split("#")))
    return re.fullmatch(expression, _stem(path.name), re.IGNORECASE) is not None


def sets_of(paths: Sequence[Path], root: Path) -> list[Files]:
    """Names that differ in more than their numbers belong to different images."""
    alike: dict[tuple[str, ...], dict[Numbers, Path]] = defaultdict(dict)
    for path in naturally(paths):
        parts = _NUMBER.split(_stem(path.relative_to(root).as_posix()))
        alike[tuple(word.lower() for word in parts[::2])][tuple(map(Decimal, parts[1::2]))] = path
    if sum(map(len, alike.values())) < len(paths):
        return [in_order(naturally(paths))]
    return [files for texts, named in alike.items() for files in _split(texts, named, root)]


def is_even(numbers: Sequence[Decimal]) -> bool:
    return len({b - a for a, b in itertools.pairwise(numbers)}) <= 1


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _split(texts: Sequence[str], paths: dict[Numbers, Path], root: Path) -> list[Files]:
    """A number after z, t or ch counts along that axis, and so may one other."""
    columns = [sorted(set(column)) for column in zip(*paths, strict=True)]
    varying = [field for field, column in enumerate(columns) if len(column) > 1]
    words = {field: "".join(re.findall(r"([a-z]+)[^a-z]?$", texts[field])) for field in varying}
    named = {_letter(words[field]): field for field in varying if _letter(words[field])}
    letters = {field: letter for letter, field in named.items()}
    apart = _needed(
        [field for field in varying if field not in letters], list(letters), list(paths)
    )
    places = _PLACES + _SHORT_PLACES * (len(apart) + len(letters) > 1)
    if "z" not in named and (free := [field for field in apart if words[field] not in places]):
        apart.remove(free[-1])
        letters[free[-1]] = ""
    images: dict[Numbers, dict[Numbers, Path]] = defaultdict(dict)
    for numbers, path in sorted(paths.items()):
        images[_picked(numbers, apart)][_picked(numbers, list(letters))] = path
    wild, sets = [field for field in varying if field not in apart], []
    for found in images.values():
        found = _ranked(found) if "" in letters.values() else found
        positions = tuple(sorted(set(column)) for column in zip(*found, strict=True))
        pattern = _pattern(next(iter(found.values())).relative_to(root), wild)
        sets.append(Files(pattern, tuple(letters.values()), positions, found))
    return sets


def _needed(fields: list[int], named: list[int], names: list[Numbers]) -> list[int]:
    """Without those that follow from the rest, as time stamps and running counters do."""

    def dispensability(field: int) -> tuple[bool, int, int]:
        column = sorted({numbers[field] for numbers in names})
        return not is_even(column), len(column), field

    for field in sorted(fields, key=dispensability, reverse=True):
        rest = [each for each in fields if each != field]
        if len({_picked(numbers, rest + named) for numbers in names}) == len(names):
            fields = rest
    return fields


def _ranked(paths: dict[Numbers, Path]) -> dict[Numbers, Path]:
    """Count the files if the last number runs on across the other axes, or starts again."""
    runs: dict[Numbers, list[Numbers]] = defaultdict(list)
    for numbers in paths:
        runs[numbers[:-1]].append(numbers)
    column = sorted({numbers[-1] for numbers in paths})
    is_shared = len(runs) == 1 or len(column) < len(paths)
    if is_shared and (is_even(column) or all(run == sorted(run) for run in runs.values())):
        return paths
    return {
        (*others, Decimal(rank)): paths[numbers]
        for others, run in runs.items()
        for rank, numbers in enumerate(run)
    }


def _picked(numbers: Numbers, fields: Sequence[int]) -> Numbers:
    return tuple(numbers[field] for field in fields)


def _letter(word: str) -> str:
    letter = _LETTERS.get(word, letter_for(word))
    return letter if letter in ("t", "c", "z") else ""


def _pattern(path: Path, fields: Sequence[int]) -> str:
    parts = _NUMBER.split(path.as_posix())
    return "".join("#" if i % 2 and i // 2 in fields else part for i, part in enumerate(parts))
