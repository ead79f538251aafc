"""NVRTC alone, which needs no GPU and no driver."""

import ctypes
import functools
import importlib.util
from pathlib import Path

from chunkplan._kernels.cuda import OPTIONS

CUPY_OPTIONS = ("--std=c++17", "-ftz=true")
# Unused variables are harmless in generated code.
_CHECKS = ("--ptxas-options=-v", "--diag-suppress=177,550")


@functools.cache
def library():
    """None if it is not installed."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else []
    found = [file for root in roots for file in Path(root).rglob("libnvrtc.so.*")]
    if not found:
        return None
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[0]))


def compiled(source, architecture="sm_90", options=OPTIONS):
    """The status, the log and the PTX."""
    nvrtc, program = library(), ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)
    options = [*CUPY_OPTIONS, *options, *_CHECKS, f"-arch={architecture}"]
    array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), array)
    texts = []
    for what in ("ProgramLog", "PTX"):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        texts.append(text.value.decode())
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, *texts


@functools.cache
def quickly():
    """Options that skip most optimisation, if this release has them."""
    options = ("--Ofast-compile=max",)
    return options if compiled("", options=options)[0] == 0 else ()
