"""MinIO on loopback, keeping its objects between runs, and the environment that ties every client to it."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from latentstore.errors import StorageError, UsageError
from tests.support.s3 import KEY, SECRET, free_port, isolate_aws

BUCKET, REGION = "bench", "us-east-1"


def isolate(work: Path) -> None:
    """Dummy keys, no metadata service, no proxies, no version checks, and caches inside `work`; children inherit it."""
    isolate_aws()
    for name in [name for name in os.environ if name.startswith(("LIGHTNING_", "LITDATA_", "LANCE_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_REGION=REGION,
        LATENTSTORE_CACHE=str(work / "caches" / "latentstore"),
        LITDATA_CACHE_DIR=str(work / "caches" / "litdata"),
        LITDATA_DISABLE_VERSION_CHECK="1",
        no_proxy="127.0.0.1",
        NO_PROXY="127.0.0.1",
    )


def s3_client(endpoint: str) -> Any:
    import botocore.session
    from botocore.config import Config

    config = Config(
        max_pool_connections=256,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    return botocore.session.get_session().create_client(
        "s3", REGION, endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
    )


class Bucket:
    def __init__(self, folder: Path, port: int) -> None:
        self.folder, self.port, self.endpoint = folder / BUCKET, port, f"http://127.0.0.1:{port}"
        self._client = s3_client(self.endpoint)
        with contextlib.suppress(self._client.exceptions.BucketAlreadyOwnedByYou):
            self._client.create_bucket(Bucket=BUCKET)

    def mirror(self, folder: Path) -> None:
        """Make the objects under the folder's name a copy of its files."""

        def put(path: Path) -> None:
            with path.open("rb") as file:
                self._client.put_object(Bucket=BUCKET, Key=str(path.relative_to(folder.parent)), Body=file)

        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{folder.name}/")
        for key in [entry["Key"] for page in pages for entry in page.get("Contents", ())]:
            self._client.delete_object(Bucket=BUCKET, Key=key)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, (path for path in folder.rglob("*") if path.is_file())))


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[Bucket]:
    if not shutil.which("minio"):
        raise UsageError("the loopback and S3-like links need `minio` on PATH; install it, or pass --links local")
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    # Its scanner would wake up in the middle of somebody's run.
    settings |= {"MINIO_SCANNER_SPEED": "slowest", "MINIO_API_ODIRECT": "off", "MINIO_API_REQUESTS_MAX": "4096"}
    command = ["minio", "server", str(folder), "--address", f"127.0.0.1:{port}", "--quiet"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        _wait_for(f"http://127.0.0.1:{port}/minio/health/cluster")
        yield Bucket(folder, port)
    finally:
        server.kill()
        server.wait()


def _wait_for(url: str) -> None:
    for _ in range(600):
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.1)
    raise StorageError("MinIO did not start within a minute; run `minio server` on an empty folder to see why")
