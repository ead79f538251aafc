"""The ops that can be chosen by name, and their parameters as people type them.

An op is typed as ``gaussian:sigma=1,2,2,truncate=3``. A number for each channel is
``DAPI: 100, GFP: 300``, with or without braces.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from chunkplan import ops
from chunkplan._errors import InputError, describe
from chunkplan._graph.kernel_op import is_per_channel
from chunkplan._graph.op import Op

_GROUP = "chunkplan.ops"
_MAX_COMPARED = 60
# A name may have colons, since a number has none. With a comma it needs quotes.
_PAIR = re.compile(r"""\s*("(?:[^"\\]|\\.)*"\s*|'[^']*'\s*|[^,"'][^,]*):([^,:"']*)(?:,|$)""")
_BARE_NAME = re.compile(r"\w(?:[\w .+/-]*\w)?")


@functools.cache
def all_ops() -> dict[str, type[Op]]:
    """Return the built-in ops and those of other packages, by name."""
    found = _built_in_ops()
    for entry in metadata.entry_points(group=_GROUP):
        key = entry.name.lower().replace("-", "_")
        try:
            cls = entry.load()
            if not (isinstance(cls, type) and issubclass(cls, Op)):
                raise InputError(f"{cls!r} is not a subclass of Op or a kernel")
            if found.setdefault(key, cls) is not cls:
                raise InputError("another op has that name")
        except (Exception, SystemExit) as error:
            message = f"skipped the op {entry.name!r} ({entry.value}): {describe(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return found


def _built_in_ops() -> dict[str, type[Op]]:
    members = (getattr(ops, name) for name in ops.__all__)
    return {cls.name: cls for cls in members if isinstance(cls, type) and issubclass(cls, Op)}


def found_op(name: str) -> type[Op] | None:
    """Return the op of a name, however that is spelt, or None."""
    # Other packages are imported only when they may be needed.
    key = name.strip().lower().replace("-", "_")
    return _built_in_ops().get(key) or all_ops().get(spelt(key, all_ops()) or key)


def parse_op(text: str) -> Op:
    """Make an op from text such as ``gaussian:sigma=2``."""
    name, _, rest = text.partition(":")
    if "=" in name or "(" in name:
        raise InputError(f"cannot read the op {text!r}; write it like gaussian:sigma=2,truncate=3")
    if (cls := found_op(name)) is None:
        hint = suggestion(name, all_ops())
        known = ", ".join(all_ops())
        raise InputError(f"there is no op {name.strip()!r}{hint}; the ops are {known}")
    # A comma starts a new parameter only where a name and "=" follow it.
    unnamed, *named = re.split(r"(?:^|,)\s*([A-Za-z_][\w-]*)\s*=", rest)
    names = [spelt(each, cls.model_fields) or each for each in named[::2]]
    if repeated := [each for each, count in Counter(names).items() if count > 1]:
        raise InputError(f"{cls.name}: {repeated[0]} is given twice")
    values = [_parse_field(cls, n, each) for n, each in zip(names, named[1::2], strict=True)]
    first = (
        [_parse_field(cls, next(iter(cls.model_fields), ""), unnamed)] if unnamed.strip() else []
    )
    return cls(*first, **dict(zip(names, values, strict=True)))


def _parse_field(cls: type[Op], name: str, text: str) -> Any:
    """Read one parameter. A path or a URL stays whole, whatever commas and digits it has."""
    if name in cls.op_inputs or is_path(cls, name):
        return None if text.strip().lower() in ("", "none") else text.strip().strip("'\"")
    return parse_channels(text) if is_per_channel(cls, name) else parse_value(text)


def is_path(cls: type[Op], name: str) -> bool:
    return name in cls.model_fields and cls.model_fields[name].annotation is Path


def parse_value(text: str) -> Any:
    """Read None, a number, text, or a tuple of these. The op decides whether it is valid."""
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("()", "[]")
    if is_bracketed or "," in text:
        items = (text[1:-1] if is_bracketed else text).strip().removesuffix(",").split(",")
        return tuple(map(_scalar, items))
    return _scalar(text)


def parse_channels(text: str) -> Any:
    """Read a value as `parse_value` does, or a number for each channel as a dict."""
    rest = text.strip().removeprefix("{").removesuffix("}").strip()
    values: dict[int | str, Any] = {}
    while pair := _PAIR.match(rest):
        key = _channel(pair[1].strip())
        if key in values:
            break
        values[key] = _scalar(pair[2])
        rest = rest[pair.end() :]
    return values if values and not rest else parse_value(text)


def format_value(value: Any) -> str:
    """Return text that `parse_value`, or for a dict `parse_channels`, reads back as `value`."""
    if isinstance(value, dict):
        return ", ".join(f"{_channel_text(k)}: {format_value(v)}" for k, v in value.items())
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


def _channel(text: str) -> int | str:
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            return str(json.loads(text))
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else text.strip("'")


def _channel_text(key: int | str) -> str:
    is_bare = _BARE_NAME.fullmatch(str(key)) and _channel(str(key)) == key
    return str(key) if is_bare else json.dumps(str(key), ensure_ascii=False)


# Names as people spell them.


def folded(name: str) -> str:
    """Return a form that is equal for ``per_plane``, ``Per-Plane`` and ``PerPlane``."""
    return re.sub(r"[\s_-]", "", name).casefold()


def spelt(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is meant, if it is only written another way, or None."""
    alike = [each for each in known if folded(each) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " (did you mean ...?)" with the nearest known name, or "" if none is near."""
    names = {folded(each): each for each in known}
    near = difflib.get_close_matches(folded(name[:_MAX_COMPARED]), names, n=1, cutoff=0.7)
    return f" (did you mean {names[near[0]]!r}?)" if near else ""
