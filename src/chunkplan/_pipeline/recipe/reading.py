"""Read a recipe's text as a `Document`, or say what is wrong with it. Nothing is opened."""

from __future__ import annotations

import enum
import os
import re
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ValidationError

from chunkplan._errors import InputError, describe
from chunkplan._formats import place
from chunkplan._graph.kernel_op import is_per_channel
from chunkplan._graph.op import Op, ParameterError
from chunkplan._pipeline import catalogue
from chunkplan._pipeline.binding import BasePipeline, name_in
from chunkplan._pipeline.catalogue import folded, spelt, suggestion
from chunkplan._pipeline.open import warp_parts
from chunkplan._pipeline.recipe.syntax import (
    Item,
    Node,
    Problem,
    at,
    meaning,
    parse,
    quoted,
    twice,
    typed,
)
from chunkplan._pipeline.spec import (
    SOURCE,
    Chain,
    Document,
    Entry,
    Image,
    Reference,
    Stored,
    options_of,
)
from chunkplan.ops import Warp

VERSION = 1
_MAX_INPUTS = 200
_MAX_OPS = 200
_MAX_INPUTS_IN_A_ROW = 50
_CHAIN_KEYS = ("source", "ops", "chunks", "padding")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_Model = TypeVar("_Model", Stored, Chain)


def read_document(text: str, folder: Path) -> Document:
    """Parse and check a recipe. Its relative paths start from `folder`."""
    root = parse(text)
    _check_version(root)
    nodes = _given(root, ("version", "name", *_CHAIN_KEYS, "inputs"), "a recipe")
    reader = Reader(folder)
    inputs: dict[str, Image] = {}
    for label, item in _mapping(nodes.get("inputs", Node(root.line, {})), "inputs").items():
        if folded(label) == SOURCE:
            raise Problem(item.line, f"an input cannot be called {label!r}")
        if len(inputs) == _MAX_INPUTS:
            raise Problem(item.line, f"it has over {_MAX_INPUTS} inputs")
        image = reader.image(item.node, f"the input {quoted(label)}")
        inputs[label] = image.changed(name=label) if isinstance(image, Chain) else image
    name = _text(nodes["name"], "name") if "name" in nodes else None
    chain = reader.chain(nodes, root.line).changed(name=name)
    document = Document(chain=chain, inputs=inputs, unit_lines=reader.unit_lines)
    _check_references(document.images)
    return document


def _check_version(root: Node) -> None:
    """Check it before all else, since a later version may mean anything by the rest."""
    if not isinstance(root.value, dict):
        raise Problem(root.line, f"a recipe starts with 'version: {VERSION}', but this is {root}")
    item = next((item for key, item in root.value.items() if folded(key) == "version"), None)
    if item is None:
        raise Problem(root.line, f"it has no version; a recipe starts with 'version: {VERSION}'")
    version = meaning(_text(item.node, "version", "a positive number").strip())
    if type(version) not in (int, float) or not version > 0:
        raise _refusal(item.node, "version", "a positive number")
    if version > VERSION:
        raise Problem(
            item.line,
            f"it is a recipe of version {version:g}, and this release reads up to version "
            f"{VERSION}; upgrade napari-chunkplan",
        )
    if version % 1:
        raise _refusal(item.node, "version", "a whole number of at least 1")


