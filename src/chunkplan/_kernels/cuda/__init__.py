"""Kernels for CUDA: a program's passes as launches and source, and the hand-written kernels."""

from chunkplan._kernels.cuda.source import ENTRY, OPTIONS, cuda_source

__all__ = ["ENTRY", "OPTIONS", "cuda_source"]
