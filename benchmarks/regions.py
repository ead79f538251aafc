"""Large reads and exports, against what tensorstore alone does with the same chunks."""

import math
import shutil

import numpy as np
import tensorstore
import zarr

from benchmarks import volumes, workloads
from benchmarks.harness.figure import Figure
from benchmarks.harness.gil import seconds_with_gil
from benchmarks.harness.paired import compare
from benchmarks.workloads import EXPORT_VOLUME, LOW, contender
from chunkplan import ops

SMALL_CHUNKS_VOLUME = (256, 512, 512)
GIGABYTE = (1024, 1024, 1024)
PROFILED_EXPORTS = 7


def store(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/"}).result()


def small_chunks(folder):
    image = volumes.stored_nuclei(folder, SMALL_CHUNKS_VOLUME, 16)

    def alone():
        array = store(f"{image}/0")
        return lambda: array.read().result()

    return compare(
        "A zarr in 16³ chunks through a threshold, over tensorstore",
        contender(workloads.cold_reads(image, [ops.Threshold(LOW)])),
        alone,
        lambda mask, voxels: np.testing.assert_array_equal(mask, voxels >= LOW),
        under=1.3,
    )


def export(folder):
    """The peer is given the mask, and so computes nothing."""
    image, out = volumes.stored_nuclei(folder, EXPORT_VOLUME), folder / "theirs.zarr"
    ours = contender(workloads.export(folder, image))
    mask = zarr.open_array(ours()() / "0")[:]

    def codecs():
        shutil.rmtree(out, ignore_errors=True)
        volumes.create(out, mask.shape)
        source, target = store(f"{image}/0"), store(out)

        def work():
            source.read().result()
            target.write(mask, can_reference_source_data_indefinitely=True).result()
            return out

        return work

    def check(exported, written):
        assert mask.any()
        np.testing.assert_array_equal(zarr.open_array(exported / "0"), zarr.open_array(written))

    return compare("Export, over tensorstore decoding and writing", ours, codecs, check, under=1)


def time_in_python(folder, chunks, shape, side, shards=None):
    image = volumes.stored_nuclei(folder, shape, side, shards)
    exports = workloads.export(folder, image)
    next(exports)()
    seconds = [seconds_with_gil(next(exports)) for _ in range(PROFILED_EXPORTS)]
    per_gigabyte = [each / (math.prod(shape) / 1e9) for each in seconds]
    return Figure(f"Python's time for a GB exported, from {chunks}", per_gigabyte, " s", under=0.05)


def run(folder):
    yield small_chunks(folder)
    yield export(folder)
    yield time_in_python(folder, "64³ chunks", GIGABYTE, 64)
    yield time_in_python(folder, "16³ chunks in shards", GIGABYTE, 16, 256)
    yield time_in_python(folder, "16³ chunks, a file each", EXPORT_VOLUME, 16)
