"""Hash all that decides an op's result: its fields, its code, and what that code reads.

What the code only writes to, such as a count of its calls or a log, is left out. What it writes and
reads back counts, so such an op may be computed again where it need not be, but is never stale.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import itertools
import os
import re
import sys
import sysconfig
import uuid
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan._digest import array_summary, digest, slabs
from chunkplan._errors import InputError, describe
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._kernels.language import Definition

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# How a call is compiled depends on what else is compiled with it, as in a notebook's cell.
_IDLE = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_ADDING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "update")

_Parts: TypeAlias = list[object]

_PLAIN = frozenset({type(None), bool, int, float, complex, bytes, range, type(...)})
_RECORDS = (list, dict, set, collections.deque, np.ndarray)
_CONSTRUCTORS = ("__init__", "__post_init__", "model_post_init")
# Libraries call these methods, so no code of the user's names them.
_CALLED = frozenset({*vars(Op), "__call__", "__getitem__", "forward"})
# What abc, pydantic and we keep in a class.
_BOOKKEEPING = frozenset(
    {"_abc_impl", "model_config", "model_fields", "model_computed_fields"}
    | {"op_inputs", "op_definition", "op_reach", "op_is_pointwise"}
)
_SCHEDULING = ("name", "batch", "slots", "buckets", "cost", "cache")
# Their objects are locks, threads, loggers and windows, which lead to all that a process has.
_MACHINERY = re.compile(
    r"(_?(thread|threading|queue|io|asyncio)|concurrent|multiprocessing|logging|itertools|weakref"
    r"|unittest|tqdm|rich|PyQt\d|PySide\d|psygnal|vispy|matplotlib|distributed|napari\.utils"
    r"|napari\._qt|chunkplan\._(pipeline\.(engine|backend)|schedule|viewer))\b"
)
# Their objects hold just what the user put there.
_TRANSPARENT = ("types", "argparse", "functools", "torch")
_FILE_NAME = re.compile(r"[^\n]{0,1000}\w\.\w{1,12}")
# The limit on libraries' objects is a count, so that every process stops at the same place.
_MAX_OBJECTS = 5_000
_MAX_ZLIB_BYTES = 2**16

_tokens: dict[int, str] = {}
_counters: dict[str, Iterator[int]] = {}
_holders: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()
_retired: collections.deque[str] = collections.deque(maxlen=256)
_taken: ContextVar[Mapping[int, Content] | None] = ContextVar("taken", default=None)


class Content(NamedTuple):
    """The hashes of all that decides an op's result."""

    sure: str
    """If this differs, so does the op. It is the same in every process of one Python."""
    unsure: str
    """Like `sure`, for what may differ to no effect: versions, files' times, libraries' objects."""
    local: str
    """Both of those, and the identity of its code and of what cannot be looked into."""
    images: list[Any]
    """The pipelines, sources and stored arrays that it refers to. No voxel of these is read."""
    identities: list[object]
    """The objects to keep alive, so that `local` never means a later one."""


def content_of(op: Op, without: Collection[str] = ()) -> Content:
    """Hash an op, `without` the fields that the caller accounts for."""
    walk = _Walk()
    try:
        walk.op(op, without, walk.sure)
    except Exception as error:
        raise InputError(f"{op.name}'s cache_token or parameters: {describe(error)}") from error
    walk.finish()
    sure = digest(walk.sure)
    unsure = digest(walk.unsure)
    local = digest(sure, unsure, walk.local)
    while local in _retired:
        local = digest(local)
    return Content(sure, unsure, local, walk.images, walk.identities)


def outside_values(op: Op) -> dict[str, Any]:
    """Return what an op's code reads from outside and never writes, by qualified name."""
    walk = _Walk()
    walk.op(op, op.op_inputs, walk.sure)
    return {
        name if "." in name else f"{function.__module__}.{name}": value
        for function in walk.functions
        for name, value in outside_of(function).items()
        if name not in walk.written
    }


def op_key(op: Op, lineages: Mapping[str, str] | None = None) -> str:
    """Return an op's part of a stage's key. `lineages` stand for its fields that are images."""
    taken = _taken.get() or {}
    return digest((taken.get(id(op)) or content_of(op, lineages or ())).local, lineages)


@contextlib.contextmanager
def keyed_by(contents: Mapping[int, Content]) -> Iterator[None]:
    """Make `op_key` use these contents, by the id of their op, rather than hash again."""
    token = _taken.set(contents)
    try:
        yield
    finally:
        _taken.reset(token)


def retire(content: Content) -> None:
    """Never give this key out again. Chunks under it may have been computed after a change."""
    _retired.append(content.local)


