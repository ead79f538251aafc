"""Folders, globs and lists of TIFF files."""

import numpy as np
import pytest
import tifffile

import chunkplan as cp
from tests.formats.writers import members_of


def write(folder, values, shape=(6, 8), **options):
    for name, value in values.items():
        (folder / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(folder / name, np.full(shape, value, np.uint16), **options)


@pytest.fixture
def corners(read):
    return lambda target: read(target)[..., 0, 0].tolist()


@pytest.mark.parametrize("pattern", ["", "z*.tif", "*", "z#.tif"])
def test_planes_are_in_numeric_order_whatever_else_is_there(tmp_path, corners, pattern):
    write(tmp_path, {f"z{z}.{'TIF' if z == 4 else 'tif'}": z for z in range(1, 11)})
    for stray in ("Thumbs.db", "._z1.tif", "info", "notes.xml"):
        (tmp_path / stray).write_text("stray")
    assert corners(tmp_path / pattern) == list(range(1, 11))
    assert cp.open(tmp_path / pattern).info().axes == tuple("zyx")


@pytest.mark.parametrize(
    ("template", "axes", "pattern"),
    [
        ("Series1_z{1:02}_ch{0:02}.tif", "czyx", ""),
        ("img_time{0}_z{1}.tif", "tzyx", ""),
        ("t{0}/z{1}.tif", "tzyx", "*/*.tif"),
        ("img_ch{0}_z{1}_{2:04}.tif", "czyx", ""),
        ("{2}_t{0}_z{1}.tif", "tzyx", ""),
        ("cell_ch{0}_stack{1}_{0}88nm_{2}07msec.tif", "czyx", ""),
        ("img_Cycle1_Ch{0}_{1:06}.tif", "czyx", ""),
        ("r01c01f01p{1:02}-ch{0}sk1.tif", "czyx", ""),
        ("img_ch{0}_{2}.tif", "czyx", ""),
        ("{2:04}_z{1}.tif", "tzyx", ""),
        ("r01c01f01p{1:02}-ch1sk{0}.tif", "tzyx", ""),
        ("c{0}.{1:03}.tif", "czyx", ""),
        ("ch{0}/z{1}.tif", "czyx", "ch#/z#.tif"),
        ("Ultra[00 x 00]_C{0}_Z{1}.tif", "czyx", "Ultra[00 x 00]_*.tif"),
    ],
)
def test_numbers_in_names_are_axes(tmp_path, corners, template, axes, pattern):
    write(tmp_path, {template.format(a, b, a + 2 * b): 10 * a + b for a, b in np.ndindex(2, 3)})
    expected = np.array([[0, 1, 2], [10, 11, 12]])
    assert cp.open(tmp_path / pattern).info().axes == tuple(axes)
    assert corners(tmp_path / pattern) == expected.tolist()


@pytest.mark.parametrize(
    "stems",
    [
        ["slice_0.0", "slice_0.25", "slice_0.5", "slice_0.75", "slice_1"],
        ["img_235958_000", "img_235959_001", "img_000000_002", "img_000001_003"],
        ["20240101_235958", "20240101_235959", "20240102_000003", "20240102_000004"],
        ["s1", "s2", "s10"],
        ["stack1", "stack2"],
        ["frame0_z100", "frame1_z102", "frame2_z104"],
        ["2021.8", "2021.9", "2021.10", "2021.11"],
    ],
)
def test_planes_come_in_the_order_that_they_were_taken(tmp_path, corners, stems):
    write(tmp_path, {f"{stem}.tif": z for z, stem in enumerate(stems)})
    assert corners(tmp_path) == list(range(len(stems)))


def test_an_axis_that_the_names_give_wins_over_a_guess(tmp_path, caplog):
    write(tmp_path, {f"z{z}.tif": z for z in range(3)}, (2, 6, 8))
    info = cp.open(tmp_path).info()
    assert (info.axes, info.shape) == (tuple("ztyx"), (3, 2, 6, 8))
    assert "one is called t" in caplog.text


def test_stacks_are_time_points_and_keep_their_calibration(tmp_path, corners):
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3}
    values = {"scan_1_at_120501.tif": 1, "scan_2_at_120417.tif": 2}
    write(tmp_path, values, (2, 6, 8), imagej=True, resolution=(2, 2), metadata=metadata)
    info = cp.open(tmp_path).info()
    assert (info.axes, info.voxel_size) == (tuple("tzyx"), (1, 3, 0.5, 0.5))
    assert corners(tmp_path) == [[1, 1], [2, 2]]


