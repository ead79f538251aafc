"""A script that starts work with no end, says so, and is then ended.

Its arguments are `script` or `window`, how it ends, a folder, a URL, and the names of the work.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import chunkplan as cp
from chunkplan._kernels import cache
from chunkplan._kernels.cpu import build
from chunkplan._schedule import driver

_HUNG_SECONDS = 120

place, ending, folder, url, *works = sys.argv[1:]
calls = dict.fromkeys(works, 0)
engine = cp.Engine("cpu", workers=4)
volume = cp.open(np.broadcast_to(np.uint8(7), (512, 512)), chunks=(256, 256))


def endless(work):
    class Endless(cp.Op):
        name = work.replace(" ", "_")
        slots = 1

        def apply(self, block):
            calls[work] += 1
            while work == "deaf op" or not cp.cancelled():
                ndimage.gaussian_filter(block, 1)
                time.sleep(0.01)
            raise cp.Cancelled

    return Endless()


def pipeline_for(work):
    if work == "read":
        return cp.Pipeline(url, engine=engine)
    # numba compiles a warp, which takes far longer than any filter.
    op = cp.ops.Warp(None, [[1, 0, 0.5], [0, 1, 0]]) if work == "compile" else endless(work)
    return cp.Pipeline(volume, [op], engine=engine)


def has_begun(work):
    if work == "read":
        return Path(folder, "asked").exists()
    if work == "compile" and place == "script":
        return cache._compiling.locked()
    if work == "compile":
        if build._child is not None:
            # So that it never finishes.
            os.kill(build._child.pid, signal.SIGSTOP)
        return build._child is not None
    return calls[work] > 0


def announce():
    while not all(map(has_begun, works)):
        time.sleep(0.005)
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    print("busy", flush=True)


def in_a_script():
    announcer = threading.Thread(target=announce, daemon=True)
    announcer.start()
    pipelines = {work: pipeline_for(work) for work in works}
    requests = [each.request() for work, each in pipelines.items() if work != "export"]
    if "export" in works:
        # Its endless op would hold it in the check for seams, before it has begun to write.
        cp.export(pipelines["export"], Path(folder, "out.ome.zarr"), verify_chunks=0)
    if ending == "interrupt":
        requests[0].result()
    announcer.join()


def in_a_window():
    import napari
    from qtpy.QtCore import QTimer

    from chunkplan._export.options import Options
    from chunkplan._viewer.app import add_widget, wait_until
    from chunkplan._viewer.export import ExportRequest, ExportTask
    from chunkplan._viewer.napari_private import qt_window

    viewer = napari.Viewer()
    add_widget(viewer)
    for work in works:
        if work == "export":
            out = Path(folder, "out.ome.zarr")
            ExportTask(ExportRequest(pipeline_for(work), out, Options(verify_chunks=0)), viewer)
        else:
            cp.show(pipeline_for(work), viewer).overlay = True
        wait_until(partial(has_begun, work))
    if ending == "return":
        announce()
        return
    QTimer.singleShot(0, announce)
    if ending == "close":
        QTimer.singleShot(0, qt_window(viewer).close)
    napari.run()


if "deaf op" not in works:
    # All else can be stopped, so a wait for this deadline shows as a hang.
    driver._CLOSE_SECONDS = 3600
faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
# A test run in the background would have it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    if place == "script":
        in_a_script()
    else:
        in_a_window()
except KeyboardInterrupt:
    sys.exit(130)
