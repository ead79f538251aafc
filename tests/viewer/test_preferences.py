"""The remembered settings, and the engine that the viewer gets from them."""

import json
import threading

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._devices.cuda_session import Gpu
from chunkplan._pipeline.engine import default_engine
from chunkplan._viewer import preferences
from chunkplan._viewer.preferences import Preferences, remember, remembered, viewer_engine

CHOSEN = Preferences("cuda:1", 8_000_000_000, False)


@pytest.fixture
def file(config_folder):
    config_folder.mkdir(parents=True)
    return config_folder / "preferences.json"


@pytest.fixture
def shared(machine, make_engine, monkeypatch):
    """A shared engine that no viewer has asked for yet."""
    # The real probe compiles a kernel, which takes the stand-in for a GPU seconds.
    monkeypatch.setattr(Gpu, "probe", lambda gpu: None)
    monkeypatch.setattr("chunkplan._pipeline.engine._default", make_engine("auto"))
    return default_engine()


def settled_engine():
    preferences.wait_for_preferences(engine := viewer_engine())
    return engine


def test_they_come_back_from_a_versioned_file(config_folder):
    assert remembered() == Preferences("auto", None, True)
    assert remember(CHOSEN) is None
    (file,) = config_folder.iterdir()
    stored = {"version": 1, "device": "cuda:1", "memory": 8_000_000_000, "prefetch": False}
    assert json.loads(file.read_text()) == stored
    assert remembered() == CHOSEN
    file.write_text(json.dumps(stored | {"device": "cpu"}))
    assert remembered().device == "cpu"


def test_the_file_is_in_the_users_config_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("CHUNKPLAN_CONFIG_DIR")
    monkeypatch.setattr("platformdirs.user_config_dir", lambda name, **_: str(tmp_path / name))
    remember(CHOSEN)
    assert (tmp_path / "chunkplan" / "preferences.json").exists()


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "dev', b"\xff\x00\xfe", b"[1]", b"[" * 10**5, b'{"device": "cpu"}'],
    ids=["empty", "cut short", "binary", "a list", "deeply nested", "no version"],
)
def test_a_broken_file_gives_the_defaults_and_is_replaced(file, content):
    file.write_bytes(content)
    assert remembered() == Preferences()
    assert remember(CHOSEN) is None
    assert remembered() == CHOSEN


@pytest.mark.parametrize(
    ("name", "value"),
    [("device", "tpu"), ("device", 0), ("memory", 8), ("memory", "lots"), ("prefetch", "no")],
)
def test_one_bad_value_does_not_lose_the_others(file, name, value):
    file.write_text(json.dumps({"version": 1, **vars(CHOSEN), name: value}))
    assert vars(remembered()) == vars(CHOSEN) | {name: getattr(Preferences(), name)}


def test_a_newer_file_is_neither_used_nor_overwritten(file):
    file.write_text(content := '{"version": 2, "device": "cpu"}')
    assert remembered() == Preferences()
    assert "newer" in remember(CHOSEN)
    assert (file.read_text(), remembered()) == (content, CHOSEN)


def test_a_write_that_fails_half_way_leaves_the_old_file_whole(file, monkeypatch):
    def fill_disk(path, text, **options):
        path.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    remember(Preferences("cpu"))
    before = file.read_bytes()
    monkeypatch.setattr(type(file), "write_text", fill_disk)
    assert "No space left" in remember(CHOSEN)
    assert [each.read_bytes() for each in file.parent.iterdir()] == [before]
    assert remembered() == CHOSEN


def test_only_a_viewer_applies_them_and_only_once(shared):
    remember(Preferences("cpu", 123_000_000))
    assert cp.Pipeline(np.zeros(4), []).engine.stats().budget_bytes == 4_000_000_000
    assert settled_engine() is shared
    assert (shared.stats().budget_bytes, shared.backend.settings.wanted_device) == (
        123_000_000,
        "cpu",
    )
    remember(Preferences("cpu", 456_000_000))
    assert settled_engine().stats().budget_bytes == 123_000_000


def test_a_budget_remembered_on_a_larger_machine_gives_a_notice_and_the_default(shared):
    remember(Preferences(memory=10**12))
    stats = settled_engine().stats()
    assert stats.budget_bytes == 4_000_000_000
    assert "more than the 16 GB that this machine has" in stats.notices[-1]


def test_a_remembered_gpu_starts_without_holding_up_the_viewer(
    emulated_gpu, gate, monkeypatch, shared
):
    shared.backend.resources.device.wait()
    configure = shared.backend.configure
    monkeypatch.setattr(
        shared.backend, "configure", lambda **new: (gate.enter(new), configure(**new))
    )
    remember(Preferences("cuda:0"))
    assert preferences.is_taking_preferences(viewer_engine())
    gate.open()
    assert settled_engine().backend.settings.wanted_device == shared.device == "cuda:0"
    assert threading.current_thread() not in gate.threads


def test_a_gpu_that_has_gone_gives_a_notice_and_is_still_remembered(emulated_gpu, shared):
    remember(CHOSEN)
    stats = settled_engine().stats()
    assert (shared.backend.settings.wanted_device, stats.budget_bytes) == ("auto", CHOSEN.memory)
    (notice,) = stats.notices
    assert notice.startswith("The remembered device, cuda:1, cannot be used")
    assert remembered() == CHOSEN
