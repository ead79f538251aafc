"""What each instrument maker's own TIFF tags say of axes, voxel size and channels."""

from __future__ import annotations

import functools
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile.tifffile import metaseries_description_metadata

from chunkplan._errors import SourceError, describe
from chunkplan._formats.metadata import COLOURS, Axis, channel, number, parse_xml, text_of
from chunkplan._formats.voxels import Picked, Stack, Voxels, slab
from chunkplan._graph.source import Channel
from chunkplan._grid import Index
from chunkplan._grid.info import length_ratio, short_unit

_UNKNOWN = Axis(0.0)
# Stages report their positions with some jitter.
_STEP_TOLERANCE = 0.1
# Zeiss gives the pixel size that a picture of this width would have.
_ZEISS_WIDTH = 1024
_HARMONY_NAME = re.compile(r"r\d+c\d+f\d+p\d+-ch(\d+)")
_HARMONY_INDEXES = ("Index.idx.xml", "Index.ref.xml", "Index.xml")
_HARMONY_TAG = 65500
_FLEX_TAG = 65200
_GATAN_TAGS = {"x": (65009, 65003), "y": (65010, 65004), "z": (65011, 65005)}
_NDPI_DEPTH_TAG = 65424
_SCANIMAGE_PREFIX = re.compile(r"^(state\.acq|(scanimage\.)?SI\d?)\.")
_FRAME_NUMBER = [
    re.compile(rf"^{name}\s*=\s*(\d+)", re.MULTILINE)
    for name in ("frameNumberAcquisition", "(?:frameNumbers|Frame Number|Frame Tag)")
]
# Micrometres per degree, until someone has measured the objective.
_DEFAULT_OBJECTIVE = 15


class MakerTags(NamedTuple):
    """What a maker's tags say of one series."""

    calibration: dict[str, Axis]
    """A size of zero says that it is unknown, whatever the general tags claim."""
    channels: Sequence[Channel] = ()
    pages_along: str = ""
    """The axis that its pages lie along, where tifffile does not tell."""
    notes: Sequence[str] = ()


def read_tags(tif: Any, series: Any) -> MakerTags:
    """Return what the tags of the first maker that knows the file say."""
    for maker, (flag, read) in _MAKERS.items():
        try:
            if (not flag or getattr(tif, flag)) and (tags := read(tif, series)) is not None:
                return tags
        except Exception as error:  # The voxels are good without it.
            note = f"Its {maker} metadata is unreadable, so it has no pixel size: {describe(error)}"
            return MakerTags(_plane(0, 0, None), notes=[note])
    return MakerTags({})


def length(size: Any, unit: Any, to_unit: str | None = None) -> Axis:
    """Return an axis of this size, which is unknown if `unit` is no length, such as "1/nm"."""
    unit = text_of(unit)
    if short_unit(unit) is None:
        return _UNKNOWN
    converted = number(size, 0) * length_ratio(unit, to_unit)
    return Axis(float(f"{converted:.12g}"), 0.0, to_unit or unit)


def _plane(height: Any, width: Any, unit: Any, to_unit: str | None = None) -> dict[str, Axis]:
    return {"y": length(height, unit, to_unit), "x": length(width, unit, to_unit)}


def _even_step(places: Sequence[float]) -> float:
    """Return the step between positions, or 0 unless they are evenly spaced."""
    steps = np.diff(places)
    is_even = len(steps) and np.allclose(steps, steps.mean(), _STEP_TOLERANCE, 0)
    return abs(float(steps.mean())) if is_even else 0.0


