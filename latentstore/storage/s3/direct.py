"""Ranged reads without botocore: one signed request, and a body that lands in the caller's buffers.

This handles the plain case only, and strictly. Whatever else a server does raises `UnusualError`, and the caller
asks s3fs instead.
"""

import re
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from latentstore.storage.backend import Buffer, ShortObjectError
from latentstore.storage.failures import Kind, ReplyError, classify
from latentstore.storage.process import count
from latentstore.storage.s3.connections import Connection, Pool
from latentstore.storage.s3.signing import Signer
from latentstore.storage.scatter import fill, skip

# These search a lower-cased head.
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d+)[ \t]*\r")
_RANGE = re.compile(rb"\ncontent-range:[ \t]*bytes (\d+)-(\d+)/(\d+)[ \t]*\r")
_ETAG = re.compile(rb"\netag:([^\r]*)")
_CODE = re.compile(rb"<Code>(\w+)</Code>")
_LONGEST_ERROR_BYTES = 65536


class UnusualError(Exception):
    """This read needs a full HTTP and S3 client."""


@dataclass
class Route:
    """How to reach a bucket's objects: their paths are `base` plus the key."""

    pool: Pool
    base: str
    signer: Signer
    region: str
    host: str
    check_keys_at: float


class RangeRead:
    """One read, which remembers its progress so that another attempt resumes it."""

    def __init__(self, key: str, offset: int, buffers: Sequence[Buffer], size: int) -> None:
        self.key, self.offset, self.buffers, self.size = key, offset, buffers, size
        self._done = 0
        self._first_head = b""

    def attempt(self, route: Route) -> None:
        first, last = self.offset + self._done, self.offset + self.size - 1
        request = route.signer.request(route.base + quote(self.key), first, last, time.time())
        try:
            connection, data = route.pool.send(request)
            try:
                reusable = self._receive(connection, data, first, last)
            except BaseException:
                connection.socket.close()
                raise
        except ssl.SSLCertVerificationError as error:
            raise UnusualError from error
        except BlockingIOError:
            raise TimeoutError("the server stalled") from None
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            raise ConnectionError(str(error)) from error
        if reusable:
            route.pool.release(connection)
        else:
            connection.socket.close()

    def _receive(self, connection: Connection, data: bytes, first: int, last: int) -> bool:
        """Read the reply into the buffers. Returns whether the connection can take another request."""
        head, body = connection.receive_head(data)
        head = head.lower()
        if not head.startswith((b"http/1.1 206", b"http/1.0 206")):
            raise _refusal(connection, head, bytes(body))
        length, span = _LENGTH.search(head), _RANGE.search(head)
        if not length or not span or b"\ntransfer-encoding:" in head or int(span[1]) != first:
            raise UnusualError
        if int(span[3]) <= last:
            raise ShortObjectError
        wanted = last + 1 - first
        if int(span[2]) != last or int(length[1]) != wanted or len(body) > wanted:
            raise UnusualError
        if not self._done:
            self._first_head = head
        elif _ETAG.findall(head) != _ETAG.findall(self._first_head):
            self._done = 0
            raise ConnectionError("the object was replaced during the read")

        before = self._done
        try:
            left = fill(skip(self.buffers, before) if before else self.buffers, body)
            self._done += len(body)
            while self._done < self.size:
                got = connection.receive_into(left)
                if not got:
                    raise ConnectionResetError("the reply was cut short")
                self._done += got
                if self._done < self.size:
                    left = skip(left, got)
        finally:
            count(size=self._done - before)
        return head.startswith(b"http/1.1") and b"\nconnection: close" not in head


def _refusal(connection: Connection, head: bytes, body: bytes) -> Exception:
    status = int(head[9:12]) if head.startswith(b"http/1.") and head[9:12].isdigit() else 0
    if status == 416:
        return ShortObjectError()
    if status < 400:
        return UnusualError()
    if length := _LENGTH.search(head):
        while len(body) < min(int(length[1]), _LONGEST_ERROR_BYTES):
            body += connection.receive()
    code = _CODE.search(body)
    error = ReplyError(status, code[1].decode() if code else "")
    return error if error.code == "NoSuchKey" or classify(error) in (Kind.PASSING, Kind.EXPIRED) else UnusualError()
