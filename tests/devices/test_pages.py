import numpy as np
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from tests.support.reference import noise


def test_chunks_of_whole_huge_pages_are_right_and_are_not_copied(engine):
    voxels = noise((1024, 1024)).astype("f4")
    p = cp.Pipeline(voxels, [ops.Mean(3)], chunks=(512, 1024), engine=engine)
    expected = ndimage.uniform_filter(voxels, 3, mode="nearest")
    np.testing.assert_allclose(p.read(0, np.s_[:512]), expected[:512], rtol=1e-5)
    assert p.stats()["mean"].times.output == 0
    np.testing.assert_allclose(p.read(0), expected, rtol=1e-5)
