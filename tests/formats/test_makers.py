"""ND2, CZI, LIF, MRC, NIfTI and bioio, against what their libraries read."""

import gzip
import itertools
import os
import struct

import liffile
import mrcfile
import nd2
import nibabel
import numpy as np
import psutil
import pytest
from pylibCZIrw import czi

import chunkplan as cp
from chunkplan._errors import Cancelled
from chunkplan._formats import czi_directory, raw
from chunkplan._pipeline.worker import packed, unpacked
from tests.formats import maker_writers as writers
from tests.formats.maker_writers import lif_image, nd2_loop, write_lif, write_nd2
from tests.support.reference import CORPUS, noise

STACK = noise((5, 40, 36), np.uint16)
RGB = ["red", "green", "blue"]
MAKERS = CORPUS.with_name("makers")
needs_makers = pytest.mark.skipif(not MAKERS.is_dir(), reason="the makers' files are absent")
equal = np.testing.assert_array_equal


def described(target):
    info = cp.open(target).info()
    return "".join(info.axes), pytest.approx(info.voxel_size, rel=1e-5), info.units


def names(target):
    return [each.name for each in cp.open(target).channels]


def write_czi(path, stack=STACK, compression="uncompressed:"):
    with czi.create_czi(str(path), exist_ok=True, compression_options=compression) as file:
        for z, plane in enumerate(stack):
            file.write(plane, plane={"Z": z + 2})
    return path


def write_mrc(path, stack=STACK, compression=None, **header):
    with mrcfile.new(path, stack, compression, overwrite=True) as file:
        file.voxel_size = (2, 3, 4)
        for name, value in header.items():
            file.header[name] = value
    return path


def write_nifti(path, stack=STACK, affine=(2, 3, 4, 1), kind=nibabel.Nifti1Image):
    image = kind(stack.T, np.diag(affine) if np.ndim(affine) == 1 else affine, dtype=stack.dtype)
    image.header.set_xyzt_units("micron", "msec")
    nibabel.save(image, path)
    return path


WRITERS = {
    "a.nd2": lambda path, v: write_nd2(path, v[..., None], [nd2_loop("z", 5)], pad=1),
    "lossless.nd2": lambda p, v: write_nd2(p, v[..., None], [nd2_loop("z", 5)], lossless=True),
    "a.czi": write_czi,
    "zstd.czi": lambda path, v: write_czi(path, v, "zstd1:ExplicitLevel=1"),
    "a.lif": lambda path, v: writers.write_lif_stack(path, v.shape, v),
    "a.mrc": write_mrc,
    "a.map.gz": lambda path, v: write_mrc(path, v, "gzip"),
    "a.nii": write_nifti,
    "a.nii.gz": write_nifti,
    "second.nii": lambda path, v: write_nifti(path, v, kind=nibabel.Nifti2Image),
}


@pytest.fixture(params=WRITERS)
def file(request, tmp_path):
    return WRITERS[request.param](tmp_path / request.param, STACK)


def test_any_region_is_read_whatever_the_file_is_called(file, read):
    source = cp.open(file.rename(file.with_name("unnamed")))
    assert source.info().axes == tuple("zyx")
    equal(read(source), STACK)
    for region in (np.s_[1:4, 3:30, 7:9], np.s_[0:5:2, 1:40:3, 2:35:4], np.s_[4:5, 39:40, 0:36]):
        equal(source.read_regions(0, [region])[0], STACK[region])
    assert not [each for each in psutil.Process().open_files() if "unnamed" in each.path]


@pytest.mark.parametrize("share", [0.04, 0.5, 0.97])
def test_a_file_that_is_cut_short_is_named_with_the_cause(file, read, share):
    os.truncate(file, max(int(file.stat().st_size * share), 400))
    with pytest.raises(cp.ChunkplanError, match=rf"{file.name}.*cut short"):
        read(file)