def array_token(array: NDArray[Any]) -> str:
    """Return a hash of an array's content, with its mask if it has one."""
    if array.dtype.hasobject:
        return fresh_token()
    mask = getattr(array, "mask", None)
    return digest(array.dtype, array_summary(array), mask is None or array_token(np.asarray(mask)))


def fresh_token() -> str:
    """Return a random token."""
    return uuid.uuid4().hex


def numbered_token(*name: object) -> str:
    """Return a token that this process has not given out before.

    The first token for a name is the same in every process, and so are the second and the rest.
    """
    key = digest(name)
    return digest(key, next(_counters.setdefault(key, itertools.count())))


def identity(thing: object) -> str:
    """Return a token for one object. Unlike its `id`, no later object gets the same one.

    Functions and classes are numbered by name, so two runs of one script agree on them.
    """
    if id(thing) in _tokens:
        return _tokens[id(thing)]
    try:
        weakref.finalize(thing, _tokens.pop, id(thing), None)
    except TypeError:
        return fresh_token()
    if isinstance(thing, type | FunctionType):
        return _tokens.setdefault(id(thing), numbered_token(thing.__module__, thing.__qualname__))
    return _tokens.setdefault(id(thing), fresh_token())


class _Holder:
    """A stand-in for an object that takes no weak reference."""

    def __init__(self, thing: object) -> None:
        self.thing = thing


