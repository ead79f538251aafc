import json
import sys
from types import SimpleNamespace

import pytest

from chunkplan import ops

CELLS = "synthetic://cells?shape=8,32,32"


@pytest.fixture
def saved(tmp_path):
    def write(text):
        (tmp_path / "r.YML").write_text(f"version: 1\n{text}")
        return str(tmp_path / "r.YML")

    return write


@pytest.fixture
def viewed(run, monkeypatch):
    """The pipeline that `view` hands to its window, and what it says."""
    shown = []

    def window(pipeline):
        shown.append(pipeline)
        return SimpleNamespace(run=lambda: None)

    monkeypatch.setitem(sys.modules, "chunkplan._viewer.app", SimpleNamespace(App=window))

    def view(*arguments):
        code, _, error = run("view", *arguments)
        assert code == 0, error
        return shown.pop(), error

    return view


@pytest.fixture
def remember(config_folder):
    def write(**preferences):
        config_folder.mkdir(parents=True, exist_ok=True)
        (config_folder / "preferences.json").write_text(json.dumps({"version": 1} | preferences))

    return write


def test_plan_takes_a_recipe_as_its_source_or_for_other_data(run, saved):
    file = saved(f"source: {CELLS}\nchunks: 4\nops: [gaussian: 1]")
    out = run("plan", file, "--op", "threshold:3", "--axes", "tyx")[1]
    assert "8 × 32 × 32 tyx" in out
    assert " ".join(out.splitlines()[-2].split()[:6]) == "gaussian+threshold 1 × 4 × 4"
    out = run("plan", "synthetic://cells?shape=12,12", "--recipe", file)[1]
    assert " ".join(out.splitlines()[-2].split()) == "gaussian 4 × 4 9 0 9"


def test_a_recipe_s_mistakes_are_one_line(run, saved):
    warp = f"source: warp://{CELLS}&affine=1,0,0,0,0,1,0,0,0,0,1,0"
    for text, options, cause in [
        ("ops: [scale]", [], "names no source"),
        ("ops: [scael]", [], "r.YML, line 2: there is no op 'scael'"),
        ("", ["--recipe", "other.yaml"], "is a recipe too"),
        (warp, ["--units", "nm"], "source is a pipeline"),
    ]:
        code, _, error = run("plan", saved(text), *options)
        assert (code, error.count("\n"), cause in error) == (1, 1, True)


def test_view_shows_a_recipe(viewed, saved):
    file = saved(f"source: {{path: '{CELLS}', forbidden_is_empty: true}}\nops: [scale: 2]")
    pipeline, _ = viewed(file, "--device", "cpu")
    assert (pipeline.ops, pipeline.source.forbidden_is_empty) == ((ops.Scale(2),), True)
    file = saved(f"source: {{source: '{CELLS}', ops: [scale: 3]}}")
    assert viewed(file, "--device", "cpu")[0].ops == (ops.Scale(3),)


def test_view_takes_what_is_not_given_from_the_preferences(viewed, run, remember):
    remember(device="cpu", memory=7_000_000)
    engine = viewed(CELLS)[0].engine
    assert (engine.backend.settings.wanted_device, engine.stats().budget_bytes) == (
        "cpu",
        7_000_000,
    )
    assert viewed(CELLS, "--memory", "9MB")[0].engine.stats().budget_bytes == 9_000_000
    remember(device="cuda:99")
    assert "the remembered device, cuda:99, cannot be used" in viewed(CELLS)[1]
    assert viewed(CELLS, "--device", "cpu")[1] == ""
    assert run("view", CELLS, "--device", "cuda:99")[0] == 1


def test_view_falls_back_from_too_large_a_budget_only_if_it_was_remembered(
    viewed, run, remember, machine, monkeypatch
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    remember(memory=8 * 10**9)
    pipeline, error = viewed(CELLS, "--device", "cpu")
    assert pipeline.engine.stats().budget_bytes == 2**30
    assert "remembered memory cannot be used" in error
    code, _, error = run("view", CELLS, "--device", "cpu", "--memory", "8GB")
    assert (code, "more than the" in error) == (1, True)
