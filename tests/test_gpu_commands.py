"""The GPU tests and benchmarks can be run on a server that has no napari, Qt or dask."""

import subprocess
import sys
from types import SimpleNamespace

from scipy import ndimage

import dev
from benchmarks import gpu as benchmark
from benchmarks import gpu_targets

ABSENT = [
    "napari",
    "qtpy",
    "PyQt6",
    "dask",
    "zarr",
    "h5py",
    "tifffile",
    "imagecodecs",
    "natsort",
    "pandas",
    "pyarrow",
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


def test_the_benchmark_s_export_needs_nothing_that_is_absent_there(tmp_path):
    ran = on_a_bare_server(
        "import chunkplan as cp, numpy as np; from benchmarks.gpu_targets import stored\n"
        f"image = stored({str(tmp_path / 'in.zarr')!r}, np.ones((8, 8, 8), 'u1'))\n"
        f"cp.export(cp.Pipeline(image), {str(tmp_path / 'out.zarr')!r}, progress=False)"
    )
    assert ran.returncode == 0, ran.stderr


def test_the_benchmark_s_contenders_run_and_agree(emulated_gpu, monkeypatch, tmp_path):
    def on_device(name):
        def run(block, *arguments, **options):
            def filtered(host):
                return getattr(ndimage, name)(host, *arguments, **options)

            dtype = options.get("output", block.dtype)
            return emulated_gpu.arrays.computed(block.shape, dtype, filtered, block)

        return run

    names = [f"{name}_filter" for name in ("gaussian", "uniform", "maximum", "median")]
    peer = SimpleNamespace(**{name: on_device(name) for name in names})
    for name in ("ARRAY_SHAPE", "KERNEL_SHAPE", "EXPORT_SHAPE"):
        monkeypatch.setattr(gpu_targets, name, (16, 20, 24))
    for name, value in {"VIEW_SIDE": 8, "BLOCKS": 1, "LONG_BLOCKS": 1, "EDITS": 2}.items():
        monkeypatch.setattr(gpu_targets, name, value)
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
    targets = [figure.target for figure in figures.values()][:8]
    assert targets == ["under 1.5×", *["at least 2×"] * 5, "under 1×", "under 4 ms"]
