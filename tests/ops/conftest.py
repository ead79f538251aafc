"""Each test here runs on the CPU, on the CUDA source built for the CPU, and on a real GPU."""

import pytest


@pytest.fixture
def engine(make_engine, device):
    return make_engine(device, workers=2)
