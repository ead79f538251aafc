import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.export.stores import (
    assert_holds,
    halved,
    levels_of,
    noise,
    ome_of,
    pyramid_of,
    write_source,
)
from tests.support.probes import maximum, maximum_reference

VERSIONS = pytest.mark.parametrize("version", ["0.5", "0.4"])


def validated(path, version, model="Image"):
    models = pytest.importorskip(f"ome_zarr_models.v{version.replace('.', '')}")
    return getattr(models, model).from_zarr(zarr.open_group(path, mode="r"))


def test_chunks_smaller_than_shards_are_exact_at_every_level_on_eight_threads(
    make_engine, tmp_path
):
    array = noise((20, 20, 20))
    expected = pyramid_of(maximum_reference(array, 1), 3)
    for repeat in range(20):
        p = cp.Pipeline(array, [maximum(1)], chunks=5, engine=make_engine(workers=8))
        path = cp.export(p, tmp_path / f"{repeat}.zarr", levels=3, chunks=5, shards=10)
        assert_holds(path, expected)
    stored = zarr.open_array(path / "0")
    assert (stored.shards, stored.chunks) == ((10,) * 3, (5,) * 3)
    assert {each.suffix for each in tmp_path.iterdir()} == {".zarr"}


@VERSIONS
def test_labels_are_sampled_and_open_as_labels(engine, tmp_path, version):
    array = np.where(noise((17, 17)) < 125, 10, 200).astype(np.uint32)
    p = cp.Pipeline(cp.open(array, kind="label"), engine=engine)
    path = cp.export(p, tmp_path / "labels.zarr", levels=3, ome_version=version)
    assert_holds(path, pyramid_of(array, 3, is_sampled=True))
    assert all(set(np.unique(level)) == {10, 200} for level in levels_of(path))
    assert validated(path, version).ome_attributes.multiscales[0].type == "nearest"
    assert cp.open(path).info().kind == "label"


def test_specks_keep_their_share_of_a_mask_at_every_level(engine, tmp_path):
    p = cp.Pipeline(noise((515, 515)), [cp.ops.Threshold(230)], engine=engine)
    shares = [each.mean() for each in levels_of(cp.export(p, tmp_path / "mask.zarr", levels=5))]
    assert 0.05 < shares[0] < 0.15
    assert shares == pytest.approx([shares[0]] * 5, rel=0.3)


@VERSIONS
def test_scales_offsets_units_and_channel_names(engine, tmp_path, version):
    array = noise((2, 2, 3, 8, 10))
    sizes, offsets = {"t": 60, "z": 2, "y": 0.35, "x": 0.35}, {"t": 0, "z": -10, "y": -20, "x": -30}
    coordinates = {
        name: (name, offsets[name] + sizes[name] * np.arange(length), {"units": unit})
        for name, length, unit in zip(
            "tzyx", (2, 3, 8, 10), ("s", "um", "µm", "micron"), strict=True
        )
    }
    source = xarray.DataArray(array, coordinates | {"c": ["DAPI", "GFP"]}, tuple("tczyx"))
    p = cp.Pipeline(source, engine=engine)
    path = cp.export(p, tmp_path / "image.zarr", levels=2, ome_version=version)
    assert_holds(path, [array, halved(array, (1, 1, 1, 2, 2))])
    attributes = validated(path, version).ome_attributes
    (image,) = attributes.multiscales
    assert [(axis.name, axis.type, axis.unit) for axis in image.axes] == [
        ("t", "time", "second"),
        ("c", "channel", None),
        *((name, "space", "micrometer") for name in "zyx"),
    ]
    scale, translation = image.datasets[1].coordinateTransformations
    assert scale.scale == pytest.approx([60, 1, 2, 0.7, 0.7])
    assert translation.translation == pytest.approx([0, 0, -10, -19.825, -29.825])
    assert [each["label"] for each in ome_of(path)["omero"]["channels"]] == ["DAPI", "GFP"]
    assert [each.name for each in cp.open(path).channels] == ["DAPI", "GFP"]

    for name, part, box in (
        ("op", cp.Pipeline(p, [ops.SelectChannel(1)]), None),
        ("box", p, np.s_[:, 1:]),
    ):
        path = cp.export(part, tmp_path / name, box=box, ome_version=version)
        assert [each.name for each in cp.open(path).channels] == ["GFP"]


