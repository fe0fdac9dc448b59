"""Every error that latentstore raises on purpose: one base, flat children."""


class LatentStoreError(Exception):
    """Base of all latentstore errors. The message names the thing, the cause and the remedy."""


class UsageError(LatentStoreError, ValueError):
    """An argument, option, recipe or manifest is wrong."""


class NotFoundError(LatentStoreError, KeyError):
    """No such store, version, clip, stream or object."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would print the message in quotes.


class WindowError(LatentStoreError, ValueError):
    """A requested stream cannot serve this window."""


class CorruptDataError(LatentStoreError):
    """Stored bytes are missing, short or fail their checksum."""


class VersionCollectedError(LatentStoreError):
    """`gc` has deleted the data of the version being read."""


class FormatError(LatentStoreError):
    """The URL holds something other than a store that this release can read."""


class ConflictError(LatentStoreError):
    """A write contradicts what the store holds, or what another writer committed first."""


class StorageError(LatentStoreError):
    """The disk or the object store refused, or kept failing past the deadline."""


class MediaError(LatentStoreError):
    """A clip's input file cannot be read correctly."""


class ModelError(LatentStoreError):
    """A model cannot be found, loaded or run."""


class LatentStoreWarning(UserWarning):
    """Base of all latentstore warnings."""
