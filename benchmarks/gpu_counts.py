"""What can be counted with no GPU: the tests' stand-in for CuPy logs every copy and launch."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

import chunkplan as cp
from benchmarks.gpu_targets import CHAIN, stored, tiled
from benchmarks.harness.figure import Figure, MeasurementError
from benchmarks.harness.paired import seconds_of
from chunkplan._devices import Gathering, cuda_device
from chunkplan._pipeline.backend import Tier
from chunkplan._pipeline.request import Mosaic
from tests.support import emulated_cupy
from tests.support.emulated_cupy import gpu
from tests.support.probes import wait_until
from tests.support.row import Inbox

READ_SHAPE = (256, 1024, 1024)
VIEW_SHAPE = (128, 1216, 1216)
VIEW = np.s_[96:97, 96:1120, 96:1120]
BLOCKS_SHAPE = (256, 256, 384)
ROUNDS = 9


@contextmanager
def emulating():
    """Not `patch.dict`, which would also forget every module that is imported meanwhile."""
    real = sys.modules.get("cupy")
    sys.modules["cupy"] = emulated_cupy
    cuda_device.cuda_device.cache_clear()
    try:
        yield
    finally:
        cuda_device.cuda_device.cache_clear()
        del sys.modules["cupy"]
        if real is not None:
            sys.modules["cupy"] = real


@contextmanager
def idle_engine(memory="2GB"):
    """After its probe, launches and copies on the bus do nothing."""
    gpu.reset()
    with cp.Engine("cuda", memory) as engine:
        gpu.reset()
        gpu.does_work = False
        try:
            yield engine
        finally:
            gpu.does_work = True
        if notices := engine.stats().notices:
            raise MeasurementError(f"the engine left the GPU: {notices}")


@contextmanager
def watching(owner, name, note):
    """`note` gets the result of each call, and then its arguments."""
    real = getattr(owner, name)

    def watched(*arguments, **options):
        result = real(*arguments, **options)
        note(result, *arguments)
        return result

    with mock.patch.object(owner, name, watched):
        yield


def lies_in(address, arrays):
    return any(0 <= address - each.ctypes.data < each.nbytes for each in arrays)


def host_copies(source):
    """From the arrays that a source's reader fills to the caller's result, per voxel.

    Bytes are counted where they are copied. So that no other copy goes unseen, every upload must
    start in an array of the reader or of those copies, and so must all that the result is made
    from, unless a download ended there. The arrays are kept, so that no address is used twice.
    """
    known = []
    staged = []
    gathered = []
    cut = []
    collected = []

    def note_staged(_, staging, parts):
        staged.append(staging)
        strays.extend(part for _, part in parts if is_stray(part))

    def is_stray(part):
        """Tables are made on the spot."""
        return part.dtype == source.info().dtype and not lies_in(part.ctypes.data, known + gathered)

    strays = []
    with idle_engine() as engine, ExitStack() as stack:
        for watch in (
            (source, "read_regions", lambda arrays, *_: known.extend(arrays)),
            (cuda_device, "pack", note_staged),
            (Gathering, "on_host", lambda blocks, *_: gathered.append(blocks)),
            (cuda_device, "cut_out", lambda chunks, *_: cut.extend(chunks)),
            (Mosaic, "take", lambda *given: collected.append(given[-1])),
        ):
            stack.enter_context(watching(*watch))
        result = cp.Pipeline(source, CHAIN, engine=engine).read()
    uploads = [address for kind, address, _ in gpu.host_ends if kind == "upload"]
    landed = {address for kind, address, _ in gpu.host_ends if kind == "download"}
    strays += [at for at in uploads if not lies_in(at, known + staged + gathered)]
    strays += [a for a in collected if not (a.ctypes.data in landed or lies_in(a.ctypes.data, cut))]
    if strays or not (uploads and landed) or gpu.count("pageable upload"):
        raise MeasurementError("voxels were copied somewhere that is not counted")
    up_bytes = sum(each.nbytes for each in staged + gathered)
    down_bytes = sum(each.nbytes for each in cut + collected)
    return up_bytes / (result.size * source.info().dtype.itemsize) + down_bytes / result.nbytes


def calls_for_a_view(source, *, on_screen):
    """As the viewer claims it, or as `read` does."""
    with idle_engine() as engine:
        p = cp.Pipeline(source, CHAIN, engine=engine)
        if on_screen:
            inbox = Inbox(p, Tier.SCREEN, VIEW)
            wait_until(lambda: len(inbox.chunks) == inbox.claim.backlog.total)
        else:
            p.read(0, VIEW)
        return sum(each.calls for each in p.stats().values() if each.device != "cpu")


def host_seconds(data):
    """The source is held on the host, and nothing of it is on the device."""
    with idle_engine() as engine:
        for _ in range(1 + ROUNDS):
            source = cp.open(data.copy(), chunks=64)
            cp.Pipeline(source, engine=engine).read()
            yield seconds_of(cp.Pipeline(source, CHAIN, 64, engine=engine).read)


def run(folder):
    with emulating():
        image = cp.open(str(stored(folder / "copies.zarr", tiled(READ_SHAPE))))
        what = "Host copies of a voxel, from decoding to the caller's array"
        yield Figure(what, [host_copies(image)], "", under=1.05)
        image = cp.open(str(stored(folder / "calls.zarr", tiled(VIEW_SHAPE))))
        for how, on_screen in (("on screen", True), ("through `read`", False)):
            calls = max(calls_for_a_view(image, on_screen=on_screen) for _ in range(ROUNDS))
            yield Figure(f"GPU calls for a cold 1024² view, {how}", [calls], "", under=5)
        _, *seconds = host_seconds(tiled(BLOCKS_SHAPE))
        what = "The host's time for 96 blocks of 64³, with launches that do nothing"
        yield Figure(what, [1000 * each for each in seconds], " ms")
