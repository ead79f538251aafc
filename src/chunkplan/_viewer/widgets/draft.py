"""The model of the Pipeline tab: steps, their undo history, their recipes and the ops to add.

A draft is not a spec, since its values may be half typed or not valid. Nothing here needs Qt.
"""

from __future__ import annotations

import difflib
import inspect
import itertools
import re
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from chunkplan import ops
from chunkplan._devices import Padding
from chunkplan._errors import InputError, describe
from chunkplan._formats.place import cleaned
from chunkplan._graph.op import Op, ParameterError
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import is_path
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from chunkplan._viewer.napari_private import Viewer
    from chunkplan._viewer.view import View

_MAX_UNDOS = 200
# The built-in ops by family, each with the words that find it besides its name and its summary.
_FAMILIES: dict[str, dict[type[Op], str]] = {
    "Smooth": {
        ops.Gaussian: "blur denoise noise low pass filter",
        ops.Median: "denoise noise despeckle salt pepper hot pixels blur rank filter",
        ops.Mean: "blur denoise average uniform filter",
    },
    "Enhance": {
        ops.TopHat: "background subtraction rolling ball flatten illumination tophat",
        ops.DifferenceOfGaussians: "dog band pass bandpass background blobs spots filter",
        ops.LaplacianOfGaussian: "log blobs spots mexican hat filter",
        ops.GradientMagnitude: "sobel outline border membrane filter",
        ops.UnsharpMask: "deblur crisp high pass filter",
    },
    "Segment": {
        ops.Threshold: "otsu binarize binarise binary cutoff foreground",
        ops.Hysteresis: "double threshold dim bright connected seeds",
        ops.LocalMaxima: "peaks puncta beads detect find maximum points",
        ops.Model: "deep learning neural unet cnn ai predict inference",
    },
    "Objects": {
        ops.Label: "connected components count number cells nuclei particles instances",
        ops.SplitTouching: "watershed separate declump clumps nuclei cells",
        ops.SizeFilter: "remove small large debris area volume particles",
        ops.FillHoles: "close cavities solid",
        ops.ClearBorder: "exclude remove edges cut",
        ops.ExpandLabels: "grow cytoplasm voronoi territory",
        ops.Distance: "map transform edt euclidean thickness",
    },
    "Morphology": {
        ops.Erode: "erosion shrink minimum thin",
        ops.Dilate: "dilation grow expand maximum",
        ops.Open: "opening clean specks",
        ops.Close: "closing holes gaps",
    },
    "Intensity": {
        ops.Normalize: "normalise contrast stretch rescale percentiles brightness",
        ops.Clip: "clamp limit saturate percentiles outliers",
        ops.Scale: "linear brightness contrast constant",
        ops.Gamma: "power contrast brightness",
        ops.Invert: "negative inverse",
        ops.Cast: "type bit depth 8-bit 16-bit 32-bit uint8 uint16 float",
    },
    "Combine": {
        ops.Add: "sum plus arithmetic",
        ops.Subtract: "minus difference background dark frame arithmetic",
        ops.Multiply: "product times arithmetic",
        ops.Divide: "ratio flat field flatfield shading arithmetic",
        ops.Mask: "apply region roi",
    },
    "Channels and size": {
        ops.SelectChannel: "split extract colour color",
        ops.Downsample: "binning resize shrink resample subsample reduce",
    },
    "Register": {
        ops.BlockMatch: "registration alignment drift motion optical flow correlation",
        ops.Warp: "registration alignment transform affine deform shift rotate",
    },
}
_SYNONYMS = {cls: words for family in _FAMILIES.values() for cls, words in family.items()}

edit_states: weakref.WeakKeyDictionary[View, EditState] = weakref.WeakKeyDictionary()
"""Each view's state lasts as long as the view, whether or not the widget does."""


class Problem(NamedTuple):
    """A message, with the field and the step to show it at, where those are known."""

    text: str
    field: str | None = None
    step_key: object = None


@dataclass(frozen=True, eq=False)
class Step:
    """An op as the user has filled it in. It has either an `op` or a `problem`."""

    cls: type[Op]
    values: Mapping[str, Any]
    op: Op | None
    problem: Problem | None = None
    is_enabled: bool = True
    is_starting: bool = False
    """Whether it is left out until Auto has found its first values."""
    key: object = field(default_factory=object)
    """Its identity, which stays the same through edits."""

    @classmethod
    def of(cls, op: Op, is_enabled: bool = True) -> Self:
        return cls(type(op), dict(op), op, is_enabled=is_enabled)

    @classmethod
    def new(cls, op_class: type[Op]) -> Self:
        """Return a step with each field's default, or else its first example."""
        values = {
            name: (each.examples or [None])[0]
            if each.is_required() or each.default_factory_takes_validated_data
            else each.get_default(call_default_factory=True)
            for name, each in op_class.model_fields.items()
        }
        return cls(op_class, {}, None).with_values(values)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        values = {**self.values, **changes}
        op = None
        problem = None
        # Values that clash are the fault of the one that has just changed.
        changed = next(iter(changes)) if len(changes) == 1 else None
        try:
            op = self.cls(**{k: v for k, v in values.items() if not self._is_left_out(k, v)})
        except ParameterError as error:
            name = changed if changed in error.problems else next(iter(error.problems))
            problem = Problem(error.problems[name], str(name) if name in values else changed)
            if name in self.cls.op_inputs and values[str(name)] is None:
                problem = problem._replace(text="choose an image")
            elif name in values and values[str(name)] is None:
                problem = problem._replace(text=f"{name} is required")
        except Exception as error:
            problem = Problem(describe(error), changed)
        return replace(self, values=values, op=op, problem=problem, is_starting=False)

    def _is_left_out(self, name: str, value: Any) -> bool:
        has_factory = self.cls.model_fields[name].default_factory is not None
        return value is None and (has_factory or is_path(self.cls, name))


