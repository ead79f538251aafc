import os
import sys
import types

import numpy as np
import onnxruntime
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan.ops import _network
from tests.support.networks import convolutions, one_node, run_whole, unet
from tests.support.probes import assert_reads_as_planned
from tests.support.reference import assert_close, noise
from tests.support.row import held

DATA = noise((13, 20, 27))


@pytest.fixture
def engine(make_engine):
    return make_engine(workers=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that onnxruntime is given."""
    sizes, run = [], onnxruntime.InferenceSession.run

    def counted(self, names, given):
        sizes.append(len(given["x"]))
        return run(self, names, given)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    return sizes


@pytest.mark.parametrize("overlap", [0, 2])
def test_blocks_give_what_one_whole_run_does(engine, path, overlap):
    expected = run_whole(convolutions(path), DATA[None], 2)
    p = cp.Pipeline(DATA, [ops.Model(path, halo=2, block=8, overlap=overlap)], engine=engine)
    assert (p.info().axes, p.info().chunks) == (tuple("czyx"), (2, 8, 8, 8))
    assert_close(assert_reads_as_planned(p), expected)


def test_a_call_is_one_real_batch(engine, path, batches):
    op = ops.Model(convolutions(path), 2, 8, batch=10)
    cp.Pipeline(held(engine, DATA), [op], engine=engine).read()
    assert batches == [10, 10, 4]


def test_a_fixed_batch_size_is_a_bucket_and_fixed_sizes_give_block_and_halo(engine, path, batches):
    op = ops.Model(convolutions(path, batch=10, side=12))
    p = cp.Pipeline(held(engine, DATA), [op], engine=engine)
    result = p.read()
    assert (op.buckets, batches, p.stats()["model"].padded_blocks) == ((10,), [10] * 3, 6)
    assert p.info().chunks == (2, 8, 8, 8)
    assert_close(result, run_whole(convolutions(path), DATA[None], 2))


def test_a_network_that_pads_for_itself_has_its_halo_cut_off(engine, path):
    op = ops.Model(convolutions(path, pads=1, channels=(1, 2, 1)), halo=2, block=(5, 9, 9))
    result = cp.Pipeline(DATA, [op], engine=engine).read()
    assert_close(result, run_whole(path, DATA[None], 2)[0, 2:-2, 2:-2, 2:-2])


@pytest.mark.parametrize(
    ("network", "shape", "options"),
    [
        ({}, (340, 272), {}),
        ({"depth": 3, "batch": 3}, (120, 136), {"block": 27}),
        ({"down": "Conv", "up": "nearest"}, (72, 80), {"block": 16, "overlap": 3}),
        ({"down": "AveragePool", "up": "linear"}, (72, 80), {"block": 8}),
        ({"up": "cubic"}, (72, 80), {"block": 8}),
        ({"up": "sizes"}, (72, 80), {"block": 8}),
        ({"up": "pad"}, (71, 77), {"block": 8}),
        ({"ndim": 3, "depth": 1}, (6, 30, 34), {"block": 8}),
        ({"side": 32}, (72, 80), {"block": 16}),
        ({"side": 32, "up": "sizes"}, (32, 32), {}),
    ],
    ids=str,
)
def test_a_padded_unet_gives_what_one_whole_run_does(engine, path, network, shape, options):
    data = noise(shape)
    p = cp.Pipeline(data, [ops.Model(unet(path, **network), **options)], engine=engine)
    expected = run_whole(
        unet(path.with_stem("any"), **network | {"batch": "n", "side": None}), data[None], 0
    )
    assert_close(p.read(), expected[0])


def test_a_unet_takes_each_plane_of_a_volume_that_pools_unevenly(engine, path, tmp_path):
    data = noise((3, 37, 50))
    p = cp.Pipeline(data, [ops.Model(unet(path))], (2, 16, 16), engine=engine)
    even = np.pad(data, [(0, 0), (0, 3), (0, 2)], "edge")
    assert_close(p.read(), np.array([run_whole(path, each[None], 0)[0, :37, :50] for each in even]))
    cp.export(p, tmp_path / "passes-its-check.zarr")


def test_a_unet_that_needs_its_fixed_size_has_no_seams(engine, path):
    data = noise((100, 120))
    result = cp.Pipeline(data, [ops.Model(unet(path, up="sizes", side=96))], engine=engine).read()
    assert_close(
        result,
        run_whole(unet(path, up="sizes"), np.pad(data, 48, "edge")[None], 0)[0, 48:-48, 48:-48],
    )


def test_the_halo_of_a_network_that_does_not_pad_is_what_it_leaves_out(engine, path):
    result = cp.Pipeline(DATA, [ops.Model(convolutions(path), block=8)], engine=engine).read()
    assert_close(result, run_whole(path, DATA[None], 2))


def test_a_network_whose_halo_would_not_fit_the_machine_is_refused(engine, path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=2**30))
    unet(path, ndim=3, depth=5)
    with pytest.raises(cp.ChunkplanError, match=r"looks \(127, 127, 127\).*smaller halo"):
        cp.Pipeline("synthetic://cells", [ops.Model(path)], engine=engine)
    cp.Pipeline("synthetic://cells", [ops.Model(path, 16, overlap=8)], engine=engine)
    cp.Pipeline(DATA, [ops.Model(path)], engine=engine)


def test_a_network_that_no_halo_suits_fails_its_export(engine, path, tmp_path):
    shapes = [["n", 1, None, None]] * 2
    one_node(path, "MeanVarianceNormalization", shapes, ["float32"] * 2, axes=[2, 3])
    with pytest.raises(cp.ChunkplanError, match="model leaves seams"):
        cp.export(cp.Pipeline(DATA, [ops.Model(path, block=8)], engine=engine), tmp_path / "a.zarr")


@pytest.mark.parametrize("axes", ["czyx", "zyxc", "zcyx", "tcyx"])
@pytest.mark.parametrize("count", [1, 4])
def test_a_2d_network_takes_all_channels_of_each_plane(engine, path, axes, count):
    planes = noise((2, 3, 20, 27))
    convolutions(path, ndim=2, channels=(3, count))
    expected = np.array([run_whole(path, plane, 1) for plane in planes])
    source = cp.open(np.moveaxis(planes, 1, at := axes.index("c")), axes, chunks=(1, 1, 2, 2))
    result = cp.Pipeline(source, [ops.Model(path, 1, 16)], engine=engine).read()
    assert_close(result, np.moveaxis(expected, 1, at) if count > 1 else expected[:, 0])


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("settled_nanoseconds", [10**12, -(10**12)])
def test_new_weights_give_a_new_key_and_do_not_reach_an_old_pipeline(
    engine, path, is_split, settled_nanoseconds, monkeypatch
):
    monkeypatch.setattr(_network, "_SETTLED_NANOSECONDS", settled_nanoseconds)
    op = ops.Model(convolutions(path, is_split=is_split), 2, 8)
    before, old = run_whole(path, DATA[None], 2), cp.Pipeline(DATA, [op], engine=engine)
    old.read(0, np.s_[:, :8, :8])
    assert cp.Pipeline(DATA, [op], engine=engine).plan().stages[-1].held
    convolutions(path, seed=1, is_split=is_split)
    if settled_nanoseconds < 0:
        os.utime(path.with_suffix(".data") if is_split else path, ns=(2**62, 2**62))
    new = cp.Pipeline(DATA, [op], engine=engine)
    assert not new.plan().stages[-1].held
    assert_close(new.read(), run_whole(path, DATA[None], 2))
    assert_close(old.read(), before)


def test_it_runs_at_its_own_level_unless_told_otherwise(engine, path):
    data = noise((40, 40))
    source = cp.open([data, data[::2, ::2]])
    convolutions(path, ndim=2, channels=(1, 1))
    fine, coarse = (run_whole(path, each[None], 1)[0] for each in (data, data[::2, ::2]))

    def at(level):
        return cp.Pipeline(source, [ops.Model(path, 1, 16, level=level)], engine=engine)

    assert_close(at(0).read(1), fine.reshape(20, 2, 20, 2).mean((1, 3)))
    assert_close(at(1).read(0), coarse)
    assert_close(at(None).read(1), coarse)


def test_a_halo_may_be_wider_than_what_the_network_leaves_out(engine, path):
    result = cp.Pipeline(DATA, [ops.Model(convolutions(path), 3, 8)], engine=engine).read()
    assert_close(result, run_whole(path, DATA[None], 2))


@pytest.mark.parametrize("side", [None, 8])
def test_a_network_may_write_coarser_voxels(engine, path, side):
    shapes = [["n", 1, side, side], ["n", 1, side and 4, side and 4]]
    one_node(path, "MaxPool", shapes, ["float32"] * 2, kernel_shape=[2, 2], strides=[2, 2])
    p = cp.Pipeline(DATA[..., :26], [ops.Model(path, stride=2)], engine=engine)
    assert p.info().voxel_size == (1, 2, 2)
    np.testing.assert_array_equal(p.read(), DATA[..., :26].reshape(13, 10, 2, 13, 2).max((2, 4)))


def test_a_network_that_ends_in_argmax_gives_labels(engine, path):
    shapes = [["n", 13, None, None], ["n", None, None]]
    one_node(path, "ArgMax", shapes, ["float32", "int64"], axis=1, keepdims=0)
    p = cp.Pipeline(cp.open(DATA, "cyx"), [ops.Model(path, block=8)], engine=engine)
    assert p.info().kind == "label"
    np.testing.assert_array_equal(p.read(), DATA.argmax(0))


def test_a_network_of_integers_may_give_an_image_and_wraps_nothing(engine, path):
    one_node(path, "Identity", [["n", 1, None]] * 2, ["uint8"] * 2)
    op = ops.Model(path, block=4, overlap=1, kind="image")
    assert cp.Pipeline(np.arange(9), [op], engine=engine).read().tolist() == [*range(9)]
    with pytest.raises(cp.ChunkplanError, match="takes uint8, which cannot hold"):
        cp.Pipeline(np.arange(250, 260), [op], engine=engine).read()


def test_cuda_s_provider_is_asked_for_when_it_is_there_and_allowed(monkeypatch):
    assert _network.providers("auto")[-1:] == ["CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert _network.providers("cuda:1")[0] == ("CUDAExecutionProvider", {"device_id": 1})
    assert _network.providers("cpu") == ["CPUExecutionProvider"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_s_libraries_are_preloaded_and_a_failure_is_told_once(path, monkeypatch, caplog):
    preloads = []
    both = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: both)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloads.append(1))
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: both[1:])
    _network._preload_cuda.cache_clear()
    _network._tell_of_cpu.cache_clear()
    content = convolutions(path).read_bytes()
    _network._session(content, "cpu")
    assert not preloads
    assert not caplog.records
    for _ in range(2):
        _network._session(content, "auto")
    assert preloads == [1]
    assert caplog.text.count("models run on the CPU") == 1


def test_a_model_follows_its_engine_to_another_device(make_engine, path, monkeypatch):
    engine, asked, run = make_engine("auto"), [], _network.Network.run
    monkeypatch.setattr(_network.Network, "run", lambda *all_: asked.append(all_[2]) or run(*all_))
    p = cp.Pipeline(DATA, [ops.Model(convolutions(path), 2, 8)], engine=engine)
    expected = run_whole(path, DATA[None], 2)
    path.unlink()
    engine.backend.configure("cpu")
    assert_close(p.read(), expected)
    assert set(asked) == {"cpu"}


@pytest.mark.parametrize(
    ("network", "parameters", "cause"),
    [
        ({"channels": (3, 1)}, {}, r"takes \(any, 3, any, any, any\).*input is zyx"),
        ({}, {"channels": 5}, "gives 2 channel.*not 5"),
        ({"side": 12}, {"block": 9}, r"a block of \(9, 9, 9\) with a halo of \(2, 2, 2\)"),
        ({}, {"halo": (1, 1)}, "has 3 axes"),
        ({}, {"halo": 1, "block": 8}, r"try halo=\(2, 2, 2\)"),
        ({"side": 8}, {}, "by a stride or by leaving out a halo"),
    ],
)
def test_a_network_that_does_not_fit_is_explained(engine, path, network, parameters, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.Pipeline(
            DATA, [ops.Model(convolutions(path, **network), **parameters)], engine=engine
        ).read()


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_a_file_that_is_no_model_is_named(path, content):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(cp.ChunkplanError, match=r"net\.onnx"):
        cp.Pipeline(DATA, [ops.Model(path)])


def test_the_extra_is_named_if_it_is_missing(path, monkeypatch):
    convolutions(path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(cp.ChunkplanError, match="extra 'onnx'"):
        cp.Pipeline(DATA, [ops.Model(path)])


def test_a_subclass_keeps_the_defaults(path):
    class Own(ops.Model):
        name = "own"

    assert (Own(path).batch, Own(path).halo) == (8, None)
