import os
import re
import subprocess
import sys

import pytest


def cells_in(table):
    return [re.split(r" {2,}", line.strip()) for line in table.splitlines()]


def test_plan_prints_each_stage(run):
    chain = ["--op", "gaussian:sigma=4,truncate=2", "--op", "threshold:low=120"]
    code, out, _ = run(
        "plan", "synthetic://cells", *chain, "--level", "1", "--box", "96,512:1536,:1024"
    )
    assert code == 0
    assert cells_in(out)[-3:-1] == [
        ["source", "8 × 256 × 256", "60", "0", "60"],
        ["gaussian+threshold", "1 × 256 × 256", "16", "0", "16"],
    ]
    assert out.endswith("It reads 31 MB, and its chunks take 33 MB.\n")


def test_plan_explains_the_dispatches(run):
    chain = ["--op", "scale:2", "--op", "median:3", "--op", "cast:uint8"]
    out = run("plan", "synthetic://cells", *chain, "--explain")[1]
    assert out.splitlines()[-3:] == [
        "1. scale",
        "2. median + cast",
        "   median reads neighbours of what scale computes",
    ]
    out = run("plan", "synthetic://cells", *chain, "--explain", "--no-fuse")[1]
    assert out.splitlines()[-2:] == ["3. cast", "   fusion is turned off"]


def test_every_command_s_help_names_its_values_and_shares_its_flags(run):
    commands = ("view", "plan", "export", "verify", "info", "demo", "ops", "doctor")
    helps = {command: run(command, "-h")[1] for command in commands}
    values = {}
    for text in helps.values():
        for flag, value in re.findall(r"(?m)^  (--[a-z-]+) ?(\S*)", text):
            assert re.fullmatch("[A-Z]*", value), flag
            assert values.setdefault(flag, value) == value
    shared = ("--op OP", "--recipe FILE", "--memory SIZE", "--voxel-size SIZES")
    assert all(flag in helps[command] for flag in shared for command in commands[:4])


def test_plan_of_everything_counts_without_listing(run):
    assert "2,097,152" in run("plan", "synthetic://cells")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "nowhere\x1b[2J.zarr"], r"nowhere\x1b[2J.zarr: no such file"),
        (["view", "nowhere.zarr"], "no such file"),
        (["view", "synthetic://cells", "--op", "gaussian:sigma=-1"], "sigma cannot be -1"),
        (["view", "synthetic://cells", "--screenshot", "nowhere/a.png"], "no folder nowhere"),
        (["view", "synthetic://cells", "--device", "tpu"], "device must be"),
        (["demo", "--screenshot", "a.txt"], "must end in .png"),
        (["plan", "synthetic://cells", "--level", "9"], "the levels are 0 to 6"),
        (["plan", "synthetic://cells", "--box", "0:5000"], "outside the shape"),
        (["plan", "synthetic://cells", "--box", "a:b"], "cannot read the box"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(run, arguments, cause):
    code, _, error = run(*arguments)
    assert (code, error.count("\n")) == (1, 1)
    assert cause in error


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ("gausian", "did you mean 'gaussian'"),
        ("gaussian(sigma=2)", "write it like gaussian:sigma=2"),
        ("blur", "no op 'blur'; the ops are gaussian, mean, "),
        ("gaussian:sigma=1,sigma=2", "given twice"),
        ("gaussian:self=1", "no parameter 'self'"),
        ("gaussian:sigma=", "sigma cannot be None"),
        ("threshold:low=DAPI:1,DAPI:2", "low cannot be"),
        ("threshold:low=DAPI:1,2", "low cannot be"),
        ("threshold:low=DAPI:", "low cannot be"),
    ],
)
def test_a_mistyped_op_is_one_line_that_names_the_cause(run, op, cause):
    code, _, error = run("plan", "synthetic://cells", "--op", op)
    assert (code, error.count("\n")) == (1, 1)
    assert cause in error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lack a display")
def test_with_no_display_it_says_what_to_do(run, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    assert "xvfb-run" in run("view", "synthetic://cells")[2]


def test_info_prints_what_was_understood_with_overrides(run):
    cells = "synthetic://cells?shape=4,600,300"
    status, out, _ = run("info", cells, "--axes", "tyx", "--voxel-size", "2, 3", "--units", "nm")
    rows = cells_in(out)
    assert (status, rows[0]) == (0, ["cells: synthetic, uint8 image, 720 kB"])
    assert ["y", "nm", "600", "2", "0"] in rows
    assert ["1", "2 × 300 × 150", "8 × 256 × 256", "1 × 4 × 6"] in rows
    status, _, err = run("plan", cells, "--voxel-size", "2 um")
    assert (status, "cannot read the voxel size '2 um'" in err) == (1, True)


def test_a_terminal_with_only_ascii_still_gets_its_table():
    command = [sys.executable, "-m", "chunkplan", "info", "synthetic://cells", "--units", "µm"]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert (ran.returncode, b"4096 ? 16384 ? 16384" in ran.stdout) == (0, True)
