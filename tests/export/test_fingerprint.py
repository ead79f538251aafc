import dataclasses
import functools
import json
import linecache
import os
import subprocess
import sys
import threading
import time
import types
from typing import Any

import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.provenance import fingerprint
from chunkplan._graph.op_node import tuning
from tests.formats.writers import write_ome
from tests.support.allocations import traced
from tests.support.networks import convolutions
from tests.support.probes import Apply, Gate, Smooth, maximum, probe, virtual, wait_until

CELLS = "synthetic://cells?shape=16,64,64"
SCRIPT = """
import chunkplan as cp
GAIN = 2

def helper(block):
    return block * GAIN

class Mine(cp.Op):
    halo = 1
    names: frozenset[str] = frozenset("abcdef")

    def apply(self, block):
        return helper(block) + 1 if block.ndim in {2, 3} else block

@cp.kernel
def twice(x):
    return 2 * x

steps = [Mine(), twice(), cp.ops.wrap(lambda b: b - 3, 0), cp.ops.wrap(lambda b: b - 4, 0)]
"""


@pytest.fixture
def of(engine):
    def fingerprint_of(*steps, source=CELLS, **options):
        return fingerprint(cp.Pipeline(source, steps, engine=engine, **options))

    return fingerprint_of


def steps_in(path, text):
    path.write_text(text)
    linecache.checkcache(str(path))
    names = {"__name__": "script"}
    exec(compile(text, path, "exec"), names)
    return names["steps"]


def after_a_tick(folder):
    """File times come from a coarser clock than ours."""
    now, clock = time.time_ns(), folder / "clock"
    wait_until(lambda: clock.touch() or clock.stat().st_mtime_ns > now)


def test_stored_hashes_stay_as_they_are(of, tmp_path):
    """Unfinished exports of earlier releases hold these."""
    built_in = of(ops.Gaussian(2), ops.Mask(CELLS + "&seed=1"), ops.Threshold(low=0.5))
    own = of(*steps_in(tmp_path / "a.py", SCRIPT), source=np.arange(6, dtype="u2").reshape(2, 3))
    hashes = [built_in.recipe, built_in.sources, own.sources]
    assert [each[:12] for each in hashes] == [
        "42b547bbd1cc",
        "821b37ad9bbe",
        "99a1e38cb07b",
    ]


def test_another_process_agrees(of, tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=np.ones((2, 8, 8)))
    ending = f"""
import dask.array as da, dataclasses, json
from chunkplan._export.provenance import fingerprint
engine = cp.Engine("cpu", memory="100MB")
steps.append(cp.ops.Add(da.from_zarr({str(path)!r})[::-1]))
pipeline = cp.Pipeline("a.zarr", steps, name="named", engine=engine)
print(json.dumps(dataclasses.astuple(fingerprint(pipeline))))
"""
    steps = steps_in(tmp_path / "a.py", SCRIPT)
    here = of(*steps, ops.Add(da.from_zarr(str(path))[::-1]), source=path)
    (tmp_path / "b.py").write_text("\n\n" + SCRIPT + ending)
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "b.py"], cwd=tmp_path, env=environment)
    assert json.loads(there)[:3] == list(dataclasses.astuple(here)[:3])


