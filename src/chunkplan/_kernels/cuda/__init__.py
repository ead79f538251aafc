"""Render a program's passes as CUDA kernels."""

from chunkplan._kernels.cuda.source import ENTRY, OPTIONS, cuda_source
from chunkplan._kernels.cuda.statements import c_type

__all__ = ["ENTRY", "OPTIONS", "c_type", "cuda_source"]
