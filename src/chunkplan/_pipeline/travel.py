"""Send a pipeline to another process, or open it anew in this one."""

from __future__ import annotations

from typing import Any

from chunkplan._digest import digest
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.remake import parts_of
from chunkplan._pipeline.worker import Wishes, kept_pipeline


class Parcel:
    """A pipeline as it is now, which plain pickle can carry to a worker.

    Raises
    ------
    InputError
        If an op or a source cannot travel.
    """

    __slots__ = ("__weakref__", "_content", "_key", "_wishes")

    def __init__(self, pipeline: Pipeline) -> None:
        from chunkplan._pipeline.packing import packed

        pipeline = pipeline._fresh()
        self._key, self._wishes = key_of(pipeline), Wishes.of(pipeline.engine)
        self._content = packed(pipeline)

    def opened(self) -> Pipeline:
        """On this process's worker engine. The latest few are built only once."""
        from chunkplan._pipeline.packing import unpacked

        return kept_pipeline(self._key, self._wishes, lambda on: unpacked(self._content, on))

    def __dask_tokenize__(self) -> object:
        return self._key, *self._wishes

    def __sizeof__(self) -> int:
        """dask goes by it when it weighs moving a parcel between workers."""
        return object.__sizeof__(self) + len(self._content)


def key_of(pipeline: Pipeline) -> str:
    """Equal for pipelines that compute the same chunks."""
    bound = pipeline._bound
    return digest(bound.node.lineage, bound.outline.tiling)


def reopened(pipeline: Pipeline) -> Pipeline:
    """With every source opened anew, so that no held chunk or old metadata is used.

    It keeps its engine, its ops and what its names mean now, and publishes no name.
    """
    made: dict[int, tuple[object, Any]] = {}

    def again(thing: object) -> Any:
        if id(thing) not in made:
            if (parts := parts_of(thing, pipeline.engine, is_twin=False)) is None:
                return thing
            # With the thing, so that its id stays its own.
            made[id(thing)] = thing, parts[0](*map(again, parts[1]))
        return made[id(thing)][1]

    result: Pipeline = again(pipeline)
    return result
