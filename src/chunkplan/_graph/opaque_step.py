"""An op that the compiler cannot see inside: run it on a batch, and hold it to its contract."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkplan._devices import Array, Gathering, Session, gpus_have
from chunkplan._errors import Cancelled, ChunkError, ChunkplanError, InputError, describe
from chunkplan._graph.align import check_same_grid
from chunkplan._graph.declared import declared_factors, declared_grid
from chunkplan._graph.kernel_op import Site
from chunkplan._graph.limits import check_halo
from chunkplan._graph.op import Op
from chunkplan._graph.regrid import Regrid
from chunkplan._graph.step import Other, Step
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._grid.box import grow, grow_all, whole
from chunkplan._grid.info import value_range, whole_per_axis, with_range

if TYPE_CHECKING:
    from chunkplan._graph.node import Node


class OpaqueStep(Step):
    is_opaque = True

    def __init__(self, op: Op, site: Site, others: Mapping[str, Node]) -> None:
        info, finest = site.info, site.finest
        self.op, halo, gives = _placed(op, info, site)
        check_halo(halo, op.name)
        factors = {}
        if (gives.shape, gives.axes) != (info.shape, info.axes):
            at_finest = gives if info is finest else _placed(op, finest, site)[2]
            factors = declared_factors(op.name, (finest, at_finest), (info, gives))
        gives = with_range(gives, value_range(info).after_any_code)
        regrid, self.gives = declared_grid(info, gives, factors, mixes_channels=op.mixes_channels)
        self._context = regrid.with_margins(halo, halo)
        """The block that a box of the result is made from."""
        if regrid.changes_grid:
            self.regrid, self.halo = self._context, (0,) * len(gives.axes)
        else:
            self.regrid, self.halo = regrid, halo
        self._names = [name for name in op._inputs if name in others]
        for name in self._names:
            check_same_grid(f"{op.name}'s {name}", finest, others[name].info(0))
        self.others = [Other(others[name], site, self._context) for name in self._names]
        self._takes = [info.dtype, *(each.node.info(0).dtype for each in self.others)]
        self.can_use_gpu = op.device == "any" and all(map(gpus_have, (*self._takes, gives.dtype)))
        self._spare = _spare(regrid, halo)
        self.usual_chunks = self.op._usual_block(self.gives)

    def work_bytes(self, result: Shape) -> int:
        """Room for the blocks, the result and one temporary."""
        taken = self._context.input_box(whole(result)).size
        given = grow(whole(result), self._spare or (0,) * len(result)).size
        return taken * sum(t.itemsize for t in self._takes) + 2 * given * self.gives.dtype.itemsize

    def run(
        self,
        blocks: Array | Gathering,
        boxes: Sequence[Box],
        session: Session,
        others: Sequence[Gathering],
    ) -> Array:
        if self.regrid is self._context:
            places = list(map(self._context.input_box, boxes))
        else:
            places = list(grow_all(boxes, self.halo))
        blocks = session.take(blocks)
        named = dict.fromkeys(self.op._inputs)
        named.update(zip(self._names, map(session.take, others), strict=True))
        try:
            result = self.op.apply_batch(blocks, places, **named)
            if isinstance(result, list | tuple):
                result = session.device.xp.stack([session.take(each) for each in result])
            result = session.take(result)
        except Cancelled:
            raise
        except InputError as error:
            raise ChunkError(f"{self.op.name}: {error}") from error
        except Exception as error:
            raise ChunkError(f"{self.op.name} raised {describe(error)}") from error
        return self._as_declared(self._without_halo(result, blocks.shape, boxes[0].shape))

    def _without_halo(self, result: Array, given: Shape, inner: Shape) -> Array:
        if result.shape == (count := given[0], *inner):
            return result
        spare = self._spare or (0,) * len(inner)
        shape = grow(whole(inner), spare).shape
        if result.shape == (count, *shape):
            crop = (slice(halo, halo + side) for halo, side in zip(spare, inner, strict=True))
            return result[(slice(None), *crop)]
        if result.shape[:1] != (count,):
            raise ChunkError(
                f"{self.op.name} returned shape {result.shape} for a batch of shape {given}"
            )
        allowed = f"{shape} or, less the halo, {inner}" if inner != shape else f"{shape}"
        raise ChunkError(
            f"{self.op.name} returned shape {result.shape[1:]} for a block; expected {allowed}"
        )

    def _as_declared(self, result: Array) -> Array:
        declared: np.dtype[Any] = self.gives.dtype
        if result.dtype == declared:
            return result
        if result.dtype.kind in "biuf" or result.dtype.kind == declared.kind:
            with np.errstate(invalid="ignore"):
                cast = result.astype(declared)
            # Rounding to a narrower float is expected; truncating or wrapping is not.
            if declared.kind in "fc" or bool((cast == result).all()):
                return cast
        raise ChunkError(
            f"{self.op.name} returned {result.dtype} values that {declared} cannot hold; "
            f"declare the result's dtype {self.op._declares_dtype}"
        )


def _placed(op: Op, info: ArrayInfo, site: Site) -> tuple[Op, Shape, ArrayInfo]:
    """The op at the level that `info` describes, its halo and its result."""
    try:
        op = op._at_level(info, site.finest, site.padding)
        halo = whole_per_axis(op.halo, info.axes, 0, f"{op.name}'s halo")
    except ChunkplanError:
        raise
    except Exception as error:
        raise InputError(f"{op.name} cannot take this input: {describe(error)}") from error
    try:
        gives = op.output_info(info)
    except Exception as error:
        which = "" if info.shape == site.finest.shape else f" at its level of {info.shape}"
        raise InputError(f"{op.name} cannot take this input{which}: {describe(error)}") from error
    if not isinstance(gives, ArrayInfo):
        raise InputError(f"{op.name}'s output_info returned {gives!r}, not an ArrayInfo")
    return op, halo, gives


def _spare(regrid: Regrid, halo: Shape) -> Shape | None:
    """The halo in voxels of the result, if it is a whole number of them."""
    halos = dict(zip(regrid.result_axes, halo, strict=True))
    parts = [divmod(halos.get(axis, 0), factor) for axis, factor in enumerate(regrid.factors)]
    return None if any(rest for _, rest in parts) else tuple(spare for spare, _ in parts)
