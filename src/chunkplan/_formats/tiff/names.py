"""Work out from their names which TIFF files make one image, and which plane each is."""

from __future__ import annotations

import itertools
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeAlias

from natsort import natsorted, ns

from chunkplan._errors import SourceError
from chunkplan._formats.metadata import letter_for
from chunkplan._formats.place import local_path

_SUFFIXES = (".tif", ".tiff", ".tf2", ".tf8", ".btf")
BY_NUMBERS = "#numbers"
"""After a folder or a pattern, it asks for the stack that 0.1.0 made of them."""
_WILDCARDS = {"#": r"(?:\d+(?:\.\d+)?|#)", "*": ".*", "?": "."}
_WHOLE = re.compile(r"(\d+)")
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?)")
_LETTERS = {"tp": "t", "tm": "t", "sk": "t", "w": "c", "chn": "c", "s": ""}
# Words before a number that tells images apart.
_PLACES = "pos position site field fov tile well series stage scene xy".split()  # noqa: SIM905
# Where theirs is the only number that varies, these may as well mean a slice or a frame.
_LIKELY_PLACES = "s f m r x y image".split()  # noqa: SIM905
# A step this much longer than most is a file that is missing, not a clock that jitters.
_GAP = Decimal("1.4")
_WELL = re.compile(r"(?<![A-Za-z\d])([A-P])(0[1-9]|1\d|2[0-4])(?![A-Za-z\d])")
# These rows' letters also stand for a channel, a field, an image, a plane and so on.
_DOUBTFUL_ROWS = set("CFIKLMNP")
_LASERS = "405|440|445|458|473|488|514|515|532|552|555|560|561|568|594|633|635|63[789]|64[027]|785"
_DYES = (
    r"dapi|hoechst|draq5|[em]?[bcgry]fp|m?cherry|td-?tomato|m?scarlet|m?venus|dsred|fitc|tritc|"
    r"te?x(?:as)?-?red|cy[2357]|(?:alexa|af|atto|opal)[ _-]?\d{3}|gcamp|phalloidin|bf|brightfield|"
    r"dic|phase|(?:far-?)?red|green|blue|cyan|magenta|yellow|nuclei|nucleus|membrane|actin|tubulin|"
    rf"(?<!\d)(?:{_LASERS})(?:[ _]?nm|(?=/))|ex_?\d{{3}}(?:_?em_?\d{{3}})?"
)
# It stands in for a dye's name, as no file's name has it.
_BLANK = "\0"
Numbers: TypeAlias = tuple[Decimal, ...]


class FileSet(NamedTuple):
    """The files that make one image, by their numbers along its axes."""

    pattern: str
    """Their name, with # for each number that counts along an axis."""
    letters: tuple[str, ...]
    """There is one for each axis. It is empty where the names do not say."""
    paths: dict[Numbers, Path]
    notes: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    is_well: bool = False
    by_numbers: bool = False
    """Whether it is stacked as 0.1.0 did, with no regard for wells, signs, dyes or recordings."""

    @property
    def positions(self) -> list[list[Decimal]]:
        """The numbers along each axis."""
        return [sorted(set(column)) for column in zip(*self.paths, strict=True)]


def sets_of(paths: Sequence[Path], root: Path, pattern: str = "") -> list[FileSet]:
    """Group files into images. A `pattern`'s {a,b} are channels, and its C# is no well."""
    names = _names(paths, root)
    has_wells = not re.search(r"(?<![A-Za-z])[A-P]#", pattern) and _has_wells(list(names.values()))
    dyes = _Dyes(names, pattern)
    sets = _evenest(dyes.numbered, has_wells=has_wells, signs=[True, False])
    return list(map(dyes.restored, sets))


def sets_by_numbers(paths: Sequence[Path], root: Path) -> list[FileSet]:
    sets = _evenest(_names(paths, root), has_wells=False, signs=[False])
    return [each._replace(by_numbers=True) for each in sets]


def acquisitions_of(paths: Sequence[Path], root: Path) -> list[FileSet] | None:
    """Group ScanImage's files, whose names end in the acquisition's and the file's number."""
    groups = defaultdict(list)
    for path, name in _names(paths, root).items():
        if not (match := re.fullmatch(r"(.*_\d{3,}_)\d{3,}(\.\w+)", name)):
            return None
        groups[f"{match[1]}#{match[2]}"].append(path)
    is_split = len(groups) < len(paths)
    return [in_order(each, pattern) for pattern, each in groups.items()] if is_split else None


def in_order(paths: Sequence[Path], pattern: str = "", notes: tuple[str, ...] = ()) -> FileSet:
    """Stack files along one axis, whatever their names. With no pattern, the user listed them."""
    return FileSet(pattern, ("",), {(Decimal(i),): path for i, path in enumerate(paths)}, notes)


