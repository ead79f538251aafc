"""An ONNX file as it was when it was read: the sessions that run it, and how far it looks."""

from __future__ import annotations

import functools
import hashlib
import importlib
import logging
import math
import os
import threading
import time
import weakref
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import Cancelled, InputError, describe
from chunkplan._files import expanded
from chunkplan._graph.op import cancelled
from chunkplan._grid import Shape

_WINDOWS = (
    *("Conv", "ConvInteger", "QLinearConv", "FusedConv"),
    *("MaxPool", "AveragePool", "LpPool"),
)
_RESIZES = ("Resize", "Upsample")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# These hold no size, and use no statistic of their input.
_LOCAL = (
    *(*_WINDOWS, "ConvTranspose", "DepthToSpace", "SpaceToDepth", "Pad", "Concat", "Identity"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Erf", "Sigmoid", "Tanh", "Softplus"),
    *("HardSigmoid", "HardSwish", "Clip", "Softmax", "ArgMax", "Cast", "Dropout"),
    *("BatchNormalization", "QuantizeLinear", "DequantizeLinear"),
)
# The number of coarse voxels on each side that a resize reads.
_TAPS = {b"nearest": 0, b"linear": 1, b"cubic": 2}
# Sizes that a network computes are worked out for an input of this side, which pools evenly.
_TRIAL_SIDE = 2**8 * 3**2
_MAX_SIZES_IN_A_CONSTANT = 64

_log = logging.getLogger("chunkplan")

# A file that is younger could change again without its times showing it.
_SETTLED_NANOSECONDS = 2 * 10**9

_by_checksum: weakref.WeakValueDictionary[str, Network] = weakref.WeakValueDictionary()
_by_path: weakref.WeakValueDictionary[Path, Network] = weakref.WeakValueDictionary()


class Tensor(NamedTuple):
    """The input or the output of a network."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """The length of each axis; None where any will do."""

    def __str__(self) -> str:
        return f"({', '.join('any' if side is None else str(side) for side in self.shape)})"


class Network:
    """A loaded network. It keeps the weights, so a file replaced later cannot mix with results."""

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
        """The number of its spatial axes."""
        return len(self.takes.shape) - 2

    @property
    def sides(self) -> list[tuple[int | None, int | None]]:
        """The lengths that it takes and gives on each spatial axis, as far as the file tells."""
        gives = self.gives.shape[-self.ndim :] or (None,) * self.ndim
        return list(zip(self.takes.shape[2:], gives, strict=True))

    @property
    def channels(self) -> int | None:
        """The number of channels that it gives. After an ArgMax, it has no axis for them."""
        shape = self.gives.shape
        return None if not shape else shape[1] if len(shape) == len(self.takes.shape) else 1

    def run(self, batch: NDArray[Any], device: str) -> NDArray[Any]:
        """Run a batch. If the file fixes a batch size, that must divide the batch's."""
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
    """Read and check a model, unless its files are as they were when it was last read."""
    path = expanded(path).absolute()
    known = _by_path.get(path)
    if known is not None and all(_stamp(file) == was for file, was in known.stamps[path].items()):
        return known
    onnx = _library("onnx")
    began = time.time_ns()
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
    ndim = len(takes.shape) - 2
    if not 1 <= ndim <= 3 or len(gives.shape) not in (0, ndim + 1, ndim + 2):
        raise InputError(
            f"the model {path} turns {takes} into {gives}, but both must be "
            "(batch, channel, *space), with 1 to 3 axes of space"
        )
    checksum = hashlib.sha256(content).hexdigest()
    field = receptive_field(onnx, model, takes.name, ndim)
    if field.takes_any_size and any(takes.shape[2:]):
        content = _of_any_size(model, inputs[0], ndim)
    network = _shared(content, checksum, takes, gives, field)
    network.path = path
    stamps = {file: _stamp(file) for file in files}
    if all(stamp and stamp[0] < began - _SETTLED_NANOSECONDS for stamp in stamps.values()):
        network.stamps[path] = dict(stamps)
        _by_path[path] = network
    return network


def _of_any_size(model: Any, given: Any, ndim: int) -> bytes:
    """Clear the declared sizes. An exporter declares its example's, too small for any halo."""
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
    """List the execution providers: CUDA's first if there is one and `device` allows it."""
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
    """Have onnxruntime look for CUDA in NVIDIA's Python packages, which it does only if asked."""
    # It cannot before 1.21. If it fails, the session shows that.
    with suppress(Exception):
        _library("onnxruntime").preload_dlls()


@functools.cache
def _tell_of_cpu() -> None:
    _log.warning(
        "models run on the CPU, because onnxruntime-gpu could not start CUDA. If this machine has "
        "an NVIDIA GPU, install 'onnxruntime-gpu[cuda,cudnn]', which brings the libraries"
    )


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"a model needs {name} ({error}); install napari-chunkplan with its extra 'onnx'"
        ) from error


