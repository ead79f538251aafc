"""Get a CPU kernel from the disk, or else from the compiler."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from importlib import metadata, resources
from typing import TYPE_CHECKING

from chunkplan._digest import digest
from chunkplan._kernels import cache
from chunkplan._kernels.cpu import child
from chunkplan._kernels.render import lowered
from chunkplan._kernels.template import Template

if TYPE_CHECKING:
    from chunkplan._kernels.cpu.machine import Kernel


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
    if needs_child and (code := child.object_code(source)) is not None:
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
