"""Turn stored pixels into the picture that their tags describe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from chunkplan._errors import SourceError
from chunkplan._formats.assembled import Flipped, Picked
from chunkplan._formats.voxels import Region, Voxels
from chunkplan._graph.source import Allocator

# The stored axes that run backwards. From 5 on, rows and columns then change places.
_BACKWARDS = {2: "x", 3: "yx", 4: "y", 5: "", 6: "y", 7: "yx", 8: "x"}
_LUMA = (0.299, 0.587, 0.114)


def is_transposed(keyframe: Any) -> bool:
    return keyframe.tags.valueof("Orientation") in (5, 6, 7, 8)


def upright(voxels: Voxels, axes: Sequence[str], keyframe: Any) -> Voxels:
    if backwards := _BACKWARDS.get(keyframe.tags.valueof("Orientation")):
        voxels = Flipped(voxels, [axes.index(letter) for letter in backwards if letter in axes])
    if is_transposed(keyframe) and {"y", "x"} <= set(axes):
        voxels = Picked(voxels, [axes.index({"y": "x", "x": "y"}.get(k, k)) for k in axes])
    return voxels


def check_colours(keyframe: Any) -> None:
    """While the file is open."""
    if _needs_rgb(keyframe) and (keyframe.is_subsampled or keyframe.dtype != np.uint8):
        raise SourceError("YCbCr that is subsampled or not 8-bit is supported only in JPEG")
    if _needs_rgb(keyframe):
        # tifffile loads a long tag's value when it is first asked for.
        keyframe.tags.valueof("YCbCrCoefficients")
        keyframe.tags.valueof("ReferenceBlackWhite")


def coloured(page: Voxels, keyframe: Any) -> Voxels:
    """`page` has tifffile's five axes."""
    if _needs_rgb(keyframe):
        return _Rgb(page, keyframe)
    # tifffile marks every boolean array so, and means it as it is stored.
    is_array = keyframe.parent.is_shaped or keyframe.parent.is_ome
    is_inverted = keyframe.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not is_array
    return _Inverted(page) if is_inverted and page.dtype.kind == "b" else page


def _needs_rgb(keyframe: Any) -> bool:
    """A codec for pictures gives RGB itself, if it has all three samples."""
    is_decoded = (
        keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS and keyframe.shaped[0] == 1
    )
    is_ycbcr = keyframe.photometric == tifffile.PHOTOMETRIC.YCBCR and keyframe.samplesperpixel == 3
    return bool(is_ycbcr and not is_decoded)


class _Inverted(Voxels):
    def __init__(self, inner: Voxels) -> None:
        self.resemble(inner)
        self._inner = inner

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        return [~array for array in self._inner.read(regions)]


class _Rgb(Voxels):
    """By section 21 of TIFF 6.0."""

    def __init__(self, inner: Voxels, keyframe: Any) -> None:
        self.resemble(inner)
        self._inner = inner
        self._axis = 0 if inner.shape[0] == 3 else 4
        self._luma = _fractions(keyframe, "YCbCrCoefficients", _LUMA)
        ends = _fractions(keyframe, "ReferenceBlackWhite", (0, 255, 128, 255, 128, 255))
        self._black = ends[::2]
        self._gain = np.divide((255, 127, 127), ends[1::2] - ends[::2])

    def read(self, regions: Sequence[Region], empty: Allocator = np.empty) -> list[NDArray[Any]]:
        axis = self._axis
        whole = [(*region[:axis], slice(0, 3), *region[axis + 1 :]) for region in regions]
        return [
            np.ascontiguousarray(np.moveaxis(self._converted(array)[..., region[axis]], -1, axis))
            for array, region in zip(self._inner.read(whole), regions, strict=True)
        ]

    def _converted(self, array: NDArray[Any]) -> NDArray[Any]:
        scaled = (np.moveaxis(array, self._axis, -1) - self._black) * self._gain
        luma, blueness, redness = np.moveaxis(scaled, -1, 0)
        of_red, of_green, of_blue = self._luma
        red = luma + redness * (2 - 2 * of_red)
        blue = luma + blueness * (2 - 2 * of_blue)
        green = (luma - of_red * red - of_blue * blue) / of_green
        return np.stack([red, green, blue], -1).round().clip(0, 255).astype(np.uint8)


def _fractions(keyframe: Any, tag: str, default: Sequence[float]) -> NDArray[Any]:
    pairs = keyframe.tags.valueof(tag)
    return np.array(default) if pairs is None else np.divide(pairs[::2], pairs[1::2])
