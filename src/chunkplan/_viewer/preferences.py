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
# This is enough for a budget or the CPU to take effect before the first read. A GPU takes seconds.
_SETUP_WAIT_SECONDS = 0.05
_CHECKS: dict[str, Callable[[Any], object]] = {
    "device": lambda value: type(value) is str and re.fullmatch(r"auto|cpu|cuda(:\d+)?", value),
    "memory": lambda value: type(value) is int and MIN_BYTES <= value <= MAX_BYTES,
    "prefetch": lambda value: type(value) is bool,
}


@dataclass(frozen=True)
class Preferences:
    """The settings of the Engine tab."""

    device: str = "auto"
    memory: int | None = None
    """The budget in bytes, or None for the engine's default."""
    prefetch: bool = True


_unsaved: dict[Path, Preferences] = {}
"""Preferences that could not be written hold until the process ends."""
_setups: weakref.WeakKeyDictionary[Engine, threading.Thread] = weakref.WeakKeyDictionary()
"""The thread that gives each engine the preferences, or has done so."""
_setups_lock = threading.Lock()


def remembered() -> Preferences:
    """Return the stored preferences. Whatever is missing or not understood has its default."""
    if (path := _path()) in _unsaved:
        return _unsaved[path]
    stored = _read(path)
    if stored.get("version") != _VERSION:
        return Preferences()
    return Preferences(
        **{name: stored[name] for name, ok in _CHECKS.items() if ok(stored.get(name))}
    )


def remember(preferences: Preferences) -> str | None:
    """Store the preferences. Return why they will not outlast the process, if they will not."""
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
    """Return the shared engine. The first call starts to set its remembered device and budget."""
    engine = default_engine()
    with _setups_lock:
        if engine in _setups:
            return engine
        arguments = (engine, remembered())
        setup = threading.Thread(target=_apply, args=arguments, name="chunkplan-setup", daemon=True)
        setup.start()
        _setups[engine] = setup
    setup.join(_SETUP_WAIT_SECONDS)
    return engine


def is_taking_preferences(engine: Engine) -> bool:
    return engine in _setups and _setups[engine].is_alive()


def wait_for_preferences(engine: Engine) -> None:
    """Wait until an engine has taken the preferences. Do not call it on the GUI thread."""
    if engine in _setups:
        _setups[engine].join()


def _apply(engine: Engine, wanted: Preferences) -> None:
    # They go one at a time, so that the budget neither waits for a GPU nor is lost with it.
    changes: dict[str, Any] = {"memory": wanted.memory, "device": wanted.device}
    for name, value in changes.items():
        try:
            if value != getattr(Preferences, name):
                engine.backend.configure(**{name: value})
        except ChunkplanError as error:
            notice = f"The remembered {name}, {value}, cannot be used: {error}"
            engine.backend.resources.device.notify(f"remembered {name}", notice)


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
