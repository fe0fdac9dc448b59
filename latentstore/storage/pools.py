"""A process's standing threads for reads. They start only when all others are busy."""

from concurrent.futures import ThreadPoolExecutor

from latentstore.storage.machine import usable_cores
from latentstore.storage.process import shared

_WAITING_THREADS = 256


def waiting_threads() -> ThreadPoolExecutor:
    """For work that blocks: disks, fsspec, pauses between retries."""
    return shared("waiting threads", lambda: ThreadPoolExecutor(_WAITING_THREADS, "latentstore-read"))


def working_threads() -> ThreadPoolExecutor:
    """For decoding and copying. More threads than cores would only make every window finish late."""
    return shared("working threads", lambda: ThreadPoolExecutor(usable_cores(), "latentstore-decode"))
