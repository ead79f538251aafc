"""File > Save and `layer.save`."""

from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from napari.layers import Image, Labels
from npe2 import PluginManager
from qtpy.QtCore import QEventLoop, QTimer
from qtpy.QtWidgets import QFileDialog

import chunkplan as cp
from chunkplan import ops
from chunkplan._grid import Box
from chunkplan._viewer.layers import layer_data, source_of
from tests.support.probes import probe
from tests.support.reference import noise
from tests.viewer.test_export_tab import exported

pytestmark = pytest.mark.usefixtures("no_prefetch")


def under_an_event_loop(act):
    loop, results = QEventLoop(), []

    def run():
        try:
            results.append(act())
        finally:
            loop.quit()

    QTimer.singleShot(0, run)
    loop.exec()
    return results[0]


def test_the_save_dialog_returns_at_once_and_a_script_when_it_is_written(
    viewer, engine, gate, settle, until, notices, monkeypatch, tmp_path
):
    gate.open()
    array = noise((2, 6, 64, 64))
    view = cp.show(cp.Pipeline(cp.open(array, axes="czyx"), [probe(gate)], engine=engine), viewer)
    settle(view)
    gate.shut()
    viewer.layers.selection.active = view.layers[1]
    chosen = str(tmp_path / "second"), "Chunkplan OME-Zarr"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, **__: chosen)
    under_an_event_loop(lambda: viewer.window._qt_viewer._save_layers_dialog(selected=True))
    until(lambda: gate.inside)
    gate.open()
    until(lambda: len(notices) == 2)
    assert notices[0].startswith("Exporting second.ome.zarr")
    np.testing.assert_array_equal(exported(tmp_path / "second.ome.zarr"), array[1:] + 1)
    notices.clear()

    def save(name):
        return exported(*view.layers[0].save(tmp_path / name))

    np.testing.assert_array_equal(save("script.zarr"), array[:1] + 1)
    np.testing.assert_array_equal(under_an_event_loop(lambda: save("console.zarr")), array[:1] + 1)
    with pytest.raises(cp.ChunkplanError):
        view.layers[1].save(tmp_path / "script.zarr")


@pytest.mark.usefixtures("_frozen_imports")
def test_other_layers_keep_their_calibration_and_other_formats_their_writers(tmp_path):
    array = noise((5, 20, 30))
    labels = Labels(array, scale=(2, 0.5, 0.5), translate=(4, 0, 1), units="um")
    saved = cp.open(*labels.save(tmp_path / "labels.ome.zarr")).info()
    assert (saved.kind, saved.voxel_size, saved.offset) == ("label", (2, 0.5, 0.5), (4, 0, 1))
    assert saved.units == ("micrometer",) * 3
    np.testing.assert_array_equal(exported(tmp_path / "labels.ome.zarr"), array)
    moved = Image(
        array[0], scale=(2, 2), translate=(1, 0), affine=[[3, 0, 5], [0, 1, 0], [0, 0, 1]]
    )
    saved = cp.open(*moved.save(tmp_path / "moved.zarr")).info()
    assert (saved.voxel_size, saved.offset) == ((6, 2), (8, 0))
    for turn in ({"rotate": 30}, {"shear": [1]}, {"scale": (1, -1)}):
        with pytest.raises(cp.ChunkplanError, match="rotated, sheared or mirrored"):
            Image(array[0], **turn).save(tmp_path / "turned.zarr")
    assert not list(tmp_path.glob("turned*"))

    np.testing.assert_array_equal(tifffile.imread(*Image(array).save(tmp_path / "bare")), array)
    plugins = PluginManager()
    for name in ("napari-chunkplan", "napari"):
        plugins.register(PluginManager.instance().get_manifest(name))
    for kinds in (["image"], ["labels"], ["image", "labels"]):
        assert next(plugins.iter_compatible_writers(kinds)).plugin_name == "napari"


def test_a_layer_is_its_full_resolution_or_is_not_saved(viewer, engine, tmp_path):
    array = noise((2, 1200, 1300))
    tifffile.imwrite(tmp_path / "flat.tif", array, photometric="minisblack")
    (flat,) = viewer.open(tmp_path / "flat.tif", plugin="napari-chunkplan")
    view = cp.show(cp.Pipeline(array, [ops.Threshold(9)], engine=engine), viewer)
    view.pipeline = cp.Pipeline(array, [ops.Threshold(100)], engine=engine)
    (mask,) = view.layers
    projected = Image([level.max(0) for level in flat.data], contrast_limits=(0, 1), visible=False)
    for layer, expected in ((flat, array), (mask, array >= 100), (projected, array.max(0))):
        assert len(layer.data) > 1
        np.testing.assert_array_equal(np.asarray(layer.data), expected)
        for name in ("old.lsm", "old.npz", "old.svg"):
            (old := tmp_path / name).write_text("precious")
            with pytest.raises(cp.ChunkplanError, match="Nothing was saved"):
                layer.save(old)
            assert old.read_text() == "precious"
    with pytest.raises(cp.ChunkplanError, match="Nothing was saved"):
        viewer.layers.save(tmp_path / "all")
    assert len(list(tmp_path.iterdir())) == 4
    assert np.asarray(Image([array, array[:, ::2, ::2]]).data).shape == (2, 600, 650)
    huge = layer_data(cp.Pipeline("synthetic://cells?shape=65536,65536,65536", engine=engine))
    with pytest.raises(cp.ChunkplanError, match="more than this machine's memory"):
        np.asarray(huge)


