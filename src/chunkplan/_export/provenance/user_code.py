"""Tell a user's code from ours and from installed packages', and find what it refers to."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from chunkplan._export.provenance.code_print import codes_in
from chunkplan._graph.op import Op

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_OWN_SPECIAL_METHODS = ("__call__", "__getitem__", "__init__")
# What pydantic and abc keep in a class.
_BOOKKEEPING = ("model_config", "model_fields", "model_computed_fields", "_abc_impl", "_inputs")


def package_of(thing: Any) -> str:
    """Of a module, a class or a function."""
    if isinstance(thing, FunctionType):
        # A decorator's wrapper claims the module of what it wraps.
        name = thing.__globals__.get("__name__")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def is_installed(thing: Any) -> bool:
    """Whether a version number stands for a module's, a class's or a function's code."""
    if (package := package_of(thing)) == "chunkplan":
        return True
    # A script, or a notebook's launcher, may lie anywhere.
    if package == "__main__" or (module := sys.modules.get(package)) is None:
        return False
    if (file := vars(module).get("__file__")) is None:
        file = next(iter(vars(module).get("__path__", ())), None)
    return package in sys.stdlib_module_names if file is None else _is_in_library(file)


@functools.lru_cache(maxsize=1024)
def _is_in_library(file: str) -> bool:
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not _PACKAGE_FOLDERS.isdisjoint(path.parts)


def is_built_in(cls: type) -> bool:
    """`wrap` and `kernel` make classes too, but no module of ours has those."""
    module = sys.modules.get(cls.__module__)
    is_ours = cls.__module__.startswith(("chunkplan.ops.", "chunkplan._graph."))
    return is_ours and getattr(module, cls.__name__, None) is cls


def own_classes(op: Op) -> list[type]:
    """Those that a user wrote or made, the op's own first."""
    return [cls for cls in type(op).__mro__ if cls not in Op.__mro__ and not is_built_in(cls)]


def members_of(cls: type) -> Iterator[tuple[str, Any]]:
    """What was written in its body, with methods of any kind as plain functions."""
    for name, member in sorted(vars(cls).items()):
        if name in _BOOKKEEPING or (name.startswith("__") and name not in _OWN_SPECIAL_METHODS):
            continue
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        elif isinstance(member, functools.partialmethod):
            member = functools.partial(member.func, *member.args, **member.keywords)
        if name == "model_post_init":
            member = inspect.unwrap(member)
        if not (isinstance(member, FunctionType) and package_of(member) == "pydantic"):
            yield name, member


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    return values


def outside_of(function: FunctionType) -> dict[str, Any]:
    """Its defaults, its closure, and the globals and the modules' attributes that it names."""
    values: dict[str, Any] = {"(defaults)": (function.__defaults__, function.__kwdefaults__)}
    values |= closure_of(function)
    if is_installed(function):
        return values
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            values[step.argval] = function.__globals__[step.argval]
    taken = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    attributes = sorted({step.argval for step in steps if step.opname in taken})
    modules = [each for each in values.values() if isinstance(each, ModuleType)]
    for module in modules:
        for name in () if is_installed(module) else filter(vars(module).__contains__, attributes):
            value = values[f"{module.__name__}.{name}"] = vars(module)[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
    return values