def test_a_box_of_a_coarser_level_keeps_its_place(engine, tmp_path):
    coarse = noise((12, 16))
    source = cp.open([noise((24, 32)), coarse], voxel_size=0.5, units="um")
    p = cp.Pipeline(source, [maximum(1, any_level=True)], engine=engine)
    path = cp.export(p, tmp_path / "part.zarr", 1, np.s_[3:10, 5:])
    assert_holds(path, [maximum_reference(coarse, 1)[3:10, 5:]])
    info = cp.open(path).info()
    assert (info.voxel_size, info.offset) == ((1, 1), (3, 5))


def test_the_usual_pyramid_ends_small_and_shrinks_fine_axes_first(engine, tmp_path):
    array = noise((6, 1100, 700))
    p = cp.Pipeline(
        cp.open(array, voxel_size=(400, 0.2, 0.2), units=("nm", "um", "um")), engine=engine
    )
    levels = levels_of(cp.export(p, tmp_path / "out.zarr"))
    assert [each.shape for each in levels] == [
        (6, 1100, 700),
        (6, 550, 350),
        (3, 275, 175),
        (2, 138, 88),
    ]
    np.testing.assert_array_equal(levels[0], array)


@settings(max_examples=25)
@given(st.data())
def test_any_box_and_layout_is_exact(tmp_path_factory, data):
    sides = st.tuples(st.integers(1, 7), st.integers(1, 7))
    array = noise((21, 26))
    start = [data.draw(st.integers(0, 9)) for _ in "yx"]
    box = cp.Box(
        start, [data.draw(st.integers(a + 9, n)) for a, n in zip(start, array.shape, strict=True)]
    )
    chunks = np.add(data.draw(sides), 1).tolist()
    shards = data.draw(st.none() | sides.map(lambda n: np.multiply(n, chunks).tolist()))
    version = data.draw(st.sampled_from(["0.5", "0.4"]))
    # A small budget makes the usual shards small too.
    with cp.Engine("cpu", data.draw(st.sampled_from(["8kB", "1GB"]))) as engine:
        p = cp.Pipeline(cp.open(array, chunks=4), [maximum(1)], data.draw(sides), engine=engine)
        path = tmp_path_factory.mktemp("empty")
        cp.export(p, path, 0, box, levels=3, chunks=chunks, shards=shards, ome_version=version)
    assert_holds(path, pyramid_of(maximum_reference(array, 1)[box.slices], 3))


@VERSIONS
@pytest.mark.parametrize(
    ("axes", "stored", "arrange"),
    [
        ("yxc", "cyx", lambda a: a.transpose(2, 0, 1)),
        ("xyz", "zyx", lambda a: a.T),
        ("ctx", "tcyx", lambda a: a.transpose(1, 0, 2)[:, :, None]),
    ],
)
def test_axes_are_stored_in_the_order_of_the_spec(engine, tmp_path, version, axes, stored, arrange):
    array = noise((5, 6, 3))
    p = cp.Pipeline(cp.open(array, axes=axes), engine=engine)
    path = cp.export(
        p, tmp_path / "out.zarr", chunks=(2, 3, 1), shards=(2, 3, 2), ome_version=version
    )
    assert_holds(path, [arrange(array)])
    (image,) = validated(path, version).ome_attributes.multiscales
    assert "".join(axis.name for axis in image.axes) == stored


