"""Files that no library writes. Voxels that are None become a hole in a sparse file."""

import math
import struct
import zlib

import numpy as np


def _put(file, voxels, size):
    if voxels is None:
        file.seek(size, 1)
    else:
        file.write(voxels)


def lif_image(name, dimensions, channels, voxels, bits=16, size=None):
    """A dimension is (DimID, count, stride, length, unit), a channel (offset, tag, LUT, dye)."""
    listed = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="{bits}" Min="0" Max="1" '
        f'NameOfMeasuredQuantity="" Unit="" LUTName="{lut}" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{offset}"><ChannelProperty><Key>DyeName</Key><Value>{dye}</Value>'
        "</ChannelProperty></ChannelDescription>"
        for offset, tag, lut, dye in channels
    )
    sizes = "".join(
        f'<DimensionDescription DimID="{key}" NumberOfElements="{count}" Origin="0.01" '
        f'Length="{length}" Unit="{unit}" BytesInc="{stride}" BitInc="0"/>'
        for key, count, stride, length, unit in dimensions
    )
    size = size or voxels.nbytes
    xml = (
        f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{listed}</Channels>'
        f"<Dimensions>{sizes}</Dimensions></ImageDescription></Image></Data>"
        f'<Memory Size="{size}" MemoryBlockID="{name}"/></Element>'
    )
    return name, xml, voxels, size


