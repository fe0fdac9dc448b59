"""Saving a preview or a report."""

from __future__ import annotations

import os
from pathlib import Path

from latentstore.errors import StorageError, UsageError
from latentstore.storage.local import temporary_beside


def output_path(path: str | os.PathLike[str], suffixes: tuple[str, ...]) -> Path:
    """The path, if it can be written; this is asked before any slow work."""
    if "://" in os.fspath(path):
        raise UsageError("the output must be a local file, not a URL; save it here and then upload it")
    target = Path(path).expanduser()
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise UsageError(f"cannot save this as {str(target)!r}; name a file that ends in {' or '.join(suffixes)}")
    return target


def write_whole(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a failure leaves what was there."""
    temporary = temporary_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(data)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {str(path)!r}: {error.strerror}; choose another place") from None
