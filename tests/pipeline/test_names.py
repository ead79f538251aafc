"""``dataset://`` and ``warp://``."""

import gc
import pickle
import weakref
from urllib.parse import quote

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.probes import assert_reads_as_planned
from tests.support.reference import assert_close, gaussian, noise, resampled

DATA = noise((20, 30))


@pytest.fixture
def name(engine):
    def give(name, source, *chain):
        return cp.Pipeline(source, chain, name=name, engine=engine)

    return give


def test_a_name_is_read_with_no_second_copy_and_the_plan_follows_it(engine, name):
    name("smooth", DATA, ops.Gaussian(1))
    gc.collect()
    mask = name(None, "dataset://smooth", ops.Threshold(60))
    assert [stage.name for stage in mask.plan().stages] == ["source", "gaussian", "threshold"]
    assert_reads_as_planned(mask)
    held_bytes = engine.stats().held_bytes
    assert_close(name(None, cp.open("dataset://smooth")).read(), gaussian(DATA, 1))
    assert (engine.stats().held_bytes, mask.stats()["gaussian"].blocks) == (held_bytes, 1)
    assert cp.open("dataset://smooth").info().dtype == np.float32


def test_replacing_a_name_changes_all_that_reads_it_but_no_array_made_before(name):
    first = name("a", DATA, ops.Scale(2))
    name("b", "dataset://a", ops.Scale(10))
    direct = name(None, first)
    p = name(None, name(None, "dataset://b"), ops.Add("dataset://a"))
    before = p.to_dask()
    name("a", DATA, ops.Scale(3))
    np.testing.assert_array_equal(p.read(), 33.0 * DATA)
    np.testing.assert_array_equal(before.compute(), 22.0 * DATA)
    np.testing.assert_array_equal(direct.read(), 2.0 * DATA)


def test_a_replacement_that_does_not_suit_is_an_error_until_it_is_put_right(name):
    name("a", DATA)
    p = name(None, DATA, ops.Subtract("dataset://a"))
    name("a", DATA[1:])
    with pytest.raises(cp.ChunkplanError, match="grids do not match"):
        p.read()
    name("a", DATA + 1)
    assert (p.read() == -1).all()


def test_a_cycle_is_refused_and_the_old_pipeline_stays(name):
    name("a", DATA)
    name("b", "dataset://a", ops.Scale(2))
    name("c", DATA, ops.Add("dataset://b"))
    path = "dataset://a -> dataset://c -> dataset://b -> dataset://a"
    with pytest.raises(cp.ChunkplanError, match=f"cycle {path}"):
        name("a", "dataset://c")
    with pytest.raises(cp.ChunkplanError, match="cycle dataset://a -> dataset://a"):
        name("a", name(None, "dataset://a"))
    np.testing.assert_array_equal(name(None, "dataset://c").read(), 3.0 * DATA)


def test_an_unknown_name_is_an_error_that_lists_the_known(name, make_engine):
    name("smooth", DATA)
    with pytest.raises(cp.ChunkplanError, match=r"no pipeline named 'smoth' \(it has 'smooth'\)"):
        name(None, "dataset://smoth")
    with pytest.raises(cp.ChunkplanError, match="no engine has a pipeline named 'smoth'"):
        cp.open("dataset://smoth")
    with pytest.raises(cp.ChunkplanError, match="another engine has one"):
        cp.Pipeline("dataset://smooth", engine=make_engine())
    with pytest.raises(cp.ChunkplanError, match="cannot be described anew"):
        cp.open("dataset://smooth", voxel_size=2)


def test_a_name_keeps_only_its_latest_pipeline_and_only_while_the_engine_is_open(engine, name):
    first, second = (weakref.ref(name("a", DATA, ops.Scale(gain))) for gain in (2, 3))
    gc.collect()
    assert (first() is None, second() is None) == (True, False)
    engine.close()
    gc.collect()
    assert second() is None


def test_a_file_is_opened_once_for_a_pipeline_and_its_edits_but_anew_for_another(tmp_path, name):
    tifffile, path = pytest.importorskip("tifffile"), str(tmp_path / "a.tif")
    tifffile.imwrite(path, DATA)
    p = name(None, path, add := ops.Add(path))
    np.testing.assert_array_equal(p.read(), 2.0 * DATA)
    assert [*p.stats()] == ["source", "add"]
    assert not p.with_ops([ops.Subtract(path)]).plan().stages[0].compute
    tifffile.imwrite(path, 0 * DATA)
    np.testing.assert_array_equal(name(None, DATA, add).read(), DATA)
    assert pickle.loads(pickle.dumps(add)) == add


@pytest.mark.parametrize("written", [str, lambda url: quote(url, safe="")])
def test_a_warp_is_a_url(engine, name, written):
    cells = "synthetic://cells?shape=60,70&seed=3"
    voxels, shift = name(None, cells).read(), np.reshape([1.5, -2.0], (2, 1, 1))
    name("my field", shift)
    url = f"warp://{written(cells)}?field={written('dataset://my field')}"
    p = name(None, url, ops.Scale(2))
    assert [*p.stats()] == ["source", "source (2)", "warp", "scale"]
    assert_close(p.read(), 2 * resampled(voxels, shift))
    assert_close(name(None, url + "&affine=1,0,-1.5,0,1,2").read(), voxels)
    name("my field", -shift)
    assert_close(p.read(), 2 * resampled(voxels, -shift))
    labels = cp.open(url, kind="label")
    assert labels.info().dtype == np.uint8
    np.testing.assert_array_equal(name(None, labels).read(), resampled(voxels, -shift, order=0))


def test_a_warp_of_files_opens_with_no_engine(tmp_path, run):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "a b.zarr", data=DATA)
    zarr.create_array(tmp_path / "d.zarr", data=np.ones((2, *DATA.shape), np.float32))
    url = f"warp://{tmp_path / 'a b.zarr'}?field={tmp_path / 'd.zarr'}"
    source = cp.open(url)
    expected = resampled(DATA, 1)
    np.testing.assert_array_equal(cp.Pipeline(source).read(), expected)
    np.testing.assert_array_equal(
        source.read_regions(0, [np.s_[1:9:2, 0:5]])[0], expected[1:9:2, :5]
    )
    status, printed, _ = run("plan", url)
    assert (status, "The plan stops short: what warp reads depends" in printed) == (0, True)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("warp://a.zarr", r"warp://<image>\?field=<source>"),
        ("warp://synthetic://cells?field=absent.zarr", "cannot open absent.zarr"),
        ("warp://synthetic://cells?field=synthetic://cells", "a field needs a c axis"),
    ],
)
def test_a_bad_warp_url_is_explained(url, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(url)
