"""The commands that open a window, each in a process of its own."""

import subprocess
import sys

import numpy as np
import pytest
import zarr

pytestmark = pytest.mark.usefixtures("display")


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True
    )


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
    assert int(blocks) > 4 * int(calls) > 0
    assert "against one block a call" in done.stdout.splitlines()[-1]
    assert (tmp_path / "demo.png").stat().st_size > 50_000


def test_with_no_qt_the_error_says_what_to_install():
    code = "import sys; sys.modules['qtpy'] = None; from chunkplan._cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "with its extra 'qt'" in done.stderr
