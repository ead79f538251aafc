import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import distributed
import h5py
import numpy as np
import psutil
import pytest
import tensorstore
import tifffile
import zarr

import chunkplan as cp
from chunkplan import ops
from chunkplan._export import cluster
from chunkplan._pipeline import dask_array, worker
from chunkplan._pipeline.binding import latest_with
from chunkplan._pipeline.memory import memory_limit
from chunkplan._pipeline.pipeline import reopened
from chunkplan._pipeline.worker import Payload
from tests.support import networks
from tests.support.probes import TIMEOUT, Apply, Gate, maximum, maximum_reference, probe, wait_until
from tests.support.reference import noise

DATA, OTHER = noise((6, 40, 50)), noise((6, 40, 50))[::-1].copy()
GAIN = 2
SAME_FILES = "workers need the same files at the same paths"


class Less(cp.Op):
    other: object

    def apply(self, block, other):
        return block - other


@pytest.fixture(autouse=True)
def _new_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "_process", worker._Process())
    monkeypatch.setattr(dask_array, "_BLOCK_BYTES", 3000)
    monkeypatch.chdir(tmp_path)


def stored(name, array=DATA):
    zarr.create_array(name, data=array, chunks=(8,) * array.ndim, overwrite=True)
    return name


def sent(pipeline, most_bytes=10**6):
    """As a worker in another folder gets it."""
    content = pickle.dumps(Payload(pipeline))
    assert len(content) < most_bytes
    Path("elsewhere").mkdir(exist_ok=True)
    os.chdir("elsewhere")
    return pickle.loads(content).opened()


@pytest.mark.parametrize("again", [sent, reopened])
def test_the_whole_graph_comes_along_as_it_was_frozen(engine, again):
    pipeline = partial(cp.Pipeline, engine=engine)
    pipeline(stored("a.zarr"), [maximum(1)], padding="zero", name="travelling")
    inner = pipeline("dataset://travelling", [Less(stored("b.zarr", OTHER))])
    named = cp.open("dataset://travelling")
    channel = cp.open(cp.open(np.stack([DATA, OTHER]), "czyx"), channel=1)
    steps = [Less(pipeline(DATA, [maximum(2)])), Less(OTHER), Less(named), Less(channel)]
    frozen = pipeline(inner, steps, chunks=(2, 20, 25), name="result").frozen()
    replacement = pipeline(OTHER, name="travelling")
    changes = engine.datasets.changes

    twin = again(frozen)
    np.testing.assert_array_equal(twin.read(), -OTHER * 3 - maximum_reference(DATA, 2))
    assert (twin.name, twin.plan().stages[-1].chunks) == ("result", (2, 20, 25))
    assert engine.datasets.changes == changes
    assert latest_with("travelling")["travelling"] is replacement


def scaled(block):
    return block * GAIN


def test_a_worker_refuses_a_number_that_only_the_client_s_module_has(engine, monkeypatch):
    p = cp.Pipeline(DATA, [ops.wrap(scaled, 0)], engine=engine)
    np.testing.assert_array_equal(sent(p).read(), DATA * 2)
    with monkeypatch.context() as on_the_client:
        on_the_client.setitem(globals(), "GAIN", 3)
        payload = Payload(p)
    with pytest.raises(cp.ChunkplanError, match=r"test_travel.GAIN.*as a parameter"):
        payload.opened()


@pytest.mark.parametrize("again", [sent, reopened])
def test_overrides_and_selections_of_a_warp_come_along(engine, again):
    shift = "affine=1,0,0,0,0,1,0,0,0,0,1,2"
    source = cp.open(f"warp://{stored('a.zarr')}?{shift}", voxel_size=(3, 1, 1), kind="label")
    original = cp.Pipeline(cp.open(source, order="tzxy", repeat={"t": 2}), engine=engine)
    twin = again(original)
    assert twin.info() == original.info()
    expected = DATA[..., np.minimum(np.arange(50) + 2, 49)].swapaxes(1, 2)
    np.testing.assert_array_equal(twin.read(), [expected, expected])


def test_a_reopened_pipeline_sees_its_sources_as_they_are_now(engine):
    gate, array = Gate(), OTHER.copy()
    source = cp.open(stored("a.zarr"), voxel_size=2)
    old = cp.Pipeline(source, [probe(gate), Less(cp.open(array, voxel_size=2))], engine=engine)
    old.read()
    stored("a.zarr", OTHER.astype(np.float32))
    array[:] = 1
    new = reopened(old)
    assert (new.engine, new.ops[0], new.info().voxel_size) == (engine, old.ops[0], (2, 2, 2))
    np.testing.assert_array_equal(new.read(), OTHER.astype(np.float32), strict=True)


