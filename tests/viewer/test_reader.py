"""Files opened as File > Open and drag and drop do, and corrected in the widget."""

import threading

import h5py
import napari
import numpy as np
import pytest
import tifffile
import zarr
from napari.layers import Labels
from napari.utils import notifications
from npe2 import PluginManager
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QProgressDialog

import chunkplan as cp
from chunkplan._viewer import notices as notifying
from chunkplan._viewer.reader import Chooser
from chunkplan._viewer.view import views_in
from chunkplan._viewer.widgets.pipeline_tab import SourcePanel
from tests.formats.writers import DATA, write_group, write_ome
from tests.support.canvas import assert_shows_exact_values, screenshot
from tests.support.probes import TIMEOUT
from tests.support.reference import assert_close, gaussian, noise

OMERO = {"channels": [{"label": "DAPI", "color": "0000FF"}, {"label": "GFP", "color": "00FF00"}]}


@pytest.fixture
def drop(viewer, settle):
    def open_path(path, **options):
        layers = viewer.open(path, plugin="napari-chunkplan", **options)
        for view in views_in(viewer):
            settle(view)
        return layers

    return open_path


def when_shown(kind, act):
    """Act on a dialog from inside its event loop."""

    def look():
        if isinstance(dialog := QApplication.activeModalWidget(), kind):
            act(dialog)
        else:
            QTimer.singleShot(10, look)

    look()


def readers_for(path):
    PluginManager.instance().discover()
    return [each.plugin_name for each in PluginManager.instance().iter_compatible_readers([path])]


def test_napari_offers_it_for_each_kind_of_path(tmp_path):
    names = [
        "a.OME.TIFF",
        "a.ims",
        "a.h5",
        "a.xml",
        "a.zarr/zarr.json",
        "a.zarr/.zattrs",
        "a/info",
        "",
    ]
    for path in [*(tmp_path / name for name in names), "s3://bucket/volume"]:
        assert "napari-chunkplan" in readers_for(str(path)), path
    assert "napari-chunkplan" not in readers_for("a.csv")


