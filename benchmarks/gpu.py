"""A real GPU: its four targets, and then 96 chunks through a chain, transfers included."""

import importlib
import itertools
import os
from functools import partial
from unittest import mock

import numpy as np

import chunkplan as cp
from benchmarks import gpu_targets, registration, volumes
from benchmarks.forecast import forecast_error
from benchmarks.harness.figure import Figure
from benchmarks.harness.paired import compare, ready
from benchmarks.workloads import RADIUS, SIGMA, TRUNCATE
from chunkplan import ops
from chunkplan._kernels import cache

SIDES = (32, 64)
BLOCKS = 15
GRID = (4, 4, 6)
GAIN = 2
OFFSET = 1
LOW = 200
CHAIN = [ops.Gaussian(SIGMA, TRUNCATE), ops.Scale(GAIN, OFFSET), ops.Threshold(LOW)]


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


def ours(engine, data, side, max_blocks=None):
    p = loaded(engine, data, side)
    p.stage_for(0, None)[0].work._placement.max_blocks = max_blocks
    return p.read


def chunk_loop(cupy, data, side):
    ndimage = importlib.import_module("cupyx.scipy.ndimage")
    padded = np.pad(data, RADIUS, "edge")
    inner = (slice(RADIUS, -RADIUS),) * 3

    def run():
        mask = np.empty(data.shape, np.uint8)
        for corner in itertools.product(*(range(0, length, side) for length in data.shape)):
            block = cupy.asarray(padded[tuple(slice(i, i + side + 2 * RADIUS) for i in corner)])
            smooth = ndimage.gaussian_filter(block, SIGMA, output=np.float32, truncate=TRUNCATE)
            is_in = smooth[inner] * GAIN + OFFSET >= LOW
            mask[tuple(slice(i, i + side) for i in corner)] = is_in.get()
        return mask

    return run


def compared(cupy, data, side):
    expected = cp.Pipeline(data, CHAIN, engine=cp.Engine("cpu")).read()

    def check_loop(theirs, own):
        # The peer adds in another order, which tips a few voxels over the threshold.
        assert (theirs != expected).mean() <= 1e-4
        np.testing.assert_array_equal(own, expected)

    def check_bus(own, copied):
        np.testing.assert_array_equal(own, expected)
        np.testing.assert_array_equal(copied, data)

    with cp.Engine("cuda") as engine, cp.Engine("cuda") as one, cp.Engine("cuda", fuse=False) as un:
        own = partial(ours, engine, data, side)
        loop = partial(chunk_loop, cupy, data, side)
        what = f"96 chunks of {side}³"
        yield compare(f"{what}, faster than the loop", loop, own, check_loop, BLOCKS, at_least=5)
        copying = ready(gpu_targets.bus(cupy, data))
        yield compare(f"{what}, over the bus's time", own, copying, check_bus, BLOCKS, under=2)
        for name, other in [
            ("unbatched", partial(ours, one, data, side, max_blocks=1)),
            ("unfused", partial(ours, un, data, side)),
        ]:
            yield compare(f"{what}, faster than {name}", other, own, blocks=BLOCKS)
        reads = ((loaded(engine, data, side), None) for _ in itertools.count())
        yield forecast_error(f"{what}, error of `plan.seconds`", reads)
        assert not [notice for each in (engine, one, un) for notice in each.stats().notices]


def helpers(data, side):
    with cp.Engine("cuda") as engine:
        p = loaded(engine, data, side, [branching()])
        p.read()
        (key,) = engine.backend.resources.device.so_far.kernel_keys(p.node.steps_at(0)[0].program)
        timed = cache.ready(key).milliseconds
    what = "A helper with a loop, faster shared than inlined"
    yield Figure(what, [timed["inline"] / timed["shared"]], "×")


def registering():
    """The lattice and the warp of `registration`, from sources that are held on the host."""
    moving, fixed, nodes = registration.volumes()
    chains = {
        "BlockMatch, 96 chunks": lambda engine: registration.matching(moving, fixed, engine),
        "Warp, 96 chunks": lambda engine: registration.warping(moving, nodes, engine, (8, 64, 64)),
    }
    for what, make in chains.items():
        expected = make(cp.Engine("cpu")).read()

        def check(*results, expected=expected):
            assert all(np.median(abs(result - expected)) < 1e-3 for result in results)

        def set_up(engine, max_blocks, make=make):
            p = make(engine)
            for node in p.node.upstream[:-1]:
                cp.Pipeline(node.source, engine=engine).read()
            p.stage_for(0, None)[0].work._placement.max_blocks = max_blocks
            return p.read

        with cp.Engine("cuda") as engine, cp.Engine("cuda") as one:
            unbatched = partial(set_up, one, 1)
            own = partial(set_up, engine, None)
            yield compare(f"{what}, faster than unbatched", unbatched, own, check, BLOCKS)
            assert not engine.stats().notices + one.stats().notices


def run(folder):
    with cp.Engine("cuda") as engine:
        print(f"  on {engine.backend.resources.device.summary}")
    cupy = importlib.import_module("cupy")
    yield from gpu_targets.run(cupy, folder)
    for side in SIDES:
        data = volumes.nuclei([count * side for count in GRID])
        yield from compared(cupy, data, side)
    yield from registering()
    # Or the times would be those that an earlier run left on disk.
    with mock.patch.dict(os.environ, CHUNKPLAN_CACHE_DIR=str(folder / "no GPU kernels")):
        yield from helpers(data, side)
