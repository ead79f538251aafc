"""96 chunks through Gaussian, scale and threshold on a GPU, host to host, transfers included."""

import importlib
import itertools
import os
from functools import partial
from unittest import mock

import numpy as np

import chunkplan as cp
from benchmarks import registration
from benchmarks.measure import Figure, forecast_errors, median_seconds, times
from chunkplan import ops
from chunkplan._kernels import cache

SIDES, ROUNDS = (32, 64), 15
GRID = (4, 4, 6)
SIGMA, TRUNCATE, RADIUS = 2, 3, 6
GAIN, OFFSET, LOW = 2, 1, 200
CHAIN = [ops.Gaussian(SIGMA, TRUNCATE), ops.Scale(GAIN, OFFSET), ops.Threshold(LOW)]
BUS = "the same bytes over the bus"


@cp.kernel
def halvings(x):
    for count in range(64):  # noqa: B007
        if x < 1:
            break
        x *= 0.9
    return count


@cp.kernel
def branching(x):
    return halvings(x * 2) if x % 2 else halvings(x * 3) + 1


def loaded(engine, data, side, chain=CHAIN):
    """A new source each time: held on the host, with nothing on the device."""
    source = cp.open(data.copy(), chunks=side)
    cp.Pipeline(source, engine=engine).read()
    return cp.Pipeline(source, chain, side, engine=engine)


def ours(engine, data, side, most_blocks=None):
    p = loaded(engine, data, side)
    p._stage_for(0, None)[0]._placement.most_blocks = most_blocks
    return p.read


def chunk_loop(cupy, data, side):
    ndimage = importlib.import_module("cupyx.scipy.ndimage")
    padded, inner = np.pad(data, RADIUS, "edge"), (slice(RADIUS, -RADIUS),) * 3

    def run():
        mask = np.empty(data.shape, np.uint8)
        for corner in itertools.product(*(range(0, length, side) for length in data.shape)):
            block = cupy.asarray(padded[tuple(slice(i, i + side + 2 * RADIUS) for i in corner)])
            smooth = ndimage.gaussian_filter(block, SIGMA, output=np.float32, truncate=TRUNCATE)
            is_in = smooth[inner] * GAIN + OFFSET >= LOW
            mask[tuple(slice(i, i + side) for i in corner)] = is_in.get()
        return mask

    return run


def bus(cupy, data):
    """One copy up and one down, between memory that is pinned and allocated already."""
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(data.nbytes), 0)
    host, stream = np.frombuffer(memory, np.uint8), cupy.cuda.Stream(non_blocking=True)
    device = cupy.empty(data.size, np.uint8)
    host[...] = data.reshape(-1)

    def run():
        device.data.copy_from_host_async(host.ctypes.data, data.nbytes, stream)
        device.data.copy_to_host_async(host.ctypes.data, data.nbytes, stream)
        stream.synchronize()
        return host.reshape(data.shape)

    return run


def compared(cupy, data, side):
    expected = cp.Pipeline(data, CHAIN, engine=cp.Engine("cpu")).read()

    def check(name, result):
        # The peer adds in another order, which tips a few voxels over the threshold.
        allowed = 1e-4 if "cupyx" in name else 0
        assert (result != (data if name == BUS else expected)).mean() <= allowed, name

    with cp.Engine("cuda") as engine, cp.Engine("cuda") as one, cp.Engine("cuda", fuse=False) as un:
        copying = bus(cupy, data)
        contenders = {
            f"chunkplan, {side}^3": lambda: ours(engine, data, side),
            "a loop of cupyx.scipy.ndimage": lambda: chunk_loop(cupy, data, side),
            BUS: lambda: copying,
            "chunkplan, a block per call": lambda: ours(one, data, side, most_blocks=1),
            "chunkplan, unfused": lambda: ours(un, data, side),
        }
        seconds = median_seconds(contenders, check, ROUNDS)
        own, loop, floor, unbatched, unfused = seconds.values()
        yield from times(seconds)
        yield Figure("faster than the loop", loop / own, "x", at_least=5)
        yield Figure("time over the bus's", own / floor, "x", at_most=2)
        yield Figure("batched is faster by", unbatched / own, "x")
        yield Figure("fused is faster by", unfused / own, "x")
        reads = ((loaded(engine, data, side), None) for _ in itertools.count())
        yield from forecast_errors("Plan.seconds", reads)
        assert not [notice for each in (engine, one, un) for notice in each.stats().notices]


def helpers(data, side):
    with cp.Engine("cuda") as engine:
        p = loaded(engine, data, side, [branching()])
        p.read()
        (only,) = p._node.steps_at(0)[0].program.passes
        timed = cache.ready(engine._resources.device.so_far._key(only.template)).milliseconds
    yield Figure("a helper with a loop, inlined", timed["inline"], " ms")
    yield Figure("shared is faster by", timed["inline"] / timed["shared"], "x")


def registering():
    """The lattice and the warp of `registration`, from sources that are held on the host."""
    moving, fixed, nodes = registration.volumes()
    chains = {
        "BlockMatch, 96 chunks": lambda engine: registration.matching(moving, fixed, engine),
        "Warp, 96 chunks": lambda engine: registration.warping(moving, nodes, engine, (8, 64, 64)),
    }
    for what, make in chains.items():
        expected = make(cp.Engine("cpu")).read()

        def check(name, result, expected=expected):
            assert np.median(abs(result - expected)) < 1e-3, name

        def set_up(engine, most_blocks, make=make):
            p = make(engine)
            for node in p._node.upstream[:-1]:
                cp.Pipeline(node.source, engine=engine).read()
            p._stage_for(0, None)[0]._placement.most_blocks = most_blocks
            return p.read

        with cp.Engine("cuda") as engine, cp.Engine("cuda") as one:
            contenders = {
                what: partial(set_up, engine, None),
                "  a chunk per call": partial(set_up, one, 1),
            }
            seconds = median_seconds(contenders, check, ROUNDS)
            assert not engine.stats().notices + one.stats().notices
        yield from times(seconds)
        yield Figure("  batched is faster by", seconds["  a chunk per call"] / seconds[what], "x")


def run(folder):
    with cp.Engine("cuda") as engine:
        print(f"  on {engine._resources.device.summary}")
    cupy = importlib.import_module("cupy")
    for side in SIDES:
        box = tuple(slice(2000, 2000 + count * side) for count in GRID)
        data = cp.Pipeline("synthetic://cells", engine=cp.Engine("cpu")).read(0, box)
        yield from compared(cupy, data, side)
    yield from registering()
    # Or the times would be those that an earlier run left on disk.
    with mock.patch.dict(os.environ, CHUNKPLAN_CACHE_DIR=str(folder)):
        yield from helpers(data, side)
