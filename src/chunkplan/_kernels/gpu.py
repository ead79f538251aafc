"""CUDA source for one kernel and one pair of types."""

from __future__ import annotations

from importlib import resources
from typing import Any

import numpy as np

C_TYPES = {
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "uint64": "unsigned long long",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}


def cuda_source(name: str, voxel: np.dtype[Any], real: np.dtype[Any]) -> str:
    kernels = resources.files("chunkplan._kernels").joinpath("gpu.cu").read_text("utf-8")
    return (
        f"#define KERNEL_{name}\n"
        f"typedef {C_TYPES[voxel.name]} Voxel;\n"
        f"typedef {C_TYPES[real.name]} Real;\n{kernels}"
    )