def is_plane(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")


def naturally(paths: Sequence[Path]) -> list[Path]:
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_SUFFIXES) else name


def _names(paths: Sequence[Path], root: Path) -> dict[Path, str]:
    return {path: path.relative_to(root).as_posix() for path in naturally(paths)}


def _has_wells(names: Sequence[str]) -> bool:
    """Say whether names have wells. C01 and C02 are channels unless a plate is implied."""
    if not (wells := list(filter(None, map(_WELL.search, names)))):
        return False
    rows = {well[1] for well in wells}
    is_sampled = min(well[2] for well in wells) > "01"
    said = re.search(r"(?i)plate|well|(?<![a-z])(w|ch|channel)\d", wells[0].string)
    # A count from C00 is of channels, and one that goes on past A24 is of planes.
    ends = ("00", "25") if len(rows) == 1 else ("00",)
    is_count = any(wells[0][1] + end in name for name in names for end in ends)
    return not is_count and bool(len(rows) > 1 or rows - _DOUBTFUL_ROWS or is_sampled or said)


class _Dyes:
    """A `_Dyes` gives a channel's number to names that differ only in a word such as DAPI."""

    def __init__(self, names: dict[Path, str], pattern: str) -> None:
        given = ",".join(re.findall(r"\{([^{}]*,[^{}]*)\}", pattern)).split(",")
        longest_first = sorted(filter(None, given), key=len, reverse=True)
        words = "|".join([*map(re.escape, longest_first), _DYES])
        dye = re.compile(rf"(?i)(?<![a-z])(?:(?:w|ch)\d+[ _-]?)?(?:{words})(?![a-z])")
        self._found = {path: tuple(dye.findall(name)) for path, name in names.items()}
        blanked = {path: dye.sub(_BLANK, name) for path, name in names.items()}
        planes = defaultdict(list)
        for path, name in blanked.items():
            planes[name].append(self._found[path])
        usual = Counter(tuple(each) for each in planes.values() if each[0]).most_common(1)
        self._channels = usual[0][0] if usual and len(usual[0][0]) > 1 else ()
        self.numbered = {
            path: f"{_BLANK}ch{self._channels.index(found)}{_BLANK}_{blanked[path]}"
            if found in self._channels
            else names[path]
            for path, found in self._found.items()
        }

    def restored(self, files: FileSet) -> FileSet:
        """Put the words back in a set's pattern, and name its channels by them."""
        found = list(dict.fromkeys(self._found[path] for path in files.paths.values()))
        columns = [list(dict.fromkeys(column)) for column in zip(*found, strict=False)]
        pattern = re.sub(rf"^{_BLANK}ch[\d#]+{_BLANK}_", "", files.pattern)
        for words in columns:
            spelt = words[0] if len(words) == 1 else f"{{{','.join(words)}}}"
            pattern = pattern.replace(_BLANK, spelt, 1)
        names: list[str] = []
        varying = [place for place, words in enumerate(columns) if len(words) > 1]
        if "c" in files.letters and varying:
            axis = files.letters.index("c")
            words_at = {at[axis]: self._found[path] for at, path in files.paths.items()}
            names = [words_at[at][varying[-1]] for at in sorted(words_at)]
        names = [re.sub(r"(?i)^(w|ch)\d+[ _-]?(?=[a-z])", "", name) for name in names]
        return files._replace(pattern=pattern, channels=tuple(names))


def _evenest(names: dict[Path, str], *, has_wells: bool, signs: Sequence[bool]) -> list[FileSet]:
    """Take a dot for a decimal point, and a dash for a minus, if the steps are then even."""
    has_dots = any(re.search(r"\d\.\d", name) for name in names.values())
    has_dashes = any(re.search(r"-\d", name) for name in names.values())
    for is_signed in signs if has_dashes else [False]:
        for number in (_DECIMAL, _WHOLE) if has_dots else [_WHOLE]:
            sets = _sets(names, number, has_wells=has_wells, is_signed=is_signed)
            if not any(each.notes for each in sets):
                return sets
    return sets


