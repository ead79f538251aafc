"""A pipeline as bytes. They hold code, and are only for the user's own workers."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from numbers import Number
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from chunkplan._digest import digest
from chunkplan._errors import ChunkplanError, InputError, SourceError, describe
from chunkplan._graph.keys import array_token, is_built_in, outside_values
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._grid import Shape
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import SAME_FILES, Parts, parts_of

# --- Arrays that their own pickling would copy whole, refuse, or bring back empty.


def array_parts(thing: Any) -> Parts | None:
    """None if it pickles well as it is."""
    if type(thing) in (np.ndarray, np.memmap):
        return _numpy_parts(thing)
    if _is_a(thing, "h5py", "Dataset"):
        return _h5py_parts(thing)
    if _is_a(thing, "tensorstore", "TensorStore"):
        return _tensorstore_parts(thing)
    if _is_a(thing, "zarr.storage", "LocalStore"):
        # A folder that is not there would read as all background.
        return _found, (type(thing), Path(thing.root).absolute())
    return None


def _is_a(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _found(opener: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    try:
        path.stat()
        return opener(path, *arguments)
    except (OSError, KeyError, ValueError) as error:
        raise SourceError(
            f"on a worker, cannot open {path}: {describe(error)}; {SAME_FILES}"
        ) from error


def _checked(array: Any, shape: Shape, dtype: Any) -> Any:
    if (array.shape, array.dtype) != (shape, dtype):
        raise ValueError(f"it is {array.dtype} of shape {array.shape}, not {dtype} of {shape}")
    return array


def _numpy_parts(array: NDArray[Any]) -> Parts | None:
    once = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    if array.ndim and array[once].size < array.size:
        return np.broadcast_to, (array[once], array.shape)
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (array.size and isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    if whole.mode == "c" or not whole.filename or not (path := Path(whole.filename)).is_file():
        raise InputError(
            "a memory map travels by its file's path, but this one is copy-on-write or has no "
            "file; map a file with mode='r', or copy it with numpy.array"
        )
    whole.flush()
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _found, (_mapped, path, array.shape, array.dtype, offset, array.strides)


def _mapped(path: Path, shape: Shape, dtype: Any, offset: int, strides: Shape) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _h5py_parts(dataset: Any) -> Parts:
    file = dataset.file
    path = Path(file.filename).absolute()
    is_on_disk = file.driver in ("sec2", "windows", "stdio") and path.is_file()
    if is_on_disk and file.driver == "sec2":
        # Its name may be relative to a working folder that has been left since.
        is_on_disk = os.path.samestat(path.stat(), os.fstat(file.id.get_vfd_handle()))
    if file.mode != "r" or not is_on_disk or dataset.name is None:
        raise InputError(
            "an h5py dataset travels by its file's path, but this file is open for writing or is "
            "not at that path; close it and give the path, as in file.h5/group/name"
        )
    return _found, (_h5py_dataset, path, dataset.name, dataset.shape, dataset.dtype)


def _h5py_dataset(path: Path, name: str, shape: Shape, dtype: Any) -> Any:
    import h5py

    return _checked(h5py.File(path, "r")[name], shape, dtype)


def _tensorstore_parts(store: Any) -> Parts | None:
    try:
        spec = store.spec().to_json()
    except ValueError:
        return None
    drivers = list(_drivers_in(spec))
    if any(each["driver"] == "memory" for each in drivers):
        return np.asarray, (store.read().result(),)
    files = [each for each in drivers if each["driver"] == "file"]
    for each in files:
        # As text, since a closing slash counts.
        each["path"] = f"{Path.cwd()}/" * (not Path(each["path"]).is_absolute()) + each["path"]
    if not files:
        return None
    return _found, (_tensorstore, Path(files[0]["path"]), spec, store.shape, store.dtype)


def _drivers_in(spec: Any) -> Iterator[dict[str, Any]]:
    if isinstance(spec, dict) and "driver" in spec:
        yield spec
    for each in spec.values() if isinstance(spec, dict) else spec if type(spec) is list else ():
        yield from _drivers_in(each)


def _tensorstore(_: Path, spec: dict[str, Any], shape: Shape, dtype: Any) -> Any:
    import tensorstore

    return _checked(tensorstore.open(spec, read=True).result(), shape, dtype)


# --- A pipeline as bytes. They hold code, and are only for the user's own workers.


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
            self.subject = f"the source {thing.name!r}"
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
