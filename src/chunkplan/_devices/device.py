"""What every device does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from numpy.typing import DTypeLike, NDArray

from chunkplan._devices.blocks import Array, Borders, Chunk, Gathering
from chunkplan._devices.buffers import BufferPool
from chunkplan._grid import Shape
from chunkplan._kernels import cache
from chunkplan._kernels.ir import DType
from chunkplan._kernels.program import Program
from chunkplan._kernels.template import Template

_T = TypeVar("_T")
_MAX_SHAPES_KEPT = 64


class Retry(Exception):
    """A call failed through no fault of its blocks, and something has changed so that it won't."""


class Buffer(NamedTuple):
    shape: Shape
    dtype: DType
    fill: int | None = None

    def allocate(self, xp: Any) -> Array:
        if self.fill is None:
            return xp.empty(self.shape, self.dtype)
        return xp.full(self.shape, self.fill, self.dtype)


@dataclass(slots=True)
class Report:
    """What a call says of itself, filled in as it runs."""

    device: str = "cpu"
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Those for which its own thread had a core."""
    input_seconds: float = 0.0
    output_seconds: float = 0.0
    setup_seconds: float = 0.0
    """Waiting for a device or a compile, or timing alternatives: no part of the call's cost."""
    compile_seconds: float = 0.0
    """What its kernels took to build, on whichever thread. Only their first call reports it."""


class Device(ABC):
    name: str
    xp: Any
    """The array module: numpy or cupy."""

    def is_ready(self, program: Program) -> bool:
        """Whether running it would compile or load nothing. It never waits."""
        return all(cache.ready(self._key(each.template)) for each in program.passes)

    def claim_compile_seconds(self, program: Program) -> float:
        return sum(cache.claim_seconds(self._key(each.template)) for each in program.passes)

    @abstractmethod
    def prepare(self, program: Program) -> None:
        """Compile or load its kernels."""

    @abstractmethod
    def shared_calls(self, template: Template) -> str:
        """How a template's shareable helpers are emitted here. It never waits."""

    @abstractmethod
    def run(self, program: Program, blocks: Array) -> Array:
        """The result for a batch of blocks that lie inside the volume, less the halo."""

    def _key(self, template: Template) -> Hashable:
        return self, template.key

    def _laid_out(self, program: Program, given: Shape, work_out: Callable[[], _T]) -> _T:
        """What this device has to work out once for each shape of batch."""
        known: _T | None = program.launches.get((self, given))
        if known is None:
            if len(program.launches) >= _MAX_SHAPES_KEPT:
                program.launches.clear()
            known = program.launches[self, given] = work_out()
        return known


class Session(ABC):
    """One call's use of a device, on the thread that runs the call."""

    device: Device
    report: Report
    buffers: BufferPool

    @property
    @abstractmethod
    def host(self) -> Session:
        """The same call, for a step that runs on the CPU."""

    def empty(self, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
        """An array on the host, from the engine's pool."""
        return self.buffers.empty(shape, dtype)

    @abstractmethod
    def take(self, blocks: Array | Gathering) -> Array:
        """The blocks on this device, copied only if they are elsewhere."""

    @abstractmethod
    def read(self, blocks: Array | Gathering) -> Array:
        """Like `take`, but it may be a view of a held piece, which must not be written to."""

    @abstractmethod
    def table(self, words: NDArray[Any]) -> Array:
        """A kernel's small table on this device."""

    @abstractmethod
    def to_host(self, blocks: Array | Gathering) -> NDArray[Any]: ...

    @abstractmethod
    def run(
        self,
        program: Program,
        blocks: Array | Gathering,
        borders: Borders,
        others: Sequence[Gathering] = (),
    ) -> Array:
        """The result for the boxes of `borders`, from blocks that have their margins."""

    @abstractmethod
    def pad(self, blocks: Array, borders: Borders) -> None:
        """Overwrite the part of each contiguous block that is outside the volume."""

    @abstractmethod
    def split(
        self, blocks: Array, shapes: Sequence[Shape], *, is_ours: bool, to_host: bool, stays: bool
    ) -> Sequence[Chunk]:
        """The first blocks, cropped to `shapes`, as chunks.

        `is_ours` says that no op may still own `blocks`. `stays` says that the next stage will
        want them on this device, and `to_host` that something will want them on the host.
        """
