import shutil
import subprocess

import numpy as np
import pytest

from benchmarks import revisions, workloads
from benchmarks.harness import fingerprint
from benchmarks.harness.figure import MeasurementError
from benchmarks.harness.process import ROOT

RAN = {"kernels": ["a"], "files": ["chunkplan/used.py"]}
FILES = {
    "used.py": "from chunkplan.limits import MOST\ndef f():\n    return MOST\n",
    "limits.py": "MOST = 1\n",
    "unused.py": "def g():\n    return 1\n",
}


@pytest.mark.parametrize(
    ("edits", "ran", "expected"),
    [
        ({}, {}, []),
        ({"unused.py": "def g():\n    return 2\n"}, {}, []),
        ({"used.py": f'"""Words."""\n# More.\n\n{FILES["used.py"]}'}, {}, []),
        ({"used.py": FILES["used.py"] + "x = 1\n"}, {}, ["chunkplan/used.py"]),
        ({"limits.py": "MOST = 2\n"}, {}, ["chunkplan/limits.py"]),
        ({"new.py": "x = 1\n"}, {"files": ["chunkplan/new.py"]}, ["chunkplan/new.py"]),
        ({}, {"kernels": ["b"]}, ["the generated kernels"]),
    ],
)
def test_only_what_a_workload_runs_counts_as_a_difference(tmp_path, edits, ran, expected):
    for side, files in (("old", FILES), ("new", FILES | edits)):
        (tmp_path / side / "chunkplan").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / side / "chunkplan" / name).write_text(text)
    assert fingerprint.differences(RAN, RAN | ran, tmp_path / "old", tmp_path / "new") == expected


@pytest.fixture
def small_median(tmp_path):
    """The workload reads its voxels from this file."""
    name = "x".join(map(str, workloads.MEDIAN_VOLUME))
    np.save(tmp_path / name, np.ones((8, 8, 8), np.uint8))
    return tmp_path


def test_a_revision_is_checked_out_and_seen_to_run_its_own_code(small_median, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("there is no git")
    repository = small_median / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("*.pyc"))
    for command in ("init", "add src", "-c user.name=test -c user.email= commit -m first"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, capture_output=True)
    monkeypatch.setattr(revisions, "ROOT", repository)
    with pytest.raises(MeasurementError, match="cannot check out elsewhere"):
        revisions.source_of("elsewhere", small_median)
    source = revisions.source_of("HEAD", small_median)
    found = revisions.trace("median", small_median, source)
    assert found["source"] == str(source)
    assert "chunkplan/_schedule/state.py" in found["files"]
    assert "chunkplan/_export/local_cluster.py" not in found["files"]


def test_only_the_workloads_that_differ_are_timed(tmp_path, monkeypatch, capsys):
    def trace(name, folder, source):
        return {"kernels": [name == "edit" and source], "files": []}

    monkeypatch.setattr(revisions, "write_inputs", lambda *_: None)
    monkeypatch.setattr(revisions, "trace", trace)
    monkeypatch.setattr(revisions, "timed", lambda name, *_: [name])
    assert list(revisions.run(tmp_path, ["median", "edit"], "old", "new")) == ["edit"]
    assert "median: the same kernels and code" in capsys.readouterr().out
