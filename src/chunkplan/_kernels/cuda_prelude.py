"""What the hand-written CUDA kernels start with."""

from __future__ import annotations

from collections.abc import Mapping

_SHARED = r"""
typedef long long Word;

#define STRIDED(name, axis, count)                                            \
    for (Word name = (Word)blockIdx.axis * blockDim.axis + threadIdx.axis;    \
         name < (count); name += (Word)gridDim.axis * blockDim.axis)
"""


def prelude(namespace: Mapping[str, object]) -> str:
    """With a module's public constants, so that Python and CUDA agree on a table's layout."""
    names = (name for name in namespace if name.isupper() and not name.startswith("_"))
    return "".join(f"#define {name} {namespace[name]!r}\n" for name in names) + _SHARED
