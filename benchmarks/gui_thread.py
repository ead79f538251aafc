"""The GUI thread during pans and slider steps of the demo, with overlay and widget on.

Times are wall times, summed from one step to the next, while the workers compete for the cores
and the GIL. Our share is our handlers with all that they call in napari, such as refreshes and
overlay redraws, and our part of each slice that napari starts. The rest of such a slice is what
any layer costs; it is added in a figure of its own. Painting is reported apart.
"""

import functools
import threading
import time
from contextlib import ExitStack
from unittest import mock

import numpy as np
from napari._vispy.canvas import NapariSceneCanvas
from napari.layers import Image

from benchmarks.measure import Figure
from chunkplan._pipeline.dask_array import LazyArray
from chunkplan._viewer import app, demo, screen
from chunkplan._viewer.live_layer import LiveLayer
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.plan_panel import PlanPanel

STEPS = 150
PAN_PIXELS = 60
OURS = [
    (View, "_tick"),
    (View, "_on_survey"),
    (View, "_on_camera_moved"),
    (PlanPanel, "set_survey"),
    (LiveLayer, "_on_draw"),
    (LiveLayer, "_around_slice"),
    (LazyArray, "__getitem__"),
    (screen._StandIn, "__getitem__"),
    (screen._StandIn, "__array__"),
]
SLICING = [(Image, "_slice_dims"), (Image, "refresh")]
PAINTING = [(NapariSceneCanvas, "draw_visual")]


class Stopwatch:
    """Times the outermost calls of some methods on the GUI thread."""

    def __init__(self, methods, patches):
        self._seconds, self._is_inside = 0.0, False
        for cls, name in methods:
            patches.enter_context(mock.patch.object(cls, name, self._around(getattr(cls, name))))

    def lap_milliseconds(self):
        seconds, self._seconds = self._seconds, 0.0
        return 1000 * seconds

    def _around(self, function):
        @functools.wraps(function)
        def timed(*arguments, **options):
            if self._is_inside or threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            self._is_inside, start = True, time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self._is_inside = False
                self._seconds += time.perf_counter() - start

        return timed


def run(folder):
    figures = []
    with ExitStack() as patches:
        watches = [Stopwatch(each, patches) for each in (OURS, OURS + SLICING, PAINTING)]
        window = app.App(demo.demo_pipeline())
        demo.present(window.view, window.viewer)
        window.pan(pixels=-STEPS * PAN_PIXELS / 2)
        dims = window.viewer.dims
        steps = {
            "pan": lambda: window.pan(pixels=PAN_PIXELS),
            "slider step": lambda: dims.set_current_step(0, dims.current_step[0] + 1),
        }
        for name, step in steps.items():
            window.settle()
            laps = []
            for _ in range(STEPS + 1):
                laps.append([watch.lap_milliseconds() for watch in watches])
                step()
                app.pause(milliseconds=33)
            assert len(window.view.plan.stages[-1].asked) > 40, "the view has left the volume"
            ours, with_slicing, painting = np.transpose(laps[1:])
            figures += [
                Figure(f"{name}: our share, median", np.median(ours), " ms", at_most=16),
                Figure(f"{name}: our share, 95th percentile", np.percentile(ours, 95), " ms"),
                Figure(f"{name}: with napari's slicing, median", np.median(with_slicing), " ms"),
                Figure(f"{name}: painting, median", np.median(painting), " ms"),
            ]
        window.close()
    return figures