def memory_map():
    np.save("a.npy", np.stack([OTHER, DATA[::-1]]))
    return np.asarray(np.load("a.npy", "r"))[1, ::-1]


def dataset(mode="r"):
    with h5py.File("a.h5", "w") as file:
        file["a/b"] = DATA
    return h5py.File("a.h5", mode)["a/b"]


def tensor(kvstore):
    spec = {"driver": "zarr3", "kvstore": kvstore}
    store = tensorstore.open(spec, create=True, dtype=DATA.dtype, shape=DATA.shape).result()
    store[...] = DATA
    return store


ON_DISK = {
    "a.zarr": lambda: stored("a.zarr"),
    "a.tif": lambda: tifffile.imwrite("a.tif", DATA) or "a.tif",
    "a.npy": memory_map,
    "a.h5": dataset,
    "array.zarr": lambda: zarr.open_array(stored("array.zarr")),
    "tensor.zarr": lambda: tensor({"driver": "file", "path": "tensor.zarr/"}),
}


@pytest.mark.parametrize("name", ON_DISK)
def test_a_worker_reads_files_for_itself_and_says_if_it_cannot(engine, name):
    pipeline = cp.Pipeline(ON_DISK[name](), [maximum(1)], engine=engine)
    payload, path = Payload(pipeline), Path(name).absolute()
    path.rename("away")
    with pytest.raises(cp.ChunkplanError, match=f"{name}.*{SAME_FILES}"):
        payload.opened()
    Path("away").rename(path)
    np.testing.assert_array_equal(sent(pipeline, 8000).read(), maximum_reference(DATA, 1))


def test_a_worker_refuses_a_file_of_another_shape(engine):
    payload = Payload(cp.Pipeline(stored("a.zarr"), engine=engine))
    stored("a.zarr", DATA[1:])
    with pytest.raises(cp.ChunkplanError, match=rf"\(5, 40, 50\), not .*{SAME_FILES}"):
        payload.opened()


def test_arrays_in_memory_travel_by_value_but_not_their_repeats(engine):
    repeated = cp.Pipeline(np.broadcast_to(DATA[0], (10**6, 40, 50)), engine=engine)
    np.testing.assert_array_equal(sent(repeated, 8000).read(0, np.s_[7:8])[0], DATA[0])
    for array in (tensor({"driver": "memory"}), cp.Pipeline(DATA, engine=engine).to_dask()):
        np.testing.assert_array_equal(sent(cp.Pipeline(array, engine=engine)).read(), DATA)


def test_what_cannot_travel_is_named(engine):
    with pytest.raises(cp.ChunkplanError, match=r"the op apply cannot go .*_thread\.lock"):
        Payload(cp.Pipeline(DATA, [maximum(1), Apply(threading.Lock())], engine=engine))
    with pytest.raises(cp.ChunkplanError, match=r"the source 'a/b' .*open for writing"):
        Payload(cp.Pipeline(dataset("r+"), [maximum(1)], engine=engine))
    np.save("a.npy", DATA)
    with pytest.raises(cp.ChunkplanError, match="copy-on-write"):
        Payload(cp.Pipeline(np.load("a.npy", "c"), engine=engine))


def test_a_pipeline_is_built_once_on_an_engine_that_follows_the_latest_client(make_engine):
    def payload(**options):
        return Payload(cp.Pipeline(DATA, engine=make_engine(**options)))

    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(Payload.opened, [payload(memory="9MB") for _ in range(8)]))
    assert first.engine.stats().budget_bytes == 9 * 10**6
    assert payload(memory="5MB").opened().engine is first.engine
    assert first.engine.stats().budget_bytes == 5 * 10**6
    assert not payload(fuse=False).opened().engine.backend.settings.fuses
    np.testing.assert_array_equal(first.read(), DATA)


def test_a_graph_holds_an_array_once_and_packs_it_only_to_leave(engine, monkeypatch):
    array = cp.Pipeline(data := noise((8, 200, 200)), chunks=100, engine=engine).to_dask()
    planes = [array[z] for z in range(8)]
    assert len(pickle.dumps(planes)) < 1.2 * data.nbytes
    assert pickle.loads(pickle.dumps(da.stack(planes))).sum().compute() == data.sum()
    monkeypatch.setattr(dask_array, "Payload", partial(pytest.fail, "it was packed"))
    assert dask.base.tokenize(dict(array.dask), ensure_deterministic=True)
    assert da.stack(planes).sum().compute() == data.sum()