def test_a_rewritten_file_is_noticed(file, engine):
    pipeline = cp.Pipeline(file, engine=engine)
    equal(pipeline.read(), STACK)
    WRITERS[file.name](file, STACK[::-1].copy())
    os.utime(file, ns=(1, 1))
    equal(pipeline.read(), STACK[::-1])


@pytest.mark.parametrize("name", ["a.nd2", "lossless.nd2", "a.czi", "zstd.czi", "a.nii.gz"])
def test_a_hole_in_a_file_does_not_show_as_zeros(tmp_path, read, name):
    path = WRITERS[name](tmp_path / name, STACK)
    with path.open("r+b") as stream:
        stream.seek(path.stat().st_size // 2)
        stream.write(bytes(path.stat().st_size // 4))
    with pytest.raises(cp.ChunkplanError, match=rf"{name}.*(damaged|cut short)"):
        read(path)


@needs_makers
def test_a_real_nd2_file_is_as_its_library_reads_it(read):
    path = MAKERS / "cluster.nd2"
    sizes = (1, 0.5, 1, 0.167809, 0.167809)
    assert described(path) == ("tzcyx", sizes, (None, "um", None, "um", "um"))
    assert names(path) == ["5-FAM/pH 9.0", "FM 4-64/2% CHAPS"]
    assert cp.open(path).channels[0].color == "#78e90f"
    equal(voxels := read(path), nd2.imread(path))
    assert voxels.sum() == 4_832_891


@needs_makers
def test_a_real_czi_mosaic_is_composed(read):
    path = MAKERS / "mosaic_test.czi"
    assert described(path) == ("yx", (1.083333, 1.083333), ("um", "um"))
    assert cp.open(path).channels == (("EGFP", "#00ff5b"),)
    assert (voxels := read(path)).shape == (624, 1756)
    assert voxels.sum() == 7_101_695_274


def test_the_positions_of_an_nd2_file_are_a_choice(tmp_path, read):
    frames = noise((12, 6, 7, 2), np.uint16)
    measured = dict.fromkeys(("dAvgPeriodDiff", "dMinPeriodDiff", "dMaxPeriodDiff"), 250.0)
    loops = [nd2_loop("t", 2, **measured), nd2_loop("p", 3), nd2_loop("z", 2)]
    path = write_nd2(tmp_path / "a.nd2", frames, loops, pad=1)
    with pytest.raises(cp.ChunkplanError, match=r"3 images.*position 2 2×2×2×6×7.*a\.nd2/0"):
        cp.open(path)
    with pytest.raises(cp.ChunkplanError, match="no image 3"):
        cp.open(path / "3")
    equal(read(path / "1"), nd2.imread(path)[:, 1])
    assert described(path / "1")[:2] == ("tzcyx", (0.25, 2, 1, 0.25, 0.25))


def test_nd2_colours_are_stored_blue_first(tmp_path, read):
    frames = noise((1, 6, 7, 3), np.uint16)
    path = write_nd2(tmp_path / "a.nd2", frames, [], rgb=True, calibrated=False)
    equal(read(path), frames[0, ..., ::-1])
    assert described(path) == ("yxc", (1, 1, 1), (None,) * 3)
    assert names(path) == RGB


def test_an_nd2_recording_that_was_stopped_has_no_blank_frames(tmp_path, read):
    path = write_nd2(tmp_path / "a.nd2", STACK[..., None], [nd2_loop("t", 9), nd2_loop("z", 2)])
    equal(read(path), STACK[:4].reshape(2, 2, 40, 36))
    assert "5 of 18 frames" in cp.open(path).notes[0]


def test_the_scenes_of_a_czi_file_are_a_choice(tmp_path, read):
    path = tmp_path / "a.czi"
    colours = noise((8, 9, 3), np.uint8)
    tint = czi.ChannelDisplaySettingsDataClass(
        True, czi.TintingMode.Color, czi.Rgb8Color(1, 2, 3), 0, 1
    )
    with czi.create_czi(str(path)) as file:
        for c in range(2):
            file.write(STACK[c], (-50, 7), {"C": c}, scene=0)
            file.write(STACK[c + 2], (-20, 9), {"C": c}, scene=0)
        file.write(colours, (-45, 10), {"C": 2}, scene=1)
        file.write_metadata("", {0: "DAPI", 1: "GFP"}, 2e-7, 3e-7, display_settings={0: tint})
    with pytest.raises(cp.ChunkplanError, match=r"2 images.*2×42×66 uint16.*8×9×3 uint8"):
        cp.open(path)
    mosaic = np.zeros((2, 42, 66), np.uint16)
    mosaic[:, :40, :36] = STACK[:2]
    mosaic[:, 2:, 30:] = STACK[2:4]
    equal(read(path / "0"), mosaic)
    assert described(path / "0") == ("cyx", (1, 0.3, 0.2), (None, "um", "um"))
    assert cp.open(path / "0").channels == (("DAPI", "#010203"), ("GFP", None))
    equal(read(path / "1"), colours[..., ::-1])
    assert names(path / "1") == RGB


def test_a_czi_plane_that_was_not_recorded_keeps_its_place(tmp_path, read):
    tiles = [(STACK[z], 0, 0, 1, {"C": 0, "Z": z}) for z in (0, 2)]
    source = cp.open(writers.write_czi(tmp_path / "a.czi", tiles))
    equal(read(source), STACK[:3] * np.uint16([1, 0, 1])[:, None, None])
    assert "1 of its planes" in source.notes[0]


@pytest.mark.parametrize("factor", [2, 3])
def test_a_czi_pyramid_is_read_from_its_own_tiles(tmp_path, read, factor):
    levels = [noise((70 * n, 80 * n), np.uint16) for n in (factor**2, factor, 1)]
    tiles = [
        (level[y : y + 70, x : x + 80], y * factor**n - 11, x * factor**n + 5, factor**n, {"C": 0})
        for n, level in enumerate(levels)
        for y in range(0, len(level), 70)
        for x in range(0, level.shape[1], 80)
    ]
    source = cp.open(writers.write_czi(tmp_path / "a.czi", tiles))
    assert source.num_levels == 3
    for number, level in enumerate(levels):
        equal(read(source, number), level)
        assert source.info(number).voxel_size == (factor**number,) * 2


def write_mosaic(path, without=()):
    """Return 3 planes of 3 by 3 tiles, less some, and what they show."""
    voxels = noise((3, 12, 15), np.uint16) | 1
    tiles = []
    for number, (z, y, x) in enumerate(itertools.product(range(3), (0, 4, 8), (0, 5, 10))):
        pixels = voxels[z, y : y + 4, x : x + 5]
        if number in without:
            pixels[...] = 0
        else:
            tiles.append((pixels, y, x, 1, {"C": 0, "Z": z, "S": 0, "M": number % 9}))
    return writers.write_czi(path, tiles), voxels


def damage_entry(path, number, field, change):
    """Add to an integer of a directory entry, given by its offset, or that in a dimension."""
    content = bytearray(path.read_bytes())
    at = writers.czi_entries(content)[number]
    letter, offset = field if isinstance(field, tuple) else (None, field)
    at = offset + (content.index(letter + bytes(3), at + 32) if letter else at)
    struct.pack_into("<i", content, at, struct.unpack_from("<i", content, at)[0] + change)
    path.write_bytes(content)


DAMAGE = {
    "moved onto a neighbour": ((b"X", 4), 5),
    "moved a pixel": ((b"Y", 4), -1),
    "moved far away": ((b"X", 4), 2**30),
    "narrower": ((b"X", 8), -1),
    "stored narrower": ((b"X", 16), -1),
    "in another plane": ((b"Z", 4), -1),
    "in a new plane": ((b"Z", 4), 4),
    "in a new channel": ((b"C", 4), 1),
    "in a new scene": ((b"S", 4), 1),
    "in another dimension": ((b"Z", 0), ord("T") - ord("Z")),
    "of another type": (2, -1),
    "of another schema": (0, 1),
    "pointing at another tile": (6, -(32 + 256 + 40)),
    "pointing at nothing": (6, 8),
}


@pytest.mark.parametrize("number", [13, 26])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_czi_entry_never_shows_as_zeros(tmp_path, read, damage, number):
    path, _ = write_mosaic(tmp_path / "a.czi")
    damage_entry(path, number, *DAMAGE[damage])
    z, y, x = np.unravel_index(number, (3, 3, 3))
    with pytest.raises(cp.ChunkplanError, match=r"a\.czi.*damaged"):
        read(path)
    # Its last row and first column, which are all that a small move leaves.
    top = 4 * y + 3
    corner = np.s_[z : z + 1, top : top + 1, 5 * x : 5 * x + 1]
    with pytest.raises(cp.ChunkplanError, match="damaged"):
        cp.open(path).read_regions(0, [corner])


def test_a_moved_czi_tile_is_named_and_the_others_are_read(tmp_path):
    path, voxels = write_mosaic(tmp_path / "a.czi")
    damage_entry(path, 13, (b"X", 4), -2)
    source = cp.open(path)
    for _ in range(2):
        with pytest.raises(cp.ChunkplanError, match=r"X of tile 13 is 3 in its directory, but 5"):
            source.read_regions(0, [np.s_[1:2, 4:8, 8:10]])
    equal(source.read_regions(0, [np.s_[0:3:2, 0:12, 0:15]])[0], voxels[::2])


@pytest.mark.parametrize("how", ["counted out", "overwritten", "taken out"])
def test_a_czi_tile_that_its_directory_omits_never_shows_as_zeros(tmp_path, read, how):
    path, _ = write_mosaic(tmp_path / "a.czi")
    content = bytearray(path.read_bytes())
    at = writers.czi_entries(content)
    if how == "overwritten":
        content[at[13] : at[14]] = content[at[12] : at[13]]
    elif how == "taken out":
        content[at[13] : at[-1]] = content[at[14] : at[-1]].ljust(at[-1] - at[13], b"\0")
    content[at[0] - 128] = {"counted out": 18, "overwritten": 27, "taken out": 26}[how]
    path.write_bytes(content)
    with pytest.raises(cp.ChunkplanError, match=r"a\.czi.*damaged: its directory omits the tile"):
        read(path)


def test_a_moved_tile_of_a_czi_pyramid_never_shows_as_zeros(tmp_path, read):
    fine = noise((140, 640), np.uint16)
    tiles = [(fine[::2, x : x + 160 : 2], 0, x, 2, {"C": 0}) for x in range(0, 640, 160)]
    path = writers.write_czi(tmp_path / "a.czi", [*tiles, (fine, 0, 0, 1, {"C": 0})])
    damage_entry(path, 1, (b"Y", 4), 1000)
    equal(read(path), fine)
    with pytest.raises(cp.ChunkplanError, match=r"a\.czi.*damaged: the Y of tile 1"):
        read(path, 1)


def test_a_czi_files_tiles_are_all_checked_only_at_a_gap_and_once(tmp_path, monkeypatch):
    path, voxels = write_mosaic(tmp_path / "a.czi", without=[13, 14])
    checked = []
    # Each tile's check asks whether to go on. The tenth is told not to.
    monkeypatch.setattr(czi_directory, "cancelled", lambda: checked.append(1) or len(checked) == 10)
    source = cp.open(path)
    for region in (np.s_[0:3:2, 0:12, 0:15], np.s_[1:2, 0:12, 0:5], np.s_[1:2, 8:12, 0:15]):
        equal(source.read_regions(0, [region])[0], voxels[region])
    assert not checked
    whole = np.s_[0:3, 0:12, 0:15]
    with pytest.raises(Cancelled):
        source.read_regions(0, [whole])
    for _ in range(2):
        equal(source.read_regions(0, [whole])[0], voxels)
    assert len(checked) == 25 + 1


def test_a_deleted_czi_tile_and_a_copy_that_differs_in_no_coordinate_are_no_damage(tmp_path, read):
    path, voxels = write_mosaic(tmp_path / "a.czi")
    content = bytearray(path.read_bytes())
    at = writers.czi_entries(content)
    last = content.rindex(b"ZISRAWSUBBLOCK")
    content[last : last + 16] = b"DELETED".ljust(16, b"\0")
    content[at[0] - 128] = 26
    content[544 + 48 + 6 : 544 + 48 + 14] = bytes(8)
    path.write_bytes(content)
    voxels[2, 8:, 10:] = 0
    equal(read(path), voxels)


def test_a_gap_between_tiles_is_found_wherever_it_is():
    random = np.random.default_rng(0)
    answers = set()
    for count in [0, 1, 2, 6, 12] * 100:
        starts = random.integers(0, 8, (count + 1, 2))
        box, *tiles = np.hstack([starts, starts + random.integers(1, 8, starts.shape)]).tolist()
        bare = np.ones((16, 16), bool)
        for top, left, bottom, right in tiles:
            bare[top:bottom, left:right] = False
        answers.add(expected := bare[box[0] : box[2], box[1] : box[3]].any())
        assert czi_directory.has_gap(np.ravel(tiles), *box) == expected
    assert answers == {True, False}


@needs_makers
@pytest.mark.parametrize(
    ("number", "field", "change"),
    [(1, (b"X", 4), 200), (1, (b"X", 4), -832), (0, (b"Y", 4), 9), (0, (b"Z", 4), 1)],
)
def test_a_real_czi_file_with_a_damaged_entry_is_refused(tmp_path, number, field, change):
    (path := tmp_path / "a.czi").write_bytes((MAKERS / "mosaic_test.czi").read_bytes())
    damage_entry(path, number, field, change)
    with pytest.raises(cp.ChunkplanError, match=rf"a\.czi.*damaged: the . of tile {number}"):
        cp.open(path)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=needs_makers)])
