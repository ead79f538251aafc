"""The contract that every op follows, and the checks of an op's parameters and settings."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from chunkplan._devices import Padding, device_of
from chunkplan._errors import InputError
from chunkplan._graph.geometry import MAX_BLOCKS_PER_CALL
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._kernels.program import Image
from chunkplan._secrets import redacted

cancel_check: ContextVar[Callable[[], bool] | None] = ContextVar("cancel_check", default=None)
"""The function that `cancelled` asks. Whoever runs a call sets it."""

# The number of parameters that each method has before any further inputs, counting self.
_APPLY_METHODS = {"apply": 2, "apply_at": 3, "apply_batch": 3}

_Op = TypeVar("_Op", bound="Op")


class Op(BaseModel):
    """An operation on blocks. Its fields are its parameters, and its controls in the widget.

    A field may be another pipeline on the same grid. If the op's apply method has a further
    parameter of that field's name, it gets that pipeline's block there.

    Attributes
    ----------
    name : str
        Names the op in plans and statistics. The default is the class's name in lower case.
    halo : int or tuple of int, default 0
        Context read on each side, in voxels of the level being computed. An int applies to the
        spatial axes. May be a property.
    batch : int, optional
        The most blocks per call.
    slots : int, optional
        The most calls at once: by default 1 if `batch` or `buckets` is set, else one per worker.
    overlap : int or tuple of int, default 0
        Voxels of result computed beyond each side of a chunk, and blended where blocks meet.
    pinned_level : int, optional
        The only level of its input that the op runs on. Coarser levels are pooled from its result.
    any_level : bool, default False
        Run it on coarse levels too, as suits smoothing. Otherwise they are made from its result at
        full resolution.
    mixes_channels : bool, default False
        Give it all channels in each block. An op that changes their number gets them anyway.
    buckets : tuple of int, default ()
        The only batch sizes that the op accepts. The engine pads a batch up to one.
    cost : (float, float), optional
        Seconds per call and per block, for buckets, eviction and plans. Measured when None.
    block : int or tuple of int, optional
        A fixed shape for the op's output blocks, in voxels.
    cache : bool, default False
        Keep this op's output, so that editing later ops does not run it again.
    device : {"cpu", "any"}, default "cpu"
        With "any", blocks are CuPy arrays on a GPU and NumPy arrays otherwise.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    name: ClassVar[str] = "op"
    halo: ClassVar[Any] = 0
    batch: ClassVar[int | None] = None
    slots: ClassVar[int | None] = None
    overlap: ClassVar[Any] = 0
    pinned_level: ClassVar[Any] = None
    any_level: ClassVar[Any] = False
    mixes_channels: ClassVar[bool] = False
    buckets: ClassVar[tuple[int, ...]] = ()
    cost: ClassVar[tuple[float, float] | None] = None
    block: ClassVar[int | tuple[int, ...] | None] = None
    cache: ClassVar[bool] = False
    device: ClassVar[str] = "cpu"
    op_declares_dtype: ClassVar[str] = "in output_info"
    """Where a user declares the result's dtype, for an error message."""
    op_inputs: ClassVar[tuple[str, ...]] = ()
    """The fields that are further inputs."""
    op_uses_all_workers: ClassVar[bool] = False
    """Whether it may have a call on every worker, although it sets `batch`."""

    def __init__(self, /, *values: Any, **parameters: Any) -> None:
        cls = type(self)
        names = (name for name, field in cls.model_fields.items() if not field.kw_only)
        positional = dict(zip(names, values, strict=False))
        if len(positional) < len(values) or positional.keys() & parameters.keys():
            raise InputError(f"{_label(cls)} {_takes(cls)}, each at most once{_named_only(cls)}")
        # An op is frozen, so it must not see the caller's array change later.
        given = {
            name: value.copy() if type(value) is np.ndarray and value.flags.writeable else value
            for name, value in (positional | parameters).items()
        }
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise _explained(cls, error) from None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        has_name = "name" in cls.model_fields or cls.name != Op.name or "name" in vars(cls)
        # Our own unnamed classes are bases, whose subclasses must not inherit a name.
        if not has_name and not cls.__module__.startswith("chunkplan."):
            cls.name = cls.__name__.lower()
        taken = [
            each.name
            for method, own in _APPLY_METHODS.items()
            if inspect.isfunction(function := inspect.getattr_static(cls, method))
            for each in list(inspect.signature(function).parameters.values())[own:]
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        cls.op_inputs = tuple(name for name in cls.model_fields if name in (*cls.op_inputs, *taken))

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in super().__repr_args__():
            shown = redacted(text := repr(value))
            yield name, value if shown == text else _Verbatim(shown)

    # With both stars, type checkers let an override take whichever further inputs it has.
    def apply(self, block: Any, *_: Any, **others: Any) -> Any:
        """Process a block that includes the halo. Return its shape, or that less the halo."""
        raise NotImplementedError(f"{type(self).__name__} must define apply or apply_batch")

    def apply_at(self, block: Any, box: Box, *_: Any, **others: Any) -> Any:
        """Like `apply`. `box` is where the block lies; it may reach past the volume."""
        return self.apply(block, **others)

    def apply_batch(self, blocks: Any, boxes: Sequence[Box], *_: Any, **others: Any) -> Any:
        """Process the ``(n, ...)`` array `blocks`, and return the n results in order."""
        xp = device_of(blocks).xp
        results = []
        for i, (block, box) in enumerate(zip(blocks, boxes, strict=True)):
            own = {name: None if each is None else each[i] for name, each in others.items()}
            result = self.apply_at(block, box, **own)
            if not hasattr(result, "shape"):
                raise TypeError(f"apply returned {type(result).__name__}, not an array")
            if len(boxes) == 1:
                return result[None]
            # The op may return the same buffer each time.
            results.append(xp.array(result, order="C"))
        return xp.stack(results)

    def output_info(self, info: ArrayInfo) -> ArrayInfo:
        """Describe the result, given the input. By default it is the same.

        Besides another dtype or kind, it may declare another grid:

        - Coarser voxels, by dividing the shape by a whole number, rounded either way. Unless they
          are set too, the voxel size grows by it and the offset moves to the box's centre.
        - A projection, by a length of 1.
        - Other channels, by adding, dropping or recounting the ``c`` axis in every per-axis field.
          Each block then has all channels. Add it first: napari lines layers up by their last axes.

        Such an op is a stage of its own. Its `halo` counts the input's voxels, and `block` and
        `overlap` the result's. It returns a block of the declared grid, with or without the halo.
        """
        return info

    def cache_token(self) -> object:
        """Whatever else decides the result, such as the checksum of a file of weights."""
        return None

    # The graph calls the members that start with `op_`. The prefix keeps them from users' fields.

    def op_at(self, site: Site) -> Self:
        """Return this op with its sizes in voxels of the site's level."""
        return self

    def op_usual_block(self, gives: ArrayInfo) -> Shape | None:
        """Return the op's own chunk shape. `block` and the pipeline's `chunks` overrule it."""
        return None

    def op_loaded(self, device: str) -> Self:
        """Return this op with its files as they are now, for an engine asked for `device`."""
        return self


class Site(NamedTuple):
    """Where an op is applied: its input at this level and at level 0, and the padding."""

    info: ArrayInfo
    finest: ArrayInfo
    padding: Padding
    others: tuple[Image, ...] = ()
    """The op's further inputs, while it is being compiled."""
    other_infos: tuple[ArrayInfo, ...] = ()
    """The descriptions of those at level 0."""

    @property
    def at_finest(self) -> Site:
        return Site(self.finest, self.finest, self.padding)


class Detail(enum.Enum):
    """What a coarse level still says about full resolution, which decides what may run on it.

    A threshold of averaged voxels loses every small object, but a threshold of sampled ones, or of
    an image with no small objects, is right. An op that cannot use what a level has runs at a finer
    one.
    """

    FULL = enum.auto()
    """The image is so smooth that the level has lost nothing."""
    AVERAGED = enum.auto()
    """Each voxel is the mean of those that it covers."""
    SAMPLED = enum.auto()
    """Each voxel is one of those that it covers."""
    ROUGH = enum.auto()
    """The level is a fair picture, but nothing to compute on."""

    def shared_with(self, other: Detail) -> Detail:
        """Return the detail that holds of two images together."""
        if self is other or other is Detail.FULL:
            return self
        return other if self is Detail.FULL else Detail.ROUGH


def detail_after(
    given: Detail, *, is_pointwise: bool, is_linear: bool, any_level: bool
) -> Detail | None:
    """Return the detail of an op's result, or None if the op needs a finer level."""
    if is_pointwise and given in (Detail.FULL, Detail.SAMPLED):
        return given if is_linear else Detail.SAMPLED
    if is_linear and given in (Detail.FULL, Detail.AVERAGED):
        return Detail.AVERAGED
    return Detail.ROUGH if is_linear or any_level else None


def cancelled() -> bool:
    """Return whether none of the running call's blocks is wanted any more.

    A long op polls this and raises `Cancelled`. Outside a call it is always false.
    """
    check = cancel_check.get()
    return check is not None and check()


class ParameterError(InputError):
    """An op was given parameters that it does not accept."""

    problems: Mapping[object, str]
    """The message for each field; under None, what is wrong with the fields together."""


def check_real(info: ArrayInfo, name: str) -> None:
    if info.dtype.kind == "c":
        raise InputError(f"{name} needs real voxels, not {info.dtype}")


class _Verbatim(str):
    """Text whose repr has no quotes."""

    __repr__ = str.__str__


def _label(cls: type[Op]) -> str:
    return str(getattr(cls, "name", cls.__name__))


def _takes(cls: type[Op]) -> str:
    return f"takes {', '.join(cls.model_fields) or 'no parameters'}"


def _named_only(cls: type[Op]) -> str:
    names = [name for name, field in cls.model_fields.items() if field.kw_only]
    return f", and {', '.join(names)} only by name" if names else ""


def _explained(cls: type[Op], error: ValidationError) -> ParameterError:
    problems: dict[object, str] = {}
    for detail in error.errors():
        field = detail["loc"][0] if detail["loc"] else None
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            text = f"{field} is required"
        elif detail["type"] == "extra_forbidden":
            text = f"there is no parameter {field!r}; it {_takes(cls)}"
        elif field is None:
            text = reason
        else:
            text = f"{field} cannot be {detail['input']!r}: {reason[:1].lower()}{reason[1:]}"
        problems.setdefault(field, text)
    explained = ParameterError(f"{_label(cls)}: {'; '.join(problems.values())}")
    explained.problems = problems
    return explained


def check_is_op(op: object) -> None:
    if not isinstance(op, Op):
        is_class = isinstance(op, type) and issubclass(op, Op)
        hint = ": call it with its parameters" if is_class else ""
        raise InputError(f"{op!r} is not an op{hint}")


def check_settings(op: Op) -> None:
    """Check an op's class-level settings, when a pipeline is made."""
    if not isinstance(op.name, str):
        raise InputError(f"{type(op).__name__}'s name must be text, not {op.name!r}")
    if not isinstance(op.buckets, tuple | list):
        raise InputError(f"{op.name}'s buckets must be a tuple, not {op.buckets!r}")
    limits = [(name, n) for name, n in (("batch", op.batch), ("slots", op.slots)) if n is not None]
    for setting, count in (*limits, *(("buckets", size) for size in op.buckets)):
        if not _is_whole(count, minimum=1):
            raise InputError(f"{op.name}'s {setting} must be at least 1 and whole, not {count!r}")
        if setting != "slots" and count > MAX_BLOCKS_PER_CALL:
            raise InputError(f"{op.name}'s {setting} must be at most {MAX_BLOCKS_PER_CALL:,}")
    if op.device not in ("cpu", "any"):
        raise InputError(f"{op.name}'s device must be 'cpu' or 'any', not {op.device!r}")
    if op.cost is not None and not _is_pair_of_seconds(op.cost):
        raise InputError(
            f"{op.name}'s cost must be (overhead, per_block) in seconds, not {op.cost!r}"
        )
    level = op.pinned_level
    if level is not None and (isinstance(level, bool) or not _is_whole(level, minimum=0)):
        raise InputError(f"{op.name}'s pinned_level must be a level's number, not {level!r}")


def _is_whole(number: object, minimum: int) -> bool:
    return isinstance(number, int | np.integer) and bool(number >= minimum)


def _is_pair_of_seconds(pair: object) -> bool:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return False
    return all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in pair)


def with_state(op: _Op, **state: object) -> _Op:
    """Copy a frozen op, and give the copy attributes that are not fields."""
    copy = op.model_copy()
    vars(copy).update(state)
    return copy
