"""What servers sent for an export, by which it is told whether they would still send the same.

An unfinished export keeps them in a folder beside its image, in a file for each writer. Each
line is JSON: the format's version, a server's hash, a key, a range of bytes, a tag and a checksum.
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import os
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from chunkplan._export.provenance import hashed
from chunkplan._formats.server import Server, lasting_parameters
from chunkplan._formats.tensor import Receipt, tag_of
from chunkplan._formats.voxels import REMOTE
from chunkplan._graph.node import SourceNode
from chunkplan._pipeline.pipeline import Pipeline

_T = TypeVar("_T")
_R = TypeVar("_R")
_VERSION = 1
# Its presence says that some receipts were lost.
_INCOMPLETE = "incomplete"
_MAX_KEYS_RECORDED = 2**16
_BATCH = 256
_writing = threading.Lock()


def folder_of(image: Path) -> Path:
    return image.with_suffix(".receipts")


class Receipts:
    def __init__(self, pipeline: Pipeline) -> None:
        sources = (each for each in pipeline.node.upstream if isinstance(each, SourceNode))
        self._nodes = [each for each in sources if each.source.server is not None]
        self._servers = {_name_of(each.source.server): each.source.server for each in self._nodes}
        self._file_name = f"{uuid.uuid4().hex}.jsonl"

    @property
    def sources(self) -> set[str]:
        """The names of those that it can vouch for."""
        return {each.source.name for each in self._nodes}

    def save(self, image: Path) -> None:
        """When it returns, those of all that this process has read are on the disk."""
        if not self._nodes:
            return
        with _writing:
            lines = []
            for node in self._nodes:
                assert node.source.version is not None
                waiting = node.source.version.receipts
                name = _name_of(node.source.server)
                if len(waiting) == waiting.maxlen:
                    (folder_of(image) / _INCOMPLETE).touch()
                for _ in range(len(waiting)):
                    lines.append(json.dumps([_VERSION, name, *waiting.popleft()[1:]]) + "\n")
            if lines:
                with (folder_of(image) / self._file_name).open("a", encoding="ascii") as file:
                    file.writelines(dict.fromkeys(lines))
                    file.flush()
                    os.fsync(file.fileno())

    def are_complete(self, image: Path) -> bool:
        folder = folder_of(image)
        return not self._nodes or (folder.is_dir() and not (folder / _INCOMPLETE).exists())

    def first_changed(
        self, image: Path, check_cancelled: Callable[[], None], count: int | None = None
    ) -> str | None:
        """The key of a file that is no longer what was read, among the first `count`."""
        tag_now = functools.lru_cache(_BATCH)(tag_of)

        def changed(line: list[Any]) -> str | None:
            name, key, *rest = line
            server = self._servers.get(name)
            is_same = server and Receipt(server, key, *rest).is_current(tag_now)
            return None if is_same else key

        lines = itertools.islice(_lines(image), count)
        return next(filter(None, _side_by_side(changed, lines, check_cancelled)), None)

    def summary(self, image: Path) -> dict[str, str] | None:
        """For a finished export: the keys, and one hash of their tags. None if they cannot tell."""
        tags: dict[tuple[str, str], str] = {}
        for name, key, _, _, tag, _ in _lines(image):
            if tag is None or tags.setdefault((name, key), tag) != tag:
                return None
            if len(tags) > _MAX_KEYS_RECORDED:
                return None
        if not self.are_complete(image):
            return None
        keys = sorted(tags)
        packed = base64.b64encode(zlib.compress(json.dumps(keys).encode())).decode()
        return {"keys": packed if keys else "", "tags": hashed([tags[each] for each in keys])}

    def match(self, summary: dict[str, str], check_cancelled: Callable[[], None]) -> bool:
        """Whether the servers give the tags that `summary` was made of."""
        packed = base64.b64decode(summary["keys"])
        keys = json.loads(zlib.decompress(packed)) if packed else []
        if any(name not in self._servers for name, _ in keys):
            return False
        tags = _side_by_side(lambda at: tag_of(self._servers[at[0]], at[1]), keys, check_cancelled)
        return hashed(list(tags)) == summary["tags"]


def _name_of(server: Server) -> str:
    return hashed(
        [server.scheme, server.host.rpartition("@")[2], lasting_parameters(server.query)]
    )[:8]


def _lines(image: Path) -> Iterator[list[Any]]:
    for path in sorted(folder_of(image).glob("*.jsonl")):
        with path.open("rb") as file:
            # A run that was killed may have left half a line, of chunks that it never used.
            for line in filter(lambda each: each.endswith(b"\n"), file):
                try:
                    version, name, key, start, stop, tag, checksum = json.loads(line)
                except (ValueError, TypeError):
                    version = None
                if version != _VERSION:
                    name = ""
                    key = path.name
                    start = None
                    stop = None
                    tag = None
                    checksum = ""
                yield [name, key, start, stop, tag, checksum]


def _side_by_side(
    work: Callable[[_T], _R], items: Iterable[_T], check_cancelled: Callable[[], None]
) -> Iterator[_R]:
    remaining = iter(items)
    with ThreadPoolExecutor(REMOTE.slots, "chunkplan-checker") as pool:
        while batch := list(itertools.islice(remaining, _BATCH)):
            for result in pool.map(work, batch):
                check_cancelled()
                yield result