@dataclass(frozen=True)
class Draft:
    """All that the user edits of a pipeline, and one entry of the undo history."""

    steps: tuple[Step, ...] = ()
    chunks: int | Sequence[int] | None = None
    padding: Padding = "edge"

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls(tuple(map(Step.of, pipeline.ops)), pipeline.chunks, pipeline.padding)

    def find(self, key: object) -> Step | None:
        return next((step for step in self.steps if step.key is key), None)

    def ops_before(self, step: Step) -> list[Op] | None:
        """Return the ops that make a step's input, or None if one of them is not valid."""
        earlier = itertools.takewhile(lambda each: each.key is not step.key, self.steps)
        return ops_of(_running(earlier))

    def replacing(self, new: Step) -> Draft:
        return replace(self, steps=tuple(new if s.key is new.key else s for s in self.steps))

    def without(self, step: Step) -> Draft:
        return replace(self, steps=tuple(each for each in self.steps if each is not step))

    def moving(self, step: Step, places: int) -> Draft:
        others = list(self.without(step).steps)
        others.insert(max(self.steps.index(step) + places, 0), step)
        return replace(self, steps=tuple(others))


class EditState:
    """One view's draft, its undo history, and what the view was last given of it."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.undo_stack: deque[Draft] = deque(maxlen=_MAX_UNDOS)
        self.redo_stack: deque[Draft] = deque()
        self.gesture: object = None
        """What names the drag or the typing that is under way, or None."""
        self.viewed_key: object = None
        """The key of the step whose result is on screen. If no step has it, that is the last."""
        self.tuned_key: object = None
        """The key of the step whose values changed last."""
        self.tuned_field: str | None = None
        self.shown_ops = ops_of(self.active_steps) or []
        self.shown_layout = (draft.chunks, draft.padding)
        self.is_applying = False
        """Whether the view is being given this draft, which no widget must take for a script's."""

    @property
    def active_steps(self) -> list[Step]:
        """The steps whose result is to be on screen."""
        steps = self.draft.steps
        viewed = self.draft.find(self.viewed_key)
        return _running(steps[: steps.index(viewed) + 1] if viewed else steps)

    def commit(self, draft: Draft, gesture: object = None) -> None:
        """Make a change. A run of changes with equal gestures is undone as one."""
        if gesture is None or gesture != self.gesture:
            self.undo_stack.append(self.draft)
        self.redo_stack.clear()
        self.gesture = gesture
        self.amend(draft)

    def amend(self, draft: Draft) -> None:
        """Make a change that is undone with the one before it."""
        for new in draft.steps:
            if (old := self.draft.find(new.key)) is not None and old.values is not new.values:
                changed = (name for name, v in new.values.items() if v is not old.values[name])
                self.tuned_key = new.key
                self.tuned_field = next(changed, None)
                break
        self.draft = draft

    def undo(self) -> None:
        self._restore(self.undo_stack, self.redo_stack)

    def redo(self) -> None:
        self._restore(self.redo_stack, self.undo_stack)

    def adopt(self, pipeline: Pipeline) -> None:
        """Take over a pipeline that a script has given the view, as a change that can be undone."""
        self.commit(Draft.of(pipeline))
        self.shown_ops = list(pipeline.ops)
        self.shown_layout = (pipeline.chunks, pipeline.padding)

    def _restore(self, stack: deque[Draft], opposite: deque[Draft]) -> None:
        if stack:
            opposite.append(self.draft)
            self.gesture = None
            self.amend(stack.pop())


def ops_of(steps: Sequence[Step]) -> list[Op] | None:
    """Return the steps' ops, or None if a value is not valid."""
    valid = [step.op for step in steps if step.op is not None]
    return valid if len(valid) == len(steps) else None


def are_same(these: Sequence[Op], those: Sequence[Op]) -> bool:
    """Compare ops by identity, since one that holds an array has no equality."""
    return list(map(id, these)) == list(map(id, those))


def _running(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.is_enabled and not step.is_starting]


# Recipes. Loading, opening and saving use files, so the GUI thread must not call them.


class RecipeSteps(NamedTuple):
    """A recipe's steps, to replace those of the chosen layer."""

    draft: Draft
    has_source: bool