def test_each_thing_that_decides_the_result_is_in_the_recipe(of, engine):
    other, smooth = CELLS + "&seed=1", ops.Gaussian(2)
    prints = [
        of(),
        of(smooth),
        of(smooth, padding="zero"),
        of(ops.Gaussian(2, truncate=3)),
        of(Smooth(3)),
        of(smooth, ops.Mean(3)),
        of(ops.Mean(3), smooth),
        of(ops.Subtract(other)),
        of(ops.Subtract(CELLS)),
        of(ops.Subtract(cp.Pipeline(other, [smooth], engine=engine))),
        of(ops.Warp(None, np.eye(4))),
        of(source=cp.open(CELLS, voxel_size=3)),
        of(source=cp.open(CELLS, kind="label")),
        of(source=cp.open(CELLS, forbidden_is_empty=True)),
        of(maximum(1)),
        of(maximum(2)),
        of(maximum(1), chunks=8),
        of(maximum(1, block=8)),
        of(maximum(1, pinned_level=0)),
        of(maximum(1, overlap=2)),
        of(maximum(1, overlap=2), source=cp.open(CELLS, chunks=32)),
        of(Apply(np.sqrt)),
        of(Apply(np.abs)),
        of(Apply(functools.partial(np.multiply, np.ones(64)))),
        of(Apply(functools.partial(np.multiply, np.zeros(64)))),
        of(Apply(np.vectorize(lambda x: x + 1))),
        of(Apply(np.vectorize(lambda x: x + 2))),
        of(ops.wrap(ndimage.median_filter, 1, size=3)),
        of(ops.wrap(ndimage.median_filter, 1, size=2)),
        of(ops.wrap(ndimage.median_filter, 1, size=3, dtype="f4")),
    ]
    assert len({each.recipe for each in prints}) == len(prints)
    assert prints[0].sources == prints[1].sources == prints[11].sources != of(source=other).sources


def test_how_a_pipeline_is_put_together_does_not_count(of, engine, tmp_path):
    channels = cp.open(write_ome(tmp_path / "a.zarr", "0.5"))
    source = cp.open(cp.open(channels, channel=1), voxel_size=0.3)
    steps = [ops.Gaussian(2), ops.Scale(2, 1), ops.Add(source), ops.Threshold(low=3)]
    expected = of(*steps, source=source)
    with tuning(steps[1]):
        assert of(*steps, source=source, chunks=8) == expected
    assert of(ops.Gaussian(2.0, truncate=4), *steps[1:], source=source) == expected
    cp.Pipeline(source, steps[:2], name="first", engine=engine)
    named = cp.Pipeline("dataset://first", steps[2:], engine=engine)
    named.save(tmp_path / "recipe.yaml")
    frozen = named.frozen()
    cp.Pipeline(source, name="first", engine=engine)
    assert fingerprint(frozen) == expected
    assert fingerprint(named).recipe != expected.recipe
    assert fingerprint(cp.Pipeline.load(tmp_path / "recipe.yaml", engine)) == expected


def test_a_model_counts_by_its_weights(of, tmp_path):
    first, moved, other = (
        of(ops.Model(convolutions(tmp_path / f"{i}.onnx", seed=seed), halo=2, batch=1 + i))
        for i, seed in enumerate((0, 0, 1))
    )
    assert first == moved
    assert first.recipe != other.recipe
    assert of(ops.Model(tmp_path / "0.onnx")).surroundings != first.surroundings


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("(self, block):", "(self, block: int):  # Why.\n        'What.'\n", None),
        ("+ 1", "+ 2", "recipe"),
        ("2 * x", "GAIN * x", "recipe"),
        ("b - 4", "b - 5", "recipe"),
        ("GAIN = 2", "GAIN = 3", "recipe"),
        ("* GAIN", "+ GAIN", "recipe"),
        ("halo = 1", "halo = 1; _table: dict = {1: 2}", "recipe"),
    ],
)
def test_an_edit_to_a_users_code_shows(of, tmp_path, old, new, changed):
    before = of(*steps_in(tmp_path / "a.py", SCRIPT))
    after = of(*steps_in(tmp_path / "b.py", SCRIPT.replace(old, new)))
    assert (after.recipe != before.recipe) == (changed == "recipe")
    assert (after != before) == bool(changed)


def test_the_code_that_runs_counts_and_not_a_later_edit_of_its_file(of, tmp_path):
    running = steps_in(tmp_path / "a.py", SCRIPT)
    edited = steps_in(tmp_path / "a.py", "\n" + SCRIPT.replace("+ 1", "+ 20"))
    assert of(*running).recipe != of(*edited).recipe


def test_code_with_no_source_counts_by_its_bytecode(of):
    first, again, other = (
        of(Apply(eval(f"{lines}lambda b: [x + {n} for x in b if x not in {{'a', 'b'}}]")))
        for lines, n in (("", 1), ("\n\n", 1), ("", 2))
    )
    assert first == again
    assert first.recipe != other.recipe