@pytest.mark.parametrize("damage", ["omitted", "moved", "swapped", "past the end", "short header"])
def test_a_damaged_nd2_offset_never_shows_as_zeros(tmp_path, read, damage, is_real):
    path = WRITERS["a.nd2"](tmp_path / "a.nd2", STACK)
    content = bytearray((MAKERS / "cluster.nd2" if is_real else path).read_bytes())
    name = b"ImageDataSeq|2!"
    start = content.index(name) - 16
    other = content.index(b"ImageDataSeq|3!") - 16
    listed = content.rindex(name) + len(name)
    at, value = {
        "omitted": (listed - 2, b"_"),
        "moved": (listed, struct.pack("<Q", start + 64)),
        "swapped": (listed, struct.pack("<Q", other)),
        "past the end": (listed, struct.pack("<Q", 2**63 + start)),
        "short header": (start + 4, struct.pack("<I", 4072 - 512)),
    }[damage]
    content[at : at + len(value)] = value
    path.write_bytes(content)
    with pytest.raises(cp.ChunkplanError, match=r"a\.nd2.*frame 2 is (damaged|missing)"):
        read(path)


def test_an_nd2_frame_may_have_a_short_header(tmp_path, read):
    equal(read(write_nd2(tmp_path / "a.nd2", STACK[..., None], [nd2_loop("z", 5)], room=40)), STACK)