class RecipeResult(NamedTuple):
    """A recipe as a result of its own. The draft has the steps that are switched off too."""

    pipeline: Pipeline
    draft: Draft

    def show(self, viewer: Viewer) -> View:
        # This loads napari and Qt.
        from chunkplan._viewer.view import open_view

        view = open_view(self.pipeline, viewer)
        edit_states[view] = EditState(self.draft)
        return view


class UnsaveableSteps(InputError):
    """No recipe can hold some steps, each for one of the `reasons`."""

    def __init__(self, reasons: dict[Step, str]) -> None:
        super().__init__("Not saved: the marked step cannot be written to a recipe.")
        self.reasons = reasons


def is_recipe(target: object) -> bool:
    return isinstance(target, str) and cleaned(target).lower().endswith(recipe.SUFFIXES)


def load_recipe(path: str, bare: Pipeline) -> RecipeSteps | RecipeResult:
    """Read a recipe for the source of `bare`, a pipeline with no ops.

    If it needs another channel of that file, or ops before its steps, it is a result of its own.
    """
    saved = recipe.read(path, Pipeline)
    if saved.open_source(bare.engine, bare.source) is not bare.source:
        return _result_of(saved, path, bare.engine, bare.source)
    steps = tuple(Step.of(*each) for each in saved.steps(bare.engine, bare.source, "chosen"))
    # Chunks for other axes mean nothing here.
    axes = bare.info().axes
    counts = len(axes), len(spatial_axes(axes))
    fits = not isinstance(saved.chunks, tuple) or len(saved.chunks) in counts
    draft = Draft(steps, saved.chunks if fits else None, saved.padding)
    return RecipeSteps(draft, saved.has_source)


def open_recipe(path: str, engine: Engine) -> RecipeResult:
    """Read a recipe, and open its own source."""
    if not (saved := recipe.read(path, Pipeline)).has_source:
        raise InputError(f"{Path(path).name} names no source; choose a layer, then press Load")
    return _result_of(saved, path, engine, None)


def _result_of(
    saved: recipe.Recipe[Pipeline], path: str, engine: Engine, data: object
) -> RecipeResult:
    pipeline = saved.pipeline(engine, data, "chosen")
    pipeline.named(pipeline.name or Path(path).stem)
    running = iter(pipeline.ops)
    if data is None:
        every = saved.steps(engine, pipeline.source, "own")
    else:
        every = saved.steps(engine, data, "chosen")
    steps = tuple(Step.of(next(running) if is_on else op, is_on) for op, is_on in every)
    return RecipeResult(pipeline, Draft(steps, pipeline.chunks, pipeline.padding))


def save_recipe(path: str, pipeline: Pipeline, draft: Draft) -> str | None:
    """Write every step, enabled or not. Return why the source was left out, if it was."""
    steps = {step: recipe.Step(step.op, step.is_enabled) for step in draft.steps if step.op}
    why_left_out = recipe.why_source_unsaveable(pipeline)
    try:
        recipe.save(path, pipeline, list(steps.values()), with_source=why_left_out is None)
    except InputError as error:
        reasons = {
            step: why for step, (op, _) in steps.items() if (why := recipe.why_unsaveable(op))
        }
        if reasons:
            raise UnsaveableSteps(reasons) from error
        raise
    return why_left_out


# The ops that can be added


def op_families(installed: Iterable[type[Op]]) -> dict[type[Op], str]:
    """Return each op's family, in the order to list them. Another package's ops are one family."""
    families = {cls: name for name, members in _FAMILIES.items() for cls in members}
    packages = {cls: cls.__module__.partition(".")[0] for cls in installed if cls not in families}
    return families | dict(sorted(packages.items(), key=lambda item: item[1]))


def search_ops(families: Mapping[type[Op], str], text: str) -> list[type[Op]]:
    """Return the ops that match, best first. If none does, the text is taken for a misspelling."""
    names = {cls: _words(title_of(cls)) for cls in families}
    synonyms = {cls: _words(f"{_SYNONYMS.get(cls, '')} {families[cls]}") for cls in families}

    def matches(query: list[str]) -> list[type[Op]]:
        found = [cls for cls in families if "".join(query) == "".join(names[cls])]
        known: dict[type[Op], list[str]] = {cls: [] for cls in families}
        for more in (names, synonyms, {cls: _words(summary_of(cls)) for cls in families}):
            for cls, words in known.items():
                words += more[cls]
                if all(any(word.startswith(each) for word in words) for each in query):
                    found.append(cls)
        return list(dict.fromkeys(found))

    vocabulary = {word for cls in families for word in names[cls] + synonyms[cls]}
    return matches(_words(text)) or matches(
        [(difflib.get_close_matches(w, vocabulary, 1, 0.8) or [w])[0] for w in _words(text)]
    )


def title_of(cls: type[Op]) -> str:
    name = str(getattr(cls, "name", cls.__name__)).replace("_", " ").strip()
    return name[:1].upper() + name[1:]


def summary_of(cls: type[Op]) -> str:
    """Return the first line of an op's docstring, for someone who reads no Python."""
    first = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
    return re.sub(r", like `scipy[\w.]+`|`", "", first)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
