"""Recipes: save a pipeline's spec as YAML or as Python, and build a pipeline from a recipe.

`writing` and `python` turn a spec into text. The other way, `syntax` and `reading` make a spec of
text, and `new_data` says what other data replaces in it. `Pipeline.load` lies above this package,
so whoever reads a recipe passes the class `Pipeline` as `make`.
"""

from __future__ import annotations

import bisect
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeAlias

from chunkplan._devices import Padding
from chunkplan._errors import Cancelled, ChunkplanError, InputError
from chunkplan._files import promised_format, replace_file
from chunkplan._formats import place
from chunkplan._formats.overrides import selected
from chunkplan._formats.recorded import recipe_in
from chunkplan._graph.keys import identity
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._grid.info import unknown_unit
from chunkplan._pipeline.binding import (
    BasePipeline,
    Builder,
    EngineLike,
    Inputs,
    Named,
    P,
    latest_with,
    name_in,
)
from chunkplan._pipeline.catalogue import folded, spelt, suggestion
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import Warped, warp_parts
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.recipe.new_data import NewData, reads_file_of
from chunkplan._pipeline.recipe.python import as_script
from chunkplan._pipeline.recipe.reading import FieldType, read_document
from chunkplan._pipeline.recipe.syntax import Problem, at, reported
from chunkplan._pipeline.recipe.writing import as_yaml, document_of
from chunkplan._pipeline.spec import (
    SOURCE,
    WARPED,
    Chain,
    Document,
    Entry,
    Image,
    InMemory,
    Reference,
    Stored,
)
from chunkplan._secrets import redacted
from chunkplan.ops import Warp
from chunkplan.ops._fields import UnknownUnit

SUFFIXES = (".yaml", ".yml")
# PyYAML scans about a megabyte a second, and the other limits show only as it goes.
_MAX_BYTES = 2**20

Role: TypeAlias = Literal["file", "chosen", "own"]
"""What a given source is: another file, a layer that the user chose, or the recipe's own, open."""


class Step(NamedTuple):
    """An op in a recipe, which may be switched off."""

    op: Op
    is_enabled: bool = True


def save(
    path: str | os.PathLike[str],
    pipeline: BasePipeline,
    steps: Sequence[Step] | None = None,
    *,
    with_source: bool = True,
) -> None:
    """Write a pipeline's recipe to a file, with `steps` in place of its ops if they are given."""
    name, file = _located(path)
    if (ending := promised_format(Path(name).name)) not in (None, *SUFFIXES):
        raise InputError(
            f"a recipe is YAML, and cannot be written as {ending}; call it .yaml, or use export "
            "to write the voxels"
        )
    content = as_text(pipeline, steps, with_source=with_source, folder=file.parent).encode()
    _check_size(len(content), name)
    try:
        replace_file(file, content)
    except OSError as error:
        cause = error.strerror if file.parent.is_dir() else f"there is no folder {file.parent}"
        raise InputError(f"cannot write {name}: {cause or error}") from error


def as_text(
    pipeline: BasePipeline,
    steps: Sequence[Step] | None = None,
    *,
    with_source: bool = True,
    folder: Path | None = None,
    is_shared: bool = False,
) -> str:
    """Return a pipeline's recipe, with `steps` in place of its ops if they are given.

    Paths near `folder` are relative to it, and if the recipe `is_shared`, all of them are.
    """
    if with_source and (reason := why_source_unsaveable(pipeline)):
        raise InputError(f"{reason}. Save the rest with with_source=False")
    spec = pipeline.spec if steps is None else _with_steps(pipeline, steps)
    document = document_of(spec, pipeline.engine, with_source=with_source)
    folder = folder and folder.resolve()
    text = as_yaml(document, folder, is_shared=is_shared)
    if not with_source and reads_file_of(document, document_of(spec)):
        raise InputError(
            "a further input is from the same file as the source, and could not follow it to "
            "other data; save the source too, which other data still replaces"
        )
    try:
        read_document(text, folder or Path.cwd())
    except Problem as problem:
        raise InputError(f"the recipe could not be read back: {problem}") from None
    return text


def as_python(pipeline: BasePipeline) -> str:
    """Return a script that sets ``pipeline``."""
    return as_script(document_of(pipeline.spec, pipeline.engine))


def why_source_unsaveable(pipeline: BasePipeline) -> str | None:
    """Say why no recipe can hold a pipeline's source, with any ops in that, or return None."""
    try:
        as_yaml(document_of(_with_steps(pipeline, ()), pipeline.engine))
    except InputError as error:
        return str(error)
    return None


def why_unsaveable(op: Op) -> str | None:
    """Say why no recipe can hold an op, or return None. Nothing is opened or read."""
    try:
        as_yaml(document_of(Chain(entries=(_entry(Step(op), None),))))
    except InputError as error:
        return str(error)
    return None


def _with_steps(pipeline: BasePipeline, steps: Sequence[Step]) -> Chain:
    """Return a pipeline's spec with other steps, which need not suit its source or be enabled."""
    source = pipeline.spec.source if pipeline.is_frozen else _image(pipeline.source, pipeline)
    entries = tuple(_entry(step, pipeline) for step in steps)
    return pipeline.last_bound.spec.changed(source=source, entries=entries)


