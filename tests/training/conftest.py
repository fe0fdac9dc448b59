import pytest

from tests.support.proxy import Proxy
from tests.training.numbered import write_numbered


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """24 clips of 21 to 44 frames, all of one shape."""
    return write_numbered(tmp_path_factory.mktemp("numbered"), range(21, 45))


@pytest.fixture(scope="session")
def two_sizes(tmp_path_factory):
    """30 clips, every third of them larger."""
    return write_numbered(tmp_path_factory.mktemp("sizes"), [29] * 30, sizes=(4, 2, 2), streams=["x", "latents"])


@pytest.fixture
def proxy(s3):
    """In front of a store of 12 clips on the S3 server."""
    write_numbered(s3.url, range(21, 33), options=s3.options)
    with Proxy(s3) as front:
        yield front
