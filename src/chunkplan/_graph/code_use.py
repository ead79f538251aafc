"""What a function's code does and which names it uses, and whose code it is."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from chunkplan._digest import digest

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# How a call is compiled depends on what else is compiled with it, as in a notebook's cell.
_IDLE = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_ADDING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "update")


class CodeUse(NamedTuple):
    """Names are those of variables and of attributes alike."""

    digest: str
    """Of what it does, without its name, its place, its comments or its annotations."""
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    texts: tuple[str, ...]
    reads: frozenset[str]
    """But for the reads that are part of a change, as in ``calls += 1``."""
    stores: frozenset[str]
    changes: frozenset[str]
    """In place, as in ``calls.append(box)`` or ``seen[key] = 1``."""


@functools.lru_cache(maxsize=4096)
def use_of(code: CodeType) -> CodeUse:
    listings = [
        [step for step in dis.get_instructions(each) if step.opname not in _IDLE]
        for each in _codes_in(code)
    ]
    steps = [step for listing in listings for step in listing]
    outside = {*code.co_freevars, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    stores, changes, targets = set[str](), set[str](), set[int]()
    # All steps of ``a.b[c]`` start where it does, and the last that loads a name is for ``b``.
    latest: dict[object, int] = {}
    for at, step in enumerate(steps):
        place = step.positions
        start = at if place is None or place.col_offset is None else (place[0], place[2])
        load = latest.get(start)
        is_adding = step.opname in _ATTRIBUTE_LOADS and step.argval in _ADDING_METHODS
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            stores.add(step.argval)
            if load is not None and steps[load].positions == place:
                targets.add(load)
        elif (is_adding or step.opname in _ITEM_STORES) and load is not None:
            is_local = "FAST" in steps[load].opname or "DEREF" in steps[load].opname
            if not is_local or steps[load].argval in outside:
                changes.add(steps[load].argval)
                targets.add(load)
        if _names_loaded(step):
            latest[start] = at
    reads = {n for at, step in enumerate(steps) if at not in targets for n in _names_loaded(step)}
    texts = _arguments(steps, "LOAD_CONST")
    return CodeUse(
        digest(code.co_varnames, list(map(_form, _codes_in(code), listings))),
        _arguments(steps, "LOAD_GLOBAL", "LOAD_NAME"),
        _arguments(steps, "IMPORT_NAME"),
        texts,
        frozenset(reads.union(texts)),
        frozenset(stores),
        frozenset(changes),
    )


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


def _names_loaded(step: dis.Instruction) -> tuple[str, ...]:
    if not ("LOAD_" in step.opname or step.opname == "IMPORT_FROM") or step.opcode in dis.hasconst:
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return tuple(each for each in names if isinstance(each, str))


def _arguments(steps: list[dis.Instruction], *kinds: str) -> tuple[str, ...]:
    found = (step.argval for step in steps if step.opname in kinds)
    return tuple(dict.fromkeys(each for each in found if isinstance(each, str)))


def _form(code: CodeType, steps: list[dis.Instruction]) -> list[object]:
    form: list[object] = []
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasjrel:
            argument = sum(each.offset < step.argval for each in steps)
        elif step.opcode in dis.hasconst:
            argument = code.co_consts[step.arg or 0]
        if isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        name = "LOAD_ATTR" if step.opname in _ATTRIBUTE_LOADS else step.opname
        form.append((name, None if isinstance(argument, CodeType) else argument))
    return form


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
