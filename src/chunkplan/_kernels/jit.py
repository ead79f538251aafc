"""Compile a function with numba: free of the GIL, and kept on disk."""

from __future__ import annotations

from typing import Any

import numba

from chunkplan._kernels.compiled import Kernel, kernel_for


def launch(function: Kernel, *arguments: Any) -> None:
    """Run `function`, compiled for these arguments. Arrays must be C-contiguous."""
    variant = tuple(
        (a.dtype, a.ndim, a.flags.writeable) if hasattr(a, "flags") else type(a) for a in arguments
    )
    kernel_for((function, variant), lambda: _compile(function, arguments))(*arguments)


def _compile(function: Kernel, arguments: tuple[Any, ...]) -> Kernel:
    signature = tuple(map(numba.typeof, arguments))
    options = {"nogil": True, "error_model": "numpy"}
    try:
        kernel: Kernel = numba.njit(signature, cache=True, **options)(function)
    except Exception:
        # A damaged or unwritable cache raises anything; a fault in the kernel raises again.
        kernel = numba.njit(signature, **options)(function)
    return kernel