@pytest.mark.usefixtures("slicing")
def test_channels_and_labels_are_layers_that_line_up(tmp_path, viewer, drop):
    write_ome(tmp_path, "0.5", extra={"omero": OMERO})
    write_group(tmp_path / "labels", "0.5", {"labels": ["cells"]})
    flat = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [10, 10]}]}
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    group = write_group(
        tmp_path / "labels/cells", "0.5", {"multiscales": [{"axes": axes, "datasets": [flat]}]}
    )
    group.create_array("0", data=DATA[0, 0] // 100)
    dapi, gfp, cells = drop(tmp_path)
    assert [layer.name.split()[0] for layer in viewer.layers] == ["DAPI", "GFP", "cells"]
    assert (tuple(gfp.scale), tuple(gfp.translate), str(gfp.units[0])) == (
        (40, 10, 10),
        (80, 0, -3),
        "nanometer",
    )
    assert (isinstance(cells, Labels), cells.scale[0], cells.translate[0]) == (True, 40, 80)
    np.testing.assert_array_equal(gfp.data[1], DATA[1, :, ::2, ::2])
    np.testing.assert_array_equal(cells.data[0][7], DATA[0, 0] // 100)
    for view in views_in(viewer):
        assert_shows_exact_values(view)
    cells.visible = dapi.visible = False
    red, green, blue = screenshot(viewer).max(axis=(0, 1))
    assert (red, green > 200, blue) == (0, True, 0)


def test_colours_are_one_layer_and_axes_come_in_the_usual_order(tmp_path, drop):
    tifffile.imwrite(tmp_path / "rgb.tif", noise((30, 40, 3)))
    assert [layer.rgb for layer in drop(tmp_path / "rgb.tif")] == [True]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = data = noise((20, 10, 5, 3), "f4")
        file["a"].attrs["axes"] = "xyzc"
    classes = drop(tmp_path / "a.h5")
    assert len({layer.colormap.name for layer in classes}) == 3
    np.testing.assert_array_equal(classes[2].data[0], data[..., 2].T)


def test_what_the_caller_asks_of_the_layer_holds(tmp_path, viewer, drop):
    tifffile.imwrite(tmp_path / "a.tif", DATA[0])
    (layer,) = drop(tmp_path / "a.tif", layer_type="labels", name="cells", scale=(3, 1, 1))
    assert (isinstance(layer, Labels), layer.name, layer.scale[0]) == (True, "cells", 3)
    assert_shows_exact_values(*views_in(viewer))


def test_files_opened_as_a_stack(tmp_path, drop):
    for z in (0, 1):
        tifffile.imwrite(tmp_path / f"{z}.tif", DATA[0, z])
    (layer,) = drop([tmp_path / "0.tif", tmp_path / "1.tif"], stack=True)
    np.testing.assert_array_equal(layer.data[0], DATA[0, :2])


def test_a_guessed_stack_says_so_and_offers_its_files_singly(
    tmp_path, viewer, qtbot, drop, monkeypatch
):
    offers = []
    monkeypatch.setattr(notifications.notification_manager, "dispatch", offers.append)
    for z in (0, 1):
        tifffile.imwrite(tmp_path / f"mouse{z}.tif", DATA[0, z])
    (stack,) = drop(tmp_path)
    (notice,) = offers
    assert "is a guess" in notice.message
    panel = SourcePanel(viewer)
    qtbot.addWidget(panel)
    panel.set_layer(stack)
    assert "2 files are one image is a guess" in panel.guess.text()

    def choose(dialog):
        qtbot.keyClicks(dialog.filter, "mouse1")
        qtbot.keyClick(dialog.filter, Qt.Key.Key_Return)

    ((_, answer),) = notice.actions
    for count, act in enumerate((panel.singly_button.click, lambda: answer(None)), 2):
        when_shown(Chooser, choose)
        act()
        assert len(viewer.layers) == count
        np.testing.assert_array_equal(viewer.layers[-1].data, DATA[0, 1])
    panel.set_layer(viewer.layers[-1])
    assert panel.singly_button.isHidden()


def test_a_container_offers_a_choice(tmp_path, qtbot, drop):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["<b>smooth"] = DATA[0], DATA[1]

    def choose(dialog):
        qtbot.keyClicks(dialog.filter, "RAW")
        qtbot.keyClick(dialog.filter, Qt.Key.Key_Return)

    when_shown(Chooser, choose)
    (layer,) = drop(tmp_path / "a.h5")
    np.testing.assert_array_equal(layer.data[0], DATA[0])
    when_shown(Chooser, lambda dialog: qtbot.keyClick(dialog, Qt.Key.Key_Escape))
    assert drop(tmp_path / "a.h5") == []


def test_names_are_never_markup(tmp_path, drop):
    omero = {"channels": [{"label": "<img src=x><b>a</b>"}, {"label": "&lt;b"}]}
    layers = drop(write_ome(tmp_path / "a", "0.5", extra={"omero": omero}))
    assert not any(Qt.mightBeRichText(layer.name) for layer in layers)
    assert not Qt.mightBeRichText(notifying.plain("<html><b>a</b>"))


def test_the_window_lives_while_a_server_is_slow_and_opening_can_be_cancelled(
    tmp_path, server, viewer, drop, qtbot
):
    write_ome(tmp_path / "a.zarr", "0.5")
    released = threading.Event()
    server.before_answer = lambda key: released.wait(TIMEOUT)
    when_shown(QProgressDialog, lambda dialog: qtbot.keyClick(dialog, Qt.Key.Key_Escape))
    assert drop(f"{server.url}/a.zarr") == []
    when_shown(QProgressDialog, lambda dialog: released.set())
    assert len(drop(f"{server.url}/a.zarr")) == 2


def test_a_layer_returns_before_any_chunk_arrives(tmp_path, server, viewer, settle):
    write_ome(tmp_path / "a.zarr", "0.5")
    released = threading.Event()
    server.before_answer = lambda key: "/c/" in key and released.wait(TIMEOUT)
    assert len(viewer.open(f"{server.url}/a.zarr", plugin="napari-chunkplan")) == 2
    assert not [each for each in server.log if "/c/" in each.key]
    released.set()
    settle(view := views_in(viewer)[0])
    assert_shows_exact_values(view)


def test_with_no_window_the_layers_are_ordinary(tmp_path):
    model = napari.components.ViewerModel()
    layers = model.open(write_ome(tmp_path, "0.4"), plugin="napari-chunkplan")
    assert [layer.visible for layer in layers] == [True, True]
    np.testing.assert_array_equal(layers[1].data[0], DATA[1])


@pytest.fixture
def panel(user):
    user.click(user.widget.editor.source_panel.toggle)
    return user.widget.editor.source_panel


def test_an_op_leaves_the_file_s_layer_and_both_follow_a_correction(tmp_path, viewer, user, panel):
    tifffile.imwrite(tmp_path / "a.tif", DATA[0])
    user.enter(panel.address, str(tmp_path / "a.tif"))
    user.add("gaussian")
    raw, result = views_in(viewer)
    assert (raw.pipeline.ops, result.pipeline.source) == ((), raw.pipeline.source)
    user.enter(panel.voxel_size, "2, 0.5, 0.5")
    user.enter(panel.units, "um")
    user.enter(user.control(0, "sigma"), "1 um")
    assert [tuple(view.layers[0].scale) for view in (raw, result)] == [(2, 0.5, 0.5)] * 2
    assert_close(result.pipeline.read(), gaussian(DATA[0], (0.5, 2, 2)))
    user.enter(panel.axes, "tyx")
    assert_close(result.pipeline.read(), gaussian(DATA[0], (0, 2, 2)))
    user.enter(panel.axes, "yx")
    assert "does not fit the shape" in panel.error.text()
    user.enter(panel.axes, "cyx")
    assert len(views_in(viewer)) == 11
    assert_close(result.pipeline.read(), gaussian(DATA[0, 0], 2))


def test_a_file_that_is_written_again_is_reloaded_on_request(
    tmp_path, viewer, user, panel, until, monkeypatch
):
    def write(data):
        zarr.create_array(tmp_path / "a.zarr", data=data, chunks=(1, 1, 8, 8), overwrite=True)

    offers = []
    monkeypatch.setattr(notifications.notification_manager, "dispatch", offers.append)
    data = noise((2, 40, 24, 20))
    write(data)
    user.enter(panel.address, str(tmp_path / "a.zarr"))
    user.enter(panel.axes, "czyx")
    viewer.layers.selection.active = viewer.layers[0]
    user.add("gaussian")
    write(data := data[::-1])
    viewer.dims.set_current_step(0, 0)
    until(lambda: offers)
    user.wait()
    (offer,) = offers
    assert offer.message.startswith("Changed since it was opened")
    dict(offer.actions)["Reload"](None)
    user.wait()
    assert len(offers) == 1
    *channels, result = views_in(viewer)
    for view, expected in zip(channels, data, strict=True):
        np.testing.assert_array_equal(np.asarray(view.layers[0].data), expected)
    assert_close(np.asarray(result.layers[0].data), gaussian(data[0], user.ops[0].sigma))
    # The result still follows its layer.
    user.enter(panel.voxel_size, "1, 2, 0.5, 0.5")
    assert tuple(result.layers[0].scale) == (2, 0.5, 0.5)


def test_other_layers_can_be_corrected_too(viewer, engine, user, panel):
    layer = viewer.add_image(DATA[0])
    user.wait()
    user.enter(panel.voxel_size, "3")
    user.enter(panel.axes, "tyx")
    assert (tuple(layer.scale), layer.axis_labels) == ((3, 3, 3), tuple("tyx"))
    view = cp.show(cp.Pipeline(cp.Pipeline(DATA[0], engine=engine), [cp.ops.Gaussian(1)]), viewer)
    user.wait()
    user.enter(panel.axes, "tyx")
    assert_close(view.pipeline.read(), gaussian(DATA[0], (0, 1, 1)))


def test_403_can_be_taken_as_absent(tmp_path, server, viewer, user, panel, notices, until):
    write_ome(tmp_path / "a.zarr", "0.5")
    for chunk in (tmp_path / "a.zarr/full/c/1").glob("*/0/0"):
        chunk.unlink()
    server.absent = 403
    user.enter(panel.address, f"{server.url}/a.zarr/full")
    until(lambda: notices)
    assert "403" in notices.pop()
    user.click(panel.forbidden)
    assert not np.asarray(viewer.layers[1].data[0][:, :8, :8]).any()


def test_what_does_not_open_is_explained_in_place(tmp_path, user, panel):
    user.enter(panel.address, str(tmp_path / "nothing"))
    assert "no such file" in panel.error.text()
