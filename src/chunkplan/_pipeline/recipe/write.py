"""A pipeline as YAML, or the reason why it cannot be."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from chunkplan._errors import InputError
from chunkplan._graph.op import Op
from chunkplan._pipeline import engine
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe import paths, tree
from chunkplan._pipeline.recipe.check import Reader, checked
from chunkplan._pipeline.recipe.describe import described, described_op
from chunkplan._pipeline.recipe.document import (
    VERSION,
    Chain,
    Document,
    Entry,
    Image,
    InMemory,
    Reference,
    Step,
    Stored,
)
from chunkplan._pipeline.recipe.new_data import reads_file_of, root_of
from chunkplan._pipeline.recipe.parameters import (
    Slot,
    is_built_in,
    is_default,
    is_same,
    made,
    plain,
    typed,
)
from chunkplan._pipeline.recipe.problems import Problem
from chunkplan._secrets import redacted
from chunkplan.ops._wrap import _Wrapped

_MAX_FILES_ON_A_LINE = 3
# No line is folded.
_WIDTH = sys.maxsize


def as_text(
    pipeline: Pipeline,
    steps: Sequence[Step] | None = None,
    *,
    with_source: bool = True,
    folder: Path | None = None,
    is_shared: bool = False,
) -> str:
    """`steps` replace its ops. Paths near `folder` are relative to it, or all if it `is_shared`."""
    if with_source and (reason := why_source_unsaveable(pipeline)):
        raise InputError(f"{reason}. Save the rest with with_source=False")
    document = described(pipeline, steps, with_source=with_source)
    folder = folder and folder.resolve()
    text = _dumped(_Writer(document, folder, is_shared=is_shared).recipe())
    if not with_source and _reads_file_of_source(document, pipeline):
        raise InputError(
            "a further input is from the same file as the source, and could not follow it to "
            "other data; save the source too, which other data still replaces"
        )
    try:
        checked(tree.parse(text), folder or Path.cwd())
    except Problem as problem:
        raise InputError(f"the recipe could not be read back: {problem}") from None
    return text


def _reads_file_of_source(document: Document, pipeline: Pipeline) -> bool:
    bare = described(pipeline, ())
    assert bare.chain.source is not None
    root = root_of(bare.chain.source, bare)
    return isinstance(root, Stored) and reads_file_of(document, root)


def why_source_unsaveable(pipeline: Pipeline) -> str | None:
    """The source includes any pipeline that it is, with that pipeline's ops."""
    try:
        _Writer(described(pipeline, ()), None).recipe()
    except InputError as error:
        return str(error)
    return None


def why_unsaveable(op: Op) -> str | None:
    """It opens and reads nothing."""
    try:
        _Writer(described_op(op), None).recipe()
    except InputError as error:
        return str(error)
    return None


def _name_of(cls: type[Op]) -> str | None:
    if is_built_in(cls):
        return cls.name
    return next((name for name, each in all_ops().items() if each is cls), None)


