import pytest

from latentstore.errors import StorageError
from latentstore.layouts.speakervid.captions import Caption, Captions
from latentstore.storage.location import Location
from tests.support.proxy import Proxy


def test_an_outage_is_an_error_and_not_a_placeholder(s3):
    Location(s3.url, s3.options).put("a.json", b'{"ASR": "hello"}')
    with Proxy(s3) as proxy:
        read = Captions(proxy.url).reader(proxy.options | {"deadline_seconds": 0.2})
        assert read("a.json") == Caption("hello")
        proxy.outage(True)
        with pytest.raises(StorageError, match=r"a\.json"):
            read("a.json")