def _micro_manager(tif: Any, series: Any) -> MakerTags | None:
    """Read Micro-Manager's stacks, NDTiff, and its separate image files."""
    imagej = tif.imagej_metadata or {}
    info = imagej.get("Info", "")
    if tif.is_micromanager:
        plane = tif.pages.first.tags.valueof("MicroManagerMetadata") or {}
    elif info.startswith("{") and '"PixelSizeUm"' in info:
        # Fiji may have added lines of its own.
        plane, _ = json.JSONDecoder().raw_decode(info)
    else:
        return None
    settings = tif.micromanager_metadata or {}
    summary = settings.get("Summary") or plane.get("Summary") or {}
    size = plane.get("PixelSizeUm", summary.get("PixelSize_um"))
    calibration = {} if size is None else _plane(size, size, "um")
    if "z-step_um" in summary:
        calibration["z"] = length(summary["z-step_um"], "um")
    interval = number(summary.get("Interval_ms"), 0)
    if interval and not summary.get("CustomIntervals_ms"):
        calibration["t"] = Axis(interval / 1000, 0.0, "s")
    if not tif.is_micromanager:
        # Fiji keeps this text as it was when an image is resized, resliced or calibrated anew.
        per_cm = tif.pages.first.tags.valueof("ResolutionUnit") == tifffile.RESUNIT.CENTIMETER
        stated = "yx" * ("unit" in imagej and not per_cm)
        stated += "z" * ("spacing" in imagej or bool(stated and "slices" in imagej))
        stated += "t" * ("finterval" in imagej)
        calibration = {k: axis for k, axis in calibration.items() if k not in stated}
    names = _listed(summary.get("ChNames"))
    colours = dict(zip(names, map(_packed, _listed(summary.get("ChColors"))), strict=False))
    colours |= _display_colours(settings.get("DisplaySettings"))
    if series.kind == "ndtiff":
        # tifffile numbers named channels as they first appear.
        index = tifffile.read_ndtiff_index(Path(tif.filehandle.dirname) / "NDTiff.index")
        found = dict.fromkeys(entry[0].get("channel") for entry in index)
        names = [name for name in found if isinstance(name, str)] or names
    elif "C" not in series.axes and plane.get("Channel"):
        names = [plane["Channel"]]
    return MakerTags(calibration, [channel(name, colours.get(name)) for name in names])


def _listed(value: Any) -> list[Any]:
    """Return a list, which some versions write as text."""
    return list(json.loads(value) if isinstance(value, str) else value or ())


def _packed(colour: Any) -> str:
    """Return as hexadecimal a Java colour: alpha, red, green and blue in a signed integer."""
    return f"{int(colour) % 2**24:06x}"


def _display_colours(settings: Any) -> dict[str, Any]:
    """Return colours by channel. Version 1.4 keeps a list, and 2 a tree of typed values."""
    try:
        if isinstance(settings, list):
            return {each["Name"]: _packed(each["Color"]) for each in settings}
        return {
            each["Channel"]["scalar"]: each["Color"]["scalar"]["Components"]
            for each in settings["map"]["ChannelSettings"]["array"]
        }
    except (KeyError, TypeError):
        return {}


def _metaseries(tif: Any, series: Any) -> MakerTags | None:
    count = series.size // series.keyframe.size
    pages = (tif.pages.get(number % count) for number in (0, 1, -1))
    texts = (page.description or series.keyframe.description for page in pages)
    first, second, last = (metaseries_description_metadata(text)["PlaneInfo"] for text in texts)
    unit = first.get("spatial-calibration-state") and first.get("spatial-calibration-units")
    calibration = {k: length(first.get(f"spatial-calibration-{k}"), unit) for k in "yx"}
    start, following, end = (number(each.get("z-position"), 0) for each in (first, second, last))
    name = first.get("_IllumSetting_")
    if name != second.get("_IllumSetting_"):
        return MakerTags(calibration)
    if start != following:
        step = (end - start) / (count - 1)
        is_even = _even_step([start, following, following + step])
        calibration["z"] = length(abs(step) if is_even else 0, "um")
    is_still = "z-position" in first and start == following == end
    return MakerTags(calibration, [channel(name)], "t" * is_still)


def _stk(tif: Any, series: Any) -> MakerTags | None:
    if not (stk := tif.stk_metadata).get("SpatialCalibration"):
        return None
    sides = {"z": "ZDistance", "y": "YCalibration", "x": "XCalibration"}
    unit = stk.get("CalibrationUnits")
    return MakerTags({k: length(np.ravel(stk.get(key, 0))[0], unit) for k, key in sides.items()})


