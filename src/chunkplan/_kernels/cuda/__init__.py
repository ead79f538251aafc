"""Render a program's passes as CUDA kernels."""

from chunkplan._kernels.cuda.source import ENTRY, OPTIONS, c_type, cuda_source

__all__ = ["ENTRY", "OPTIONS", "c_type", "cuda_source"]
