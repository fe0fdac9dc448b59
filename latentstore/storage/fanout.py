"""Doing a handful of blocking requests side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def fan_out(function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> list[R]:
    """`[function(item) for item in items]`, on threads of its own, so that calls can nest and survive a fork."""
    work = list(items)
    if len(work) < 2:
        return [function(item) for item in work]
    pool = ThreadPoolExecutor(min(threads, len(work)))
    try:
        return list(pool.map(function, work))
    finally:
        pool.shutdown(cancel_futures=True)
