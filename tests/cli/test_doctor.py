import sys

import pytest

from chunkplan._cli import checkup
from chunkplan._devices import cuda_device
from chunkplan._errors import DeviceError


@pytest.fixture
def machine(monkeypatch):
    def make(driver, cupies):
        monkeypatch.setattr(checkup, "driver_version", lambda: driver)
        monkeypatch.setattr(checkup, "installed_cupies", lambda: cupies)
        monkeypatch.setattr(sys, "platform", "linux")

    return make


@pytest.mark.parametrize(
    ("driver", "arguments", "status", "extra"),
    [
        (None, [], 0, "cuda13"),
        (None, ["--device", "cuda"], 1, "cuda13"),
        ((12, 4), [], 1, "cuda12"),
    ],
)
def test_without_cupy_it_tests_the_cpu_and_gives_the_install_command(
    run, machine, monkeypatch, driver, arguments, status, extra
):
    machine(driver, [])
    monkeypatch.setitem(sys.modules, "cupy", None)
    code, out, _ = run("doctor", *arguments)
    assert (code, out.count("CPU against SciPy: ok"), "GPU against" in out) == (status, 4, False)
    assert f"-m pip install 'napari-chunkplan[{extra}]'" in out
    assert all(word in out for word in ("numpy 2.", "numba 0.", "Device     CPU"))


def test_it_tests_the_device_against_the_cpu(run, device):
    code, out, _ = run("doctor", "--device", device)
    assert (code, out.count("GPU against CPU: ok")) == (0, 4 * (device == "cuda"))
    assert ("(cuda:0), " in out) == (device == "cuda")


def test_a_gpu_that_computes_wrongly_fails_the_self_test(run, emulated_gpu, monkeypatch):
    real = cuda_device.cuda_source
    monkeypatch.setattr(cuda_device, "cuda_source", lambda t: real(t).replace("powf(", "fmodf("))
    code, out, _ = run("doctor")
    assert code == 1
    assert "gaussian+gamma, GPU against CPU: FAILED: 14,430 of 14,430 values differ" in out
    assert "median, GPU against CPU: ok" in out


@pytest.mark.parametrize(
    ("driver", "cupies", "error", "advice"),
    [
        ((11, 8), [], "", ["driver for CUDA 12", "[cuda12]"]),
        (None, ["cupy-cuda13x"], "", ["driver for CUDA 13", "try again"]),
        ((14, 0), [], "", ["[cuda13]"]),
        ((12, 6), ["cupy-cuda13x"], "", ["uninstall cupy-cuda13x", "[cuda12]"]),
        ((13, 0), ["cupy", "cupy-cuda13x"], "", ["uninstall cupy cupy-cuda13x", "[cuda13]"]),
        ((13, 0), ["cupy-cuda13x"], "cudaErrorNoDevice", ["CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_the_remedy_suits_the_machine(monkeypatch, driver, cupies, error, advice):
    monkeypatch.setattr(sys, "platform", "linux")
    remedy = checkup.remedy(driver, cupies, DeviceError(error))
    assert all(part in remedy for part in advice)
