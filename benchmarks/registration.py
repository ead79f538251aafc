"""Block matching 96 lattice chunks, and warping a volume, against scikit-image and SciPy."""

from functools import partial

import numpy as np
from scipy import ndimage
from skimage.feature import match_template

import chunkplan as cp
from benchmarks.harness.paired import BLOCKS, FEW_BLOCKS, close_to, compare, ready
from benchmarks.volumes import nuclei
from chunkplan import ops

SHAPE, WINDOW, SEARCH = (32, 256, 384), 16, 4
# A lattice of 2 × 16 × 24 windows.
NODES_PER_CHUNK = (1, 2, 4)
PLANE, PLANE_WINDOW, PLANE_SEARCH = (1024, 1536), 32, 8


def volumes():
    """Nuclei, the same deformed by up to 3 voxels, and that field on a lattice."""
    moving = nuclei(SHAPE)
    z, y, x = np.indices([side // WINDOW + 1 for side in SHAPE])
    nodes = np.float32(3**0.5 * np.sin([(y + x) / 4, (z + x) / 3, (z - y) / 3]))
    return moving, warping(moving, nodes, cp.Engine("cpu")).read(), nodes


def matching(moving, fixed, engine, sizes=(WINDOW, SEARCH), chunks=NODES_PER_CHUNK):
    op = ops.BlockMatch(cp.open(fixed.copy()), *sizes)
    return cp.Pipeline(moving.copy(), [op], chunks, engine=engine)


def warping(moving, nodes, engine, chunks=None):
    field = cp.open(nodes.copy(), voxel_size=WINDOW if nodes.shape[1:] != moving.shape else 1)
    return cp.Pipeline(moving.copy(), [ops.Warp(field)], chunks, engine=engine)


def template_loop(moving, fixed, window, search):
    """Whole shifts only."""
    padded = np.pad(np.float32(moving), search, "edge")
    field = np.empty((moving.ndim, *(side // window for side in moving.shape)))
    for node in np.ndindex(field.shape[1:]):
        template = fixed[*(slice(i * window, (i + 1) * window) for i in node)]
        region = padded[*(slice(i * window, (i + 1) * window + 2 * search) for i in node)]
        scores = match_template(region, template)
        field[:, *node] = np.subtract(np.unravel_index(scores.argmax(), scores.shape), search)
    return field


def compared(what, peer, ours, check, blocks):
    def own():
        return ours(cp.Engine("cpu")).read

    return compare(what, ready(peer), own, check, blocks, at_least=5)


def matches(what, moving, fixed, sizes, chunks):
    def ours(engine):
        return matching(moving, fixed, engine, sizes, chunks)

    assert len(ours(cp.Engine("cpu")).plan().stages[-1].compute) == 96

    def check(whole_shifts, field):
        assert (abs(whole_shifts - field) <= 1).mean() > 0.99

    def loop():
        return template_loop(moving, fixed, *sizes)

    return compared(f"{what}, `match_template`", loop, ours, check, FEW_BLOCKS)


def run(folder):
    moving, fixed, nodes = volumes()
    yield matches("BlockMatch in 3D", moving, fixed, (WINDOW, SEARCH), NODES_PER_CHUNK)
    plane = nuclei((1, *PLANE))[0]
    shifted = ndimage.shift(np.float32(plane), (2.3, -4.6), order=1, mode="nearest")
    yield matches("BlockMatch in 2D", plane, shifted, (PLANE_WINDOW, PLANE_SEARCH), 4)

    # SciPy is given its coordinates ready made.
    places = np.indices(SHAPE)
    dense = np.array([ndimage.map_coordinates(each, places / WINDOW, order=1) for each in nodes])
    coordinates = places + dense

    def scipy():
        return ndimage.map_coordinates(moving, coordinates, np.float32, order=1, mode="nearest")

    for what, field in (("Warp by a lattice", nodes), ("Warp by a field of every voxel", dense)):
        ours = partial(warping, moving, field)
        yield compared(f"{what}, `map_coordinates`", scipy, ours, close_to(1e-3), BLOCKS)
