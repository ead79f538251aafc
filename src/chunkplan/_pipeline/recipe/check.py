"""Read a recipe's tree as a `Document`, or say what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from chunkplan._devices import Padding
from chunkplan._errors import describe
from chunkplan._formats import place
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.op import Op, ParameterError
from chunkplan._grid import Kind
from chunkplan._pipeline.catalogue import all_ops, folded, found_op, spelt, suggestion
from chunkplan._pipeline.open import name_in, warp_parts
from chunkplan._pipeline.recipe import paths, scalars
from chunkplan._pipeline.recipe.document import (
    SOURCE,
    VERSION,
    Chain,
    Document,
    Entry,
    Image,
    Reference,
    Stored,
)
from chunkplan._pipeline.recipe.parameters import Slot, made
from chunkplan._pipeline.recipe.problems import Problem, at, quoted
from chunkplan._pipeline.recipe.references import check_references
from chunkplan._pipeline.recipe.tree import Item, Node, twice
from chunkplan.ops import Warp

_MAX_INPUTS = 200
_MAX_OPS = 200
_CHAIN_KEYS = ("source", "ops", "chunks", "padding")
_OVERRIDES: dict[str, Callable[[Node, str], Any]] = {
    "axes": scalars.letters,
    "voxel_size": scalars.one_or_more(scalars.positive),
    "units": scalars.one_or_more(scalars.unit),
    "offset": scalars.each(scalars.finite),
    "chunks": scalars.one_or_more(scalars.count),
    "kind": scalars.one_of(get_args(Kind)),
    "forbidden_is_empty": scalars.flag,
}
_SELECTION: dict[str, Callable[[Node, str], Any]] = {
    "channel": scalars.index,
    "order": scalars.letters,
    "repeat": scalars.lengths,
}


def checked(root: Node, folder: Path) -> Document:
    _check_version(root)
    items = _given(root, ("version", "name", *_CHAIN_KEYS, "inputs"), "a recipe")
    reader = Reader(folder)
    inputs: dict[str, Image] = {}
    if "inputs" in items:
        for label, item in scalars.mapping(items["inputs"], "inputs").items():
            if folded(label) == SOURCE:
                raise Problem(item.line, f"an input cannot be called {label!r}")
            if len(inputs) == _MAX_INPUTS:
                raise Problem(item.line, f"it has over {_MAX_INPUTS} inputs")
            inputs[label] = reader.image(item.node, f"the input {quoted(label)}")
    name = scalars.text(items["name"], "name") if "name" in items else None
    document = Document(reader.chain(items, root.line), name, inputs, reader.unit_lines)
    check_references(document.images)
    return document


def _check_version(root: Node) -> None:
    """Before all else, since a later version may mean anything by the rest."""
    if not isinstance(root.value, dict):
        raise Problem(root.line, f"a recipe starts with 'version: {VERSION}', but this is {root}")
    item = next((item for key, item in root.value.items() if folded(key) == "version"), None)
    if item is None:
        raise Problem(root.line, f"it has no version; a recipe starts with 'version: {VERSION}'")
    if (version := scalars.positive(item.node, "version")) > VERSION:
        raise Problem(
            item.line,
            f"it is a recipe of version {version:g}, and this release reads up to version "
            f"{VERSION}; upgrade napari-chunkplan",
        )
    scalars.count(item.node, "version")


def _items(node: Node, known: Collection[str], what: str, noun: str = "key") -> dict[str, Item]:
    items: dict[str, Item] = {}
    for key, item in scalars.mapping(node, what).items():
        if (name := spelt(key, known)) is None:
            hint = scalars.punctuation_hint(key) or suggestion(key, known)
            takes = ", ".join(known) or "none"
            raise Problem(item.line, f"{what} has no {noun} {quoted(key)}{hint}; it takes {takes}")
        if name in items:
            raise twice(name, items[name].line, item.line)
        items[name] = item
    return items


def _given(node: Node, known: Collection[str], what: str) -> dict[str, Node]:
    """A key with nothing after it is as good as absent."""
    return {
        name: item.node
        for name, item in _items(node, known, what).items()
        if not item.node.is_null and not (name == "chunks" and scalars.is_none(item.node))
    }


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ops = 0
        self.unit_lines: dict[str, int] = {}

    def chain(self, items: Mapping[str, Node], line: int) -> Chain:
        settings: dict[str, Any] = {
            name: read(items[name], name)
            for name, read in {
                "chunks": _OVERRIDES["chunks"],
                "padding": scalars.one_of(get_args(Padding)),
            }.items()
            if name in items
        }
        source = self.image(items["source"], "source") if "source" in items else None
        ops = items.get("ops", Node(line, []))
        if not isinstance(ops.value, list):
            raise Problem(ops.line, f"ops must be a list, with '- ' before each op, not {ops}")
        line = items["chunks"].line if "chunks" in items else line
        return Chain(source, tuple(map(self.entry, ops.value)), line=line, **settings)

    def image(self, node: Node, what: str) -> Image:
        if not isinstance(node.value, dict):
            return self._target(node, what)
        keys = set(map(folded, node.value))
        if keys & {"source", "ops"} and "path" not in keys:
            chain = self.chain(_given(node, _CHAIN_KEYS, what), node.line)
            if chain.source is None:
                raise Problem(node.line, f"{what} has ops, but no source")
            return chain
        items = _given(node, ("path", "from", *_OVERRIDES, *_SELECTION), what)
        if ("path" in items) == ("from" in items):
            raise Problem(node.line, f"{what} needs a path, or else a source and ops")
        overrides, selection = (
            {name: read(items[name], name) for name, read in table.items() if name in items}
            for table in (_OVERRIDES, _SELECTION)
        )
        if "units" in items:
            for each in scalars.listed(items["units"]) or [items["units"]]:
                self.unit_lines.setdefault(str(each.value), each.line)
        inner = self.image(items.get("path") or items["from"], f"the path of {what}")
        if not (overrides or selection):
            return inner
        if not isinstance(inner, Stored):
            raise Problem(node.line, f"{what} is a pipeline, which cannot be described anew")
        target = inner.target if inner.is_plain else inner
        return Stored(target, Overrides(**overrides), line=node.line, **selection)

    def _target(self, node: Node, what: str) -> Image:
        if isinstance(node.value, list) and node.value:
            names = [self._path(each, f"each file of {what}") for each in node.value]
            return Stored(tuple(names), line=node.line)
        text = scalars.text(node, what, "a path or a URL")
        if (name := name_in(text)) is not None:
            return Reference(name, node.line)
        if place.scheme_of(place.cleaned(text)) != "warp":
            return Stored(self._path(node, what), line=node.line)
        with at(node.line):
            *parts, affine = warp_parts(place.cleaned(text))
        image, field = (
            None if part is None else self._target(Node(node.line, part), what) for part in parts
        )
        self._count_op(node.line)
        warp = Entry(Warp, {"field": field, "affine": affine}, line=node.line)
        return Chain(image, (warp,), line=node.line)

    def _path(self, node: Node, what: str) -> str:
        with at(node.line):
            return paths.from_recipe(scalars.text(node, what, "a path"), self._folder)

    def _count_op(self, line: int) -> None:
        self._ops += 1
        if self._ops > _MAX_OPS:
            raise Problem(line, f"it has over {_MAX_OPS} ops")

    def entry(self, node: Node) -> Entry:
        self._count_op(node.line)
        nothing = Node(node.line, "", is_plain=True)
        if isinstance(node.value, str) and not node.is_null:
            node = replace(node, value={node.value: Item(node.line, nothing)})
        items = dict(scalars.mapping(node, "an op", "a name and its parameters"))
        switches = [items.pop(key) for key in list(items) if folded(key) == "enabled"]
        if len(switches) > 1:
            raise twice("enabled", switches[0].line, switches[1].line)
        if not items:
            raise Problem(node.line, "an op needs a name, as in '- gaussian: {sigma: 2}'")
        (name, (line, given, _)), *others = items.items()
        cls = _op_named(name, line)
        for key, item in others:
            fix = suggestion(key, ["enabled"]) or (
                f"; start another op with '- {key}'"
                if spelt(key, all_ops()) and not spelt(key, cls.model_fields)
                else f"; indent a parameter further than {quoted(name)}"
            )
            raise Problem(item.line, f"{quoted(key)} stands beside the op {quoted(name)}{fix}")
        if isinstance(given.value, dict) and not switches and "enabled" not in cls.model_fields:
            # It is as clear among the parameters.
            inner = {key: each for key, each in given.value.items() if folded(key) != "enabled"}
            switches = [each for key, each in given.value.items() if key not in inner]
            given = replace(given, value=inner)
        is_enabled = all(scalars.flag(each.node, "enabled") for each in switches)
        return Entry(cls, self._values(cls, name, given, line), is_enabled, line)

    def _values(self, cls: type[Op], op: str, given: Node, line: int) -> dict[str, Any]:
        if not isinstance(given.value, dict):
            first = [] if given.is_null else [next(iter(cls.model_fields), str(given.value))]
            given = Node(line, dict.fromkeys(first, Item(given.line, given)))
        values = {}
        items = _items(given, cls.model_fields, op, "parameter")
        for name, item in items.items():
            slot = Slot(cls, name)
            what = f"{op}'s {name}"
            if slot.is_image:
                value = None if scalars.is_none(item.node) else self.image(item.node, what)
            else:
                value = slot.read(item.node, lambda node: self._file(node, op))
            if not slot.takes_bool and _has_bool(value):
                raise Problem(item.line, f"{what} cannot be true or false")
            values[name] = value
        if not any(Slot(cls, name).needs_pipeline for name in values):
            _check_values(cls, values, items, line)
        return values

    def _file(self, node: Node, op: str) -> Path | str:
        path = self._path(node, f"the file of {op}")
        return path if place.scheme_of(path) else Path(path)


def _has_bool(value: Any) -> bool:
    value = tuple(value.values()) if isinstance(value, dict) else value
    return any(map(_has_bool, value)) if isinstance(value, tuple) else isinstance(value, bool)


def _op_named(name: str, line: int) -> type[Op]:
    if (cls := found_op(name)) is not None:
        return cls
    hint = scalars.punctuation_hint(name) or suggestion(name, all_ops())
    if folded(name) in ("op", "name", "type"):
        hint = " (the op's own name is the key, as in '- gaussian: {sigma: 2}')"
    raise Problem(
        line,
        f"there is no op {quoted(name)}{hint}; `chunkplan ops` lists those that are installed",
    )


def _check_values(
    cls: type[Op], values: Mapping[str, Any], items: Mapping[str, Item], line: int
) -> None:
    """No image is open yet, so a name stands in for each."""
    try:
        made(cls, {k: "dataset://" if isinstance(v, Image) else v for k, v in values.items()})
    except ParameterError as error:
        if (item := next((items[each] for each in items if each in error.problems), None)) is None:
            raise Problem(line, str(error)) from None
        raise Problem(item.line, f"{error}{scalars.comma_hint(item.node)}") from None
    except Exception as error:  # Another package's validator may raise anything.
        raise Problem(line, describe(error)) from None
