"""Held sources, and a row of small chunks, for tests of the scheduler."""

import numpy as np

import chunkplan as cp
from chunkplan._schedule.work import Claim, Tier
from tests.support.reference import noise

ROW = noise((4, 64))


class Inbox:
    """Submits a claim, and notes what comes of it."""

    def __init__(self, pipeline, tier, box=None):
        self.chunks, self.error = [], None
        stage, box = pipeline._stage_for(0, box)
        shown = stage.covering(box) if tier is Tier.SCREEN else None
        self.claim = Claim(stage, stage.grid.centre_first(box), tier, self, shown)
        pipeline.engine._driver.replace([], [self.claim])

    def receive(self, index, outcome):
        self.chunks.append(index)

    def abort(self, error):
        self.error = error


def held(engine, data, chunks=8):
    """A source that is held, so that jobs which read it are ready as soon as they are claimed."""
    source = cp.open(data, chunks=chunks)
    for level in range(source.num_levels):
        cp.Pipeline(source, engine=engine).read(level)
    return source


def loaded(engine, op, data=ROW, chunks=4):
    return cp.Pipeline(held(engine, data, chunks), [op], chunks, engine=engine)


def cells(first, last=None):
    return np.s_[:, 4 * first : 4 * ((first if last is None else last) + 1)]
