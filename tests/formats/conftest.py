import pytest

import chunkplan as cp


@pytest.fixture
def read(engine):
    return lambda target, level=0, box=None: cp.Pipeline(target, engine=engine).read(level, box)
