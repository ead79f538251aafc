"""A GPU as the whole process has it: its kernels, its streams, and the launches of a batch."""

from __future__ import annotations

import atexit
import functools
import json
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from chunkplan._devices.buffers import MIN_PINNED_BYTES, BufferPool, is_pinned
from chunkplan._devices.device import Array, Borders, Device, Gathering, Piece, Report, cut_out
from chunkplan._errors import DeviceError, describe
from chunkplan._grid import Box, Index, Shape
from chunkplan._grid.box import intersect, whole
from chunkplan._kernels import cache
from chunkplan._kernels.cuda import ENTRY, OPTIONS, cuda_source
from chunkplan._kernels.cuda.arguments import Launch, launch_geometry, launch_of
from chunkplan._kernels.cuda.blocks import (
    GATHER_THREADS,
    MAX_MOVE_BYTES,
    MOVES_PER_THREAD,
    PAD,
    SOURCE,
    header,
)
from chunkplan._kernels.cuda.groups import WARP, Group, Variant, groups_of
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program, Template

# The widest voxel, and the widest load.
ALIGNMENT = 16
_SCRATCH_BYTES = 2**20
_TIMED_RUNS = 3
# A buffer of this size needs 64-bit indices.
_MAX_NARROW_BYTES = 2**31
_THREADS = 256
# Enough to fill any GPU several times. Threads stride over the rest.
_MAX_THREAD_BLOCKS = 8192

Words: TypeAlias = NDArray[np.int64]
"""A table that tells a kernel where its data lies."""
_Parts: TypeAlias = Sequence[tuple[int, NDArray[Any]]]
"""Arrays, each after its offset in bytes."""


@functools.cache
def cuda_device(number: int) -> Cuda:
    """Return the process's one `Cuda` for a GPU's number."""
    return Cuda(number)


