"""Whatever else may decide the result of a user's op, as far as a bounded look can tell."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from importlib import metadata
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeGuard

import numpy as np

from chunkplan._export.provenance.backing import backing_of
from chunkplan._export.provenance.canonical import (
    Form,
    NotPlain,
    array_form,
    name_of,
    real_path,
    scalar,
    unordered,
)
from chunkplan._export.provenance.code_print import code_form
from chunkplan._export.provenance.file_print import FilePrinter
from chunkplan._export.provenance.user_code import (
    is_built_in,
    is_installed,
    members_of,
    outside_of,
    package_of,
)
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline.pipeline import Pipeline

# Counts rather than seconds, so that every process stops at the same place.
_MOST_VALUES, _MOST_ITEMS, _MOST_DEPTH = 50_000, 5_000, 24
_MOST_ARRAY_BYTES, _SAMPLED_VALUES = 2**29, 2**12
# They change no result, or are in the recipe.
_OP_SETTINGS = {"name", "batch", "slots", "buckets", "cost", "cache", "_definition"}
# The standard library's other objects are machinery, such as locks, threads and loggers.
_STANDARD_RECORDS = ("types.SimpleNamespace", "argparse.Namespace")


class Surroundings:
    def __init__(self, image_form: Callable[[Pipeline | Source], Form], files: FilePrinter) -> None:
        self._image_form, self._files = image_form, files
        self._values_left, self._bytes_left = _MOST_VALUES, _MOST_ARRAY_BYTES
        self._open: set[int] = set()
        self._code_seen: dict[int, object] = {}

    def form(self, value: Any) -> Form:
        """It never raises."""
        self._values_left -= 1
        if self._values_left < 0 or len(self._open) > _MOST_DEPTH or id(value) in self._open:
            return "..."
        self._open.add(id(value))
        try:
            return self._described(value)
        except Exception:  # A user's object can raise anything.
            return name_of(type(value))
        finally:
            self._open.discard(id(value))

    def _described(self, value: Any) -> Form:
        if isinstance(value, PurePath) or (isinstance(value, str) and _is_file_name(value)):
            return [scalar(value), _stamp(value)]
        with contextlib.suppress(NotPlain):
            return scalar(value)
        if (backing := backing_of(value)) is not None:
            return self._files.form(backing.files)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, tuple | list | collections.deque):
            return [len(value), self._each(value)]
        if isinstance(value, set | frozenset):
            return unordered(self._each(value)) if len(value) <= _MOST_ITEMS else len(value)
        if isinstance(value, dict):
            return [len(value), unordered(self._each(value.items()))]
        if isinstance(value, Pipeline | Source):
            return self._image_form(value)
        if isinstance(value, ModuleType):
            return [value.__name__, _version(package_of(value))]
        if isinstance(value, functools.partial):
            return self._each((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self._each((value.__func__, value.__self__))
        if isinstance(value, BuiltinFunctionType):
            return [name_of(value), self.form(value.__self__)]
        if isinstance(value, FunctionType | type):
            return self._code(value)
        if isinstance(value, Number | date | timedelta | re.Pattern | np.ufunc):
            return repr(value)
        return self._instance(value)

    def _each(self, values: Iterable[Any]) -> list[Form]:
        count = max(min(_MOST_ITEMS, self._values_left), 0)
        return [self.form(each) for each in list(islice(values, count))]

    def _named(self, values: dict[str, Any]) -> Form:
        return {name: self.form(values[name]) for name in sorted(values)[:_MOST_ITEMS]}

    def _array(self, array: Any) -> Form:
        if array.dtype.hasobject:
            return [array.shape, self._each(array.flat)]
        if array.nbytes > self._bytes_left:
            sample = array.flat[:: max(array.size // _SAMPLED_VALUES, 1)]
            return [array.shape, array_form(sample)]
        self._bytes_left -= array.nbytes
        return array_form(array)

    def _code(self, code: FunctionType | type) -> Form:
        is_op = isinstance(code, type) and issubclass(code, Op) and not is_built_in(code)
        if is_installed(code) and not is_op:
            closure = self._named(outside_of(code)) if _may_wrap(code) else None
            return [name_of(code), _version(package_of(code)), closure]
        if id(code) in self._code_seen:
            return "seen"
        self._code_seen[id(code)] = code
        if isinstance(code, FunctionType):
            return [code_form(code), self._named(outside_of(code))]
        idle = _OP_SETTINGS if is_op else ()
        members = {name: each for name, each in members_of(code) if name not in idle}
        return [self._named(members), self._each(code.__bases__)]

    def _instance(self, value: Any) -> Form:
        cls = type(value)
        package = package_of(cls)
        if (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self._each((cls, inner))
        is_machinery = package in sys.stdlib_module_names and is_installed(cls)
        is_ours = package == "chunkplan" and not isinstance(value, Op)
        if is_ours or (is_machinery and name_of(cls) not in _STANDARD_RECORDS):
            return name_of(cls)
        if hasattr(cls, "detach") and hasattr(cls, "numpy"):
            # A network's weights are no attribute of their tensor.
            return self._array(value.detach().cpu().numpy())
        return [self.form(cls), self._named(attributes_of(value))]


def attributes_of(value: object) -> dict[str, Any]:
    """What it stores. No property is run."""
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType) and name != "__pydantic_fields_set__":
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _may_wrap(code: object) -> TypeGuard[FunctionType]:
    """A library's function that was made for the user, and may hold one of theirs."""
    return isinstance(code, FunctionType) and "<locals>" in code.__code__.co_qualname


def _is_file_name(text: str) -> bool:
    return len(text) < 4096 and re.search(r"\w\.\w{1,12}$", text) is not None


def _stamp(name: str | PurePath) -> Form:
    """Of a file that an op may read, such as its weights."""
    with contextlib.suppress(OSError, ValueError):
        if (path := real_path(name)).is_file():
            return [path.stat().st_size, path.stat().st_mtime_ns]
    return None


def _version(package: str) -> str | None:
    if package == "chunkplan":
        return our_version()
    if package in sys.stdlib_module_names:
        return None
    version = vars(sys.modules[package]).get("__version__") if package in sys.modules else None
    return version if isinstance(version, str) else _distributed_version(package)


def our_version() -> str | None:
    return _distributed_version("napari-chunkplan")


@functools.cache
def _distributed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except (metadata.PackageNotFoundError, ValueError):
        return None
