"""Write a spec as a recipe, or give the reason why it cannot be one."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from pydantic import BaseModel

from chunkplan import ops
from chunkplan._errors import InputError
from chunkplan._formats import place
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline import catalogue
from chunkplan._pipeline.binding import SCHEME, EngineLike
from chunkplan._pipeline.catalogue import folded
from chunkplan._pipeline.recipe.reading import VERSION, FieldType, Reader, trial_op
from chunkplan._pipeline.recipe.syntax import Problem, parse, typed
from chunkplan._pipeline.spec import (
    SOURCE,
    WARPED,
    Chain,
    Document,
    Entry,
    Image,
    InMemory,
    Reference,
    Stored,
    stored,
)
from chunkplan._secrets import redacted
from chunkplan.ops._wrap import is_wrapped

SECRET_REASON = "a URL with a password, a query or a fragment, which may be a secret"
# Data that lies further off is not likely to be moved along with the recipe.
_MAX_STEPS_UP = 2
_MAX_FILES_ON_A_LINE = 3
# No line is folded.
_WIDTH = sys.maxsize


def document_of(
    chain: Chain, engine: EngineLike | None = None, *, with_source: bool = True
) -> Document:
    """Name the pipelines that a chain reads, and the files that it reads twice, as its inputs.

    A pipeline with no name of its own, such as a layer's, is called what `engine` calls it.
    """
    named = [] if engine is None else engine.datasets.items()
    namer = _Namer({pipeline.last_bound.spec: name for name, pipeline in named})
    if chain.source is not None:
        namer.source = namer.reference(chain.source, "input")
    chain = namer.chain(chain, namer.source if with_source else None)
    uses = Counter(_names_in(chain))
    for label, image in reversed(namer.images.items()):
        if uses[label]:
            uses.update(_names_in(image))
    used = {label: image for label, image in namer.images.items() if uses[label]}
    once = {k: v for k, v in used.items() if uses[k] == 1 and isinstance(v, Stored)}
    inputs = {label: _inlined(image, once) for label, image in used.items() if label not in once}
    return Document(chain=_inlined(chain, once), inputs=inputs)


class _Namer:
    """Gives each distinct image of a spec a name, and makes the others refer to it by that."""

    def __init__(self, labels: Mapping[Chain, str]) -> None:
        self._labels = labels
        self.images: dict[str, Image] = {}
        """Each comes after those that it reads."""
        self.source: Reference | None = None
        self._references: dict[object, Reference] = {}

    def chain(self, chain: Chain, source: Reference | None) -> Chain:
        entries = tuple(
            entry.changed(inputs={k: self.reference(v, k) for k, v in entry.inputs.items()})
            for entry in chain.entries
        )
        chunks = plain(np.asarray(chain.chunks).tolist())
        return chain.changed(source=source, entries=entries, chunks=chunks)

    def reference(self, image: Image, label: str) -> Reference:
        if not isinstance(image, Chain):
            image = stored(image) if isinstance(image, Source) else image
            reference = self._named(repr(image), image, "image")
        elif (known := self._references.get(image)) is not None:
            reference = known
        else:
            assert image.source is not None
            reference = self.reference(image.source, "input")
            if image.entries:
                chain = self.chain(image, reference)
                # Every reader of one warp:// has a chain of its own.
                is_url = image.name == WARPED and [e.op_class for e in chain.entries] == [ops.Warp]
                key = repr(chain.entries[0].changed(op=None)) + repr(reference) if is_url else image
                reference = self._named(key, chain, image.name or self._labels.get(image, label))
                self._references[image] = reference
        # Branches from the source follow it when the recipe is applied to other data.
        return Reference(name=SOURCE) if reference == self.source else reference

    def _named(self, key: object, image: Image, label: str) -> Reference:
        if key not in self._references:
            taken = {SOURCE, *map(folded, self.images)}
            label = " ".join(redacted(label, is_address=True).split()) or "input"
            labels = (f"{label} {n}" if n > 1 else label for n in range(1, len(taken) + 2))
            label = next(each for each in labels if folded(each) not in taken)
            self.images[label] = image
            self._references[key] = Reference(name=label)
        return self._references[key]


def _names_in(image: Image) -> list[str]:
    images = image.images if isinstance(image, Chain) else []
    return [each.name for each in images if isinstance(each, Reference)]


def _inlined(image: Any, images: Mapping[str, Image]) -> Any:
    """Return an image with `images` written out where it refers to them."""
    if isinstance(image, Reference):
        return images.get(image.name, image)
    if not isinstance(image, Chain):
        return image
    entries = tuple(
        entry.changed(inputs={k: _inlined(v, images) for k, v in entry.inputs.items()})
        for entry in image.entries
    )
    return image.changed(source=_inlined(image.source, images), entries=entries)


def as_yaml(document: Document, folder: Path | None = None, *, is_shared: bool = False) -> str:
    """Return a recipe's text, or raise an `InputError` that says what no recipe can hold.

    Paths near `folder` are relative to it, and if the recipe `is_shared`, all of them are.
    """
    writer = _Writer(_Shortener(folder, is_shared=is_shared), is_shared=is_shared)
    data: dict[str, Any] = {"version": VERSION}
    if name := document.chain.name:
        data["name"] = redacted(name, is_address=True)
    data |= writer.chain(document.chain, "the source")
    if inputs := document.inputs:
        data["inputs"] = {k: writer.image(v, f"the input {k!r}") for k, v in inputs.items()}
    return _dumped(data)


class _Writer:
    """Makes the data that PyYAML writes. A tuple goes on one line."""

    def __init__(self, shortened: _Shortener, *, is_shared: bool) -> None:
        self._shortened = shortened
        self._is_shared = is_shared

    def chain(self, chain: Chain, what: str) -> dict[str, Any]:
        data = {
            "source": None if chain.source is None else self.image(chain.source, what),
            "chunks": chain.chunks,
            "padding": None if chain.padding == "edge" else chain.padding,
            "ops": [self._entry(entry) for entry in chain.entries],
        }
        return {name: value for name, value in data.items() if value is not None}

    def image(self, image: Image, what: str) -> Any:
        if isinstance(image, Reference):
            return SCHEME + image.name
        if isinstance(image, Chain):
            return self.chain(image, f"the source of {what}")
        assert isinstance(image, Stored)
        target = image.target
        if isinstance(target, InMemory):
            raise InputError(
                f"{what} cannot be saved: it is only in memory ({target.description}); "
                "write it to a file, and open that"
            )
        details = image.options
        if isinstance(target, Stored):
            return {"from": self.image(target, what)} | details
        if isinstance(target, str):
            path: Any = self._path(target, what)
        else:
            path = [self._path(each, what) for each in target]
            path = path if len(path) > _MAX_FILES_ON_A_LINE else tuple(path)
        return {"path": path} | details if details else path

    def _path(self, text: str, what: str) -> str:
        if may_be_secret(text):
            raise InputError(f"{what} cannot be saved: it is {SECRET_REASON}")
        return self._shortened(text)

    def _entry(self, entry: Entry) -> Any:
        name = _name_of(entry.op_class)
        values = {}
        parameters = {}
        for field in entry.op_class.model_fields:
            if field in entry.inputs:
                values[field] = self.image(entry.inputs[field], f"{name}'s {field}")
            elif (data := _data(entry, name, field)) is not ...:
                parameters[field] = data
                values[field] = self._placed(data, f"{name}'s {field}")
        if parameters and not is_public(entry.op_class):
            _check_reads_back(entry, name, parameters)
        if not entry.is_enabled:
            return {name: values, "enabled": False}
        return {name: values} if values else name

    def _placed(self, data: Any, what: str) -> Any:
        """Return a parameter's data with its paths shortened."""
        if isinstance(data, tuple):
            return tuple(self._placed(each, what) for each in data)
        if isinstance(data, dict):
            return {key: self._placed(value, what) for key, value in data.items()}
        if self._is_shared and isinstance(data, str) and _is_absolute(data):
            raise InputError(
                f"{what} is an absolute path held as text; give the field the type Path"
            )
        return self._shortened(str(data)) if isinstance(data, PurePath) else data


