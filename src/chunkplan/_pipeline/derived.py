"""Sources that are pipelines: ``dataset://name`` and ``warp://image?field=source``."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from chunkplan._errors import InputError, SourceError
from chunkplan._formats import address
from chunkplan._graph.source import Allocator, Channel, Pace, Source
from chunkplan._grid import Box
from chunkplan._pipeline import datasets
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan.ops import Warp

if TYPE_CHECKING:
    from chunkplan._pipeline.pipeline import Pipeline

_WARP = re.compile(r"warp://(.+?)[?&]((?:field|affine)=.*)", re.IGNORECASE | re.DOTALL)
_MOST_WARPS_IN_A_URL = 8


class Derived(Source):
    """A pipeline takes over its stages. As a plain source it is read through an engine."""

    _pace = Pace(slots=None)

    def _describe(self, pipeline: Pipeline) -> None:
        levels = range(min(pipeline._root.num_levels, pipeline.num_levels))
        self._infos, self._storage = tuple(map(pipeline.info, levels)), (None,) * len(levels)
        self._token = f"{self._format} {pipeline._node.lineage}"

    @property
    @abstractmethod
    def _reader(self) -> Pipeline: ...

    @abstractmethod
    def _in(self, engine: Engine) -> Pipeline | str:
        """What it is in an engine: a pipeline, or the name of one."""

    def _read(
        self, level: int, regions: Sequence[tuple[slice, ...]], empty: Allocator = np.empty
    ) -> list[NDArray[Any]]:
        arrays = []
        for region in regions:
            box = Box([axis.start for axis in region], [axis.stop for axis in region])
            steps = tuple(slice(None, None, axis.step) for axis in region)
            arrays.append(self._reader._fresh()._request(level, box)._wait()[steps].copy())
        return arrays


class Named(Derived):
    _format = "pipeline"

    def __init__(self, name: str, names: datasets.Datasets | None = None) -> None:
        """As a plain source it is what the name means now, by default in any engine."""
        self._name = name
        if (names := names or datasets.latest_with(name)) is None:
            raise SourceError(f"no engine has a pipeline named {name!r}")
        self._pipeline = names[name]._frozen()
        self._describe(self._pipeline)

    @property
    def _reader(self) -> Pipeline:
        return self._pipeline

    def _in(self, engine: Engine) -> str:
        return self._name


class Result(Derived):
    """A given pipeline, which no name stands for."""

    _format = "pipeline"

    def __init__(self, pipeline: Pipeline, name: str, channels: tuple[Channel, ...]) -> None:
        self._pipeline, self._name, self._channels = pipeline, name, channels
        self._describe(pipeline)

    @property
    def _reader(self) -> Pipeline:
        return self._pipeline

    def _in(self, engine: Engine) -> Pipeline:
        return self._pipeline


class Warped(Derived):
    _format = "warp"

    def __init__(self, image: Source, field: Source | None, affine: Any) -> None:
        self._name, self._channels = f"warped {image._name}", image._channels
        self.image, self.field, self.affine = image, field, affine
        # An engine of its own starts no thread, whereas the shared one would look for a GPU.
        self._describe(self._in(self._engine_of_names or Engine("cpu")))

    @property
    def _engine_of_names(self) -> Engine | None:
        parts = (self.image, self.field)
        engines = [each._reader.engine for each in parts if isinstance(each, Named)]
        inner = [each._engine_of_names for each in parts if isinstance(each, Warped)]
        return next(filter(None, engines + inner), None)

    @cached_property
    def _reader(self) -> Pipeline:
        return self._in(self._engine_of_names or default_engine())._frozen()

    def _in(self, engine: Engine) -> Pipeline:
        from chunkplan._pipeline.pipeline import Pipeline

        return Pipeline(self.image, [Warp(self.field, self.affine)], engine=engine)


def name_in(target: object) -> str | None:
    """The name in ``dataset://name``."""
    text = target.lstrip() if isinstance(target, str) else ""
    return text[len(datasets.SCHEME) :] if text.lower().startswith(datasets.SCHEME) else None


def open_warp(url: str, opened: Callable[[str], Source]) -> Warped:
    image, field, affine = warp_parts(url)
    displacements = None if field is None else opened(field)
    return Warped(opened(image), displacements, affine)


def warp_parts(url: str) -> tuple[str, str | None, list[str] | None]:
    """Its image, field and affine."""
    waiting = [url]
    for _ in range(_MOST_WARPS_IN_A_URL):
        inner = (address.cleaned(part) for part in _split(waiting.pop())[:2] if part)
        waiting += [each for each in inner if address.scheme_of(each) == "warp"]
        if not waiting:
            return _split(url)
    raise InputError(f"it has over {_MOST_WARPS_IN_A_URL} warps in one URL")


def _split(url: str) -> tuple[str, str | None, list[str] | None]:
    if (match := _WARP.fullmatch(url)) is None:
        raise InputError("write it as warp://<image>?field=<source>")
    _, *parts = re.split(r"(?:^|&)(field|affine)=", match[2], flags=re.IGNORECASE)
    options = {key.lower(): value for key, value in zip(parts[::2], parts[1::2], strict=True)}
    if len(options) < len(parts[::2]):
        raise InputError("it gives field or affine twice; percent-encode a warp inside a warp")
    field = _decoded(options["field"]) if "field" in options else None
    affine = unquote(options["affine"]).split(",") if "affine" in options else None
    return _decoded(match[1]), field, affine


def _decoded(part: str) -> str:
    """A part that was percent-encoded has no slash left, which a URL that is written out has."""
    return (
        part
        if "://" in part or not re.search(r"%(2F|5C|20)", part, re.IGNORECASE)
        else unquote(part)
    )
