import os
import sys
from pathlib import Path

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._devices.cuda_device import cuda_device
from chunkplan._kernels import cache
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
    engine = make_engine("cuda")
    source = cp.open(noise((20, 30, 30)))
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
    assert seen == {"numpy" if device == "cpu" else "cupy"}


@pytest.fixture
def folder_at_import(tmp_path, monkeypatch):
    """A function that gives the cache folder that CuPy would find as an engine imports it."""
    (tmp_path / "cupy.py").write_text("import os\nraise ImportError(os.environ['CUPY_CACHE_DIR'])")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    cuda_device.cache_clear()

    def folder():
        before = dict(os.environ)
        with pytest.raises(cp.ChunkplanError, match="ImportError") as raised:
            cp.Engine("cuda")
        assert dict(os.environ) == before
        return Path(str(raised.value.__cause__))

    return folder


def test_cupy_shares_our_cache_unless_the_user_chose_another(
    folder_at_import, tmp_path, monkeypatch
):
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    assert folder_at_import() == cache.private_folder()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "own"))
    assert folder_at_import() == tmp_path / "own"


def test_cupy_is_given_a_folder_that_exists_if_its_own_cannot(
    folder_at_import, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert folder_at_import().is_dir()


def test_a_cupy_cache_that_cannot_be_written_leaves_no_variable_set(
    emulated_gpu, make_engine, monkeypatch
):
    real = emulated_gpu.RawKernel.compile

    def saving(kernel):
        if "CUPY_CACHE_IN_MEMORY" not in os.environ:
            raise PermissionError("read-only")
        real(kernel)

    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setattr(emulated_gpu.RawKernel, "compile", saving)
    assert make_engine("cuda").device == "cuda:0"
    assert "CUPY_CACHE_IN_MEMORY" not in os.environ
