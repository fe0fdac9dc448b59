import functools
import random

import botocore.session
import pytest

from latentstore.storage.location import Location
from tests.support.proxy import Proxy

_one_loader = functools.cache(botocore.session.create_loader)


@pytest.fixture(autouse=True)
def _parse_botocores_models_once(monkeypatch):
    """Most tests here make a client of their own, and parsing would be half of their time."""
    monkeypatch.setattr(botocore.session, "create_loader", _one_loader)


@pytest.fixture
def blob():
    return random.Random(0).randbytes(300_000)


@pytest.fixture
def proxy(s3):
    with Proxy(s3) as running:
        yield running


@pytest.fixture
def warm(proxy, blob):
    """Makes a location that holds `blob` and has read from it, so that its next read takes the direct path."""

    def make(**options):
        location = Location(proxy.url, proxy.options | options)
        location.put("blob", blob)
        location.get_range("blob", 0, 1)
        proxy.clear()
        return location

    return make
