"""A neural network from an ONNX file as an op: the shape of its blocks, and how they are run."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from pydantic import Field

from chunkplan._errors import InputError
from chunkplan._graph.geometry import channel_regrid
from chunkplan._graph.op import Op, Site, check_real, with_state
from chunkplan._grid import ArrayInfo, Box, Kind, Shape
from chunkplan._grid.info import channel_count, per_axis, spatial_axes
from chunkplan._wording import size_text
from chunkplan.ops._fields import Hint, Level, Usual
from chunkplan.ops._network import Network, load

_Margin = Annotated[int, Field(ge=0), Usual(0, 64)]
_Count = Annotated[int, Field(ge=1), Usual(1, 32)]
_Side = Annotated[int, Field(ge=1), Usual(16, 512, is_log=True)]

# The side of a block, by the number of axes that the network takes.
_USUAL_SIDE = {1: 4096, 2: 256, 3: 64}
# The most input voxels in one run of aligned blocks. Its activations take many times that.
_MAX_RUN_VOXELS = 2**22
# A float32, and as much again for what is kept for later layers.
_BYTES_PER_NUMBER = 8
# The block keeps this share of a fixed size. A halo that would leave less is cut to it as well.
_MIN_BLOCK_SHARE = 1 / 4
_KINDS: dict[str, Kind] = {"b": "mask", "i": "label", "u": "label"}


class _Absent:
    """A descriptor that makes an inherited attribute seem not to exist."""

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError


class _Unsettled(Op):
    """A base that hides some of `Op`'s settings, so that pydantic lets them become fields."""

    if not TYPE_CHECKING:
        halo = block = overlap = batch = _Absent()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Put such fields where they are written. They would come first, where `Op` has them."""
        super().__pydantic_init_subclass__(**kwargs)
        own = cls.__mro__[: cls.__mro__.index(_Unsettled)][::-1]
        written = (name for each in own for name in inspect.get_annotations(each))
        for name in filter(cls.model_fields.__contains__, dict.fromkeys(written)):
            cls.model_fields[name] = cls.model_fields.pop(name)


class _Layout(NamedTuple):
    """How a model meets its input at one level. The sizes are for the network's own axes."""

    axes: tuple[str, ...]
    """All axes of the input."""
    halo: Shape
    stride: Shape
    lengths: Shape | None
    """The volume's lengths, if blocks are aligned to the network's pooling."""


