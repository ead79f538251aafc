"""The ops that can be chosen by name: the built-in ones, and those of other packages."""

from __future__ import annotations

import functools
import warnings
from importlib import metadata

from chunkplan import ops
from chunkplan._errors import InputError, describe
from chunkplan._graph.op import Op
from chunkplan._pipeline.spelling import spelt, suggestion

_GROUP = "chunkplan.ops"


def op_named(name: str) -> type[Op]:
    if (cls := found_op(name)) is None:
        hint, names = suggestion(name, all_ops()), ", ".join(all_ops())
        raise InputError(f"there is no op {name.strip()!r}{hint}; the ops are {names}")
    return cls


def found_op(name: str) -> type[Op] | None:
    # Other packages are imported only when they may be needed.
    key = name.strip().lower().replace("-", "_")
    return _built_in_ops().get(key) or all_ops().get(spelt(key, all_ops()) or key)


@functools.cache
def all_ops() -> dict[str, type[Op]]:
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
