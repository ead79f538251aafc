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
