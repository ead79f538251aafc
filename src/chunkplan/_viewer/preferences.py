"""What the viewer remembers from one start to the next. Scripts with no viewer never read it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs

from chunkplan._errors import ChunkplanError, describe
from chunkplan._pipeline.engine import Engine, default_engine

MIN_BYTES = 1_000_000
MAX_BYTES = 10**15
_VERSION = 1
# Enough for a budget or the CPU to take effect before the first read. A GPU takes seconds.
_PATIENCE_SECONDS = 0.05
_CHECKS: dict[str, Callable[[Any], object]] = {
    "device": lambda value: type(value) is str and re.fullmatch(r"auto|cpu|cuda(:\d+)?", value),
    "memory": lambda value: type(value) is int and MIN_BYTES <= value <= MAX_BYTES,
    "prefetch": lambda value: type(value) is bool,
}


@dataclass(frozen=True)
class Preferences:
    device: str = "auto"
    memory: int | None = None
    """The budget in bytes, or None for the engine's default."""
    prefetch: bool = True


_unsaved: dict[Path, Preferences] = {}
"""Those that could not be written hold until the process ends."""
_applying: weakref.WeakKeyDictionary[Engine, threading.Event] = weakref.WeakKeyDictionary()
_applying_lock = threading.Lock()


def remembered() -> Preferences:
    """Whatever is missing or not understood has its default."""
    if (path := _path()) in _unsaved:
        return _unsaved[path]
    stored = _read(path)
    if stored.get("version") != _VERSION:
        return Preferences()
    return Preferences(
        **{name: stored[name] for name, ok in _CHECKS.items() if ok(stored.get(name))}
    )


def remember(preferences: Preferences) -> str | None:
    """Returns why they will not outlast the process, if they will not."""
    path = _path()
    _unsaved[path] = preferences
    version = _read(path).get("version")
    if isinstance(version, int) and version > _VERSION:
        return f"{path} belongs to a newer chunkplan"
    memory = preferences.memory and int(preferences.memory)
    content = {"version": _VERSION, **asdict(preferences), "memory": memory}
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        return f"cannot write {path}: {error.strerror or describe(error)}"
    _unsaved.pop(path, None)
    return None


def viewer_engine() -> Engine:
    """The shared engine. The first call starts giving it the remembered device and budget."""
    engine = default_engine()
    with _applying_lock:
        if engine in _applying:
            return engine
        applied = _applying[engine] = threading.Event()
    arguments = (engine, remembered(), applied)
    threading.Thread(target=_apply, args=arguments, name="chunkplan-setup", daemon=True).start()
    applied.wait(_PATIENCE_SECONDS)
    return engine


def is_taking_preferences(engine: Engine) -> bool:
    return engine in _applying and not _applying[engine].is_set()


def wait_for_preferences(engine: Engine) -> None:
    """Not on the GUI thread."""
    if (applied := _applying.get(engine)) is not None:
        applied.wait()


def _apply(engine: Engine, wanted: Preferences, applied: threading.Event) -> None:
    # One at a time, so that the budget neither waits for a GPU nor is lost with it.
    changes: dict[str, Any] = {"memory": wanted.memory, "device": wanted.device}
    try:
        for name, value in changes.items():
            try:
                if value != getattr(Preferences, name):
                    engine.backend.configure(**{name: value})
            except ChunkplanError as error:
                notice = f"The remembered {name}, {value}, cannot be used: {error}"
                engine.backend.resources.device.notify(f"remembered {name}", notice)
    finally:
        applied.set()


def _path() -> Path:
    chosen = os.environ.get("CHUNKPLAN_CONFIG_DIR")
    folder = chosen or platformdirs.user_config_dir("chunkplan", appauthor=False)
    return Path(folder, "preferences.json")


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}
