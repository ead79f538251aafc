"""The pipeline that a command's arguments describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from chunkplan._cli.report import note
from chunkplan._errors import InputError
from chunkplan._formats import address
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.source import Source
from chunkplan._pipeline import recipe
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.op_text import parse_op
from chunkplan._pipeline.open import open_with
from chunkplan._pipeline.pipeline import Pipeline


def pipeline_from(
    source: str, recipe_file: str | None, ops: Sequence[str], overrides: Overrides, engine: Engine
) -> Pipeline:
    added = [parse_op(text) for text in ops]
    is_recipe = address.cleaned(source).lower().endswith(recipe.SUFFIXES)
    if is_recipe and recipe_file is not None:
        raise InputError(f"with --recipe, SOURCE is the data, but {source!r} is a recipe too")
    if not is_recipe and recipe_file is None:
        return Pipeline(_opened(source, overrides), added, engine=engine)
    saved = recipe.read(source if recipe_file is None else recipe_file)
    if is_recipe:
        pipeline = saved.pipeline(engine, _own_source(saved, overrides, engine), "own")
    else:
        pipeline = saved.pipeline(engine, _opened(source, overrides))
    if added:
        return pipeline._with_ops([*pipeline.ops, *added])
    # With no ops, the window would show the file beneath the source, and not the source.
    while not pipeline.ops and isinstance(pipeline.source, Pipeline):
        pipeline = pipeline.source
    return pipeline


def _own_source(saved: recipe.Recipe, overrides: Overrides, engine: Engine) -> Source | Pipeline:
    # A flag that is absent does not undo what the recipe says.
    overrides = replace(overrides, forbidden_is_empty=overrides.forbidden_is_empty or None)
    if isinstance(source := saved.open_source(engine), Source):
        return open_with(source, overrides)
    if overrides.given:
        raise InputError("the recipe's source is a pipeline; override its file in the recipe")
    return source


def _opened(target: str, overrides: Overrides) -> Source:
    opened = open_with(target, overrides)
    for each in opened._notes:
        note(each)
    return opened