@VERSIONS
@pytest.mark.parametrize(
    "array",
    [
        noise((5, 6), ">u2"),
        noise((5, 6), np.int32) + 2**30,
        noise((5, 6), np.float16),
        np.where(noise((5, 6)) > 230, np.nan, noise((5, 6))).astype(np.float32),
        (noise((5, 6)) + 1j * noise((5, 6), seed=1)).astype(np.complex64),
    ],
    ids=lambda array: str(array.dtype),
)
def test_dtypes_are_kept_at_every_level(engine, tmp_path, array, version):
    path = cp.export(
        cp.Pipeline(array, engine=engine), tmp_path / "o", levels=2, ome_version=version
    )
    assert_holds(path, pyramid_of(array.astype(array.dtype.newbyteorder("=")), 2))


def test_chunks_are_never_tiny_to_divide_odd_shards(engine, tmp_path):
    p = cp.Pipeline(noise((600, 1100)), engine=engine)
    path = cp.export(p, tmp_path / "out.zarr", shards=(509, 1042), levels=1)
    assert zarr.open_array(path / "0").chunks == (509, 521)


def test_small_frames_share_a_shard(engine, tmp_path):
    movie = noise((40, 2, 8, 8))
    path = cp.export(
        cp.Pipeline(cp.open(movie, axes="tcyx"), engine=engine), tmp_path / "o", levels=2
    )
    assert_holds(path, [movie, halved(movie, (1, 1, 2, 2))])
    stored = zarr.open_array(path / "0")
    assert (stored.shards, stored.chunks) == (movie.shape, (1, 1, 8, 8))


def test_booleans_are_stored_as_bytes(engine, tmp_path):
    mask = noise((5, 6)) > 100
    assert_holds(cp.export(cp.Pipeline(mask, engine=engine), tmp_path / "o"), [mask.astype("u1")])


def test_the_recipe_inside_makes_the_same_result(device, make_engine, tmp_path):
    array, engine = noise((12, 20, 24), np.uint8), make_engine(device)
    source = write_source(tmp_path / "source.zarr", array, (8, 8, 8))
    p = cp.Pipeline(source, [ops.Gaussian(1), ops.Threshold(low=125.01)], 8, engine=engine)
    path = cp.export(p, tmp_path / "out.zarr", chunks=8, shards=16)
    expected = ndimage.gaussian_filter(array.astype("f4"), 1, mode="nearest") >= 125.01
    assert_holds(path, [expected.astype("u1")])
    again = cp.Pipeline.load(path, engine)
    assert again.ops == p.ops
    np.testing.assert_array_equal(again.read(), expected)


def test_what_no_recipe_can_hold_is_left_out_with_the_reason(engine, tmp_path):
    array = noise((4, 4))
    path = cp.export(cp.Pipeline(array, engine=engine, padding="zero"), tmp_path / "memory")
    assert "only in memory" in zarr.open_group(path).attrs["chunkplan"]["left_out"]
    assert cp.Pipeline.load(path, engine, source=array).padding == "zero"
    path = cp.export(cp.Pipeline(array, [maximum(1)], engine=engine), tmp_path / "code")
    assert zarr.open_group(path).attrs["chunkplan"]["ops"] == ["max()"]
    with pytest.raises(cp.ChunkplanError, match=r"has no recipe: the op 'max' cannot be saved"):
        cp.Pipeline.load(path, engine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"level": 3}, "there is no level 3"),
        ({"box": np.s_[2:2]}, "is empty"),
        ({"box": np.s_[:99]}, "outside the shape"),
        ({"ome_version": "0.3"}, "version must be"),
        ({"levels": 0}, "levels must be"),
        ({"levels": 9}, "level 3 is one voxel"),
        ({"chunks": (1, 2, 3)}, "chunks has 3 values"),
        ({"chunks": 3, "shards": 4}, "must be a multiple"),
        ({"verify_chunks": -1}, "verify_chunks must be"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a dask.distributed Client"),
        ({"path": "s3://bucket/out.zarr"}, "a folder on disk"),
        ({"path": ""}, "path is empty"),
        ({"path": None}, "cannot be None"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(engine, tmp_path, arguments, message):
    p = cp.Pipeline(noise((8, 8)), engine=engine)
    with pytest.raises(cp.ChunkplanError, match=message):
        cp.export(p, **{"path": tmp_path / "new/out.zarr"} | arguments)
    assert not list(tmp_path.iterdir())
