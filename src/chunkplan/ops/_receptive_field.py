"""How far a convolutional network looks, and on which grid it pools, read from its ONNX graph.

A layer that is not named here is taken to keep each voxel where it is. One that looks at all of its
input, as instance normalisation does, has no halo that would do, and fails the check for seams.
"""

from __future__ import annotations

import contextlib
import math
from fractions import Fraction
from typing import Any, NamedTuple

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
# Of the coarse voxels on each side that a resize reads.
_TAPS = {b"nearest": 0, b"linear": 1, b"cubic": 2}
# Sizes that a network computes are worked out for an input of this side, which pools evenly.
_TRIAL_SIDE = 2**8 * 3**2
_MAX_SIZES_IN_A_CONSTANT = 64


class ReceptiveField(NamedTuple):
    """Each has a number of the input's voxels for each of the network's axes."""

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
    """Along one axis. The margins are in voxels of its input, beyond those under its result."""

    step: Fraction = Fraction(1)
    """The input's voxels per voxel of the result."""
    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)
    pads: bool = False


def receptive_field(onnx: Any, model: Any, takes: str, ndim: int) -> ReceptiveField:
    """`takes` names the input."""
    images, nodes = {takes}, []
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not images.isdisjoint(node.input):
            images.update(node.output)
            nodes.append(node)
    shapes, constants = _shapes_and_constants(onnx, model, takes)
    layers = [
        [_layer(onnx, node, axis, shapes, constants) for axis in range(-ndim, 0)] for node in nodes
    ]
    pads = any(each.pads for layer in layers for each in layer)
    halo, period, shrinks = [], [], False
    gives = model.graph.output[0].name
    for axis in range(ndim):
        # By tensor: the size of its voxels, and how many are needed before and after a block.
        needs = {gives: (Fraction(1), Fraction(0), Fraction(0))}
        for node, layer in zip(reversed(nodes), reversed(layers), strict=True):
            if node.output[0] not in needs:
                continue
            (size, *margins), step = needs[node.output[0]], layer[axis].step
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
    most = max((sum(sizes.get(n, 0) for n in (*e.input, *e.output)) for e in nodes), default=0)
    numbers = most / max(math.prod(shapes.get(takes, [])[2:]), 1)
    return ReceptiveField(
        tuple(halo), tuple(period), pads, shrinks, stretches, takes_any_size, numbers
    )


def _is_local(
    node: Any, images: set[str], shapes: dict[str, list[int]], constants: dict[str, Any]
) -> bool:
    if node.op_type in _RESIZES:
        aligns_corners = any(each.s == b"align_corners" for each in node.attribute)
        return _scales(node, constants) is not None and not aligns_corners
    if node.op_type in _ARITHMETIC:
        return all(name in images or _side(shapes, name, -1) <= 1 for name in node.input)
    return node.op_type in _LOCAL


def _layer(
    onnx: Any, node: Any, axis: int, shapes: dict[str, list[int]], constants: dict[str, Any]
) -> _Layer:
    """`axis` counts from the end."""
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
    first, last = pads[len(kernel) + axis], pads[axis]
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
    """Of a resize, if the file gives them."""
    scales = constants.get(node.input[min(len(node.input) - 1, 2)])
    return scales if scales is not None and scales.size else None


def _shapes_and_constants(
    onnx: Any, model: Any, takes: str
) -> tuple[dict[str, list[int]], dict[str, Any]]:
    """By tensor. A side that cannot be worked out is 0, and only small constants are given."""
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
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        trial = onnx.helper.make_model(bare, opset_imports=model.opset_import)
        inferred = onnx.shape_inference.infer_shapes(trial, data_prop=True).graph
        for each in (*inferred.input, *inferred.value_info):
            shapes[each.name] = [side.dim_value for side in each.type.tensor_type.shape.dim]
    return shapes, {name: onnx.numpy_helper.to_array(each) for name, each in small.items()}
