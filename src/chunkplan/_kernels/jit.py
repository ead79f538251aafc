"""Compile a function with numba: free of the GIL, and kept on disk."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from types import FunctionType
from typing import Any

import numba
from numba.core import event

from chunkplan._kernels import compiled
from chunkplan._kernels.compiled import Kernel

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_CHILD = "from chunkplan._kernels.jit import _compile_for_parent as run; run()"
_CHILD_SECONDS = 120


def launch(function: Kernel, *arguments: Any) -> None:
    """Run `function`, compiled for these arguments. Arrays must be C-contiguous."""
    variant: tuple[object, ...] = tuple(
        (a.dtype, a.ndim, a.flags.writeable) if hasattr(a, "flags") else type(a) for a in arguments
    )
    kernel = compiled.kernel_for(
        (function, variant), lambda: _build(function, tuple(map(numba.typeof, arguments)))
    )
    kernel(*arguments)


def _build(function: Kernel, signature: tuple[Any, ...]) -> Kernel:
    try:
        if compiled.spares_interpreter.is_set():
            with contextlib.suppress(_NotOnDisk):
                return _load(function, signature)
            _compile_in_child(function, signature)
        return _cached(_variant(function, signature), signature)
    except Exception:
        # A damaged or unwritable cache raises anything; a fault in the kernel raises again.
        kernel: Kernel = numba.njit(signature, **_OPTIONS)(function)
        return kernel


def _variant(function: Kernel, signature: tuple[Any, ...]) -> Kernel:
    """A copy with cache files of its own. Processes that share an index can mix its entries up."""
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)
    types = "_".join("".join(filter(str.isalnum, str(each))) for each in signature)
    copy.__qualname__ = f"{function.__name__}_{types.replace('array', '')}"
    return copy


def _cached(variant: Kernel, signature: tuple[Any, ...]) -> Kernel:
    kernel: Kernel = numba.njit(signature, cache=True, **_OPTIONS)(variant)
    return kernel


class _NotOnDisk(Exception):
    pass


class _RefuseToCompile(event.Listener):  # type: ignore[misc]
    def __init__(self, variant: Kernel) -> None:
        self._variant = variant

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func is self._variant:
            raise _NotOnDisk

    def on_end(self, ended: Any) -> None:
        pass


def _load(function: Kernel, signature: tuple[Any, ...]) -> Kernel:
    variant = _variant(function, signature)
    with event.install_listener("numba:compile", _RefuseToCompile(variant)):
        return _cached(variant, signature)


def _compile_in_child(function: Kernel, signature: tuple[Any, ...]) -> None:
    """Fill the cache on disk. If that fails, the caller compiles for itself."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=pickle.dumps((function, signature)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            capture_output=True,
            timeout=_CHILD_SECONDS,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )


def _compile_for_parent() -> None:
    function, signature = pickle.load(sys.stdin.buffer)
    _cached(_variant(function, signature), signature)
