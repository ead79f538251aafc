"""A pipeline as bytes. They hold code, and are only for the user's own workers."""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
from pydantic import BaseModel

from chunkplan._errors import ChunkplanError, InputError, describe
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

    def persistent_id(self, thing: object) -> str | None:
        return "engine" if isinstance(thing, Engine) else None

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Op):
            self.subject = f"the op {thing.name}"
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
    except Exception as error:  # An object's own pickling may raise anything.
        raise InputError(f"{packer.subject} cannot go to a worker: {describe(error)}") from error
    return file.getvalue()


def unpacked(content: bytes, engine: Engine) -> Pipeline:
    unpacker = _Unpacker(io.BytesIO(content))
    unpacker.engine = engine
    try:
        pipeline: Pipeline = unpacker.load()
    except ChunkplanError:
        raise
    except Exception as error:
        raise InputError(
            f"a worker cannot rebuild the pipeline: {describe(error)}; workers need the same "
            "Python and the same packages and modules as the client"
        ) from error
    return pipeline
