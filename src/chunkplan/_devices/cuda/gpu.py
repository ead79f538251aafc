"""A GPU as one engine has it: its share of the memory, and the calls that it runs there."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from chunkplan._devices.blocks import Borders, Gathering, Piece
from chunkplan._devices.buffers import BufferPool
from chunkplan._devices.cuda.device import Cuda
from chunkplan._devices.cuda.session import CudaSession, Limits
from chunkplan._devices.cuda.tier import Bus, Tier
from chunkplan._devices.device import Report, Session
from chunkplan._errors import DeviceError
from chunkplan._grid import Box
from chunkplan._kernels.algebra import apply
from chunkplan._kernels.image import Image, combined
from chunkplan._kernels.ir import UINT8, Node
from chunkplan._kernels.program import Program

_T = TypeVar("_T")

STREAMS = 3
"""Calls at once: one can upload and one download while the third computes."""

# Of the memory that is free at the start. The rest is left to the window and to users' ops.
_TIER_SHARE = 3
_CALL_SHARE = 12
_POOL_SHARE = 3
# Of the engine's budget, for each stream.
_STAGING_SHARE = 16


class Gpu:
    def __init__(self, cuda: Cuda, buffers: BufferPool, budget_bytes: int) -> None:
        self.cuda = cuda
        self._budget_bytes = budget_bytes
        self.bus = Bus(cuda, buffers, budget_bytes // _STAGING_SHARE)
        self.tier = Tier()
        self._free_bytes = self._usable_bytes = cuda.free_bytes()
        self._is_closed = False

    @property
    def held_bytes(self) -> int:
        return self.tier.held_bytes

    @property
    def call_bytes(self) -> int:
        """What a call should keep to, if its size is ours to choose."""
        return self._usable_bytes // _CALL_SHARE

    def probe(self) -> None:
        """Run real kernels, since a device can be present while compiling fails."""
        source, voxels = Image(UINT8), np.arange(1, 4, dtype=np.uint8)
        program, boxes = Program(source, combined(_square, source), (1,)), [Box((-1,), (4,))]
        pieces = [Piece(Box((0,), (3,)), voxels)]
        gathering = Gathering(boxes, (3,), lambda _: pieces, "zero", (1, 5), UINT8)

        def squares(session: Session) -> object:
            blocks = session.run(program, gathering, borders := Borders(boxes, (3,), "edge"))
            session.pad(blocks, borders)
            return session.to_host(blocks).tolist()

        if self.run(squares, Report()) != [[1, 1, 4, 9, 9]]:
            raise DeviceError("a test kernel gave a wrong result")
        self.bus = Bus(self.cuda, self.bus.buffers, self.bus.max_staging_bytes)
        self.tier = Tier()

    def run(self, work: Callable[[Session], _T], report: Report) -> _T:
        with self.bus.stream(report) as stream:
            pool = self.cuda.xp.get_default_memory_pool()
            self._usable_bytes = min(self._free_bytes, pool.get_limit() or self._free_bytes)
            # Neither the window nor another library can take memory that lies idle in the pool.
            if pool.free_bytes() > self._free_bytes // _POOL_SHARE:
                pool.free_all_blocks()
            tier_bytes = min(self._budget_bytes, self._usable_bytes // _TIER_SHARE)
            limits = Limits(tier_bytes, self.call_bytes)
            session = CudaSession(self.bus, stream, self.tier, limits)
            result = work(session)
        while session.new_slabs:
            self.tier.add(session.new_slabs.pop(0))
        del session
        if self._is_closed:
            self.close()
        self.tier.evict_down_to(tier_bytes)
        self.bus.buffers.expire()
        return result

    def set_budget(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.bus.max_staging_bytes = budget_bytes // _STAGING_SHARE
        self.tier.evict_down_to(budget_bytes)

    def evict_all(self) -> bool:
        """False if nothing was held."""
        had_some = self.held_bytes > 0
        self.tier.evict_down_to(0)
        return had_some

    def close(self) -> None:
        self._is_closed = True
        self.tier.evict_down_to(0, spills=False)
        self.cuda.give_back()


def _square(x: Node) -> Node:
    return apply("mul", x, x)
