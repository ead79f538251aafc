"""BigDataViewer files written by npy2bdv and pybdv."""

import re
import shutil

import h5py
import npy2bdv
import numpy as np
import pybdv
import pytest

import chunkplan as cp
from tests.formats.writers import members_of, write_group, write_imaris
from tests.support.reference import noise

VIEWS = noise((3, 2, 8, 16, 12), np.uint16) * 500


def write(path, second="channel", skipped=(), affine=None):
    writer = npy2bdv.BdvWriter(
        str(path), **{f"n{second}s": 2}, subsamp=((1, 1, 1), (1, 2, 2)), blockdim=((4, 8, 8),) * 2
    )
    for time, other in np.ndindex(VIEWS.shape[:2]):
        if (time, other) not in skipped:
            writer.append_view(
                VIEWS[time, other],
                time=time,
                **{second: other},
                m_affine=affine,
                voxel_size_xyz=(0.5, 0.5, 2),
                voxel_units="um",
                calibration=(1, 1, 4),
            )
    writer.set_attribute_labels(second, ("488", "561"))
    writer.write_xml()
    writer.close()
    return path.with_suffix(".xml")


def test_channels_and_time_points_make_one_image(tmp_path, read):
    shift = np.array([[1, 0, 0, 10], [0, 1, 0, -4], [0, 0, 1, 8]], float)
    xml = write(tmp_path / "a.h5", skipped=[(1, 0)], affine=shift)
    source, expected = cp.open(xml), VIEWS.copy()
    expected[1, 0] = 0
    np.testing.assert_array_equal(read(source), expected, strict=True)
    assert [each.name for each in source.channels] == ["488", "561"]
    assert (source.info().offset, source.info().units[-1]) == ((0, 0, 4, -2, 5), "um")
    assert source.info(1).voxel_size == (1, 1, 2, 1, 1)
    assert source.info(1).offset == (0, 0, 4, -1.75, 5.25)
    assert cp.open(tmp_path / "a.h5").info() == source.info()
    np.testing.assert_array_equal(read(tmp_path / "a.h5/t00002/s01/0/cells"), VIEWS[2, 1])
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["t00002/s01"]
    with pytest.raises(cp.ChunkplanError, match="t00002/s01/0/cells is missing"):
        read(xml)


def test_tiles_are_several_images(tmp_path, read):
    members = members_of(write(tmp_path / "a.h5", "tile"))
    assert list(members) == ["setup0", "setup1"]
    np.testing.assert_array_equal(read(members["setup1"]), VIEWS[:, 1])


def test_a_rotation_is_left_out_with_a_note(tmp_path, caplog):
    turn = np.array([[0, 1, 0, 3], [-1, 0, 0, 0], [0, 0, 1, 0]], float)
    assert not any(cp.open(write(tmp_path / "a.h5", affine=turn)).info().offset)
    assert "registration" in caplog.text


@pytest.mark.parametrize(
    ("is_bdv", "declared", "expected"),
    [
        (True, None, np.array([100, 40000, 65535], "u2")),
        (True, "int16", np.array([100, -25536, -1], "i2")),
        (False, None, np.array([100, -25536, -1], "i2")),
    ],
)
def test_int16_means_uint16_unless_declared(tmp_path, read, is_bdv, declared, expected):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t00000/s00/0/cells"] = np.array([[[100, -25536, -1]]], "i2")
        if is_bdv:
            file["s00/resolutions"] = [[1.0, 1.0, 1.0]]
        if declared:
            file["s00"].attrs["dataType"] = declared
    np.testing.assert_array_equal(read(tmp_path / "a.h5")[0, 0], expected, strict=True)


@pytest.mark.parametrize("suffix", ["h5", "n5"])
@pytest.mark.filterwarnings("ignore:Setup 0 is present")
def test_the_xml_leads_to_its_container(tmp_path, server, read, suffix):
    for time in (0, 1):
        pybdv.make_bdv(
            VIEWS[time, 0] // 2,
            str(tmp_path / f"a.{suffix}"),
            [[2, 2, 2]],
            resolution=[2, 0.5, 0.25],
            unit="micrometer",
            timepoint=time,
            setup_id=0,
            chunks=(4, 4, 4),
        )
    (tmp_path / "meta").mkdir()
    text = (tmp_path / "a.xml").read_text().replace(f">a.{suffix}<", f">..\\a.{suffix}<")
    (tmp_path / "meta/b.xml").write_text(text)
    for root in (tmp_path, server.url)[: 1 + (suffix == "n5")]:
        source = cp.open(f"{root}/meta/b.xml")
        assert source.info(1).voxel_size == (1, 4, 1, 0.5)
        np.testing.assert_array_equal(read(source), VIEWS[:2, 0] // 2)
        np.testing.assert_array_equal(
            read(f"{root}/meta/b.xml/setup0/timepoint1"), VIEWS[1, 0] // 2
        )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("hdf5", "filemap2", "loader is 'bdv.filemap2'"),
        (">a.h5<", ">b.h5<", r"b\.h5, which is missing"),
        ("SpimData", "html", "not BigDataViewer's"),
        ("</SpimData>", "", "not valid XML"),
        ("<last>2<", "<last>99999999999<", "time points"),
        ("<ViewSetups>", "<ViewSetups>" + "<a>" * 100, "nests more than 64"),
    ],
)
def test_an_xml_that_cannot_be_used_says_why(tmp_path, old, new, cause):
    xml = write(tmp_path / "a.h5")
    xml.write_text(xml.read_text().replace(old, new))
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(xml)


