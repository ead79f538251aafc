import sys

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices import CPU
from chunkplan._kernels.cuda import arguments
from tests.support.reference import assert_close, gaussian, noise


def test_auto_takes_a_gpu_that_works_and_says_so(emulated_gpu, make_engine):
    engine = make_engine("auto")
    assert engine.device == "cuda:0"
    assert "Emulated GPU" in repr(engine)


def test_a_gpu_that_is_not_there_is_named(emulated_gpu):
    with pytest.raises(cp.ChunkplanError, match="there is no cuda:3; this machine has 1"):
        cp.Engine("cuda:3")


def test_without_cupy_auto_is_the_cpu_and_cuda_names_the_extra(monkeypatch, make_engine):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert make_engine("auto").device == "cpu"
    with pytest.raises(cp.ChunkplanError, match="cuda12"):
        cp.Engine("cuda")


def test_each_launch_takes_a_whole_batch(emulated_gpu, make_engine):
    engine, source = make_engine("cuda"), cp.open(noise((20, 30, 30)))
    cp.Pipeline(source, engine=engine).read()
    emulated_gpu.launches.clear()
    p = cp.Pipeline(source, [ops.Gaussian(1), ops.Threshold(60)], 8, engine=engine)
    p.read()
    assert p.stats()["gaussian+threshold"].batch_sizes == {48: 1}
    assert len(emulated_gpu.launches) == 2


def test_kernels_cover_more_than_one_grid(emulated_gpu, make_engine, monkeypatch):
    monkeypatch.setattr(arguments, "MAX_THREAD_BLOCKS", 2)
    data = noise((30, 40, 50))
    chain = [ops.Threshold(60), ops.Gaussian(1)]
    assert_close(
        cp.Pipeline(data, chain, engine=make_engine("cuda")).read(), gaussian(data >= 60, 1)
    )


def test_an_op_for_any_device_gets_that_device_s_arrays(device, make_engine):
    seen = set()

    class Anywhere(cp.Op):
        device = "any"
        batch = 3

        def apply(self, block):
            seen.add(type(block).__module__)
            return block + 1

    data = noise((9, 9))
    result = cp.Pipeline(data, [Anywhere()], 5, engine=make_engine(device)).read()
    np.testing.assert_array_equal(result, data + 1)
    assert seen == {"numpy" if device == CPU.name else "cupy"}
