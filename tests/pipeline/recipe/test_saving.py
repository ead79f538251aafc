import math
import os
import random
from pathlib import Path

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import all_ops
from chunkplan._pipeline.recipe import Step
from tests.support.packages import installed
from tests.support.reference import noise

CELLS = "synthetic://cells?shape=8,32,32"
AWKWARD = ["no", "010", "1e3", "1:30", "~", "a: b", " a #b", "1, 2", "µ\x85\xa0\t\n", "'\"\\", "*"]
LAB_OPS = """
import enum, pathlib, typing, numpy, pydantic, chunkplan as cp

class Mode(enum.Enum):
    FAST = 1
    NO = "no"

class Limits(pydantic.BaseModel, frozen=True):
    low: float = 0

class Anything(cp.Op):
    label: str = ""
    mode: Mode = Mode.FAST
    limits: Limits = Limits()
    table: pathlib.Path | None = None
    extra: typing.Any = None
    function: typing.Any = numpy.sqrt

    def apply(self, block):
        return block

class Minus(cp.Op):
    other: cp.Pipeline

    def apply(self, block, other):
        return block - other

@cp.kernel
def twice(x, Plus=0):
    return 2 * x + Plus
"""
ENTRY_POINTS = {
    "any-thing": "lab_ops:Anything",
    "minus": "lab_ops:Minus",
    "double": "lab_ops:twice",
}


class Local(cp.Op):
    weights: np.ndarray

    def apply(self, block):
        return block


@pytest.fixture
def lab(tmp_path):
    with installed(tmp_path, "chunkplan.ops", ENTRY_POINTS, lab_ops=LAB_OPS):
        yield __import__("lab_ops")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "r.yaml"


def run(pipeline, **variables):
    exec(recipe.as_python(pipeline), variables)
    return variables["pipeline"]


def same(one, other):
    return (one.node.lineage, one.info()) == (other.node.lineage, other.info())


def test_it_is_short_and_has_only_what_was_chosen(file, engine):
    source = cp.open(CELLS, voxel_size=(2, 0.5, 0.5), units="nm", kind="image")
    chain = [ops.Gaussian("4 nm", truncate=4), ops.Scale(), ops.Median((1, 3, 3))]
    pipeline = cp.Pipeline(source, chain, engine=engine)
    pipeline.save(file)
    assert file.read_text().splitlines() == [
        "version: 1",
        "source:",
        f"  path: {CELLS}",
        "  voxel_size: [2.0, 0.5, 0.5]",
        "  units: nm",
        "ops:",
        "  - gaussian:",
        "      sigma: 4 nm",
        "  - scale",
        "  - median:",
        "      size: [1, 3, 3]",
    ]
    assert recipe.as_python(pipeline).splitlines()[3:5] == [
        f'source = cp.open("{CELLS}", voxel_size=(2.0, 0.5, 0.5), units="nm")',
        "pipeline = cp.Pipeline(",
    ]


def random_pipeline(rng, engine):
    def number():
        return rng.choice([rng.uniform(-9, 9), 1e-7, 1e22, -0.0, 3])

    def size():
        return rng.choice([1, 3, (1, 3, 3), "1.5 µm", ("1 um", 3, "1500nm")])

    def image():
        chosen = rng.choice(made)
        is_named = isinstance(chosen, cp.Pipeline) and chosen.name and rng.random() < 0.7
        return f"dataset://{chosen.name}" if is_named else chosen

    makers = [
        lambda: ops.Gaussian(size(), rng.choice([4, 2.5]), per_plane=rng.random() < 0.5),
        lambda: rng.choice([ops.Mean, ops.Erode])(size()),
        lambda: ops.Scale(number(), number()),
        lambda: ops.Clip(number(), rng.choice([None, math.inf])),
        lambda: ops.Threshold(rng.choice([number(), 2**63 + 1])),
        lambda: ops.Cast(rng.choice(["uint8", "float64"])),
        lambda: rng.choice([ops.Add, ops.Divide, ops.Mask])(image()),
        lambda: ops.Subtract(image()),
    ]
    made = [
        CELLS,
        cp.open(f"{CELLS}&seed=1", chunks=rng.choice([None, 5]), kind=rng.choice([None, "label"])),
        f"warp://{CELLS}&affine=1,0,0,0.1,0,1,0,0,0,0,1,0",
    ]
    for name in rng.sample([*AWKWARD, "source", "Source", None, None], rng.randint(1, 4)):
        chain = [rng.choice(makers)() for _ in range(rng.randint(0, 3))]
        chunks = rng.choice([None, 4, (2, 8, 8), np.int64(6), np.array([1, 9, 9])])
        made.append(cp.Pipeline(image(), chain, chunks, rng.choice(["edge", "zero"]), name, engine))
    return made[-1]