def test_a_registration_gives_the_voxel_size_if_nothing_else_does(tmp_path):
    affine = [0.25, 0, 0, 10, 0, 0.25, 0, 20, 0, 0, 2, 30]
    pybdv.make_bdv(
        VIEWS[0, 0] // 2, str(tmp_path / "a.h5"), affine=list(map(float, affine)), chunks=(4, 4, 4)
    )
    info = cp.open(tmp_path / "a.xml").info()
    assert (info.voxel_size, info.offset) == ((2, 0.25, 0.25), (30, 20, 10))


@pytest.mark.filterwarnings("ignore:Setup . is present")
def test_a_container_on_a_server_has_all_its_views_with_no_xml(tmp_path, server, read):
    for time, setup in np.ndindex(3, 2):
        path, view = str(tmp_path / "a.n5"), VIEWS[time, setup]
        pybdv.make_bdv(view, path, timepoint=time, setup_id=setup, chunks=(4, 4, 4))
    (tmp_path / "a.xml").unlink()
    np.testing.assert_array_equal(read(members_of(f"{server.url}/a.n5")["setup1"]), VIEWS[:, 1])


@pytest.mark.filterwarnings("ignore:Setup . is present")
def test_a_time_point_whose_metadata_failed_can_be_retried(tmp_path, server, read):
    for time in (0, 1):
        pybdv.make_bdv(
            VIEWS[time, 0], str(tmp_path / "a.n5"), timepoint=time, setup_id=0, chunks=(8, 16, 12)
        )
    source = cp.open(f"{server.url}/a.xml")
    server.faults["a.n5/setup0/timepoint1/s0/attributes.json"] = iter([400])
    with pytest.raises(cp.ChunkplanError, match=r"timepoint1/s0/attributes\.json.*400"):
        read(source)
    np.testing.assert_array_equal(read(source), VIEWS[:2, 0])


def with_loader(xml, loader):
    text = re.sub(r"(?s)<ImageLoader.*</ImageLoader>", loader, xml.read_text())
    xml.with_name("b.xml").write_text(text)
    return xml.with_name("b.xml")


def write_views(path, views):
    axes = [{"name": letter} for letter in "tczyx"]
    datasets = [
        {"path": str(step), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        for step, scale in ((1, [1, 1, 3, 3, 3]), (2, [1, 1, 3, 6, 6]))
    ]
    group = write_group(path, "0.4", {"multiscales": [{"axes": axes, "datasets": datasets}]})
    for step in (1, 2):
        group.create_array(str(step), data=views[..., ::step, ::step])


def test_bigstitcher_s_views_in_one_ome_zarr_image(tmp_path, server, read, monkeypatch):
    xml = write(tmp_path / "a.h5")
    write_views(tmp_path / "bucket/a.zarr/all", VIEWS)
    groups = "".join(
        f'<zgroup setup="{c}" tp="{t}" path="all" indicies="{c} {t}"/>' for t, c in np.ndindex(3, 2)
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    for container in (
        '<zarr type="relative">bucket/a.zarr</zarr>',
        f'<zarr type="absolute">file:{tmp_path.as_uri()[7:]}/bucket/a.zarr/</zarr>',
        '<s3bucket>bucket</s3bucket><zarr type="absolute">/a.zarr</zarr>',
    ):
        inside = f"{container}<zgroups>{groups}</zgroups>"
        loader = f'<ImageLoader format="bdv.multimg.zarr">{inside}</ImageLoader>'
        source = cp.open(with_loader(xml, loader))
        np.testing.assert_array_equal(read(source), VIEWS, strict=True)
        np.testing.assert_array_equal(read(source, 1), VIEWS[..., ::2, ::2])
        assert source.info(1).voxel_size == (1, 1, 2, 1, 1)
        assert source.info(1).offset == cp.open(xml).info(1).offset


def test_bigstitcher_s_tiles_in_an_image_each(tmp_path, read):
    groups = ""
    for t, tile in np.ndindex(3, 2):
        write_views(tmp_path / f"a.zarr/s{tile}-t{t}", VIEWS[t, tile][None, None])
        groups += f'<zgroup setup="{tile}" timepoint="{t}"><path>s{tile}-t{t}</path></zgroup>'
    inside = f"<zarr>a.zarr</zarr><zgroups>{groups}</zgroups>"
    loader = f'<ImageLoader format="bdv.multimg.zarr" version="1.0">{inside}</ImageLoader>'
    members = members_of(with_loader(write(tmp_path / "a.h5", "tile"), loader))
    np.testing.assert_array_equal(read(members["setup1"]), VIEWS[:, 1])
    shutil.rmtree(tmp_path / "a.zarr/s0-t2")
    with pytest.raises(cp.ChunkplanError, match="s0-t2 is missing"):
        read(members["setup0"])


def test_the_imaris_loader(tmp_path, read):
    write_imaris(tmp_path / "a.ims", VIEWS)
    loader = '<ImageLoader format="bdv.imaris"><hdf5>a.ims</hdf5></ImageLoader>'
    source = cp.open(with_loader(write(tmp_path / "a.h5"), loader))
    np.testing.assert_array_equal(read(source, 1), VIEWS[..., ::2, ::2])
    assert source.info(1).voxel_size == (1, 1, 2, 1, 1)


def test_the_loader_of_unsigned_longs(tmp_path, read):
    loader = '<ImageLoader format="bdv.hdf5.ulong"><hdf5>b.h5</hdf5></ImageLoader>'
    xml = with_loader(write(tmp_path / "a.h5"), loader)
    ids = np.array([[[1, 2**40, 2**64 - 1]]], "u8")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["t00000/s00/0/cells"] = ids.view("i8")
        file["s00/resolutions"] = [[1.0, 1.0, 1.0]]
    for target in (xml / "setup0/timepoint0", tmp_path / "b.h5/t00000/s00"):
        np.testing.assert_array_equal(read(target), ids, strict=True)
