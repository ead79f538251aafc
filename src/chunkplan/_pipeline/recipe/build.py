"""Open what a recipe names, and make its pipeline."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Sequence
from typing import Any

from chunkplan._devices import Padding
from chunkplan._errors import Cancelled, ChunkplanError, InputError
from chunkplan._formats.rearranged import selected
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline.binding import Inputs
from chunkplan._pipeline.derived import Named
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe.document import (
    SOURCE,
    Chain,
    Document,
    Entry,
    Image,
    Reference,
    Step,
    Stored,
)
from chunkplan._pipeline.recipe.parameters import Slot, made
from chunkplan._pipeline.recipe.problems import Problem, at, reported
from chunkplan._pipeline.spelling import folded, spelt, suggestion

_log = logging.getLogger("chunkplan")


class Recipe:
    """A recipe that has been checked. Its errors name `file` and a line."""

    def __init__(self, document: Document, file: str) -> None:
        self._document, self._file = document, file

    @property
    def has_source(self) -> bool:
        return self._document.chain.source is not None

    @property
    def name(self) -> str | None:
        return self._document.name

    @property
    def chunks(self) -> int | tuple[int, ...] | None:
        return self._document.chain.chunks

    @property
    def padding(self) -> Padding:
        return self._document.chain.padding

    def open_source(self, engine: Engine | None) -> Source | Pipeline:
        builder = self._builder(engine, None)
        self._check_has_source()
        with reported(self._file):
            return builder.named(SOURCE)

    def steps(self, engine: Engine | None, source: Any = None) -> list[Step]:
        """With their further inputs open.

        Give the `source` that they will be applied to, since those inputs may read it too.
        """
        builder = self._builder(engine, source)
        with reported(self._file):
            # A file that a disabled step names need not be there.
            return [
                Step(builder.op(entry, keeps_paths=not entry.is_enabled), entry.is_enabled)
                for entry in self._document.chain.entries
            ]

    def pipeline(self, engine: Engine | None, source: Any = None) -> Pipeline:
        """Of the enabled steps."""
        builder = self._builder(engine, source)
        if source is None:
            self._check_has_source()
        with reported(self._file):
            return builder.pipeline(self._document.chain, builder.named(SOURCE), self.name)

    def warn_of_replacing_source(self) -> None:
        """Ops that are part of its source go with it, which is easy to overlook."""
        image, images = self._document.chain.source, self._document.images
        names: list[str] = []
        while isinstance(image, Reference | Chain):
            if isinstance(image, Reference):
                image = images.get(spelt(image.name, images) or "")
                continue
            names[:0] = [entry.cls.name for entry in image.entries if entry.is_enabled]
            image = image.source
        if names:
            _log.warning(
                "%s: the given source replaces a pipeline, so it does not go through %s",
                self._file,
                ", ".join(names),
            )

    def _check_has_source(self) -> None:
        if not self.has_source:
            raise InputError(
                f"{self._file} names no source; give it one with source=, or on the command line "
                "as SOURCE --recipe FILE"
            )

    def _builder(self, engine: Engine | None, source: Any) -> _Builder:
        if engine is not None and not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r}")
        engine = engine or (source.engine if isinstance(source, Pipeline) else default_engine())
        opened = None if source is None else Inputs(engine).open(source)
        return _Builder(self._document, engine, opened)


class _Builder:
    """Opens each name once, and only if something reads it."""

    def __init__(
        self, document: Document, engine: Engine, source: Source | Pipeline | None
    ) -> None:
        self._images, self._engine = document.images, engine
        self._opened = {} if source is None else {SOURCE: source}

    def named(self, name: str) -> Source | Pipeline:
        if name not in self._opened:
            opened = self._opened[name] = self._open(image := self._images[name])
            if isinstance(image, Chain) and isinstance(opened, Pipeline) and name != SOURCE:
                opened._called(name)
        return self._opened[name]

    def _open(self, image: Image) -> Source | Pipeline:
        if isinstance(image, Stored):
            return _stored(image)
        if isinstance(image, Chain):
            assert image.source is not None
            return self.pipeline(image, self._open(image.source))
        if (name := spelt(image.name, {*self._images, *self._opened})) is not None:
            return self.named(name)
        if folded(image.name) == SOURCE:
            raise Problem(image.line, "it reads the recipe's source, and none was given")
        if self._engine._datasets.get(image.name) is None:
            hint = suggestion(image.name, (*self._images, SOURCE))
            raise Problem(
                image.line, f"neither its inputs nor the engine have a {image.name!r}{hint}"
            )
        with at(image.line):
            return Named(image.name, self._engine._datasets)

    def op(self, entry: Entry, *, keeps_paths: bool) -> Op:
        values = dict(entry.values)
        for name, value in entry.values.items():
            if not isinstance(value, Reference | Stored | Chain):
                continue
            if Slot(entry.cls, name).needs_pipeline:
                opened = self._open(value)
                is_ready = isinstance(opened, Pipeline)
                values[name] = opened if is_ready else Pipeline(opened, engine=self._engine)
            elif keeps_paths and isinstance(value, Stored) and value.is_plain:
                values[name] = value.target
            else:
                values[name] = self._open(value)
        with at(entry.line):
            return made(entry.cls, values)

    def pipeline(
        self, chain: Chain, source: Source | Pipeline, name: str | None = None
    ) -> Pipeline:
        entries = [entry for entry in chain.entries if entry.is_enabled]
        ops = [self.op(entry, keeps_paths=True) for entry in entries]
        try:
            return Pipeline(source, ops, chain.chunks, chain.padding, name, self._engine)
        except Cancelled:
            raise
        except ChunkplanError:
            lines = [chain.line, *(entry.line for entry in entries), chain.line]
            with at(lines[self._fewest_that_fail(chain, source, ops)]):
                raise

    def _fewest_that_fail(self, chain: Chain, source: Source | Pipeline, ops: Sequence[Op]) -> int:
        def fails(count: int) -> bool:
            try:
                Pipeline(source, ops[:count], chain.chunks, chain.padding, None, self._engine)
            except ChunkplanError:
                return True
            return False

        return bisect.bisect_left(range(len(ops) + 1), True, key=fails)


def _stored(image: Stored) -> Source:
    with at(image.line):
        target = image.target
        source = _stored(target) if isinstance(target, Stored) else open_source(target)
        return selected(image.overrides.over(source), **image.selection)
