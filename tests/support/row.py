"""Held sources, and a row of small chunks, for tests of the scheduler."""

import numpy as np

import chunkplan as cp
from chunkplan._grid.box import points
from chunkplan._pipeline.backend import Tier, claim_on_box
from tests.support.reference import noise

ROW = noise((4, 64))


class Inbox:
    """Submits a claim, and notes what comes of it."""

    def __init__(self, pipeline, tier, box=None):
        self.chunks, self.error = [], None
        stage, box = pipeline.stage_for(0, box)
        self.claim = claim_on_box(stage, box, tier, self)
        self.claim.shown = stage.covering(box) if tier is Tier.SCREEN else None
        pipeline.engine.backend.claim([self.claim])

    def receive(self, span, outcome):
        self.chunks += points(span)

    def abort(self, error):
        self.error = error


def held(engine, data, chunks=8):
    """A source that is held, so that jobs which read it are ready as soon as they are claimed.

    Each of its chunks is a region of its own.
    """
    source = cp.open(data, chunks=chunks)
    source.pace = source.pace._replace(region_bytes=0)
    for level in range(source.num_levels):
        cp.Pipeline(source, engine=engine).read(level)
    return source


def loaded(engine, op, data=ROW, chunks=4):
    return cp.Pipeline(held(engine, data, chunks), [op], chunks, engine=engine)


def cells(first, last=None):
    return np.s_[:, 4 * first : 4 * ((first if last is None else last) + 1)]
