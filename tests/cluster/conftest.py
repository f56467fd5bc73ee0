import pytest

from clusters import Cluster, Etcd


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as started:
        yield started


@pytest.fixture
def cluster(etcd):
    with Cluster(etcd) as servers:
        yield servers


@pytest.fixture
def own_cluster(tmp_path):
    """On an etcd that the test may stop."""
    with Etcd(tmp_path) as etcd, Cluster(etcd) as servers:
        yield servers


@pytest.fixture
def trio(cluster):
    return [cluster.embed() for _ in range(3)]
