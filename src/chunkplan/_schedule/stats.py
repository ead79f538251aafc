"""Statistics: the snapshots that users see, and the counters that they are taken from."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from chunkplan._public import Public
from chunkplan._schedule.claims import Call
from chunkplan._schedule.costs import LinearFit

INTERVAL_SECONDS = 0.5
INTERVALS_KEPT = 120
CALLS_KEPT = 100
# A call that had a core for this fraction of its time waited for nothing.
_BUSY_FRACTION = 0.9

_K = TypeVar("_K")
_V = TypeVar("_V")


class Times(NamedTuple):
    """Where the time of some calls went, in seconds summed over the calls.

    Attributes
    ----------
    queue : float
        From when a call's blocks were ready, on average, until it could start work. It includes
        waiting for a compile.
    input : float
        Reading storage, gathering blocks on the host, and uploading.
    compute : float
        The ops. On a GPU it includes gathering.
    output : float
        Downloading, and cutting the result into chunks.
    """

    queue: float = 0.0
    input: float = 0.0
    compute: float = 0.0
    output: float = 0.0


class TimedCall(NamedTuple):
    """A call's size, with any padding, and its seconds of input, compute and output."""

    size: int
    seconds: float


@dataclass(frozen=True)
class StageStats(Public):
    """What an engine has done for one stage, over all levels and tilings.

    Attributes
    ----------
    calls, blocks : int
        Finished calls and the blocks in them, calls that raised included and padding not.
    batch_sizes : dict
        The number of calls of each size. Like every dict here, it is read-only.
    queued, running : int
        Chunks now waiting, for input or for a slot, and chunks now in a call.
    dropped : int
        Chunks given up because nothing wanted them any more.
    failed : int
        Chunks that raised, or whose input did.
    times : Times
    times_by_size : dict
        `Times` for each key of `batch_sizes`.
    compile_seconds : float
        Compiling or loading the kernels that this stage was the first to run.
    padded_blocks : int
        Blocks that only filled a bucket.
    halo_overhead : float
        Voxels of halo for each voxel of a block's result.
    unwanted_blocks, unwanted_seconds : int, float
        Blocks that nothing wanted any more when their call ended, and their share of its time.
    device : str or None
        Of the latest call.
    cost : (float, float) or None
        Seconds per call and per block, declared or fitted, for the latest call's device and
        shape of block. A fit needs calls of two sizes.
    saved_seconds : float or None
        What its blocks would have cost at one to a call, less the time that their calls took,
        padding included. It is negative where batching lost time, and None until a cost is known.
    """

    __all__ = (
        "batch_sizes",
        "blocks",
        "calls",
        "compile_seconds",
        "cost",
        "device",
        "dropped",
        "failed",
        "halo_overhead",
        "mean_batch",
        "padded_blocks",
        "padding_waste",
        "queued",
        "running",
        "saved_seconds",
        "seconds",
        "times",
        "times_by_size",
        "unwanted_blocks",
        "unwanted_seconds",
    )

    calls: int
    blocks: int
    batch_sizes: FrozenDict[int, int]
    queued: int
    running: int
    dropped: int
    failed: int
    times: Times
    times_by_size: FrozenDict[int, Times]
    compile_seconds: float
    padded_blocks: int
    halo_overhead: float
    unwanted_blocks: int
    unwanted_seconds: float
    device: str | None
    cost: tuple[float, float] | None
    saved_seconds: float | None
    is_cost_declared: bool = field(repr=False)
    recent_calls: tuple[TimedCall, ...] = field(repr=False)
    """The latest calls on the device and shape of block that `cost` is for, oldest first."""
    blocks_by_interval: FrozenDict[int, float] = field(repr=False)
    """The blocks done in each interval that had any, by its number on the scheduler's clock."""

    @property
    def mean_batch(self) -> float:
        """Blocks per call; 0 before the first call."""
        return self.blocks / self.calls if self.calls else 0.0

    @property
    def seconds(self) -> float:
        """Input, compute and output together."""
        return self.times.input + self.times.compute + self.times.output

    @property
    def padding_waste(self) -> float:
        """The share of all blocks run that were padding."""
        return self.padded_blocks / (self.blocks + self.padded_blocks) if self.calls else 0.0


