"""Names for versions. `gc` keeps a tagged version for as long as its tag exists."""

from __future__ import annotations

import dataclasses
import re

from latentstore.errors import ConflictError, NotFoundError, UsageError, VersionCollectedError
from latentstore.format.catalog import Catalog
from latentstore.format.commit import Committer
from latentstore.format.log import Version, find_version
from latentstore.storage.location import Location
from latentstore.store.names import choices

_MAX_CHARS = 200
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")


def set_tag(location: Location, name: str, version: int | str | None = None, force: bool = False) -> int:
    """Tag a version, given by number or by another tag (by default the latest), and return its number."""
    if not 0 < len(name) <= _MAX_CHARS or not name.isprintable() or name != name.strip():
        raise UsageError(f"tag {name!r:.80} must be 1 to {_MAX_CHARS} printable characters, with no space at its ends")
    if _NUMBER.fullmatch(name):
        raise UsageError(f"tag {name!r} would be taken for a version number; use a name such as 'v{name}'")
    number = find_version(location, version).number

    def change(catalog: Catalog) -> Version | None:
        head = catalog.version
        if head.tags.get(name) == number:
            return None
        if name in head.tags and not force:
            raise ConflictError(
                f"tag {name!r} is on version {head.tags[name]}, and runs may depend on that; move it with --force"
            )
        if head.is_collected(number):
            raise VersionCollectedError(f"`gc` has just collected version {number}; tag a later one")
        return dataclasses.replace(head, tags={**head.tags, name: number}, summary={"tag": name, "version": number})

    with Committer(location) as committer:
        committer.publish("tag", change)
    return number


def delete_tag(location: Location, name: str) -> int:
    """Remove a tag, and return the number of the version that had it."""

    def change(catalog: Catalog) -> Version:
        tags = dict(catalog.version.tags)
        if name not in tags:
            raise NotFoundError(f"{location.url} has no tag {name!r}; {choices(name, tags)}")
        number = tags.pop(name)
        return dataclasses.replace(catalog.version, tags=tags, summary={"tag": name, "version": number})

    with Committer(location) as committer:
        version = committer.publish("untag", change)
    assert version is not None
    return version.summary["version"]
