"""What the shaped link really carries on this machine, for a client that does nothing else."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor

from tools.benchmark.bucket import BUCKET, Bucket, s3_client
from tools.benchmark.link import Link

_KEY, _OBJECT_BYTES, _CONNECTIONS = "capacity", 32 << 20, 12


def link_capacity(bucket: Bucket, link: Link) -> dict[str, float]:
    """Seconds to the first byte, and bytes per second on one connection and on many. Nothing stalls."""
    s3_client(bucket.endpoint).put_object(Bucket=BUCKET, Key=_KEY, Body=os.urandom(_OBJECT_BYTES))
    client = s3_client(link.endpoint)
    link.reset(None)

    def download(_: object = None) -> tuple[float, float, float]:
        asked = time.perf_counter()
        body = client.get_object(Bucket=BUCKET, Key=_KEY)["Body"]
        answered = time.perf_counter()
        while body.read(1 << 20):
            pass
        return asked, answered, time.perf_counter()

    download()
    asked, answered, ended = download()
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        _, firsts, lasts = zip(*pool.map(download, range(_CONNECTIONS)), strict=True)
    return {
        "first_byte_seconds": answered - asked,
        "connection_rate": _OBJECT_BYTES / (ended - answered),
        "total_rate": _CONNECTIONS * _OBJECT_BYTES / (max(lasts) - min(firsts)),
    }


def describe(link: dict[str, float]) -> str:
    return (
        f"{link['first_byte_seconds'] * 1000:.0f} ms to the first byte, {link['connection_rate'] / 1e6:.0f} MB/s a "
        f"connection and {link['total_rate'] / 1e6:.0f} MB/s in all"
    )
