"""Tell whether the shards of an export.json of version 1, which 0.1.0 wrote, may be kept.

That version hashed a user's code in another way, and a hash cannot be converted. So the pipeline
is hashed again here as version 1 did it, and no spelling in this file may change. Where that way
would overlook a change, or this file does not follow it, the shards are left in doubt.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from importlib import metadata
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from pydantic import BaseModel

from chunkplan import ops
from chunkplan._digest import array_summary
from chunkplan._export.inputs import FolderSpan, name_of, real_path
from chunkplan._export.provenance import (
    Check,
    FileHasher,
    Fingerprint,
    Form,
    SpecHasher,
    hashed,
    parameter_form,
    unordered,
)
from chunkplan._export.stream import ResultReader
from chunkplan._export.workspace import Unfinished
from chunkplan._formats.arrays import backing_of
from chunkplan._graph.kernel_op import FormulaOp, is_compiled
from chunkplan._graph.keys import (
    attributes_of,
    closure_of,
    is_built_in,
    is_installed,
    package_of,
    use_of,
)
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.source import Selection, Source
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import channel_count, unchecked_replace
from chunkplan._kernels.language import Definition
from chunkplan._pipeline.binding import BasePipeline, Derived
from chunkplan.ops._wrap import is_wrapped

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_RELEASE = "0.1.0"
# Ops for which it may have given other results.
_CORRECTED = (
    *(ops.LaplacianOfGaussian, ops.GradientMagnitude, ops.Invert, ops.LocalMaxima, ops.Model),
    *(ops.Median, ops.Erode, ops.Dilate, ops.Open, ops.Close, ops.TopHat),
)
# Past this many interleaved channels, a user's kernel could be wrong.
_MAX_RIGHT_CHANNELS = 64
# Their offset was the first voxel's corner, and is now its centre.
_MOVED_FORMATS = ("Neuroglancer precomputed", "Imaris")

_SETTINGS = ("halo", "overlap", "block", "pinned_level", "mixes_channels")
_IDLE_SETTINGS = ("name", "batch", "slots", "buckets", "cost", "cache", "_definition")
_IDLE_MEMBERS = ("model_config", "model_fields", "model_computed_fields", "_abc_impl", "op_inputs")
_SPECIAL_METHODS = ("__call__", "__getitem__", "__init__")
_OLD_NAMES = {
    "op_definition": "_definition",
    "op_is_pointwise": "_is_pointwise",
    "op_reach": "_reach",
}
# For these, pydantic then kept an empty dict of private attributes, and for other ops None.
_WITH_PRIVATE = (
    *(ops.Add, ops.BlockMatch, ops.Cast, ops.Clip, ops.Divide, ops.Downsample, ops.Gamma),
    *(ops.Mask, ops.Multiply, ops.Normalize, ops.Scale, ops.SelectChannel, ops.Subtract),
    *(ops.Threshold, ops.Warp),
)
_IDLE_SYNTAX = ("annotation", "returns", "type_comment", "kind", "ctx")
_IDLE_INSTRUCTIONS = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME")
_CHANGING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "fill", "insert"),
    *("pop", "popitem", "remove", "setdefault", "update"),
}
# Of the standard library's objects, it looked into the first only. The second decide no result.
_RECORDS = ("types.SimpleNamespace", "argparse.Namespace")
_MACHINERY = re.compile(r"(_thread|threading|queue|logging|_io)\..*|builtins\.member_descriptor")
# It looked no further than these.
_MAX_VALUES = 50_000
_MAX_ITEMS = 5_000
_MAX_DEPTH = 24
_MAX_ARRAY_BYTES = 2**29


class _NotPlain(Exception):
    """A value is more than data."""


class _Unrecorded(Exception):
    """Something decides an op's result that the stored hashes cannot vouch for."""