@pytest.mark.parametrize(
    "damage", ["unknown", "shared", "smaller", "huge", "long name", "after larger"]
)
def test_a_damaged_lif_block_never_shows_as_zeros_or_as_another(tmp_path, read, damage):
    sizes = [(1, 36, 2, 0, "m"), (2, 40, 72, 0, "m")]
    images = [lif_image(f"b{n}", sizes, [(0, 0, "", "")], STACK[n]) for n in range(3)]
    content = bytearray((path := write_lif(tmp_path / "a.lif", *images)).read_bytes())
    named = content.index('ID="b1'.encode("utf-16-le")) + 10
    first, second = (content.index(b"*\2\0\0\0b\0%d\0" % n) + 5 for n in range(2))
    at, change = {
        "unknown": (named, 5),
        "shared": (named, 1),
        "smaller": (second - 13, -2),
        "huge": (second - 6, 255),
        "long name": (second - 4, 1),
        "after larger": (first - 13, 2),
    }[damage]
    content[at] += change
    path.write_bytes(content)
    with pytest.raises(cp.ChunkplanError, match=r"a\.lif.*damaged"):
        read(path / "1")


def test_the_series_and_tiles_of_a_lif_file_are_a_choice(tmp_path, read):
    scan = noise((2, 3, 2, 6, 7), np.uint16)
    sizes = [(1, 7, 2, 3e-6, "m"), (2, 6, 14, 1e-6, "m"), (3, 3, 168, -4e-6, "m")]
    dyes = [(0, 0, "Green", "Leica/ALEXA 488"), (84, 0, "Glow", "")]
    padded = noise((6, 16), np.uint8)
    path = write_lif(
        tmp_path / "a.lif",
        lif_image("scan", [*sizes, (10, 2, 504, 1, "")], dyes, scan),
        lif_image(
            "photo",
            [(1, 5, 3, 4, ""), (2, 6, 16, 0, "m")],
            [(n, 3 - n, "", "") for n in range(3)],
            padded,
            bits=8,
        ),
        lif_image("section", [(1, 36, 2, 0, "m"), (3, 40, 72, 0, "m")], dyes[:1], STACK[0]),
    )
    with pytest.raises(cp.ChunkplanError, match=r"4 images.*1 \(scan tile 1 3×2×6×7"):
        cp.open(path)
    equal(read(path / "1"), liffile.imread(path, 0)[1])
    assert described(path / "1") == ("zcyx", (2, 1, 0.2, 0.5), ("um", None, "um", "um"))
    assert cp.open(path / "1").channels == (("ALEXA 488", "#00ff00"), (None, None))
    equal(read(path / "2"), padded[:, :15].reshape(6, 5, 3)[..., ::-1])
    assert described(path / "2") == ("yxc", (1, 1, 1), (None,) * 3)
    assert described(path / "3")[0] == "zx"
    os.truncate(path, path.stat().st_size - 1)
    equal(read(path / "0"), scan[0])