class Cuda(Device):
    """One NVIDIA GPU, through CuPy: its compiled kernels, its idle streams and its health."""

    def __init__(self, number: int) -> None:
        cupy = _import_cupy()
        count = cupy.cuda.runtime.getDeviceCount()
        self.xp = cupy
        self.name = f"cuda:{number}"
        self._number = number
        if number >= count:
            raise DeviceError(f"there is no {self.name}; this machine has {count} CUDA device(s)")
        self.model = str(cupy.cuda.runtime.getDeviceProperties(number)["name"].decode())
        self.loss: str | None = None
        """Why it stopped working. CUDA offers no way back within a process."""
        self._newest: WeakValueDictionary[str, CudaKernel] = WeakValueDictionary()
        """The latest kernel that ends in each template, by the template's key."""
        # CuPy pools memory per stream, so streams are reused rather than tied to threads.
        self._idle: deque[Stream] = deque()

    @contextmanager
    def stream(
        self, buffers: BufferPool, max_staging_bytes: int, report: Report
    ) -> Iterator[Stream]:
        """Make a stream the thread's current one, inside a ``with``, and wait for it at the end."""
        with self.xp.cuda.Device(self._number):
            try:
                stream = self._idle.pop()
            except IndexError:
                stream = Stream(self.xp)
            stream.buffers = buffers
            stream.max_staging_bytes = max_staging_bytes
            stream.report = report
            try:
                with stream.raw:
                    yield stream
            finally:
                stream.wait()
                stream.buffers = BufferPool(0)
                self._idle.append(stream)

    def pinned(self, size: int) -> NDArray[np.uint8] | None:
        """Allocate pinned bytes, or return None if no more can be pinned or the GPU is lost."""
        if self.loss is None:
            with suppress(self.xp.cuda.runtime.CUDARuntimeError), self.xp.cuda.Device(self._number):
                return _pinned(self.xp, size)
        return None

    def free_bytes(self) -> int:
        """Return what could be allocated now, were there no limit on CuPy's pool."""
        with self.xp.cuda.Device(self._number):
            pooled = self.xp.get_default_memory_pool().free_bytes()
            return int(self.xp.cuda.runtime.memGetInfo()[0] + pooled)

    def give_back(self) -> None:
        """Return to the system the memory that nothing is using."""
        with suppress(Exception), self.xp.cuda.Device(self._number):
            idle = []
            with suppress(IndexError):
                while True:
                    idle.append(self._idle.popleft())
            for stream in idle:
                stream.unpin()
            self._idle.extend(idle)
            self.xp.get_default_memory_pool().free_all_blocks()

    def is_lost_after(self, error: BaseException) -> bool:
        """Return whether an error ruined the GPU, in which case every later call to it raises."""
        if self.loss is None:
            try:
                self.free_bytes()
                with self.stream(BufferPool(0), 0, Report()):
                    pass
            except Exception as again:
                if not is_out_of_memory(again):
                    self.loss = describe(error)
        return self.loss is not None

    def kernel_keys(self, program: Program) -> Iterator[Hashable]:
        return ((self, group.variant.key) for group in _groups(program))

    def prepare(self, program: Program) -> None:
        # Only a buffer too large for 32-bit indices needs more, which its call compiles.
        for group in _groups(program):
            self._kernel(group.variant)

    def shared_calls(self, template: Template) -> str:
        kernel = self._newest.get(template.key)
        if kernel is None or kernel.milliseconds is None:
            return "shared or inline, whichever is faster at the first launch"
        times = ", ".join(f"{name} {time:.3g} ms" for name, time in kernel.milliseconds.items())
        return f"{kernel.winner} (timed: {times})"

    def run(self, program: Program, blocks: Array) -> Array:
        script = Script(self.xp)
        with self.xp.cuda.Device(self._number):
            script.add_array(self.xp.ascontiguousarray(blocks, program.dtypes[0]))
            self.add_passes(script, program, None)
            return script.run(self.xp.asarray)

    def add_passes(self, script: Script, program: Program, borders: Borders | None) -> None:
        """Add a program's launches to a script whose buffers so far are the program's inputs."""
        shape = script.buffers[0].shape
        groups = _groups(program)
        launches = self._layout(
            program, shape, lambda: [launch_of(program, group, shape) for group in groups]
        )
        # A buffer that stays in shared memory has no place in the script.
        numbers = {buffer: buffer for buffer in range(program.inputs)}
        for group, launch in zip(groups, launches, strict=True):
            target = launch.buffers[0]
            numbers[target] = len(script.buffers)
            script.add_buffer(launch.shape, program.dtypes[target], group.passes[-1].fill)
            kernel = partial(self._kernel(launch.variant).launch, launch)
            script.add_launch(kernel, launch.words, [numbers[each] for each in launch.buffers])
            if borders is not None and target in program.padded:
                padding = "zero" if program.padded[target] else borders.padding
                self.add_padding(script, Borders(borders.boxes, borders.volume, padding))

    def add_padding(self, script: Script, borders: Borders) -> None:
        """Add a launch that pads the script's newest buffer, if any of it is outside the volume."""
        shape, dtype, _ = script.buffers[-1]
        starts = _words([box.start for box in borders.boxes]) - borders.margin(shape[1:])
        low = -starts
        high = _words(borders.volume) - 1 - starts
        if (low <= 0).all() and (high + 1 >= shape[1:]).all():
            return
        opening = header(shape, dtype, borders.padding == "zero", 2 * starts.shape[1])
        words = np.concatenate([opening, np.hstack([low, high]).reshape(-1)])
        # One warp takes a whole row, since finding the row is most of the work.
        geometry = launch_geometry(shape[0], math.prod(shape[1:-1]), min(shape[-1], WARP))
        kernel = partial(self.hand_written(PAD), *geometry)
        script.add_launch(kernel, words, [len(script.buffers) - 1])

    def hand_written(self, name: str, source: str = SOURCE) -> Callable[..., None]:
        """Return a function that launches a kernel, given a grid, a thread block and arrays."""

        def build() -> Callable[..., None]:
            with self.xp.cuda.Device(self._number):
                kernel = _compile(self.xp, source, name)
            return lambda grid, block, *arrays: kernel(grid, block, arrays)

        return cache.kernel_for((self, name, source), build)

    def _kernel(self, variant: Variant) -> CudaKernel:
        def build() -> CudaKernel:
            with self.xp.cuda.Device(self._number):
                kernel = CudaKernel(self.xp, self.model, variant)
            self._newest[variant.last.template.key] = kernel
            return kernel

        return cache.kernel_for((self, variant.key), build)