class Model(_Unsettled):
    """Run an ONNX network that takes and gives ``(batch, channel, *space)``.

    A 2D network goes over a volume plane by plane. Sizes are for the network's own axes.

    Parameters
    ----------
    path : str or path
    halo : int or tuple, optional
        The context that it needs on each side. It may return that or leave it out. By default it
        is found from the network, and blocks are aligned to its pooling.
    block : int or tuple, optional
        The chunk shape. By default, what its fixed size leaves after the halo and the overlap.
    channels : int, optional
        How many it gives, if the file does not say. One channel gets no axis.
    overlap : int or tuple, default 0
        Further voxels on each side, over which neighbouring blocks are blended.
    batch : int, default 8
        The most blocks per call, unless the file fixes that.
    stride : int or tuple, default 1
        The input's voxels per voxel of the result. `block` and `overlap` count the result's.
    kind : {"image", "label", "mask"}, optional
        By default floats are an image, integers labels and booleans a mask.
    level : int or None, default 0
        The level that it was trained for. None runs it at every level.
    """

    name = "model"
    mixes_channels = True
    any_level = True
    # `op_loaded` and `op_at` set these in the copies that they make.
    _kept: ClassVar[Network | None] = None
    _device: ClassVar[str] = "auto"
    _layout: ClassVar[_Layout | None] = None
    path: Path = Field(kw_only=False, description="An .onnx file")
    halo: _Margin | tuple[_Margin, ...] | None = Field(  # type: ignore[misc]
        default=None, kw_only=False, description="The context on each side; empty to find it"
    )
    block: _Side | tuple[_Side, ...] | None = Field(  # type: ignore[misc]
        default=None, kw_only=False, description="The chunk shape; empty for the usual"
    )
    channels: Annotated[_Count | None, Hint.RARE] = Field(
        default=None, kw_only=True, description="How many it gives; empty to ask the file"
    )
    overlap: _Margin | tuple[_Margin, ...] = Field(  # type: ignore[misc]
        default=0, kw_only=True, description="Blend neighbouring blocks over this many voxels"
    )
    batch: _Count = Field(  # type: ignore[misc]
        default=8, kw_only=True, description="The most blocks per call"
    )
    stride: _Count | tuple[_Count, ...] = Field(
        default=1, kw_only=True, description="Voxels of the input per voxel of the result"
    )
    kind: Kind | None = Field(
        default=None, kw_only=True, description="image, label or mask; empty to go by the dtype"
    )
    level: Level = Field(
        default=0, kw_only=True, description="The level that it was trained for; empty for all"
    )

    @property
    def pinned_level(self) -> int | None:
        return self.level

    @property
    def buckets(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(filter(None, self.op_network.takes.shape[:1]))

    def cache_token(self) -> object:
        return self.op_network.checksum

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        dtype = self.op_network.gives.dtype
        count = self._channel_count
        strides = (1,) * (len(spatial_axes(info.axes)) - self.op_network.ndim)
        strides += self._on_own_axes("stride", self.stride, len(strides), 1)
        factors = per_axis(strides, info.axes, 1, f"{self.name}'s stride")
        gives = channel_regrid(info, count if count > 1 else None, factors).result_info(info, count)
        return replace(gives, dtype=dtype, kind=self.kind or _KINDS.get(dtype.kind, "image"))

    def apply_batch(self, blocks: Any, boxes: Sequence[Box], *_: Any, **others: Any) -> Any:
        count = self._channel_count
        if (layout := self._layout) is None:
            raise InputError(f"{self.name} cannot take these blocks alone; use a Pipeline")
        # The network's axes go last, after c. All that is before them makes up its batch.
        axes = layout.axes
        space = [letter for letter in axes if letter in "zyx"][-self.op_network.ndim :]
        if "c" not in axes:
            axes = ("c", *axes)
            blocks = np.expand_dims(blocks, 1)
        own = [1 + axes.index(each) for each in ("c", *space)]
        last = range(-1 - len(space), 0)
        moved = np.moveaxis(blocks, own, last)
        outer = moved.shape[: last.start]
        batch = moved.reshape(math.prod(outer), *moved.shape[last.start :])
        if layout.lengths is None:
            result = _cropped(self._run(batch), batch.shape[2:], layout)
        else:
            corners = [[box.start[layout.axes.index(each)] for each in space] for box in boxes]
            starts = np.repeat(corners, len(batch) // len(boxes), 0)
            result = self._run_aligned(batch, starts, layout, layout.lengths)
        result = np.moveaxis(result.reshape(outer + result.shape[1:]), last, own)
        return result if count > 1 else result.squeeze(own[0])

    def _run(self, batch: Any) -> Any:
        result = self.op_network.run(batch, self._device)
        count = self._channel_count
        if result.shape[:2] != (len(batch), count) or result.ndim != batch.ndim:
            raise InputError(
                f"the network gave {result.shape} for {batch.shape}, where {count} channel(s) "
                "were expected; set channels"
            )
        return result

    def _run_aligned(self, batch: Any, starts: Any, layout: _Layout, lengths: Shape) -> Any:
        """Give what one run on the whole volume would: on its pooling's grid, with its borders."""
        network = self.op_network
        halo = np.array(layout.halo)
        stride = np.array(layout.stride)
        period = np.array(network.field.period)
        sides = batch.shape[2:] - 2 * halo
        result = np.zeros((len(batch), self._channel_count, *sides // stride), network.gives.dtype)
        # Each has a row for each block. The window is what the network gets of it.
        origins = starts + halo
        first = np.clip(origins, 0, np.subtract(lengths, 1))
        last = np.clip(origins + sides, first + 1, lengths)
        begins = np.maximum(first // period * period - _up(network.field.halo, period), 0)
        ends = _up(last, period) + _up(network.field.halo, period)
        rows_by_shapes = defaultdict(list)
        for row, (begin, end) in enumerate(zip(begins, ends, strict=True)):
            shapes = (np.minimum(end, each) - begin for each in (lengths, _up(lengths, period)))
            rows_by_shapes[*(tuple(each.tolist()) for each in shapes)].append(row)
        for (exact, even), rows in rows_by_shapes.items():
            count = max(_MAX_RUN_VOXELS // math.prod(even), 1)
            for some in (rows[at : at + count] for at in range(0, len(rows), count)):
                windows = [batch[r, :, *_slices(begins[r] - starts[r], even)] for r in some]
                results = self._run_windows(windows, exact, layout.stride)
                for row, given in zip(some, results, strict=False):
                    shape = -((first[row] - last[row]) // stride)
                    part = given[:, *_slices((first[row] - begins[row]) // stride, shape)]
                    place = _slices((first[row] - origins[row]) // stride, shape)
                    result[row][:, *place] = part
        return result

    def _run_windows(self, windows: list[Any], exact: Shape, stride: Shape) -> Any:
        """Run windows that pool evenly, cut to `exact` at the volume's end if the network can."""
        network = self.op_network
        batch = np.stack(windows + windows[-1:] * (-len(windows) % (network.takes.shape[0] or 1)))

        def fits(result: Any, shape: Shape) -> bool:
            return all(
                m == -(-n // s) for m, n, s in zip(result.shape[2:], shape, stride, strict=True)
            )

        if exact != batch.shape[2:] and not network.field.stretches:
            try:
                if fits(result := self._run(batch[:, :, *map(slice, exact)]), exact):
                    return result
            except Exception as error:
                # Most networks fail, where a level does not match the one that it is joined to.
                if not type(error).__module__.startswith("onnxruntime"):
                    raise
        if not fits(result := self._run(batch), batch.shape[2:]):
            raise InputError(
                f"the network turns {batch.shape[2:]} voxels into {result.shape[2:]}; say whether "
                "by a stride or by leaving out a halo"
            )
        return result

    @property
    def op_network(self) -> Network:
        return self._kept or load(self.path)

    @property
    def _channel_count(self) -> int:
        declared = self.op_network.channels
        if declared and self.channels not in (None, declared):
            raise InputError(f"{self.path} gives {declared} channel(s), not {self.channels}")
        return declared or self.channels or 1

    def op_loaded(self, device: str) -> Self:
        network = self.op_network
        loaded = self.model_copy(update={"batch": network.takes.shape[0] or self.batch})
        return with_state(loaded, _kept=network, _device=device)

    def op_at(self, site: Site) -> Self:
        """Return the model with its sizes spelled out for each spatial axis of the volume."""
        info = site.info
        network = self.op_network
        if network.takes.dtype.kind != "c":
            check_real(info, self.name)
        planes = len(spatial_axes(info.axes)) - network.ndim
        if planes < 0 or network.takes.shape[1] not in (None, channel_count(info)):
            raise InputError(
                f"{self.path} takes {network.takes} as (batch, channel, *space), but its input "
                f"is {''.join(info.axes)} {info.shape}"
            )
        stride = self._on_own_axes("stride", self.stride, planes, 1)
        overlap = self._on_own_axes("overlap", self.overlap, planes, 0)
        lengths = tuple(info.shape[axis] for axis in spatial_axes(info.axes)[planes:])
        field = network.field
        is_aligned = False
        if self.halo is not None:
            halo = self._on_own_axes("halo", self.halo, planes, 0)
        elif any(network.takes.shape[2:]) and not field.takes_any_size:
            halo = self._halo_within_fixed_sizes(stride, overlap, lengths)
        elif not field.pads and any(field.halo):
            halo = field.halo
        else:
            is_aligned = not field.shrinks and (field.pads or max(field.period) > 1)
            # A block anywhere then holds a window that starts and stops on the pooling's grid.
            slack = np.subtract(field.period, 1) * is_aligned
            halo = tuple((_up(field.halo, field.period) + slack).tolist())
        if is_aligned:
            block = (
                None if self.block is None else self._on_own_axes("block", self.block, planes, 1)
            )
            self._check_memory(block or (_USUAL_SIDE[network.ndim],) * network.ndim, lengths)
        else:
            block = self._block(halo, overlap, stride, planes)
        return with_state(
            self,
            halo=(0,) * planes + halo,
            overlap=(0,) * planes + overlap,
            block=block and (1,) * planes + block,
            _layout=_Layout(info.axes, halo, stride, lengths if is_aligned else None),
        )

    def _check_memory(self, block: Shape, lengths: Shape) -> None:
        """Refuse a block too large for the machine, which would end the process with no word."""
        import psutil

        field = self.op_network.field
        window = np.minimum(np.add(block, 2 * _up(field.halo, field.period)), lengths).tolist()
        needed = math.prod(window) * field.numbers_per_voxel * _BYTES_PER_NUMBER
        if needed > (total := psutil.virtual_memory().total):
            raise InputError(
                f"{self.path} looks {field.halo} voxels each way, so one block would take about "
                f"{size_text(int(needed))}, and this machine has {size_text(total)}. Set a smaller "
                "halo, and an overlap to blend the blocks"
            )

    def _halo_within_fixed_sizes(self, stride: Shape, overlap: Shape, lengths: Shape) -> Shape:
        """Return as much of the halo that the network needs as its fixed size has room for."""
        field = self.op_network.field
        halo = list(self._left_out(stride))
        if self.block is not None or not field.pads:
            return tuple(halo)
        for axis, side in enumerate(self.op_network.takes.shape[2:]):
            period = field.period[axis]
            blended = overlap[axis] * stride[axis]
            needed = int(_up(field.halo[axis], period))
            if side and side >= lengths[axis] and not blended:
                needed = 0
            elif side and side - 2 * (needed + blended) < side * _MIN_BLOCK_SHARE:
                needed = int((side * _MIN_BLOCK_SHARE - blended) // period) * period
            halo[axis] = max(halo[axis], needed)
        return tuple(halo)

    def _left_out(self, stride: Shape) -> Shape:
        """Return the margin that a network of fixed size leaves out of its result."""
        pairs = [
            (a, b * s) if a and b else (1, 1)
            for (a, b), s in zip(self.op_network.sides, stride, strict=True)
        ]
        if any(a > b and a % b == 0 for a, b in pairs):
            raise InputError(
                f"{self.path} turns {self.op_network.takes} into {self.op_network.gives}; "
                "say whether by a stride or by leaving out a halo"
            )
        return tuple(max(a - b, 0) // 2 for a, b in pairs)

    def _block(self, halo: Shape, overlap: Shape, stride: Shape, planes: int) -> Shape | None:
        """Return the block that is given or that a fixed size leaves, and check that they agree."""
        network = self.op_network
        sides = network.takes.shape[2:]
        fixed = [
            n and (n - 2 * h) / s - 2 * o
            for n, h, o, s in zip(sides, halo, overlap, stride, strict=True)
        ]
        if self.block is not None:
            block = self._on_own_axes("block", self.block, planes, 1)
        elif any(sides):
            block = tuple(_USUAL_SIDE[network.ndim] if n is None else int(n) for n in fixed)
        else:
            return None
        if min(block) < 1 or any(n not in (None, b) for b, n in zip(block, fixed, strict=True)):
            raise InputError(
                f"{self.path} takes {network.takes}, but a block of {block} with a halo of {halo} "
                f"and an overlap of {overlap} on each side, at a stride of {stride}, is not that"
            )
        return block

    def _on_own_axes(self, name: str, size: int | Shape, planes: int, on_planes: int) -> Shape:
        """Return a size for the network's axes. It may be given for all of the volume's."""
        ndim = self.op_network.ndim
        sides = (size,) * ndim if isinstance(size, int) else size
        if len(sides) < ndim or sides[:-ndim] not in ((), (on_planes,) * planes):
            raise InputError(f"{self.name}'s {name} is {size}, but the network has {ndim} axes")
        return sides[-ndim:]

    def op_usual_block(self, gives: ArrayInfo) -> Shape:
        own = spatial_axes(gives.axes)[-self.op_network.ndim :]
        field = self.op_network.field
        is_aligned = self._layout is not None and self._layout.lengths is not None
        sides = [1] * len(gives.axes)
        for at, axis in enumerate(own):
            sides[axis] = int(_up(_USUAL_SIDE[len(own)], field.period[at]))
            # Several blocks would each take in nearly all of this axis.
            if is_aligned and gives.shape[axis] <= sides[axis] + 2 * field.halo[at]:
                sides[axis] = int(_up(gives.shape[axis], field.period[at]))
        return tuple(sides)


def _up(sizes: Any, period: Any) -> Any:
    """Round sizes up to whole periods."""
    return -(np.negative(sizes) // period) * period


def _slices(start: Sequence[int], shape: Sequence[int]) -> list[slice]:
    return [slice(a, a + side) for a, side in zip(start, shape, strict=True)]


def _cropped(result: Any, given: Shape, layout: _Layout) -> Any:
    """Cut off what a network has returned of the halo of blocks of the shape `given`."""
    halo = layout.halo
    stride = layout.stride
    sides = result.shape[2:]
    inner = (np.array(given) - np.multiply(2, halo)) // stride
    spare = sides - inner
    if ((spare < 0) | (spare % 2 == 1) | (spare * stride > np.multiply(2, halo))).any():
        lost = tuple((n - m * s + 1) // 2 for n, m, s in zip(given, sides, stride, strict=True))
        raise InputError(
            f"the network turns {given} voxels into {sides}, which does not fit a "
            f"halo of {halo} and a stride of {stride}; with that stride, try halo={lost}"
        )
    return result[..., *_slices(spare // 2, inner)]