@pytest.mark.parametrize(
    ("header", "axes", "sizes"),
    [
        ({}, "zyx", (4, 3, 2)),
        ({"ispg": 0}, "zyx", (None, 3, 2)),
        ({"cella": (36, 40, 5)}, "zyx", (None,) * 3),
        ({"cella": (0, 0, 0), "map": b"", "machst": 0}, "zyx", (None,) * 3),
        ({"mapr": 3, "maps": 2}, "yzx", (3, 4, 2)),
    ],
)
def test_an_mrc_voxel_size_in_doubt_is_absent(tmp_path, read, header, axes, sizes):
    path = write_mrc(tmp_path / "a.mrc", STACK.astype(">f4"), **header)
    units = tuple(size and "angstrom" for size in sizes)
    assert described(path) == (axes, [size or 1 for size in sizes], units)
    equal(read(path), STACK)


@pytest.mark.parametrize(("flags", "value"), [(0, 200), (1, -56)])
def test_imod_says_whether_its_bytes_are_signed(tmp_path, read, flags, value):
    path = write_mrc(tmp_path / "a.mrc", np.full((2, 3), -56, np.int8))
    with path.open("r+b") as stream:
        stream.seek(152)
        stream.write(struct.pack("<4si", b"IMOD", flags))
    equal(read(path), np.full((2, 3), value))


