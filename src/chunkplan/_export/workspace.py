"""The folder NAME.partial, which holds an export until it is finished, and the commit.

export.json        what is being exported, and in which layout
image-ID/          the arrays, which become the destination; or a TIFF's tiles, and then its file
image-ID.journal   the finished shards
image-ID.passes    the hash of what the passes found that those were made with
image-ID.receipts  what servers sent for them
lock               held by the one run that may change any of this
run                that run's token, by which workers know that they are still wanted. It is
                   touched every second, by which other runs know of it where locks do not work
old/               for a moment, the export that is being replaced
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import os
import re
import shutil
import socket
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from chunkplan._digest import digest
from chunkplan._errors import ExportError, Occupied
from chunkplan._export.layout import Layout, Round, Writer
from chunkplan._export.options import LITTER
from chunkplan._export.provenance import hashed
from chunkplan._files import has_locks, replace_file, take_lock
from chunkplan._formats.server import Server, lasting_parameters
from chunkplan._formats.tensor import Receipt, tag_of
from chunkplan._formats.voxels import REMOTE_PACE
from chunkplan._graph.node import SourceNode
from chunkplan._graph.source import Source
from chunkplan._grid import Index
from chunkplan._pipeline.pipeline import Pipeline

_T = TypeVar("_T")
_R = TypeVar("_R")
LogLine: TypeAlias = tuple[Any, ...]
"""A line of a `ReadLog`, without its version."""

_VERSION = 2
_TOUCH_SECONDS = 1.0
# Some drives keep times to within 2 s.
_WATCH_SECONDS = 5.0
_IMAGE = r"image-[0-9a-f]{32}"
_OURS = re.compile(
    rf"export\.json|{_IMAGE}(\.journal|\.passes|\.receipts)?|lock|run|old"
    rf"|\.[0-9a-f]{{32}}\.tmp|{LITTER}"
)
_WORD = np.dtype("<u8")
_WORDS_PER_READ = 2**14
_LOG_VERSION = 1
_PASSES_VERSION = 1
_MAX_KEYS_RECORDED = 2**16
_REQUESTS_PER_BATCH = 256
_log_lock = threading.Lock()


@dataclass(frozen=True)
class Unfinished:
    """An unfinished export, as export.json describes it."""

    key: dict[str, Any]
    """What is being exported. Only shards of equal keys may be mixed."""
    surroundings: str
    """The `Fingerprint.surroundings` that it began with."""
    layout: list[dict[str, Any]]
    image: str
    """The name of its folder. It is unique, so a worker of an earlier export cannot write there."""
    version: int = _VERSION
    """The version of export.json. Release 0.1.0 wrote version 1."""


class Token(NamedTuple):
    """Tells a run and its workers whether it is still the one that may write."""

    file: Path
    text: str

    @property
    def is_current(self) -> bool:
        try:
            return self.file.read_text("ascii") == self.text
        except FileNotFoundError:
            return False


class Workspace:
    """The folder beside a destination in which its export is built."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.folder = destination.with_name(f"{destination.name}.partial")
        self._state = self.folder / "export.json"
        self._old = self.folder / "old"

    def check_is_ours(self) -> None:
        if not os.path.lexists(self.folder):
            return
        is_folder = self.folder.is_dir() and not self.folder.is_symlink()
        names = [each.name for each in self.folder.iterdir()] if is_folder else [""]
        is_begun = self._state.name in names or self._old.name not in names
        if not (is_begun and all(map(_OURS.fullmatch, names))):
            raise ExportError(
                f"{self.folder} is where this export would be kept until it is finished, but it "
                "holds something else; move that, or export under another name"
            )

    def unfinished(self) -> Unfinished | None:
        """Return the export that is here, if any. One that cannot be read raises `Occupied`."""
        try:
            saved = json.loads(self._state.read_bytes())
            if saved["version"] > _VERSION:
                raise Occupied(
                    f"{self.folder} holds an unfinished export of a later release; upgrade to "
                    "resume it, or overwrite to start afresh"
                )
            state = Unfinished(**saved)
            if not re.fullmatch(_IMAGE, state.image):
                raise ValueError(state.image)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise Occupied(f"{self._state} is damaged; overwrite to start afresh") from None
        return state

    def has_shards(self, state: Unfinished) -> bool:
        """Return whether its shards and journal are here, which they are not after the commit."""
        return all(each.exists() for each in (self.image(state), self.journal_file(state)))

    def image(self, state: Unfinished) -> Path:
        return self.folder / state.image

    def journal_file(self, state: Unfinished) -> Path:
        return self.folder / f"{state.image}.journal"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and undo half a commit. The lock never outlives its process."""
        made = [each for each in self.folder.parents if not each.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self.folder / "lock"
        with lock.open("ab") as held:
            self._check_alone(held)
            try:
                if self._old.exists() and not self.destination.exists() and self._is_mid_swap():
                    self._old.rename(self.destination)
                yield
            finally:
                with suppress(OSError):
                    if not self._state.exists():
                        # While it is held, or the next run could lock a file that is about to go.
                        # Windows deletes no open file.
                        if sys.platform == "win32":
                            held.close()
                        lock.unlink()
                held.close()
                with suppress(OSError):
                    for folder in (self.folder, *made):
                        folder.rmdir()

    @contextmanager
    def running(self) -> Iterator[Token]:
        """Write this run's token, and keep touching it."""
        token = Token(self.folder / "run", _machine() + uuid.uuid4().hex)
        replace_file(token.file, token.text.encode())
        ended = threading.Event()

        def touch() -> None:
            while not ended.wait(_TOUCH_SECONDS):
                with suppress(OSError):
                    os.utime(token.file)

        toucher = threading.Thread(target=touch, name="chunkplan-token", daemon=True)
        toucher.start()
        try:
            yield token
        finally:
            ended.set()
            toucher.join()
            if token.is_current:
                token.file.unlink()

    def begin(self, key: dict[str, Any], surroundings: str, layout: Layout) -> Unfinished:
        """Discard what is here, and start an export with no shards."""
        self.clear()
        state = Unfinished(key, surroundings, layout.choices(), f"image-{uuid.uuid4().hex}")
        self.image(state).mkdir()
        _read_log_folder(self.image(state)).mkdir()
        self.journal_file(state).touch()
        replace_file(self._state, json.dumps(asdict(state)).encode())
        return state

    def restart(self, state: Unfinished) -> Unfinished:
        """Discard an export's shards, but keep its read log."""
        new = replace(state, image=f"image-{uuid.uuid4().hex}")
        self.journal_file(state).unlink()
        _read_log_folder(self.image(state)).rename(_read_log_folder(self.image(new)))
        self.image(new).mkdir()
        self.journal_file(new).touch()
        replace_file(self._state, json.dumps(asdict(new)).encode())
        _remove(self.image(state))
        return new

    def agrees_on_passes(self, state: Unfinished, found: str) -> bool:
        """Return whether its shards are made with summaries of this hash. The first is recorded."""
        file = self.folder / f"{state.image}.passes"
        content = json.dumps({"version": _PASSES_VERSION, "hash": found}).encode()
        if not file.exists():
            replace_file(file, content)
        return file.read_bytes() == content

    def commit(self, finished: Path) -> None:
        """Rename a finished file or folder to the destination."""
        if finished.is_dir():
            self._swap_in(finished)
        else:
            # There may be no earlier file, and some network drives have no modes.
            with suppress(OSError):
                shutil.copymode(self.destination, finished)
            finished.replace(self.destination)
        _flush(self.destination.parent)

    def clear(self) -> None:
        """Delete all but the lock: the journal before the shards it vouches for, the state last."""
        own = [each for each in self.folder.glob("*") if _OURS.fullmatch(each.name)]
        own.sort(key=lambda each: (each == self._state, each.suffix != ".journal", each.name))
        for entry in own:
            if entry.name != "lock":
                _remove(entry)

    def _swap_in(self, image: Path) -> None:
        """Take two renames. If a run is killed between them, the next puts the old export back."""
        _remove(self._old)
        if not has_locks(self.folder):
            # There each write has a temporary file of its own, which a killed run leaves behind.
            for temporary in image.rglob("*.__lock"):
                temporary.unlink()
        if replaces := self.destination.exists():
            self.destination.rename(self._old)
        try:
            image.rename(self.destination)
        except BaseException:
            if replaces and not self.destination.exists():
                self._old.rename(self.destination)
            raise

    def _is_mid_swap(self) -> bool:
        """Return whether `old` is whole, and not the rest of an export that was being deleted."""
        with suppress(Occupied):
            return (state := self.unfinished()) is not None and self.has_shards(state)
        return False

    def _check_alone(self, lock: IO[bytes]) -> None:
        """Take the lock. As it may be missing, or reach only this machine, watch any token too.

        If two runs still start together, the one whose token is replaced fails.
        """
        running = ExportError(f"another export to {self.destination} is running")
        try:
            is_locked = take_lock(lock)
        except (BlockingIOError, PermissionError):
            raise running from None
        if (left := self._token_state()) is None or (is_locked and left[0].startswith(_machine())):
            return
        deadline = time.monotonic() + _WATCH_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_TOUCH_SECONDS / 4)
            if self._token_state() != left:
                raise running

    def _token_state(self) -> tuple[str, int] | None:
        # A network drive is sure to tell the latest time only of a file that has just been opened.
        with suppress(FileNotFoundError), (self.folder / "run").open(encoding="latin-1") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime_ns
        return None


