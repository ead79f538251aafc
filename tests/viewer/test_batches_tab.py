"""The Batches tab, in a scroll area like the dock's but with no napari window."""

import csv
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from napari.components import ViewerModel
from napari.qt import get_stylesheet
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import QApplication, QFileDialog, QLabel, QLineEdit, QScrollArea

import chunkplan as cp
from chunkplan._pipeline.backend import TimedCall, Times
from chunkplan._viewer.snapshot import PlanOptions
from chunkplan._viewer.widgets import batches_tab, plots
from chunkplan._viewer.widgets.batches_tab import BatchesTab
from chunkplan._viewer.widgets.parts import DockState
from tests.support.probes import Gate, probe

# The dock's, less a scroll bar.
WIDTH = 264


class Inspector:
    """Stands in for a view's, and records the stages that the user chooses."""

    def __init__(self):
        self.plan_options, self.chosen = PlanOptions(), []

    def set_options(self, stage_name):
        self.plan_options = PlanOptions(stage_name)
        self.chosen.append(stage_name)


class Tab:
    def __init__(self, qtbot, until):
        self.viewer, self.area = ViewerModel(), QScrollArea()
        self.inspector = Inspector()
        self.panel, self._qtbot, self._until = BatchesTab(self.viewer), qtbot, until
        self.set_theme("dark")
        self.send(None)
        self.area.setWidgetResizable(True)
        self.area.setWidget(self.panel)
        self.area.resize(WIDTH + 40, 400)
        self.panel.setFixedWidth(WIDTH)
        self.area.show()
        self.plots = self.panel.plots

    def set_theme(self, theme):
        """As napari's window does."""
        self.viewer.theme = theme
        self.area.setStyleSheet(get_stylesheet(theme))

    def send(self, snapshot, chosen=None):
        self.inspector.plan_options = PlanOptions(chosen)
        view = SimpleNamespace(inspector=self.inspector)
        self.panel.set_state(DockState(None, None, view, snapshot))

    def show(self, snapshot, chosen=None):
        self.send(snapshot, chosen)
        self.wait()

    def wait(self):
        self._until(lambda: not self.panel.timer.isActive())

    def rows(self):
        table = self.panel.table
        return [[table.item(r, c).text() for c in range(4)] for r in range(table.rowCount())]

    def details(self):
        return {name: label.text() for name, label in self.panel.details.labels.items()}

    def bars(self, plot):
        left, bottom, right, top = self.plots[plot].bars._getNormalizedCoords()
        return np.column_stack(np.broadcast_arrays(left, right, top - bottom))

    def labels(self, plot, side):
        """Those that pyqtgraph draws: it leaves out any that do not fit."""
        axis, drawn = self.plots[plot].axes[side], []
        axis.drawPicture = lambda painter, line, ticks, texts: drawn.extend(t[2] for t in texts)
        axis.picture = None
        self.plots[plot].grab()
        del axis.drawPicture
        return drawn

    def save(self, path):
        for label in (self.panel.saved, self.panel.error):
            label.clear()
        self._qtbot.mouseClick(self.panel.save_button, Qt.MouseButton.LeftButton)
        dialog = next(each for each in self.panel.findChildren(QFileDialog) if each.isVisible())
        name = dialog.findChild(QLineEdit, "fileNameEdit")
        name.setText(str(path))
        self._qtbot.keyClick(name, Qt.Key.Key_Return)
        self._until(lambda: self.panel.saved.text() or self.panel.error.text())


@pytest.fixture
def tab(qtbot, until, monkeypatch):
    monkeypatch.setattr(batches_tab, "_PAUSE_MILLISECONDS", 0)
    monkeypatch.setattr(batches_tab, "_HURRIED_MILLISECONDS", 0)
    made = Tab(qtbot, until)
    qtbot.addWidget(made.area)
    return made


