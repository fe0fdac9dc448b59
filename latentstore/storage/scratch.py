"""Temporary files, which keep long clips and large segments out of memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from latentstore.errors import StorageError


@contextmanager
def temporary_space() -> Iterator[None]:
    """Inside this block a failure to write is the temporary folder's fault, not the data's."""
    try:
        yield
    except OSError as error:
        folder = tempfile.gettempdir()
        raise StorageError(f"cannot write to {folder}: {error.strerror}; free some space, or set TMPDIR") from None
