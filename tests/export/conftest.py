import pytest

from chunkplan._export.local_cluster import local_cluster


@pytest.fixture(scope="session")
def client(_kernel_cache):
    """Of two worker processes with a thread each. One that is killed is started again."""
    with local_cluster(2, 1) as started:
        yield started
