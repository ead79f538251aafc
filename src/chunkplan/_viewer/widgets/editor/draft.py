"""The steps as the user has them, valid or not, and their history. It knows nothing of Qt."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from chunkplan._devices import Padding
from chunkplan._errors import describe
from chunkplan._graph.op import Op, ParameterError
from chunkplan._pipeline.op_text import is_path
from chunkplan._pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from chunkplan._viewer.view import View

_MOST_UNDOS = 200

sessions: weakref.WeakKeyDictionary[View, Session] = weakref.WeakKeyDictionary()
"""They last as long as their views, whether or not the widget does."""


class Problem(NamedTuple):
    text: str
    field: str | None = None


@dataclass(frozen=True, eq=False)
class Step:
    cls: type[Op]
    values: Mapping[str, Any]
    op: Op | None
    """None if the values have a `problem`."""
    problem: Problem | None = None
    is_enabled: bool = True
    is_starting: bool = False
    """It is left out until its first values have been found in the data."""
    key: object = field(default_factory=object)
    """Stays the same through edits."""

    @classmethod
    def of(cls, op: Op, is_enabled: bool = True) -> Self:
        return cls(type(op), dict(op), op, is_enabled=is_enabled)

    @classmethod
    def new(cls, op_class: type[Op]) -> Self:
        values = {
            name: (each.examples or [None])[0]
            if each.is_required() or each.default_factory_takes_validated_data
            else each.get_default(call_default_factory=True)
            for name, each in op_class.model_fields.items()
        }
        return cls(op_class, {}, None).with_values(values)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        values, op, problem = {**self.values, **changes}, None, None
        # Values that clash are the fault of the one that has just changed.
        changed = next(iter(changes)) if len(changes) == 1 else None
        try:
            op = self.cls(**{k: v for k, v in values.items() if not self._is_left_out(k, v)})
        except ParameterError as error:
            name = changed if changed in error.problems else next(iter(error.problems))
            problem = Problem(error.problems[name], str(name) if name in values else changed)
            if name in self.cls._inputs and values[str(name)] is None:
                problem = problem._replace(text="choose an image")
            elif name in values and values[str(name)] is None:
                problem = problem._replace(text=f"{name} is required")
        except Exception as error:
            problem = Problem(describe(error), changed)
        return replace(self, values=values, op=op, problem=problem, is_starting=False)

    def _is_left_out(self, name: str, value: Any) -> bool:
        has_factory = self.cls.model_fields[name].default_factory is not None
        return value is None and (has_factory or is_path(self.cls, name))


class Layout(NamedTuple):
    """What a pipeline says besides its ops."""

    chunks: int | Sequence[int] | None = None
    padding: Padding = "edge"

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls(pipeline._chunks, pipeline._padding)


@dataclass(frozen=True)
class Draft:
    steps: tuple[Step, ...] = ()
    layout: Layout = field(default_factory=Layout)

    def find(self, key: object) -> Step | None:
        return next((step for step in self.steps if step.key is key), None)

    def replacing(self, new: Step) -> Draft:
        return replace(self, steps=tuple(new if s.key is new.key else s for s in self.steps))

    def moving(self, step: Step, places: int) -> Draft:
        others = [each for each in self.steps if each is not step]
        others.insert(max(self.steps.index(step) + places, 0), step)
        return replace(self, steps=tuple(others))


class Session:
    """The editing of one view."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.viewed: object = None
        """The key of the step whose result is on screen. With none such, it is the last."""
        self.tuned: tuple[object, str | None] = (None, None)
        """The key of the step whose values changed last, and the field."""
        self.shown = ops_of(self.active) or []
        """The ops that the view was last given."""
        self.shown_layout = draft.layout
        self.is_applying = False
        """While it is, a change of the view is its own, whichever widget hears of it."""
        self._past: list[Draft] = []
        self._future: list[Draft] = []
        self._gesture: object = None

    @property
    def can_undo(self) -> bool:
        return bool(self._past)

    @property
    def can_redo(self) -> bool:
        return bool(self._future)

    @property
    def is_in_gesture(self) -> bool:
        return self._gesture is not None

    @property
    def active(self) -> list[Step]:
        """The steps whose result is to be on screen."""
        steps, viewed = self.draft.steps, self.draft.find(self.viewed)
        return _running(steps[: steps.index(viewed) + 1] if viewed else steps)

    def before(self, step: Step) -> list[Step]:
        """The steps that make the input of `step`."""
        return _running(self.draft.steps[: self.draft.steps.index(step)])

    def commit(self, draft: Draft, gesture: object = None) -> None:
        """Changes with equal gestures are undone as one, until `end_gesture`."""
        if gesture is None or gesture != self._gesture:
            self._past = [*self._past[1 - _MOST_UNDOS :], self.draft]
        self._future, self._gesture = [], gesture
        self.amend(draft)

    def amend(self, draft: Draft) -> None:
        """A change that is undone with the one before it."""
        changed = [
            (new.key, next((k for k, v in new.values.items() if v is not old.values[k]), None))
            for new in draft.steps
            if (old := self.draft.find(new.key)) is not None and old.values is not new.values
        ]
        self.draft, self.tuned = draft, changed[0] if changed else self.tuned

    def end_gesture(self) -> None:
        self._gesture = None

    def undo(self) -> None:
        self._travel(self._past, self._future)

    def redo(self) -> None:
        self._travel(self._future, self._past)

    def is_in_step_with(self, pipeline: Pipeline) -> bool:
        return are_same(self.shown, pipeline.ops)

    def adopt(self, pipeline: Pipeline) -> None:
        """A script has given the view another pipeline."""
        self.commit(draft_of(pipeline))
        self.shown, self.shown_layout = list(pipeline.ops), self.draft.layout

    def _travel(self, origin: list[Draft], other: list[Draft]) -> None:
        if origin:
            other.append(self.draft)
            self.end_gesture()
            self.amend(origin.pop())


def session_of(view: View) -> Session:
    if view not in sessions:
        sessions[view] = Session(draft_of(view.pipeline))
    return sessions[view]


def draft_of(pipeline: Pipeline) -> Draft:
    return Draft(tuple(map(Step.of, pipeline.ops)), Layout.of(pipeline))


def ops_of(steps: Sequence[Step]) -> list[Op] | None:
    """None while a value is not valid."""
    ops = [step.op for step in steps if step.op is not None]
    return ops if len(ops) == len(steps) else None


def are_same(these: Sequence[Op], those: Sequence[Op]) -> bool:
    """By identity, since an op with an array cannot be compared."""
    return list(map(id, these)) == list(map(id, those))


def _running(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.is_enabled and not step.is_starting]
