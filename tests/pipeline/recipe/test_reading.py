import math
import sys

import pytest

import chunkplan as cp
from chunkplan import ops

CELLS = "synthetic://cells?shape=8,32,32"
HEAD = f"version: 1\nsource: {CELLS}\n"


@pytest.fixture
def load(tmp_path, engine):
    def loaded(content):
        (tmp_path / "r.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return cp.Pipeline.load(tmp_path / "r.yaml", engine)

    return loaded


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("threshold: {low: 1e3}", ops.Threshold(1000)),
        ("threshold: {low: 1E-3, high: inf}", ops.Threshold(0.001, math.inf)),
        ("threshold: {low: 010, high: None}", ops.Threshold(10)),
        ("threshold: {low: \N{MINUS SIGN}.5, high: '7'}", ops.Threshold(-0.5, 7)),
        ("threshold: {low: &x 3, high: *x}", ops.Threshold(3, 3)),
        ("median: {size: 3e0, per_plane: no}", ops.Median(3)),
        ("Top-Hat: {Size: 3, Per Plane: YES}", ops.TopHat(3, per_plane=True)),
        ("DifferenceOfGaussians: {LowSigma: 1}", ops.DifferenceOfGaussians(1)),
        ("gaussian: 0.5 \N{MICRO SIGN}m", ops.Gaussian("0.5 \N{MICRO SIGN}m")),
        ("gaussian: 1\N{GREEK SMALL LETTER MU}m", ops.Gaussian("1\N{GREEK SMALL LETTER MU}m")),
        ("gaussian: (1, 2, 2)", ops.Gaussian((1, 2, 2))),
        ("gaussian: 1, 2, 2", ops.Gaussian((1, 2, 2))),
        ("gaussian:\t2\t# smooth", ops.Gaussian(2)),
        ("gaussian:\n\xa0\xa0\xa0\xa0sigma: 2", ops.Gaussian(2)),
        ("cast: UInt16", ops.Cast("uint16")),
        ("Enabled: On\n  scale:", ops.Scale()),
    ],
)
def test_an_op_as_people_type_it(load, text, op):
    assert load(f"{HEAD}ops:\n- {text}\n").ops == (op,)


@pytest.mark.parametrize("name", ["no", "010", "1:30", "1e3", "2024-01-02", "None"])
def test_a_name_stays_text(load, name):
    assert load(f"{HEAD}name: {name}").name == name


def test_enabled_may_stand_among_the_parameters(load):
    text = "ops:\n- gaussian: {sigma: 1, enabled: no}\n- scale: {Enabled: yes}"
    assert load(HEAD + text).ops == (ops.Scale(),)


def test_keys_and_choices_in_any_case(load):
    text = f"---\nVERSION: '1'\nSource: {{Path: '{CELLS}', Axes: TYX, Kind: Label, Voxel Size: 2}}"
    loaded = load(f"{text}\nPadding: Zero\nChunks: 1e1\nOps:\n...\n")
    info = loaded.info()
    assert (info.axes, info.kind, info.voxel_size) == (("t", "y", "x"), "label", (0.5, 2, 2))
    assert (loaded.padding, loaded.chunks) == ("zero", 10)