class ReceptiveField(NamedTuple):
    """How far a network looks, and on which grid it pools, in input voxels along its axes."""

    halo: Shape
    period: Shape
    """A shift by a multiple of this shifts the result, and changes nothing else."""
    pads: bool
    """Whether its layers pad, so that what it gives at a border is its own affair."""
    shrinks: bool
    """Whether its result is known to leave out some of its input."""
    stretches: bool
    """Whether it resizes to a computed size, and so stretches an input that pools unevenly."""
    takes_any_size: bool
    """Whether it pads, and works alike at sizes other than the one that its file may declare."""
    numbers_per_voxel: float
    """For each voxel of its input, the most that one layer takes and gives; 0 if unknown."""


class _Layer(NamedTuple):
    """What a layer does along one axis. Margins are input voxels beyond those under its result."""

    step: Fraction = Fraction(1)
    """The input's voxels per voxel of the result."""
    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)
    pads: bool = False


def receptive_field(onnx: Any, model: Any, takes: str, ndim: int) -> ReceptiveField:
    """Work out the receptive field from an ONNX graph whose input is named `takes`.

    A layer that is not known here is taken to keep each voxel where it is. One that looks at all of
    its input, as instance normalisation does, has no halo that would do, and fails the check for
    seams.
    """
    images = {takes}
    nodes = []
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not images.isdisjoint(node.input):
            images.update(node.output)
            nodes.append(node)
    shapes, constants = _shapes_and_constants(onnx, model, takes)
    layers = [
        [_layer(onnx, node, axis, shapes, constants) for axis in range(-ndim, 0)] for node in nodes
    ]
    pads = any(each.pads for layer in layers for each in layer)
    halo = []
    period = []
    shrinks = False
    gives = model.graph.output[0].name
    for axis in range(ndim):
        # By tensor: the size of its voxels, and how many are needed before and after a block.
        needs = {gives: (Fraction(1), Fraction(0), Fraction(0))}
        for node, layer in zip(reversed(nodes), reversed(layers), strict=True):
            if node.output[0] not in needs:
                continue
            size, *margins = needs[node.output[0]]
            step = layer[axis].step
            margins = [a * step + b for a, b in zip(margins, layer[axis][1:3], strict=True)]
            # With no padding, the halo is exactly what the network leaves out.
            before, after = (Fraction(math.ceil(each)) if pads else each for each in margins)
            for name in images.intersection(node.input):
                known = needs.get(name, (size / step, before, after))
                needs[name] = known[0], max(known[1], before), max(known[2], after)
        finest, *margins = needs.get(takes, (Fraction(1), Fraction(0)))
        period.append(math.lcm(*((each[0] / finest).numerator for each in needs.values())))
        halo.append(math.ceil(max(margins)))
        taken, given = (_side(shapes, each, axis - ndim) for each in (takes, gives))
        shrinks = shrinks or 0 < given < taken * finest
    stretches = any(n.op_type in _RESIZES and _scales(n, constants) is None for n in nodes)
    is_even = not any(_side(shapes, takes, at - ndim) % each for at, each in enumerate(period))
    is_local = all(_is_local(node, images, shapes, constants) for node in nodes)
    takes_any_size = pads and is_even and is_local and not shrinks
    sizes = {name: math.prod(shapes[name][1:]) for name in images.intersection(shapes)}
    peak = max((sum(sizes.get(n, 0) for n in (*e.input, *e.output)) for e in nodes), default=0)
    numbers = peak / max(math.prod(shapes.get(takes, [])[2:]), 1)
    return ReceptiveField(
        tuple(halo), tuple(period), pads, shrinks, stretches, takes_any_size, numbers
    )


