"""Recipes on disk."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from chunkplan._errors import InputError
from chunkplan._files import promised_format, replace_file
from chunkplan._formats import place
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe import tree
from chunkplan._pipeline.recipe.build import Recipe
from chunkplan._pipeline.recipe.check import checked
from chunkplan._pipeline.recipe.document import Step
from chunkplan._pipeline.recipe.problems import Problem, reported
from chunkplan._pipeline.recipe.recorded import recipe_in
from chunkplan._pipeline.recipe.write import as_text
from chunkplan._secrets import redacted

SUFFIXES = (".yaml", ".yml")
# PyYAML scans about a megabyte a second, and the other limits show only as it goes.
_MAX_BYTES = 2**20


def from_text(text: str, folder: Path, name: str = "the recipe") -> Recipe:
    """Relative paths start from `folder`, and errors start with `name`."""
    _check_size(len(text), name)
    with reported(name):
        return Recipe(checked(tree.parse(text), folder.resolve()), name)


def read(path: str | os.PathLike[str]) -> Recipe:
    """Parse and check a file, or the recipe of an export. Nothing that it names is opened."""
    name, file = _located(path)
    if (recorded := recipe_in(file)) is not None:
        return from_text(recorded, file.parent, f"the recipe of {name}")
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    _check_size(len(content), name)
    with reported(name):
        text = _decoded(content)
    return from_text(text, file.parent, name)


def save(
    path: str | os.PathLike[str],
    pipeline: Pipeline,
    steps: Sequence[Step] | None = None,
    *,
    with_source: bool = True,
) -> None:
    """`steps` replace the pipeline's own ops."""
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


def _check_size(size: int, name: str) -> None:
    if size > _MAX_BYTES:
        raise InputError(
            f"{name}: a recipe cannot be over {_MAX_BYTES >> 20} MiB; name files by a glob"
        )


def _located(path: str | os.PathLike[str]) -> tuple[str, Path]:
    """What to call it, and the file itself rather than a link to it."""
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
