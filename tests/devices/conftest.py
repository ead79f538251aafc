import gc
import importlib
import logging

import pytest


@pytest.fixture(params=["emulated_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy or its stand-in. A limit that the test sets on the pool is lifted afterwards."""
    request.getfixturevalue(request.param)
    module = importlib.import_module("cupy")
    pool = module.get_default_memory_pool()
    limit = pool.get_limit()
    gc.collect()
    pool.free_all_blocks()
    yield module
    pool.set_limit(limit)


@pytest.fixture
def notices(caplog):
    return lambda: [each.message for each in caplog.records if each.levelno >= logging.WARNING]
