"""The GPU tests and benchmarks can be run on a server that has no napari, Qt or dask."""

import subprocess
import sys
from types import SimpleNamespace

from scipy import ndimage

import dev
from benchmarks import gpu as benchmark

ABSENT = [
    "napari",
    "qtpy",
    "PyQt6",
    "dask",
    "zarr",
    "tensorstore",
    "h5py",
    "tifffile",
    "imagecodecs",
    "natsort",
    "onnx",
    "onnxruntime",
    "IPython",
    "pytestqt",
    "xdist",
]


def on_a_bare_server(code):
    script = f"import sys; sys.modules.update(dict.fromkeys({[*ABSENT, 'cupy']}))\n{code}"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=dev.ROOT, capture_output=True, text=True
    )


def test_the_tests_are_found_there_and_fail_rather_than_skip_without_a_gpu(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    options = ["-m", "gpu", "--require-gpu", "-x", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    ran = on_a_bare_server(f"import pytest; sys.exit(pytest.main({options}))")
    assert ran.returncode == 1, ran.stdout
    assert "Failed: no GPU: CUDA needs CuPy" in ran.stdout


def test_the_benchmark_loads_there_and_says_that_it_needs_a_gpu():
    ran = on_a_bare_server(
        "import benchmarks.gpu; sys.argv[1:] = ['gpu']; import benchmarks.__main__"
    )
    assert (ran.returncode, ran.stderr.split(":")[0]) == (1, "the gpu benchmark needs a GPU")


def test_the_benchmark_s_contenders_run_and_agree(emulated_gpu, monkeypatch, tmp_path):
    def gaussian_filter(block, *arguments, **options):
        def filtered(host):
            return ndimage.gaussian_filter(host, *arguments, **options)

        return emulated_gpu.arrays.computed(block.shape, "f4", filtered, block)

    peer = SimpleNamespace(gaussian_filter=gaussian_filter)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.ndimage", peer)
    for name, value in {"SIDES": (8,), "BLOCKS": 1, "GRID": (2, 2, 3)}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark.registration, "SHAPE", (16, 32, 32))
    monkeypatch.setattr(benchmark.registration, "SEARCH", 1)
    figures = {figure.what: figure for figure in benchmark.run(tmp_path)}
    for what in (
        "96 chunks of 8³, faster than unbatched",
        "96 chunks of 8³, faster than unfused",
        "BlockMatch, 96 chunks, faster than unbatched",
        "A helper with a loop, faster shared than inlined",
    ):
        assert figures[what].value > 0
    assert figures["96 chunks of 8³, faster than the loop"].target == "at least 5×"
