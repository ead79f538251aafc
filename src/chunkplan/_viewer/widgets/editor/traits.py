"""What an op's field says about the control that suits it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from types import NoneType
from typing import Any, Self, get_args

from pydantic.fields import FieldInfo

from chunkplan._graph.op import Op
from chunkplan._graph.per_channel import is_per_channel
from chunkplan._graph.sizes import BoxSize, Size
from chunkplan.ops._hints import Hint, Usual

_MOST_UNFOLDED = 4
# A bound past this is a dtype's, and says nothing of usual values.
_MOST_BOUND = 1e9


@dataclass(frozen=True)
class Traits:
    is_number: bool = False
    """Or one for each axis."""
    is_whole: bool = False
    is_size: bool = False
    is_per_channel: bool = False
    is_optional: bool = False
    is_folded: bool = False
    hints: frozenset[Hint] = frozenset()
    usual: Usual | None = None
    least: float = -math.inf
    most: float = math.inf
    excluded: tuple[float, ...] = ()
    """The bounds that are not themselves valid."""
    multiple_of: float | None = None

    @classmethod
    def of(cls, op_class: type[Op], name: str, value: Any) -> Self:
        """`value` tells only where the field has no type."""
        field = op_class.model_fields[name]
        parts = list(_parts(field))
        if field.annotation is Any and value is not None:
            parts += map(type, value if isinstance(value, tuple) else [value])

        def has(wanted: object) -> bool:
            return any(part is wanted for part in parts)

        def bounds(*names: str) -> list[float]:
            given = (getattr(part, each, None) for part in parts for each in names)
            return [float(b) for b in given if isinstance(b, Real) and abs(float(b)) < _MOST_BOUND]

        hints = frozenset(part for part in parts if isinstance(part, Hint))
        is_late = list(op_class.model_fields).index(name) >= _MOST_UNFOLDED
        return cls(
            is_number=has(int) or has(float),
            is_whole=has(int) and not has(float),
            is_size=any(has(get_args(each)[1]) for each in (Size, BoxSize)),
            is_per_channel=is_per_channel(op_class, name),
            is_optional=has(NoneType),
            is_folded=Hint.RARE in hints or (is_late and not field.is_required()),
            hints=hints,
            usual=next((part for part in parts if isinstance(part, Usual)), None),
            least=max(bounds("ge", "gt"), default=-math.inf),
            most=min(bounds("le", "lt"), default=math.inf),
            excluded=tuple(bounds("gt", "lt")),
            multiple_of=next(iter(bounds("multiple_of")), None),
        )

    @property
    def is_intensity(self) -> bool:
        return Hint.INTENSITY in self.hints


def _parts(annotation: Any) -> Iterator[Any]:
    """Every type and every piece of metadata in it, however deep."""
    yield annotation
    is_field = isinstance(annotation, FieldInfo)
    for part in (annotation.annotation, *annotation.metadata) if is_field else get_args(annotation):
        yield from _parts(part)
