"""Tell whether a pipeline is the one that an unfinished export was begun with."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from chunkplan._export.provenance.canonical import Check, Form, hashed
from chunkplan._export.provenance.op_print import built_in_form
from chunkplan._export.provenance.reachable import reached_from
from chunkplan._export.provenance.source_print import SourcePrinter, description_form
from chunkplan._formats.backing import backing_of
from chunkplan._graph.blend import BlocksNode
from chunkplan._graph.code_use import is_built_in
from chunkplan._graph.keys import content_of
from chunkplan._graph.node import Node, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.source import Selection, Source
from chunkplan._graph.warp import WarpNode
from chunkplan._pipeline.derived import Derived
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan.ops import Model

# Under another, the same code of the user's has another hash.
_SCHEME = f"2/{sys.implementation.cache_tag}/"


@dataclass(frozen=True)
class Fingerprint:
    """Its hashes are the same in every process, and the first two in every release."""

    recipe: str
    """If it differs, this is surely another computation."""
    sources: str
    """If it differs, these are surely other voxels or files, or they have changed."""
    surroundings: str
    """If it differs, this may be another computation."""
    unchecked: tuple[str, ...]
    """The names of the sources whose voxels could change with no trace in `sources`."""
    is_stale: bool
    """A file or an array may have changed since it was opened, and so from its held chunks."""
    has_own_ops: bool

    def comparable(self, key: dict[str, Any], surroundings: str) -> dict[str, Any]:
        """An unfinished export's key. If its recipe's hash says nothing, its shards must tell."""
        if self.has_own_ops and not str(surroundings).startswith(_SCHEME):
            return key | {"recipe": self.recipe}
        return key


def fingerprint(
    pipeline: Pipeline, check_cancelled: Callable[[], None] = lambda: None
) -> Fingerprint:
    """It lists every file of every source, and reads every NumPy array."""
    graph = _Graph(check_cancelled)
    recipe, sources = graph.image(pipeline), list(graph.voxels)
    forms: list[Form] = [our_version(), *graph.found_halos]
    # The list grows with the ops of the pipelines in it.
    for image in graph.referred_to:
        if isinstance(image, Pipeline | Source):
            forms.append(graph.image(image))
        elif (backing := backing_of(image)) is not None:
            forms.append(graph.sources.files.form(backing.files))
        else:
            graph.referred_to += (each for each in reached_from(image).images if each is not image)
    # An image that an op's code merely refers to is part of its surroundings.
    referred_to = list(graph.voxels)[len(sources) :]
    return Fingerprint(
        recipe,
        hashed(sources),
        _SCHEME + hashed([forms + graph.unsure + graph.sources.left_out, referred_to]),
        tuple(graph.sources.unchecked),
        graph.sources.files.is_stale or graph.sources.may_be_edited,
        bool(graph.unsure),
    )


def sources_as_version_1(pipeline: Pipeline, check_cancelled: Callable[[], None]) -> str:
    """What an unfinished export of version 1 has stored as its fingerprint's `sources`."""
    graph = _Graph(check_cancelled)
    graph.sources.files.as_version_1 = True
    graph.image(pipeline)
    return hashed(list(graph.voxels))


@functools.cache
def our_version() -> str | None:
    try:
        return metadata.version("napari-chunkplan")
    except metadata.PackageNotFoundError:
        return None


class _Graph:
    """Hashes op by op, so that it does not matter how ops are cut into stages or pipelines."""

    def __init__(self, check: Check) -> None:
        self.sources = SourcePrinter(self.image, check)
        self.unsure: list[str] = []
        """For each op of the user's, the hash of what may or may not decide its result."""
        self.found_halos: list[Form] = []
        """Of models. An export that was begun before they were found had none."""
        self.referred_to: list[Any] = []
        self.voxels: dict[str, int] = {}
        """The hash of each distinct source, and its number in the recipe."""
        self._hashes: dict[Node | Source, str] = {}

    def image(self, image: Pipeline | Source) -> str:
        if isinstance(image, Source):
            return self._source(image)
        return self._node(image._frozen()._node)

    def _node(self, last: Node) -> str:
        chain = [last]
        while chain[-1] not in self._hashes and chain[-1].inputs:
            chain.append(chain[-1].inputs[0])
        first = chain.pop()
        so_far = (
            self._source(first.source) if isinstance(first, SourceNode) else self._hashes[first]
        )
        for node in reversed(chain):
            # Any other node follows from the op before it.
            if isinstance(node, OpNode | WarpNode):
                for op in node.group.ops:
                    so_far = hashed(self._step(so_far, op, node))
            self._hashes[node] = so_far
        return so_far

    def _step(self, before: str, op: Op, node: OpNode | WarpNode) -> Form:
        others, settings = node.settings.others_of(op), node.settings
        form = {"of": before, "op": self._op(op, others), "padding": settings.padding}
        if others:
            form["with"] = {name: self._node(others[name]) for name in sorted(others)}
        # An op whose halo is too small gives another result on another grid.
        may_have_seams = isinstance(op, Model) or not is_built_in(type(op))
        if isinstance(node, BlocksNode):
            form["blocks"] = node.info(0).chunks
        elif may_have_seams and settings.chunks is not None and op.block is None:
            form["chunks"] = dict(settings.chunks)
        return form

    def _op(self, op: Op, inputs: Collection[str]) -> Form:
        if isinstance(op, Model) and op.halo is None:
            self.found_halos.append(list(op._network.field.halo))
        if is_built_in(type(op)):
            return built_in_form(op, inputs)
        content = content_of(op, inputs)
        self.unsure.append(content.unsure)
        self.referred_to += content.images
        sources = {name: self.image(each) for name, each in op if isinstance(each, Source)}
        return [content.sure, sources]

    def _source(self, source: Source) -> str:
        if source not in self._hashes:
            form = {"levels": description_form(source), **self._voxels_of(source)}
            self._hashes[source] = hashed(form)
        return self._hashes[source]

    def _voxels_of(self, source: Source) -> dict[str, Form]:
        """A part's description stands for the whole's, where a recipe may have moved it."""
        if isinstance(source, Derived):
            return {"pipeline": self.image(source._reader)}
        target = source._origin and source._origin.target
        if isinstance(target, Selection):
            whole, axes, channel = target
            own = whole.info().axes
            if axes == own:
                return self._voxels_of(whole)
            picks = [own.index(letter) if letter in own else None for letter in axes]
            return {"part": [self._voxels_of(whole), picks, channel]}
        voxels = hashed(self.sources.form(source))
        form: dict[str, Form] = {"source": self.voxels.setdefault(voxels, len(self.voxels))}
        return form | ({"forbidden_is_empty": True} if source._forbidden_is_empty else {})
