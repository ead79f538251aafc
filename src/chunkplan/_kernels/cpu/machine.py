"""This processor, and loading machine code for it. It needs llvmlite, but not numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm

ENTRY = "chunkplan_kernel"
# By numba's convention, places for a result and for an exception come first. We use neither.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 4)
_UNUSED = ctypes.pointer(ctypes.c_void_p())


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, the model and the features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with contextlib.suppress(RuntimeError):
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target_machine() -> Any:
    triple, model, features = processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(model, features, opt=3, codemodel="jitdefault", jit=True)


class Kernel:
    """Machine code that takes four integers. Calling it releases the GIL."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self.run = functools.partial(_Entry(self.address), _UNUSED, _UNUSED)
