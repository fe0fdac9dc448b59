import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.s3 import S3, isolate_aws, s3_server

isolate_aws()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_machine_cache(tmp_path_factory):
    os.environ["LATENTSTORE_CACHE"] = str(tmp_path_factory.mktemp("machine-cache"))


@pytest.fixture(scope="session")
def s3_bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_bucket):
    """An empty prefix on a real S3 server."""
    return S3(s3_bucket.endpoint, f"{s3_bucket.url}/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def media():
    """The folder of real clips, which are other people's files and so not in the repository."""
    folder = Path(os.environ.get("LATENTSTORE_TEST_MEDIA", Path(__file__).parents[2] / "shared" / "media"))
    if not folder.is_dir():
        pytest.skip("the real clips are absent; point LATENTSTORE_TEST_MEDIA at them")
    return folder
