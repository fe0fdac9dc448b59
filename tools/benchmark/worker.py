"""A process for each reader. It stays alive, and idle, between its runs."""

from __future__ import annotations

import contextlib
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any

from tools.benchmark.measure import Meter

_PATIENCE_SECONDS = 300
_EXIT_SECONDS = 5


class ReaderError(Exception):
    """A reader raised, died or hung. The text is its traceback."""


class Worker:
    """Calls the methods of a `Meter` in another process."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # Several peers do not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: Any) -> Any:
        try:
            self._pipe.send((method, args))
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise ReaderError(f"no answer in {_PATIENCE_SECONDS} s")
            succeeded, value = self._pipe.recv()
        except (EOFError, OSError):
            raise ReaderError("its process died") from None
        if not succeeded:
            raise ReaderError(value)
        return value

    def stop(self) -> None:
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()


class Foreground:
    """The same in this process, where a profiler or a debugger sees it."""

    def __init__(self) -> None:
        self._meter = Meter()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._meter, method)(*args)

    def stop(self) -> None:
        self._meter.close()


def _serve(pipe: Connection) -> None:
    meter = Meter()
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            method, args = pipe.recv()
            try:
                pipe.send((True, getattr(meter, method)(*args)))
            except Exception:
                pipe.send((False, traceback.format_exc()))
