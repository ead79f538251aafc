"""An ONNX file as it was when it was read, and the sessions that run it."""

from __future__ import annotations

import functools
import hashlib
import importlib
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, InputError, describe
from chunkplan._files import expanded
from chunkplan._graph.cancel import cancelled
from chunkplan.ops._receptive_field import ReceptiveField, receptive_field

_log = logging.getLogger("chunkplan")

# A file that is younger could change again without its times showing it.
_SETTLED_NANOSECONDS = 2 * 10**9

_by_checksum: weakref.WeakValueDictionary[str, Network] = weakref.WeakValueDictionary()
_by_path: weakref.WeakValueDictionary[Path, Network] = weakref.WeakValueDictionary()


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None where any length will do."""

    def __str__(self) -> str:
        return f"({', '.join('any' if side is None else str(side) for side in self.shape)})"


class Network:
    """It keeps the weights, so that a file replaced later cannot mix with earlier results."""

    path: Path | None = None
    """Where it was last read from."""

    def __init__(
        self, content: bytes, checksum: str, takes: Tensor, gives: Tensor, field: ReceptiveField
    ) -> None:
        self._content = content
        self.checksum = checksum
        self.takes = takes
        self.gives = gives
        self.field = field
        self.stamps: dict[Path, dict[Path, object]] = {}
        """For each path that it was read from, the state of its files then."""
        self._sessions: dict[str, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads the file for itself, unless that no longer has these weights."""
        with suppress(InputError):
            if self.path is not None and load(self.path).checksum == self.checksum:
                return _loaded_again, (self.path, self.checksum)
        return _shared, (self._content, self.checksum, self.takes, self.gives, self.field)

    @property
    def ndim(self) -> int:
        """How many axes of space it has."""
        return len(self.takes.shape) - 2

    @property
    def sides(self) -> list[tuple[int | None, int | None]]:
        """What it takes and gives on each of those, as far as the file tells."""
        gives = self.gives.shape[-self.ndim :] or (None,) * self.ndim
        return list(zip(self.takes.shape[2:], gives, strict=True))

    @property
    def channels(self) -> int | None:
        """How many it gives. After an ArgMax, it has no axis for them."""
        shape = self.gives.shape
        return None if not shape else shape[1] if len(shape) == len(self.takes.shape) else 1

    def run(self, batch: NDArray[Any], device: str) -> NDArray[Any]:
        """A fixed batch size must divide the batch."""
        with self._lock:
            if device not in self._sessions:
                self._sessions[device] = _session(self._content, device)
        results = []
        for part in np.split(batch, len(batch) // (self.takes.shape[0] or len(batch))):
            if cancelled():
                raise Cancelled
            with np.errstate(invalid="ignore", over="ignore"):
                given = np.ascontiguousarray(part, self.takes.dtype)
            if given.dtype.kind != "f" and not (given == part).all():
                raise InputError(f"it takes {given.dtype}, which cannot hold these voxels")
            results += self._sessions[device].run([self.gives.name], {self.takes.name: given})
        result = np.asarray(results[0]) if len(results) == 1 else np.concatenate(results)
        return result[:, None] if result.ndim == batch.ndim - 1 else result


def load(path: Path) -> Network:
    path = expanded(path).absolute()
    known = _by_path.get(path)
    if known is not None and all(_stamp(file) == was for file, was in known.stamps[path].items()):
        return known
    onnx, began = _library("onnx"), time.time_ns()
    _library("onnxruntime")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        files = {path, *(path.parent / name for name in _external_files(model))}
        onnx.load_external_data_for_model(model, str(path.parent))
        content = model.SerializeToString()
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror or error}") from error
    except Exception as error:
        raise InputError(f"cannot read the model {path}: {describe(error)}") from error
    weights = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    if len(inputs) != 1 or not model.graph.output:
        raise InputError(
            f"the model {path} must have one input and an output, but it has {len(inputs)} and "
            f"{len(model.graph.output)}"
        )
    takes, gives = (_tensor(each, path) for each in (inputs[0], model.graph.output[0]))
    if not 3 <= len(takes.shape) <= 5 or len(gives.shape) not in (
        0,
        len(takes.shape) - 1,
        len(takes.shape),
    ):
        raise InputError(
            f"the model {path} turns {takes} into {gives}, but both must be "
            "(batch, channel, *space), with 1 to 3 axes of space"
        )
    checksum = hashlib.sha256(content).hexdigest()
    field = receptive_field(onnx, model, takes.name, len(takes.shape) - 2)
    if field.takes_any_size and any(takes.shape[2:]):
        content = _of_any_size(model, inputs[0], len(takes.shape) - 2)
    network = _shared(content, checksum, takes, gives, field)
    network.path = path
    stamps = {file: _stamp(file) for file in files}
    if all(stamp and stamp[0] < began - _SETTLED_NANOSECONDS for stamp in stamps.values()):
        network.stamps[path], _by_path[path] = dict(stamps), network
    return network


