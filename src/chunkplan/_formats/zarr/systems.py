"""The coordinate systems of OME-Zarr 0.6."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from chunkplan._errors import SourceError

_APPLIED = {"identity", "scale", "translation"}


def without_systems(image: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A pyramid's metadata as 0.5 has it: one list of axes, and plain lists of transformations.

    The levels lead to one system. If the only way on from there scales or shifts, it is taken.
    """
    systems = {each["name"]: each["axes"] for each in image["coordinateSystems"]}
    name = _name(image["datasets"][0]["coordinateTransformations"][-1]["output"])
    if name not in systems:
        raise SourceError(f"its levels lead to the coordinate system {name!r}, which it lacks")
    others = list(image.get("coordinateTransformations") or ())
    shared: list[dict[str, Any]] = []
    while len(onward := [each for each in others if _name(each.get("input")) == name]) == 1:
        steps = list(_steps(onward))
        target = _name(onward[0].get("output"))
        if target not in systems or not {step["type"] for step in steps} <= _APPLIED:
            break
        others.remove(onward[0])
        shared += steps
        name = target
    if kinds := sorted({step["type"] for step in _steps(others)} - {"identity"}):
        notes.append(f"It is placed in {name!r}, without its further {', '.join(kinds)}.")
    datasets = [
        each | {"coordinateTransformations": list(_steps(each["coordinateTransformations"]))}
        for each in image["datasets"]
    ]
    return {"axes": systems[name], "datasets": datasets, "coordinateTransformations": shared}


def _name(end: Any) -> Any:
    """Of a transformation's input or output; None if that is another image's. Drafts had text."""
    if isinstance(end, dict):
        return None if end.get("path") else end.get("name")
    return end


def _steps(transforms: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for each in transforms:
        yield from _steps(each["transformations"]) if each["type"] == "sequence" else [each]