def migrated(
    state: Unfinished, reader: ResultReader, now: Fingerprint, spans: Mapping[Path, FolderSpan]
) -> tuple[dict[str, Any], str | None]:
    """Return the stored key in today's terms, and why the shards may not be kept, if so."""
    same = state.key | {"recipe": now.recipe}
    doubt = None
    if _is_corrected(reader):
        doubt = f"{_RELEASE} began it, and its results have been corrected since"
    if not now.has_own_ops and state.key == same:
        return same, doubt
    check = reader.check_cancelled
    files = FileHasher(check, spans, as_version_1=True)
    try:
        # An offset or a kind that the user gave is what it was.
        for as_opened_then in (False, True):
            hasher = _Hasher(files, check, as_opened_then)
            if hasher.image(reader.pipeline) == state.key.get("recipe"):
                break
        else:
            if not hasher.causes:
                return state.key, None
            return same, hasher.has_changed("its recipe")
        if doubt is None and now.has_own_ops and hasher.surroundings() != state.surroundings:
            doubt = hasher.has_changed("something that the code of its ops refers to")
    except _Unrecorded as error:
        return same, f"{_RELEASE} began it, and a change to {error} cannot be ruled out"
    return same, doubt


def _is_corrected(reader: ResultReader) -> bool:
    """Return whether 0.1.0 may have given another result."""
    for node in reader.pipeline.node.upstream:
        if isinstance(node, OpNode):
            info = node.info(0)
            is_wide = info.axes[-1] == "c" and channel_count(info) > _MAX_RIGHT_CHANNELS
            corrected = (*_CORRECTED, FormulaOp) if is_wide else _CORRECTED
            if any(isinstance(op, corrected) for op in node.group.ops):
                return True
    info = reader.stage.info
    has_wide_means = info.kind == "image" and info.dtype.name in ("int64", "uint64")
    return has_wide_means or any(each.level for each in reader.stage.upstream)


# The hash `recipe`: the ops' names, parameters and code.


