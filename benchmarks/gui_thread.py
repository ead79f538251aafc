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
from contextlib import ExitStack
from unittest import mock

import dask.array as da
import napari
import numpy as np
import zarr
from dask_image.ndfilters import gaussian_filter
from pyqtgraph import GraphicsView

import chunkplan as cp
from benchmarks import volumes
from benchmarks.measure import Figure
from benchmarks.stopwatch import Heartbeat, Stopwatch
from chunkplan._pipeline.dask_array import LazyArray
from chunkplan._viewer import app
from chunkplan._viewer.live_layer import LiveLayer
from chunkplan._viewer.pulse import Pulse
from chunkplan._viewer.stand_in import StandIn
from chunkplan._viewer.view import View
from chunkplan._viewer.widgets.batches.pacer import Pacer
from chunkplan._viewer.widgets.dock import ChunkplanWidget
from chunkplan._viewer.widgets.parts import ElidedLabel
from chunkplan._viewer.widgets.plan.graph import StageGraph, StateBar

SHAPE, LEVELS, WINDOW = (256, 2048, 2048), 3, (1366, 768)
SECONDS, FRAMES_PER_SECOND, IDLE_SECONDS = 60, 30, 10
PAN_PIXELS, FRAMES_PER_PLANE, PLANES = 12, 4, 40
# A scroll is steady once it has a direction.
FIRST_STEPS = 3
OURS = [
    (Pulse, "_beat"),
    (Pulse, "_on_delivery"),
    (View, "_on_camera_moved"),
    (LiveLayer, "_on_draw"),
    (LiveLayer, "_on_sliced"),
    (LiveLayer, "_around_slice"),
    (LazyArray, "__getitem__"),
    (StandIn, "__getitem__"),
    (StandIn, "__array__"),
    (ChunkplanWidget, "_poll"),
    (Pacer, "_step"),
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


def play(viewer, after_each=lambda step: None):
    """Returns the longest freeze, in seconds."""
    heartbeat, end = Heartbeat(), time.perf_counter() + SECONDS
    due = time.perf_counter()
    for step in script(viewer):
        after_each(step)
        due = max(due + 1 / FRAMES_PER_SECOND, time.perf_counter())
        app.pause(max(round(1000 * (due - time.perf_counter())), 1))
        if time.perf_counter() > end:
            break
    heartbeat.stop()
    return heartbeat.longest_seconds


def ours(image, tab):
    with ExitStack() as patches:
        watch, laps, held = Stopwatch(OURS, patches), [], []
        engine = patches.enter_context(cp.Engine("cpu"))
        pipeline = cp.Pipeline(image, [cp.ops.Gaussian(2, truncate=3)], engine=engine)
        window = app.App(pipeline)
        screen = window.view._live.screen
        window.widget.tabs.setCurrentIndex(list(window.widget._panels).index(tab))
        start(window.viewer)
        window.settle()
        watch.lap_milliseconds()

        def after_each(step):
            laps.append(watch.lap_milliseconds())
            if step is not None and step >= FIRST_STEPS:
                assert screen.target.frame.box.start[0] == window.viewer.dims.current_step[0]
                held.append(screen.is_complete)

        freeze = play(window.viewer, after_each)
        window.settle()
        app.wait_until(lambda: not screen.is_prefetching)
        app.pause(5000)
        before = time.process_time()
        app.pause(1000 * IDLE_SECONDS)
        idle = (time.process_time() - before) / IDLE_SECONDS
        window.close()
    wall, cpu = np.transpose(laps)
    return freeze, [
        Figure(f"{tab} tab: our share of a frame, median", np.median(wall), " ms"),
        Figure("  99th percentile", np.percentile(wall, 99), " ms", at_most=16),
        Figure("  99th percentile of its CPU time", np.percentile(cpu, 99), " ms"),
        Figure("  frames a second", len(laps) / SECONDS, ""),
        Figure("  longest freeze", 1000 * freeze, " ms"),
        Figure(
            f"  of {len(held)} steady scroll steps, held", 100 * np.mean(held), "%", at_least=90
        ),
        Figure("  of a core when idle, napari included", 100 * idle, "%", at_most=1),
    ]


def dask_image(arrays):
    sigmas = [(2, 2 / 2**level, 2 / 2**level) for level in range(LEVELS)]
    levels = [
        gaussian_filter(da.from_zarr(array).astype("f4"), sigma, truncate=3, mode="nearest")
        for array, sigma in zip(arrays, sigmas, strict=True)
    ]
    viewer = napari.Viewer()
    viewer.add_image(levels, contrast_limits=(0, 255))
    app.add_widget(viewer)
    start(viewer)
    app.pause(500)
    freeze = play(viewer)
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
    finest = zarr.open_array(volumes.write_nuclei(folder / "0", SHAPE))
    arrays, voxels = [finest], finest[:]
    for level in range(1, LEVELS):
        voxels = voxels[:, ::2, ::2]
        arrays.append(volumes.create(folder / str(level), voxels.shape))
        arrays[-1][:] = voxels
    return arrays, volumes.as_image(folder, [(1, 2**i, 2**i) for i in range(LEVELS)])


def run(folder):
    arrays, image = write_pyramid(folder / "nuclei.zarr")
    with mock.patch.dict(os.environ, CHUNKPLAN_CONFIG_DIR=str(folder)):
        freezes, figures = zip(*(ours(image, tab) for tab in ("Batches", "Plan")), strict=True)
        theirs, set_up = dask_image(arrays), seconds_to_set_up()
    return [
        *itertools.chain(*figures),
        Figure("dask-image: longest freeze", 1000 * theirs, " ms"),
        Figure("  longer than our longest by", theirs / max(freezes), "x", at_least=20),
        Figure("showing a volume of 100,000^3 voxels", set_up, " s", at_most=1),
    ]
