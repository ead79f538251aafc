import hashlib
import sys
import threading
import time

import pytest

from benchmarks.harness.gil import seconds_with_gil


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's timers")
def test_it_tells_python_from_native_work_on_another_thread():
    def spin(seconds, step):
        start = time.thread_time()
        while time.thread_time() - start < seconds:
            step()

    def work():
        data = bytes(2**22)
        native = threading.Thread(target=spin, args=(0.9, lambda: hashlib.sha256(data)))
        native.start()
        spin(0.3, lambda: sum(range(10_000)))
        native.join()

    assert 0.15 < seconds_with_gil(work) < 0.6
