"""Where a layer lies in the viewer's world."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.display import is_rgb
from chunkplan._viewer.layers import own_placement
from chunkplan._viewer.napari_private import Layer

Placement: TypeAlias = dict[str, Any]
PLACEMENT = ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels")


def placement_of(layer: Layer) -> Placement:
    """The arguments that put another layer exactly where this one is."""
    placement = {name: getattr(layer, name) for name in PLACEMENT}
    return placement | {"affine": layer.affine.affine_matrix}


def take_units(layer: Layer, units: Sequence[Any]) -> None:
    """For a layer about to be replaced: napari warns while any two disagree, by their last axes."""
    own = [*layer.units]
    shared = min(len(own), len(units))
    if own[-shared:] != [*units[-shared:]]:
        layer.units = [*own[:-shared], *units[-shared:]]


def resampled(placement: Placement, origin: Any, step: Any) -> Placement:
    """For a layer whose voxel *i* lies at ``origin + i * step`` in the voxels of another."""
    linear = placement["rotate"] @ _shear_matrix(placement["shear"], len(step))
    return placement | {
        "translate": placement["translate"] + linear @ (origin * placement["scale"]),
        "scale": placement["scale"] * step,
    }


def axis_aligned(placement: Placement) -> tuple[Any, Any] | None:
    """The scale and the translation that say all of it. None if it turns, shears or mirrors."""
    affine, scale = placement["affine"], placement["scale"]
    linear = affine[:-1, :-1] @ placement["rotate"] @ _shear_matrix(placement["shear"], len(scale))
    stretch = np.diag(linear)
    if not np.allclose(linear, np.diag(stretch), atol=1e-12) or (stretch * scale <= 0).any():
        return None
    return stretch * scale, affine[:-1, :-1] @ placement["translate"] + affine[:-1, -1]


def regridded(placement: Placement, old: ArrayInfo, new: ArrayInfo) -> Placement:
    """For a layer of `new`, to lie over one of `old`: the same volume, on another grid."""
    if (old.axes, old.voxel_size, old.offset) == (new.axes, new.voxel_size, new.offset):
        return placement
    before, after = (info.axes[: len(info.axes) - is_rgb(info)] for info in (old, new))
    common = [letter for letter in after if letter in before]
    theirs, ours = ([axes.index(letter) for letter in common] for axes in (before, after))
    origin, step = np.zeros(len(before)), np.ones(len(before))
    sizes = np.take(old.voxel_size, theirs)
    origin[theirs] = (np.take(new.offset, ours) - np.take(old.offset, theirs)) / sizes
    step[theirs] = np.take(new.voxel_size, ours) / sizes
    moved = resampled(placement, origin, step)
    result: Placement = {name: list(values) for name, values in own_placement(new).items()}
    for name, values in result.items():
        for source, target in zip(theirs, ours, strict=True):
            values[target] = moved[name][source]
    moved["shear"] = _shear_matrix(moved["shear"], len(before))
    for name, extra in (("rotate", []), ("shear", []), ("affine", [-1])):
        result[name] = np.eye(len(after) + len(extra))
        rows, source_rows = ours + extra, theirs + extra
        result[name][np.ix_(rows, rows)] = moved[name][np.ix_(source_rows, source_rows)]
    return result


def _shear_matrix(shear: Any, ndim: int) -> Any:
    """napari gives a shear as a matrix, or as the values above its diagonal."""
    if np.ndim(shear) == 2:
        return shear
    matrix = np.eye(ndim)
    matrix[np.triu_indices(ndim, 1)] = shear
    return matrix