class Reader:
    """Turns the nodes of one recipe into the models of its spec."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ops = 0
        self.unit_lines: dict[str, int] = {}

    def chain(self, nodes: Mapping[str, Node], line: int) -> Chain:
        chain = _validated(Chain, nodes, line=nodes["chunks"].line if "chunks" in nodes else line)
        source = self.image(nodes["source"], "source") if "source" in nodes else None
        ops = nodes.get("ops", Node(line, []))
        if not isinstance(ops.value, list):
            raise Problem(ops.line, f"ops must be a list, with '- ' before each op, not {ops}")
        return chain.changed(source=source, entries=tuple(map(self.entry, ops.value)))

    def image(self, node: Node, what: str) -> Image:
        if not isinstance(node.value, dict):
            return self._target(node, what)
        keys = set(map(folded, node.value))
        if keys & {"source", "ops"} and "path" not in keys:
            chain = self.chain(_given(node, _CHAIN_KEYS, what), node.line)
            if chain.source is None:
                raise Problem(node.line, f"{what} has ops, but no source")
            return chain
        nodes = _given(node, ("path", "from", *options_of(Stored)), what)
        if ("path" in nodes) == ("from" in nodes):
            raise Problem(node.line, f"{what} needs a path, or else a source and ops")
        stored = _validated(Stored, nodes, target="", line=node.line)
        if "units" in nodes:
            for each in _listed(nodes["units"]) or [nodes["units"]]:
                self.unit_lines.setdefault(str(each.value), each.line)
        inner = self.image(nodes.get("path") or nodes["from"], f"the path of {what}")
        if not stored.options:
            return inner
        if not isinstance(inner, Stored):
            raise Problem(node.line, f"{what} is a pipeline, which cannot be described anew")
        return stored.changed(target=inner.target if inner.is_plain else inner)

    def entry(self, node: Node) -> Entry:
        self._count_op(node.line)
        nothing = Node(node.line, "", is_plain=True)
        if isinstance(node.value, str) and not node.is_null:
            node = replace(node, value={node.value: Item(node.line, nothing)})
        items = dict(_mapping(node, "an op", "a name and its parameters"))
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
                if spelt(key, catalogue.all_ops()) and not spelt(key, cls.model_fields)
                else f"; indent a parameter further than {quoted(name)}"
            )
            raise Problem(item.line, f"{quoted(key)} stands beside the op {quoted(name)}{fix}")
        if isinstance(given.value, dict) and not switches and "enabled" not in cls.model_fields:
            # It is as clear among the parameters.
            inner = {key: each for key, each in given.value.items() if folded(key) != "enabled"}
            switches = [each for key, each in given.value.items() if key not in inner]
            given = replace(given, value=inner)
        is_enabled = all(_flag(each.node, "enabled") for each in switches)
        return self._entry(cls, name, given, line).changed(is_enabled=is_enabled)

    def _entry(self, cls: type[Op], op: str, given: Node, line: int) -> Entry:
        if not isinstance(given.value, dict):
            first = [] if given.is_null else [next(iter(cls.model_fields), str(given.value))]
            given = Node(line, dict.fromkeys(first, Item(given.line, given)))
        parameters = {}
        inputs = {}
        items = _items(given, cls.model_fields, op, "parameter")
        for name, item in items.items():
            field = FieldType(cls, name)
            if not field.is_image:
                parameters[name] = field.read(item.node, lambda node: self._file(node, op))
                if not field.takes_bool and _has_bool(parameters[name]):
                    raise Problem(item.line, f"{op}'s {name} cannot be true or false")
            elif _is_none(item.node):
                parameters[name] = None
            else:
                inputs[name] = self.image(item.node, f"{op}'s {name}")
        entry = Entry(op_class=cls, parameters=parameters, inputs=inputs, line=line)
        try:
            trial_op(entry)
        except ParameterError as error:
            item = next(
                (items[each] for each in items if each in error.problems), Item(line, given)
            )
            raise Problem(item.line, f"{error}{_comma_hint(item.node)}") from None
        except Exception as error:  # Another package's validator may raise anything.
            raise Problem(line, describe(error)) from None
        return entry

    def _target(self, node: Node, what: str) -> Image:
        line = node.line
        if isinstance(node.value, list) and node.value:
            names = [self._path(each, f"each file of {what}") for each in node.value]
            return Stored(target=tuple(names), line=line)
        text = _text(node, what, "a path or a URL")
        if (name := name_in(text)) is not None:
            return Reference(name=name, line=line)
        if place.scheme_of(place.cleaned(text)) != "warp":
            return Stored(target=self._path(node, what), line=line)
        with at(line):
            image, field, affine = warp_parts(place.cleaned(text))
        source = self._target(Node(line, image), what)
        inputs = {} if field is None else {"field": self._target(Node(line, field), what)}
        self._count_op(line)
        warp = Entry(
            op_class=Warp, parameters={"field": None, "affine": affine}, inputs=inputs, line=line
        )
        return Chain(source=source, entries=(warp,), line=line)

    def _path(self, node: Node, what: str) -> str:
        with at(node.line):
            return _absolute(_text(node, what, "a path"), self._folder)

    def _file(self, node: Node, op: str) -> Path | str:
        path = self._path(node, f"the file of {op}")
        return path if place.scheme_of(path) else Path(path)

    def _count_op(self, line: int) -> None:
        self._ops += 1
        if self._ops > _MAX_OPS:
            raise Problem(line, f"it has over {_MAX_OPS} ops")


def trial_op(entry: Entry) -> Op | None:
    """Make the op with a name in place of each image. Return None if it needs a real pipeline."""
    if any(FieldType(entry.op_class, name).needs_pipeline for name in entry.inputs):
        return None
    return entry.made(dict.fromkeys(entry.inputs, "dataset://"))


def _op_named(name: str, line: int) -> type[Op]:
    if (cls := catalogue.found_op(name)) is not None:
        return cls
    hint = _punctuation_hint(name) or suggestion(name, catalogue.all_ops())
    if folded(name) in ("op", "name", "type"):
        hint = " (the op's own name is the key, as in '- gaussian: {sigma: 2}')"
    raise Problem(
        line,
        f"there is no op {quoted(name)}{hint}; `chunkplan ops` lists those that are installed",
    )


def _has_bool(value: Any) -> bool:
    value = tuple(value.values()) if isinstance(value, dict) else value
    return any(map(_has_bool, value)) if isinstance(value, tuple) else isinstance(value, bool)


def _absolute(text: str, folder: Path) -> str:
    """Return an absolute path, or a URL. `folder` has no links in it, so ``..`` is as it seems."""
    if not (text := place.cleaned(text)):
        raise InputError("the path is empty")
    if (path := place.local_path(text)) is None:
        return text
    if os.name != "nt" and not os.path.lexists(folder / path):
        if re.search(r"[\0-\x1f]", text):
            raise InputError(
                f"the path {text!r} has a control character; put a Windows path in single quotes"
            )
        if PureWindowsPath(text).drive and not text.startswith("/"):
            return text
        path = Path(str(path).replace("\\", "/"))
    return os.path.normpath(folder / path)


class FieldType:
    """What a field of an op takes, as far as that decides how its text is read."""

    def __init__(self, cls: type[Op], name: str) -> None:
        leaves = list(_leaves(cls.model_fields[name].annotation))
        types = {each for each in leaves if isinstance(each, type)} - {NoneType}
        is_typed = all(isinstance(each, type) for each in leaves)
        paths = {each for each in types if issubclass(each, os.PathLike)}
        pipelines = {each for each in types if issubclass(each, BasePipeline)}
        self.is_image = name in cls.op_inputs or bool(pipelines)
        self.needs_pipeline = bool(pipelines) and types == pipelines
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
        """Return a node's value. `as_path` reads a file's name."""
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
        """Read a key. A channel's index has no quotes, and a name that looks like one has."""
        is_index = self._is_per_channel and item.has_plain_key and type(meaning(key)) is int
        return meaning(key) if is_index else key


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yield the types and the literal values in an annotation."""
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


# Keys and their values.


def _validated(model: type[_Model], nodes: Mapping[str, Node], **fields: Any) -> _Model:
    """Make a model of `fields`, and of those among `nodes` that are its options."""
    wanted = options_of(model)
    options = {name: _option(name, node) for name, node in nodes.items() if name in wanted}
    try:
        return model.model_validate(fields | options)
    except ValidationError as error:
        places = [each["loc"] for each in error.errors()]
        name = str(places[0][0])
        items = _listed(nodes[name]) or []
        indices = (each[-1] for each in places if each[0] == name)
        node = next((items[i] for i in indices if isinstance(i, int) and items), nodes[name])
        raise _refusal(node, name, wanted[name]) from None


def _option(name: str, node: Node) -> Any:
    """Return an option's value for pydantic, with the spellings that people use undone."""
    if isinstance(node.value, dict):
        return {key.lower(): _option(name, item.node) for key, item in node.value.items()}
    if items := _listed(node):
        values = tuple(_option(name, each) for each in items)
        return "".join(map(str, values)) if name in ("axes", "order") else values
    if not isinstance(node.value, str):
        return node  # An empty list. No field takes a node, so it is refused.
    if name == "units":
        return None if _is_none(node) else node.value
    if name == "forbidden_is_empty":
        return _flag(node, name)
    if name in ("axes", "order", "kind", "padding"):
        return folded(node.value.replace(",", ""))
    number = meaning(node.value.strip())
    return number if type(number) in (int, float) else node


