"""Files written by tifffile, and by Pillow through libtiff."""

import os
import uuid

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import chunkplan as cp
from chunkplan import ops
from tests.formats.writers import members_of, overwrite
from tests.support.reference import assert_close, gaussian, noise

STACK = noise((5, 70, 50), np.uint16) * 300
GREY = {"photometric": "minisblack"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "axes"),
    [
        ((70, 50), "u1", {}, "yx"),
        ((5, 70, 50), "u2", {"byteorder": ">", "rowsperstrip": 8}, "zyx"),
        ((5, 70, 50), "f4", {"truncate": True}, "zyx"),
        ((5, 70, 50), "f4", {"compression": "zlib", "predictor": True, "bigtiff": True}, "zyx"),
        ((5, 70, 50), "i2", {"compression": "lzw", "rowsperstrip": 1, "metadata": None}, "zyx"),
        ((2, 5, 70, 50), "u2", {"tile": (32, 16)}, "czyx"),
        (
            (5, 70, 50),
            "u2",
            {"tile": (2, 32, 16), "volumetric": True, "compression": "zstd"},
            "zyx",
        ),
        ((2, 1, 70, 50), "u2", {"metadata": {"axes": "TZYX"}}, "tzyx"),
        ((70, 50, 1), "u2", {}, "yxc"),
        ((5, 70, 50), "u1", {"metadata": {"axes": "tyx"}}, "tyx"),
        ((70, 50), "u1", {"compression": "lerc", "tile": (32, 32)}, "yx"),
        ((70, 50), "?", {"compression": "packbits"}, "yx"),
        ((70, 50), "u2", {"bitspersample": 12}, "yx"),
        (
            (2, 70, 50, 3),
            "u1",
            {"photometric": "rgb", "compression": "jpeg", "tile": (32, 32)},
            "zyxc",
        ),
        (
            (2, 3, 70, 50),
            "u1",
            {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
            "zcyx",
        ),
        ((2, 3, 2, 70, 50), "u2", {"imagej": True, "metadata": {"axes": "TZCYX"}}, "tzcyx"),
        (
            (2, 3, 70, 50),
            "u2",
            {"imagej": True, "truncate": True, "metadata": {"axes": "TZYX"}},
            "tzyx",
        ),
        (
            (2, 3, 70, 50),
            "u2",
            {"ome": True, "metadata": {"axes": "ZTYX"}, "compression": "lzw"},
            "ztyx",
        ),
    ],
    ids=str,
)
def test_each_layout_is_read_as_tifffile_reads_it(path, read, shape, dtype, options, axes):
    tifffile.imwrite(
        path, noise(shape) > 60 if dtype == "?" else noise(shape, dtype), **GREY | options
    )
    expected = tifffile.imread(path)
    assert cp.open(path).info().axes == tuple(axes)
    np.testing.assert_array_equal(read(path), expected, strict=True)
    np.testing.assert_array_equal(read(cp.open(path, chunks=13)), expected)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
def test_a_stack_from_libtiff(path, read, compression):
    first, *rest = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=rest, compression=compression, dpi=(72, 72))
    np.testing.assert_array_equal(read(path), STACK)
    assert cp.open(path).info().units == (None,) * 3


@pytest.mark.parametrize("options", [{}, {"tile": (64, 64)}, {"compression": "zlib"}], ids=str)
def test_a_file_with_no_pyramid_zooms_out(path, engine, options):
    data = noise((2, 1100, 2300), np.uint16)
    tifffile.imwrite(path, data, **options)
    p = cp.Pipeline(path, engine=engine)
    assert p.num_levels == 4
    for level, step in enumerate((1, 2, 4, 8)):
        np.testing.assert_array_equal(p.read(level), data[:, ::step, ::step])


