"""Which frame, slice and channel each page of a ScanImage file is, in every version."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tifffile

from chunkplan._errors import SourceError
from chunkplan._formats.assembled import Picked, Stack, slab
from chunkplan._formats.metadata import Axis, channel, number
from chunkplan._formats.tiff.makers import even_step
from chunkplan._formats.voxels import Voxels
from chunkplan._graph.source import Channel
from chunkplan._grid import Index

_PREFIX = re.compile(r"^(state\.acq|(scanimage\.)?SI\d?)\.")
_FRAME_NUMBER = [
    re.compile(rf"^{name}\s*=\s*(\d+)", re.MULTILINE)
    for name in ("frameNumberAcquisition", "(?:frameNumbers|Frame Number|Frame Tag)")
]
_COLOURS = {"red": "ff0000", "green": "00ff00", "blue": "0000ff", "gray": "ffffff"}
# Micrometres per degree, until someone has measured the objective.
_DEFAULT_OBJECTIVE = 15


class Scan(NamedTuple):
    """Pages go by channel, then repeat, then slice. Flyback frames end each volume."""

    channels: list[Channel]
    slices: int
    repeats: int
    flyback: int
    before: int
    """The frames of this acquisition that are in earlier files."""
    calibration: dict[str, Axis]
    notes: list[str]

    @property
    def volume_frames(self) -> int:
        return self.slices * self.repeats + self.flyback

    def unfolded(self, pages: Voxels) -> tuple[Voxels, tuple[str, ...], list[str]]:
        """With its axes and notes. `pages` has one axis before y and x."""
        count = len(self.channels)
        frames = pages.shape[0] // count
        skipped = -self.before % self.volume_frames
        slices = self.slices
        repeats = self.repeats
        volumes = (frames - skipped + self.flyback) // self.volume_frames
        if not frames:
            raise SourceError(f"it is cut short: it has fewer pages than its {count} channels")
        if volumes < 1:
            # A stack that was stopped early, or a part of one.
            volumes = 1
            repeats = min(repeats, frames)
            skipped = -self.before % self.repeats if frames >= 2 * repeats else 0
            slices = (frames - skipped) // repeats

        def page_at(index: Index) -> Voxels:
            time, z, c = index
            volume, repeat = divmod(time, repeats)
            frame = skipped + volume * self.volume_frames + z * repeats + repeat
            return slab(pages, frame * count + c)

        whole = Stack((volumes * repeats, slices, count), slab(pages, 0), page_at)
        kept = [axis for axis, side in enumerate(whole.shape) if side > 1 or axis > 2]
        unused = pages.shape[0] - volumes * (slices * repeats + self.flyback) * count
        notes = [f"{unused:,} of its pages make no whole volume or frame, and are left out."]
        axes = tuple("tzcyx"[axis] for axis in kept)
        return Picked(whole, kept), axes, self.notes + notes * (unused > 0)


def is_scanimage(page: Any) -> bool:
    return bool(page.is_scanimage or re.search(r"^scanimage\.SI", page.description, re.MULTILINE))


def scan_of(tif: Any) -> Scan:
    page = tif.pages.first
    header = _header(tif)

    def count(*keys: str) -> int:
        return max(int(number(_first(header, *keys), 1)), 1)

    averaged = count("hScan2D.logAverageFactor", "acqNumAveragedFrames", "numAvgFramesSave")
    taken = count("hStackManager.framesPerSlice", "acqNumFrames", "numberOfFrames")
    if header.get("averaging") and "numAvgFramesSave" not in header:
        averaged = taken
    slices = count(
        "hStackManager.actualNumSlices",
        "hStackManager.numSlices",
        "stackNumSlices",
        "numberOfZSlices",
    )
    is_fast = bool(_first(header, "hFastZ.enable", "fastZEnable"))
    if "hStackManager.stackMode" in header:
        is_fast = header["hStackManager.stackMode"] == "fast"
    repeats = 1 if is_fast else max(taken // averaged, 1)
    flyback = 0
    notes = []
    if not header.get("hStackManager.enable", True):
        slices = 1
    elif is_fast and "hStackManager.numFramesPerVolumeWithFlyback" in header:
        imaged = count("hStackManager.numFramesPerVolume")
        slices = slices if slices > 1 else imaged
        repeats = max(imaged // slices // averaged, 1)
        flyback = max(count("hStackManager.numFramesPerVolumeWithFlyback") - imaged, 0)
    elif is_fast:
        is_discarded = _first(header, "hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames")
        discarded = _first(header, "hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames")
        if is_discarded and discarded is None:
            slices = 1
            notes.append("It does not say how many frames are flyback, so its slices are along t.")
        elif is_discarded is None or is_discarded:
            flyback = int(number(discarded, 0))
    if slices == 1:
        repeats = 1
    if header.get("hRoiManager.mroiEnable"):
        notes.append("Its regions of interest are one above the other, as they are stored.")
    period = number(_first(header, "hRoiManager.scanFramePeriod", "scanFramePeriod"), 0)
    if rate := number(header.get("frameRate"), 0):
        period = 1 / rate
    calibration = _pixel_size(header, page) | {"z": Axis(_z_step(header), 0.0, "um")}
    # A motor's moves take a time that is not recorded.
    if slices == 1 or (is_fast and repeats == 1):
        calibration["t"] = Axis(period * averaged * (slices + flyback), 0.0, "s")
    found = (each.search(page.description) for each in _FRAME_NUMBER)
    first_frame = next((int(match[1]) for match in found if match), 1)
    before = max(first_frame - 1, 0) // averaged
    return Scan(_channels(header), slices, repeats, flyback, before, calibration, notes)


def _header(tif: Any) -> dict[str, Any]:
    """Without the prefix that tells the versions apart."""
    page = tif.pages.first
    try:
        settings = tifffile.read_scanimage_metadata(tif.filehandle)[0]
    except (TypeError, ValueError):
        settings = tifffile.matlabstr2py(f"{page.description}\n{page.software}")
    return {_PREFIX.sub("", key): value for key, value in settings.items()}


def _first(header: Mapping[str, Any], *keys: str) -> Any:
    return next((header[key] for key in keys if header.get(key, []) != []), None)


def _channels(header: Mapping[str, Any]) -> list[Channel]:
    listed = _first(header, "hChannels.channelSave", "channelsSave")
    saved = [n for n in range(1, 5) if header.get(f"savingChannel{n}")]
    if listed is not None:
        saved = np.ravel(listed).astype(int).tolist()
    if not saved:
        return [Channel()] * max(int(number(header.get("numberOfChannelsSave"), 1)), 1)
    names = dict(enumerate(np.ravel(header.get("hChannels.channelName", [])), 1))
    merged = _first(header, "hChannels.channelMergeColor", "channelsMergeColor")
    colours = dict(enumerate(np.ravel(merged), 1))
    return [channel(names.get(n, f"Channel {n}"), _COLOURS.get(colours.get(n, ""))) for n in saved]


def _z_step(header: Mapping[str, Any]) -> float:
    """Zero if it is unknown or uneven."""
    depths = np.ravel(header.get("hStackManager.zs", [])).tolist()
    if len(places := list(dict.fromkeys(depths))) > 1:
        return even_step(places)
    steps = ("hStackManager.actualStackZStepSize", "hStackManager.stackZStepSize")
    return number(_first(header, *steps, "stackZStepSize", "zStepSize"), 0)


def _pixel_size(header: Mapping[str, Any], page: Any) -> dict[str, Axis]:
    if header.get("hRoiManager.mroiEnable") or (
        header.get("objectiveResolution") == _DEFAULT_OBJECTIVE
    ):
        return dict.fromkeys("yx", Axis(0))
    corners = header.get("hRoiManager.imagingFovUm", [])
    if np.shape(corners) != (4, 2):
        return {}
    width, height = np.hypot(*np.diff(corners[:3], axis=0).T).tolist()
    return {
        "y": Axis(height / page.imagelength, 0.0, "um"),
        "x": Axis(width / page.imagewidth, 0.0, "um"),
    }
