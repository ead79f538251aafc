"""This processor, and making and loading machine code for it. It needs llvmlite, but not numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm

from chunkplan._kernels.ir import C_FUNCTIONS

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


def register_bytes() -> int:
    return 64 if "+avx512f" in processor()[2].split(",") else 32


@functools.cache
def missing_functions() -> frozenset[str]:
    """Those of the C library that a kernel may want, and that this process does not have."""
    # LLVM looks among the process's own symbols only once it has an engine.
    llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine()).close()
    names = (name + suffix for name in (*C_FUNCTIONS, "fmod") for suffix in ("", "f"))
    return frozenset(name for name in names if not llvm.address_of_symbol(name))


def target_machine() -> Any:
    triple, model, features = processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(model, features, opt=3, codemodel="jitdefault", jit=True)


def assembled(source: str) -> bytes:
    """The object file for LLVM IR. LLVM works with the GIL released."""
    machine = target_machine()
    with llvm.parse_assembly(source, llvm.create_context()) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        _free(manager)
        return bytes(machine.emit_object(module))


def _free(manager: Any) -> None:
    """In llvmlite the method that would is hidden behind an empty one, which leaks 60 kB."""
    if dispose := getattr(super(llvm.ffi.ObjectRef, manager), "_dispose", None):
        dispose()
        manager.detach()


class Kernel:
    """Machine code that takes four integers. Calling it releases the GIL."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self._entry = _Entry(self.address)

    def run(self, *words: int) -> None:
        """A method, so that the code, which goes with this object, outlasts the call."""
        self._entry(_UNUSED, _UNUSED, *words)