@pytest.mark.parametrize("unit", ["micron", "um", "\\u00B5m"])
def test_imagej_s_calibration_sizes_an_op(path, engine, unit):
    metadata = {"axes": "ZYX", "spacing": 0.3, "unit": unit}
    tifffile.imwrite(path, STACK, imagej=True, resolution=(10, 10), metadata=metadata)
    assert cp.open(path).info().voxel_size == (0.3, 0.1, 0.1)
    smoothed = cp.Pipeline(path, [ops.Gaussian("0.3 um")], engine=engine).read()
    assert_close(smoothed, gaussian(STACK, (1, 3, 3)))


def test_imagej_s_time_origin_and_colours(path):
    ramp, dark = np.arange(256, dtype="u1"), np.zeros(256, "u1")
    tables = [np.stack([ramp, dark, ramp]), np.stack([dark, ramp, dark])]
    metadata = {
        "axes": "TCYX",
        "unit": "nm",
        "finterval": 2.5,
        "tunit": "min",
        "xorigin": 4,
        "LUTs": tables,
    }
    tifffile.imwrite(path, noise((3, 2, 8, 8)), imagej=True, resolution=(2, 4), metadata=metadata)
    source = cp.open(path)
    info = source.info()
    assert (info.voxel_size, info.offset) == ((2.5, 1, 0.25, 0.5), (0, 0, 0, -2))
    assert info.units == ("min", None, "nm", "nm")
    assert [each.color for each in source.channels] == ["#ff00ff", "#00ff00"]


@pytest.mark.parametrize(
    ("resolution", "unit", "size"),
    [
        (1, "inch", (1, None)),
        (64, "inch", (1, None)),
        (72, "inch", (1, None)),
        (5, "none", (1, None)),
        (300, "inch", (1, None)),
        (28.35, "centimeter", (1, None)),
        (20000, "centimeter", (5e-5, "cm")),
    ],
)
def test_a_plain_resolution_counts_only_if_it_says_something(path, resolution, unit, size):
    tifffile.imwrite(path, STACK[0], resolution=(resolution,) * 2, resolutionunit=unit)
    info = cp.open(path).info()
    assert (info.voxel_size[0], info.units[0]) == size


def test_ome_tiff_s_pyramids_channels_and_series(path, read):
    data = noise((2, 3, 64, 48), np.uint16)
    channels = {"Name": ["DAPI", "<b>GFP</b>"], "Color": [65535, -16776961]}
    sizes = {
        "PhysicalSizeX": 200,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.2,
        "PhysicalSizeZ": 2,
    }
    with tifffile.TiffWriter(path, ome=True) as tif:
        tif.write(STACK, metadata={"axes": "TYX", "Name": "first"})
        tif.write(
            data,
            **GREY,
            subifds=1,
            tile=(16, 16),
            metadata={"axes": "CZYX", "Channel": channels} | sizes,
        )
        tif.write(data[..., ::2, ::2], **GREY, subfiletype=1, tile=(16, 16))
        tif.write(STACK[0, :8, :8], metadata={"Name": "thumbnail"})
    members = members_of(path)
    assert list(members) == ["0", "1"]
    source = cp.open(members["1"])
    assert source.channels == (("DAPI", "#0000ff"), ("<b>GFP</b>", "#ff0000"))
    info = source.info(1)
    assert (info.voxel_size, info.units) == ((1, 2, 0.4, 400), (None, "µm", "µm", "nm"))
    np.testing.assert_array_equal(read(source, 1), data[..., ::2, ::2])
    with pytest.raises(cp.ChunkplanError, match="they are 0 to 2"):
        cp.open(path / "3")


def test_colours_of_several_channels_become_one_axis(path, read):
    data = noise((2, 4, 16, 20, 3))
    tifffile.imwrite(path, data, ome=True, photometric="rgb", metadata={"axes": "ZCYXS"})
    assert cp.open(path).channels[4].color == "#00ff00"
    np.testing.assert_array_equal(read(path), np.moveaxis(data, -1, 2).reshape(2, 12, 16, 20))