def snapshot_of(pipeline):
    return SimpleNamespace(stats=pipeline.stats(), engine=pipeline.engine.stats())


@pytest.fixture
def snapshot(make_engine):
    """One call reads 4,000 bytes; then "probe" has calls of 1, 4, 4 and 1 blocks."""
    op = probe(Gate(), batch=4, halo=(0, 5), cost=(0.02, 0.005))
    source = cp.open(np.zeros((10, 100), np.float32), chunks=(10, 100))
    p = cp.Pipeline(source, [op], chunks=(1, 100), engine=make_engine(memory=80_000, workers=1))
    for rows in (np.s_[:1], np.s_[1:9], np.s_[9:]):
        p.read(0, rows)
    return snapshot_of(p)


def changed(snapshot, **fields):
    """With known times in place of the measured ones."""
    stats = snapshot.stats | {"probe": replace(snapshot.stats["probe"], **fields)}
    return SimpleNamespace(stats=stats, engine=snapshot.engine)


@pytest.fixture
def timed(snapshot):
    snapshot.stats["source"] = replace(snapshot.stats["source"], blocks_by_interval={99: 1.0})
    return changed(
        snapshot,
        times=Times(0.4, 0.04, 0.2, 0.0004),
        cost=(0.03, 0.01),
        saved_seconds=0.125,
        is_cost_declared=False,
        recent_calls=(TimedCall(1, 0.04), TimedCall(4, 0.075)),
        blocks_by_interval={100: 1.0, 102: 9.0},
    )


def test_the_numbers_and_plots_are_those_of_a_real_run(tab, snapshot):
    tab.show(snapshot)
    assert [row[:3] for row in tab.rows()] == [["source", "1", "1.0"], ["probe", "4", "2.5"]]
    assert tab.details() == {
        **dict.fromkeys(("Queued", "Dropped", "Failed", "Out of view"), "0"),
        "Blocks": "10",
        "Halo": "10%",
        "Padding": "0%",
        "Compiling": "0 ms",
    }
    assert tab.bars("batch_sizes") == pytest.approx(np.array([[0.6, 1.4, 2], [3.6, 4.4, 2]]))
    left, right, rates = tab.bars("throughput").T
    assert (right - left) @ rates == pytest.approx(10)
    cost = tab.plots["call_time"]
    assert list(cost.dots.xData[::2]) == [1, 4, 4, 1]
    assert cost.caption.text() == "declared"
    assert cost.formula.text() == "20 ms overhead + 5 ms per block"
    assert tab.plots["cache"].caption.text() == "8 kB of 80 kB held"
    assert tab.bars("cache")[:, 1] == pytest.approx([1, snapshot.engine.peak_bytes / 80_000, 0.1])


def test_times_are_plotted_on_axes_with_units(tab, timed):
    tab.show(timed)
    assert tab.labels("time_split", "left") == ["queue", "input", "compute", "output"]
    assert tab.labels("time_split", "right") == ["100 ms", "10 ms", "50 ms", "100 µs"]
    assert tab.bars("time_split")[:, 1] == pytest.approx([1, 0.1, 0.5, 0.001])
    assert tab.bars("throughput").tolist() == [[-1.5, -1, 2], [-1, -0.5, 0], [-0.5, 0, 18]]
    assert tab.labels("throughput", "left") == ["0", "10", "20"]
    assert tab.labels("throughput", "bottom")[::3] == ["\N{MINUS SIGN}15 s", "latest"]
    cost = tab.plots["call_time"]
    assert np.array(cost.line.getData()) == pytest.approx(np.array([[0, 4], [0.03, 0.07]]))
    assert list(cost.dots.yData[::2]) == [0.04, 0.075]
    assert cost.caption.text() == "fitted"
    assert tab.labels("call_time", "left") == ["0", "50 ms", "100 ms"]
    assert np.array(cost.box.viewRange()) == pytest.approx(np.array([[0, 4.6], [0, 0.1]]))


