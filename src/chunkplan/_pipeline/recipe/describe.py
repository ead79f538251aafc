"""Describe a pipeline as a `Document`. It opens and reads nothing."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkplan._errors import InputError
from chunkplan._formats import place
from chunkplan._formats.overrides import Overrides
from chunkplan._graph.keys import identity
from chunkplan._graph.op import Op
from chunkplan._graph.source import Origin, Selection, Source
from chunkplan._grid.info import spatial_axes
from chunkplan._pipeline.catalogue import folded
from chunkplan._pipeline.engine import latest_with
from chunkplan._pipeline.open import Named, Warped, name_in, warp_parts
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.recipe.document import (
    SOURCE,
    Chain,
    Document,
    Entry,
    Image,
    InMemory,
    Reference,
    Step,
    Stored,
)
from chunkplan._pipeline.recipe.parameters import Slot, plain
from chunkplan._pipeline.recipe.references import references_in
from chunkplan._secrets import redacted
from chunkplan.ops import Warp


def described(
    pipeline: Pipeline, steps: Sequence[Step] | None = None, *, with_source: bool = True
) -> Document:
    """Every pipeline that it reads is one of the inputs, and so is a file that it reads twice."""
    describer = _Describer()
    source = describer.image(pipeline.source, pipeline, "input")
    describer.source = source
    steps = [Step(op) for op in pipeline.ops] if steps is None else steps
    chain = describer.chain(pipeline, source if with_source else None, steps)
    return _Trimmer(chain, describer.images).document(pipeline.name)


def described_op(op: Op) -> Document:
    """Alone, so a name means what it does in any engine."""
    describer = _Describer()
    chain = Chain(None, (describer.entry(op, True, None),))
    return _Trimmer(chain, describer.images).document(None)


class _Describer:
    def __init__(self) -> None:
        self.images: dict[str, Image] = {}
        """Each after those that it reads."""
        self.source: Reference | None = None
        self._references: dict[object, Reference] = {}
        self._unfinished: set[Pipeline] = set()

    def chain(self, pipeline: Pipeline, source: Image | None, steps: Sequence[Step]) -> Chain:
        entries = tuple(self.entry(*step, owner=pipeline) for step in steps)
        chunks = plain(np.asarray(pipeline.chunks).tolist())
        return Chain(source, entries, chunks, pipeline.padding)

    def entry(self, op: Op, is_enabled: bool, owner: Pipeline | None) -> Entry:
        values = dict(op)
        for name, value in op:
            if value is not None and Slot(type(op), name).is_image:
                try:
                    values[name] = self.image(value, owner, name)
                except InputError as error:
                    raise InputError(f"{op.name}'s {name}: {error}") from error
        return Entry(type(op), values, is_enabled)

    def image(self, value: Any, owner: Pipeline | None, label: str) -> Reference:
        value = (owner and owner.inputs.known(value)) or value
        if (name := value.name if isinstance(value, Named) else name_in(value)) is not None:
            return self._pipeline(_meant(name, owner), name)
        if isinstance(value, Pipeline):
            return self._pipeline(value, value.name or label)
        if isinstance(value, Warped):
            return self._warp((value.image, value.field, value.affine), owner)
        if isinstance(value, str) and place.scheme_of(place.cleaned(value)) == "warp":
            return self._warp(warp_parts(place.cleaned(value)), owner)
        stored = _stored(value) if isinstance(value, Source) else _unopened(value)
        return self._kept(repr(stored), stored, "image")

    def _pipeline(self, pipeline: Pipeline, label: str) -> Reference:
        if (reference := self._references.get(pipeline)) is not None:
            return self._as_read(reference)
        if pipeline in self._unfinished:
            raise InputError(f"the pipeline {label!r} would read itself")
        self._unfinished.add(pipeline)
        source = self.image(pipeline.source, pipeline, "input")
        chain = self.chain(pipeline, source, [Step(op) for op in pipeline.ops])
        self._unfinished.remove(pipeline)
        return self._kept(pipeline, chain, label) if pipeline.ops else source

    def _warp(self, parts: tuple[Any, Any, Any], owner: Pipeline | None) -> Reference:
        image, field, affine = parts
        source = self.image(image, owner, "input")
        chain = Chain(source, (self.entry(Warp(field, affine), True, owner),))
        return self._kept(repr(chain), chain, "warped")

    def _kept(self, key: object, image: Image, label: str) -> Reference:
        if key not in self._references:
            taken = {SOURCE, *map(folded, self.images)}
            label = " ".join(redacted(label, is_address=True).split()) or "input"
            labels = (f"{label} {n}" if n > 1 else label for n in range(1, len(taken) + 2))
            label = next(each for each in labels if folded(each) not in taken)
            self.images[label], self._references[key] = image, Reference(label)
        return self._as_read(self._references[key])

    def _as_read(self, reference: Reference) -> Reference:
        """Branches from the source follow it when the recipe is applied to other data."""
        return Reference(SOURCE) if reference == self.source else reference


class _Trimmer:
    """Drops what nothing reads, and writes a file that is read once where it is read."""

    def __init__(self, chain: Chain, images: dict[str, Image]) -> None:
        self._chain = chain
        self._images = images
        self._uses = Counter(each.name for each, _ in references_in(chain))
        for name, image in reversed(images.items()):
            if self._uses[name]:
                self._uses.update(each.name for each, _ in references_in(image))

    def document(self, name: str | None) -> Document:
        inputs = {
            label: self._trimmed(image)
            for label, image in self._images.items()
            if self._uses[label] and not self._is_inlined(label)
        }
        return Document(self._trimmed(self._chain), name, inputs)

    def _is_inlined(self, name: str) -> bool:
        return self._uses[name] == 1 and isinstance(self._images.get(name), Stored)

    def _trimmed(self, value: Any) -> Any:
        if isinstance(value, Reference) and self._is_inlined(value.name):
            return self._images[value.name]
        if not isinstance(value, Chain):
            return value
        entries = tuple(
            replace(entry, values={k: self._trimmed(v) for k, v in entry.values.items()})
            for entry in value.entries
        )
        return replace(value, source=self._trimmed(value.source), entries=entries)


def _meant(name: str, owner: Pipeline | None) -> Pipeline:
    if (names := latest_with(name) if owner is None else owner.engine.datasets) is None:
        raise InputError(f"no engine has a pipeline named {name!r}")
    if owner is not None and owner.is_frozen and (names, name) in owner.last_bound.names:
        return owner.last_bound.names[names, name].pipeline
    return names[name]


def _unopened(value: Any) -> Stored:
    """As a disabled step may name it."""
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(each, str | bytes | os.PathLike) for each in names):
        return Stored(InMemory(type(value).__name__, identity(value)))
    anchored = tuple(place.anchored(os.fsdecode(each)) for each in names)
    return Stored(anchored if len(anchored) > 1 else anchored[0])


def _stored(source: Source) -> Stored:
    info = source.info()
    target, infos = source.origin or Origin(None, source.infos)
    overrides = Overrides.between(infos, source.infos)
    if isinstance(target, Selection):
        return _selection(source, target, overrides)
    overrides = replace(
        overrides,
        forbidden_is_empty=source.forbidden_is_empty or None,
        **_shortened(overrides, source),
    )
    description = f"{source.format} of shape {info.shape}, {info.dtype}"
    return Stored(target or InMemory(description, source.token), overrides)


def _shortened(overrides: Overrides, source: Source) -> dict[str, Any]:
    """One unit for all spatial axes, where the others have none to change."""
    info = source.info()
    origin = source.origin
    if overrides.units is None or origin is None or not (spatial := spatial_axes(info.axes)):
        return {}
    short = replace(overrides, units=info.units[spatial[0]])
    is_enough = short.applied(origin.infos[:1], has_chunks=True)[0].units == info.units
    return {"units": short.units} if is_enough else {}


def _selection(source: Source, selection: Selection, overrides: Overrides) -> Stored:
    whole, axes, channel = selection
    info = source.info()
    own = whole.info()
    repeat = {a: n for a, n in zip(axes, info.shape, strict=True) if a not in own.axes}
    if not repeat and overrides.axes is None and overrides.chunks is None:
        # What was said of the part can be said of the whole, which is shorter.
        changes: dict[str, Any] = {
            name: [
                value[axes.index(letter)] if letter in axes else getattr(own, name)[axis]
                for axis, letter in enumerate(own.axes)
            ]
            for name, value in overrides.given.items()
            if name != "kind"
        }
        whole = Overrides(kind=overrides.kind, **changes).over(whole)
        overrides = Overrides()
    inner = _stored(whole)
    usual = (*repeat, *(letter for letter in own.axes if letter in axes))
    chosen = replace(
        Stored(inner) if inner.selection else inner,
        channel=channel,
        order=None if axes == usual else "".join(axes),
        repeat=repeat,
    )
    return Stored(chosen, overrides) if overrides.given else chosen
