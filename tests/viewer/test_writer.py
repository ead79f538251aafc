"""File > Save and `layer.save`."""

import numpy as np
import pytest
import tifffile
from napari.layers import Image, Labels
from npe2 import PluginManager
from qtpy.QtCore import QEventLoop, QTimer
from qtpy.QtWidgets import QFileDialog

import chunkplan as cp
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
    with pytest.warns(UserWarning, match="turned"):
        Image(array[0], rotate=30).save(tmp_path / "turned.zarr")

    np.testing.assert_array_equal(tifffile.imread(*Image(array).save(tmp_path / "bare")), array)
    plugins = PluginManager()
    for name in ("napari-chunkplan", "napari"):
        plugins.register(PluginManager.instance().get_manifest(name))
    for kinds in (["image"], ["labels"], ["image", "labels"]):
        assert next(plugins.iter_compatible_writers(kinds)).plugin_name == "napari"