@pytest.mark.parametrize(
    ("source", "own", "texts"),
    [
        (None, None, ("Time saved: not known yet", "This stage's cost is not known yet")),
        (2.0, None, ("Batching saved 2 s in all", "This stage's cost is not known yet")),
        (0.5, 3.0, ("Batching saved 3.5 s in all", "This stage saved 3 s, or 75%")),
        (0.01, -0.03, ("Batching lost 20 ms in all", "This stage lost 30 ms")),
    ],
)
def test_the_time_saved_is_shown_only_where_it_is_known(tab, snapshot, source, own, texts):
    snapshot.stats["source"] = replace(snapshot.stats["source"], saved_seconds=source)
    tab.show(changed(snapshot, saved_seconds=own, times=Times(9, 0.25, 0.5, 0.25)))
    assert (tab.panel.savings.total.shown, tab.panel.savings.own.shown) == texts


def test_throughput_of_all_stages_ends_at_the_latest_work_and_spans_a_minute(tab, timed):
    tab.show(timed, "source")
    assert tab.bars("throughput")[:, 2].tolist() == [2, 0, 0, 0]
    tab.show(changed(timed, blocks_by_interval={100: 1.0, 1000: 4.0}))
    assert tab.bars("throughput")[:, 2].tolist() == [0] * 119 + [8]


@pytest.mark.parametrize("most", [0, 0.3, 1, 2.9999, 3, 7, 1000, 1001, 4e9])
def test_an_axis_reaches_its_largest_value_in_few_steps(most):
    scale = plots.scale_from_zero(most, str)
    assert most <= scale.high <= max(2 * most, 1)
    assert 2 <= len(scale.ticks) <= 4


def test_a_stage_is_chosen_by_click_or_key_and_a_snapshot_chooses_silently(tab, snapshot, qtbot):
    table, chosen = tab.panel.table, tab.inspector.chosen
    tab.show(snapshot)
    assert table.currentRow() == 1
    cell = table.visualItemRect(table.item(0, 2)).center()
    qtbot.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=cell)
    tab.wait()
    assert (chosen, tab.details()["Blocks"]) == (["source"], "1")
    assert tab.plots["call_time"].formula.text() == "A fit needs calls of different sizes"
    qtbot.keyClick(table, Qt.Key.Key_Down)
    tab.show(snapshot, "source")
    assert (chosen, table.currentRow()) == (["source", "probe"], 0)
    tab.show(snapshot, "a stage that has gone")
    assert (len(chosen), table.currentRow(), tab.details()["Blocks"]) == (2, 1, "10")


def test_with_no_calls_or_no_pipeline_nothing_old_is_left(tab, snapshot, engine):
    tab.show(snapshot)
    tab.show(snapshot_of(cp.Pipeline(np.zeros((4, 4)), [], engine=engine)))
    assert [row[:2] for row in tab.rows()] == [["source", "0"]]
    for plot in list(tab.plots.values())[:-1]:
        assert plot.caption.text() == "no calls yet"
        assert not any(item.isVisible() for item in plot.box.addedItems)
    assert not tab.panel.hint.isVisible()
    tab.show(None)
    assert tab.panel.hint.isVisible()
    assert not tab.panel.save_button.isVisible()


def test_one_part_is_drawn_at_a_time_and_only_if_it_changed(tab, timed, monkeypatch):
    tab.show(timed)
    events = []
    for name, plot in tab.plots.items():
        monkeypatch.setattr(plot, "draw", lambda values, name=name: events.append(name))
    tab.show(changed(timed))
    assert not events
    tab.panel.timer.timeout.connect(lambda: events.append("pause"))
    tab.send(changed(timed, batch_sizes={2: 1}, cost=None))
    assert not events
    tab.wait()
    assert set(events) == {"batch_sizes", "call_time", "pause"}
    assert abs(events.index("batch_sizes") - events.index("call_time")) > 1


