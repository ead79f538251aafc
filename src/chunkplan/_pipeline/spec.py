"""The spec: the one description of a pipeline, as a tree of frozen models.

Every `Pipeline` has one, a `Chain` whose leaves are open sources. `binding.Builder` makes a
pipeline of it again, here or on a worker, and an export's fingerprint is its hash. A `Document` is
the same tree with each source as `Stored` text and each shared branch under a name, as a recipe or
a script has it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.op import Op
from chunkplan._graph.source import Origin, Selection, Source
from chunkplan._grid import Kind, Shape
from chunkplan._grid.info import spatial_axes

SOURCE = "source"
"""The name by which the rest of a recipe reads its source, whatever that is replaced with."""
WARPED = "warped"
"""The name of the chain that a ``warp://`` URL stands for."""
_MAX_COUNT = 2**62
_SELECTING = ("channel", "order", "repeat")


def _distinct(axes: str) -> str:
    if not axes or len(set(axes) & set("tczyx")) != len(axes):
        raise ValueError(axes)
    return axes


_Axes: TypeAlias = Annotated[str, AfterValidator(_distinct)]
_Count: TypeAlias = Annotated[int, Field(ge=1, lt=_MAX_COUNT)]
_Size: TypeAlias = Annotated[FiniteFloat, Field(gt=0)]


def _option(wanted: str, default: Any = None) -> Any:
    """Declare a field that people write. An error says that it "must be" what is `wanted`."""
    return Field(default, description=wanted)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    line: int = 0
    """Its line in a recipe, or 0."""

    def changed(self, **fields: Any) -> Self:
        """Return a copy with other values in some fields."""
        return self.model_copy(update=fields)


class Reference(_Model):
    """``dataset://name``: a recipe's source, one of its inputs, or a pipeline of the engine."""

    name: str


class InMemory(_Model):
    """Voxels that no text can name."""

    description: str
    token: str


class Stored(_Model):
    """The arguments of a call to `open`."""

    target: str | tuple[str, ...] | InMemory | Stored
    """Paths are absolute."""
    axes: _Axes | None = _option("distinct letters from t c z y x")
    voxel_size: _Size | tuple[_Size, ...] | None = _option("a positive number")
    units: str | tuple[str | None, ...] | None = _option("text")
    chunks: _Count | tuple[_Count, ...] | None = _option("a whole number of at least 1")
    kind: Kind | None = _option("image or label or mask")
    offset: tuple[FiniteFloat, ...] | None = _option("a list with a number for each axis")
    forbidden_is_empty: bool | None = _option("true or false")
    channel: Annotated[int, Field(ge=0)] | None = _option("a whole number, counted from 0")
    order: _Axes | None = _option("distinct letters from t c z y x")
    repeat: dict[Literal["t", "c", "z", "y", "x"], _Count] | None = _option(
        "axes and their lengths, such as {t: 5}"
    )

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that it sets."""
        return {
            name: value for name in options_of(Stored) if (value := getattr(self, name)) is not None
        }

    @property
    def overrides(self) -> Overrides:
        """The options that describe the target anew. They apply before the selection."""
        return Overrides(**{k: v for k, v in self.options.items() if k not in _SELECTING})

    @property
    def selection(self) -> dict[str, Any]:
        """The options that choose a channel and arrange the axes."""
        return {k: v for k, v in self.options.items() if k in _SELECTING}

    @property
    def is_plain(self) -> bool:
        """Whether its path alone says it all."""
        return not (self.options or isinstance(self.target, Stored))


class Entry(_Model):
    """One op of a chain."""

    op_class: type[Op]
    parameters: dict[str, Any] = {}
    inputs: dict[str, Image] = {}
    """The fields that are further images."""
    is_enabled: bool = True
    op: Op | None = None
    """In a pipeline's spec, the op itself, with what no parameter says, such as its weights."""
    blocks: Shape | None = None
    """In a pipeline's spec, the grid of the blocks that are blended, if its stage has overlap."""

    @classmethod
    def of(cls, op: Op, /, inputs: Mapping[str, Image], **fields: Any) -> Entry:
        """Describe an op, given the images that its further inputs stand for."""
        parameters = {n: getattr(op, n) for n in type(op).model_fields if n not in inputs}
        return cls.model_construct(
            op_class=type(op), parameters=parameters, inputs=dict(inputs), **fields
        )

    def made(self, inputs: Mapping[str, Any]) -> Op:
        """Return the op, with `inputs` in the fields that are images."""
        if self.op is not None:
            return self.op.model_copy(update=inputs) if inputs else self.op
        fields = self.op_class.model_fields
        values = {**self.parameters, **inputs}
        return self.op_class(
            **{fields[name].alias or name: value for name, value in values.items()}
        )