def test_an_mrc_mode_that_we_lack_is_named(tmp_path):
    with pytest.raises(cp.ChunkplanError, match=r"a\.mrc.*mode 101"):
        cp.open(write_mrc(tmp_path / "a.mrc", mode=101))


def test_nifti_values_are_scaled_as_its_library_scales_them(tmp_path, read):
    affine = np.diag([2.0, 3, 4, 1])
    affine[:3, 3] = (7, 8, 9)
    image = nibabel.Nifti1Image(noise((6, 5, 4, 3), np.float32), affine, dtype=np.int16)
    image.header.set_xyzt_units("mm", "msec")
    image.header.set_zooms((2, 3, 4, 50))
    nibabel.save(image, path := tmp_path / "a.nii.gz")
    equal(read(path), nibabel.load(path).get_fdata().T.astype(np.float32))
    assert described(path) == ("tzyx", (50, 4, 3, 2), ("ms", "mm", "mm", "mm"))
    assert cp.open(path).info().offset == (0, 9, 8, 7)


def test_nifti_colours_and_mirroring(tmp_path, read):
    colours = noise((2, 4, 5, 3), np.uint8)
    stack = colours.view([(letter, "u1") for letter in "RGB"])[..., 0]
    source = cp.open(write_nifti(tmp_path / "a.nii", stack, (-2, 3, 4, 1)))
    equal(read(source), colours)
    assert names(source) == RGB
    assert source.info().voxel_size == (4, 3, 2, 1)
    assert "mirrors" in source.notes[0]


