"""Keep-alive HTTP connections that receive straight into the caller's buffers, and duplicates for stragglers."""

import collections
import contextlib
import select
import socket
import ssl
import struct
import time
from collections.abc import Sequence

from latentstore.storage.backend import Buffer
from latentstore.storage.failures import UnreachableError
from latentstore.storage.options import Tuning
from latentstore.storage.process import count
from latentstore.storage.scatter import IOV_MAX

# Enough for a reply's head, or a whole small reply. Body bytes that arrive with the head are copied once more.
_FIRST_READ_BYTES = 16384
_LONGEST_HEAD_BYTES = 65536
# S3 closes a connection after about 20 idle seconds.
_IDLE_SECONDS = 15.0
_MOST_IDLE_CONNECTIONS = 256

_EARLIEST_HEDGE_SECONDS = 0.12
_HEDGE_AFTER_MEDIANS = 3
_HEDGE_SHARE = 0.05
_HEDGE_BURST = 8.0
_HEDGE_CONNECT_SECONDS = 1.0
_SAMPLES_PER_ESTIMATE = 8


class Connection:
    """Plain HTTP. Any wait longer than `stall_seconds` raises an `OSError`."""

    def __init__(self, sock: socket.socket, stall_seconds: float) -> None:
        self.socket = sock
        self.idle_since = 0.0
        self.poller = select.poll()
        self.poller.register(sock, select.POLLIN)
        self._stall_seconds = stall_seconds
        self._limit_waits()

    def _limit_waits(self) -> None:
        # A Python timeout would make the socket non-blocking, and MSG_WAITALL then returns after every packet.
        self.socket.settimeout(None)
        limit = struct.pack("ll", *divmod(max(1, int(self._stall_seconds * 1e6)), 1_000_000))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def receive(self) -> bytes:
        if data := self.socket.recv(_FIRST_READ_BYTES):
            return data
        raise ConnectionResetError("the server closed the connection")

    def receive_ready(self) -> bytes | None:
        """Once the socket is readable: the reply's first bytes, or None if it was a false alarm."""
        return self.receive()

    def receive_head(self, data: bytes) -> tuple[bytes, memoryview]:
        """Given a reply's first bytes: its head, up to the last header's line end, and the body so far."""
        while (end := data.find(b"\r\n\r\n")) < 0:
            if len(data) > _LONGEST_HEAD_BYTES:
                raise ConnectionError("the reply is not HTTP")
            data += self.receive()
        return data[: end + 2], memoryview(data)[end + 4 :]

    def receive_into(self, buffers: Sequence[Buffer]) -> int:
        """Fill as much of `buffers` as arrives before a stall or a cut; 0 means that the connection has ended."""
        return self.socket.recvmsg_into(buffers[:IOV_MAX], 0, socket.MSG_WAITALL)[0]


class TlsConnection(Connection):
    socket: ssl.SSLSocket

    def _limit_waits(self) -> None:
        self.socket.settimeout(self._stall_seconds)

    def receive_ready(self) -> bytes | None:
        # Session tickets make a socket readable too.
        self.socket.settimeout(0)
        try:
            return self.receive()
        except ssl.SSLWantReadError:
            return None
        finally:
            self._limit_waits()

    def receive_into(self, buffers: Sequence[Buffer]) -> int:
        read = self.socket.read
        done = 0
        try:
            for buffer in buffers:
                view = memoryview(buffer)
                size, at = view.nbytes, 0
                if size:
                    view = view.cast("B")
                while at < size:
                    got: int = read(size - at, view[at:])  # type: ignore[assignment]
                    if not got:
                        return done
                    at += got
                    done += got
        except OSError:
            if not done:
                raise
        return done


