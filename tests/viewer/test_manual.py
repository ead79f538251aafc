"""The manual's examples that open a window, and the public surface of a view."""

import napari
import pytest

from chunkplan._viewer.view import View, views_in
from tests.support import manual, surface


@pytest.fixture
def shown(monkeypatch, tmp_path, _frozen_imports, no_prefetch, until):
    """In place of the event loop, wait for the picture and close the window. It gets the plans."""
    plans = []

    def look_and_close():
        viewer = napari.current_viewer()
        try:
            for view in views_in(viewer):
                until(lambda view=view: view.plan and view.plan.stages[-1].held)
                plans.append(view.plan)
        finally:
            viewer.close()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(napari, "run", look_and_close)
    return plans


@pytest.mark.parametrize("code", manual.scripts(with_window=True))
def test_a_script_shows_its_result(code, shown):
    manual.write_files_named_in(code)
    manual.run_script(code)
    assert len(shown) == 1


@pytest.mark.parametrize("arguments", manual.commands(with_window=True))
def test_a_command_shows_its_result(arguments, shown, run):
    manual.write_files_named_in(" ".join(arguments))
    status, _, error = run(*arguments)
    # The demo shows its result over the raw volume.
    assert (status, len(shown)) == (0, 2 if arguments[-1] == "demo" else 1), error


def test_the_members_of_a_view_are_those_pinned():
    assert surface.lines_of("View", surface.members(View)) == surface.pinned(r"View\.")