def _lsm(tif: Any, series: Any) -> MakerTags | None:
    lsm = tif.lsm_metadata
    sizes = {k: length(lsm.get(f"VoxelSize{k.upper()}"), "m", "um") for k in "zyx"}
    looks = lsm.get("ChannelColors", {})
    colours = [np.divide(each, 255).tolist() for each in looks.get("Colors", ())]
    return MakerTags(
        sizes | {"t": Axis(number(lsm.get("TimeIntervall"), 0), 0.0, "s")},
        list(map(channel, looks.get("ColorNames") or [None] * len(colours), colours)),
    )


def _fluoview(tif: Any, series: Any) -> MakerTags | None:
    """Read FluoView's header, which Andor's iQ writes too."""
    calibration = {}
    for name, _, _, step, unit in tif.fluoview_metadata["Dimensions"]:
        letter = tifffile.TIFF.MM_DIMENSIONS.get(name.upper(), "Q").lower()
        if letter in "zyx":
            calibration[letter] = length(step, unit)
        elif letter == "t" and unit in ("s", "ms"):
            calibration[letter] = Axis(number(step, 0), 0.0, unit)
    return MakerTags(calibration)


def _nih(tif: Any, series: Any) -> MakerTags | None:
    nih = tif.nih_metadata
    width = nih["XScale"] and 1 / nih["XScale"]
    return MakerTags(_plane(width * (nih["PixelAspectRatio"] or 1), width, nih["XUnit"]))


def _fei(tif: Any, series: Any) -> MakerTags | None:
    sections = (tif.fei_metadata.get(name, {}) for name in ("Scan", "EScan", "IScan"))
    scan: dict[str, Any] = next((each for each in sections if "PixelWidth" in each), {})
    width = scan.get("PixelWidth")
    return MakerTags(_plane(scan.get("PixelHeight", width), width, "m", "nm"))


def _zeiss_sem(tif: Any, series: Any) -> MakerTags | None:
    sem = tif.sem_metadata
    shrink = _ZEISS_WIDTH / tif.pages.first.imagewidth
    if len(named := sem.get("ap_image_pixel_size", ())) == 3:
        _, size, unit = named
    elif len(sem[""]) > 3:
        size = sem[""][3] * shrink
        unit = "m"
    elif len(named := sem.get("ap_pixel_size", ())) == 3 and shrink == 1:
        _, size, unit = named
    else:
        return MakerTags(_plane(0, 0, None))
    return MakerTags(_plane(size, size, unit, "nm"))


def _tvips(tif: Any, series: Any) -> MakerTags | None:
    header = tif.tvips_metadata
    return MakerTags(_plane(header.get("PixelSizeY"), header.get("PixelSizeX"), "nm"))


def _olympus_sis(tif: Any, series: Any) -> MakerTags | None:
    if not (sis := tif.sis_metadata):
        return None
    # With no calibration it writes 1, in metres.
    height, width = (sis.get(f"pixelsize{k}", 0) % 1 for k in "yx")
    bands = sis.get("Band", ())
    channels = [channel(b.get("Name"), (b["LUT"][-1:] / 255).ravel().tolist()) for b in bands]
    return MakerTags(_plane(height, width, "m", "um") if "pixelsizex" in sis else {}, channels)


def _eer(tif: Any, series: Any) -> MakerTags | None:
    eer = tif.eer_metadata
    sizes = [number(eer.get(f"sensorPixelSize.{side}"), 0) for side in ("height", "width")]
    # Micrometres are the sensor's own pitch, with no magnification.
    unit = eer.get("sensorPixelSize.width.unit") if max(sizes) < 1e-6 else None
    return MakerTags(_plane(sizes[0], sizes[1], unit, "nm"), pages_along="t")


