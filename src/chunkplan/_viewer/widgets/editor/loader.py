"""Read the files of ops, such as a model's weights or a further input, off the GUI thread."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from qtpy.QtCore import QObject

from chunkplan._graph.op import Op
from chunkplan._pipeline.binding import Inputs
from chunkplan._pipeline.derived import name_in
from chunkplan._viewer.widgets.background import in_background


class Loader(QObject):
    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.pending: object = None

    def load(self, ops: Sequence[Op], inputs: Inputs | None, then: Callable[[], None]) -> None:
        """Only the latest `then` is called. While it runs, what was read is still kept.

        Further inputs are opened into `inputs`, where an edit of their pipeline finds them.
        """
        self.pending = None
        targets = (getattr(op, name) for op in ops for name in op._inputs)
        files = [
            each for each in targets if isinstance(each, str | os.PathLike) and not name_in(each)
        ]
        unopened = [each for each in files if inputs and inputs.known(each) is None]
        if not unopened and all(type(op)._loaded is Op._loaded for op in ops):
            then()
            return

        def read() -> list[object]:
            opened = [inputs.open(each) for each in unopened if inputs]
            return [*opened, *(op._loaded("cpu") for op in ops)]

        # Making the pipeline meets any error again, and reports it.
        def on_done(kept: object) -> None:
            if self.pending is then:
                self.pending = None
                then()

        self.pending = then
        in_background(self, read, on_done)
