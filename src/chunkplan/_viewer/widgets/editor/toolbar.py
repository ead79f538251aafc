"""Undo and redo, and the buttons for recipes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QApplication, QWidget

from chunkplan._errors import ChunkplanError, describe
from chunkplan._pipeline import recipe
from chunkplan._viewer.preferences import viewer_engine
from chunkplan._viewer.widgets.background import in_background
from chunkplan._viewer.widgets.editor import recipes
from chunkplan._viewer.widgets.editor.draft import Session, ops_of
from chunkplan._viewer.widgets.editor.icon_button import IconButton
from chunkplan._viewer.widgets.editor.tuner import Tuner
from chunkplan._viewer.widgets.file_dialogs import ask_for_file, ask_where_to_save
from chunkplan._viewer.widgets.parts import (
    button,
    changing_label,
    column_in,
    error_label,
    row,
    show_message,
)

_KINDS = f"Recipes ({' '.join(f'*{suffix}' for suffix in recipe.SUFFIXES)});;All (*)"


class Toolbar(QWidget):
    def __init__(self, tuner: Tuner) -> None:
        super().__init__()
        self._tuner, self._path = tuner, "recipe.yaml"
        self.errand: object = None
        """The file work under way. An earlier one's outcome is ignored."""
        self._told_of = tuner.draft
        self.undo_button = IconButton("undo", "Undo (Ctrl+Z)")
        self.redo_button = IconButton("redo", "Redo (Ctrl+Shift+Z)")
        self.load_button = button("Load", "Replace these steps with those of a recipe")
        self.save_button = button("Save", "Save all the steps as a YAML recipe")
        self.copy_button = button("Copy Python", "Copy the enabled steps as a script")
        self.source_button = button("Open its own source too", "As a further result")
        self.note, self.error = changing_label(wraps=True), error_label()
        line = row(
            self.undo_button, self.redo_button, self.load_button, self.save_button, self.copy_button
        )
        line.insertStretch(2)
        column = column_in(self, spacing=2)
        column.addLayout(line)
        for widget in (self.note, self.error, self.source_button):
            column.addWidget(widget)
            widget.hide()
        self.undo_button.clicked.connect(tuner.undo)
        self.redo_button.clicked.connect(tuner.redo)
        self.load_button.clicked.connect(self._on_load)
        self.save_button.clicked.connect(self._on_save)
        self.copy_button.clicked.connect(self._on_copy)
        self.source_button.clicked.connect(self._open_own_source)
        tuner.changed.connect(self._show_state)

    def _show_state(self) -> None:
        tuner = self._tuner
        self.undo_button.setEnabled(tuner.session.can_undo)
        self.redo_button.setEnabled(tuner.session.can_redo)
        for each in (self.save_button, self.copy_button):
            each.setEnabled(tuner.outlet.view is not None)
        # Not during a drag, when it would move the slider from under the pointer.
        if tuner.draft is not self._told_of and not tuner.session.is_in_gesture:
            self._tell()

    def _tell(self, note: str = "", error: str = "") -> None:
        self._told_of = self._tuner.draft
        show_message(self.note, note)
        show_message(self.error, error)
        self.source_button.hide()

    def _on_load(self) -> None:
        ask_for_file(self, "Load a recipe", str(Path(self._path).parent), _KINDS, self._load)

    def _on_save(self) -> None:
        if self._is_sound("saved"):
            ask_where_to_save(self, "Save the recipe", Path(self._path), _KINDS, "yaml", self._save)

    def _on_copy(self) -> None:
        view, steps = self._tuner.outlet.view, self._tuner.draft.steps
        ops = ops_of([step for step in steps if step.is_enabled])
        if view is not None and self._is_sound("copied") and ops is not None:
            pipeline = view.pipeline
            self._run(lambda: recipe.as_python(pipeline._with_ops(ops)), self._on_script)

    def _is_sound(self, verb: str) -> bool:
        tuner = self._tuner
        tuner.end_gesture()
        steps = [step for step in tuner.draft.steps if step.is_enabled or verb == "saved"]
        if any(step.is_starting for step in steps):
            self._tell(error=f"Not {verb}: a step is still finding its first values.")
            return False
        if tuner.fault is None and ops_of(steps) is not None:
            return True
        self._tell(error=f"Not {verb}: first put right what is marked below.")
        return False

    def _load(self, path: str) -> None:
        self._path, outlet = path, self._tuner.outlet
        if not outlet.exists:
            self._open_own_source()
            return
        try:
            bare = outlet.pipeline_with([])
        except ChunkplanError as error:
            self._tell(error=str(error))
            return
        on_done = functools.partial(self._on_loaded, self._tuner.session)
        self._run(lambda: recipes.load(path, bare), on_done)

    def _on_loaded(self, session: Session, loaded: recipes.Loaded | recipes.Opened) -> None:
        if session is not self._tuner.session:
            self._tell(error="Not loaded: another layer was chosen meanwhile.")
            return
        if isinstance(loaded, recipes.Opened):
            self._on_opened(loaded)
            return
        self._tuner.commit(loaded.draft)
        self._tell(f"Loaded {Path(self._path).name}")
        self.source_button.setVisible(loaded.has_source)

    def _open_own_source(self) -> None:
        path, engine = self._path, viewer_engine()
        self._run(lambda: recipes.open_recipe(path, engine), self._on_opened)

    def _on_opened(self, opened: recipes.Opened) -> None:
        opened.show(self._tuner.outlet.viewer)
        self._tell()

    def _save(self, path: str) -> None:
        self._path, view, draft = path, self._tuner.outlet.view, self._tuner.draft
        if view is not None:
            pipeline = view.pipeline
            self._run(lambda: recipes.save(path, pipeline, draft), self._on_saved)

    def _on_saved(self, why_no_source: str | None) -> None:
        without = f", without its source: {why_no_source}" if why_no_source else ""
        self._tell(f"Saved {Path(self._path).name}{without}")

    def _on_script(self, script: str) -> None:
        if (clipboard := QApplication.clipboard()) is not None:
            clipboard.setText(script)
            self._tell("Copied to the clipboard")

    def _run(self, work: Callable[[], Any], on_done: Callable[[Any], None]) -> None:
        def finish(outcome: Any) -> None:
            if self.errand is not work:
                return
            self.errand = None
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                on_done(outcome)
            except Exception as error:
                reasons = error.reasons if isinstance(error, recipes.Unsaveable) else {}
                for step, reason in reasons.items():
                    self._tuner.complain(step, reason)
                self._tell(error=describe(error))

        self.errand = work
        self._tell("Working…")
        in_background(self, work, finish)
