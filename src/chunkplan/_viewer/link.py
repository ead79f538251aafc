"""A view's part in named pipelines: it follows the names that it reads, and may be read by one."""

from __future__ import annotations

from collections.abc import Callable

from chunkplan._pipeline import datasets
from chunkplan._pipeline.datasets import Datasets
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline


class Link:
    def __init__(self, pipeline: Pipeline, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when `take_news` has some."""
        self.pipeline, self._wake = pipeline, wake
        self._names: dict[Datasets, str] = {}
        """Under which others read whatever the view shows."""
        self._has_news = False
        datasets.listeners.append(self._on_replaced)

    def url_in(self, engine: Engine, title: str) -> str:
        """By its pipeline's own name if it has one, and else by a name like `title`."""
        names = engine._datasets
        if names not in self._names:
            self._names[names] = self._own_name(names) or names.unused(title)
            names.publish(self._names[names], self.pipeline)
        return datasets.SCHEME + self._names[names]

    def is_read_as(self, name: str) -> bool:
        return name in self._names.values() or name == self._own_name(
            self.pipeline.engine._datasets
        )

    def check(self, pipeline: Pipeline) -> None:
        for names, name in self._names_for(pipeline):
            names.check(name, pipeline)

    def set(self, pipeline: Pipeline) -> None:
        published, self.pipeline = self._names_for(pipeline), pipeline
        for names, name in published:
            names.publish(name, pipeline)

    def take_news(self) -> bool:
        """Whether a name that it reads may mean something else since it was last asked."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def close(self) -> None:
        datasets.listeners.remove(self._on_replaced)
        for names in {self.pipeline.engine._datasets, *self._names}:
            names.let_go(self.pipeline)

    def _own_name(self, names: Datasets) -> str | None:
        name = self.pipeline.name
        return name if name and names.get(name) is self.pipeline else None

    def _names_for(self, pipeline: Pipeline) -> list[tuple[Datasets, str]]:
        """An edit of a named pipeline takes its name."""
        names = self.pipeline.engine._datasets
        is_edit = pipeline.name and pipeline.name == self._own_name(names)
        return list({*self._names.items(), *([(names, str(pipeline.name))] if is_edit else ())})

    def _on_replaced(self) -> None:
        if self.pipeline._last_bound.names:
            self._has_news = True
            self._wake()
