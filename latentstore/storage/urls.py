"""Taking paths and URLs apart. Outside http(s), no character of a URL's path is special."""

import os
import re
from dataclasses import dataclass, replace
from urllib.parse import quote

from latentstore.errors import UsageError
from latentstore.storage.redaction import redact

_PROTOCOL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]*)://")
_OUTER_URL = re.compile(r"::(?:\w+::)*\w+://")
_LOST_SLASH = re.compile(r"(?:s3|gs|https?):/")


@dataclass(frozen=True, repr=False)
class Address:
    """`protocol` is "" for a local path, which is then absolute.

    `tail` is what follows the path: a web URL's query, or the rest of a chain like zip://folder::s3://bucket/a.zip.
    """

    protocol: str
    path: str
    tail: str = ""

    def __str__(self) -> str:
        """The whole URL, credentials included."""
        return f"{self.protocol}://{self.path}{self.tail}" if self.protocol else self.path

    @property
    def is_web(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def printable(self) -> str:
        return redact(str(self)) if self.protocol else self.path

    def child(self, key: str) -> "Address":
        folder = f"{self.path.rstrip('/')}/" if self.path else ""
        return Address(self.protocol, folder + (quote(key) if self.is_web else key), self.tail)

    def split(self) -> tuple["Address", str]:
        """The folder, and the name as the URL spells it."""
        folder, slash, name = self.path.rpartition("/")
        return replace(self, path=folder or slash), name


def parse_url(url: str | os.PathLike[str]) -> Address:
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not text or not isinstance(text, str):
        raise UsageError(f"{url!r} is not a path or URL; give a folder, or a URL such as s3://bucket/prefix")
    match = _PROTOCOL.match(text)
    if not match and _LOST_SLASH.match(text):
        raise UsageError(f"{redact(text.replace(':/', '://', 1))} has lost a slash; pass URLs as str, not as Path")
    protocol, rest = (match[1].lower(), text[match.end() :]) if match else ("", text)
    if protocol in ("", "file", "local"):
        return Address("", os.path.abspath(os.path.expanduser(rest)))
    if protocol in ("http", "https"):
        path, mark, query = rest.partition("#")[0].partition("?")
        return Address(protocol, path.rstrip("/"), mark + query)
    if protocol in ("s3", "s3a"):
        if redact(f"s3://{rest.partition('?')[0]}") != f"s3://{rest.partition('?')[0]}":
            raise UsageError(
                f"{redact(text)}: keys do not go in the URL; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if not rest.partition("/")[0]:
            raise UsageError(f"{redact(text)} names no bucket; write s3://BUCKET/PREFIX")
        return Address(protocol, rest.rstrip("/"))
    end = outer.start() if (outer := _OUTER_URL.search(rest)) else len(rest)
    return Address(protocol, rest[:end].rstrip("/"), rest[end:])
