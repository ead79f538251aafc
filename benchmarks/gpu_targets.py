"""The four targets for a real GPU, each against its floor or its peer. `gpu` prints them first."""

import importlib
import itertools
import shutil
from functools import partial

import numpy as np
import tensorstore as ts

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness.figure import Figure
from benchmarks.harness.paired import FEW_BLOCKS, close_to, compare, ready, seconds_of
from benchmarks.workloads import LOW, SIGMA, TRUNCATE
from chunkplan import ops
from chunkplan._devices import device_of

ARRAY_SHAPE = (2048, 1024, 1024)
KERNEL_SHAPE = (256, 512, 512)
EXPORT_SHAPE = (1024, 1024, 1024)
VIEW_SIDE = 1024
BLOCKS = 9
LONG_BLOCKS = FEW_BLOCKS
EDITS = 25
CHAIN = [ops.Gaussian(SIGMA, TRUNCATE), ops.Threshold(LOW)]
_TILE = (128, 512, 512)


def tiled(shape):
    """Nuclei. Computing gigabytes of them would take minutes."""
    tile = volumes.nuclei(tuple(map(min, shape, _TILE)))
    return np.pad(tile, [(0, a - b) for a, b in zip(shape, tile.shape, strict=True)], "wrap")


def mask_of(data):
    with cp.Engine("cpu") as engine:
        return cp.Pipeline(data, CHAIN, engine=engine).read()


def check_mask(mask, expected):
    """A device's rounding may tip a few voxels over the threshold."""
    assert mask.shape == expected.shape
    assert np.count_nonzero(mask != expected) <= 1e-6 * expected.size


def cold(source):
    """Pipelines, each with a new engine. One that has left the GPU fails the benchmark."""
    while True:
        with cp.Engine("cuda") as engine:
            yield cp.Pipeline(source, CHAIN, engine=engine)
            assert not engine.stats().notices


def bus(cupy, data):
    """One copy up and one down, between memory that is pinned and allocated already."""
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(data.nbytes), 0)
    host = np.frombuffer(memory, np.uint8)
    stream = cupy.cuda.Stream(non_blocking=True)
    device = cupy.empty(data.size, np.uint8)
    host[...] = data.reshape(-1)

    def run():
        device.data.copy_from_host_async(host.ctypes.data, data.nbytes, stream)
        device.data.copy_to_host_async(host.ctypes.data, data.nbytes, stream)
        stream.synchronize()
        return host.reshape(data.shape)

    return run


def host_to_host(cupy):
    data = tiled(ARRAY_SHAPE)
    expected = mask_of(data)
    pipelines = cold(data)

    def check(own, copied):
        check_mask(own, expected)
        assert np.array_equal(copied, data)

    what = f"An array of {data.nbytes / 1e9:.1f} GB, host to host, over the bus's time"
    copying = ready(bus(cupy, data))
    return compare(what, lambda: next(pipelines).read, copying, check, LONG_BLOCKS, under=1.5)


def kernels(cupy):
    """Both sides get a block on the device, with its halo, and wait for their result there."""
    ndimage = importlib.import_module("cupyx.scipy.ndimage")
    gaussian = partial(ndimage.gaussian_filter, sigma=SIGMA, truncate=TRUNCATE, output=np.float32)
    voxels = tiled(KERNEL_SHAPE)

    def waited(work, block):
        result = work(block)
        cupy.cuda.get_current_stream().synchronize()
        return result

    def check(theirs, own):
        margins = ((a - b) // 2 for a, b in zip(theirs.shape, own.shape[1:], strict=True))
        close_to(1e-3)(theirs.get()[tuple(slice(m, -m) for m in margins)], own.get()[0])

    for name, op, peer, dtype in [
        ("Gaussian", CHAIN[0], gaussian, "uint16"),
        ("Gaussian", CHAIN[0], gaussian, "float32"),
        ("5³ mean", ops.Mean(5), partial(ndimage.uniform_filter, size=5, output="f4"), "uint16"),
        ("15³ dilation", ops.Dilate(15), partial(ndimage.maximum_filter, size=15), "uint16"),
        ("3³ median", ops.Median(3), partial(ndimage.median_filter, size=3), "uint16"),
    ]:
        block = cupy.asarray(voxels.astype(dtype))
        own = partial(waited, partial(device_of(block).run, program_of(op, dtype)), block[None])
        theirs = partial(waited, peer, block)
        what = f"{name}, {dtype}, faster than cupyx"
        yield compare(what, ready(theirs), ready(own), check, BLOCKS, at_least=2)


def program_of(op, dtype):
    with cp.Engine("cpu") as engine:
        p = cp.Pipeline(np.zeros((32, 32, 32), dtype), [op], engine=engine)
        return p.node.steps_at(0)[0].program


def opened(path):
    return ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()


def stored(path, voxels):
    """In 64³ blosc-zstd chunks at level 3. tensorstore encodes them on all cores."""
    blosc = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 3}}
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [64] * 3}},
        "codecs": [{"name": "bytes"}, blosc],
    }
    kvstore = {"driver": "file", "path": str(path)}
    spec = {"driver": "zarr3", "kvstore": kvstore, "metadata": metadata}
    context = ts.Context({"file_io_sync": False})
    array = ts.open(spec, create=True, dtype=voxels.dtype, shape=voxels.shape, context=context)
    array.result().write(voxels, can_reference_source_data_indefinitely=True).result()
    return path


def export(folder):
    data = tiled(EXPORT_SHAPE)
    image = stored(folder / "gpu input.zarr", data)
    mask = mask_of(data)
    pipelines = cold(str(image))
    del data

    def own():
        shutil.rmtree(out := folder / "gpu export.zarr", ignore_errors=True)
        return partial(cp.export, next(pipelines), out, progress=False)

    def codecs():
        shutil.rmtree(out := folder / "gpu mask.zarr", ignore_errors=True)

        def run():
            opened(image).read().result()
            return stored(out, mask)

        return run

    def check(exported, written):
        for path in (exported / "0", written):
            check_mask(opened(path).read().result(), mask)

    what = "An export, over decoding its input and writing its mask"
    return compare(what, own, codecs, check, LONG_BLOCKS, under=1)


def edit():
    """A Gaussian's sigma changes over a view whose source is held."""
    data = tiled((64, VIEW_SIDE + 64, VIEW_SIDE + 64))
    source = cp.open(data, chunks=64)
    view = np.s_[32, 32:-32, 32:-32]
    chains = ([ops.Gaussian(SIGMA + n / 1000, TRUNCATE)] for n in itertools.count())
    with cp.Engine("cuda") as engine, cp.Engine("cpu") as cpu:

        def read(chain, engine=engine):
            return cp.Pipeline(source, chain, engine=engine).read(0, view)

        for chain in itertools.islice(chains, 3):
            close_to(1e-3)(read(chain), read(chain, cpu))
        seconds = [seconds_of(partial(read, next(chains))) for _ in range(EDITS)]
        assert not engine.stats().notices
    what = f"An edit of a {VIEW_SIDE}² view"
    return Figure(what, [1000 * each for each in seconds], " ms", under=4)


def run(cupy, folder):
    yield host_to_host(cupy)
    yield from kernels(cupy)
    yield export(folder)
    yield edit()
