"""Kernels from text, the same text run as plain Python, and the program of a chain of ops."""

import itertools
import linecache
import math

import numpy as np

import chunkplan as cp

_numbers = itertools.count()


def _executed(text, decorator):
    """With its source where `inspect` finds it, as IPython arranges for a cell."""
    file = f"<cell {next(_numbers)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names = {"kernel": decorator, "math": math, "np": np, "__name__": "cell"}
    exec(compile(text, file, "exec"), names)
    return names


def kernels_in(text):
    return _executed(text, cp.kernel)


def program_of(chain, data, axes=None, **options):
    """Return the one program of a chain, with nothing that a device has worked out for it."""
    (step,) = cp.Pipeline(cp.open(data, axes), chain, **options).node.steps_at(0)
    step.program.launches.clear()
    return step.program


class Voxel(float):
    def __new__(cls, array, index):
        nearest = tuple(min(max(i, 0), n - 1) for i, n in zip(index, array.shape, strict=True))
        voxel = super().__new__(cls, array[nearest])
        voxel.array, voxel.index = array, index
        return voxel

    def __getitem__(self, offsets):
        offsets = offsets if isinstance(offsets, tuple) else (offsets,)
        offsets = (0,) * (self.array.ndim - len(offsets)) + offsets
        return Voxel(self.array, tuple(map(int.__add__, self.index, offsets)))


def interpreted(text, name, array, **parameters):
    """Python's own result, voxel by voxel."""
    function = _executed(text, lambda function: function)[name]
    values = [function(Voxel(array, index), **parameters) for index in np.ndindex(array.shape)]
    return np.array(values, float).reshape(array.shape)