def _groups(program: Program) -> list[Group]:
    groups: list[Group] | None = program.launches.get(Group)
    if groups is None:
        groups = program.launches[Group] = groups_of(program)
    return groups


def gpus_have(dtype: DType) -> bool:
    """Return whether GPUs have a dtype. They have no extended precision."""
    return dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell a full GPU by the error's name, so that PyTorch's counts as well as CuPy's."""
    for _ in range(8):
        name = type(error).__name__
        # 2 is the status that both the runtime and the driver give for it.
        if name == "OutOfMemoryError" or ("CUDA" in name and getattr(error, "status", 0) == 2):
            return True
        error = error and error.__cause__
    return False


class _Buffer(NamedTuple):
    shape: Shape
    dtype: DType
    fill: int | None


class Script:
    """The launches that turn a batch into its result. Their tables go up in one upload."""

    def __init__(self, cupy: Any) -> None:
        self.buffers: list[_Buffer] = []
        """The arrays that launches use, by their number. The last is the result."""
        self._cupy = cupy
        self._arrays: dict[int, Array] = {}
        self._launches: list[tuple[Callable[..., None], Words, Sequence[int]]] = []

    def add_buffer(self, shape: Shape, dtype: DType, fill: int | None = None) -> None:
        """Add a buffer that lives only from its first launch to its last."""
        self.buffers.append(_Buffer(shape, dtype, fill))

    def add_array(self, array: Array) -> None:
        """Add a buffer that exists already."""
        self._arrays[len(self.buffers)] = array
        self.add_buffer(array.shape, array.dtype)

    def add_launch(self, kernel: Callable[..., None], words: Words, buffers: Sequence[int]) -> None:
        """Add a call of `kernel`, whose arguments are its words and then its buffers."""
        self._launches.append((kernel, words, buffers))

    def run(self, upload: Callable[[Words], Array]) -> Array:
        """Queue the launches on the current stream, and return the result."""
        tables = [words for _, words, _ in self._launches if len(words)]
        table = upload(np.concatenate(tables)) if tables else self._cupy.empty(0, np.int64)
        arrays = self._arrays
        result = len(self.buffers) - 1
        last_uses = {number: i for i, launch in enumerate(self._launches) for number in launch[2]}
        start = 0
        for i, (kernel, words, numbers) in enumerate(self._launches):
            for number in numbers:
                if number not in arrays:
                    arrays[number] = self._allocate(*self.buffers[number])
            kernel(table[start : start + len(words)], *map(arrays.get, numbers))
            start += len(words)
            for number in numbers:
                if last_uses[number] == i and number != result:
                    arrays.pop(number, None)
        return arrays[result]

    def _allocate(self, shape: Shape, dtype: DType, fill: int | None) -> Array:
        if fill is None:
            return self._cupy.empty(shape, dtype)
        return self._cupy.full(shape, fill, dtype)