def _gatan(tif: Any, series: Any) -> MakerTags | None:
    """Read Gatan's private tags, which other makers use for values of other types."""
    tags = tif.pages.first.tags
    found = {k: tuple(map(tags.valueof, codes)) for k, codes in _GATAN_TAGS.items()}
    size, unit = found["x"]
    if not (isinstance(size, float) and isinstance(unit, str)) or tif.is_epics or tif.is_nuvu:
        return None
    return MakerTags({k: length(*pair) for k, pair in found.items() if k != "z" or pair[0]})


def _pilatus(tif: Any, series: Any) -> MakerTags | None:
    width, height = tif.pilatus_metadata.get("Pixel_size", (0, 0))
    return MakerTags(_plane(height, width, "m", "um"))


def _streak(tif: Any, series: Any) -> MakerTags | None:
    """Give a streak camera no pixel size, as its axes are time and wavelength."""
    return MakerTags(_plane(0, 0, None)) if "[Scaling]" in tif.pages.first.description else None


def _aperio(tif: Any, series: Any) -> MakerTags | None:
    """Read Aperio's description, which other scanners copy in a form that tifffile misses."""
    if not (match := re.search(r"\bMPP\s*=\s*(\d+(?:[.,]\d+)?)", series.keyframe.description)):
        return None
    size = match[1].replace(",", ".")
    return MakerTags(_plane(size, size, "um"))


def _philips(tif: Any, series: Any) -> MakerTags | None:
    root = parse_xml(tif.philips_metadata, "its description")
    spacing = "Attribute[@Name='DICOM_PIXEL_SPACING']"
    finest = root.findtext(f".//DataObject[@ObjectType='PixelDataRepresentation']/{spacing}")
    height, width = (finest or root.findtext(f".//{spacing}", "0 0")).replace('"', "").split()
    is_slide = series.keyframe.offset == tif.pages.first.offset
    return MakerTags(_plane(height, width, "mm" * is_slide, "um"))


def _leica_scn(tif: Any, series: Any) -> MakerTags | None:
    page = series.keyframe
    for image in parse_xml(tif.scn_metadata, "its description").iter("image"):
        view = image.find("view")
        if view is not None and image.find(f"pixels/dimension[@ifd='{page.index}']") is not None:
            height = number(view.get("sizeY"), 0) / page.imagelength
            width = number(view.get("sizeX"), 0) / page.imagewidth
            return MakerTags(
                _plane(height, width, "nm", "um") | {"z": length(view.get("spacingZ"), "nm", "um")},
                [channel(each.get("name"), each.get("rgb")) for each in image.iter("channel")],
            )
    return None


def _ventana(tif: Any, series: Any) -> MakerTags | None:
    if series.name != "Baseline":
        return None
    texts = (str(page.tags.valueof("XMP")) for page in (series.keyframe, tif.pages.first))
    match = re.search(r'ScanRes="([\d.]+)"', "".join(texts))
    return MakerTags(_plane(match[1], match[1], "um")) if match else None


def _hamamatsu(tif: Any, series: Any) -> MakerTags | None:
    depths = [page.aspage().tags.valueof(_NDPI_DEPTH_TAG, 0) for page in series]
    return MakerTags({"z": length(_even_step(depths), "nm", "um")})


def _qptiff(tif: Any, series: Any) -> MakerTags | None:
    """Read QPTIFF's channels. Its pixel size is in the resolution tags."""
    if series.kind != "qpi" or not series.keyframe.description:
        return None
    channels = []
    for page in series:
        root = parse_xml(page.aspage().description, "its description")
        marker = root.findtext("Biomarker/Name") or root.findtext("Biomarker", "").strip()
        colour = [number(each, 0) / 255 for each in root.findtext("Color", "").split(",")]
        channels.append(channel(marker or root.findtext("Name"), colour))
    return MakerTags({}, channels)


def _indica(tif: Any, series: Any) -> MakerTags | None:
    found = parse_xml(tif.indica_metadata, "its description").iter("channel")
    channels = [
        channel(each.get("name"), each.get("rgb") and _packed(each.get("rgb"))) for each in found
    ]
    return MakerTags({}, channels, "c" * (len(channels) == series.shape[0]))