def _items(node: Node, known: Collection[str], what: str, noun: str = "key") -> dict[str, Item]:
    """Return a mapping's items by their proper spellings, and refuse any that is not `known`."""
    items: dict[str, Item] = {}
    for key, item in _mapping(node, what).items():
        if (name := spelt(key, known)) is None:
            hint = _punctuation_hint(key) or suggestion(key, known)
            takes = ", ".join(known) or "none"
            raise Problem(item.line, f"{what} has no {noun} {quoted(key)}{hint}; it takes {takes}")
        if name in items:
            raise twice(name, items[name].line, item.line)
        items[name] = item
    return items


def _given(node: Node, known: Collection[str], what: str) -> dict[str, Node]:
    """Return a mapping's values as `_items` does, without the keys that have nothing after them."""
    return {
        name: item.node
        for name, item in _items(node, known, what).items()
        if not item.node.is_null and not (name == "chunks" and _is_none(item.node))
    }


def _mapping(node: Node, what: str, wanted: str = "'name: value' pairs") -> dict[str, Item]:
    if not isinstance(node.value, dict):
        raise _refusal(node, what, wanted)
    return node.value


def _text(node: Node, what: str, wanted: str = "text") -> str:
    if not isinstance(node.value, str) or node.is_null:
        raise _refusal(node, what, wanted)
    return node.value