class Chain(_Model):
    """The arguments of a `Pipeline`. Branches that read one pipeline share its chain."""

    source: Image | None = None
    """None only in a recipe that leaves its source to be given."""
    entries: tuple[Entry, ...] = ()
    chunks: _Count | tuple[_Count, ...] | None = _option("a whole number of at least 1")
    padding: Padding = _option("edge or zero", "edge")
    name: str | None = None
    sides: dict[str, int] | None = None
    """In a pipeline's spec, its `chunks` by the letter of each axis."""

    # Comparing by value would follow a shared chain once for every path to it.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def images(self) -> list[Image]:
        """The images that it reads directly, its source first."""
        inputs = [each for entry in self.entries for each in entry.inputs.values()]
        return inputs if self.source is None else [self.source, *inputs]

    @cached_property
    def tiling(self) -> str:
        """A key for the chunk shapes that were asked for, which a node's lineage leaves out."""
        return digest(self.chunks, [each.tiling for each in self.images if isinstance(each, Chain)])


Image: TypeAlias = Chain | Source | Stored | Reference


class Document(_Model):
    """All that a recipe says. Nothing in it is open."""

    chain: Chain
    inputs: dict[str, Image] = {}
    unit_lines: dict[str, int] = {}
    """The line on which each unit is first given. Any is allowed, until a size needs it."""

    @property
    def images(self) -> dict[str, Image]:
        """The images that references may mean, by name."""
        source = self.chain.source
        return self.inputs | ({} if source is None else {SOURCE: source})


def options_of(model: type[Stored | Chain]) -> dict[str, str]:
    """Return the fields of a model that people write, each with what it must be."""
    return {name: each.description for name, each in model.model_fields.items() if each.description}


def walk(*roots: Image) -> Iterator[Image]:
    """Yield every image under `roots` once, after those that it reads."""
    seen: set[int] = set()

    def visit(image: Image) -> Iterator[Image]:
        if id(image) not in seen:
            seen.add(id(image))
            for each in image.images if isinstance(image, Chain) else ():
                yield from visit(each)
            yield image

    for root in roots:
        yield from visit(root)


def stored(source: Source) -> Stored:
    """Return the shortest call to `open` that gives an open source again."""
    info = source.info()
    target, infos = source.origin or Origin(None, source.infos)
    overrides = Overrides.between(infos, source.infos)
    if isinstance(target, Selection):
        return _stored_selection(source, target, overrides)
    if overrides.units is not None and (spatial := spatial_axes(info.axes)):
        one_unit = replace(overrides, units=info.units[spatial[0]])
        if one_unit.applied(infos[:1], has_chunks=True)[0].units == info.units:
            overrides = one_unit
    description = f"{source.format} of shape {info.shape}, {info.dtype}"
    return Stored(target=target or InMemory(description=description, token=source.token)).changed(
        forbidden_is_empty=source.forbidden_is_empty or None, **overrides.given
    )


def _stored_selection(source: Source, selection: Selection, overrides: Overrides) -> Stored:
    whole, axes, channel = selection
    info = source.info()
    own = whole.info()
    repeat = {a: n for a, n in zip(axes, info.shape, strict=True) if a not in own.axes}
    if not repeat and overrides.axes is None and overrides.chunks is None:
        # What was said of the part can be said of the whole, which is shorter.
        changes: dict[str, Any] = {
            name: [
                value[axes.index(letter)] if letter in axes else getattr(own, name)[axis]
                for axis, letter in enumerate(own.axes)
            ]
            for name, value in overrides.given.items()
            if name != "kind"
        }
        whole = Overrides(kind=overrides.kind, **changes).over(whole)
        overrides = Overrides()
    inner = stored(whole)
    usual = (*repeat, *(letter for letter in own.axes if letter in axes))
    chosen = (Stored(target=inner) if inner.selection else inner).changed(
        channel=channel, order=None if axes == usual else "".join(axes), repeat=repeat or None
    )
    return Stored(target=chosen).changed(**overrides.given) if overrides.given else chosen