def _harmony(tif: Any, series: Any) -> MakerTags | None:
    """Read Operetta's and Opera's index beside the planes, or the same XML in a tag."""
    tags = tif.pages.first.tags
    named = _HARMONY_NAME.match(tif.filename)
    paths = (Path(tif.filehandle.dirname) / name for name in _HARMONY_INDEXES)
    if named and (path := next(filter(Path.is_file, paths), None)):
        calibration, names = _harmony_index(path, path.stat().st_mtime_ns)
    else:
        text = tags.valueof(_HARMONY_TAG) or tags.valueof(_FLEX_TAG)
        content = text.encode() if isinstance(text, str) else text
        if not (isinstance(content, bytes) and b"ImageResolutionX" in content):
            return None
        calibration, names = _harmony_xml(io.BytesIO(content.rstrip(b"\0")))
    return MakerTags(calibration, [channel(names.get(named[1]))] if named else ())


@functools.lru_cache(4)
def _harmony_index(path: Path, _modified_ns: int) -> tuple[dict[str, Axis], dict[str, str]]:
    with path.open("rb") as file:
        return _harmony_xml(file)


def _harmony_xml(file: IO[bytes]) -> tuple[dict[str, Axis], dict[str, str]]:
    """Return the calibration and channel names, reading only as far as a plate's first well."""
    calibration: dict[str, Axis] = {}
    names: dict[str, str] = {}
    depths: dict[int, float] = {}
    wells = set()
    for _, element in ElementTree.iterparse(file):
        tag = element.tag.rpartition("}")[2]
        if tag in ("ImageResolutionX", "ImageResolutionY"):
            size = length(element.text, element.get("Unit", "m"), "um")
            # Channels that are binned differently have no one size.
            if calibration.setdefault(tag[-1].lower(), size) != size:
                calibration[tag[-1].lower()] = _UNKNOWN
        elif tag in ("Image", "Entry") and len(element):
            fields = {each.tag.rpartition("}")[2]: each.text or "" for each in element}
            if "ChannelName" in fields:
                key = fields.get("ChannelID") or element.get("ChannelID", "")
                names[key] = fields["ChannelName"]
            if "PlaneID" in fields:
                wells.add((fields.get("Row"), fields.get("Col")))
                if len(wells) > 1:
                    break
                depths.setdefault(int(fields["PlaneID"]), number(fields.get("PositionZ"), 0))
            element.clear()
    step = _even_step([depths[plane] for plane in sorted(depths)])
    return calibration | {"z": length(step, "m", "um")}, names


# Each maker has the attribute of `TiffFile` that is true for its files, if there is one, and a
# reader, which may decline. MetaSeries files carry one of STK's tags too, so the order matters.
_MAKERS: dict[str, tuple[str, Callable[[Any, Any], MakerTags | None]]] = {
    "Micro-Manager": ("", _micro_manager),
    "MetaMorph": ("is_metaseries", _metaseries),
    "STK": ("is_stk", _stk),
    "LSM": ("lsm_metadata", _lsm),
    "FluoView": ("fluoview_metadata", _fluoview),
    "NIH Image": ("nih_metadata", _nih),
    "FEI": ("is_fei", _fei),
    "Zeiss SEM": ("is_sem", _zeiss_sem),
    "TVIPS": ("is_tvips", _tvips),
    "Olympus SIS": ("is_sis", _olympus_sis),
    "EER": ("is_eer", _eer),
    "Gatan": ("", _gatan),
    "Pilatus": ("is_pilatus", _pilatus),
    "streak camera": ("is_streak", _streak),
    "Aperio": ("", _aperio),
    "Philips": ("is_philips", _philips),
    "Leica SCN": ("is_scn", _leica_scn),
    "Ventana": ("is_bif", _ventana),
    "Hamamatsu": ("is_ndpi", _hamamatsu),
    "QPTIFF": ("", _qptiff),
    "Indica Labs": ("is_indica", _indica),
    "Harmony": ("", _harmony),
}

# ScanImage, in every version


