"""Ops and their parameters as people type them: ``gaussian:sigma=1,2,2,truncate=3``."""

from __future__ import annotations

import re
from typing import Any

from chunkplan._errors import InputError
from chunkplan._graph.op import Op
from chunkplan._pipeline.catalogue import op_named


def parse_op(text: str) -> Op:
    name, _, rest = text.partition(":")
    cls = op_named(name)
    # A comma starts a new parameter only where a name and "=" follow it.
    unnamed, *named = re.split(r"(?:^|,)\s*([A-Za-z_]\w*)\s*=", rest)
    spellings = {field.lower(): field for field in cls.model_fields}
    names = [n if n in cls.model_fields else spellings.get(n.lower(), n) for n in named[::2]]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise InputError(f"{cls.name}: {repeated[0]} is given twice")
    parameters = dict(zip(names, map(parse_value, named[1::2]), strict=True))
    return cls(*([parse_value(unnamed)] if unnamed.strip() else []), **parameters)


def parse_value(text: str) -> Any:
    """None, a number, text, or a tuple of these. The op decides whether it is valid."""
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("()", "[]")
    if is_bracketed or "," in text:
        items = (text[1:-1] if is_bracketed else text).strip().removesuffix(",").split(",")
        return tuple(map(_scalar, items))
    return _scalar(text)


def format_value(value: Any) -> str:
    """The text that `parse_value` reads back as `value`."""
    if isinstance(value, tuple | list):
        return ", ".join(map(format_value, value)) + "," * (len(value) == 1)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def _scalar(text: str) -> Any:
    text = text.strip().strip("'\"")
    if text.lower() in ("", "none"):
        return None
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
