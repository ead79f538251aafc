"""A scripted minute of panning, zooming and scrolling, against a dask-image layer.

Both show a 3D Gaussian (sigma 2, truncate 3) of one zarr pyramid in a 1366 x 768 window, with
async slicing off. Our share of a frame is our handlers with all that they call in napari, our part
of each slice, and the updating and painting of plots and bars. Qt's own painting of labels and
backgrounds counts only towards a freeze.
"""

import itertools
import math
import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import dask.array as da
import napari
import numpy as np
from dask_image.ndfilters import gaussian_filter
from pyqtgraph import GraphicsView

import chunkplan as cp
from benchmarks import volumes
from benchmarks.harness import paired
from benchmarks.harness.figure import Figure
from benchmarks.stopwatch import Heartbeat, Stopwatch
from chunkplan._pipeline.dask_array import LazyArray
from chunkplan._viewer import app
from chunkplan._viewer.inspector import RefreshTimer
from chunkplan._viewer.live_layers import LiveLayer
from chunkplan._viewer.screen import StandIn
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.batches_tab import BatchesTab
from chunkplan._viewer.widgets.dock import ChunkplanWidget
from chunkplan._viewer.widgets.parts import ElidedLabel
from chunkplan._viewer.widgets.plan_tab import StageGraph, StateBar

SHAPE, LEVELS, WINDOW = (256, 2048, 2048), 3, (1366, 768)
SECONDS, FRAMES_PER_SECOND, IDLE_SECONDS = 60, 30, 10
# One turn of the script.
PAIRED_SECONDS = 10
PAN_PIXELS, FRAMES_PER_PLANE, PLANES = 12, 4, 40
# A scroll is steady once it has a direction.
FIRST_STEPS = 3
OURS = [
    (RefreshTimer, "_on_tick"),
    (RefreshTimer, "_on_delivery"),
    (View, "_on_camera_moved"),
    (LiveLayer, "_on_draw"),
    (LiveLayer, "_on_sliced"),
    (LiveLayer, "_around_slice"),
    (LazyArray, "__getitem__"),
    (StandIn, "__getitem__"),
    (StandIn, "__array__"),
    (ChunkplanWidget, "_poll"),
    (BatchesTab, "_draw_next"),
    *((cls, "paintEvent") for cls in (GraphicsView, ElidedLabel, StageGraph, StateBar)),
]


def script(viewer):
    """Yields once a frame: the number of a scroll's step, if it has just made one."""
    camera, dims = viewer.scene.camera, viewer.dims
    for turn in itertools.count():
        heading = 2 * math.pi * turn / 3
        for _ in range(2 * FRAMES_PER_SECOND):
            move = np.array([0, math.sin(heading), math.cos(heading)]) * PAN_PIXELS / camera.zoom
            camera.center = tuple(camera.center + move)
            yield None
        for factor in (1 / 4, 4):
            for _ in range(FRAMES_PER_SECOND):
                camera.zoom *= factor ** (1 / FRAMES_PER_SECOND)
                yield None
        for step in range(PLANES):
            dims.set_current_step(0, dims.current_step[0] + 1)
            yield step
            yield from [None] * (FRAMES_PER_PLANE - 1)


def start(viewer):
    viewer.window.resize(*WINDOW)
    app.pause(200)
    viewer.dims.set_current_step(0, 5)
    viewer.scene.camera.center, viewer.scene.camera.zoom = (0, 700, 700), 1


def play(viewer, after_each=lambda step: None, seconds=SECONDS):
    """Returns the longest freeze, in seconds."""
    heartbeat, end = Heartbeat(), time.perf_counter() + seconds
    due = time.perf_counter()
    for step in script(viewer):
        after_each(step)
        due = max(due + 1 / FRAMES_PER_SECOND, time.perf_counter())
        app.pause(max(round(1000 * (due - time.perf_counter())), 1))
        if time.perf_counter() > end:
            break
    heartbeat.stop()
    return heartbeat.longest_seconds


@contextmanager
def our_window(image):
    with cp.Engine("cpu") as engine:
        window = app.App(cp.Pipeline(image, [cp.ops.Gaussian(2, truncate=3)], engine=engine))
        start(window.viewer)
        window.settle()
        yield window
        window.close()


