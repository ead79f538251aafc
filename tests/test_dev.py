"""The set-up script's decisions. Nothing here installs anything."""

import os
import subprocess
import sys

import pytest

import dev

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses shell scripts as programs")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on a PATH that holds nothing else."""
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "env").symlink_to("/usr/bin/env")

    def add(name, script=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return add


@pytest.mark.parametrize(
    ("version", "extra"),
    [("11.8", None), ("12.4", "cuda12"), ("13.0", "cuda13"), ("14.1", "cuda13")],
)
def test_the_cuda_extra_follows_the_driver(program, version, extra):
    assert dev.cuda_extra() is None
    program(
        "nvidia-smi", f"echo '| NVIDIA-SMI 570.1  Driver Version: 570.1  CUDA Version: {version} |'"
    )
    assert dev.cuda_extra() == extra


@pytest.fixture
def lacks_a_library(monkeypatch):
    monkeypatch.setattr(dev, "LIBRARIES", {"libc.so.6": "libc6", "libabsent.so.1": "libabsent1"})
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(os, "geteuid", lambda: 0)


@pytest.mark.usefixtures("lacks_a_library")
def test_on_debian_it_says_what_it_installs_first(program, capfd):
    program("dpkg")
    program("apt-get", 'echo "apt-get $*"')
    dev.set_up_system()
    notice, _, installed = capfd.readouterr().out.splitlines()
    assert "installing system packages with apt-get: libabsent1" in notice
    assert installed == "apt-get -qq install -y libabsent1 libgl1-mesa-dri fonts-dejavu-core"


@pytest.mark.usefixtures("lacks_a_library", "program")
def test_elsewhere_it_names_what_is_missing(capfd):
    dev.set_up_system()
    assert capfd.readouterr().out.endswith("install them: libabsent.so.1 (Debian: libabsent1)\n")


def test_pip_runs_only_for_what_it_has_not_installed_for_this_project(tmp_path, monkeypatch):
    python, log = tmp_path / dev.INTERPRETER, tmp_path / "log"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho "$*" >> {log}\ncase "$*" in *broken) exit 1; esac\n')
    python.chmod(0o755)

    def runs_pip(*wanted):
        log.write_text("")
        dev.pip_install(tmp_path, wanted)
        return "-m pip install" in log.read_text()

    assert [runs_pip("a", "b"), runs_pip("b"), runs_pip("a", "c")] == [True, False, True]
    assert not runs_pip("b", "c")
    for _ in range(2):
        with pytest.raises(SystemExit):
            runs_pip("broken")
    monkeypatch.setattr(dev, "project", dict)
    assert runs_pip("a")


def test_the_gpu_benchmark_gets_its_arguments(monkeypatch):
    commands = []
    monkeypatch.setattr(dev, "run_for_gpu", lambda *command: commands.append(command))
    dev.gpu_bench(["--no-docs"])
    assert commands == [("-m", "benchmarks", "gpu", "--no-docs")]


@pytest.mark.parametrize("failing", ["nothing", "setup", "lint", "docs", "test"])
def test_ci_fails_and_shows_why_if_any_step_does(program, monkeypatch, tmp_path, failing):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    program("python", f'echo "ran $2"; test "$2" != {failing}')
    ran = subprocess.run(["bash", dev.ROOT / ".ci/run"], capture_output=True, text=True)
    steps = {line[4:] for line in ran.stdout.splitlines() if line.startswith("ran ")}
    if failing == "nothing":
        assert (ran.returncode, steps) == (0, {"setup", "lint", "docs", "test"})
    else:
        assert (ran.returncode, failing in steps) == (1, True)