def _flag(node: Node, what: str) -> bool:
    if (value := _FLAGS.get(_text(node, what, "true or false").lower())) is None:
        raise _refusal(node, what, "true or false")
    return value


def _listed(node: Node) -> list[Node] | None:
    """Return the items of a list, or of text such as ``1, 2``. Return None for one value."""
    if isinstance(node.value, list):
        return node.value
    if node.is_plain and isinstance(values := typed(str(node.value)), tuple):
        return [Node(node.line, str(each), is_plain=True) for each in values]
    return None


def _is_none(node: Node) -> bool:
    return node.is_plain and meaning(str(node.value)) is None


def _refusal(node: Node, what: str, wanted: str) -> Problem:
    return Problem(node.line, f"{what} must be {wanted}, not {node}{_comma_hint(node)}")


def _comma_hint(node: Node) -> str:
    if isinstance(node.value, str) and re.search(r"\d,\d", node.value):
        return "; write a fraction as 1.5, and a list as [1, 5]"
    return ""


def _punctuation_hint(key: str) -> str:
    """Guess what was meant by text that was taken for a key."""
    if re.match(r"\w+\s*[:=]", key):
        return " (write 'name: value', with a space after the colon)"
    return " (write a fraction as 1.5, and a list as [1, 5])" if key[:1].isdigit() else ""


def _check_references(images: Mapping[str, Image]) -> None:
    """Refuse cycles and long rows of inputs. A pipeline inside an input counts as one more."""
    heights: dict[str, int] = {}

    def height(path: tuple[str, ...], above: int) -> int:
        if (name := path[-1]) not in heights:
            below = [0]
            for reference, depth in _references_in(images[name]):
                if (inner := spelt(reference.name, images)) is None:
                    continue
                if inner in path:
                    cycle = " -> ".join((*path[path.index(inner) :], inner))
                    raise Problem(reference.line, f"its inputs make a cycle: {cycle}")
                steps = max(depth, 1)
                if above + steps + heights.get(inner, 0) > _MAX_INPUTS_IN_A_ROW:
                    raise Problem(
                        reference.line, f"over {_MAX_INPUTS_IN_A_ROW} inputs each read the next"
                    )
                below.append(steps + height((*path, inner), above + steps))
            heights[name] = max(below)
        return heights[name]

    for name in images:
        height((name,), 0)


def _references_in(image: object, depth: int = 0) -> Iterator[tuple[Reference, int]]:
    """Yield the references in an image, each with the number of chains that it lies in."""
    if isinstance(image, Reference):
        yield image, depth
    elif isinstance(image, Chain):
        for each in image.images:
            yield from _references_in(each, depth + 1)