def write_lif(path, *images):
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
        f"{''.join(each[1] for each in images)}</Children></Element></LMSDataContainerHeader>"
    ).encode("utf-16-le")
    with path.open("wb") as file:
        file.write(struct.pack("<IIBI", 0x70, len(xml) + 5, 0x2A, len(xml) // 2) + xml)
        for name, _, voxels, size in images:
            file.write(
                struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, size, 0x2A, len(name))
            )
            file.write(name.encode("utf-16-le"))
            _put(file, voxels, size)
        file.truncate()
    return path


def write_lif_stack(path, shape, voxels=None):
    depth, height, width = shape
    strides = {1: (width, 2), 2: (height, 2 * width), 3: (depth, 2 * width * height)}
    dimensions = [(key, *each, 1e-4, "m") for key, each in strides.items()]
    size = 2 * math.prod(shape)
    return write_lif(path, lif_image("stack", dimensions, [(0, 0, "Gray", "")], voxels, size=size))


def _variant(name, value):
    """Nikon's binary form of a dict."""
    kind = {bool: 1, int: 2, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if kind == 8:
        return head + f"{value}\0".encode("utf-16-le")
    if kind != 11:
        return head + struct.pack({1: "<?", 2: "<i", 6: "<d"}[kind], value)
    body = b"".join(_variant(*item) for item in value.items())
    sizes = struct.pack("<IQ", len(value), len(head) + 12 + len(body))
    return head + sizes + body + bytes(8 * len(value))


def nd2_loop(letter, count, **changes):
    points = {f"i{n:010}": {"dPosX": float(n)} for n in range(count * (letter == "p"))}
    kind, settings = {
        "t": (1, {"dStart": 0.0, "dPeriod": 100.0, "dDuration": 0.0}),
        "p": (2, {"Points": points}),
        "z": (4, {"dZStep": 2.0}),
    }[letter]
    return {"eType": kind, "uLoopPars": {"uiCount": count} | settings | changes}


def write_nd2(
    path, frames, loops, *, shape=None, rgb=False, lossless=False, pad=0, calibrated=True, room=4072
):
    """Frames are uint16, by y, x and component. A chunk's name is padded to `room` bytes."""
    height, width, samples = shape or frames[0].shape
    row_bytes = 2 * (width * samples + pad)
    plane = {"uiColor": 0x0080FF, "uiCompCount": 3 if rgb else 1}
    plane["pFluorescentProbe"] = {"m_sName": ""}
    planes = {
        f"a{n}": plane | {"sDescription": f"dye {n}"}
        for n in range(samples // 3 if rgb else samples)
    }
    experiment = {}
    for loop in reversed(loops):
        experiment = loop | ({"ppNextLevelEx": {"i0000000000": experiment}} if experiment else {})
    attributes = {"uiWidth": width, "uiWidthBytes": row_bytes, "uiHeight": height}
    attributes |= {"uiComp": samples, "uiBpcInMemory": 16, "uiBpcSignificant": 16}
    attributes |= {"uiSequenceCount": len(frames), "eCompression": 0 if lossless else 2}
    picture = {"bCalibrated": calibrated, "dCalibration": 0.25}
    picture["sPicturePlanes"] = {"uiCount": len(planes), "sPlaneNew": planes}
    found = []
    with path.open("wb") as file:

        def chunk(name, content, size, room=room):
            found.append(name + struct.pack("<QQ", file.tell(), size))
            file.write(struct.pack("<IIQ", 0x0ABECEDA, room, size) + name.ljust(room, b"\0"))
            _put(file, content, size)

        chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 64, 32)
        for name, content in {
            b"ImageAttributesLV!": _variant("SLxImageAttributes", attributes),
            b"ImageMetadataSeqLV|0!": _variant("SLxPictureMetadata", picture),
            b"ImageMetadataLV!": _variant("SLxExperiment", experiment),
        }.items():
            chunk(name, content, len(content))
        for number, frame in enumerate(frames):
            name = b"ImageDataSeq|%d!" % number
            if frame is None:
                chunk(name, None, 8 + height * row_bytes)
                continue
            content = np.pad(frame.reshape(height, -1), [(0, 0), (0, pad)]).tobytes()
            content = bytes(8) + (zlib.compress(content, 1) if lossless else content)
            chunk(name, content, len(content))
        content = b"".join(found) + b"ND2 CHUNK MAP SIGNATURE 0000001!"
        content += struct.pack("<Q", file.tell())
        chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", content, len(content))
    return path


def write_czi(path, tiles):
    """With pyramids, which pylibCZIrw does not write.

    A tile is (uint16 pixels or their shape, top, left, factor, its other coordinates).
    """

    def segment(name, size):
        return struct.pack("<16sqq", name, size, size)

    entries = []
    with path.open("wb") as file:
        file.seek(544)
        for pixels, top, left, factor, where in tiles:
            height, width = getattr(pixels, "shape", pixels)
            sizes = {"X": (left, width * factor, 0, width), "Y": (top, height * factor, 0, height)}
            sizes |= {key: (index, 1, 0, 1) for key, index in where.items()}
            entry = struct.pack("<2siqiiB5xi", b"DV", 1, file.tell(), 0, 0, factor > 1, len(sizes))
            entry += b"".join(struct.pack("<4siifi", k.encode(), *v) for k, v in sizes.items())
            entries.append(entry)
            size = 2 * height * width
            file.write(segment(b"ZISRAWSUBBLOCK", 256 + size))
            file.write((struct.pack("<iiq", 0, 0, size) + entry).ljust(256, b"\0"))
            _put(file, pixels.tobytes() if hasattr(pixels, "shape") else None, size)
        directory = file.tell()
        content = struct.pack("<i124x", len(entries)) + b"".join(entries)
        file.write(segment(b"ZISRAWDIRECTORY", len(content)) + content)
        metadata = file.tell()
        xml = b"<ImageDocument><Metadata/></ImageDocument>"
        file.write(segment(b"ZISRAWMETADATA", 256 + len(xml)))
        file.write(struct.pack("<i252x", len(xml)) + xml)
        file.seek(0)
        file.write(segment(b"ZISRAWFILE", 512) + struct.pack("<ii44xqq", 1, 0, directory, metadata))
    return path


def czi_entries(content):
    """The offset of each entry in the directory, and of the end of the last."""
    (directory,) = struct.unpack_from("<q", content, 84)
    offsets = [directory + 160]
    for _ in range(struct.unpack_from("<i", content, directory + 32)[0]):
        offsets.append(offsets[-1] + 32 + 20 * content[offsets[-1] + 28])
    return offsets


_BIOIO_READER = """
import bioio_base, dask.array, numpy, xarray

class Reader(bioio_base.reader.Reader):
    scenes = ("first", "second")
    physical_pixel_sizes = bioio_base.types.PhysicalPixelSizes(None, 0.5, 0.25)

    def __init__(self, image, **_):
        self.path = image

    @staticmethod
    def _is_supported_image(*_, **__):
        return True

    def _read_delayed(self):
        voxels = dask.array.from_array(numpy.load(self.path)[self.current_scene_index])
        return xarray.DataArray(voxels, {"C": ["DAPI", "GFP"][: len(voxels)]}, list("CZYX"))

    _read_immediate = _read_delayed

class ReaderMetadata(bioio_base.reader_metadata.ReaderMetadata):
    get_supported_extensions = staticmethod(lambda: [".odd"])
    get_reader = staticmethod(lambda: Reader)
"""


def write_for_bioio(path, voxels):
    """Two scenes of c, z, y and x. Its folder gets a package that reads it."""
    (path.parent / "bioio_odd.py").write_text(_BIOIO_READER)
    (about := path.parent / "bioio_odd-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: bioio-odd\nVersion: 1\nRequires-Dist: bioio-base\n")
    (about / "entry_points.txt").write_text("[bioio.readers]\nbioio-odd = bioio_odd\n")
    with path.open("wb") as file:
        np.save(file, voxels)
    return path
