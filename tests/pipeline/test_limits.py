"""What goes past a limit is refused under a memory cap, with nothing read."""

import re

import pytest

from tests.support.capped import capped
from tests.support.oversized import VOXEL, over, own, refusals

CALL = "one call of {} needs .*, more than the memory budget"
CAUSES = {
    "over().read()": "more than this machine's memory",
    "over().request(0, np.s_[:2000, :1000, :1000])": "more than this machine's memory",
    "over(side=2**53 + 1)": r"a side of the volume is over 2\^53",
    "over(side=10**400)": r"a side of the volume is over 2\^53",
    "over(side=2**40).plan()": r"over 2\^62 chunks of source",
    "over(own(), side=2**22, chunks=1).plan()": r"over 2\^62 chunks of own",
    "over(side=2**18).reduce()": r"over 2\^53 voxels; reduce a smaller box",
    "cp.verify(over(own(), side=2**18))": r"over 2\^53 voxels; verify a smaller box",
    "over().reduce(0, VOXEL, 'histogram', bins=2**20 + 1)": "from 1 to 1,048,576",
    "over(own(halo=2**20 + 1))": "own's halo is over 1,048,576",
    "over(own(halo=10**400))": "own's halo is over 1,048,576",
    "over(own(overlap=2**20 + 1))": "own's overlap is over 1,048,576",
    "over(ops.Gaussian(1e300))": "gaussian's sigma is over 1,048,576",
    "over(*[ops.Gaussian(1e5)] * 3, side=2**22)": "halo is over 1,048,576",
    "over(ops.Median(41))": "over 65,535 voxels",
    "over(own(halo=500)).read(0, VOXEL)": CALL.format("own") + r".*halo is \(500, 500, 500\)",
    "over(own(halo=500), side=10).read()": CALL.format("own"),
    "over(own(halo=500)).plan(0, VOXEL)": CALL.format("own"),
    "over(ops.Gaussian(500)).reduce(0, VOXEL)": CALL.format("gaussian"),
    "over(ops.Erode(10**6)).read(0, VOXEL)": CALL.format("erode"),
    "over(ops.Downsample(10**5)).read()": CALL.format("downsample"),
    "over(own(), chunks=1000).read(0, VOXEL)": CALL.format("own") + r".*are \(1000, 1000, 1000\)",
    "over(own(), chunks=10**400).read(0, VOXEL)": CALL.format("own"),
    "over(own(block=1000), side=10).read()": CALL.format("own"),
    "over(own(overlap=500)).read(0, VOXEL)": CALL.format("blocks:own"),
    "over(own(buckets=(2**16,))).read(0, VOXEL)": "its smallest bucket is 65,536 blocks",
    "over(ops.Warp(None, np.eye(3, 4)), chunks=2000).read(0, VOXEL)": "one block of warp needs",
    "over(own(block=10**400))": "a side of own's block is over 2,147,483,648",
    "over(own(batch=2**16 + 1))": "own's batch must be at most 65,536",
    "over(own(buckets=(1, 10**400)))": "own's buckets must be at most 65,536",
    "over(own(halo=100), stored=(1, 1, 1)).read(0, VOXEL)": "of source.* the limit is 262,144",
    "over(own(overlap=20, block=1)).read(0, VOXEL)": r"68,921 chunks of blocks:own.* take 4\.8 GB",
    "over(own(block=400), own(halo=1, block=400)).read(0, VOXEL)": r"27 chunks of own.* 1\.7 GB",
    "over(*[own(cache=True)] * 101)": "over 100 stages in a row",
    "over(*[own(overlap=1)] * 5000)": "over 100 stages in a row",
}


@pytest.fixture(scope="module")
def messages():
    return refusals(CAUSES)


@pytest.mark.parametrize(("call", "cause"), CAUSES.items(), ids=CAUSES)
def test_what_is_past_a_limit_is_refused_at_once(messages, call, cause):
    assert re.search(cause, messages[call])


def test_what_is_just_inside_a_limit_works():
    assert over(side=2**53).read(0, (slice(-1, None),) * 3).item() == 1
    assert len(over(side=2**26).plan().stages[0].compute) == 2**60
    assert over(own(batch=2**16)).read(0, VOXEL).item() == 2
    assert over(own(), side=4, chunks=10**400).read().sum() == 2 * 4**3
    assert over(*[own(cache=True)] * 100, side=4).read(0, (0, 0, 0)).item() == 101
    # Chunks that line up read one input each, however many a box of their size could touch.
    assert over(own(block=600), own(block=600)).plan(0, VOXEL).read_bytes == 640**3


def test_the_dask_array_of_any_volume_has_a_bounded_list_of_blocks():
    pytest.importorskip("dask")
    script = """
from tests.support.oversized import over
array = over(side=2**53).to_dask()
print(max(array.numblocks), array.shape[0], array[-2:, 5:7, 2**50].sum().compute(scheduler="sync"))
print(max(array[:4096, :4096, :4096].chunksize))
"""
    assert capped(script) == [f"{2**16} {2**53} 4", "512"]
