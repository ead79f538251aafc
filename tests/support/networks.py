"""Small ONNX networks."""

import itertools

import numpy as np


def convolutions(
    path, ndim=3, channels=(1, 3, 2), batch="n", side=None, pads=0, seed=0, is_split=False
):
    """3-wide convolutions with ReLUs between. With no `pads`, each loses a voxel on every side."""
    import onnx
    from onnx import helper, numpy_helper

    rng, nodes, weights, last = np.random.default_rng(seed), [], [], "x"
    for i, (takes, gives) in enumerate(itertools.pairwise(channels)):
        values = rng.normal(0, 0.3, (gives, takes, *[3] * ndim)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{i}"))
        if i:
            nodes.append(helper.make_node("Relu", [last], [last := f"relu{i}"]))
        nodes.append(
            helper.make_node("Conv", [last, f"w{i}"], [last := f"y{i}"], pads=[pads] * 2 * ndim)
        )
    out_side = side and side - 2 * (1 - pads) * len(weights)
    given, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, count, *[n] * ndim])
        for name, count, n in (("x", channels[0], side), (last, channels[-1], out_side))
    )
    graph = helper.make_graph(nodes, "convolutions", [given], [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (weights_file := path.with_suffix(".data")).unlink(missing_ok=True)
    onnx.save(
        model, path, save_as_external_data=is_split, location=weights_file.name, size_threshold=0
    )
    return path


def unet(path, ndim=2, depth=2, down="MaxPool", up="ConvTranspose", batch="n", side=None):
    """Its 3-wide convolutions pad. `up` may also be a mode of Resize, or "sizes" or "pad"."""
    import onnx
    from onnx import helper, numpy_helper

    rng, nodes, weights, names = np.random.default_rng(0), [], [], map(str, itertools.count())
    twos = [2] * ndim

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [name := next(names)], **attributes))
        return name

    def constant(values, dtype=np.float32):
        weights.append(numpy_helper.from_array(np.asarray(values, dtype), name := next(names)))
        return name

    def conv(x, takes, gives, kind="Conv", width=3, **attributes):
        kernel = rng.normal(0, (takes * width**ndim) ** -0.5, (gives, takes, *[width] * ndim))
        attributes.setdefault("pads", [1] * 2 * ndim)
        bias = constant(rng.normal(0, 1, gives))
        return node("LeakyRelu", node(kind, x, constant(kernel), bias, **attributes), alpha=0.5)

    def level(x, takes, left):
        skip = conv(x, takes, 2)
        if not left:
            return skip
        if down == "Conv":
            x = conv(skip, 2, 2, strides=twos)
        else:
            x = node(down, skip, kernel_shape=twos, strides=twos)
        x = level(x, 2, left - 1)
        if up == "ConvTranspose":
            x = conv(x, 2, 2, up, 4, strides=twos)
        elif up == "sizes":
            x = node("Resize", x, "", "", node("Shape", skip), mode="linear")
        else:
            mode = up.replace("pad", "nearest")
            x = node("Resize", x, "", constant([1, 1, *twos]), mode=mode)
        if up == "pad":
            missing = node("Sub", node("Shape", skip), node("Shape", x))
            x = node("Pad", x, node("Concat", constant([0] * (2 + ndim), int), missing, axis=0))
        return conv(node("Concat", skip, x, axis=1), 4, 2)

    given, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, 1, *[side] * ndim])
        for name in ("x", conv(level("x", 1, depth), 2, 1))
    )
    graph = helper.make_graph(nodes, "unet", [given], [result], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return path


def one_node(path, kind, shapes, dtypes, **attributes):
    """`shapes` and `dtypes` are those of its input and its output."""
    import onnx
    from onnx import helper

    given, result = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, shape, dtype in zip("xy", shapes, dtypes, strict=True)
    )
    graph = helper.make_graph(
        [helper.make_node(kind, "x", "y", **attributes)], kind, [given], [result]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )


def run_whole(path, array, halo):
    """`array` is (channel, *space). It is padded by its edges."""
    import onnxruntime

    padded = np.pad(array, [(0, 0), *[(halo, halo)] * (array.ndim - 1)], "edge")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": padded[None].astype(np.float32)})[0][0]
