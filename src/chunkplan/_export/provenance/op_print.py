"""What surely decides an op's result: its name, its parameters and a user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from pydantic import BaseModel

from chunkplan import ops
from chunkplan._export.provenance.canonical import (
    Check,
    Form,
    NotPlain,
    array_form,
    name_of,
    scalar,
    unordered,
)
from chunkplan._export.provenance.code_print import code_form, names_changed_by, syntax_form
from chunkplan._export.provenance.user_code import (
    closure_of,
    is_built_in,
    is_installed,
    members_of,
    own_classes,
    package_of,
)
from chunkplan._graph.kernel_op import is_compiled
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._kernels.language.definition import Definition
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan.ops._wrap import _Wrapped

_SETTINGS = ("halo", "overlap", "block", "pinned_level", "mixes_channels")
# The checksum stands for the file wherever that lies, and a batch changes no result.
_IDLE_MODEL_FIELDS = ("path", "batch")
_MOST_DEPTH = 32


class OpPrinter:
    def __init__(self, image_form: Callable[[Pipeline | Source], Form], check: Check) -> None:
        self._image_form, self._check, self._depth = image_form, check, 0
        self._changed: set[str] = set()
        """The names of what the op's code changes in place. Those are records, not parameters."""
        self.left_out: list[Any] = []
        """All that was met which may decide a result, but is not in its form."""

    def form(self, op: Op, inputs: Collection[str] = ()) -> Form:
        """Without the fields `inputs`. It has no entry for whatever is as usual."""
        outer, self._changed = self._changed, set()
        form: dict[str, Form] = {"name": op.name}
        if classes := own_classes(op):
            bases = (cls for cls in type(op).__mro__ if is_built_in(cls))
            form["base"] = next((cls.__name__ for cls in bases if _is_public(cls)), None)
            form["code"] = list(filter(None, map(self._class, classes)))
            self.left_out.append([*classes, op.__pydantic_private__, op.__pydantic_extra__])
        if classes and not is_compiled(op):
            form["settings"] = self._entries({name: _setting(op, name) for name in _SETTINGS})
        form["parameters"] = self._parameters(op, inputs)
        form |= self._entries({"token": op.cache_token()})
        self._changed = outer
        return {key: value for key, value in form.items() if value not in (None, [], {})}

    def _parameters(self, op: Op, inputs: Collection[str]) -> dict[str, Form]:
        base: Any = next(
            cls for cls in type(op).__mro__ if is_built_in(cls) and issubclass(cls, Op)
        )
        idle = (*inputs, *_IDLE_MODEL_FIELDS) if isinstance(op, ops.Model) else inputs
        values = {name: getattr(op, name) for name in type(op).model_fields if name not in idle}
        forms = {}
        for name in sorted(values.keys() & base.model_fields.keys()):
            # A later release may add a field, whose default then does what was done before.
            value, field = _evened(values.pop(name)), base.model_fields[name]
            form = self._entries({name: value}).get(name)
            default = _evened(field.get_default(call_default_factory=True))
            if field.is_required() or form != self._value(default):
                forms[name] = form
        return forms | self._entries(values)

    def _entries(self, values: dict[str, Any]) -> dict[str, Form]:
        """None has no entry, so that a lock or a counter in its place changes nothing."""
        forms = {}
        for name, value in sorted(values.items()):
            is_record = name in self._changed and isinstance(value, list | dict | set | np.ndarray)
            with contextlib.suppress(NotPlain):
                if value is not None and not is_record:
                    forms[name] = self._value(value)
            if value is not None and name not in forms:
                self.left_out.append({name: value})
        return forms

    def _class(self, cls: type) -> Form:
        if _Wrapped in cls.__bases__:
            given = closure_of(vars(cls)["_call"]) | closure_of(vars(cls)["output_info"])
            parts = {"wraps": given["function"], "dtype": given["declared"], "kind": given["kind"]}
            return self._entries(parts)
        members = dict(members_of(cls))
        if isinstance(definition := members.get("_definition"), Definition):
            return {"kernel": self._kernel(definition)}
        # An op's own methods count by their code even if a package brings them.
        written = {name: each for name, each in members.items() if _is_written_in(cls, each)}
        self._changed.update(*map(names_changed_by, written.values()))
        others = {k: each for k, each in members.items() if k not in written and _is_code(each)}
        return {name: code_form(each) for name, each in written.items()} | self._entries(others)

    def _kernel(self, definition: Definition) -> Form:
        """What its outside names meant is compiled into it."""
        named = {
            name: self._kernel(value) if isinstance(value, Definition) else scalar(value)
            for name, value in definition.outside.items()
            if isinstance(value, Definition | int | float | np.number)
        }
        defaults = {each.name: each.default for each in definition.parameters}
        given = {name: each for name, each in defaults.items() if not isinstance(each, type)}
        return [syntax_form(definition.tree), named, self._entries(given)]

    def _value(self, value: Any) -> Form:
        if isinstance(value, str | PurePath):
            # It may name a file, whose content is not in the form.
            self.left_out.append(value)
        with contextlib.suppress(NotPlain):
            return scalar(value)
        if self._depth > _MOST_DEPTH:
            raise NotPlain
        self._depth += 1
        try:
            return self._composite(value)
        finally:
            self._depth -= 1

    def _composite(self, value: Any) -> Form:
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": [self._value(value.data), self._value(value.mask)]}
        if isinstance(value, np.ndarray):
            return array_form(value, self._check)
        if isinstance(value, tuple) or type(value) is list:
            return list(map(self._value, value))
        if type(value) in (set, frozenset):
            return {"set": self._unordered(value, value)}
        if type(value) is dict:
            return {"dict": self._unordered(value, value.items())}
        if isinstance(value, Pipeline | Source):
            return {"image": self._image_form(value)}
        if isinstance(value, Op):
            return {"op": self.form(value)}
        if (fields := _frozen_fields(value)) is not None:
            self.left_out.append(type(value))
            return {"fields": self._entries(fields)}
        if callable(value):
            return self._callable(value)
        raise NotPlain

    def _unordered(self, whole: object, items: Iterable[Any]) -> Form:
        """What it leaves out must not come in this process's order either."""
        count = len(self.left_out)
        try:
            return unordered(map(self._value, items))
        finally:
            self.left_out[count:] = [whole] if len(self.left_out) > count else []

    def _callable(self, value: Any) -> Form:
        self.left_out.append(value)
        if isinstance(value, functools.partial):
            function = self._value(value.func)
            names = value.func.__code__.co_varnames if type(value.func) is FunctionType else ()
            keys = (*names, *map(str, range(len(value.args))))
            arguments = dict(zip(keys, value.args, strict=False)) | value.keywords
            return {"partial": [function, self._entries(arguments)]}
        if isinstance(value, MethodType):
            return self._value(value.__func__)
        if isinstance(value, type | np.ufunc | BuiltinFunctionType):
            return {"named": value.__name__}
        if isinstance(value, FunctionType) and not is_installed(value):
            self._changed |= names_changed_by(value)
            inner = vars(value).get("__wrapped__")
            return code_form(value) if inner is None else [code_form(value), self._value(inner)]
        if (inner := _inside(value)) is not None:
            return self._value(inner)
        if isinstance(value, FunctionType):
            return {"named": name_of(value)}
        if not is_installed(type(value)):
            return self._value(type(value).__call__)
        raise NotPlain