def test_stage_positions_are_several_images(path, read):
    tifffile.imwrite(path, np.stack([STACK, STACK + 1]), metadata={"axes": "RZYX"})
    np.testing.assert_array_equal(read(members_of(path)["1"]), STACK + 1)


def test_planes_appended_one_at_a_time_are_a_stack(path, read):
    for plane in STACK:
        tifffile.imwrite(path, plane, append=True)
    np.testing.assert_array_equal(read(path), STACK)


@pytest.mark.parametrize("has_companion", [False, True])
def test_an_ome_tiff_in_several_files(tmp_path, read, caplog, has_companion):
    ids = [f"urn:uuid:{uuid.UUID(int=z)}" for z in range(5)]
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{z}.ome.tif">{each}</UUID></TiffData>'
        for z, each in enumerate(ids)
    )
    image = (
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="50" '
        f'SizeY="70" SizeZ="5" SizeC="1" SizeT="1" PhysicalSizeX="2" PhysicalSizeZ="7">'
        f"{planes}</Pixels></Image>"
    )
    xml = '<?xml version="1.0"?><OME UUID="{}">{}</OME>'
    (tmp_path / "a.companion.ome").write_text(xml.format("urn:uuid:other", image))
    for z, each in enumerate(ids):
        content = '<BinaryOnly MetadataFile="a.companion.ome"/>' if has_companion else image
        tifffile.imwrite(
            tmp_path / f"{z}.ome.tif",
            STACK[z],
            description=xml.format(each, content),
            metadata=None,
        )
    np.testing.assert_array_equal(read(tmp_path / "[1-3].ome.tif"), STACK[1:4])
    for name in ("", "3.ome.tif", "*.tif", "a.companion.ome"):
        np.testing.assert_array_equal(read(tmp_path / name), STACK)
        assert cp.open(tmp_path / name).info().voxel_size == (7, 1, 2)
    assert cp.open(sorted(tmp_path.glob("*.tif"), reverse=True)).format == "OME-TIFF"
    tifffile.imwrite(tmp_path / "other.tif", STACK)
    assert list(members_of(tmp_path)) == ["0.ome.tif", "other.tif"]
    (tmp_path / "2.ome.tif").unlink()
    with pytest.raises(cp.ChunkplanError, match="plane 2 is missing"):
        read(tmp_path / "0.ome.tif")
    assert "missing, such as 2.ome.tif" in caplog.text


@pytest.mark.parametrize(
    "vendor", ["Aperio Image Library v12\n|MPP = 0.25", "A scanner|MPP = 0.25"]
)
@pytest.mark.parametrize("metadata", [None, {}])
def test_a_slide_has_only_its_tiled_levels_and_keeps_its_colours_apart(
    path, engine, vendor, metadata
):
    slide = np.zeros((256, 320, 3), np.uint8)
    slide[..., 1] = noise(slide.shape[:2])
    options = {"photometric": "rgb", "metadata": metadata, "compression": "zlib"}
    with tifffile.TiffWriter(path) as tif:
        tif.write(slide, tile=(64, 64), description=vendor, **options)
        tif.write(slide[::8, ::8], **options)
        for step in (2, 4):
            tif.write(
                slide[::step, ::step], tile=(64, 64), subfiletype=int(metadata == {}), **options
            )
        tif.write(slide[:40, :40], subfiletype=1, description="label 40x40", **options)
        tif.write(slide[:30, :90], subfiletype=9, description="macro 90x30", **options)
    source = cp.open(path)
    assert [source.info(i).voxel_size[0] for i in range(source.num_levels)] == [0.25, 0.5, 1]
    smoothed = cp.Pipeline(source, [ops.Gaussian(2)], engine=engine).read(1)
    assert_close(smoothed, gaussian(slide[::2, ::2], (1, 1, 0)))
    assert not smoothed[..., ::2].any()


