"""Treating a list of buffers as one run of bytes."""

import os
from collections.abc import Sequence

from latentstore.storage.backend import Buffer

# The most buffers that one system call takes.
IOV_MAX = max(16, os.sysconf("SC_IOV_MAX"))


def total_size(buffers: Sequence[Buffer]) -> int:
    try:
        return sum([buffer.nbytes for buffer in buffers])
    except AttributeError:
        return sum([memoryview(buffer).nbytes for buffer in buffers])


def skip(buffers: Sequence[Buffer], count: int) -> list[Buffer]:
    """What is left of `buffers` after their first `count` bytes. Its first item is never empty."""
    for index, buffer in enumerate(buffers):
        view = memoryview(buffer)
        if count < view.nbytes:
            return [view.cast("B")[count:], *buffers[index + 1 :]]
        count -= view.nbytes
    return []


def cut(buffers: Sequence[Buffer], first: int, stop: int) -> list[Buffer]:
    """Bytes `[first, stop)` of `buffers`."""
    pieces, size = [], stop - first
    for buffer in skip(buffers, first):
        if size and (view := memoryview(buffer)).nbytes:
            pieces.append(view.cast("B")[:size])
            size -= len(pieces[-1])
    return pieces


def fill(buffers: Sequence[Buffer], data: bytes | memoryview) -> list[Buffer]:
    """Copy `data` to the start of `buffers`, and return what is left of them."""
    source = memoryview(data)
    for index, buffer in enumerate(buffers):
        view = memoryview(buffer)
        size = view.nbytes
        if size > len(source):
            view = view.cast("B")
            view[: len(source)] = source
            return [view[len(source) :], *buffers[index + 1 :]]
        if size:
            view.cast("B")[:] = source[:size]
            source = source[size:]
    return []


def read_at(descriptor: int, offset: int, buffers: Sequence[Buffer], size: int) -> int:
    """Read a file into `buffers`, which hold `size` bytes. Returns the count, which is smaller if the file ends."""
    done = 0
    while done < size:
        count = os.preadv(descriptor, buffers[:IOV_MAX], offset + done)
        done += count
        if done == size or (not count and total_size(buffers[:IOV_MAX])):
            break
        buffers = skip(buffers, count)
    return done