def test_a_stream_of_snapshots_starves_no_plot_and_ends_on_the_latest(tab, timed):
    tab.show(timed)
    for count in range(1, 8):
        newer = changed(timed, calls=count, queued=count, batch_sizes={count: 1}, cost=(count, 1))
        tab.send(newer)
        tab.panel.timer.timeout.emit()
    assert tab.plots["call_time"].formula.text().endswith(" 1 s per block")
    tab.wait()
    assert tab.plots["call_time"].formula.text() == "7 s overhead + 1 s per block"
    assert (tab.rows()[1][1], tab.details()["Queued"], len(tab.bars("batch_sizes"))) == (
        "7",
        "7",
        1,
    )


def test_a_hidden_tab_rests_and_catches_up_when_shown(tab, snapshot):
    tab.send(changed(snapshot, dropped=1))
    tab.area.hide()
    assert not tab.panel.timer.isActive()
    tab.send(changed(snapshot, dropped=1234))
    assert not tab.panel.timer.isActive()
    tab.area.show()
    tab.wait()
    assert tab.details()["Dropped"] == "1,234"


def test_the_plots_follow_the_theme(tab, timed):
    def colours(plot):
        image = plot.view.grab().toImage()
        return {image.pixelColor(x, y).name() for x in range(WIDTH) for y in (1, 8, 40)}

    tab.show(timed)
    assert colours(tab.plots["batch_sizes"]) >= {"#23242b", "#56b4e9"}
    tab.set_theme("light")
    tab.wait()
    assert colours(tab.plots["batch_sizes"]) >= {"#ebe7e6", "#0072b2"}
    for plot in tab.plots.values():
        assert not colours(plot) & {"#23242b", "#56b4e9"}
        assert {axis.textPen().color().name() for axis in plot.axes.values()} == {"#1e1e21"}


def test_a_theme_change_after_the_dock_has_closed_is_harmless(tab, snapshot):
    tab.show(snapshot)
    tab.panel.deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    tab.set_theme("light")
    assert len(tab.viewer.events.theme.callbacks) == len(ViewerModel().events.theme.callbacks)


def test_the_mouse_passes_through_the_plots_to_the_scroll_area(tab, timed):
    tab.show(timed)
    for plot in tab.plots.values():
        assert tab.panel.childAt(plot.view.mapTo(tab.panel, QPoint(100, 8))) is plot
    for widget in (tab.panel.table.viewport(), *tab.plots.values()):
        at, none = QPointF(100, 8), (Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
        wheel = QWheelEvent(at, at, QPoint(), QPoint(0, -120), *none, Qt.ScrollPhase(0), False)
        QApplication.sendEvent(widget, wheel)
        assert not wheel.isAccepted()


def test_large_numbers_and_long_names_are_not_clipped_and_widen_nothing(tab, timed):
    tab.show(timed)
    sizes = tab.panel.minimumSizeHint(), tab.panel.sizeHint()
    large = changed(
        timed,
        **dict.fromkeys(("calls", "blocks", "unwanted_blocks"), 88_888),
        queued=888_888,
        dropped=888_888_888,
        batch_sizes={1: 1, 1000: 888_887},
        compile_seconds=0.888,
        times=Times(*[88.0] * 4),
        cost=(0.888, 0.888),
        is_cost_declared=True,
    )
    large.stats["long" * 50] = large.stats.pop("probe")
    large.engine = replace(large.engine, held_bytes=888e6, peak_bytes=999e6, budget_bytes=999e6)
    tab.show(large)
    assert (tab.panel.minimumSizeHint(), tab.panel.sizeHint()) == sizes
    assert sizes[1].width() <= WIDTH
    assert (tab.details()["Queued"], tab.details()["Dropped"]) == ("889k", "888.9M")
    for label in tab.panel.findChildren(QLabel):
        assert not label.isVisible() or label.sizeHint().width() <= label.width(), label.text()
    for name, plot in tab.plots.items():
        for side in plot.axes:
            assert tab.labels(name, side) == [text for _, text in plot.scales[side].ticks]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row) for row in csv.reader(file)]