class CudaKernel:
    """A generated kernel. If it has helpers, it times them shared and inlined, and keeps the best.

    Sharing a helper can be far faster or far slower, and only timing both tells which.
    """

    def __init__(self, cupy: Any, model: str, variant: Variant) -> None:
        self._cupy = cupy
        self._choosing = threading.Lock()
        sources = {"inline": cuda_source(variant)}
        if variant.last.template.shareable:
            sources["shared"] = cuda_source(variant, shares_calls=True)
        self._key = (model, sources)
        self.milliseconds: dict[str, float] | None = None
        """Each variant's time, once both have been timed on this model of GPU."""
        if len(sources) > 1 and (stored := cache.load(self._key)) is not None:
            self.milliseconds = json.loads(stored)
            sources = {self.winner: sources[self.winner]}
        self._variants = {name: _compile(cupy, source, ENTRY) for name, source in sources.items()}

    @property
    def winner(self) -> str:
        times = self.milliseconds or {"inline": 0.0}
        return min(times, key=times.__getitem__)

    def launch(self, launch: Launch, words: Any, *buffers: Any) -> None:
        if self.milliseconds is None and len(self._variants) > 1:
            target, *operands = buffers
            # Not on the real target: a reduction would count everything several times.
            spare = self._cupy.full(target.shape, 0, target.dtype)
            self._choose(launch, words, spare, *operands)
        self._run(self.winner, launch, words, *buffers)

    def _run(self, name: str, launch: Launch, *arrays: Any) -> None:
        arguments = (launch.arguments, *arrays)
        self._variants[name](launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)

    def _choose(self, *arguments: Any) -> None:
        with self._choosing:
            if self.milliseconds is not None:
                return
            best = dict.fromkeys(self._variants, math.inf)
            for name in [*self._variants] * _TIMED_RUNS:
                best[name] = min(best[name], self._milliseconds_of(name, *arguments))
            self.milliseconds = best
            cache.store(self._key, json.dumps(best).encode())

    def _milliseconds_of(self, *arguments: Any) -> float:
        cuda = self._cupy.cuda
        stream = cuda.get_current_stream()
        start = cuda.Event()
        end = cuda.Event()
        # Launches that queue up behind earlier work would show no gaps.
        stream.synchronize()
        start.record(stream)
        self._run(*arguments)
        end.record(stream)
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end))


def _compile(cupy: Any, source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name, options=OPTIONS)
    with cache.compiling():
        try:
            kernel.compile()
        except OSError:
            # CuPy checks its own cache for damage, but raises if it cannot write to it.
            with _environment("CUPY_CACHE_IN_MEMORY", "1"):
                kernel.compile()
    return kernel


def _import_cupy() -> Any:
    """Import CuPy, which at that moment chooses its cache's folder, and raises if it cannot."""
    is_first = "cupy" not in sys.modules
    with _environment("CUPY_CACHE_DIR", _cupy_cache_folder()) if is_first else nullcontext():
        import cupy
    return cupy


