"""The values of a recipe's own keys. Each reader takes a node and what to call it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from chunkplan._pipeline.catalogue import spelt
from chunkplan._pipeline.recipe.parameters import typed
from chunkplan._pipeline.recipe.problems import Problem
from chunkplan._pipeline.recipe.tree import Item, Node, meaning

_Read: TypeAlias = Callable[[Node, str], Any]
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 2**62


def _refusal(node: Node, what: str, wanted: str) -> Problem:
    return Problem(node.line, f"{what} must be {wanted}, not {node}{comma_hint(node)}")


def comma_hint(node: Node) -> str:
    if isinstance(node.value, str) and re.search(r"\d,\d", node.value):
        return "; write a fraction as 1.5, and a list as [1, 5]"
    return ""


def punctuation_hint(key: str) -> str:
    """For a key that is not one."""
    if re.match(r"\w+\s*[:=]", key):
        return " (write 'name: value', with a space after the colon)"
    return " (write a fraction as 1.5, and a list as [1, 5])" if key[:1].isdigit() else ""


def is_none(node: Node) -> bool:
    return node.is_plain and meaning(str(node.value)) is None


def mapping(node: Node, what: str, wanted: str = "'name: value' pairs") -> dict[str, Item]:
    if not isinstance(node.value, dict):
        raise _refusal(node, what, wanted)
    return node.value


def text(node: Node, what: str, wanted: str = "text") -> str:
    if not isinstance(node.value, str) or node.is_null:
        raise _refusal(node, what, wanted)
    return node.value


def flag(node: Node, what: str) -> bool:
    if (value := _FLAGS.get(text(node, what, "true or false").lower())) is None:
        raise _refusal(node, what, "true or false")
    return value


def one_of(choices: Sequence[str]) -> _Read:
    def read(node: Node, what: str) -> str:
        wanted = " or ".join(choices)
        if (choice := spelt(text(node, what, wanted), choices)) is None:
            raise _refusal(node, what, wanted)
        return choice

    return read


def _number(wanted: str, is_valid: Callable[[float], bool], kind: type) -> _Read:
    def read(node: Node, what: str) -> Any:
        value = meaning(text(node, what, wanted).strip())
        if type(value) not in (int, float) or not math.isfinite(value) or not is_valid(value):
            raise _refusal(node, what, wanted)
        return kind(value)

    return read


finite = _number("a number", math.isfinite, float)
positive = _number("a positive number", lambda n: n > 0, float)
count = _number("a whole number of at least 1", lambda n: 1 <= n < _LARGEST and n % 1 == 0, int)
index = _number("a whole number, counted from 0", lambda n: 0 <= n < _LARGEST and n % 1 == 0, int)


def unit(node: Node, what: str) -> str | None:
    return None if is_none(node) else text(node, what)


def listed(node: Node) -> list[Node] | None:
    if isinstance(node.value, list):
        return node.value
    if node.is_plain and isinstance(values := typed(str(node.value)), tuple):
        return [Node(node.line, str(each), is_plain=True) for each in values]
    return None


def each(read: _Read) -> _Read:
    def read_all(node: Node, what: str) -> tuple[Any, ...]:
        if not (nodes := listed(node)):
            raise _refusal(node, what, "a list with a value for each axis")
        return tuple(read(one, what) for one in nodes)

    return read_all


def one_or_more(read: _Read) -> _Read:
    return lambda node, what: (read if listed(node) is None else each(read))(node, what)


def letters(node: Node, what: str) -> str:
    wanted = "distinct letters from t c z y x"
    parts = listed(node) or [node]
    axes = re.sub(r"[\s,]", "", "".join(text(part, what, wanted) for part in parts)).lower()
    if not axes or len(set(axes) & set("tczyx")) != len(axes):
        raise _refusal(node, what, wanted)
    return axes


def lengths(node: Node, what: str) -> dict[str, int]:
    items = mapping(node, what, "axes and their lengths, such as {t: 5}")
    axes = letters(Node(node.line, "".join(items)), f"the axes of {what}")
    if len(axes) != len(items):
        raise Problem(node.line, f"{what} takes one letter for each length, as in {{t: 5}}")
    return {axis: count(item.node, what) for axis, item in zip(axes, items.values(), strict=True)}
