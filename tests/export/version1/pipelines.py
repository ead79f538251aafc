"""The pipelines whose exports 0.1.0 began here, as NAME.ome.zarr.partial, with `LAYOUT`.

Each has four shards, and its third write failed. The stored hashes are of this code, so it stays as
it is. It refers to no library, as that one's version would be hashed too.
"""

import json

import numpy as np

import chunkplan as cp

LAYOUT = {"chunks": 16, "shards": 16, "levels": 1, "verify_chunks": 0}
VOXELS = np.arange(64 * 16, dtype=np.uint16).reshape(64, 16)
# The voxels of the first shard are under this, and those of the second are not.
LIMIT = 300
FLOOR = 0


def capped(block):
    return block.clip(None, LIMIT)


class Capped(cp.Op):
    gain: int = 2

    def apply(self, block):
        return capped(block) * self.gain


def adding(amount):
    return cp.ops.wrap(lambda block, times: capped(block) + amount * times, halo=0, times=2)


@cp.kernel
def lifted(x, by=1):
    return max(x[0, 1], FLOOR) + by


def with_class(gain=2):
    return [Capped(gain), cp.ops.Cast("int32")]


def with_function(amount=5):
    return [adding(amount)]


def with_kernel():
    return [lifted(3)]


def write_precomputed(folder):
    """Write `VOXELS` as one plane, in chunks of 16 rows."""
    scale = {"key": "s0", "encoding": "raw", "size": [16, 64, 1], "chunk_sizes": [[16, 16, 1]]}
    scale |= {"resolution": [4, 4, 40], "voxel_offset": [0, 0, 3]}
    info = {"type": "image", "data_type": "uint16", "num_channels": 1, "scales": [scale]}
    (folder / "s0").mkdir(parents=True)
    (folder / "info").write_text(json.dumps(info))
    for y in range(0, 64, 16):
        (folder / "s0" / f"0-16_{y}-{y + 16}_3-4").write_bytes(VOXELS[y : y + 16].tobytes())
    return folder
