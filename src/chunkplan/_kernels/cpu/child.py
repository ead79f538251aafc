"""A child process that compiles.

numba holds the GIL while it works, and a GUI thread would queue for it at every call into Qt.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading

from chunkplan._errors import Cancelled

_MOST_SECONDS = 120
_child: subprocess.Popen[bytes] | None = None
_is_dismissed = False


def object_code(source: str) -> bytes | None:
    """None if the child cannot do it. Only one thread may call this at a time."""
    global _child
    # The first try may meet a child that is just leaving, idle.
    for _ in range(1 if _child is None else 2):
        try:
            child = _child = _child or _start()
            if not _is_dismissed:
                return _ask(child, source)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            pass
        _stop()
        if _is_dismissed:
            raise Cancelled("Python is exiting")
    return None


def dismiss() -> None:
    """As Python exits. A compile that is under way raises, and is not tried again."""
    global _is_dismissed
    _is_dismissed = True
    _stop()


def _ask(child: subprocess.Popen[bytes], source: str) -> bytes:
    assert child.stdin is not None
    assert child.stdout is not None
    deadline = threading.Timer(_MOST_SECONDS, child.kill)
    deadline.daemon = True
    deadline.start()
    try:
        pickle.dump(source, child.stdin)
        child.stdin.flush()
        return bytes(pickle.load(child.stdout))
    finally:
        deadline.cancel()


def _start() -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False):
        raise OSError("the executable is an application, not Python")
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "chunkplan._kernels.cpu.compiler"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "NUMBA_DISABLE_JIT": "0"},
        # Ctrl-C would kill it, and this process would then take over the compile.
        process_group=0,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _stop() -> None:
    global _child
    child, _child = _child, None
    if child is not None:
        with contextlib.suppress(OSError), child:
            child.kill()


def _forget() -> None:
    global _child
    if _child is not None:
        # It is the parent's, and polling it here finds that out without a warning.
        _child.poll()
    _child = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