@pytest.mark.parametrize("series", [("control", "treated"), ("pos1", "pos2")])
def test_several_series_are_never_interleaved(tmp_path, corners, series):
    write(
        tmp_path, {f"z{z}_{name}.tif": 10 * i + z for i, name in enumerate(series) for z in (1, 2)}
    )
    members = members_of(tmp_path)
    assert list(members) == [f"z#_{name}.tif" for name in series]
    assert list(map(corners, members.values())) == [[1, 2], [11, 12]]


@pytest.mark.parametrize(
    ("stems", "second"),
    [
        (["control", "treated"], {}),
        (["mouse1_GFP", "mouse2_RFP"], {}),
        (["plate_B02", "plate_B03"], {}),
        (["pos1", "pos2"], {}),
        (["cell1", "cell2"], {"shape": (9, 9)}),
        (["cell1", "cell2"], {"resolution": (5000, 5000)}),
    ],
)
def test_unrelated_files_are_listed(tmp_path, stems, second):
    write(tmp_path, {f"{stems[0]}.tif": 1})
    write(tmp_path, {f"{stems[1]}.tif": 1}, **second)
    assert list(members_of(tmp_path)) == [f"{stem}.tif" for stem in stems]


def test_a_list_is_stacked_in_its_own_order(tmp_path, corners):
    write(tmp_path, {"a.tif": 1, "b.tif": 2})
    assert corners([tmp_path / "b.tif", str(tmp_path / "a.tif")]) == [2, 1]


def test_a_gap_is_noted_and_a_hole_fails(tmp_path, corners, caplog):
    write(tmp_path, {f"c{c}_z{z}.tif": z for c in (0, 1) for z in (1, 2, 4)})
    assert corners(tmp_path) == [[1, 2, 4]] * 2
    assert "jump from 2 to 4" in caplog.text
    (tmp_path / "c1_z2.tif").unlink()
    with pytest.raises(cp.ChunkplanError, match=r"no file c#_z#\.tif for 1, 2"):
        corners(tmp_path)


def test_a_bad_plane_fails_alone_until_it_is_replaced(tmp_path, engine):
    write(tmp_path, {f"{z}.tif": z for z in range(5)})
    write(tmp_path, {"1.tif": 0}, (6, 9))
    (tmp_path / "3.tif").write_text("torn")
    p = cp.Pipeline(tmp_path, engine=engine)
    for z, cause in {1: r"1\.tif is \(6, 9\)", 3: r"3\.tif is not readable"}.items():
        with pytest.raises(cp.ChunkplanError, match=cause):
            p.read(0, z)
    write(tmp_path, {"1.tif": 1, "3.tif": 3})
    assert p.read()[:, 0, 0].tolist() == list(range(5))


@pytest.mark.parametrize(
    "template",
    [
        "{2:03}_pos{0}.tif",
        "pos{0}_17000{2}9.tif",
        "{2}_{0}88nm.tif",
        "img{1:03}_{0}88.tif",
        "r01c0{0}f01p{1}-ch1sk1.tif",
        "img_z{1}m{0}.tif",
        "sample #1_{0}a_z{1}.tif",
    ],
)
def test_places_and_wavelengths_are_never_taken_for_planes(tmp_path, corners, template):
    write(tmp_path, {template.format(a, b, a + 2 * b): 10 * a + b for a, b in np.ndindex(2, 3)})
    assert list(map(corners, members_of(tmp_path).values())) == [[0, 1, 2], [10, 11, 12]]


def test_a_file_that_a_counter_skips_is_noted(tmp_path, caplog):
    write(tmp_path, {f"img{i}_ch{i % 2}.tif": i for i in (0, 1, 4, 5, 6, 7, 8, 9)})
    cp.open(tmp_path)
    assert "jump from 0 to 4" in caplog.text


