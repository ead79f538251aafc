"""An N5 dataset's axes and voxel size, in each dialect's own words. All of them put x first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from chunkplan._formats import ngff
from chunkplan._formats.attributes import cosem_transform, fiji_axes, fiji_calibration, first_of
from chunkplan._formats.metadata import (
    Axis,
    axes_named,
    calibration_of,
    described,
    downsampled,
    number,
)
from chunkplan._formats.voxels import Voxels
from chunkplan._grid import ArrayInfo

INHERITED = ("pixelResolution", "resolution", "offset", "units", "axes")
"""What a group's attributes say for all the datasets in it."""


def transform_of(image: dict[str, Any], entry: dict[str, Any]) -> Any:
    """A level of `multiscales` as COSEM would describe it. Fiji writes OME-NGFF's there."""
    if not (own := entry.get("coordinateTransformations")) or not (axes := ngff.axes_of(image)):
        return entry.get("transform")
    scale, translate = ngff.composed(
        [*own, *(image.get("coordinateTransformations") or ())], len(axes)
    )
    names, units = ([axis.get(key) for axis in axes] for key in ("name", "unit"))
    return {"axes": names, "scale": scale, "translate": translate, "units": units}


def infos_of(arrays: Sequence[Voxels], attributes: Sequence[Mapping[str, Any]]) -> list[ArrayInfo]:
    """For the levels of one pyramid, finest first."""
    ndim = len(arrays[0].shape)
    axes = (cosem_transform(attributes[0], ndim) or [_axes(attributes[0], ndim)])[0]
    shared = _calibration(attributes[0], axes)
    infos: list[ArrayInfo] = []
    for voxels, own in zip(arrays, attributes, strict=True):
        calibration, factors = _calibration(own, axes) or shared, _factors(own, ndim)
        # A resolution is that of the full-size data, unless each level gives its own.
        is_scaled = _sizes(calibration) != _sizes(shared) and not (
            factors and "pixelResolution" in own
        )
        if (transform := cosem_transform(own, ndim)) is not None:
            info = described(voxels, *transform)
        elif infos and not (calibration and (is_scaled or factors)):
            first = _factors(attributes[0], ndim) or [1.0] * len(factors)
            info = downsampled(infos[0], voxels, list(map(float.__truediv__, factors, first)))
        else:
            info = described(voxels, axes, calibration)
            info = replace(info, units=infos[0].units) if infos and not any(info.units) else info
            info = downsampled(info, voxels, factors) if factors and not is_scaled else info
        infos.append(info)
    return infos


def _sizes(calibration: Mapping[str, Axis]) -> list[float]:
    return [axis.size for axis in calibration.values()]


def _factors(attributes: Mapping[str, Any], ndim: int) -> list[float]:
    factors = attributes.get("downsamplingFactors")
    is_usable = isinstance(factors, list) and len(factors) <= ndim
    return [number(each, 1.0) for each in _c_order(factors) or ()] if is_usable else []


def _axes(attributes: Mapping[str, Any], ndim: int) -> tuple[str, ...]:
    if "pixelWidth" in attributes:
        return axes_named(fiji_axes(attributes, ndim), ndim)
    return axes_named(_c_order(attributes.get("axes")), ndim)


def _calibration(attributes: Mapping[str, Any], axes: Sequence[str]) -> dict[str, Axis]:
    if "pixelWidth" in attributes:
        return fiji_calibration(attributes)
    sizes = first_of(attributes, "pixelResolution", "resolution", "res")
    units = attributes.get("units")
    if isinstance(sizes, dict):
        units = sizes.get("unit")
        sizes = sizes.get("dimensions")
    offsets = first_of(attributes, "offset", "off")
    return calibration_of(axes, *map(_c_order, (sizes, offsets, units)))


def _c_order(values: Any) -> Any:
    return values[::-1] if isinstance(values, list) else values
