import pytest

import latentstore as ls
from tests.explore.samples import write_samples
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A store with a clip of every kind."""
    url = tmp_path_factory.mktemp("explore") / "samples"
    write_samples(url)
    return ls.open(url)


@pytest.fixture
def watched(s3):
    """The clip `talk` in a bucket, behind a proxy that has seen only the catalog's requests, and forgotten them."""
    write_samples(s3.url, s3.options, only="talk")
    with Proxy(s3) as proxy:
        clip = ls.open(proxy.url, storage_options=proxy.options | {"hedge": False})["talk"]
        assert clip.streams
        proxy.clear()
        yield clip, proxy