def test_ops_that_a_worker_cannot_import_give_exact_values_there(client, engine):
    lock, gain = threading.Lock(), 3

    class Shift(cp.Op):
        by: int

        def apply(self, block):
            return block + self.by

    @cp.kernel
    def pair(x, weight: float = 1.0):
        return x + x[0, 1] * weight * gain

    steps = [Shift(2), ops.wrap(lambda block, n: block // n, 0, n=gain), pair(2.0)]
    with lock:
        array = cp.Pipeline(stored("a.zarr"), steps, 16, engine=engine).to_dask()
        total, part = client.compute([array.sum(dtype=float), array[2:, 5]], sync=True)
    expected = ((DATA + 2) // 3).astype(np.float32)
    expected += expected[..., np.minimum(np.arange(50) + 1, 49)] * 6
    assert array.npartitions > 4
    assert total == expected.sum(dtype=float)
    np.testing.assert_array_equal(part, expected[2:, 5], strict=True)
    with dask.config.set(scheduler=client):
        array.persist().to_zarr(Path("out.zarr").absolute())
    np.testing.assert_array_equal(zarr.open_array("out.zarr")[:], expected)


def test_a_model_keeps_its_weights_on_a_worker(client, engine):
    path = networks.convolutions(Path("net.onnx"), channels=(1, 1))
    expected = networks.run_whole(path, DATA[None], 1)[0]
    pipeline = cp.Pipeline(DATA, [ops.Model(path, halo=1)], engine=engine)
    by_path = Payload(pipeline)
    read = partial(client.submit, lambda payload: payload.opened().read(), workers=[0], pure=False)
    networks.convolutions(path, channels=(1, 1), seed=1)
    with pytest.raises(cp.ChunkplanError, match=f"other weights; {SAME_FILES}"):
        read(by_path).result()
    np.testing.assert_allclose(read(Payload(pipeline)).result(), expected, atol=1e-3)


def test_slices_share_a_workers_engine_which_fits_the_worker(client, make_engine):
    engine = make_engine(memory=memory_limit().bytes, workers=5)
    pipeline = cp.Pipeline(DATA, [maximum(1)], 50, engine=engine)
    for z in range(2):
        plane = client.compute(pipeline.to_dask()[z], workers=[0]).result()
        np.testing.assert_array_equal(plane, maximum_reference(DATA, 1)[z])

    def report(payload):
        twin, limit = payload.opened(), distributed.get_worker().memory_manager.memory_limit
        threads = twin.engine.backend.settings.workers, worker.worker_threads()
        return twin.stats()["max"].blocks, threads, limit // twin.engine.stats().budget_bytes

    assert client.submit(report, Payload(pipeline), workers=[0]).result() == (1, (1, 1), 2)
    assert pipeline.stats()["max"].blocks == 0


def test_compute_goes_to_the_cluster_and_converting_stays_here(client, address, engine):
    where = ops.wrap(lambda block: np.full(block.shape, os.getpid()), 0, dtype=int)
    array = cp.Pipeline(DATA, [where], engine=engine).to_dask()[1, 2, 3]
    workers = client.run(os.getpid).values()
    assert array.compute() == os.getpid()
    assert array.compute(scheduler=client) in workers
    with distributed.Client(address):
        assert array.compute() in workers
        assert np.asarray(array) == os.getpid()


def test_workers_that_are_threads_share_one_engine(engine):
    array = cp.Pipeline(DATA, [maximum(1)], 16, engine=engine).to_dask()
    # Its default protocol would look for a route to the outside.
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(processes=False, n_workers=2, threads_per_worker=2, **options):
        np.testing.assert_array_equal(array.compute(), maximum_reference(DATA, 1))
    assert worker._process.engine.backend.settings.workers == 4


def test_the_cluster_listens_on_loopback_and_ignores_ctrl_c(client, address):
    client.wait_for_workers(2)
    pids = client.run(os.getpid)
    for process in map(psutil.Process, [os.getpid(), *pids.values()]):
        listening = [each for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    assert not any(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values())
    for pid in pids.values():
        os.kill(pid, signal.SIGINT)
    assert all(signal.SIGINT in each for each in client.run(signal.sigpending).values())
    with cluster.connected(address) as second:
        assert second.run(os.getpid) == pids


def test_workers_end_with_a_client_that_is_killed():
    script = (
        "import os\n"
        "from chunkplan._export.cluster import local_cluster\n"
        "with local_cluster(1) as client:\n"
        "    print(client.submit(os.getpid).result(), flush=True)\n"
        "    input()\n"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        # The pipes close only when every process that inherited them has ended.
        parent.communicate(timeout=TIMEOUT)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_missing_scheduler_or_package_is_explained(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(cp.ChunkplanError, match=f"no dask scheduler answers at '{address}'"):
            cluster.connected(address).__enter__()
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(cp.ChunkplanError, match="extra 'cluster'"):
        cluster.local_cluster(2).__enter__()