def test_an_absent_tile_is_zeros(path, read):
    tiles = iter([np.ones((16, 16), "u1"), None])
    tifffile.imwrite(path, tiles, shape=(16, 32), dtype="u1", tile=(16, 16))
    np.testing.assert_array_equal(read(path)[0], [1] * 16 + [0] * 16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zlib"},
        {"compression": "lzw", "predictor": True},
        {"compression": "packbits"},
        {"compression": "jpeg"},
    ],
    ids=str,
)
def test_a_tile_that_stops_early_fails_alone_and_by_name(path, engine, options):
    tifffile.imwrite(path, noise((2, 64, 64)) + 1, tile=(32, 32), **options)
    expected = tifffile.imread(path)
    with tifffile.TiffFile(path, mode="r+") as tif:
        counts = tif.pages[1].tags["TileByteCounts"]
        counts.overwrite([count - 100 * (i == 2) for i, count in enumerate(counts.value)])
    p = cp.Pipeline(path, engine=engine)
    np.testing.assert_array_equal(p.read(0, np.s_[:, :, 32:]), expected[:, :, 32:])
    with pytest.raises(cp.ChunkplanError, match=r"tile 2 of page 1 of .*a\.tif is corrupt"):
        p.read()
    assert p.plan().stages[0].compute == {(1, 1, 0)}


def test_only_the_strips_that_are_needed_are_read(path, read):
    data = noise((4096, 512), np.uint16)
    tifffile.imwrite(path, data, compression="zlib", rowsperstrip=16)
    with tifffile.TiffFile(path) as tif:
        offsets = tif.pages[0].dataoffsets
    for offset in (*offsets[:64], *offsets[80:]):
        overwrite(path, offset, b"torn")
    np.testing.assert_array_equal(read(path, 0, np.s_[1100:1200]), data[1100:1200])


@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": None}, {"imagej": True}, {"ome": True}, {"metadata": None, "tile": (32, 32)}],
    ids=str,
)
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_file_that_is_cut_short_never_passes_for_a_smaller_one(
    path, read, options, compression, share
):
    tifffile.imwrite(path, STACK, compression=compression, **options)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(cp.ChunkplanError, match=r"cut short|is missing"):
        read(path)


def test_a_file_that_is_rewritten_is_read_by_its_new_offsets(path, read):
    tifffile.imwrite(path, STACK, compression="zlib")
    source = cp.open(path)
    read(source, 0, 0)
    tifffile.imwrite(path, STACK + 1)
    np.testing.assert_array_equal(read(path), STACK + 1)
    np.testing.assert_array_equal(read(source), STACK + 1)


def test_a_hyperstack_with_one_page_that_is_cut_in_its_second_plane(path):
    tifffile.imwrite(path, STACK, imagej=True, truncate=True)
    os.truncate(path, int(1.7 * STACK[0].nbytes))
    with pytest.raises(cp.ChunkplanError, match="cut short"):
        cp.open(path)


def test_a_plane_that_kept_its_stack_s_description_opens_with_a_note(path, read, caplog):
    tifffile.imwrite(path, STACK[0], description="ImageJ=1.53\nimages=5\nslices=5\n", metadata=None)
    np.testing.assert_array_equal(read(path), STACK[0])
    assert "of 5 planes, but it has 1" in caplog.text


def test_a_strip_of_no_bytes_is_corrupt(path, read):
    tifffile.imwrite(path, STACK[0], compression="zlib", rowsperstrip=35)
    with tifffile.TiffFile(path, mode="r+") as tif:
        counts = tif.pages[0].tags["StripByteCounts"]
        counts.overwrite([counts.value[0], 0])
    with pytest.raises(cp.ChunkplanError, match=r"strip 1 .* is corrupt"):
        read(path)


