"""Kernels for the CPU: rendered as LLVM IR or written for numba, compiled and loaded."""
