"""Send a pipeline to a dask worker, and run it there on one engine that all tasks share.

What travels is the pipeline's spec. A stored source goes as its path, and cloudpickle carries what
a spec cannot say: users' own ops, and arrays in memory. The bytes hold code, and are only for the
user's own workers.
"""

from __future__ import annotations

import functools
import io
import math
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, cast

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from chunkplan._digest import digest
from chunkplan._errors import ChunkplanError, InputError, SourceError, describe
from chunkplan._graph.keys import array_token, fresh_token, is_built_in, outside_values
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._graph.stage import Stage
from chunkplan._graph.summary import pass_work
from chunkplan._grid import ChunkGrid, Shape
from chunkplan._pipeline.binding import BasePipeline, Builder, Derived, EngineLike, P
from chunkplan._pipeline.engine import Engine
from chunkplan._pipeline.memory import memory_limit, resident_bytes, trim
from chunkplan._pipeline.open import SAME_FILES, Reopener, Result
from chunkplan._pipeline.spec import Chain, Entry, Image, walk

_MAX_PIPELINES = 4
# dask spills a worker's results from 60% of its limit, pauses it at 80% and kills it at 95%.
_SHARE_OF_LIMIT = 0.5
_CROWDED_SHARE = 0.7
_CLIENT = fresh_token()

_Reduced: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments, which make an object again as it is unpickled."""


class Payload(Generic[P]):
    """A pipeline as it is now, which plain pickle can carry to a worker.

    Making one raises `InputError` if an op or a source cannot travel.
    """

    __slots__ = ("__weakref__", "_content", "_key", "_wishes")

    def __init__(self, pipeline: P) -> None:
        pipeline = pipeline.fresh()
        self._key = key_of(pipeline)
        self._wishes = Wishes.of(pipeline.engine)
        self._content = packed(pipeline)

    def opened(self) -> P:
        """Return the pipeline on this process's engine. The latest few are built only once."""
        with _this_process().lock:
            engine = worker_engine(self._wishes)
            kept = _process.pipelines
            pipeline = kept.pop(self._key, None) or unpacked(self._content, engine)
            kept[self._key] = pipeline
            if len(kept) > _MAX_PIPELINES:
                del kept[next(iter(kept))]
            return cast(P, pipeline)

    def __dask_tokenize__(self) -> object:
        return self._key, *self._wishes

    def __sizeof__(self) -> int:
        """Count the content, since dask goes by size when it weighs moving a payload."""
        return object.__sizeof__(self) + len(self._content)


def key_of(pipeline: BasePipeline) -> str:
    """Return a key for a cluster, which is equal for pipelines that compute the same chunks."""
    bound = pipeline.bound
    return _for_cluster(bound.node.lineage, bound.spec.tiling)


def _for_cluster(*keys: str) -> str:
    """Keep clients' keys apart. Two may have opened one file, before and after it changed."""
    return digest(_CLIENT, os.getpid(), keys)


# Passes. Their keys differ between processes, so each is known by its place among a stage's.


def passes_of(stage: Stage) -> list[Stage]:
    """Return the passes that a stage needs, and itself if it is one, alike in every process."""
    passes = [*stage.passes, *[stage] * (stage.work.summary is not None)]
    # The budget decides whether two ops that share a survey also share its stage.
    return list({pass_work(each).survey.key: each for each in passes}.values())


class Place(NamedTuple):
    """Which of a stage's passes is meant."""

    number: int
    name: str
    grid: ChunkGrid

    @classmethod
    def all_of(cls, stage: Stage) -> dict[Place, Stage]:
        return {cls(i, each.name, each.grid): each for i, each in enumerate(passes_of(stage))}

    def among(self, stage: Stage) -> Stage:
        """Return the pass of this process's stage."""
        if (found := Place.all_of(stage).get(self)) is None:
            raise InputError(
                f"a worker has no {self.name} like the client's; workers need the same packages"
            )
        return found