def our_share(image, tab):
    with ExitStack() as patches:
        watch, laps, held = Stopwatch(OURS, patches), [], []
        window = patches.enter_context(our_window(image))
        screen = window.view.live.screen
        tabs = window.widget.tabs
        tabs.setCurrentIndex([tabs.tabText(at) for at in range(tabs.count())].index(tab))
        window.settle()
        watch.lap_milliseconds()

        def after_each(step):
            laps.append(watch.lap_milliseconds())
            if step is not None and step >= FIRST_STEPS:
                assert screen.viewport.frame.box.start[0] == window.viewer.dims.current_step[0]
                held.append(screen.is_complete)

        freeze = play(window.viewer, after_each)
        window.settle()
        app.wait_until(lambda: not screen.is_prefetching)
        app.pause(5000)
        before = time.process_time()
        app.pause(1000 * IDLE_SECONDS)
        idle = (time.process_time() - before) / IDLE_SECONDS
    return [
        Figure(f"{tab} tab: our share of a frame, median", [np.median(laps)], " ms"),
        Figure(f"{tab} tab: its 99th percentile", [np.percentile(laps, 99)], " ms", under=16),
        Figure(f"{tab} tab: longest freeze", [1000 * freeze], " ms"),
        Figure(f"{tab} tab: scroll steps already held", [100 * np.mean(held)], "%", at_least=90),
        Figure(f"{tab} tab: of a core when idle", [100 * idle], "%", under=1),
    ]


def our_freeze(image):
    with our_window(image) as window:
        return play(window.viewer, seconds=PAIRED_SECONDS)


def dask_image_levels(arrays):
    sigmas = [(2, 2 / 2**level, 2 / 2**level) for level in range(LEVELS)]
    return [
        gaussian_filter(da.from_zarr(array).astype("f4"), sigma, truncate=3, mode="nearest")
        for array, sigma in zip(arrays, sigmas, strict=True)
    ]


def dask_image_freeze(levels):
    viewer = napari.Viewer()
    viewer.add_image(levels, contrast_limits=(0, 255))
    app.add_widget(viewer)
    start(viewer)
    app.pause(500)
    freeze = play(viewer, seconds=PAIRED_SECONDS)
    viewer.close()
    return freeze


def seconds_to_set_up():
    """Two ops on a petabyte, with the overlay on, until the window is free again."""
    viewer, voxels = napari.Viewer(), np.broadcast_to(np.uint8(7), (10**5,) * 3)
    app.pause(200)
    with cp.Engine("cpu") as engine:
        begun, chain = time.perf_counter(), [cp.ops.Gaussian(1), cp.ops.Threshold(3)]
        view = cp.show(cp.Pipeline(cp.open(voxels, chunks=64), chain, engine=engine), viewer)
        view.overlay, viewer.scene.camera.zoom = True, min(viewer.canvas.size) / 64
        app.pause(1)
        seconds = time.perf_counter() - begun
        viewer.close()
    return seconds


def write_pyramid(folder):
    if not folder.exists():
        voxels = volumes.nuclei(SHAPE)
        for level in range(LEVELS):
            volumes.create(folder / str(level), voxels.shape)[:] = voxels
            voxels = voxels[:, ::2, ::2]
    return volumes.as_image(folder, [(1, 2**i, 2**i) for i in range(LEVELS)])


def freezes(image):
    levels = dask_image_levels([f"{image}/{level}" for level in range(LEVELS)])
    what, box = "Longest freeze, shorter than a dask-image layer's", np.s_[5:6, 600:800, 600:800]
    own = cp.Pipeline(image, [cp.ops.Gaussian(2, truncate=3)]).read(0, box)
    paired.check_outputs(what, paired.close_to(1e-3), levels[0][box].compute(), own)
    theirs, ours = partial(dask_image_freeze, levels), partial(our_freeze, image)
    return paired.ratio(what, theirs, ours, paired.FEW_BLOCKS, at_least=20)


def run(folder):
    image = write_pyramid(folder / "pyramid.zarr")
    with mock.patch.dict(os.environ, CHUNKPLAN_CONFIG_DIR=str(folder)):
        for tab in ("Batches", "Plan"):
            yield from our_share(image, tab)
        yield freezes(image)
        seconds = [seconds_to_set_up() for _ in range(3)]
        yield Figure("Showing a volume of 100,000³ voxels", seconds, " s", under=1)
