"""What a recipe says, as values. Paths in it are absolute, and nothing in it is open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from chunkplan._devices import Padding
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.op import Op

VERSION = 1
SOURCE = "source"
"""The name by which the rest of a recipe reads its source, whatever that is replaced with."""


class Step(NamedTuple):
    op: Op
    is_enabled: bool = True


@dataclass(frozen=True)
class Reference:
    """``dataset://name``: the source, one of the inputs, or else a pipeline of the engine."""

    name: str
    line: int = 0


@dataclass(frozen=True)
class InMemory:
    """Voxels that no text can name."""

    description: str
    token: str


@dataclass(frozen=True)
class Stored:
    """A target, described anew, and then a selection from that."""

    target: str | tuple[str, ...] | InMemory | Stored
    overrides: Overrides = field(default_factory=Overrides)
    channel: int | None = None
    order: str | None = None
    repeat: Mapping[str, int] = field(default_factory=dict)
    line: int = 0

    @property
    def selection(self) -> dict[str, Any]:
        parts = {"channel": self.channel, "order": self.order, "repeat": self.repeat or None}
        return {name: value for name, value in parts.items() if value is not None}

    @property
    def is_plain(self) -> bool:
        """Its target says it all."""
        return not (self.overrides.given or self.selection or isinstance(self.target, Stored))


@dataclass(frozen=True)
class Entry:
    cls: type[Op]
    values: Mapping[str, Any]
    """A further input is an `Image`."""
    is_enabled: bool = True
    line: int = 0


@dataclass(frozen=True)
class Chain:
    source: Image | None
    entries: tuple[Entry, ...] = ()
    chunks: int | tuple[int, ...] | None = None
    padding: Padding = "edge"
    line: int = 0


Image: TypeAlias = Reference | Stored | Chain


@dataclass(frozen=True)
class Document:
    chain: Chain
    name: str | None = None
    inputs: Mapping[str, Image] = field(default_factory=dict)
    unit_lines: Mapping[str, int] = field(default_factory=dict, compare=False)
    """Where each unit is first given. Any is allowed, until a physical size needs it."""

    @property
    def images(self) -> dict[str, Image]:
        """By the names that references use."""
        source = self.chain.source
        return dict(self.inputs) | ({} if source is None else {SOURCE: source})
