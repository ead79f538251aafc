"""Where an export's work is done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from chunkplan._export.feed import Feed
from chunkplan._export.journal import Journal
from chunkplan._export.stream import Round, Stream
from chunkplan._export.workspace import Token

_T = TypeVar("_T")


class Runner(Protocol):
    @property
    def engines(self) -> int: ...

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """With the feed of the result before `arguments`."""

    def pour(
        self, round_: Round, journal: Journal, token: Token, on_voxels: Callable[[int], None]
    ) -> None:
        """Write the shards that are not finished, and enter them in the journal."""


class OnThisMachine:
    engines = 1

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return function(self._feed, *arguments)

    def pour(
        self, round_: Round, journal: Journal, token: Token, on_voxels: Callable[[int], None]
    ) -> None:
        Stream(self._feed, round_).pour(
            round_.span,
            lambda shard: journal.is_finished(round_, shard),
            lambda shard, size_bytes: journal.finish(round_, shard, size_bytes),
            on_voxels,
        )