def _entry(step: Step, owner: BasePipeline | None) -> Entry:
    op, is_enabled = step
    inputs = {}
    for name in type(op).model_fields:
        if (value := getattr(op, name)) is not None and FieldType(type(op), name).is_image:
            try:
                inputs[name] = _image(value, owner)
            except InputError as error:
                raise InputError(f"{op.name}'s {name}: {error}") from error
    return Entry.of(op, inputs, is_enabled=is_enabled)


def _image(value: Any, owner: BasePipeline | None) -> Image:
    """Describe what a step reads without opening it. With no `owner`, any engine's names count."""
    value = (owner and owner.inputs.known(value)) or value
    if (name := value.name if isinstance(value, Named) else name_in(value)) is not None:
        if (names := latest_with(name) if owner is None else owner.engine.datasets) is None:
            raise InputError(f"no engine has a pipeline named {name!r}")
        return names[name].spec
    if isinstance(value, BasePipeline):
        return value.spec
    if isinstance(value, Warped):
        return _warp(value.image, value.field, value.affine, owner=owner)
    if isinstance(value, Source):
        return value
    if isinstance(value, str) and place.scheme_of(place.cleaned(value)) == "warp":
        return _warp(*warp_parts(place.cleaned(value)), owner=owner)
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(each, str | bytes | os.PathLike) for each in paths):
        return Stored(target=InMemory(description=type(value).__name__, token=identity(value)))
    anchored = tuple(place.anchored(os.fsdecode(each)) for each in paths)
    return Stored(target=anchored if len(anchored) > 1 else anchored[0])


def _warp(image: Any, field: Any, affine: Any, *, owner: BasePipeline | None) -> Chain:
    entry = _entry(Step(Warp(field, affine)), owner)
    return Chain(source=_image(image, owner), entries=(entry,), name=WARPED)


# Loading.


def read(path: str | os.PathLike[str], make: Callable[..., P]) -> Recipe[P]:
    """Parse and check a file, or the recipe of an export. Nothing that it names is opened."""
    name, file = _located(path)
    if (recorded := recipe_in(file)) is not None:
        return from_text(recorded, file.parent, make, f"the recipe of {name}")
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    _check_size(len(content), name)
    with reported(name):
        text = _decoded(content)
    return from_text(text, file.parent, make, name)


def from_text(
    text: str, folder: Path, make: Callable[..., P], name: str = "the recipe"
) -> Recipe[P]:
    """Parse and check a recipe. Relative paths start from `folder`, and errors with `name`."""
    _check_size(len(text), name)
    with reported(name):
        return Recipe(read_document(text, folder.resolve()), make, name)


def _check_size(size: int, name: str) -> None:
    if size > _MAX_BYTES:
        raise InputError(
            f"{name}: a recipe cannot be over {_MAX_BYTES >> 20} MiB; name files by a glob"
        )