def test_a_tiff_is_saved_at_full_resolution_and_replaces_a_file_only_when_whole(
    viewer, engine, until, notices, monkeypatch, tmp_path
):
    array = noise((1200, 1300))
    tifffile.imwrite(tmp_path / "flat.tif", array)
    (flat,) = viewer.open(tmp_path / "flat.tif", plugin="napari-chunkplan")
    flat.scale, flat.units = (2, 2), "um"
    (mask,) = cp.show(cp.Pipeline(array, [ops.Threshold(100)], engine=engine), viewer).layers
    (old := tmp_path / "old.TIF").write_text("precious")
    with monkeypatch.context() as patch:
        patch.setattr(tifffile.TiffWriter, "write", Mock(side_effect=OSError("the disk is full")))
        with pytest.raises(cp.ChunkplanError, match="the disk is full"):
            flat.save(old)
    assert old.read_text() == "precious"
    for layer, expected in ((mask, array >= 100), (flat, array)):
        assert (len(layer.data) > 1, layer.save(old)) == (True, [str(old)])
        np.testing.assert_array_equal(tifffile.imread(old), expected)
    assert cp.open(old).info().voxel_size == (2, 2)
    with pytest.raises(cp.ChunkplanError, match="is an input"):
        flat.save(tmp_path / "flat.tif")
    # No dialog has asked about the name that is made from a bare one.
    (other := tmp_path / "other.ome.tif").write_text("precious")
    with pytest.raises(cp.ChunkplanError, match="is not an export"):
        flat.save(tmp_path / "other")
    viewer.layers.selection.active = mask
    chosen = str(other), "Chunkplan OME-TIFF"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, **__: chosen)
    under_an_event_loop(lambda: viewer.window._qt_viewer._save_layers_dialog(selected=True))
    until(lambda: f"Exported {other}" in notices)
    np.testing.assert_array_equal(tifffile.imread(other), array >= 100)
    notices.clear()


def test_labels_of_64_bits_are_saved_as_tiff_if_their_ids_fit(tmp_path):
    ids = np.array([[0, 2**31 - 1], [2**24 + 1, 7]], "int64")
    (path,) = Labels(ids, scale=(2, 3)).save(tmp_path / "ids.ome.tif", plugin="napari-chunkplan")
    np.testing.assert_array_equal(tifffile.imread(path), ids.astype("int32"), strict=True)
    assert (cp.open(path).info().kind, cp.open(path).info().voxel_size) == ("label", (2, 3))
    with pytest.raises(cp.ChunkplanError, match="no OME-TIFF of int64"):
        Labels(ids + 1).save(path, plugin="napari-chunkplan")


def test_a_result_is_saved_with_its_corrected_calibration(viewer, engine, tmp_path):
    source = cp.open(noise((2, 4, 30, 40)), axes="czyx", voxel_size=0.1, units="um")
    view = cp.show(p := cp.Pipeline(source, [ops.Gaussian("0.1 um")], engine=engine), viewer)
    layer = view.layers[1]
    layer.scale, layer.translate = (3, 2, 2), (0, 10, 20)
    for each in view.layers:
        each.units = "nm"
    view.live_layers.add_close_up(view.live_layers.whole[1], p, 0, Box((1, 1, 5, 0), (2, 3, 9, 8)))
    for each, offset in ((layer, (0, 10, 20)), (view.layers[2], (3, 20, 20))):
        info = cp.open(*each.save(tmp_path / f"{offset[0]}.zarr")).info()
        assert (info.voxel_size[1:], info.offset[1:]) == ((3, 2, 2), offset)
        assert info.units[1:] == ("nanometer",) * 3
    np.testing.assert_array_equal(exported(tmp_path / "0.zarr"), p.read()[1:])
    layer.axis_labels = ("t", "y", "x")
    assert cp.open(*layer.save(tmp_path / "times.zarr")).info().axes == tuple("tcyx")
    np.testing.assert_array_equal(exported(tmp_path / "times.zarr")[:, 0], p.read()[1])
    with pytest.raises(cp.ChunkplanError, match="overwrite"):
        layer.save(tmp_path / "0.zarr")


def test_a_labels_layer_of_a_mask_stays_a_mask_when_it_is_calibrated(engine):
    mask = cp.Pipeline(cp.open(np.eye(4, dtype=np.uint8), kind="mask"), engine=engine)
    layer = Labels(layer_data(mask), multiscale=True, scale=(2, 2))
    assert cp.measure(cp.Pipeline(source_of(layer), engine=engine))["area"].tolist() == [4] * 4


def test_a_labels_layer_of_booleans_is_a_mask_until_another_id_is_painted(engine):
    mask = np.zeros((9, 9), bool)
    mask[1, 1:3] = mask[5, 5] = True
    layer = Labels(mask)

    def sizes():
        return cp.measure(cp.Pipeline(source_of(layer), engine=engine))["num_pixels"].tolist()

    assert sizes() == [2, 1]
    layer.data[1, 1:3] = [2, 3]
    assert sizes() == [1, 1, 1]