def _name_of(cls: type[Op]) -> str:
    if is_public(cls):
        return cls.name
    for name, each in catalogue.all_ops().items():
        if each is cls:
            return name
    why = (
        "it wraps a function, and a recipe holds no code"
        if is_wrapped(cls)
        else "a recipe holds no code, only the names of ops that are built in or that a package "
        "lists under the entry point 'chunkplan.ops'"
    )
    raise InputError(f"the op {cls.name!r} cannot be saved: {why}")


def _data(entry: Entry, op: str, field: str) -> Any:
    """Return a parameter as plain data, or Ellipsis to leave it out.

    Another package may change its defaults, so those of its ops stay in.
    """
    cls = entry.op_class
    value = entry.parameters[field]
    is_usual = is_default(cls, field, value)
    if is_usual and is_public(cls):
        return ...
    try:
        data = plain(value, is_path=FieldType(cls, field).is_path)
        if redacted(repr(data)) != repr(data):
            raise InputError(SECRET_REASON)
    except InputError as error:
        if is_usual:
            return ...
        raise InputError(f"the op {op!r} cannot be saved: its {field} is {error}") from None
    return data


def _check_reads_back(entry: Entry, name: str, parameters: dict[str, Any]) -> None:
    """Check the parameters of another package's op, whose fields may take or keep anything."""
    text = _dumped({name: parameters | dict.fromkeys(entry.inputs, SCHEME)})
    try:
        again = trial_op(Reader(Path.cwd()).entry(parse(text)))
    except Problem as problem:
        raise InputError(f"the op {name!r} cannot be saved: read back, {problem}") from None
    for field in () if again is None else parameters:
        values = [entry.parameters[field], getattr(again, field)]
        if FieldType(entry.op_class, field).is_path:
            values = [plain(each, is_path=True) for each in values]
        if not _is_same(*values):
            raise InputError(
                f"the op {name!r} cannot be saved: its {field} would be read back as "
                f"{getattr(again, field)!r}; give the field a type"
            )


