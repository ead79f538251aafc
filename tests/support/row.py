"""A row of small chunks, for tests of the scheduler."""

import numpy as np

import chunkplan as cp
from tests.support.reference import noise

ROW = noise((4, 64))


def loaded(engine, op, data=ROW, chunks=4):
    """A pipeline whose source is held, so that its jobs are ready as soon as they are claimed."""
    source = cp.open(data, chunks=chunks)
    for level in range(source.num_levels):
        cp.Pipeline(source, engine=engine).read(level)
    return cp.Pipeline(source, [op], chunks, engine=engine)


def cells(first, last=None):
    return np.s_[:, 4 * first : 4 * ((first if last is None else last) + 1)]