class Pool:
    """Connections to one server. Threads share it without a lock: a deque's operations are atomic, and a race
    on the hedging figures costs at most a duplicate more or less.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, tuning: Tuning) -> None:
        self._host, self._port, self._tls, self._tuning = host, port, tls, tuning
        self._idle: collections.deque[Connection] = collections.deque()
        self._waits: collections.deque[float] = collections.deque(maxlen=64)
        self._timed = 0
        self._hedge_after: float | None = None
        self._hedge_credit = _HEDGE_BURST / 2

    def send(self, request: bytes) -> tuple[Connection, bytes]:
        """Returns the connection that answered and the first bytes of its reply. Release or close it."""
        if connection := self._take_idle():
            try:
                return self._exchange(connection, request)
            except (ConnectionError, ssl.SSLError):
                count(retries=1)  # The server had probably closed it; that is no reason to pause.
        return self._exchange(self._connect(self._tuning.stall_seconds), request)

    def release(self, connection: Connection) -> None:
        """Keep a connection whose reply has been read to the end."""
        connection.idle_since = time.monotonic()
        if len(self._idle) < _MOST_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.socket.close()

    def _take_idle(self) -> Connection | None:
        try:
            while time.monotonic() - (connection := self._idle.pop()).idle_since > _IDLE_SECONDS:
                connection.socket.close()
        except IndexError:
            return None
        return connection

    def _connect(self, timeout: float) -> Connection:
        try:
            sock = socket.create_connection((self._host, self._port), timeout)
        except OSError as error:
            raise UnreachableError(f"{self._host}:{self._port}: {error}") from error
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            return TlsConnection(self._tls.wrap_socket(sock, server_hostname=self._host), self._tuning.stall_seconds)
        return Connection(sock, self._tuning.stall_seconds)

    def _exchange(self, connection: Connection, request: bytes) -> tuple[Connection, bytes]:
        count(1)
        try:
            connection.socket.sendall(request)
            began = time.monotonic()
            patience = self._hedge_after
            data: bytes | None
            if patience is None:
                data = connection.receive()
            else:
                data = connection.receive_ready() if connection.poller.poll(1000 * patience) else None
            if data is None:
                connection, data = self._race(connection, request, began)
        except BaseException:
            connection.socket.close()
            raise
        if self._tuning.hedge:
            self._record(time.monotonic() - began)
        return connection, data

    def _race(self, first: Connection, request: bytes, began: float) -> tuple[Connection, bytes]:
        """Wait on a slow request and one duplicate of it. Only the winner's body is ever read."""
        racers = {first.socket.fileno(): first}
        hedge_at: float | None = began + (self._hedge_after or 0)
        give_up = began + self._tuning.stall_seconds
        try:
            while True:
                poller = select.poll()
                for descriptor in racers:
                    poller.register(descriptor, select.POLLIN)
                ready = poller.poll(1000 * max(0, min(hedge_at or give_up, give_up) - time.monotonic()))
                for descriptor, _ in ready:
                    try:
                        if data := racers[descriptor].receive_ready():
                            return racers.pop(descriptor), data
                    except OSError:
                        racers.pop(descriptor).socket.close()
                        if not racers:
                            raise
                if time.monotonic() >= give_up:
                    raise TimeoutError(f"no reply in {self._tuning.stall_seconds:g} s")
                if hedge_at and time.monotonic() >= hedge_at:
                    hedge_at = None
                    if second := self._duplicate(request):
                        racers[second.socket.fileno()] = second
        finally:
            for loser in racers.values():
                loser.socket.close()

    def _duplicate(self, request: bytes) -> Connection | None:
        if self._hedge_credit < 1:
            return None
        self._hedge_credit -= 1
        with contextlib.suppress(OSError):
            connection = self._take_idle() or self._connect(_HEDGE_CONNECT_SECONDS)
            connection.socket.sendall(request)
            count(1, hedges=1)
            return connection
        return None

    def _record(self, wait: float) -> None:
        self._waits.append(wait)
        self._timed += 1
        if self._timed >= _SAMPLES_PER_ESTIMATE:
            self._timed = 0
            self._hedge_credit = min(_HEDGE_BURST, self._hedge_credit + _HEDGE_SHARE * _SAMPLES_PER_ESTIMATE)
            waits = sorted(self._waits)
            patience = max(_EARLIEST_HEDGE_SECONDS, _HEDGE_AFTER_MEDIANS * waits[len(waits) // 2])
            self._hedge_after = min(patience, self._tuning.stall_seconds)
