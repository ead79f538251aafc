"""What `chunkplan ops` says of each op."""

from __future__ import annotations

import enum
import inspect
import json
import sys
from typing import Any

import numpy as np
from pydantic.fields import FieldInfo

from chunkplan._cli.report import print_table
from chunkplan._errors import InputError, describe
from chunkplan._graph.group import batch_limit
from chunkplan._graph.kernel_op import KernelOp
from chunkplan._graph.op import Op
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._pipeline.op_text import format_value
from chunkplan._wording import printable
from chunkplan.ops import BlockMatch, Warp

# The class cannot tell: the setting is a property or a field, and so follows the parameters.
_VARIES = "varies"
_DEVICES = {"cpu": ["cpu"], "any": ["cpu", "cuda"], _VARIES: _VARIES}


def print_ops(*, as_json: bool) -> None:
    described = []
    for name, cls in all_ops().items():
        try:
            described.append(_described(name, cls))
        except Exception as error:
            print(printable(f"skipped the op {name!r}: {describe(error)}"), file=sys.stderr)
    if as_json:
        print(json.dumps(described, indent=2))
        return
    settings = ("halo", "overlap", "slots", "batch", "buckets", "devices")
    print_table(
        "Use one as --op name:parameter=value. An auto batch or slots is the engine's choice.",
        ("op", "parameters", *settings),
        (
            (
                op["name"],
                ", ".join(map(_usage, op["parameters"])),
                *(_cell(op[each]) for each in settings),
            )
            for op in described
        ),
        text_columns=2,
    )


def _described(name: str, cls: type[Op]) -> dict[str, Any]:
    batch, buckets, slots = (_setting(cls, each) for each in ("batch", "buckets", "slots"))
    if not isinstance(buckets, list) and buckets != _VARIES:
        raise InputError(f"its buckets must be a tuple, not {buckets}")
    batch = _VARIES if _VARIES in (batch, buckets) else batch_limit(batch, buckets)
    if (devices := _DEVICES.get(device := _setting(cls, "device"))) is None:
        raise InputError(f"its device must be 'cpu' or 'any', not {device!r}")
    return {
        "name": name,
        "summary": inspect.cleandoc(cls.__doc__ or "").partition("\n")[0],
        "parameters": [_parameter(*item) for item in cls.model_fields.items()],
        "halo": _halo(cls),
        "overlap": _setting(cls, "overlap"),
        "slots": slots or (1 if batch and not cls._uses_all_workers else None),
        "batch": batch or (None if issubclass(cls, KernelOp | Warp) else 1),
        "buckets": buckets,
        "devices": devices,
    }


def _setting(cls: type[Op], name: str) -> Any:
    if name in cls.model_fields or hasattr(value := getattr(cls, name), "__get__"):
        return _VARIES
    return _plain(value)


def _halo(cls: type[Op]) -> Any:
    if issubclass(cls, BlockMatch | Warp):
        return _VARIES
    if not issubclass(cls, KernelOp) or cls.halo is not KernelOp.halo:
        return _setting(cls, "halo")
    if cls._is_pointwise or cls._changes_grid:
        return 0
    return _VARIES if cls._reach is None else list(cls._reach)


def _parameter(name: str, field: FieldInfo) -> dict[str, Any]:
    is_required = field.is_required()
    default = None if is_required else field.default
    if field.default_factory is not None:
        takes_others = field.default_factory_takes_validated_data
        default = _VARIES if takes_others else field.get_default(call_default_factory=True)
    return {
        "name": name,
        "required": is_required,
        "default": _plain(default),
        "description": field.description,
    }


def _plain(value: Any) -> Any:
    """As strict JSON can hold it, which is without infinity or NaN."""
    text = json.dumps(value, skipkeys=True, default=_stand_in)
    return json.loads(text, parse_constant=lambda name: str(float(name)))


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.value if isinstance(value, enum.Enum) else getattr(value, "__name__", str(value))


def _cell(setting: Any) -> str:
    return "auto" if setting is None else format_value(setting).rstrip(",") or "-"


def _usage(parameter: dict[str, Any]) -> str:
    if parameter["required"]:
        return str(parameter["name"])
    return f"{parameter['name']}={format_value(parameter['default']) or 'none'}"