@pytest.mark.parametrize("seed", range(40))
def test_any_pipeline_comes_back_in_another_engine_and_from_python(seed, file, make_engine):
    pipeline = random_pipeline(random.Random(seed), make_engine())
    pipeline.save(file)
    loaded = cp.Pipeline.load(file, make_engine())
    for again in (loaded, run(pipeline)):
        assert same(again, pipeline)
        assert again.name == pipeline.name
    loaded.save(second := file.with_name("again.yaml"))
    assert second.read_bytes() == file.read_bytes()


def test_every_built_in_op_comes_back(file, engine, tmp_path):
    source, steps = cp.open(CELLS), []
    for cls in all_ops().values():
        values = dict.fromkeys(cls.op_inputs, source)
        for name, field in cls.model_fields.items():
            if field.is_required() and name not in values:
                values[name] = tmp_path / "a, b.onnx" if name == "path" else field.examples[0]
        steps.append(Step(cls(**values), len(steps) % 3 > 0))
        assert recipe.why_unsaveable(steps[-1].op) is None
    recipe.save(file, cp.Pipeline(source, engine=engine), steps)
    assert recipe.read(file, cp.Pipeline).steps(engine, source) == steps
    assert "path: 'a, b.onnx'" in file.read_text()


def test_a_disabled_step_is_read_back_although_no_file_is_there(engine, tmp_path):
    text = "version: 1\nsource: absent.zarr\nops:\n- add: absent.tif\n  enabled: false"
    read = recipe.from_text(text, tmp_path, cp.Pipeline)
    assert read.has_source
    assert read.steps(engine) == [(ops.Add(str(tmp_path / "absent.tif")), False)]


def test_a_shared_input_is_written_and_opened_once_and_takes_no_name(file, make_engine):
    first, second = make_engine(), make_engine()
    shared = cp.Pipeline(f"{CELLS}&seed=1", [ops.Scale(2)], name="shared", engine=first)
    chain = [ops.Add("dataset://shared"), ops.Divide(shared)]
    cp.Pipeline(CELLS, chain, engine=first).save(file)
    assert file.read_text().count("seed=1") == 1
    own = cp.Pipeline(CELLS, name="shared", engine=second)
    add, divide = cp.Pipeline.load(file, second).ops
    assert add.other is divide.other
    assert (add.other.ops, second.datasets["shared"]) == (shared.ops, own)


def test_other_data_replaces_the_source_in_the_branches_too(file, engine):
    def flattened(data):
        background = cp.Pipeline(data, [ops.Gaussian(3)], engine=engine)
        return cp.Pipeline(data, [ops.Subtract(background), ops.Mask(data)], engine=engine)

    array, other = cp.open(noise((8, 8))), cp.open(noise((9, 9), seed=1))
    with pytest.raises(cp.ChunkplanError, match=r"only in memory.*with_source=False"):
        flattened(array).save(file)
    assert "only in memory" in recipe.why_source_unsaveable(flattened(array))
    assert (file.exists(), recipe.why_source_unsaveable(flattened(CELLS))) == (False, None)
    flattened(CELLS).save(file)
    assert same(cp.Pipeline.load(file, engine, source=other), flattened(other))
    flattened(array).save(file, with_source=False)
    assert same(cp.Pipeline.load(file, engine, source=other), flattened(other))
    with pytest.raises(cp.ChunkplanError, match="names no source; give it one with source="):
        cp.Pipeline.load(file, engine)


def test_other_data_goes_through_the_ops_of_the_source_once(file, engine):
    def chain(data, sigma):
        return cp.Pipeline(cp.Pipeline(data, [ops.Gaussian(sigma)], engine=engine), [ops.Scale(2)])

    chain(CELLS, 1).save(file)
    other = cp.open(noise((9, 9)))
    assert same(cp.Pipeline.load(file, engine, source=other), chain(other, 1))
    assert same(cp.Pipeline.load(file, engine, source=chain(other, 2).source), chain(other, 2))


