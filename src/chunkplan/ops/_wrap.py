"""Any function of an array as an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from chunkplan._errors import InputError
from chunkplan._graph.op import Op, Site, with_state
from chunkplan._grid import ArrayInfo
from chunkplan._grid.info import Kind, whole_per_axis


def wrap(
    function: Callable[..., Any],
    /,
    halo: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    kind: Kind | None = None,
    any_level: bool = False,
    **parameters: Any,
) -> Op:
    """The op ``block -> function(block, **parameters)``.

    Parameters
    ----------
    function : callable
        It gets a NumPy block of one time point and channel, with only the spatial axes, and
        returns an array of its shape. A time or channel axis with a halo is kept.
    halo : int or tuple of int
        How far it looks, in voxels of the level. An export fails if that proves too little.
    dtype : dtype, optional
        Of the result. By default the input's.
    kind : {"image", "label", "mask"}, optional
        Of the result. By default the input's, or "image" for floats.
    any_level : bool, default False
        Run it on coarse levels too, as suits smoothing. Otherwise they are made from its result at
        full resolution.
    **parameters
        They become the op's fields, and its controls in the widget.

    Returns
    -------
    Op
    """
    if not callable(function):
        raise InputError(f"wrap takes a function, not {function!r}")
    try:
        declared = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        raise InputError(f"{dtype!r} is not a dtype") from None
    if taken := [name for name in parameters if name.startswith("_") or hasattr(Op, name)]:
        raise InputError(f"an op cannot have a field {taken[0]!r}; bind it with functools.partial")

    def call(self: Op, block: Any) -> Any:
        return function(block, **dict(self))

    def output_info(self: Op, info: ArrayInfo) -> ArrayInfo:
        result = info.dtype if declared is None else declared
        usual = info.kind if result.kind in "biu" else "image"
        return replace(info, dtype=result, kind=kind or usual)

    name = getattr(getattr(function, "func", function), "__name__", "function").strip("<>")
    members = {
        "__module__": __name__,
        "__doc__": function.__doc__,
        "__annotations__": {key: bool if type(v) is bool else Any for key, v in parameters.items()},
        "name": name,
        "halo": halo,
        "any_level": bool(any_level),
        "_call": call,
        "output_info": output_info,
    }
    cls: type[Op] = type(name, (_Wrapped,), members | parameters)
    return cls(**parameters)


class _Wrapped(Op):
    """The base of the ops that `wrap` makes. Unfinished exports have hashed its name."""

    op_declares_dtype = "with wrap(..., dtype=)"
    _apart: ClassVar[Sequence[int]] = ()
    """The time and channel axes that the function does not see, in the copy that `op_at` makes."""

    def _call(self, block: Any) -> Any:
        raise NotImplementedError

    def op_at(self, site: Site) -> Self:
        # How many channels or times a block has depends on the chunks, so the function sees one.
        axes = site.info.axes
        halo = whole_per_axis(self.halo, axes, 0, f"{self.name}'s halo")
        return with_state(self, _apart=[i for i, a in enumerate(axes) if a in "tc" and not halo[i]])

    def apply(self, block: Any) -> Any:
        apart = self._apart
        if not apart or len(apart) == block.ndim:
            return self._call(block)
        front = np.moveaxis(block, apart, range(len(apart)))
        counts = front.shape[: len(apart)]
        results = np.array([np.array(self._call(front[at])) for at in np.ndindex(counts)])
        return np.moveaxis(results.reshape(counts + results.shape[1:]), range(len(apart)), apart)


def is_wrapped(cls: type[Op]) -> bool:
    """Return whether `wrap` has made this class."""
    return issubclass(cls, _Wrapped)
