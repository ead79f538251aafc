"""The Engine tab, with real engines and no napari window."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QLabel

import chunkplan as cp
from chunkplan._devices.cuda_session import Gpu
from chunkplan._viewer.preferences import Preferences, remember, remembered, viewer_engine
from chunkplan._viewer.widgets import engine_tab
from chunkplan._viewer.widgets.parts import DockState


class Tab:
    def __init__(self, engine, qtbot, until):
        self.panel, self._qtbot, self._until = engine_tab.EngineTab(), qtbot, until
        self.panel.resize(264, 540)
        qtbot.addWidget(self.panel)
        self.panel.show()
        self.panel.set_state(DockState(engine))

    def send_snapshot(self, engine):
        self.panel.set_state(DockState(engine, snapshot=SimpleNamespace(engine=engine.stats())))

    def wait(self):
        self._until(lambda: not self.panel.changes)

    def type(self, text):
        self.panel.memory_field.selectAll()
        self._qtbot.keyClicks(self.panel.memory_field, text)

    def enter(self, text):
        self.type(text)
        self._qtbot.keyClick(self.panel.memory_field, Qt.Key.Key_Return)

    def step(self, key):
        self._qtbot.keyClick(self.panel.device_chooser, key)

    def click_prefetch(self):
        box = self.panel.prefetch_box
        self._qtbot.mouseClick(box, Qt.MouseButton.LeftButton, pos=QPoint(8, box.height() // 2))

    def devices(self):
        chooser = self.panel.device_chooser
        return [chooser.itemText(number) for number in range(chooser.count())]

    def text(self):
        return "\n".join(
            each.text() for each in self.panel.findChildren(QLabel) if each.isVisible()
        )


@pytest.fixture
def recomputed(monkeypatch):
    """The engines whose views have been told to start again."""
    engines = []
    monkeypatch.setattr(engine_tab, "recompute", engines.append)
    return engines


@pytest.fixture
def open_tab(qtbot, until, machine):
    # They live until Qt deletes them, as they would in a dock.
    tabs = []
    return lambda engine: tabs.append(Tab(engine, qtbot, until)) or tabs[-1]


def test_it_shows_the_engine_as_it_is_and_remembers_nothing_unasked(
    open_tab, make_engine, config_folder, qtbot
):
    tab = open_tab(make_engine(memory="1.25GB"))
    assert tab.panel.device_chooser.currentText() == "CPU"
    assert tab.panel.memory_field.text() == "1.25 GB"
    assert "In use: CPU" in tab.text()
    assert "16 GB of RAM" in tab.text()
    qtbot.keyClick(tab.panel.memory_field, Qt.Key.Key_Return)
    assert not tab.panel.changes
    assert not config_folder.exists()


def test_a_smaller_budget_frees_memory_and_is_remembered(open_tab, engine, recomputed):
    data = np.ones((10, 1000, 1000), np.uint8)
    p = cp.Pipeline(cp.open(data, chunks=(1, 1000, 1000)), [], engine=engine)
    p.read()
    tab = open_tab(engine)
    tab.send_snapshot(engine)
    assert "Held now: 10 MB" in tab.text()
    tab.enter("3mb")
    tab.wait()
    assert engine.stats().held_bytes <= engine.stats().budget_bytes == 3_000_000
    assert (tab.panel.memory_field.text(), recomputed) == ("3 MB", [engine])
    assert remembered() == Preferences(memory=3_000_000)
    assert np.array_equal(p.read(), data)


def test_a_budget_above_the_ram_is_refused(open_tab, engine):
    tab = open_tab(engine)
    for gigabytes in (16, 17):
        tab.enter(f"{gigabytes} GB")
        tab.wait()
        assert engine.stats().budget_bytes == remembered().memory == 16 * 10**9
        assert ("more than the 16 GB that this machine has" in tab.text()) == (gigabytes == 17)


def test_a_bad_budget_is_explained_and_changes_nothing(open_tab, engine, recomputed):
    tab = open_tab(engine)
    width = tab.panel.minimumSizeHint().width()
    advice = dict.fromkeys(("lots", "8", "-1 GB", "1,5 GB", " "), "with its unit")
    for text, words in (advice | dict.fromkeys(("5 kB", "1e30 GB"), "from 1 MB to")).items():
        tab.enter(text)
        tab.wait()
        assert words in tab.text()
        assert "stays at 4 GB" in tab.text()
        assert tab.panel.memory_field.text() == text
    assert (engine.stats().budget_bytes, recomputed) == (4 * 10**9, [])
    assert (remembered(), tab.panel.minimumSizeHint().width()) == (Preferences(), width)
    tab.enter("4 GB")
    tab.wait()
    assert not tab.panel.memory_error.isVisible()


def test_a_snapshot_leaves_typing_alone_and_another_engine_does_not(open_tab, engine, make_engine):
    tab = open_tab(engine)
    tab.type("12")
    tab.send_snapshot(engine)
    assert tab.panel.memory_field.text() == "12"
    tab.send_snapshot(make_engine(memory="500MB"))
    assert tab.panel.memory_field.text() == "500 MB"


def test_changes_are_applied_in_order_off_the_gui_thread(open_tab, engine, gate, monkeypatch):
    configure = engine.backend.configure
    monkeypatch.setattr(
        engine.backend, "configure", lambda **new: (gate.enter(new), configure(**new))
    )
    tab = open_tab(engine)
    tab.enter("1 GB")
    tab.step(Qt.Key.Key_Up)
    tab.enter("2 GB")
    gate.wait_for_calls(1)
    assert "Switching" in tab.text()
    assert (remembered(), tab.panel.device_chooser.currentText()) == (Preferences(), "Automatic")
    gate.open()
    tab.wait()
    assert gate.calls == [{"memory": 10**9}, {"device": "auto"}, {"memory": 2 * 10**9}]
    assert threading.current_thread() not in gate.threads
    assert (remembered().memory, tab.panel.memory_field.text()) == (2 * 10**9, "2 GB")


def test_gpus_are_listed_off_the_gui_thread_and_can_be_chosen(
    open_tab, emulated_gpu, engine, until, monkeypatch
):
    # The real probe compiles a kernel, which takes the stand-in seconds.
    monkeypatch.setattr(Gpu, "probe", lambda gpu: None)
    threads = set()
    runtime = emulated_gpu.cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: threads.add(threading.get_ident()) or 2)
    tab = open_tab(engine)
    until(lambda: len(tab.devices()) > 2)
    assert tab.devices() == ["Automatic", "CPU", "GPU 0: Emulated GPU", "GPU 1: Emulated GPU"]
    tab.step(Qt.Key.Key_Down)
    tab.wait()
    assert engine.device == remembered().device == "cuda:0"
    assert "In use: Emulated GPU (cuda:0)" in tab.text()
    tab.step(Qt.Key.Key_Up)
    tab.wait()
    assert engine.device == remembered().device == "cpu"
    assert threading.get_ident() not in threads


def test_a_gpu_that_does_not_work_is_explained_and_not_remembered(
    open_tab, recomputed, emulated_gpu, engine, until, monkeypatch
):
    monkeypatch.setattr(Gpu, "probe", lambda gpu: 1 / 0)
    tab = open_tab(engine)
    until(lambda: len(tab.devices()) > 2)
    tab.step(Qt.Key.Key_Down)
    tab.wait()
    assert "Not changed: CUDA does not work" in tab.text()
    assert (tab.panel.device_chooser.currentText(), engine.device) == ("CPU", "cpu")
    assert (remembered(), recomputed) == (Preferences(), [])


def test_the_end_of_a_search_for_a_gpu_shows_with_no_snapshot(
    open_tab, emulated_gpu, make_engine, gate, until, monkeypatch
):
    monkeypatch.setattr(Gpu, "probe", lambda gpu: (gate.enter(None), 1 / 0))
    tab = open_tab(make_engine("auto"))
    assert "looking for a GPU" in tab.text()
    gate.open()
    until(lambda: "In use: CPU" in tab.text())
    assert "computing on the CPU" in tab.panel.notices.text()


def test_remembered_settings_show_once_they_have_been_applied(
    open_tab, recomputed, engine, gate, until, monkeypatch
):
    configure = engine.backend.configure
    monkeypatch.setattr(
        engine.backend, "configure", lambda **new: (gate.enter(new), configure(**new))
    )
    monkeypatch.setattr("chunkplan._pipeline.engine._default", engine)
    remember(Preferences(memory=7 * 10**9))
    tab = open_tab(viewer_engine())
    gate.open()
    until(lambda: recomputed)
    assert tab.panel.memory_field.text() == "7 GB"


def test_prefetch_is_announced_and_remembered(open_tab, engine, monkeypatch):
    tab, announced = open_tab(engine), []
    view = SimpleNamespace(set_prefetching=announced.append)
    monkeypatch.setattr(engine_tab, "every_view", lambda: [view])
    tab.click_prefetch()
    assert (announced, remembered()) == ([False], Preferences(prefetch=False))
    assert not open_tab(engine).panel.prefetch_box.isChecked()


def test_a_setting_that_cannot_be_saved_still_takes_effect(open_tab, engine, config_folder):
    config_folder.parent.mkdir(exist_ok=True)
    config_folder.write_text("a file where the folder should be")
    tab = open_tab(engine)
    tab.enter("1 GB")
    tab.wait()
    assert engine.stats().budget_bytes == 10**9
    assert "lasts until you quit: cannot write" in tab.text()
