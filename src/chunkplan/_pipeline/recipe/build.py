"""Open what a recipe names, and make its pipeline."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from chunkplan._devices import Padding
from chunkplan._errors import Cancelled, ChunkplanError, InputError
from chunkplan._formats.overrides import selected
from chunkplan._graph.kernel_op import UnknownUnit, unknown_unit
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline.binding import Inputs
from chunkplan._pipeline.catalogue import folded, spelt, suggestion
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import Named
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
from chunkplan._pipeline.recipe.new_data import NewData
from chunkplan._pipeline.recipe.parameters import Slot, made
from chunkplan._pipeline.recipe.problems import Problem, at, reported

Role: TypeAlias = Literal["file", "chosen", "own"]
"""What a given source is: another file, a layer that the user chose, or the recipe's own, open."""


class Recipe:
    """A recipe that has been checked. Its errors name `file` and a line."""

    def __init__(self, document: Document, file: str) -> None:
        self._document = document
        self._file = file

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

    def open_source(self, engine: Engine | None, data: Any = None) -> Source | Pipeline:
        """What its steps are applied to. `data` is taken as chosen, and may be that itself."""
        builder = self._builder(engine, data, "chosen")
        if data is None:
            self._check_has_source()
        with reported(self._file):
            return builder.named(SOURCE)

    def steps(self, engine: Engine | None, source: Any = None, role: Role = "file") -> list[Step]:
        """With their further inputs open, which may read `source` too."""
        builder = self._builder(engine, source, role)
        with reported(self._file):
            # A file that a disabled step names need not be there.
            return [
                Step(builder.op(entry, keeps_paths=not entry.is_enabled), entry.is_enabled)
                for entry in self._document.chain.entries
            ]

    def pipeline(self, engine: Engine | None, source: Any = None, role: Role = "file") -> Pipeline:
        """Of the enabled steps."""
        builder = self._builder(engine, source, role)
        if source is None:
            self._check_has_source()
        with reported(self._file):
            return builder.pipeline(self._document.chain, builder.named(SOURCE), self.name)

    def _check_has_source(self) -> None:
        if not self.has_source:
            raise InputError(
                f"{self._file} names no source; give it one with source=, or on the command line "
                "as SOURCE --recipe FILE"
            )

    def _builder(self, engine: Engine | None, source: Any, role: Role) -> _Builder:
        if engine is not None and not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r}")
        engine = engine or (source.engine if isinstance(source, Pipeline) else default_engine())
        opened = None if source is None else Inputs(engine).open(source)
        return _Builder(self._document, engine, opened, role)


class _Builder:
    """Opens each name once, and only if something reads it."""

    def __init__(
        self, document: Document, engine: Engine, source: Source | Pipeline | None, role: Role
    ) -> None:
        self._images = document.images
        self._engine = engine
        self._unit_lines = document.unit_lines
        self._opened = {} if source is None else {SOURCE: source}
        self._new: NewData | None = None
        if source is not None and role != "own" and SOURCE in self._images:
            self._new = NewData(document, source, engine, is_chosen=role == "chosen")
            if not self._new.is_whole_source:
                del self._opened[SOURCE]

    def named(self, name: str) -> Source | Pipeline:
        if name not in self._opened:
            opened = self._opened[name] = self._open(image := self._images[name])
            if isinstance(image, Chain) and isinstance(opened, Pipeline) and name != SOURCE:
                opened.named(name)
        return self._opened[name]

    def _open(self, image: Image) -> Source | Pipeline:
        if isinstance(image, Stored):
            return self._replacement(image) or _stored(image)
        if isinstance(image, Chain):
            assert image.source is not None
            return self.pipeline(image, self._open(image.source))
        if (name := spelt(image.name, {*self._images, *self._opened})) is not None:
            return self.named(name)
        if (replacement := self._replacement(image)) is not None:
            return replacement
        if folded(image.name) == SOURCE:
            raise Problem(image.line, "it reads the recipe's source, and none was given")
        if self._engine.datasets.get(image.name) is None:
            hint = suggestion(image.name, (*self._images, SOURCE))
            raise Problem(
                image.line, f"neither its inputs nor the engine have a {image.name!r}{hint}"
            )
        with at(image.line):
            return Named(image.name, self._engine.datasets)

    def _replacement(self, image: Reference | Stored) -> Source | Pipeline | None:
        with at(image.line):
            return None if self._new is None else self._new.instead_of(image)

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
                values[name] = self._replacement(value) or value.target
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
        except ChunkplanError as error:
            if (unit := _unknown_unit(error)) in self._unit_lines:
                raise Problem(self._unit_lines[unit], unknown_unit(unit)) from error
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


def _unknown_unit(error: BaseException | None) -> str:
    """The unit that an error comes down to, if any."""
    while error is not None and not isinstance(error, UnknownUnit):
        error = error.__context__
    return "" if error is None else error.unit


def _stored(image: Stored) -> Source:
    try:
        return _described(image)
    except Problem:
        # 0.1.0 stacked some folders in another way, and its recipes describe that stack.
        with suppress(Problem):
            return _described(image, by_numbers=True)
        raise


def _described(image: Stored, *, by_numbers: bool = False) -> Source:
    with at(image.line):
        target = image.target
        if isinstance(target, Stored):
            source = _described(target, by_numbers=by_numbers)
        elif by_numbers:
            from chunkplan._formats.tiff.names import stacked_by_numbers

            source = open_source(stacked_by_numbers(target))
        else:
            source = open_source(target)
        return selected(image.overrides.over(source), **image.selection)