@dataclass(frozen=True)
class EngineStats:
    """An engine's memory and work.

    Attributes
    ----------
    held_bytes : int
        The chunks in the cache.
    peak_bytes : int
        The most that held chunks and running calls have taken together.
    jobs : int
        Chunks waiting to be computed, or running.
    compiles : int
        Kernels that the process has compiled since the engine was made. CPU kernels found on
        disk do not count.
    device_bytes : int
        What is kept on the GPU between calls.
    uploaded_bytes, downloaded_bytes : int
        Voxels copied to and from the GPU.
    notices : tuple of str
        Each time that work moved from the GPU to the CPU, and why.
    """

    budget_bytes: int
    held_bytes: int
    peak_bytes: int
    evictions: int
    jobs: int
    compiles: int
    device_bytes: int
    uploaded_bytes: int
    downloaded_bytes: int
    notices: tuple[str, ...]


class FrozenDict(dict[_K, _V]):
    """A dict that cannot be changed. Unlike a `MappingProxyType`, it prints and pickles as one."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a snapshot cannot be changed; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[_K, _V]]]:
        return FrozenDict, (dict(self),)


class Counters:
    """Running totals for one stage, over all levels and tilings. `StageStats` explains them."""

    def __init__(self) -> None:
        self.dropped = 0
        self.failed = 0
        self._batch_sizes: Counter[int] = Counter()
        self._times_by_size: dict[int, Times] = {}
        self._compile_seconds = 0.0
        self._padded_blocks = 0
        self._halo_voxels = 0.0
        self._result_voxels = 0
        self._unwanted_blocks = 0
        self._unwanted_seconds = 0.0
        self._device: str | None = None
        self._cost: tuple[float, float] | None = None
        self._is_cost_declared = False
        self._kind = 0
        """The kind of the latest call. Calls of one kind share a cost."""
        self._calls: deque[tuple[int, TimedCall]] = deque(maxlen=CALLS_KEPT)
        self._savings: dict[int, Saving] = {}
        self._throughput = Throughput()

    def record(self, call: Call, cost: tuple[float, float] | None) -> None:
        """Count a call that has ended, in whatever way."""
        stage = call.stage
        report = call.batch.report
        blocks = call.blocks
        seconds = report.seconds - report.setup_seconds
        calls = call.op_calls
        size = blocks // calls
        queue = call.started_at - sum(job.ready_at for job in call.jobs) / len(call.jobs)
        times = Times(
            queue=calls * max(queue, 0.0) + report.setup_seconds,
            input=report.input_seconds,
            compute=max(seconds - report.input_seconds - report.output_seconds, 0.0),
            output=report.output_seconds,
        )
        self._batch_sizes[size] += calls
        self._times_by_size[size] = _total([times, self._times_by_size.get(size, Times())])
        self._compile_seconds += report.compile_seconds
        self._padded_blocks += call.padded_size * calls - blocks
        voxels = blocks * math.prod(stage.grid.chunks)
        self._halo_voxels += voxels * stage.work.halo_share(call.jobs[0].span)
        self._result_voxels += voxels
        unwanted = min(sum(job.size for job in call.jobs if not job.claims), blocks)
        self._unwanted_blocks += unwanted
        self._unwanted_seconds += seconds * unwanted / blocks
        self._device = report.device
        self._cost = cost
        self._is_cost_declared = stage.work.cost is not None
        self._kind = kind = hash((stage.cost_key, report.device))
        ended_at = call.started_at + report.seconds
        self._throughput.add(blocks, ended_at - seconds, ended_at)
        if call.was_told_to_stop:
            return
        timed = TimedCall(call.padded_size, seconds / calls)
        self._calls.append((kind, timed))
        if not call.has_raised:
            if kind not in self._savings:
                self._savings[kind] = Saving(cost if self._is_cost_declared else None)
            is_warm = call.is_warm and not report.compile_seconds
            cpu_seconds = min(report.cpu_seconds / calls, timed.seconds)
            self._savings[kind].add(timed.size, blocks, timed.seconds, cpu_seconds, is_warm=is_warm)

    def snapshot(self, queued: int, running: int) -> StageStats:
        """Return the totals, with the given numbers of chunks that wait and that run."""
        saved = [each.seconds for each in self._savings.values() if each.seconds is not None]
        return StageStats(
            calls=self._batch_sizes.total(),
            blocks=sum(size * calls for size, calls in self._batch_sizes.items()),
            batch_sizes=FrozenDict(sorted(self._batch_sizes.items())),
            queued=queued,
            running=running,
            dropped=self.dropped,
            failed=self.failed,
            times=_total(self._times_by_size.values()),
            times_by_size=FrozenDict(sorted(self._times_by_size.items())),
            compile_seconds=self._compile_seconds,
            padded_blocks=self._padded_blocks,
            halo_overhead=self._halo_voxels / max(self._result_voxels, 1),
            unwanted_blocks=self._unwanted_blocks,
            unwanted_seconds=self._unwanted_seconds,
            device=self._device,
            cost=self._cost,
            saved_seconds=sum(saved) if saved else None,
            is_cost_declared=self._is_cost_declared,
            recent_calls=tuple(call for kind, call in self._calls if kind == self._kind),
            blocks_by_interval=FrozenDict(self._throughput.blocks_by_interval),
        )


def _total(times: Iterable[Times]) -> Times:
    return Times(*map(sum, zip(*times, strict=True)))


class Throughput:
    """The blocks that a stage finished in each of the latest intervals."""

    def __init__(self) -> None:
        self.blocks_by_interval: dict[int, float] = {}

    def add(self, count: int, started_at: float, ended_at: float) -> None:
        """Spread a call's blocks over its time, or a slow op would show as spikes."""
        done = self.blocks_by_interval
        start = started_at / INTERVAL_SECONDS
        end = ended_at / INTERVAL_SECONDS
        first = math.floor(start)
        last = math.ceil(end) - 1
        if first >= last:
            done[first] = done.get(first, 0.0) + count
        else:
            for number in range(max(first, last + 1 - INTERVALS_KEPT), last + 1):
                share = (min(end, number + 1) - max(start, number)) / (end - start)
                done[number] = done.get(number, 0.0) + count * share
        if len(done) > 2 * INTERVALS_KEPT:
            oldest = max(done) + 1 - INTERVALS_KEPT
            self.blocks_by_interval = {n: blocks for n, blocks in done.items() if n >= oldest}


