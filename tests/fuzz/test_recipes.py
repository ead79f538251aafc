"""Any recipe loads, and then saves as the same pipeline, or gets a clear error."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan._pipeline import recipe
from chunkplan._pipeline.catalogue import all_ops
from tests.support.fuzzing import (
    CELLS,
    examples,
    joined,
    lengths,
    mutated,
    numbers,
    result_or_refusal,
    small_numbers,
)

SAVED = [
    path.read_text("utf-8")
    for path in sorted((Path(__file__).parents[1] / "pipeline/recipe/version1").glob("*.yaml"))
]
WORDS = ["~", "yes", "zyx", "cyx", "um", "label", "zero", "uint8", "''", "*a", "&a 1", "&b [*b]"]
WORDS += ["otsu", "99.8%", "{0: 1%}", "50 um^3"]
SCALARS = lengths | st.sampled_from([*WORDS, "!!int 1", "<<", '"\\0"', '"\\ud800"', "(1, 2)"])


def listed(items, least=0, most=3):
    return joined(items, least, most, ", ").map("[{}]".format)


@st.composite
def mapping(draw, required, optional):
    """Now and then a value is of another type."""
    values = required | {k: v for k, v in optional.items() if draw(st.integers(0, 3)) == 3}
    pairs = (
        f"{k}: {draw(ANY if draw(st.integers(0, 15)) == 15 else v)}" for k, v in values.items()
    )
    return f"{{{', '.join(pairs)}}}"


ANY = st.recursive(SCALARS, lambda inner: listed(inner) | inner.map("{{z: {}}}".format))
VALUES = small_numbers | SCALARS | listed(lengths, 3, 3)
TARGETS = st.sampled_from(
    [
        f"'{CELLS}'",
        f"'warp://{CELLS}&affine=1,0,0,0,0,1,0,2,0,0,1,0'",
        *("dataset://source", "dataset://a", "dataset://b", "[a.tif, b.tif]"),
    ]
)
DETAILS = {
    "axes": st.sampled_from(["zyx", "cyx", "tyx", "[x, y, z]"]),
    "voxel_size": numbers | listed(numbers, 3, 3),
    "units": SCALARS,
    "offset": listed(numbers, 3, 3),
    "chunks": numbers,
    "kind": st.sampled_from(["label", "mask"]),
    "channel": numbers,
    "order": st.sampled_from(["xyz", "tzyx", "yx"]),
    "repeat": numbers.map("{{t: {}}}".format),
}
STORED = mapping({"path": st.just(f"'{CELLS}'")}, DETAILS)
IMAGES = st.deferred(
    lambda: TARGETS | STORED | mapping({"from": STORED}, DETAILS) | chains(TARGETS)
)


@st.composite
def entries(draw):
    name, cls = draw(st.sampled_from(list(all_ops().items())))
    values = {key: IMAGES if key in cls.op_inputs else VALUES for key in cls.model_fields}
    required = {key: values.pop(key) for key in list(values) if cls.model_fields[key].is_required()}
    return draw(mapping({name: mapping(required, values)}, {"enabled": st.just("no")}))


def chains(sources, **more):
    optional = {"chunks": numbers, "padding": st.just("zero")}
    return mapping({"source": sources, "ops": listed(entries(), 0, 2), **more}, optional)


RECIPES = chains(
    st.just(f"'{CELLS}'") | IMAGES,
    version=st.just("1"),
    inputs=mapping({}, {"a": IMAGES, "b": IMAGES}),
)


def check(content, folder, engine):
    (file := folder / "r.yaml").write_bytes(content)
    pipeline = None
    with result_or_refusal():
        loaded = cp.Pipeline.load(file, engine)
        assert loaded.plan(0, 0).stages
        pipeline = loaded
    if pipeline is not None:
        pipeline.save(file)
        again = cp.Pipeline.load(file, engine)
        assert again.info() == pipeline.info()
        assert [op.name for op in again.ops] == [op.name for op in pipeline.ops]
        compile(recipe.as_python(pipeline), "script", "exec")


@examples(40)
@given(text=RECIPES)
def test_recipes_from_the_grammar(engine, tmp_path, text):
    check(text.encode(), tmp_path, engine)


@examples(40)
@given(text=mutated(st.sampled_from(SAVED)), encoding=st.sampled_from(["utf-8"] * 5 + ["utf-16"]))
def test_damaged_recipes(engine, tmp_path, text, encoding):
    check(text.encode(encoding, "surrogatepass"), tmp_path, engine)
