"""A batch's last step under `device` or `pin_memory`: it is copied ahead, on a thread and a stream of their own."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Generator
from typing import Any

import torch

from latentstore.errors import UsageError
from latentstore.training.contents import converted, leaves
from latentstore.training.prefetch import JOIN_SECONDS, Delivery

_BATCHES_AHEAD = 2


def parse_device(given: Any) -> torch.device | None:
    """None for the CPU, where batches are anyway. Asking for a device does not initialise it."""
    try:
        device = torch.device("cpu" if given is None else given)
    except (RuntimeError, TypeError):
        raise UsageError(f"device = {given!r:.60} is not a torch device; pass one such as 'cuda' or 'cuda:1'") from None
    if device.type not in ("cpu", "meta"):
        backend = getattr(torch, device.type, None)
        count = backend.device_count() if backend and hasattr(backend, "device_count") else None
        if count is not None and (device.index or 0) >= count:
            raise UsageError(f"device = {str(device)!r} is not available: torch sees {count} of that kind here")
    return None if device.type == "cpu" else device


class Copier:
    """Make it on the thread that trains, whose current device `"cuda"` means."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self._device, self._stream = device, None
        self._pins = pin or (device is not None and device.type == "cuda")
        # A new thread would otherwise pin through device 0, and so make a context there for every rank.
        self._index = torch.cuda.current_device() if self._pins else -1
        if device is not None and device.type == "cuda":
            self._index = self._index if device.index is None else device.index
            self._device = torch.device("cuda", self._index)
            self._stream = torch.cuda.Stream(self._device)

    def send(self, delivery: Delivery) -> tuple[Delivery, Any]:
        """Start the copy. Returns the event that marks its end too, if it has one."""
        batch = delivery.batch
        if self._stream and any(isinstance(value, torch.Tensor) and value.is_cuda for value in leaves(batch)):
            self._stream.wait_stream(torch.cuda.default_stream(self._device))  # Where a transform's kernels run.
        if self._pins:
            torch.cuda.set_device(self._index)
            # Torch recycles pinned memory itself, and alone knows when a copy from it has finished.
            batch = converted(batch, _pinned, "pin_memory")
        if self._device is None:
            return delivery._replace(batch=batch), None
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            batch = converted(batch, self._moved, "to")
            for frames in delivery.planar:
                frames.to_rgb(batch)
        return delivery._replace(batch=batch), self._stream and self._stream.record_event()

    def hand_over(self, delivery: Delivery, copied: Any) -> Delivery:
        """On the thread that trains: its stream waits for the copy, and the memory is not reused under it."""
        if copied:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for value in leaves(delivery.batch):
                if isinstance(value, torch.Tensor) and value.device == self._device:
                    value.record_stream(stream)
        return delivery

    def _moved(self, value: Any) -> Any:
        early = self._stream is not None and isinstance(value, torch.Tensor)
        return value.to(self._device, non_blocking=True) if early else value.to(self._device)


def _pinned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.pin_memory()
    if value.device.type != "cpu":
        return value
    # Unlike `pin_memory()`, this takes expanded tensors too.
    return torch.empty_like(value, pin_memory=True).copy_(value)


def copy_ahead(deliveries: Generator[Delivery, None, None], copier: Copier) -> Generator[Delivery, None, None]:
    """The same deliveries. The thread takes `deliveries` over, and closes it."""
    ready: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    room, closed, pid = threading.Semaphore(_BATCHES_AHEAD), threading.Event(), os.getpid()

    def run() -> None:
        end = None
        try:
            with contextlib.closing(deliveries):
                while room.acquire() and not closed.is_set() and (delivery := next(deliveries, None)):
                    ready.put([copier.send(delivery)])
                    del delivery
        except BaseException as error:
            end = error
        ready.put(end)
        del end  # Its traceback keeps this frame.

    def close() -> None:
        if os.getpid() == pid:
            atexit.unregister(close)
            closed.set()
            room.release()
            if thread is not threading.current_thread():
                thread.join(JOIN_SECONDS)

    thread = threading.Thread(target=run, name="latentstore-copy", daemon=True)
    atexit.register(close)
    thread.start()
    try:
        while (entry := ready.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            room.release()
            yield copier.hand_over(*entry.pop())
    finally:
        entry = None  # An error's traceback keeps this frame.
        close()