def test_a_gzipped_file_is_not_decompressed_from_its_start_again(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "_MIN_SPACING_BYTES", 1000)
    monkeypatch.setattr(raw, "_OUTPUT_BYTES", 500)
    content = write_nifti(tmp_path / "a.nii").read_bytes()
    path = tmp_path / "members.nii.gz"
    path.write_bytes(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    source = cp.open(path)
    equal(source.read_regions(0, [np.s_[0:5, 0:40, 0:36]])[0], STACK)
    steps = []
    monkeypatch.setattr(raw, "cancelled", lambda: steps.append(1))
    equal(source.read_regions(0, [np.s_[3:4, 0:1, 0:36]])[0], STACK[3:4, :1])
    assert len(steps) <= 4


def test_a_chosen_image_goes_into_a_recipe_to_a_worker_and_into_an_export(tmp_path, engine, read):
    write_nd2(tmp_path / "a.nd2", STACK[..., None], [nd2_loop("p", 5)])
    cp.Pipeline(tmp_path / "a.nd2/3", engine=engine).save(tmp_path / "recipe.yaml")
    pipeline = unpacked(packed(cp.Pipeline.load(tmp_path / "recipe.yaml", engine)), engine)
    cp.export(pipeline, tmp_path / "out.zarr")
    equal(read(tmp_path / "out.zarr"), STACK[3])
    assert cp.open(tmp_path / "out.zarr").channels == (("dye 0", "#ff8000"),)


def test_a_recipe_takes_another_series_from_the_new_file(tmp_path, engine):
    for name, stack in (("old.nd2", STACK[:2]), ("new.nd2", STACK[2:4])):
        write_nd2(tmp_path / name, stack[..., None], [nd2_loop("p", 2)])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{version: 1, source: old.nd2/0, ops: [subtract: old.nd2/1]}")
    pipeline = cp.Pipeline.load(recipe, engine, source=tmp_path / "new.nd2/0")
    equal(pipeline.read(), STACK[2].astype("f4") - STACK[3])


def test_an_installed_bioio_reader_is_the_last_resort(tmp_path, monkeypatch, read):
    voxels = noise((2, 2, 3, 6, 7), np.uint16)
    monkeypatch.syspath_prepend(tmp_path)
    path = writers.write_for_bioio(tmp_path / "a.odd", voxels)
    with pytest.raises(cp.ChunkplanError, match=r"2 images.*second"):
        cp.open(path)
    equal(read(path / "1"), voxels[1])
    assert described(path / "1") == ("czyx", (1, 1, 0.5, 0.25), (None, None, "um", "um"))
    assert names(path / "1") == ["DAPI", "GFP"]
    with pytest.raises(cp.ChunkplanError, match="it is not zarr"):
        cp.open(path.rename(tmp_path / "a.other"))
