"""The demo's op: a small convolutional network that finds the nuclei of ``synthetic://cells``.

Activations are whole numbers to 255, and weights whole 64ths. Every sum is then exact in float32,
so the result depends on no batch size and no order of adding. `tests/support/train_nuclei.py`
makes the weights.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chunkplan._devices import device_of
from chunkplan._graph.op import Op, Site, with_state
from chunkplan._grid import ArrayInfo, Box
from chunkplan.ops._fields import Usual

WEIGHTS_FILE = Path(__file__).with_name("_nuclei.npz")
# Each level has weights of its own. From the last one on, only the density of nuclei shows.
LEVELS = 5
LAYERS = 3
# A square of pixels this wide is the channels of one position, going in and coming out.
PATCH = 4
HALO = LAYERS * PATCH
WEIGHT_UNIT = 1 / 64
# The last layer's 0 to 255 stand for log odds of -8 to 8, rounded down.
_LOG_ODDS = (np.arange(256) + 0.5 - 128) / 16


class FindNuclei(Op):
    """Give the chance, from 0 to 255, that a voxel is in a nucleus. It knows only the demo's."""

    name = "find_nuclei"
    block = (1, 64, 64)
    halo = (0, HALO, HALO)
    device = "any"
    # It was trained on every level, and gives the nuclei's share where they are under a voxel.
    any_level = True
    _level: ClassVar[int] = 0

    sensitivity: Annotated[float, Usual(-4, 4)] = Field(
        default=0, ge=-8, le=8, description="Added to the log odds; more finds fainter nuclei"
    )
    max_batch: Annotated[int, Usual(1, 64)] = Field(
        default=64, ge=1, le=1024, description="The most blocks per call; 1 turns batching off"
    )

    @property
    def batch(self) -> int:  # type: ignore[override]
        return self.max_batch

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        return replace(info, dtype=np.dtype(np.uint8), kind="image")

    def cache_token(self) -> object:
        return _checksum()

    def apply_batch(self, blocks: Any, boxes: Sequence[Box], *_: Any, **others: Any) -> Any:
        xp = device_of(blocks).xp
        grid = _into_patches(_as_activations(xp.nan_to_num(blocks.astype(np.float32)), xp))
        for kernel, bias in _layers_at(self._level):
            grid = _as_activations(_convolved(grid, xp.asarray(kernel)) + xp.asarray(bias), xp)
        chances = np.rint(255 / (1 + np.exp(-_LOG_ODDS - self.sensitivity))).astype(np.uint8)
        return xp.asarray(chances).take(_from_patches(grid.astype(np.uint8)))

    def op_at(self, site: Site) -> Self:
        level = round(math.log2(site.info.voxel_size[-1] / site.finest.voxel_size[-1]))
        return with_state(self, _level=min(level, LEVELS - 1))


@functools.cache
def _layers_at(level: int) -> list[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """Return each layer's ``(3, 3, in, out)`` kernel and its bias."""
    with np.load(WEIGHTS_FILE) as stored:
        return [
            (kernel.astype(np.float32) * np.float32(WEIGHT_UNIT), bias.astype(np.float32))
            for kernel, bias in zip(stored["kernels"][level], stored["biases"][level], strict=True)
        ]


@functools.cache
def _checksum() -> str:
    return hashlib.sha256(WEIGHTS_FILE.read_bytes()).hexdigest()


def _convolved(grid: Any, kernel: Any) -> Any:
    """Convolve ``(n, y, x, in)`` to ``(n, y - 2, x - 2, out)``, with a matrix product per tap."""
    total = grid[:, :-2, :-2] @ kernel[0, 0]
    _, height, width, _ = total.shape
    for y, x in list(np.ndindex(3, 3))[1:]:
        total += grid[:, y : y + height, x : x + width] @ kernel[y, x]
    return total


def _as_activations(values: Any, xp: Any) -> Any:
    return xp.floor(values.clip(0, 255, out=values), out=values)


def _into_patches(blocks: Any) -> Any:
    rows, columns = (side // PATCH for side in blocks.shape[-2:])
    split = blocks.reshape(-1, rows, PATCH, columns, PATCH)
    return split.swapaxes(2, 3).reshape(-1, rows, columns, PATCH**2)


def _from_patches(grid: Any) -> Any:
    count, rows, columns, _ = grid.shape
    split = grid.reshape(count, rows, columns, PATCH, PATCH)
    return split.swapaxes(2, 3).reshape(count, 1, rows * PATCH, columns * PATCH)
