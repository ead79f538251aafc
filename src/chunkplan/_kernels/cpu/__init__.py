"""Kernels for the CPU: rendered for numba, compiled to machine code and loaded."""
