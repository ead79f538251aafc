"""Get a CPU kernel from the disk, or else from the compiler, which may be a child process.

llvmlite and numba are slow to import, so they are loaded only when a kernel needs them.
"""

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
from typing import TYPE_CHECKING, TypeAlias

from chunkplan._digest import digest
from chunkplan._errors import Cancelled
from chunkplan._kernels import cache
from chunkplan._kernels.program import Template

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel

_Request: TypeAlias = tuple[str, tuple[object, ...]]
"""The arguments of `jit.object_code`."""

_MAX_COMPILE_SECONDS = 120
_child: subprocess.Popen[bytes] | None = None
_is_dismissed = False


def build(template: Template) -> Kernel:
    """Return the kernel of one pass. The caller keeps it in the cache of ready kernels."""
    from chunkplan._kernels.cpu import machine, render

    return _loaded(template.key, lambda: machine.assembled(render.llvm_source(template)))


def sweep() -> Kernel:
    """Return the kernel that follows a `Tiling`'s plan."""

    def object_code() -> bytes:
        from chunkplan._kernels.cpu.machine import assembled
        from chunkplan._kernels.cpu.sweep import llvm_source

        return assembled(llvm_source())

    return cache.kernel_for("sweep", lambda: _loaded("sweep", object_code))


def hand_written(module: str, *variant: str | bool) -> Kernel:
    """Return the ``run`` of a module in this package, or its ``run_for(*variant)``, by numba."""
    request = (f"{__package__}.{module}", variant)
    return cache.kernel_for(request, lambda: _loaded(request, lambda: _by_numba(request)))


def _loaded(name: object, object_code: Callable[[], bytes]) -> Kernel:
    from chunkplan._kernels.cpu.machine import Kernel

    key = (name, _toolchain())
    if (code := cache.load(key)) is None:
        with cache.compiling():
            code = object_code()
        cache.store(key, code)
    return Kernel(code)


@functools.cache
def _toolchain() -> object:
    """Hash all that decides a kernel's machine code, besides its name."""
    from chunkplan._kernels.cpu.machine import missing_functions, processor

    folders = (resources.files(package) for package in ("chunkplan._kernels", __package__))
    files = [file for folder in folders for file in folder.iterdir() if file.name.endswith(".py")]
    versions = [metadata.version(name) for name in ("numba", "llvmlite")]
    sources = sorted(file.read_bytes() for file in files)
    return digest(processor(), sorted(missing_functions()), versions, sources)


def _by_numba(request: _Request) -> bytes:
    # numba holds the GIL while it works, and a GUI thread would queue for it at every call into Qt.
    needs_child = cache.spares_interpreter.is_set() or "NUMBA_DISABLE_JIT" in os.environ
    if needs_child and (code := compile_in_child(request)) is not None:
        return code
    from chunkplan._kernels.cpu import jit

    return jit.object_code(*request)


def compile_in_child(request: _Request) -> bytes | None:
    """Return the object file, or None if the child cannot make it. Calls must take turns."""
    global _child
    # To a forked process the parent's child looks ended too, so they never share its pipes.
    if _child is not None and _child.poll() is not None:
        _stop()
    # The first try may meet a child that is just leaving, idle.
    for _ in range(1 if _child is None else 2):
        try:
            child = _child = _child or _start()
            if not _is_dismissed:
                return _ask(child, request)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            pass
        _stop()
        if _is_dismissed:
            raise Cancelled("Python is exiting")
    return None


def dismiss() -> None:
    """Stop the child as Python exits. A compile that is under way raises `Cancelled`."""
    global _is_dismissed
    _is_dismissed = True
    _stop()


def _ask(child: subprocess.Popen[bytes], request: _Request) -> bytes:
    assert child.stdin is not None
    assert child.stdout is not None
    deadline = threading.Timer(_MAX_COMPILE_SECONDS, child.kill)
    deadline.daemon = True
    deadline.start()
    try:
        pickle.dump(request, child.stdin)
        child.stdin.flush()
        return bytes(pickle.load(child.stdout))
    finally:
        deadline.cancel()


def _start() -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False):
        raise OSError("the executable is an application, not Python")
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__package__}.jit import serve; serve()"],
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