def _located(path: str | os.PathLike[str]) -> tuple[str, Path]:
    """Return what to call a recipe, and its file rather than a link to that."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise InputError(f"a recipe's path cannot be {path!r}")
    if (file := place.local_path(name)) is None:
        raise InputError(f"a recipe is a file on disk, unlike {redacted(name, is_address=True)}")
    return place.cleaned(name), Path(os.path.realpath(file))


def _decoded(content: bytes) -> str:
    # YAML tells its encodings apart by the same rule as JSON.
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise Problem(line, "it is not UTF-8 text; save the file as UTF-8") from None


class Recipe(Generic[P]):
    """A recipe that has been checked, and can be opened. Its errors name `file` and a line."""

    def __init__(self, document: Document, make: Callable[..., P], file: str) -> None:
        self._make = make
        self._document = document
        self._file = file

    @property
    def has_source(self) -> bool:
        return self._document.chain.source is not None

    @property
    def name(self) -> str | None:
        return self._document.chain.name

    @property
    def chunks(self) -> int | tuple[int, ...] | None:
        return self._document.chain.chunks

    @property
    def padding(self) -> Padding:
        return self._document.chain.padding

    def open_source(self, engine: Engine | None, data: Any = None) -> Source | P:
        """Open what its steps are applied to. That may be `data`, which is taken as chosen."""
        builder = self._builder(engine, data, "chosen")
        if data is None:
            self._check_has_source()
        with reported(self._file):
            return builder.named(SOURCE)

    def steps(self, engine: Engine | None, source: Any = None, role: Role = "file") -> list[Step]:
        """Return all its steps, with their further inputs open. Those may read `source` too."""
        builder = self._builder(engine, source, role)
        with reported(self._file):
            # A file that a disabled step names need not be there.
            return [
                Step(builder.op(entry, keeps_paths=not entry.is_enabled), entry.is_enabled)
                for entry in self._document.chain.entries
            ]

    def pipeline(self, engine: Engine | None, source: Any = None, role: Role = "file") -> P:
        """Return the pipeline of the enabled steps, and give its name to the engine."""
        builder = self._builder(engine, source, role)
        if source is None:
            self._check_has_source()
        with reported(self._file):
            chain = self._document.chain
            pipeline = builder.pipeline(chain.changed(source=Reference(name=SOURCE)))
            if self.name:
                with at(chain.line):
                    pipeline.engine.datasets.publish(self.name, pipeline)
            return pipeline

    def _check_has_source(self) -> None:
        if not self.has_source:
            raise InputError(
                f"{self._file} names no source; give it one with source=, or on the command line "
                "as SOURCE --recipe FILE"
            )

    def _builder(self, engine: Engine | None, source: Any, role: Role) -> _RecipeBuilder[P]:
        if engine is not None and not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r}")
        chosen = engine or (source.engine if isinstance(source, BasePipeline) else default_engine())
        if source is not None:
            source = Inputs(chosen, open_source).open(source)
        return _RecipeBuilder(self._document, self._make, chosen, source, role)


class _RecipeBuilder(Builder[P]):
    """Opens only the images that something reads, and raises a `Problem` for each fault."""

    def __init__(
        self,
        document: Document,
        make: Callable[..., P],
        engine: EngineLike,
        source: Source | P | None,
        role: Role,
    ) -> None:
        super().__init__(make, engine)
        self._images = document.images
        self._unit_lines = document.unit_lines
        self._given = {} if source is None else {SOURCE: source}
        self._new_data: NewData[P] | None = None
        if source is not None and role != "own" and SOURCE in self._images:
            on_engine = partial(make, engine=engine)
            self._new_data = NewData(document, source, on_engine, is_chosen=role == "chosen")
            if not self._new_data.is_whole_source:
                self._given = {}

    def named(self, name: str) -> Source | P:
        return self._given.get(name) or self.image(self._images[name])

    def op(self, entry: Entry, *, keeps_paths: bool = True) -> Op:
        """Make an op. If it `keeps_paths`, a plain file is left for the pipeline to open."""
        inputs: dict[str, Any] = {}
        for name, image in entry.inputs.items():
            if FieldType(entry.op_class, name).needs_pipeline:
                opened = self.image(image)
                is_ready = isinstance(opened, BasePipeline)
                inputs[name] = opened if is_ready else self.make(opened, engine=self.engine)
            elif keeps_paths and isinstance(image, Stored) and image.is_plain:
                inputs[name] = self._replacement(image) or image.target
            else:
                inputs[name] = self.image(image)
        with at(entry.line):
            return entry.made(inputs)

    def _new(self, image: Image) -> Source | P:
        if isinstance(image, Stored):
            return self._replacement(image) or _open_as_saved(image)
        if not isinstance(image, Reference):
            return super()._new(image)
        if (name := spelt(image.name, {*self._images, *self._given})) is not None:
            return self.named(name)
        if (replacement := self._replacement(image)) is not None:
            return replacement
        if folded(image.name) == SOURCE:
            raise Problem(image.line, "it reads the recipe's source, and none was given")
        if self.engine.datasets.get(image.name) is None:
            hint = suggestion(image.name, (*self._images, SOURCE))
            raise Problem(
                image.line, f"neither its inputs nor the engine have a {image.name!r}{hint}"
            )
        with at(image.line):
            return Named(image.name, self.engine.datasets)

    def _replacement(self, image: Reference | Stored) -> Source | P | None:
        with at(image.line):
            return None if self._new_data is None else self._new_data.instead_of(image)

    def _joined(self, chain: Chain, source: Source | P, ops: Sequence[Op]) -> P:
        """Make the pipeline. If that fails, blame the line of the first op with which it does."""
        join = super()._joined

        def fails(count: int) -> bool:
            try:
                join(chain, source, ops[:count])
            except ChunkplanError:
                return True
            return False

        try:
            return join(chain, source, ops)
        except Cancelled:
            raise
        except ChunkplanError as error:
            if (unit := _unknown_unit(error)) in self._unit_lines:
                raise Problem(self._unit_lines[unit], unknown_unit(unit)) from error
            lines = [chain.line, *(e.line for e in chain.entries if e.is_enabled), chain.line]
            with at(lines[bisect.bisect_left(range(len(ops) + 1), True, key=fails)]):
                raise


def _unknown_unit(error: BaseException | None) -> str:
    """Return the unknown unit that an error comes down to, or ""."""
    while error is not None and not isinstance(error, UnknownUnit):
        error = error.__context__
    return "" if error is None else error.unit


def _open_as_saved(image: Stored) -> Source:
    try:
        return _open(image)
    except Problem:
        # 0.1.0 stacked some folders in another way, and its recipes describe that stack.
        with suppress(Problem):
            return _open(image, by_numbers=True)
        raise


def _open(image: Stored, *, by_numbers: bool = False) -> Source:
    with at(image.line):
        target = image.target
        if isinstance(target, Stored):
            source = _open(target, by_numbers=by_numbers)
        elif by_numbers:
            from chunkplan._formats.tiff.names import stacked_by_numbers

            source = open_source(stacked_by_numbers(target))
        else:
            source = open_source(target)
        return selected(image.overrides.over(source), **image.selection)
