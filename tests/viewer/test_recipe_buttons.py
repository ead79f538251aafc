"""Load, Save and Copy Python, and a recipe that is dropped on the window."""

import threading

import numpy as np
import pytest
import tifffile
from qtpy.QtWidgets import QApplication

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline import open as open_module
from chunkplan._pipeline import recipe
from chunkplan._viewer.reader import read_layers
from chunkplan._viewer.view import views_in
from chunkplan._viewer.widgets.draft import load_recipe
from tests.support.canvas import shown
from tests.support.probes import Gate, probe
from tests.support.reference import noise

DATA = noise((90, 100))
STEPS = (ops.Threshold(50), ops.Invert(), ops.Threshold(1))


@pytest.fixture
def image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DATA)
    return tmp_path / "a.tif"


def spy_on_threads(monkeypatch, owner, name):
    threads, real = [], getattr(owner, name)

    def spy(*arguments, **options):
        threads.append(threading.current_thread())
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, spy)
    return threads


def text(label):
    return label.text().replace("\N{ZERO WIDTH SPACE}", "")


def test_every_step_is_saved_and_loads_onto_another_layer(
    viewer, engine, user, image, tmp_path, monkeypatch
):
    spies = [spy_on_threads(monkeypatch, recipe, name) for name in ("save", "read")]
    cp.show(cp.Pipeline(image, STEPS, padding="zero", engine=engine), viewer)
    user.wait()
    toolbar = user.editor.toolbar
    user.click(user.cards[1].enable_box)
    user.click(user.cards[0].view_button)
    user.answer(toolbar.save_button, tmp_path / "mine")
    assert text(toolbar.note) == "Saved mine.yaml"
    user.click(toolbar.copy_button)
    exec(QApplication.clipboard().text(), script := {})
    assert script["pipeline"].ops == STEPS[::2]

    viewer.add_image(DATA[::-1], name="other")
    user.choose(user.editor.header.chooser, "other")
    user.answer(toolbar.load_button, tmp_path / "mine.yaml")
    view = user.widget.view
    assert [card.enable_box.isChecked() for card in user.cards] == [True, False, True]
    assert (user.ops, view.pipeline.padding) == (STEPS[::2], "zero")
    np.testing.assert_array_equal(shown(view)[0], DATA[::-1] >= 50)
    user.click(toolbar.source_button)
    np.testing.assert_array_equal(shown(user.widget.view)[0], DATA >= 50)
    assert len(user.cards) == len(views_in(viewer)) == 3

    user.choose(user.editor.header.chooser, "other")
    user.answer(toolbar.save_button, tmp_path / "bare.yaml")
    assert "without its source" in text(toolbar.note)
    assert not recipe.from_text(
        (tmp_path / "bare.yaml").read_text(), tmp_path, cp.Pipeline
    ).has_source
    user.click(toolbar.undo_button)
    assert (user.ops, view.pipeline.padding, toolbar.note.isVisible()) == ((), "edge", False)
    assert all(threads and threading.main_thread() not in threads for threads in spies)


def test_what_cannot_be_saved_or_loaded_says_why(viewer, engine, user, tmp_path):
    toolbar, path = user.editor.toolbar, tmp_path / "r.yaml"
    assert not toolbar.save_button.isEnabled()
    path.write_text("version: 1\nops:\n  - threshold: {low: 50}\n")
    user.answer(toolbar.load_button, path)
    assert "names no source" in text(toolbar.error)

    view = cp.show(cp.Pipeline(DATA, [STEPS[0], probe(Gate())], engine=engine), viewer)
    user.wait()
    good = view.pipeline
    path.write_text("version: 1\nops:\n  - threshold: {low: 50}\n  - gaussian: {sigma: -1}\n")
    user.answer(toolbar.load_button, path)
    assert "line 4" in text(toolbar.error)
    assert "not negative" in text(toolbar.error)
    assert (view.pipeline, len(user.cards)) == (good, 2)

    user.answer(toolbar.save_button, tmp_path / "new.yaml")
    assert [card.error.isVisible() for card in user.cards] == [False, True]
    assert text(user.cards[1].error) == recipe.why_unsaveable(good.ops[1])
    assert not (tmp_path / "new.yaml").exists()
    user.fill(0, "low", "dark")
    for button in (toolbar.copy_button, toolbar.save_button):
        user.click(button)
        assert "first put right" in text(toolbar.error)
    assert QApplication.activeModalWidget() is None


def test_a_recipe_opens_its_own_source(viewer, user, image, tmp_path, monkeypatch):
    path = tmp_path / "r.yaml"
    tifffile.imwrite(tmp_path / "b.tif", DATA)
    steps = "[mask: {mask: b.tif, enabled: false}, threshold: {low: 50}]"
    path.write_text(f"version: 1\nsource: {image.name}\nops: {steps}\n")
    user.answer(user.editor.toolbar.load_button, path)
    viewer.open(path, plugin="napari-chunkplan")
    user.enter(user.editor.source_panel.address, str(path))
    assert [view.pipeline.ops for view in views_in(viewer)] == [STEPS[:1]] * 3
    np.testing.assert_array_equal(shown(user.widget.view)[0], DATA >= 50)

    threads = spy_on_threads(monkeypatch, open_module, "open_with")
    user.click(user.cards[0].enable_box)
    assert len(user.ops) == 2
    assert len(threads) == 1
    assert threads[0] is not threading.main_thread()


def test_with_no_window_a_recipe_is_a_dask_layer(image, tmp_path):
    cp.Pipeline(image, STEPS[:1]).save(tmp_path / "r.yaml")
    ((levels, _, kind),) = read_layers(str(tmp_path / "r.yaml"))
    assert kind == "labels"
    np.testing.assert_array_equal(levels[0], DATA >= 50)


@pytest.mark.parametrize(
    ("chunks", "kept"), [([1, 2, 4, 4], (1, 2, 4, 4)), ([2, 4, 4], (2, 4, 4)), ([4, 4], None)]
)
def test_a_recipe_s_chunks_are_kept_if_they_suit_the_axes(engine, tmp_path, chunks, kept):
    (path := tmp_path / "steps.yaml").write_text(f"version: 1\nchunks: {chunks}\n")
    bare = cp.Pipeline(cp.open(np.zeros((2, 4, 8, 8)), "tzyx"), engine=engine)
    assert load_recipe(str(path), bare).draft.chunks == kept


def test_a_recipe_on_the_next_file_reads_the_same_channels_of_that(viewer, user, tmp_path):
    new, path = noise((2, 90, 100), seed=1).astype(np.float32), tmp_path / "r.yaml"
    tifffile.imwrite(tmp_path / "new.tif", new, imagej=True, metadata={"axes": "CYX"})
    source = "version: 1\nsource: {path: old.tif, channel: 1}\n"
    names = [each.name for each in viewer.open(tmp_path / "new.tif", plugin="napari-chunkplan")]
    unmixing = "[subtract: {other: {path: old.tif, channel: 0}}]"
    for chosen, steps, expected in [
        (0, "[scale: 2]", 2 * new[0]),
        (0, unmixing, new[1] - new[0]),
        (1, unmixing, new[1] - new[0]),
    ]:
        path.write_text(f"{source}ops: {steps}")
        user.choose(user.editor.header.chooser, names[chosen])
        user.answer(user.editor.toolbar.load_button, path)
        np.testing.assert_array_equal(user.widget.view.layers[0].data[0], expected)
        assert len(user.cards) == 1
