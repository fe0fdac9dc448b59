"""A loopback proxy that makes a local S3 server feel like a distant one, and counts what crosses it.

It shares the machine's cores with the reader, so bodies pass from socket to socket inside the kernel, in large slices.
"""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import random
import re
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_SLICE_BYTES = 256 << 10
# A thread that wakes late may make up for this much time, or the rates would never be reached.
_CREDIT_SECONDS = 0.004
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)
_REFUSAL = b"HTTP/1.1 405 Only GET and HEAD\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_REQUESTS, _BYTES, _STALLS, _SEED = range(4)


@dataclass(frozen=True)
class Shape:
    """Rates are in bytes per second. One request in each `stall_every`, at a seeded place, stalls."""

    first_byte_seconds: float = 0.030
    connection_rate: float = 90e6
    total_rate: float = 250e6
    stall_every: int = 100
    stall_seconds: float = 1.0

    def stalls(self, seed: int, request: int) -> bool:
        block, place = divmod(request, self.stall_every)
        return random.Random(f"{seed}/{block}").randrange(self.stall_every) == place


class Counts(NamedTuple):
    requests: int
    bytes: int  # of replies' bodies
    stalls: int


class Pacer:
    """Books time on a line of a given rate."""

    def __init__(self, rate: float) -> None:
        self._rate, self.free_at = rate, 0.0

    def book(self, size: int, now: float) -> float:
        """The time by which `size` more bytes will have passed."""
        self.free_at = max(self.free_at, now - _CREDIT_SECONDS) + size / self._rate
        return self.free_at


class Link:
    """A running proxy."""

    def __init__(self, port: int, numbers: Any) -> None:
        self.endpoint, self._numbers = f"http://127.0.0.1:{port}", numbers

    def reset(self, seed: int | None) -> None:
        """Count from zero. After the same seed the same requests stall, and after None, none."""
        self._numbers[:] = [0, 0, 0, -1 if seed is None else seed]

    def counts(self) -> Counts:
        return Counts(*self._numbers[:_SEED])


@contextlib.contextmanager
def shaped_link(upstream_port: int, shape: Shape) -> Iterator[Link]:
    """Run a proxy, in a process of its own, for the server at that port of 127.0.0.1."""
    context = multiprocessing.get_context("spawn")
    numbers, (ours, theirs) = context.RawArray("q", 4), context.Pipe()
    process = context.Process(target=_serve, args=(upstream_port, shape, numbers, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Link(ours.recv(), numbers)
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(upstream_port: int, shape: Shape, numbers: Any, parent: Connection) -> None:
    proxy, listener = _Proxy(upstream_port, shape, numbers), socket.create_server(("127.0.0.1", 0), backlog=1024)

    def accept() -> None:
        while True:
            threading.Thread(target=proxy.relay, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    parent.send(listener.getsockname()[1])
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        parent.recv()  # Ends with the parent.


class _Incoming:
    """A socket, and what has been received beyond the last line asked for."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._ahead = connection, b""
        self._pipe: tuple[int, int] | None = None

    def through(self, end: bytes) -> bytes:
        while (at := self._ahead.find(end)) < 0:
            self._ahead += self._receive(4096)
        line, self._ahead = self._ahead[: at + len(end)], self._ahead[at + len(end) :]
        return line

    def pass_on(self, size: int, target: socket.socket) -> None:
        if self._ahead:
            first, self._ahead = self._ahead[:size], self._ahead[size:]
            target.sendall(first)
            size -= len(first)
        while size:
            size -= self._move(size, target)

    def close(self) -> None:
        self.socket.close()
        for end in self._pipe or ():
            os.close(end)

    def _move(self, most: int, target: socket.socket) -> int:
        if not hasattr(os, "splice"):
            target.sendall(data := self._receive(most))
            return len(data)
        if self._pipe is None:
            self._pipe = os.pipe()
            with contextlib.suppress(OSError):  # Past the user's allowance it stays small, and costs more calls.
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _SLICE_BYTES)
        if not (moved := os.splice(self.socket.fileno(), self._pipe[1], most)):
            raise EOFError
        waiting = moved
        while waiting:
            waiting -= os.splice(self._pipe[0], target.fileno(), waiting)
        return moved

    def _receive(self, most: int) -> bytes:
        if not (data := self.socket.recv(most)):
            raise EOFError
        return data


class _Proxy:
    def __init__(self, upstream_port: int, shape: Shape, numbers: Any) -> None:
        self._port, self._shape, self._numbers = upstream_port, shape, numbers
        self._total, self._lock = Pacer(shape.total_rate), threading.Lock()

    def relay(self, connection: socket.socket) -> None:
        with (
            contextlib.suppress(OSError, EOFError),
            contextlib.closing(_Incoming(connection)) as client,
            contextlib.closing(_Incoming(socket.create_connection(("127.0.0.1", self._port)))) as server,
        ):
            while (request := client.through(b"\r\n\r\n")).startswith((b"GET ", b"HEAD ")):
                self._answer(request, server, connection)
            connection.sendall(_REFUSAL)

    def _answer(self, request: bytes, server: _Incoming, client: socket.socket) -> None:
        numbers, shape = self._numbers, self._shape
        with self._lock:
            stalls = numbers[_SEED] >= 0 and shape.stalls(numbers[_SEED], numbers[_REQUESTS])
            numbers[_REQUESTS] += 1
            numbers[_STALLS] += stalls
        if stalls:
            time.sleep(shape.stall_seconds)
        due = time.monotonic() + shape.first_byte_seconds  # The server's own delay is part of it.
        server.socket.sendall(request)
        head = server.through(b"\r\n\r\n")
        _sleep_until(due)
        client.sendall(head)
        if request.startswith(b"HEAD ") or head[9:12] in (b"204", b"304"):
            return
        line = Pacer(shape.connection_rate)
        line.free_at = time.monotonic()
        if not _CHUNKED.search(head):
            length = _LENGTH.search(head)
            self._carry(int(length[1]) if length else 0, server, client, line)
            return
        size = None
        while size != 0:
            client.sendall(heading := server.through(b"\r\n"))
            self._carry(size := int(heading.split(b";")[0], 16), server, client, line)
            client.sendall(server.through(b"\r\n"))

    def _carry(self, size: int, server: _Incoming, client: socket.socket, line: Pacer) -> None:
        for at in range(0, size, _SLICE_BYTES):
            piece, now = min(_SLICE_BYTES, size - at), time.monotonic()
            with self._lock:
                shared = self._total.book(piece, now)
                self._numbers[_BYTES] += piece
            line.free_at = max(line.book(piece, now), shared)
            _sleep_until(line.free_at)
            server.pass_on(piece, client)


def _sleep_until(moment: float) -> None:
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)
