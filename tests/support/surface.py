"""What is public, as found in the code."""

import dataclasses
import inspect
import re
from pathlib import Path

from pydantic import BaseModel

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.verify import Verification
from chunkplan._graph.plan import Dispatch, Explanation, Plan, StagePlan
from chunkplan._graph.source import Channel
from chunkplan._pipeline.backend import Request
from chunkplan._schedule.stats import EngineStats, StageStats, Times

PINNED = Path(__file__).parents[1] / "public_surface.txt"
# Users get these from a public call, and never make one.
RESULTS = (
    *(Channel, Dispatch, EngineStats, Explanation, Plan),
    *(Request, StagePlan, StageStats, Times, Verification),
)


def signature(function):
    """With no annotations and no `self`."""
    if inspect.isclass(function) and issubclass(function, cp.Op):
        parameters = sorted(_parameters_of_op(function), key=lambda each: each.kind)
    else:
        parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _parameters_of_op(cls):
    for name, field in cls.model_fields.items():
        make = inspect.Parameter
        kind = make.KEYWORD_ONLY if field.kw_only else make.POSITIONAL_OR_KEYWORD
        yield make(name, kind, default=make.empty if field.is_required() else field.default)


def members(cls):
    """By name: its signature, or "" if it is no method."""
    fields = cls.__dataclass_fields__ if dataclasses.is_dataclass(cls) else ()
    names = set(getattr(cls, "__all__", [*dir(cls), *fields]))
    for base in (BaseModel, Exception, tuple, cp.Op):
        if issubclass(cls, base) and cls is not base:
            names -= set(dir(base))
    found = {
        name: getattr(cls, name, None)
        for name in sorted(names)
        if not name.startswith(("_", "op_"))
    }
    return {name: signature(each) if callable(each) else "" for name, each in found.items()}


def top_level():
    """Like `members`, for `chunkplan`. Only classes that users make have a signature."""
    unmade = ("ArrayInfo", "Cancelled", "ChunkplanError", "Op", "Source", "ops")
    return {name: "" if name in unmade else signature(getattr(cp, name)) for name in cp.__all__}


def classes():
    named = [getattr(module, name) for module in (cp, ops) for name in module.__all__]
    return [*filter(inspect.isclass, named), *RESULTS]


def lines_of(prefix, found):
    return {f"{prefix}.{name}{parameters}" for name, parameters in found.items()}


def pinned(pattern=""):
    lines = PINNED.read_text("utf-8").splitlines()
    return {line for line in lines if not line.startswith("#") and re.match(pattern, line)}
