"""A real S3 server on loopback: MinIO when it is on PATH, else moto."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass

KEY, SECRET = "dummy-key", "dummy-secret"


@dataclass(frozen=True)
class S3:
    """An endpoint, and a prefix in its bucket that the caller has to itself."""

    endpoint: str
    url: str

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def env(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def isolate_aws():
    """Keep every S3 client of this process and its children away from real accounts and hosts."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_CA_BUNDLE"]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def s3_server(folder, bucket="bucket"):
    """Run a server that keeps its data in `folder`, and yield its `S3`."""
    import botocore.session

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = ["minio", "server", str(folder), "--address", f"127.0.0.1:{port}", "--quiet"]
        ready = f"{endpoint}/minio/health/cluster"
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        ready = f"{endpoint}/moto-api/"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), urllib.request.urlopen(ready, timeout=5):
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"{command[0]} did not start")
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        client = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        with contextlib.closing(client):
            client.create_bucket(Bucket=bucket)
        yield S3(endpoint, f"s3://{bucket}")
    finally:
        server.kill()
        server.wait()