class _Walk:
    """Collects the parts of an op's hashes. Each method adds to `parts`: `sure` or `unsure`."""

    def __init__(self) -> None:
        self.sure: _Parts = []
        self.unsure: _Parts = []
        self.local: _Parts = []
        self.images: list[Any] = []
        self.identities: list[object] = []
        self.functions: list[FunctionType] = []
        """The user's functions that were met."""
        self._reads = set(_CALLED)
        self._stores: set[str] = set()
        self._changes: set[str] = set()
        self._uncalled: dict[FunctionType, str] = {}
        """Methods that no code has named so far. What they write is a setting, not a record."""
        self._records: list[tuple[str, object]] = []
        self._seen: dict[tuple[int, int], tuple[int, object]] = {}
        """Each object is kept with its place, so that no other gets its id."""
        self._objects_left = _MAX_OBJECTS

    @property
    def written(self) -> set[str]:
        return self._stores | self._changes

    def op(self, op: Op, without: Collection[str], parts: _Parts) -> None:
        self.value(type(op), parts)
        names = (name for name in type(op).model_fields if name not in without)
        self._entries({name: getattr(op, name) for name in names}, parts)
        self._entries({**(op.__pydantic_private__ or {}), **(op.__pydantic_extra__ or {})}, parts)
        self._items((getattr(op, "op_definition", None), op.cache_token()), parts)

    def finish(self) -> None:
        """Add the values that seemed only written to, but which code that was met later reads."""
        while read := [each for each in self._records if each[0] in self._reads]:
            self._records = [each for each in self._records if each[0] not in self._reads]
            self.value(read, self.unsure)

    def value(self, value: Any, parts: _Parts) -> None:
        if type(value) in _PLAIN:
            parts.append(value)
        elif type(value) is str or isinstance(value, PurePath):
            parts.append(value)
            self._stamp(value)
        elif isinstance(value, np.generic | np.dtype):
            parts.append((type(value).__name__, str(value)))
        elif isinstance(value, tuple):
            self._items(value, parts)
        elif (key := (id(value), id(parts))) in self._seen:
            parts.append(("seen", self._seen[key][0]))
        else:
            self._seen[key] = len(parts), value
            try:
                self._object(value, parts)
            except Exception:  # A user's object can raise anything.
                self._identify(value)

    def _object(self, value: Any, parts: _Parts) -> None:
        if isinstance(value, FunctionType):
            self._function(value, parts)
        elif isinstance(value, type):
            self._class(value, parts)
        elif isinstance(value, ModuleType):
            self._library(value, value.__name__, parts)
        elif isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            self._array(value, parts)
        elif isinstance(value, list | collections.deque):
            self._items(value, parts)
        elif isinstance(value, set | frozenset):
            self._items(sorted(value, key=repr), parts)
        elif isinstance(value, dict):
            self._items(value, parts)
            self._items(value.values(), parts)
        elif isinstance(value, MethodType):
            self._reads.add(value.__name__)
            self._items((value.__self__, value.__func__), parts)
        elif isinstance(value, BuiltinFunctionType | np.ufunc):
            self._items((value.__name__, getattr(value, "__self__", None)), parts)
            if not value.__name__.isidentifier():
                self._identify(value)  # Made by `numpy.frompyfunc`.
        elif isinstance(value, functools.partial | functools.partialmethod):
            self._items((value.func, value.args), parts)
            self._entries(value.keywords, parts)
        elif isinstance(value, enum.Enum):
            self._items((value.name, value.value), parts)
        elif isinstance(value, Definition):
            self.functions.append(value.function)
            self._items((use_of(value.function.__code__).digest, value.outside), parts)
            self._items((value.function.__defaults__, value.function.__kwdefaults__), parts)
        elif isinstance(value, Op):
            self.op(value, (), parts)
        else:
            self._instance(value, parts)

    def _instance(self, value: Any, parts: _Parts) -> None:
        cls = type(value)
        self.value(cls, parts)
        if _MACHINERY.match(cls.__module__) and is_installed(cls):
            self._identify(value)
        elif hasattr(cls, "cache_token"):
            self._identify(value)
            self.value(value.cache_token(), parts)
        elif hasattr(cls, "detach") and hasattr(cls, "numpy"):
            # A network's weights are no attribute of their tensor.
            tensor = value.detach().cpu()
            tensor = tensor.float() if "bfloat" in str(tensor.dtype) else tensor
            self._array(tensor.numpy(), parts)
        elif isinstance(value, Source | np.memmap) or hasattr(cls, "__dask_graph__"):
            self.images.append(value)
            self._identify(value)
        elif package_of(cls) == "chunkplan" and hasattr(cls, "ops"):
            self.images.append(value)
            self._identify(value)
            self.value(value.last_bound.spec, self.local)
        else:
            self._state(value, parts)

    def _state(self, value: Any, parts: _Parts) -> None:
        cls = type(value)
        attributes = attributes_of(value)
        if hasattr(cls, "shape") and hasattr(cls, "__getitem__"):
            self.images.append(value)
        if not is_installed(cls) or package_of(cls) in _TRANSPARENT:
            self._entries(attributes, parts)
        elif inner := attributes.get("__wrapped__") or attributes.get("pyfunc"):
            # Behind a decorator, such as numba's or `numpy.vectorize`.
            self.value(inner, parts)
        elif self._objects_left:
            self._objects_left -= 1
            # An object that is written in C tells its state only to pickle.
            state = attributes or value.__reduce_ex__(4)
            self.value(state, parts if parts is self.local else self.unsure)
        else:
            self._identify(value)

    def _items(self, items: Iterable[Any], parts: _Parts) -> None:
        items = list(items)
        parts.append(("items", len(items)))
        if _PLAIN.issuperset(map(type, items)):
            parts += items
        else:
            for each in items:
                self.value(each, parts)

    def _entries(self, values: Mapping[str, Any], parts: _Parts) -> None:
        for name, value in list(values.items()):
            is_written = name in self._stores or (
                name in self._changes and isinstance(value, _RECORDS)
            )
            if is_written and name not in self._reads:
                self._records.append((name, value))
            else:
                into = self.unsure if is_written and parts is self.sure else parts
                into.append(name)
                self.value(value, into)

    def _function(self, function: FunctionType, parts: _Parts) -> None:
        if is_installed(function):
            self._library(function, function.__name__, parts)
            # It may have been made for the user, and hold a function of theirs.
            is_ours = package_of(function) == "chunkplan"
            for name, each in closure_of(function).items():
                is_given = is_ours or callable(each)
                self._entries({name: each}, parts if is_given else self.unsure)
            return
        use = use_of(function.__code__)
        parts.append(use.digest)
        self._identify(function)
        self.functions.append(function)
        if not use.reads.isdisjoint(("environ", "getenv")):
            self.unsure.append(sorted(os.environ.items()))
        if function not in self._uncalled:
            self._note(use)
        for text in use.texts:
            self._stamp(text)
        self._entries(outside_of(function), parts)
        imported = (sys.modules.get(name) for name in use.imports)
        # It may not be loaded until the function runs.
        own = {each.__name__: each for each in imported if each and not is_installed(each)}
        self._entries(_members_named(own, use), self.unsure)

    def _note(self, use: CodeUse) -> None:
        self._reads |= use.reads
        self._stores |= use.stores
        self._changes |= use.changes
        self._note_called()

    def _note_called(self) -> None:
        for method, name in list(self._uncalled.items()):
            if name in self._reads and self._uncalled.pop(method, ""):
                self._note(use_of(method.__code__))

    def _class(self, cls: type, parts: _Parts) -> None:
        is_own_op = issubclass(cls, Op) and not is_built_in(cls)
        if issubclass(cls, Op) or not is_installed(cls):
            self._identify(cls)
        if is_installed(cls) and not is_own_op:
            self._library(cls, cls.__name__, parts)
            return
        members = members_of(cls)
        for name in _SCHEDULING * is_own_op:
            members.pop(name, None)
        for name, each in members.items():
            if isinstance(each, FunctionType) and not is_installed(each):
                self._uncalled[each] = "" if name in _CONSTRUCTORS else name
        self._note_called()
        self._items(cls.__bases__, parts)
        self._entries(members, parts)

    def _library(self, thing: Any, name: str, parts: _Parts) -> None:
        package = package_of(thing)
        parts.append((package, name))
        if module := sys.modules.get(package):
            self.unsure.append(str(vars(module).get("__version__")))

    def _array(self, array: NDArray[Any], parts: _Parts) -> None:
        parts.append((array.dtype.descr, array.shape))
        if isinstance(array, np.ma.MaskedArray):
            self._array(np.ma.getmaskarray(array), parts)
        if array.dtype.hasobject:
            self._items(array.ravel().tolist(), parts)
            return
        crc: Callable[[Any], int] = zlib.crc32
        if array.nbytes > _MAX_ZLIB_BYTES:
            # The same sum, at the speed of memory.
            from imagecodecs import deflate_crc32

            crc = deflate_crc32
        array = np.atleast_1d(np.asarray(array))
        for slab in slabs(array[tuple(slice(None if step else 1) for step in array.strides)]):
            parts.append(crc(np.ascontiguousarray(slab).reshape(-1).view(np.uint8)))

    def _stamp(self, name: str | PurePath) -> None:
        """Add the size and time of a file that an op may read, such as its weights."""
        if isinstance(name, PurePath) or _FILE_NAME.fullmatch(name):
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                if (path := Path(name).expanduser()).is_file():
                    status = path.stat()
                    self.unsure.append((status.st_size, status.st_mtime_ns))

    def _identify(self, thing: object) -> None:
        if not type(thing).__weakrefoffset__:
            thing = _holders.setdefault(id(thing), _Holder(thing))
            self.identities.append(thing)
        self.local.append(identity(thing))


