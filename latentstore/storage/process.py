"""State that belongs to one process: clients, locks and counters. A forked child starts afresh."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Counters:
    """Totals for this process over all locations. `bytes` counts those read."""

    requests: int = 0
    bytes: int = 0
    retries: int = 0
    hedges: int = 0


class _State:
    def __init__(self) -> None:
        self.clients: dict[Hashable, Any] = {}
        self.building = threading.RLock()
        self.counters = Counters()
        self.counting = threading.Lock()


_state = _State()
# Never released: an inherited client's finaliser would shut down connections that the parent still uses.
_inherited: list[_State] = []


def _start_afresh() -> None:
    global _state
    _inherited.append(_state)
    _state = _State()


os.register_at_fork(after_in_child=_start_afresh)


def shared(key: Hashable, build: Callable[[], T]) -> T:
    """This process's one object for `key`, built on first use."""
    state = _state
    if key not in state.clients:
        with state.building:
            if key not in state.clients:
                state.clients[key] = build()
    return state.clients[key]


def count(requests: int = 0, size: int = 0, retries: int = 0, hedges: int = 0) -> None:
    with _state.counting:
        totals = _state.counters
        totals.requests += requests
        totals.bytes += size
        totals.retries += retries
        totals.hedges += hedges


def counters() -> Counters:
    with _state.counting:
        return replace(_state.counters)
