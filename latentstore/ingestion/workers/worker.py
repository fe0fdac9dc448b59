"""What runs inside a worker: one copy of the models, and several clips at a time."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from latentstore.encoders.runtime import models_seconds
from latentstore.errors import LatentStoreError, StorageError
from latentstore.ingestion.clip_job import ClipJob, Outcome
from latentstore.ingestion.fetching import Fetcher
from latentstore.ingestion.pending_clip import StopRun, Watch
from latentstore.ingestion.workers.faults import Fault, as_fault

# A job's costly part holds the last argument, a turn, so that other jobs' transfers overlap with it.
RunJob = Callable[[ClipJob, Fetcher, Watch, AbstractContextManager[Any]], Outcome]


class Work(Protocol):
    """What workers do with jobs. It is pickled into each."""

    @property
    def uses_models(self) -> bool:
        """If so, each device gets one process, whose threads share the models."""

    def start(self, device: str) -> RunJob:
        """Called once in each worker. The result is called from several threads."""


@dataclass(frozen=True)
class Setup:
    """Everything a worker needs, as sent to it."""

    work: Work
    source_options: Mapping[str, Any]
    decode_timeout: float
    device: str = "auto"
    turns: int = 1  # clips being decoded and encoded at once

    @property
    def lanes(self) -> int:
        """Clips in a worker at once: besides those being made, one being fetched and one being uploaded."""
        return self.turns + 2


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._run_job, self._fetcher = setup.work.start(setup.device), Fetcher(setup.source_options)
        self._turn = threading.Semaphore(setup.turns)
        self._busy: dict[threading.Thread, Watch] = {}
        self._lock = threading.Lock()
        self._reported = models_seconds()

    def run(self, job: ClipJob) -> Outcome:
        """Thread-safe, and never raises. The clip gets a thread of its own, which can be left behind if it hangs."""
        watch = Watch()
        results: list[Outcome] = []
        thread = threading.Thread(target=lambda: results.append(self._attempt(job, watch)), daemon=True)
        self._busy[thread] = watch
        thread.start()
        limit = self._setup.decode_timeout
        while thread.is_alive() and not results:
            thread.join(min(1, limit))
            if (since := watch.since) is not None and time.monotonic() - since > limit:
                cause = f"its decoder gave nothing for {limit:g} s; check the file, or raise --decode-timeout"
                results.append(Outcome(error=cause, hung=True))
        del self._busy[thread]
        if isinstance(results[0], Fault):
            gc.collect()  # The error's traceback holds the clip's tensors, in a cycle.
        with self._lock:
            before, self._reported = self._reported, models_seconds()
            return replace(results[0], model_seconds=self._reported - before)

    def close(self, wait_seconds: float = 5) -> None:
        """Ask the clips under way to stop at their next batch, and give them a moment to."""
        busy = self._busy.copy()
        for watch in busy.values():
            watch.cancelled = True
        for thread in busy:
            thread.join(wait_seconds)
        self._fetcher.close()

    def _attempt(self, job: ClipJob, watch: Watch) -> Outcome:
        try:
            return self._run_job(job, self._fetcher, watch, self._turn)
        except StopRun as stop:
            return as_fault(stop, str(stop.error), loading=True) or Outcome(fatal=stop.error)
        except StorageError as error:
            return Outcome(fatal=error)
        except LatentStoreError as error:
            return as_fault(error, str(error)) or Outcome(error=str(error))
        except BaseException as error:  # From a library or a user's class, and perhaps only for this file.
            cause = f"{type(error).__name__}: {error}"
            return as_fault(error, cause) or Outcome(error=cause)
