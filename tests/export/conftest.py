import dask
import pytest

from chunkplan._export.local_cluster import local_cluster


@pytest.fixture(scope="session")
def client(_kernel_cache):
    """Of two worker processes with a thread each. One that is killed is started again."""
    # As on a machine so busy that a restart takes longer than dask would wait for it.
    impatient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})
    with impatient, local_cluster(2, 1) as started:
        yield started
