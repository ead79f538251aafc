"""The GUI thread during pans and slider steps of the demo, with overlay and widget on.

Our share is the wall time in our handlers, and in all that they call in napari, while the
workers compete for the cores and the GIL. A whole paint is reported apart.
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
from chunkplan._viewer import app, demo
from chunkplan._viewer.live_layer import LiveLayer
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.plan_panel import PlanPanel

STEPS = 100
# Everything of ours that Qt or napari calls on the GUI thread. A slice is napari's code around
# ours, and is counted whole, with its hand-over to the canvas, for the image and the overlay.
OURS = [
    (View, "_tick"),
    (View, "_on_survey"),
    (View, "_on_camera_moved"),
    (PlanPanel, "set_survey"),
    (LiveLayer, "_on_draw"),
    (Image, "set_view_slice"),
    (Image, "_refresh_sync"),
]


class Stopwatch:
    def __init__(self):
        self.seconds, self._depth = [], 0

    def around(self, function):
        @functools.wraps(function)
        def timed(*arguments, **options):
            if self._depth or threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            self._depth, start = 1, time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self._depth = 0
                self.seconds.append(time.perf_counter() - start)

        return timed


def run(folder):
    ours, painting, figures = Stopwatch(), Stopwatch(), []
    with ExitStack() as patches:
        for watch, cls, name in [
            *((ours, *each) for each in OURS),
            (painting, NapariSceneCanvas, "draw_visual"),
        ]:
            patches.enter_context(mock.patch.object(cls, name, watch.around(getattr(cls, name))))
        window = app.App(demo.demo_pipeline())
        demo.present(window.view, window.viewer)
        window.settle()
        dims = window.viewer.dims
        steps = {
            "pan": lambda: window.pan(pixels=60),
            "slider step": lambda: dims.set_current_step(0, dims.current_step[0] + 1),
        }
        for name, step in steps.items():
            shares, longest = [], 0.0
            painting.seconds.clear()
            for _ in range(STEPS):
                ours.seconds.clear()
                step()
                app.pause(milliseconds=33)
                shares.append(1000 * sum(ours.seconds))
                longest = max(longest, 1000 * max(ours.seconds))
            window.settle()
            figures += [
                Figure(f"our share of a {name}, median", np.median(shares), " ms", at_most=16),
                Figure(f"our share of a {name}, 95th percentile", np.percentile(shares, 95), " ms"),
                Figure(f"our longest handler during a {name}", longest, " ms"),
                Figure("one whole paint, median", 1000 * np.median(painting.seconds), " ms"),
            ]
        window.close()
    return figures
