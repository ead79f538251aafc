"""The Measure tab, driven by the mouse."""

import gc
import threading
import weakref

import numpy as np
import pandas
import pytest
import tifffile
from qtpy.QtCore import QPoint, Qt
from scipy import ndimage
from skimage.measure import regionprops_table

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer import markers
from chunkplan._viewer.objects.controller import Scope
from tests.support.canvas import look_at, screenshot
from tests.support.reference import CORPUS
from tests.viewer.mouse import LEFT, Mouse, open_tab

pytestmark = pytest.mark.usefixtures("no_prefetch")


class Measurer:
    """Someone at the Measure tab."""

    def __init__(self, user, viewer, qtbot, until):
        self.tab = user.widget.measure_tab
        self._user = user
        self._viewer = viewer
        self._qtbot = qtbot
        self._until = until

    def open(self):
        self._user.wait()
        open_tab(self._user, "Measure")
        self.wait()

    def wait(self):
        self._user.wait()
        self.tab.controller.update()
        self._until(lambda: not self.tab.controller.is_busy)
        self._until(lambda: all(each.loaded for each in self._viewer.layers))

    def click(self, button):
        self._user.click(button)
        self.wait()

    def measure_whole(self):
        self.click(self.tab.scope_buttons[Scope.WHOLE])
        self.click(self.tab.job.start_button)

    def headers(self):
        model = self.tab.table.model()
        columns = range(model.columnCount())
        return [model.headerData(at, Qt.Orientation.Horizontal).strip() for at in columns]

    def number_of(self, name):
        return [each.splitlines()[0] for each in self.headers()].index(name)

    def cells(self, name):
        model = self.tab.table.model()
        column = self.number_of(name)
        return [model.index(at, column).data() for at in range(model.rowCount())]

    def numbers(self, name):
        return [float(each.replace(",", "")) for each in self.cells(name)]

    def selected(self, name="label"):
        rows = {each.row() for each in self.tab.table.selectedIndexes()}
        return [self.numbers(name)[at] for at in rows]

    def sort_by(self, name):
        header = self.tab.table.header
        at = QPoint(header.sectionViewportPosition(self.number_of(name)) + 15, 8)
        self._qtbot.mouseClick(header.viewport(), LEFT, pos=at)
        self.wait()

    def click_row(self, position):
        table = self.tab.table
        at = QPoint(10, table.rowViewportPosition(position) + 5)
        self._qtbot.mouseClick(table.viewport(), LEFT, pos=at)
        self.wait()

    def click_voxel(self, layer, voxel):
        Mouse(self._viewer, layer, self._qtbot).click(voxel)
        self.wait()

    def colour_at(self, layer, voxel):
        at = Mouse(self._viewer, layer, self._qtbot).pixel(voxel)
        return screenshot(self._viewer)[at.y(), at.x()]

    def save(self, path):
        self._user.answer(self.tab.save_button, path)
        self.wait()


@pytest.fixture
def me(user, viewer, qtbot, until):
    return Measurer(user, viewer, qtbot, until)


def squares():
    """Three squares of 16, 400 and 100 voxels, which are 150, 200 and 250 bright."""
    image = np.zeros((120, 200), np.uint8)
    image[10:14, 10:14] = 150
    image[40:60, 60:80] = 200
    image[90:100, 170:180] = 250
    return image


def shade(number):
    return pytest.approx(255 * markers.colours()[number, :3], abs=3)


def test_the_table_of_a_view_follows_pans_and_edits_and_is_sorted_and_saved(
    viewer, engine, me, tmp_path
):
    source = cp.open(squares(), voxel_size=(0.5, 0.5), units="um")
    view = cp.show(cp.Pipeline(source, [ops.Threshold(100)], engine=engine), viewer)
    me.open()
    assert me.tab.count.text() == "3 objects in view"
    assert me.numbers("area") == [4, 100, 25]
    assert me.numbers("intensity_mean") == [150, 200, 250]
    assert {"area\nµm²", "centroid-x\nµm", "start-x\npx"} <= set(me.headers())
    me.sort_by("area")
    assert me.numbers("area") == [4, 25, 100]
    me.sort_by("area")
    assert me.numbers("intensity_max") == [200, 250, 150]
    assert me.tab.plot.caption.text() == "median 25.00 µm²"

    # Only a corner of the large square is on screen.
    look_at(viewer, (20, 30), 150)
    me.wait()
    assert me.tab.count.text() == "1 object in view"
    assert (me.numbers("num_pixels"), me.cells("status")) == ([400], ["whole"])
    me.save(tmp_path / "view")
    assert pandas.read_csv(tmp_path / "view.csv")["area"].tolist() == [100]

    headers = me.headers()
    view.pipeline = view.pipeline.with_ops([ops.Threshold(220)])
    me.wait()
    assert (me.tab.count.text(), me.headers()) == ("0 objects in view", headers)
    view.pipeline = view.pipeline.with_ops([ops.Gaussian(1)])
    me.wait()
    assert "add Threshold" in me.tab.advice.text()
    assert not me.tab.table.isVisible()


