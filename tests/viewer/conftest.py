"""A real napari window with a real GL canvas. With no display, the tests start Xvfb."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.probes import TIMEOUT


@pytest.fixture(scope="session")
def display():
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        yield
        return
    if shutil.which("Xvfb") is None:
        pytest.fail("there is no display and no Xvfb; run `python dev.py test`")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1600x1000x24", "-noreset"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    os.environ["DISPLAY"] = f":{server.stdout.readline().strip()}"
    server.stdout.close()
    # Qt ends the process if its server goes first, so a watcher stops Xvfb after this one exits.
    watcher = subprocess.Popen(["sh", "-c", f"cat; kill {server.pid}"], stdin=subprocess.PIPE)
    os.dup(watcher.stdin.fileno())
    watcher.stdin.close()
    server.returncode = watcher.returncode = 0
    yield


@pytest.fixture(scope="session")
def qapp_args(display):
    return ["chunkplan-tests"]


@pytest.fixture(params=["sync", "async"])
def slicing(request, monkeypatch):
    from napari.settings import get_settings

    monkeypatch.setattr(get_settings().experimental, "async_", request.param == "async")


@pytest.fixture
def viewer(qtbot, request):
    import napari

    if "slicing" in request.fixturenames:
        request.getfixturevalue("slicing")
    viewer = napari.Viewer()
    viewer.window.resize(1300, 800)
    qtbot.wait(30)
    yield viewer
    viewer.close()
    qtbot.wait(10)


@pytest.fixture
def until(qtbot):
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=2000 * TIMEOUT)


@pytest.fixture
def settle(qtbot, until):
    def wait(view):
        qtbot.wait(20)
        until(lambda: view.done)

    return wait


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    """The notifications shown. A test that expects some must clear them."""
    from napari.utils.notifications import notification_manager

    shown = []
    monkeypatch.setattr(notification_manager, "dispatch", lambda n: shown.append(str(n.message)))
    yield shown
    assert not shown
