import gc
import weakref

import numpy as np

from chunkplan._viewer import inspector


class Knot:
    def __init__(self):
        self.own, self.voxels = self, np.zeros(3)


def test_full_collections_wait_for_a_rest_and_then_happen(qapp, qtbot, until, monkeypatch):
    monkeypatch.setattr(inspector, "_REST_SECONDS", 0.03)
    monkeypatch.setattr(inspector, "_COLLECT_EVERY_SECONDS", 0)
    until(lambda: inspector.put_off_full_collections.__self__._threshold is None)
    before, knot = gc.get_threshold(), Knot()
    gc.collect()
    old, own = weakref.ref(knot), inspector._Collector()
    gc.set_threshold(700, 10, 7)
    try:
        own.put_off()
        del knot
        assert gc.get_threshold()[2] > 10**6
        until(lambda: old() is None)
        assert gc.get_threshold()[2] == 7
    finally:
        gc.set_threshold(*before)