def test_a_huge_volume_is_measured_in_view_and_in_a_box_without_a_pass(viewer, engine, me, user):
    source = cp.open("synthetic://cells?shape=65536,65536")
    pipeline = cp.Pipeline(source, [ops.Threshold(120), ops.Label()], engine=engine)
    view = cp.show(pipeline, viewer)
    look_at(viewer, (9000, 9000), 4)
    me.open()
    assert len(me.cells("label")) > 5
    assert me.headers()[0] == "label\nprovisional"
    assert "provisional" in me.tab.notes.text()

    me.click(me.tab.scope_buttons[Scope.BOX])
    for first, last in (me.tab.region.ends[letter] for letter in "yx"):
        user.enter(first, "17900")
        user.enter(last, "18099")
    me.wait()
    mask = cp.Pipeline(source, [ops.Threshold(120)], engine=engine).read(
        0, np.s_[17700:18300, 17700:18300]
    )
    around = ndimage.label(mask)[0]
    inside = np.bincount(around[200:400, 200:400].ravel(), minlength=around.max() + 1)[1:]
    assert sorted(me.numbers("num_pixels")) == sorted(inside[inside > 0])
    rows = zip(me.numbers("num_pixels"), me.cells("status"), strict=True)
    sizes = [size for size, status in rows if status == "whole"]
    assert sizes
    assert set(sizes) <= set(inside[inside == np.bincount(around.ravel())[1:]])
    assert "cut" in me.cells("status")

    me.click(me.tab.scope_buttons[Scope.WHOLE])
    assert "65536 × 65536 voxels" in me.tab.job.plan.text()
    (census,) = view.shown.stage_for(0, np.s_[:1, :1])[0].pending_passes
    assert census.work.summary.share_done == 0


def test_the_whole_volume_is_planned_cancelled_measured_and_outdated(
    viewer, engine, me, user, until, tmp_path
):
    gate = threading.Event()

    def gated(block):
        gate.wait()
        return block

    mask = cp.Pipeline(squares(), [ops.Threshold(100), ops.Label()], engine=engine)
    slow = cp.show(cp.Pipeline(squares(), [ops.wrap(gated, 0)], engine=engine), viewer)
    slow.layers[0].visible = False
    view = cp.show(mask, viewer)
    user.widget.choose(view.layers[0])
    me.open()
    me.click(me.tab.scope_buttons[Scope.WHOLE])
    job = me.tab.job
    try:
        user.choose(me.tab.intensity, slow.layers[0].name)
        me.wait()
        assert "120 × 200 voxels" in job.plan.text()
        user.click(job.start_button)
        until(job.bar.isVisible)
        me.click(job.cancel_button)
        assert "Cancelled" in me.tab.notes.text()
        assert not me.tab.table.isVisible()
    finally:
        gate.set()
    me.click(job.start_button)
    assert me.tab.count.text() == "3 objects in the whole volume"
    me.save(tmp_path / "all.parquet")
    saved = pandas.read_parquet(tmp_path / "all.parquet")
    pandas.testing.assert_frame_equal(saved, cp.measure(mask, squares()))
    me.save(tmp_path / "all.txt")
    assert "Cannot save all.txt" in me.tab.error.text()

    me.click(me.tab.colour_box)
    view.pipeline = mask.with_ops([ops.Threshold(180), ops.Label()])
    # The dialog may have been open during the edit.
    me.tab.controller.save(tmp_path / "stale.csv")
    me.wait()
    assert me.tab.count.text() == "Outdated"
    assert not me.tab.save_button.isEnabled()
    assert not me.tab.table.isEnabled()
    assert not me.tab.controller.layers[0].data.any()
    assert not (tmp_path / "stale.csv").exists()
    me.click(job.start_button)
    assert me.numbers("num_pixels") == [400, 100]