@dataclass(frozen=True, eq=False)
class Found:
    """What a pass has found, on its way to another process. It is no tuple, which dask opens."""

    place: Place
    value: Any
    nbytes: int

    @classmethod
    def of(cls, place: Place, finished: Stage) -> Found:
        summary = pass_work(finished).summary
        return cls(place, summary.value, summary.nbytes)

    def give_to(self, stage: Stage) -> None:
        """Finish the pass that is in the same place among a stage's."""
        if (own := self.place.among(stage)).is_pending:
            pass_work(own).summary.adopt(self.value)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes


# The engine of a worker's process.


class Wishes(NamedTuple):
    """What a client's engine asks of a worker's."""

    device: str
    budget_bytes: int
    fuses: bool

    @classmethod
    def of(cls, engine: EngineLike) -> Wishes:
        # dask-cuda makes each worker's own GPU its first.
        device = engine.backend.settings.wanted_device.partition(":")[0]
        return cls(device, engine.backend.resources.budget_bytes, engine.backend.settings.fuses)


class _Process:
    """The state that the tasks in a worker's process share."""

    def __init__(self) -> None:
        # A pipeline may hold another's dask array, and open that while it is being built.
        self.lock = threading.RLock()
        self.engine: Engine | None = None
        self.pipelines: dict[str, BasePipeline] = {}
        """All are on `engine`. The one that was used last comes last."""
        # These two are as a task last saw them: the engine's own threads cannot ask dask.
        self.threads = 1
        self.limit_bytes = 0
        self.pid = os.getpid()


_process = _Process()


def _this_process() -> _Process:
    global _process
    # A forked child, as of dask's "processes" scheduler, has the engine but none of its threads.
    if _process.pid != os.getpid():
        _process = _Process()
    return _process


def worker_threads() -> int:
    """Return the number of threads of the dask worker that runs this task; 1 outside one."""
    worker = _dask_worker()
    return 1 if worker is None else int(worker.state.nthreads)


def worker_engine(wishes: Wishes) -> Engine:
    """Return the shared engine, set up as the latest caller wishes and the worker allows."""
    with _this_process().lock:
        if (worker := _dask_worker()) is not None:
            # A cluster of threads has all its workers in one process.
            workers = list(worker._instances)  # noqa: SLF001
            live = [w for w in workers if w.status.name in ("running", "paused")]
            _process.threads = sum(each.state.nthreads for each in {worker, *live})
            _process.limit_bytes = worker.memory_manager.memory_limit or 0
        device, budget_bytes, fuses = wishes
        # dask may have been given no limit, or one that overlooks the job's.
        limit_bytes = min(_process.limit_bytes or math.inf, _own_limit_bytes())
        budget_bytes = min(budget_bytes, int(limit_bytes * _SHARE_OF_LIMIT))
        engine = _process.engine
        threads = _process.threads
        if (
            engine is None
            or engine.backend.settings.is_closed
            or (engine.backend.settings.workers, engine.backend.settings.fuses) != (threads, fuses)
        ):
            # The old one is not closed: running tasks finish on it, and then it is collected.
            engine = _process.engine = Engine(device, budget_bytes, threads, fuse=fuses)
            _process.pipelines.clear()
        elif Wishes.of(engine) != (device, budget_bytes, fuses):
            engine.backend.configure(device, budget_bytes)
        return engine


def make_room_for_dask() -> None:
    """Free memory after a task. dask cannot spill held chunks, so a paused worker would stay so."""
    engine = _process.engine
    max_bytes = _CROWDED_SHARE * _process.limit_bytes
    if engine is not None and 0 < max_bytes < resident_bytes():
        trim()
        if max_bytes < resident_bytes():
            engine.backend.clear()
            trim()


@functools.cache
def _own_limit_bytes() -> int:
    return memory_limit().bytes


def _dask_worker() -> Any:
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.get_worker()
    except ValueError:
        return None


# A pipeline as bytes.


def packed(pipeline: BasePipeline) -> bytes:
    """Pickle a pipeline, and the numbers that the user's ops read from their modules."""
    packer = _Packer(file := io.BytesIO(), pipeline)
    try:
        packer.dump(pipeline)
        packer.dump([(op, _numbers_read_by(op)) for op in packer.own_ops])
    except Exception as error:  # An object's own pickling may raise anything.
        raise InputError(f"{packer.subject} cannot go to a worker: {describe(error)}") from error
    return file.getvalue()