def _sets(
    names: dict[Path, str], number: re.Pattern[str], *, has_wells: bool, is_signed: bool
) -> list[FileSet]:
    """Group the names that differ only in their numbers, and lay out each group's images."""
    alike: dict[tuple[str, ...], dict[Path, list[str]]] = defaultdict(dict)
    for path, name in names.items():
        parts = number.split(_stem(name).lower())
        alike[tuple(re.sub(r"[-+]$", "", t) if is_signed else t for t in parts[::2])][path] = parts
    sets = []
    for split in alike.values():
        first = next(iter(split))
        texts = split[first][::2]
        # A dash that every name has is no sign.
        signed = [
            field
            for field in range(len(texts) - 1)
            if is_signed and len({parts[2 * field] for parts in split.values()}) > 1
        ]
        texts = [text.rstrip("-+") if i in signed else text for i, text in enumerate(texts)]
        numbered = {path: _numbers(parts, signed) for path, parts in split.items()}
        paths = {numbers: path for path, numbers in numbered.items()}
        well = _WELL.search(names[first]) if has_wells else None
        place = well and len(number.findall(well.string[: well.start()]))
        fields = _Fields(texts, list(paths), place)
        if len(paths) < len(numbered):
            pattern = _pattern(number, names[first], fields.varying, signed)
            sets.append(in_order(list(numbered), pattern, ("Some files have the same number.",)))
            continue
        images: dict[Numbers, dict[Numbers, Path]] = defaultdict(dict)
        for numbers, path in sorted(paths.items()):
            images[_picked(numbers, fields.apart)][_picked(numbers, list(fields.letters))] = path
        wild = [field for field in fields.varying if field not in fields.apart]
        for found in images.values():
            pattern = _pattern(number, names[next(iter(found.values()))], wild, signed)
            files = _laid_out(pattern, tuple(fields.letters.values()), found)
            is_well = place in fields.apart or bool(well and len(alike) > 1)
            sets.append(files._replace(is_well=is_well))
    return sets


def _numbers(parts: Sequence[str], signed: Sequence[int]) -> Numbers:
    return tuple(
        -Decimal(digits) if field in signed and parts[2 * field].endswith("-") else Decimal(digits)
        for field, digits in enumerate(parts[1::2])
    )


class _Fields:
    """The role of each number that varies. One after z, t or ch is an axis, as is one other."""

    def __init__(self, texts: Sequence[str], names: list[Numbers], well: int | None) -> None:
        self._names = names
        self._counts = [len(set(each)) for each in zip(*names, strict=True)]
        self.varying = [field for field, count in enumerate(self._counts) if count > 1]
        words = ["".join(re.findall(r"([a-z]+)[^a-z]?$", text)) for text in texts]
        if words[:2] == ["r", "c"]:
            # Harmony's row, column, field and plane.
            words = ["well", "well", *("z" if word == "p" else word for word in words[2:])]
        if well is not None:
            words[well] = "well"
        places = _PLACES + _LIKELY_PLACES * (len(self.varying) > 1)
        self.apart = [field for field in self.varying if words[field] in places]
        """The fields that tell images apart."""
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
        """Drop the fields that follow from the rest, as time stamps and running counters do."""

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
    """Make a set. An unnamed number that runs on across other axes, or restarts, is a rank."""
    files = FileSet(pattern, letters, paths)
    runs = defaultdict(list)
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
    """Return a note if the numbers are not evenly spaced."""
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


def _pattern(
    number: re.Pattern[str], name: str, fields: Sequence[int], signed: Sequence[int]
) -> str:
    parts = number.split(name)
    for field in fields:
        # A # takes no sign.
        parts[2 * field + 1] = "*" if field in signed else "#"
        if field in signed:
            parts[2 * field] = parts[2 * field].rstrip("-+")
    return "".join(parts)


# Globs, in which # is a number and {a,b} is either word


def stacked_by_numbers(target: object) -> str:
    """Return the target that stacks a folder or a pattern as release 0.1.0 did."""
    path = local_path(target) if isinstance(target, str) else None
    if path is None or not (os.path.isdir(path) or set(str(path)) & set("*?[#")):  # noqa: PTH112
        raise SourceError("it is no folder or pattern")
    return f"{path}/{BY_NUMBERS}"


def matching(folder: Path, pattern: str) -> list[Path]:
    """Return the TIFF files that match a pattern. Braces that match as they are stay so."""
    paths = _globbed(folder, pattern)
    if paths or not (match := re.fullmatch(r"(.*?)\{([^{}]*,[^{}]*)\}(.*)", pattern)):
        return paths
    each = (matching(folder, match[1] + word + match[3]) for word in match[2].split(","))
    return list(dict.fromkeys(path for found in each for path in found))


def _globbed(folder: Path, pattern: str) -> list[Path]:
    """Glob, taking brackets as they are if they match nothing as a class."""
    stem = _stem(pattern)
    # Windows programs write it in capitals.
    suffix = re.sub(r"[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", pattern[len(stem) :].lower())
    numbered = re.compile("".join(_WILDCARDS.get(each, re.escape(each)) for each in stem))
    for spelt in dict.fromkeys((stem, stem.replace("[", "[[]"))):
        paths = [
            path
            for path in filter(is_plane, folder.glob(re.sub(r"\*?#[#*]*", "*", spelt) + suffix))
            if "#" not in stem or numbered.fullmatch(_stem(path.relative_to(folder).as_posix()))
        ]
        if paths:
            return paths
    return []
