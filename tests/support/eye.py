"""A `Screen` driven as napari drives it, with no Qt."""

import threading

import numpy as np

from chunkplan._grid.box import points
from chunkplan._pipeline.dask_array import display_slicer
from chunkplan._pipeline.window import Window
from chunkplan._viewer.screen import Screen
from tests.support.probes import TIMEOUT, wait_until


class Eye:
    def __init__(self, pipeline):
        self.pipeline, self.changes, self.prefetch_changes = pipeline, [], []
        self.screen = Screen(
            lambda: self.changes.append(None), lambda: self.prefetch_changes.append(None)
        )

    def look(self, *key, level=0, shown=2):
        """The last axes are displayed. True if all of it was held already."""
        info = self.pipeline.info(level)
        window = Window(self.pipeline, level, info.dtype, tuple(map(range, info.shape)))
        window, axes = window.narrowed(key), tuple(range(len(info.shape)))[-shown:]
        stage, box = self.pipeline.stage_for(level, window.box)
        with self.pipeline.engine.backend._driver.inspect() as state:
            was_held = state.held(stage).keys() >= set(points(stage.covering(box)))
        with self.screen.slicing(axes):
            np.asarray(display_slicer.get()(window))
        if shown == 2:
            scales = np.floor_divide(self.pipeline.info().shape, info.shape).tolist()
            ends = {a: (box.start[a] * scales[a], (box.stop[a] - 1) * scales[a]) for a in axes}
            self.screen.look_at(ends)
        return was_held

    def visit(self, *key, **options):
        """Look, and stay until all is computed."""
        was_held = self.look(*key, **options)
        self.rest()
        return was_held

    def rest(self):
        self.catch_up()
        wait_until(lambda: self.screen.is_complete and not self.screen.is_prefetching)
        assert self.screen.problem is None

    def catch_up(self):
        """Until the screen has told the engine all that it wants."""
        done = threading.Event()
        self.screen._tasks.run(done.set)
        assert done.wait(TIMEOUT)

    @property
    def pixels(self):
        return self.screen.viewport.frame.pixels
