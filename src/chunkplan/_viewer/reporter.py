"""The notifications about one pipeline in one view. Each is given once."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable

from chunkplan._errors import describe
from chunkplan._graph.versions import Version
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.live_layer import LiveLayer
from chunkplan._viewer.notices import ask, show_error

# A new layer starts zoomed out until its first draw, and that is nothing to ask about.
_ASK_AFTER_SECONDS = 0.25
# A notification fades, and takes its button with it.
_OFFER_AGAIN_SECONDS = 30
_offered_at: weakref.WeakKeyDictionary[Version, float] = weakref.WeakKeyDictionary()
"""The views of a file's channels and results share a version, and so one offer."""


class Reporter:
    def __init__(self) -> None:
        self._told: set[str] = set()
        self._asked_level = -1
        self._asking_since: dict[int | None, float] = {}

    def catch_up(
        self, live: LiveLayer, pipeline: Pipeline, confirm: Callable[[str, int], None]
    ) -> bool:
        """False if it has something that it is too soon to say."""
        screen, target = live.screen, live.screen.target
        # With async slicing, the frame may still be that of the pipeline before an edit.
        failure = target and target.frame.window.pipeline is pipeline and target.frame.failure
        if failure and pipeline._node.ended is None:
            self.tell(live, describe(failure), "chunks")
        if (problem := screen.problem) is not None:
            self.tell(live, describe(problem))
        question = screen.question
        if question is None or target is None or target.frame.level <= self._asked_level:
            self._asking_since.pop(live.channel, None)
            return True
        since = self._asking_since.setdefault(live.channel, time.monotonic())
        if time.monotonic() - since < _ASK_AFTER_SECONDS:
            return False
        self._asked_level = level = target.frame.level
        ask(f"{live.layer.name}: {question}", "Compute", confirm, target.lineage, level)
        return True

    def offer_reload(self, live: LiveLayer, pipeline: Pipeline, reload: Callable[[], None]) -> None:
        if (version := pipeline._node.ended) is None:
            return
        if time.monotonic() > _offered_at.get(version, -math.inf) + _OFFER_AGAIN_SECONDS:
            _offered_at[version] = time.monotonic()
            ask(f"Changed since it was opened: the source of {live.layer.name}", "Reload", reload)

    def tell(self, live: LiveLayer, message: str, subject: str | None = None) -> None:
        if (subject or message) not in self._told:
            self._told.add(subject or message)
            show_error(f"{live.layer.name}: {message}")
