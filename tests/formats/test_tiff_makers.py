"""Each maker's own tags, laid out as tifffile's parsers and the makers' documents have them."""

import json
import struct

import numpy as np
import pytest
import tifffile

import chunkplan as cp
from tests.formats.writers import members_of

PLANE = np.zeros((16, 32), np.uint16)
UNKNOWN = ((1, 1), (None, None))
# A resolution that would be believed, and that the maker's own tags must overrule.
MISLEADING = {"resolution": (5000, 5000), "resolutionunit": "centimeter", "metadata": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def scale(target):
    info = cp.open(target).info()
    return pytest.approx(info.voxel_size), info.units


def tagged(code, content):
    content = content.encode("cp1252") if isinstance(content, str) else content
    return {"extratags": [(code, "B", len(content), content, True)]}


def gatan(unit):
    tags = [(65003, "s", 0, unit), (65004, "s", 0, unit), (65009, "d", 1, 2.5), (65010, "d", 1, 3)]
    return {"extratags": tags}


def metaseries(state="on", z=0, name="DAPI"):
    values = [
        ("spatial-calibration-state", "bool", state),
        ("spatial-calibration-x", "float", 0.65),
        ("spatial-calibration-y", "float", 0.65),
        ("spatial-calibration-units", "string", "um"),
        ("z-position", "float", z),
        ("_IllumSetting_", "string", name),
    ]
    props = "".join(f'<prop id="{i}" type="{t}" value="{v}"/>' for i, t, v in values)
    return {
        "software": "MetaSeries",
        "description": f"<MetaData><PlaneInfo>{props}</PlaneInfo></MetaData>",
    }


def record(fields, **values):
    header = np.zeros((), np.dtype(fields).newbyteorder("<"))
    for name, value in values.items():
        header[name] = value
    return header.tobytes()


TVIPS = record(tifffile.TIFF.TVIPS_HEADER_V1, Version=2) + record(
    tifffile.TIFF.TVIPS_HEADER_V2, Magic=0xAAAAAAAA, PixelSizeX=0.25, PixelSizeY=0.5
)
NIH = record(tifffile.TIFF.NIH_IMAGE_HEADER, XScale=4, XUnit=b"mm", XUnitSize=2)
EER = "<metadata>{}</metadata>".format(
    "".join(
        f'<item name="sensorPixelSize.{side}" unit="m">1.2e-10</item>'
        for side in ("width", "height")
    )
).encode()
PHILIPS = """<DataObject><Attribute><Array><DataObject ObjectType="PixelDataRepresentation">
<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.0005"</Attribute>
</DataObject></Array></Attribute></DataObject>"""
LEICA = """<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection><image>
<pixels><dimension r="0" ifd="0"/></pixels><view sizeX="16000" sizeY="4000"/>
</image></collection></scn>"""
MAKERS = {
    "FEI": (
        tagged(34682, "[Scan]\r\nPixelWidth=8e-009\r\nPixelHeight=8e-009\r\n"),
        ((8, 8), ("nm", "nm")),
    ),
    "FEI with no size": (tagged(34682, "[User]\r\nUser=a\r\n"), UNKNOWN),
    "Zeiss SEM": (
        tagged(34118, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 1.5 µm\r\n"),
        ((1500, 1500), ("nm", "nm")),
    ),
    "older Zeiss SEM": (tagged(34118, "0\r\n0\r\n0\r\n1.0e-009\r\n"), ((32, 32), ("nm", "nm"))),
    "Gatan": (gatan("nm"), ((3, 2.5), ("nm", "nm"))),
    "Gatan, diffraction": (gatan("1/nm"), UNKNOWN),
    "TVIPS": (tagged(37706, TVIPS), ((0.5, 0.25), ("nm", "nm"))),
    "NIH Image": (tagged(43314, NIH), ((0.25, 0.25), ("mm", "mm"))),
    "MetaMorph": (metaseries(), ((0.65, 0.65), ("um", "um"))),
    "MetaMorph, uncalibrated": (metaseries("off"), UNKNOWN),
    "Pilatus": (
        {"software": "TVX TIFF v 1.3", "description": "# Pixel_size 172e-6 m x 172e-6 m"},
        ((172, 172), ("um", "um")),
    ),
    "streak camera": ({"description": "[Application],Date=1\r\n[Scaling],ScalingXType=2"}, UNKNOWN),
    "Philips": (
        {"software": "Philips DP v1.0", "description": PHILIPS, "tile": (16, 16)},
        ((0.25, 0.5), ("um", "um")),
    ),
    "Leica SCN": ({"description": LEICA, "tile": (16, 16)}, ((0.25, 0.5), ("um", "um"))),
    "Ventana": (
        {"software": "Ventana", "description": "level=0"} | tagged(700, '<iScan ScanRes="0.25"/>'),
        ((0.25, 0.25), ("um", "um")),
    ),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_maker_s_pixel_size_comes_before_the_resolution_tag(path, maker):
    options, expected = MAKERS[maker]
    tifffile.imwrite(path, PLANE, **MISLEADING, **options)
    assert scale(path) == expected
    assert not cp.open(path).notes


def test_metadata_that_is_damaged_leaves_no_pixel_size(path, caplog):
    damaged = {"software": "MetaSeries", "description": "<MetaData><a></MetaData>"}
    tifffile.imwrite(path, PLANE, **MISLEADING, **damaged)
    assert scale(path) == UNKNOWN
    assert "MetaMorph metadata is unreadable" in caplog.text


def test_eer_s_integrated_image(path):
    with tifffile.TiffWriter(path, bigtiff=True) as tif:
        tif.write(PLANE, extratags=[(65001, 7, len(EER), EER)], **MISLEADING)
    assert scale(path) == ((0.12, 0.12), ("nm", "nm"))


@pytest.mark.parametrize(
    ("exponent", "expected"), [(-9, ((0.003, 0.001), ("um",) * 2)), (0, UNKNOWN)]
)
def test_olympus_sis(path, exponent, expected):
    content = struct.pack("<4s54xHhhI", b"SIS0", 1, 1, 0, 0)
    content += struct.pack("<10xhdd84x", exponent, 1, 3)
    tifffile.imwrite(path, PLANE, **MISLEADING, **tagged(33560, content))
    stored = bytearray(path.read_bytes())
    start = stored.index(b"SIS0")
    stored[start + 64 : start + 68] = struct.pack("<I", start + 68)
    path.write_bytes(stored)
    assert scale(path) == expected


def test_fluoview(path):
    sides = [("X", 32, 0, 0.2, "µm"), ("Y", 16, 0, 0.3, "µm"), ("Z", 2, 0, 2, "µm")]
    sides = [(*each[:4], each[4].encode("cp1252")) for each in sides] + [("", 1, 0, 0, "")] * 7
    header = record(tifffile.TIFF.MM_HEADER, Dimensions=sides)
    tags = [*tagged(34361, header)["extratags"], (34362, "d", 8, [0] * 8, True)]
    tifffile.imwrite(path, np.stack([PLANE] * 2), extratags=tags, **MISLEADING)
    assert scale(path) == ((2, 0.3, 0.2), ("µm",) * 3)


@pytest.mark.parametrize(
    ("depths", "axis", "step"),
    [([10, 8, 6], "z", (2, "um")), ([0, 1, 9], "z", (1, None)), ([5, 5, 5], "t", (1, None))],
)
def test_a_metamorph_stack(path, depths, axis, step):
    with tifffile.TiffWriter(path) as tif:
        for z in depths:
            tif.write(PLANE, metadata=None, extratags=[(33628, "I", 2, (0, 0))], **metaseries(z=z))
    info = cp.open(path).info()
    assert (info.axes[0], info.shape[0], (info.voxel_size[0], info.units[0])) == (axis, 3, step)


def test_files_that_each_hold_a_channel_name_it(tmp_path):
    for number, name in enumerate(["DAPI", "FITC"], 1):
        tifffile.imwrite(
            tmp_path / f"a_w{number}.tif", PLANE, metadata=None, **metaseries(name=name)
        )
    assert [each.name for each in cp.open(tmp_path).channels] == ["DAPI", "FITC"]


def test_qptiff_s_channels(path):
    texts = ["<Name>DAPI</Name><Color>0,0,255</Color>"]
    texts += ["<Name>Opal 520</Name><Biomarker>CD8</Biomarker><Color>0,255,0</Color>"]
    root = "PerkinElmer-QPI-ImageDescription"
    with tifffile.TiffWriter(path) as tif:
        for text in texts:
            xml = f'<?xml version="1.0" encoding="utf-16"?><{root}>{text}</{root}>'
            tif.write(PLANE, software="PerkinElmer-QPI", description=xml, **MISLEADING)
    assert cp.open(path).channels == (("DAPI", "#0000ff"), ("CD8", "#00ff00"))
    assert scale(path) == ((1, 2e-4, 2e-4), (None, "cm", "cm"))


def test_indica_s_pages_are_channels(path):
    xml = '<indica><channel name="DAPI" rgb="255"/><channel name="CD3" rgb="65280"/></indica>'
    options = {"software": "IndicaLabsImageWriter v1", "description": xml, "metadata": None}
    tifffile.imwrite(path, np.stack([PLANE] * 2), **options)
    assert cp.open(path).channels == (("DAPI", "#0000ff"), ("CD3", "#00ff00"))


def test_an_operetta_export_is_described_by_its_index(tmp_path):
    images = []
    for column, plane, c in np.ndindex(2, 3, 2):
        name = f"r01c0{column + 1}f01p0{plane + 1}-ch{c + 1}sk1fk1fl1.tiff"
        tifffile.imwrite(tmp_path / name, PLANE, **MISLEADING)
        images.append(
            f"<Image><URL>{name}</URL><Row>1</Row><Col>{column + 1}</Col>"
            f"<PlaneID>{plane + 1}</PlaneID><ChannelID>{c + 1}</ChannelID>"
            f"<ChannelName>{['HOECHST', 'Alexa 488'][c]}</ChannelName>"
            '<ImageResolutionX Unit="m">6.5E-07</ImageResolutionX>'
            '<ImageResolutionY Unit="m">6.5E-07</ImageResolutionY>'
            f'<PositionZ Unit="m">{2e-6 * plane}</PositionZ></Image>'
        )
    space = "http://www.perkinelmer.com/PEHH/HarmonyV5"
    index = f'<Data xmlns="{space}"><Images>{"".join(images)}</Images></Data>'
    (tmp_path / "Index.idx.xml").write_text(index)
    _, well = members_of(tmp_path).values()
    assert scale(well) == ((1, 2, 0.65, 0.65), (None, "um", "um", "um"))
    assert [each.name for each in cp.open(well).channels] == ["HOECHST", "Alexa 488"]
    assert not cp.open(well).notes


@pytest.mark.parametrize(
    ("density", "extra", "expected"),
    [
        (20000, "unit=um\nspacing=2\n", ((2, 0.5, 0.5), ("um",) * 3)),
        (20000, "unit=um\n", ((1, 0.5, 0.5), (None, "um", "um"))),
        (20000, "unit=cm\n", ((1, 0.5, 0.5), (None, "um", "um"))),
        (20000, "", ((1, 0.5, 0.5), (None, "um", "um"))),
        (0xFFFFFFFF, "unit=um\n", ((1, 1, 1), (None,) * 3)),
        (0xFFFFFFFF, "", ((1, 1, 1), (None,) * 3)),
        (500, "unit=um\n", ((1, 1, 1), (None,) * 3)),
    ],
)
def test_pixels_per_cm_under_imagej_s_description(path, density, extra, expected):
    tifffile.imwrite(
        path,
        np.stack([PLANE] * 2),
        description=f"ImageJ=1.51\nimages=2\nslices=2\n{extra}",
        **MISLEADING | {"resolution": ((density, 1),) * 2},
    )
    assert scale(path) == expected


def micro_manager(path, header, planes, pixel_size):
    """Each page's 13 tags come just before its pixels. Gives where each page starts."""
    text = json.dumps({"PixelSizeUm": pixel_size}).encode() + b"\0"
    stride = 162 + PLANE.nbytes + 8 + len(text)
    starts = [8 + len(header) + stride * number for number in range(planes)]
    content = b"II*\0" + struct.pack("<I", starts[0]) + header
    for number, start in enumerate(starts):
        end = start + 162 + PLANE.nbytes
        tags = {256: 32, 257: 16, 258: 16, 259: 1, 262: 1, 273: start + 162, 277: 1, 278: 16}
        entries = [(code, 4, 1, value) for code, value in (tags | {279: PLANE.nbytes}).items()]
        entries += [
            (282, 5, 1, end),
            (283, 5, 1, end),
            (296, 3, 1, 3),
            (51123, 2, len(text), end + 8),
        ]
        content += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", *e) for e in entries)
        content += struct.pack("<I", 0 if start == starts[-1] else start + stride)
        content += (PLANE + number).tobytes() + struct.pack("<II", 10000, 1) + text
    path.write_bytes(content)
    return starts


SUMMARY = {
    "MicroManagerVersion": "1.4",
    "Frames": 1,
    "ChNames": ["DAPI", "GFP"],
    "ChColors": [-16776961, -16711936],
    "z-step_um": -1.5,
}


@pytest.mark.parametrize(("size", "expected"), [(0.5, (0.5, "um")), (0, (1, None))])
def test_a_micro_manager_stack(path, read, size, expected):
    summary = json.dumps(SUMMARY).encode()

    def header(starts):
        index = [(n % 2, n // 2, 0, 0, start) for n, start in enumerate(starts)]
        fields = (54773648, 40 + len(summary), 0, 0, 0, 0, 2355492, len(summary))
        table = struct.pack("<II", 3453623, 6) + np.array(index, "<u4").tobytes()
        return struct.pack("<8I", *fields) + summary + table

    micro_manager(path, header(micro_manager(path, header([0] * 6), 6, size)), 6, size)
    source = cp.open(path)
    side, unit = expected
    assert scale(path) == ((1.5, 1, side, side), ("um", None, unit, unit))
    assert source.channels == (("DAPI", "#0000ff"), ("GFP", "#00ff00"))
    assert read(source)[..., 0, 0].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_ndtiff_s_channels_are_in_the_order_of_its_index(tmp_path, read):
    summary = json.dumps(SUMMARY).encode()
    header = struct.pack("<5I", 483729, 3, 0, 2355492, len(summary)) + summary
    name = b"a_NDTiffStack.tif"
    index = b""
    for number, start in enumerate(micro_manager(tmp_path / name.decode(), header, 6, 0.5)):
        axes = json.dumps({"channel": ["GFP", "DAPI"][number % 2], "z": number // 2 - 1}).encode()
        index += struct.pack("<I", len(axes)) + axes + struct.pack("<I", len(name)) + name
        index += struct.pack("<8I", start + 162, 32, 16, 1, 0, 0, 0, 0)
    (tmp_path / "NDTiff.index").write_bytes(index)
    source = cp.open(tmp_path)
    assert scale(tmp_path) == ((1.5, 1, 0.5, 0.5), ("um", None, "um", "um"))
    assert source.channels == (("GFP", "#00ff00"), ("DAPI", "#0000ff"))
    assert read(source)[..., 0, 0].tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(("size", "more"), [(0.5, ""), (0, ""), (0.5, "\nResliced")])
def test_what_fiji_saved_overrules_the_micro_manager_text_that_it_kept(path, size, more):
    info = json.dumps({"PixelSizeUm": size, "Summary": {"z-step_um": 1.5}}) + more
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3, "Info": info}
    tifffile.imwrite(path, np.stack([PLANE] * 2), imagej=True, resolution=(4, 4), metadata=metadata)
    assert scale(path) == ((3, 0.25, 0.25), ("um",) * 3)


def test_a_z_step_with_no_unit_is_not_in_centimetres(path):
    options = MISLEADING | {"metadata": {"axes": "ZYX", "spacing": 3}}
    tifffile.imwrite(path, np.stack([PLANE] * 2), imagej=True, **options)
    assert scale(path) == ((3, 2, 2), (None, "um", "um"))