def test_records_and_locks_never_change_the_recipe(of):
    class Broken:
        def detach(self, *_):
            raise RuntimeError

        numpy = __getattr__ = detach

    class Counting(cp.Op):
        calls: Any
        extra: Any = None

        def apply(self, block):
            self.calls.append(block.shape)
            return block

    gate, calls, circle = Gate(), [], types.SimpleNamespace()
    circle.again = circle
    for extra in (lambda: None, threading.Lock, Gate, lambda: circle, lambda: [Broken()]):
        before = of(probe(gate), Counting(calls, extra()))
        gate.enter("a call")
        calls.append((1, 2))
        assert of(probe(gate), Counting(calls, extra())) == before


def test_a_file_that_an_op_names_is_among_its_surroundings(of, tmp_path):
    (path := tmp_path / "weights.txt").write_text("1")
    op = ops.wrap(lambda block, weights: block, 0, weights=path)
    before = of(op)
    path.write_text("1 2")
    assert of(op).recipe == before.recipe
    assert of(op).surroundings != before.surroundings


def share_copied_to_fingerprint(shape):
    array = np.zeros(shape, np.uint8)[:, :, ::-1]
    with cp.Engine("cpu") as engine:
        before = fingerprint(cp.Pipeline(array, engine=engine))
        again, peak = traced(lambda: fingerprint(cp.Pipeline(array, engine=engine)))
    assert again == before
    return peak / array.nbytes


def test_an_array_counts_by_its_content_and_is_not_copied(of, alone):
    array = np.zeros((3, 2048, 4096), np.uint8)[:, :, ::-1]
    assert alone(share_copied_to_fingerprint, array.shape) < 1 / 2
    before = of(source=array)
    array[-1, -1, -1] = 1
    assert of(source=array).sources != before.sources
    small = np.arange(12, dtype="u2").reshape(3, 4)
    assert of(source=small) == of(source=np.asfortranarray(small, ">u2"))
    assert of(source=np.broadcast_to(1, (10**5,) * 3)) != of(
        source=np.broadcast_to(2, (10**5,) * 3)
    )


def test_only_an_images_own_files_count(of, tmp_path):
    path = write_ome(tmp_path / "a.zarr", "0.4")
    (path / "full/up").symlink_to(tmp_path)
    source = cp.open(path)
    before = of(source=source)
    after_a_tick(tmp_path)
    zarr.create_array(path / "labels/cells", data=np.ones((2, 2)))
    (path / "full/.DS_Store").touch()
    assert of(source=source) == before
    (path / "small/er/0.0.0.0").unlink()
    assert of(source=source).is_stale
    assert of(source=path).sources != before.sources
    assert not of(source=path).is_stale


def test_a_store_that_is_moved_into_anothers_place_makes_it_stale(of, tmp_path):
    path, other = (write_ome(tmp_path / name, "0.5") for name in ("a.zarr", "b.zarr"))
    source = cp.open(path)
    after_a_tick(tmp_path)
    path.rename(tmp_path / "old.zarr")
    other.rename(path)
    assert of(source=source).is_stale


def test_what_cannot_be_vouched_for_is_named_and_not_read(of, tmp_path, server):
    write_ome(tmp_path / "a.zarr", "0.5")
    first, renewed = (of(source=f"{server.url}/a.zarr?signature={each}") for each in "ab")
    assert first == renewed
    assert first.unchecked == ("a.zarr",)
    array = virtual((8, 8), (4, 4))
    assert of(source=array).unchecked == ("WatchedArray (8, 8)",)
    assert not array.gate.calls
    assert of(source=np.memmap(tmp_path / "map", mode="w+", shape=(4, 4))).unchecked


def test_listing_files_and_hashing_arrays_can_be_cancelled(engine, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((2, 2)))

    def cancel():
        raise cp.Cancelled

    for target in (tmp_path / "a.zarr", np.ones((2, 2))):
        with pytest.raises(cp.Cancelled):
            fingerprint(cp.Pipeline(target, engine=engine), cancel)
