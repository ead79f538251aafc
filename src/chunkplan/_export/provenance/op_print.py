"""A built-in op as its name and parameters, spelled as unfinished exports keep them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from chunkplan import ops
from chunkplan._export.provenance.canonical import Form, NotPlain, array_form, scalar, unordered
from chunkplan._graph.op import Op

# The checksum stands for the file wherever that lies, and a batch changes no result.
_IDLE_MODEL_FIELDS = ("path", "batch")


def built_in_form(op: Op, inputs: Collection[str]) -> Form:
    """Without the fields `inputs`. It has no entry for whatever is as usual."""
    idle = (*inputs, *_IDLE_MODEL_FIELDS) if isinstance(op, ops.Model) else inputs
    parameters = {}
    for name, field in type(op).model_fields.items():
        if name not in idle:
            # A later release may add a field, whose default then does what was done before.
            form = _value(getattr(op, name))
            if field.is_required() or form != _value(field.get_default(call_default_factory=True)):
                parameters[name] = form
    entries = {"name": op.name, "parameters": parameters, "token": _value(op.cache_token())}
    return {key: value for key, value in entries.items() if value not in (None, {})}


def _value(value: Any) -> Form:
    with contextlib.suppress(NotPlain):
        # To a built-in op, 2.0 is 2.
        return scalar(int(value) if isinstance(value, float) and value.is_integer() else value)
    if isinstance(value, np.ndarray):
        return array_form(value)
    if isinstance(value, dict):
        return {"dict": unordered(map(_value, value.items()))}
    return list(map(_value, value))