def test_ops_of_other_packages_come_back(lab, file, engine, tmp_path):
    chain = [
        *(lab.Anything(text, extra=(text, 1e3, {"k": None, text: True})) for text in AWKWARD),
        lab.Anything(mode=lab.Mode.NO, limits=lab.Limits(low=2), table=tmp_path / "t.csv"),
        lab.twice(Plus=0.5),
    ]
    pipeline = cp.Pipeline(CELLS, chain, engine=engine)
    pipeline.save(file)
    assert cp.Pipeline.load(file, engine).ops == run(pipeline).ops == pipeline.ops
    assert "table: t.csv" in file.read_text("utf-8")


def test_a_field_that_must_be_a_pipeline_gets_one(lab, file, engine):
    data = noise((8, 8))
    pipeline = cp.Pipeline(data, [lab.Minus(cp.Pipeline(data, engine=engine))], engine=engine)
    pipeline.save(file, with_source=False)
    assert not cp.Pipeline.load(file, engine, source=data + 1).read().any()
    assert same(run(pipeline, data=data), pipeline)


def test_an_op_that_cannot_be_saved_says_which_and_why(lab, file, engine):
    local = cp.Pipeline(CELLS, [Local(np.ones(2))], engine=engine)
    for op, reason in [
        (Local(np.ones(2)), "the op 'local' cannot be saved: .* entry point 'chunkplan.ops'"),
        (ops.wrap(np.sqrt, 0), "the op 'sqrt' cannot be saved: it wraps a function"),
        (type("Mine", (ops.Gaussian,), {"__module__": __name__})(1), "entry point"),
        (ops.Add(local), "the op 'local' cannot be saved"),
        (ops.Add(cp.open(noise((8, 32, 32)), voxel_size=0.5)), "add's other .* only in memory"),
        (lab.Anything(extra=np.ones(3)), r"'any_thing' .* its extra is an array of shape \(3,\)"),
        (lab.Anything(function=len), "its function is of type builtin_function"),
        (lab.Anything(extra={1: 2}), "its extra would be read back as"),
        (lab.Anything("https://127.0.0.1/a?token=1"), "its label is a URL with a password"),
    ]:
        with pytest.raises(cp.ChunkplanError, match=reason) as raised:
            recipe.save(file, local, [Step(op, False)])
        assert recipe.why_unsaveable(op) == str(raised.value)
    assert not file.exists()


def test_python_lists_what_it_cannot_hold_as_variables(engine):
    class Inner(Local):
        pass

    data, weights, wrapped = noise((6, 8, 8)), np.ones(2), ops.wrap(np.roll, 1, shift=1)
    source = cp.open(data, axes="tyx", voxel_size=2, chunks=4)
    pipeline = cp.Pipeline(source, [Inner(weights), wrapped], engine=engine)
    code = recipe.as_python(pipeline)
    assert "#   data: the ndarray of shape (6, 8, 8), uint8" in code
    marked = [line.split()[1] for line in code.splitlines() if line.startswith("#  ")]
    assert marked == ["data:", "weights:", "Inner:", "roll_op:"]
    assert same(run(pipeline, data=data, weights=weights, Inner=Inner, roll_op=wrapped), pipeline)


def test_python_tells_a_channel_s_index_from_its_name(engine):
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray(noise((2, 4, 4)), {"c": ["1", "0"]}, tuple("cyx"))
    chain = (ops.Scale({0: 2, 1: 3}), ops.Clip({"1": 5, "0": 6}), ops.SelectChannel("0"))
    assert run(cp.Pipeline(data, chain, engine=engine), data=data).ops == chain


def test_a_failed_save_leaves_the_old_file_whole(file, engine, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    pipeline = cp.Pipeline(CELLS, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"cannot write .*No space left"):
        pipeline.save(file)
    assert (file.read_text(), list(file.parent.iterdir())) == ("old", [file])
    with pytest.raises(cp.ChunkplanError, match="there is no folder"):
        pipeline.save(file.parent / "absent/r.yaml")
    with pytest.raises(cp.ChunkplanError, match="there is no folder"):
        pipeline.save(file / "r.yaml")


@pytest.mark.skipif(os.name == "nt", reason="links and modes are POSIX's")
def test_saving_keeps_a_link_and_the_file_s_mode(file, engine):
    file.touch(0o600)
    (link := Path(f"{file}.link")).symlink_to(file)
    cp.Pipeline(CELLS, engine=engine).save(link)
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o600)
    assert CELLS in file.read_text()


def test_a_recipe_is_not_saved_over_an_image(engine, tmp_path):
    (image := tmp_path / "cells.TIF").write_text("voxels")
    with pytest.raises(cp.ChunkplanError, match=r"cannot be written as \.tif.*use export"):
        cp.Pipeline(CELLS, engine=engine).save(image)
    assert image.read_text() == "voxels"