class Saving:
    """The time that batching saved against one block a call, for calls that share a cost.

    Beside a window, most of a call can be waits for the GIL or a core, which would pass for
    overhead. So work that is seen to compute on its own thread is timed by that thread's clock.
    """

    def __init__(self, declared: tuple[float, float] | None) -> None:
        self._declared = declared
        self._wall = _SavingByClock()
        self._cpu = _SavingByClock()
        self._batched_blocks = 0
        self._is_cpu_bound = False

    @property
    def seconds(self) -> float | None:
        if self._declared is not None:
            return self._batched_blocks * sum(self._declared) - self._wall.batched_seconds
        return (self._cpu if self._is_cpu_bound else self._wall).saved(self._batched_blocks)

    def add(
        self, size: int, blocks: int, seconds: float, cpu_seconds: float, *, is_warm: bool
    ) -> None:
        """Count a call of `size` blocks with its padding, and of `blocks` without."""
        self._batched_blocks += blocks * (size > 1)
        self._is_cpu_bound |= is_warm and cpu_seconds > _BUSY_FRACTION * seconds
        self._wall.add(size, seconds, is_warm=is_warm)
        self._cpu.add(size, cpu_seconds, is_warm=is_warm)


class _SavingByClock:
    def __init__(self) -> None:
        # The scheduler's fit follows the latest calls, and so swings too far to price all blocks.
        self._fit = LinearFit(counts_all=True)
        self.batched_seconds = 0.0
        self._fastest_call = math.inf
        self._fastest_block = math.inf

    def add(self, size: int, seconds: float, *, is_warm: bool) -> None:
        self.batched_seconds += seconds * (size > 1)
        if is_warm:
            self._fit.add(size, seconds)
            self._fastest_call = min(self._fastest_call, max(seconds, 1e-9))
            self._fastest_block = min(self._fastest_block, max(seconds, 1e-9) / size)

    def saved(self, blocks: int) -> float | None:
        if not self._fit.is_resolved:
            return None
        # The calls that waited least bound the gain, since a call of one block takes no longer
        # than the fastest of any size.
        at_most = self.batched_seconds * self._fastest_call / self._fastest_block
        return min(blocks * self._fit.cost.of(1), at_most) - self.batched_seconds
