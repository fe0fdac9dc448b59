"""Ranged GET requests, signed with AWS Signature Version 4 in a few microseconds each."""

import hashlib
import hmac
import time
from dataclasses import dataclass
from typing import Any

_EMPTY_BODY = hashlib.sha256().hexdigest()


@dataclass(frozen=True, repr=False)
class Keys:
    access: str
    secret: str
    token: str | None = None


class Signer:
    """Builds requests to one host, with one set of keys, or anonymous ones if `keys` is None."""

    def __init__(self, host: str, region: str, keys: Keys | None) -> None:
        self._host, self._region, self._keys = host, region, keys
        self._prepared: tuple[Any, ...] = (None,)

    def request(self, path: str, first: int, last: int, now: float) -> bytes:
        """A request for bytes `first` to `last`, inclusive, of the percent-encoded `path`, dated `now`."""
        span = f"range:bytes={first}-{last}"
        if self._keys is None:
            return f"GET {path} HTTP/1.1\r\nhost:{self._host}\r\n{span}\r\n\r\n".encode()
        prepared = self._prepared
        if prepared[0] != int(now):
            prepared = self._prepared = self._prepare(self._keys, int(now))
        _, canonical_end, request_end, inner, outer = prepared
        canonical = f"GET\n{path}\n\nhost:{self._host}\n{span}\n{canonical_end}"
        inner, outer = inner.copy(), outer.copy()
        inner.update(hashlib.sha256(canonical.encode()).hexdigest().encode())
        outer.update(inner.digest())
        return (
            f"GET {path} HTTP/1.1\r\nhost:{self._host}\r\n{span}\r\n{request_end}{outer.hexdigest()}\r\n\r\n".encode()
        )

    def _prepare(self, keys: Keys, second: int) -> tuple[Any, ...]:
        """Everything that all requests in this second share."""
        date = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        scope = f"{date[:8]}/{self._region}/s3/aws4_request"
        key = f"AWS4{keys.secret}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        headers = {"x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": date}
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        names = ";".join(["host", "range", *headers])
        lines = [f"{name}:{value}" for name, value in headers.items()]
        authorization = f"AWS4-HMAC-SHA256 Credential={keys.access}/{scope}, SignedHeaders={names}, Signature="
        # The two halves of an HMAC, fed up to the part that varies. hmac.digest would give up the GIL on each call.
        inner, outer = (hashlib.sha256(bytes(byte ^ pad for byte in key.ljust(64, b"\0"))) for pad in (0x36, 0x5C))
        inner.update(f"AWS4-HMAC-SHA256\n{date}\n{scope}\n".encode())
        canonical_end = "\n".join([*lines, "", names, _EMPTY_BODY])
        return second, canonical_end, "\r\n".join([*lines, f"authorization:{authorization}"]), inner, outer
