"""Labels that go inside an OME-Zarr image."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import chunkplan as cp
from chunkplan import ops
from tests.export.stores import files_in, in_napari_ome_zarr, levels_of, noise, ome_of, stopped
from tests.formats.writers import AXES, DATA, transforms, write_group, write_ome

VERSIONS = pytest.mark.parametrize("version", ["0.5", "0.4"])
OMERO = {"channels": [{"label": "DAPI", "color": "0000FF"}, {"label": "GFP", "color": "00FF00"}]}
LOW = int(np.median(DATA))
MASK = DATA[0] >= LOW
SHARDS = {"chunks": 5, "shards": 10}


@pytest.fixture
def image(tmp_path):
    return write_ome(tmp_path / "image.ome.zarr", "0.5", {"omero": OMERO})


@pytest.fixture
def nuclei(engine):
    def pipeline(source, low=LOW):
        return cp.Pipeline(source, [ops.SelectChannel(0), ops.Threshold(low)], engine=engine)

    return pipeline


def names_in(image):
    return ome_of(image / "labels")["labels"]


def write_pyramid(path, axes, shapes, scales):
    types = {"t": "time", "c": "channel"}
    datasets = [
        {"path": str(n), "coordinateTransformations": transforms(scale, [0] * len(axes))}
        for n, scale in enumerate(scales)
    ]
    listed = [{"name": each, "type": types.get(each, "space")} for each in axes]
    group = write_group(path, "0.5", {"multiscales": [{"axes": listed, "datasets": datasets}]})
    for number, shape in enumerate(shapes):
        group.create_array(str(number), data=noise(shape))
    return path


@VERSIONS
def test_labels_of_the_source_are_as_the_spec_says(nuclei, tmp_path, version):
    image = write_ome(tmp_path / "image.ome.zarr", version, {"omero": OMERO})
    before = files_in(image)
    path = cp.export(nuclei(image), image / "labels/nuclei")
    after = files_in(image)
    assert {name: after[name] for name in after if not name.startswith("labels/")} == before
    assert [each.name for each in (image / "labels").iterdir() if each.is_dir()] == ["nuclei"]
    assert names_in(image) == ["nuclei"]
    np.testing.assert_array_equal(levels_of(path)[0], MASK)
    np.testing.assert_array_equal(levels_of(path)[1], MASK[:, ::2, ::2])
    assert ome_of(path)["multiscales"][0]["axes"] == AXES[1:]
    for level in range(2):
        own, model = cp.open(path).info(level), cp.open(image).info(level)
        assert (own.voxel_size, own.offset) == (model.voxel_size[1:], model.offset[1:])
    *_, shown, mask = in_napari_ome_zarr(image)
    np.testing.assert_array_equal(mask.data[0], MASK)
    np.testing.assert_array_equal(mask.extent.world, shown.extent.world)
    assert (type(mask).__name__, mask.units) == ("Labels", shown.units)
    assert files_in(image) == after
    np.testing.assert_array_equal(cp.Pipeline.load(path).read(), MASK)
    models = pytest.importorskip(f"ome_zarr_models.v{version.replace('.', '')}")
    label = models.ImageLabel.from_zarr(zarr.open_group(path, mode="r"))
    assert label.ome_attributes.image_label.source.image == "../../"
    group = zarr.open_group(image / "labels", mode="r")
    assert models.Labels.from_zarr(group).ome_attributes.labels == ["nuclei"]


@pytest.mark.parametrize(
    ("layout", "member"),
    [({"plate": {"wells": [{"path": "A/1"}]}}, "A/1/0"), ({"bioformats2raw.layout": 3}, "0")],
)
def test_a_field_or_a_series_takes_labels_and_its_container_does_not(
    nuclei, tmp_path, layout, member
):
    root = tmp_path / "all.zarr"
    write_group(root, "0.4", layout)
    write_group(root / "A/1", "0.4", {"well": {"images": [{"path": "0"}]}})
    image = write_ome(root / member, "0.4")
    with pytest.raises(cp.ChunkplanError, match=f"as in all.zarr/{member}/labels/"):
        cp.export(nuclei(root), root / "labels/nuclei")
    cp.export(nuclei(root), image / "labels/nuclei")
    np.testing.assert_array_equal(in_napari_ome_zarr(image)[-1].data[0], MASK)


@pytest.mark.parametrize(
    ("shapes", "scales", "expected"),
    [
        ([(21, 23), (10, 11), (5, 5)], [1, 2, 4], [(21, 23), (10, 11), (5, 5)]),
        ([(21, 23), (7, 8), (2, 2)], [1, 3, 12], [(21, 23), (7, 8), (2, 2)]),
        ([(24, 24), (16, 16), (6, 6)], [1, 1.5, 4], [(24, 24), (12, 12), (6, 6)]),
    ],
    ids=["rounded down", "thirds and quarters", "no whole factor"],
)
def test_levels_are_the_images_and_lie_where_they_say(engine, tmp_path, shapes, scales, expected):
    image = write_pyramid(tmp_path / "image", "yx", shapes, [[each] * 2 for each in scales])
    rows = np.indices(shapes[0], np.int16)[0]
    p = cp.Pipeline(cp.open(rows, kind="label"), engine=engine)
    path = cp.export(p, image / "labels/rows", chunks=2)
    assert [each.shape for each in levels_of(path)] == expected
    for number, level in enumerate(levels_of(path)):
        size = cp.open(path).info(number).voxel_size[0]
        np.testing.assert_array_equal(level[:, 0] // size, range(len(level)))
    before = files_in(image)
    cp.export(p, path, chunks=2)
    assert files_in(image) == before


@pytest.mark.parametrize("how", ["one channel", "a box of one channel", "an array", "no time"])
def test_axes_line_up_with_the_images_in_napari(engine, tmp_path, how):
    shape = (3, 1 + (how != "one channel"), 4, 5, 6)
    image = write_pyramid(tmp_path / "image.zarr", "tczyx", [shape], [[9, 1, 2, 1, 1]])
    mask = noise(shape)[:, -1] >= 99
    mask = mask[0] if how == "no time" else mask
    is_array = how in ("an array", "no time")
    p = cp.Pipeline(*([mask] if is_array else [image, [ops.Threshold(99)]]), engine=engine)
    cp.export(p, image / "labels/a", box=np.s_[:, 1:] if "box" in how else None)
    *_, shown, layer = in_napari_ome_zarr(image)
    np.testing.assert_array_equal(layer.data, mask)
    assert layer.axis_labels == shown.axis_labels[-mask.ndim :]
    assert list(layer.scale) == list(shown.scale[-mask.ndim :])


@VERSIONS
def test_other_labels_stay_registered(nuclei, tmp_path, version):
    image = write_ome(tmp_path / "image.ome.zarr", version)
    write_group(image / "labels", version, {"labels": ["theirs"], "note": "kept"})
    (image / "labels/theirs").mkdir()
    (image / "labels/theirs/zarr.json").write_text("{}")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: cp.export(nuclei(image), image / "labels" / name), "abc"))
    assert sorted(names_in(image)) == ["a", "b", "c", "theirs"]
    assert ome_of(image / "labels")["note"] == "kept"
    with pytest.raises(cp.ChunkplanError, match="is not an export"):
        cp.export(nuclei(image), image / "labels/theirs", overwrite=True)


def test_they_resume_and_are_replaced_and_are_never_seen_in_part(
    nuclei, image, report, monkeypatch
):
    path = image / "labels/nuclei"
    write_group(image / "labels", "0.5", {"labels": []})
    stopped(monkeypatch, nuclei(image), path, **SHARDS)
    assert (cp.open(image).labels, len(in_napari_ome_zarr(image))) == ((), 2)
    assert report(nuclei(image), path, **SHARDS).startswith("Resume")
    with pytest.raises(cp.ChunkplanError, match="overwrite to replace"):
        cp.export(nuclei(image, 9), path, **SHARDS)
    stopped(monkeypatch, nuclei(image, 9), path, overwrite=True, **SHARDS)
    np.testing.assert_array_equal(in_napari_ome_zarr(image)[-1].data[0], MASK)
    cp.export(nuclei(image, 9), path, overwrite=True, **SHARDS)
    np.testing.assert_array_equal(levels_of(path)[0], DATA[0] >= 9)
    assert names_in(image) == ["nuclei"]


def test_labels_that_were_finished_but_not_yet_listed_are_listed_next_time(nuclei, image, report):
    path = cp.export(nuclei(image), image / "labels/nuclei")
    (image / "labels/zarr.json").unlink()
    assert "Nothing to do" in report(nuclei(image), path)
    assert names_in(image) == ["nuclei"]


def test_they_are_no_change_to_their_image(engine, nuclei, image, report, tmp_path, monkeypatch):
    own = cp.export(copy := cp.Pipeline(image, engine=engine), tmp_path / "own.zarr")
    p = nuclei(own)
    done = cp.export(p, tmp_path / "done.zarr")
    begun = [tmp_path / "first.zarr", tmp_path / "second.zarr"]
    for path in begun:
        stopped(monkeypatch, p, path, **SHARDS)
    lazy = p.to_dask()
    p.read()
    cp.export(p, own / "labels/nuclei")
    assert p.plan().read_bytes == 0
    np.testing.assert_array_equal(lazy.compute(), MASK)
    for each, path in zip((p, nuclei(own)), begun, strict=True):
        assert report(each, path, **SHARDS).startswith("Resume")
        assert "Nothing to do" in report(each, done)
    assert "Nothing to do" in report(copy, own)
    with pytest.raises(cp.ChunkplanError, match="holds labels"):
        cp.export(copy, own, overwrite=True)


def test_labels_may_be_made_from_others_but_not_from_themselves(engine, nuclei, image):
    first = cp.export(nuclei(image), image / "labels/nuclei")
    p = cp.Pipeline(nuclei(image), [ops.Mask(str(first))], engine=engine)
    np.testing.assert_array_equal(levels_of(cp.export(p, image / "labels/both"))[0], MASK)
    with pytest.raises(cp.ChunkplanError, match="is an input"):
        cp.export(p, first, overwrite=True)


@pytest.mark.parametrize(
    ("steps", "arguments", "message"),
    [
        ([ops.SelectChannel(0), ops.Gaussian(1)], {}, "is an image of float32; end the"),
        ([ops.Threshold(9)], {}, "has 2; choose one with SelectChannel"),
        (None, {"level": 1}, r"voxel for voxel.*10 . 24 . 20 \(zyx\).*10 . 12 . 10"),
        (None, {"box": np.s_[2:]}, "voxel for voxel.*this box"),
        (None, {"levels": 3}, "has 2 levels, not 3"),
        (None, {"path": "image.ome.zarr/labels"}, "labels need a name"),
        (None, {"path": "image.ome.zarr/labels/a.partial"}, "cannot be called"),
        (None, {"path": "image.ome.zarr/full/labels/a"}, "OME-Zarr image, and .* is none"),
        (None, {"path": "absent.zarr/labels/a"}, "export the image first"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(
    engine, nuclei, image, monkeypatch, steps, arguments, message
):
    monkeypatch.chdir(image.parent)
    p = cp.Pipeline(image, steps, engine=engine) if steps else nuclei(image)
    before = sorted(image.parent.rglob("*"))
    with pytest.raises(cp.ChunkplanError, match=message):
        cp.export(p, **{"path": "image.ome.zarr/labels/a"} | arguments)
    assert sorted(image.parent.rglob("*")) == before


def test_an_image_that_cannot_take_them_is_refused(nuclei, image, tmp_path):
    old = write_ome(tmp_path / "old.zarr", "0.4")
    (old / ".zattrs").write_text((old / ".zattrs").read_text().replace('"0.4"', '"0.3"'))
    with pytest.raises(cp.ChunkplanError, match=r"is 0\.3 in zarr v2"):
        cp.export(nuclei(old), old / "labels/a")
    (image / "labels").mkdir()
    (image / "labels/zarr.json").write_text('{"cut')
    with pytest.raises(cp.ChunkplanError, match="cannot add to the image's labels"):
        cp.export(nuclei(image), image / "labels/a")
    assert [each.name for each in (image / "labels").iterdir()] == ["zarr.json"]


def test_outside_a_zarr_labels_is_a_folder_like_any_other(nuclei, image, tmp_path):
    path = cp.export(nuclei(image), tmp_path / "labels/nuclei.ome.zarr")
    assert list(path.parent.iterdir()) == [path]


@VERSIONS
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_consolidated_metadata_gains_the_labels_and_the_source_stays_the_same(
    nuclei, tmp_path, version
):
    root = tmp_path / "all.zarr"
    write_group(root, version, {})
    image = write_ome(root / "0", version)
    for group in (image, root):
        zarr.consolidate_metadata(group)
    pipeline = nuclei(image)
    paths = [tmp_path / "beside.zarr", image / "labels/a", image / "labels/b"]
    for path in paths:
        cp.export(pipeline, path)
    np.testing.assert_array_equal(in_napari_ome_zarr(image)[-1].data[0], MASK)
    written = files_in(tmp_path)
    for path in paths:
        cp.export(nuclei(image), path)
    assert files_in(tmp_path) == written
    np.testing.assert_array_equal(pipeline.read(), MASK)

    zarr.consolidate_metadata(image / "labels")
    ids = DATA[0].astype("uint32")
    cp.export(cp.Pipeline(cp.open(ids, kind="label")), image / "labels/a", overwrite=True)
    for group, name in ((root, "0/labels/a/0"), (image, "labels/a/0"), (image / "labels", "a/0")):
        np.testing.assert_array_equal(zarr.open_consolidated(group, mode="r")[name], ids)


def test_the_command_adds_them(run, tmp_path):
    image = write_ome(tmp_path / "image.ome.zarr", "0.4")
    steps = ("--op", "select_channel:channel=0", "--op", f"threshold:low={LOW}")
    status, *_ = run("export", str(image), f"{image}/labels/a/", *steps, "--device", "cpu")
    assert status == 0
    np.testing.assert_array_equal(cp.Pipeline(cp.open(image).labels[0].target).read(), MASK)
