"""An op's parameters as a recipe holds them."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel

from chunkplan import ops
from chunkplan._errors import InputError
from chunkplan._formats import place
from chunkplan._graph.kernel_op import is_per_channel
from chunkplan._graph.op import Op
from chunkplan._pipeline.catalogue import spelt
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe.tree import Item, Node, meaning

# As Python and the widget write them. "1,5" is left out: it may be a number.
_TUPLE = re.compile(r"\((.+)\)|([^,]+(?:, [^,]+)+)", re.DOTALL)


class Slot:
    """What a field takes, as far as that decides how its text is read."""

    def __init__(self, cls: type[Op], name: str) -> None:
        leaves = list(_leaves(cls.model_fields[name].annotation))
        types = {each for each in leaves if isinstance(each, type)} - {NoneType}
        is_typed = all(isinstance(each, type) for each in leaves)
        paths = {each for each in types if issubclass(each, os.PathLike)}
        self.is_image = name in cls.op_inputs or Pipeline in types
        self.needs_pipeline = types == {Pipeline}
        self.is_path = is_typed and bool(paths) and types - paths <= {str} and not self.is_image
        self.is_text = is_typed and types == {str}
        self.takes_bool = not types or not types <= {int, float, str}
        self._is_optional = NoneType in leaves
        self._is_per_channel = is_per_channel(cls, name)
        self._choices: dict[Any, Any] = {each: each for each in leaves if isinstance(each, str)} | {
            word: member
            for each in types
            if issubclass(each, enum.Enum)
            for member in each
            for word in (member.name, str(member.value))
        }

    def read(self, node: Node, as_path: Callable[[Node], Any]) -> Any:
        if isinstance(node.value, list):
            return tuple(self.read(each, as_path) for each in node.value)
        if isinstance(node.value, dict):
            items = node.value.items()
            return {self._key(key, item): self.read(item.node, as_path) for key, item in items}
        if node.is_null:
            return None
        is_word = node.value[:1].isalpha()
        if (choice := spelt(node.value, self._choices) if is_word else node.value) in self._choices:
            return self._choices[choice]
        if node.is_plain and self._is_optional and meaning(node.value) is None:
            return None
        if self.is_path:
            return as_path(node)
        return node.value if self.is_text or not node.is_plain else typed(node.value)

    def _key(self, key: str, item: Item) -> int | str:
        """A channel's index has no quotes, and a name that looks like one has."""
        is_index = self._is_per_channel and item.has_plain_key and type(meaning(key)) is int
        return meaning(key) if is_index else key


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types and the literal values in it."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is os.PathLike:
        yield origin
    elif arguments:
        for each in arguments[:1] if origin is Annotated else arguments:
            yield from () if each is ... else _leaves(each)
    else:
        yield annotation


def typed(text: str) -> Any:
    if match := _TUPLE.fullmatch(text):
        items = (match[1] or match[2]).strip().removesuffix(",").split(",")
        return tuple(meaning(item.strip().strip("'\"")) for item in items)
    return meaning(text)


def plain(value: Any, *, is_path: bool = False) -> Any:
    """As None, numbers, text, paths, tuples and dicts. It raises for anything else."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, np.generic):
        value = value.item()
    if is_path and isinstance(value, str | os.PathLike):
        anchored = place.anchored(os.fsdecode(value))
        return anchored if place.scheme_of(anchored) else PurePath(anchored)
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, tuple | list | range):
        return tuple(plain(each, is_path=is_path) for each in value)
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            k if type(k) is int else str(k): plain(v, is_path=is_path) for k, v in value.items()
        }
    if isinstance(value, np.ndarray):
        raise InputError(f"an array of shape {value.shape}; make it a tuple, or a file's path")
    raise InputError(f"of type {type(value).__name__}, which a recipe cannot hold")


def is_same(value: Any, other: Any, *, is_path: bool = False) -> bool:
    """NaN equals itself, and a list equals a tuple."""
    if is_path:
        value = plain(value, is_path=True)
        other = plain(other, is_path=True)
    value, other = (
        each.item() if isinstance(each, np.generic) else each for each in (value, other)
    )
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(is_same, value, other))
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(is_same(value[k], other[k]) for k in value)
    if isinstance(value, float) and isinstance(other, float):
        return repr(value) == repr(other)
    return value is other or (type(value) is type(other) and (value == other) is True)


def is_built_in(cls: type[Op]) -> bool:
    return getattr(ops, cls.__name__, None) is cls


def is_default(cls: type[Op], name: str, value: Any) -> bool:
    field = cls.model_fields[name]
    if field.is_required() or field.default_factory_takes_validated_data:
        return False
    return is_same(value, field.get_default(call_default_factory=True))


def made(cls: type[Op], values: Mapping[str, Any]) -> Op:
    """The op, from its fields by their names rather than their aliases."""
    fields = cls.model_fields
    return cls(**{fields[name].alias or name: value for name, value in values.items()})
