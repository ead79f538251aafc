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

MOST_SECONDS = 300
found = {}


def show_and_watch(window, show=napari.window.Window.show, **options):
    shown_at = time.perf_counter()
    show(window, **options)
    app, has_exact_chunk = napari.qt.get_qapp(), False

    def on_sliced():
        nonlocal has_exact_chunk
        target = the_view()._live.screen.target
        has_exact_chunk = bool(target and target.frame.level == 0 and target.frame.samples)

    def on_painted():
        if not has_exact_chunk:
            return
        seconds, view = time.perf_counter() - shown_at, the_view()
        found.setdefault("first_seconds", seconds)
        if view.overlay and view._live.is_done and not view._live.screen.target.frame.failed:
            found.setdefault("complete_seconds", seconds)
            QTimer.singleShot(0, app.quit)

    window._qt_viewer.viewer.layers.events.inserted.connect(
        lambda event: event.value.events.set_data.connect(on_sliced) if event.index == 0 else None
    )
    window._qt_viewer.canvas.native.frameSwapped.connect(on_painted)
    QTimer.singleShot(1000 * MOST_SECONDS, app.quit)


def the_view():
    from chunkplan._viewer.view import every_view

    return every_view()[0]


napari.window.Window.show = show_and_watch
demo()
if "complete_seconds" not in found:
    sys.exit(f"the demo's view was not complete after {MOST_SECONDS} s")
print(json.dumps(found))