class Scan(NamedTuple):
    """The order of a ScanImage file's pages: by channel, then repeat, then slice.

    Flyback frames end each volume.
    """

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
        """Split the first axis of `pages` into t, z and c. Return it, its axes and notes."""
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
    header = _scanimage_header(tif)

    def count(*keys: str) -> int:
        return max(int(number(_first(header, *keys), 1)), 1)

    averaged = count("hScan2D.logAverageFactor", "acqNumAveragedFrames", "numAvgFramesSave")
    taken = count("hStackManager.framesPerSlice", "acqNumFrames", "numberOfFrames")
    if header.get("averaging") and "numAvgFramesSave" not in header:
        averaged = taken
    keys = ("hStackManager.actualNumSlices", "hStackManager.numSlices")
    slices = count(*keys, "stackNumSlices", "numberOfZSlices")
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
    calibration = _scanimage_pixel_size(header, page) | {
        "z": Axis(_scanimage_z_step(header), 0.0, "um")
    }
    # A motor's moves take a time that is not recorded.
    if slices == 1 or (is_fast and repeats == 1):
        calibration["t"] = Axis(period * averaged * (slices + flyback), 0.0, "s")
    found = (each.search(page.description) for each in _FRAME_NUMBER)
    first_frame = next((int(match[1]) for match in found if match), 1)
    before = max(first_frame - 1, 0) // averaged
    return Scan(_scanimage_channels(header), slices, repeats, flyback, before, calibration, notes)


def _scanimage_header(tif: Any) -> dict[str, Any]:
    """Return ScanImage's settings, without the prefix that tells the versions apart."""
    page = tif.pages.first
    try:
        settings = tifffile.read_scanimage_metadata(tif.filehandle)[0]
    except (TypeError, ValueError):
        settings = tifffile.matlabstr2py(f"{page.description}\n{page.software}")
    return {_SCANIMAGE_PREFIX.sub("", key): value for key, value in settings.items()}


def _first(header: Mapping[str, Any], *keys: str) -> Any:
    return next((header[key] for key in keys if header.get(key, []) != []), None)


def _scanimage_channels(header: Mapping[str, Any]) -> list[Channel]:
    listed = _first(header, "hChannels.channelSave", "channelsSave")
    saved = [n for n in range(1, 5) if header.get(f"savingChannel{n}")]
    if listed is not None:
        saved = np.ravel(listed).astype(int).tolist()
    if not saved:
        return [Channel()] * max(int(number(header.get("numberOfChannelsSave"), 1)), 1)
    names = dict(enumerate(np.ravel(header.get("hChannels.channelName", [])), 1))
    merged = _first(header, "hChannels.channelMergeColor", "channelsMergeColor")
    colours = dict(enumerate(np.ravel(merged), 1))
    return [channel(names.get(n, f"Channel {n}"), COLOURS.get(colours.get(n, ""))) for n in saved]


def _scanimage_z_step(header: Mapping[str, Any]) -> float:
    """Return the z step in micrometres, or 0 if it is unknown or uneven."""
    depths = np.ravel(header.get("hStackManager.zs", [])).tolist()
    if len(places := list(dict.fromkeys(depths))) > 1:
        return _even_step(places)
    steps = ("hStackManager.actualStackZStepSize", "hStackManager.stackZStepSize")
    return number(_first(header, *steps, "stackZStepSize", "zStepSize"), 0)


def _scanimage_pixel_size(header: Mapping[str, Any], page: Any) -> dict[str, Axis]:
    is_unmeasured = header.get("objectiveResolution") == _DEFAULT_OBJECTIVE
    if is_unmeasured or header.get("hRoiManager.mroiEnable"):
        return dict.fromkeys("yx", Axis(0))
    corners = header.get("hRoiManager.imagingFovUm", [])
    if np.shape(corners) != (4, 2):
        return {}
    width, height = np.hypot(*np.diff(corners[:3], axis=0).T).tolist()
    return {
        "y": Axis(height / page.imagelength, 0.0, "um"),
        "x": Axis(width / page.imagewidth, 0.0, "um"),
    }
