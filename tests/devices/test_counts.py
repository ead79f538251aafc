"""The counted targets for a GPU, and that the counting would notice a miss."""

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._devices import DeviceChoice
from chunkplan._devices.cuda_device import Stream

pytest.importorskip("tensorstore")

from benchmarks import gpu_counts
from benchmarks.gpu_targets import stored
from benchmarks.harness.figure import MeasurementError

pytestmark = pytest.mark.usefixtures("emulated_gpu")


@pytest.fixture
def image(tmp_path):
    return cp.open(str(stored(tmp_path / "image.zarr", np.ones((128, 512, 512), np.uint8))))


def test_a_voxel_is_copied_once_on_the_host(image):
    assert gpu_counts.host_copies(image) == pytest.approx(1, abs=0.01)


def test_staging_is_counted(image, monkeypatch):
    monkeypatch.setattr(DeviceChoice, "empty", staticmethod(np.empty))
    assert gpu_counts.host_copies(image) >= 2


def test_a_copy_that_is_not_counted_fails_the_count(image, monkeypatch):
    download = Stream.download
    monkeypatch.setattr(Stream, "download", lambda *given: list(map(np.copy, download(*given))))
    with pytest.raises(MeasurementError, match="not counted"):
        gpu_counts.host_copies(image)


@pytest.mark.parametrize("on_screen", [True, False])
def test_a_cold_view_takes_at_most_four_calls(tmp_path, on_screen):
    image = stored(tmp_path / "image.zarr", np.zeros(gpu_counts.VIEW_SHAPE, np.uint8))
    assert 0 < gpu_counts.calls_for_a_view(cp.open(str(image)), on_screen=on_screen) <= 4
