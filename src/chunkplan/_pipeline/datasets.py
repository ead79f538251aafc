"""The names under which an engine's pipelines can be read, as ``dataset://name``."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from chunkplan._errors import InputError

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

SCHEME = "dataset://"

listeners: list[Callable[[], None]] = []
"""Called after a name has been given to a pipeline, on the thread that did it."""
_of_all_engines: weakref.WeakValueDictionary[int, Datasets] = weakref.WeakValueDictionary()


class Datasets:
    def __init__(self) -> None:
        self.changes = 0
        self._named: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._kept: dict[str, Pipeline] = {}
        """A name keeps its pipeline alive, until a view that showed it lets go."""
        self._lock = threading.RLock()

    def get(self, name: str) -> Pipeline | None:
        return self._named.get(name)

    def __getitem__(self, name: str) -> Pipeline:
        if (pipeline := self.get(name)) is not None:
            return pipeline
        known = f"it has {', '.join(map(repr, self._named))}" if self._named else "it has none"
        elsewhere = "; another engine has one" * (latest_with(name) is not None)
        raise InputError(f"this engine has no pipeline named {name!r} ({known}){elsewhere}")

    def check(self, name: str, pipeline: Pipeline) -> None:
        """Refuse a name that the pipeline reads."""
        if (path := pipeline._bound.path_to(self, name)) is not None:
            steps = " -> ".join(SCHEME + each for each in (name, *path))
            raise InputError(f"the pipeline {name!r} would read itself, in the cycle {steps}")

    def publish(self, name: str, pipeline: Pipeline) -> None:
        with self._lock:
            self.check(name, pipeline)
            self._named[name] = self._kept[name] = pipeline
            self.changes += 1
        _of_all_engines.pop(id(self), None)
        _of_all_engines[id(self)] = self
        for listener in list(listeners):
            listener()

    def let_go(self, pipeline: Pipeline) -> None:
        """Its names then last only as long as something else has it."""
        with self._lock:
            self._kept = {name: each for name, each in self._kept.items() if each is not pipeline}

    def unused(self, name: str) -> str:
        candidates = (f"{name} {number}" if number > 1 else name for number in range(1, 2**31))
        return next(each for each in candidates if self.get(each) is None)

    def close(self) -> None:
        _of_all_engines.pop(id(self), None)
        self._kept = {}


def latest_with(name: str) -> Datasets | None:
    """Among open engines, the one with this name that named anything last."""
    return next((each for each in list(_of_all_engines.values())[::-1] if each.get(name)), None)