def unpacked(content: bytes, engine: Engine) -> BasePipeline:
    """Build a packed pipeline on an engine."""
    unpacker = _Unpacker(io.BytesIO(content))
    unpacker.engine = engine
    try:
        pipeline: BasePipeline = unpacker.load()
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


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, pipeline: BasePipeline) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._pipeline = pipeline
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
        parts = _reduced_spec(thing, self._pipeline) or _reduced_array(thing)
        reduced: Any = parts or super().reducer_override(thing)
        if isinstance(thing, type(BaseModel)) and reduced is not NotImplemented:
            # pydantic keeps every local variable of the function that defined a class.
            reduced[2][0].pop("__pydantic_parent_namespace__", None)
        return reduced


class _Unpacker(pickle.Unpickler):
    engine: Engine

    def persistent_load(self, name: object) -> Engine:
        return self.engine


def _built(images: list[Image], make: Callable[..., BasePipeline], engine: Engine) -> BasePipeline:
    chain = images[-1]
    assert isinstance(chain, Chain)
    return Builder(make, engine).pipeline(chain)


def _chain(source: Image, ops: list[tuple[Op, dict[str, Image]]], fields: dict[str, Any]) -> Chain:
    entries = tuple(Entry.of(op, inputs, op=op) for op, inputs in ops)
    return Chain.model_construct(source=source, entries=entries, **fields)


def _reduced_spec(thing: object, outermost: BasePipeline) -> _Reduced | None:
    """Reduce a pipeline or a part of its spec. Return None for all that pickles as it is."""
    if isinstance(thing, BasePipeline):
        # With each image after those that it reads, pickle need not recurse along the chains.
        return _built, (list(walk(thing.spec)), type(outermost), outermost.engine)
    if isinstance(thing, Chain):
        # An op's own fields name its inputs as the user did, so they are emptied.
        ops = [(each.made(dict.fromkeys(each.inputs)), each.inputs) for each in thing.entries]
        fields = {"chunks": thing.chunks, "padding": thing.padding, "name": thing.name}
        return _chain, (thing.source, ops, fields)
    if isinstance(thing, Derived):
        return Result, (thing.reader, thing.name, thing.channels)
    if isinstance(thing, Source) and thing.origin and thing.origin.target is not None:
        return Reopener.open, (Reopener.of(thing, _for_cluster(thing.token)), thing.origin.target)
    return None


def _numbers_read_by(op: Op) -> dict[str, str]:
    """Hash the numbers that an op reads. A path or a device may rightly differ between machines."""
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
    """Refuse other numbers, since a worker imports modules without what the client set in them."""
    for name, token in _numbers_read_by(op).items():
        if theirs.get(name, token) != token:
            raise InputError(
                f"{op.name} reads {name}, which has another value on a worker than on the client; "
                "pass it to the op as a parameter"
            )


# Arrays that their own pickling would copy whole, refuse, or bring back empty.


def _reduced_array(thing: Any) -> _Reduced | None:
    """Reduce an array, or return None if it pickles well as it is."""
    if type(thing) in (np.ndarray, np.memmap):
        return _reduced_numpy(thing)
    if _is_a(thing, "h5py", "Dataset"):
        return _reduced_h5py(thing)
    if _is_a(thing, "tensorstore", "TensorStore"):
        return _reduced_tensorstore(thing)
    if _is_a(thing, "zarr.storage", "LocalStore"):
        # A folder that is not there would read as all background.
        return _found, (type(thing), Path(thing.root).absolute())
    return None


def _is_a(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _found(opener: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    """Open a file on a worker, or say that workers need the client's files."""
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


def _reduced_numpy(array: NDArray[Any]) -> _Reduced | None:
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


def _reduced_h5py(dataset: Any) -> _Reduced:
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


def _reduced_tensorstore(store: Any) -> _Reduced | None:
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
