"""Which plane each file of a folder is, going by the numbers in its name."""

from __future__ import annotations

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeAlias

from natsort import natsorted, ns

from chunkplan._formats.metadata import letter_for

SUFFIXES = (".tif", ".tiff", ".tf2", ".tf8", ".btf")
_WHOLE, _DECIMAL = re.compile(r"(\d+)"), re.compile(r"(\d+(?:\.\d+)?)")
_LETTERS = {"tp": "t", "tm": "t", "sk": "t", "w": "c", "chn": "c", "s": ""}
# Words before a number that tells images apart.
_PLACES = "pos position site field fov tile well series stage scene xy".split()  # noqa: SIM905
# Where theirs is the only number that varies, these may as well mean a slice or a frame.
_LIKELY_PLACES = "s f m r x y image".split()  # noqa: SIM905
# A step this much longer than most is a file that is missing, not a clock that jitters.
_GAP = Decimal("1.4")

Numbers: TypeAlias = tuple[Decimal, ...]


class FileSet(NamedTuple):
    """Files that make one image."""

    pattern: str
    """Their name, with # for each number that counts along an axis."""
    letters: tuple[str, ...]
    """One per axis; empty where the name does not say."""
    paths: dict[Numbers, Path]
    notes: tuple[str, ...] = ()

    @property
    def positions(self) -> list[list[Decimal]]:
        """The numbers along each axis."""
        return [sorted(set(column)) for column in zip(*self.paths, strict=True)]


