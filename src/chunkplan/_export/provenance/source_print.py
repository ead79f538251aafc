"""What a source's voxels are, and how it describes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkplan._export.provenance.canonical import (
    Check,
    Form,
    array_form,
    hashed,
    name_of,
    scalar,
    unordered,
)
from chunkplan._export.provenance.file_print import FilePrinter
from chunkplan._export.provenance.reachable import reached_from
from chunkplan._formats.address import scheme_of
from chunkplan._formats.arrays import ArraySource
from chunkplan._formats.backing import backing_of
from chunkplan._formats.server import lasting_parameters
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.source import Source
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._secrets import redacted

# How dask names a task that it has not hashed.
_RANDOM_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{12}4[0-9a-f]{19}")


def description_form(source: Source) -> Form:
    """Without its chunks, which change no voxel."""
    return list(map(_level_form, source._infos))


def _level_form(info: ArrayInfo) -> Form:
    return {
        "axes": "".join(info.axes),
        "shape": info.shape,
        "dtype": info.dtype.name,
        # A recipe's coarser levels are reckoned anew from its finest, with other rounding.
        "voxel_size": [f"{each:.12g}" for each in info.voxel_size],
        "offset": [f"{each + 0.0:.12g}" for each in info.offset],
        "units": info.units,
        "kind": info.kind,
    }


class SourcePrinter:
    def __init__(self, image_form: Callable[[Pipeline | Source], Form], check: Check) -> None:
        self._image_form, self._check = image_form, check
        self._arrays: dict[int, tuple[object, Form, bool]] = {}
        """By id: the array, so that the id stays its own, its form, and whether that is sure."""
        self.files = FilePrinter(check)
        self.unchecked: dict[str, None] = {}
        self.may_be_edited = False
        self.left_out: list[Any] = []
        """What may tell voxels apart, but may also differ between processes."""

    def form(self, source: Source) -> Form:
        if isinstance(source, CellsSource):
            return {"cells": [source.info().shape, source._seed]}
        form: dict[str, Form] = {}
        is_sure = isinstance(source, StoredSource | ArraySource) and not source._is_remote
        if source._files.paths:
            form["files"] = self.files.form(source._files, source._opened_ns)
        target = source._origin and source._origin.target
        if isinstance(target, str) and scheme_of(target):
            form["url"] = _without_secrets(target)
            query = target.partition("#")[0].partition("?")[2]
            if source._is_remote and (chosen := lasting_parameters(query)):
                form["query"] = hashed(chosen)
        if isinstance(source, ArraySource):
            levels = [self._array(each, source._opened_ns) for each in source._arrays]
            form["arrays"] = [each for each, _ in levels]
            is_sure = all(each for _, each in levels)
            self.may_be_edited = self.may_be_edited or source._may_be_edited()
        elif not is_sure:
            shapes = [[each.shape, each.dtype.name] for each in source._infos]
            form["stored"] = [shapes, source._storage]
        if not is_sure:
            self.unchecked[redacted(source._name)] = None
        return form

    def _array(self, array: Any, opened_ns: int) -> tuple[Form, bool]:
        """Its form, and whether other voxels would surely give another."""
        if (backing := backing_of(array)) is not None:
            form = {"files": self.files.form(backing.files, opened_ns)}
            return form, backing.is_sure
        if name_of(type(array)) == "chunkplan.LazyArray" and array._is_unchanged:
            array = array._window
        if isinstance(array, Window):
            picks = list(map(scalar, array.picks))
            return {"window": [self._image_form(array.pipeline), array.level, picks]}, True
        if isinstance(array, Pipeline | Source):
            return {"image": self._image_form(array)}, True
        if id(array) not in self._arrays:
            self._arrays[id(array)] = (array, *self._unbacked(array, opened_ns))
        return self._arrays[id(array)][1:]

    def _unbacked(self, array: Any, opened_ns: int) -> tuple[Form, bool]:
        if isinstance(array, np.ndarray):
            return array_form(array, self._check), True
        dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        form = {"type": name_of(type(array)), "shape": list(map(int, array.shape))}
        form["dtype"] = dtype.name
        is_dask = hasattr(array, "__dask_layers__") and array.__dask_graph__() is not None
        if not is_dask and form["type"] != "xarray.Variable":
            return form, False
        images, is_complete = reached_from(array)
        if is_dask and len(images) == 1 and _only_wraps(array, images[0]):
            return self._array(images[0], opened_ns)
        held = [self._array(each, opened_ns)[0] for each in images]
        if is_complete:
            form["holds"] = unordered(held)
        if is_dask and images and _has_lasting_name(array, images):
            form["name"] = array.name
        elif is_dask:
            self.left_out.append(array.name)
        # Its tasks may read, or do, anything else.
        return form, False


def _without_secrets(url: str) -> str:
    """A password or a signature is renewed while the voxels stay."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0]).rstrip("/")


def _only_wraps(array: Any, image: Any) -> bool:
    """As `dask.array.from_array` and `from_zarr` do, with their own way of slicing it."""
    layers = array.__dask_graph__().layers
    if set(layers) != {array.name, f"original-{array.name}"} or array.shape != image.shape:
        return False
    task = getattr(layers[array.name], "task", None)
    return name_of(getattr(task, "func", None)).startswith("dask.")


def _has_lasting_name(array: Any, images: list[Any]) -> bool:
    """Whether the same steps would give it the same name in another process."""
    from dask.tokenize import tokenize

    if any(isinstance(each, Pipeline | Source | Window) for each in images):
        return False
    if any(_RANDOM_NAME.search(str(name)) for name in array.__dask_graph__().layers):
        return False
    try:
        tokenize(
            [each for each in images if not isinstance(each, np.ndarray)], ensure_deterministic=True
        )
    except Exception:  # Each library has its own way of refusing to be pickled.
        return False
    return True
