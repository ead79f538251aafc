import gc
import multiprocessing
import os
import shutil
import sys
import uuid
import warnings
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import chunkplan as cp
from chunkplan._cli import main
from chunkplan._devices.cuda_device import cuda_device
from tests.support import emulated_cupy, invariants
from tests.support.probes import Gate
from tests.support.server import Server
from tests.support.stalls import hide_stalls

pytest_plugins = ["tests.support.watchdog"]

# Tests neither read nor change the user's napari settings.
os.environ["NAPARI_CONFIG"] = ""
# With both installed, pytest-qt would take the binding that napari does not.
os.environ.setdefault("PYTEST_QT_API", os.environ.get("QT_API", "pyqt6"))

# Nor do they look for cloud credentials, or reach any endpoint but those that they start.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis would mix in the constants of whatever is imported, so that any edit, or another choice
# of tests, gave other examples. It has no setting for this.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail rather than skip without one")


def pytest_ignore_collect(collection_path, config):
    """These have no GPU tests, and import what a GPU server need not have."""
    files = ("test_dask_array.py", "test_measure.py", "test_model.py")
    names = ("viewer", "formats", "export", *files)
    return (config.option.markexpr == "gpu" and collection_path.name in names) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Windows must not compete for one screen, nor two processes compile the same kernels."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = "viewer" if item.path.parent.name == "viewer" else "engine"
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Every garbage collection would otherwise go through all that the test modules import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Every run compiles its kernels afresh, and leaves the user's cache alone.

    `dev.py test` names one new folder for all of its processes, which need many kernels alike.
    """
    folder = os.environ.get("CHUNKPLAN_TEST_CACHE") or tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHUNKPLAN_CACHE_DIR", str(folder))
        yield


@pytest.fixture(scope="session")
def alone(_kernel_cache):
    """Calls a module's function in a process where no test has left a thread or an object."""
    with multiprocessing.get_context("spawn").Pool(1, warnings.simplefilter, ["error"]) as pool:
        pool.apply(hide_stalls)
        yield lambda function, *arguments: pool.apply(function, arguments)


@pytest.fixture
def no_stalls(monkeypatch):
    """For counting regions, batches, reads or buffers."""
    hide_stalls(monkeypatch.setattr)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 16 GB with no other limit. The folder stands for its cgroups, and `own` lists ours."""
    folder = tmp_path / "cgroup"
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * 10**9))
    monkeypatch.setattr("chunkplan._pipeline.memory._CGROUPS", folder)
    monkeypatch.setattr("chunkplan._pipeline.memory._OWN_CGROUPS", folder / "own")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return folder


@pytest.fixture(autouse=True)
def config_folder(tmp_path_factory, monkeypatch):
    """Each test starts with no preferences, and leaves the user's alone."""
    folder = tmp_path_factory.getbasetemp() / "config" / uuid.uuid4().hex
    monkeypatch.setenv("CHUNKPLAN_CONFIG_DIR", str(folder))
    return folder


@pytest.fixture
def make_engine():
    """Each engine's invariants are checked when the test ends."""
    engines = []

    def make(device="cpu", **options):
        engines.append(cp.Engine(device, **options))
        return engines[-1]

    yield make
    for engine in engines:
        with engine, engine.backend._driver.inspect() as state:
            invariants.check(state)


@pytest.fixture
def engine(make_engine):
    return make_engine(workers=2)


@pytest.fixture
def gate(make_engine):
    """Shut at first. It opens when the test ends, before the engines close."""
    shut = Gate(is_open=False)
    yield shut
    shut.open()


@pytest.fixture
def server(tmp_path):
    """It serves `tmp_path`."""
    with Server(tmp_path) as started:
        yield started


@pytest.fixture
def emulated_gpu(monkeypatch):
    if shutil.which("g++") is None:
        pytest.skip("running CUDA source on the CPU needs g++")
    monkeypatch.setitem(sys.modules, "cupy", emulated_cupy)
    # The shared engine would otherwise take the stand-in, and keep it for later tests.
    monkeypatch.setattr("chunkplan._pipeline.engine._default", cp.Engine("cpu"))
    emulated_cupy.gpu.reset()
    cuda_device.cache_clear()
    yield emulated_cupy
    cuda_device.cache_clear()


@pytest.fixture
def real_gpu(request):
    try:
        cp.Engine("cuda").close()
    except cp.ChunkplanError as error:
        (pytest.fail if request.config.option.require_gpu else pytest.skip)(f"no GPU: {error}")


@pytest.fixture(params=["cpu", "emulated_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def device(request, caplog):
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    yield "cpu" if request.param == "cpu" else "cuda"
    # Or a result from the CPU could pass for the GPU's.
    assert not [each.message for each in caplog.get_records("call") if each.name == "chunkplan"]


@pytest.fixture
def run(monkeypatch, capsys):
    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["chunkplan", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return invoke
