"""The helper process: `python -m latentstore.training.helper_main CONTROL_DESCRIPTOR PARENT_PID`. It loads no torch.

Each loader sends it a socket and its shared file. It then reads that loader's batches into the file, on a `LocalQueue`.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from latentstore.store.reader import Reader
from latentstore.training.arena import SharedFile
from latentstore.training.read_queue import LocalQueue, Traffic, WindowRead, portable

_WATCH_SECONDS = 0.5
_NICENESS = 5  # Against a busy process it still gets a quarter of a core.
_OBJECTS_PER_COLLECTION = 50_000  # More than the reads in flight hold, which would be visited in vain.


class _LoaderLink:
    """One loader's connection. `HelperQueue` is the other end."""

    def __init__(self, connection: Connection, file: SharedFile) -> None:
        self._connection, self._file = connection, file
        self._queue, self._traffic = LocalQueue(), Traffic()
        self._readers: list[Reader] = []
        self._unreported: set[int] = set()
        self._sending = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, kind: str, value: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send((kind, value))

    def _serve(self) -> None:
        self.send("hello", None)
        reporter = threading.Thread(target=self._report, daemon=True)
        reporter.start()
        _clients.append(self)
        try:
            while True:
                kind, *values = self._connection.recv()
                getattr(self, f"_on_{kind}")(*values)
        except (EOFError, ConnectionError):
            pass
        except Exception as error:
            self.send("error", portable(error, "the helper process"))
        _clients.remove(self)
        self._queue.close()
        self._queue.wake()
        reporter.join()
        with self._sending:
            self._connection.close()

    def _on_settings(self, environment: dict[str, str], fsspec_settings: bytes | None, log_level: int) -> None:
        for name in os.environ.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment)
        logging.getLogger("latentstore").setLevel(log_level)
        if fsspec_settings:
            import fsspec.config

            fsspec.config.conf.update(pickle.loads(fsspec_settings))

    def _on_readers(self, pickled: bytes) -> None:
        try:
            self._readers = pickle.loads(pickled)
        except Exception as error:  # Such as a credentials object of a class that the training script defines.
            self.send("refusal", f"the storage options cannot be rebuilt in another process ({type(error).__name__})")
            raise EOFError from None

    def _on_read(self, number: int, windows: list[tuple[int, list[Any], list[int]]]) -> None:
        if not self._unreported:
            self._traffic.since_last()  # That was other loaders'.
        self._unreported.add(number)
        view, reads = self._file.view, []
        for reader, plans, offsets in windows:
            places = zip(plans, offsets, strict=True)
            outputs = [view(at, plan.nbytes).view(plan.dtype).reshape(plan.shape) for plan, at in places]
            reads.append(WindowRead(self._readers[reader], plans, outputs))
        self._queue.submit(number, reads)

    def _report(self) -> None:
        while outcome := self._queue.receive(wait=True):
            errors = {at: portable(error, "the helper process") for at, error in outcome.errors.items()}
            outcome = outcome._replace(errors=errors, traffic=self._traffic.since_last())
            self._unreported.discard(outcome.number)
            self.send("outcome", outcome)


class _Forward(logging.Handler):
    """The parent logs what happens here."""

    def emit(self, record: logging.LogRecord) -> None:
        busy = [client for client in _clients if client._unreported]
        for client in busy[:1]:
            client.send("log", (record.name, record.levelno, self.format(record)))


_clients: list[_LoaderLink] = []


def main(control: socket.socket, parent: int) -> None:
    logging.getLogger("latentstore").addHandler(_Forward())
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Where cores are short, the thread that launches kernels comes first. Threads that start later inherit this.
    with contextlib.suppress(OSError, AttributeError):
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    # The socket alone would not tell of the parent's death, since that one's forked children keep it open.
    while os.getppid() == parent:
        if waiting.poll(1000 * _WATCH_SECONDS):
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                return
            _LoaderLink(Connection(descriptors[0]), SharedFile(descriptors[1]))


if __name__ == "__main__":
    # Slurm signals every process of a job. The trainer may want more batches before its checkpoint.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)
