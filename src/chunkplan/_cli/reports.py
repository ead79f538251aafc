"""The tables that commands print: of a source, a plan, the ops and batch statistics."""

from __future__ import annotations

import enum
import inspect
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic.fields import FieldInfo
from rich import box
from rich.console import Console
from rich.table import Table

from chunkplan._errors import InputError, describe
from chunkplan._export import passes
from chunkplan._graph.kernel_op import KernelOp
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import batch_limit
from chunkplan._graph.plan import Plan
from chunkplan._graph.source import Member, Source
from chunkplan._pipeline.backend import Times
from chunkplan._pipeline.catalogue import all_ops, format_value
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._wording import printable, shape_text, size_text
from chunkplan.ops import BlockMatch, Warp

# In a pipe or a log nothing needs to be wrapped.
_UNLIMITED_COLUMNS = 200
# The class cannot tell: the setting is a property or a field, and so follows the parameters.
_VARIES = "varies"
_DEVICES = {"cpu": ["cpu"], "any": ["cpu", "cuda"], _VARIES: _VARIES}


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` are aligned left, and the others right."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(
            heading, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title))
    console.print(table)


def note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


def print_source(source: Source) -> None:
    finest = source.info()
    size = size_text(math.prod(finest.shape) * finest.dtype.itemsize)
    print_table(
        f"{source.name}: {source.format}, {finest.dtype} {finest.kind}, {size}",
        ("axis", "unit", "length", "voxel size", "offset"),
        (
            (letter, unit or "-", f"{length:,}", f"{side:.6g}", f"{offset:.6g}")
            for letter, unit, length, side, offset in zip(
                finest.axes,
                finest.units,
                finest.shape,
                finest.voxel_size,
                finest.offset,
                strict=True,
            )
        ),
        text_columns=2,
    )
    print_table(
        "",
        ("level", "shape", "chunks", "voxel size"),
        (
            (
                str(level),
                shape_text(each.shape),
                shape_text(each.chunks),
                " × ".join(f"{side:.6g}" for side in each.voxel_size),
            )
            for level, each in enumerate(source.infos)
        ),
    )
    if source.channels:
        rows = (
            (str(i), name or "-", colour or "-") for i, (name, colour) in enumerate(source.channels)
        )
        print_table("", ("channel", "name", "colour"), rows, text_columns=3)
    if source.labels:
        print_table("", ("labels", "open it as"), (each[:2] for each in source.labels), 2)
    for text in source.notes:
        print(f"\nNote: {printable(text)}")


def print_members(members: Sequence[Member]) -> None:
    rows = ((each.name, each.detail, each.target) for each in members)
    print_table(f"{len(members):,} images:", ("name", "what it is", "open it as"), rows, 3)


def print_plan(pipeline: Pipeline, plan: Plan) -> None:
    info = pipeline.info(plan.level)
    print_table(
        f"Level {plan.level} of {shape_text(info.shape)} {''.join(info.axes)}, box {plan.box}",
        ("stage", "chunk shape", "asked", "held", "to compute"),
        (
            (s.name, shape_text(s.chunks), *(f"{len(c):,}" for c in (s.asked, s.held, s.compute)))
            for s in plan.stages
        ),
    )
    stage = pipeline.stage_for(plan.level, plan.box)[0]
    pending = passes.pending_of(stage) if plan.box.size else []
    for label, text in passes.pass_rows(pending).items():
        print(f"{label} comes first: {text}.")
    own_bytes = passes.source_bytes(stage, [stage.covering(plan.box)]) if pending else 0
    budget_bytes = pipeline.engine.backend.settings.budget_bytes
    again = passes.bytes_read_again(plan, pending, own_bytes, budget_bytes)
    read = "up to " * bool(again) + size_text(plan.read_bytes + again)
    held = size_text(plan.hold_bytes)
    print(f"It reads {read}, and its chunks take {held}.")
    if plan.stops:
        print(printable(f"The plan stops short: {plan.stops}."))


def print_stats(pipeline: Pipeline, screenshot: Path) -> None:
    from chunkplan._viewer.widgets.batches_tab import saving_text, total_saved

    by_stage = pipeline.stats()
    device = pipeline.engine.backend.resources.device
    print_table(
        f"Wrote {screenshot}. Batch statistics on {device.summary}:",
        ("stage", "calls", "blocks", "mean batch", "dropped", "unwanted", "failed", "size×calls"),
        (
            (
                name,
                f"{stats.calls:,}",
                f"{stats.blocks:,}",
                f"{stats.mean_batch:.1f}",
                *(f"{count:,}" for count in (stats.dropped, stats.unwanted_blocks, stats.failed)),
                " ".join(f"{size}×{calls}" for size, calls in stats.batch_sizes.items()),
            )
            for name, stats in by_stage.items()
        ),
    )
    print_table(
        "Seconds, summed over calls, and work beyond the chunks themselves:",
        ("stage", *Times._fields, "compile", "saved", "padding", "halo"),
        (
            (
                name,
                *(f"{seconds:,.2f}" for seconds in (*stats.times, stats.compile_seconds)),
                "unknown" if stats.saved_seconds is None else f"{stats.saved_seconds:,.2f}",
                f"{stats.padding_waste:.0%}",
                f"+{stats.halo_overhead:,.0%}",
            )
            for name, stats in by_stage.items()
        ),
    )
    if (total := total_saved(by_stage.values())) is not None:
        print(f"Batching {saving_text(total)} against one block a call, where the cost is known.")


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
    """Describe an op's class, as JSON."""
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
        "slots": slots or (1 if batch and not cls.op_uses_all_workers else None),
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
    if cls.op_is_pointwise or cls.op_changes_grid:
        return 0
    return _VARIES if cls.op_reach is None else list(cls.op_reach)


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
    """Return a value as strict JSON can hold it, which is without infinity or NaN."""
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
