"""An export that is past a limit is refused under a memory cap, and leaves nothing behind."""

import json
import re

import numpy as np

import chunkplan as cp
from tests.export.stores import assert_holds
from tests.support.oversized import over, refusals

CAUSES = {
    "cp.export(over(), out, shards=2**11)": r"is 8\.6 GB, more than the memory budget",
    "cp.export(over(), out, chunks=2**11)": r"is 8\.6 GB, more than the memory budget",
    "cp.export(over(side=4), out, shards=10**30)": "a side of shards is over 2,147,483,648",
    "cp.export(over(), out, chunks=1, shards=41)": "has over 65,536 chunks",
    "cp.export(over(), out, chunks=8, shards=8)": "over 4,294,967,296 shards",
    "cp.export(over(side=2**30), out)": "over 4,294,967,296 shards",
    "cp.export(over(), out, levels=10**9)": "level 17 is one voxel",
    "cp.export(over(own(halo=500)), out)": "one call of own needs",
}


def test_what_is_past_a_limit_is_refused_at_once(tmp_path):
    messages = refusals(CAUSES, f"out = {str(tmp_path / 'out.zarr')!r}")
    for call, cause in CAUSES.items():
        assert re.search(cause, messages[call]), call
    assert not list(tmp_path.iterdir())


def test_the_usual_shards_of_tiny_chunks_stay_inside_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkplan._export.layout._MAX_CHUNKS_PER_SHARD", 256)
    path = cp.export(over(side=15), tmp_path / "out.zarr", chunks=2)
    assert_holds(path, [np.ones((15,) * 3, np.uint8)])
    grid = json.loads((path / "0/zarr.json").read_text())["chunk_grid"]
    assert 8 < np.prod(grid["configuration"]["chunk_shape"]) <= 256 * 8
