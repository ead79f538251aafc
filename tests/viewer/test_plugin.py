"""The manifest, and the commands that open a window, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import zarr

pytestmark = pytest.mark.usefixtures("display")
ROOT = Path(__file__).parents[2]


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True
    )


def test_the_manifest_is_valid_and_its_commands_import():
    assert "valid!" in run("npe2", "validate", "--imports", ROOT / "napari.yaml").stdout


def test_view_saves_a_screenshot_and_prints_statistics(tmp_path):
    cells, picture = "synthetic://cells?shape=32,600,600", tmp_path / "view.png"
    done = run("chunkplan", "view", cells, "--op", "gaussian:sigma=2", "--screenshot", picture)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "mean batch" in done.stdout
    middle = iio.imread(picture)[300:600, 550:900, :3]
    assert 0.02 < (middle.min(axis=2) > 150).mean() < 0.5


def test_view_fails_if_a_chunk_did(tmp_path):
    zarr.create_array(tmp_path / "a", data=np.ones((16, 16), np.uint8), chunks=(8, 8))
    (tmp_path / "a/c/1/1").write_bytes(b"torn")
    done = run("chunkplan", "view", tmp_path / "a", "--screenshot", tmp_path / "view.png")
    assert done.returncode == 1
    assert "error: cannot read" in done.stderr


def test_the_demo_pans_and_batches(tmp_path):
    done = run("chunkplan", "demo", "--screenshot", tmp_path / "demo.png")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    counts, _ = done.stdout.split("\nSeconds, ")
    _, calls, blocks, *_ = counts.splitlines()[-1].replace(",", "").split()
    assert int(blocks) > int(calls) > 0
    assert (tmp_path / "demo.png").stat().st_size > 50_000
