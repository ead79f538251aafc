"""Turn source into an object file, with numba. Run as a script, it serves a parent process."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from typing import Any

import llvmlite.binding as llvm
import numba

from chunkplan._kernels.cpu.machine import ENTRY, target_machine
from chunkplan._kernels.ir import C_FUNCTIONS

# An idle compiler holds a few hundred MB, and a new one takes a second to start.
_IDLE_SECONDS = 120
# With no wrappers and no allocation, a kernel needs neither Python nor numba's runtime.
_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_C_LIBRARY = {*C_FUNCTIONS, "fmod", "ldexp", "exp10", "sqrt"}


def object_code(source: str) -> bytes:
    """`source` defines ``run``, of four integers. The result needs the C library and no more."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<kernel>", "exec"), names)
    signature = (numba.int64,) * 4
    kernel = numba.njit(signature, **_OPTIONS)(names["run"])
    module = llvm.parse_assembly(kernel.inspect_llvm(signature))
    for each in module.functions:
        if each.name == kernel.overloads[signature].fndesc.llvm_func_name:
            each.name = ENTRY
        elif not each.is_declaration:
            each.linkage = "internal"
        elif not (each.name.startswith("llvm.") or {each.name, each.name[:-1]} & _C_LIBRARY):
            # Loading it would leave the call dangling, and crash.
            raise RuntimeError(f"numba {numba.__version__} made a kernel that calls {each.name}")
    return bytes(target_machine().emit_object(module))


def _serve() -> None:
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must not end up among the replies.
    os.dup2(2, 1)
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        try:
            source = pickle.load(requests)
        except EOFError:
            os._exit(0)
        finally:
            idle.cancel()
        pickle.dump(object_code(source), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
