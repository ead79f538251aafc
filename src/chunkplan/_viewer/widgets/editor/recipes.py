"""Steps to and from recipes. All but `show` reads or writes files, and so may wait."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from chunkplan._errors import InputError
from chunkplan._formats.address import cleaned
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline import recipe
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.napari_private import Viewer
from chunkplan._viewer.view import View, open_view
from chunkplan._viewer.widgets.editor.draft import Draft, Layout, Session, Step, sessions


class Loaded(NamedTuple):
    draft: Draft
    has_source: bool


class Opened(NamedTuple):
    """A recipe as a result of its own."""

    pipeline: Pipeline
    draft: Draft

    def show(self, viewer: Viewer) -> View:
        view = open_view(self.pipeline, viewer)
        sessions[view] = Session(self.draft)
        return view


class Unsaveable(InputError):
    def __init__(self, reasons: dict[Step, str]) -> None:
        super().__init__("Not saved: the marked step cannot be written to a recipe.")
        self.reasons = reasons


def is_recipe(target: object) -> bool:
    return isinstance(target, str) and cleaned(target).lower().endswith(recipe.SUFFIXES)


def load(path: str, bare: Pipeline) -> Loaded | Opened:
    """Its steps, for the source of a pipeline with no ops.

    If it needs another channel of that file, or ops before its steps, it is a further result.
    """
    saved = recipe.read(path)
    if saved.open_source(bare.engine, bare.source) is not bare.source:
        return _opened(saved, path, bare.engine, bare.source)
    steps = tuple(Step.of(*each) for each in saved.steps(bare.engine, bare.source, "chosen"))
    # Chunks for other axes mean nothing here.
    axes = bare.info().axes
    counts = len(axes), len(spatial_axes(axes))
    fits = not isinstance(saved.chunks, tuple) or len(saved.chunks) in counts
    layout = Layout(saved.chunks if fits else None, saved.padding)
    return Loaded(Draft(steps, layout), saved.has_source)


def open_recipe(path: str, engine: Engine) -> Opened:
    if not (saved := recipe.read(path)).has_source:
        raise InputError(f"{Path(path).name} names no source; choose a layer, then press Load")
    return _opened(saved, path, engine, None)


def _opened(saved: recipe.Recipe, path: str, engine: Engine, data: object) -> Opened:
    pipeline = saved.pipeline(engine, data, "chosen")
    pipeline._called(pipeline.name or Path(path).stem)
    running = iter(pipeline.ops)
    if data is None:
        every = saved.steps(engine, pipeline.source, "own")
    else:
        every = saved.steps(engine, data, "chosen")
    steps = [Step.of(next(running) if is_on else op, is_on) for op, is_on in every]
    return Opened(pipeline, Draft(tuple(steps), Layout.of(pipeline)))


def save(path: str, pipeline: Pipeline, draft: Draft) -> str | None:
    """Every step, viewed and enabled or not. Returns why the source was left out, if it was."""
    steps = {step: recipe.Step(step.op, step.is_enabled) for step in draft.steps if step.op}
    why_left_out = recipe.why_source_unsaveable(pipeline)
    try:
        recipe.save(path, pipeline, list(steps.values()), with_source=why_left_out is None)
    except InputError as error:
        reasons = {
            step: why for step, (op, _) in steps.items() if (why := recipe.why_unsaveable(op))
        }
        if reasons:
            raise Unsaveable(reasons) from error
        raise
    return why_left_out