def is_plane(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def naturally(paths: Sequence[Path]) -> list[Path]:
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def in_order(paths: Sequence[Path], pattern: str = "*", notes: tuple[str, ...] = ()) -> FileSet:
    """One axis, whatever the names."""
    return FileSet(pattern, ("",), {(Decimal(i),): path for i, path in enumerate(paths)}, notes)


def sets_of(paths: Sequence[Path], root: Path) -> list[FileSet]:
    """A dot between digits is a decimal point only if the numbers then come out even."""
    names = {path: path.relative_to(root).as_posix() for path in naturally(paths)}
    if any(re.search(r"\d\.\d", name) for name in names.values()):
        sets = _sets(names, _DECIMAL)
        if not any(each.notes for each in sets):
            return sets
    return _sets(names, _WHOLE)


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _sets(names: dict[Path, str], number: re.Pattern[str]) -> list[FileSet]:
    """Names that differ in more than their numbers belong to different images."""
    alike: dict[tuple[str, ...], dict[Path, Numbers]] = defaultdict(dict)
    for path, name in names.items():
        parts = number.split(stem_of(name))
        alike[tuple(text.lower() for text in parts[::2])][path] = tuple(map(Decimal, parts[1::2]))
    sets = []
    for texts, numbered in alike.items():
        paths = {numbers: path for path, numbers in numbered.items()}
        fields = _Fields(texts, list(paths))
        if len(paths) < len(numbered):
            pattern = _pattern(number, names[next(iter(numbered))], fields.varying)
            sets.append(in_order(list(numbered), pattern, ("Some files have the same number.",)))
            continue
        images: dict[Numbers, dict[Numbers, Path]] = defaultdict(dict)
        for numbers, path in sorted(paths.items()):
            images[_picked(numbers, fields.apart)][_picked(numbers, list(fields.letters))] = path
        wild = [field for field in fields.varying if field not in fields.apart]
        for found in images.values():
            pattern = _pattern(number, names[next(iter(found.values()))], wild)
            sets.append(_laid_out(pattern, tuple(fields.letters.values()), found))
    return sets


class _Fields:
    """What each number that varies is for. One after z, t or ch is an axis, and so is one other."""

    def __init__(self, texts: Sequence[str], names: list[Numbers]) -> None:
        self._names, self._counts = names, [len(set(each)) for each in zip(*names, strict=True)]
        self.varying = [field for field, count in enumerate(self._counts) if count > 1]
        words = ["".join(re.findall(r"([a-z]+)[^a-z]?$", text)) for text in texts]
        if words[:2] == ["r", "c"]:
            words[:2] = "well", "well"
        places = _PLACES + _LIKELY_PLACES * (len(self.varying) > 1)
        self.apart = [field for field in self.varying if words[field] in places]
        """Those that tell images apart."""
        named = {_letter(words[field]): field for field in self.varying if field not in self.apart}
        named.pop("", None)
        if {"t", "z"} <= named.keys() and self._is_told_by(named["t"], [named["z"]]):
            del named["t"]
        self.letters = {field: letter for letter, field in named.items()}
        others = self._needed([f for f in self.varying if f not in (*self.letters, *self.apart)])
        longest = max(others, key=lambda field: (self._counts[field], field), default=None)
        if longest is not None and ("z" not in named or self._is_counter(longest)):
            others.remove(longest)
            self.letters[longest] = ""
        self.apart += others

    def _needed(self, fields: list[int]) -> list[int]:
        """Without those that follow from the rest, as time stamps and running counters do."""

        def dispensability(field: int) -> tuple[bool, int, int]:
            column = sorted({numbers[field] for numbers in self._names})
            return len({b - a for a, b in itertools.pairwise(column)}) > 1, len(column), field

        known = [*self.letters, *self.apart]
        for field in sorted(fields, key=dispensability, reverse=True):
            rest = [each for each in fields if each != field]
            # A counter tells every number. That is no news of one that comes round again.
            runs = len(list(itertools.groupby(numbers[field] for numbers in self._names)))
            telling = [f for f in rest if runs == self._counts[field] or not self._is_counter(f)]
            if self._is_told_by(field, known + telling):
                fields = rest
        return fields

    def _is_counter(self, field: int) -> bool:
        return self._counts[field] == len(self._names)

    def _is_told_by(self, field: int, others: list[int]) -> bool:
        alone, together = ({_picked(n, f) for n in self._names} for f in (others, [*others, field]))
        return len(alone) == len(together)


def _laid_out(pattern: str, letters: tuple[str, ...], paths: dict[Numbers, Path]) -> FileSet:
    """Files are counted if an unnamed number runs on across the other axes, or starts again."""
    files, runs = FileSet(pattern, letters, paths), defaultdict(list)
    lines = files.positions
    for numbers in paths if letters[-1:] == ("",) else ():
        runs[numbers[:-1]].append(numbers[-1])
    runs_on = len(runs) > 1 and len(lines[-1]) == len(paths)
    starts_again = any(run != sorted(run) for run in runs.values()) and _gap(lines[-1])
    if runs_on or starts_again:
        lines = [*lines[:-1], *runs.values()]
        ranked = {
            (*others, Decimal(rank)): paths[(*others, number)]
            for others, run in runs.items()
            for rank, number in enumerate(run)
        }
        files = files._replace(paths=ranked)
    return files._replace(notes=tuple(dict.fromkeys(filter(None, map(_gap, lines)))))


def _gap(numbers: Sequence[Decimal]) -> str:
    steps = {(a, b): b - a for a, b in itertools.pairwise(numbers)}
    usual = statistics.median_low(steps.values()) if steps else 0
    for (before, after), step in steps.items():
        if step > _GAP * usual or step * _GAP < usual:
            return f"The files' numbers jump from {before} to {after}, but they are stacked evenly."
    return ""


def _picked(numbers: Numbers, fields: Sequence[int]) -> Numbers:
    return tuple(numbers[field] for field in fields)


def _letter(word: str) -> str:
    letter = _LETTERS.get(word, letter_for(word))
    return letter if letter in ("t", "c", "z") else ""


def _pattern(number: re.Pattern[str], name: str, fields: Sequence[int]) -> str:
    parts = number.split(name)
    return "".join("#" if i % 2 and i // 2 in fields else part for i, part in enumerate(parts))