def test_the_csv_holds_every_plot_of_every_stage(tab, timed, tmp_path):
    timed.stats["=µ, 2"] = timed.stats.pop("source")
    tab.show(timed)
    tab.save(tmp_path / "run")
    assert tab.panel.saved.text() == "Saved run.csv"
    assert (tmp_path / "run.csv").read_bytes().startswith(b"\xef\xbb\xbfstage,")
    header, *rows = read_table(tmp_path / "run.csv")
    assert header == ("stage", "plot", "quantity", "batch_size", "time_s", "value", "unit")
    assert [",".join(row[1:]) for row in rows if row[0] == "probe"] == [
        "summary,calls,,,4,calls",
        "summary,batch,,,2.5,blocks/call",
        "summary,time,,,0.2404,s",
        "summary,blocks,,,10,blocks",
        "summary,queued,,,0,blocks",
        "summary,dropped,,,0,blocks",
        "summary,failed,,,0,blocks",
        "summary,halo,,,10,%",
        "summary,padding,,,0,%",
        "summary,compiling,,,0,s",
        "summary,out_of_view,,,0,blocks",
        "summary,saved,,,0.125,s",
        "batch_sizes,calls,1,,2,calls",
        "batch_sizes,calls,4,,2,calls",
        "time_split,queue,,,0.1,s/call",
        "time_split,input,,,0.01,s/call",
        "time_split,compute,,,0.05,s/call",
        "time_split,output,,,0.0001,s/call",
        "throughput,rate,,-1.5,2,blocks/s",
        "throughput,rate,,-1.0,0,blocks/s",
        "throughput,rate,,-0.5,18,blocks/s",
        "call_time,call,1,,0.04,s",
        "call_time,call,4,,0.075,s",
        "call_time,fitted_overhead,,,0.03,s/call",
        "call_time,fitted_per_block,,,0.01,s/block",
    ]
    assert {row[1] for row in rows if row[0] == "'=µ, 2"} == {"summary", *tab.plots} - {"cache"}
    assert [(row[0], row[5]) for row in rows if row[2] == "saved"] == [
        ("probe", "0.125"),
        ("", "0.125"),
    ]
    cache = {row[2]: int(row[5]) for row in rows if row[:2] == ("", "cache")}
    assert cache == {"held": 8000, "peak": timed.engine.peak_bytes, "budget": 80_000}


def test_a_failed_save_is_explained_until_one_works(tab, snapshot, tmp_path):
    (tmp_path / "lost.csv").symlink_to(tmp_path / "unplugged" / "lost.csv")
    tab.show(snapshot)
    tab.save(tmp_path / "lost.csv")
    assert tab.panel.error.isVisible()
    assert tab.panel.error.text() == "Cannot save lost.csv: No such file or directory."
    tab.save(tmp_path / "kept.csv")
    assert not tab.panel.error.isVisible()


FIRST_SHOWING = """
import sys
from types import SimpleNamespace as Fake
import qtpy
from qtpy.QtWidgets import QApplication
from chunkplan._viewer.widgets.batches_tab import BatchesTab
from chunkplan._viewer.widgets.parts import DockState

app = QApplication([])
panel = BatchesTab(Fake(theme="dark"))
panel.set_state(DockState(None))
assert "pyqtgraph" not in sys.modules
panel.show()
app.processEvents()
assert sys.modules["pyqtgraph"].Qt.QT_LIB == qtpy.API_NAME
"""


def test_pyqtgraph_loads_when_first_shown_with_our_binding_and_exits_quietly(display):
    done = subprocess.run([sys.executable, "-c", FIRST_SHOWING], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
