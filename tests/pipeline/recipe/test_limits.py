"""A recipe past a limit is refused under caps on memory and CPU, before anything is opened."""

import json

import pytest

import chunkplan as cp
from chunkplan import ops
from tests.support.capped import capped

CELLS = "synthetic://cells?shape=4,8,8"
# Were it opened, that would be the error.
HEAD = "version: 1\nsource: absent.zarr\n"
MIB = 2**20


def row(count, link, last="absent.zarr"):
    inputs = "".join(
        f"  a{i}: {link.replace('NEXT', f'dataset://a{i + 1}')}\n" for i in range(count)
    )
    return f"version: 1\nsource: dataset://a0\ninputs:\n{inputs}  a{count}: {last}\n"


def aliases(first, link, count):
    rest = "".join(f"a{i + 1}: &a{i + 1} {link.replace('*', f'*a{i}')}\n" for i in range(count))
    return f"{HEAD}a0: &a0 {first}\n{rest}"


def warps(count, image="absent.zarr"):
    return image if count == 0 else f"warp://{image}&field={warps(count - 1)}".replace("&", "?", 1)


def padded(text, size):
    return text + "#" * (size - len(text))


DOUBLING = "{source: NEXT, ops: [add: NEXT]}"
PAST = {
    "bytes": (padded(HEAD, MIB + 1), "cannot be over 1 MiB"),
    "values": (f"{HEAD}ops: [{'a, ' * 20_000}]", "over 20,000 values"),
    "documents": (HEAD + "---\n" * 20_000, "over 20,000 values"),
    "one value": (f"{HEAD}name: {'a' * 8193}", "over 8,192 characters"),
    "lists": (f"{HEAD}ops: {'[' * 500_000}", "nested more than 32 deep"),
    "blocks": (f"{HEAD}ops:\n{'- ' * 250_000}", "nested more than 32 deep"),
    "pipelines": (f"version: 1\nsource: {'{source: ' * 32}a{'}' * 32}", "nested more than 32 deep"),
    "aliases, deep": (aliases("x", "[*]", 5000), "nested more than 32 deep"),
    "aliases, wide": (aliases("x", f"[{'*, ' * 9}]", 20), "aliases stand for over 10,000"),
    "aliases, long": (aliases("x" * 8000, f"[{'*, ' * 200}]", 1), "aliases stand for over 10,000"),
    "aliases, merged": (aliases("{k: x}", "{<<: [*, *, *]}", 12), "aliases stand for over 10,000"),
    "ops": (f"{HEAD}ops: [{'scale, ' * 201}]", "over 200 ops"),
    "ops of inputs": (row(3, f"{{source: NEXT, ops: [{'scale, ' * 67}]}}"), "over 200 ops"),
    "inputs": (row(200, "absent.zarr"), "over 200 inputs"),
    "inputs in a row": (row(50, DOUBLING), "over 50 inputs each read the next"),
    "nested in a row": (row(5, f"{'{source: ' * 10}NEXT{'}' * 10}"), "over 50 inputs each read"),
    "warps": (f"version: 1\nsource: {warps(9)}", "over 8 warps in one URL"),
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    files = {case: str(folder / f"{i}.yaml") for i, case in enumerate([*PAST, "huge"])}
    for case, file in files.items():
        with open(file, "w") as stream:  # noqa: PTH123
            # The huge one is sparse, and larger than the cap.
            stream.write(PAST[case][0]) if case in PAST else stream.truncate(2**30)
    script = f"for file in {json.dumps([*files.values()])}:\n"
    script += "    print(refusal(lambda: cp.Pipeline.load(file)))"
    return dict(zip(files, capped(script, extra_bytes=128 * MIB, cpu_seconds=20), strict=True))


@pytest.mark.parametrize("case", PAST)
def test_a_recipe_past_a_limit_is_refused(messages, case):
    assert PAST[case][1] in messages[case]


def test_a_huge_file_is_not_read(messages):
    assert "cannot be over 1 MiB" in messages["huge"]


@pytest.mark.parametrize(
    "text",
    [
        padded(f"version: 1\nsource: {CELLS}\n", MIB),
        f"version: 1\nsource: {CELLS}\nname: {'a' * 8192}\nops: [{'scale, ' * 200}]",
        f"version: 1\nsource: {'{source: ' * 31}'{CELLS}'{'}' * 31}",
        row(199, CELLS, CELLS),
        # Were a shared input followed once for each reader, it would take 2^49 steps.
        row(49, DOUBLING, CELLS),
    ],
    ids=["bytes", "ops", "pipelines", "inputs", "inputs in a row"],
)
def test_a_recipe_at_a_limit_loads_plans_and_saves(engine, tmp_path, text):
    (tmp_path / "r.yaml").write_bytes(text.encode())
    pipeline = cp.Pipeline.load(tmp_path / "r.yaml", engine)
    pipeline.save(tmp_path / "again.yaml")
    again = cp.Pipeline.load(tmp_path / "again.yaml", engine)
    assert [s.name for s in again.plan().stages] == [s.name for s in pipeline.plan().stages]


def test_what_could_not_be_loaded_is_not_saved(engine, tmp_path):
    with pytest.raises(cp.ChunkplanError, match="over 200 ops"):
        cp.Pipeline(CELLS, [ops.Scale(2)] * 201, engine=engine).save(tmp_path / "r.yaml")
    assert not list(tmp_path.iterdir())


def test_a_url_has_the_same_limits_outside_a_recipe():
    with pytest.raises(cp.ChunkplanError, match="over 8 warps in one URL"):
        cp.open(warps(9))
    with pytest.raises(cp.ChunkplanError, match="over 8,192 characters"):
        cp.open("a" * 8193)
