"""Write a spec as a script that uses only public names."""

from __future__ import annotations

import enum
import keyword
import math
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from pydantic import BaseModel

from chunkplan._pipeline.recipe.reading import FieldType
from chunkplan._pipeline.recipe.writing import (
    SECRET_REASON,
    is_default,
    is_public,
    may_be_secret,
    plain,
)
from chunkplan._pipeline.spec import (
    SOURCE,
    Chain,
    Document,
    Entry,
    Image,
    InMemory,
    Reference,
    Stored,
)
from chunkplan._secrets import redacted
from chunkplan.ops._wrap import is_wrapped

_WIDTH = 100
_TAKEN = ("cp", "ops", "pipeline", SOURCE, "float", "Path", "np")


def as_script(document: Document) -> str:
    """Return code that sets ``pipeline``. What text cannot hold is a variable, listed on top."""
    script = _Script(document.images)
    chain = document.chain.changed(source=Reference(name=SOURCE))
    return script.text(f"pipeline = {script.chain(chain, chain.name)}")


class _Script:
    """Collects a script's imports and statements. Its methods return expressions."""

    def __init__(self, images: Mapping[str, Image]) -> None:
        self._images = images
        self._imports: set[str] = set()
        self._wanted: list[str] = []
        self._statements: list[str] = []
        self._variables: dict[object, str] = {}

    def text(self, last: str) -> str:
        parts = [["import chunkplan as cp", *sorted(self._imports)]]
        if self._wanted:
            parts.append(["# Set these first. They cannot be written out:", *self._wanted])
        return "\n\n".join(map("\n".join, [*parts, [*self._statements, last]])) + "\n"

    def _variable(self, key: object, label: str) -> str:
        """Return the variable for `key`, named after `label` as far as Python allows."""
        name = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"input_{name}"
        taken = {*_TAKEN, *self._variables.values()}
        names = (f"{name}_{n}" if n > 1 else name for n in range(1, len(taken) + 2))
        return self._variables.setdefault(key, next(each for each in names if each not in taken))

    def _unwritten(self, key: object, label: str, description: str) -> str:
        """Return a variable that the user must set, and list it."""
        if key not in self._variables:
            self._wanted.append(
                f"#   {self._variable(key, label)}: {' '.join(redacted(description).split())}"
            )
        return self._variables[key]

    def chain(self, chain: Chain, name: str | None = None) -> str:
        assert chain.source is not None
        source = self._image(chain.source)
        ops = _call("", *map(self._op, chain.entries), indent=4, brackets="[]")
        padding = None if chain.padding == "edge" else chain.padding
        options = {"chunks": chain.chunks, "padding": padding, "name": name}
        given = self._keywords({k: v for k, v in options.items() if v is not None})
        return _call("cp.Pipeline", source, ops, *given, indent=20)

    def _image(self, image: Image) -> str:
        if isinstance(image, Chain):
            return self.chain(image)
        if isinstance(image, Stored):
            return self._target(image) if image.is_plain else self._opened(image)
        assert isinstance(image, Reference)
        if (key := Reference(name=image.name)) not in self._variables:
            meant = self._images[image.name]
            value = self._opened(meant) if isinstance(meant, Stored) else self._image(meant)
            if image.name == SOURCE:
                self._variables[key] = SOURCE
            self._statements.append(f"{self._variable(key, image.name)} = {value}")
        return self._variables[key]

    def _target(self, image: Stored) -> str:
        target = image.target
        if isinstance(target, InMemory):
            return self._unwritten(target, "data", f"the {target.description}")
        if isinstance(target, Stored):
            return self._opened(target)
        if isinstance(target, str):
            return self._value(target, "url")
        return _call("", *(self._value(each, "url") for each in target), brackets="[]")

    def _opened(self, image: Stored) -> str:
        return _call("cp.open", self._target(image), *self._keywords(image.options), indent=12)

    def _op(self, entry: Entry) -> str:
        cls = entry.op_class
        arguments = []
        for name in cls.model_fields:
            field = FieldType(cls, name)
            if (image := entry.inputs.get(name)) is not None:
                code = self._image(image)
                meant = self._images[image.name] if isinstance(image, Reference) else image
                if field.needs_pipeline and not isinstance(meant, Chain):
                    code = f"cp.Pipeline({code})"
            elif is_default(cls, name, value := entry.parameters[name]):
                continue
            else:
                code = self._value(plain(value, is_path=True) if field.is_path else value, name)
            arguments.append(f"{cls.model_fields[name].alias or name}={code}")
        if is_wrapped(cls):
            wrapped = f"the op that ops.wrap made of {cls.name}, with halo={cls.halo!r}"
            label = self._unwritten(cls, f"{cls.name}_op", wrapped)
            return _call(f"type({label})", *arguments, indent=8) if arguments else label
        if is_public(cls):
            self._imports.add("from chunkplan import ops")
            return _call(f"ops.{cls.__name__}", *arguments, indent=8)
        return _call(self._named(cls), *arguments, indent=8)

    def _named(self, thing: Any) -> str:
        """Return the name of a class or a function, and import it if that can be done."""
        name = thing.__name__
        module = getattr(thing, "__module__", None) or "__main__"
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not thing:
            return self._unwritten(thing, name, f"your definition of {name}")
        alias = self._variable(thing, name)
        self._imports.add(f"from {module} import {name}" + f" as {alias}" * (alias != name))
        return alias

    def _keywords(self, values: Mapping[str, Any]) -> Iterable[str]:
        return [f"{name}={self._value(value, name)}" for name, value in values.items()]

    def _value(self, value: Any, label: str = "value") -> str:
        if isinstance(value, enum.Enum):
            return f"{self._named(type(value))}[{self._value(value.name)}]"
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str | PurePath):
            if may_be_secret(text := str(value)):
                return self._unwritten(text, label, SECRET_REASON)
            return f'"{repr(text)[1:-1]}"' if '"' not in text else repr(text)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, bytes, range):
            return repr(value)
        if type(value) in (tuple, list):
            items = ", ".join(self._value(each, label) for each in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            pairs = (f"{self._value(k)}: {self._value(v, label)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, BaseModel):
            return _call(self._named(type(value)), *self._keywords(dict(value)))
        if callable(value) and hasattr(value, "__name__"):
            return self._named(value)
        shape = f" of shape {value.shape}" if isinstance(value, np.ndarray) else ""
        return self._unwritten(id(value), label, f"the {type(value).__name__}{shape}")


def _call(function: str, *arguments: str, indent: int = 0, brackets: str = "()") -> str:
    """Return a call on one line if that fits, and else with a line for each argument."""
    line = f"{function}{brackets[0]}{', '.join(arguments)}{brackets[1]}"
    if len(line) + indent <= _WIDTH and "\n" not in line:
        return line
    rows = "".join(f"    {each},\n".replace("\n ", "\n     ") for each in arguments)
    return f"{function}{brackets[0]}\n{re.sub(r'(?m)^(?=[])])', '    ', rows)}{brackets[1]}"