class _Hasher(SpecHasher):
    def __init__(self, files: FileHasher, check: Check, as_opened_then: bool) -> None:
        super().__init__(files, check)
        self.causes: set[str] = set()
        """What else the latest hash depends on, besides what it is meant to cover."""
        self._as_opened_then = as_opened_then
        self._left_out: list[Any] = []
        """All that may decide a result but is not in that hash, in the order that it was met."""
        self._changed: set[str] = set()
        """The names that the op's code changes in place. Those are records, not parameters."""

    def surroundings(self) -> str:
        """Return the hash of what `image` has left out."""
        self.causes.clear()
        count = len(self.voxels)
        walk = _Surroundings(self)
        forms = [_RELEASE]
        for value in self._left_out:
            self._check()
            forms.append(walk.form(value))
        return hashed([forms, list(self.voxels)[count:]])

    def has_changed(self, subject: str) -> str:
        return f"{' or '.join([subject, *sorted(self.causes)])} has changed"

    def code_form(self, function: FunctionType) -> Form:
        """Return a function's syntax where that can be had, and else its bytecode."""
        if (tree := _tree_of(function)) is None:
            self.causes.add("the version of Python")
            return {"bytecode": _bytecode(function.__code__)}
        self._changed.update(_names_changed_in(tree))
        return _syntax_form(tree)

    def referred(self, image: BasePipeline | Source) -> str:
        """Hash an image that is not an input. An op may read any level of it."""
        if isinstance(image, BasePipeline | Derived):
            raise _Unrecorded("a pipeline that an op refers to")
        return self.image(image)

    def _infos(self, source: Source) -> Sequence[ArrayInfo]:
        whole = source
        while whole.origin and isinstance(whole.origin.target, Selection):
            whole = whole.origin.target.source
        if self._as_opened_then and whole.format.startswith("OME-Zarr"):
            # An exported mask opened as labels.
            kinds = {"mask": "label"}
            return [unchecked_replace(i, kind=kinds.get(i.kind, i.kind)) for i in source.infos]
        if not self._as_opened_then or whole.format not in _MOVED_FORMATS:
            return source.infos
        # The user may have given other axes and another voxel size than the file's.
        stored = (whole.origin or whole).infos[0]
        sizes = np.where(np.isin(stored.axes, ("z", "y", "x")), stored.voxel_size, 0)
        by_axis = dict(zip(whole.info().axes, sizes, strict=True))
        half = np.array([by_axis.get(letter, 0) for letter in source.info().axes]) / 2
        return [unchecked_replace(i, offset=tuple(i.offset - half)) for i in source.infos]

    def _op(self, op: Op, inputs: Collection[str]) -> Form:
        outer = self._changed
        self._changed = set()
        built_in = [cls for cls in type(op).__mro__ if is_built_in(cls)]
        classes = [cls for cls in type(op).__mro__ if cls not in (*Op.__mro__, *built_in)]
        form: dict[str, Form] = {"name": op.name}
        if classes:
            names = (cls.__name__ for cls in built_in)
            form["base"] = next((name for name in names if name in ops.__all__), None)
            form["code"] = list(filter(None, map(self._class, classes)))
            self._left_out.append([*classes, _private_of(op), op.__pydantic_extra__])
            if not is_compiled(op):
                form["settings"] = self._entries({name: _setting(op, name) for name in _SETTINGS})
        base = next(cls for cls in built_in if issubclass(cls, Op))
        form["parameters"] = self._parameters(op, base, inputs)
        form |= self._entries({"token": op.cache_token()})
        self._changed = outer
        return {key: value for key, value in form.items() if value not in (None, [], {})}

    def _parameters(self, op: Op, base: type[Op], inputs: Collection[str]) -> dict[str, Form]:
        idle = (*inputs, "path", "batch") if isinstance(op, ops.Model) else inputs
        values = {name: getattr(op, name) for name in type(op).model_fields if name not in idle}
        forms = {}
        for name in sorted(values.keys() & base.model_fields.keys()):
            value = _evened(values.pop(name))
            field = base.model_fields[name]
            default = field.get_default(call_default_factory=True)
            if field.is_required() or parameter_form(value) != parameter_form(default):
                forms[name] = self._entries({name: value}).get(name)
        return forms | self._entries(values)

    def _entries(self, values: dict[str, Any]) -> dict[str, Form]:
        forms = {}
        for name, value in sorted(values.items()):
            if value is None:
                continue
            if not (name in self._changed and isinstance(value, list | dict | set | np.ndarray)):
                with contextlib.suppress(_NotPlain):
                    forms[name] = self._value(value)
            if name not in forms:
                self._left_out.append({name: value})
        return forms

    def _class(self, cls: type) -> Form:
        members = _members_of(cls)
        if is_wrapped(cls) and "_call" in members:
            given = closure_of(members["_call"]) | closure_of(members["output_info"])
            parts = {"wraps": given["function"], "dtype": given["declared"], "kind": given["kind"]}
            return self._entries(parts)
        if isinstance(definition := members.get("_definition"), Definition):
            return {"kernel": self._kernel(definition.as_now())}
        written = {}
        others = {}
        for name, each in members.items():
            is_plain = isinstance(each, FunctionType) and _inside(each) is None
            if is_plain and package_of(each) == package_of(cls) != "chunkplan":
                written[name] = self.code_form(each)
            elif isinstance(each, FunctionType | functools.partial) or _inside(each) is not None:
                others[name] = each
        return written | self._entries(others)

    def _kernel(self, definition: Definition) -> Form:
        named = {
            name: self._kernel(value) if isinstance(value, Definition) else _scalar(value)
            for name, value in definition.outside.items()
            if isinstance(value, Definition | int | float | np.number)
        }
        if named:
            self.causes.add("something that a kernel refers to")
        defaults = {each.name: each.default for each in definition.parameters}
        given = {name: each for name, each in defaults.items() if not isinstance(each, type)}
        return [_syntax_form(definition.tree), named, self._entries(given)]

    def _value(self, value: Any) -> Form:
        if isinstance(value, str | PurePath):
            self._left_out.append(value)
        with contextlib.suppress(_NotPlain):
            return _scalar(value)
        try:
            return self._composite(value)
        except RecursionError:
            raise _Unrecorded("a parameter that holds itself") from None

    def _composite(self, value: Any) -> Form:
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": [self._value(value.data), self._value(value.mask)]}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {"array": array_summary(value, self._check)}
        if isinstance(value, tuple) or type(value) is list:
            return list(map(self._value, value))
        if type(value) in (set, frozenset):
            return {"set": self._unordered(value, value)}
        if type(value) is dict:
            return {"dict": self._unordered(value, value.items())}
        if isinstance(value, BasePipeline | Source):
            return {"image": self.referred(value)}
        if isinstance(value, Op):
            _check_not_corrected(type(value))
            return {"op": self._op(value, ())}
        if (fields := _frozen_fields(value)) is not None:
            self._left_out.append(type(value))
            return {"fields": self._entries(fields)}
        if callable(value):
            return self._callable(value)
        raise _NotPlain

    def _unordered(self, whole: object, items: Iterable[Any]) -> Form:
        count = len(self._left_out)
        try:
            return unordered(map(self._value, items))
        finally:
            self._left_out[count:] = [whole] if len(self._left_out) > count else []

    def _callable(self, value: Any) -> Form:
        self._left_out.append(value)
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
        inner = _inside(value)
        if isinstance(value, FunctionType) and not is_installed(value):
            code = self.code_form(value)
            return code if inner is None else [code, self._value(inner)]
        if inner is not None:
            return self._value(inner)
        if isinstance(value, FunctionType):
            return {"named": name_of(value)}
        if not is_installed(type(value)):
            return self._value(type(value).__call__)
        raise _NotPlain