def _of_any_size(model: Any, given: Any, ndim: int) -> bytes:
    """An exporter declares the size of its example, which may be too small for any halo."""
    for each in (given, *model.graph.output):
        for side in each.type.tensor_type.shape.dim[-ndim:]:
            side.Clear()
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def _shared(content: bytes, checksum: str, *description: Any) -> Network:
    return _by_checksum.setdefault(checksum, Network(content, checksum, *description))


def _loaded_again(path: Path, checksum: str) -> Network:
    try:
        network = _by_checksum.get(checksum) or load(path)
        if network.checksum != checksum:
            raise InputError(f"the model {path} has other weights")
    except InputError as error:
        raise InputError(
            f"on a worker, {error}; workers need the same files at the same paths as the client"
        ) from error
    return network


def _stamp(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size, status.st_ino


def _external_files(model: Any) -> set[str]:
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    tensors = (*model.graph.initializer, *constants)
    return {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}


def _tensor(value: Any, path: Path) -> Tensor:
    kind = value.type.tensor_type
    if not kind.elem_type:
        raise InputError(f"{value.name!r} of the model {path} is not a tensor")
    dtype = np.dtype(_library("onnx").helper.tensor_dtype_to_np_dtype(kind.elem_type))
    lengths = (side.dim_value for side in kind.shape.dim)
    return Tensor(value.name, dtype, tuple(each if each > 0 else None for each in lengths))


def providers(device: str) -> list[Any]:
    """CUDA's if onnxruntime has it and the engine was not held to the CPU."""
    has_cuda = "CUDAExecutionProvider" in _library("onnxruntime").get_available_providers()
    cuda = ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)})
    return [*[cuda] * (has_cuda and device != "cpu"), "CPUExecutionProvider"]


def _session(content: bytes, device: str) -> Any:
    runtime = _library("onnxruntime")
    options = runtime.SessionOptions()
    # Its threads would spin between calls, on the cores that prepare the next batch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if hasattr(os, "sched_getaffinity"):
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    # An error is raised, and need not be printed as well.
    options.log_severity_level = 4
    wanted = providers(device)
    if len(wanted) > 1:
        _preload_cuda()
    session = runtime.InferenceSession(content, options, providers=wanted)
    if len(wanted) > 1 and "CUDAExecutionProvider" not in session.get_providers():
        _tell_of_cpu()
    return session


@functools.cache
def _preload_cuda() -> None:
    """onnxruntime does not look in NVIDIA's Python packages until it is asked to."""
    # It cannot before 1.21. If it fails, the session shows that.
    with suppress(Exception):
        _library("onnxruntime").preload_dlls()


@functools.cache
def _tell_of_cpu() -> None:
    _log.warning(
        "models run on the CPU, because onnxruntime-gpu could not start CUDA. If this machine has "
        "an NVIDIA GPU, install 'onnxruntime-gpu[cuda,cudnn]', which brings the libraries"
    )


@functools.cache
def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"a model needs {name} ({error}); install napari-chunkplan with its extra 'onnx'"
        ) from error