def _cupy_cache_folder() -> str:
    """Return the user's choice, or else our bounded cache. Failing those, it is temporary."""
    with suppress(OSError, RuntimeError):
        folder = os.environ.get("CUPY_CACHE_DIR") or str(cache.private_folder())
        Path(folder).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = tempfile.mkdtemp(prefix="chunkplan-cupy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    """Set an environment variable inside a ``with``, since CuPy has no other way to be told."""
    if (before := os.environ.get(name)) == value:
        # Another thread may have set it, and will then be the one to remove it.
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


class Stream:
    """A CUDA stream, and its copies to and from the host. One thread has it at a time.

    Arrays in pinned buffers cross the bus as they are. Others are staged in pinned memory.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.raw = cupy.cuda.Stream(non_blocking=True)
        self.buffers = BufferPool(0)
        """Like `max_staging_bytes` and `report`, it belongs to the call that has the stream."""
        self.max_staging_bytes = 0
        """Larger copies go straight from and to ordinary memory, which is slower."""
        self.report = Report()
        self._scratch: NDArray[np.uint8] | None = None
        """It stages tables and small copies side by side, so that none waits for the last."""
        self._scratch_used = 0
        self._staged_bytes = 0
        self._in_use: list[object] = []
        """What a copy may still be reading or writing. It must not be freed."""
        self._events: list[Any] = []
        self._timed: list[bool] = []
        """For each pair of events in use, whether it is around an upload."""

    def upload(self, target: Array, parts: _Parts) -> None:
        """Start copying each part to its place in `target`, a contiguous array."""
        start = time.perf_counter()
        is_staged = not all(is_pinned(part) for _, part in parts)
        if is_staged and (staging := self._staging(target.nbytes)) is not None:
            pack(staging, parts)
            parts = [(0, staging)]
        parts = [(offset, np.ascontiguousarray(part)) for offset, part in parts]
        self._in_use.append(parts)
        self.report.input_seconds += time.perf_counter() - start
        with self._timing(target.nbytes, is_upload=True):
            for offset, part in parts:
                (target.data + offset).copy_from_host_async(part.ctypes.data, part.nbytes, self.raw)

    def download(self, blocks: Array, shapes: Sequence[Shape]) -> list[NDArray[Any]]:
        """Return the corners of the first blocks of a contiguous batch, each as its own array."""
        full = blocks.shape[1:]
        block_bytes = math.prod(full) * blocks.dtype.itemsize
        if block_bytes < MIN_PINNED_BYTES:
            size = block_bytes * len(shapes)
            if (landing := self._staging(size)) is None:
                landing = np.empty(size, np.uint8)
            self._download([blocks], [landing])
            start = time.perf_counter()
            chunks = cut_out(landing.view(blocks.dtype).reshape(len(shapes), *full), shapes)
            self.report.output_seconds += time.perf_counter() - start
            return chunks
        corners = [
            self._cupy.ascontiguousarray(blocks[(number, *map(slice, shape))])
            for number, shape in enumerate(shapes)
        ]
        chunks = [self.buffers.empty(shape, blocks.dtype) for shape in shapes]
        self._download(corners, chunks)
        return chunks

    def wait(self) -> None:
        """Wait for all that is queued, and add the time of its copies to the report."""
        self.raw.synchronize()
        for number, is_upload in enumerate(self._timed):
            began, ended = self._events[2 * number : 2 * number + 2]
            seconds = float(self._cupy.cuda.get_elapsed_time(began, ended)) / 1000
            if is_upload:
                self.report.input_seconds += seconds
            else:
                self.report.output_seconds += seconds
        self._timed.clear()
        self._in_use.clear()
        self._scratch_used = 0
        self._staged_bytes = 0

    def unpin(self) -> None:
        self._scratch = None

    def _download(self, sources: Sequence[Array], targets: Sequence[NDArray[Any]]) -> None:
        self._in_use.append(targets)
        with self._timing(sum(each.nbytes for each in targets), is_upload=False):
            for source, target in zip(sources, targets, strict=True):
                source.data.copy_to_host_async(target.ctypes.data, target.nbytes, self.raw)
        self.wait()

    @contextmanager
    def _timing(self, size: int, *, is_upload: bool) -> Iterator[None]:
        """Put events around a copy, unless it is so small that they would take longer."""
        if size < MIN_PINNED_BYTES:
            yield
            return
        first = 2 * len(self._timed)
        if first == len(self._events):
            self._events += [self._cupy.cuda.Event(), self._cupy.cuda.Event()]
        self._events[first].record(self.raw)
        yield
        self._events[first + 1].record(self.raw)
        self._timed.append(is_upload)

    def _staging(self, size: int) -> NDArray[np.uint8] | None:
        """Return pinned bytes that nothing else uses until the stream is next waited for."""
        if size <= _SCRATCH_BYTES:
            return self._from_scratch(size)
        if size > self.max_staging_bytes:
            return None
        # With few sizes, the pool can reuse them.
        rounded = min(1 << (size - 1).bit_length(), self.max_staging_bytes)
        if self._staged_bytes + rounded > self.max_staging_bytes:
            self.wait()
        self._staged_bytes += rounded
        staging = self.buffers.empty((rounded,), np.uint8)
        return staging[:size] if is_pinned(staging) else None

    def _from_scratch(self, size: int) -> NDArray[np.uint8] | None:
        if self._scratch is None:
            self._scratch = _pinned(self._cupy, _SCRATCH_BYTES)
        if self._scratch is None:
            return None
        if self._scratch_used + size > _SCRATCH_BYTES:
            self.wait()
        start = self._scratch_used
        self._scratch_used += aligned(size)
        return self._scratch[start : start + size]


def pack(staging: NDArray[np.uint8], parts: _Parts) -> None:
    for offset, part in parts:
        np.ndarray(part.shape, part.dtype, staging, offset)[...] = part


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _pinned(cupy: Any, size: int) -> NDArray[np.uint8] | None:
    cuda = cupy.cuda
    try:
        # Not from CuPy's pool, which rounds up to a power of two and keeps every buffer.
        memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0)
    except cuda.runtime.CUDARuntimeError:
        return None
    return np.frombuffer(memory, np.uint8)


