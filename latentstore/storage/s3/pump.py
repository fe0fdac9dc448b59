"""The one thread that waits on all of a process's direct connections.

A thread for each request would spend more time handing over the GIL than reading. asyncio's transports cannot scatter a
body into many buffers, and its loop is busy with s3fs.
"""

import collections
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable

_log = logging.getLogger("latentstore.storage")

_BUSY_TICK_SECONDS = 0.02
_IDLE_TICK_SECONDS = 1.0


class Pump:
    """Any thread may `call`. All else belongs to the pump's own, on which nothing may block."""

    def __init__(self) -> None:
        # Each gets the time at every tick, and says whether it has requests under way.
        self.tickers: set[Callable[[float], bool]] = set()
        self._selector = selectors.DefaultSelector()
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._asleep = False
        self._bell, self._rope = socket.socketpair()
        self.watch(self._bell, lambda: self._bell.recv(4096))
        threading.Thread(target=self._run, name="latentstore-pump", daemon=True).start()

    def call(self, function: Callable[[], object]) -> None:
        """Run `function` on the pump's thread, soon."""
        self._calls.append(function)
        if self._asleep:
            self._asleep = False
            self._rope.send(b"!")

    def watch(self, sock: socket.socket, readable: Callable[[], object]) -> None:
        self._selector.register(sock, selectors.EVENT_READ, readable)

    def unwatch(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def _run(self) -> None:
        ticked, busy = 0.0, False
        while True:
            try:
                busy |= self._serve(_BUSY_TICK_SECONDS if busy else _IDLE_TICK_SECONDS)
                if (now := time.monotonic()) - ticked >= _BUSY_TICK_SECONDS:
                    ticked, busy = now, any([tick(now) for tick in list(self.tickers)])  # noqa: C419  All must run.
            except Exception:
                _log.exception("a fault in the read loop")

    def _serve(self, patience: float) -> bool:
        """Wait for something to do, and do it. False if nothing came."""
        self._asleep = True
        events = self._selector.select(0 if self._calls else patience)
        self._asleep = False
        for key, _ in events:
            key.data()
        calls = len(self._calls)
        for _ in range(calls):
            self._calls.popleft()()
        return bool(calls or events)
