"""Keys that are equal only when two computations give the same voxels."""

from __future__ import annotations

import dataclasses
import enum
import functools
import uuid
import weakref
from collections.abc import Mapping
from pathlib import PurePath
from types import CodeType, FunctionType

import numpy as np
from pydantic import BaseModel

from chunkplan._digest import array_summary, digest
from chunkplan._errors import InputError, describe
from chunkplan._graph.kernel_op import KernelOp
from chunkplan._graph.op import Op

_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, np.generic, np.dtype)
_OUR_BASES = frozenset(KernelOp.__mro__)
_identities: dict[int, str] = {}


def fresh_token() -> str:
    return uuid.uuid4().hex


def identity(thing: object) -> str:
    """A token for one object. Unlike its `id`, no later object can get the same one."""
    if id(thing) in _identities:
        return _identities[id(thing)]
    try:
        weakref.finalize(thing, _identities.pop, id(thing), None)
    except TypeError:
        return fresh_token()
    return _identities.setdefault(id(thing), fresh_token())


def array_token(array: np.ndarray) -> str:
    if array.dtype.hasobject:
        return fresh_token()
    mask = getattr(array, "mask", None)
    return digest(array.dtype, array_summary(array), mask is None or array_token(np.asarray(mask)))


def op_key(op: Op, lineages: Mapping[str, str] | None = None) -> str:
    """`lineages` stand for the fields that are pipelines."""
    # A class counts by identity as well as by code: the same code may close over other values.
    code = [
        _code_token(member.__code__)
        for cls in type(op).__mro__
        if cls not in _OUR_BASES
        for member in vars(cls).values()
        if type(member) is FunctionType
    ]
    try:
        return digest(code, _model_token(op, lineages or {}), _token(op.cache_token()))
    except Exception as error:
        raise InputError(f"{op.name}'s cache_token or parameters: {describe(error)}") from error


@functools.lru_cache(maxsize=1024)
def _code_token(code: CodeType) -> str:
    return digest(code.co_name, code.co_code, code.co_consts, code.co_names)


def _model_token(model: BaseModel, instead: Mapping[str, str]) -> object:
    # Private attributes are beyond comparing, so only the same instance is surely the same.
    owner = identity(model if model.__pydantic_private__ else type(model))
    return owner, _token({**dict(model), **instead})


def _token(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, enum.Enum):
        return identity(type(value)), value.name
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple | list):
        return type(value).__name__, [_token(item) for item in value]
    if isinstance(value, set | frozenset):
        return "set", sorted(repr(_token(item)) for item in value)
    if isinstance(value, dict):
        return "dict", [(_token(key), _token(item)) for key, item in value.items()]
    if isinstance(value, np.ndarray):
        return "array", array_token(value)
    if isinstance(value, BaseModel):
        return _model_token(value, {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        return identity(type(value)), _token(fields)
    return "object", identity(value)
