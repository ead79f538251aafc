"""A pipeline as bytes. They hold code, and are only for the user's own workers."""

from __future__ import annotations

import io
import pickle
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np
from pydantic import BaseModel

from chunkplan._digest import digest
from chunkplan._errors import ChunkplanError, InputError, describe
from chunkplan._graph.code_use import is_built_in
from chunkplan._graph.keys import array_token, outside_values
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.packed_arrays import array_parts
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.remake import parts_of


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, engine: Engine) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._engine = engine
        self.subject = "the pipeline"
        """The op or source that it began on last."""
        self.own_ops: list[Op] = []

    def persistent_id(self, thing: object) -> str | None:
        return "engine" if isinstance(thing, Engine) else None

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Op):
            self.subject = f"the op {thing.name}"
            self.own_ops += [thing] * (not is_built_in(type(thing)))
        elif isinstance(thing, Source):
            self.subject = f"the source {thing._name!r}"
        parts = parts_of(thing, self._engine, is_twin=True) or array_parts(thing)
        reduced: Any = parts or super().reducer_override(thing)
        if isinstance(thing, type(BaseModel)) and reduced is not NotImplemented:
            # pydantic keeps every local variable of the function that defined a class.
            reduced[2][0].pop("__pydantic_parent_namespace__", None)
        return reduced


class _Unpacker(pickle.Unpickler):
    engine: Engine

    def persistent_load(self, name: object) -> Engine:
        return self.engine


def packed(pipeline: Pipeline) -> bytes:
    packer = _Packer(file := io.BytesIO(), pipeline.engine)
    try:
        packer.dump(pipeline)
        packer.dump([(op, _numbers_read_by(op)) for op in packer.own_ops])
    except Exception as error:  # An object's own pickling may raise anything.
        raise InputError(f"{packer.subject} cannot go to a worker: {describe(error)}") from error
    return file.getvalue()


def unpacked(content: bytes, engine: Engine) -> Pipeline:
    unpacker = _Unpacker(io.BytesIO(content))
    unpacker.engine = engine
    try:
        pipeline: Pipeline = unpacker.load()
        for op, theirs in unpacker.load():
            _check_numbers(op, theirs)
    except ChunkplanError:
        raise
    except Exception as error:
        raise InputError(
            f"a worker cannot rebuild the pipeline: {describe(error)}; workers need the same "
            "Python and the same packages and modules as the client"
        ) from error
    return pipeline


def _numbers_read_by(op: Op) -> dict[str, str]:
    """Text and flags are left out: a path or a device may rightly differ between machines."""
    return {
        name: array_token(value) if isinstance(value, np.ndarray) else digest(value)
        for name, value in outside_values(op).items()
        if _is_numeric(value) or (type(value) is np.ndarray and not value.dtype.hasobject)
    }


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Number) and not isinstance(value, bool)


def _check_numbers(op: Op, theirs: dict[str, str]) -> None:
    """A worker imports the user's modules for itself, without what the client has set in them."""
    for name, token in _numbers_read_by(op).items():
        if theirs.get(name, token) != token:
            raise InputError(
                f"{op.name} reads {name}, which has another value on a worker than on the client; "
                "pass it to the op as a parameter"
            )