def _dumped(data: Any) -> str:
    import yaml

    text: str = yaml.dump(data, None, _dumper(), sort_keys=False, allow_unicode=True, width=_WIDTH)
    # A no-break space is always in double quotes here, and escaped it is never taken for a gap.
    return text.replace("\xa0", r"\_")


@functools.cache
def _dumper() -> Any:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

        def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
            super().increase_indent(flow, False)

    def text(dumper: Any, value: Any) -> Any:
        value = str(value)
        is_misread = typed(value) is not value
        style = None if value.isprintable() and not is_misread else "'"
        node = dumper.represent_scalar("tag:yaml.org,2002:str", value, style)
        node.style = style if value.isprintable() else '"'
        return node

    def row(dumper: Any, values: tuple[Any, ...]) -> Any:
        return dumper.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=True)

    Dumper.add_representer(str, text)
    Dumper.add_multi_representer(PurePath, text)
    Dumper.add_representer(tuple, row)
    return Dumper


# An op's parameters.


def plain(value: Any, *, is_path: bool = False) -> Any:
    """Return a value as None, numbers, text, paths, tuples and dicts, or raise if it is none."""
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


def _is_same(value: Any, other: Any) -> bool:
    """Compare two values. NaN equals itself, and a list equals a tuple."""
    value, other = (
        each.item() if isinstance(each, np.generic) else each for each in (value, other)
    )
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(_is_same(value[k], other[k]) for k in value)
    if isinstance(value, float) and isinstance(other, float):
        return repr(value) == repr(other)
    return value is other or (type(value) is type(other) and (value == other) is True)


def is_default(cls: type[Op], name: str, value: Any) -> bool:
    field = cls.model_fields[name]
    if field.is_required() or field.default_factory_takes_validated_data:
        return False
    return _is_same(value, field.get_default(call_default_factory=True))


def is_public(cls: type[Op]) -> bool:
    """Whether the class is one of those in `chunkplan.ops`."""
    return getattr(ops, cls.__name__, None) is cls


# Paths.


def may_be_secret(text: str) -> bool:
    return redacted(text, is_address=True) != text


def _is_absolute(text: str) -> bool:
    """Whether text is an absolute path here, unlike the name of a dataset such as ``/raw/s0``."""
    path = PurePath(text)
    return path.is_absolute() and len(path.parts) > 2 and os.path.lexists(Path(*path.parts[:2]))


class _Shortener:
    """Makes paths relative to a folder that has no links in it. With None they stay absolute.

    A path far from the folder stays absolute too, unless the recipe `is_shared`.
    """

    def __init__(self, folder: Path | None, *, is_shared: bool = False) -> None:
        self._folder = folder
        self._is_shared = is_shared
        self._nearest = functools.cache(self._nearest_way_to)

    def __call__(self, text: str) -> str:
        if (path := place.local_path(text)) is None:
            return text
        if (way := self._nearest(path.parent)) is None:
            if self._is_shared:
                raise InputError(f"{path.name} is on another drive, so it has no relative path")
            return path.as_posix()
        if isinstance(way, str):
            return f"{way}/{path.name}"
        short = (way / path.name).as_posix()
        is_misread = short.startswith("~") or place.cleaned(short) != short
        return f"./{short}" if is_misread else short

    def _nearest_way_to(self, data: Path) -> Path | str | None:
        """Return a relative path to a folder, text that starts with ``~``, or None if it is far.

        The recipe's folder may have been reached through a link, and so may the data.
        """
        if self._folder is None:
            return None
        spellings = [
            Path(os.path.realpath(above)) / data.relative_to(above)
            for above in (data, *data.parents)[::-1]
        ]
        home = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
        for steps, top in enumerate((self._folder, *self._folder.parents)):
            is_far = steps > _MAX_STEPS_UP or home.is_relative_to(top) or top == top.parent
            if steps and is_far and not self._is_shared:
                break
            for spelling in spellings:
                if not spelling.is_relative_to(top):
                    continue
                # The way down from above the home folder would spell out the user's name.
                if self._is_shared and top in home.parents and spelling.is_relative_to(home):
                    return ("~" / spelling.relative_to(home)).as_posix()
                return Path(*[".."] * steps) / spelling.relative_to(top)
        return None
