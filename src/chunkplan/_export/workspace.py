"""The folder beside an export's destination that holds it until it is finished.

export.json       what is being exported, and in which layout
image-ID/         the arrays, which become the destination; or a TIFF's tiles, and at last its file
image-ID.journal  the finished shards
image-ID.receipts what servers sent for them
lock              held by the one run that may change any of this
run               that run's token, by which workers know that they are still wanted. It is touched
                  every second, by which other runs know of this one where locks do not work
old/              for a moment, the export that is being replaced
"""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from chunkplan._digest import digest
from chunkplan._errors import ExportError, Occupied
from chunkplan._export import receipts
from chunkplan._export.journal import Journal
from chunkplan._export.layout import Layout
from chunkplan._export.litter import LITTER
from chunkplan._files import has_locks, replace_file, take_lock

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
        self._state, self._old = self.folder / "export.json", self.folder / "old"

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
