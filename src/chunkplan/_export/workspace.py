"""The folder that holds an export until it is finished, and its journal of finished shards."""

from __future__ import annotations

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from chunkplan._digest import digest
from chunkplan._errors import ExportError, Occupied
from chunkplan._export import receipts
from chunkplan._export.layout import Layout
from chunkplan._export.options import LITTER
from chunkplan._export.store import files_of
from chunkplan._export.stream import Feed, Round, Stream
from chunkplan._files import has_locks, replace_file, take_lock
from chunkplan._grid import Index

# --- Which shards are finished. An absent file cannot tell, as a shard of zeros has none.

_WORD = np.dtype("<u8")
_WORDS_PER_READ = 2**14


class Journal:
    """A word for each shard, round by round in C order: 0, or one more than its bytes on disk.

    A word is written after its shard is on the disk, so losing one only repeats work.
    """

    def __init__(self, file: Path, folder: Path, layout: Layout, *, writes: bool = False) -> None:
        self.rounds = [Round(folder, layout, levels) for levels in layout.rounds]
        self.file = file
        self._file = file.open("r+b" if writes else "rb", buffering=0)
        firsts = itertools.accumulate((each.span.size for each in self.rounds), initial=0)
        self._firsts = dict(zip(layout.rounds, firsts, strict=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def is_finished(self, round_: Round, shard: Index) -> bool:
        self._seek(round_, shard)
        return any(self._file.read(_WORD.itemsize))

    def finish(self, round_: Round, shard: Index, size_bytes: int) -> None:
        self._put(round_, shard, size_bytes + 1)

    def finished(self, round_: Round) -> Iterator[tuple[Index, int]]:
        """Each shard, and its bytes on disk."""
        for first in range(0, round_.span.size, _WORDS_PER_READ):
            self._file.seek((self._firsts[round_.levels] + first) * _WORD.itemsize)
            count = min(_WORDS_PER_READ, round_.span.size - first)
            if not (content := self._file.read(count * _WORD.itemsize)):
                return
            words = np.frombuffer(content, _WORD, len(content) // _WORD.itemsize)
            for at in np.flatnonzero(words).tolist():
                shard = np.unravel_index(first + at, round_.span.shape)
                yield tuple(map(int, shard)), int(words[at]) - 1

    def finished_bytes(self) -> int:
        """Of voxels, before they are compressed."""
        sizes = (
            round_.box(shard).size * round_.bytes_per_voxel
            for round_ in self.rounds
            for shard, _ in self.finished(round_)
        )
        return round(sum(sizes))

    def is_complete(self, round_: Round) -> bool:
        return sum(1 for _ in self.finished(round_)) == round_.span.size

    def forget_damaged(
        self, is_readable: Callable[[range, Index], bool] = lambda levels, shard: True
    ) -> int:
        """Count and forget shards that have gone, changed size or do not read, and coarser ones."""
        damaged = 0
        is_tainted = False
        for round_ in self.rounds:
            for shard, size_bytes in self.finished(round_):
                is_whole = not is_tainted and round_.bytes_on_disk(shard) == size_bytes
                if not (is_whole and is_readable(round_.levels, shard)):
                    damaged += 1
                    for file in files_of(round_.folder, round_.layout, round_.levels, shard):
                        file.unlink(missing_ok=True)
                    self._put(round_, shard, 0)
            is_tainted = is_tainted or not self.is_complete(round_)
        return damaged

    def _put(self, round_: Round, shard: Index, word: int) -> None:
        self._seek(round_, shard)
        self._file.write(word.to_bytes(_WORD.itemsize, "little"))

    def _seek(self, round_: Round, shard: Index) -> None:
        number = int(np.ravel_multi_index(shard, round_.span.shape))
        self._file.seek((self._firsts[round_.levels] + number) * _WORD.itemsize)


# --- The folder beside an export's destination that holds it until it is finished.
#
# export.json       what is being exported, and in which layout image-ID/         the arrays, which
# become the destination; or a TIFF's tiles, and at last its file image-ID.journal  the finished
# shards image-ID.receipts what servers sent for them lock              held by the one run that may
# change any of this run               that run's token, by which workers know that they are still
# wanted. It is touched                   every second, by which other runs know of this one where
# locks do not work old/              for a moment, the export that is being replaced

SUFFIX = ".partial"
_VERSION = 2
_TOUCH_SECONDS = 1.0
# Some drives keep times to within 2 s.
_WATCH_SECONDS = 5.0
_IMAGE = r"image-[0-9a-f]{32}"
_OURS = re.compile(
    rf"export\.json|{_IMAGE}(\.journal|\.receipts)?|lock|run|old|\.[0-9a-f]{{32}}\.tmp|{LITTER}"
)


@dataclass(frozen=True)
class Unfinished:
    key: dict[str, Any]
    surroundings: str
    layout: list[dict[str, Any]]
    image: str
    """Each has a folder of its own, so a worker that outlives its export cannot spoil the next."""
    version: int = _VERSION
    """1 is that of 0.1.0, whose chunks have no checksums."""


class Token(NamedTuple):
    file: Path
    text: str

    @property
    def is_current(self) -> bool:
        try:
            return self.file.read_text("ascii") == self.text
        except FileNotFoundError:
            return False


class Workspace:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.folder = destination.with_name(destination.name + SUFFIX)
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
        """It raises `Occupied` for one that cannot be read."""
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
        """False once it has become the destination."""
        return all(each.exists() for each in (self.image(state), self.journal_file(state)))

    def image(self, state: Unfinished) -> Path:
        return self.folder / state.image

    def journal_file(self, state: Unfinished) -> Path:
        return self.folder / f"{state.image}.journal"

    def journal(self, state: Unfinished, layout: Layout, *, writes: bool = False) -> Journal:
        return Journal(self.journal_file(state), self.image(state), layout, writes=writes)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock however its process ends."""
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

    def _check_alone(self, lock: IO[bytes]) -> None:
        """A lock may be missing, or reach only this machine. A token that is left is then watched.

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

    @contextmanager
    def running(self) -> Iterator[Token]:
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
        self.clear()
        state = Unfinished(key, surroundings, layout.choices(), f"image-{uuid.uuid4().hex}")
        self.image(state).mkdir()
        receipts.folder_of(self.image(state)).mkdir()
        self.journal_file(state).touch()
        replace_file(self._state, json.dumps(asdict(state)).encode())
        return state

    def commit(self, state: Unfinished) -> None:
        """If it is killed between the two renames, the next run puts the old export back."""
        self._remove(self._old)
        if not has_locks(self.folder):
            # There each write has a temporary file of its own, which a killed run leaves behind.
            for temporary in self.image(state).rglob("*.__lock"):
                temporary.unlink()
        if replaces := self.destination.exists():
            self.destination.rename(self._old)
        try:
            self.image(state).rename(self.destination)
        except BaseException:
            if replaces and not self.destination.exists():
                self._old.rename(self.destination)
            raise
        _flush(self.destination.parent)

    def assembled(self, state: Unfinished) -> Path:
        """Where a TIFF is put together."""
        return self.image(state) / "assembled"

    def commit_file(self, state: Unfinished) -> None:
        # There may be no earlier file, and some network drives have no modes.
        with suppress(OSError):
            shutil.copymode(self.destination, self.assembled(state))
        self.assembled(state).replace(self.destination)
        _flush(self.destination.parent)

    def clear(self) -> None:
        """The journal goes before the shards that it vouches for, and the state last."""
        own = [each for each in self.folder.glob("*") if _OURS.fullmatch(each.name)]
        own.sort(key=lambda each: (each == self._state, each.suffix != ".journal", each.name))
        for entry in own:
            if entry.name != "lock":
                self._remove(entry)

    def _is_mid_swap(self) -> bool:
        """Otherwise `old` is what is left of an export that was being deleted."""
        with suppress(Occupied):
            return (state := self.unfinished()) is not None and self.has_shards(state)
        return False

    @staticmethod
    def _remove(entry: Path) -> None:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def _machine() -> str:
    return digest(socket.gethostname())[:8]


def _flush(folder: Path) -> None:
    """So that a rename outlasts a power cut. Windows cannot open a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# --- Where an export's work is done.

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
