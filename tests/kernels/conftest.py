import pytest


@pytest.fixture
def on_device(make_engine, device):
    return make_engine(device, workers=2)