def _scalar(value: object) -> Form:
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if value is None or isinstance(value, int | str | PurePath | range):
        return parameter_form(value)
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, slice):
        return {"slice": list(map(_scalar, (value.start, value.stop, value.step)))}
    if value is ...:
        return {"ellipsis": True}
    raise _NotPlain


def _setting(op: Op, name: str) -> Any:
    """Return None for a setting that is as usual, or is among the parameters."""
    if name in type(op).model_fields:
        return None
    value = getattr(op, name)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return None if value == getattr(Op, name) else value


def _private_of(op: Op) -> dict[str, Any] | None:
    if type(op).__private_attributes__:
        return op.__pydantic_private__
    return {} if is_wrapped(type(op)) or isinstance(op, _WITH_PRIVATE) else None


def _evened(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_evened, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _frozen_fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        return {name: getattr(value, name) for name in type(value).model_fields}
    settings = getattr(type(value), "__dataclass_params__", None)
    if settings is not None and settings.frozen and not callable(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _inside(wrapper: object) -> Any:
    """Return the function behind a decorator, such as numba's or `numpy.vectorize`."""
    if isinstance(wrapper, np.vectorize):
        return wrapper.pyfunc
    return inspect.getattr_static(wrapper, "__wrapped__", None) if callable(wrapper) else None


def _members_of(cls: type) -> dict[str, Any]:
    """Return what a class's body held then, with methods of any kind as plain functions."""
    members = {}
    for name, member in vars(cls).items():
        if name in _IDLE_MEMBERS or (name.startswith("__") and name not in _SPECIAL_METHODS):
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
            members[_OLD_NAMES.get(name, name)] = member
    if issubclass(cls, Op):
        # It is new, and changes nothing at full resolution.
        members.pop("any_level", None)
    return members


def _check_not_corrected(cls: type) -> None:
    if issubclass(cls, _CORRECTED):
        raise _Unrecorded(f"the results of {cls.__name__}")


# The hash `surroundings`: what that code refers to.


class _Surroundings:
    def __init__(self, hasher: _Hasher) -> None:
        self._hasher = hasher
        self._values_left = _MAX_VALUES
        self._bytes_left = _MAX_ARRAY_BYTES
        self._open: set[int] = set()
        self._code_seen: dict[int, object] = {}

    def form(self, value: Any) -> Form:
        self._values_left -= 1
        if self._values_left < 0 or len(self._open) > _MAX_DEPTH:
            raise _Unrecorded("the many objects that an op refers to")
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        try:
            return self._described(value)
        except _Unrecorded:
            raise
        except Exception as error:  # A user's object can raise anything.
            raise _Unrecorded(f"a {name_of(type(value))} that an op refers to") from error
        finally:
            self._open.discard(id(value))

    def _described(self, value: Any) -> Form:
        if _may_name_file(value):
            return [_scalar(value), _stamp(value)]
        with contextlib.suppress(_NotPlain):
            return _scalar(value)
        if (backing := backing_of(value)) is not None:
            return self._hasher.files.form(backing.files)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, tuple | list | collections.deque):
            return [len(value), self._each(value)]
        if isinstance(value, set | frozenset):
            return unordered(self._each(value))
        if isinstance(value, dict):
            return [len(value), unordered(self._each(value.items()))]
        if isinstance(value, BasePipeline | Source):
            return self._hasher.referred(value)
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

    def _each(self, values: Collection[Any]) -> list[Form]:
        if len(values) > _MAX_ITEMS:
            raise _Unrecorded("the many objects that an op refers to")
        return list(map(self.form, list(values)))

    def _named(self, values: dict[str, Any]) -> Form:
        names = sorted(values)
        return dict(zip(names, self._each([values[name] for name in names]), strict=True))

    def _array(self, array: Any) -> Form:
        if array.dtype.hasobject:
            return [array.shape, self._each(array.flat)]
        self._bytes_left -= array.nbytes
        if self._bytes_left < 0:
            raise _Unrecorded("the large arrays that an op refers to")
        return {"array": array_summary(array)}

    def _code(self, code: FunctionType | type) -> Form:
        is_op = isinstance(code, type) and issubclass(code, Op) and not is_built_in(code)
        if is_installed(code) and not is_op:
            closure = None
            if isinstance(code, type):
                _check_not_corrected(code)
            elif "<locals>" in code.__code__.co_qualname:
                closure = self._named(_outside_of(code))
            return [name_of(code), _version(package_of(code)), closure]
        if id(code) in self._code_seen:
            return "seen"
        self._code_seen[id(code)] = code
        if isinstance(code, FunctionType):
            _check_recorded(code)
            return [self._hasher.code_form(code), self._named(_outside_of(code))]
        idle = _IDLE_SETTINGS if is_op else ()
        members = {name: each for name, each in _members_of(code).items() if name not in idle}
        return [self._named(members), self._each(code.__bases__)]

    def _instance(self, value: Any) -> Form:
        cls = type(value)
        if (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self._each((cls, inner))
        if _MACHINERY.fullmatch(name_of(cls)):
            return name_of(cls)
        if hasattr(cls, "detach") and hasattr(cls, "numpy"):
            return self._array(value.detach().cpu().numpy())
        attributes = attributes_of(value)
        is_opaque = not attributes or package_of(cls) in ("chunkplan", *sys.stdlib_module_names)
        is_record = isinstance(value, Op) or name_of(cls) in _RECORDS
        if is_opaque and is_installed(cls) and not is_record:
            raise _Unrecorded(f"a {name_of(cls)} that an op refers to")
        return [self.form(cls), self._named(attributes)]


def _check_recorded(function: FunctionType) -> None:
    """Raise if a function reads something that is followed today, but was not then."""
    use = use_of(function.__code__)
    name = function.__name__
    if not use.reads.isdisjoint(("environ", "getenv")):
        raise _Unrecorded(f"the environment variables that {name} reads")
    if vars(function).keys() - {"__wrapped__"}:
        raise _Unrecorded(f"the attributes of {name}")
    if any(_may_name_file(text) and _stamp(text) for text in use.texts):
        raise _Unrecorded(f"a file that {name} names")
    for module in use.imports:
        if not is_installed(importlib.import_module(module.partition(".")[0])):
            raise _Unrecorded(f"the module {module}, which {name} imports,")


def _outside_of(function: FunctionType) -> dict[str, Any]:
    """Return a function's defaults and closure, and the globals and attributes that it names."""
    values: dict[str, Any] = {"(defaults)": (function.__defaults__, function.__kwdefaults__)}
    values |= closure_of(function)
    if is_installed(function):
        return values
    scope = function.__globals__
    values |= {name: scope[name] for name in use_of(function.__code__).globals if name in scope}
    steps = (step for code in _codes_in(function.__code__) for step in dis.get_instructions(code))
    loads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    attributes = {step.argval for step in steps if step.opname in loads}
    modules = [each for each in values.values() if isinstance(each, ModuleType)]
    for module in modules:
        for name in () if is_installed(module) else attributes & vars(module).keys():
            value = values[f"{module.__name__}.{name}"] = vars(module)[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
    return values


def _may_name_file(value: object) -> bool:
    if isinstance(value, str):
        return len(value) < 4096 and re.search(r"\w\.\w{1,12}$", value) is not None
    return isinstance(value, PurePath)


def _stamp(name: str | PurePath) -> Form:
    with contextlib.suppress(OSError, ValueError):
        if (path := real_path(name)).is_file():
            return [path.stat().st_size, path.stat().st_mtime_ns]
    return None


def _version(package: str) -> str | None:
    if package == "chunkplan":
        return _RELEASE
    if package in sys.stdlib_module_names:
        return None
    version = vars(sys.modules[package]).get("__version__") if package in sys.modules else None
    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        return version if isinstance(version, str) else metadata.version(package)
    return None


# A function's code, without its name, its place, its comments or its annotations.


def _syntax_form(tree: _Function) -> Form:
    body = [ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body
    return {"takes": _syntax(tree.args), "does": _syntax(body)}


def _syntax(node: object) -> Form:
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return {"constant": _scalar(node.value)}
    if not isinstance(node, ast.AST):
        return node
    fields = {
        name: _syntax(value)
        for name, value in ast.iter_fields(node)
        if name not in _IDLE_SYNTAX and value not in (None, [])
    }
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _names_changed_in(tree: _Function) -> Iterator[str]:
    """Yield the names that it changes in place, as in ``self.calls.append(box)``."""
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Attribute(value=owner) if node.attr in _CHANGING_METHODS:
                pass
            case _:
                continue
        while isinstance(owner, ast.Subscript):
            owner = owner.value
        yield getattr(owner, "attr", None) or getattr(owner, "id", "")


def _bytecode(code: CodeType) -> Form:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _IDLE_INSTRUCTIONS]
    forms = []
    for step in steps:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            argument = sum(each.offset < step.argval for each in steps)
        elif step.opname == "KW_NAMES":
            argument = _constant(code.co_consts[step.arg or 0])
        else:
            argument = _constant(step.argval)
        forms.append(["LOAD_ATTR" if step.opname == "LOAD_METHOD" else step.opname, argument])
    return [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], forms]


def _constant(value: object) -> Form:
    if isinstance(value, CodeType):
        return _bytecode(value)
    if isinstance(value, tuple):
        return list(map(_constant, value))
    if isinstance(value, frozenset):
        return {"set": unordered(map(_constant, value))}
    with contextlib.suppress(_NotPlain):
        return _scalar(value)
    return getattr(value, "__name__", None)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


def _tree_of(function: FunctionType) -> _Function | None:
    """Find the syntax that compiles to what runs. The file may have been edited since."""
    code = function.__code__
    codes, trees = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    running = _bytecode(code)
    for compiled in codes:
        if compiled.co_name == code.co_name and _bytecode(compiled) == running:
            return _innermost(trees.get((compiled.co_name, compiled.co_firstlineno), []), compiled)
    return None


def _innermost(trees: list[_Function], code: CodeType) -> _Function | None:
    """Choose among the lambdas that start on one line."""
    if len(trees) == 1:
        return trees[0]
    spots = [
        (line, at) for line, _, at, end in code.co_positions() if line and at is not None and end
    ]
    around = [
        tree
        for tree in trees
        if isinstance(body := tree.body, ast.expr)
        and spots
        and (body.lineno, body.col_offset) <= min(spots)
        and max(spots) < (body.end_lineno or 0, body.end_col_offset or 0)
    ]
    return max(around, key=lambda tree: tree.col_offset, default=None)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[list[CodeType], dict[tuple[str, int], list[_Function]]]:
    """Return a file's code, and the syntax of its functions by their name and first line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            compiled = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError, RecursionError):
        return [], {}
    trees: dict[tuple[str, int], list[_Function]] = {}
    for node in ast.walk(module):
        if isinstance(node, _Function):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            trees.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return list(_codes_in(compiled)), trees
