"""Parse metadata, refusing what is too large to be an image's."""

from __future__ import annotations

import json
from typing import Any
from xml.etree import ElementTree

from chunkplan._errors import SourceError

MOST_METADATA_BYTES = 64 * 2**20
MOST_NESTING = 64
MOST_LEVELS = 64
MOST_DECODED_BYTES = 2 * 2**30
MOST_SEARCHED = 20_000
"""Groups and arrays that are looked at for the images in a container."""


class Malformed(SourceError):
    """A document does not parse, as opposed to being past a limit."""


def check_size(size: int, what: object) -> None:
    if size > MOST_METADATA_BYTES:
        raise SourceError(f"{what} is over {MOST_METADATA_BYTES >> 20} MiB, the limit for metadata")


def check_levels(count: int) -> None:
    if count > MOST_LEVELS:
        raise SourceError(f"it has {count:,} levels, and the limit is {MOST_LEVELS}")


def parsed_json(text: bytes | str, what: object) -> dict[str, Any]:
    check_size(len(text), what)
    try:
        content = json.loads(text)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise SourceError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SourceError(f"{what} holds no JSON object")
    layer: list[Any] = [content]
    for _ in range(MOST_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in layer)
        layer = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not layer:
            return content
    raise _too_deep(what)


class _BoundedTree(ElementTree.TreeBuilder):
    """Drops namespaces, which differ between versions of one schema."""

    def __init__(self, what: object) -> None:
        super().__init__()
        self._what, self._depth = what, 0

    def start(self, tag: str, attrs: dict[str, str], /) -> ElementTree.Element:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise _too_deep(self._what)
        return super().start(tag.rpartition("}")[2], attrs)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2])


def parsed_xml(text: bytes | str, what: object) -> ElementTree.Element:
    check_size(len(text), what)
    try:
        return ElementTree.fromstring(text, ElementTree.XMLParser(target=_BoundedTree(what)))
    except ElementTree.ParseError as error:
        raise Malformed(f"{what} is not valid XML: {error}") from None


def _too_deep(what: object) -> SourceError:
    return SourceError(f"{what} nests more than {MOST_NESTING} deep, the limit for metadata")