BOMB = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))
ROW = "".join(f"  a{i}: dataset://a{i + 1}\n" for i in range(2000))
LADDER = "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "it is empty"),
        ("- gaussian", 1, "starts with 'version: 1', but this is a list"),
        (f"source: {CELLS}", 1, "it has no version"),
        ("novel: 1\nversion: 2", 2, "version 2, and this release reads up to version 1; upgrade"),
        ("version: one", 1, "version must be a positive number, not 'one'"),
        (HEAD + "paddin: zero", 3, "no key 'paddin' (did you mean 'padding'?)"),
        (HEAD + "padding: mirror", 3, "padding must be edge or zero, not 'mirror'"),
        (HEAD + "name: a\nname: b", 4, "'name' is given twice, first on line 3"),
        (HEAD + "name: a\nName: b", 4, "'name' is given twice, first on line 3"),
        (HEAD + "chunks: 0", 3, "chunks must be a whole number of at least 1"),
        (HEAD + "ops: [scale]\nchunks: [4, 4]", 4, "chunks has 2 values"),
        (HEAD + "ops: gaussian", 3, "ops must be a list"),
        (HEAD + "ops:\n- gausian: 2", 4, "no op 'gausian' (did you mean 'gaussian'?)"),
        (HEAD + "ops:\n- gaussian:sigma=2", 4, "with a space after the colon"),
        (HEAD + "ops:\n- op: gaussian\n  sigma: 2", 4, "the op's own name is the key"),
        (HEAD + "ops:\n- gaussian", 4, "sigma is required"),
        (HEAD + "ops:\n- gaussian:\n    sigam: 2", 5, "'sigam' (did you mean 'sigma'?)"),
        (HEAD + "ops:\n- gaussian:\n  sigma: 2", 5, "indent a parameter further"),
        (HEAD + "ops:\n- gaussian: 2\n  median: 3", 5, "start another op with '- median'"),
        (HEAD + "ops:\n- gaussian: 2\n  enable: no", 5, "did you mean 'enabled'?"),
        (HEAD + "ops:\n- gaussian: 2\n  enabled: maybe", 5, "must be true or false"),
        (HEAD + "ops:\n- gaussian:\n    truncate: 3\n    sigma: -1", 6, "sigma cannot be -1"),
        (HEAD + "ops:\n- gaussian:\n    sigma: 1,5", 5, "write a fraction as 1.5"),
        (HEAD + "ops:\n- gaussian: {sigma: 1,5}", 4, "write a fraction as 1.5"),
        (HEAD + "ops:\n- threshold:\n    low: 1:30", 5, "low cannot be '1:30'"),
        (HEAD + "ops:\n- threshold:\n    low: true", 5, "low cannot be true or false"),
        (HEAD + "ops:\n- gaussian: " + "9" * 5000, 4, "must be finite"),
        (HEAD + "ops:\n- scale\n- gaussian: [1, 2]\n- scale", 5, "sigma has 2 values"),
        (HEAD + "ops:\n- scale\n- add: absent.tif", 5, "absent.tif: no such file"),
        (HEAD + "ops:\n- add: dataset://sorce", 4, "did you mean 'source'?"),
        (HEAD + "ops:\n- add: warp://a.tif", 4, "warp://<image>?field=<source>"),
        (HEAD + "ops:\n- add: {other: {ops: [scale]}}", 4, "has ops, but no source"),
        (HEAD + "ops:\n\t- scale", 4, "indented with a tab"),
        (HEAD + "ops: [scale\nname: a", 3, "not valid YAML"),
        (HEAD + "name: 'open\nops: []", 3, "not valid YAML"),
        (f"```yaml\n{HEAD}```", 1, "remove the ``` lines"),
        (HEAD + "name: a\0", 3, "control character"),
        (HEAD + "---\nversion: 1", 4, "a second document"),
        (HEAD + "[a]: b", 3, "a key must be a name"),
        (HEAD.encode() + "name: 2 µm".encode("cp1252"), 3, "save the file as UTF-8"),
        (HEAD + "inputs:\n  Source: a.tif", 4, "cannot be called 'Source'"),
        (HEAD + "inputs:\n  a: dataset://b\n  b: dataset://a", 5, "a cycle: a -> b -> a"),
        (HEAD + "inputs:\n" + ROW, 204, "it has over 200 inputs"),
        (HEAD + "inputs:\n" + ROW.partition("  a200:")[0], 54, "over 50 inputs"),
        (HEAD + "a0: &a0 x\n" + BOMB, 8, "aliases stand for over 10,000 values"),
        (HEAD + "a0: &a0 x\n" + LADDER, 35, "nested more than 32 deep"),
        (HEAD + "ops: &a [*a]", 3, "no finished anchor"),
        (HEAD + "ops: " + "[" * 100_000, 3, "nested more than 32 deep"),
        ("version: 1\nsource: absent.zarr", 2, "absent.zarr: no such file"),
        ("version: 1\nsource: *.tif", 2, "quote text that starts with *"),
        ('version: 1\nsource: "C:\\new\\a.tif"', 2, "Windows path in single quotes"),
        ('version: 1\nsource: "C:\\data.tif"', 2, "Windows path in single quotes"),
        ("version: 1\nsource:\n  axes: zyx", 3, "source needs a path"),
        (f"version: 1\nsource:\n  path: {CELLS}\n  axes: zyq", 4, "distinct letters"),
        (f"version: 1\nsource:\n  path: {CELLS}\n  voxel_size: 2 um", 4, "a positive number"),
        (f"version: 1\nsource:\n  path: {CELLS}\n  channel: 0", 3, "no channel to choose"),
        (f"version: 1\nsource:\n  path: {CELLS}\n  order: yx", 3, "each of the axes zyx once"),
        (f"version: 1\nsource:\n  path: {CELLS}\n  offset: [1, 2]", 3, "offset has 2 values"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_mistake_gets_its_file_line_and_cause(load, tmp_path, text, line, cause):
    with pytest.raises(cp.ChunkplanError) as raised:
        load(text)
    assert str(raised.value).startswith(f"{tmp_path / 'r.yaml'}, line {line}: ")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "name: !!python/object/apply:bait.run []",
        "name: !!python/module:bait",
        "ops: [bait.Op]",
        "ops: ['bait:Op']",
        "ops: [{wrap: {function: bait.run, halo: 0}}]",
        "ops: [{gaussian: \"__import__('bait')\"}]",
    ],
)
def test_nothing_is_imported_or_run_from_a_recipe(load, tmp_path, monkeypatch, text):
    (tmp_path / "bait.py").write_text("from chunkplan.ops import Scale as Op\nrun = str")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(cp.ChunkplanError, match="line 3"):
        load(HEAD + text)
    assert "bait" not in sys.modules


def test_neither_a_replaced_source_nor_a_disabled_step_needs_its_file(engine, tmp_path):
    text = "version: 1\nsource: absent.zarr\nops:\n- add: absent.tif\n  enabled: false"
    (tmp_path / "r.yaml").write_text(text)
    assert cp.Pipeline.load(tmp_path / "r.yaml", engine, source=CELLS).ops == ()


def test_a_name_that_the_recipe_does_not_define_is_the_engine_s(load, engine):
    expected = cp.Pipeline(CELLS, [ops.Scale(2)], name="twice", engine=engine).read()
    loaded = load("version: 1\nsource: dataset://twice")
    assert not any(stage.compute for stage in loaded.plan().stages)
    assert (loaded.read() == expected).all()


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    for path, cause in [
        (tmp_path / "absent.yaml", "cannot read .*absent.yaml"),
        (tmp_path, "cannot read"),
        ("https://user:secret@127.0.0.1/r.yaml", "on disk, unlike https://127.0.0.1/r.yaml"),
        (None, "cannot be None"),
    ]:
        with pytest.raises(cp.ChunkplanError, match=cause):
            cp.Pipeline.load(path)
