"""`chunkplan demo` in a process of its own, timed from the moment that its window is shown.

The first pixels are those of the first paint of the canvas with an exact chunk of the result at
full resolution, so a preview does not count. The view is complete at the first paint that is exact
all over, once the dock and the overlay are there too.
"""

import json
import sys
import time

import napari.qt
import napari.window
from qtpy.QtCore import QTimer

from chunkplan._cli import demo

MAX_SECONDS = 300
RESULT = "nuclei"
found = {}


def show_and_watch(window, show=napari.window.Window.show, **options):
    shown_at = time.perf_counter()
    show(window, **options)
    app, has_exact_chunk = napari.qt.get_qapp(), False

    def on_sliced():
        nonlocal has_exact_chunk
        viewport = the_view().live.screen.viewport
        has_exact_chunk = bool(viewport and viewport.frame.level == 0 and viewport.frame.samples)

    def on_painted():
        if not has_exact_chunk:
            return
        seconds, view = time.perf_counter() - shown_at, the_view()
        found.setdefault("first_seconds", seconds)
        if view.overlay and view.live.is_done and not view.live.screen.viewport.frame.failed:
            found.setdefault("complete_seconds", seconds)
            QTimer.singleShot(0, app.quit)

    def on_inserted(event):
        if event.value.name == RESULT:
            event.value.events.set_data.connect(on_sliced)

    window._qt_viewer.viewer.layers.events.inserted.connect(on_inserted)
    window._qt_viewer.canvas.native.frameSwapped.connect(on_painted)
    QTimer.singleShot(1000 * MAX_SECONDS, app.quit)


def the_view():
    from chunkplan._viewer.view import every_view

    return next(view for view in every_view() if view.pipeline.name == RESULT)


napari.window.Window.show = show_and_watch
demo()
if "complete_seconds" not in found:
    sys.exit(f"the demo's view was not complete after {MAX_SECONDS} s")
print(json.dumps(found))
