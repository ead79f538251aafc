"""The manual's examples run, and its tables agree with the code.

Examples that open a window are run by `tests/viewer/test_manual.py`. Not run at all are `pip` and
`dev.py` commands, which install packages, and the PyTorch example unless that is installed.
"""

import re
import sys
import tomllib
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._export.cluster import local_cluster
from tests.support import manual, surface
from tests.support.manual import PAGES

CLUSTERS = {"dask_jobqueue": "SLURMCluster", "dask_cuda": "LocalCUDACluster"}
OUTPUTS = {
    code: output
    for (_, _, code), (_, language, output) in pairwise(manual.blocks())
    if language == "text"
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, make_engine):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("chunkplan._pipeline.engine._default", make_engine())


@pytest.fixture(scope="module")
def stand_in():
    """For a cluster that would need a batch system or a GPU: one local worker, on loopback."""
    pytest.importorskip("distributed")
    with local_cluster(1) as client:
        cluster = SimpleNamespace(scale=lambda jobs: None, get_client=lambda: client)
        yield lambda **options: nullcontext(cluster)


@pytest.mark.parametrize("code", manual.scripts(with_window=False))
def test_a_script_runs_and_prints_what_is_shown_below_it(code, request, monkeypatch, capsys):
    if "import torch" in code:
        pytest.importorskip("torch")
    for module, name in CLUSTERS.items():
        if module in code:
            package = SimpleNamespace(**{name: request.getfixturevalue("stand_in")})
            monkeypatch.setitem(sys.modules, module, package)
    manual.write_files_named_in(code)
    manual.run_script(code)
    if code in OUTPUTS:
        assert capsys.readouterr().out == OUTPUTS[code]


@pytest.mark.parametrize("arguments", manual.commands(with_window=False))
def test_a_command_succeeds(arguments, run):
    manual.write_files_named_in(" ".join(arguments))
    status, out, error = run(*arguments)
    assert (status, bool(out)) == (0, True), error


def test_no_example_escapes_by_its_label():
    for page, language, body in manual.blocks():
        assert language in ("python", "sh", "yaml", "toml", "text", ""), page
        if language not in ("python", "sh"):
            assert not re.search(r"^(import|chunkplan) ", body, re.MULTILINE), page


def test_the_entry_point_groups_are_those_that_are_read():
    source = "".join(each.read_text("utf-8") for each in (manual.ROOT / "src").rglob("*.py"))
    for _, _, body in manual.blocks("toml"):
        (group,) = tomllib.loads(body)["project"]["entry-points"]
        assert f'"{group}"' in source


def rows(page, heading):
    """The cells of the table whose first column has this heading."""
    table = PAGES[page].split(f"\n| {heading} |")[1].split("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def quoted(*cells):
    return {each for cell in cells for each in re.findall(r"`([^`]+)`", cell)}


def listed(page, heading):
    return quoted(*(row[0] for row in rows(page, heading)))


def pinned_members(name):
    return {line.removeprefix(f"{name}.") for line in surface.pinned(rf"{name}\.")}


def test_the_table_of_ops_has_each_op_with_its_parameters():
    """`per_plane` is explained once, below the table."""
    found = {
        name + re.sub(r"(, )?\*\)", ")", surface.signature(cls).replace(", per_plane=False", ""))
        for name in ops.__all__
        if isinstance(cls := getattr(ops, name), type)
    }
    assert listed("ops.md", "In `chunkplan.ops`") == found


@pytest.mark.parametrize(
    ("page", "heading", "owner"),
    [
        ("api.md", "In `chunkplan`", "chunkplan"),
        ("api.md", "Of a `Pipeline`", "Pipeline"),
        ("api.md", "Of a `View`", "View"),
        ("batching.md", "Field", "StageStats"),
    ],
)
def test_a_table_of_members_is_whole_and_true(page, heading, owner):
    assert listed(page, heading) == pinned_members(owner)


def test_the_table_of_results_is_whole_and_true():
    tabled = {name.strip("`"): quoted(text) for name, text in rows("api.md", "Type")}
    assert tabled == {name: pinned_members(name) for name in tabled}
    assert {cls.__name__ for cls in surface.RESULTS} - set(tabled) == {"StageStats", "Times"}


def test_the_table_of_an_op_s_members_is_whole():
    names = {each.split("(")[0] for each in listed("writing.md", "Member")}
    assert names == set(surface.members(cp.Op))


def test_every_command_is_listed_and_every_option_that_is_named_exists():
    lines = [line.split()[2:] for line in surface.pinned(r"\$")]
    assert listed("index.md", "Command") == {words[0] for words in lines}
    options = {"--help", *(each for words in lines for each in "/".join(words).split("/"))}
    for page in PAGES.keys() - {"performance.md", "architecture.md"}:
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", PAGES[page])) <= options, page


def test_the_readme_links_to_every_page_and_to_nothing_that_is_missing():
    targets = set(re.findall(r"\]\((?!https?:)([^)#]+)", PAGES["README.md"]))
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= targets
    assert not [each for each in targets if not (manual.ROOT / each).exists()]


def test_the_architecture_names_files_and_members_that_exist():
    root = Path(cp.__file__).parent
    texts = {path: path.read_text("utf-8") for path in root.rglob("*.py")}
    quoted = set(re.findall(r"`([\w./]+)`", PAGES["architecture.md"]))
    files = {each for each in quoted if re.fullmatch(r"(_|ops/)[\w/]+\.py|\w+\.py", each)}
    assert files
    assert not {each for each in files if not any(path.match(each) for path in texts)}
    members = [each.split(".") for each in quoted if re.fullmatch(r"[A-Z][a-z]\w+\.\w+", each)]
    assert members
    for cls, name in members:
        pattern = re.compile(rf"^class {cls}\b.*?^    def {name}\(", re.MULTILINE | re.DOTALL)
        assert any(map(pattern.search, texts.values())), f"{cls}.{name}"
