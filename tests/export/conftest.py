import dask
import pytest

import chunkplan as cp
from chunkplan._export.cluster import local_cluster


@pytest.fixture(scope="module")
def client(_kernel_cache):
    """Of two worker processes with a thread each. One that is killed is started again.

    Its scheduler is never idle, so it must not outlast the tests that use it.
    """
    # As on a machine so busy that a restart takes longer than dask would wait for it.
    impatient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})
    with impatient, local_cluster(2, 1) as started:
        yield started


@pytest.fixture
def address(client):
    """Of the client's scheduler, with its key in dask's settings, as a user of TLS would have."""
    security = client.security
    settings = {
        "distributed.comm.tls.ca-file": security.tls_ca_file,
        "distributed.comm.tls.client.cert": security.tls_client_cert,
        "distributed.comm.tls.client.key": security.tls_client_key,
    }
    with dask.config.set(settings):
        yield client.scheduler.address


@pytest.fixture
def report(capsys):
    """It exports with `progress=True`, and returns what that printed."""

    def export(*arguments, **options):
        capsys.readouterr()
        cp.export(*arguments, progress=True, **options)
        return capsys.readouterr().err

    return export