class Journal:
    """Records which shards are finished. An absent file cannot tell, as a shard of zeros has none.

    It has a word for each shard, round by round in C order: 0, or one more than its bytes on disk.
    A word is written after its shard is on the disk, so losing one only repeats work.
    """

    def __init__(self, file: Path, writer: Writer, *, writes: bool = False) -> None:
        self.file = file
        self.writer = writer
        self.rounds = writer.layout.rounds
        self._stream = file.open("r+b" if writes else "rb", buffering=0)
        firsts = itertools.accumulate((each.span.size for each in self.rounds), initial=0)
        self._first_words = {each.numbers: next(firsts) for each in self.rounds}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def is_finished(self, round_: Round, shard: Index) -> bool:
        self._seek(round_, shard)
        return any(self._stream.read(_WORD.itemsize))

    def finish(self, round_: Round, shard: Index, size_bytes: int) -> None:
        self._put(round_, shard, size_bytes + 1)

    def finished(self, round_: Round) -> Iterator[tuple[Index, int]]:
        """Yield each finished shard, with the bytes on disk that it had."""
        for first in range(0, round_.span.size, _WORDS_PER_READ):
            self._stream.seek((self._first_words[round_.numbers] + first) * _WORD.itemsize)
            count = min(_WORDS_PER_READ, round_.span.size - first)
            if not (content := self._stream.read(count * _WORD.itemsize)):
                return
            words = np.frombuffer(content, _WORD, len(content) // _WORD.itemsize)
            for at in np.flatnonzero(words).tolist():
                shard = np.unravel_index(first + at, round_.span.shape)
                yield tuple(map(int, shard)), int(words[at]) - 1

    def finished_bytes(self) -> int:
        """Return the size of the finished shards' voxels, before they are compressed."""
        sizes = (
            round_.box(shard).size * round_.bytes_per_voxel
            for round_ in self.rounds
            for shard, _ in self.finished(round_)
        )
        return round(sum(sizes))

    def is_complete(self, round_: Round) -> bool:
        return sum(1 for _ in self.finished(round_)) == round_.span.size

    def forget_damaged(self, check_cancelled: Callable[[], None], *, reads_back: bool) -> None:
        """Delete shards that changed size or do not read back, and all that are pooled later."""
        is_tainted = False
        for round_ in self.rounds:
            for shard, size_bytes in self.finished(round_):
                check_cancelled()
                is_whole = not is_tainted and self.writer.bytes_on_disk(round_, shard) == size_bytes
                if is_whole and (not reads_back or self.writer.is_readable(round_, shard)):
                    continue
                for number in round_.numbers:
                    for file in self.writer.files_of(number, shard):
                        file.unlink(missing_ok=True)
                self._put(round_, shard, 0)
            is_tainted = is_tainted or not self.is_complete(round_)

    def _put(self, round_: Round, shard: Index, word: int) -> None:
        self._seek(round_, shard)
        self._stream.write(word.to_bytes(_WORD.itemsize, "little"))

    def _seek(self, round_: Round, shard: Index) -> None:
        number = int(np.ravel_multi_index(shard, round_.span.shape))
        self._stream.seek((self._first_words[round_.numbers] + number) * _WORD.itemsize)


class ReadLog:
    """Records what servers sent for an export's shards, to tell if they would still send the same.

    Each writer of shards appends to a file of its own. A line is JSON: the format's version, a
    server's hash, a key, a range of bytes, an ETag and a checksum.
    """

    def __init__(self, pipeline: Pipeline, image: Path) -> None:
        self._pipeline = pipeline
        self.sources = served_sources(pipeline)
        self._servers = {_server_hash(each.server): each.server for each in self.sources}
        self._folder = _read_log_folder(image)
        self._file = self._folder / f"{uuid.uuid4().hex}.jsonl"
        # Its presence says that some lines were lost.
        self._incomplete = self._folder / "incomplete"

    def save(self) -> None:
        """Put all that this process has read so far on the disk."""
        if not self.sources:
            return
        with _log_lock:
            lines = []
            for source in self.sources:
                assert source.version is not None
                waiting = source.version.receipts
                name = _server_hash(source.server)
                if len(waiting) == waiting.maxlen:
                    self._incomplete.touch()
                for _ in range(len(waiting)):
                    lines.append((name, *waiting.popleft()[1:]))
            self.add(lines)

    def add(self, lines: Sequence[LogLine]) -> None:
        """Record what servers have sent, to this process or for an earlier run's passes."""
        if lines:
            with self._file.open("a", encoding="ascii") as file:
                file.writelines(json.dumps([_LOG_VERSION, *s]) + "\n" for s in dict.fromkeys(lines))
                file.flush()
                os.fsync(file.fileno())

    def is_complete(self) -> bool:
        return not self.sources or (self._folder.is_dir() and not self._incomplete.exists())

    def first_changed(
        self, check_cancelled: Callable[[], None], max_lines: int | None = None
    ) -> str | None:
        """Return the key of a file on a server that is not what was read, if there is one."""
        lines = itertools.islice(self.lines(), max_lines)
        return changed_on_server(self._pipeline, lines, check_cancelled)

    def summary(self) -> dict[str, str] | None:
        """Return the keys and one hash of their ETags, or None if those cannot show a change."""
        if not self.is_complete():
            return None
        tags: dict[tuple[str, str], str] = {}
        for name, key, _, _, tag, _ in self.lines():
            is_sure = tag is not None and tags.setdefault((name, key), tag) == tag
            if not is_sure or len(tags) > _MAX_KEYS_RECORDED:
                return None
        keys = sorted(tags)
        packed = base64.b64encode(zlib.compress(json.dumps(keys).encode())).decode()
        return {"keys": packed if keys else "", "tags": hashed([tags[each] for each in keys])}

    def matches(self, summary: dict[str, str], check_cancelled: Callable[[], None]) -> bool:
        """Return whether the servers still give the ETags of a finished export's `summary`."""
        packed = base64.b64decode(summary["keys"])
        keys = json.loads(zlib.decompress(packed)) if packed else []
        if any(name not in self._servers for name, _ in keys):
            return False
        tags = _map_in_threads(
            lambda at: tag_of(self._servers[at[0]], at[1]), keys, check_cancelled
        )
        return hashed(list(tags)) == summary["tags"]

    def lines(self) -> Iterator[LogLine]:
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                # A run that was killed may have left half a line, of chunks that it never used.
                for line in filter(lambda each: each.endswith(b"\n"), file):
                    try:
                        version, name, key, start, stop, tag, checksum = json.loads(line)
                    except (ValueError, TypeError):
                        version = None
                    if version == _LOG_VERSION:
                        yield name, key, start, stop, tag, checksum
                    else:
                        # No server has this name, so it counts as a change.
                        yield "", path.name, None, None, None, ""


def unsaved_lines(pipeline: Pipeline) -> list[LogLine] | None:
    """Return what servers have sent this process and no log has taken, or None if some is lost."""
    lines: list[LogLine] = []
    for source in served_sources(pipeline):
        assert source.version is not None
        waiting = source.version.receipts.copy()
        if len(waiting) == waiting.maxlen:
            return None
        name = _server_hash(source.server)
        lines += ((name, *each[1:]) for each in waiting)
    return lines


def changed_on_server(
    pipeline: Pipeline, lines: Iterable[LogLine], check_cancelled: Callable[[], None]
) -> str | None:
    """Return the key of a file on a server that is not what some lines say, if there is one."""
    servers = {_server_hash(each.server): each.server for each in served_sources(pipeline)}
    tag_now = functools.lru_cache(_REQUESTS_PER_BATCH)(tag_of)

    def changed(line: LogLine) -> str | None:
        name, key, *rest = line
        server = servers.get(name)
        is_same = server and Receipt(server, key, *rest).is_current(tag_now)
        return None if is_same else key

    return next(filter(None, _map_in_threads(changed, lines, check_cancelled)), None)


def served_sources(pipeline: Pipeline) -> list[Source]:
    sources = (each.source for each in pipeline.node.upstream if isinstance(each, SourceNode))
    return [each for each in sources if each.server is not None]


def _read_log_folder(image: Path) -> Path:
    return image.with_suffix(".receipts")


def _server_hash(server: Server) -> str:
    host = server.host.rpartition("@")[2]
    return hashed([server.scheme, host, lasting_parameters(server.query)])[:8]


def _map_in_threads(
    work: Callable[[_T], _R], items: Iterable[_T], check_cancelled: Callable[[], None]
) -> Iterator[_R]:
    remaining = iter(items)
    with ThreadPoolExecutor(REMOTE_PACE.slots, "chunkplan-checker") as pool:
        while batch := list(itertools.islice(remaining, _REQUESTS_PER_BATCH)):
            for result in pool.map(work, batch):
                check_cancelled()
                yield result


def _machine() -> str:
    return digest(socket.gethostname())[:8]


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


def _flush(folder: Path) -> None:
    """Make a rename in a folder outlast a power cut. Windows cannot open a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