def test_a_page_of_half_the_size_is_a_level_only_if_it_says_so(path):
    for is_reduced in (True, False):
        with tifffile.TiffWriter(path) as tif:
            tif.write(noise((256, 256)), metadata=None)
            tif.write(noise((128, 128)), metadata=None, subfiletype=int(is_reduced))
        assert cp.open(path / "0").num_levels == 1 + is_reduced
    assert list(members_of(path)) == ["0", "1"]


def test_scanimage_keeps_its_last_frame(path, read):
    frames = noise((12, 8, 8), np.int16)
    with tifffile.TiffWriter(path) as tif:
        for frame in frames:
            tif.write(frame, description="state.acq.numberOfFrames=12\n", metadata=None)
    np.testing.assert_array_equal(read(path), frames)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_ycbcr_outside_jpeg_becomes_rgb(path, read, compression):
    colours = noise((9, 7, 3))
    colours[0, 0] = 200, 30, 30
    picture = Image.fromarray(colours).convert("YCbCr")
    picture.save(path, compression=compression)
    np.testing.assert_allclose(read(path), colours, atol=3)
    np.testing.assert_array_equal(read(path, 0, np.s_[2:5, :, 1:2]), read(path)[2:5, :, 1:2])


def test_ycbcr_in_separate_planes_and_subsampled(path, read):
    planes = np.array([81, 99, 213], np.uint8)[:, None, None].repeat(4, 1).repeat(6, 2)
    tifffile.imwrite(path, planes, photometric="ycbcr", planarconfig="separate")
    assert read(path)[:, 0, 0].tolist() == [200, 30, 30]
    with tifffile.TiffFile(path, mode="r+") as tif:
        tif.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    with pytest.raises(cp.ChunkplanError, match=r"a\.tif: YCbCr that is subsampled"):
        cp.open(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_applies_it(path, read, orientation):
    options = {"resolution": (2000, 4000), "resolutionunit": "centimeter", "tile": (16, 16)}
    tifffile.imwrite(path, STACK[0], extratags=[(274, "H", 1, orientation)], **options)
    picture = Image.fromarray(STACK[0])
    picture.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(picture))
    source = cp.open(path)
    np.testing.assert_array_equal(read(source), expected)
    (strided,) = source.read_regions(0, [np.s_[3:40:4, 1:30:3]])
    np.testing.assert_array_equal(strided, expected[3:40:4, 1:30:3])
    assert source.info().voxel_size == (2.5e-4, 5e-4)[:: 1 if orientation < 5 else -1]


def test_one_bit_min_is_white_is_inverted_unless_it_is_a_saved_array(path, read):
    mask = noise((9, 20)) > 60
    tifffile.imwrite(path, mask, photometric="miniswhite", metadata=None)
    with Image.open(path) as picture:
        np.testing.assert_array_equal(read(path), np.asarray(picture))
    np.testing.assert_array_equal(read(path), ~mask)
    tifffile.imwrite(path, mask)
    np.testing.assert_array_equal(read(path), mask)


def ome_with(path, planes, depth, entries, **options):
    xml = (
        '<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYZCT" Type="uint16" '
        f'SizeX="{planes.shape[2]}" SizeY="{planes.shape[1]}" SizeZ="{depth}" SizeC="1" SizeT="1">'
        + "".join(f'<TiffData IFD="{page}" FirstZ="{z}"/>' for page, z in entries)
        + "</Pixels></Image></OME>"
    )
    tifffile.imwrite(path, planes, description=xml, metadata=None, **GREY, **options)


def test_a_sparse_ome_tiff_has_zeros_only_where_it_lists_no_plane(path, read, caplog):
    ome_with(path, STACK[:2], 5, [(0, 1), (1, 3)])
    expected = np.zeros_like(STACK)
    expected[[1, 3]] = STACK[:2]
    np.testing.assert_array_equal(read(path), expected)
    assert "3 of its planes were never stored" in caplog.text
    ome_with(path, STACK[:2], 5, [(0, 1), (1, 3), (2, 4)])
    with pytest.raises(cp.ChunkplanError, match=r"plane 4 is missing from .*a\.tif"):
        read(path)


