"""Find the images that a dask graph, a wrapper or an op holds."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from chunkplan._formats.backing import backing_of
from chunkplan._graph.code_use import is_installed, package_of
from chunkplan._graph.keys import attributes_of, members_of, outside_of
from chunkplan._graph.op import Op
from chunkplan._graph.source import Source
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window

_MOST_OBJECTS = 200_000
_LEAVES = (str, bytes, int, float, slice, type(None), type, ModuleType, np.generic, np.dtype)
# Other libraries' objects lead to all that a process has, such as every layer of a viewer.
_WRAPPING_PACKAGES = ("dask", "xarray", "types")


class Reached(NamedTuple):
    images: list[Any]
    """Pipelines, their windows, sources, and arrays that have a `Backing`."""
    is_complete: bool


def reached_from(root: object) -> Reached:
    """Nearest first, so a graph's stored arrays are found even if it is too large to search."""
    images, waiting, seen = [], deque([root]), {id(root): root}
    while waiting:
        value = waiting.popleft()
        is_ours = isinstance(value, Pipeline | Source | Window)
        if is_ours or (hasattr(type(value), "shape") and backing_of(value)):
            images.append(value)
            continue
        with contextlib.suppress(Exception):  # A user's object can raise anything.
            for each in islice(_inside(value), max(_MOST_OBJECTS - len(seen), 0)):
                if not isinstance(each, _LEAVES) and id(each) not in seen:
                    seen[id(each)] = each
                    waiting.append(each)
    return Reached(images, len(seen) < _MOST_OBJECTS)


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return outside_of(value).values()
    if type(value).__module__ == "chunkplan._pipeline.dask_array":
        return attributes_of(value).values()
    if isinstance(value, Op):
        own = (cls for cls in type(value).__mro__ if cls not in Op.__mro__)
        members = (each for cls in own for each in members_of(cls).values())
        return [*attributes_of(value).values(), *members]
    is_array = hasattr(type(value), "__getitem__") and hasattr(type(value), "shape")
    if is_array or package_of(type(value)) in _WRAPPING_PACKAGES or not is_installed(type(value)):
        return attributes_of(value).values()
    return ()