def _is_public(cls: type) -> bool:
    return cls.__module__.startswith("chunkplan.ops.") and cls.__name__ in ops.__all__


def _is_written_in(cls: type, member: object) -> bool:
    if not isinstance(member, FunctionType) or _inside(member) is not None:
        return False
    return package_of(member) == package_of(cls) != "chunkplan"


def _is_code(member: object) -> bool:
    return isinstance(member, FunctionType | functools.partial) or _inside(member) is not None


def _inside(wrapper: object) -> Any:
    """The function behind a decorator, such as numba's or `numpy.vectorize`."""
    if isinstance(wrapper, np.vectorize):
        return wrapper.pyfunc
    return inspect.getattr_static(wrapper, "__wrapped__", None) if callable(wrapper) else None


def _setting(op: Op, name: str) -> Any:
    """None where it is as usual, or is among the parameters."""
    if name in type(op).model_fields:
        return None
    value = getattr(op, name)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return None if value == getattr(Op, name) else value


def _evened(value: Any) -> Any:
    """To a built-in op, 2.0 is 2."""
    if isinstance(value, tuple | list):
        return list(map(_evened, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _frozen_fields(value: Any) -> dict[str, Any] | None:
    """What can change may be a counter."""
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        return {name: getattr(value, name) for name in type(value).model_fields}
    settings = getattr(type(value), "__dataclass_params__", None)
    if settings is not None and settings.frozen and not callable(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None
