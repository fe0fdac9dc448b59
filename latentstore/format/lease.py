"""One writer at a time, for backends that do not enforce put-if-absent."""

from __future__ import annotations

import time
import uuid

from latentstore.errors import ConflictError
from latentstore.format import paths
from latentstore.storage.location import Location

LEASE_SECONDS = 600


def enforces_put_if_absent(location: Location) -> bool:
    """Probe with an object that exists and its own bytes, so that nothing changes if the backend lets it through."""
    return not location.put_if_absent(paths.METADATA, location.get(paths.METADATA))


class Lease:
    """Each writer announces itself and then looks for others, so of two at once at least one sees the other."""

    def __init__(self, location: Location) -> None:
        self._location, self._name = location, uuid.uuid4().hex
        self._key: str | None = None

    def renew(self) -> None:
        old, self._key = self._key, f"{paths.LEASES}/{self._name}.{time.time_ns()}"
        self._location.put(self._key, b"")
        self._location.delete([old] if old else [])
        for entry in self._location.children(paths.LEASES):
            name, _, stamp = entry.partition(".")
            if name != self._name and stamp.isdigit() and time.time() - int(stamp) / 1e9 < LEASE_SECONDS:
                self.release()
                raise ConflictError(
                    f"another writer is using {self._location.url}, whose server does not enforce put-if-absent, so "
                    f"two would lose commits; write one at a time (a crashed writer's claim lapses after "
                    f"{LEASE_SECONDS // 60} minutes)"
                )

    def release(self) -> None:
        key, self._key = self._key, None
        self._location.delete([key] if key else [])