def test_a_number_that_comes_twice_stays_in_its_series(tmp_path, caplog):
    write(tmp_path, dict.fromkeys(["a1.tif", "a01.tif", "a2.tif", "b1.tif", "b2.tif"], 1))
    assert cp.open(members_of(tmp_path)["a#.tif"]).info().shape[0] == 3
    assert "the same number" in caplog.text


def recording(folder, lengths, template="rec_{}.tif", **options):
    frames = np.arange(sum(lengths), dtype=np.uint16)[:, None, None].repeat(6, 1).repeat(8, 2)
    for number, part in enumerate(np.split(frames, np.cumsum(lengths)[:-1])):
        tifffile.imwrite(
            folder / template.format(number), part, photometric="minisblack", **options
        )


@pytest.mark.parametrize(
    ("lengths", "pattern", "options"),
    [
        ((5, 5, 3), "", {}),
        ((5, 5, 1), "", {"metadata": None}),
        ((5, 5, 3), "", {"compression": "zlib"}),
        ((5, 3), "", {"imagej": True, "metadata": {"axes": "TYX"}}),
        ((5, 2, 6), "rec_*.tif", {}),
    ],
)
def test_a_recording_that_is_split_into_files_is_joined(
    tmp_path, corners, lengths, pattern, options
):
    recording(tmp_path, lengths, **options)
    assert cp.open(tmp_path / pattern).info().axes == tuple("tyx")
    assert corners(tmp_path / pattern) == list(range(sum(lengths)))


def test_each_channel_s_files_are_joined(tmp_path, corners):
    for c in (0, 1):
        recording(tmp_path, (5, 5, 3), f"ch{c}_{{}}.tif")
    assert corners(tmp_path) == [list(range(13))] * 2


def test_stacks_of_any_depths_are_no_recording(tmp_path):
    recording(tmp_path, (5, 7, 3))
    assert len(members_of(tmp_path)) == 3


@pytest.mark.parametrize(("stem", "is_guess"), [("mouse", True), ("z", False)])
def test_stacking_by_a_number_that_names_no_axis_is_called_a_guess(
    tmp_path, caplog, stem, is_guess
):
    write(tmp_path, {f"{stem}{number:02}.tif": number for number in range(3)})
    cp.open(sorted(tmp_path.iterdir()))
    assert not caplog.text
    assert cp.open(tmp_path).info().shape == (3, 6, 8)
    assert ("as z is a guess" in caplog.text) == ("singly, such as mouse00.tif" in caplog.text)
    assert ("as z is a guess" in caplog.text) == is_guess


@pytest.mark.parametrize("pattern", ["", "*.tif"])
@pytest.mark.parametrize("wells", [("plate_C02", "plate_C03"), ("C02", "C03"), ("B01", "C01")])
def test_wells_are_a_choice(tmp_path, corners, wells, pattern):
    write(tmp_path, {f"{w}_z{z}.tif": 10 * i + z for i, w in enumerate(wells) for z in (1, 2)})
    assert list(map(corners, members_of(tmp_path / pattern).values())) == [[1, 2], [11, 12]]


@pytest.mark.parametrize(("first", "pattern"), [(0, ""), (1, ""), (2, "a_C#_z#.tif")])
def test_channels_that_are_spelt_like_wells(tmp_path, first, pattern):
    write(tmp_path, {f"a_C{first + c:02}_z{z}.tif": 0 for c, z in np.ndindex(3, 2)})
    assert cp.open(tmp_path / pattern).info().axes == tuple("czyx")


@pytest.mark.parametrize("pattern", ["", "z*.tif"])
@pytest.mark.parametrize("depths", ["-2 -1 0 1 2", "-1.5 -0.5 +0.5 +1.5", "-1 -2 -3"])
def test_a_dash_is_a_minus_if_only_some_names_have_it(tmp_path, corners, depths, pattern):
    write(tmp_path, {f"z{z}.tif": number for number, z in enumerate(depths.split())})
    assert corners(tmp_path / pattern) == list(range(len(depths.split())))