def attributes_of(value: object) -> dict[str, Any]:
    """Return what an object stores, but for what it has cached. No property is run."""
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for cls in type(value).__mro__:
        for name in attributes.keys() & vars(cls).keys():
            if isinstance(vars(cls)[name], functools.cached_property):
                del attributes[name]
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType) and name != "__pydantic_fields_set__":
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def members_of(cls: type) -> dict[str, Any]:
    """Return what was written in a class's body, with methods of any kind as plain functions."""
    members = {}
    for name, member in list(vars(cls).items()):
        if name[:2] == "__" and not isinstance(member, FunctionType):
            continue
        if name in _BOOKKEEPING or isinstance(member, MemberDescriptorType):
            continue
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        members[name] = member
    return members


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values that a function has from the functions around it, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    return values


def outside_of(function: FunctionType) -> dict[str, Any]:
    """Return a function's defaults and closure, and the globals and attributes that it names."""
    code = function.__code__
    scope = function.__globals__
    named = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(named, reversed(function.__defaults__ or ()), strict=False))
    values |= (function.__kwdefaults__ or {}) | closure_of(function) | vars(function)
    if is_installed(function):
        return values
    use = use_of(code)
    values |= {name: scope[name] for name in use.globals if name in scope}
    return values | _members_named(values, use)


def _members_named(values: Mapping[str, Any], use: CodeUse) -> dict[str, Any]:
    """Return the attributes that the code names, of the user's own modules among `values`."""
    members = {}
    modules = [each for each in values.values() if isinstance(each, ModuleType)]
    for module in modules:
        for name in () if is_installed(module) else sorted(use.reads & vars(module).keys()):
            member = members[f"{module.__name__}.{name}"] = vars(module)[name]
            if isinstance(member, ModuleType) and member not in modules:
                modules.append(member)
    return members


# What a function's code does, and whose code it is.


class CodeUse(NamedTuple):
    """What a function's code does. Its names are those of variables and of attributes alike."""

    digest: str
    """The hash of what it does, without its name, its place, its comments or its annotations."""
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    texts: tuple[str, ...]
    reads: frozenset[str]
    """The names that it reads, other than as part of a change, as in ``calls += 1``."""
    stores: frozenset[str]
    changes: frozenset[str]
    """The names that it changes in place, as in ``calls.append(box)`` or ``seen[key] = 1``."""


@functools.lru_cache(maxsize=4096)
def use_of(code: CodeType) -> CodeUse:
    """Return what a function's code does, and which names it uses."""
    listings = [
        [step for step in dis.get_instructions(each) if step.opname not in _IDLE]
        for each in _codes_in(code)
    ]
    steps = [step for listing in listings for step in listing]
    outside = {*code.co_freevars, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    stores = set[str]()
    changes = set[str]()
    targets = set[int]()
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
    """Return the steps in a form that does not depend on where the code lies."""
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
    """Return the top-level package of a module, a class or a function."""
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
    """Whether an op's class is one of ours. Those that `wrap` and `kernel` make are not."""
    module = sys.modules.get(cls.__module__)
    is_ours = cls.__module__.startswith(("chunkplan.ops.", "chunkplan._graph."))
    return is_ours and getattr(module, cls.__name__, None) is cls