@pytest.mark.parametrize("last", [[], [ops.Label()]], ids=["mask", "labels"])
def test_rows_and_objects_find_each_other_in_time_and_depth(viewer, engine, me, last):
    image = np.zeros((2, 5, 1500, 1500), np.uint8)
    image[:, 0, 100:180, 100:180] = 200
    # Its centroid is in its hole.
    image[1, 2:5, 1000:1100, 300:400] = 200
    image[1, 2:5, 1010:1090, 310:390] = 0
    source = cp.open(image, axes="tzyx", voxel_size=(5, 2, 0.5, 0.25), offset=(50, -6, 300, 20))
    view = cp.show(cp.Pipeline(source, [ops.Threshold(100), *last], engine=engine), viewer)
    (layer,) = view.layers
    me.open()
    me.measure_whole()
    assert (me.cells("t"), me.cells("label")) == (["0", "1", "1"], ["1", "1", "2"])

    viewer.dims.point = (50, -6, 0, 0)
    look_at(viewer, (300, 20), 3)
    me.click_row(2)
    assert layer.world_to_data(viewer.dims.point)[:2] == pytest.approx([1, 3])
    assert viewer.scene.camera.center[1:] == pytest.approx((300 + 1049.5 / 2, 20 + 349.5 / 4))
    assert me.colour_at(layer, (1, 3, 1005, 350)) == shade(markers.SELECTED)
    assert not me.colour_at(layer, (1, 3, 1050, 350)).any()

    look_at(viewer, layer.data_to_world((0, 0, 750, 750))[2:], 0.4)
    for t in (1, 0):
        viewer.dims.point = layer.data_to_world((t, 0, 0, 0))
        me.wait()
        assert view.live.is_coarse
        me.click_voxel(layer, (t, 0, 140, 140))
        assert (me.selected("t"), me.selected()) == ([t], [1])
    me.click_voxel(layer, (0, 0, 700, 700))
    assert me.selected() == []
    assert list(viewer.layers) == [layer]


def test_objects_are_coloured_and_shown_as_points_by_layers_that_go_with_them(
    viewer, engine, me, user, until, slicing
):
    view = cp.show(cp.Pipeline(squares(), [ops.Threshold(100), ops.Label()], engine=engine), viewer)
    (layer,) = view.layers
    me.open()
    me.click(me.tab.colour_box)
    assert me.colour_at(layer, (12, 12)) == shade(markers.FIRST_SHADE)
    assert me.colour_at(layer, (50, 70)) == shade(markers.LAST_SHADE)
    user.choose(me.tab.column, "intensity_mean")
    me.wait()
    assert me.colour_at(layer, (95, 175)) == shade(markers.LAST_SHADE)
    me.click(me.tab.points_box)
    colours, points = me.tab.controller.layers
    assert points.data.tolist() == [[11.5, 11.5], [49.5, 69.5], [94.5, 174.5]]
    assert user.editor.header.choices == [layer]

    # They follow an edit from another tab.
    open_tab(user, "Pipeline")
    user.fill(0, "low", "180")
    me.wait()
    assert me.colour_at(layer, (45, 65)) == shade(markers.FIRST_SHADE)
    assert len(points.data) == 2
    viewer.layers.remove(points)
    me.open()
    assert not me.tab.points_box.isChecked()

    # The table stays while its rows are gone through.
    look_at(viewer, (72, 125), 4)
    me.wait()
    me.click_row(0)
    assert me.tab.count.text() == "2 objects in the earlier view"
    assert me.selected("num_pixels") == [400]

    references = [weakref.ref(each) for each in (colours, points, me.tab.controller.table)]
    viewer.layers.remove(layer)
    del colours, points
    until(lambda: not viewer.layers)
    until(lambda: gc.collect() >= 0 and not any(each() for each in references))