@pytest.mark.parametrize(
    ("template", "pattern", "names"),
    [
        ("s1_{name}_z{z}.tif", "", ["DAPI", "GFP"]),
        ("s1_{name}_z{z}.tif", "*.tif", ["488nm", "561nm"]),
        ("GFP-mouse_w{c}{name}_z{z}.tif", "", ["GFP", "DAPI"]),
        ("img_000_{name}_00{z}.tif", "", ["Cy5", "DAPI"]),
        ("{name}/z{z}.tif", "", ["DAPI", "mCherry"]),
        ("{name}/{name}_{z}.tif", "", ["Ex_488_Em_525", "Ex_561_Em_600"]),
        ("{name}/z{z}.tif", "{pax6,sox2}/*.tif", ["pax6", "sox2"]),
        ("ch{c}/{z}.tif", "", []),
    ],
)
def test_channels_by_name_or_by_subfolder(tmp_path, corners, template, pattern, names):
    for c, z in np.ndindex(2, 3):
        write(tmp_path, {template.format(c=c, z=z, name=names and names[c]): 10 * c + z})
    source = cp.open(tmp_path / pattern)
    assert source.info().axes == tuple("czyx")
    assert [each.name for each in source.channels] == names
    assert corners(source) == [[0, 1, 2], [10, 11, 12]]


def test_each_choice_keeps_its_named_channels_and_signs(tmp_path, corners):
    for well, c, z in np.ndindex(2, 2, 3):
        write(
            tmp_path, {f"B0{well + 1}_{['DAPI', 'GFP'][c]}_z{z - 1}.tif": 100 * well + 10 * c + z}
        )
    members = members_of(tmp_path)
    assert corners(members["B02_{DAPI,GFP}_z*.tif"]) == [[100, 101, 102], [110, 111, 112]]


def test_subfolders_of_samples_are_a_choice(tmp_path, corners):
    write(tmp_path, {f"mouse{m}/z{z}.tif": 10 * m + z for m, z in np.ndindex(3, 2)})
    assert corners(members_of(tmp_path)["mouse2"]) == [20, 21]


@pytest.mark.parametrize(
    ("stems", "source", "expected"),
    [
        (["C02_z1", "C02_z2", "C03_z1", "C03_z2"], "{path: data, channel: 1}", [2, 3]),
        (["C02_z1", "C02_z2", "C03_z1", "C03_z2"], "data/*.tif", [[0, 1], [2, 3]]),
        (["DAPI_z1", "DAPI_z2", "GFP_z1", "GFP_z2"], "data/GFP_z#.tif", [2, 3]),
        (["DAPI_z1", "DAPI_z2", "GFP_z1", "GFP_z2"], "{path: data/*, axes: tyx}", [0, 1, 2, 3]),
        (["z-2", "z-1", "z0", "z1"], "data/z#.tif", [2, 3]),
        (["mouse0", "mouse1"], "data", [0, 1]),
    ],
)
def test_a_recipe_of_the_first_release_opens_as_it_did(tmp_path, engine, stems, source, expected):
    write(tmp_path, {f"data/{stem}.tif": number for number, stem in enumerate(stems)})
    (tmp_path / "a.yaml").write_text(f"version: 1\nsource: {source}\n")
    p = cp.Pipeline.load(tmp_path / "a.yaml", engine=engine)
    assert p.read()[..., 0, 0].tolist() == expected
    p.save(tmp_path / "b.yaml")
    assert cp.Pipeline.load(tmp_path / "b.yaml", engine=engine).info() == p.info()


def test_planes_that_count_past_a_plate_s_columns_are_no_wells(tmp_path, corners):
    write(tmp_path, {f"brain_A{z:02}.tif": z for z in range(1, 27)})
    assert corners(tmp_path) == list(range(1, 27))


@pytest.mark.parametrize("cut", [1, 2])
def test_the_cut_file_of_a_split_recording_is_named(tmp_path, cut):
    for number, frames in enumerate([6, 6, 5], 1):
        tifffile.imwrite(tmp_path / f"rec_{number}.tif", np.ones((frames, 20, 20), np.uint8))
    path = tmp_path / f"rec_{cut}.tif"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(cp.ChunkplanError, match=rf"rec_{cut}\.tif.* cut short"):
        cp.open(tmp_path)