class Place(NamedTuple):
    """Where a kernel finds a piece: in a C-ordered array of this shape, of voxels from `start`."""

    address: int
    start: Index
    shape: Shape


class GatherTable:
    """The strided copies that make a batch: one for each piece of each block, and its padding."""

    def __init__(self, gathering: Gathering) -> None:
        self._gathering = gathering
        self.pieces: list[Piece] = []
        """The pieces that the batch reads, once each."""
        numbers: dict[tuple[int, Index], int] = {}
        volume = whole(gathering.volume)
        needed = [intersect(box, volume) for box in gathering.needed or gathering.boxes]
        sources = []
        counts = []
        for box in needed:
            pieces = gathering.pieces(box)
            counts.append(len(pieces))
            for piece in pieces:
                number = numbers.setdefault((id(piece.chunk), piece.box.start), len(numbers))
                if number == len(self.pieces):
                    self.pieces.append(piece)
                sources.append(number)
        # From here on there is a row for each copy.
        self._sources = np.array(sources, np.intp)
        self._blocks = np.repeat(np.arange(len(needed)), counts)
        held = _words([(box.start, box.stop) for box, _ in self.pieces])[self._sources]
        wanted = _words([(box.start, box.stop) for box in needed])[self._blocks]
        self._starts = np.maximum(held[:, 0], wanted[:, 0])
        self._extents = np.maximum(np.minimum(held[:, 1], wanted[:, 1]) - self._starts, 0)

    def read_boxes(self) -> list[Box]:
        """Return, for each piece, the box around all that the batch reads of it."""
        starts = _words([box.stop for box, _ in self.pieces])
        stops = _words([box.start for box, _ in self.pieces])
        np.minimum.at(starts, self._sources, self._starts)
        np.maximum.at(stops, self._sources, self._starts + self._extents)
        return list(map(Box, starts.tolist(), stops.tolist()))

    def launch(self, places: Sequence[Place]) -> tuple[Words, tuple[Shape, Shape]]:
        """Return the gather kernel's words, grid and thread block, given where each piece is."""
        gathering = self._gathering
        voxel_bytes = gathering.dtype.itemsize
        block = gathering.boxes[0].shape
        shapes = _words([place.shape for place in places])
        strides = strides_of(shapes, voxel_bytes)[self._sources]
        addresses = _words([place.address for place in places])[self._sources]
        origins = _words([place.start for place in places])[self._sources]
        addresses += ((self._starts - origins) * strides).sum(axis=1)
        block_bytes, *steps = strides_of(_words([(1, *block)]), voxel_bytes)[0].tolist()
        corners = self._starts - _words([box.start for box in gathering.boxes])[self._blocks]
        offsets = self._blocks * block_bytes + corners @ steps

        copies = np.column_stack([offsets, addresses, self._extents, strides])
        before = np.where(self._starts == 0, corners, 0)
        is_last = self._starts + self._extents == gathering.volume
        after = np.where(is_last, block - corners - self._extents, 0)
        copies = _with_padding(copies, before, after, steps, gathering.padding == "zero")

        offsets, addresses = copies[:, :2].T
        extents, strides = np.hsplit(copies[:, 2:], 2)
        widths = _widest_moves(copies, steps)
        extents[:, -1] = extents[:, -1] * voxel_bytes // widths
        strides[:, -1] = np.where(strides[:, -1], widths, 0)
        ends = extents.prod(axis=1).cumsum()
        largest = max(block_bytes * len(gathering.boxes), shapes.prod(axis=1).max() * voxel_bytes)
        opening = [largest >= _MAX_NARROW_BYTES, len(block), len(copies), *steps]
        words = np.concatenate([opening, ends, np.column_stack([widths, copies]).reshape(-1)])
        thread_blocks = -(-int(ends[-1]) // (GATHER_THREADS * MOVES_PER_THREAD))
        return words, ((thread_blocks, 1, 1), (GATHER_THREADS, 1, 1))


def _with_padding(
    copies: Words, before: Words, after: Words, steps: Sequence[int], pads_zeros: bool
) -> Words:
    """Add copies that repeat each copy's faces, `before` and `after` times on each axis.

    A copy is its target's offset, its source's address, its extents and its source's strides.
    """
    for axis, step in enumerate(steps):
        if not (before[:, axis].any() or after[:, axis].any()):
            continue
        extent = 2 + axis
        stride = extent + len(steps)
        first = np.flatnonzero(before[:, axis])
        last = np.flatnonzero(after[:, axis])
        low = copies[first]
        low[:, extent] = before[first, axis]
        low[:, 0] -= low[:, extent] * step
        high = copies[last]
        high[:, 0] += high[:, extent] * step
        high[:, 1] += (high[:, extent] - 1) * high[:, stride]
        high[:, extent] = after[last, axis]
        faces = np.concatenate([low, high])
        faces[:, stride] = 0
        if pads_zeros:
            faces[:, 1] = 0
        copies = np.concatenate([copies, faces])
        before = np.concatenate([before, before[first], before[last]])
        after = np.concatenate([after, after[first], after[last]])
    return copies


def _widest_moves(copies: Words, steps: Sequence[int]) -> Words:
    """Return, for each copy, the bytes that its addresses and its rows are all multiples of."""
    extents, strides = np.hsplit(copies[:, 2:], 2)
    voxel_bytes = steps[-1]
    between_rows = np.where(extents > 1, strides | _words(steps), 0)[:, :-1]
    bits = copies[:, 0] | copies[:, 1] | extents[:, -1] * voxel_bytes | MAX_MOVE_BYTES
    bits |= np.bitwise_or.reduce(between_rows, axis=1)
    repeats_a_voxel = (strides[:, -1] == 0) & (copies[:, 1] != 0)
    return np.where(repeats_a_voxel, voxel_bytes, bits & -bits)


def strides_of(shapes: Words, voxel_bytes: int) -> Words:
    """Return the strides in bytes of C-ordered arrays of these shapes."""
    strides = np.full(shapes.shape, voxel_bytes, np.int64)
    strides[:, :-1] *= shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def _words(values: object) -> Words:
    return np.array(values, np.int64)


def flat_geometry(threads: int, blocks: int = 1) -> tuple[Shape, Shape]:
    """Return a grid and a thread block with `threads` along x for each of `blocks` along z."""
    across = min(-(-threads // _THREADS), _MAX_THREAD_BLOCKS)
    return (across, 1, min(blocks, _MAX_THREAD_BLOCKS // across)), (_THREADS, 1, 1)