def test_ordinary_labels_are_measured_as_they_are_painted_and_picked_in_3d(viewer, me, until):
    labels = np.zeros((20, 40, 60), np.int32)
    labels[2:6, 5:15, 5:15] = 7
    # One label in two parts, with its centroid between them.
    labels[[3, 15], 20:30, 40:50] = 9
    layer = viewer.add_labels(labels)
    me.open()
    me.measure_whole()
    assert (me.cells("label"), me.numbers("num_pixels")) == (["7", "9"], [400, 200])
    me.click_row(1)
    assert viewer.dims.point[0] in (3, 15)
    viewer.dims.ndisplay = 3
    viewer.reset_view()
    me.wait()
    me.click_voxel(layer, (4, 10, 10))
    assert me.selected() == [7]
    viewer.dims.ndisplay = 2
    layer.fill((3, 10, 10), 0)
    until(lambda: me.tab.count.text() == "Outdated")


def test_each_channel_of_a_mask_has_its_own_objects_and_a_closed_dock_takes_its_layers(
    viewer, engine, me, user, until
):
    source = cp.open(
        np.stack([squares(), squares() - 30 * (squares() > 0).astype("u1")]), axes="cyx"
    )
    view = cp.show(cp.Pipeline(source, [ops.Threshold(140)], engine=engine), viewer)
    me.open()
    assert me.numbers("num_pixels") == [16, 400, 100]
    user.widget.choose(view.layers[1])
    me.wait()
    assert (me.numbers("num_pixels"), me.numbers("intensity_min-0")) == ([400, 100], [200, 250])
    me.click(me.tab.points_box)
    me.click_voxel(view.layers[1], (95, 175))
    assert me.selected("num_pixels") == [100]
    assert len(viewer.layers) == 4
    user.widget.parentWidget().deleteLater()
    until(lambda: list(viewer.layers) == view.layers)


def test_a_files_channels_are_all_measured_and_their_names_stay_text(
    viewer, me, user, until, tmp_path
):
    names = ["<b>DAPI</b>", "=1+1"]
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(
        tmp_path / "a.ome.tif", np.stack([squares(), squares() // 2]), metadata=metadata
    )
    user.answer(user.editor.source_panel.file_button, tmp_path / "a.ome.tif")
    until(lambda: len(viewer.layers) == 2)
    user.widget.choose(viewer.layers[0])
    user.add("threshold")
    user.fill(0, "low", "100")
    me.open()
    assert me.numbers("intensity_max-<b>DAPI</b>") == [150, 200, 250]
    assert me.numbers("intensity_max-=1+1") == [75, 100, 125]
    column = me.number_of("intensity_max-<b>DAPI</b>")
    tip = me.tab.table.model().headerData(
        column, Qt.Orientation.Horizontal, Qt.ItemDataRole.ToolTipRole
    )
    assert "&lt;b&gt;DAPI" in tip


@pytest.mark.parametrize(
    ("name", "low"), [("xyz_8bit__nuclei_autothresh.tif", 91), ("syto.zarr", 1749)]
)
def test_real_nuclei_are_counted_by_mouse_as_scikit_image_counts_them(
    viewer, me, user, until, tmp_path, name, low
):
    if not (path := CORPUS / name).exists():
        pytest.skip("the corpus is absent")
    panel = user.editor.source_panel
    user.answer(panel.folder_button if path.is_dir() else panel.file_button, path)
    until(lambda: viewer.layers)
    for op in ("threshold", "fill_holes", "label", "size_filter"):
        user.add(op)
    user.fill(0, "low", str(low))
    user.fill(3, "min", "30")
    me.open()
    me.measure_whole()
    me.save(tmp_path / "nuclei.csv")

    source = cp.open(path)
    image = cp.Pipeline(source).read()
    labels = ndimage.label(ndimage.binary_fill_holes(image >= low))[0]
    labels[np.bincount(labels.ravel())[labels] < 30] = 0
    properties = ("label", "area", "centroid", "intensity_mean", "intensity_max")
    expected = regionprops_table(labels, image, properties, spacing=source.info().voxel_size)
    assert len(expected["label"]) > 5
    assert me.tab.count.text() == f"{len(expected['label'])} objects in the whole volume"
    saved = pandas.read_csv(tmp_path / "nuclei.csv")
    for column, values in expected.items():
        ours = column.translate(str.maketrans("012", "zyx"))
        np.testing.assert_allclose(saved[ours], values, rtol=1e-9)
    me.sort_by("num_pixels")
    me.click_row(0)
    assert me.selected("num_pixels") == [saved["num_pixels"].min()]
    assert me.selected()[0] in labels[viewer.dims.current_step[0]]