def _is_local(
    node: Any, images: set[str], shapes: dict[str, list[int]], constants: dict[str, Any]
) -> bool:
    """Return whether a layer holds no size, and uses no statistic of its input."""
    if node.op_type in _RESIZES:
        aligns_corners = any(each.s == b"align_corners" for each in node.attribute)
        return _scales(node, constants) is not None and not aligns_corners
    if node.op_type in _ARITHMETIC:
        return all(name in images or _side(shapes, name, -1) <= 1 for name in node.input)
    return node.op_type in _LOCAL


def _layer(
    onnx: Any, node: Any, axis: int, shapes: dict[str, list[int]], constants: dict[str, Any]
) -> _Layer:
    """Describe a layer along one axis, which is counted from the end."""
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    kind = node.op_type
    if kind in _RESIZES:
        if (scales := _scales(node, constants)) is not None:
            step = 1 / Fraction(float(scales[axis]) if len(scales) >= -axis else 1)
        else:
            sides = [_side(shapes, each[0], axis) for each in (node.input, node.output)]
            # Where its sizes cannot be followed, it undoes a pooling by two.
            step = Fraction(*sides) if all(sides) else Fraction(1, 2)
        taps = Fraction(_TAPS.get(given.get("mode", b"nearest"), 1) * (step != 1))
        return _Layer(step.limit_denominator(64), taps, taps, bool(taps))
    if kind in ("DepthToSpace", "SpaceToDepth"):
        return _Layer(Fraction(given["blocksize"]) ** (1 if kind == "SpaceToDepth" else -1))
    if kind not in (*_WINDOWS, "ConvTranspose"):
        return _Layer(pads=kind == "Pad")
    weights = 3 if kind == "QLinearConv" else 1
    kernel = given.get("kernel_shape") or shapes.get(node.input[weights], [])[2:]
    if len(kernel) < -axis:
        return _Layer()
    stride, dilation = (given.get(name, [1] * 3)[axis] for name in ("strides", "dilations"))
    spare = (kernel[axis] - 1) * dilation + 1 - stride
    pads = given.get("pads", [0] * 2 * len(kernel))
    first = pads[len(kernel) + axis]
    last = pads[axis]
    if (automatic := given.get("auto_pad", b"")).startswith(b"SAME"):
        first = max(spare + (automatic == b"SAME_LOWER"), 0) // 2
        last = max(spare, 0) - first
    # What it leaves out, or adds, counts half on each side.
    before = first + Fraction(max(spare - first - last, 0), 2)
    after = max(spare - before, Fraction(0))
    if kind == "ConvTranspose":
        return _Layer(Fraction(1, stride), after / stride, before / stride, spare > 0)
    return _Layer(Fraction(stride), before, after, bool(first or last))


def _side(shapes: dict[str, list[int]], tensor: str, axis: int) -> int:
    shape = shapes.get(tensor, [])
    return shape[axis] if len(shape) >= -axis else 0


def _scales(node: Any, constants: dict[str, Any]) -> Any:
    """Return the scales of a resize, or None if the file does not give them."""
    scales = constants.get(node.input[min(len(node.input) - 1, 2)])
    return scales if scales is not None and scales.size else None


def _shapes_and_constants(
    onnx: Any, model: Any, takes: str
) -> tuple[dict[str, list[int]], dict[str, Any]]:
    """Return each tensor's shape, with 0 for a side that is not known, and the small constants."""
    graph = model.graph
    tensors = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    small = {k: t for k, t in tensors.items() if math.prod(t.dims) <= _MAX_SIZES_IN_A_CONSTANT}
    shapes = {name: list(each.dims) for name, each in tensors.items()}
    # A copy without the weights, which may take gigabytes.
    inputs = [each for each in graph.input if each.name == takes]
    inputs += (
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in graph.initializer
        if each.name not in small
    )
    kept = [each for each in graph.initializer if each.name in small]
    bare = onnx.helper.make_graph(graph.node, "bare", inputs, [], kept)
    for at, side in enumerate(bare.input[0].type.tensor_type.shape.dim):
        side.dim_value = max(side.dim_value, 0) or (_TRIAL_SIDE if at > 1 else 1)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        trial = onnx.helper.make_model(bare, opset_imports=model.opset_import)
        inferred = onnx.shape_inference.infer_shapes(trial, data_prop=True).graph
        for each in (*inferred.input, *inferred.value_info):
            shapes[each.name] = [side.dim_value for side in each.type.tensor_type.shape.dim]
    return shapes, {name: onnx.numpy_helper.to_array(each) for name, each in small.items()}