LONG = noise((4, 50, 16, 16), np.uint16)
RUNS = [
    {},
    {"compression": "zlib", "metadata": {"axes": "TZYX"}},
    {"metadata": None},
    {"metadata": None, "tile": (16, 16), "compression": "zlib"},
    {"ome": True, "metadata": {"axes": "TZYX"}, "bigtiff": True},
    {"ome": True, "metadata": {"axes": "ZCYX"}, "compression": "zlib"},
]


@pytest.mark.parametrize("options", RUNS, ids=str)
def test_opening_a_long_stack_parses_few_of_its_pages(path, read, monkeypatch, options):
    tifffile.imwrite(path, LONG, **GREY, **options)
    expected = tifffile.imread(path)
    parsed = []
    parse = tifffile.TiffTag.fromfile
    with monkeypatch.context() as patch:
        patch.setattr(
            tifffile.TiffTag, "fromfile", lambda *a, **k: parsed.append(1) or parse(*a, **k)
        )
        source = cp.open(path)
    assert 0 < len(parsed) < 100
    np.testing.assert_array_equal(read(source), expected, strict=True)


@pytest.mark.parametrize("options", RUNS, ids=str)
def test_a_long_stack_that_is_cut_short_fails(path, read, options):
    tifffile.imwrite(path, LONG, **GREY, **options)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(cp.ChunkplanError, match=r"cut short|is missing"):
        read(path)


def test_pages_that_only_seem_evenly_spaced_are_found(path, read):
    planes = LONG[:2].reshape(-1, 16, 16)
    with tifffile.TiffWriter(path) as tif:
        for z, plane in enumerate(planes):
            text = "a" * {40: 164, 43: 36}.get(z, 100)
            tif.write(plane, description=text, metadata=None)
    np.testing.assert_array_equal(read(path), planes)


def test_a_compressed_ome_tiff_that_is_cut_keeps_its_first_planes(path, read):
    planes = LONG[0, :20]
    ome_with(path, planes, 20, [(z, z) for z in range(20)], compression="zlib")
    os.truncate(path, path.stat().st_size * 3 // 4)
    np.testing.assert_array_equal(read(path, 0, np.s_[:5]), planes[:5])
    with pytest.raises(cp.ChunkplanError, match=r"page 19 of .*a\.tif .* cut short after"):
        read(path, 0, np.s_[19:])


def test_a_long_ome_tiff_s_levels_and_order(path, read):
    planes = LONG[0, :20]
    with tifffile.TiffWriter(path, ome=True) as tif:
        tif.write(planes, subifds=1, compression="zlib", metadata={"axes": "ZYX"})
        tif.write(planes[:, ::2, ::2] + 1, subfiletype=1)
    np.testing.assert_array_equal(read(path, 1), planes[:, ::2, ::2] + 1)
    ome_with(path, planes, 20, [(page, 19 - page) for page in range(20)])
    np.testing.assert_array_equal(read(path), planes[::-1])


@pytest.mark.parametrize("bigtiff", [False, True])
def test_an_ome_tiff_cut_in_its_xml_is_not_opened_with_other_axes(tmp_path, bigtiff):
    path = tmp_path / "a.ome.tif"
    voxels = np.ones((2, 5, 8, 9), np.uint8)
    tifffile.imwrite(path, voxels, bigtiff=bigtiff, metadata={"axes": "TZYX"})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(cp.ChunkplanError, match=r"a\.ome\.tif: it is cut short"):
        cp.open(path)


@pytest.mark.parametrize("kept", [6, 9, 40])
def test_a_tiff_cut_in_its_header_says_so(tmp_path, kept):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.ones((8, 9), np.uint8))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(cp.ChunkplanError, match=r"a\.tif: .*cut short"):
        cp.open(path)
