"""Get a CPU kernel from the disk, or else from the compiler, which may be a child process."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from importlib import metadata, resources
from typing import TYPE_CHECKING

from chunkplan._digest import digest
from chunkplan._errors import Cancelled
from chunkplan._kernels import cache
from chunkplan._kernels.program import Template
from chunkplan._kernels.render import lowered

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel

# --- A child process that compiles.
#
# numba holds the GIL while it works, and a GUI thread would queue for it at every call into Qt.

_MAX_SECONDS = 120
_child: subprocess.Popen[bytes] | None = None
_is_dismissed = False


def compile_in_child(source: str) -> bytes | None:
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
    deadline = threading.Timer(_MAX_SECONDS, child.kill)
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
    child = _child
    _child = None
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


# --- Get a CPU kernel from the disk, or else from the compiler.


def build(template: Template) -> Kernel:
    root = lowered(template.root)

    def object_code() -> bytes:
        from chunkplan._kernels.cpu.machine import assembled
        from chunkplan._kernels.cpu.render import llvm_source

        return assembled(llvm_source(template, root))

    return _loaded((template.key, root.digest), object_code)


def sweep() -> Kernel:
    def object_code() -> bytes:
        from chunkplan._kernels.cpu.machine import assembled
        from chunkplan._kernels.cpu.sweep import llvm_source

        return assembled(llvm_source())

    return cache.kernel_for("sweep", lambda: _loaded("sweep", object_code))


def hand_written(module: str, *variant: str | bool) -> Kernel:
    """The function ``run`` of a module in this package, or its ``run_for(*variant)``, by numba."""
    run = f"run_for{variant!r}" if variant else "run"
    source = f"from {__package__} import {module}\nrun = {module}.{run}\n"
    return cache.kernel_for(source, lambda: _loaded(source, lambda: _by_numba(source)))


def _loaded(source: object, object_code: Callable[[], bytes]) -> Kernel:
    from chunkplan._kernels.cpu.machine import Kernel

    key = (source, _toolchain())
    if (code := cache.load(key)) is None:
        with cache.compiling():
            code = object_code()
        cache.store(key, code)
    return Kernel(code)


def _by_numba(source: str) -> bytes:
    needs_child = cache.spares_interpreter.is_set() or "NUMBA_DISABLE_JIT" in os.environ
    if needs_child and (code := compile_in_child(source)) is not None:
        return code
    from chunkplan._kernels.cpu.compiler import object_code

    return object_code(source)


@functools.cache
def _toolchain() -> object:
    """All that decides a kernel's machine code, besides its source."""
    from chunkplan._kernels.cpu.machine import missing_functions, processor

    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    files.append(resources.files("chunkplan._kernels") / "render.py")
    support = [file.read_bytes() for file in files if file.name.endswith(".py")]
    versions = [metadata.version(name) for name in ("numba", "llvmlite")]
    return digest(processor(), sorted(missing_functions()), versions, support)