class _Writer:
    """Makes the data that PyYAML writes. A tuple goes on one line."""

    def __init__(self, document: Document, folder: Path | None, *, is_shared: bool = False) -> None:
        self._document = document
        self._shortened = paths.Shortener(folder, is_shared=is_shared)
        self._is_shared = is_shared

    def recipe(self) -> dict[str, Any]:
        document = self._document
        data: dict[str, Any] = {"version": VERSION}
        data |= {"name": redacted(document.name, is_address=True)} if document.name else {}
        data |= self._chain(document.chain, "the source")
        inputs = {
            name: self._image(image, f"the input {name!r}")
            for name, image in document.inputs.items()
        }
        return data | ({"inputs": inputs} if inputs else {})

    def _chain(self, chain: Chain, what: str) -> dict[str, Any]:
        data = {
            "source": None if chain.source is None else self._image(chain.source, what),
            "chunks": chain.chunks,
            "padding": None if chain.padding == "edge" else chain.padding,
            "ops": [self._entry(entry) for entry in chain.entries],
        }
        return {name: value for name, value in data.items() if value is not None}

    def _image(self, image: Image, what: str) -> Any:
        if isinstance(image, Reference):
            return engine.SCHEME + image.name
        if isinstance(image, Chain):
            return self._chain(image, f"the source of {what}")
        target = image.target
        if isinstance(target, InMemory):
            raise InputError(
                f"{what} cannot be saved: it is only in memory ({target.description}); "
                "write it to a file, and open that"
            )
        details = image.overrides.given | image.selection
        if isinstance(target, Stored):
            return {"from": self._image(target, what)} | details
        if isinstance(target, str):
            path: Any = self._path(target, what)
        else:
            path = [self._path(each, what) for each in target]
            path = path if len(path) > _MAX_FILES_ON_A_LINE else tuple(path)
        return {"path": path} | details if details else path

    def _path(self, text: str, what: str) -> str:
        if paths.may_be_secret(text):
            raise InputError(f"{what} cannot be saved: it is {paths.SECRET_REASON}")
        return self._shortened(text)

    def _entry(self, entry: Entry) -> Any:
        cls = entry.cls
        if (name := _name_of(cls)) is None:
            raise InputError(f"the op {cls.name!r} cannot be saved: {_why_nameless(cls)}")
        values = {}
        simple = {}
        for field, value in entry.values.items():
            if isinstance(value, Reference | Stored | Chain):
                values[field] = self._image(value, f"{name}'s {field}")
            elif (data := _data(entry, name, field)) is not ...:
                simple[field], values[field] = data, self._placed(data, f"{name}'s {field}")
        _check_reads_back(entry, name, simple)
        if not entry.is_enabled:
            return {name: values, "enabled": False}
        return {name: values} if values else name

    def _placed(self, data: Any, what: str) -> Any:
        if isinstance(data, tuple):
            return tuple(self._placed(each, what) for each in data)
        if isinstance(data, dict):
            return {key: self._placed(value, what) for key, value in data.items()}
        if self._is_shared and isinstance(data, str) and paths.is_absolute(data):
            raise InputError(
                f"{what} is an absolute path held as text; give the field the type Path"
            )
        return self._shortened(str(data)) if isinstance(data, PurePath) else data


def _why_nameless(cls: type[Op]) -> str:
    if issubclass(cls, _Wrapped):
        return "it wraps a function, and a recipe holds no code"
    return (
        "a recipe holds no code, only the names of ops that are built in or that a package "
        "lists under the entry point 'chunkplan.ops'"
    )


def _data(entry: Entry, op: str, field: str) -> Any:
    """Ellipsis for what is left out. Another package may change its defaults, so they stay in."""
    cls = entry.cls
    value = entry.values[field]
    is_usual = is_default(cls, field, value)
    if is_usual and is_built_in(cls):
        return ...
    try:
        data = plain(value, is_path=Slot(cls, field).is_path)
        if redacted(repr(data)) != repr(data):
            raise InputError(paths.SECRET_REASON)
    except InputError as error:
        if is_usual:
            return ...
        raise InputError(f"the op {op!r} cannot be saved: its {field} is {error}") from None
    return data


def _check_reads_back(entry: Entry, name: str, simple: dict[str, Any]) -> None:
    """Another package's fields may take or keep anything."""
    if is_built_in(entry.cls) or not simple:
        return
    cls = entry.cls
    reader = Reader(Path.cwd())
    slots = {field: Slot(cls, field) for field in entry.values}
    images = {f: "dataset://" for f, value in entry.values.items() if isinstance(value, Image)}
    try:
        values = reader.entry(tree.parse(_dumped({name: simple | images}))).values
        if any(slots[field].needs_pipeline for field in images):
            return
        again = made(cls, {**values, **images})
    except Problem as problem:
        raise InputError(f"the op {name!r} cannot be saved: read back, {problem}") from None
    for field in simple:
        if not is_same(entry.values[field], getattr(again, field), is_path=slots[field].is_path):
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
