"""Which of a recipe's images read which."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from chunkplan._pipeline.catalogue import spelt
from chunkplan._pipeline.recipe.document import Chain, Image, Reference
from chunkplan._pipeline.recipe.problems import Problem

_MAX_INPUTS_IN_A_ROW = 50


def references_in(image: object, depth: int = 0) -> Iterator[tuple[Reference, int]]:
    """Each with the number of chains that it lies in."""
    if isinstance(image, Reference):
        yield image, depth
    elif isinstance(image, Chain):
        yield from references_in(image.source, depth + 1)
        for entry in image.entries:
            for value in entry.values.values():
                yield from references_in(value, depth + 1)


def check_references(images: Mapping[str, Image]) -> None:
    """A pipeline that is written inside an input counts as one more input in the row."""
    heights: dict[str, int] = {}

    def height(path: tuple[str, ...], above: int) -> int:
        if (name := path[-1]) not in heights:
            below = [0]
            for reference, depth in references_in(images[name]):
                if (inner := spelt(reference.name, images)) is None:
                    continue
                if inner in path:
                    cycle = " -> ".join((*path[path.index(inner) :], inner))
                    raise Problem(reference.line, f"its inputs make a cycle: {cycle}")
                steps = max(depth, 1)
                if above + steps + heights.get(inner, 0) > _MAX_INPUTS_IN_A_ROW:
                    raise Problem(
                        reference.line, f"over {_MAX_INPUTS_IN_A_ROW} inputs each read the next"
                    )
                below.append(steps + height((*path, inner), above + steps))
            heights[name] = max(below)
        return heights[name]

    for name in images:
        height((name,), 0)
