"""The longest freeze of the window while the Measure tab works on a million objects.

They are squares in a 4000 x 4000 mask, in a 1366 x 768 window. A freeze is the longest time that
the event loop goes without a turn, napari's painting included.
"""

import numpy as np

import chunkplan as cp
from benchmarks.harness.figure import Figure
from benchmarks.stopwatch import Heartbeat
from chunkplan._viewer import app
from chunkplan._viewer.objects.controller import Scope

SIDE, PITCH, WINDOW = 4000, 4, (1366, 768)
STEPS = 50


def squares():
    image = np.random.default_rng(0).integers(100, 250, (SIDE, SIDE), np.uint8)
    image[::PITCH] = image[:, ::PITCH] = 0
    return image


def actions(window, folder):
    """Yields the name of each action, which it does when it is resumed."""
    tab = window.widget.measure_tab
    controller, camera = tab.controller, window.viewer.scene.camera
    yield "Measuring and showing"
    tab.job.start_button.click()
    yield "Scrolling"
    assert len(controller.table) == (SIDE // PITCH) ** 2
    bar = tab.table.verticalScrollBar()
    for step in range(STEPS + 1):
        bar.setValue(bar.maximum() * step // STEPS)
        app.pause(10)
    yield "Sorting"
    for column in ("intensity_mean", "intensity_mean", "centroid-x"):
        tab.table.column_chosen.emit(column)
        app.wait_until(lambda: not controller.is_busy)
    yield "A histogram"
    controller.choose(column="intensity_mean")
    yield "Colouring"
    tab.colour_box.click()
    yield "Points"
    tab.points_box.click()
    yield "Panning with both"
    for _ in range(STEPS):
        camera.center = np.add(camera.center, (0, 0, 10 / camera.zoom))
        app.pause(30)
    yield "Going to a row"
    controller.go_to(len(controller.table) // 2)
    for suffix in ("csv", "parquet"):
        yield f"Saving as {suffix}"
        controller.save(folder / f"objects.{suffix}")


def run(folder):
    figures = []
    with cp.Engine("cpu") as engine:
        chain = [cp.ops.Threshold(50), cp.ops.Label()]
        window = app.App(cp.Pipeline(squares(), chain, engine=engine))
        window.viewer.window.resize(*WINDOW)
        window.view.overlay = False
        tabs, tab = window.widget.tabs, window.widget.measure_tab
        tab.controller.choices.scope = Scope.WHOLE
        tabs.setCurrentIndex([tabs.tabText(at) for at in range(tabs.count())].index(tab.title))
        window.settle()
        app.wait_until(tab.job.start_button.isEnabled)
        script = actions(window, folder)
        name = next(script)
        while name is not None:
            heartbeat = Heartbeat()
            following = next(script, None)
            app.wait_until(lambda: not tab.controller.is_busy and window.view.done)
            app.pause(200)
            heartbeat.stop()
            figures.append(
                Figure(f"{name}: longest freeze", [1000 * heartbeat.longest_seconds], " ms")
            )
            name = following
        window.close()
    return figures
