"""What a process with a window holds."""

import ctypes
import gc
import math
import sys
import threading
from collections import Counter
from typing import NamedTuple

from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

from chunkplan._pipeline.memory import resident_bytes, trim
from chunkplan._viewer.frame import spare_buffers

# The engine starts these as it needs them, and they leave by themselves.
_PASSING = ("chunkplan-worker", "chunkplan-compiler", "chunkplan-timer", "chunkplan-widget")
# Statistics, undo steps and kernels are kept on purpose, each up to a limit of its own.
_REMEMBERED = (
    "chunkplan._schedule.stats.",
    "chunkplan._schedule.costs.",
    "chunkplan._viewer.widgets.draft.",
    "chunkplan._kernels.",
    "chunkplan.ops.",
)
# These hold voxels or threads. Of our other classes, the latest snapshot has a few more or fewer.
_HOLDERS = (".View", ".Screen", ".Frame", ".Pipeline", ".Image", ".Labels", ".Surface", ".Overlay")
_TIMED_CALL = "chunkplan._schedule.stats.TimedCall"
# For what is remembered, and for the caches of napari and of the GL driver.
_SLACK_OBJECTS, _SLACK_ALLOCATED_BYTES = 15_000, 60 * 10**6
# glibc keeps up to 64 MB of free memory for each thread that has worked, even when trimmed.
_SLACK_RESIDENT_BYTES = 250 * 10**6


class Census(NamedTuple):
    resident_bytes: int
    allocated_bytes: int
    objects: Counter
    widgets: Counter
    threads: Counter

    def __str__(self):
        return (
            f"{self.resident_bytes / 1e6:,.0f} MB resident, "
            f"{self.allocated_bytes / 1e6:,.0f} MB allocated, {self.objects.total():,} objects, "
            f"{self.widgets.total():,} widgets, {self.threads.total()} threads"
        )

    def growth_since(self, before):
        """By measure, whatever has not stayed flat."""
        objects = self.objects - before.objects
        resident = self.resident_bytes - before.resident_bytes
        allocated = self.allocated_bytes - before.allocated_bytes
        # Each is kept in a tuple.
        count = self.objects.total() - before.objects.total() - 2 * objects[_TIMED_CALL]
        own = {name: more for name, more in objects.items() if more > _slack_for(name)}
        found = {
            "resident_bytes": resident > _SLACK_RESIDENT_BYTES and resident,
            "allocated_bytes": allocated > _SLACK_ALLOCATED_BYTES and allocated,
            "objects": count > _SLACK_OBJECTS and objects.most_common(10),
            "own objects": own,
            "widgets": self.widgets - before.widgets,
            "threads": self.threads - before.threads,
        }
        return {measure: growth for measure, growth in found.items() if growth}


def take_census(qtbot):
    # What Qt deletes may free Python's objects, and the other way round.
    for _ in range(3):
        qtbot.wait(20)
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        gc.collect()
    # Its two buffers come in two sizes, which would only add noise.
    spare_buffers.clear()
    trim()
    threads = (each for each in threading.enumerate() if each.name not in _PASSING)
    return Census(
        resident_bytes(),
        _allocated_bytes(),
        _by_name(map(type, gc.get_objects())),
        _by_name(map(type, QApplication.allWidgets())),
        Counter(each.name for each in threads),
    )


def _allocated_bytes():
    """What has not been freed, if the C library tells. If not, the resident bytes."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return resident_bytes()
    mallinfo.restype = _Mallinfo
    return mallinfo().hblkhd + mallinfo().uordblks


class _Mallinfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def _slack_for(name):
    if not name.startswith(("chunkplan.", "napari.layers.")) or name.startswith(_REMEMBERED):
        return math.inf
    return 0 if name.endswith(_HOLDERS) else 20


def _by_name(classes):
    names = Counter()
    for cls, count in Counter(classes).items():
        names[f"{cls.__module__}.{cls.__name__}"] += count
    return names
