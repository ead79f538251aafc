"""YAML as a tree of text with line numbers, within limits, and errors that name their line.

Only PyYAML's parser is used. It constructs nothing, and does not guess what ``no`` or ``010`` is.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from chunkplan._errors import Cancelled, ChunkplanError, InputError, SourceError, describe
from chunkplan._formats.place import MAX_CHARACTERS
from chunkplan._secrets import redacted

_MAX_QUOTED = 60
_MAX_DEPTH = 32
_MAX_VALUES = 20_000
_MAX_ALIASED_VALUES = 10_000
# An alias of a long text makes as much work as one of many values.
_CHARACTERS_PER_VALUE = 100
_NULLS = ("", "~", "null")
# With more digits, it would not fit a float.
_WHOLE = re.compile(r"[-+]?[0-9]{1,308}")
_REAL = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "nan": math.nan}
_WORDS |= {".nan": math.nan} | {
    sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", ".inf")
}
# As Python and the widget write them. "1,5" is left out: it may be a number.
_TUPLE = re.compile(r"\((.+)\)|([^,]+(?:, [^,]+)+)", re.DOTALL)
_HINTS = {
    "mapping values are not allowed": "check the indentation, and quote text that has ': ' in it",
    "escape": "put a Windows path in single quotes",
    "alphabetic or numeric": "quote text that starts with * or &",
    "character '`'": "remove the ``` lines around the recipe",
    "<block end>": "check the indentation",
    "could not find expected ':'": "write it as 'name: value', with a space after the colon",
}


@dataclass(frozen=True)
class Node:
    """A YAML value: text, a list or a mapping."""

    line: int
    value: str | list[Node] | dict[str, Item]
    is_plain: bool = False
    """Whether it is text without quotes, which may stand for a number or the like."""
    size: int = 1
    height: int = 0

    @property
    def is_null(self) -> bool:
        return self.is_plain and str(self.value).lower() in _NULLS

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return "empty" if self.is_null else quoted(self.value)
        return "a list" if isinstance(self.value, list) else "a mapping"


class Item(NamedTuple):
    """The value of a key in a mapping."""

    line: int
    """The line of its key."""
    node: Node
    has_plain_key: bool = True


def parse(text: str) -> Node:
    """Return the one document in a text, or raise a `Problem`."""
    import yaml

    text = _spaced(text)
    try:
        events = yaml.parse(text, yaml.SafeLoader)
        if next((e for e in events if isinstance(e, yaml.DocumentStartEvent)), None) is None:
            raise Problem(1, "it is empty")
        composer = _Composer(events)
        root = composer.node(next(events), 0)
        for event in events:
            if isinstance(event, yaml.NodeEvent) and not (more := composer.node(event, 0)).is_null:
                raise Problem(more.line, "a second document starts here; a file holds one recipe")
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Problem(line, f"it has the control character {chr(error.character)!r}") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error) from None
    except (ValueError, OverflowError) as error:  # The scanner's own, as for "\UFFFFFFFF".
        raise Problem(1, f"it is not valid YAML: {error}") from None
    return root


def meaning(text: str) -> Any:
    """Return what text without quotes stands for. Numbers are decimal, as in Python's `float`."""
    word = text.lower().replace("\N{MINUS SIGN}", "-")
    if word in _NULLS:
        return None
    if _WHOLE.fullmatch(word):
        return int(word)
    return float(word) if _REAL.fullmatch(word) else _WORDS.get(word, text)


def typed(text: str) -> Any:
    """Like `meaning`, but also read a tuple."""
    if match := _TUPLE.fullmatch(text):
        items = (match[1] or match[2]).strip().removesuffix(",").split(",")
        return tuple(meaning(item.strip().strip("'\"")) for item in items)
    return meaning(text)


def _spaced(text: str) -> str:
    """Turn gaps into the plain spaces that PyYAML takes. How deep a tab indents is unknown."""
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    for number, line in enumerate(lines, 1):
        words = line.lstrip()
        if words[:1] not in ("", "#") and "\t" in line[: -len(words)]:
            raise Problem(number, "it is indented with a tab; use spaces")
    # Text from a web page has no-break spaces, but so may the name of a file.
    text = "\n".join(lines).replace("\t", " ")
    return re.sub(r"(?m)^[- \xa0]+|:[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), text)


def _syntax_problem(error: Any) -> Problem:
    # What was left open is at fault, rather than the place where that became clear.
    is_open = re.search("flow|quoted scalar|simple key", error.context or "")
    mark = error.context_mark if is_open and error.context_mark else error.problem_mark
    cause = ", ".join(filter(None, (error.context, error.problem)))
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in cause), "")
    return Problem(mark.line + 1, f"it is not valid YAML: {cause}{hint}")


class _Composer:
    """Makes nodes of the parser's events, and stops as soon as a limit is passed."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._aliased_values = 0

    def node(self, event: Any, depth: int) -> Node:
        import yaml

        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        if event.tag is not None:
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise Problem(line, f"a recipe is plain data, and has no tags such as {quoted(tag)}")
        _check_depth(depth, line)
        self._values += 1
        if self._values > _MAX_VALUES:
            raise Problem(line, f"it has over {_MAX_VALUES:,} values; name files by a glob")
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_CHARACTERS:
                raise Problem(line, f"a value has over {MAX_CHARACTERS:,} characters")
            size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            node = Node(line, event.value, is_plain=event.style is None, size=size)
        else:
            parts = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                parts.append(self.node(inner, depth + 1))
            node = Node(
                line,
                parts if isinstance(event, yaml.SequenceStartEvent) else _paired(parts),
                size=1 + sum(part.size for part in parts),
                height=1 + max((part.height for part in parts), default=0),
            )
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int, depth: int) -> Node:
        if (node := self._anchors.get(anchor)) is None:
            raise Problem(line, f"the alias {quoted('*' + anchor)} has no finished anchor above it")
        self._aliased_values += node.size
        if self._aliased_values > _MAX_ALIASED_VALUES:
            raise Problem(line, f"its aliases stand for over {_MAX_ALIASED_VALUES:,} values")
        _check_depth(depth + node.height, line)
        return node


def _check_depth(depth: int, line: int) -> None:
    if depth > _MAX_DEPTH:
        raise Problem(line, f"it is nested more than {_MAX_DEPTH} deep")


def _paired(parts: list[Node]) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        if not isinstance(key.value, str):
            raise Problem(key.line, f"a key must be a name, not {key}")
        if key.value in items:
            raise twice(key.value, items[key.value].line, key.line)
        items[key.value] = Item(key.line, value, key.is_plain)
    return items


class Problem(Exception):
    """A fault on one line of a recipe. `reported` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(redacted(cause))
        self.line = line


@contextlib.contextmanager
def at(line: int) -> Iterator[None]:
    """Turn an error that is raised inside into a `Problem` on a line."""
    try:
        yield
    except Cancelled:
        raise
    except ChunkplanError as error:
        raise Problem(line, describe(error)) from error


@contextlib.contextmanager
def reported(file: str) -> Iterator[None]:
    """Turn a `Problem` that is raised inside into an error that names the file and the line."""
    try:
        yield
    except Problem as problem:
        cause = problem.__cause__
        kind = SourceError if isinstance(cause, SourceError) else InputError
        raise kind(f"{file}, line {problem.line}: {problem}") from cause


def quoted(text: str) -> str:
    text = redacted(text, is_address=True)
    return repr(text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}...")


def twice(name: str, first_line: int, line: int) -> Problem:
    return Problem(line, f"{quoted(name)} is given twice, first on line {first_line}")
