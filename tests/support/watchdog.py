"""A pytest plugin that ends a test which pytest-timeout cannot, such as one that holds the GIL.

faulthandler's watchdog is a thread in C. It prints every thread's stack and ends the process.
pytest's own `faulthandler_timeout` would give every test the same time, whatever its marker says.
"""

import faulthandler
import os
import sys

import pytest
import pytest_timeout

# pytest-timeout goes first, since it fails only the one test.
PATIENCE = 1.25
_STDERR = pytest.StashKey[int]()
_SECONDS = pytest.StashKey[float]()


def pytest_configure(config):
    # Output is not being captured now, and what is captured would be lost with the process.
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())
    config.add_cleanup(lambda: os.close(config.stash[_STDERR]))
    # xdist would give the test that hung to one new worker after another.
    if getattr(config.option, "maxworkerrestart", "") is None:
        config.option.maxworkerrestart = "0"


def pytest_timeout_set_timer(item, settings):
    item.stash[_SECONDS] = PATIENCE * settings.timeout
    _start(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """pytest stops all timers when a test fails, after which its fixtures may well hang."""
    _start(item)


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()


def _start(item):
    if _SECONDS in item.stash and not pytest_timeout.is_debugging():
        stderr = item.config.stash[_STDERR]
        faulthandler.dump_traceback_later(item.stash[_SECONDS], exit=True, file=stderr)
