"""A real napari window with a real GL canvas."""

import gc

import pytest

from chunkplan import ChunkplanError
from chunkplan._viewer.app import check_display
from tests.support.probes import TIMEOUT


def pytest_itemcollected(item):
    """A test drives the widget if it has a user, or Qt with no window."""
    used = set(item.fixturenames)
    if "[async" in item.name:
        # How napari slices is nothing to do with the binding.
        return
    if "user" in used or ("qtbot" in used and not used & {"viewer", "_frozen_imports"}):
        item.add_marker("widget")


@pytest.fixture(scope="session")
def display():
    """Qt would abort the whole run."""
    try:
        check_display()
    except ChunkplanError as error:
        pytest.fail(f"{error}, or run `python dev.py test`", pytrace=False)


@pytest.fixture(scope="session")
def qapp_args(display):
    return ["chunkplan-tests"]


@pytest.fixture(params=["sync", "async"])
def slicing(request, monkeypatch):
    from napari.settings import get_settings

    monkeypatch.setattr(get_settings().experimental, "async_", request.param == "async")


@pytest.fixture(scope="session")
def _frozen_imports(qapp):
    """napari collects garbage whenever a layer goes, which is slow with all that is imported."""
    import napari

    napari.Viewer().close()
    yield
    gc.unfreeze()


@pytest.fixture
def viewer(qtbot, request, _frozen_imports):
    import napari

    if "slicing" in request.fixturenames:
        request.getfixturevalue("slicing")
    # Each time, for what the last test imported and cached.
    gc.collect()
    gc.freeze()
    viewer = napari.Viewer()
    viewer.window.resize(1300, 800)
    qtbot.wait(30)
    yield viewer
    viewer.close()
    qtbot.wait(10)


@pytest.fixture
def no_prefetch():
    """For counting the work that a view itself asks for."""
    from chunkplan._viewer.preferences import Preferences, remember

    remember(Preferences(prefetch=False))


@pytest.fixture(autouse=True)
def _no_op_check(monkeypatch):
    """It would call an op at times that no test chooses."""
    monkeypatch.setattr("chunkplan._viewer.op_check.INTERVAL_MILLISECONDS", 10**9)


@pytest.fixture(autouse=True)
def _no_question(monkeypatch):
    """On a busy machine, any zoomed-out view would stop and ask."""
    monkeypatch.setattr("chunkplan._viewer.screen.ASK_AFTER_SECONDS", 3600)


@pytest.fixture
def until(qtbot):
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=1000 * TIMEOUT)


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


@pytest.fixture
def user(viewer, qtbot, until, settle):
    from tests.viewer.user import User

    return User(viewer, qtbot, until, settle)
