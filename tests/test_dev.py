"""The set-up script's decisions. Nothing here installs anything."""

import os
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
