"""The contract that every op follows."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from chunkplan._devices import Padding, device_of
from chunkplan._errors import InputError
from chunkplan._grid import ArrayInfo, Box, Shape
from chunkplan._secrets import redacted

if TYPE_CHECKING:
    from chunkplan._graph.kernel_op import Site
    from chunkplan._graph.node import Node, Settings
    from chunkplan._graph.step import Step

# How many arguments each has of its own, with self.
_APPLY_METHODS = {"apply": 2, "apply_at": 3, "apply_batch": 3}


class ParameterError(InputError):
    problems: Mapping[object, str]
    """By field; under None, what is wrong with them together."""


class _Verbatim(str):
    __repr__ = str.__str__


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
    _declares_dtype: ClassVar[str] = "in output_info"
    _inputs: ClassVar[tuple[str, ...]] = ()
    """The fields that are further inputs."""
    _uses_all_workers: ClassVar[bool] = False
    """Although it sets `batch`."""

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
        if "name" not in cls.model_fields and cls.name == Op.name and "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        taken = [
            each.name
            for method, own in _APPLY_METHODS.items()
            if inspect.isfunction(function := inspect.getattr_static(cls, method))
            for each in list(inspect.signature(function).parameters.values())[own:]
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        cls._inputs = tuple(name for name in cls.model_fields if name in (*cls._inputs, *taken))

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

    def _at_level(self, info: ArrayInfo, finest: ArrayInfo, padding: Padding) -> Self:
        """This op with its sizes in voxels of the level that `info` describes."""
        return self

    def _usual_block(self, gives: ArrayInfo) -> Shape | None:
        """Its grid, unless `block` or the pipeline says otherwise."""
        return None

    def _loaded(self, device: str) -> Self:
        """This op with its files as they are now, for an engine that was asked for `device`."""
        return self

    def _step(self, site: Site, others: Mapping[str, Node]) -> Step | None:
        """For a built-in op with kernels of its own."""
        return None

    def _node(self, before: Node, settings: Settings) -> Node | None:
        """For a built-in op that is no step of an ordinary stage."""
        return None


def _label(cls: type[Op]) -> str:
    return str(getattr(cls, "name", cls.__name__))


def _takes(cls: type[Op]) -> str:
    return f"takes {', '.join(cls.model_fields) or 'no parameters'}"


def _named_only(cls: type[Op]) -> str:
    names = [name for name, field in cls.model_fields.items() if field.kw_only]
    return f", and {', '.join(names)} only by name" * bool(names)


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
