"""Values that are left to the data: "otsu" and percentiles."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import apply_hysteresis_threshold, threshold_otsu

import chunkplan as cp
from chunkplan import ops
from chunkplan._graph.op_node import tuning
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import parse_op
from tests.support.reference import first_maxima


def two_classes(shape, dtype="uint16", seed=0):
    random = np.random.default_rng(seed)
    means = np.where(random.random(shape) < 0.3, 110, 50)
    return random.normal(means, 9).clip(0, 127).astype(dtype)


DATA = two_classes((40, 50))
DYES = np.stack([DATA, 3 * two_classes(DATA.shape, seed=1) + 200])
OTSU = threshold_otsu(DATA)
LOW, HIGH = np.percentile(DATA, [2.5, 80]).tolist()


@pytest.fixture
def engine(make_engine):
    """Only tracing with the numbers differs between devices, and one test runs on each."""
    return make_engine(workers=2)


def to_compute(plan):
    return {stage.name: len(stage.compute) for stage in plan.stages}


class Ramp:
    """A volume of any size that brightens along each axis, and counts the voxels read."""

    dtype = np.dtype("uint16")

    def __init__(self, *shape):
        self.shape, self.counts = shape, []

    def __getitem__(self, key):
        places = np.ix_(*(np.arange(n)[each] for each, n in zip(key, self.shape, strict=True)))
        block = sum(at * 1000 // n for at, n in zip(places, self.shape, strict=True))
        self.counts.append(block.size)
        return block.astype(self.dtype)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.Threshold("otsu"), DATA > OTSU),
        (ops.Threshold(0, " Otsu"), DATA <= OTSU),
        (ops.Threshold("2.5%", "80 %"), (DATA >= LOW) & (DATA <= HIGH)),
        (ops.Clip(45, "80%"), DATA.clip(45, HIGH)),
        (ops.Clip("0%"), DATA),
        (ops.Normalize("2.5%", "80%"), (DATA - LOW) / (HIGH - LOW)),
        (ops.Normalize(0, "100%"), DATA / DATA.max()),
        (ops.Invert("100%"), DATA.max() - DATA),
        (ops.LocalMaxima(3, "otsu"), first_maxima(DATA, (3, 3)) & (DATA > OTSU)),
        (ops.Hysteresis("otsu", "90%"), None),
    ],
    ids=repr,
)
def test_a_small_image_is_taken_whole(engine, op, expected):
    if expected is None:
        expected = apply_hysteresis_threshold(DATA, OTSU, np.percentile(DATA, 90) - 1e-6)
    p = cp.Pipeline(DATA, [op], 16, engine=engine)
    np.testing.assert_allclose(result := p.read(), expected, 1e-6, 1e-6)
    frozen = cp.Pipeline(DATA, p.found_ops(), engine=engine)
    assert not any(isinstance(value, str) for _, value in frozen.ops[0])
    np.testing.assert_array_equal(frozen.read(), result, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float32", "f8"])
def test_the_numbers_are_numpy_s_and_those_of_a_box_that_is_read_at_once(engine, dtype):
    data = two_classes((3, 30, 40), float)
    data = data > 80 if dtype == "bool" else data * (1e7 if dtype[-5:] in "int32 int64" else 1)
    data = data.astype(dtype)
    if data.dtype.kind == "f":
        data[0, 0, :3] = np.nan, np.inf, -np.inf
    raw = cp.Pipeline(cp.open(data, "tyx"), engine=engine)
    (found,) = cp.Pipeline(raw, [ops.Clip("3.3%", "99.8%")]).found_ops()
    finite = data[np.isfinite(data)].astype(float)
    assert [found.low, found.high] == np.percentile(finite, [3.3, 99.8]).tolist()
    assert cp.Pipeline(raw, [ops.Threshold("otsu")]).found_ops() == (ops.Threshold.otsu(raw),)


def test_each_channel_has_its_own_value_on_every_device(make_engine, device, tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.ome.tif", DYES, metadata=metadata)
    source = cp.open(tmp_path / "a.ome.tif")
    engine = make_engine(device)
    edges = [threshold_otsu(each) + 1 for each in DYES]
    for given, lows in [("otsu", edges), ({"DAPI": "otsu", "GFP": 300}, [edges[0], 300])]:
        p = cp.Pipeline(source, [ops.Threshold(given)], engine=engine)
        np.testing.assert_array_equal(p.read(), np.reshape(lows, (2, 1, 1)) <= DYES)
        assert p.found_ops()[0].low == {"DAPI": lows[0], "GFP": lows[1]}


def test_a_value_is_of_the_op_s_own_input_and_the_chain_stays_fused(engine):
    chain = [ops.Gaussian(1), ops.Normalize("1%", "99%"), ops.Threshold("70%")]
    p = cp.Pipeline(DATA, chain, engine=engine)
    assert [each.ops for each in p.explain().groups] == [("gaussian", "normalize", "threshold")]
    smooth = ndimage.gaussian_filter(np.float64(DATA), 1, mode="nearest")
    _, stretch, threshold = p.found_ops()
    low, high, edge = np.percentile(smooth, [1, 99, 70])
    assert [stretch.low, stretch.high] == pytest.approx([low, high], 1e-5)
    assert threshold.low == pytest.approx((edge - low) / (high - low), 1e-4)
    assert p.reduce(reduction="count_nonzero") == 0.3 * DATA.size
    np.testing.assert_array_equal(p.read(), smooth >= edge)


def test_a_huge_volume_is_sampled_in_a_pass_that_the_plan_shows(engine):
    volume = Ramp(10**5, 10**5, 10**5)
    p = cp.Pipeline(cp.open(volume, chunks=(8, 64, 128)), [ops.Threshold("50%")], engine=engine)
    corner = np.s_[:8, :64, :128]
    volume.counts.clear()
    assert to_compute(p.plan(0, corner))["pass:threshold"] == 64
    assert not volume.counts
    assert p.found_ops()[0].low == pytest.approx(1500, rel=0.05)
    assert sum(volume.counts) == 2**22
    assert "pass:threshold" not in to_compute(p.plan(0, corner))


def test_a_sampled_value_depends_on_no_chunks_budget_level_or_box(make_engine):
    results = []
    for stored, chunks, memory in [(256, None, "1GB"), ((100, 700), (300, 170), "4MB")]:
        source = cp.open(Ramp(3000, 2500), chunks=stored)
        p = cp.Pipeline(
            source, [ops.Normalize("5%", "95%")], chunks, engine=make_engine(memory=memory)
        )
        level = 2 * (chunks is None)
        part = p.read(level, np.s_[100:110, 200:220])
        results += p.found_ops()
        raw = cp.Pipeline(source, engine=p.engine).read(level, np.s_[100:110, 200:220])
        expected = (raw - results[0].low) / (results[0].high - results[0].low)
        np.testing.assert_allclose(part, expected, 0, 1e-6)
    assert results[0] == results[1]


def test_only_an_edit_before_the_op_samples_again(engine):
    source = cp.open(DATA)
    first = [ops.Scale(2), ops.Scale(1, 3)]

    def samples(*chain, tuned=None):
        with tuning(tuned):
            p = cp.Pipeline(source, chain, engine=engine)
        is_planned = any(name.startswith("pass:") for name in to_compute(p.plan()))
        p.read()
        return is_planned

    assert samples(*first, ops.Threshold("otsu"))
    assert not samples(*first, ops.Threshold("otsu", 250))
    assert not samples(*first, ops.Threshold("60%"), ops.Invert())
    assert not samples(*first, ops.Threshold("61%"), tuned=first[1])
    assert samples(first[0], ops.Threshold("otsu"))


def test_the_screen_samples_provisional_objects_and_no_read_gets_that_value(engine):
    mask = np.zeros((20, 1500), np.uint8)
    mask[2:4] = mask[8:18, 8:18] = 1
    chain = [ops.SizeFilter(max=2000), ops.Distance(9), ops.Threshold("99.9%")]
    p = cp.Pipeline(cp.open(mask, kind="mask"), chain, engine=engine)
    stage, box = p.stage_for(0, None, provisional=True)
    engine.backend.read(stage, box).wait()
    assert {"pass:size_filter", "pass:distance+threshold"} <= set(to_compute(p.plan()))
    expected = ndimage.distance_transform_edt(mask * (np.arange(20) > 4)[:, None])
    np.testing.assert_array_equal(p.read(), expected >= np.percentile(expected, 99.9))


def test_an_edit_of_the_array_changes_the_value(engine):
    data = DATA.copy()
    p = cp.Pipeline(data, [ops.Invert("100%")], engine=engine)
    assert p.found_ops()[0].maximum == DATA.max()
    data[-1, -1] = 999
    assert p.found_ops()[0].maximum == 999
    assert p.read(0, np.s_[:1, :1]) == 999 - DATA[0, 0]


@pytest.mark.parametrize(
    "op",
    [ops.Threshold("otsu"), ops.Hysteresis("otsu", "99%"), ops.Normalize("1%", "99%")],
    ids=repr,
)
def test_a_blank_image_gives_nothing_and_a_flat_sample_is_an_error(engine, op):
    for value in (0, 65535):
        assert not cp.Pipeline(np.full((9, 9), value, np.uint16), [op], engine=engine).read().any()
    sparse = cp.open(np.broadcast_to(np.uint16(3), (2100, 2100)), chunks=256)
    with pytest.raises(cp.ChunkplanError, match=r"every voxel of the sample is 3.*give a number"):
        cp.Pipeline(sparse, [op], engine=engine).read(0, np.s_[:4, :4])


@pytest.mark.parametrize(
    ("data", "op", "cause"),
    [
        (DYES, ops.Threshold("otsu", 200), r"in channel 1: high \(200\) is below low \(4\d\d\)"),
        (np.uint16([[[0] * 99 + [5]]]), ops.Normalize("1%", "90%"), "must be above.*further apart"),
        (np.full((1, 2, 2), np.nan, "f4"), ops.Threshold("otsu"), "no finite voxel"),
    ],
)
def test_values_that_cannot_be_used_say_why(engine, data, op, cause):
    p = cp.Pipeline(cp.open(data, "cyx"), [op], engine=engine)
    for ask in (p.read, p.found_ops):
        with pytest.raises(cp.ChunkplanError, match=cause):
            ask()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.Threshold("yen"), "'otsu' or a percentile"),
        (lambda: ops.Threshold("101%"), "from 0% to 100%"),
        (lambda: ops.Threshold("nan%"), "from 0% to 100%"),
        (lambda: ops.Clip("99%", "1%"), r"high \(1%\) is below low \(99%\)"),
        (lambda: ops.Normalize("otsu", "otsu"), "must be above"),
        (lambda: ops.Scale("otsu"), "valid number"),
        (lambda: ops.Threshold("otsu").apply(DATA), "use a Pipeline"),
        (lambda: cp.Pipeline(DATA, [ops.Invert("99%"), ops.Invert()]), "cannot tell the range"),
    ],
)
def test_a_word_that_cannot_stand_is_refused(make, cause):
    with pytest.raises(cp.ChunkplanError, match=cause):
        make()


def test_recipes_commands_and_exports_keep_the_word(engine, tmp_path):
    class Same(cp.Op):
        def apply(self, block):
            return block

    chain = [ops.Clip({0: "1%", 1: 210}, "99.8%"), ops.Threshold("otsu")]
    assert parse_op("size_filter:min=50um^3,max=900") == ops.SizeFilter("50um^3", 900)
    assert list(map(parse_op, ["clip:low=0:1%,1:210,high=99.8%", "threshold:otsu"])) == chain
    assert chain[1].model_dump() == {"low": "otsu", "high": None}
    source = cp.open(DYES, "cyx")
    cp.Pipeline(source, chain, engine=engine).save(tmp_path / "a.yaml", with_source=False)
    loaded = cp.Pipeline.load(tmp_path / "a.yaml", engine, source=source)
    assert list(loaded.ops) == chain
    assert 'ops.Threshold(low="otsu")' in recipe.as_python(loaded)
    cp.export(loaded, tmp_path / "b.ome.zarr")
    assert "low: otsu" in (tmp_path / "b.ome.zarr" / "zarr.json").read_text()

    p = cp.Pipeline(DATA, [Same(), ops.Threshold("otsu"), Same()], 16, engine=engine)
    assert cp.verify(p)
    cp.export(p, tmp_path / "a.ome.zarr", verify_chunks=2)
    written = cp.Pipeline(tmp_path / "a.ome.zarr", engine=engine).read()
    np.testing.assert_array_equal(written, DATA > OTSU)
